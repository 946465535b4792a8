"""`assume` and `require_uniform`: facts about run-time numbers, and agreement within a block."""

import math
from collections.abc import Iterator
from typing import Any, TypeVar

from cute_py.dsl.trace import any_trace, in_kernel, kernel_trace
from cute_py.dsl.values import PythonInt, Value, as_index, condition, dtype_of, typed, with_facts
from cute_py.dsl.variables import Var
from cute_py.errors import TraceError, user_line
from cute_py.ir import Expr, Facts, Group, If, Op, Statement, walk
from cute_py.ir.analysis import Uniformity
from cute_py.tensor import Scalar, Tensor, plain_layout

_Number = TypeVar("_Number", bound=Scalar)
_WAY_OUT = "If the threads do agree, say so with `cute.assume(value, uniform=True)`."


def assume(
    value: _Number, *, divisible_by: int = 1, at_least: int | None = None, uniform: bool = False
) -> _Number:
    """Return the integer `value`, now known to be a multiple, or no less than something.

    A host function checks that on every call; in a kernel, the simulator does.

    With `uniform`, `require_uniform` takes it, unchecked, that all threads of a block have the same
    `value`, which may be any number.

    >>> import numpy as np, cute_py as cute
    >>> @cute.kernel
    ... def widths(x, start):
    ...     for first in (start, cute.assume(start, divisible_by=4)):
    ...         print(cute.vector_width(cute.local_tile(x[first:], 4, 0)))
    >>> widths.launch(cute.empty(16, "f32", like=np.empty(0)), 8, grid=1, block=1)
    1
    4
    """
    if uniform:
        value = _uniform(value)
        if divisible_by == 1 and at_least is None:
            return value
    expr = as_index(value, "what is assumed")
    is_divisor = isinstance(divisible_by, int) and divisible_by >= 1
    if not is_divisor or not isinstance(at_least, int | None):
        raise TraceError("`divisible_by` is a positive Python int, and `at_least` a Python int")
    claims = [(value % divisible_by == 0, f"divisible by {divisible_by}")]
    if at_least is not None:
        claims.append((value >= at_least, f"at least {at_least}"))
    for holds, claim in claims:
        if isinstance(holds, Value):
            message = f"{{}} is assumed to be {claim}, but it is not"
            any_trace("cute.assume").require(condition(holds), message, expr)
        elif not holds:
            raise TraceError(f"{value} is assumed to be {claim}, but it is not")
    low = -math.inf if at_least is None else at_least
    return with_facts(value, Facts(low, math.inf, divisible_by))


def _uniform(value: Scalar) -> Any:
    dtype = dtype_of(value)
    if not (isinstance(value, Value) and in_kernel()):
        return value
    if isinstance(value.expr, Op):  # which the simplifier could take apart
        variable = Var(value, dtype)
        opaque = kernel_trace().read(variable.registers, facts=value.expr.facts)
        value = PythonInt(opaque) if isinstance(value, PythonInt) else typed(opaque)
    note_uniform(value)
    return value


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

    def check() -> None:
        uniformity = trace.once(Uniformity, trace.uniformity)
        is_trial = uniformity.differs(*expressions) and place not in walk(trace.kernel.body)
        check_uniform(uniformity, place, what, [] if is_trial else expressions, advice)

    trace.finishers.append(check)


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


def check_uniform(
    uniformity: Uniformity, place: Statement, what: str, values: list[Expr], advice: str
) -> None:
    """Refuse the kernel unless all threads come to `place` together, with the same `values`."""
    if branch := uniformity.divergent_branch(place):
        kind = "condition" if isinstance(branch, If) else "loop"
        problem = f"come to {what} together, but the {kind} at {branch.line} differs"
    elif uniformity.differs(*values):
        problem = f"give {what} the same numbers, but here one differs"
    else:
        return
    problem = f"all threads of the block must {problem} between them"
    raise TraceError(problem, f"{advice}\n{_WAY_OUT}".lstrip(), place.line)
