"""What rewritten expressions call: the lazy operators, and built-ins that take traced values."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

from cute_py.dsl.control.merge_points import Join, Unset
from cute_py.dsl.control.ranges import RunTimeRange
from cute_py.dsl.control.side_effects import Watch, run_conditionally
from cute_py.dsl.memory.global_shared import MemoryEngine
from cute_py.dsl.memory.registers import RegisterEngine
from cute_py.dsl.sync.mbarrier import Mbarriers
from cute_py.dsl.trace import in_kernel, kernel_trace
from cute_py.dsl.values import (
    PythonFloat,
    PythonInt,
    Value,
    as_expr,
    condition,
    float_type,
    index_type,
    is_scalar,
    is_undecided,
    operate,
    typed,
    where,
)
from cute_py.dsl.variables import Var
from cute_py.errors import TraceError
from cute_py.ir import Const, If, Input, Statement, build
from cute_py.tensor import Tensor, float64, int64, uint64

Lazy = Callable[[], Any]


def choose(test: Any, if_true: Lazy, if_false: Lazy) -> Any:
    """`if_true() if test else if_false()`: only the chosen side has any effect."""
    if not is_undecided(test):
        return if_true() if truth(test) else if_false()
    trace = kernel_trace()
    join = Join(trace, "choice", ("chosen",))
    bodies: list[list[Statement]] = [[], []]
    results, recorded, watched = [], trace.recorded, len(trace.integers.operations)
    for body, side in zip(bodies, (if_true, if_false), strict=True):
        with trace.recording(body):
            results.append(run_conditionally(side))
            join.arrive({"chosen": results[-1]})
    if trace.recorded == recorded and all(map(is_scalar, results)):
        if len(trace.integers.operations) > watched:  # whose checks may yet go into the bodies
            trace.body.append(If(condition(test), *bodies))
        return where(test, *results)
    trace.record(If(condition(test), *bodies))
    result = join.merge()["chosen"]
    if isinstance(result, Unset):
        raise TraceError(f"this expression has no one kind of result: {result.reason}")
    return result


def truth(value: Any) -> Any:
    """Return a bool, traced or not, for a value of which nothing else matters."""
    if isinstance(value, FunctionType) and value.__module__.startswith("cute_py.dsl"):
        raise TraceError(f"this tests the function {value.__name__}", "Call it, with `()`.")
    if isinstance(value, Var):
        raise TraceError("this tests a cute.Var, not the number in it", "Read it with `.value`.")
    return typed(condition(value)) if isinstance(value, Value) else bool(value)


def logical_and(first: Any, rest: Lazy) -> Any:
    """`first and rest()`."""
    is_bool = isinstance(first, Value) and first.dtype.kind == "bool"
    return choose(first, rest, lambda: False if is_bool else first)


def logical_or(first: Any, rest: Lazy) -> Any:
    """`first or rest()`."""
    is_bool = isinstance(first, Value) and first.dtype.kind == "bool"
    return choose(first, lambda: True if is_bool else first, rest)


def logical_not(value: Any) -> Any:
    """`not value`."""
    return (
        typed(build("invert", condition(value))) if isinstance(value, Value) else not truth(value)
    )


def compare(left: Any, *links: tuple[Callable[[Any, Any], Any], Lazy]) -> Any:
    """A chain such as `a < b <= c`, in which each operand is evaluated at most once."""
    (holds, operand), *rest = links
    right = operand()
    result = holds(left, right)
    return logical_and(result, functools.partial(compare, right, *rest)) if rest else result


def _extreme(function: Any) -> Callable[..., Any]:
    def pick(*args: Any, **options: Any) -> Any:
        items = list(args[0]) if len(args) == 1 else args
        if options or not any(isinstance(item, Value) for item in items):
            return function(items, **options)
        return functools.reduce(functools.partial(operate, function), items)

    return pick


def _quantifier(combine: Callable[[Any, Lazy], Any], empty: bool) -> Callable[..., Any]:
    def test(items: Iterable[Any]) -> Any:
        remaining, result, watch, done = iter(items), empty, None, False

        def next_truth() -> Any:
            nonlocal done
            for item in remaining:
                if is_undecided(item):
                    return truth(item)
                if bool(item) != empty:
                    done = True
                    return not empty
            done = True
            return empty

        while not done and (is_undecided(result) or result == empty):
            if is_undecided(result):  # from here on, the items are only made for some threads
                watch = watch or Watch(sys._getframe(1), ())
            result = combine(result, next_truth)
        if watch:
            watch.check()
        return result

    return test


def _conversion(kind: type, convert: Callable[[Value], Any]) -> Callable[..., Any]:
    def call(*args: Any, **options: Any) -> Any:
        traced = len(args) == 1 and isinstance(args[0], Value) and in_kernel()
        return convert(args[0]) if traced else kind(*args, **options)

    return call


def _to_int(value: Value) -> Value:
    dtype = value.dtype
    if dtype is uint64:
        return value
    fits = not dtype.is_integer or dtype.max <= index_type().max
    return PythonInt(as_expr(value, index_type() if fits else int64))


def _to_float(value: Value) -> Value:
    if value.dtype is float64:
        return value
    return PythonFloat(as_expr(value, float_type()), as_expr(value, float64))


def _range(*bounds: Any) -> Any:
    traced = in_kernel() and any(isinstance(bound, Value) for bound in bounds)
    return RunTimeRange(*bounds) if traced else range(*bounds)


BUILTINS: dict[Any, Callable[..., Any]] = {
    range: _range,
    min: _extreme(min),
    max: _extreme(max),
    all: _quantifier(logical_and, empty=True),
    any: _quantifier(logical_or, empty=False),
    bool: _conversion(bool, truth),
    int: _conversion(int, _to_int),
    float: _conversion(float, _to_float),
}


def builtin(function: Any) -> Any:
    """Return the traced counterpart of a built-in, unless the name means something else here."""
    return next((ours for theirs, ours in BUILTINS.items() if theirs is function), function)


def remember_names(**variables: Any) -> None:
    """Note what the author calls things, for the emitted code and for reports."""
    if not in_kernel():
        return
    names = kernel_trace().kernel.names
    for name, value in variables.items():
        holder = value.engine if isinstance(value, Tensor) else value
        if isinstance(holder, Value) and not isinstance(holder.expr, Const | Input):
            names.setdefault(holder.expr, name)
        elif isinstance(holder, RegisterEngine | Var):
            names.setdefault(holder.registers, name)
        elif isinstance(holder, Mbarriers) or (
            isinstance(holder, MemoryEngine) and holder.space == "shared"
        ):
            names.setdefault(holder.buffer, name)
