"""One step of a reduction over traced values."""

from __future__ import annotations

from typing import Any

from cute_py.dsl.values import Value, as_expr, common_type, is_scalar, operate, typed, where
from cute_py.errors import TraceError
from cute_py.tensor import KNOWN, Function


def combine(function: Function, a: Any, b: Any) -> Any:
    """Return `function(a, b)` in the types of `a`, which is a traced value or a tuple of them."""
    if function in KNOWN:
        return typed(as_expr(operate(function, a, b), a.dtype))
    return _conform(function(a, b), a)


def map_item(function: Function, item: Any, *others: Any) -> Any:
    """Apply `function` to the matching leaves of tuples, or to values that are not tuples."""
    if not isinstance(item, tuple):
        return function(item, *others)
    parts = (map_item(function, *leaves) for leaves in zip(item, *others, strict=True))
    return getattr(item, "_make", tuple)(parts)


def select(test: Any, a: Any, b: Any) -> Any:
    """Return `a` where `test` holds and else `b`, in the types of `a`."""
    return map_item(lambda x, y: typed(as_expr(where(test, x, y), x.dtype)), a, b)


def _conform(result: Any, like: Any) -> Any:
    if isinstance(like, tuple) and isinstance(result, tuple | list) and len(result) == len(like):
        return getattr(like, "_make", tuple)(map(_conform, result, like))
    if isinstance(like, Value) and is_scalar(result) and common_type(result, like) is like.dtype:
        return typed(as_expr(result, like.dtype))
    raise TraceError(
        f"the function of this reduction takes {_describe(like)}, but returns {_describe(result)}",
        "Return the same types, or convert the values before reducing them.",
    )


def _describe(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_describe, value))})"
    return str(value.dtype) if isinstance(value, Value) else type(value).__name__
