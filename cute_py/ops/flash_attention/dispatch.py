"""`attention`: checks its arguments, allocates the result and picks a kernel."""

from __future__ import annotations

from typing import Any

import cute_py as cute
from cute_py.ops import checks
from cute_py.ops.copies.transpose import copy_strided
from cute_py.ops.flash_attention import hopper, portable, scheduler
from cute_py.ops.flash_attention.softmax import SoftmaxScale
from cute_py.ops.pointwise import apply
from cute_py.pipeline import assume_vectors, has_vectors

_DTYPES = (cute.float16, cute.bfloat16)
_DIMS = (64, 128, 256)
_LEAST_SCALE = 1e-37
_MOST_SCALE = 1e38


@cute.jit
def attention(
    q: cute.ArrayLike,
    k: cute.ArrayLike,
    v: cute.ArrayLike,
    causal: cute.Constexpr[bool] = False,
    scale: float | None = None,
    *,
    out: cute.ArrayLike | None = None,
) -> Any:
    """Return `softmax(q @ k.mT * scale) @ v`, for arrays (batch, heads, sequence, dim).

    With `causal`, query i sees the keys up to number i. `scale` is `dim ** -0.5` by default. `k`
    and `v` may have fewer heads, each serving a group of neighbours. The result is `out`, or a
    new row-major array of the kind that `q` is. It has no gradient.

    >>> import numpy as np
    >>> x = np.arange(3, dtype=np.float16).repeat(64).reshape(1, 1, 3, 64)
    >>> attention(0 * x, x, x, causal=True)[0, 0, :, 0].tolist()
    [0.0, 0.5, 1.0]
    """
    q, k, v = map(_checked_operand, "qkv", (q, k, v))
    dim = _checked_dim(q, k, v)
    checks.check_cp_async("attention", q)
    if isinstance(causal, cute.Tensor) or causal not in (True, False):
        raise cute.LaunchError(
            f"attention takes True or False as `causal`, not {causal!r}",
            "It has no other masks, and `scale` comes after `causal`.",
        )
    factor = _checked_scale(dim**-0.5 if scale is None else scale)
    out = checks.result_array("attention", out, q.shape, q=q, k=k, v=v)
    if cute.size(out) == 0:
        return out
    if k.shape[2] == 0:
        apply(lambda: 0, [], out)
        return out
    result = out if has_vectors(out, 3) else cute.empty(out.shape, like=out)
    sizes = q.shape[0] * q.shape[1], q.shape[2], k.shape[2]
    tensors = [with_known_rows(x) for x in (q, k, v, result)]
    target = cute.target_of(q)
    if target.has("wgmma"):
        config = cute.static(scheduler.choose, dim, bool(causal), *sizes, target.sm_count)
        hopper.attend(tensors, bool(causal), factor, config)
    else:
        portable.attend(tensors, bool(causal), factor)
    if result is not out:
        copy_strided(result, out)
    return out


def _checked_operand(name: str, array: object) -> cute.Tensor:
    array = checks.checked_array("attention", name, array, _DTYPES)
    if array.ndim != 4:
        raise cute.LaunchError(
            f"attention takes arrays (batch, heads, sequence, dim), but `{name}` has the shape "
            f"{checks.shown_shape(array)}",
            "Add or merge leading modes, as in `x[None]`.",
        )
    return array


def _checked_dim(q: cute.Tensor, k: cute.Tensor, v: cute.Tensor) -> int:
    """Refuse arrays that do not go together, and return their last extent."""
    inputs = {"q": q, "k": k, "v": v}

    def refuse(rule: str, advice: str = "") -> cute.LaunchError:
        found = (f"`{name}` is {x.dtype} {cute.static(x.shape)}" for name, x in inputs.items())
        return cute.LaunchError(f"attention needs {rule}, but {', '.join(found)}", advice)

    order = "The modes are (batch, heads, sequence, dim); a transposed view costs nothing."
    if not q.dtype is k.dtype is v.dtype:
        raise refuse("one element type", "Convert them first.")
    if k.shape != v.shape:
        raise refuse("keys and values of one shape")
    if q.shape[0] != k.shape[0] or q.shape[3] != k.shape[3]:
        raise refuse("queries and keys with the same batch and dim", order)
    if q.shape[1] > 0 and (k.shape[1] == 0 or q.shape[1] % k.shape[1] != 0):
        raise refuse("the heads of the keys to divide those of the queries", order)
    dim = cute.static(q.shape[3])
    if dim not in _DIMS:
        advice = "Pad them with zeros, and pass the `scale` of the true dim."
        raise refuse("a dim of 64, 128 or 256", advice)
    return int(dim)


def _checked_scale(scale: cute.Scalar) -> SoftmaxScale:
    if isinstance(scale, cute.Tensor) or not hasattr(scale, "__abs__"):
        raise cute.LaunchError(f"attention takes a number as `scale`, not {scale!r}")
    scale = cute.float32(scale)
    if not (scale == 0 or _LEAST_SCALE <= abs(scale) <= _MOST_SCALE):
        raise cute.LaunchError(
            f"attention takes a `scale` of 0, or of a size from {_LEAST_SCALE} to {_MOST_SCALE}, "
            f"not {cute.static(scale)}"
        )
    return SoftmaxScale.of(scale)


def with_known_rows(x: cute.Tensor) -> cute.Tensor:
    """Return a tensor that is not empty, or a copy, with aligned rows of a static length."""
    if not has_vectors(x, 3):
        copy = cute.empty(x.shape, like=x)
        copy_strided(x, copy)
        x = copy
    shape = (*(cute.assume(n, at_least=1) for n in x.shape[:3]), cute.static(x.shape[3]))
    return assume_vectors(cute.make_tensor(x, cute.Layout(shape, x.layout.stride)), 3)
