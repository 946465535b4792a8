"""`assume`: facts about run-time numbers."""

from __future__ import annotations

import math
from typing import Any, TypeVar

from cute_py.dsl.trace import any_trace, in_kernel, kernel_trace
from cute_py.dsl.uniformity import note_uniform
from cute_py.dsl.values import PythonInt, Value, as_index, condition, dtype_of, typed, with_facts
from cute_py.dsl.variables import Var
from cute_py.errors import TraceError
from cute_py.ir import Facts, Op
from cute_py.tensor import Scalar

_Number = TypeVar("_Number", bound=Scalar)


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
