"""Tracing a host function: its allocations and launches, in terms of its scalar arguments."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from cute_py import dsl
from cute_py.errors import CuteError, TraceError, user_line
from cute_py.hardware import VECTOR_BYTES, Space, Target
from cute_py.ir import Const, Expr, Facts, Op, Parameter, integer_operation
from cute_py.layout import Int, Layout, cosize, is_one, size
from cute_py.runtime.codegen import Condition, Precondition, ValueGuard, Writer
from cute_py.runtime.plan.steps import AllocationStep, LaunchStep
from cute_py.runtime.profiling.recorder import marking_on
from cute_py.runtime.signature.arguments import (
    NARROW_INDEX_LIMIT,
    Arguments,
    DynamicTensorKey,
    ModeKind,
    ScalarKey,
)
from cute_py.tensor import DType, Engine, Tensor, dlpack, float64, int32, int64, view


@dataclass(frozen=True, eq=False)
class HostBuffer(Engine):
    """The memory of one of the call's arrays, which a host function can tile and pass on."""

    slot: int
    dtype: DType
    alignment: int = 1
    space = Space.GLOBAL

    def recast(self, dtype: DType) -> HostBuffer:
        return HostBuffer(self.slot, dtype, self.alignment)

    def refuse(self, action: str) -> NoReturn:
        raise TraceError(f"a host function's tensor cannot be {action}", "Do that in a kernel.")


class NeedsWideIndices(BaseException):
    """Abandons a trace with 32-bit indices that has allocated too much for them."""


class Choice(NamedTuple):
    """A result of `static` that has alternatives."""

    key: Hashable
    alternatives: Callable[[], list[tuple[Hashable, object]]]
    """Returns each one's key and value."""


class HostTrace(dsl.Trace):
    """The trace of one host function. It is made for one call, whose values it can look at."""

    is_host = True

    def __init__(
        self, arguments: Arguments, target: Target, index_type: DType, *forced: object
    ) -> None:
        super().__init__(target, index_type)
        self.choices: list[Choice] = []
        self.forced = list(forced)
        """The alternative that it takes in place of this call's own choice."""
        self.float_type = float64
        self.marking = marking_on(arguments.device)
        self.inputs: list[Expr] = []
        self.addresses: list[Expr] = []
        """The pointer of each array among the arguments."""
        self.conditions: list[Condition] = []
        self.allocations: list[AllocationStep] = []
        self.launches: list[LaunchStep] = []
        self.uses_occupancy = False
        """Whether it has asked how many blocks fit, which only holds for the call's device."""
        self.functions: list[object] = []
        """Functions that ran uninstrumented, such as passes, whose state the trace depends on."""
        self.base_tensors: list[Tensor] = []
        """The tensor of each whole array: the arguments, then the allocations."""
        self.arguments = arguments
        bound = arguments.bound
        self.values = list(map(self._traced, bound.values, bound.names, arguments.keys))
        """What the function gets in place of its arguments."""

    @staticmethod
    def current() -> HostTrace:
        """Return the active trace, in code that only runs inside a host function's."""
        trace = dsl.active.get()
        assert isinstance(trace, HostTrace)
        return trace

    def _traced(self, value: object, name: str, key: object) -> object:
        if isinstance(key, ScalarKey):
            return traced_scalar(self._input(name, key.dtype, None), key)

        def replace(leaf: object) -> object:
            return self._tensor(name, leaf) if dlpack.is_array(leaf) else leaf  # also a `Tensor`

        return dsl.map_leaves(value, replace, whole=(Tensor,))

    def _input(self, name: str, dtype: DType, facts: Facts | None) -> Expr:
        self.inputs.append(Parameter(name, dtype, facts))
        return self.inputs[-1]

    def _tensor(self, name: str, given: object) -> Tensor:
        slot = len(self.base_tensors)
        key = self.arguments.tensor_keys[slot]
        self.addresses.append(Parameter(f"{name}_address", int64, Facts(0)))
        vector = key.dtype.count_in(VECTOR_BYTES)
        engine = HostBuffer(slot, key.dtype, VECTOR_BYTES if key.aligned else key.dtype.bytes_of(1))

        def scalar(role: str, signed: bool, aligned: bool) -> dsl.PythonInt:
            facts = Facts(-math.inf if signed else 0, math.inf, vector if aligned else 1)
            return dsl.PythonInt(self._input(f"{name}_{role}", self.index_type, facts))

        if isinstance(key, DynamicTensorKey):
            modes = list(enumerate(key.modes))
            shape = [scalar(f"shape{i}", False, x is ModeKind.UNIT_ALIGNED) for i, x in modes]
            strides: list[Int] = []
            for i, mode in modes:
                passed = scalar(f"stride{i}", mode is ModeKind.NEGATIVE, mode is ModeKind.ALIGNED)
                strides.append(1 if mode in (ModeKind.UNIT, ModeKind.UNIT_ALIGNED) else passed)
            tensor = view(engine, Layout(shape, strides))
        else:
            assert isinstance(given, Tensor)  # Only those have static layouts.
            tensor = view(engine, key.layout, scalar("offset", True, key.aligned), given.bounds)
        self.base_tensors.append(tensor)
        return tensor

    def compute(self, name: str, args: list[Expr], is_python: bool) -> Expr:
        result = integer_operation(name, *args)
        # The host computes exactly, so what rests on the width of the type does not hold here.
        if isinstance(result, Const) and name in dsl.OVERFLOWING:
            exact = Op(name, tuple(args), result.dtype, Facts())
            is_folded = all(isinstance(arg, Const) for arg in args)
            return exact if is_folded and self.evaluate(exact) != result.value else result
        if result not in args and result.facts[:2] == Facts.of_type(result.dtype)[:2]:
            return Op(name, tuple(args), result.dtype, Facts(divisor=result.facts.divisor))
        return result

    def example(self, expr: Expr) -> Any:
        try:
            return self.evaluate(expr)
        except CuteError:
            return None

    def evaluate(self, expr: Expr) -> Any:
        """Return the value of `expr` in the call being traced."""
        code = Writer(scalars=self.inputs, pointers=self.addresses)
        code.lines.append(f"return {code.name(expr)}")
        return code.function("scalars", "pointers")(self.arguments.scalars, self.arguments.pointers)

    def specialise(self, expr: Expr) -> Any:
        value = self.evaluate(expr)
        if not any(isinstance(old, ValueGuard) and old.expr is expr for old in self.conditions):
            self.conditions.append(ValueGuard(expr, value))
        return value

    def require(self, condition: Expr, message: str, *values: Expr) -> None:
        line = user_line(in_kernel=True)  # a ready kernel blames whoever calls it next
        line = line if line == user_line() else None
        precondition = Precondition(condition, message, values, line)
        if not self.evaluate(condition):
            self.conditions.append(ValueGuard(condition, False))  # The caller may catch the error.
            precondition.refuse(*map(self.evaluate, values))
        if not isinstance(condition, Const):
            self.conditions.append(precondition)

    def allocate(self, layout: Layout, dtype: DType, like: Tensor) -> Tensor:
        """Record an allocation beside `like`, and return its tensor."""
        if not isinstance(like.engine, HostBuffer):
            raise TraceError("`like` must be a tensor that this function was given, or has made")
        for number in (*layout.shape, *layout.stride):
            is_natural = dsl.condition(number >= 0)
            self.require(is_natural, "an extent or a stride is {}", dsl.as_expr(number))
        needed = dsl.operate(max, size(layout), cosize(layout)) >= NARROW_INDEX_LIMIT
        if self.index_type is int32 and needed:
            raise NeedsWideIndices
        shape = list(map(dsl.as_expr, layout.shape))
        strides = list(map(dsl.as_expr, layout.stride))
        self.allocations.append(AllocationStep(shape, strides, dtype, like.engine.slot))
        known = _with_alignment(layout, dtype.count_in(VECTOR_BYTES))
        engine = HostBuffer(len(self.base_tensors), dtype, VECTOR_BYTES)
        self.base_tensors.append(view(engine, known))
        return self.base_tensors[-1]


def traced_scalar(number: Expr, key: ScalarKey) -> dsl.Value:
    """Return the host's value for a scalar argument with this key."""
    if not key.is_python:
        return dsl.typed(number)
    return dsl.PythonFloat(number, number) if key.dtype.is_float else dsl.PythonInt(number)


def _with_alignment(layout: Layout, vector: int) -> Layout:
    """Return a flat layout with as much known of it as a signature would know."""

    def aligned(number: Int) -> Int:
        return dsl.with_facts(number, Facts(divisor=vector)) if number % vector == 0 else number

    modes = zip(layout.shape, layout.stride, strict=True)
    shape = [aligned(extent) if is_one(stride) else extent for extent, stride in modes]
    return Layout(shape, list(map(aligned, layout.stride)))
