"""One step of a reduction over traced values."""

from collections.abc import Callable

from cute_py.dsl.promotion import common_type
from cute_py.dsl.values import Value, as_expr, is_scalar, operate, typed
from cute_py.errors import TraceError
from cute_py.tensor import COMMUTATIVE


def combine(function: Callable[..., object], a: Value, b: Value) -> Value:
    """Return `function(a, b)`, one step of a reduction, in the types of `a`."""
    if function in COMMUTATIVE:
        return operate(function, a, b).to(a.dtype)
    return conformed(function(a, b), a)[0]


def conformed(result: object, like: object) -> list[Value]:
    """Return the scalars of what a reduction's function returned, which must be typed `like`."""
    if isinstance(like, tuple) and isinstance(result, tuple | list) and len(result) == len(like):
        return [x for scalars in map(conformed, result, like) for x in scalars]
    if isinstance(like, Value) and is_scalar(result) and common_type(result, like) is like.dtype:
        return [typed(as_expr(result, like.dtype))]
    raise TraceError(
        f"the function of this reduction takes {_describe(like)}, but returns {_describe(result)}",
        "Return the same types, or convert the values before reducing them.",
    )


def _describe(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_describe, value))})"
    return str(value.dtype) if isinstance(value, Value) else type(value).__name__
