"""How a block's tile of a product is shared out: among warpgroups, or among warps."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import cute_py as cute
from cute_py.hardware import WARP_SIZE, WARPGROUP_SIZE, WGMMA_M
from cute_py.pipeline.checks import check_tuple, whole_number
from cute_py.pipeline.stages import MIN_STAGES

WARP_TILE_UNIT = 16
"""Each warp's share of a tile is a multiple of this, along M and N."""
_WGMMA_N_UNIT = 8
_FEW_ACCUMULATORS = 32  # of a thread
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
    cluster: int = 1
    """How many blocks along M share their tiles of B, by multicast."""
    stages: int | None = None
    """By default all that fit, as `auto_stage_count` finds."""
    evict: tuple[str, str, str] = ("normal", "normal", "normal")
    """The L2 cache's policies for A, B and C, as in `make_tma_copy`."""

    def __post_init__(self) -> None:
        check_tuple(self.warpgroups, "warpgroups", "count along M", "count along N")
        check_tuple(self.evict, "evict", "policy for A", "policy for B", "policy for C")
        stages = None if self.stages is None else whole_number(self.stages, "stages", MIN_STAGES)
        cluster = whole_number(self.cluster, "cluster")
        vars(self).update(stages=stages, cluster=cluster, evict=tuple(self.evict))
        _set_extents(self, "warpgroups", WGMMA_M, _WGMMA_N_UNIT)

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
        return self.m // self.warpgroups[0], self.n // self.warpgroups[1]

    @property
    def registers(self) -> tuple[int, int] | None:
        """For `warp_specialize`: a producer thread's and a consumer's, or None for even shares.

        To reallocate them a block takes all, so that the next kernel cannot start beside it.
        """
        has_many = self.part[0] * self.part[1] > _FEW_ACCUMULATORS * WARPGROUP_SIZE
        return (40, 232) if self.consumers == 2 and has_many else None

    def place(self, tile: Sequence[cute.Int], warpgroup: Sequence[cute.Int]) -> Place:
        """Return where a consumer's part of the tile (m, n, batch) is, as the stores count."""
        m, n, *batch = tile
        return m * self.warpgroups[0] + warpgroup[0], n * self.warpgroups[1] + warpgroup[1], *batch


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
        vars(self).update(stages=stages, band=whole_number(self.band, "band"))
        _set_extents(self, "warps", WARP_TILE_UNIT, WARP_TILE_UNIT)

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


def _set_extents(tiling: Tiling | WarpTiling, groups: str, unit_m: int, unit_n: int) -> None:
    """Make Python ints of the tile and its field `groups`, each of which needs whole units."""
    m, n, k = (whole_number(getattr(tiling, name), name) for name in "mnk")
    counts = tuple(whole_number(count, groups) for count in getattr(tiling, groups))
    if m % (unit_m * counts[0]) or n % (unit_n * counts[1]):
        raise cute.LayoutError(
            f"with {groups}={counts}, a tile is a multiple of {unit_m * counts[0]} by "
            f"{unit_n * counts[1]}, not {m} by {n}"
        )
    vars(tiling).update({"m": m, "n": n, "k": k, groups: counts})
