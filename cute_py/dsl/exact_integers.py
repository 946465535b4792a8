"""Recording a kernel's arithmetic on Python ints, which must not wrap round.

Sizes, indices and `int` arguments are int32 for speed. Each operation on them that the user wrote,
and that may outgrow its type, is noted here. `runtime.plan.overflow` decides what to do about it.
"""

import math
import os
from collections.abc import Callable, Collection, Hashable
from typing import NamedTuple

from cute_py.errors import SourceLine, direct_user_line
from cute_py.ir import Expr, Registers, Statement, cast, infer, integer_operation
from cute_py.tensor import DType, int32, int64

OVERFLOWING = ("add", "sub", "mul", "neg", "abs", "shl", "pow")

# An operation is the user's own if only these lie between the user's line and here, since they
# compute just what their caller asked for. The rest of the library computes offsets and counts,
# which the size of the tensors limits.
_TRACER = ("exact_integers", "trace", "values", "caught_errors", "control/", "state/")
FORWARDING_MODULES = ("arithmetic", "layout/", "math/", *(f"dsl/{path}" for path in _TRACER))
_ARITHMETIC = tuple(path.replace("/", os.sep) for path in FORWARDING_MODULES)


class OverflowCandidate(NamedTuple):
    """An integer operation that may overflow."""

    name: str
    args: list[Expr]
    result: Expr | None
    """None if only the hardware computes it, as with the last step of a loop."""
    line: SourceLine
    place: list[Statement]
    """Where a check of it can go."""


class ExactIntegers:
    """The overflow candidates of one trace of a kernel, and the variables that must widen."""

    def __init__(self, place: Callable[[], list[Statement]]) -> None:
        self._place = place
        self.operations: list[OverflowCandidate] = []
        self.wide: Collection[Hashable] = ()
        """The lines and variables that an earlier trace found to need 64 bits."""
        self.too_narrow: dict[tuple[SourceLine | None, str], DType] = {}
        """The variables that were given a wider type than they have, by line and name."""
        self.wrapping: set[Registers] = set()
        """The variables that began as Python ints, and were then given a typed integer."""

    def compute(self, name: str, args: list[Expr]) -> Expr:
        """Apply an operator, in int64 if its line needs that."""
        line = direct_user_line(_ARITHMETIC) if _may_overflow(name, args) else None
        if line in self.wide:
            args = [cast(arg, int64) for arg in args]
        result = integer_operation(name, *args)
        if line and _may_overflow(name, args):
            self.operations.append(OverflowCandidate(name, args, result, line, self._place()))
        # A result that fits, as `i * i % 7` does, is an int32 again, as it is for smaller sizes.
        fits = self.wide and int32.min <= result.facts.low and result.facts.high <= int32.max
        return cast(result, int32) if fits else result

    def counter_type(self, stop: Expr, step: Expr) -> DType:
        """Return the type in which a loop can take its last step, past `stop`."""
        line = direct_user_line(_ARITHMETIC) if _may_overflow("add", [stop, step]) else None
        if line in self.wide:
            return int64
        if line:
            last_step = OverflowCandidate("add", [stop, step], None, line, self._place())
            self.operations.append(last_step)
        return stop.dtype


def _may_overflow(name: str, args: list[Expr]) -> bool:
    if name not in OVERFLOWING or (name == "sub" and min(arg.facts.low for arg in args) >= 0):
        return False
    facts, wraps = infer(name, tuple(args), args[0].dtype)
    return wraps or name == "pow" or math.isinf(facts.high - facts.low)
