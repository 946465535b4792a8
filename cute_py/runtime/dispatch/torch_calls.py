"""Calls that torch observes: for autograd, a tracer, a dispatch mode or a transform.

A ready kernel goes through its operator, which all of those understand. Any other call runs out
of their sight if that loses nothing, and is refused if it would.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from cute_py.errors import LaunchError
from cute_py.runtime.plan.plan import Runner, make_call
from cute_py.runtime.plan.steps import Flows
from cute_py.runtime.signature.arguments import Arguments
from cute_py.runtime.signature.parameters import Parameters
from cute_py.tensor import Strided, Tensor
from cute_py.tensor.interop.torch import private
from cute_py.tensor.interop.torch.adapter import refuse_tracer, special_key
from cute_py.tensor.interop.torch.autograd import (
    check_untracked,
    has_tangent,
    needs_gradient,
    withhold_gradient,
)

if TYPE_CHECKING:
    from torch import Tensor as TorchTensor

HAVE_OPERATORS = ("matmul", "softmax", "layer_norm", "rms_norm")
"""The ready kernels for which it is worth importing `cute_py.torch`, which takes seconds."""


def through_operator(
    ready_kernel: object,
    parameters: Parameters,
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> object:
    """Return the operator's result, if torch must see this call and the operator can make it."""
    tensors = _torch_tensors([*args, *kwargs.values()]).values()
    if not tensors or not (private.is_intercepted() or any(map(_is_observed, tensors))):
        return None
    routes = importlib.import_module("cute_py.torch.routes")  # It is a layer above this one.
    return routes.call_operator(ready_kernel, parameters.bind(args, kwargs).by_name())


def _is_observed(tensor: TorchTensor) -> bool:
    return special_key(tensor) is not None or needs_gradient(tensor) or has_tangent(tensor)


def _torch_tensors(values: Sequence[object]) -> dict[int, TorchTensor]:
    """Return by position the values that are torch tensors, or describe one."""
    if (torch := sys.modules.get("torch")) is None:
        return {}
    owners = [value.owner if isinstance(value, Strided) else value for value in values]
    return {slot: owner for slot, owner in enumerate(owners) if isinstance(owner, torch.Tensor)}


def run_call(runner: Runner, arguments: Arguments, name: str, has_operator: bool = False) -> object:
    """Do `make_call`, and tell autograd of the results of the function `name`."""
    tensors = _torch_tensors(arguments.arrays)
    if not tensors:
        return make_call(runner, arguments)
    observed = None
    if any(map(needs_gradient, tensors.values())) or private.in_forward_mode():
        observed = _Differentiated(arguments, name, has_operator)
    if not private.is_intercepted():
        return make_call(runner, arguments, observed)
    refuse_tracer()
    with private.outside_transforms():
        return make_call(runner, arguments, observed)


class _Differentiated(list[object]):
    """The given arrays of a call in which autograd tracks some, for a plan's runner."""

    def __init__(self, call: Arguments, name: str, has_operator: bool) -> None:
        super().__init__(call.given)
        self._name = name
        self._names = call.names
        self._tensors = _torch_tensors(call.arrays)
        self._advice = _advice_for_foreign_array(call) if has_operator else ""

    def check(self, flows: Flows) -> None:
        """Refuse the call, before anything is written, if autograd could not be told of it."""
        for slot, tensor in self._tensors.items():
            if has_tangent(tensor) and any(slot in sources for sources in flows.values()):
                raise LaunchError(
                    f"`{self._names[slot]}` has a tangent, but {self._name} has no forward-mode "
                    "derivative",
                    "Make the call in a `torch.autograd.Function` that has a `jvp`.",
                )
            if slot in flows:
                check_untracked(tensor, self._names[slot])
                if tensor.is_inference() and self._sources(flows[slot]):
                    raise LaunchError(
                        f"`{self._names[slot]}` was made in inference mode, so it cannot take a "
                        "result that depends on a tensor that requires a gradient",
                        "Make the call under `torch.inference_mode()` or `torch.no_grad()`.",
                    )

    def record(self, flows: Flows, arrays: Sequence[object]) -> None:
        """Tell autograd what was written. `arrays` includes the allocations."""
        tensors = _torch_tensors(arrays)
        # All are found first, since a record makes its tensor require a gradient.
        written = [(tensors[slot], self._sources(flows[slot])) for slot in flows if slot in tensors]
        for target, sources in written:
            if sources:
                withhold_gradient(
                    target, sources, self._tensors.values(), self._name, advice=self._advice
                )

    def _sources(self, slots: set[int]) -> list[TorchTensor]:
        return [x for slot, x in self._tensors.items() if slot in slots and needs_gradient(x)]


def _advice_for_foreign_array(call: Arguments) -> str:
    """Say which array has kept a call from its operator by not being torch's, if one has."""
    for name, array in zip(call.names, call.given, strict=True):
        if not isinstance(array, sys.modules["torch"].Tensor):
            is_view = isinstance(array, Tensor)
            kind = "a cute.Tensor, as from `cute.from_dlpack`" if is_view else "another library's"
            return (
                f"The gradient is only recorded if all arrays are torch tensors, but `{name}` is "
                f"{kind}. Pass a torch tensor."
            )
    return ""
