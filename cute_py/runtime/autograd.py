"""What kernels write has no gradient, so it gets a node in autograd's graph that says so."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from cute_py.errors import LaunchError, SourceLine, user_line
from cute_py.tensor.dlpack import base_of, origin_of, set_origin

Refusal = Callable[[Any], Any]
"""What `backward` does with a result's gradient. It raises; under a tracer, it gives a scalar."""

_SUPPLY_ONE = (
    "Supply one with `cute_py.torch.operator(..., backward=)`, or make the call in the `forward` "
    "of a `torch.autograd.Function`."
)


def refuse_gradient(
    name: str, line: SourceLine | None, gradient: Any = None, *, advice: str = ""
) -> NoReturn:
    """Raise the error of a backward pass that has reached a result of the call at `line`."""
    raise LaunchError(
        f"`backward` needs the gradient of this call of {name}, which has none",
        f"{advice or _SUPPLY_ONE} If none is wanted, `.detach()` the inputs or make the call "
        "under `torch.no_grad()`.",
        line,
    )


def withhold_gradient(
    target: Any, sources: Sequence[Any], name: str, refusal: Refusal | None = None, advice: str = ""
) -> None:
    """Make `backward` raise if it has to get from `target`, just written, to any of `sources`.

    The node saves no tensor. As after torch's own writes to a view, it covers all of the base.
    """
    base = base_of(target)
    sources = [source for source in sources if base_of(source) is not base]
    if not base.is_floating_point() and not base.is_complex():
        return
    if _is_withheld(base, sources):  # A buffer that is written in a loop must not grow a chain.
        return
    refusal = refusal or functools.partial(refuse_gradient, name, user_line(), advice=advice)
    _no_gradient().apply(base, refusal, *sources)
    set_origin(base, name)


def allow_new_history(tensors: Iterable[Any], target: Any) -> None:
    """Keep usable those of `tensors` that are views of what `target` views.

    torch refuses to follow a view from `unbind` or `chunk` once its base has a new history.
    """
    internals = sys.modules["torch"]._C._autograd
    for tensor in tensors:
        if tensor._base is base_of(target):
            internals._set_creation_meta(tensor, internals.CreationMeta.DEFAULT)


def _is_withheld(base: Any, sources: Sequence[Any]) -> bool:
    if origin_of(base) is None or not hasattr(base.grad_fn, "refusal"):
        return False
    edge_of = sys.modules["torch"].autograd.graph.get_gradient_edge
    return all(edge_of(source)[:2] in base.grad_fn.next_functions for source in sources)


@functools.cache
def _no_gradient() -> Any:
    class NoGradient(sys.modules["torch"].autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(ctx: Any, target: Any, refusal: Refusal, *sources: Any) -> Any:
            ctx.refusal = refusal
            ctx.kinds = [(source.shape, source.dtype) for source in sources]
            ctx.mark_dirty(target)
            ctx.set_materialize_grads(False)
            return target

        @staticmethod
        def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
            if gradient is None:  # A later `autograd.Function` has gone around this result.
                return (None,) * len(ctx.needs_input_grad)
            traced = ctx.refusal(gradient)
            return None, None, *(traced.to(dtype).expand(shape) for shape, dtype in ctx.kinds)

    return NoGradient
