"""What rewritten expressions call: the operators and built-ins that Python cannot overload."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, KeysView, ValuesView
from types import FunctionType
from typing import Any, TypeVar

import numpy as np

from cute_py.dsl import pytree, values
from cute_py.dsl.control.loops import RunTimeRange
from cute_py.dsl.control.phi import MergePoint, Undefined
from cute_py.dsl.control.side_effects import SideEffectCheck, run_conditionally
from cute_py.dsl.frames import DSL_PACKAGE
from cute_py.dsl.promotion import float_type, index_type
from cute_py.dsl.trace import in_kernel, kernel_trace
from cute_py.dsl.values import Value, as_expr, condition, is_scalar, is_undecided, typed, where
from cute_py.dsl.variables import Var
from cute_py.errors import TraceError
from cute_py.ir import If, Statement, build
from cute_py.layout import Int, all_of
from cute_py.tensor import Bool, Tensor, float64, int64, uint64
from cute_py.tensor.interop import adapter_of

T = TypeVar("T")
Lazy = Callable[[], object]
Overload = Callable[..., object]

_COLLECTIONS = (tuple, list, set, frozenset, dict, KeysView, ValuesView)
_COMPARED = pytree.CONTAINERS.extended({dict: pytree.NodeType(lambda x: list(x.values()))})


def choose(test: object, if_true: Lazy, if_false: Lazy) -> object:
    """`if_true() if test else if_false()`: only the chosen operand has any effect."""
    if not is_undecided(test):
        return if_true() if truth(test) else if_false()
    trace = kernel_trace()
    merge = MergePoint(trace, "choice", ("chosen",))
    bodies: list[list[Statement]] = [[], []]
    statements_before = trace.recorded
    overflows_before = len(trace.integers.operations)
    results: list[Any] = []
    for body, operand in zip(bodies, (if_true, if_false), strict=True):
        with trace.recording(body):
            results.append(run_conditionally(operand))
            merge.fall_through({"chosen": results[-1]})
    if trace.recorded == statements_before and all(map(is_scalar, results)):
        if len(trace.integers.operations) > overflows_before:  # checks may yet go into the bodies
            trace.body.append(If(condition(test), *bodies))
        return where(test, *results)
    trace.record(If(condition(test), *bodies))
    result = merge.merge()["chosen"]
    if isinstance(result, Undefined):
        raise TraceError(f"this expression has no one kind of result: {result.reason}")
    return result


def truth(value: object) -> Bool:
    """Return the truth of a value, as a bool that may be traced."""
    if isinstance(value, FunctionType) and value.__module__.startswith(DSL_PACKAGE):
        raise TraceError(f"this tests the function {value.__name__}", "Call it, with `()`.")
    if isinstance(value, Var):
        raise TraceError("this tests a cute.Var, not the number in it", "Read it with `.value`.")
    return typed(condition(value)) if isinstance(value, Value) else bool(value)


def logical_and(first: object, rest: Lazy) -> object:
    is_bool = isinstance(first, Value) and first.dtype.kind == "bool"
    return choose(first, rest, lambda: False if is_bool else first)


def logical_or(first: object, rest: Lazy) -> object:
    is_bool = isinstance(first, Value) and first.dtype.kind == "bool"
    return choose(first, lambda: True if is_bool else first, rest)


def logical_not(value: object) -> Bool:
    if isinstance(value, Value):
        return typed(build("invert", condition(value)))
    return not truth(value)


def compare(left: object, *links: tuple[Callable[[object, object], object], Lazy]) -> object:
    """A chain such as `a < b <= c`, in which each operand is evaluated at most once."""
    (comparison, operand), *rest = links
    right = operand()
    result = comparison(left, right)
    return logical_and(result, functools.partial(compare, right, *rest)) if rest else result


def contains(item: Any, collection: Any) -> object:
    """`item in collection`."""
    if not in_kernel():
        return item in collection
    if isinstance(collection, Tensor):
        found: Any = collection.load() == item
        return (found & collection.in_bounds() if collection.bounds else found).reduce(operator.or_)
    if isinstance(item, Value):
        collection = adapter_of(collection).to_numpy(collection)
        if isinstance(collection, np.ndarray):
            collection = list(np.unique(collection))
    is_integer = item.dtype.is_integer if isinstance(item, Value) else isinstance(item, int)
    is_mapped = isinstance(collection, RunTimeRange) and collection.function
    if is_integer and isinstance(collection, range | RunTimeRange) and not is_mapped:
        return _in_range(item, collection.start, collection.stop, collection.step)
    if isinstance(collection, _COLLECTIONS) and _holds_traced([item, *collection]):
        tests = (truth(equals(x, item)) for x in comprehended(collection))
        return functools.reduce(operator.or_, tests, False)
    return item in collection


def _in_range(item: Int, start: Int, stop: Int, step: Int) -> Bool:
    between = where(step > 0, (start <= item) & (item < stop), (stop < item) & (item <= start))
    return truth(between & (item % abs(step) == start % abs(step)))


def equals(a: Any, b: Any) -> Any:
    """`a == b`. For two tuples, Python would need the truth of each pair at once."""
    if _are_traced_sequences(a, b):
        return len(a) == len(b) and all_of(map(equals, a, b))
    return a == b


def differs(a: object, b: object) -> object:
    return logical_not(equals(a, b)) if _are_traced_sequences(a, b) else a != b


def _are_traced_sequences(a: object, b: object) -> bool:
    are_tuples = isinstance(a, tuple) and isinstance(b, tuple)
    are_lists = isinstance(a, list) and isinstance(b, list)
    return (are_tuples or are_lists) and in_kernel() and _holds_traced([a, b])


def identical(a: object, b: object) -> bool:
    """`a is b`."""
    is_traced = is_scalar(a) and is_scalar(b) and (isinstance(a, Value) or isinstance(b, Value))
    merged = kernel_trace().phi_results if in_kernel() else ()
    is_merged = type(a) is type(b) and (id(a) in merged or id(b) in merged)
    if is_traced or is_merged:
        raise TraceError(
            "`is` compares Python objects, and here one stands for a run-time value",
            "Compare numbers with `==`. To know which of two tensors a name holds, keep a flag.",
        )
    return a is b


def untraced_subject(subject: T) -> T:
    """Return the subject of a `match` whose patterns ask for `True`, `False` or a number's type."""
    if _holds_traced(subject):
        raise TraceError(
            "the patterns `True`, `False`, `bool()`, `int()` and `float()` never match a run-time "
            "value",
            "Use `if` and `elif`.",
        )
    return subject


def _holds_traced(value: object) -> bool:
    return any(isinstance(leaf, Value) for leaf in _COMPARED.leaves(value))


def comprehended(iterable: Iterable[T]) -> Iterable[T]:
    """Return what a comprehension goes through, which is unrolled within the same budget."""
    if not in_kernel():
        return iterable
    budget = kernel_trace().budget
    items = iter(iterable)

    def counted() -> Iterator[T]:
        start = budget.steps
        for done, item in enumerate(items, 1):
            yield item
            budget.forecast(start, done, items)

    return counted()


def _min_or_max(function: Overload) -> Overload:
    def overload(*args: Any, **options: object) -> object:
        items = list(args[0]) if len(args) == 1 else args
        if options or not any(isinstance(item, Value) for item in items):
            return function(items, **options)
        return functools.reduce(functools.partial(values.operate, function), items)

    return overload


def _all_or_any(combine: Callable[[object, Lazy], object], neutral: bool) -> Overload:
    def overload(items: Iterable[object]) -> object:
        remaining = iter(items)
        is_done = False

        def next_truth() -> Bool:
            nonlocal is_done
            for item in remaining:
                if is_undecided(item):
                    return truth(item)
                if bool(item) != neutral:
                    is_done = True
                    return not neutral
            is_done = True
            return neutral

        result: object = neutral
        check = None
        while not is_done and (is_undecided(result) or result == neutral):
            if is_undecided(result):  # from here on, only some threads would compute the items
                check = check or SideEffectCheck(sys._getframe(1), ())
            result = combine(result, next_truth)
        if check:
            check.verify()
        return result

    return overload


def _conversion(kind: type, convert: Callable[[Value], object]) -> Overload:
    def overload(*args: object, **options: object) -> object:
        if len(args) == 1 and isinstance(args[0], Value) and in_kernel():
            return convert(args[0])
        return kind(*args, **options)

    return overload


def _to_int(value: Value) -> Value:
    if value.dtype is uint64:
        return value
    fits = not value.dtype.is_integer or value.dtype.max <= index_type().max
    return values.PythonInt(as_expr(value, index_type() if fits else int64))


def _to_float(value: Value) -> Value:
    if value.dtype is float64:
        return value
    return values.PythonFloat(as_expr(value, float_type()), as_expr(value, float64))


def _range(*bounds: Int) -> range | RunTimeRange:
    is_traced = in_kernel() and any(isinstance(bound, Value) for bound in bounds)
    return RunTimeRange(*bounds) if is_traced else range(*bounds)


# By `id`. The rewriter passes each call of one of these names through `builtin`.
_OVERLOADS: dict[int, Overload] = {
    id(range): _range,
    id(min): _min_or_max(min),
    id(max): _min_or_max(max),
    id(all): _all_or_any(logical_and, neutral=True),
    id(any): _all_or_any(logical_or, neutral=False),
    id(bool): _conversion(bool, truth),
    id(int): _conversion(int, _to_int),
    id(float): _conversion(float, _to_float),
}


def builtin(function: Overload) -> Overload:
    """Return the overload of a built-in for traced values, unless its name has been rebound."""
    return _OVERLOADS.get(id(function), function)
