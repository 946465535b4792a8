"""The instructions that multiply tiles, and how a block's threads are placed for them."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import cute_py as cute
from cute_py.analysis import ceil_log2
from cute_py.atoms import MmaAtom
from cute_py.hardware import WARP_SIZE, WARPGROUP_SIZE, WARPS_PER_GROUP, WGMMA_M, Target
from cute_py.pipeline import needs_promotion
from cute_py.tile.layouts.bits import Bit, BitLayout, decomposed, fitted, padded

INSTRUCTIONS = ("wgmma", "mma.sync", "fma")
PROMOTED_K = 128
"""How many float8 products are summed apart, as in `matmul`."""
_WIDEST_WGMMA = 256
_WIDEST_PROMOTED = 128  # whose partial sums fit beside the accumulator
_CORE_ROWS = 8
_MAX_ACCUMULATORS = 128  # of a thread
_MODES = {"a": (0, 2), "b": (1, 2), "c": (0, 1)}

Sizes = tuple[int, int, int]


class Product(NamedTuple):
    """What the choice of an instruction depends on. Pairs are A's and B's."""

    sizes: Sizes
    dtypes: tuple[cute.DType, cute.DType]
    is_computed: tuple[bool, bool]
    """Whether the operand comes from registers, and not straight from memory."""
    is_k_major: tuple[bool, bool]
    accumulates: bool
    feeds_product: bool
    """Whether its result becomes the A of another, or shares its accumulator with another."""
    result_axes: tuple[int | None, int | None] = (None, None)
    """If the operand is computed from another product's result, the axis that K is of that."""

    @property
    def transposed(self) -> Product:
        m, n, k = self.sizes
        pairs = self.dtypes[::-1], self.is_computed[::-1], self.is_k_major[::-1]
        return Product((n, m, k), *pairs, self.accumulates, False, self.result_axes[::-1])


@dataclass(frozen=True)
class MmaPlan:
    """An atom, repeated by `groups` of threads along M and N.

    If `is_swapped`, it makes the transposed product, so the instruction's A is the tiles' B. All
    else is in the instruction's terms, and `sizes` are rounded up to whole instructions.
    """

    instruction: str
    atom: MmaAtom
    sizes: Sizes
    groups: tuple[int, int]
    positions: tuple[int, int]
    """The lowest bit of M, and of N, that tells the groups apart."""
    threads: int
    is_swapped: bool
    promotes: bool

    def __str__(self) -> str:
        notes = [", transposed" if self.is_swapped else "", ", promoted" if self.promotes else ""]
        return f"{self.atom.name} × {self.groups}{''.join(notes)}"

    @property
    def is_async(self) -> bool:
        return self.instruction == "wgmma" and not self.promotes

    def repeats(self, mode: int) -> int:
        """Return how often a group repeats the atom along M, N or K."""
        return self.sizes[mode] // self.atom.shape_mnk[mode] // (*self.groups, 1)[mode]

    @functools.cache  # noqa: B019  (plans are few and small)
    def layout(self, matrix: str, is_transposed: bool = False) -> BitLayout:
        """Return the layout of "a" (M, K), "b" (N, K) or "c", or of its transpose."""
        modes = _MODES[matrix]
        atom = self.atom
        if self.instruction == "wgmma":  # whose width need not be a power of two
            atom = cute.atoms.warpgroup_mma((atom.dtype_a, atom.dtype_b), 8, a_in_registers=True)
        piece = tuple(atom.shape_mnk[mode] for mode in modes)
        threads, values = decomposed(getattr(atom, f"layout_{matrix}"), piece)
        for mode, (count, lowest) in enumerate(zip(self.groups, self.positions, strict=True)):
            places = range(lowest, lowest + ceil_log2(count))
            threads += [(modes.index(mode), i) if mode in modes else None for i in places]
        threads += [None] * (ceil_log2(self.threads) - len(threads))
        shape = tuple(self.sizes[mode] for mode in modes)
        values += [(1, i) for i in range(ceil_log2(shape[1]))]
        layout = fitted(shape, threads, values)
        if not is_transposed:
            return layout
        bits: list[Bit] = [bit for bit in (*layout.threads, *layout.values) if bit]
        return layout.renamed(shape[::-1], {bit: (1 - bit[0], bit[1]) for bit in bits})

    def spread(self, mode: int, places: np.ndarray) -> np.ndarray:
        """Return where the first group's own rows or columns lie in the tile, along M, N or K."""
        unit, groups = (1 << self.positions[mode], self.groups[mode]) if mode < 2 else (1, 1)
        return np.asarray(places // unit * unit * groups + places % unit)


def wanted_threads(sizes: Sizes, dtype: cute.DType, target: Target, rows: int) -> int:
    """Return the size of block that suits a product, if `rows` divides the M of all the kernel's.

    Warpgroups that share a result's rows have to trade them before the next product.
    """
    m, n, _ = sizes
    is_tall = rows % (2 * WGMMA_M) == 0 and (target.has("wgmma") or dtype is cute.float32)
    (needed,) = padded((cute.ceil_div(dtype.accumulator.bytes_of(m * n), 4 * _MAX_ACCUMULATORS),))
    return max(min(needed, 2 * WARPGROUP_SIZE) if m * n <= 192 * 256 else needed, 128 << is_tall)


def has_tensor_cores(dtype: cute.DType, target: Target) -> bool:
    if needs_promotion(dtype):
        return target.has("fp8")
    has_atom = dtype is not cute.float32 and (dtype.is_float or dtype.bits == 8)
    return has_atom and target.has("mma_m16n8k16")


def plan_product(
    product: Product,
    target: Target,
    threads: int,
    instruction: str | None,
    warps: tuple[int, int] | None,
) -> MmaPlan | None:
    """Return the fastest way to multiply on tensor cores, or None if there is none."""
    dtype = product.dtypes[0]
    m, n, k = padded(product.sizes)
    is_tiny = min(m, n) < 2 or max(m, n) < 16 or dtype.bytes_of(k) < 32
    if instruction == "fma" or is_tiny or not has_tensor_cores(dtype, target):
        return None
    plans = []
    has_wgmma = target.has("wgmma") and dtype.bits < 64 and threads >= WARPGROUP_SIZE
    if has_wgmma and instruction in (None, "wgmma"):
        plans.append(_by_wgmma(product, threads, warps, False))
        if warps is None:
            plans.append(_by_wgmma(product.transposed, threads, None, True))
    if instruction in (None, "mma.sync"):
        plans.append(_by_mma_sync(product, threads, warps))
    return min(filter(None, plans), key=lambda plan: _cycles(plan, product), default=None)


def _cycles(plan: MmaPlan, product: Product) -> float:
    """Estimate an SM's time: on the tensor cores, or in moving operands through shared memory."""
    m, n, k = plan.sizes
    a_is_computed, b_is_computed = product.is_computed[:: -1 if plan.is_swapped else 1]
    depth = product.dtypes[0].bytes_of(k)
    copies = plan.threads // cute.size(plan.atom.thr_id) / math.prod(plan.groups)
    math_cycles = copies * m * n * depth / 8192
    along_m, along_n = plan.groups
    if plan.instruction == "wgmma":
        traffic = m // WGMMA_M * n + (0 if a_is_computed else m * n // plan.atom.shape_mnk[1])
        traffic += 4 * n * b_is_computed  # which threads must write, and then meet
        # A result is A as it stands only if K is along its rows. Else it goes through memory too.
        traffic += 6 * m * (product.result_axes[plan.is_swapped] == 0)
    else:
        math_cycles *= 1.6
        traffic = 2 * (along_m * n + along_n * m)  # threads wait for these loads
    cycles = max(math_cycles, traffic * depth / 128) + traffic * depth / 1024
    # A transposed result suits neither a store nor a reduction along rows.
    return (
        cycles
        * (1.3 if plan.is_swapped else 1)
        * (2 if plan.is_swapped and product.feeds_product else 1)
    )


def _position(extent: int, groups: int) -> int:
    """Return the highest place for the groups' bits at which they share `extent` evenly."""
    return ceil_log2((extent & -extent) // groups)


def _by_wgmma(
    product: Product, threads: int, warps: tuple[int, int] | None, is_swapped: bool
) -> MmaPlan | None:
    m, n, k = product.sizes
    dtype = product.dtypes[0]
    count = threads // WARPGROUP_SIZE
    rows = cute.ceil_div(m, WGMMA_M)
    unit = 16 if dtype.is_integer else _CORE_ROWS
    if 2 * m <= WGMMA_M:
        return None
    if warps:
        along_m, along_n = warps[0] // WARPS_PER_GROUP, warps[1]
        fits = along_m <= rows and along_n <= cute.ceil_div(n, unit)
        if not (fits and 0 < along_m * along_n <= count):
            return None
    else:
        along_m = math.gcd(rows, count)
        along_n = min(count // along_m, *padded((cute.ceil_div(n, unit),)))
    m = cute.round_up(m, WGMMA_M * along_m)
    n = cute.round_up(n, unit * along_n)
    promotes = needs_promotion(dtype) and (product.accumulates or k > PROMOTED_K)
    position = _position(n, along_n)
    own = n // along_n
    if along_n > 1 and own > 1 << position:
        # A descriptor has one stride between its rows, so groups can only alternate by eights.
        position = ceil_log2(_CORE_ROWS) if product.is_k_major[1] else position
        own = own if product.is_k_major[1] else 1 << position
    widest = _WIDEST_PROMOTED if promotes and own > 192 else _WIDEST_WGMMA
    width = max(x for x in range(unit, widest + 1, unit) if own % x == 0)
    atom = cute.atoms.warpgroup_mma(product.dtypes, width, a_in_registers=product.is_computed[0])
    sizes = m, n, cute.round_up(k, atom.shape_mnk[2])
    positions = _position(m, along_m), position
    return MmaPlan(
        "wgmma", atom, sizes, (along_m, along_n), positions, threads, is_swapped, promotes
    )


def _by_mma_sync(product: Product, threads: int, warps: tuple[int, int] | None) -> MmaPlan | None:
    atom = cute.atoms.mma_sync(product.dtypes)
    rows, columns, depth = map(cute.ceil_div, product.sizes, atom.shape_mnk)
    count = threads // WARP_SIZE

    def cost(groups: tuple[int, int]) -> tuple[float, ...]:
        """Least work for a warp, and then the least shared memory to read."""
        height, width = map(cute.ceil_div, (rows, columns), groups)
        # With all warps along M, a result is the next product's A as it stands.
        is_chained = product.feeds_product or product.is_computed[0]
        return height * width, groups[1] * is_chained, 2 * height + width, math.prod(groups)

    most_rows, most_columns = padded((rows, columns))
    powers = [1 << i for i in range(ceil_log2(count) + 1)]
    options = [(x, y) for x in powers for y in powers if x * y <= count]
    options = [(x, y) for x, y in options if x <= most_rows and y <= most_columns]
    if warps and tuple(warps) not in options:
        return None
    groups = (warps[0], warps[1]) if warps else min(options, key=cost)
    m = cute.round_up(rows, groups[0]) * atom.shape_mnk[0]
    n = cute.round_up(columns, groups[1]) * atom.shape_mnk[1]
    k = depth * atom.shape_mnk[2]
    promotes = needs_promotion(atom.dtype_a) and (product.accumulates or k > PROMOTED_K)
    positions = _position(m, groups[0]), _position(n, groups[1])
    return MmaPlan("mma.sync", atom, (m, n, k), groups, positions, threads, False, promotes)
