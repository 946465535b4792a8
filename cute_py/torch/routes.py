"""The operator that makes a ready kernel's call when torch has to see it."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

import cute_py as cute
from cute_py.tensor import DTypeLike
from cute_py.tensor.interop.torch import set_origin, torch_dtype
from cute_py.torch import gemm, normalization
from cute_py.torch.definition import is_number


def call_operator(
    ready_kernel: Callable[..., object], arguments: dict[str, object]
) -> Tensor | None:
    """Return the result of a ready kernel's operator, or None if that cannot take `arguments`."""
    route = _ROUTES.get(ready_kernel)
    result = route(**arguments) if route else None
    if result is not None:
        set_origin(result, ready_kernel.__name__)
    return result


def _matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    out_dtype: DTypeLike | None,
    tf32: bool,
    **others: object,
) -> Tensor | None:
    if not _are_tensors(a, b) or a.dtype not in gemm.DTYPES or _given(*others.values()):
        return None
    if isinstance(out_dtype, type | str) and out_dtype in (float, int, "float", "int"):
        return None  # The ready kernel refuses these.
    dtype = a.dtype if out_dtype is None else torch_dtype(cute.as_dtype(out_dtype))
    if not dtype.is_floating_point or not (bias is None or _are_tensors(bias) or is_number(bias)):
        return None
    return gemm.fused_matmul(a, b, bias, dtype, bool(tf32) and a.dtype is torch.float32)


def _softmax(x: Tensor, dim: int, **others: object) -> Tensor | None:
    if _given(*others.values()) or not _are_tensors(x):
        return None
    return normalization.softmax(x, dim)


def _layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, **others: object
) -> Tensor | None:
    if _given(*others.values()) or not _are_tensors(x, *_given(weight, bias)):
        return None
    return normalization.layer_norm(x, weight, bias, eps)


def _rms_norm(x: Tensor, weight: Tensor | None, eps: float, **others: object) -> Tensor | None:
    if _given(*others.values()) or not _are_tensors(x, *_given(weight)):
        return None
    return normalization.rms_norm(x, weight, eps)


def _given(*values: object) -> list[object]:
    return [value for value in values if value is not None]


def _are_tensors(*values: object) -> bool:
    return all(isinstance(value, Tensor) for value in values)


_ROUTES: dict[object, Callable[..., Tensor | None]] = {
    cute.matmul: _matmul,
    cute.ops.softmax: _softmax,
    cute.ops.layer_norm: _layer_norm,
    cute.ops.rms_norm: _rms_norm,
}
