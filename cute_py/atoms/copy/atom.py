"""A copy instruction, with the layouts that say which thread moves which element."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from cute_py.atoms.instruction import Instruction
from cute_py.display import Drawn
from cute_py.errors import LayoutError
from cute_py.hardware import Space
from cute_py.layout import Layout, size
from cute_py.tensor import DType


@dataclass(frozen=True, repr=False)
class CopyAtom(Drawn):
    """One instruction's worth of copying.

    Each layout maps (thread, value) to an element of the atom. `layout_src` and `layout_dst` say
    what a thread passes; `layout_ref` says what it owns, which is how a `TiledCopy` is described.

    >>> from cute_py.atoms import ldmatrix
    >>> atom = ldmatrix("f16", count=1)
    >>> print(atom.layout_src, atom.layout_dst)
    ((8,4),8):((8,0),1) (32,2):(2,1)
    """

    name: str
    dtype: DType
    thr_id: Layout
    layout_src: Layout
    layout_dst: Layout
    layout_ref: Layout
    spaces: tuple[Space, Space] | None = None
    """Where the source and the destination must be, or None for plain loads and stores."""
    instruction: Instruction | None = None

    @property
    def values(self) -> int:
        """The number of elements that each thread owns."""
        return size(self.layout_ref, 1)

    def __repr__(self) -> str:
        return f"CopyAtom({self.name}, {self.dtype})"


def one_of(choices: Sequence[int], given: Any, what: str, advice: str = "") -> int:
    """Return `given` as an int, fit to stand in PTX. `what` has a `{}` for the choices."""
    if isinstance(given, bool) or not isinstance(given, Integral) or int(given) not in choices:
        listed = " or ".join(", ".join(map(str, choices)).rsplit(", ", 1))
        raise LayoutError(f"{what.format(listed)}, not {given!r}", advice)
    return int(given)


def one_thread_atom(
    name: str,
    dtype: DType,
    bits: int,
    spaces: tuple[Space, Space] | None = None,
    instruction: Instruction | None = None,
) -> CopyAtom:
    """Return an atom in which one thread moves `bits` contiguous bits."""
    count = bits // dtype.bits
    values = Layout((1, count), (0, 1))
    return CopyAtom(name, dtype, Layout(1, 0), values, values, values, spaces, instruction)
