"""Phis: the kernel's variables that take a Python value through a merge point or round a loop."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from cute_py.dsl import pytree
from cute_py.dsl.promotion import common_type
from cute_py.dsl.state.guards import is_same_leaf
from cute_py.dsl.trace import kernel_trace
from cute_py.dsl.values import Value, as_expr, dtype_of, is_scalar
from cute_py.dsl.variables import Variable, variable_for
from cute_py.errors import TraceError
from cute_py.hardware import VECTOR_BYTES, Space
from cute_py.ir import Facts, Registers, SharedBuffer
from cute_py.layout import ComposedLayout, Immutable, Layout, size
from cute_py.tensor import Bound, Engine, Tensor

T = TypeVar("T")
Commit = Callable[[], None]

# Shapes and strides are fixed while tracing, so a plain layout is a leaf. A view drops the
# indices that led to it, which belong to one path.
_VIEW = pytree.TENSOR._replace(children=lambda x: (x.engine, x.layout, x.offset, x.bounds))
_NODES = pytree.IMMUTABLES.extended({Tensor: _VIEW, ComposedLayout: pytree.LAYOUT, Immutable: None})


class PhiMismatch(Exception):
    """The values on two paths differ in something that is fixed while tracing."""


class Phi:
    """Takes a value from each incoming path, and gives that of the path that was taken.

    This base has no storage: all paths must agree on the value.
    """

    def __init__(self, value: object) -> None:
        self.value = value

    def stage(self, value: object) -> list[Commit]:
        """Read one path's value. Return the writes, which follow all reads, as a swap needs."""
        if is_same_leaf(value, self.value):
            return []
        advice = "; a layout is fixed, so carry its numbers" if isinstance(value, Layout) else ""
        raise PhiMismatch(f"it is {self.value!r} on one path and {value!r} on another{advice}")

    def load(self) -> object:
        """Return the value that came by whichever path was taken."""
        return self.value


class KernelEngine(Engine):
    """What control flow asks of the engines inside a kernel, which are in `dsl.memory`."""

    storage: Registers | SharedBuffer | None = None
    """What takes the name of the first variable that holds a tensor of this engine."""

    def copying_phi(self, name: str, sample: Tensor, loop_start: int | None) -> Phi:
        """Return a phi for tensors in registers, which have no address that could be carried."""
        raise NotImplementedError


class _ScalarPhi(Phi):
    def __init__(self, variable: Variable) -> None:
        self._variable = variable

    def stage(self, value: Any) -> list[Commit]:
        dtype = self._variable.dtype
        if not (is_scalar(value) and self._variable.holds(value)):
            other = dtype_of(value) if is_scalar(value) else type(value).__name__
            advice = f"; start it with that type, as in `{other!r}(0)`" if is_scalar(value) else ""
            if hasattr(value, "shape"):
                advice = "; start it with that shape, from `tile.full` or `make_rmem_tensor`"
            raise PhiMismatch(f"it starts as {dtype} and becomes {other}{advice}")
        facts = self._variable.facts
        if facts and as_expr(value, dtype).facts.divisor % (facts.divisor or 1):
            raise PhiMismatch(
                "it starts aligned, and is not known to stay so; "
                "carry an index instead, and take the view inside the loop"
            )
        return [lambda: self._variable.store(value)]

    def load(self) -> Value:
        return self._variable.load()


class _NodePhi(Phi):
    """A pytree node, with a phi for each child."""

    def __init__(self, kind: type, unflatten: pytree.Unflatten, children: list[Phi]) -> None:
        self._kind = kind
        self._unflatten = unflatten
        self._children = children

    def stage(self, value: object) -> list[Commit]:
        children = _NODES.children(value) if type(value) is self._kind else None
        if children is None or len(children) != len(self._children):
            raise PhiMismatch(f"it changes its structure, to {value!r}")
        pairs = zip(self._children, children, strict=True)
        return [commit for phi, child in pairs for commit in phi.stage(child)]

    def load(self) -> object:
        return as_phi_result(self._unflatten([phi.load() for phi in self._children]))


class _CustomStorage(Protocol):
    """The storage that a class's `__carrier__` method returns."""

    def stage(self, value: object) -> Commit: ...
    def load(self) -> object: ...


class _CustomPhi(Phi):
    def __init__(self, storage: _CustomStorage) -> None:
        self._storage = storage

    def stage(self, value: object) -> list[Commit]:
        try:
            return [self._storage.stage(value)]
        except TraceError as error:
            raise PhiMismatch(error.problem) from None

    def load(self) -> object:
        return as_phi_result(self._storage.load())


def as_phi_result(value: T) -> T:
    """Note that `value` stands for whichever object some path brings, so `is` cannot test it."""
    kernel_trace().phi_results[id(value)] = value
    return value


def make_phi(name: str, samples: Sequence[Any], start: int, in_loop: bool, divisor: int = 1) -> Phi:
    """Declare a phi for `samples`, one from each path of a statement that began at time `start`.

    A loop has only seen its initial value, so there every number gets a variable.
    """
    first = samples[0]
    if hasattr(type(first), "__carrier__"):
        return _CustomPhi(first.__carrier__())
    if all(map(is_scalar, samples)):
        is_invariant = not in_loop and all(is_same_leaf(first, other) for other in samples[1:])
        if is_invariant and not (isinstance(first, Value) and first.expr.birth > start):
            return Phi(first)
        return _ScalarPhi(variable_for(name, samples, _facts(samples, in_loop, divisor)))
    if all(map(_is_in_registers, samples)):
        engine: KernelEngine = first.engine
        if in_loop or any(x.engine is not engine for x in samples):
            return engine.copying_phi(name, first, start if in_loop else None)
    node = _NODES.flatten_one_level(first)
    if node is None or any(type(x) is not type(first) for x in samples):
        return Phi(first)
    children, unflatten = node
    rows = [_NODES.children(sample) or () for sample in samples]
    if any(len(row) != len(children) for row in rows):
        return Phi(first)
    if isinstance(first, Tensor):  # keep the alignment of the longest vector that divides its size
        divisor = math.gcd(first.dtype.count_in(VECTOR_BYTES), as_expr(size(first)).facts.divisor)
    columns = list(zip(*rows, strict=True))
    fixed = [Phi(columns.pop()[0])] if isinstance(first, Bound) else []  # its limit is an extent
    phis = [make_phi(name, column, start, in_loop, divisor) for column in columns]
    return _NodePhi(type(first), unflatten, phis + fixed)


def _facts(samples: Sequence[object], in_loop: bool, divisor: int) -> Facts | None:
    dtype = common_type(*samples)
    if not dtype.is_integer:
        return None
    facts = functools.reduce(Facts.union, (as_expr(x, dtype).facts for x in samples))
    if not in_loop:
        return facts
    # A view's offset keeps its alignment round a loop, which the back edge checks.
    return Facts.of_type(dtype)._replace(divisor=math.gcd(facts.divisor, divisor))


def _is_in_registers(value: object) -> bool:
    engine = value.engine if isinstance(value, Tensor) else None
    return isinstance(engine, KernelEngine) and engine.space is Space.REGISTER
