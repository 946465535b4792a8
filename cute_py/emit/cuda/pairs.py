"""Find the unrolled loops that fill whole words with converted 16-bit floats.

One instruction converts two values into a word, but the assembler does not find it by itself.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from cute_py.ir import Const, Expr, ForEach, Let, Op, Write, walk
from cute_py.tensor import float32


class Conversion(NamedTuple):
    """A write of `cast(source)` to the element `start + index`, where `start` is even."""

    write: Write
    source: Expr
    start: Expr


def paired_conversions(loop: ForEach) -> list[Conversion]:
    """Return the writes of `loop` that can wait until its end, and then be made in pairs."""
    if loop.count % 2:
        return []
    accesses = Counter(registers for x in walk(loop.body) for registers in x.storage())
    bound = {x.value for x in loop.body if isinstance(x, Let)}
    found = []
    for write in loop.body:
        if not isinstance(write, Write) or accesses[write.registers] > 1:
            continue
        value, start = write.value, _start(write.index, loop, bound)
        is_cast = isinstance(value, Op) and value.name == "cast" and value not in bound
        if is_cast and value.args[0].dtype is float32 and start is not None:
            found.append(Conversion(write, value.args[0], start))
    return found


def _start(index: Expr | None, loop: ForEach, bound: set[Expr]) -> Expr | None:
    if index is loop.index:
        return Const(0, index.dtype)
    if isinstance(index, Op) and index.name == "add" and loop.index in index.args:
        start = index.args[index.args[0] is loop.index]
        # Being older than the index, it cannot depend on anything in the loop.
        if start.birth < loop.index.birth and start.facts.divisor % 2 == 0 and index not in bound:
            return start
    return None
