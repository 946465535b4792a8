"""Instructions whose memory is chosen at run time, which run once for each candidate in use."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

import numpy as np

from cute_py.ir import Call, Choice, Memory, SharedBuffer, TensorMap
from cute_py.sim.machine.execution import Execution
from cute_py.sim.machine.expressions import ExprCompiler

T = TypeVar("T")


class _ChosenOperand:
    def __init__(self, name: str, choice: Choice[Memory], compiler: ExprCompiler) -> None:
        self._name = name
        self._selector = compiler.evaluator(choice.selector)
        selectors = choice.options.selectors()
        # Shared buffers that start at one address have one selector. The longest is taken.
        in_order = sorted(selectors, key=lambda x: -x.bytes if isinstance(x, SharedBuffer) else 0)
        self._candidates = [(x, compiler.evaluator(selectors[x])) for x in in_order]

    def split(self, call: Execution) -> Iterator[Execution]:
        """Yield an execution for each candidate that some threads chose, with it as operand."""
        selector = self._selector(call.values)
        operand = call.site.operands[self._name]
        rest = call.lanes
        for memory, value in self._candidates:
            if (lanes := rest.restrict(np.asarray(selector == value(call.values)))) is None:
                continue
            site = copy.copy(call.site)
            chosen = memory if isinstance(memory, TensorMap) else replace(operand, buffer=memory)
            site.operands = site.operands | {self._name: chosen}
            yield Execution(site, call.wave, call.values, lanes)
            if lanes is rest:
                return
            rest = rest.without(lanes)
        raise call.only(rest).error(f"the memory of operand `{self._name}` was never chosen")


def for_each_choice(
    statement: Call, run: Callable[[Execution], T], compiler: ExprCompiler
) -> Callable[[Execution], T | None]:
    """Return `run`, made to see only plain buffers and tensor maps among the operands.

    Only waits return something, and none of them takes memory that can be chosen.
    """
    memories = {name: statement.buffer_of(name) for name in statement.operands}
    operands = [
        _ChosenOperand(k, x, compiler) for k, x in memories.items() if isinstance(x, Choice)
    ]
    results = statement.results()

    def run_parts(call: Execution) -> None:
        parts = [call]
        for operand in operands:
            parts = [part for whole in parts for part in operand.split(whole)]
        run(parts[0])
        for part in parts[1:]:
            earlier = [call.values[result] for result in results]
            run(part)
            for result, old in zip(results, earlier, strict=True):
                call.values[result] = np.where(part.lanes.mask, call.values[result], old)

    return run_parts if operands else run
