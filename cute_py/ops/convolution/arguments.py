"""The arguments of a convolution, checked as torch would, and its arrays as the GEMM needs them."""

from __future__ import annotations

from collections.abc import Sequence

import cute_py as cute
from cute_py.hardware import VECTOR_BYTES
from cute_py.ops import checks
from cute_py.ops.copies.dispatch import copy_strided
from cute_py.ops.modes import UNIT, Mode, merged, modes_of, shape_of, with_modes
from cute_py.pipeline import assume_vectors, has_vectors

Steps = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]


def check_operands(
    name: str,
    axes: int,
    x: cute.Tensor,
    weight: cute.Tensor,
    bias: cute.Tensor | None,
    epilogue: object,
) -> None:
    """Refuse what the convolution `name`, over so many `axes`, cannot take."""
    checks.check_array(name, "x", x, checks.FLOATS)
    checks.check_array(name, "weight", weight)
    checks.check_cp_async(name, x)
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


def batched(tensor: cute.Tensor, axes: int) -> cute.Tensor:
    """Return (N, C, axes...), with N of 1 if the tensor has no such mode."""
    return with_modes(tensor, *[UNIT, *modes_of(tensor)][-axes - 2 :])


def channels_last(shape: Sequence[cute.Int], axes: int, unit: int = 1) -> list[cute.Int]:
    """Return the strides with contiguous channels, padded to a multiple of `unit`."""
    channel = len(shape) - axes - 1
    strides: list[cute.Int] = [1] * len(shape)
    below = cute.ceil_div(shape[channel], unit) * unit
    for mode in reversed(range(len(shape))):
        if mode != channel:
            strides[mode] = below
            below *= shape[mode]
    return strides


def vector_pixels(images: cute.Tensor, fixed: slice, joins_axes: bool = False) -> cute.Tensor:
    """Return (N, C, axes...), or a copy if the channels of each pixel are not an aligned run.

    The extents of the modes `fixed` become static. With `joins_axes`, the axes make one mode.
    """
    shape = list(images.shape)
    shape[fixed] = cute.static(tuple(shape[fixed]))
    strides = [0 if extent == 1 else stride for extent, stride in modes_of(images)]
    if shape[1] == 1:
        strides[1] = 1
    pixels = cute.make_tensor(images, cute.Layout(shape, strides))
    if not has_vectors(pixels, 1) or (joins_axes and len(joined(modes_of(images)[2:])) > 1):
        strides = channels_last(shape, len(shape) - 2, images.dtype.count_in(VECTOR_BYTES))
        pixels = cute.empty(shape, like=images, strides=strides)
        copy_strided(images, pixels)
    return assume_vectors(pixels, 1)


def joined(modes: Sequence[Mode]) -> list[Mode]:
    """Return the fewest modes, at least one, that count through `modes` with the last fastest."""
    return merged(modes[::-1]) or [modes[-1]]
