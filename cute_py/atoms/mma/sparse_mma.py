"""`mma.sp` and `wgmma.sp`: products whose A keeps two of every four elements along K.

The kept elements make a matrix (M, K / 2), which threads hold as they hold a dense A. Their
positions make the metadata E (M, K / 16) of uint16: two bits for each, the first element lowest.
One instruction reads metadata from half of the threads, so a register of E serves two.
"""

import dataclasses
import functools

from cute_py.atoms.instruction import Effects, Instruction
from cute_py.atoms.mma.atom import MmaAtom, OperandTypes, RegisterMmaAtom, mma_types
from cute_py.atoms.mma.mma_sync import mma_sync
from cute_py.atoms.mma.wgmma import shared_operand_layout, warpgroup_mma
from cute_py.errors import LayoutError
from cute_py.hardware import FEATURES, WGMMA_M
from cute_py.layout import Layout
from cute_py.tensor import DTypeLike

_DEPTH = 32


class SparseMmaAtom(RegisterMmaAtom):
    """An `mma.sp`, whose sparsity selector alternates along K."""

    def _instruction_at(self, k: int) -> Instruction:
        return multiply(self, k % 2)


def sparse_mma_sync(dtype: OperandTypes, accumulator: DTypeLike | None = None) -> MmaAtom:
    """Return the 16 × 8 × 32 atom for a 2:4 sparse A, of float16 or bfloat16.

    >>> sparse_mma_sync("bf16")
    MmaAtom(SM80_SPARSE_16x8x32_F32BF16BF16F32_TN)
    """
    _check_types("mma.sp", dtype, accumulator)
    dense = mma_sync(dtype, accumulator)
    return dataclasses.replace(
        SparseMmaAtom(**vars(dense)),
        name=dense.name.replace("16x8x16", "SPARSE_16x8x32"),
        shape_mnk=(16, 8, _DEPTH),
        layout_b=Layout(((4, 8), (2, 4)), ((16, 1), (8, 64))),
        layout_e=Layout(((4, 8), 2), ((16, 1), 8)),
        instruction=multiply(dense, 0),
    )


def sparse_warpgroup_mma(
    dtype: OperandTypes, n: int, accumulator: DTypeLike | None = None, a_in_registers: bool = False
) -> MmaAtom:
    """Return the 64 × `n` × 32 wgmma atom for a 2:4 sparse A, of float16 or bfloat16.

    >>> sparse_warpgroup_mma("f16", 128)
    MmaAtom(SM90_SPARSE_64x128x32_F32F16F16_SS)
    """
    _check_types("wgmma.sp", dtype, accumulator)
    dense = warpgroup_mma(dtype, n, accumulator, a_in_registers)
    n = dense.shape_mnk[1]
    return dataclasses.replace(
        dense,
        name=dense.name.replace(f"64x{n}x16", f"SPARSE_64x{n}x32"),
        shape_mnk=(WGMMA_M, n, _DEPTH),
        layout_b=shared_operand_layout(n, _DEPTH),
        layout_e=Layout(((4, 8, 4), 2), ((64, 1, 16), 8)),
    )


def _check_types(family: str, dtype: OperandTypes, accumulator: DTypeLike | None) -> None:
    a, _, _ = mma_types(family, dtype, accumulator, saturate=False)
    if a.bits != 16:
        raise LayoutError(f"there is no {family} atom for {a}", "Use float16 or bfloat16.")


@functools.cache
def multiply(atom: MmaAtom, selector: int) -> Instruction:
    """Add the product to `d`, with the `metadata` of the lanes 4g + 2 * `selector` and the next."""
    types = ".".join(t.short for t in (atom.dtype_c, atom.dtype_a, atom.dtype_b, atom.dtype_c))
    return Instruction(
        "mma_sp",
        f"mma.sp::ordered_metadata.sync.aligned.m16n8k32.row.col.{types} "
        f"$d, $a, $b, $d, $metadata[0], {selector};",
        {"selector": selector},
        updates=("d",),
        requires=FEATURES["sparse_mma"],
        variant=f"m16n8k32_{atom.dtype_a.short}_{selector}",
        effects=Effects(convergent="warp", uniform=False),
    )
