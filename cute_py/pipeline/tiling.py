"""How a block's tile of a product is shared out: among warpgroups, or among warps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar

import cute_py as cute
from cute_py.hardware import WARP_SIZE, WARPGROUP_SIZE, WGMMA_M
from cute_py.pipeline.checks import whole_number
from cute_py.pipeline.stages import MIN_STAGES

_WGMMA_N_UNIT = 8
_FEW_ACCUMULATORS = 32  # of a thread
_MMA_K_BYTES = 32
_FMA_LANES = (4, 8)
_FMA_K = 4


def needs_promotion(dtype: cute.DType) -> bool:
    """Return whether the mainloops sum each stage apart, and then add it to the accumulator.

    Tensor cores keep only about 14 bits of a sum of float8. Promotion doubles the registers.

    >>> needs_promotion(cute.float8_e4m3), needs_promotion(cute.int8)
    (True, False)
    """
    return dtype.is_float and dtype.bits == 8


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
    """By default all that fit, up to `MAX_STAGES`."""
    evict: tuple[str, str, str] = ("normal", "normal", "normal")
    """The L2 cache's policies for A, B and C, as in `make_tma_copy`."""

    def __post_init__(self) -> None:
        _check_length(self.warpgroups, "warpgroups", 2, "a count along M and one along N")
        _check_length(self.evict, "evict", 3, "a policy for each of A, B and C")
        _set_whole_numbers(self, "m", "n", "k", "cluster")
        warpgroups = tuple(whole_number(count, "warpgroups") for count in self.warpgroups)
        stages = None if self.stages is None else whole_number(self.stages, "stages", MIN_STAGES)
        vars(self).update(warpgroups=warpgroups, stages=stages, evict=tuple(self.evict))
        _check_multiple(self, "warpgroups", WGMMA_M * warpgroups[0], _WGMMA_N_UNIT * warpgroups[1])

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

    def place(
        self, tile: Sequence[cute.Int], warpgroup: Sequence[cute.Int]
    ) -> tuple[cute.Int, ...]:
        """Return where a consumer's part of the tile (m, n, batch) is, as the stores count."""
        m, n, *batch = tile
        return m * self.warpgroups[0] + warpgroup[0], n * self.warpgroups[1] + warpgroup[1], *batch


@dataclass(frozen=True)
class WarpTiling:
    """A block's tile for `mma.sync` or FMA, with its warps and stages. See `MultistageMainloop`."""

    UNIT: ClassVar[int] = 16
    """Each warp's share of the tile is a multiple of this, along M and N."""

    m: int
    n: int
    k: int
    warps: tuple[int, int, int] = (2, 2, 1)
    """Along M, N and K. Those along K take the k-blocks of each stage in turn (sliced-K)."""
    stages: int = 3
    band: int = 8
    """For `rasterize`."""

    def __post_init__(self) -> None:
        _check_length(self.warps, "warps", 3, "a count along each of M, N and K")
        _set_whole_numbers(self, "m", "n", "k", "band")
        warps = tuple(whole_number(count, "warps") for count in self.warps)
        vars(self).update(warps=warps, stages=whole_number(self.stages, "stages", MIN_STAGES))
        _check_multiple(self, "warps", self.UNIT * warps[0], self.UNIT * warps[1])

    @property
    def threads(self) -> int:
        """The size of the block."""
        return WARP_SIZE * cute.size(self.warps)

    @staticmethod
    def k_block(dtype: cute.DType) -> int:
        """Return how much of K a warp loads into registers and multiplies at a time."""
        return _FMA_K if dtype is cute.float32 else dtype.count_in(_MMA_K_BYTES)

    def transposed(self) -> WarpTiling:
        """Return the tiling that does the same work on B times A."""
        along_m, along_n, along_k = self.warps
        return replace(self, m=self.n, n=self.m, warps=(along_n, along_m, along_k))

    def make_mma(self, dtype_a: cute.DType, dtype_b: cute.DType) -> cute.TiledMMA:
        """Return the MMA of the warps along M and N. True float32 has no tensor cores."""
        along_m, along_n, _ = self.warps
        if dtype_a is cute.float32:
            rows, columns = _FMA_LANES
            shape = ((rows, along_m), (columns, along_n))
            lanes = cute.Layout(shape, ((columns, WARP_SIZE), (1, WARP_SIZE * along_m)))
            return cute.make_tiled_mma(cute.atoms.fma(dtype_a), lanes)
        atom = cute.atoms.mma_sync((dtype_a, dtype_b))
        tile = (self.UNIT * along_m, self.UNIT * along_n)
        return cute.make_tiled_mma(atom, (along_m, along_n), tile)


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


def _check_length(value: object, name: str, length: int, meaning: str) -> None:
    if not isinstance(value, tuple | list) or len(value) != length:
        raise cute.LayoutError(f"`{name}` has {meaning}, not {value!r}")


def _set_whole_numbers(tiling: Tiling | WarpTiling, *names: str) -> None:
    vars(tiling).update({name: whole_number(getattr(tiling, name), name) for name in names})


def _check_multiple(tiling: Tiling | WarpTiling, field: str, rows: int, columns: int) -> None:
    if tiling.m % rows or tiling.n % columns:
        raise cute.LayoutError(
            f"with {field}={getattr(tiling, field)}, a tile is a multiple of {rows} by {columns}, "
            f"not {tiling.m} by {tiling.n}"
        )
