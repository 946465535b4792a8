"""`transpose`, and the copy between any two strided tensors that it rests on."""

from __future__ import annotations

from typing import Any

import cute_py as cute
from cute_py.ops import checks
from cute_py.ops.copies.transpose import TransposeTiling, launch_transpose
from cute_py.ops.modes import fastest_first, shape_of
from cute_py.ops.pointwise.kernel import apply, common_modes

_UNSIGNED = {8: cute.uint8, 16: cute.uint16, 32: cute.uint32, 64: cute.uint64}
_MIN_TRANSPOSED = 256  # smaller matrices would leave most of a block idle


@cute.jit
def transpose(
    x: Any, dim0: cute.Constexpr[int] = -2, dim1: cute.Constexpr[int] = -1, *, out: Any = None
) -> Any:
    """Return a copy of `x` with two modes swapped: `out`, or a new row-major array.

    >>> import numpy as np
    >>> transpose(np.arange(6).reshape(2, 3)).ravel()
    array([0, 3, 1, 4, 2, 5])
    """
    checks.check_array("transpose", "x", x)
    first = checks.checked_dim("transpose", "dim0", dim0, x.ndim)
    second = checks.checked_dim("transpose", "dim1", dim1, x.ndim)
    order = tuple({first: second, second: first}.get(i, i) for i in range(x.ndim))
    swapped = x if first == second else cute.select(x, order)
    out = checks.result_array("transpose", out, shape_of(swapped), x.dtype, {"x": x})
    copy_strided(swapped, out)
    return out


def copy_strided(
    source: cute.Tensor, target: cute.Tensor, tiling: TransposeTiling | None = None
) -> None:
    """Launch a copy of one plain tensor to another of its shape. In one type, it keeps the bits."""
    if cute.size(target) == 0:
        return
    if source.dtype is not target.dtype:
        apply(lambda number: number, [source], target)
        return
    source, target = map(as_bits, (source, target))
    modes = common_modes(target, source)
    along = cute.static(_contiguous_mode, tuple(mode[2] for mode in modes))
    if along == 0 or modes[0][0] * modes[along][0] < _MIN_TRANSPOSED:
        apply(lambda bits: bits, [source], target)
    else:
        modes.insert(1, modes.pop(along))
        launch_transpose(source, target, modes, tiling)


def as_bits(tensor: cute.Tensor) -> cute.Tensor:
    """Return the tensor as unsigned integers, so that all types of one width share a kernel."""
    return cute.recast(tensor, _UNSIGNED[tensor.dtype.bits])


def _contiguous_mode(strides: tuple[int, ...]) -> int:
    return fastest_first(strides)[0] if strides[0] else 0
