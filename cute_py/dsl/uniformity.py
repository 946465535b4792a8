"""`require_uniform`: refusing what the threads of a block would not do alike."""

from __future__ import annotations

from collections.abc import Iterator

from cute_py.dsl.trace import KernelTrace, kernel_trace
from cute_py.dsl.values import Value
from cute_py.errors import TraceError, user_line
from cute_py.ir import Expr, Group, If, walk
from cute_py.ir.analysis import Uniformity
from cute_py.tensor import Tensor, plain_layout

_WAY_OUT = "If the threads do agree, say so with `cute.assume(value, uniform=True)`."


def require_uniform(what: str, *values: object, advice: str = "") -> None:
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
    place = Group([], line=user_line(in_kernel=True))
    trace.body.append(place)
    expressions = list(_expressions(values))
    trace.finishers.append(lambda: _check(trace, place, what, expressions, advice))


def note_uniform(value: object) -> None:
    """Take it that all threads of the block have the same numbers in `value`."""
    kernel_trace().assumed_uniform.update(_expressions(value))


def _expressions(value: object) -> Iterator[Expr]:
    if isinstance(value, Value):
        yield value.expr
    elif isinstance(value, Tensor):
        layout = plain_layout(value)
        bounds = [(x.offset, x.limit) for x in value.bounds]
        inner_offset = getattr(value.layout, "offset", 0)
        yield from _expressions((value.offset, inner_offset, layout.shape, layout.stride, bounds))
    elif isinstance(value, tuple | list):
        for part in value:
            yield from _expressions(part)


def _check(trace: KernelTrace, place: Group, what: str, values: list[Expr], advice: str) -> None:
    uniformity = trace.once(Uniformity, trace.uniformity)
    if branch := uniformity.divergent_branch(place):
        kind = "condition" if isinstance(branch, If) else "loop"
        problem = f"come to {what} together, but the {kind} at {branch.line} differs"
    elif uniformity.differs(*values) and place in walk(trace.kernel.body):  # or it was a trial
        problem = f"give {what} the same numbers, but here one differs"
    else:
        return
    problem = f"all threads of the block must {problem} between them"
    raise TraceError(problem, f"{advice}\n{_WAY_OUT}".lstrip(), place.line)
