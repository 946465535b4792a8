"""`require_uniform`: refusing what the threads of a block would not do alike."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from cute_py.dsl.trace import KernelTrace, kernel_trace
from cute_py.dsl.values import Value
from cute_py.errors import SourceLine, TraceError, user_line
from cute_py.ir import Expr, Group, If, Statement, walk
from cute_py.ir.analysis import Uniformity
from cute_py.tensor import Tensor, plain_layout

_WAY_OUT = "If the threads do agree, say so with `cute.assume(value, uniform=True)`."


class _Demand(NamedTuple):
    what: str
    values: list[Expr]
    advice: str
    line: SourceLine | None


def require_uniform(what: str, *values: Any, advice: str = "") -> None:
    """Refuse the kernel if threads of a block may differ on coming here, or on any of `values`.

    These are numbers, views of memory and tuples of them. `what` names the operation in the error.

    >>> import numpy as np, cute_py as cute
    >>> @cute.kernel
    ... def divergent():
    ...     cute.require_uniform("my_barrier", cute.thread_idx().x)
    >>> try:
    ...     divergent.launch(grid=1, block=32)
    ... except cute.TraceError as error:
    ...     print(error.problem.partition(",")[0])
    all threads of the block must give my_barrier the same numbers
    """
    trace = kernel_trace("cute.require_uniform")

    def start() -> dict[Statement, _Demand]:
        trace.finishers.append(lambda: _check(trace, demands))
        return {}

    demands = trace.once(require_uniform, start)
    place = Group([])
    demands[place] = _Demand(what, list(_expressions(values)), advice, user_line(in_kernel=True))
    trace.body.append(place)


def note_uniform(value: Any) -> None:
    """Take it that all threads of the block have the same numbers in `value`."""
    _assumed(kernel_trace()).update(_expressions(value))


def uniformity_of(trace: KernelTrace) -> Uniformity:
    """Return the uniformity analysis of a kernel that is complete."""
    return Uniformity(trace.kernel, _assumed(trace))


def _assumed(trace: KernelTrace) -> set[Expr]:
    return trace.once(note_uniform, set)


def _expressions(value: Any) -> Iterator[Expr]:
    if isinstance(value, Value):
        yield value.expr
    elif isinstance(value, Tensor):
        layout, bounds = plain_layout(value), [(x.offset, x.limit) for x in value.bounds]
        inner_offset = getattr(value.layout, "offset", 0)
        yield from _expressions((value.offset, inner_offset, layout.shape, layout.stride, bounds))
    elif isinstance(value, tuple | list):
        for part in value:
            yield from _expressions(part)


def _check(trace: KernelTrace, demands: dict[Statement, _Demand]) -> None:
    uniformity = uniformity_of(trace)
    for place in filter(demands.__contains__, walk(trace.kernel.body)):
        demand = demands[place]
        if branch := uniformity.divergent_branch(place):
            kind = "condition" if isinstance(branch, If) else "loop"
            problem = (
                f"all threads of the block must come to {demand.what} together, but the {kind} "
                f"at {branch.line} differs between them"
            )
        elif uniformity.differs(*demand.values):
            problem = (
                f"all threads of the block must give {demand.what} the same numbers, but here one "
                "differs between them"
            )
        else:
            continue
        raise TraceError(problem, f"{demand.advice}\n{_WAY_OUT}".lstrip(), demand.line)
