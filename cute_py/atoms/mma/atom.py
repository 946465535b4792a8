"""A matrix instruction, with the layouts that say which thread holds which element."""

from dataclasses import dataclass, field
from typing import TypeAlias

from cute_py.atoms.instruction import Instruction
from cute_py.atoms.lowering import Builder, GemmOperands, TensorSlice
from cute_py.display import Drawn
from cute_py.errors import LayoutError, TraceError
from cute_py.hardware import Space
from cute_py.layout import Int, Layout, size
from cute_py.tensor import DType, DTypeLike, Tensor, as_dtype, float32

OperandTypes: TypeAlias = DTypeLike | tuple[DTypeLike, DTypeLike]
"""One type for A and B, or a pair."""

_ACCUMULATORS = {
    ("f16",): ("f32", "f16"),
    ("bf16",): ("f32",),
    ("tf32",): ("f32",),
    ("f64",): ("f64",),
    ("e4m3", "e5m2"): ("f32", "f16"),
    ("s8", "u8"): ("s32",),
}
"""By the operand types that mix, as PTX names them. The first is the default."""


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
    """For a sparse A: into the metadata (M, 4) of two instructions. A is then (M, K / 2)."""

    def space_of(self, matrix: str) -> Space:
        """Return where `gemm` takes the matrix "A", "B" or "C", or the sparse metadata "E"."""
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
                builder.issue(
                    self._instruction_at(k),
                    d=atom_slice(operands.d, index, 0),
                    a=atom_slice(a, m, k),
                    b=atom_slice(b, n, k),
                    **metadata_operand(operands, m, k),
                )

    def _instruction_at(self, k: int) -> Instruction:
        return self.instruction


def atom_slice(tensor: Tensor, row: Int, column: Int) -> TensorSlice:
    """Return one instruction's part of a thread's partition (values, rows, columns)."""
    values = size(tensor, 0)
    return TensorSlice(tensor, (row + size(tensor, 1) * column) * values, values)


def metadata_operand(operands: GemmOperands, m: Int, k: int) -> dict[str, TensorSlice]:
    """Return the metadata of a sparse A, if any. One register serves two steps along K."""
    metadata = operands.metadata
    return {} if metadata is None else {"metadata": atom_slice(metadata, m, k // 2)}


def mma_types(
    family: str, dtype: OperandTypes, accumulator: DTypeLike | None, saturate: bool
) -> tuple[DType, DType, DType]:
    """Return the types of A, B and C, having checked that tensor cores take them."""
    pair = dtype if isinstance(dtype, tuple | list) else (dtype, dtype)
    if len(pair) != 2:
        raise LayoutError(f"{family} takes one dtype, or a pair for A and B, not {dtype!r}")
    a, b = map(as_dtype, pair)
    mix = next((mix for mix in _ACCUMULATORS if a.short in mix and b.short in mix), None)
    if mix is None:
        raise LayoutError(
            f"there is no {family} atom that multiplies {a} by {b}",
            "Use cute.tfloat32 operands, or atoms.fma for true float32."
            if float32 in (a, b)
            else "Tensor cores take two operands of float16, bfloat16, tfloat32 or float64, "
            "any two 8-bit floats, or any two 8-bit integers.",
        )
    allowed = [as_dtype(name) for name in _ACCUMULATORS[mix]]
    c = allowed[0] if accumulator is None else as_dtype(accumulator)
    if c not in allowed:
        raise LayoutError(
            f"there is no {family} atom that adds products of {a} into {c}",
            f"They add into {' or '.join(map(str, allowed))}.",
        )
    if saturate and not c.is_integer:
        raise LayoutError(f"only integer sums saturate, not those of {c}")
    return a, b, c
