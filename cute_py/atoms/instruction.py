"""An instruction as data: all that the emitter needs, and the key to its simulator model."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from cute_py.atoms.effects import ANYTHING, Effects
from cute_py.hardware import OLDEST, Requirement

LIST_ITEM = re.compile(r"\$\$|\$(\w+)\[(\d+)\]")
"""`$x[i]`, with its name and index as groups; or an escaped dollar sign, with neither."""


# Signatures take frozen dataclasses apart; an instruction is one key, compared by its text.
@dataclass(unsafe_hash=True)
class Instruction:
    """A few lines of PTX with named operands.

    In `ptx`, `$x` stands for operand x: a register, a braced list of registers for a fragment, a
    predicate for a bool, or the register that holds an address. `$x[i]` is one register of a
    list. Operands are only read unless they are among `outputs` (written) or `updates` (read and
    written). With no PTX, it is for the simulator alone.
    """

    family: str
    """Picks the model in the simulator, which gets `options` as keyword arguments."""
    ptx: str
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    outputs: tuple[str, ...] = ()
    updates: tuple[str, ...] = ()
    requires: Requirement = OLDEST
    variant: str = ""
    """Tells the members of a family apart in names."""
    effects: Effects = ANYTHING
    until: str = ""
    """A predicate that the PTX sets, and until which it is repeated.

    A loop inside the PTX would do too, but the assembler then keeps what surrounds it out of the
    uniform registers.
    """
    forwards: str = ""
    """An operand that its one result equals, if it is only a hint to the assembler."""
    updates_if: str = ""
    """A bool operand. Where it is false, `updates` are written without being read."""
    may_ignore_operands: bool = False
    """Whether it is no mistake to give it registers that hold no value yet."""

    @property
    def name(self) -> str:
        """What listings and the emitted C++ call it."""
        return f"{self.family}_{self.variant}" if self.variant else self.family
