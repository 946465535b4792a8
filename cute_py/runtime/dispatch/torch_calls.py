"""Calls that torch is following: for autograd, a tracer, a dispatch mode or a transform.

A ready kernel goes through its operator, which all of those understand. Any other call runs out
of their sight if that loses nothing, and is refused if it would.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

from cute_py.runtime.dispatch.torch_guards import is_intercepted
from cute_py.runtime.plan.plan import Runner, make_call
from cute_py.runtime.plan.writes import Differentiated
from cute_py.runtime.signature.arguments import Arguments
from cute_py.runtime.signature.parameters import Parameters
from cute_py.tensor.dlpack import (
    belongs_to,
    has_tangent,
    needs_gradient,
    refuse_tracer,
    special_key,
)

HAVE_OPERATORS = ("matmul", "softmax", "layer_norm", "rms_norm")
"""The ready kernels for which it is worth importing `cute_py.torch`, which takes seconds."""


def has_operator(function: Callable[..., Any]) -> bool:
    """Return whether the Python function is that of a ready kernel with an operator."""
    return str(function.__module__).startswith("cute_py.ops.") and (
        function.__name__ in HAVE_OPERATORS
    )


def through_operator(
    ready_kernel: object, parameters: Parameters, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Return the operator's result, if torch must see this call and the operator can make it."""
    tensors = [value for value in (*args, *kwargs.values()) if belongs_to(value, "torch")]
    if not tensors or not (is_intercepted() or any(map(_is_followed, tensors))):
        return None
    bound = parameters.bind(args, kwargs)
    routes = importlib.import_module("cute_py.torch.routes")  # It is a layer above this one.
    return routes.call_operator(ready_kernel, dict(zip(bound.names, bound.values, strict=True)))


def _is_followed(tensor: Any) -> bool:
    return special_key(tensor) is not None or needs_gradient(tensor) or has_tangent(tensor)


def run_call(runner: Runner, arguments: Arguments, name: str, with_operator: bool = False) -> Any:
    """Do `make_call`, and tell autograd of the results of the function `name`."""
    torch = sys.modules.get("torch")
    tensors = torch and [x.owner for x in arguments.arrays if isinstance(x.owner, torch.Tensor)]
    if not torch or not tensors:
        return make_call(runner, arguments)
    if any(map(needs_gradient, tensors)) or torch.autograd.forward_ad._current_level >= 0:
        arguments.given = Differentiated(arguments, name, with_operator)
    if not is_intercepted():
        return make_call(runner, arguments)
    refuse_tracer()
    # A mode or a transform would wrap the allocations, which then have no memory.
    with (
        torch._C._DisableTorchDispatch(),
        torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack(),
    ):
        return make_call(runner, arguments)
