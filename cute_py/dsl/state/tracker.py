"""The record of one trace: where its objects come from, its guards, and its journal of changes."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from cute_py.dsl import pytree
from cute_py.dsl.state.guards import Guard
from cute_py.dsl.state.randomness import Draws
from cute_py.dsl.state.trace_rules import (
    Author,
    author_of_class,
    instance_dict,
    is_host_tensor,
    is_inert,
    is_instrumented,
    is_stateless_class,
)

recording: ContextVar[Recorder | None] = ContextVar("recorder", default=None)

EXTERNAL = 0
"""The epoch of what existed before the trace."""

Place = tuple[Hashable, ...]
"""The `id` of an object, and which part of it is meant."""


class Provenance(NamedTuple):
    """The earliest epoch in which an object is known to have existed, and a name that led to it."""

    epoch: int
    name: str


class Change(NamedTuple):
    """Something that may have been changed, and a guard that holds if it has not."""

    place: Place
    origin: Provenance
    guard: Guard


class Recorder:
    """Dates the objects that instrumented code meets, and keeps what they held.

    An epoch starts at each run-time branch or loop. An object is as old as the oldest one through
    which it was reached. So whatever was reached from a global, a closure or an argument is from
    EXTERNAL, and whatever a branch reaches from the variables that it began with is older than it.
    """

    def __init__(self, twin: Callable[[types.FunctionType], Callable[..., Any] | None]) -> None:
        self.twin = twin
        """Gives the instrumented form of a function, or None if it has no source."""
        self.guards: dict[Place, Guard] = {}
        self.journal: list[Change] = []
        self.epoch = EXTERNAL + 1
        self.horizon = EXTERNAL
        """The epoch of the latest branch. Changes to objects older than it are journalled."""
        self.stored: set[Place] = set()
        """The places outside that the trace has set, and whose earlier values it cannot read."""
        self.initial: dict[Place, Guard] = {}
        """For each place outside that the trace may have changed, a guard on its first value."""
        self.bases: dict[Hashable, Any] = {}
        """By `id`, for the views of an array from outside and for itself: that array."""
        self.walked: set[tuple[int, bool, bool]] = set()
        """The objects that have been watched whole since the latest branch, and in which way."""
        self.deferred: dict[int, tuple[Any, bool]] = {}
        """Code that may run uninstrumented, to be watched when the trace ends, and if it did."""
        self.entered: set[int] = set()
        """The functions whose twins have run."""
        self.iterators: dict[int, Any] = {}
        """Those that are in use, and that something else than their loop refers to."""
        self.keyed: dict[int, dict[Place, Guard]] = {}
        """For each function that is reached only as an argument, the guards on its closure.

        The signature makes them needless, and they would fail once a loop variable has moved on.
        """
        self.draws = Draws()
        self.ran_unreported = False
        """Whether a user's function without source has run."""
        self.arguments_escape = False
        """Whether a kernel or host function without source has been given the call's arguments."""
        self._origins: dict[
            int, tuple[Provenance, Any]
        ] = {}  # holding an object keeps its id taken
        self._journalled: set[Place] = set()

    @contextlib.contextmanager
    def activated(self) -> Iterator[None]:
        """Make this the recorder that instrumented code reports to."""
        token = recording.set(self)
        try:
            yield
        finally:
            recording.reset(token)

    def origin(self, value: Any) -> Provenance:
        """Return the origin of an object. One that has not been met is taken to be new."""
        if found := self._origins.get(id(value)):
            return found[0]
        if _is_definition(value):
            return Provenance(EXTERNAL, getattr(value, "__name__", ""))
        return Provenance(self.epoch, "")

    def has_met(self, value: Any) -> bool:
        """Return whether an object has been dated."""
        return id(value) in self._origins

    def meet(self, value: Any, origin: Provenance) -> None:
        """Note that `value` is at least as old as `origin` says."""
        if is_inert(value):
            return
        if _is_definition(value):
            is_another_route = origin.epoch == EXTERNAL and origin is not self.origin(value)
            if is_another_route and id(value) in self.keyed:
                self.guards = self.keyed.pop(id(value)) | self.guards
            origin = Provenance(EXTERNAL, origin.name)
        elif author_of_class(type(value)) is Author.OWN and not _leads_outside(value, origin):
            return
        found = self._origins.get(id(value))
        if found is None or origin.epoch < found[0].epoch:
            self._origins[id(value)] = origin, value
        elif origin.name and not found[0].name:
            self._origins[id(value)] = found[0]._replace(name=origin.name), value

    def meet_all(self, values: Iterable[Any], origin: Provenance) -> None:
        """Like `meet`, and quick for many numbers."""
        if not all(map(is_stateless_class, set(map(type, values)))):
            for value in values:
                self.meet(value, origin)

    def advance(self, variables: Iterable[tuple[str, Any]]) -> int:
        """Start an epoch that the objects in `variables` are older than, and return it."""
        for name, value in variables:
            self.meet(value, Provenance(self.epoch, name))
        self.epoch += 1
        return self.epoch

    def branch(self) -> int:
        """Journal changes to all that has been met so far. Return where their entries start."""
        self.horizon = self.advance(())
        self._journalled.clear()
        self.walked.clear()
        return len(self.journal)

    def needs_guard(self, place: Place, origin: Provenance) -> bool:
        """Return whether a read of `place` is the first, and of state from outside."""
        return origin.epoch == EXTERNAL and place not in self.guards and place not in self.stored

    def read(
        self, place: Place, origin: Provenance, value: Any, guard: Callable[[], Guard]
    ) -> None:
        """Note that `value` was read from `place`, in an object of this `origin`."""
        if self.needs_guard(place, origin):
            self.guards[place] = guard()
        if place not in self.stored:
            self.meet(value, origin)

    def needs_entry(self, place: Place, origin: Provenance) -> bool:
        """Return whether `may_change` has anything to note."""
        is_first = origin.epoch == EXTERNAL and place not in self.initial
        return is_first or (origin.epoch < self.horizon and place not in self._journalled)

    def may_change(self, place: Place, origin: Provenance, guard: Callable[[], Guard]) -> None:
        """Note that `place`, in an object of this `origin`, may be about to change."""
        if not self.needs_entry(place, origin):
            return
        change = Change(place, origin, guard())
        if origin.epoch == EXTERNAL:
            self.initial.setdefault(place, change.guard)
        if origin.epoch < self.horizon:
            self._journalled.add(place)
            self.journal.append(change)

    def store(self, place: Place, origin: Provenance) -> None:
        """Note that `place` has been given a value that does not depend on its last."""
        if origin.epoch == EXTERNAL:
            self.stored.add(place)


def _is_definition(value: Any) -> bool:
    """Return whether `value` is a module, a class or a function that no twin has made."""
    kind = type(value)
    if kind is types.FunctionType:
        return not is_instrumented(value.__code__)
    return issubclass(kind, type | types.ModuleType)


def _leads_outside(value: Any, origin: Provenance) -> bool:
    """Return whether one of cute_py's own objects may hold a user's state."""
    is_record = origin.epoch == EXTERNAL and pytree.is_frozen_dataclass(value)
    return is_record or is_host_tensor(value) or "__wrapped__" in instance_dict(value)
