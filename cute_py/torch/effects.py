"""The fake implementation of an operator: a jit function traced on tensors without elements."""

from __future__ import annotations

from collections.abc import Sequence

import torch

import cute_py as cute
from cute_py.hardware import VECTOR_BYTES
from cute_py.runtime import AbstractCall, JitFunction
from cute_py.tensor import CPU, Device
from cute_py.tensor.interop.torch import private, torch_dtype


def abstract_call(function: JitFunction[..., object], values: Sequence[object]) -> AbstractCall:
    """Trace a call on torch tensors, which may be fake and have symbolic extents."""
    device = _first_tensor(values).device
    devices = {"cpu": CPU, "cuda": Device("cuda", device.index or 0)}
    return AbstractCall(function, list(map(_declared, values)), devices.get(device.type))


def empty_results(call: AbstractCall, values: Sequence[object]) -> list[torch.Tensor]:
    """Return the results of `abstract_call` on these values, without their elements."""
    layouts = call.result_layouts(_symbols(call, values), _guarded_value)
    return [
        _first_tensor(values).new_empty_strided(*layout, dtype=torch_dtype(dtype))
        for layout, dtype in zip(layouts, call.result_dtypes, strict=True)
    ]


def _first_tensor(values: Sequence[object]) -> torch.Tensor:
    return next(x for x in values if isinstance(x, torch.Tensor))


def _symbols(call: AbstractCall, values: Sequence[object]) -> list[object]:
    """Return the call's scalar arguments, as torch's symbols where it has them."""
    symbols = []
    for value, is_scalar in zip(values, call.is_scalar, strict=False):
        if isinstance(value, torch.Tensor):
            symbols += [*value.shape, *value.stride()]
            _guard_alignment(value)
        elif is_scalar:
            symbols.append(value)
    scalars = list(call.scalars)  # with defaults, and other strides for modes of size 1
    for position, symbol in enumerate(symbols):
        if _hint(symbol) == scalars[position]:
            scalars[position] = symbol
    return scalars


def _guard_alignment(tensor: torch.Tensor) -> None:
    """Make torch guard what the trace knows from its signature. `bool` of a symbol does that."""
    for extent, stride in zip(tensor.shape, tensor.stride(), strict=True):
        bool((extent if stride == 1 else stride) * tensor.itemsize % VECTOR_BYTES == 0)


def _guarded_value(value: object) -> object:
    return int(value) if isinstance(value, torch.SymInt) else value


def _hint(size: torch.SymInt) -> int:
    """Return the number that a symbol now stands for, without a guard. Other values pass."""
    if not isinstance(size, torch.SymInt):
        return size
    if (hint := private.size_hint(size)) is None:
        raise cute.TraceError(f"the size {size} depends on data, so no call can be traced for it")
    return int(hint)


def _declared(value: object) -> object:
    if not isinstance(value, torch.Tensor):
        return _hint(value)
    shape = tuple(map(_hint, value.shape))
    layout = cute.Layout(shape, tuple(map(_hint, value.stride())))
    return cute.Tensor(shape, value.dtype, layout, dynamic=True)
