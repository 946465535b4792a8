"""Every question that the algebra asks about a value that may not be a Python int.

Such a value is dynamic (a `DynamicInt`) or symbolic (a SymPy expression), and the two never meet.
A `known_...` function answers True only when that is certain, so False means "no, or not known".
An `if_...` function gives the advice for a refusal that more such knowledge would lift.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Hashable, Iterable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from cute_py.arithmetic import Bool, DynamicInt, DynamicNumber, Int
from cute_py.errors import LayoutError

if TYPE_CHECKING:
    import sympy


class Immutable:
    """A composite of integers, such as a layout, whose slots are set once.

    A subclass defines `_parts`, through which it is compared, hashed, pickled and rebuilt.
    """

    __slots__ = ()

    def _parts(self) -> tuple[object, ...]:
        """Return the arguments that the constructor makes this value from."""
        raise NotImplementedError

    @property
    def _key(self) -> Hashable:
        """A stand-in that is equal only if the values certainly are."""
        return (type(self).__name__, key_of(self._parts()))

    def __eq__(self, other: object) -> Any:
        if not isinstance(other, Immutable):
            return NotImplemented
        return type(self) is type(other) and equal(self._parts(), other._parts())

    def __ne__(self, other: object) -> Any:
        holds = self.__eq__(other)
        return holds if holds is NotImplemented else holds ^ True

    def __hash__(self) -> int:
        return hash(self._key)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self._parts()

    def __setattr__(self, name: str, value: object = None) -> None:
        raise AttributeError(f"a {type(self).__name__} is immutable")

    __delattr__ = __setattr__


def is_symbolic(value: object) -> TypeGuard[sympy.Expr]:
    """Return whether `value` is a SymPy expression, without importing SymPy."""
    return isinstance(value, getattr(sys.modules.get("sympy"), "Expr", ()))


@functools.cache
def symbols() -> ModuleType:
    """Return the module that handles SymPy expressions, which is slow to import."""
    import cute_py.layout.integers.symbols

    return cute_py.layout.integers.symbols


def _with_symbols(a: object, b: object) -> bool:
    """Return whether either operand is symbolic, and refuse a partner that SymPy cannot take."""
    if not (is_symbolic(a) or is_symbolic(b)):
        return False
    symbolic, other = (a, b) if is_symbolic(a) else (b, a)
    if isinstance(other, DynamicInt):
        other._sympy_()
    if isinstance(other, np.ndarray):
        require_numbers(symbolic, "evaluating at an array")
    return type(other) is int or is_symbolic(other)


def _scalars(value: object) -> Iterator[object]:
    if isinstance(value, (tuple, list)):
        for part in value:
            if type(part) is not int:
                yield from _scalars(part)
    elif isinstance(value, Immutable):
        yield from _scalars(value._parts())
    else:
        yield value


def has_symbols(value: object) -> bool:
    """Return whether an integer, int tuple, stride, layout or tiler holds a SymPy expression."""
    return "sympy" in sys.modules and any(map(is_symbolic, _scalars(value)))


def require_numbers(value: object, purpose: str) -> None:
    """Refuse SymPy expressions in `value`. `purpose` names what cannot work with them."""
    if has_symbols(value):
        raise LayoutError(
            f"{purpose} needs numbers, but {value} is symbolic",
            "Give the symbols values first, as in layout.subs(M=256).",
        )


def check_unmixed(value: object) -> None:
    """Refuse the parts of a layout if they hold both symbolic and dynamic integers."""
    if has_symbols(value):
        for scalar in _scalars(value):
            if isinstance(scalar, DynamicInt):
                scalar._sympy_()


def is_integer(value: object) -> TypeGuard[Int]:
    """Return whether `value` is one integer, but no bool. `as_integer` checks a symbolic one."""
    if isinstance(value, (int, np.integer, DynamicInt)):
        return not isinstance(value, bool)
    return is_symbolic(value)


def as_integer(value: object, role: str) -> int | Any:
    """Return `value` as a Python, dynamic or symbolic int. `role` names it in the refusal."""
    if type(value) is int or isinstance(value, DynamicInt):
        return value
    if is_symbolic(value):
        return symbols().checked(value, role)
    if is_integer(value):
        return operator.index(value)
    advice = "To read a printed layout, use Layout.parse(text)." if isinstance(value, str) else ""
    raise LayoutError(
        f"{role} must be an integer, but got {value!r} ({type(value).__name__})", advice
    )


def as_index(value: object, role: str) -> Any:
    """Return `as_integer(value, role)`, or an array of integers in int64."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
        return value.astype(np.int64, copy=False)  # narrower types would overflow silently
    return as_integer(value, role)


def static_if_known(value: Int) -> Int:
    """Return a dynamic integer that has only one possible value as a Python int."""
    if isinstance(value, DynamicInt):
        least, greatest = value.known_range()
        return int(least) if least == greatest else value
    return value


def is_static(value: object) -> bool:
    """Return whether a number, int tuple, stride, layout or tiler holds only known values.

    >>> import sympy
    >>> is_static((4, 8)), is_static((4, sympy.Symbol("N")))
    (True, False)
    """
    if type(value) is int:
        return True
    if isinstance(value, (tuple, list)):
        return all(map(is_static, value))
    if isinstance(value, DynamicNumber):
        return False
    value = getattr(value, "layout", value)
    return is_static(value._parts()) if isinstance(value, Immutable) else not is_symbolic(value)


class _DynamicKey:
    """Equal for the same expression. It hashes by value, as a layout of equal ints does."""

    def __init__(self, value: DynamicInt) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _DynamicKey) and self.value.key == other.value.key

    def __hash__(self) -> int:
        return hash(self.value)


def key_of(value: object) -> Hashable:
    """Return a stand-in for `value` that can be compared and hashed, whatever it holds."""
    if type(value) is int:
        return value
    if isinstance(value, tuple):
        return tuple(map(key_of, value))
    if isinstance(value, DynamicInt):
        return _DynamicKey(value)
    return symbols().key(value) if is_symbolic(value) else getattr(value, "_key", value)


def source_of(value: object) -> str:
    """Return the `repr` of an int tuple or stride, with no names from SymPy. Text is kept."""
    if type(value) is tuple:
        entries = ", ".join(map(source_of, value))
        return f"({entries},)" if len(value) == 1 else f"({entries})"
    if isinstance(value, str):
        return value
    return symbols().source(value) if is_symbolic(value) else repr(value)


def is_zero(value: object) -> bool:
    """Return whether `value` is the Python int 0."""
    return type(value) is int and value == 0


def is_one(value: object) -> bool:
    """Return whether `value` is the Python int 1."""
    return type(value) is int and value == 1


def known_range(value: Any) -> tuple[float, float]:
    """Return the least and greatest value that an integer may have."""
    if type(value) is int:
        return value, value
    if isinstance(value, DynamicInt):
        return value.known_range()
    return symbols().bounds(value) if is_symbolic(value) else (value, value)


def known_equal(a: object, b: object) -> bool:
    """Return whether two integers, strides, int tuples or layouts are certainly equal."""
    if type(a) is int and type(b) is int:
        return a == b
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(known_equal, a, b))
    if key_of(a) == key_of(b):
        return True
    return is_integer(a) and is_integer(b) and known_range(a - b) == (0, 0)


def equal(a: object, b: object) -> Bool:
    """Return whether integers, int tuples or layouts are equal: at run time, if need be."""
    if type(a) is int and type(b) is int:
        return a == b
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all_of(map(equal, a, b))
    if isinstance(a, DynamicInt) or isinstance(b, DynamicInt):
        return is_integer(a) and is_integer(b) and not _with_symbols(a, b) and a == b
    if isinstance(a, Immutable) or isinstance(b, Immutable):
        return a == b
    return key_of(a) == key_of(b)


def all_of(tests: Iterable[Bool]) -> Bool:
    """Return whether all hold, of which some may only be decided at run time."""
    result: Bool = True
    for test in tests:
        if test is False:
            return False
        result = result & test
    return result


def known_multiple(a: Int, b: Int) -> bool:
    """Return whether `a` is certainly `b` times an integer."""
    if type(a) is int and type(b) is int:
        return a % b == 0 if b else a == 0
    if _with_symbols(a, b):
        return symbols().exact_quotient(a, b) is not None
    if not isinstance(a, DynamicInt):
        return bool(a == 0 if isinstance(b, DynamicInt) or b == 0 else a % b == 0)
    if isinstance(b, DynamicInt):
        return a.key == b.key or a.known_multiple_of(b)
    divisor = abs(int(b))
    return divisor == 1 or (divisor != 0 and a.known_multiple_of(divisor))


def known_at_most(a: Int, b: Int) -> bool:
    """Return whether certainly `a <= b`."""
    if type(a) is int and type(b) is int:
        return a <= b
    if _with_symbols(a, b):
        return known_range(b - a)[0] >= 0
    if isinstance(a, DynamicInt) and isinstance(b, DynamicInt):
        return a.key == b.key or known_range(b - a)[0] >= 0
    return bool(known_range(a)[1] <= known_range(b)[0])


def known_sign(value: Int) -> int | None:
    """Return 1 if `value` is certainly not negative, -1 if certainly not positive, else None."""
    least, greatest = known_range(value)
    if least >= 0:
        return 1
    return -1 if greatest <= 0 else None


def times(a: Int, b: Int) -> Int:
    """Return `a * b` without recording a multiplication by 1. A basis stride goes first."""
    if type(b) is int:
        if type(a) is int:
            return a * b
        if b == 1:
            return a
    elif type(a) is int and a == 1:
        return b
    return symbols().plain(a * b) if _with_symbols(a, b) else a * b


def plus(a: Int, b: Int) -> Int:
    """Return `a + b` without recording an addition of 0."""
    if type(b) is int:
        if type(a) is int:
            return a + b
        if b == 0:
            return a
    elif type(a) is int and a == 0:
        return b
    return symbols().plain(a + b) if _with_symbols(a, b) else a + b


def floor_divide(a: Int, b: Int) -> Int:
    return symbols().divide(a, b) if _with_symbols(a, b) else a // b


def remainder(a: Int, b: Int) -> Int:
    return symbols().remainder(a, b) if _with_symbols(a, b) else a % b


def quotient(a: Int, b: Int) -> Int:
    """Return `a // b`, without a run-time division where the answer is plain."""
    if type(a) is int and type(b) is int:
        return a // b
    if is_one(b):
        return a
    return 1 if known_equal(a, b) else floor_divide(a, b)


def divide_up(a: Int, b: Int) -> int | Any:
    """Return `a / b` rounded towards positive infinity."""
    if type(a) is int and type(b) is int and b:
        return -(-a // b)
    if is_zero(b):
        raise LayoutError(f"cannot divide {a} by 0")
    if _with_symbols(a, b):
        return symbols().divide(a, b, up=True)
    if known_multiple(a, b):
        return a if is_one(b) else a // b
    if known_sign(b) == 1:
        return (a + (b - 1)) // b
    return -(-a // b)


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
