"""An instruction as data: its PTX, its operands and its effects.

That is all that the passes and the emitter know of it. Its family picks its simulator model.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple, get_args

from cute_py.errors import TraceError
from cute_py.hardware import OLDEST, Requirement, Space

Proxy = Literal["generic", "async"]
Completion = Literal["cp_async_group", "bulk_group", "wgmma_group", "mbarrier"]
ThreadGroup = Literal["warp", "warpgroup", "block", "cluster"]

LIST_ITEM = re.compile(r"\$\$|\$(\w+)\[(\d+)\]")
"""`$x[i]`, with its name and index as groups; or an escaped dollar sign, with neither."""
MEMORY_SPACES = tuple(space for space in Space if space.is_memory)


@dataclass(frozen=True, kw_only=True, repr=False)
class Effects:
    """The side effects of an instruction. `Effects()` is one that touches only registers.

    `reads` and `writes` give the memory space behind each operand that holds an address.

    >>> Effects(reads={"src": "global"}, writes={"dst": "shared"}, completion="cp_async_group")
    Effects(reads={'src': 'global'}, writes={'dst': 'shared'}, completion='cp_async_group')
    >>> Effects(volatile=False).pure, Effects(volatile=False, convergent="warp").pure
    (True, False)
    """

    reads: Mapping[str, Space] = field(default_factory=dict, hash=False)
    writes: Mapping[str, Space] = field(default_factory=dict, hash=False)
    proxy: Proxy = "generic"
    """The memory proxy of those accesses. TMA and wgmma use the async proxy."""
    atomic: bool = False
    opaque: bool = False
    """Whether it may also touch any other memory, through either proxy."""
    orders_memory: bool = False
    """Whether it orders other accesses, as a barrier, a fence, a commit or a wait does."""
    publishes: bool = False
    """Whether it releases earlier accesses to other blocks, as a fence of cluster scope does."""
    completion: Completion | None = None
    """If it is asynchronous, what signals its end. Its operands are in use until then."""
    waits_for: Completion | None = None
    pending: int = 0
    """How many of the newest groups of `waits_for` may stay in flight."""
    convergent: ThreadGroup | None = None
    """The threads that must execute it together."""
    uniform: bool = True
    """Whether its results are the same in all threads whenever its operands are."""
    volatile: bool = True
    """Whether it must run even if its results are unused."""
    fences_registers: bool = False
    """Whether it orders register accesses before later asynchronous ones, as `wgmma.fence` does."""
    resizes_registers: bool = False
    """Whether it changes how many registers a thread has, as `setmaxnreg` does."""

    def __post_init__(self) -> None:
        for name in ("reads", "writes"):
            object.__setattr__(self, name, _spaces_by_operand(name, getattr(self, name)))
        check_choice("`proxy`", self.proxy, get_args(Proxy))
        check_choice("`completion`", self.completion, (None, *get_args(Completion)))
        check_choice("`waits_for`", self.waits_for, (None, *get_args(Completion)))
        check_choice("`convergent`", self.convergent, (None, *get_args(ThreadGroup)))
        if type(self.pending) is not int or self.pending < 0:
            raise TraceError(f"`pending` is a Python int from 0 up, not {self.pending!r}")
        changes_state = self.writes or self.fences_registers or self.resizes_registers
        if not self.volatile and (changes_state or self.opaque or self.synchronises):
            raise TraceError(
                f"an instruction with {self} cannot be dropped when its results are unused",
                "Leave out `volatile=False`.",
            )

    @property
    def synchronises(self) -> bool:
        """Whether it is atomic or asynchronous, or orders other accesses."""
        orders = self.orders_memory or self.publishes
        return bool(self.atomic or orders or self.completion or self.waits_for)

    @property
    def involves_memory(self) -> bool:
        """Whether it must keep its place among the accesses to memory."""
        return bool(self.reads or self.writes or self.opaque or self.synchronises)

    @property
    def pure(self) -> bool:
        """Whether it only computes from one thread's registers, so that it may move freely."""
        return not (self.volatile or self.convergent or self.involves_memory)

    def may_read(self, operand: str) -> bool:
        """Return whether it may read the memory at an address operand."""
        return operand in self.reads or self.opaque

    def may_write(self, operand: str) -> bool:
        """Return whether it may write the memory at an address operand."""
        return operand in self.writes or (self.opaque and operand not in self.reads)

    def __repr__(self) -> str:
        stated = [x.name for x in fields(self) if getattr(self, x.name) not in (x.default, {})]
        return f"Effects({', '.join(f'{name}={getattr(self, name)!r}' for name in stated)})"


def _spaces_by_operand(name: str, given: object) -> dict[str, Space]:
    if not isinstance(given, Mapping):
        raise TraceError(
            f"`{name}` maps the names of operands to memory spaces, unlike {given!r}",
            f'Write it as `{name}={{"address": "global"}}`.',
        )
    for operand, space in given.items():
        check_choice(f"`{name}[{operand!r}]`", space, MEMORY_SPACES)
    return {operand: Space(space) for operand, space in given.items()}


def check_choice(what: str, given: object, choices: Collection[str | None]) -> None:
    """Refuse an option that is not among `choices`."""
    if not isinstance(given, str | None) or given not in choices:
        raise TraceError(f"{what} is one of {', '.join(map(repr, choices))}, not {given!r}")


PURE = Effects(volatile=False)
FENCE = Effects(orders_memory=True)
ANYTHING = Effects(opaque=True, orders_memory=True, uniform=False)
"""What an instruction is taken to do if it states nothing."""


class Hint(NamedTuple):
    """PTX that adds a hint to an instruction, and the targets that take it."""

    requires: Requirement
    ptx: str


# Not frozen: a call's cache key would take it apart field by field, instead of hashing it whole.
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
    afterwards: str = ""
    """PTX without operands that follows the last repetition."""
    forwards: str = ""
    """An operand that its one result equals, if it is only a hint to the assembler."""
    updates_if: str = ""
    """A bool operand. Where it is false, `updates` are written without being read."""
    may_ignore_operands: bool = False
    """Whether it may be given uninitialised registers."""
    hint: Hint | None = None
    """What replaces `ptx` where it can. It means the same."""

    def ptx_for(self, arch: str) -> str:
        """Return its PTX on a target."""
        return self.hint.ptx if self.hint and self.hint.requires.met_by(arch) else self.ptx

    @property
    def name(self) -> str:
        """What listings and the emitted C++ call it."""
        return f"{self.family}_{self.variant}" if self.variant else self.family
