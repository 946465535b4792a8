"""The operator that makes a ready kernel's call when torch has to see it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

import cute_py as cute
from cute_py.runtime import torch_dtype
from cute_py.tensor import as_dtype
from cute_py.tensor.dlpack import set_origin
from cute_py.torch import products, rows
from cute_py.torch.arguments import is_number


def call_operator(ready_kernel: Any, arguments: dict[str, Any]) -> torch.Tensor | None:
    """Return the result of a ready kernel's operator, or None if that cannot take `arguments`."""
    route = _ROUTES.get(ready_kernel)
    result = route(**arguments) if route else None
    if result is not None:
        set_origin(result, ready_kernel.__name__)
    return result


def _matmul(a: Any, b: Any, bias: Any, out_dtype: Any, tf32: Any, **others: Any) -> Any:
    if not _are_tensors(a, b) or a.dtype not in products.DTYPES or _given(*others.values()):
        return None
    if isinstance(out_dtype, type | str) and out_dtype in (float, int, "float", "int"):
        return None  # The ready kernel refuses these.
    dtype = a.dtype if out_dtype is None else torch_dtype(as_dtype(out_dtype))
    if not dtype.is_floating_point or not (bias is None or _are_tensors(bias) or is_number(bias)):
        return None
    return products.fused_matmul(a, b, bias, dtype, bool(tf32) and a.dtype is torch.float32)


def _softmax(x: Any, dim: Any, **others: Any) -> Any:
    return rows.softmax(x, dim) if _are_tensors(x) and not _given(*others.values()) else None


def _layer_norm(x: Any, weight: Any, bias: Any, eps: Any, **others: Any) -> Any:
    if _given(*others.values()) or not _are_tensors(x, *_given(weight, bias)):
        return None
    return rows.layer_norm(x, weight, bias, eps)


def _rms_norm(x: Any, weight: Any, eps: Any, **others: Any) -> Any:
    if _given(*others.values()) or not _are_tensors(x, *_given(weight)):
        return None
    return rows.rms_norm(x, weight, eps)


def _given(*values: Any) -> list[Any]:
    return [value for value in values if value is not None]


def _are_tensors(*values: Any) -> bool:
    return all(isinstance(value, torch.Tensor) for value in values)


_ROUTES: dict[object, Callable[..., Any]] = {
    cute.matmul: _matmul,
    cute.ops.softmax: _softmax,
    cute.ops.layer_norm: _layer_norm,
    cute.ops.rms_norm: _rms_norm,
}
