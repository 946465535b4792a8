"""`conv2d` and `conv3d`: check their arguments, allocate the result and pick a kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import cute_py as cute
from cute_py.ops import checks
from cute_py.ops.convolution import gather
from cute_py.ops.convolution.arguments import (
    as_one_mode,
    batched,
    channels_last,
    check_operands,
    vector_pixels,
    windows_of,
)
from cute_py.ops.convolution.heuristic import choose
from cute_py.ops.copies.dispatch import copy_strided
from cute_py.ops.gemm import hopper
from cute_py.ops.gemm.problem import BatchedOperand, EpilogueFusion, GemmProblem
from cute_py.ops.gemm.warp_tiles import WarpTiling
from cute_py.ops.modes import UNIT, modes_of, with_modes

Steps = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]


@cute.jit
def conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: cute.Constexpr[Steps] = 1,
    padding: cute.Constexpr[Padding] = 0,
    dilation: cute.Constexpr[Steps] = 1,
    epilogue: Callable[[Any], Any] | None = None,
    *,
    out: Any = None,
) -> Any:
    """Return `epilogue` of `torch.nn.functional.conv2d` with these arguments, rounded once.

    The result is `out`, or a new array that is channels-last if `x` is, which is fastest. It has
    no gradient.

    >>> import numpy as np
    >>> conv2d(np.ones((1, 2, 3), np.float16), np.ones((1, 1, 3, 3), np.float16), padding="same")
    array([[[4., 6., 4.],
            [4., 6., 4.]]], dtype=float16)
    """
    return convolve(2, x, weight, bias, (stride, padding, dilation), epilogue, out)


@cute.jit
def conv3d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: cute.Constexpr[Steps] = 1,
    padding: cute.Constexpr[Padding] = 0,
    dilation: cute.Constexpr[Steps] = 1,
    epilogue: Callable[[Any], Any] | None = None,
    *,
    out: Any = None,
) -> Any:
    """Like `conv2d`, for `x` (N, C, D, H, W) and `weight` (filters, C, D, H, W).

    >>> import numpy as np
    >>> conv3d(np.ones((1, 2, 2, 3), np.float16), np.ones((1, 1, 2, 2, 2), np.float16))
    array([[[[8., 8.]]]], dtype=float16)
    """
    return convolve(3, x, weight, bias, (stride, padding, dilation), epilogue, out)


def convolve(
    axes: int,
    x: Any,
    weight: Any,
    bias: Any,
    spacing: tuple[Any, Any, Any],
    epilogue: Any,
    out: Any,
    plan: Any = None,
) -> Any:
    """Convolve over so many `axes`. `spacing` is the stride, the padding and the dilation.

    `plan` overrides the choice: a `HopperConfig` for TMA, or a `WarpTiling` for gathering.
    """
    name = f"conv{axes}d"
    check_operands(name, axes, x, weight, bias, epilogue)
    windows = windows_of(batched(x, axes), cute.static(weight.shape[2:]), *spacing)
    shape = (*x.shape[: -axes - 1], weight.shape[0], *windows.extents)
    if out is None and x.shape[-axes - 1] > 1 and x.layout.stride[-axes - 1] == 1:
        out = cute.empty(shape, like=x, strides=channels_last(shape, axes))
    else:
        inputs = {"x": x, "weight": weight, "bias": bias}
        out = checks.result_array(name, out, shape, x.dtype, inputs)
    if cute.size(out) == 0:
        return out
    target = batched(out, axes)
    if (c := _as_product(target)) is not None:
        _multiply(windows, weight, bias, epilogue, c, plan)
    else:
        scratch = cute.empty(target.shape, like=out, strides=channels_last(target.shape, axes))
        _multiply(windows, weight, bias, epilogue, _as_product(scratch), plan)
        copy_strided(scratch, target)
    return out


def _as_product(result: cute.Tensor) -> cute.Tensor | None:
    """Return (pixel, filter, 1), if that is a view with contiguous rows."""
    images, filters, *axes = modes_of(result)
    pixels = as_one_mode([images, *axes])
    if pixels is None or filters[1] != 1:
        return None
    return with_modes(result, pixels, (filters[0], 1), UNIT)


def _multiply(
    windows: cute.Im2col, weight: cute.Tensor, bias: Any, epilogue: Any, c: Any, plan: Any
) -> None:
    windows = replace(windows, images=vector_pixels(windows.images, slice(1, 2)))
    weight = vector_pixels(weight, slice(1, None), joined=True)
    filters, channels, *axes = modes_of(weight)
    joined: Any = as_one_mode(axes)  # `vector_pixels` has seen to that
    taps = with_modes(weight, filters, channels, joined)
    if bias is not None:
        bias = with_modes(bias, (c.shape[0], 0), *modes_of(bias), UNIT)
    fusion = EpilogueFusion(bias=bias, epilogue=epilogue)
    problem = GemmProblem(BatchedOperand(windows, None), BatchedOperand(taps, None), c, fusion)
    if isinstance(plan, WarpTiling) or not (hopper.can_solve(problem) and windows.fits_tma):
        return gather.convolve(problem, weight, plan)
    case = windows.shape, filters[0], not fusion.is_empty, cute.target_of(c).sm_count
    hopper.gemm(problem, plan or cute.static(choose, *case))
