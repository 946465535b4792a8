"""The advice in a refusal that more knowledge of a dynamic or symbolic integer would lift."""

from __future__ import annotations

from cute_py.arithmetic import Int
from cute_py.errors import LayoutError
from cute_py.layout.integers.queries import (
    has_symbols,
    is_static,
    is_symbolic,
    known_range,
    symbols,
)


def if_multiple(a: Int, b: Int) -> str:
    """Return the advice to make `a` a known multiple of `b`, or "" if both are static."""
    if is_static((a, b)):
        return ""
    advice = f"It would be settled if {a} were known to be a multiple of {b}."
    return f"{advice} {symbols().how_to_state_multiple(a, b)}" if has_symbols((a, b)) else advice


def if_beyond(stride: Int, span: Int) -> str:
    """Return the advice to make `stride` known to start at or after the end of `span`."""
    advice = if_multiple(stride, span)
    if has_symbols(stride):
        advice += f" {symbols().how_to_state_less(span, stride)}"
    return advice or "Each stride must be at least the extent times the stride of the mode beneath."


def require_nonzero(value: Int, layout: object, operation: str) -> None:
    """Refuse a symbolic extent or stride that may be 0, where that would change the answer."""
    if is_symbolic(value) and known_range(value)[0] <= 0 <= known_range(value)[1]:
        raise LayoutError(
            f"{operation} of {layout} depends on whether {value} is 0",
            "If it is not, write it as a SymPy symbol that is positive, or declared with no sign.",
        )


def if_not_negative(value: Int) -> str:
    """Return the advice to make the sign of `value` known, or "" if it is static."""
    if is_static(value):
        return ""
    advice = f"It would be settled if {value} were known not to be negative."
    if has_symbols(value):
        advice += " To state that, write it as a SymPy symbol of its own, or a sum of products."
    return advice
