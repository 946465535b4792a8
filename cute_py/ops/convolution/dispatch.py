"""`conv2d` and `conv3d`: check their arguments, allocate the result and pick a kernel."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import cute_py as cute
from cute_py.hardware import VECTOR_BYTES
from cute_py.ops import checks
from cute_py.ops.checks import shown_shape
from cute_py.ops.copies.transpose import copy_strided
from cute_py.ops.gemm import ampere, hopper
from cute_py.ops.gemm.fusion import EpilogueFusion, Form
from cute_py.ops.gemm.hopper import HopperConfig
from cute_py.ops.gemm.markers import Function
from cute_py.ops.gemm.problem import BatchedOperand, GemmProblem
from cute_py.ops.gemm.results import Epilogue
from cute_py.ops.gemm.tuning import heuristic
from cute_py.ops.modes import UNIT, Mode, dense_strides, merged, modes_of, shape_of, with_modes
from cute_py.pipeline import WarpTiling, assume_vectors, has_vectors

Config = HopperConfig | WarpTiling | None
Steps = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]


@cute.jit
def conv2d(
    x: cute.ArrayLike,
    weight: cute.ArrayLike,
    bias: cute.ArrayLike | None = None,
    stride: cute.Constexpr[Steps] = 1,
    padding: cute.Constexpr[Padding] = 0,
    dilation: cute.Constexpr[Steps] = 1,
    epilogue: Callable[[Any], Any] | None = None,
    *,
    out: cute.ArrayLike | None = None,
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
    x: cute.ArrayLike,
    weight: cute.ArrayLike,
    bias: cute.ArrayLike | None = None,
    stride: cute.Constexpr[Steps] = 1,
    padding: cute.Constexpr[Padding] = 0,
    dilation: cute.Constexpr[Steps] = 1,
    epilogue: Callable[[Any], Any] | None = None,
    *,
    out: cute.ArrayLike | None = None,
) -> Any:
    """Like `conv2d`, for `x` (N, C, D, H, W) and `weight` (filters, C, D, H, W).

    >>> import numpy as np
    >>> conv3d(np.ones((1, 2, 2, 3), np.float16), np.ones((1, 1, 2, 2, 2), np.float16))
    array([[[[8., 8.]]]], dtype=float16)
    """
    return convolve(3, x, weight, bias, (stride, padding, dilation), epilogue, out)


def convolve(
    axes: int,
    x: object,
    weight: object,
    bias: object,
    spacing: tuple[Steps, Padding, Steps],
    epilogue: Function | None,
    out: object,
    config: Config = None,
) -> cute.Tensor:
    """Convolve over so many `axes`. `spacing` is the stride, the padding and the dilation.

    `config` overrides the heuristic: a `HopperConfig` for TMA, or a `WarpTiling` for gathering.
    """
    name = f"conv{axes}d"
    x = checks.checked_array(name, "x", x, checks.FLOATS)
    weight = checks.checked_array(name, "weight", weight)
    bias = None if bias is None else checks.checked_array(name, "bias", bias, checks.FLOATS)
    checks.check_cp_async(name, x)
    _check_operands(axes, x, weight, bias)
    fusion = EpilogueFusion(epilogue=epilogue)
    forms, is_tuple = fusion.forms(x.dtype.accumulator, [x.dtype])
    if is_tuple or fusion.is_pairwise or forms[0][0] != Form():
        raise cute.TraceError(f"the `epilogue` of {name} takes one number and returns one")
    windows = _windows(_batched(x, axes), cute.static(weight.shape[2:]), *spacing)
    shape = (*x.shape[: -axes - 1], weight.shape[0], *windows.extents)
    if out is None and x.shape[-axes - 1] > 1 and x.layout.stride[-axes - 1] == 1:
        out = _empty_channels_last(shape, axes, like=x)
    else:
        out = checks.result_array(name, out, shape, x=x, weight=weight, bias=bias)
    if cute.size(out) == 0:
        return out
    target = result = _batched(out, axes)
    images, filters, *spatial = modes_of(target)
    if len(_joined([images, *spatial])) > 1 or filters[1] != 1:  # C needs (pixel, filter) rows.
        result = _empty_channels_last(target.shape, axes, like=out)
        images, filters, *spatial = modes_of(result)
    c = with_modes(result, *_joined([images, *spatial]), (filters[0], 1), UNIT)
    if bias is not None:
        fusion = replace(fusion, bias=with_modes(bias, (c.shape[0], 0), *modes_of(bias), UNIT))
    _implicit_gemm(windows, weight, c, fusion, config)
    if result is not target:
        copy_strided(result, target)
    return out


def _check_operands(
    axes: int, x: cute.Tensor, weight: cute.Tensor, bias: cute.Tensor | None
) -> None:
    if weight.dtype is not x.dtype:
        raise cute.LaunchError(f"`weight` is {weight.dtype}, but `x` is {x.dtype}", "Convert one.")
    spatial = ", ".join("DHW"[-axes:])
    fits = x.ndim in (axes + 1, axes + 2) and weight.ndim == axes + 2
    if not fits or x.shape[-axes - 1] != weight.shape[1]:
        raise cute.LaunchError(
            f"conv{axes}d takes `x` as (N, C, {spatial}) or (C, {spatial}) and `weight` as "
            f"(filters, C, {spatial}), but they are {shown_shape(x)} and {shown_shape(weight)}",
            "Channels-last arrays have these shapes too, with other strides. There are no groups.",
        )
    if cute.size((x.shape[-axes - 1 :], weight.shape[1:])) == 0:
        raise cute.LaunchError(
            f"conv{axes}d takes no empty image or filter, but `x` is {shown_shape(x)} and "
            f"`weight` is {shown_shape(weight)}"
        )
    if bias is not None and shape_of(bias) != weight.shape[:1]:
        raise cute.LaunchError(
            f"`bias` needs one entry for each filter of `weight`, {shown_shape(weight)}, but is "
            f"{shown_shape(bias)}"
        )


def _windows(
    images: cute.Tensor, filter: tuple[int, ...], stride: Steps, padding: Padding, dilation: Steps
) -> cute.Im2col:
    """Return the windows for torch's forms of the arguments."""
    try:
        if padding == "valid":
            padding = 0
        elif padding == "same":
            padding = _same_padding(filter, stride, dilation)
        elif isinstance(padding, str):
            raise cute.LayoutError(f'`padding` takes numbers, "same" or "valid", not {padding!r}')
        return cute.Im2col(images, filter, stride, padding, dilation)
    except cute.LayoutError as error:
        raise cute.LaunchError(error.problem) from None


def _same_padding(filter: tuple[int, ...], stride: Steps, dilation: Steps) -> list[tuple[int, int]]:
    # The windows of a one-tap filter check the arguments, and give them one entry for each axis.
    plain = cute.Im2col(cute.make_identity_tensor((1, 1, *filter)), 1, stride, 0, dilation)
    if max(plain.stride) > 1:
        raise cute.LayoutError(f'`padding="same"` needs a stride of 1, not {stride}')
    reaches = ((n - 1) * step for n, step in zip(filter, plain.dilation, strict=True))
    return [(reach // 2, reach - reach // 2) for reach in reaches]


def _batched(tensor: cute.Tensor, axes: int) -> cute.Tensor:
    """Return (N, C, axes...), with N of 1 if the tensor has no such mode."""
    return with_modes(tensor, *[UNIT, *modes_of(tensor)][-axes - 2 :])


def _joined(modes: Sequence[Mode]) -> list[Mode]:
    """Return the fewest modes, at least one, that count through `modes` with the last fastest."""
    return merged(modes[::-1]) or [modes[-1]]


def _empty_channels_last(
    shape: Sequence[cute.Int], axes: int, like: cute.Tensor, unit: int = 1
) -> cute.Tensor:
    channel = len(shape) - axes - 1
    order = [channel, *(mode for mode in reversed(range(len(shape))) if mode != channel)]
    return cute.from_dlpack(cute.empty(shape, like=like, strides=dense_strides(shape, order, unit)))


def _vector_pixels(images: cute.Tensor, fixed: slice, joins_axes: bool = False) -> cute.Tensor:
    """Return (N, C, axes...), or a copy if the channels of each pixel are not an aligned run.

    The extents of the modes `fixed` become static. With `joins_axes`, the axes make one mode.
    """
    shape = list(images.shape)
    shape[fixed] = cute.static(tuple(shape[fixed]))
    strides = [0 if extent == 1 else stride for extent, stride in modes_of(images)]
    if shape[1] == 1:
        strides[1] = 1
    pixels = cute.make_tensor(images, cute.Layout(shape, strides))
    if not has_vectors(pixels, 1) or (joins_axes and len(_joined(modes_of(images)[2:])) > 1):
        width = images.dtype.count_in(VECTOR_BYTES)
        pixels = _empty_channels_last(shape, len(shape) - 2, images, width)
        copy_strided(images, pixels)
    return assume_vectors(pixels, 1)


def _implicit_gemm(
    a: cute.Im2col, weight: cute.Tensor, c: cute.Tensor, fusion: EpilogueFusion, config: Config
) -> None:
    """Multiply the windows by the filters: with TMA's im2col mode, or gathered by `cp.async`."""
    a = replace(a, images=_vector_pixels(a.images, slice(1, 2)))
    weight = _vector_pixels(weight, slice(1, None), joins_axes=True)
    filters, channels, *axes = modes_of(weight)
    taps = with_modes(weight, filters, channels, *_joined(axes))
    problem = GemmProblem(
        BatchedOperand(a, None), BatchedOperand(taps, None), Epilogue.into(c, fusion)
    )
    if not isinstance(config, WarpTiling) and hopper.can_solve(problem) and a.fits_tma:
        return hopper.gemm(problem, config or heuristic.config_for(problem))
    # Each filter is an image with one window, so it too is gathered, with zeros for padding.
    problem = replace(problem, b=BatchedOperand(cute.Im2col(weight, weight.shape[2:]), None))
    if not isinstance(config, WarpTiling):
        tiling = cute.static(ampere.choose_tiling, problem.sizes, weight.dtype, cute.target_of(c))
        # With four warps on a large tile, no registers would be left for the rows' coordinates.
        narrower = {"n": 64} if weight.dtype is cute.float64 else {}
        config = replace(tiling, warps=(4, 2, 1), **narrower) if tiling.m == 128 else tiling
    depth = problem.taps * cute.round_up(channels[0], weight.dtype.count_in(VECTOR_BYTES))
    ampere.launch(problem, config, depth)
