"""How a block's tile of a product is shared out: among warpgroups, or among warps."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import cute_py as cute
from cute_py.hardware import WARP_SIZE, WARPGROUP_SIZE, WGMMA_M
from cute_py.pipeline.checks import check_tuple, checked_cluster, three_counts, whole_number
from cute_py.pipeline.stages import MIN_STAGES

WARP_TILE_UNIT = 16
"""Each warp's share of a tile is a multiple of this, along M and N."""
WGMMA_N_UNIT = 8
# By the number of consumers: above so many accumulators of a thread, the registers of each role.
_REGISTERS = {2: ((192, (24, 240)), (32, (40, 232))), 3: ((64, (32, 160)),)}
_MMA_K_BYTES = 32
_FMA_K = 4

Place = tuple[cute.Int, ...]


def needs_promotion(dtype: cute.DType) -> bool:
    """Return whether the mainloops sum each stage apart, and then add it to the accumulator.

    Tensor cores keep only about 14 bits of a sum of float8. Promotion doubles the registers.
    """
    return dtype.is_float and dtype.bits == 8


def k_block(dtype: cute.DType) -> int:
    """Return how much of K a warp loads into registers and multiplies at a time."""
    return _FMA_K if dtype is cute.float32 else dtype.count_in(_MMA_K_BYTES)


@dataclass(frozen=True)
class Tiling:
    """A block's tile for wgmma, with its warpgroups, cluster and stages. See `Mainloop`."""

    m: int
    n: int
    k: int = 64
    _: KW_ONLY
    warpgroups: tuple[int, int] = (2, 1)
    """The consumers, along M and N."""
    cluster: int | tuple[int, ...] = 1
    """The blocks along M, or along (M, N) or (M, N, K).

    Those along M share their tiles of B by multicast, and those along N their tiles of A. Those
    along K split the sum, for a `ClusterStore`.
    """
    stages: int | None = None
    """By default all that fit, as `auto_stage_count` finds."""
    evict: tuple[str, str, str] = ("normal", "normal", "normal")
    """The L2 cache's policies for A, B and C, as in `make_tma_copy`."""
    ping_pong: bool = False
    """Whether two consumers take whole tiles in turn, so that each hides the other's epilogue."""

    def __post_init__(self) -> None:
        check_tuple(self.warpgroups, "warpgroups", "count along M", "count along N")
        check_tuple(self.evict, "evict", "policy for A", "policy for B", "policy for C")
        stages = None if self.stages is None else whole_number(self.stages, "stages", MIN_STAGES)
        cluster = checked_cluster(self.cluster)
        warpgroups = tuple(whole_number(count, "warpgroups") for count in self.warpgroups)
        vars(self).update(stages=stages, cluster=cluster, evict=tuple(self.evict))
        vars(self).update(warpgroups=warpgroups)
        if self.ping_pong and self.consumers != 2:
            raise cute.LayoutError(f"ping-pong takes two warpgroups, not warpgroups={warpgroups}")
        _set_extents(self, "warpgroups", self.parts, WGMMA_M, WGMMA_N_UNIT)

    @property
    def cluster_shape(self) -> tuple[int, int, int]:
        """The blocks of a cluster along M, N and K."""
        return three_counts(self.cluster)

    @property
    def parts(self) -> tuple[int, int]:
        """The warpgroups that share one tile, along M and N."""
        return (1, 1) if self.ping_pong else self.warpgroups

    @property
    def consumers(self) -> int:
        """The number of warpgroups that multiply."""
        return self.warpgroups[0] * self.warpgroups[1]

    @property
    def threads(self) -> int:
        """The size of the block: the consumers, and the producer's warpgroup."""
        return WARPGROUP_SIZE * (1 + self.consumers)

    @property
    def part(self) -> tuple[int, int]:
        """The warpgroup tile: each consumer's share of the block's."""
        return self.m // self.parts[0], self.n // self.parts[1]

    @property
    def registers(self) -> tuple[int, int] | None:
        """For `warp_specialize`: a producer thread's and a consumer's, or None for even shares.

        To reallocate them a block takes all, so that the next kernel cannot start beside it.
        """
        accumulators = self.part[0] * self.part[1] // WARPGROUP_SIZE
        fitting = (x for least, x in _REGISTERS.get(self.consumers, ()) if accumulators > least)
        return next(fitting, None)

    def place(self, tile: Sequence[cute.Int], warpgroup: Sequence[cute.Int]) -> Place:
        """Return where a consumer's part of the tile (m, n, batch) is, as the stores count."""
        m, n, *batch = tile
        row, column = (0, 0) if self.ping_pong else warpgroup
        return m * self.parts[0] + row, n * self.parts[1] + column, *batch


@dataclass(frozen=True)
class WarpTiling:
    """A block's tile for `mma.sync` or FMA, with its warps and stages. See `MultistageMainloop`."""

    m: int
    n: int
    k: int
    warps: tuple[int, ...] = (2, 2, 1)
    """Along M, N and K. Those along K take the k-blocks of each stage in turn (sliced-K)."""
    stages: int = 3
    band: int = 8
    """For `rasterize`."""

    def __post_init__(self) -> None:
        check_tuple(self.warps, "warps", "count along M", "count along N", "count along K")
        stages = whole_number(self.stages, "stages", MIN_STAGES)
        warps = tuple(whole_number(count, "warps") for count in self.warps)
        vars(self).update(stages=stages, band=whole_number(self.band, "band"), warps=warps)
        _set_extents(self, "warps", warps, WARP_TILE_UNIT, WARP_TILE_UNIT)

    @property
    def threads(self) -> int:
        """The size of the block."""
        return WARP_SIZE * cute.size(self.warps)


def check_mma(mma: object, tiling: object) -> None:
    """Refuse an MMA that is not one warpgroup's, or not as wide as its warpgroup tile."""
    if not isinstance(tiling, Tiling):
        raise cute.LayoutError(f"`tiling` is a Tiling, not {tiling!r}")
    needed = WARPGROUP_SIZE, (WGMMA_M, tiling.part[1])
    if not isinstance(mma, cute.TiledMMA) or (cute.size(mma), mma.atom.shape_mnk[:2]) != needed:
        raise cute.LayoutError(
            f"`mma` is one warpgroup's, and as wide as its part {tiling.part}, unlike {mma!r}",
            "Use `cute.make_tiled_mma(cute.atoms.warpgroup_mma(dtype, tiling.part[1]))`. The "
            "tiling's `warpgroups` place it.",
        )


def _set_extents(
    tiling: Tiling | WarpTiling, groups: str, counts: tuple[int, ...], unit_m: int, unit_n: int
) -> None:
    """Make Python ints of a tile, in which each of so many `groups` needs whole units."""
    m, n, k = (whole_number(getattr(tiling, name), name) for name in "mnk")
    if m % (unit_m * counts[0]) or n % (unit_n * counts[1]):
        raise cute.LayoutError(
            f"with {groups}={getattr(tiling, groups)}, a tile is a multiple of "
            f"{unit_m * counts[0]} by {unit_n * counts[1]}, not {m} by {n}"
        )
    vars(tiling).update(m=m, n=n, k=k)
