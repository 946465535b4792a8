"""What a user says of a block: its threads, its warps and the extents of its tile."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import cute_py as cute
from cute_py.hardware import MAX_BLOCK_THREADS, WARP_SIZE
from cute_py.pipeline import WarpTiling, whole_number

LARGEST_TILE = 256
"""The longest side of TMA's box, and wgmma's largest N."""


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
        threads = whole_number(self.threads, "threads")
        if not hasattr(self.warps, "__len__") or len(self.warps) != 3:
            raise cute.LayoutError(f"`warps` has three counts, for M, N and K, not {self.warps!r}")
        asked = [whole_number(count, "a count of warps") for count in self.warps]
        warps = list(asked)
        room = min(cute.round_up(threads, WARP_SIZE), MAX_BLOCK_THREADS)
        for axis in (2, 1, 0):
            while WARP_SIZE * cute.size(tuple(warps)) > room and warps[axis] > 1:
                warps[axis] //= 2
        used = WARP_SIZE * cute.size(tuple(warps))
        if used != threads:
            raise cute.LayoutError(
                f"the warps {asked} do not fill {threads} threads"
                if threads == room
                else f"a block is whole warps, up to {MAX_BLOCK_THREADS} threads, not {threads}",
                f"The nearest possible is CtaTile({used}, {warps}).",
            )
        vars(self).update(threads=threads, warps=tuple(warps))
        if warps != asked:
            message = f"the warps {asked} need more than {threads} threads, so this is {self}"
            warnings.warn(message, stacklevel=3)

    def __repr__(self) -> str:
        return f"CtaTile({self.threads}, {list(self.warps)})"


def auto_tile(
    extent: cute.Int,
    min_size: int = 1,
    max_size: int = LARGEST_TILE,
    multiple_of: int | None = None,
    *,
    granularity: int | None = None,
) -> int:
    """Return the tile size that covers `extent` in the fewest tiles, with the least overhang.

    It is a multiple of `multiple_of`, which is also called `granularity` and is 16 by default.

    >>> auto_tile(4096, max_size=128), auto_tile(300, max_size=256, multiple_of=32), auto_tile(5)
    (128, 160, 16)
    """
    units = {whole_number(x, "multiple_of") for x in (multiple_of, granularity) if x is not None}
    if len(units) > 1:
        raise cute.LayoutError(
            f"`multiple_of` is {multiple_of}, but its synonym `granularity` is {granularity}",
            "Pass one of them.",
        )
    unit = units.pop() if units else WarpTiling.UNIT
    least = cute.ceil_div(whole_number(min_size, "min_size"), unit) * unit
    most = whole_number(max_size, "max_size") // unit * unit
    if least > most:
        raise cute.LayoutError(
            f"no multiple of {unit} lies between {min_size} and {max_size}",
            f"The nearest possible is max_size={least}.",
        )
    return cute.static(_evenest, extent, least, most, unit)


def _evenest(extent: int, least: int, most: int, unit: int) -> int:
    extent = max(whole_number(extent, "extent", least=0), 1)
    return max(cute.ceil_div(extent, cute.ceil_div(extent, most) * unit) * unit, least)
