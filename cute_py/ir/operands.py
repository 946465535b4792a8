"""Storage, and the ways in which a statement refers to it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypeAlias

from cute_py.atoms import TensorMap as TensorMap
from cute_py.hardware import Space
from cute_py.ir.expr import Expr, Facts, Input, Parameter, now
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


@dataclass(frozen=True)
class Address:
    """The address `offset` elements of `dtype` into a buffer."""

    buffer: GlobalBuffer | SharedBuffer
    dtype: DType
    offset: Expr

    @property
    def space(self) -> Space:
        return Space.GLOBAL if isinstance(self.buffer, GlobalBuffer) else Space.SHARED


@dataclass(frozen=True)
class Fragment:
    """The elements `start + offsets[i]` of a register array, as a list of machine registers.

    Elements narrower than 32 bits are packed, so those of each word are adjacent and aligned.
    """

    registers: Registers
    start: Expr
    offsets: tuple[int, ...]


Operand: TypeAlias = Expr | Address | Fragment | TensorMap
KernelParameter: TypeAlias = Parameter | GlobalBuffer | TensorMap
Named: TypeAlias = Expr | Registers | GlobalBuffer | TensorMap
