"""Ranges that become loops of the kernel, where Python's are unrolled."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Self, TypeVar, cast

from cute_py.dsl.trace import in_kernel, kernel_trace
from cute_py.dsl.values import Value, as_index, where
from cute_py.errors import TraceError
from cute_py.layout import Int
from cute_py.tensor import Bool, int32

if TYPE_CHECKING:
    import typing_extensions

    Item = typing_extensions.TypeVar("Item", covariant=True, default=Any)
else:
    Item = TypeVar("Item", covariant=True)
Mapped = TypeVar("Mapped")


class RunTimeRange(Generic[Item]):
    """Like `range`, but in a kernel `for` makes it a loop instead of unrolling it.

    The bounds may be run-time values. `unroll` asks the compiler to unroll that many iterations.
    An object whose `__iter__` returns a `RunTimeRange` is looped over in the same way.
    """

    def __init__(self: RunTimeRange[Int], *bounds: Int, unroll: int | None = None) -> None:
        if not 1 <= len(bounds) <= 3:
            raise TraceError(
                f"a range takes (stop) or (start, stop, step), not {len(bounds)} values"
            )
        if unroll is not None and (not isinstance(unroll, int) or unroll < 1):
            raise TraceError(f"`unroll` is a positive Python int, not {unroll!r}")
        for bound in bounds:
            as_index(bound, "a bound of a range")
        bounds = tuple(map(_widened, bounds))
        self.start = bounds[0] if len(bounds) > 1 else 0
        self.stop = bounds[1] if len(bounds) > 1 else bounds[0]
        self.step = bounds[2] if len(bounds) > 2 else 1
        if isinstance(self.step, int) and self.step == 0:
            raise TraceError("the step of a range must not be zero")
        self.unroll = unroll
        self.function: Callable[[Int], Item] | None = None
        self.endings: tuple[Callable[[], None], ...] = ()
        self._is_iterator = False
        self._on_host: Iterator[int] | None = None

    def map(self, function: Callable[[Item], Mapped]) -> RunTimeRange[Mapped]:
        """Return the loop over `function` of each item."""
        result: RunTimeRange[Any] = RunTimeRange(
            self.start, self.stop, self.step, unroll=self.unroll
        )
        result.function = lambda index: function(item_at(self, index))
        result.endings = self.endings
        return result

    def then(self, finish: Callable[[], None]) -> Self:
        """Return the loop that calls `finish` at its end, after a `break` too."""
        kernel_trace("a range's `then`")
        result = copy.copy(self)
        result.endings += (finish,)
        return result

    def __iter__(self) -> Self:
        if self._is_iterator:
            if in_kernel():
                raise _not_a_for_statement()
            return self
        iterator = copy.copy(self)  # loops over one range may nest
        iterator._is_iterator = True
        return iterator

    def __bool__(self) -> bool:
        return bool(has_items(self))

    def __eq__(self, other: object) -> bool:
        if isinstance(other, RunTimeRange | range):
            raise TraceError("run-time ranges cannot be compared", "Compare their bounds.")
        return NotImplemented

    __hash__ = object.__hash__

    def __reversed__(self) -> NoReturn:
        raise TraceError("a run-time range cannot be reversed", "Give it a negative step.")

    def __next__(self) -> Item:
        if in_kernel():
            raise _not_a_for_statement()
        self._on_host = self._on_host or iter(range(self.start, self.stop, self.step))
        return item_at(self, next(self._on_host))


def item_at(items: RunTimeRange[Item], index: Int) -> Item:
    return items.function(index) if items.function else cast(Item, index)


def has_items(items: RunTimeRange) -> Bool:
    """Return whether the loop runs at all, as a bool that may be traced."""
    return where(items.step > 0, items.start < items.stop, items.start > items.stop)


def loop_depth() -> int:
    """Return how many run-time loops are round the code that is being traced."""
    return len(kernel_trace("cute.loop_depth").loop_starts)


def _not_a_for_statement() -> TraceError:
    return TraceError(
        "only a `for` statement can go through a run-time range",
        "Loop over it directly, in a function that has @cute.jit or @cute.kernel and whose "
        "source is at hand.",
    )


def _widened(bound: Int) -> Int:
    """Return a bound in a type with room for the counter's step past the end."""
    return bound.to(int32) if isinstance(bound, Value) and bound.dtype.bits < 32 else bound
