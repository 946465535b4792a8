"""Statements, the storage and operands that they refer to, and the kernel that holds them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import ClassVar, NamedTuple, TypeAlias, get_args

from cute_py.atoms import MEMORY_SPACES, Instruction, Proxy, TensorMap as TensorMap
from cute_py.errors import SimulationError, SourceLine
from cute_py.hardware import Space
from cute_py.ir.choice import Choice, candidates_of
from cute_py.ir.expr import Expr, Facts, Input, Op, Parameter, Symbol, now
from cute_py.layout import ComposedLayout, Layout
from cute_py.tensor import DType, int32

SHARED_WINDOW = 1 << 28  # in a cluster, the bits above 24 of a shared address hold the rank


@dataclass(eq=False)
class Registers:
    """A thread's mutable array, or one variable if `size` is None."""

    name: str
    dtype: DType
    size: int | None = None
    birth: int = field(default_factory=now, repr=False)


@dataclass(eq=False)
class GlobalBuffer:
    """A pointer parameter."""

    name: str
    dtype: DType


@dataclass(eq=False)
class Workspace(GlobalBuffer):
    """A pointer parameter that is no argument: each launch gets new memory for it, set to zero.

    Such parameters come last.
    """

    count: int


class SharedBuffer(Input):
    """A part of the block's shared memory. As an expression, it is the address of that part."""

    __slots__ = ("bytes", "element", "layout", "start")

    def __init__(self, name: str, element: DType, start: int, size: int, alignment: int) -> None:
        super().__init__(name, int32, Facts(0, SHARED_WINDOW, alignment))
        self.element = element
        self.start = start
        """Bytes from the beginning of shared memory, which is aligned to 1024."""
        self.bytes = size
        self.layout: Layout | ComposedLayout | None = None
        """The layout of its tensor, by which the simulator's reports name its elements."""


Buffer: TypeAlias = GlobalBuffer | SharedBuffer
Memory: TypeAlias = Buffer | TensorMap


@dataclass(frozen=True)
class Address:
    """The address `offset` elements of `dtype` into a buffer."""

    buffer: Buffer | Choice[Buffer]
    dtype: DType
    offset: Expr

    @property
    def space(self) -> Space:
        return Space.GLOBAL if isinstance(self.candidates[0], GlobalBuffer) else Space.SHARED

    @property
    def candidates(self) -> tuple[Buffer, ...]:
        """The buffers that it may point into. They are complete once the trace has ended."""
        return candidates_of(self.buffer)

    def expressions(self) -> list[Expr]:
        """Return the run-time values that it depends on."""
        if isinstance(self.buffer, Choice):
            return [self.offset, self.buffer.selector]
        return [self.offset]

    def substituted(self, function: Callable[[Expr], Expr]) -> Address:
        """Return a copy with `function` of each of its expressions."""
        buffer = self.buffer
        buffer = buffer.substituted(function) if isinstance(buffer, Choice) else buffer
        return Address(buffer, self.dtype, function(self.offset))


@dataclass(frozen=True)
class Fragment:
    """The elements `start + offsets[i]` of a register array, as a list of machine registers.

    Elements narrower than 32 bits are packed, so those of each word are adjacent and aligned.
    """

    registers: Registers
    start: Expr
    offsets: tuple[int, ...]


Operand: TypeAlias = Expr | Address | Fragment | TensorMap | Choice[TensorMap]
KernelParameter: TypeAlias = Parameter | GlobalBuffer | TensorMap
Named: TypeAlias = Expr | Registers | GlobalBuffer | TensorMap | Choice[Memory]


@dataclass(eq=False)
class Statement:
    """One step of a thread, and the line of Python that recorded it."""

    line: SourceLine | None = field(default=None, kw_only=True)
    body_fields: ClassVar[tuple[str, ...]] = ()
    expression_fields: ClassVar[tuple[str, ...]] = ()
    storage_fields: ClassVar[tuple[str, ...]] = ()

    @property
    def bodies(self) -> list[list[Statement]]:
        """The lists of statements nested in this one."""
        return [getattr(self, name) for name in self.body_fields]

    def expressions(self) -> list[Expr]:
        """Return the expressions that this statement evaluates, its bodies aside."""
        return [x for name in self.expression_fields if (x := getattr(self, name)) is not None]

    def results(self) -> list[Symbol]:
        """Return the symbols that this statement defines for those after it."""
        return []

    def storage(self) -> list[Registers]:
        """Return the registers that this statement reads or writes."""
        return [getattr(self, name) for name in self.storage_fields]

    def divergent_storage(self) -> list[Registers]:
        """Return the registers that a statement of the whole block sets apart for each thread."""
        return []

    def memory_effects(self) -> list[MemoryEffect]:
        """Return the accesses to memory that this statement may make, its bodies aside."""
        return []


@dataclass(eq=False)
class Declare(Statement):
    """Declare registers, uninitialised."""

    registers: Registers


@dataclass(eq=False)
class Let(Statement):
    """Compute a common subexpression here, for the statements that follow in this body."""

    value: Expr
    expression_fields = ("value",)


@dataclass(eq=False)
class Read(Statement):
    """Take a snapshot of a variable or, with `index`, of an element."""

    result: Symbol
    registers: Registers
    index: Expr | None = None
    expression_fields = ("index",)
    storage_fields = ("registers",)

    def results(self) -> list[Symbol]:
        return [self.result]


@dataclass(eq=False)
class Write(Statement):
    """Set a variable or, with `index`, an element."""

    registers: Registers
    value: Expr
    index: Expr | None = None
    expression_fields = ("value", "index")
    storage_fields = ("registers",)


class MemoryEffect(NamedTuple):
    """A read or a write that a `Call` may make."""

    buffer: Memory | None
    """None if it may be anywhere in `space`, as through a raw address."""
    space: Space
    proxy: Proxy
    writes: bool


@dataclass(eq=False)
class Call(Statement):
    """Execute an instruction, in the threads where `guard` holds. Elsewhere results are zero."""

    instruction: Instruction
    operands: dict[str, Operand]
    guard: Expr | None = None

    def expressions(self) -> list[Expr]:
        found = [] if self.guard is None else [self.guard]
        for name, operand in self.operands.items():
            if isinstance(operand, Address):
                found += operand.expressions()
            elif isinstance(operand, Choice):
                found.append(operand.selector)
            elif isinstance(operand, Fragment):
                found.append(operand.start)
            elif isinstance(operand, Expr) and name not in self.instruction.outputs:
                found.append(operand)
        return found

    def results(self) -> list[Symbol]:
        outputs = (self.operands[name] for name in self.instruction.outputs)
        return [operand for operand in outputs if isinstance(operand, Symbol)]

    def storage(self) -> list[Registers]:
        return [x.registers for x in self.operands.values() if isinstance(x, Fragment)]

    def written_storage(self) -> list[Registers]:
        names = (*self.instruction.outputs, *self.instruction.updates)
        written = (self.operands[name] for name in names)
        return [x.registers for x in written if isinstance(x, Fragment)]

    def memory_effects(self) -> list[MemoryEffect]:
        """Return the accesses of its instruction, with the buffers that its operands point into."""
        effects = self.instruction.effects
        anywhere = MEMORY_SPACES if effects.opaque else ()
        found = [MemoryEffect(None, *x) for x in product(anywhere, get_args(Proxy), (False, True))]
        for writes, spaces in ((False, effects.reads), (True, effects.writes)):
            for name, space in spaces.items():
                buffers = self.candidates_of(name) or (None,)
                found += (MemoryEffect(x, space, effects.proxy, writes) for x in buffers)
        return found

    def buffer_of(self, name: str) -> Memory | Choice[Memory] | None:
        """Return the memory that an operand points into, if that is known."""
        operand = self.operands.get(name)
        if isinstance(operand, Address):
            return operand.buffer
        return operand if isinstance(operand, TensorMap | Choice) else None

    def candidates_of(self, name: str) -> tuple[Memory, ...]:
        """Return all the memory that an operand may point into, or nothing if that is unknown."""
        memory = self.buffer_of(name)
        return () if memory is None else candidates_of(memory)


@dataclass(eq=False)
class OperandFence(Statement):
    """An operand fence: the C++ compiler may not move accesses to these registers past it."""

    registers: Registers
    storage_fields = ("registers",)


@dataclass(eq=False)
class Check(Statement):
    """A condition for the simulator alone. Each `{}` in `message` shows one of `values`."""

    condition: Expr
    message: str
    values: tuple[Expr, ...] = ()
    error: type[SimulationError] = SimulationError

    def expressions(self) -> list[Expr]:
        return [self.condition, *self.values]


@dataclass(eq=False)
class Assert(Check):
    """A check that a GPU makes too. There it reports `text`, which shows no values."""

    text: str = ""


@dataclass(eq=False)
class Agreement(Check):
    """A check that the blocks of a cluster have the same `values` the nth time that they run it.

    The first `keys` values name the rendezvous, and each is counted separately. `message` shows the
    other values: this block's, and then a peer's.
    """

    keys: int = 0


@dataclass(eq=False)
class Label:
    """The name of a loop or block, by which an `Exit` leaves it."""

    name: str


@dataclass(eq=False)
class Exit(Statement):
    """Go on after the enclosing statement that bears `label`."""

    label: Label


@dataclass(eq=False)
class If(Statement):
    """Run one of two bodies."""

    condition: Expr
    then: list[Statement]
    otherwise: list[Statement]
    body_fields = ("then", "otherwise")
    expression_fields = ("condition",)


@dataclass(eq=False)
class Group(Statement):
    """Statements that belong to the enclosing body: a placeholder that the tracer fills later."""

    body: list[Statement]
    body_fields = ("body",)


@dataclass(eq=False)
class Labelled(Statement):
    """A body that an `Exit` can leave."""

    label: Label
    body: list[Statement]
    body_fields = ("body",)


@dataclass(eq=False)
class Block(Labelled):
    """Run the body once."""


@dataclass(eq=False)
class Loop(Labelled):
    """Run the body until it exits."""


@dataclass(eq=False)
class For(Labelled):
    """Run the body for `index` in `range(start, stop, step)`, where `step` is positive."""

    index: Symbol
    start: Expr
    stop: Expr
    step: Expr
    unroll: int | None = None
    opened: int = field(default=0, kw_only=True)
    """When its body began to be traced, on the clock of `now`. A copy keeps that."""
    expression_fields = ("start", "stop", "step")

    def __post_init__(self) -> None:
        self.opened = self.opened or self.index.birth


@dataclass(eq=False)
class ForEach(Statement):
    """Run a straight-line body for `index` in `range(count)`, in any order.

    No iteration reads what another writes. So the emitter unrolls them, and the simulator runs
    them all at once.
    """

    index: Symbol
    count: int
    body: list[Statement]
    body_fields = ("body",)


def walk(body: list[Statement]) -> Iterator[Statement]:
    """Yield every statement of `body`, nested ones too, in program order."""
    for statement in body:
        yield statement
        for nested in statement.bodies:
            yield from walk(nested)


def calls_in(body: list[Statement]) -> Iterator[Call]:
    """Yield the `Call`s of `body`, nested ones too."""
    return (statement for statement in walk(body) if isinstance(statement, Call))


def may_exit(body: list[Statement]) -> bool:
    """Return whether an `Exit` may jump out of `body`."""
    statements = list(walk(body))
    inner = {x.label for x in statements if isinstance(x, Labelled)}
    return any(isinstance(x, Exit) and x.label not in inner for x in statements)


@dataclass(eq=False)
class Kernel:
    """A recorded kernel, for one architecture, block shape and cluster shape."""

    name: str
    arch: str
    block: tuple[int, int, int]
    cluster: tuple[int, int, int] | None
    parameters: list[KernelParameter] = field(default_factory=list)
    shared: list[SharedBuffer] = field(default_factory=list)
    body: list[Statement] = field(default_factory=list)
    names: dict[Named, str] = field(default_factory=dict)
    """What the user called things."""
    written: set[KernelParameter] = field(default_factory=set)
    """The pointers and tensor maps that the kernel may store through."""
    cooperative: bool = False
    """Whether its launch guarantees that all blocks are resident at once."""
    blocks_per_sm: int = 1
    """For how many blocks the assembler has to leave an SM's registers."""

    @property
    def threads(self) -> int:
        """The number of threads in a block."""
        return self.block[0] * self.block[1] * self.block[2]

    @property
    def sm_threads(self) -> int:
        """The number of threads among which an SM's registers are shared out."""
        return self.threads * self.blocks_per_sm

    @property
    def shared_bytes(self) -> int:
        """The shared memory that a block needs."""
        return max((buffer.start + buffer.bytes for buffer in self.shared), default=0)

    @property
    def workspaces(self) -> list[Workspace]:
        """The last parameters, whose memory each launch supplies."""
        return [parameter for parameter in self.parameters if isinstance(parameter, Workspace)]

    def name_of(self, thing: Named) -> str:
        """Return the user's name for `thing`, or else the library's. It need not be unique."""
        default = "t" if isinstance(thing, Op) else getattr(thing, "name", "t")
        return self.names.get(thing) or default
