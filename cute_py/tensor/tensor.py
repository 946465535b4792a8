"""The tensor: an engine, a layout, and the bounds that its tiles keep."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, overload

import numpy as np

from cute_py import layout as algebra
from cute_py.advice import Spellings
from cute_py.arithmetic import Arithmetic, DynamicNumber, Int, ScalarLike
from cute_py.display import Drawn
from cute_py.errors import ForeignOperandError, LayoutError, TraceError
from cute_py.hardware import Space
from cute_py.layout import ComposedLayout, Coord, IntTuple, Layout, LayoutHolder, Major, RowMajor
from cute_py.tensor import indexing, operations
from cute_py.tensor.bounds import PREDICATED_OPERATIONS, Bound, apply_with_bounds
from cute_py.tensor.dtypes import DType, DTypeLike, as_dtype, float32
from cute_py.tensor.engine import DeclaredEngine, Engine
from cute_py.tensor.indexing import Subscript
from cute_py.tensor.storage import Device

_SPELLINGS = Spellings(
    {
        "T": "use cute.select(t, (1, 0))",
        "astype float half": "use t.to(dtype)",
        "numel": "use cute.size(t)",
        "size": "use cute.size(t) or t.shape",
        "stride": "use t.layout.stride",
    }
)


def _in_place(function: Callable[..., Tensor]) -> Callable[[Tensor, TensorOrScalar], Tensor]:
    def update(self: Tensor, other: TensorOrScalar) -> Tensor:
        self.store(function(self, other))
        return self

    return update


class Tensor(Arithmetic, LayoutHolder, Drawn):
    """A view whose element at `coord` is its engine's element at `offset + layout(coord)`.

    `from_dlpack` and `make_tensor` view existing memory. The constructor declares a tensor with
    no storage, for compiling ahead of time: its layout is static unless `dynamic`.

    >>> Tensor((4, 8), dtype="f16")
    Tensor(float16, (4,8):(8,1), declared)
    >>> Tensor((4, 8))[1:3]
    Tensor(float32, (2,8):(8,1), declared)
    """

    __slots__ = ("_indices", "bounds", "engine", "layout", "offset")
    engine: Engine
    """The storage. Its `space` says where that is."""
    layout: Layout | ComposedLayout
    offset: Int
    """Where the origin lies in the storage, in elements."""
    bounds: tuple[Bound, ...]
    """What predicates the accesses of a tile. Empty unless it may overhang."""
    _indices: indexing.Indices

    def __init__(
        self,
        shape: IntTuple,
        dtype: DTypeLike = float32,
        layout: Major | Layout = RowMajor,
        *,
        dynamic: bool = False,
    ) -> None:
        if not isinstance(layout, Major | Layout):
            raise LayoutError(f"`layout` is RowMajor, ColMajor or a Layout, not {layout!r}")
        self.layout = Layout(shape, layout) if isinstance(layout, Major) else layout
        if not algebra.compatible(Layout(shape).shape, self.layout.shape):
            raise LayoutError(f"the layout {layout} does not have the shape {shape}")
        algebra.require_numbers(self.layout, "a declared tensor")
        self.engine = DeclaredEngine(as_dtype(dtype), bool(dynamic))
        self.offset = 0
        self.bounds = self._indices = ()

    @property
    def shape(self) -> tuple[Any, ...] | Any:
        """The shape of the layout."""
        return self.layout.shape

    @property
    def ndim(self) -> int:
        """The number of top-level modes."""
        return len(self.layout)

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self.engine.dtype

    @property
    def alignment(self) -> int:
        """The largest power of two known to divide the address of the origin, in bytes."""
        alignment = self.engine.alignment
        while not algebra.known_multiple(self.offset, max(self.dtype.count_in(alignment), 1)):
            alignment //= 2
        return alignment

    @property
    def device(self) -> Device | None:
        """Where its memory is: `cpu` or `cuda:N`. None if it is declared or being traced."""
        return getattr(self.engine, "device", None)

    @overload
    def __getitem__(self, coord: IntTuple) -> DynamicNumber | Any: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, coord: Subscript) -> Tensor: ...
    def __getitem__(self, coord: Subscript) -> object:
        """Return an element, or the view of the modes at None, `:`, `...` or a range `lo:hi`."""
        part, is_view = subscript(self, coord)
        return part if is_view else self.engine.read(part)

    def __setitem__(self, coord: Subscript, value: TensorOrScalar) -> None:
        part, is_view = subscript(self, coord)
        if is_view:
            part.store(value)
        else:
            self.engine.write(part, value)

    def _narrowed(self, parts: tuple[indexing.StridedRange | None, ...]) -> Tensor:
        layout, offset = indexing.narrow(self.layout, parts)
        bounds = tuple(x.addressed_by(parts, self.shape).narrowed(parts) for x in self.bounds)
        return view(self.engine, layout, algebra.plus(self.offset, offset), bounds, self._indices)

    def _sliced(self, coord: Coord, hint: str) -> Tensor:
        natural = indexing.assume_natural(coord, self.shape)
        layout, offset = algebra.slice_and_offset(natural, self.layout)
        self._check_numbers(offset)
        bounds = (bound.addressed_by(coord, self.shape).sliced(natural) for bound in self.bounds)
        offset = algebra.plus(self.offset, offset)
        needed = tuple(bound for bound in bounds if not bound.always_holds())
        indices = self._indices + indexing.check_index(coord, self.shape, hint)
        return view(self.engine, layout, offset, needed, indices)

    def _apply_layout_op(self, operation: Callable[..., Layout], *args: object) -> Tensor:
        if self.bounds and operation not in PREDICATED_OPERATIONS:
            name = operation.__name__.lstrip("_")
            raise LayoutError(f"{name} would lose the mask of {self}", "Apply it before tiling.")
        layout, bounds, indices = apply_with_bounds(operation, self.layout, self.bounds, *args)
        self._check_numbers(layout)
        return view(self.engine, layout, self.offset, bounds, self._indices + indices)

    def _check_numbers(self, value: object) -> None:
        if type(value) is not int and self.engine.space is not Space.COORDINATE:
            algebra.require_numbers(value, "a view of memory")

    def load(self, fill: ScalarLike = 0, pred: TensorOrScalar | None = None) -> Tensor:
        """Return a compact copy (in a kernel: in registers), with `fill` in the overhang."""
        if self.dtype.is_integer and not _fits_exactly(fill, self.dtype):
            raise TraceError(
                f"the fill {fill} does not fit {self.dtype}",
                "It takes the tensor's type, whose limits are `dtype.min` and `dtype.max`.",
            )
        return self.engine.load(self, fill, pred)

    def store(self, source: TensorOrScalar, pred: TensorOrScalar | None = None) -> None:
        """Write a tensor of the same shape, or one number, skipping the overhang."""
        self.engine.store(self, source, pred)

    def fill(self, value: ScalarLike) -> None:
        """Set every element to `value`."""
        self.store(value)

    def in_bounds(self) -> Tensor:
        """Return a tensor of bools that are false in the overhang."""
        return self.engine.in_bounds(self)

    def to(self, dtype: DTypeLike) -> Tensor:
        """Return a copy converted to `dtype`."""
        return self.engine.apply(as_dtype(dtype), self, self)

    def map(
        self, function: Callable[[Any], ScalarLike], pred: TensorOrScalar | None = None
    ) -> Tensor:
        """Return a new tensor that holds `function` of each element.

        The function takes and returns one number. It may branch, and needs no decorator. Where
        `pred` is false, it has no effect and cannot fail, and the result is arbitrary.
        """
        if not callable(function) or not _takes_one_argument(function):
            raise TraceError(f"`map` takes a function of one number, not {function!r}")
        if str(getattr(function, "__module__", "")).partition(".")[0] == "torch":
            name = getattr(function, "__name__", type(function).__name__)
            raise ForeignOperandError(
                f"torch's `{name}` takes torch's tensors, but this needs a function of one number",
                "Use one from cute.math, such as `cute.math.tanh`, or `lambda x: max(x, 0)`.",
            )
        return self.engine.map(self, function, pred)

    @overload
    def reduce(
        self, op: str | Callable[..., ScalarLike], modes: None = None
    ) -> DynamicNumber | Any: ...
    @overload
    def reduce(self, op: str | Callable[..., ScalarLike], modes: IntTuple) -> Tensor: ...
    def reduce(self, op: str | Callable[..., ScalarLike], modes: IntTuple | None = None) -> object:
        """Combine all elements into one number, or those along `modes`, which keep extent 1.

        `op` is "sum", "max", "min" or an associative function. `modes` is a mode's number or a
        tuple of them, in which a tuple is the path to a nested mode.
        """
        if not algebra.is_static(self.shape) or not algebra.size(self):
            raise TraceError(f"a reduction needs a static shape with elements, unlike {self}")
        function = operations.as_operation(op)
        result = self.engine.reduce(self, function, modes)
        return result[0] if modes is None else result

    @overload
    def sum(self, modes: None = None) -> DynamicNumber | Any: ...
    @overload
    def sum(self, modes: IntTuple) -> Tensor: ...
    def sum(self, modes: IntTuple | None = None) -> object:
        """Return the sum of all elements, or the sums along `modes`, as `reduce` does."""
        return self.reduce("sum", modes)

    @overload
    def max(self, modes: None = None) -> DynamicNumber | Any: ...
    @overload
    def max(self, modes: IntTuple) -> Tensor: ...
    def max(self, modes: IntTuple | None = None) -> object:
        """Like `sum`, for the largest element."""
        return self.reduce("max", modes)

    @overload
    def min(self, modes: None = None) -> DynamicNumber | Any: ...
    @overload
    def min(self, modes: IntTuple) -> Tensor: ...
    def min(self, modes: IntTuple | None = None) -> object:
        """Like `sum`, for the smallest element."""
        return self.reduce("min", modes)

    def _operate(self, function: Callable[..., object], *operands: TensorOrScalar) -> Tensor:
        return self.engine.apply(function, self, *operands)

    __iadd__ = _in_place(operator.add)
    __isub__ = _in_place(operator.sub)
    __imul__ = _in_place(operator.mul)
    __itruediv__ = _in_place(operator.truediv)
    __ifloordiv__ = _in_place(operator.floordiv)
    __imod__ = _in_place(operator.mod)
    __ipow__ = _in_place(operator.pow)
    __iand__ = _in_place(operator.and_)
    __ior__ = _in_place(operator.or_)
    __ixor__ = _in_place(operator.xor)
    __ilshift__ = _in_place(operator.lshift)
    __irshift__ = _in_place(operator.rshift)

    def __call__(self, *coord: object) -> NoReturn:
        raise TraceError("a tensor is not called", "Index it with brackets, as in `t[i, None]`.")

    def __bool__(self) -> bool:
        raise TraceError(
            "a tensor has no single truth value",
            "Test one element of it. For each element, use cute.math.where, maximum or minimum.",
        )

    if not TYPE_CHECKING:  # a type checker would take it for a source of any attribute

        def __getattr__(self, name: str) -> NoReturn:
            raise _SPELLINGS.no_attribute("a Tensor", name)

    def __iter__(self) -> Iterator[DynamicNumber | Any]:
        return (self[i] for i in range(algebra.size(self)))

    def numpy(self) -> np.ndarray:
        """Return an array with an axis per mode: a view if strides can express it, else a copy."""
        return self.engine.numpy(self)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.engine.numpy(self, copy is not False), dtype=dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.engine.export(self, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.engine.dlpack_device()

    def __repr__(self) -> str:
        place = "declared" if isinstance(self.engine, DeclaredEngine) else self.engine.space
        masked = ", masked" if self.bounds else ""
        return f"Tensor({self.dtype}, {self.layout}, {self.device or place}{masked})"


TensorOrScalar: TypeAlias = Tensor | ScalarLike | np.ndarray
"""What a tensor stores, computes with or is predicated by. Arrays only work on the host."""


def view(
    engine: Engine,
    layout: Layout | ComposedLayout,
    offset: Int = 0,
    bounds: tuple[Bound, ...] = (),
    indices: indexing.Indices = (),
) -> Tensor:
    """Return the tensor with these parts."""
    tensor = object.__new__(Tensor)
    tensor.engine = engine
    tensor.layout = layout
    tensor.offset = offset
    tensor.bounds = bounds
    tensor._indices = indices
    return tensor


def _fits_exactly(number: ScalarLike, dtype: DType) -> bool:
    """Return whether an integer type holds `number` exactly, or that is only known at run time."""
    is_known = isinstance(number, int | float | np.number)
    return not is_known or bool(dtype.min <= number <= dtype.max and number == int(number))


def _takes_one_argument(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function, follow_wrapped=False).bind(0)
    except TypeError:
        return False
    except ValueError:  # Some built-in functions have no signature.
        pass
    return True


def indices_of(tensor: Tensor) -> indexing.Indices:
    """Return the run-time indices that led to a view, which the simulator checks."""
    return tensor._indices


def subscript(tensor: Tensor, coord: Subscript, hint: str = "") -> tuple[Tensor, bool]:
    """Return the view that `tensor[coord]` names, and whether it is more than an element."""
    entries = indexing.normalise(coord, tensor.shape)
    if isinstance(entries, tuple) and any(isinstance(entry, slice) for entry in entries):
        modes = zip(entries, algebra.product_each(tensor.shape), strict=True)
        parts = tuple(indexing.resolve(x, n) if isinstance(x, slice) else None for x, n in modes)
        tensor = tensor._narrowed(parts)
        entries = tuple(None if isinstance(x, slice) else x for x in entries)
    return tensor._sliced(entries, hint), algebra.has_underscore(entries)


def plain_layout(tensor: Tensor) -> Layout:
    """Return the tensor's layout without its swizzle."""
    return algebra.inner_layout(tensor.layout, "a tensor")


def check_same_dtype(source: Tensor, destination: Tensor) -> None:
    """Refuse a copy between different types."""
    if source.dtype is not destination.dtype:
        raise TraceError(
            f"this copies {source.dtype} to {destination.dtype}, and a copy never converts",
            f"Convert the source first: `source.to({destination.dtype!r})`.",
        )


def require_tensor(value: object, role: str) -> Tensor:
    """Return `value` if it is a tensor, and refuse anything else."""
    if not isinstance(value, Tensor):
        advice = (
            "Arrays become tensors as arguments of a @cute.jit or @cute.kernel function: is that "
            "decorator missing? At a prompt, use cute.from_dlpack."
        )
        if isinstance(value, Layout | ComposedLayout):
            advice = "Use cute.make_tensor; or on the layout, zipped_divide, upcast or downcast."
            raise LayoutError(f"{role} must be a tensor, not the layout {value}", advice)
        raise TraceError(f"{role} must be a tensor, not a {type(value).__name__}", advice)
    return value
