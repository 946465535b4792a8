"""`softmax`, `layer_norm` and `rms_norm`: check the arguments, allocate and launch."""

from dataclasses import replace
from typing import Any

import cute_py as cute
from cute_py.ops import checks
from cute_py.ops.modes import shape_of
from cute_py.ops.normalization.kernels import launch
from cute_py.ops.normalization.problem import make_problem
from cute_py.ops.normalization.reductions import LayerNorm, Norm, RmsNorm, Softmax

_DTYPES = (cute.float16, cute.bfloat16, cute.float32)
_TORCH_RMS_EPS = 2.0**-23
"""torch's default for all of `_DTYPES`: the epsilon of float32, in which they are computed."""


@cute.jit
def softmax(x: cute.ArrayLike, dim: int = -1, *, out: cute.ArrayLike | None = None) -> Any:
    """Return `exp(x) / exp(x).sum(dim)`, in `out` or a new row-major array. `out` may be `x`.

    >>> import numpy as np
    >>> softmax(np.array([1000, -np.inf, 1000], np.float32))
    array([0.5, 0. , 0.5], dtype=float32)
    """
    x = checks.checked_array("softmax", "x", x, _DTYPES)
    dim = checks.checked_dim("softmax", "dim", dim, x.ndim)
    out = checks.result_array("softmax", out, shape_of(x), in_place="x", x=x)
    if cute.size(x) > 0:
        launch(make_problem(Softmax, [x, out], dim))
    return out


# `Constexpr` does not affect an array. It lets torch's `normalized_shape` reach its own error.
@cute.jit
def layer_norm(
    x: cute.ArrayLike,
    weight: cute.Constexpr[cute.ArrayLike | None] = None,
    bias: cute.ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    out: cute.ArrayLike | None = None,
) -> Any:
    """Return `(x - mean) / sqrt(variance + eps) * weight + bias`, along the last mode.

    The result is `out`, which may be `x`, or a new row-major array.

    >>> import numpy as np
    >>> layer_norm(np.float32([1, 3]), bias=np.float32([10, 20]), eps=0)
    array([ 9., 21.], dtype=float32)
    """
    return _norm("layer_norm", LayerNorm, x, weight, bias, eps, out)


@cute.jit
def rms_norm(
    x: cute.ArrayLike,
    weight: cute.Constexpr[cute.ArrayLike | None] = None,
    eps: float | None = 1e-6,
    *,
    out: cute.ArrayLike | None = None,
) -> Any:
    """Return `x / sqrt(mean(x * x) + eps) * weight`, along the last mode.

    The result is `out`, which may be `x`, or a new row-major array. `eps=None` is torch's.

    >>> import numpy as np
    >>> rms_norm(np.float32([-2, 2]), np.float32([1, 3]), eps=0)
    array([-1.,  3.], dtype=float32)
    """
    eps = _TORCH_RMS_EPS if eps is None else eps
    return _norm("rms_norm", RmsNorm, x, weight, None, eps, out)


def _norm(
    name: str, op: type[Norm], x: object, weight: object, bias: object, eps: object, out: object
) -> cute.Tensor:
    x = checks.checked_array(name, "x", x, _DTYPES)
    if x.ndim == 0:
        raise cute.LaunchError(f"{name} works along the last mode, but `x` is 0-d")
    refuse_normalized_shape(name, weight)
    weights = _checked_weights(name, "weight", weight, x), _checked_weights(name, "bias", bias, x)
    if not checks.is_number(eps):
        raise cute.LaunchError(f"{name} takes a number as `eps`, not {eps!r}")
    if not eps >= 0:
        raise cute.LaunchError(f"{name} takes an `eps` of at least 0, not {cute.static(eps)}")
    out = checks.result_array(name, out, shape_of(x), in_place="x", x=x, weight=weight, bias=bias)
    if cute.size(x) > 0:
        launch(replace(make_problem(op, [x, out], x.ndim - 1, weights), eps=cute.float32(eps)))
    return out


def refuse_normalized_shape(name: str, weight: object) -> None:
    """Refuse what torch's norms take second, in the place of `weight`."""
    sizes = weight if isinstance(weight, (tuple, list)) else [weight]  # `|` stops Dynamo
    if all(isinstance(size, int) for size in sizes):
        raise cute.LaunchError(
            f"{name} takes `weight` second, not torch's `normalized_shape`, but got {weight!r}",
            f"It always works along the last mode: call `{name}(x, weight)`. To work on several "
            "modes at once, flatten them.",
        )


def _checked_weights(name: str, role: str, array: object, x: cute.Tensor) -> cute.Tensor | None:
    if array is None:
        return None
    array = checks.checked_array(name, role, array, dict.fromkeys([x.dtype, cute.float32]))
    if shape_of(array) != shape_of(x)[-1:]:
        raise cute.LaunchError(
            f"{name} works along the last mode of `x`, so `{role}` has the shape "
            f"{cute.static(shape_of(x)[-1:])}, not {checks.shown_shape(array)}",
            "To work on several modes at once, flatten them.",
        )
    return array
