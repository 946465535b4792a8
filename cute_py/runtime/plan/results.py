"""What a host function returns, with this call's scalars and arrays in place of traced ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cute_py.dsl import CONTAINERS, Value
from cute_py.ir import Expr
from cute_py.runtime.arrays import as_result
from cute_py.runtime.codegen import Writer
from cute_py.runtime.plan.host_trace import HostBuffer
from cute_py.runtime.plan.steps import described
from cute_py.tensor import DType, Memory, Strided, Tensor

Maker = Callable[[Sequence[object], Sequence[object], Sequence[object]], object]
"""Takes a call's arrays as given and as described, and the scalars that the result holds."""


class Result:
    """A traced return value, as a recipe that each call follows."""

    def __init__(self, traced: object, base_tensors: list[Tensor]) -> None:
        self._is_none = traced is None
        self._expressions: list[Expr] = []
        self._slots = {id(tensor): slot for slot, tensor in enumerate(base_tensors)}
        self._slot = self._slots.get(id(traced))
        self._make = self._maker(traced)

    def code(self, code: Writer, is_inline: bool) -> str:
        """Return the code with which a plan's runner makes it."""
        if self._is_none:
            return "None"
        if is_inline and self._slot is not None:
            return f"arrays[{self._slot}]"
        return f"{code.constant(self._make)}(given, arrays, ({code.listed(self._expressions)}))"

    def _maker(self, traced: object) -> Maker:
        if id(traced) in self._slots:
            slot = self._slots[id(traced)]
            return lambda given, arrays, _: _base_array(given, arrays, slot)
        if isinstance(traced, HostBuffer):
            return lambda given, arrays, _: _memory(described(arrays[traced.slot]), traced.dtype)
        if isinstance(traced, Value):
            position = len(self._expressions)
            self._expressions.append(traced.expr)
            return lambda given, arrays, scalars: scalars[position]
        node = CONTAINERS.flatten_one_level(traced)
        if node is None:
            return lambda given, arrays, scalars: traced
        children, unflatten = node
        makers = [self._maker(child) for child in children]
        return lambda *call: unflatten([make(*call) for make in makers])


def _memory(array: Strided, dtype: DType) -> Memory:
    memory = Memory(array, True)
    return memory if dtype is array.dtype else memory.recast(dtype)


def _base_array(given: Sequence[object], arrays: Sequence[object], slot: int) -> object:
    """Return an argument as it was given, and an allocation as the same kind of array."""
    if slot < len(given):
        return given[slot]
    array = arrays[slot]
    return as_result(array, given[0]) if isinstance(array, Strided) else array
