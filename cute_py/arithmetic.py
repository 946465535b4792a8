"""Python's operators for everything that computes elementwise, and the types of numbers."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeAlias, TypeVar

import numpy as np

from cute_py.errors import ForeignOperandError, LayoutError, TraceError

if TYPE_CHECKING:
    from cute_py.tensor import DType, DTypeLike

A = TypeVar("A", bound="Arithmetic")

_UFUNCS: dict[np.ufunc, Callable[..., object]] = {
    np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul,
    np.divide: operator.truediv, np.floor_divide: operator.floordiv, np.power: operator.pow,
    np.remainder: operator.mod, np.left_shift: operator.lshift, np.right_shift: operator.rshift,
    np.bitwise_and: operator.and_, np.bitwise_or: operator.or_, np.bitwise_xor: operator.xor,
    np.less: operator.lt, np.less_equal: operator.le, np.equal: operator.eq,
    np.greater: operator.gt, np.greater_equal: operator.ge, np.not_equal: operator.ne,
}  # fmt: skip


def _unary(function: Callable[..., object]) -> Callable[[A], A]:
    return lambda self: self._operate(function, self)


def _binary(function: Callable[..., object]) -> Callable[[A, A | ScalarLike | np.ndarray], A]:
    return lambda self, other: self._operate(function, self, other)


def _reflected(function: Callable[..., object]) -> Callable[[A, A | ScalarLike | np.ndarray], A]:
    return lambda self, other: self._operate(function, other, self)


class Arithmetic:
    """A base whose operators, and the functions of `cute.math`, all call `_operate`.

    >>> class Boxed(Arithmetic):
    ...     def __init__(self, number):
    ...         self.number = number
    ...
    ...     def _operate(self, function, *operands):
    ...         return Boxed(function(*(getattr(x, "number", x) for x in operands)))
    >>> (1 - Boxed(3) * 2).number
    -5
    """

    __slots__ = ()

    @classmethod
    def __torch_function__(
        cls,
        function: object,
        types: object = (),
        args: Iterable[object] = (),
        kwargs: object = None,
    ) -> NoReturn:
        if any(isinstance(x, sys.modules["torch"].Tensor) for x in args):
            raise ForeignOperandError(
                "a torch tensor cannot be combined with cute_py's values",
                "Pass the tensor as an argument of the call. To make a constant of one number on "
                "the CPU, which gets no gradient, use its `.item()`. Outside a trace, convert one "
                "side with cute.from_dlpack or torch.from_dlpack.",
            )
        raise ForeignOperandError(
            f"torch's `{getattr(function, '__name__', function)}` does not take cute_py's values",
            "Use cute.empty to allocate and cute.math to compute. Outside a trace, convert a "
            "tensor with torch.from_dlpack.",
        )

    def _operate(self, function: Callable[..., Any], *operands: Any) -> Self:
        """Apply a function of scalars to each element, or return NotImplemented."""
        raise NotImplementedError

    def _cast(self, dtype: DType) -> Self:
        """Return what the call `dtype(self)` gives: by default, the cast of each element."""
        return self._operate(dtype, self)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: Any, **options: object
    ) -> object:
        """Take an operator whose left side is NumPy's, and refuse NumPy's functions."""
        if method != "__call__" or options:
            return NotImplemented
        operands = [x[()] if isinstance(x, np.ndarray) else x for x in inputs]
        if ufunc is np.divmod:
            return operands[0] // operands[1], operands[0] % operands[1]
        if ufunc not in _UFUNCS:
            raise TraceError(
                f"NumPy's `{ufunc.__name__}` does not take run-time values or tensors",
                "Use the functions of `cute.math`, or Python's operators.",
            )
        return self._operate(_UFUNCS[ufunc], *operands)

    def __round__(self, digits: int | None = None) -> Self:
        def rounded(x: Scalar | np.ndarray) -> object:
            return x.round(digits or 0) if isinstance(x, np.ndarray) else round(x, digits)

        return self._operate(rounded, self)

    __add__, __radd__ = _binary(operator.add), _reflected(operator.add)
    __sub__, __rsub__ = _binary(operator.sub), _reflected(operator.sub)
    __mul__, __rmul__ = _binary(operator.mul), _reflected(operator.mul)
    __truediv__, __rtruediv__ = _binary(operator.truediv), _reflected(operator.truediv)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv), _reflected(operator.floordiv)
    __mod__, __rmod__ = _binary(operator.mod), _reflected(operator.mod)
    __and__, __rand__ = _binary(operator.and_), _reflected(operator.and_)
    __or__, __ror__ = _binary(operator.or_), _reflected(operator.or_)
    __xor__, __rxor__ = _binary(operator.xor), _reflected(operator.xor)
    __lshift__, __rlshift__ = _binary(operator.lshift), _reflected(operator.lshift)
    __rshift__, __rrshift__ = _binary(operator.rshift), _reflected(operator.rshift)
    __pow__, __rpow__ = _binary(operator.pow), _reflected(operator.pow)
    __lt__ = _binary(operator.lt)
    __le__ = _binary(operator.le)
    __gt__ = _binary(operator.gt)
    __ge__ = _binary(operator.ge)
    __eq__ = _binary(operator.eq)  # type: ignore[assignment]  # elementwise, as in NumPy
    __ne__ = _binary(operator.ne)  # type: ignore[assignment]
    __neg__ = _unary(operator.neg)
    __pos__ = _unary(operator.pos)
    __abs__ = _unary(operator.abs)
    __invert__ = _unary(operator.invert)


class DynamicNumber(Arithmetic):
    """A number that is only known at run time: an integer, a float or a bool, as `dtype` says.

    Element types are no part of Python's types, so a type checker sees one class for all three.
    """

    __slots__ = ()
    _is_weak_float = False
    """Whether it stands for a Python float, which takes on the type of the other operands."""

    @property
    def dtype(self) -> DType:
        """Its type."""
        raise NotImplementedError

    def to(self, dtype: DTypeLike) -> DynamicNumber:
        """Return it converted to `dtype`."""
        raise NotImplementedError

    def __divmod__(self, divisor: ScalarLike) -> tuple[Self, Self]:
        return self // divisor, self % divisor

    def __rdivmod__(self, dividend: Scalar) -> tuple[Self, Self]:
        return self.__rfloordiv__(dividend), self.__rmod__(dividend)

    if TYPE_CHECKING:

        def __bool__(self) -> bool: ...
        def __abs__(self) -> DynamicNumber | Any: ...  # so that `abs` of an `Int` is no `object`

        # What only some have: integers, and the elements of an identity tensor, which are tuples.
        def __index__(self) -> int: ...
        def bit_length(self) -> int: ...
        def __iter__(self) -> Iterator[Int]: ...
        def __getitem__(self, mode: int) -> Any: ...


class DynamicInt(DynamicNumber):
    """An integer that is only known when a kernel runs.

    The result of an operator is dynamic even if it is a constant; only an extent or a stride then
    becomes a Python int. A comparison gives a run-time value that has no truth yet, so the
    algebra asks the questions below instead. Each answers True only when that is certain.
    """

    __slots__ = ()

    @property
    def key(self) -> Hashable:
        """A stand-in for hashing and equality: equal keys mean equal values."""
        raise NotImplementedError

    def known_multiple_of(self, divisor: Int) -> bool:
        """Return whether `self % divisor == 0`, for a Python int or another dynamic one."""
        raise NotImplementedError

    def known_range(self) -> tuple[float, float]:
        """Return the least and greatest possible value, infinite where nothing is known.

        Like terms cancel, so `(a - b).known_range()` compares two values.
        """
        raise NotImplementedError

    def split(self, divisor: int) -> tuple[Int, Int]:
        """Return two addends of this value: the terms that `divisor` divides, and the rest."""
        raise NotImplementedError

    def _zero_or_nonzero(self, extent: Int) -> Int:
        """Return this stride as the Python int 0, or see to it that it is not 0 where it counts."""
        return self

    def _as_natural(self) -> Int:
        """Return this index with the fact that it is not negative, which the caller checks."""
        return self

    def _as_index(self) -> Int:
        """Return it in the index type, given that it lies within a mode, and so never wraps."""
        return self

    def _sympy_(self) -> NoReturn:
        """Refuse to be an operand of a SymPy expression, which would turn it into a float."""
        raise LayoutError(
            f"a SymPy expression cannot be combined with the run-time value {self}",
            "Give the symbols numbers first, with subs, or use run-time values in their place.",
        )


Bool: TypeAlias = bool | DynamicNumber
"""A truth value that may be known only at run time."""
Int: TypeAlias = int | DynamicNumber
"""An integer that may be known only at run time. SymPy's expressions, being untyped, pass too."""
IntT = TypeVar("IntT", int, DynamicNumber, Int)
"""An integer that gives its kind to the result."""
Scalar: TypeAlias = int | float | DynamicNumber
"""A number that may be known only at run time."""
ScalarLike: TypeAlias = Scalar | np.generic
"""A scalar, or one of NumPy's."""
