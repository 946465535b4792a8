"""A matrix instruction, with the layouts that say which thread holds which element."""

from __future__ import annotations

from dataclasses import dataclass, field

from cute_py.atoms.instruction import Instruction
from cute_py.display import Drawn
from cute_py.layout import Layout, make_layout
from cute_py.tensor import DType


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

    def __repr__(self) -> str:
        return f"MmaAtom({self.name})"


@dataclass(frozen=True, repr=False)
class RegisterMmaAtom(MmaAtom):
    """An atom whose `instruction` adds the product of the fragments `a` and `b` to `d`."""

    instruction: Instruction = field(compare=False)


def thread_value_layout(threads: Layout, *values: tuple[int, int]) -> Layout:
    """Join `threads` and those of the modes (extent, stride) of `values` that have any extent."""
    modes = [Layout(*mode) for mode in values if mode[0] > 1] or [Layout(1, 0)]
    return make_layout(threads, make_layout(*modes) if len(modes) > 1 else modes[0])
