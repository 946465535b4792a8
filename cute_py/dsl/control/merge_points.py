"""The one mechanism behind `if`, `break`, `continue` and `return`: paths that meet again."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from cute_py.dsl.control.phi import Carrier, Mismatch, make_carrier
from cute_py.dsl.trace import KernelTrace
from cute_py.errors import SourceLine, user_line
from cute_py.ir import Block, Exit, Label, Statement, now


@dataclass(frozen=True)
class Unset:
    """In place of a name's value: why reading it is an error, if Python would not say so itself."""

    reason: str = ""


Bindings = dict[str, Any]


@dataclass
class Edge:
    """One path into a join."""

    values: Bindings
    place: list[Statement]
    """Where it can leave its values before it goes."""
    line: SourceLine | None


class Join:
    """The end of a statement, where `names` take their values from whichever path arrives."""

    def __init__(self, trace: KernelTrace, label: str, names: Iterable[str]) -> None:
        self.trace = trace
        self.label = Label(label)
        self.names = tuple(names)
        self.edges: list[Edge] = []
        self.start = now()
        self.line = user_line(in_kernel=True)
        self._body, self._position = trace.body, len(trace.body)

    def arrive(self, values: Bindings) -> None:
        """Note that the path being traced falls into this join."""
        wanted = {name: values.get(name, Unset()) for name in self.names}
        self.edges.append(Edge(wanted, self.trace.place(), user_line(in_kernel=True)))

    def jump(self, values: Bindings) -> None:
        """End the path being traced with a jump to this join."""
        self.arrive(values)
        self.trace.record(Exit(self.label))

    def enclose(self) -> None:
        """Put all that was recorded since the start in a block, for the jumps to leave."""
        block = Block(self.label, self._body[self._position :], line=self.line)
        self._body[self._position :] = [block]

    def merge(self) -> Bindings:
        """Return the values of the names after the join."""
        declarations: list[Statement] = []
        merged = {name: self._carrier(name, declarations) for name in self.names}
        for edge in self.edges:
            with self.trace.recording(edge.place):
                self._store(edge, merged)
        self._body[self._position : self._position] = declarations
        return {name: x if isinstance(x, Unset) else x.load() for name, x in merged.items()}

    def _store(self, edge: Edge, merged: dict[str, Carrier | Unset]) -> None:
        """Leave the edge's values in their carriers, and unset the names whose values misfit."""
        commits = []
        for name, carrier in merged.items():
            if isinstance(carrier, Unset):
                continue
            try:
                commits += carrier.stage(edge.values[name])
            except Mismatch as mismatch:
                merged[name] = Unset(f"after the run-time branch at {self.line}, {mismatch}")
        for commit in commits:
            commit()

    def _carrier(self, name: str, declarations: list[Statement]) -> Carrier | Unset:
        samples = [edge.values[name] for edge in self.edges]
        for sample in samples:
            if isinstance(sample, Unset):
                reason = f"it is not set on every path through the run-time branch at {self.line}"
                return sample if sample.reason else Unset(reason)
        with self.trace.recording(declarations):
            return make_carrier(name, samples, self.start, in_loop=False)
