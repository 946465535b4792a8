"""Tensors outside kernels: views of arrays on the CPU or a GPU."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from cute_py import layout as algebra
from cute_py.arithmetic import ScalarLike
from cute_py.errors import LaunchError, LayoutError, TraceError
from cute_py.hardware import Space
from cute_py.layout import ComposedLayout, IntTuple, Layout, cosize, leaves, product_each, size
from cute_py.tensor import dlpack, operations
from cute_py.tensor.bounds import in_bounds_at
from cute_py.tensor.dtypes import DType, as_dtype, bool_, convert, float32, promote
from cute_py.tensor.engine import Engine
from cute_py.tensor.interop import adapter_of, check_plain_values
from cute_py.tensor.operations import common_shape, source_index
from cute_py.tensor.storage import Device, Strided
from cute_py.tensor.tensor import (
    Tensor,
    TensorOrScalar,
    check_same_dtype,
    indices_of,
    require_tensor,
    view,
)

_MAX_ALIGNMENT = 256  # that of `cudaMalloc`


@dataclass(frozen=True, eq=False)
class ArrayEngine(Engine):
    """The elements of an array. Offsets count from its element (0, ..., 0)."""

    array: Strided
    dynamic: bool
    """Whether a kernel takes the extents and strides at run time."""
    space = Space.GLOBAL

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.array.dtype

    @property
    def alignment(self) -> int:  # type: ignore[override]
        pointer = self.array.pointer | _MAX_ALIGNMENT
        return pointer & -pointer

    @property
    def device(self) -> Device:
        return self.array.device

    def __str__(self) -> str:
        return f"{self.device} memory"

    def strided(self, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Strided:
        """Return another view of the same memory."""
        return self.array.view(offset, self.dtype, shape, strides)

    def recast(self, dtype: DType) -> ArrayEngine:
        array = self.array
        before, after = (dtype.count_in(array.dtype.bytes_of(abs(x))) for x in array.span())
        shape = (1 + before, after)  # two modes span both sides of the origin
        return ArrayEngine(array.view(0, dtype, shape, (-1, 1)), self.dynamic)

    def flat(self) -> np.ndarray:
        """Return all of the storage as a vector, from its lowest address."""
        low, end = self.array.span()
        return self.strided(low, (end - low,), (1,)).numpy()

    def _locate(self, tensor: Tensor, pred: TensorOrScalar | None) -> tuple[np.ndarray, np.ndarray]:
        """Return where in `flat()` the elements to access lie, and the mask that selects them."""
        mask = bounds_mask(tensor)
        if pred is not None:
            mask &= np.asarray(_elements(pred, tensor.shape), bool)
        offsets = _offsets(tensor.layout) + (tensor.offset - self.array.span()[0])
        return offsets[mask], mask

    def read(self, element: Tensor) -> object:
        return self.load(element, 0, None).numpy().item()

    def load(self, tensor: Tensor, fill: ScalarLike, pred: TensorOrScalar | None) -> Tensor:
        offsets, mask = self._locate(tensor, pred)
        values = np.full(mask.shape, _converted(fill, self.dtype))
        values[mask] = self.flat()[offsets]
        return compact_tensor(values, tensor.shape)

    def store(self, tensor: Tensor, source: TensorOrScalar, pred: TensorOrScalar | None) -> None:
        if self.array.readonly:
            raise LaunchError("this tensor views a read-only array, so it cannot be written")
        if isinstance(source, Tensor):
            check_same_dtype(source, tensor)
        offsets, mask = self._locate(tensor, pred)
        values = _converted(_elements(source, tensor.shape), self.dtype)
        adapter_of(self.array.owner).before_host_write(self.array.owner)
        self.flat()[offsets] = np.broadcast_to(values, mask.shape)[mask]

    def in_bounds(self, tensor: Tensor) -> Tensor:
        return compact_tensor(bounds_mask(tensor), tensor.shape)

    def apply(
        self, function: Callable[..., Any], like: Tensor, *operands: TensorOrScalar
    ) -> Tensor:
        shape = common_shape(like.shape, *(x.shape for x in operands if isinstance(x, Tensor)))
        arrays = [_broadcast(x, shape) for x in operands]
        result = convert(arrays[0], function) if isinstance(function, DType) else function(*arrays)
        return compact_tensor(result, shape)

    def map(
        self, tensor: Tensor, function: Callable[..., ScalarLike], pred: TensorOrScalar | None
    ) -> Tensor:
        given = self.values(tensor).ravel(order="F")
        wanted = np.full(given.shape, True if pred is None else _elements(pred, tensor.shape), bool)
        results = [function(x) for x in given[wanted]]
        mapped = np.zeros(given.shape, _result_type(results, self.dtype).numpy)
        mapped[wanted] = np.array(results, mapped.dtype)
        return compact_tensor(mapped, tensor.shape)

    def reduce(
        self, tensor: Tensor, function: Callable[..., Any], modes: IntTuple | None
    ) -> Tensor:
        shape, starts, steps = operations.reduction_groups(tensor.shape, modes)
        working, final = operations.accumulator_types(function, self.dtype)
        held = (
            tensor.load(operations.identity_element(function, self.dtype))
            if tensor.bounds
            else tensor
        )
        offsets = np.add.outer(steps, _offsets(starts))
        rows = _values(held).ravel(order="F").astype(working.numpy)[offsets]
        combine = {max: np.maximum, min: np.minimum}.get(function, function)
        if function not in operations.COMMUTATIVE:  # it may branch on its operands
            combine = np.vectorize(function, [working.numpy])
        result = operations.tree_reduce(combine, list(rows)).astype(final.numpy)
        return compact_tensor(result, shape)

    def numpy(self, tensor: Tensor, may_copy: bool = True) -> np.ndarray:
        array = self.values(tensor)
        if array.size == 0 or np.may_share_memory(array, self.flat()):
            self.array.pin()
        elif not may_copy:
            raise ValueError(f"{tensor} cannot become an array without a copy")  # as NumPy expects
        return array

    def values(self, tensor: Tensor) -> np.ndarray:
        """Return the array of `numpy` for use at once, which leaves the memory free to move."""
        shape = product_each(tensor.shape)
        if not tensor.bounds and isinstance(tensor.layout, Layout):
            modes = algebra.coalesce(tensor.layout, (1,) * len(shape))
            if len(leaves(modes.shape)) == len(shape):
                return self.strided(int(tensor.offset), shape, leaves(modes.stride)).numpy()
        return tensor.load().numpy()

    def export(self, tensor: Tensor, **options: Any) -> object:
        return dlpack.export(as_strided(tensor), **options)

    def dlpack_device(self) -> tuple[int, int]:
        return dlpack.dlpack_device(self.array)


def _result_type(results: list[ScalarLike], given: DType) -> DType:
    """Return the type in which results meet. Python's numbers adapt to the others, or `given`."""
    kinds = set(map(type, results))
    for kind in kinds:
        if not issubclass(kind, int | float | np.generic):
            raise TraceError(f"the function must return one number, not a {kind.__name__}")
    typed = [as_dtype(kind) for kind in kinds if issubclass(kind, np.generic)]
    default = bool_ if kinds == {bool} else given
    dtype = functools.reduce(promote, typed or [default])
    return float32 if float in kinds and not dtype.is_float else dtype


def _converted(value: Any, dtype: DType) -> Any:
    """Return numbers in `dtype`, by the rules of a kernel."""
    if getattr(value, "dtype", None) == dtype.numpy:
        return value
    if np.asarray(value).dtype.kind in "cSUO" and not isinstance(value, int):
        raise TraceError(f"a {dtype} is needed here, not {value!r}")
    if type(value) in (int, float) and dtype.is_integer:
        if not dtype.min <= value <= dtype.max:
            raise TraceError(f"{value} does not fit {dtype}")
        return dtype.numpy.type(int(value))
    with np.errstate(over="ignore"):
        return convert(value, dtype)


def _values(value: object) -> np.ndarray:
    if isinstance(value, Tensor) and isinstance(value.engine, ArrayEngine):
        return value.engine.values(value)
    check_plain_values(value)
    return np.asarray(value)


def _elements(value: TensorOrScalar, shape: IntTuple) -> Any:
    """Return a number as it is, and the elements of a tensor or array in index order."""
    array = _values(value)
    if array.ndim == 0:
        return value
    if array.shape != product_each(shape):
        raise LayoutError(f"the shapes {array.shape} and {product_each(shape)} do not match")
    return array.ravel(order="F")


def _broadcast(value: TensorOrScalar, shape: IntTuple) -> Any:
    """Return `_elements`, with a tensor broadcast to `shape`."""
    if not isinstance(value, Tensor):
        return _elements(value, shape)
    elements = _values(value).ravel(order="F")
    if size(value) == size(shape):
        return elements
    return elements[_offsets(source_index(value.shape, shape))]


def compact_tensor(values: np.ndarray, shape: IntTuple) -> Tensor:
    """Return a tensor over values in index order."""
    return view(ArrayEngine(dlpack.describe(np.ascontiguousarray(values)), False), Layout(shape))


def _offsets(layout: Layout | ComposedLayout) -> np.ndarray:
    index = np.arange(size(layout))
    return np.broadcast_to(layout(index), index.shape)


def bounds_mask(tensor: Tensor) -> np.ndarray:
    index = np.arange(size(tensor))
    return np.full(index.shape, in_bounds_at(tensor.bounds, index))


def as_strided(tensor: Tensor) -> Strided:
    """Return a host tensor as a flat array. A nested mode that does not coalesce is flattened."""
    if not isinstance(tensor.engine, ArrayEngine):
        tensor.engine.refuse("made into an array")
    if tensor.bounds or not isinstance(tensor.layout, Layout):
        raise dlpack.ExportError(
            f"{tensor} {'overhangs' if tensor.bounds else 'is swizzled'}, which strides cannot say",
            "Export a copy: `tensor.load()`.",
        )
    array = tensor.engine.array
    layout = tensor.layout
    if layout.shape == array.shape and layout.stride == array.strides and tensor.offset == 0:
        return array  # the usual case, and on the path of every launch
    layout = algebra.coalesce(layout, (1,) * len(layout))
    return tensor.engine.strided(int(tensor.offset), leaves(layout.shape), leaves(layout.stride))


def canonical_strides(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    """Replace the strides that no element depends on, so that they never rule out a fast path.

    The last such mode counts as the contiguous one if no other is; the rest get stride 0.

    >>> canonical_strides((1, 8), (99, 1)), canonical_strides((8, 1), (16, 99))
    ((0, 1), (16, 1))
    """
    if 1 not in shape and 0 not in shape:
        return strides
    free = [extent == 1 or 0 in shape for extent in shape]
    result = [0 if is_free else stride for is_free, stride in zip(free, strides, strict=True)]
    if 1 not in result:
        result[len(free) - 1 - free[::-1].index(True)] = 1
    return tuple(result)


def from_strided(array: Strided) -> Tensor:
    """Return the tensor of a whole array, with run-time extents and strides."""
    layout = algebra.unchecked_layout(array.shape, canonical_strides(array.shape, array.strides))
    return view(ArrayEngine(array, True), layout)


def with_layout(tensor: Tensor, layout: Layout | ComposedLayout | IntTuple) -> Tensor:
    """Return a view of a dense tensor's memory through another layout."""
    layout = layout if isinstance(layout, Layout | ComposedLayout) else Layout(layout)
    algebra.require_numbers(layout, "cute.make_tensor")
    if not isinstance(tensor.engine, ArrayEngine):
        return _relaid_traced(tensor, layout)
    memory = as_strided(tensor)
    if memory.span() != (0, size(memory.shape)):
        raise LayoutError(
            f"the array of shape {memory.shape} and strides {memory.strides} is not dense",
            "Pass a contiguous array, or keep its own layout with cute.from_dlpack.",
        )
    _check_fits(layout, memory.span()[1])
    return view(ArrayEngine(memory, False), layout)


def _relaid_traced(tensor: Tensor, layout: Layout | ComposedLayout) -> Tensor:
    """Return traced storage, from the origin of `tensor` on, through another layout."""
    if tensor.bounds or not isinstance(tensor.layout, Layout):
        raise LayoutError(
            f"a new layout would lose the mask or the swizzle of {tensor}",
            "Reshape it with cute.composition, which keeps both.",
        )
    if algebra.is_static((tensor.layout, layout)):
        _check_fits(layout, cosize(tensor.layout))
    return view(tensor.engine, layout, tensor.offset, (), indices_of(tensor))


def _check_fits(layout: Layout | ComposedLayout, elements: int) -> None:
    if size(layout) == 0:
        return
    low = algebra.offset_range(layout)[0] if isinstance(layout, Layout) else 0
    high = low + cosize(layout) - 1
    if low < 0 or high >= elements:
        raise LayoutError(
            f"{layout} reaches offsets {low} to {high}, but there are only {elements} elements"
        )


def to_dlpack(tensor: Tensor) -> object:
    """Return a DLPack capsule that shares the tensor's memory.

    >>> import cute_py as cute
    >>> type(to_dlpack(cute.from_dlpack(np.arange(4)))).__name__
    'PyCapsule'
    """
    return require_tensor(tensor, "the argument of to_dlpack").__dlpack__()
