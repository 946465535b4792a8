"""The operands of a collective, taken apart into the items that combine independently."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Generic

from cute_py.dsl.collectives.warp import Data
from cute_py.dsl.combining import combine, conformed
from cute_py.dsl.memory import elements, registers
from cute_py.dsl.pytree import TUPLES
from cute_py.dsl.values import Value, as_expr, dtype_of, typed
from cute_py.errors import TraceError
from cute_py.layout import size
from cute_py.tensor import KNOWN, Tensor, as_operation, neutral, types

Item = Sequence[Value]
"""The scalars that one call of a reduction's function takes from a thread."""
Op = str | Callable[..., object]


class Reduction(Generic[Data]):
    """The operation of a collective, and its operand as `items` that combine independently.

    For a known operation each scalar is an item. The user's function sees a tuple whole, so there
    an item has one element of each tensor.
    """

    def __init__(self, value: Data, op: Op) -> None:
        self.function = as_operation(op)
        self._value = value
        self._is_joint = self.function not in KNOWN and isinstance(value, tuple)
        self.arity = len(value) if isinstance(value, tuple) and self._is_joint else 1
        parts = list(TUPLES.leaves(value))
        columns = [self._scalars(part) for part in parts]
        self.items: list[Item] = [[scalar] for column in columns for scalar in column]
        if self._is_joint:
            if len({len(column) for column in columns}) != 1:
                raise TraceError(
                    "a function reduces a tuple of scalars or of tensors of one size, "
                    f"but the sizes are {[len(column) for column in columns]}"
                )
            if tensors := [x for x in parts if isinstance(x, Tensor)]:
                elements.check_same_shape(*tensors)
            self.items = list(zip(*columns, strict=True))

    def _scalars(self, part: object) -> list[Value]:
        if isinstance(part, Tensor):
            fill = neutral(self.function, part.dtype) if part.bounds else None
            held = registers.in_registers(part) if fill is None else part.load(fill)
            scalars = [registers.element_at(held, i) for i in range(size(held))]
        else:
            scalars = [typed(as_expr(part))]
        return [x.to(types(self.function, x.dtype)[0]) for x in scalars]

    def combine(self, left: Item, right: Item) -> Item:
        if not self._is_joint:
            return [combine(self.function, left[0], right[0])]
        first = self._nested(left)
        return conformed(self.function(first, self._nested(right)), first)

    def _nested(self, item: Item) -> object:
        scalars = iter(item)
        return TUPLES.map_leaves(self._value, lambda _: next(scalars))

    def result(self, items: list[Item]) -> Data:
        """Return `items` in the form of the operand."""
        scalars: Iterator[Value] = itertools.chain(
            *(zip(*items, strict=True) if self._is_joint else items)
        )

        def rebuilt(part: object) -> Tensor | Value:
            if not isinstance(part, Tensor):
                return next(scalars).to(types(self.function, dtype_of(part))[1])
            result = registers.make_fragment_like(part, types(self.function, part.dtype)[1])
            for i in range(size(part)):
                registers.set_element(result, i, as_expr(next(scalars), result.dtype))
            return result

        result: Data = TUPLES.map_leaves(self._value, rebuilt)
        return result
