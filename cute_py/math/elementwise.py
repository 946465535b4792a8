"""How a rule for scalars reaches tensors, arrays and plain numbers."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from cute_py.arithmetic import DynamicNumber, ScalarLike
from cute_py.dsl import Trace, Value, as_expr, is_scalar, typed
from cute_py.errors import TraceError
from cute_py.hardware import Target
from cute_py.ir import Evaluator, Expr, Numbers, Parameter
from cute_py.tensor import Arithmetic, Tensor, as_dtype, int32

if TYPE_CHECKING:
    import typing_extensions

    T = TypeVar("T", bound=Arithmetic | ScalarLike | np.ndarray)
    """An operand whose kind the result has."""
    A = typing_extensions.TypeVar("A", bound=Arithmetic | np.ndarray, default=DynamicNumber)
    """The kind of those operands that are no scalars, over which the others are broadcast."""
else:
    T, A = TypeVar("T"), TypeVar("A")


def elementwise(rule: Callable[..., object], *operands: T | ScalarLike) -> T:
    """Apply `rule`, a function of traced scalars, to operands of any kind."""
    containers = [x for x in operands if isinstance(x, Arithmetic) and not isinstance(x, Value)]
    # A type that is built on tensors knows of them, but they do not know of it.
    for container in sorted(containers, key=lambda x: isinstance(x, Tensor)):
        result = container._operate(lambda *parts: elementwise(rule, *parts), *operands)
        if result is not NotImplemented:
            return cast(T, result)
    traced = any(isinstance(x, Value) for x in operands)
    for operand in operands:
        if not is_scalar(operand) and (traced or not isinstance(operand, np.ndarray)):
            beside = " beside a run-time value" if traced else ""
            raise TraceError(
                f"cute.math takes numbers and tensors, not a {type(operand).__name__}{beside}",
                "Pass arrays to the kernel as arguments, and read a Var as `.value`.",
            )
    return cast(T, rule(*operands) if traced else _Immediate().apply(rule, operands))


def are_python_numbers(*operands: object) -> bool:
    """Return whether no operand has a type of its own."""
    return all(isinstance(x, int | float) and not isinstance(x, np.generic) for x in operands)


class _Immediate(Trace):
    """Traces a rule and computes it at once, so that known values follow the kernel's rules."""

    def __init__(self) -> None:
        super().__init__(Target(""), int32)
        self._values: dict[Expr, Numbers] = {}
        self._evaluator = Evaluator(self._values.get)

    def apply(self, rule: Callable[..., object], operands: tuple[Any, ...]) -> object:
        plain = are_python_numbers(*operands)
        if plain:
            operands = tuple(np.float64(x) if isinstance(x, float) else x for x in operands)
        with self.activated():
            result = self._evaluate(as_expr(rule(*map(self._stand_in, operands))))
        if plain:
            return result.item()
        return np.broadcast_to(result, np.broadcast_shapes(*map(np.shape, operands))).copy()[()]

    def require(self, condition: Expr, message: str, *values: Expr) -> None:
        if not self._evaluate(condition).all():
            raise TraceError(message.format(*map(self._evaluate, values)))

    def _stand_in(self, operand: object) -> object:
        if not isinstance(operand, np.ndarray):
            return operand
        parameter = Parameter("array", as_dtype(operand.dtype))
        self._values[parameter] = operand
        return typed(parameter)

    def _evaluate(self, root: Expr) -> Numbers:
        value = self._evaluator(root)
        assert value is not None
        return value
