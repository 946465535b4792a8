"""Memory that is chosen at run time, after a branch or a loop has switched between tensors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from cute_py.ir.expr import Expr

_Memory = TypeVar("_Memory", covariant=True)


class Candidates(Generic[_Memory]):
    """The buffers or tensor maps that one variable may stand for.

    It grows while the kernel is traced, since a loop's back edge comes after the loop's accesses.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._own: dict[_Memory, Expr] = {}
        self._included: list[Candidates[_Memory]] = []

    def add(self, memory: _Memory | Choice[_Memory], selector: Expr) -> None:
        """Note that the variable may be given `memory`, for which `selector` stands."""
        if isinstance(memory, Choice):
            self._included.append(memory.options)
        else:
            self._own[memory] = selector

    def selectors(self) -> dict[_Memory, Expr]:
        """Return each candidate, with the value of a selector that picks it."""
        reached = [self]
        for candidates in reached:  # a swap makes a cycle
            reached += (x for x in dict.fromkeys(candidates._included) if x not in reached)
        return {memory: value for x in reached for memory, value in x._own.items()}


@dataclass(frozen=True)
class Choice(Generic[_Memory]):
    """The one of `options` that `selector` picks.

    A shared buffer's selector is its address. Other memory gets a number in each kernel.
    """

    options: Candidates[_Memory]
    selector: Expr

    @property
    def name(self) -> str:
        return self.options.name

    @property
    def candidates(self) -> tuple[_Memory, ...]:
        """All that it may be. They are complete once the trace has ended."""
        return tuple(self.options.selectors())

    def substituted(self, function: Callable[[Expr], Expr]) -> Choice[_Memory]:
        """Return the same choice by `function` of its selector."""
        return replace(self, selector=function(self.selector))


def candidates_of(memory: _Memory | Choice[_Memory]) -> tuple[_Memory, ...]:
    """Return all that `memory` may be."""
    return memory.candidates if isinstance(memory, Choice) else (memory,)
