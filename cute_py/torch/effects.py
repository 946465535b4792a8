"""What a call of a jit function would write and return, found by tracing on declared tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import cute_py as cute
from cute_py.runtime import (
    ALIGNMENT,
    Allocation,
    FunctionGuard,
    HostTrace,
    JitFunction,
    Launch,
    ScalarKey,
    Writer,
    defer,
    driver,
    target_on,
    torch_dtype,
)
from cute_py.tensor import CPU, Device
from cute_py.unpatched import real_builtins


class Effects:
    """One traced call on torch tensors, which may be fake and have symbolic extents."""

    def __init__(self, function: JitFunction[..., Any], values: Sequence[Any]) -> None:
        self._values = values
        self._like = next(x for x in values if isinstance(x, torch.Tensor))
        call = defer(function, *map(_declared, values))
        self.bound = call.arguments.bound
        self._arguments, target = call.arguments, target_on(_device(self._like.device))
        self._trace = trace = HostTrace(call.arguments, target.arch, cute.int64, target.sm_count)
        with real_builtins(), trace.activated():
            result = call.arguments.bound.call(call.function, trace.values)
        launches = [step for step in trace.steps if isinstance(step, Launch)]
        slots, names = {x for step in launches for x in step.written_slots}, call.arguments.names
        self.written = {name for slot, name in enumerate(names) if slot in slots}
        """The names of the arguments that a kernel may write."""
        self.is_tuple = isinstance(result, tuple)
        parts = result if self.is_tuple else () if result is None else (result,)
        steps = [step for step in trace.steps if isinstance(step, Allocation)]
        unused = dict(zip(map(id, trace.base_tensors[len(names) :]), steps, strict=True))
        if len(unused.keys() & map(id, parts)) != len(parts):
            raise cute.TraceError(
                f"an operator cannot return {result}",
                "Return nothing, or arrays from cute.empty, each once: no argument or view.",
            )
        self.results = [unused[id(part)] for part in parts]

    def empty_results(self) -> list[torch.Tensor]:
        """Return the results without their elements.

        The trace's host code is run on torch's symbols, so its tests become torch's guards.
        """
        code = Writer()
        code.unpack(self._trace.inputs, "numbers")
        code.unpack(self._trace.addresses, "pointers")
        for condition in self._trace.conditions:
            (_on_constants(condition) if isinstance(condition, FunctionGuard) else condition).write(
                code
            )
        pairs = [f"(({code.listed(x.shape)}), ({code.listed(x.strides)}))" for x in self.results]
        code.lines.append(f"return [{', '.join(pairs)}]")
        layouts = code.function("numbers", "pointers")(self._numbers(), self._arguments.pointers)
        return [
            self._like.new_empty_strided(*layout, dtype=torch_dtype(result.dtype))
            for layout, result in zip(layouts, self.results, strict=True)
        ]

    def _numbers(self) -> list[Any]:
        symbols: list[Any] = []
        for value, key in zip(self._values, self._arguments.keys, strict=False):
            if isinstance(value, torch.Tensor):
                symbols += [*value.shape, *value.stride()]
                for extent, stride in zip(value.shape, value.stride(), strict=True):
                    # The trace knows these of its signature, so torch must guard them.
                    bool((extent if stride == 1 else stride) * value.itemsize % ALIGNMENT == 0)
            elif isinstance(key, ScalarKey):
                symbols.append(value)
        plain = self._arguments.numbers  # with defaults, and other strides for modes of size 1
        pairs = zip(symbols, plain, strict=False)
        return [x if _example(x) == number else number for x, number in pairs] + plain[
            len(symbols) :
        ]


def _on_constants(decision: FunctionGuard) -> FunctionGuard:
    def holds(*numbers: Any) -> bool:
        return decision.holds(*[int(x) if isinstance(x, torch.SymInt) else x for x in numbers])

    return FunctionGuard(holds, decision.exprs)


def _example(value: Any) -> Any:
    """Return the number that a symbol now stands for, without tying it to that."""
    if not isinstance(value, torch.SymInt):
        return value
    if value.node.hint is None:
        raise cute.TraceError(f"the size {value} depends on data, so no call can be traced for it")
    return int(value.node.hint)


def _declared(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return _example(value)
    shape, strides = tuple(map(_example, value.shape)), tuple(map(_example, value.stride()))
    return cute.Tensor(shape, value.dtype, cute.Layout(shape, strides), dynamic=True)


def _device(device: torch.device) -> Device | None:
    if device.type == "cuda" and driver.gpu_count():
        return Device("cuda", device.index or 0)
    return CPU if device.type == "cpu" else None
