"""Numbers that a thread can change: `Var`, and the locals that branches and loops carry."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from cute_py.arithmetic import DynamicNumber, ScalarLike
from cute_py.dsl.promotion import common_type
from cute_py.dsl.trace import kernel_trace
from cute_py.dsl.values import PythonFloat, PythonInt, Value, as_expr, is_python_number, typed
from cute_py.errors import TraceError, user_line
from cute_py.ir import Facts, Write
from cute_py.tensor import DType, DTypeLike, as_dtype, float64, int64


class Variable:
    """A register that holds one number. `facts` hold for all that it is given."""

    def __init__(self, name: str, dtype: DType, facts: Facts | None = None) -> None:
        self.registers = kernel_trace("cute.Var").declare(name, dtype)
        self.dtype = dtype
        self.facts = facts

    def holds(self, value: ScalarLike) -> bool:
        """Return whether it can take a scalar without loss."""
        return common_type(self.dtype.numpy.type(0), value) is self.dtype

    def store(self, value: ScalarLike) -> None:
        kernel_trace("a cute.Var").record(Write(self.registers, as_expr(value, self.dtype)))

    def load(self) -> Value:
        return typed(kernel_trace("a cute.Var").read(self.registers, facts=self.facts))


class _WeaklyTyped(Variable):
    """Starts as a Python number. If that has to widen, the kernel is traced again."""

    widest: DType

    def __init__(self, name: str, dtype: DType, facts: Facts | None = None) -> None:
        self._integers = kernel_trace("cute.Var").integers
        self._site = (user_line(), name)
        if self._site in self._integers.wide:
            dtype = self.widest
            facts = facts and Facts.of_type(dtype)._replace(divisor=facts.divisor)
        super().__init__(name, dtype, facts)

    def _is_outgrown_by(self, value: ScalarLike) -> bool:
        is_widest = isinstance(value, Value | np.generic) and as_dtype(value.dtype) is self.widest
        return is_widest and self.dtype is not self.widest and not isinstance(value, PythonFloat)

    def holds(self, value: ScalarLike) -> bool:
        return self._is_outgrown_by(value) or super().holds(value)

    def store(self, value: ScalarLike) -> None:
        if self._is_outgrown_by(value):
            self._integers.too_narrow[self._site] = self.widest
        super().store(value)


class _Int(_WeaklyTyped):
    """Stays exact until it is given a typed integer, and from then on wraps round."""

    widest = int64

    def store(self, value: ScalarLike) -> None:
        if not is_python_number(value):
            self._integers.wrapping.add(self.registers)
        super().store(value)

    def load(self) -> Value:
        value = super().load()
        return value if self.registers in self._integers.wrapping else PythonInt(value.expr)


class _Float(_WeaklyTyped):
    """Carries the double as well, until it is given a typed float."""

    widest = float64

    def __init__(self, name: str, dtype: DType) -> None:
        super().__init__(name, dtype)
        self._double = Variable(name, float64)
        self._is_typed = self.dtype is not dtype

    def store(self, value: ScalarLike) -> None:
        self._is_typed |= not is_python_number(value)
        super().store(value)
        self._double.store(value)

    def load(self) -> Value:
        value = super().load()
        return value if self._is_typed else PythonFloat(value.expr, self._double.load().expr)


def variable_for(name: str, samples: Sequence[object], facts: Facts | None = None) -> Variable:
    """Return an unset variable that behaves as these scalars do."""
    dtype = common_type(*samples)
    if dtype.kind == "bool" or not all(map(is_python_number, samples)):
        return Variable(name, dtype, facts)
    return _Float(name, dtype) if dtype.is_float else _Int(name, dtype, facts)


class Var:
    """A variable that can be changed anywhere, such as a field of an object in a run-time loop.

    Reading `value` gives a snapshot. Its type is `dtype`, or that of the first value. A Python
    number has none, and widens as need be.

    >>> import numpy as np, cute_py as cute
    >>> @cute.kernel
    ... def total(x):
    ...     sums = {"all": cute.Var(0, x.dtype)}
    ...     for i in cute.range(cute.size(x)):
    ...         sums["all"].value += x[i]
    ...     x[0] = sums["all"].value
    >>> total.launch(x := np.arange(5), grid=1, block=1)
    >>> int(x[0])
    10
    """

    def __init__(self, value: ScalarLike, dtype: DTypeLike | None = None) -> None:
        if dtype is None:
            self._variable = variable_for("variable", [value])
        else:
            self._variable = Variable("variable", as_dtype(dtype))
        self.registers = self._variable.registers
        self.value = value

    @property
    def value(self) -> DynamicNumber | Any:
        return self._variable.load()

    @value.setter
    def value(self, value: ScalarLike) -> None:
        dtype = self.registers.dtype
        if common_type(value).is_float and not dtype.is_float:
            raise TraceError(f"this Var holds {dtype}, not a float", "Start it as one: Var(0.0).")
        self._variable.store(value)

    def _refuse(self, *_: object) -> NoReturn:
        raise TraceError("a Var is not a number", "Use its `.value`.")

    __eq__ = __bool__ = _refuse
    __hash__ = object.__hash__
