"""`spmm`: checks its arguments, allocates the result and picks a kernel."""

from __future__ import annotations

from typing import Any

import cute_py as cute
from cute_py.ops import checks
from cute_py.ops.modes import UNIT, modes_of, shape_of, with_modes
from cute_py.ops.sparse import ampere, csr, hopper
from cute_py.ops.sparse.segments import Segments
from cute_py.ops.sparse.tensor import SparseTensor
from cute_py.pipeline import vector_ready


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
        multiply = hopper.multiply if cute.target_of(b).has("wgmma") else ampere.multiply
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
