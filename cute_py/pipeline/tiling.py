"""How a product is cut up for Hopper."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

import cute_py as cute
from cute_py.hardware import WARPGROUP_SIZE, WGMMA_M
from cute_py.ops.checks import positive

BARRIER_BYTES = 1024
"""The shared memory that a ring leaves for its barriers."""
_WGMMA_COLUMN_UNIT = 8
_FEW_SUMS = 32  # in a thread


@dataclass(frozen=True)
class Tiling:
    """A block's tile of C, and all that goes with it. See `Mainloop` for an example."""

    m: int
    n: int
    k: int = 64
    _: KW_ONLY
    warpgroups: tuple[int, int] = (2, 1)
    """Those that multiply, along M and N."""
    cluster: int = 1
    """How many blocks along M share their tiles of B."""
    stages: int | None = None
    """By default, as many as fit."""
    evict: tuple[str, str, str] = ("normal", "normal", "normal")
    """The L2 cache's policies for A, B and C, as in `make_tma_copy`."""

    def __post_init__(self) -> None:
        for name, count, meaning in (
            ("warpgroups", 2, "a count along M and one along N"),
            ("evict", 3, "a policy for each of A, B and C"),
        ):
            if not isinstance(given := getattr(self, name), tuple | list) or len(given) != count:
                raise cute.LayoutError(f"`{name}` has {meaning}, not {given!r}")
        checked = {name: positive(getattr(self, name), name) for name in ("m", "n", "k", "cluster")}
        warpgroups = tuple(positive(count, "warpgroups") for count in self.warpgroups)
        # A stage is released only once the next one is being multiplied.
        stages = None if self.stages is None else positive(self.stages, "stages", least=2)
        vars(self).update(checked, warpgroups=warpgroups, stages=stages, evict=tuple(self.evict))
        units = WGMMA_M * warpgroups[0], _WGMMA_COLUMN_UNIT * warpgroups[1]
        if self.m % units[0] or self.n % units[1]:
            raise cute.LayoutError(
                f"with warpgroups={warpgroups}, a tile is a multiple of {units[0]} by {units[1]}, "
                f"not {self.m} by {self.n}"
            )

    @property
    def consumers(self) -> int:
        """The number of warpgroups that multiply."""
        return self.warpgroups[0] * self.warpgroups[1]

    @property
    def threads(self) -> int:
        """The size of the block: those warpgroups, and one that loads."""
        return WARPGROUP_SIZE * (1 + self.consumers)

    @property
    def part(self) -> tuple[int, int]:
        """The share of the tile that each of them has."""
        return self.m // self.warpgroups[0], self.n // self.warpgroups[1]


@dataclass(frozen=True, kw_only=True)
class HopperConfig(Tiling):
    """A tiling, and how the ready kernels go through its tiles."""

    splits: int = 1
    """Into how many parts K is cut, each with a block of its own."""
    persists: bool = True
    """Whether a block takes tile after tile. If not, it finds its only one without dividing."""
    band: int = 16
    """How many rows of tiles go together, as in `TileScheduler`."""
    defers: bool = True
    """Whether to store a tile while the next is multiplied, if registers allow."""
    overlaps: bool = True
    """Whether the kernel may start before the previous one has ended."""
    pieces: tuple[int, int] = (0, 0)
    """How many rows at a time the last tiles of A and B come, or 0 for all. See `Feed`."""

    @property
    def registers(self) -> tuple[int, int] | None:
        """Those of the producer's threads and the consumers', unless they keep what they have.

        To deal them out, a block takes all, and leaves none for the next kernel to start in.
        """
        has_many_sums = self.part[0] * self.part[1] > _FEW_SUMS * WARPGROUP_SIZE
        return (40, 232) if self.consumers == 2 and has_many_sums else None
