"""A matrix instruction, with the layouts that say which thread holds which element."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from cute_py.atoms.instruction import Instruction
from cute_py.atoms.lowering import (
    Builder,
    GemmOperands,
    TensorSlice,
)
from cute_py.display import Drawn
from cute_py.errors import LayoutError, TraceError
from cute_py.hardware import REGISTER_BITS, Space
from cute_py.layout import Int, Layout, make_layout, size
from cute_py.tensor import (
    DType,
    Tensor,
    as_dtype,
    bfloat16,
    float8_e4m3,
    float8_e5m2,
    float16,
    float32,
    float64,
    int8,
    int32,
    tfloat32,
    uint8,
)


@dataclass(frozen=True, repr=False)
class MmaAtom(Drawn):
    """One instruction's worth of `C += A @ B.T`, for A (M, K), B (N, K) and C (M, N).

    `thr_id` maps the atom's threads to those of a block. The other layouts map (thread, value) to
    a column-major index into their matrix; an operand in shared memory has thread stride 0.

    >>> from cute_py.atoms import mma_sync
    >>> atom = mma_sync("f16")
    >>> column, row = divmod(atom.layout_c(5, 0), atom.shape_mnk[0])  # lane 5's first value
    >>> row, column
    (1, 2)
    """

    name: str
    shape_mnk: tuple[int, int, int]
    dtype_a: DType
    dtype_b: DType
    dtype_c: DType
    thr_id: Layout
    layout_a: Layout
    layout_b: Layout
    layout_c: Layout
    layout_e: Layout | None = field(default=None, kw_only=True)
    """For a sparse A: into the positions (M, 4) of two instructions. A is then (M, K / 2)."""

    def space_of(self, matrix: str) -> Space:
        """Return where `gemm` takes the matrix "A", "B" or "C", or the positions "E"."""
        return Space.REGISTER

    def lower_gemm(self, builder: Builder, operands: GemmOperands) -> None:
        """Record the instructions of one call of `gemm`."""
        raise TraceError(f"{self} has layouts but no instruction", "Use cute.atoms.custom_mma.")

    def __repr__(self) -> str:
        return f"MmaAtom({self.name})"


@dataclass(frozen=True, repr=False)
class RegisterMmaAtom(MmaAtom):
    """An atom whose `instruction` adds the product of the fragments `a` and `b` to `d`."""

    instruction: Instruction = field(compare=False)

    def lower_gemm(self, builder: Builder, operands: GemmOperands) -> None:
        rows, columns, depth = operands.repeats
        if operands.accumulate is not True:
            operands.d.store(0, pred=~operands.accumulate)
        a = builder.packed(operands.a, size(operands.a, 0))
        b = builder.packed(operands.b, size(operands.b, 0))
        for k in range(depth):
            with builder.for_each(rows * columns) as index:
                n, m = divmod(index, rows)
                instruction, more = self._step(operands, m, k)
                builder.issue(
                    instruction,
                    d=atom_slice(operands.d, index, 0),
                    a=atom_slice(a, m, k),
                    b=atom_slice(b, n, k),
                    **more,
                )

    def _step(
        self, operands: GemmOperands, m: Int, k: int
    ) -> tuple[Instruction, dict[str, TensorSlice]]:
        """Return the instruction at (m, k) of A, and its operands besides `d`, `a` and `b`."""
        return self.instruction, {}


def atom_slice(tensor: Tensor, row: Int, column: Int) -> TensorSlice:
    """Return one instruction's part of a thread's partition (values, rows, columns)."""
    values = size(tensor, 0)
    return TensorSlice(tensor, (row + size(tensor, 1) * column) * values, values)


def metadata_operand(operands: GemmOperands, m: Int, k: int) -> dict[str, TensorSlice]:
    """Return the positions of a sparse A, of which one register serves two steps along K."""
    if operands.metadata is None:
        return {}
    return {"metadata": atom_slice(operands.metadata, m, k // 2)}


def thread_value_layout(threads: Layout, *values: tuple[int, int]) -> Layout:
    """Join `threads` and those of the modes (extent, stride) of `values` that have any extent."""
    modes = [Layout(*mode) for mode in values if mode[0] > 1] or [Layout(1, 0)]
    return make_layout(threads, make_layout(*modes) if len(modes) > 1 else modes[0])


_ACCUMULATORS = {
    (float16,): (float32, float16),
    (bfloat16,): (float32,),
    (tfloat32,): (float32,),
    (float64,): (float64,),
    (float8_e4m3, float8_e5m2): (float32, float16),
    (int8, uint8): (int32,),
}
"""By the operand types that mix. The first is the default."""


def mma_types(
    family: str, dtype: Any, accumulator: Any, saturate: bool
) -> tuple[DType, DType, DType]:
    """Return the types of A, B and C, given one operand type or a pair."""
    pair = dtype if isinstance(dtype, tuple | list) else (dtype, dtype)
    if len(pair) != 2:
        raise LayoutError(f"{family} takes one dtype, or a pair for A and B, not {dtype!r}")
    a, b = map(as_dtype, pair)
    sums = next((sums for mix, sums in _ACCUMULATORS.items() if a in mix and b in mix), None)
    if sums is None:
        raise LayoutError(
            f"there is no {family} atom that multiplies {a} by {b}",
            "Use cute.tfloat32 operands, or atoms.fma for true float32."
            if float32 in (a, b)
            else "Tensor cores take two operands of float16, bfloat16, tfloat32 or float64, "
            "any two 8-bit floats, or any two 8-bit integers.",
        )
    c = sums[0] if accumulator is None else as_dtype(accumulator)
    if c not in sums:
        raise LayoutError(
            f"there is no {family} atom that adds products of {a} into {c}",
            f"They add into {' or '.join(map(str, sums))}.",
        )
    if saturate and not c.is_integer:
        raise LayoutError(f"only integer sums saturate, not those of {c}")
    return a, b, c


def per_register(dtype: DType) -> int:
    """Return how many elements one register of an operand holds."""
    return max(REGISTER_BITS // dtype.bits, 1)
