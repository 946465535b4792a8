"""Traced scalars, and how Python's operators on them become expressions.

A result with a traced operand is traced, even when the simplifier finds it constant. If it became a
Python number, its type, and so the program's meaning, would depend on what happened to fold.
"""

from __future__ import annotations

import contextlib
import functools
import math
import numbers
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import numpy as np

from cute_py import ir
from cute_py.arithmetic import DynamicNumber, Int, ScalarLike
from cute_py.dsl.frames import is_asked_by_program
from cute_py.dsl.promotion import (
    NOT_A_NUMBER,
    adapted,
    common_type,
    default_float_type,
    index_type,
    operand_type,
)
from cute_py.dsl.trace import KernelTrace, active, any_trace, in_kernel, kernel_trace
from cute_py.errors import HostZeroDivisionError, TraceError, setting
from cute_py.layout import DynamicInt
from cute_py.tensor import (
    DType,
    DTypeLike,
    as_dtype,
    bool_,
    float32,
    float64,
    int32,
    int64,
    traced_cast,
    uint64,
)

T = TypeVar("T")

_NAMES: dict[object, str] = {
    **{getattr(operator, name): name for name in ("add", "sub", "mul", "truediv", "floordiv")},
    **{getattr(operator, name): name for name in ("mod", "neg", "abs", "xor", "invert", "pow")},
    **{getattr(operator, name): name for name in ir.COMPARISONS},
    operator.and_: "and", operator.or_: "or", operator.lshift: "shl", operator.rshift: "shr",
    min: "min", max: "max",
}  # fmt: skip
_MIRRORED = {operator.gt: operator.lt, operator.ge: operator.le}
_PLAINLY_SMALL = 1 << 24
_MOST_DIGITS = 22  # float64 holds the powers of ten up to this one exactly


class Value(DynamicNumber):
    """A scalar that is only known when the program runs. It never changes."""

    __slots__ = ("expr",)

    def __init__(self, expr: ir.Expr) -> None:
        self.expr = expr

    @property
    def dtype(self) -> DType:
        return self.expr.dtype

    def to(self, dtype: DTypeLike) -> Value:
        return typed(as_expr(self, as_dtype(dtype)))

    _cast = to

    def _operate(self, function: Callable[..., object], *operands: Any) -> Any:
        if all(map(is_scalar, operands)):
            return operate(function, *operands)
        for other in operands:  # Python's numbers take these, so a TypeError would mislead
            is_array = isinstance(other, np.ndarray) and other.ndim > 0
            if is_array or (isinstance(other, numbers.Number) and not is_scalar(other)):
                problem = f"a run-time number cannot be combined with a {type(other).__name__}"
                raise TraceError(problem, "Use an int, a float, or one element at a time.")
        return NotImplemented

    def __bool__(self) -> bool:
        return bool(_python_value(condition(self)))

    def __getitem__(self, index: object) -> NoReturn:
        raise TraceError("this is one number", "Index a matrix as `x[i, j]`; `x[i]` is an element.")

    def __format__(self, specification: str) -> str:
        return format(_python_value(self.expr), specification) if _is_text_data() else repr(self)

    def _for_python(self, functions: str) -> float:
        if in_kernel() and not isinstance(self.expr, ir.Const):
            raise TraceError(
                f"{functions} cannot take a run-time value",
                "Use `cute.math`, as in `cute.math.exp(x)` or `cute.math.floor(x)`.",
            )
        return _python_value(self.expr)

    def __float__(self) -> float:
        return float(self._for_python("the functions of Python's `math` and of NumPy"))

    def __int__(self) -> int:
        return int(_python_value(self.expr))

    def __trunc__(self) -> int:
        return int(self._for_python("Python's `math.trunc`"))

    def __round__(self, digits: int | None = None) -> Any:
        if not in_kernel():
            return round(_python_value(self.expr), digits)
        check_digits(digits)
        if not self.dtype.is_float:
            return PythonInt(as_expr(self, int32)) if self.dtype is bool_ else self
        if digits is None:
            is_double = self.dtype is float64 or self._is_weak_float
            return PythonInt(to_integer(as_expr(self, float64 if is_double else float32)))
        rounded = to_decimals(as_expr(self, float64), digits)
        return following_python(lambda number: ir.cast(rounded, common_type(number)), self)

    def __hash__(self) -> int:
        # On the host this makes `table[n]` work; in a kernel it refuses, where a lookup would miss.
        return hash(_python_value(self.expr))

    if not TYPE_CHECKING:  # a type checker would take it for a source of any attribute

        def __getattr__(self, name: str) -> object:
            advice = "convert it with `.to(dtype)`, and find functions in cute.math"
            if name[0] != "_" and hasattr(0.0 if self.dtype.is_float else 0, name):
                if is_python_number(self) and not in_kernel():
                    return getattr(_python_value(self.expr), name)
                # Python's number has it, so `hasattr` and `except` must not take it for missing.
                raise TraceError(f"a traced number has no attribute {name!r}; {advice}")
            raise AttributeError(f"a traced number has no attribute {name!r}; {advice}")

    def __repr__(self) -> str:
        if isinstance(self.expr, ir.Const) or _is_text_data():
            return repr(_python_value(self.expr))
        trace = active.get()
        example = trace.example(self.expr) if trace else None
        name = self.expr.name if isinstance(self.expr, ir.Symbol) else "?"
        return name if example is None else f"{name}={example}"


class IntValue(Value, DynamicInt):
    """A traced integer, which layouts accept wherever they accept a Python int."""

    __slots__ = ()

    def __index__(self) -> int:
        return int(self)

    def _as_natural(self) -> Int:
        return with_facts(self, ir.Facts(0)) if self.expr.facts.high >= 0 else self

    def _zero_or_nonzero(self, extent: Int) -> Int:
        trace = any_trace("a traced stride")
        repeats = (self == 0) & (extent > 1)
        if trace.is_host:
            return 0 if repeats else self
        message = "this operation takes a stride not to be 0; call it in the host function"
        trace.enforce(ir.build("invert", condition(repeats)), message)
        return self

    def _as_index(self) -> Int:
        index = ir.cast(self.expr, index_type())
        facts = self.expr.facts
        if facts.high >= _PLAINLY_SMALL:
            facts = facts._replace(high=math.inf)
        if index.facts == facts or isinstance(index, ir.Const):
            return PythonInt(index)
        return PythonInt(ir.Op("assume", (index,), index.dtype, facts))

    @property
    def key(self) -> Hashable:
        return self.expr

    def known_multiple_of(self, divisor: Int) -> bool:
        if not isinstance(divisor, Value):
            return bool(self.expr.facts.divisor % divisor == 0)
        product = isinstance(self.expr, ir.Op) and self.expr.name == "mul" and not self.expr.wraps
        return self.expr is divisor.expr or (product and divisor.expr in self.expr.args)

    def known_range(self) -> tuple[float, float]:
        low, high = ir.Linear.of(self.expr).range()
        return max(low, self.expr.facts.low), min(high, self.expr.facts.high)

    def split(self, divisor: int) -> tuple[Int, Int]:
        multiples, rest = ir.Linear.of(self.expr).split(divisor)
        if self.dtype.kind != "int" or not (multiples.terms or multiples.constant):
            return 0, self
        kind = type(self)
        return kind(ir.from_linear(multiples, self.dtype)), kind(ir.from_linear(rest, self.dtype))


class PythonInt(IntValue):
    """An integer that would be an `int` in Python: a size, an index or an `int` argument.

    Nobody chose its width, so arithmetic among these must not wrap round: see `Trace.compute`.
    """

    __slots__ = ()

    def bit_length(self) -> int:
        """Return Python's answer. A host function is traced again only when that changes."""
        trace = any_trace("a traced value")
        if not trace.is_host:
            return int(self).bit_length()
        length = int(trace.example(self.expr) or 0).bit_length()
        trace.specialise(condition(abs(self) >> max(length - 1, 0) == min(length, 1)))
        return length


class PythonFloat(Value):
    """A float that would be a `float` in Python: an argument, or a quotient of sizes.

    A kernel computes it twice: in float32, and in float64 for wherever it meets that type or
    becomes an integer. The computation that nothing uses is never emitted.
    """

    __slots__ = ("double",)
    _is_weak_float = True

    def __init__(self, expr: ir.Expr, double: ir.Expr) -> None:
        super().__init__(expr)
        self.double = double


def _python_value(expr: ir.Expr) -> float:
    return (
        expr.value if isinstance(expr, ir.Const) else any_trace("a traced value").specialise(expr)
    )


def _is_text_data() -> bool:
    trace = active.get()
    return trace is not None and trace.is_host and not trace.is_printing and is_asked_by_program()


def is_scalar(value: object) -> bool:
    return isinstance(value, Value | int | float | np.generic)


def typed(expr: ir.Expr) -> Value:
    return IntValue(expr) if expr.dtype.is_integer else Value(expr)


def is_python_number(value: object) -> bool:
    """Return whether `value` is a Python number, or a traced one that stands for one."""
    if isinstance(value, Value):
        return isinstance(value, PythonInt | PythonFloat) or value.dtype is bool_
    return isinstance(value, int | float) and not isinstance(value, np.generic)


def python_class(value: Value) -> type:
    """Return the class that a number would have outside a trace."""
    if not is_python_number(value):
        return value.dtype.numpy.type
    return {"bool": bool, "float": float}.get(value.dtype.kind, int)


def following_python(rule: Callable[..., ir.Expr], *operands: ScalarLike) -> Value:
    """Apply `rule` to scalars. If they all stand for Python numbers, so does the result."""
    result = rule(*operands)
    if not all(map(is_python_number, operands)) or result.dtype is bool_:
        return typed(result)
    if result.dtype.is_integer:
        return PythonInt(result)
    with default_float_type(float64):
        return PythonFloat(result, result if result.dtype is float64 else rule(*operands))


def typed_constants() -> contextlib.AbstractContextManager[None]:
    """Within this block, `cute.int8(100)` and the like give traced constants."""
    return setting(traced_cast, lambda number, dtype: typed(as_expr(number, dtype)))


def dtype_of(value: object) -> DType:
    return common_type(value)


def as_expr(value: object, dtype: DType | None = None) -> ir.Expr:
    """Return a scalar as an expression, converted to `dtype` if that is given."""
    dtype = dtype or dtype_of(value)
    if isinstance(value, PythonFloat) and (dtype is float64 or dtype.is_integer):
        return ir.cast(value.double, dtype)
    if isinstance(value, Value):
        return ir.cast(value.expr, dtype)
    if isinstance(value, np.generic):
        own = as_dtype(value.dtype)
        literal = ir.Const(float(value), own) if own.is_float else ir.constant(value, own)
        return ir.cast(literal, dtype)
    if not isinstance(value, int | float):
        raise TraceError(f"a {dtype} is needed here, not a {type(value).__name__}", NOT_A_NUMBER)
    if dtype.is_integer and not dtype.min <= value <= dtype.max:
        raise TraceError(f"{value} does not fit {dtype}", "Cast the other operand to a wider type.")
    return ir.constant(value, dtype)


def as_index(value: object, role: str = "an index") -> ir.Expr:
    """Return an integer as an expression of its own type."""
    if not is_scalar(value) or not dtype_of(value).is_integer:
        raise TraceError(f"{role} must be an integer, not {value!r}")
    return as_expr(value, int32 if isinstance(value, int) and abs(value) <= int32.max else None)


def condition(value: object) -> ir.Expr:
    """Return the truth of any Python or traced value."""
    if not isinstance(value, Value):
        return ir.Const(bool(value), bool_)
    return value.expr if value.dtype is bool_ else as_expr(value != 0)


def is_undecided(value: object) -> bool:
    """Return whether a test of `value` is left to the kernel.

    So is one that has folded: the arm that never runs still has a say in the types after it.
    """
    return isinstance(value, Value) and in_kernel()


def operate(function: Callable[..., object], *operands: ScalarLike) -> Value | Any:
    """Apply a function of the `operator` module, or `min` or `max`, to scalars."""
    if function in _MIRRORED:
        return operate(_MIRRORED[function], *operands[::-1])
    if function is operator.pos:
        return operands[0]
    return following_python(functools.partial(_operation, _NAMES[function]), *operands)


def _operation(name: str, *operands: Any) -> ir.Expr:
    trace = active.get()
    if isinstance(trace, KernelTrace):
        trace.budget.spend()
    is_python = all(map(is_python_number, operands))
    is_host = trace is not None and trace.is_host
    if name in ("shl", "shr"):
        operands = (operands[0], _shift_amount(*operands))
    elif name == "pow" and is_host and is_python and isinstance(operands[1], PythonInt):
        operands = (operands[0] * 1.0, operands[1]) if operands[1] < 0 else operands
    dtype = operand_type(name, operands)
    if is_python and dtype.is_float and name in ir.COMPARISONS:
        dtype = float64
    if dtype.kind != "int":
        operands = tuple(adapted(name, x, dtype) for x in operands)
    args = in_working_type(operands, dtype)
    if name in ("floordiv", "mod", "truediv"):
        _check_divisor(operands[1], args[1], follows_python=is_python and is_host)
    elif name == "pow" and dtype.is_integer:
        message = "this raises an integer to a negative power; make the base a float"
        _require(ir.build("le", ir.Const(0, dtype), args[1]), message, operands[1], on_gpu=True)
    if trace and dtype in (int32, int64) and name not in ir.COMPARISONS:
        return trace.compute(name, args, is_python)
    # Products round differently from `pow`, so they must not depend on what has folded.
    has_literal_power = name == "pow" and not is_host and not isinstance(operands[1], Value)
    expands = has_literal_power or (name == "pow" and dtype.is_integer)
    result = ir.power(*args) if expands else ir.build(name, *args)
    return result if name in ir.COMPARISONS else ir.cast(result, dtype)


def in_working_type(operands: Sequence[ScalarLike], dtype: DType) -> list[ir.Expr]:
    """Return scalars promoted to `dtype`. Narrow floats compute in float32, as in torch."""
    working = float32 if ir.is_narrow_float(dtype) else dtype
    return [
        as_expr(x, working) if isinstance(x, int | float) else ir.cast(as_expr(x, dtype), working)
        for x in operands
    ]


def _check_divisor(divisor: ScalarLike, expr: ir.Expr, follows_python: bool) -> None:
    if follows_python:
        if not divisor:  # a branch, since the host function may catch the error
            raise HostZeroDivisionError("this divides by zero")
    elif expr.dtype.is_integer:
        _require(ir.build("ne", expr, ir.constant(0, expr.dtype)), "this divides by zero", divisor)


def _require(holds: ir.Expr, message: str, operand: ScalarLike, on_gpu: bool = False) -> None:
    if holds is ir.FALSE and not isinstance(operand, Value):
        raise TraceError(message)
    if holds is not ir.TRUE:
        trace = any_trace("this operator")
        (trace.enforce if on_gpu else trace.require)(holds, message)


def _shift_amount(value: ScalarLike, amount: ScalarLike) -> ScalarLike:
    """Give `amount` the type of a word of the other signedness, as in `uint32(1) << lane`."""
    if not all(isinstance(x, Value | np.generic) for x in (value, amount)):
        return amount
    dtype = dtype_of(value)
    count = as_expr(amount)
    if {dtype.kind, count.dtype.kind} != {"int", "uint"} or dtype.bits < 32:
        return amount
    if count.dtype.bits > dtype.bits:
        count = ir.build("min", ir.cast(count, uint64), ir.Const(dtype.bits, uint64))
    return typed(ir.cast(count, dtype))


def where(test: object, if_true: ScalarLike, if_false: ScalarLike) -> Value | Any:
    """Return one of two scalars, both of which have been computed."""
    if not isinstance(test, Value):
        return if_true if test else if_false
    return following_python(functools.partial(select, condition(test)), if_true, if_false)


def select(test: ir.Expr, if_true: ScalarLike, if_false: ScalarLike) -> ir.Expr:
    """Return one of two scalars, in their common type."""
    dtype = common_type(if_true, if_false)
    return ir.build("select", test, as_expr(if_true, dtype), as_expr(if_false, dtype))


def with_facts(value: T, facts: ir.Facts) -> T:
    """Return an integer with more known of it, unchecked."""
    return type(value)(ir.assume(value.expr, facts)) if isinstance(value, IntValue) else value


def check_digits(digits: object) -> None:
    """Refuse a second argument of `round` that a kernel cannot take."""
    if digits is not None and not (isinstance(digits, int) and 0 <= digits <= _MOST_DIGITS):
        raise TraceError(
            f"in a kernel, `round` takes a Python int from 0 to {_MOST_DIGITS} for its digits, "
            f"not {digits!r}",
            "Scale the number yourself, as in `round(x / 100) * 100`.",
        )


def to_integer(number: ir.Expr) -> ir.Expr:
    """Return the int64 that is nearest to a float32 or float64."""
    fits = ir.build("lt", ir.build("abs", number), ir.constant(2.0**63, number.dtype))
    kernel_trace().enforce(fits, "`round` gives an int64, which cannot hold {}", number)
    return ir.cast(ir.build("rint", number), int64)


def to_decimals(number: ir.Expr, digits: int) -> ir.Expr:
    """Return a float64 rounded to `digits` decimals."""
    scale = ir.constant(10**digits, float64)
    scaled = ir.build("mul", number, scale)
    error = ir.build("fma", number, scale, ir.build("neg", scaled))
    # If the product was rounded onto a tie, its error tells on which side the exact one lies.
    fraction = ir.build("sub", scaled, ir.build("floor", scaled))
    is_tie = ir.build("eq", fraction, ir.constant(0.5, float64))
    is_false_tie = ir.build("and", is_tie, ir.build("ne", error, ir.constant(0, float64)))
    nudged = ir.build("add", scaled, ir.build("copysign", ir.constant(0.25, float64), error))
    whole = ir.build("rint", ir.build("select", is_false_tie, nudged, scaled))
    has_fraction = ir.build("lt", ir.build("abs", scaled), ir.constant(2.0**53, float64))
    return ir.build("select", has_fraction, ir.build("truediv", whole, scale), number)
