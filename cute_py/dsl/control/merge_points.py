"""Merge points: the one mechanism behind the end of an `if`, `break`, `continue` and `return`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from cute_py.dsl.control.phi import Phi, PhiMismatch, make_phi
from cute_py.dsl.trace import KernelTrace, kernel_trace
from cute_py.dsl.values import condition
from cute_py.errors import user_line
from cute_py.ir import Block, Exit, Label, Statement, now
from cute_py.tensor import Bool

Bindings = dict[str, object]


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


class Edge(NamedTuple):
    """One path into a merge point."""

    values: Bindings
    statements: list[Statement]
    """The end of the path, where the writes to the phis go."""


class MergePoint:
    """The end of a statement, where `names` take their values from whichever path arrives."""

    def __init__(self, trace: KernelTrace, label: str, names: Iterable[str]) -> None:
        self.trace = trace
        self.label = Label(label)
        self.names = tuple(names)
        self.edges: list[Edge] = []
        self.start = now()
        self.line = user_line(in_kernel=True)
        self._body = trace.body
        self._position = len(trace.body)

    def fall_through(self, values: Bindings) -> None:
        """Note that the path being traced runs into this merge point."""
        live = {name: values.get(name, Undefined()) for name in self.names}
        self.edges.append(Edge(live, self.trace.place()))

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
        for edge in self.edges:
            fitting = {name: phi for name, phi in phis.items() if isinstance(phi, Phi)}
            with self.trace.recording(edge.statements):
                for name, reason in store_all(fitting, edge.values).items():
                    phis[name] = Undefined(f"after the run-time branch at {self.line}, {reason}")
        self._body[self._position : self._position] = declarations
        return {name: x if isinstance(x, Undefined) else x.load() for name, x in phis.items()}

    def _phi(self, name: str) -> Phi | Undefined:
        samples = [edge.values[name] for edge in self.edges]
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
