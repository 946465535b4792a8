"""`SparseTensor`, a checked copy of a sparse matrix as its kernels read it, and `spmm`."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

import cute_py as cute
from cute_py.ops import checks
from cute_py.ops.copies.transpose import copy_strided
from cute_py.ops.modes import UNIT, modes_of, shape_of, with_modes
from cute_py.ops.pointwise import elementwise
from cute_py.ops.sparse import csr, structured
from cute_py.ops.sparse.csr import Segments, checked_format, checked_indices, checked_shape
from cute_py.pipeline import vector_ready

if TYPE_CHECKING:
    from cute_py.tensor import Device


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
    _partial_rows: int

    def __init__(
        self, values: object, indices: Sequence[object], shape: Sequence[int], format: str = "CSR"
    ) -> None:
        if checked_format(format) != "CSR":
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
        shape = checked_shape(shape)
        self._set_csr(_on_host(values), _on_host(offsets), _on_host(columns), shape, values)

    @classmethod
    def from_dense(cls, x: object, format: str = "CSR") -> SparseTensor:
        """Return a matrix's nonzeros. For "2:4", each four columns of a row have at most two."""
        result = object.__new__(cls)
        if checked_format(format) == "2:4":
            result._set_2_4(_array(x, "x", 2, (cute.float16, cute.bfloat16)))
            return result
        x = _array(x, "x", 2, checks.FLOATS)
        dense = _on_host(x)
        rows, columns = np.nonzero(dense != 0)
        offsets = np.searchsorted(rows, np.arange(len(dense) + 1))
        result._set_csr(dense[rows, columns], offsets, columns, dense.shape, x)
        return result

    @classmethod
    def from_csr(cls, matrix: Any) -> SparseTensor:
        """Return a copy of a CSR matrix of torch, SciPy or CuPy."""
        if str(getattr(matrix, "layout", "")) == "torch.sparse_csr":
            indices = matrix.crow_indices(), matrix.col_indices()
            return cls(matrix.values(), indices, checked_shape(tuple(matrix.shape)))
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

    def __matmul__(self, dense: Any) -> Any:
        return cute.spmm(self, dense)

    def __repr__(self) -> str:
        return f"SparseTensor({self.format}, shape={self.shape}, dtype={self.dtype})"

    def _set_csr(
        self,
        values: np.ndarray,
        offsets: np.ndarray,
        columns: np.ndarray,
        shape: tuple[int, int],
        like: object,
    ) -> None:
        cut = csr.cut(values, *checked_indices(len(values), offsets, columns, shape), shape[1])
        arrays = tuple(_placed(x, like) for x in cut)
        self._set(shape, "CSR", arrays, int(cut.splits[:, 1].max(initial=0)))

    def _set_2_4(self, x: Any) -> None:
        shape = cute.from_dlpack(x).shape
        values, positions, fault = structured.compress(x)
        number = int(_on_host(fault)[0])
        if number != structured.NO_FAULT:
            row, column = divmod(number, shape[1])
            raise cute.LaunchError(
                f"the matrix is not 2:4: row {row} has more than two nonzeros in columns {column} "
                f"to {min(column + 4, shape[1]) - 1}",
                'Prune it first, or use format="CSR".',
            )
        self._set(shape, "2:4", (values, positions), 0)

    def _set(
        self, shape: tuple[int, int], format: str, arrays: tuple[Any, ...], partial_rows: int
    ) -> None:
        dtype = cute.from_dlpack(arrays[0]).dtype
        vars(self).update(
            shape=shape, format=format, dtype=dtype, _arrays=arrays, _partial_rows=partial_rows
        )


def _array(
    given: object, name: str, ndim: int | None = None, dtypes: Collection[cute.DType] | None = None
) -> object:
    """Return an array as it is, and a list as NumPy's."""
    try:
        array = np.array(given) if isinstance(given, list | tuple | range) else given
        tensor = cute.from_dlpack(array)
    except (cute.CuteError, TypeError, ValueError) as error:
        raise cute.LaunchError(f"SparseTensor cannot read `{name}` as an array: {error}") from None
    checks.check_array("SparseTensor", name, tensor, dtypes)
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


@cute.jit
@checks.known_as("SparseTensor")
def _copy(like: cute.Tensor, source: cute.Tensor) -> cute.Tensor:
    copy = cute.empty(source.shape, source.dtype, like=like)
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
        first = _first(copy)
        elementwise(lambda value, _: value, first, _first(source), out=first)


def _first(tensor: cute.Tensor) -> cute.Tensor:
    return tensor[:1, *[0] * (tensor.ndim - 1)]


def spmm(a: SparseTensor, b: Any, out: Any = None) -> Any:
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
    if a.format == "CSR":
        return _spmm_csr(b, out, *a.shape, a._partial_rows, *a._arrays)
    return _spmm_2_4(b, out, *a.shape, *a._arrays)


@cute.jit
@checks.known_as("spmm")
def _spmm_csr(
    b: cute.Tensor,
    out: cute.Tensor | None,
    m: cute.Int,
    k: cute.Int,
    partial_rows: cute.Int,
    a: cute.Tensor,
    columns: cute.Tensor,
    table: cute.Tensor,
    splits: cute.Tensor,
) -> cute.Tensor:
    out = _result(a, b, out, m, k)
    if cute.size(out) > 0:
        csr.multiply(Segments(a, columns, table, splits), partial_rows, _matrix(b), _matrix(out))
    return out


@cute.jit
@checks.known_as("spmm")
def _spmm_2_4(
    b: cute.Tensor,
    out: cute.Tensor | None,
    m: cute.Int,
    k: cute.Int,
    a: cute.Tensor,
    positions: cute.Tensor,
) -> cute.Tensor:
    out = _result(a, b, out, m, k)
    checks.check_cp_async("a 2:4 product", b)
    if cute.size(out) > 0:
        multiply = (
            structured.multiply_on_hopper
            if cute.target_of(b).has("wgmma")
            else structured.multiply_on_ampere
        )
        multiply(*structured_operands(a, positions, b, out))
    return out


def structured_operands(
    values: cute.Tensor, positions: cute.Tensor, b: cute.Tensor, out: cute.Tensor
) -> tuple[cute.Tensor, ...]:
    """Return the tensors of a 2:4 product, with their modes as its kernels take them."""
    lines = (cute.select(x, (2, 1, 0)) for x in (values, positions))
    return *lines, vector_ready(cute.select(_matrix(b, 3), (1, 0, 2))), _matrix(out, 3)


def _result(
    a: cute.Tensor, b: cute.Tensor, out: cute.Tensor | None, m: cute.Int, k: cute.Int
) -> cute.Tensor:
    checks.check_array("spmm", "b", b)
    if b.ndim not in (1, 2) or shape_of(b)[0] != k:
        raise cute.LaunchError(
            f"spmm takes (M, K) and (K, N) or (K,), but `a` is {cute.static((m, k))} and `b` is "
            f"{checks.shown_shape(b)}"
        )
    if b.dtype is not a.dtype:
        raise cute.LaunchError(f"`b` is {b.dtype}, but `a` is {a.dtype}", "Convert one.")
    return checks.result_array("spmm", out, (m, *shape_of(b)[1:]), b.dtype, {"b": b})


def _matrix(x: cute.Tensor, rank: int = 2) -> cute.Tensor:
    """Return `x` with modes of extent 1 after its own."""
    return with_modes(x, *[*modes_of(x), UNIT, UNIT][:rank])
