"""How every operator, ours or a user's, is registered with torch, and what it refuses."""

from __future__ import annotations

import functools
import os
import sys
import traceback
from collections.abc import Callable, Collection, Sequence
from typing import ParamSpec, TypeVar

import numpy as np
import torch

import cute_py as cute
from cute_py.errors import PACKAGE, SourceLine
from cute_py.runtime import as_tuple
from cute_py.tensor.interop.torch import autograd, private

P = ParamSpec("P")
R = TypeVar("R")

_TORCH = os.path.dirname(torch.__file__) + os.sep
_NOT_THE_USERS = (_TORCH, PACKAGE, "<cute_py", "<frozen", "<eval_with_key>")
_AUTOGRAD_KEYS = ("AutogradCPU", "AutogradCUDA", "AutogradMeta")
_ADVICE = "Use reverse mode: `.backward()`, `torch.autograd.grad` or `torch.autograd.functional`."


def define(
    name: str,
    schema: str,
    real: Callable[..., object],
    fake: Callable[..., object],
    written: Collection[str] = (),
) -> torch.library.CustomOpDef:
    """Return a new operator. `fake` gives its results without their elements."""

    def checked_fake(*arguments: object) -> object:
        _check_one_device(name, names, arguments)
        return fake(*arguments)

    made = torch.library.custom_op(
        name, blames_caller(real), mutates_args=sorted(written), schema=schema
    )
    names = [parameter.name for parameter in private.parameters_of(made)]
    made.register_fake(blames_caller(checked_fake))
    _guard_derivatives(made, name)
    return made


def _check_one_device(name: str, names: Sequence[str], arguments: Sequence[object]) -> None:
    """One meta tensor is enough for torch to run `fake`, whose results would pass for real."""
    pairs = zip(names, arguments, strict=False)
    (first, device), *others = ((key, x.device) for key, x in pairs if isinstance(x, torch.Tensor))
    for key, other in others:
        if other != device:
            raise cute.LaunchError(
                f"{name} takes tensors on one device, but `{first}` is on {device} and `{key}` is "
                f"on {other}",
                "Move them to one. A tensor on the meta device has no elements, so load it first.",
            )


def _guard_derivatives(made: torch.library.CustomOpDef, name: str) -> None:
    """Refuse the derivatives that `torch.library` would silently drop, or crash on."""
    parameters = enumerate(private.parameters_of(made))
    written = [(i, x.name) for i, x in parameters if x.alias_info and x.alias_info.is_write]

    @blames_caller
    def checked(usual: Callable[..., object], *arguments: object) -> object:
        for index, key in written:  # Below here, grad mode is off.
            autograd.check_untracked(arguments[index], key)
        tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
        if any(map(autograd.has_tangent, tensors)):
            raise cute.LaunchError(
                f"{name} has no forward-mode derivative, as jvp and jacfwd need", _ADVICE
            )
        sources = list(filter(autograd.needs_gradient, tensors))
        if sources and private.is_transformed():
            raise cute.LaunchError(f"torch.func cannot differentiate {name}", _ADVICE)
        if not sources or private.has_backward(made):
            return usual(*arguments)
        with torch.no_grad():
            result = usual(*arguments)
        for target in (*as_tuple(result), *(arguments[index] for index, _ in written)):
            autograd.withhold_gradient(target, sources, tensors, name, _refusal(name))
        return result

    private.wrap_autograd_kernel(made, checked, _AUTOGRAD_KEYS)


def _refusal(name: str) -> autograd.GradientRefusal:
    """Return a refusal that is an operator, since `torch.compile` traces `backward` at once."""
    file, number = _callers_line() or ("", 0)
    return lambda gradient: _no_gradient(gradient, name, file, number)


def _raise_in_backward(gradient: torch.Tensor, name: str, file: str, number: int) -> torch.Tensor:
    autograd.refuse_gradient(name, SourceLine(file, number) if file else None)


_no_gradient = torch.library.custom_op("cute_py::_no_gradient", _raise_in_backward, mutates_args=())
_no_gradient.register_fake(lambda gradient, *_: gradient.new_empty(()))


def blames_caller(function: Callable[P, R]) -> Callable[P, R]:
    """Wrap a function that torch will call, so that errors name the user's line, not torch's."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except cute.CuteError as error:
            if error.line and error.line.file.startswith(_TORCH):
                error.line = _callers_line()
                error.args = (error.problem, error.advice, error.line)
            raise

    return wrapped


def _callers_line() -> SourceLine | None:
    """Return the innermost line on the call stack that is neither ours nor torch's."""
    for frame, number in traceback.walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        if not file.startswith(_NOT_THE_USERS) and os.path.basename(file) != "contextlib.py":
            return SourceLine(file, number)
    return None


def is_number(value: object) -> bool:
    """Return whether a schema would take `value` as a float."""
    return isinstance(value, (int, float, np.integer, np.floating, torch.SymInt, torch.SymFloat))


def require_tensors(x: object, *optional: object) -> None:
    """Refuse all but torch tensors, and None for `optional` ones, before a schema would."""
    for value in (x, *(value for value in optional if value is not None)):
        if not isinstance(value, torch.Tensor):
            raise cute.LaunchError(f"an operator takes torch tensors, not a {type(value).__name__}")
