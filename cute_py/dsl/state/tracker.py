"""The state of one trace: the provenance of its objects, its guards, and its log of mutations."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable
from contextvars import ContextVar
from types import FunctionType, ModuleType
from typing import NamedTuple

from cute_py.dsl import pytree
from cute_py.dsl.frames import is_instrumented
from cute_py.dsl.state import trace_rules as rules
from cute_py.dsl.state.guards import Guard
from cute_py.dsl.state.trace_rules import Category, is_stateless
from cute_py.dsl.state.volatile import Draws
from cute_py.errors import setting

active_tracker: ContextVar[Tracker | None] = ContextVar("state_tracker", default=None)

EXTERNAL = 0
"""The generation of what existed before the trace."""

LocationKey = tuple[Hashable, ...]
"""The `id` of an object, the kind of part of it, such as "attribute", and any name or index."""
LazyGuard = Callable[[], Guard]


class Provenance(NamedTuple):
    """The oldest generation in which an object is known to have existed, and a name for errors."""

    generation: int
    name: str


class Location(NamedTuple):
    """A part of an object that can be read or written, and the provenance of the object."""

    key: LocationKey
    provenance: Provenance

    @classmethod
    def of_global(cls, variables: object, name: str) -> Location:
        """Return the location of an entry in a module's globals, or in `sys.modules`."""
        return cls((id(variables), "item", name), Provenance(EXTERNAL, name))


class Tracker:
    """Knows how old each object is that instrumented code has reached, and what it held.

    A generation starts at each run-time branch or loop. An object is as old as the oldest object
    through which it was reached. So whatever was reached from a global, a closure or an argument
    is EXTERNAL, and whatever a branch reaches from its initial variables is older than the branch.
    """

    def __init__(self, instrument: Callable[[FunctionType], FunctionType | None]) -> None:
        self.instrument = instrument
        """Gives the instrumented copy of a function, or None if it has no source."""
        self.guards: dict[LocationKey, Guard] = {}
        self.mutations: list[tuple[Location, Guard]] = []
        """What may have been written under a branch, with a guard that holds if it is unchanged."""
        self.generation = EXTERNAL + 1
        self.branch_generation = EXTERNAL
        """That of the latest branch. Writes to older objects are logged in `mutations`."""
        self.overwritten: set[LocationKey] = set()
        """The external locations that the trace has set, so that it cannot read the old value."""
        self.initial_guards: dict[LocationKey, Guard] = {}
        """For each external location that the trace may have written, a guard on its old value."""
        self.view_bases: dict[Hashable, object] = {}
        """An external array, by its own `id` and by those of its views."""
        self.escaped: set[tuple[int, bool, bool]] = set()
        """The objects that have escaped since the latest branch, and in which way."""
        self.deferred: dict[int, tuple[object, bool]] = {}
        """Code that may run uninstrumented, to be guarded at the end, and whether it has run."""
        self.entered: set[int] = set()
        """The functions whose instrumented copies have run."""
        self.iterators: dict[int, object] = {}
        """The iterators in use that something besides their loop refers to."""
        self.closure_guards: dict[int, dict[LocationKey, Guard]] = {}
        """For each function that is reached only as an argument, the guards on its closure.

        The call's key makes them needless, and they would fail once a loop variable has moved on.
        """
        self.draws = Draws()
        self.ran_uninstrumented = False
        """Whether a user's function without source has run."""
        self.arguments_escape = False
        """Whether a kernel or host function without source has been given the call's arguments."""
        # Holding an object keeps its id from reuse.
        self._tracked: dict[int, tuple[Provenance, object]] = {}
        self._logged: set[LocationKey] = set()

    def activated(self) -> contextlib.AbstractContextManager[None]:
        return setting(active_tracker, self)

    def provenance(self, value: object) -> Provenance:
        """Return the provenance of an object. One that is not tracked is taken to be new."""
        if found := self._tracked.get(id(value)):
            return found[0]
        if _is_definition(value):
            return Provenance(EXTERNAL, getattr(value, "__name__", ""))
        return Provenance(self.generation, "")

    def locate(self, owner: object, *part: Hashable) -> Location:
        return Location((id(owner), *part), self.provenance(owner))

    def is_external(self, value: object) -> bool:
        """Return whether an object existed before the trace."""
        return self.provenance(value).generation == EXTERNAL

    def is_tracked(self, value: object) -> bool:
        return id(value) in self._tracked

    def track(self, value: object, provenance: Provenance) -> None:
        """Note that `value` is at least as old as `provenance` says."""
        if is_stateless(value):
            return
        is_external = provenance.generation == EXTERNAL
        if _is_definition(value):
            is_another_route = is_external and provenance is not self.provenance(value)
            if is_another_route and id(value) in self.closure_guards:
                self.guards = self.closure_guards.pop(id(value)) | self.guards
            provenance = Provenance(EXTERNAL, provenance.name)
        elif not _may_hold_user_state(value, is_external):
            return
        found = self._tracked.get(id(value))
        if found is None or provenance.generation < found[0].generation:
            self._tracked[id(value)] = provenance, value
        elif provenance.name and not found[0].name:
            self._tracked[id(value)] = found[0]._replace(name=provenance.name), value

    def track_all(self, values: Iterable[object], provenance: Provenance) -> None:
        """Like `track`, and quick for many numbers."""
        if not all(map(rules.is_stateless_class, set(map(type, values)))):
            for value in values:
                self.track(value, provenance)

    def new_generation(self, variables: Iterable[tuple[str, object]] = ()) -> int:
        """Start a generation that the objects in `variables` are older than, and return it."""
        for name, value in variables:
            if not is_stateless(value):
                self.track(value, Provenance(self.generation, name))
        self.generation += 1
        return self.generation

    def enter_branch(self) -> int:
        """Log writes to all that is tracked so far. Return where in `mutations` they will start."""
        self.branch_generation = self.new_generation()
        self._logged.clear()
        self.escaped.clear()
        return len(self.mutations)

    def needs_guard(self, location: Location) -> bool:
        """Return whether a read of `location` is the first, and is of external state."""
        key, (generation, _) = location
        return generation == EXTERNAL and key not in self.guards and key not in self.overwritten

    def on_read(self, location: Location, guard: LazyGuard, value: object = None) -> None:
        if self.needs_guard(location):
            self.guards[location.key] = guard()
        if location.key not in self.overwritten:
            self.track(value, location.provenance)

    def cares_about_write(self, location: Location) -> bool:
        key, (generation, _) = location
        is_first = generation == EXTERNAL and key not in self.initial_guards
        return is_first or (generation < self.branch_generation and key not in self._logged)

    def before_write(self, location: Location, guard: LazyGuard) -> None:
        """Note that `location` may be about to change."""
        if not self.cares_about_write(location):
            return
        unchanged = guard()
        if location.provenance.generation == EXTERNAL:
            self.initial_guards.setdefault(location.key, unchanged)
        if location.provenance.generation < self.branch_generation:
            self._logged.add(location.key)
            self.mutations.append((location, unchanged))

    def on_overwrite(self, location: Location) -> None:
        """Note that `location` has been given a value that does not depend on its old one."""
        if location.provenance.generation == EXTERNAL:
            self.overwritten.add(location.key)


def _is_definition(value: object) -> bool:
    """Return whether `value` is a module, a class, or a function that uninstrumented code made."""
    if type(value) is FunctionType:
        return not is_instrumented(value.__code__)
    return issubclass(type(value), (type, ModuleType))


def _may_hold_user_state(value: object, is_external: bool) -> bool:
    """Return True for all but those of cute_py's own objects that lead to nothing of the user's."""
    if rules.class_category(type(value)) is not Category.INTERNAL or rules.is_host_tensor(value):
        return True
    is_external_record = is_external and pytree.is_frozen_dataclass(value)
    return is_external_record or "__wrapped__" in rules.instance_dict(value)
