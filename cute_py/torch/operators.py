"""`operator`: a `torch.library` operator from a jit function."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.autograd.function import FunctionCtx

import cute_py as cute
from cute_py.hardware import VECTOR_BYTES
from cute_py.runtime import AbstractCall, JitFunction, as_tuple, with_write_check
from cute_py.tensor import CPU, Device
from cute_py.tensor.interop.torch import private
from cute_py.tensor.interop.torch.adapter import torch_dtype
from cute_py.torch.definition import blames_caller, define

_SCHEMA_TYPES = {
    bool: "bool",
    int: "SymInt",
    float: "float",
    str: "str",
    torch.dtype: "ScalarType",
    type(None): "Tensor?",
}


def operator(
    name: str, function: object, /, *examples: object, backward: Callable[..., object] | None = None
) -> torch.library.CustomOpDef:
    """Register a jit function or `Gemm` as an operator like "mine::scale", and return it.

    It takes arguments of the kinds in `examples`, where tensors may be on the "meta" device, and
    None stands for an optional tensor. They are traced, to see which ones it writes.

    `backward(gradient, result, *arguments)` returns a gradient or None for each argument. For a
    function that returns a tuple, `gradient` and `result` are tuples.

    >>> @cute.jit
    ... def square(x):
    ...     return cute.ops.elementwise(lambda v: v * v, x)
    >>> example = torch.empty(8, device="meta")
    >>> squared = operator("docs::square", square, example, backward=lambda g, _, x: 2 * x * g)
    >>> x = torch.tensor([3.0], requires_grad=True)
    >>> squared(x).backward()
    >>> x.grad
    tensor([6.])
    """
    jitted = function.__call__ if isinstance(function, cute.Gemm) else function
    if not isinstance(jitted, JitFunction):
        raise cute.TraceError(f"an operator is made from a @cute.jit function, not {function!r}")
    _check(name, examples)
    first = _abstract_call(jitted, examples)
    names = first.bound.names[: len(examples)]
    written = first.written
    count = len(first.results)
    if not written and not count:
        raise cute.TraceError(f"{name} would neither write nor return anything")
    if written and backward:
        raise cute.TraceError(
            f"{name} writes `{min(written)}`, so torch allows it no gradient",
            "Return a new array from cute.empty instead.",
        )

    def as_result(tensors: Sequence[torch.Tensor]) -> object:
        if len(tensors) != count:
            raise cute.LaunchError(f"{name} returns {len(tensors)} tensors here, not {count}")
        if count > 1:  # A schema has no tuple of one.
            return tuple(tensors)
        return tensors[0] if count else None

    def check_writes(found: Collection[str]) -> None:
        if undeclared := set(found) - written:
            raise cute.LaunchError(
                f"{name} writes `{min(undeclared)}` in this call, but did not for its examples",
                "Give examples for which it writes all that it ever does.",
            )

    checked = with_write_check(jitted, check_writes)

    def real(*arguments: object) -> object:
        return as_result(as_tuple(checked(*arguments)))

    def fake(*arguments: object) -> object:
        call = _abstract_call(jitted, arguments)
        check_writes(call.written)
        return as_result(_empty_results(call, arguments))

    spelled = _schema_names(names)
    listed = [f"{_schema_type(first, i, x)} {spelled[names[i]]}" for i, x in enumerate(examples)]
    schema = f"({', '.join(listed)}) -> ({', '.join(['Tensor'] * count)})"
    made = define(name, schema, real, fake, [spelled[key] for key in written])
    if renamed := {key: new for key, new in spelled.items() if new != key}:
        made.__class__ = _Renamed
        made.renamed = renamed
        made.overload = private.overload_of(made)
    if backward is not None:
        made.register_autograd(_with_saved(backward, name, names), setup_context=_save)
    return made


class _Renamed(torch.library.CustomOpDef):  # type: ignore[misc]
    """An operator that takes keywords by the function's names, some of which its schema lacks."""

    renamed: dict[str, str]
    overload: Callable[..., object]

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self.overload(*args, **{self.renamed.get(k, k): x for k, x in kwargs.items()})


def _check(name: object, examples: Sequence[object]) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"(?a)[^\W\d]\w*::[^\W\d]\w*", name):
        raise cute.TraceError(f'an operator has a name like "mine::scale", not {name!r}')
    for value in examples:
        if not isinstance(value, torch.Tensor) and type(value) not in _SCHEMA_TYPES:
            raise cute.TraceError(
                f"an operator cannot take a {type(value).__name__}",
                "It takes torch tensors, numbers, strings and torch dtypes. Fix anything else "
                "in a jit function that calls this one.",
            )
    if not any(isinstance(value, torch.Tensor) for value in examples):
        raise cute.TraceError(
            f"{name} needs examples of its arguments, with a torch tensor among them",
            'One without memory will do: `torch.empty(64, device="meta")`.',
        )


def _schema_type(call: AbstractCall, index: int, example: object) -> str:
    if isinstance(example, torch.Tensor):
        return f"Tensor(a{index}!)" if call.bound.names[index] in call.written else "Tensor"
    is_static_int = call.bound.static[index] and type(example) is int
    return "int" if is_static_int else _SCHEMA_TYPES[type(example)]


def _schema_names(names: Sequence[str]) -> dict[str, str]:
    """Return each parameter's name in the schema, which is its own if torch can parse that."""
    spelled = {}
    for index, name in enumerate(names):
        new = name
        while not _is_schema_name(new) or (new != name and new in names):
            new = f"argument{index}" if new == name else f"{new}_"
        spelled[name] = new
    return spelled


def _is_schema_name(name: str) -> bool:
    # `torch.compile` has uses of its own for `self` and for names like `_all_bases`.
    is_reserved = name.startswith("_") or name in ("self", "self_")
    return name.isascii() and not is_reserved and private.is_schema_word(name)


def _save(ctx: FunctionCtx, inputs: Sequence[object], output: object) -> None:
    values = [*inputs, *as_tuple(output)]
    ctx.others = {i: x for i, x in enumerate(values) if not isinstance(x, torch.Tensor)}
    ctx.save_for_backward(*[None if i in ctx.others else x for i, x in enumerate(values)])


def _with_saved(
    backward: Callable[..., object], name: str, names: Sequence[str]
) -> Callable[..., object]:
    arity = len(names)

    @blames_caller
    def differentiate(ctx: FunctionCtx, *gradients: torch.Tensor) -> object:
        values = [ctx.others.get(i, x) for i, x in enumerate(ctx.saved_tensors)]
        if len(gradients) == 1:
            found = backward(gradients[0], values[arity], *values[:arity])
        else:
            found = backward(gradients, tuple(values[arity:]), *values[:arity])
        found = tuple(found) if isinstance(found, tuple | list) else (found,)
        if len(found) != arity:
            raise cute.LaunchError(
                f"the `backward` of {name} returns {len(found)} values for {arity} arguments",
                f"Return a gradient or None for each of {', '.join(names)}.",
            )
        return found

    return differentiate


def _abstract_call(function: JitFunction[..., object], values: Sequence[object]) -> AbstractCall:
    """Trace a call on torch tensors, which may be fake and have symbolic extents."""
    device = _first_tensor(values).device
    devices = {"cpu": CPU, "cuda": Device("cuda", device.index or 0)}
    return AbstractCall(function, list(map(_declared, values)), devices.get(device.type))


def _first_tensor(values: Sequence[object]) -> torch.Tensor:
    return next(x for x in values if isinstance(x, torch.Tensor))


def _empty_results(call: AbstractCall, values: Sequence[object]) -> list[torch.Tensor]:
    """Return the results of `_abstract_call` on these values, without their elements."""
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
    layouts = call.result_layouts(scalars, lambda x: int(x) if isinstance(x, torch.SymInt) else x)
    return [
        _first_tensor(values).new_empty_strided(*layout, dtype=torch_dtype(result.dtype))
        for layout, result in zip(layouts, call.results, strict=True)
    ]


def _guard_alignment(tensor: torch.Tensor) -> None:
    """Make torch guard what the trace knows from its signature. `bool` of a symbol does that."""
    for extent, stride in zip(tensor.shape, tensor.stride(), strict=True):
        bool((extent if stride == 1 else stride) * tensor.itemsize % VECTOR_BYTES == 0)


def _hint(size: object) -> Any:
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
