"""`SparseTensor`, a checked copy of a sparse matrix as its kernels read it, and `spmm`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

import cute_py as cute
from cute_py.ops import checks
from cute_py.ops.copies.transpose import copy_strided
from cute_py.ops.modes import UNIT, modes_of, shape_of, with_modes
from cute_py.ops.pointwise import elementwise
from cute_py.ops.sparse import csr, structured
from cute_py.tensor import Device

Function = TypeVar("Function", bound=Callable[..., object])


@dataclass(frozen=True, init=False, eq=False, repr=False)
class SparseTensor:
    """A matrix in the format "CSR" or "2:4", for `spmm`. It copies its arrays, and never changes.

    Row i has the `values` from `row_offsets[i]` up to `row_offsets[i + 1]`, in those `columns`.
    They may come in any order, and repeated ones add up. It lives on the device of `values`.

    >>> SparseTensor([5.0, 7.0], ([0, 0, 2], [2, 0]), (2, 3)).to_dense()
    array([[0., 0., 0.],
           [7., 0., 5.]])
    """

    shape: tuple[int, int]
    format: str
    dtype: cute.DType
    _arrays: tuple[Any, ...]
    _partial_rows: int = 0

    def __init__(
        self, values: object, indices: Sequence[object], shape: Sequence[int], format: str = "CSR"
    ) -> None:
        if _checked_format(format) != "CSR":
            raise cute.LaunchError(
                "a 2:4 SparseTensor is not made from indices",
                'Call `SparseTensor.from_dense(x, format="2:4")`.',
            )
        if not isinstance(indices, tuple | list) or len(indices) != 2:
            raise cute.LaunchError(
                f"`indices` is the pair (row_offsets, columns), not {type(indices).__name__}"
            )
        values = _array(values, "values", 1, checks.FLOATS)
        offsets, columns = map(_array, indices, ("row_offsets", "columns"))
        self._set_csr(map(_on_host, (values, offsets, columns)), _checked_shape(shape), values)

    @classmethod
    def from_dense(cls, x: object, format: str = "CSR") -> SparseTensor:
        """Return a matrix's nonzeros. For "2:4", each four columns of a row have at most two."""
        result = object.__new__(cls)
        if _checked_format(format) == "2:4":
            x = _array(x, "x", 2, (cute.float16, cute.bfloat16))
            result._set(cute.from_dlpack(x).shape, "2:4", *structured.compress(x))
            return result
        x = _array(x, "x", 2, checks.FLOATS)
        dense = _on_host(x)
        rows, columns = np.nonzero(dense != 0)
        offsets = np.searchsorted(rows, np.arange(len(dense) + 1))
        result._set_csr((dense[rows, columns], offsets, columns), dense.shape, x)
        return result

    @classmethod
    def from_csr(cls, matrix: Any) -> SparseTensor:
        """Return a copy of a CSR matrix of torch, SciPy or CuPy."""
        if str(getattr(matrix, "layout", "")) == "torch.sparse_csr":
            indices = matrix.crow_indices(), matrix.col_indices()
            return cls(matrix.values(), indices, _checked_shape(tuple(matrix.shape)))
        if getattr(matrix, "format", None) == "csr":
            return cls(matrix.data, (matrix.indptr, matrix.indices), matrix.shape)
        kind = getattr(matrix, "layout", type(matrix).__name__)
        raise cute.LaunchError(
            f"from_csr takes a CSR matrix of torch, SciPy or CuPy, not {kind}",
            "Call `.to_sparse_csr()` or `.tocsr()` on it, or use `SparseTensor.from_dense`.",
        )

    @property
    def device(self) -> Device | None:
        """Where its arrays are."""
        return cute.from_dlpack(self._arrays[0]).device

    def to_dense(self) -> Any:
        """Return a new row-major array, of the kind that the matrix was made from."""
        arrays = [_on_host(x) for x in self._arrays]
        if self.format == "CSR":
            dense = csr.expand(csr.Segments(*arrays), self.shape)
        else:
            dense = structured.expand(arrays[0], arrays[1], self.shape)
        return _placed(dense, self._arrays[0])

    def __matmul__(self, dense: cute.ArrayLike) -> Any:
        return spmm(self, dense)

    def __repr__(self) -> str:
        return f"SparseTensor({self.format}, shape={self.shape}, dtype={self.dtype})"

    def _set_csr(self, arrays: Iterable[np.ndarray], shape: csr.Shape, like: object) -> None:
        values, offsets, columns = arrays
        cut = csr.cut(values, offsets, columns, shape)
        self._set(shape, "CSR", *(_placed(x, like) for x in cut))
        vars(self).update(_partial_rows=int(cut.splits[:, 1].max(initial=0)))

    def _set(self, shape: csr.Shape, format: str, *arrays: object) -> None:
        dtype = cute.from_dlpack(arrays[0]).dtype
        vars(self).update(shape=shape, format=format, dtype=dtype, _arrays=arrays)


def _checked_format(format: object) -> str:
    if not isinstance(format, str) or format.strip().upper() not in ("CSR", "2:4"):
        raise cute.LaunchError(f'a SparseTensor\'s format is "CSR" or "2:4", not {format!r}')
    return format.strip().upper()


def _checked_shape(shape: Iterable[int]) -> tuple[int, int]:
    try:
        rows, columns = map(operator.index, shape)
    except (TypeError, ValueError):
        rows = columns = -1
    if min(rows, columns) < 0 or max(rows, columns) >= 2**63:
        raise cute.LaunchError(f"a SparseTensor's shape is (rows, columns), not {shape!r}")
    return rows, columns


def _array(
    given: object, name: str, ndim: int | None = None, dtypes: Collection[cute.DType] | None = None
) -> object:
    """Return an array as it is, and a list as NumPy's."""
    try:
        array = np.array(given) if isinstance(given, list | tuple | range) else given
        tensor = cute.from_dlpack(array)
    except (cute.CuteError, TypeError, ValueError) as error:
        raise cute.LaunchError(f"SparseTensor cannot read `{name}` as an array: {error}") from None
    checks.checked_array("SparseTensor", name, tensor, dtypes)
    if ndim not in (None, tensor.ndim):
        kind = "vector" if ndim == 1 else "matrix"
        raise cute.LaunchError(f"`{name}` is a {kind}, but its shape is {tensor.shape}")
    return array


def _on_host(array: object) -> np.ndarray:
    return cute.to_host(array).numpy()


def _placed(array: np.ndarray, like: Any) -> object:
    """Return a copy of a NumPy array, of the kind and on the device of `like`."""
    device = cute.from_dlpack(like).device
    if device and device.kind != "cpu":
        return _copy(like, cute.to_device(np.ascontiguousarray(array), device.index))
    copy = cute.empty(array.shape, array.dtype, like=like)
    cute.from_dlpack(copy).numpy()[...] = array
    _declare_source(copy, like)
    return copy


def _known_as(name: str) -> Callable[[Function], Function]:
    """Give a private host function, for its errors, the name that its users call."""

    def rename(function: Function) -> Function:
        function.__name__ = name
        return function

    return rename


@cute.jit
@_known_as("SparseTensor")
def _copy(like: cute.Tensor, source: cute.Tensor) -> cute.Tensor:
    copy: cute.Tensor = cute.empty(source.shape, source.dtype, like=like)
    flat = cute.Layout(cute.size(source))
    copy_strided(cute.make_tensor(source, flat), cute.make_tensor(copy, flat))
    _declare_source(copy, like)
    return copy


def _declare_source(copy: object, source: object) -> None:
    """Tell autograd that values which went through NumPy depend on `source`.

    It learns that from a kernel's arguments, so a kernel that takes `source` rewrites one value.
    """
    copy, source = map(cute.from_dlpack, (copy, source))
    if copy.dtype.is_float and cute.size(copy) > 0 and cute.size(source) > 0:
        first, of_source = (x[:1, *[0] * (x.ndim - 1)] for x in (copy, source))
        elementwise(lambda value, _: value, first, of_source, out=first)


def spmm(a: SparseTensor, b: cute.ArrayLike, out: cute.ArrayLike | None = None) -> Any:
    """Return `a @ b`, for a sparse `a` (M, K) and a dense `b`, (K, N) or (K,), of the same type.

    The result is `out`, or a new row-major array of the kind that `b` is. It repeats bit for bit.

    >>> import numpy as np
    >>> spmm(SparseTensor.from_dense(np.array([[0.0, 2.0], [0.0, 0.0]])), np.array([1.0, 3.0]))
    array([6., 0.])
    """
    if not isinstance(a, SparseTensor):
        raise cute.LaunchError(
            f"spmm takes a SparseTensor as `a`, not {type(a).__name__}",
            "Make one with `SparseTensor.from_dense` or `SparseTensor.from_csr`.",
        )
    # `b` comes first, since a host function's result is of the kind of its first array.
    rest: tuple[Any, ...] = (*a._arrays, a._partial_rows) if a.format == "CSR" else a._arrays
    return _spmm(b, out, *a.shape, *rest)


@cute.jit
@_known_as("spmm")
def _spmm(
    b: object,
    out: object,
    m: cute.Int,
    k: cute.Int,
    a: cute.Tensor,
    indices: cute.Tensor,
    table: cute.Tensor | None = None,
    splits: cute.Tensor | None = None,
    partial_rows: cute.Int | None = None,
) -> cute.Tensor:
    """Multiply by the values `a`. A 2:4 matrix has only them and the `indices`, its positions."""
    b = checks.checked_array("spmm", "b", b)
    if b.ndim not in (1, 2) or shape_of(b)[0] != k:
        raise cute.LaunchError(
            f"spmm takes (M, K) and (K, N) or (K,), but `a` is {cute.static((m, k))} and `b` is "
            f"{checks.shown_shape(b)}"
        )
    if b.dtype is not a.dtype:
        raise cute.LaunchError(f"`b` is {b.dtype}, but `a` is {a.dtype}", "Convert one.")
    out = checks.result_array("spmm", out, (m, *shape_of(b)[1:]), b=b)
    if table is None or splits is None or partial_rows is None:
        structured.multiply((a, indices), _matrix(b), _matrix(out))
    elif cute.size(out) > 0:
        segments = csr.Segments(a, indices, table, splits)
        csr.multiply(segments, partial_rows, _matrix(b), _matrix(out))
    return out


def _matrix(x: cute.Tensor) -> cute.Tensor:
    """Return a vector as a column, and a matrix as it is."""
    return with_modes(x, *[*modes_of(x), UNIT][:2])
