"""Objects that keys hold by identity, and dropping their plans when the program drops them.

A plan's guards hold all that its trace has read, down to dicts and cells that can have no weak
reference. So an object's use is found as the garbage collector would find it, by subtracting the
plans' references from the reference counts. A mistake costs only a trace or a delay.
"""

import collections
import gc
import sys
import threading
import time
import types
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

from cute_py.dsl import is_stateless_class
from cute_py.ir import Expr, Kernel
from cute_py.tensor.interop import adapter_of, skip_frames

Table = dict[Hashable, object]

_MAX_OBJECTS = 200_000  # Those that are not searched count as users of what they hold.
_MAX_TIME_SHARE = 0.1
_NOT_SEARCHED = (type, types.ModuleType, types.FrameType, types.GeneratorType, Expr, Kernel)


class Identity:
    """Stands for one object in a key. There is one for each, for as long as a key holds it."""

    __slots__ = ("__weakref__", "value")

    def __init__(self, value: object) -> None:
        self.value = value
        identities[id(value)] = self
        if _on_collection not in gc.callbacks:
            gc.callbacks.append(_on_collection)
        skip_frames(_on_collection)  # A collection may start under `torch.compile`.

    def __repr__(self) -> str:
        return f"the {type(self.value).__name__} at {id(self.value):#x}"


identities: weakref.WeakValueDictionary[int, Identity] = weakref.WeakValueDictionary()
"""By the `id` of their objects."""


def identities_in(key: object) -> Iterator[Identity]:
    """Yield the identities that a cache key holds."""
    if type(key) is Identity:
        yield key
    elif type(key) is tuple:
        for part in key:
            yield from identities_in(part)


class Tables:
    """Makes dicts whose entries go when an object in their key is no longer used."""

    def __init__(self) -> None:
        self.made: list[Table] = []
        _all_tables.add(weakref.ref(self, _all_tables.discard))

    def new(self) -> dict[Hashable, Any]:
        """Return an empty table. It is a plain dict, for the speed of a call."""
        self.made.append({})
        return self.made[-1]


_all_tables: set[weakref.ref[Tables]] = set()
_sweeping = threading.Lock()
_next_sweep = 0.0


def sweep_if_due() -> None:
    """Drop unused entries before a trace adds one, unless that would take much of the time."""
    if time.perf_counter() >= _next_sweep:
        _sweep()


def _on_collection(phase: str, details: dict[str, int]) -> None:
    # Both phases: before, so that the collection frees the objects; after, for what garbage held.
    if details["generation"] == 2:
        _sweep()


def _sweep() -> None:
    global _next_sweep
    if not identities or not _sweeping.acquire(blocking=False):
        return
    start = time.perf_counter()
    try:
        _drop_unused([x for ref in _all_tables.copy() if (owner := ref()) for x in owner.made])
    finally:
        _next_sweep = start + (time.perf_counter() - start) / _MAX_TIME_SHARE
        _sweeping.release()


def _drop_unused(tables: list[Table]) -> None:
    entries = [
        (table, key, value)
        for table in tables
        for key, value in table.copy().items()
        if any(identities_in(key))
    ]
    unused = _held_only_by(entries, {*map(id, tables)})
    for table, key, _ in entries:
        if any(id(x.value) in unused for x in identities_in(key)):
            table.pop(key, None)


def _held_only_by(entries: list[tuple[Table, object, object]], tables: set[int]) -> set[int]:
    """Return the `id` of each object that nothing but these entries leads to."""
    objects, parts = _search([x for entry in entries for x in entry[1:]], tables)
    explained = collections.Counter(x for held in parts.values() for x in held)
    # One reference is the table's, and one is that of `entries`.
    explained.update([id(x) for entry in entries for x in entry[1:]] * 2)
    objects[0] = object()  # which shows the references that counting itself adds
    counts = dict(zip(objects, map(sys.getrefcount, objects.values()), strict=True))
    pending = [x for x, count in counts.items() if count - counts[0] > explained[x]]
    unused = objects.keys() - pending
    while pending:
        reached = unused.intersection(parts.get(pending.pop(), ()))
        unused -= reached
        pending += reached
    return unused


def _search(
    roots: list[object], tables: set[int]
) -> tuple[dict[int, object], dict[int, list[int]]]:
    """Return, by `id`, the objects that `roots` lead to, and those that each holds."""
    objects = {id(x): x for x in roots}
    parts: dict[int, list[int]] = {}
    pending = collections.deque(objects.values())
    counted: set[int] = set()
    while pending and len(objects) < _MAX_OBJECTS:
        value = pending.popleft()
        referents = gc.get_referents(value) + adapter_of(value).hidden_referents(value, counted)
        held = [x for x in referents if _is_searched(x) and id(x) not in tables]
        parts[id(value)] = list(map(id, held))
        for part in held:
            if id(part) not in objects:
                objects[id(part)] = part
                pending.append(part)
    return objects, parts


def _is_searched(value: object) -> bool:
    kind = type(value)
    is_globals = type(value) is dict and "__spec__" in value
    return not (is_stateless_class(kind) or issubclass(kind, _NOT_SEARCHED) or is_globals)
