"""The operator that makes a ready kernel's call when torch has to see it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import cute_py as cute
from cute_py.tensor import DTypeLike
from cute_py.tensor.interop.torch.adapter import torch_dtype
from cute_py.tensor.interop.torch.autograd import set_origin
from cute_py.torch import gemm, normalization
from cute_py.torch.definition import is_number

_NORMALIZATIONS: dict[object, Callable[..., Tensor]] = {
    cute.ops.softmax: normalization.softmax,
    cute.ops.layer_norm: normalization.layer_norm,
    cute.ops.rms_norm: normalization.rms_norm,
}


def call_operator(ready_kernel: Callable[..., object], arguments: dict[str, Any]) -> Tensor | None:
    """Return the result of a ready kernel's operator, or None if that cannot take `arguments`."""
    result = None
    if ready_kernel is cute.matmul:
        result = _matmul(**arguments)
    elif ready_kernel in _NORMALIZATIONS and arguments.pop("out") is None:
        arrays = [arguments.get(name) for name in ("x", "weight", "bias")]
        if all(array is None or isinstance(array, Tensor) for array in arrays):
            result = _NORMALIZATIONS[ready_kernel](**arguments)
    if result is not None:
        set_origin(result, ready_kernel.__name__)
    return result


def _matmul(
    a: object,
    b: object,
    bias: object,
    out_dtype: DTypeLike | None,
    tf32: bool,
    batch_invariant: bool,
    epilogue_inputs: object,
    **others: object,
) -> Tensor | None:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)) or a.dtype not in gemm.DTYPES:
        return None
    has_inputs = not isinstance(epilogue_inputs, tuple) or len(epilogue_inputs) > 0
    if has_inputs or any(value is not None for value in others.values()):
        return None
    if isinstance(out_dtype, type | str) and out_dtype in (float, int, "float", "int"):
        return None  # The ready kernel refuses these.
    dtype = a.dtype if out_dtype is None else torch_dtype(cute.as_dtype(out_dtype))
    takes_bias = bias is None or isinstance(bias, Tensor) or is_number(bias)
    if not (dtype.is_floating_point and takes_bias):
        return None
    tf32 = bool(tf32) and a.dtype is torch.float32
    return gemm.fused_matmul(a, b, bias, dtype, tf32, bool(batch_invariant))
