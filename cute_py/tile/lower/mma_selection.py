"""The instructions that multiply tiles, and how a block's threads are placed for them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import cute_py as cute
from cute_py.analysis import ceil_log2, is_power_of_two
from cute_py.hardware import WARP_SIZE, WARPGROUP_SIZE, WARPS_PER_GROUP, WGMMA_M, Space
from cute_py.tile.bits import Bit, BitLayout, Shape, decomposed, fitted, grouped, padded
from cute_py.tile.lower import shared
from cute_py.tile.program import current

INSTRUCTIONS = ("wgmma", "mma.sync", "fma")
_WIDEST_WGMMA = 256
_MAX_ACCUMULATORS = 128  # of a thread

DTypes = tuple[cute.DType, cute.DType]
Warps = tuple[int, int] | None


def _wanted_threads(sizes: Shape, dtype: cute.DType) -> int:
    m, n, _ = padded(sizes)
    is_tall = m > WGMMA_M and (current().target.has("wgmma") or dtype is cute.float32)
    registers = dtype.accumulator.bytes_of(m * n) // 4
    return max(registers // _MAX_ACCUMULATORS, WARPGROUP_SIZE << is_tall)


@dataclass(frozen=True)
class MmaSelection:
    """An atom, repeated by groups of threads that each have a block of C (M, N)."""

    instruction: str
    atom: Any
    sizes: Shape
    groups: tuple[int, int]

    def layout(self, matrix: str, depth: int | None = None) -> BitLayout:
        """Return the layout of "a" (M, K), "b" (N, K) or "c", whose registers `gemm` takes."""
        modes = {"a": (0, 2), "b": (1, 2), "c": (0, 1)}[matrix]
        sizes = (*self.sizes[:2], depth or self.sizes[2])
        piece = tuple(self.atom.shape_mnk[mode] for mode in modes)
        threads, values = decomposed(getattr(self.atom, f"layout_{matrix}"), piece)
        for mode, count in enumerate(self.groups):
            top = ceil_log2(sizes[mode])
            places = range(top - ceil_log2(count), top)
            threads += [(modes.index(mode), i) if mode in modes else None for i in places]
        idle: list[Bit | None] = [None] * (ceil_log2(current().threads) - len(threads))
        return fitted(tuple(sizes[mode] for mode in modes), threads + idle, values)

    def fragment(self, registers: cute.Tensor, matrix: str) -> cute.Tensor:
        """Return registers as (MMA, repeats, repeats)."""
        mode = int(matrix == "b")
        rows = padded(self.sizes)[mode] // self.groups[mode] // self.atom.shape_mnk[mode]
        return grouped(registers, cute.size(getattr(self.atom, f"layout_{matrix}"), 1), rows)

    def multiply(self, acc: cute.Tensor, a: cute.Tensor, b: cute.Tensor, adds: bool) -> None:
        """Multiply A, in registers or shared memory, by a shared B. wgmma is left running."""
        sums = self.fragment(acc, "c")
        if self.instruction == "wgmma":
            left = self.fragment(a, "a") if self.atom.a_in_registers else self._described(a, 0)
            return cute.gemm(self.atom, sums, left, self._described(b, 1), sums, accumulate=adds)
        depth = self.atom.shape_mnk[2]

        def step(operand: cute.Tensor, matrix: str, k: int) -> cute.Tensor:
            if operand.engine.space == Space.REGISTER:
                return self.fragment(operand, matrix)[None, None, k]
            slab = cute.local_tile(operand, (cute.size(operand, 0), depth), (0, k))
            return self.fragment(shared.read(slab, self.layout(matrix, depth)), matrix)

        for k in range(cute.ceil_div(self.sizes[2], depth)):
            left, right = step(a, "a", k), step(b, "b", k)
            cute.gemm(self.atom, sums, left, right, sums, accumulate=adds or k > 0)

    def _described(self, operand: cute.Tensor, mode: int) -> cute.Tensor:
        place = cute.warpgroup_idx() // math.prod(self.groups[:mode]) % self.groups[mode]
        rows, depth = cute.product_each(operand.shape)
        own = cute.local_tile(operand, (rows // self.groups[mode], depth), (place, 0))
        thread = cute.make_tiled_mma(self.atom).get_slice(0)
        return thread.partition_B(own) if mode else thread.partition_A(own)


def choose(
    sizes: Shape, dtypes: DTypes, a_in_registers: bool, instruction: str | None, warps: Warps
) -> MmaSelection | None:
    """Return the fastest tensor-core instruction that the tiles fill, or None for plain FMA."""
    program = current()
    if instruction not in (None, *INSTRUCTIONS):
        raise cute.TraceError(f"`instruction` is one of {INSTRUCTIONS}, not {instruction!r}")
    if warps is not None:
        is_pair = isinstance(warps, tuple | list) and len(warps) == 2
        if not is_pair or not all(type(x) is int and is_power_of_two(x) for x in warps):
            raise cute.TraceError(f"`warps` is two powers of two, along M and N, unlike {warps!r}")
        program.demanded_threads = max(program.demanded_threads, WARP_SIZE * math.prod(warps))
    program.wanted_threads = max(program.wanted_threads, _wanted_threads(sizes, dtypes[0]))
    for name in INSTRUCTIONS[:2] if instruction is None else [instruction]:
        if found := _placed(name, sizes, dtypes, a_in_registers, warps):
            return found
    if instruction not in (None, "fma") or warps:
        by_warps = f" by {warps} warps" if warps else ""
        raise cute.TraceError(
            f"{instruction or 'tensor cores'} cannot multiply {dtypes[0]} tiles with (M, N, K) = "
            f"{sizes}{by_warps}{program.in_block} on {program.target.arch}",
            "Tensor cores take no float32 and no integers above 8 bits. A warp needs 16 × 8 of the "
            "result and 32 bytes along K. wgmma needs sm_90a, and four warps along M.",
        )
    return None


def _placed(
    name: str, sizes: Shape, dtypes: DTypes, a_in_registers: bool, warps: Warps
) -> MmaSelection | None:
    program, (m, n, k), dtype = current(), padded(sizes), dtypes[0]
    is_wgmma = name == "wgmma"
    if is_wgmma and (not program.target.has("wgmma") or dtype.bits == 64):
        return None
    has_atom = dtype is not cute.float32 and (dtype.is_float or dtype.bits == 8)
    if name == "fma" or not has_atom or not program.target.has("mma_m16n8k16"):
        return None
    atom = cute.atoms.warpgroup_mma(dtypes, 8) if is_wgmma else cute.atoms.mma_sync(dtypes)
    rows, columns, depth = (x // y for x, y in zip((m, n, k), atom.shape_mnk, strict=True))
    count = program.threads // cute.size(atom.thr_id)
    if not (rows and columns and depth and count):
        return None
    if warps:
        along_m, along_n = warps[0] // (WARPS_PER_GROUP if is_wgmma else 1), warps[1]
        if not 0 < along_m * along_n <= count or along_m > rows or along_n > columns:
            return None
    else:
        # With all warps along M, a result is the next product's A as it stands. Otherwise square
        # parts read the least shared memory.
        square = 1 << max(ceil_log2(count * m // n or 1) + 1, 0) // 2
        along_m = min(count if is_wgmma or a_in_registers else square, count, rows)
        along_n = min(count // along_m, columns)
        along_m = min(count // along_n, rows)
    if is_wgmma:
        width = min(n // along_n, _WIDEST_WGMMA)
        atom = cute.atoms.warpgroup_mma(dtypes, width, a_in_registers=a_in_registers)
    return MmaSelection(name, atom, sizes, (along_m, along_n))
