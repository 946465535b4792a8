"""The claim that a call has a result, and the clauses by which the laws test it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from cute_py.errors import LayoutError
from cute_py.layout import ComposedLayout, Layout, show
from cute_py.testing.evaluation import AnyLayout, integers, size, strided, values


class Claim:
    """A call and its supposed result. Each method raises `AssertionError` if its clause fails."""

    def __init__(self, operation: str, operands: tuple[Any, ...], result: Any) -> None:
        self.operation, self.operands, self.result = operation, operands, result

    def layouts(self, *given: Any, composed: bool = False) -> None:
        """Refuse what the check cannot evaluate. That is a misuse, not a broken law."""
        for value in given:
            if not isinstance(value, (Layout, ComposedLayout) if composed else Layout):
                raise LayoutError(
                    f"check_{self.operation} needs a Layout, but got {value!r}",
                    "Pass the operands and then the result. Make one with Layout(shape, stride).",
                )

    def fail(self, clause: str, detail: str) -> NoReturn:
        """Report the call, the clause that it breaks and how."""
        operands = ", ".join("None" if value is None else show(value) for value in self.operands)
        raise AssertionError(
            f"{self.operation}({operands}) = {show(self.result)}\n"
            f"breaks the clause '{clause}': {detail}"
        )

    def equal(self, clause: str, what: str, got: Sequence[int], expected: Sequence[int]) -> None:
        """Require two tables to agree at every index."""
        if len(got) != len(expected):
            self.fail("shape", f"{what} has {len(got)} indices, but should have {len(expected)}")
        for index, (value, right) in enumerate(zip(got, expected, strict=True)):
            if value != right:
                self.fail(clause, f"at index {index}, {what} is {value}, but should be {right}")

    def refines(self, got: Any, shape: Any) -> None:
        """Require every coordinate of `shape` to be one of the shape `got`, and no more."""
        if not _refines(got, shape):
            self.fail("shape", f"{show(got)} does not have the coordinates of {show(shape)}")

    def rank(self, got: Layout, rank: int) -> None:
        """Require a number of top-level modes."""
        if len(got) != rank:
            self.fail("shape", f"{got} has {len(got)} modes, but should have {rank}")

    def same_function(self, clause: str, got: AnyLayout, expected: AnyLayout) -> None:
        """Require two layouts to agree at every index."""
        self.refines(got.shape, size(expected))
        self.equal(clause, str(got), values(got), values(expected))

    def covers(self, clause: str, what: str, got: Iterable[int], wanted: Iterable[int]) -> None:
        """Require each wanted offset to be among `got`."""
        reached = set(got)
        for index, offset in enumerate(wanted):
            if offset not in reached:
                self.fail(clause, f"offset {offset}, at index {index} of {what}, is not reached")

    def disjoint(self, block: Iterable[int], shifts: Sequence[int]) -> None:
        """Require the copies of `block` at different shifts to share no offset."""
        own = sorted(set(block))
        owner: dict[int, int] = {}
        for index, shift in enumerate(shifts):
            for offset in own:
                first = owner.setdefault(shift + offset, index)
                if shifts[first] != shift:
                    self.fail(
                        "injective",
                        f"at index {index}, the copy shifted by {shift} meets the one shifted by "
                        f"{shifts[first]} at offset {shift + offset}",
                    )

    def strided_parts(self, layout: AnyLayout, result: AnyLayout) -> tuple[Layout, Layout]:
        """Return both without their outer function and offset, which must be the same."""
        self.layouts(layout, result, composed=True)
        before, after = (
            f"{each.outer} o {each.offset}" if isinstance(each, ComposedLayout) else "nothing"
            for each in (layout, result)
        )
        if before != after:
            self.fail("outer", f"the result has {after} outside it, but should have {before}")
        return strided(layout), strided(result)


def _refines(got: Any, shape: Any) -> bool:
    if not isinstance(shape, tuple):
        return math.prod(integers(got)) == shape
    return isinstance(got, tuple) and len(got) == len(shape) and all(map(_refines, got, shape))
