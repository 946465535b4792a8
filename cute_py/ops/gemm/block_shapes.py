"""What a user says of a block: its threads, its warps and the extents of its tile."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cute_py as cute
from cute_py.hardware import WARP_SIZE
from cute_py.ops.checks import positive
from cute_py.ops.gemm.warp_tiles import WARP_TILE_UNIT

_MOST_THREADS = 1024
_LARGEST_TILE = 256


def nearest_multiple(value: int, unit: int) -> int:
    """Return the positive multiple of `unit` that is closest to `value`."""
    return max((value + unit // 2) // unit, 1) * unit


@dataclass(frozen=True)
class CtaTile:
    """A block's `threads`, and how its `warps` lie along M, N and K.

    Too many warps are halved along K, then N, then M, with a warning.

    >>> CtaTile(256, [4, 2, 1])
    CtaTile(256, [4, 2, 1])
    """

    threads: int
    warps: Sequence[int]

    def __post_init__(self) -> None:
        threads = positive(self.threads, "threads")
        if not hasattr(self.warps, "__len__") or len(self.warps) != 3:
            raise cute.LayoutError(f"`warps` has three counts, for M, N and K, not {self.warps!r}")
        asked = [positive(count, "a count of warps") for count in self.warps]
        warps, room = list(asked), min(cute.ceil_div(threads, WARP_SIZE) * WARP_SIZE, _MOST_THREADS)
        for axis in (2, 1, 0):
            while WARP_SIZE * cute.size(tuple(warps)) > room and warps[axis] > 1:
                warps[axis] //= 2
        if (used := WARP_SIZE * cute.size(tuple(warps))) != threads:
            raise cute.LayoutError(
                f"the warps {asked} do not fill {threads} threads"
                if threads == room
                else f"a block has whole warps and at most {_MOST_THREADS} threads, not {threads}",
                f"The nearest possible is CtaTile({used}, {warps}).",
            )
        object.__setattr__(self, "threads", threads)
        object.__setattr__(self, "warps", tuple(warps))
        if warps != asked:
            message = f"the warps {asked} need more than {threads} threads, so this is {self}"
            warnings.warn(message, stacklevel=3)

    def __repr__(self) -> str:
        return f"CtaTile({self.threads}, {list(self.warps)})"


def auto_tile(
    extent: Any,
    min_size: int = 1,
    max_size: int = _LARGEST_TILE,
    multiple_of: int | None = None,
    *,
    granularity: int | None = None,
) -> int:
    """Return the tile size that covers `extent` in the fewest tiles, with the least overhang.

    It is a multiple of `multiple_of`, which is also called `granularity` and is 16 by default.

    >>> auto_tile(4096, max_size=128), auto_tile(300, max_size=256, multiple_of=32), auto_tile(5)
    (128, 160, 16)
    """
    units = {positive(x, "multiple_of") for x in (multiple_of, granularity) if x is not None}
    if len(units) > 1:
        raise cute.LayoutError(
            f"`multiple_of` is {multiple_of}, but its synonym `granularity` is {granularity}",
            "Pass one of them.",
        )
    unit = units.pop() if units else WARP_TILE_UNIT
    least = cute.ceil_div(positive(min_size, "min_size"), unit) * unit
    most = positive(max_size, "max_size") // unit * unit
    if least > most:
        raise cute.LayoutError(
            f"no multiple of {unit} lies between {min_size} and {max_size}",
            f"The nearest possible is max_size={least}.",
        )
    return cute.static(_evenest, extent, least, most, unit)


def _evenest(extent: Any, least: int, most: int, unit: int) -> int:
    extent = max(positive(extent, "extent", least=0), 1)
    return max(cute.ceil_div(extent, cute.ceil_div(extent, most) * unit) * unit, least)
