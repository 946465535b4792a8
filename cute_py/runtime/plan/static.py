"""`static`: what a host function takes from this call's values while it is traced."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from cute_py.dsl import Value, active, map_leaves
from cute_py.errors import TraceError
from cute_py.ir import Expr
from cute_py.runtime.codegen import FunctionGuard
from cute_py.runtime.plan.host_trace import HostTrace
from cute_py.runtime.signature.keys import constant_key

_CACHED_CALLS = 1024


def static(value: object, /, *arguments: object) -> Any:
    """Return this call's value of a traced number, tuple or layout, as plain Python values.

    It works in host functions. A later call with another value is traced again.

    `static(function, *arguments)` calls a pure function on such values. A later call is traced
    again only if the result differs, so this is the way to pick a configuration from sizes.

    >>> import numpy as np, cute_py as cute
    >>> @cute.jit
    ... def width(x):
    ...     bits = cute.static(int.bit_length, x.shape[0] - 1)
    ...     print("traced for", 1 << bits)
    >>> for length in (100, 120, 130):
    ...     width(np.zeros(length))
    traced for 128
    traced for 256
    """
    trace = active.get()
    if not arguments:
        return _with_numbers(value, trace.specialise) if trace else value
    if not callable(value):
        raise TraceError(
            f"cute.static takes one value, or a function and its arguments, not {value}"
        )
    if not isinstance(trace, HostTrace):
        return value(*static(arguments))
    return _guarded_call(trace, value, arguments)


def _with_numbers(value: object, number_of: Callable[[Expr], object]) -> Any:
    return map_leaves(value, lambda x: number_of(x.expr) if isinstance(x, Value) else x)


def _guarded_call(trace: HostTrace, function: Callable[..., object], arguments: object) -> object:
    now: dict[Expr, object] = {}
    plain = _with_numbers(arguments, lambda expr: now.setdefault(expr, trace.evaluate(expr)))
    token = active.set(None)  # as on later calls
    try:
        result = function(*plain)
    finally:
        active.reset(token)
    expected = constant_key(result, "the result for cute.static")
    exprs = list(now)

    def holds(*numbers: object) -> bool:
        found = function(*_with_numbers(arguments, dict(zip(exprs, numbers, strict=True)).get))
        return bool(constant_key(found, "the result for cute.static") == expected)

    has_floats = any(expr.dtype.is_float for expr in exprs)  # a cache takes -0.0 for 0.0
    cached = holds if has_floats else functools.lru_cache(_CACHED_CALLS)(holds)
    trace.conditions.append(FunctionGuard(cached, exprs))
    trace.functions.append(function)
    return result
