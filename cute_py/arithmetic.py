"""Python's operators, declared once for everything that computes elementwise."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from cute_py.errors import TraceError

Function = Callable[..., Any]

_OPERATORS: dict[np.ufunc, Function] = {
    **{np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul},
    **{np.divide: operator.truediv, np.floor_divide: operator.floordiv, np.power: operator.pow},
    **{np.remainder: operator.mod, np.left_shift: operator.lshift, np.right_shift: operator.rshift},
    **{np.bitwise_and: operator.and_, np.bitwise_or: operator.or_, np.bitwise_xor: operator.xor},
    **{np.less: operator.lt, np.less_equal: operator.le, np.equal: operator.eq},
    **{np.greater: operator.gt, np.greater_equal: operator.ge, np.not_equal: operator.ne},
}


def _unary(function: Function) -> Callable[[Any], Any]:
    return lambda self: self._operate(function, self)


def _binary(function: Function) -> Callable[[Any, Any], Any]:
    return lambda self, other: self._operate(function, self, other)


def _with_reflection(function: Function) -> tuple[Callable[[Any, Any], Any], ...]:
    return _binary(function), lambda self, other: self._operate(function, other, self)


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
        cls, function: Any, types: Any = (), args: Any = (), kwargs: Any = None
    ) -> NoReturn:
        if any(isinstance(x, sys.modules["torch"].Tensor) for x in args):
            raise TraceError(
                "a torch tensor cannot be combined with cute_py's values",
                "Pass the tensor as an argument of the call. To make a constant of one number on "
                "the CPU, which gets no gradient, use its `.item()`. Outside a trace, convert one "
                "side with cute.from_dlpack or torch.from_dlpack.",
            )
        raise TraceError(
            f"torch's `{getattr(function, '__name__', function)}` does not take cute_py's values",
            "Use cute.empty to allocate and cute.math to compute. Outside a trace, convert a "
            "tensor with torch.from_dlpack.",
        )

    def _operate(self, function: Function, *operands: Any) -> Any:
        """Apply a function of scalars to each element, or return NotImplemented."""
        raise NotImplementedError

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """Take an operator whose left side is NumPy's, and refuse NumPy's functions."""
        if method != "__call__" or options:
            return NotImplemented
        operands = [x[()] if isinstance(x, np.ndarray) else x for x in inputs]
        if ufunc is np.divmod:
            return operands[0] // operands[1], operands[0] % operands[1]
        if ufunc not in _OPERATORS:
            raise TraceError(
                f"NumPy's `{ufunc.__name__}` does not take run-time values or tensors",
                "Use the functions of `cute.math`, or Python's operators.",
            )
        return self._operate(_OPERATORS[ufunc], *operands)

    def __round__(self, digits: int | None = None) -> Any:
        def rounded(x: Any) -> Any:
            return x.round(digits or 0) if isinstance(x, np.ndarray) else round(x, digits)

        return self._operate(rounded, self)

    __add__, __radd__ = _with_reflection(operator.add)
    __sub__, __rsub__ = _with_reflection(operator.sub)
    __mul__, __rmul__ = _with_reflection(operator.mul)
    __truediv__, __rtruediv__ = _with_reflection(operator.truediv)
    __floordiv__, __rfloordiv__ = _with_reflection(operator.floordiv)
    __mod__, __rmod__ = _with_reflection(operator.mod)
    __and__, __rand__ = _with_reflection(operator.and_)
    __or__, __ror__ = _with_reflection(operator.or_)
    __xor__, __rxor__ = _with_reflection(operator.xor)
    __lshift__, __rlshift__ = _with_reflection(operator.lshift)
    __rshift__, __rrshift__ = _with_reflection(operator.rshift)
    __pow__, __rpow__ = _with_reflection(operator.pow)
    __lt__ = _binary(operator.lt)
    __le__ = _binary(operator.le)
    __gt__ = _binary(operator.gt)
    __ge__ = _binary(operator.ge)
    __eq__ = _binary(operator.eq)
    __ne__ = _binary(operator.ne)
    __neg__ = _unary(operator.neg)
    __pos__ = _unary(operator.pos)
    __abs__ = _unary(operator.abs)
    __invert__ = _unary(operator.invert)


Scalar = int | float | Arithmetic
"""A number that may be known only at run time."""
