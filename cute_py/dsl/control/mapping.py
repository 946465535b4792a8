"""`Tensor.map` in a kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cute_py.dsl.control.traceable import traceable
from cute_py.dsl.memory.elements import element_count, for_each
from cute_py.dsl.memory.registers import (
    check_access,
    element_at,
    enabled,
    ordered_like,
    set_element,
)
from cute_py.dsl.trace import kernel_trace
from cute_py.dsl.values import as_expr, default_float_type, is_scalar
from cute_py.errors import TraceError
from cute_py.ir import TRUE, Call, Check, Declare, Expr, Group, Loop, Read, Statement, Write, walk
from cute_py.tensor import Tensor, float64


def map_elements(held: Tensor, function: Callable[[Any], Any], pred: Any) -> Tensor:
    """Trace `function` once for all of a register tensor, or if it branches, for each element.

    Only a function that has effects is kept from the elements where `pred` is false, since that
    takes a branch for each.
    """
    check_access(held, pred)
    trace, count, function = kernel_trace(), element_count(held), traceable(function)

    def value_at(index: Any) -> Expr:
        with default_float_type(float64 if held.dtype is float64 else trace.float_type):
            value = function(element_at(held, index))
            if is_scalar(value):
                return as_expr(value)
        raise TraceError(f"the function must return one number, not a {type(value).__name__}")

    before, loop = trace.place(), trace.place()
    with trace.recording(loop), for_each(count) as index:
        value, body = value_at(index), list(trace.body)
        with trace.recording(before):  # only now is the type known
            result = ordered_like(held, value.dtype)
        set_element(result, index, value)
    is_guarded = pred is not None and _has_effects(body)
    if is_guarded or not _only_computes(body):
        loop.clear()
        if is_guarded:
            result.fill(0)
        for index in range(count):
            with trace.only_if(enabled(pred, index) if is_guarded else TRUE):
                set_element(result, index, value_at(index))
    return result


def _only_computes(body: list[Statement]) -> bool:
    return all(isinstance(x, Read | Check | Group) for x in walk(body))


def _has_effects(body: list[Statement]) -> bool:
    """Return whether `body` can fail, run for ever, reach memory or change outer registers."""
    own = {x.registers for x in walk(body) if isinstance(x, Declare)}
    return any(
        isinstance(x, Call | Check | Loop) or (isinstance(x, Write) and x.registers not in own)
        for x in walk(body)
    )
