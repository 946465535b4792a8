"""The operators `cute_py::softmax`, `layer_norm` and `rms_norm`, with their gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.library import CustomOpDef

import cute_py as cute
from cute_py.ops import norm_gradient, refuse_normalized_shape, softmax_gradient
from cute_py.torch.definition import blames_caller, define, is_number, require_tensors


def softmax(x: Tensor, dim: int = -1) -> Tensor:
    """Like `torch.softmax`, by `cute.ops.softmax`.

    >>> x = torch.zeros(2, requires_grad=True)
    >>> softmax(x)[0].backward()
    >>> x.grad
    tensor([ 0.2500, -0.2500])
    """
    require_tensors(x)
    if isinstance(dim, bool) or not isinstance(dim, (int, np.integer, torch.SymInt)):
        raise cute.LaunchError(f"softmax takes an int as `dim`, such as -1, not {dim!r}")
    return _softmax(x, dim)


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Like `torch.nn.functional.layer_norm` over the last dimension.

    >>> x = torch.tensor([1.0, 7.0])
    >>> layer_norm(x), rms_norm(x)
    (tensor([-1.0000,  1.0000]), tensor([0.2000, 1.4000]))
    """
    _check_norm("layer_norm", x, weight, bias, eps)
    return _layer_norm(x, weight, bias, eps)


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float | None = 1e-6) -> Tensor:
    """Like `torch.nn.functional.rms_norm` over the last dimension. See `layer_norm`."""
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    _check_norm("rms_norm", x, weight, None, eps)
    return _rms_norm(x, weight, eps)


def _check_norm(
    name: str, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: object
) -> None:
    """Refuse what torch would, in words of its own, for not matching the operator's schema."""
    refuse_normalized_shape(name, weight)
    require_tensors(x, weight, bias)
    if not is_number(eps):
        raise cute.LaunchError(f"{name} takes a number as `eps`, not {eps!r}")


def _empty_result(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def _forward(name: str, schema: str, function: Callable[..., object]) -> CustomOpDef:
    def run(x: Tensor, *others: object) -> object:
        return function(x, *others, out=_empty_result(x))

    return define(f"cute_py::{name}", schema, run, _empty_result)


def _run_softmax_gradient(y: Tensor, gradient: Tensor, dim: int) -> Tensor:
    out = _empty_result(y)
    if y.numel():
        softmax_gradient(y, gradient, dim % max(y.ndim, 1), out)
    return out


def _empty_norm_gradient(x: Tensor, *others: object) -> tuple[Tensor, Tensor]:
    """Return room for the gradient of x, and for those of the weight and the bias if wanted."""
    return _empty_result(x), x.new_empty((2 if others[-1] else 0, x.shape[-1]), dtype=torch.float32)


def _run_norm_gradient(
    x: Tensor, gradient: Tensor, weight: Tensor | None, eps: float, centres: bool, has_sums: bool
) -> tuple[Tensor, Tensor]:
    out, sums = _empty_norm_gradient(x, has_sums)
    if not x.numel():
        return out, sums.zero_()
    norm_gradient(x, gradient, weight, eps, centres, out, sums if has_sums else None)
    return out, sums


_softmax = _forward("softmax", "(Tensor x, int dim) -> Tensor", cute.ops.softmax)
_layer_norm = _forward(
    "layer_norm",
    "(Tensor x, Tensor? weight, Tensor? bias, float eps) -> Tensor",
    cute.ops.layer_norm,
)
_rms_norm = _forward(
    "rms_norm", "(Tensor x, Tensor? weight, float eps) -> Tensor", cute.ops.rms_norm
)
_softmax_gradient = define(
    "cute_py::_softmax_gradient",
    "(Tensor y, Tensor gradient, int dim) -> Tensor",
    _run_softmax_gradient,
    _empty_result,
)
_norm_gradient = define(
    "cute_py::_norm_gradient",
    "(Tensor x, Tensor gradient, Tensor? weight, float eps, bool centres, bool has_sums)"
    " -> (Tensor, Tensor)",
    _run_norm_gradient,
    _empty_norm_gradient,
)


def _save_result(ctx: FunctionCtx, inputs: Sequence[Tensor], output: Tensor) -> None:
    ctx.dim = inputs[1]
    ctx.save_for_backward(output)


def _softmax_backward(ctx: FunctionCtx, gradient: Tensor) -> tuple[Tensor, None]:
    return _softmax_gradient(*ctx.saved_tensors, gradient, ctx.dim), None


def _save_operands(ctx: FunctionCtx, inputs: Sequence[Tensor], output: Tensor) -> None:
    # The mean and the variance are found again, in the pass that reads x anyway.
    x, *weights, ctx.eps = inputs
    ctx.dtypes = [None if tensor is None else tensor.dtype for tensor in weights]
    ctx.save_for_backward(x, weights[0])


def _norm_backward(ctx: FunctionCtx, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    centres = len(ctx.dtypes) == 2  # Only layer_norm has a bias.
    needed = ctx.needs_input_grad[1 : 1 + len(ctx.dtypes)]
    grad_x, sums = _norm_gradient(x, gradient, weight, ctx.eps, centres, any(needed))
    rest = (
        sums.narrow(0, i, 1).flatten().to(dtype) if needed[i] else None  # DTensor may lack `select`
        for i, dtype in enumerate(ctx.dtypes)
    )
    return grad_x, *rest, None


@blames_caller
def _refuse_second(ctx: FunctionCtx, *_: object) -> None:
    raise cute.LaunchError(
        "softmax and the norms of cute_py.torch have no second derivative",
        "Use torch's own where you differentiate a gradient.",
    )


_softmax.register_autograd(_softmax_backward, setup_context=_save_result)
_layer_norm.register_autograd(_norm_backward, setup_context=_save_operands)
_rms_norm.register_autograd(_norm_backward, setup_context=_save_operands)
_softmax_gradient.register_autograd(_refuse_second)
_norm_gradient.register_autograd(_refuse_second)
