"""The breakpoint: an instruction for the simulator alone, which is dropped for a GPU."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from cute_py.atoms.instruction import Effects, Instruction


class StoppedThread(Protocol):
    """What one thread holds, by the names of the instruction's operands."""

    def number(self, name: str) -> Any:
        """Return a scalar."""

    def registers(self, name: str) -> np.ndarray:
        """Return a copy of a variable, or of the whole array of a fragment."""

    def memory(self, name: str, rank: int | None) -> tuple[np.ndarray, int]:
        """Return the bytes that an address may reach, and where it points among them."""

    def barrier(self, name: str, index: int) -> str:
        """Describe one of the mbarriers at an address."""

    def specials(self) -> dict[str, int]:
        """Return its special registers."""

    def enter_context(self, context: contextlib.AbstractContextManager[None], /) -> None:
        """Stay in `context` until the thread goes on."""


class Breakpoint(NamedTuple):
    """A breakpoint: the thread that it stops, and the Python frame that it shows."""

    block: int | tuple[int, ...] | None
    thread: int | None
    function: str
    first_line: int
    globals: dict[str, object]
    variables: Callable[[StoppedThread], dict[str, object]]


def breakpoint_at(stop: Breakpoint) -> Instruction:
    """Stop in the debugger."""
    return Instruction(
        "breakpoint", "", {"stop": stop}, effects=Effects(), may_ignore_operands=True
    )
