"""Branches and loops that switch between tensors in memory, or between TMA copies.

Such a value is taken apart into integers: a selector of its memory, and the numbers of its layout.
Those that differ between paths get variables, whose facts hold on every path.

A loop's body is traced before its back edge shows what differs. So it is traced as if nothing did,
and a back edge that proves that wrong has the kernel traced again (`retraced_for_switches`). A
kernel that switches nothing is traced once, and pays nothing.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias, TypeGuard, TypeVar, cast

from cute_py.atoms import TensorMap, TmaCopy
from cute_py.dsl.pytree import IMMUTABLES
from cute_py.dsl.trace import kernel_trace
from cute_py.dsl.values import IntValue, PythonInt, as_expr, as_index
from cute_py.dsl.variables import Variable
from cute_py.errors import TraceError, setting, user_line
from cute_py.ir import (
    Buffer,
    Candidates,
    Choice,
    Const,
    Expr,
    Facts,
    Memory,
    SharedBuffer,
    candidates_of,
)
from cute_py.layout import ComposedLayout, Int
from cute_py.tensor import Bound, DType, Engine, Tensor, int32, int64, make_identity_tensor, view

T = TypeVar("T")
_Rebuild: TypeAlias = Callable[["Parts"], object]


class PointerEngine(Engine):
    """What a switch asks of the engine of global and shared memory."""

    buffer: Buffer | Choice[Buffer]
    rank: Expr | None
    lone_rank: Expr | None

    def moved(self, buffer: Buffer | Choice[Buffer], alignment: int, ranks: list[Expr]) -> Engine:
        """Return this engine over other memory. `ranks` replace those of its own that are set."""
        raise NotImplementedError


@dataclass(eq=False)
class ChosenMap(TensorMap):
    """In a `TmaCopy`, a tensor map that is chosen at run time."""

    choice: Choice[TensorMap]


def for_each_candidate(memory: Memory | Choice[Memory], action: Callable[[Memory], object]) -> None:
    """Apply an idempotent `action` to all that `memory` may be, or may yet come to be."""

    def apply() -> None:
        candidates: tuple[Memory, ...] = candidates_of(memory)
        for candidate in candidates:
            action(candidate)

    apply()
    if isinstance(memory, Choice):
        kernel_trace().finishers.append(apply)


def note_written(memory: Memory | Choice[Memory]) -> None:
    """Note that the kernel may store through `memory`."""
    written = kernel_trace().kernel.written

    def note(candidate: Memory) -> None:
        if not isinstance(candidate, SharedBuffer):
            written.add(candidate)

    for_each_candidate(memory, note)


class Parts(NamedTuple):
    """A tensor or a TMA copy, taken apart."""

    kind: Hashable
    """What cannot differ between paths."""
    shown: str
    memory: Memory | Choice[Memory]
    alignment: int
    ranks: list[Expr]
    geometry: list[Int]
    """Numbers that may only differ where one of them is a run-time value."""
    limits: list[Int]
    offsets: list[Int]
    rebuild: _Rebuild

    def numbers(self) -> list[Expr]:
        """Return all that a variable could carry, of which the offsets come last."""
        indices = map(_as_index, (*self.geometry, *self.limits, *self.offsets))
        return [_selector(self.memory), *self.ranks, *indices]


def parts_of(value: object) -> Parts | None:
    """Return the parts of a value, if it is of a class that can be switched."""
    if isinstance(value, Tensor) and isinstance(value.engine, PointerEngine):
        return _tensor_parts(value, value.engine)
    if isinstance(value, TmaCopy) and isinstance(value.map, TensorMap):
        return _copy_parts(value, value.map)
    return None


def _tensor_parts(tensor: Tensor, engine: PointerEngine) -> Parts:
    layout, bounds = tensor.layout, tensor.bounds
    swizzled = layout if isinstance(layout, ComposedLayout) else None
    # A swizzle's offset differs as freely as the tensor's.
    plain = ComposedLayout(swizzled.outer, 0, swizzled.inner) if swizzled else layout
    tree = plain, tuple(bound.index for bound in bounds)
    ranks = engine.rank, engine.lone_rank

    def rebuild(parts: Parts) -> Tensor:
        chosen, indices = _with_numbers(tree, parts.geometry)
        offset, start, *starts = parts.offsets
        if isinstance(chosen, ComposedLayout):
            chosen = ComposedLayout(chosen.outer, start, chosen.inner)
        buffer = cast(Buffer | Choice[Buffer], parts.memory)
        masks = tuple(map(Bound, indices, starts, parts.limits))
        return view(engine.moved(buffer, parts.alignment, parts.ranks), chosen, offset, masks)

    return Parts(
        kind=(engine.space, engine.dtype, *(x is None for x in ranks), _skeleton(tree)),
        shown=repr(tensor),
        memory=engine.buffer,
        alignment=engine.alignment,
        ranks=[rank for rank in ranks if rank is not None],
        geometry=_numbers_in(tree),
        limits=[bound.limit for bound in bounds],
        offsets=[tensor.offset, swizzled.offset if swizzled else 0, *(x.offset for x in bounds)],
        rebuild=rebuild,
    )


def _copy_parts(copy: TmaCopy, tensor_map: TensorMap) -> Parts:
    memory = tensor_map.choice if isinstance(tensor_map, ChosenMap) else tensor_map
    tree = replace(copy, map=cast(TensorMap, None), shape=(), is_empty=False)

    def rebuild(parts: Parts) -> TmaCopy:
        chosen = cast(TensorMap | Choice[TensorMap], parts.memory)
        if isinstance(chosen, Choice):
            chosen = ChosenMap(chosen.name, tensor_map.format, chosen)
        return replace(
            _with_numbers(tree, parts.geometry),
            map=chosen,
            shape=tuple(parts.limits),
            coordinates=make_identity_tensor(copy.shape).engine,
        )

    options = f"multicast={copy.multicast}, evict={copy.evict!r}, ragged={copy.ragged}"
    return Parts(
        kind=(tensor_map.format, _skeleton(tree)),
        shown=f"a {type(copy).__name__} of {copy.dtype} tiles {copy.smem_layout} ({options})",
        memory=memory,
        alignment=1,
        ranks=[],
        geometry=_numbers_in(tree),
        limits=list(copy.shape),
        offsets=[],
        rebuild=rebuild,
    )


def _is_number(leaf: object) -> TypeGuard[Int]:
    return type(leaf) is int or isinstance(leaf, IntValue)


def _skeleton(tree: object) -> Hashable:
    """Return all of a pytree but its numbers."""
    if (children := IMMUTABLES.children(tree)) is not None:
        return type(tree), *map(_skeleton, children)
    return int if _is_number(tree) else tree


def _numbers_in(tree: object) -> list[Int]:
    return [leaf for leaf in IMMUTABLES.leaves(tree) if _is_number(leaf)]


def _with_numbers(tree: T, numbers: list[Int]) -> T:
    rest = iter(numbers)
    result: T = IMMUTABLES.map_leaves(tree, lambda leaf: next(rest) if _is_number(leaf) else leaf)
    return result


def _as_index(number: Int) -> Expr:
    is_wide = as_index(number).dtype.max > int32.max
    return as_expr(number, int64 if is_wide else kernel_trace().index_type)


def _selector(memory: Memory | Choice[Memory]) -> Expr:
    if isinstance(memory, Choice):
        return memory.selector
    if isinstance(memory, SharedBuffer):
        return memory
    numbers: dict[Memory, int] = kernel_trace().once(Choice, dict)
    return Const(numbers.setdefault(memory, len(numbers)), int32)


class _Slot(NamedTuple):
    """The variable for a number that differs between paths."""

    dtype: DType
    facts: Facts

    @staticmethod
    def of(number: Expr) -> _Slot:
        return _Slot(number.dtype, number.facts)

    def join(self, other: _Slot) -> _Slot:
        """Return a slot for both. It keeps only a sign of their range, so that retracing ends."""
        low, _, divisor = self.facts.union(other.facts)
        dtype = int64 if int64 in (self.dtype, other.dtype) else int32
        return _Slot(dtype, Facts(0 if low >= 0 else -math.inf, math.inf, divisor))

    def declare(self, name: str) -> Variable:
        return Variable(name, self.dtype, self.facts._replace(divisor=self.facts.divisor or 1))


class _Variation(NamedTuple):
    """How the values of several paths differ."""

    alignment: int
    slots: tuple[_Slot | None, ...]
    """For each of their numbers: None if it is the same on all paths."""

    def admitting(self, first: Parts, other: Parts, since: float = math.inf) -> _Variation:
        """Return it widened for two more paths. A number born after `since` is out of scope."""
        slots = []
        for slot, a, b in zip(self.slots, first.numbers(), other.numbers(), strict=True):
            if slot or a is not b or a.birth > since:
                slot = functools.reduce(_Slot.join, map(_Slot.of, (a, b)), slot or _Slot.of(a))
            slots.append(slot)
        return _Variation(min(self.alignment, first.alignment, other.alignment), tuple(slots))


def _none_of(parts: Parts) -> _Variation:
    return _Variation(parts.alignment, (None,) * len(parts.numbers()))


def _compatible(first: Parts, value: object) -> Parts:
    """Return the parts of `value`, having checked that one switch can give it and `first`."""
    other = parts_of(value)
    if other and other.kind == first.kind:
        pairs = zip(first.geometry, other.geometry, strict=True)
        if all(a == b for a, b in pairs if type(a) is type(b) is int):
            return other
    if other is None:
        raise TraceError(f"it is {first.shown} on one path and {value!r} on another")
    free = "their memory, their offsets and run-time extents and strides"
    raise TraceError(
        f"it is {first.shown} on one path and {other.shown} on another; only "
        f"{'their tensors' if isinstance(value, TmaCopy) else free} may differ"
    )


class _Loops(NamedTuple):
    """How the values that a kernel's loops carry vary, by their sites."""

    found: dict[Hashable, _Variation]
    unswitched: dict[Hashable, _Variation]
    """Those that were carried without a switch."""


_loops: ContextVar[_Loops | None] = ContextVar("switching_loops", default=None)


def retraced_for_switches(trace: Callable[[], T]) -> T:
    """Return the result of `trace`, once it has run with all that its loops switch foreseen."""
    found, unswitched = loops = _Loops({}, {})
    with setting(_loops, loops):
        while True:
            foreseen = dict(found)
            try:
                result = trace()
            except Exception:
                # The error may follow from a wrong guess, or from how little alignment a view
                # keeps without a switch: too little for TMA and wgmma.
                found.update(unswitched | found)
                if found == foreseen:
                    raise
            else:
                if found == foreseen:
                    return result


class LoopSite:
    """A value that a loop carries, under a key that is the same in each trace of the kernel."""

    def __init__(self, name: str, first: Parts) -> None:
        self._name = name
        self._first = first
        self._key = user_line(), name, first.kind
        self._loops = _loops.get()

    def switch(self) -> Switch | None:
        """Return the switch for the value, if it is known to need one."""
        if self._loops is None:
            return None
        if self._key in self._loops.found:
            return Switch(self._name, self._first, self._variation(self._loops, self._first), self)
        self._loops.unswitched[self._key] = _none_of(self._first)
        return None

    def foresee(self, value: object) -> None:
        """Have the kernel traced again, with a switch that also takes `value`."""
        other = _compatible(self._first, value)
        if self._loops is None:
            raise TraceError("only a kernel's launch can switch between tensors in a loop")
        self._loops.found[self._key] = self._variation(self._loops, other)

    def _variation(self, loops: _Loops, other: Parts) -> _Variation:
        known = loops.found.get(self._key) or _none_of(self._first)
        return known.admitting(self._first, other)


class Switch:
    """The variables that take a tensor or a TMA copy through a merge point or round a loop."""

    def __init__(
        self, name: str, first: Parts, variation: _Variation, site: LoopSite | None = None
    ) -> None:
        self._first = first
        self._variation = variation
        self._site = site
        self._options: Candidates[Memory] = Candidates(name)
        self._variables = [slot.declare(name) if slot else None for slot in variation.slots]

    @staticmethod
    def of_branch(name: str, first: Parts, values: Sequence[object], start: int) -> Switch | None:
        """Return the switch for a statement that began at `start`, unless only offsets differ."""
        variation = _none_of(first)
        for value in values:
            try:
                variation = variation.admitting(first, _compatible(first, value), start)
            except TraceError:
                return Switch(name, first, variation)  # which refuses that path
        engines = {id(getattr(value, "engine", value)) for value in values}
        beyond_offsets = variation.slots[: len(variation.slots) - len(first.offsets)]
        return Switch(name, first, variation) if len(engines) > 1 or any(beyond_offsets) else None

    def stage(self, value: object) -> Callable[[], None]:
        """Return what writes one path's value to the variables."""
        parts = _compatible(self._first, value)
        if self._site and self._variation.admitting(self._first, parts) != self._variation:
            self._site.foresee(value)
        numbers = parts.numbers()
        self._options.add(parts.memory, numbers[0])

        def commit() -> None:
            for variable, number in zip(self._variables, numbers, strict=True):
                if variable:
                    variable.store(PythonInt(number))

        return commit

    def load(self) -> object:
        """Return the value that came by whichever path was taken."""
        first = self._first
        selector, *others = (x.load().expr if x else None for x in self._variables)
        rest = iter(others)

        def carried(fixed: list[Int]) -> list[Int]:
            return [x if (own := next(rest)) is None else PythonInt(own) for x in fixed]

        loaded = first._replace(
            memory=first.memory if selector is None else Choice(self._options, selector),
            alignment=self._variation.alignment,
            ranks=[next(rest) or rank for rank in first.ranks],
            geometry=carried(first.geometry),
            limits=carried(first.limits),
            offsets=carried(first.offsets),
        )
        return first.rebuild(loaded)
