"""Find the reads that need no variable of their own, since the register keeps its value."""

import bisect
from collections import defaultdict

from cute_py.ir import Expr, For, ForEach, Let, Loop, Read, Registers, Statement, Symbol


def inlinable_reads(body: list[Statement]) -> dict[Symbol, Read]:
    """Return the reads that can move to their uses: of variables, or of elements used once."""
    timeline = _Timeline()
    timeline.record(body)
    inlined: dict[Symbol, Read] = {}
    for time, read, index_symbols in reversed(timeline.reads):
        last = timeline.last_uses.get(read.result, time)
        changes = timeline.changes[read.registers]
        following = bisect.bisect(changes, time)
        unchanged = following == len(changes) or changes[following] >= last
        if unchanged and (read.index is None or timeline.counts[read.result] == 1):
            inlined[read.result] = read
            for symbol in index_symbols:  # the index is now evaluated later
                timeline.last_uses[symbol] = max(timeline.last_uses[symbol], last)
    return inlined


class _Timeline:
    """Numbers the statements in program order. A use inside a loop lasts to that loop's end."""

    def __init__(self) -> None:
        self.reads: list[tuple[int, Read, list[Symbol]]] = []
        self.changes: dict[Registers, list[int]] = defaultdict(list)
        self.counts: dict[Symbol, int] = defaultdict(int)
        self.last_uses: dict[Symbol, int] = {}
        self._time = 0
        self._bound: set[Expr] = set()
        self._loops: list[list[Symbol]] = []
        """For each open loop, the symbols that it uses and that were read just outside it."""
        self._loop_depths: dict[Symbol, int] = {}

    def record(self, body: list[Statement]) -> None:
        for statement in body:
            self._time += 1
            repeats = isinstance(statement, Loop | For | ForEach)
            if repeats:
                self._loops.append([])
            symbols = [x for root in statement.expressions() for x in self._symbols(root)]
            for symbol in symbols:
                self.counts[symbol] += 1
                self.last_uses[symbol] = self._time
                if self._loop_depths[symbol] < len(self._loops):
                    self._loops[self._loop_depths[symbol]].append(symbol)
            if isinstance(statement, Read):
                self.reads.append((self._time, statement, symbols))
                self._loop_depths[statement.result] = len(self._loops)
            elif isinstance(statement, Let):
                self._bound.add(statement.value)
            else:
                for registers in statement.storage():
                    self.changes[registers].append(self._time)
            for nested in statement.bodies:
                self.record(nested)
            if repeats:
                self._time += 1
                self.last_uses.update(dict.fromkeys(self._loops.pop(), self._time))

    def _symbols(self, expr: Expr) -> list[Symbol]:
        """Return the results of reads that the C++ for `expr` mentions."""
        if isinstance(expr, Symbol):
            return [expr] if expr in self._loop_depths else []
        return [] if expr in self._bound else [x for arg in expr.args for x in self._symbols(arg)]
