"""Carrying Python values across run-time control flow, in variables of the kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from cute_py.atoms import WIDEST_ACCESS_BYTES
from cute_py.dsl import pytree
from cute_py.dsl.memory.registers import RegisterEngine, make_fragment_like
from cute_py.dsl.trace import kernel_trace
from cute_py.dsl.values import (
    PythonFloat,
    Value,
    as_expr,
    common_type,
    dtype_of,
    is_scalar,
)
from cute_py.dsl.variables import Variable, variable_for
from cute_py.errors import TraceError, user_line
from cute_py.ir import Facts, now
from cute_py.layout import ComposedLayout, Immutable, Layout, key_of, product_each, size
from cute_py.tensor import Bound, Tensor, view

Commit = Callable[[], None]


class Mismatch(Exception):
    """The values on two paths differ in something that is fixed while tracing."""


class Carrier:
    """Where a value waits while paths meet. This base holds one that all paths agree on."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def stage(self, value: Any) -> list[Commit]:
        """Take in `value`. The writes are returned, to follow all other reads, as a swap needs."""
        if not same(value, self.value):
            advice = "; a layout is fixed, so carry its numbers" * isinstance(value, Layout)
            raise Mismatch(f"it is {self.value!r} on one path and {value!r} on another{advice}")
        return []

    def load(self) -> Any:
        """Return the value that came by whichever path was taken."""
        return self.value


class _Scalar(Carrier):
    def __init__(self, variable: Variable) -> None:
        self.variable = variable

    def stage(self, value: Any) -> list[Commit]:
        dtype, facts = self.variable.dtype, self.variable.facts
        if not (is_scalar(value) and self.variable.holds(value)):
            other = dtype_of(value) if is_scalar(value) else type(value).__name__
            advice = f"; start it with that type, as in `{other!r}(0)`" if is_scalar(value) else ""
            if hasattr(value, "shape"):
                advice = "; start it with that shape, from `tile.full` or `make_rmem_tensor`"
            raise Mismatch(f"it starts as {dtype} and becomes {other}{advice}")
        if facts and as_expr(value, dtype).facts.divisor % (facts.divisor or 1):
            raise Mismatch(
                "it starts aligned, and is not known to stay so; "
                "carry an index instead, and take the view inside the loop"
            )
        return [lambda: self.variable.store(value)]

    def load(self) -> Any:
        return self.variable.load()


class _Composite(Carrier):
    def __init__(self, kind: type, parts: list[Carrier], rebuild: Callable[..., Any]) -> None:
        self.kind, self.parts, self.rebuild = kind, parts, rebuild

    def stage(self, value: Any) -> list[Commit]:
        apart = _take_apart(value)
        if type(value) is not self.kind or apart is None or len(apart[0]) != len(self.parts):
            raise Mismatch(f"it changes its structure, to {value!r}")
        pairs = zip(self.parts, apart[0], strict=True)
        return [commit for carrier, part in pairs for commit in carrier.stage(part)]

    def load(self) -> Any:
        return _note_carried(self.rebuild([part.load() for part in self.parts]))


class _Own(Carrier):
    """A value whose class has `__carrier__`, and so provides the storage itself."""

    def __init__(self, sample: Any) -> None:
        self.storage = sample.__carrier__()

    def stage(self, value: Any) -> list[Commit]:
        try:
            return [self.storage.stage(value)]
        except TraceError as error:
            raise Mismatch(error.problem) from None

    def load(self) -> Any:
        return _note_carried(self.storage.load())


class _RegisterCopy(Carrier):
    """Different register tensors meet in a copy, which is only right while nobody can tell."""

    def __init__(self, name: str, sample: Tensor, loop_start: int | None) -> None:
        self.name, self.loop_start = name, loop_start
        self.value = _note_carried(make_fragment_like(sample))
        self.value.engine.registers.name = name

    def stage(self, value: Any) -> list[Commit]:
        slot = self.value
        if not (_in_registers(value) and _alike(value, slot)):
            raise Mismatch(f"it is {slot} on one path and {value!r} on another")
        trace, source = kernel_trace(), value.engine
        # Names that leave by one path with the same tensor get separate copies of it.
        copies: set[RegisterEngine] = trace.once((source, id(trace.body)), set)
        copies.add(slot.engine)
        if value is slot:
            return []
        last_use = source.last_use
        snapshot = value.load()
        source.last_use = last_use
        self._refuse_if_observed(source, copies)

        def commit() -> None:
            history = slot.engine.last_use, slot.engine.last_write
            slot.store(snapshot)
            slot.engine.last_use, slot.engine.last_write = history

        return [commit]

    def _refuse_if_observed(self, source: RegisterEngine, copies: set[RegisterEngine]) -> None:
        """Check, once all accesses are known, that a copy of `source` is as good as itself."""
        trace, line = kernel_trace(), user_line(in_kernel=True)
        birth, start = source.registers.birth, self.loop_start
        since = start if start is not None and birth < start else now()
        read_again = any(birth < loop_start for loop_start in trace.loop_starts)

        def check() -> None:
            has_other_name = read_again or source.last_use > since or len(copies) > 1
            if source.last_write > since or (has_other_name and any(x.last_write for x in copies)):
                raise TraceError(
                    f"`{self.name}` names different register tensors on different paths, and one "
                    "of them is changed in place while it has another name",
                    f"Keep one tensor, and set it with `{self.name}.store(...)`.",
                    line,
                )

        trace.finishers.append(check)


def _note_carried(value: Any) -> Any:
    carried: dict[int, Any] = kernel_trace().once(is_carried, dict)
    return carried.setdefault(id(value), value)


def is_carried(value: Any) -> bool:
    """Return whether `value` was made to stand for whichever object some path brings."""
    return id(value) in kernel_trace().once(is_carried, dict)


def _alike(a: Tensor, b: Tensor) -> bool:
    return a.dtype is b.dtype and product_each(a.shape) == product_each(b.shape)


def make_carrier(
    name: str, samples: Sequence[Any], start: int, in_loop: bool, divisor: int = 1
) -> Carrier:
    """Declare storage for the `samples` that meet after a statement that began at time `start`.

    A loop has only seen its first value, so there every number gets a variable.
    """
    first = samples[0]
    if hasattr(type(first), "__carrier__"):
        return _Own(first)
    agree = not in_loop and all(same(first, other) for other in samples[1:])
    if all(map(is_scalar, samples)):
        if agree and not (isinstance(first, Value) and first.expr.birth > start):
            return Carrier(first)
        return _Scalar(variable_for(name, samples, _facts(samples, in_loop, divisor)))
    if all(map(_in_registers, samples)) and (
        in_loop or any(x.engine is not first.engine for x in samples)
    ):
        return _RegisterCopy(name, first, start if in_loop else None)
    split = [_take_apart(sample) for sample in samples]
    apart = [parts for parts in split if parts is not None]
    same_type = len(apart) == len(samples) and len(set(map(type, samples))) == 1
    if not same_type or len({len(parts) for parts, _ in apart}) > 1:
        return Carrier(first)
    if isinstance(first, Tensor):
        divisor = _vector_length(first)
    columns = zip(*(parts for parts, _ in apart), strict=True)
    carriers = [make_carrier(name, column, start, in_loop, divisor) for column in columns]
    return _Composite(type(first), carriers, apart[0][1])


def _vector_length(tensor: Tensor) -> int:
    """Return the alignment worth keeping for a view: the longest vector that divides its size."""
    widest = WIDEST_ACCESS_BYTES // tensor.dtype.bytes
    return math.gcd(widest, as_expr(size(tensor)).facts.divisor)


def _facts(samples: Sequence[Any], in_loop: bool, divisor: int) -> Facts | None:
    dtype = common_type(*samples)
    if not dtype.is_integer:
        return None
    facts = functools.reduce(Facts.union, (as_expr(x, dtype).facts for x in samples))
    if not in_loop:
        return facts
    # A view's offset keeps its alignment round a loop, which the back edge checks.
    return Facts.of_type(dtype)._replace(divisor=math.gcd(facts.divisor, divisor))


def _take_apart(value: Any) -> pytree.Parts | None:
    """Like `tree.flatten_one_level`, but shapes, strides and limits stay as they are."""
    if isinstance(value, Tensor):
        return (value.engine, value.layout, value.offset, value.bounds), lambda parts: view(*parts)
    if isinstance(value, Bound):
        return (value.index, value.offset, _Fixed(value.limit)), _rebuild_bound
    if isinstance(value, Immutable) and not isinstance(value, ComposedLayout):
        return None
    return pytree.flatten_one_level(value)


def _rebuild_bound(parts: Sequence[Any]) -> Bound:
    index, offset, limit = parts
    return Bound(index, offset, limit.value)


class _Fixed:
    """A number that is not to become a variable."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _in_registers(value: Any) -> bool:
    return isinstance(value, Tensor) and isinstance(value.engine, RegisterEngine)


def same(a: Any, b: Any) -> bool:
    """Return whether two values are interchangeable."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, PythonFloat):
        return a.expr is b.expr and a.double is b.double
    if isinstance(a, Value):
        return a.expr is b.expr
    if isinstance(a, _Fixed):
        return same(a.value, b.value)
    if isinstance(a, int | float | str | bytes):
        return repr(a) == repr(b)
    return isinstance(a, Immutable) and key_of(a) == key_of(b)
