"""Refusals of the derivatives that `torch.library` would silently drop, or crash on."""

from __future__ import annotations

from typing import Any

import torch
from torch._library.autograd import make_autograd_impl

import cute_py as cute
from cute_py.errors import SourceLine
from cute_py.runtime import Refusal, allow_new_history, refuse_gradient, withhold_gradient
from cute_py.tensor.dlpack import check_untracked, has_tangent, needs_gradient
from cute_py.torch.blame import blames_caller, callers_line

_ADVICE = "Use reverse mode: `.backward()`, `torch.autograd.grad` or `torch.autograd.functional`."


def guard_derivatives(made: torch.library.CustomOpDef) -> None:
    """Put a check before an operator's autograd kernel.

    Only there can tangents still be seen, however the operator is reached.
    """
    name, usual = made._qualname, make_autograd_impl(made._opoverload, made)
    parameters = enumerate(made._opoverload._schema.arguments)
    written = [(i, x.name) for i, x in parameters if x.alias_info and x.alias_info.is_write]

    @blames_caller
    def checked(keyset: Any, *arguments: Any) -> Any:
        for index, key in written:  # Below here, grad mode is off.
            check_untracked(arguments[index], key)
        tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
        if any(map(has_tangent, tensors)):
            raise cute.LaunchError(
                f"{name} has no forward-mode derivative, as jvp and jacfwd need", _ADVICE
            )
        if not (sources := list(filter(needs_gradient, tensors))):
            return usual(keyset, *arguments)
        if torch._C._are_functorch_transforms_active():
            raise cute.LaunchError(f"torch.func cannot differentiate {name}", _ADVICE)
        if made._backward_fn is not None:
            return usual(keyset, *arguments)
        with torch.no_grad():
            result = usual(keyset, *arguments)
        results = result if isinstance(result, tuple) else [] if result is None else [result]
        for target in (*results, *(arguments[index] for index, _ in written)):
            allow_new_history(tensors, target)
            withhold_gradient(target, sources, name, _refusal(name))
        return result

    for key in ("AutogradCPU", "AutogradCUDA", "AutogradMeta"):
        made._lib.impl(made._name, checked, key, with_keyset=True)


def _refusal(name: str) -> Refusal:
    """Return a `Refusal` that is an operator, since `torch.compile` traces `backward` at once."""
    file, number = callers_line() or ("", 0)
    return lambda gradient: _no_gradient(gradient, name, file, number)


def _raise_in_backward(gradient: torch.Tensor, name: str, file: str, number: int) -> torch.Tensor:
    refuse_gradient(name, SourceLine(file, number) if file else None)


_no_gradient = torch.library.custom_op("cute_py::_no_gradient", _raise_in_backward, mutates_args=())
_no_gradient.register_fake(lambda gradient, *_: gradient.new_empty(()))
