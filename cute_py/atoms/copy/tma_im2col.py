"""im2col: a convolution's windows as a matrix with no copy, and the TMA mode that loads it."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, SupportsIndex

from cute_py.atoms.copy import tma
from cute_py.atoms.instruction import Instruction
from cute_py.atoms.tensor_map import TensorMapFormat
from cute_py.errors import LayoutError
from cute_py.layout import E, Int, Layout, as_coord, depth, plus, rank, times
from cute_py.tensor import Bound, DType, Tensor, require_tensor, view

_BITS_BY_AXES = {1: 16, 2: 8, 3: 5}  # of a corner, which is signed, and of an offset
_MAX_STRIDE = 8
_CHANNELS = 1  # the mode of the images


class PixelWalk(NamedTuple):
    """The bounding box and traversal strides: innermost first, `lower` to `extent - 1 + upper`."""

    lower: tuple[int, ...]
    upper: tuple[int, ...]
    steps: tuple[int, ...]

    def obstacle(self, offsets: tuple[int, ...] = ()) -> str:
        """Return the limit that the walk or one of `offsets` exceeds, or "" if there is none."""
        if (axes := len(self.steps)) not in _BITS_BY_AXES:
            return f"images have 1 to 3 axes, not {axes}"
        half = 1 << _BITS_BY_AXES[axes] - 1
        for name, numbers, least, most in (
            ("strides", self.steps, 1, _MAX_STRIDE),
            ("corners", self.lower + self.upper, -half, half - 1),
            ("offsets of taps", offsets, 0, 2 * half - 1),
        ):
            for number in numbers:
                if not least <= number <= most:
                    return f"with {axes} axes, {name} are from {least} to {most}, not {number}"
        return ""


@dataclass(frozen=True)
class Im2colFormat(TensorMapFormat):
    """A map of (channel, axes..., image), whose box is (channels, pixels)."""

    walk: PixelWalk

    @property
    def rank(self) -> int:
        return len(self.walk.steps) + 2


@functools.cache
def load(rank: int, multicast: bool, evict: str = "normal") -> Instruction:
    """Like `tma.load`, from the pixel `x0`, `x1`... with the filter offsets `o0`, `o1`...."""
    tiled = tma.load(rank, multicast, evict)
    offsets = ", ".join(f"$o{i}" for i in range(rank - 2))
    ptx = tiled.ptx.replace(".global", ".global.im2col")
    ptx = ptx.replace("[$barrier]", f"[$barrier], {{{offsets}}}")
    return replace(tiled, family="tma_load_im2col", ptx=ptx)


@dataclass(frozen=True, eq=False)
class Im2col:
    """What each tap of a filter sees of `images` (N, C, *axes), as (pixel, channel, tap).

    Pixels are those of the convolution's result. They and the taps count along the last axis
    first. The other fields are static, with one entry for each axis or one int for all. An entry
    of `padding` may be (before, after). Make it on the host, and pass it to `make_tma_copy` or to
    a kernel.

    >>> windows = Im2col(Tensor((2, 8, 5, 7)), filter=3, stride=(1, 2), padding=1)
    >>> windows.extents, windows.shape
    ((5, 4), (40, 8, 9))
    >>> windows.coordinate(pixel=5, channel=6, tap=0)
    (0, 6, 0, 1)
    """

    images: Tensor
    filter: Any
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1

    def __post_init__(self) -> None:
        images = require_tensor(self.images, "the first argument of Im2col")
        is_plain = isinstance(images.layout, Layout) and depth(images) == 1 and not images.bounds
        if not is_plain or rank(images) < 3:
            raise LayoutError(f"Im2col takes a whole plain tensor (N, C, axes...), not {images}")
        for name in ("filter", "stride", "padding", "dilation"):
            object.__setattr__(self, name, _by_axis(name, getattr(self, name), rank(images) - 2))
        if any(slack < 0 for slack in self._slacks):
            raise LayoutError(
                f"the filter {self.filter}, dilated by {self.dilation}, is larger than the "
                f"images, {images.shape[2:]}, with the padding {self.padding}"
            )

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self.images.dtype

    @property
    def extents(self) -> tuple[Int, ...]:
        """How many windows there are along each axis."""
        # `abs` changes nothing, but division by a number known to be positive is cheaper.
        return tuple(abs(x) // step + 1 for x, step in zip(self._slacks, self.stride, strict=True))

    @property
    def shape(self) -> tuple[Int, Int, int]:
        """The numbers of pixels, channels and taps."""
        count, channels, *_ = self.images.shape
        return math.prod(self.extents, start=count), channels, math.prod(self.filter)

    @property
    def layout(self) -> Layout:
        """From (pixel, channel, tap) to a coordinate of the padded images."""
        count, channels, *_ = self.images.shape
        pixel_steps = [step * E(axis) for axis, step in enumerate(self.stride, 2)]
        tap_steps = [step * E(axis) for axis, step in enumerate(self.dilation, 2)]
        return Layout(
            ((*self.extents[::-1], count), channels, self.filter[::-1]),
            ((*pixel_steps[::-1], E(0)), E(_CHANNELS), tuple(tap_steps[::-1])),
        )

    @property
    def fits_tma(self) -> bool:
        """Whether the filter, stride, padding and dilation are within TMA's limits."""
        return not self._walk.obstacle(self._reaches)

    def coordinate(self, pixel: Int, channel: Int, tap: Int) -> tuple[Int, ...]:
        """Return where an element is in `images`. For padding, that is outside them."""
        image, channel, *padded = as_coord(self.layout((pixel, channel, tap)), self.images.shape)
        return image, channel, *(x - pad for x, (pad, _) in zip(padded, self.padding, strict=True))

    def run(self, pixel: Int, channel: Int, tap: Int, count: int) -> Tensor:
        """Return a view of `count` elements along the channels, starting at this one.

        It overhangs, and so reads as zero, in the padding and past the last of any mode.
        """
        images = self.images
        coord = self.coordinate(pixel, 0, tap)
        line = Layout(count, images.layout.stride[_CHANNELS])
        offset = plus(images.offset, times(line.stride, channel))
        for x, stride in zip(coord, images.layout.stride, strict=True):
            offset = plus(offset, times(stride, x))
        limits = [(coord[0], images.shape[0]), (tap, self.shape[2])]
        for axis, (before, after) in enumerate(self.padding, 2):
            if before:
                limits.append((-coord[axis], 1))
            if after:
                limits.append((coord[axis], images.shape[axis]))
        bounds = [Bound(Layout(count, 0), x, limit) for x, limit in limits]
        bounds.append(Bound(Layout(count), channel, images.shape[_CHANNELS]))
        return view(images.engine, line, offset, tuple(x for x in bounds if not x.always_holds()))

    @property
    def _reaches(self) -> tuple[int, ...]:
        """How far the last tap is from the first, along each axis."""
        return tuple((n - 1) * step for n, step in zip(self.filter, self.dilation, strict=True))

    @property
    def _slacks(self) -> list[Int]:
        """How far the filter can move along each axis."""
        axes = zip(self.images.shape[2:], self.padding, self._reaches, strict=True)
        return [extent + (sum(pads) - reach - 1) for extent, pads, reach in axes]

    @property
    def _walk(self) -> PixelWalk:
        lower = [-before for before, _ in self.padding]
        upper = [after - x for (_, after), x in zip(self.padding, self._reaches, strict=True)]
        return PixelWalk(tuple(lower[::-1]), tuple(upper[::-1]), self.stride[::-1])


def im2col_format(windows: Im2col, tiled: TensorMapFormat) -> Im2colFormat:
    """Return the tensor map that visits the first tap of each window, with the box of `tiled`."""
    if obstacle := windows._walk.obstacle(windows._reaches):
        raise LayoutError(
            f"TMA cannot follow the filter {windows.filter} with the stride {windows.stride}, "
            f"padding {windows.padding} and dilation {windows.dilation}: {obstacle}",
            "Where `fits_tma` is False, copy each `.run(...)` with `cp.async`.",
        )
    return Im2colFormat(tiled.dtype, tiled.box[:2], tiled.swizzle_bytes, windows._walk)


def _by_axis(name: str, given: object, axes: int) -> tuple[Any, ...]:
    least = 0 if name == "padding" else 1

    def number(x: object) -> int:
        if isinstance(x, bool) or not isinstance(x, SupportsIndex) or operator.index(x) < least:
            raise LayoutError(f"`{name}` takes whole numbers from {least}, not {given!r}")
        return operator.index(x)

    def pair(x: object) -> tuple[int, ...]:
        return tuple(map(number, x if isinstance(x, tuple | list) and len(x) == 2 else (x, x)))

    entries = given if isinstance(given, tuple | list) else [given]
    if len(entries) not in (1, axes):
        raise LayoutError(f"`{name}` has one entry, or one for each of {axes} axes, not {given!r}")
    return tuple(map(pair if name == "padding" else number, entries)) * (axes // len(entries))
