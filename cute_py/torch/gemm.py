"""The operators `cute_py::matmul` and `cute_py::linear`, with their gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

import cute_py as cute
from cute_py.torch.definition import define, require_tensors

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Like `torch.matmul`, by `cute.matmul`. See `linear` for an example."""
    return _matmul(_autocast(a), _autocast(b))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Like `torch.nn.functional.linear`, with the bias added in the same kernel.

    >>> x, weight = torch.tensor([[1.0, 2.0]]), torch.ones(1, 2)
    >>> linear(x, weight, torch.ones(1)).item(), matmul(x, weight.T).item()
    (4.0, 3.0)
    """
    return _linear(_autocast(x), _autocast(weight), None if bias is None else _autocast(bias))


def fused_matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | float | None,
    dtype: torch.dtype,
    tf32: bool,
    batch_invariant: bool,
) -> Tensor:
    """Do `cute.matmul` with these arguments, by `matmul` or `linear` if one has them all."""
    if dtype is a.dtype and not (tf32 or batch_invariant):  # DTensor has rules for these two.
        if bias is None:
            return _matmul(a, b)
        is_row = isinstance(bias, Tensor) and (bias.shape, bias.dtype) == (b.shape[1:], dtype)
        if is_row and a.ndim <= 2 and b.ndim == 2:
            return _linear(a, b.mT, bias)
    if bias is not None and not isinstance(bias, Tensor):
        bias = a.new_full((), bias, dtype=torch.promote_types(a.dtype, torch.float32))
    return _fused(a, b, bias, dtype, tf32, batch_invariant)


def _autocast(tensor: Tensor) -> Tensor:
    """Return an operand in the type that torch's own products would now take it in."""
    require_tensors(tensor)
    kind = tensor.device.type
    if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind) and tensor.dtype in DTYPES[:3]:
        return tensor.to(torch.get_autocast_dtype(kind))
    return tensor


def _empty_product(
    a: Tensor, b: Tensor, bias: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """Check the operands, whose extents may be symbols, and allocate the result."""
    operands = [a, b] if bias is None else [a, b, bias]
    if a.dtype not in DTYPES or any((x.dtype, x.device) != (a.dtype, a.device) for x in operands):
        found = " and ".join(f"{x.dtype} on {x.device}" for x in operands)
        raise cute.LaunchError(
            f"the operands must be floats of one type on one device, but are {found}",
            "Convert them. For 8-bit types, call cute.matmul.",
        )
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(2, b.ndim)]:
        raise cute.LaunchError(f"cannot multiply {tuple(a.shape)} by {tuple(b.shape)}")
    try:
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if b.ndim > 2 else a.shape[:-2]
    except RuntimeError:
        raise cute.LaunchError(
            f"the batches of {tuple(a.shape)} and {tuple(b.shape)} do not broadcast"
        ) from None
    return a.new_empty((*batch, *a.shape[-2:-1], *b.shape[1:][-1:]), dtype=dtype)


def _product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    out = _empty_product(a, b, bias)
    if a.ndim > 2 and b.ndim == 2 and a.is_contiguous():  # One tall product fills its tiles.
        cute.matmul(a.flatten(0, -2), b, out.flatten(0, -2), bias=bias)
        return out
    return cute.matmul(a, b, out, bias=bias)


def _transposed(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        found = f"{tuple(weight.shape)} and {None if bias is None else tuple(bias.shape)}"
        raise cute.LaunchError(f"linear takes a weight (N, K) and a bias (N,), not {found}")
    if x.ndim and x.shape[-1] != weight.shape[1]:
        found = f"{tuple(x.shape)} and {tuple(weight.shape)}"
        raise cute.LaunchError(f"linear takes `x` (..., K) and a weight (N, K), not {found}")
    return weight.mT


def _run_fused(
    a: Tensor, b: Tensor, bias: Tensor | None, dtype: torch.dtype, tf32: bool, batch_invariant: bool
) -> Tensor:
    out = _empty_product(a, b, dtype=dtype)
    return cute.matmul(
        a, b, out, bias=bias, out_dtype=dtype, tf32=tf32, batch_invariant=batch_invariant
    )


_matmul = define("cute_py::matmul", "(Tensor a, Tensor b) -> Tensor", _product, _empty_product)
_linear = define(
    "cute_py::linear",
    "(Tensor x, Tensor weight, Tensor? bias) -> Tensor",
    lambda x, weight, bias: _product(x, _transposed(x, weight, bias), bias),
    lambda x, weight, bias: _empty_product(x, _transposed(x, weight, bias), bias),
)
_fused = define(
    "cute_py::_fused_matmul",
    "(Tensor a, Tensor b, Tensor? bias, ScalarType dtype, bool tf32, bool batch_invariant)"
    " -> Tensor",
    _run_fused,
    lambda a, b, bias, dtype, *options: _empty_product(a, b, dtype=dtype),
)


def _save_operands(ctx: FunctionCtx, inputs: Sequence[Tensor], output: Tensor) -> None:
    # Each operand is only needed for the other's gradient.
    a, b = inputs[:2]
    ctx.shapes = a.shape, b.shape
    ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None)


def _matmul_backward(
    ctx: FunctionCtx, gradient: Tensor, multiply: Callable[[Tensor, Tensor], Tensor] = _matmul
) -> tuple[Tensor | None, ...]:
    a, b = ctx.saved_tensors
    a_shape, b_shape = ctx.shapes
    if len(b_shape) == 1:
        gradient = gradient.unsqueeze(-1)
    if len(a_shape) == 1:
        gradient = gradient.unsqueeze(-2)
    grad_a = grad_b = None
    if ctx.needs_input_grad[0]:
        grad_a = multiply(gradient, b.mT if b.ndim > 1 else b.unsqueeze(0)).sum_to_size(a_shape)
    if ctx.needs_input_grad[1]:
        if len(b_shape) > 2:
            grad_b = multiply(torch.atleast_2d(a).mT, gradient).sum_to_size(b_shape)
        else:  # The product itself sums over the batch, in its wider accumulator.
            grad_b = multiply(_rows(a).mT, _rows(gradient)).reshape(b_shape)
    return grad_a, grad_b


def _linear_backward(ctx: FunctionCtx, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    needed = ctx.needs_input_grad
    return (
        _matmul(gradient, weight) if needed[0] else None,
        _matmul(_rows(gradient).mT, _rows(x)) if needed[1] else None,
        _rows(gradient).sum(0) if needed[2] else None,
    )


def _save_fused(ctx: FunctionCtx, inputs: Sequence[Tensor], output: Tensor) -> None:
    a, _, bias, _, *ctx.options = inputs
    ctx.dtype = a.dtype
    ctx.bias = None if bias is None else (bias.shape, bias.dtype)
    _save_operands(ctx, inputs, output)


def _fused_backward(ctx: FunctionCtx, gradient: Tensor) -> tuple[Tensor | None, ...]:
    def multiply(a: Tensor, b: Tensor) -> Tensor:
        return fused_matmul(a, b, None, ctx.dtype, *ctx.options)

    grad_bias = None
    if ctx.needs_input_grad[2]:
        shape, dtype = ctx.bias
        wide = torch.float64 if torch.float64 in (dtype, gradient.dtype) else torch.float32
        grad_bias = gradient.to(wide).sum_to_size(shape).to(dtype)
    return *_matmul_backward(ctx, gradient.to(ctx.dtype), multiply), grad_bias, None, None, None


def _rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2) if tensor.ndim > 1 else tensor.unsqueeze(0)


_matmul.register_autograd(_matmul_backward, setup_context=_save_operands)
_linear.register_autograd(_linear_backward, setup_context=_save_operands)
_fused.register_autograd(_fused_backward, setup_context=_save_fused)
