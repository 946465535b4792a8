"""The arguments of a convolution, checked as torch would, and its arrays as the GEMM needs them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import cute_py as cute
from cute_py.hardware import VECTOR_BYTES
from cute_py.ops import checks
from cute_py.ops.copies.dispatch import copy_strided
from cute_py.ops.modes import UNIT, Mode, merged, modes_of, shape_of, with_modes


def check_operands(name: str, axes: int, x: Any, weight: Any, bias: Any, epilogue: Any) -> None:
    """Refuse what the convolution `name`, over so many `axes`, cannot take."""
    checks.check_array(name, "x", x, checks.FLOATS)
    checks.check_array(name, "weight", weight)
    checks.check_sm80(name, x)
    if weight.dtype is not x.dtype:
        raise cute.LaunchError(f"`weight` is {weight.dtype}, but `x` is {x.dtype}", "Convert one.")
    spatial = ", ".join("DHW"[-axes:])
    fits = x.ndim in (axes + 1, axes + 2) and weight.ndim == axes + 2
    if not fits or x.shape[-axes - 1] != weight.shape[1]:
        raise cute.LaunchError(
            f"{name} takes `x` as (N, C, {spatial}) or (C, {spatial}) and `weight` as "
            f"(filters, C, {spatial}), but they are {checks.shown_shape(x)} and "
            f"{checks.shown_shape(weight)}",
            "Channels-last arrays have these shapes too, with other strides. There are no groups.",
        )
    if cute.size((x.shape[-axes - 1 :], weight.shape[1:])) == 0:
        raise cute.LaunchError(
            f"{name} takes no empty image or filter, but `x` is {checks.shown_shape(x)} and "
            f"`weight` is {checks.shown_shape(weight)}"
        )
    if bias is not None:
        checks.check_array(name, "bias", bias, checks.FLOATS)
        if shape_of(bias) != weight.shape[:1]:
            raise cute.LaunchError(
                f"`bias` needs one entry for each filter of `weight`, "
                f"{checks.shown_shape(weight)}, but is {checks.shown_shape(bias)}"
            )
    checks.check_epilogue(epilogue)


def windows_of(
    images: cute.Tensor, filter: tuple[int, ...], stride: Any, padding: Any, dilation: Any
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


def _same_padding(filter: tuple[int, ...], stride: Any, dilation: Any) -> list[tuple[int, int]]:
    # The windows of a one-tap filter check the arguments, and give them one entry for each axis.
    plain = cute.Im2col(cute.make_identity_tensor((1, 1, *filter)), 1, stride, 0, dilation)
    if max(plain.stride) > 1:
        raise cute.LayoutError(f'`padding="same"` needs a stride of 1, not {stride}')
    reaches = ((n - 1) * step for n, step in zip(filter, plain.dilation, strict=True))
    return [(reach // 2, reach - reach // 2) for reach in reaches]


def batched(tensor: cute.Tensor, axes: int) -> cute.Tensor:
    """Return (N, C, axes...), with N of 1 if the tensor has no such mode."""
    return with_modes(tensor, *[UNIT, *modes_of(tensor)][-axes - 2 :])


def channels_last(shape: Sequence[Any], axes: int, unit: int = 1) -> list[Any]:
    """Return the strides with contiguous channels, padded to a multiple of `unit`."""
    channel = len(shape) - axes - 1
    strides, below = [1] * len(shape), cute.ceil_div(shape[channel], unit) * unit
    for mode in reversed(range(len(shape))):
        if mode != channel:
            strides[mode], below = below, below * shape[mode]
    return strides


def vector_pixels(images: cute.Tensor, fixed: slice, joined: bool = False) -> cute.Tensor:
    """Return (N, C, axes...), or a copy if the channels of each pixel are not an aligned run.

    The extents of the modes `fixed` become static. With `joined`, the axes merge into one mode.
    """
    width, shape = VECTOR_BYTES // images.dtype.bytes, list(images.shape)
    shape[fixed] = cute.static(tuple(shape[fixed]))
    strides = [0 if extent == 1 else stride for extent, stride in modes_of(images)]
    outer, step, *inner = strides
    fits = images.alignment >= VECTOR_BYTES and (step == 1 or shape[1] == 1)
    fits = fits and all(x % width == 0 and x >= 0 for x in (outer, *inner))
    if not fits or (joined and as_one_mode(modes_of(images)[2:]) is None):
        strides = channels_last(shape, len(inner), width)
        source, images = images, cute.empty(shape, like=images, strides=strides)
        copy_strided(source, images)
    strides = [
        1 if mode == 1 else cute.assume(stride, divisible_by=width, at_least=0)
        for mode, stride in enumerate(strides)
    ]
    return cute.make_tensor(images, cute.Layout(shape, strides))


def as_one_mode(modes: Sequence[Mode]) -> Mode | None:
    """Return the one mode that counts through `modes`, the last fastest, if there is one."""
    first, *others = merged(modes[::-1]) or [modes[-1]]
    return None if others else first
