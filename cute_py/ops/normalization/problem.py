"""What a kernel is to compute, and each thread's place in that."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import cute_py as cute
from cute_py.ops.normalization.heuristic import Access, Tiling
from cute_py.ops.normalization.reductions import Formula, LayerNorm, RmsNorm


@dataclass(frozen=True)
class Problem:
    """Matrices are (column, row), and their rows may be a nested mode."""

    formula: type[Formula]
    inputs: tuple[cute.Tensor, ...]
    out: cute.Tensor
    access: Access
    is_in_place: bool
    weights: tuple[cute.Tensor | None, ...] = (None, None)
    statistics: cute.Tensor | None = None
    """(row, 4): p, a, b and c such that a norm's row, unweighted, is `(x * p - a - b) * c`."""

    @property
    def may_leave_range(self) -> bool:
        """Whether this is a norm whose sums can overflow or underflow, unlike those of float16."""
        is_norm = issubclass(self.formula, LayerNorm | RmsNorm)
        return is_norm and self.inputs[0].dtype is not cute.float16

    def store_mask(self, is_sound: Any) -> Any:
        """Return the rows that a first attempt may write, or None for all.

        A row that is not sound is done again from x. The mask costs registers, so only a call in
        place has one.
        """
        return is_sound if self.is_in_place and self.may_leave_range else None


def place(problem: Problem, tiling: Tiling) -> tuple[Any, Any, Any]:
    """Return the block's first row, the thread's row after that, and its number in that row."""
    thread, (group, rank) = cute.thread_idx().x, divmod(cute.block_idx().x, tiling.cluster)
    if problem.access.is_across:
        lane, own = divmod(thread, tiling.rows)
    else:
        own, lane = divmod(thread, tiling.threads)
    return group * tiling.rows, own, rank * tiling.threads + lane
