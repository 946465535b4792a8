"""`operator`: a `torch.library` operator from a jit function."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

import cute_py as cute
from cute_py.runtime import (
    Arguments,
    DeferredCall,
    DispatchCache,
    JitFunction,
    Plan,
    defer,
    flows_of,
)
from cute_py.torch.blame import blames_caller
from cute_py.torch.definition import define
from cute_py.torch.effects import Effects

_SCHEMA_TYPES = {
    bool: "bool",
    int: "SymInt",
    float: "float",
    str: "str",
    torch.dtype: "ScalarType",
    type(None): "Tensor?",
}


def operator(
    name: str, function: Any, /, *examples: Any, backward: Callable[..., Any] | None = None
) -> Any:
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
    function = function.__call__ if isinstance(function, cute.Gemm) else function
    _check(name, function, examples)
    first = Effects(function, examples)
    names = first.bound.names[: len(examples)]
    written, count, is_tuple = first.written, len(first.results), first.is_tuple
    if not written and not count:
        raise cute.TraceError(f"{name} would neither write nor return anything")
    if written and backward:
        raise cute.TraceError(
            f"{name} writes `{min(written)}`, so torch allows it no gradient",
            "Return a new array from cute.empty instead.",
        )
    is_tuple &= count > 1  # A schema has no tuple of one.

    def as_result(tensors: Sequence[Any]) -> Any:
        if len(tensors) != count:
            raise cute.LaunchError(f"{name} returns {len(tensors)} tensors here, not {count}")
        return tuple(tensors) if is_tuple else tensors[0] if count else None

    def check_writes(found: Collection[str]) -> None:
        if undeclared := set(found) - written:
            raise cute.LaunchError(
                f"{name} writes `{min(undeclared)}` in this call, but did not for its examples",
                "Give examples for which it writes all that it ever does.",
            )

    checked = _WriteChecked(function, check_writes)

    def real(*arguments: Any) -> Any:
        result = checked(*arguments)
        return as_result(result if isinstance(result, tuple) else [result] * (result is not None))

    def fake(*arguments: Any) -> Any:
        effects = Effects(function, arguments)
        check_writes(effects.written)
        return as_result(effects.empty_results())

    spelled = _schema_names(names)
    listed = [
        f"{_schema_type(value, is_static, index if key in written else None)} {spelled[key]}"
        for index, (key, value, is_static) in enumerate(
            zip(names, examples, first.bound.static, strict=False)
        )
    ]
    schema = f"({', '.join(listed)}) -> ({', '.join(['Tensor'] * count)})"
    made = define(name, schema, real, fake, [spelled[key] for key in written])
    if renamed := {key: new for key, new in spelled.items() if new != key}:
        made.__class__, made.renamed = _Renamed, renamed
    if backward is not None:
        made.register_autograd(_with_saved(backward, name, names), setup_context=_save)
    return made


class _WriteChecked(JitFunction[..., Any]):
    """A jit function that gives `check` the names of what each new trace writes, before it runs."""

    def __init__(
        self, function: JitFunction[..., Any], check: Callable[[Collection[str]], None]
    ) -> None:
        super().__init__(function._traceable.function)
        self._inner, self._check = function, check
        self._parameters = function._parameters  # A tuned function has fewer than it declares.
        self._dispatch_cache = DispatchCache(self._call, self._parameters.values)

    def _defer(self, /, *args: Any, **kwargs: Any) -> DeferredCall:
        return defer(self._inner, *args, **kwargs)

    def _plan(self, host_function: Callable[..., Any], arguments: Arguments) -> Plan:
        plan = super()._plan(host_function, arguments)
        written = flows_of(plan.launches)
        self._check([name for slot, name in enumerate(arguments.names) if slot in written])
        return plan


class _Renamed(torch.library.CustomOpDef):  # type: ignore[misc]
    """An operator that takes keywords by the function's names, some of which its schema lacks."""

    renamed: dict[str, str]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._opoverload(*args, **{self.renamed.get(k, k): x for k, x in kwargs.items()})


def _check(name: Any, function: Any, examples: Sequence[Any]) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"(?a)[^\W\d]\w*::[^\W\d]\w*", name):
        raise cute.TraceError(f'an operator has a name like "mine::scale", not {name!r}')
    if not isinstance(function, JitFunction):
        raise cute.TraceError(f"an operator is made from a @cute.jit function, not {function!r}")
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


def _schema_type(example: Any, is_static: bool, alias: int | None) -> str:
    if isinstance(example, torch.Tensor):
        return "Tensor" if alias is None else f"Tensor(a{alias}!)"
    return "int" if is_static and type(example) is int else _SCHEMA_TYPES[type(example)]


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
    if not name.isascii() or name.startswith("_") or name in ("self", "self_"):
        return False
    try:
        torch._C.parse_schema(f"f(Tensor {name}) -> ()")
    except RuntimeError:  # a keyword of TorchScript
        return False
    return True


def _save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    values = [*inputs, *(output if isinstance(output, tuple) else [output])]
    ctx.others = {i: x for i, x in enumerate(values) if not isinstance(x, torch.Tensor)}
    ctx.save_for_backward(*[None if i in ctx.others else x for i, x in enumerate(values)])


def _with_saved(backward: Callable[..., Any], name: str, names: Sequence[str]) -> Any:
    arity = len(names)

    @blames_caller
    def differentiate(ctx: Any, *gradients: Any) -> Any:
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
