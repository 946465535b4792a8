"""`conv2d` and `conv3d`: check their arguments, allocate the result and pick a kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import cute_py as cute
from cute_py.hardware import VECTOR_BYTES
from cute_py.ops import checks
from cute_py.ops.convolution import heuristic
from cute_py.ops.convolution.arguments import (
    Padding,
    Steps,
    batched,
    channels_last,
    check_operands,
    joined,
    vector_pixels,
    windows_of,
)
from cute_py.ops.copies.dispatch import copy_strided
from cute_py.ops.gemm import ampere, hopper
from cute_py.ops.gemm.fusion import Activation, EpilogueFusion
from cute_py.ops.gemm.problem import BatchedOperand, GemmProblem
from cute_py.ops.modes import UNIT, modes_of, with_modes
from cute_py.pipeline import WarpTiling

Config = hopper.HopperConfig | WarpTiling | None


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
    x: cute.Tensor,
    weight: cute.Tensor,
    bias: cute.Tensor | None,
    spacing: tuple[Steps, Padding, Steps],
    epilogue: Activation | None,
    out: cute.Tensor | None,
    config: Config = None,
) -> cute.Tensor:
    """Convolve over so many `axes`. `spacing` is the stride, the padding and the dilation.

    `config` overrides the heuristic: a `HopperConfig` for TMA, or a `WarpTiling` for gathering.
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
    target = result = batched(out, axes)
    images, filters, *spatial = modes_of(target)
    if len(joined([images, *spatial])) > 1 or filters[1] != 1:  # C needs (pixel, filter) rows.
        result = cute.empty(target.shape, like=out, strides=channels_last(target.shape, axes))
        images, filters, *spatial = modes_of(result)
    c = with_modes(result, *joined([images, *spatial]), (filters[0], 1), UNIT)
    if bias is not None:
        bias = with_modes(bias, (c.shape[0], 0), *modes_of(bias), UNIT)
    _implicit_gemm(windows, weight, c, EpilogueFusion(bias=bias, epilogue=epilogue), config)
    if result is not target:
        copy_strided(result, target)
    return out


def _implicit_gemm(
    windows: cute.Im2col,
    weight: cute.Tensor,
    c: cute.Tensor,
    fusion: EpilogueFusion,
    config: Config,
) -> None:
    """Multiply the windows by the filters: with TMA's im2col mode, or gathered by `cp.async`."""
    windows = replace(windows, images=vector_pixels(windows.images, slice(1, 2)))
    weight = vector_pixels(weight, slice(1, None), joins_axes=True)
    filters, channels, *axes = modes_of(weight)
    taps = with_modes(weight, filters, channels, *joined(axes))
    problem = GemmProblem(BatchedOperand(windows, None), BatchedOperand(taps, None), c, fusion)
    sm_count = cute.target_of(c).sm_count
    if not isinstance(config, WarpTiling) and hopper.can_solve(problem) and windows.fits_tma:
        sizes = windows.shape, filters[0], not fusion.is_empty, sm_count
        return hopper.gemm(problem, config or cute.static(heuristic.choose, *sizes))
    # Each filter is an image with one window, so it too is gathered, with zeros for padding.
    problem = replace(problem, b=BatchedOperand(cute.Im2col(weight, weight.shape[2:]), None))
    if not isinstance(config, WarpTiling):
        config = cute.static(heuristic.choose_for_gathering, problem.sizes, weight.dtype, sm_count)
    depth = problem.taps * cute.round_up(channels[0], weight.dtype.count_in(VECTOR_BYTES))
    ampere.launch(problem, config, depth)
