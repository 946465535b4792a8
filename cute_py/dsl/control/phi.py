"""Phis: the kernel's variables that take a Python value through a merge point or round a loop.

A merge point is the one mechanism behind the end of an `if`, `break`, `continue` and `return`.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from cute_py.dsl import pytree
from cute_py.dsl.control.switching import LoopSite, Switch, parts_of
from cute_py.dsl.promotion import common_type
from cute_py.dsl.state.guards import is_same_leaf
from cute_py.dsl.trace import KernelTrace, kernel_trace
from cute_py.dsl.values import Value, as_expr, condition, dtype_of, is_scalar
from cute_py.dsl.variables import Variable, variable_for
from cute_py.errors import TraceError, user_line
from cute_py.hardware import VECTOR_BYTES, Space
from cute_py.ir import Block, Exit, Facts, Label, Registers, SharedBuffer, Statement, now
from cute_py.layout import ComposedLayout, Immutable, Layout, size
from cute_py.tensor import Bool, Bound, Engine, Tensor

T = TypeVar("T")
Commit = Callable[[], None]

# Only a switch changes shapes and strides, so here a plain layout is a leaf. A view drops the
# indices that led to it, which belong to one path.
_VIEW = pytree.TENSOR._replace(children=lambda x: (x.engine, x.layout, x.offset, x.bounds))
_NODES = pytree.IMMUTABLES.extended({Tensor: _VIEW, ComposedLayout: pytree.LAYOUT, Immutable: None})
Bindings = dict[str, object]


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


class _UnswitchedPhi(Phi):
    """Carries a tensor or a TMA copy round a loop that is not yet known to switch it."""

    def __init__(self, phi: Phi, site: LoopSite) -> None:
        self._phi = phi
        self._site = site

    def stage(self, value: object) -> list[Commit]:
        with contextlib.suppress(PhiMismatch):
            return self._phi.stage(value)
        try:
            self._site.foresee(value)
        except TraceError as error:
            raise PhiMismatch(error.problem) from None
        return []  # this trace will be dropped

    def load(self) -> object:
        return self._phi.load()


def as_phi_result(value: T) -> T:
    """Note that `value` stands for whichever object some path brings, so `is` cannot test it."""
    kernel_trace().phi_results[id(value)] = value
    return value


def make_phi(name: str, samples: Sequence[Any], start: int, in_loop: bool, divisor: int = 1) -> Phi:
    """Declare a phi for `samples`, one from each path of a statement that began at time `start`.

    A loop has only seen its initial value, so there every number gets a variable.
    """
    first = samples[0]
    for sample in samples:
        if hasattr(type(sample), "__carrier__"):
            return _CustomPhi(sample.__carrier__())
    if all(map(is_scalar, samples)):
        is_invariant = not in_loop and all(is_same_leaf(first, other) for other in samples[1:])
        if is_invariant and not (isinstance(first, Value) and first.expr.birth > start):
            return Phi(first)
        return _ScalarPhi(variable_for(name, samples, _facts(samples, in_loop, divisor)))
    if all(isinstance(x, Tensor) and x.engine.space is Space.REGISTER for x in samples):
        engine: KernelEngine = first.engine
        if in_loop or any(x.engine is not engine for x in samples):
            return engine.copying_phi(name, first, start if in_loop else None)
    if (parts := parts_of(first)) is None:
        return _node_phi(name, samples, start, in_loop, divisor)
    site = LoopSite(name, parts) if in_loop else None
    if switch := site.switch() if site else Switch.of_branch(name, parts, samples, start):
        return _CustomPhi(switch)
    phi = _node_phi(name, samples, start, in_loop) if isinstance(first, Tensor) else Phi(first)
    return _UnswitchedPhi(phi, site) if site else phi


def _node_phi(
    name: str, samples: Sequence[Any], start: int, in_loop: bool, divisor: int = 1
) -> Phi:
    first = samples[0]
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


@dataclass(frozen=True)
class Undefined:
    """Stands for a name that is not definitely assigned. Without a `reason`, Python explains."""

    reason: str = ""


@dataclass(frozen=True)
class MaybeUndefined:
    """The variable of a run-time loop, after the loop. Rewritten code reads it through `read`."""

    value: object
    is_defined: Bool

    def __repr__(self) -> str:
        return "the variable of a loop that may not have run"


def read(value: object, name: str) -> object:
    """Return the value of the variable `name`, with a run-time check if it may be undefined."""
    if not isinstance(value, MaybeUndefined):
        return value
    message = f"`{name}` has no value here, since its loop had no iterations"
    kernel_trace().enforce(condition(value.is_defined), message)
    return value.value


class MergePoint:
    """The end of a statement, where `names` take their values from whichever path arrives."""

    def __init__(self, trace: KernelTrace, label: str, names: Iterable[str]) -> None:
        self.trace = trace
        self.label = Label(label)
        self.names = tuple(names)
        self.edges: list[tuple[Bindings, list[Statement]]] = []
        """For each incoming path, its values and the place for its writes to the phis."""
        self.start = now()
        self.line = user_line(in_kernel=True)
        self._body = trace.body
        self._position = len(trace.body)

    def fall_through(self, values: Bindings) -> None:
        """Note that the path being traced runs into this merge point."""
        live = {name: values.get(name, Undefined()) for name in self.names}
        self.edges.append((live, self.trace.place()))

    def jump(self, values: Bindings) -> None:
        """End the path being traced with a jump to this merge point."""
        self.fall_through(values)
        self.trace.record(Exit(self.label))

    def enclose(self) -> None:
        """Put all that was recorded since the start in a block, for the jumps to leave."""
        block = Block(self.label, self._body[self._position :], line=self.line)
        self._body[self._position :] = [block]

    def merge(self) -> Bindings:
        """Insert the phis, and return the values of the names after the merge point."""
        declarations: list[Statement] = []
        with self.trace.recording(declarations):
            phis = {name: self._phi(name) for name in self.names}
        for values, place in self.edges:
            fitting = {name: phi for name, phi in phis.items() if isinstance(phi, Phi)}
            with self.trace.recording(place):
                for name, reason in store_all(fitting, values).items():
                    phis[name] = Undefined(f"after the run-time branch at {self.line}, {reason}")
        self._body[self._position : self._position] = declarations
        return {name: x if isinstance(x, Undefined) else x.load() for name, x in phis.items()}

    def _phi(self, name: str) -> Phi | Undefined:
        samples = [values[name] for values, _ in self.edges]
        for sample in samples:
            if isinstance(sample, Undefined):
                reason = f"it is not set on every path through the run-time branch at {self.line}"
                return sample if sample.reason else Undefined(reason)
        return make_phi(name, samples, self.start, in_loop=False)


def store_all(phis: Mapping[str, Phi], values: Mapping[str, object]) -> dict[str, str]:
    """Write one path's values to their phis. Return the reason for each that does not fit."""
    commits = []
    mismatches = {}
    for name, phi in phis.items():
        value = values[name]
        try:
            if isinstance(value, Undefined):
                raise PhiMismatch(value.reason or "it is deleted")
            commits += phi.stage(value)
        except PhiMismatch as mismatch:
            mismatches[name] = str(mismatch)
    for commit in commits:
        commit()
    return mismatches
