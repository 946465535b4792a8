"""The operands of a collective, taken apart into the items that combine independently."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from cute_py.dsl.combining import map_item
from cute_py.dsl.memory import elements, registers
from cute_py.dsl.values import Value, as_expr, dtype_of, typed
from cute_py.errors import TraceError
from cute_py.layout import size
from cute_py.tensor import KNOWN, Function, Tensor, neutral, types


class Operands:
    """A scalar, a tensor or a tuple of those, as `items`.

    For a known operation each scalar is an item. The user's function sees a tuple whole, so there
    an item is a tuple, with one element of each tensor.
    """

    def __init__(self, value: Any, function: Function) -> None:
        self._value, self._function = value, function
        parts = _parts(value)
        columns = [self._scalars(part) for part in parts]
        self._joint = function not in KNOWN and isinstance(value, tuple)
        if not self._joint:
            self.items: list[Any] = [scalar for column in columns for scalar in column]
            return
        if len({len(column) for column in columns}) != 1:
            raise TraceError(
                "a function reduces a tuple of scalars or of tensors of one size, "
                f"but the sizes are {[len(column) for column in columns]}"
            )
        if tensors := [x for x in parts if isinstance(x, Tensor)]:
            elements.check_same_shape(*tensors)
        self.items = [_shaped_like(value, iter(row)) for row in zip(*columns, strict=True)]

    def _scalars(self, part: Any) -> list[Value]:
        if isinstance(part, Tensor):
            fill = neutral(self._function, part.dtype) if part.bounds else None
            held = registers.in_registers(part) if fill is None else part.load(fill)
            scalars = [registers.element_at(held, i) for i in range(size(held))]
        else:
            scalars = [typed(as_expr(part))]
        return [x.to(types(self._function, x.dtype)[0]) for x in scalars]

    def rebuild(self, items: list[Any]) -> Any:
        """Return `items` in the form of the original value."""
        if self._joint:
            items = [x for column in zip(*map(_parts, items), strict=True) for x in column]
        scalars = iter(items)

        def rebuilt(part: Any) -> Any:
            dtype = part.dtype if isinstance(part, Tensor) else dtype_of(part)
            dtype = types(self._function, dtype)[1]
            if not isinstance(part, Tensor):
                return next(scalars).to(dtype)
            result = registers.make_fragment_like(part, dtype)
            for i in range(size(part)):
                registers.set_element(result, i, as_expr(next(scalars), dtype))
            return result

        return map_item(rebuilt, self._value)


def _parts(value: Any) -> list[Any]:
    return [x for part in value for x in _parts(part)] if isinstance(value, tuple) else [value]


def _shaped_like(value: Any, scalars: Iterator[Value]) -> Any:
    return map_item(lambda _: next(scalars), value)
