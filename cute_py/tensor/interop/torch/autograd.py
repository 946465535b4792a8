"""What autograd is told of the tensors that kernels write behind its back.

Such a result has no gradient, so it gets a node in autograd's graph that raises in `backward`.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NoReturn

from cute_py.errors import LaunchError, SourceLine, user_line
from cute_py.tensor.interop.torch import private

if TYPE_CHECKING:
    from torch import Tensor
    from torch.autograd.function import Function, FunctionCtx

GradientRefusal = Callable[["Tensor"], "Tensor"]
"""What `backward` does with a result's gradient. It raises; under a tracer, it gives a scalar."""

_ORIGIN = "cute_py"  # a key of the metadata of autograd's nodes
_SUPPLY_ONE = (
    "Supply one with `cute_py.torch.operator(..., backward=)`, or make the call in the `forward` "
    "of a `torch.autograd.Function`."
)


def needs_gradient(tensor: Tensor) -> bool:
    """Return whether an operation on `tensor` would be recorded for `backward`."""
    is_tracked = tensor.requires_grad and sys.modules["torch"].is_grad_enabled()
    return is_tracked and private.autograd_is_active()


def has_tangent(tensor: Tensor) -> bool:
    """Return whether `tensor` carries a derivative of forward mode."""
    if not (private.in_forward_mode() and private.autograd_is_active()):
        return False
    return sys.modules["torch"].autograd.forward_ad.unpack_dual(tensor).tangent is not None


def set_origin(tensor: Tensor, name: str) -> None:
    """Note that the kernels of the call `name` were the last to write `tensor`."""
    if tensor.grad_fn is not None:
        tensor.grad_fn.metadata[_ORIGIN] = name


def origin_of(tensor: Tensor) -> str | None:
    """Return what `set_origin` noted of a tensor or its base, unless torch has written it since."""
    node = private.base_of(tensor).grad_fn
    return None if node is None else node.metadata.get(_ORIGIN)


def check_untracked(tensor: Tensor, name: str) -> None:
    """Refuse to write to a tensor whose gradient would then be that of its old values.

    What a kernel has computed may be written again, as a buffer is.
    """
    if needs_gradient(tensor) and origin_of(tensor) is None:
        raise LaunchError(
            f"`{name}` requires a gradient, but a kernel writes to it, unseen by autograd",
            "For a gradient, use an operator of cute_py.torch that returns its result. For none, "
            "call this under `torch.no_grad()`.",
        )


def refuse_gradient(name: str, line: SourceLine | None, advice: str = "") -> NoReturn:
    """Raise the error of a backward pass that has reached a result of the call at `line`."""
    raise LaunchError(
        f"`backward` needs the gradient of this call of {name}, which has none",
        f"{advice or _SUPPLY_ONE} If none is wanted, `.detach()` the inputs or make the call "
        "under `torch.no_grad()`.",
        line,
    )


def withhold_gradient(
    target: Tensor,
    sources: Sequence[Tensor],
    arguments: Iterable[Tensor],
    name: str,
    refusal: GradientRefusal | None = None,
    advice: str = "",
) -> None:
    """Make `backward` raise if it has to get from `target`, just written, to any of `sources`.

    The node saves no tensor. As after torch's own writes to a view, it covers all of the base.
    Other views of that base among the call's `arguments` stay usable.
    """
    base = private.base_of(target)
    for tensor in arguments:
        if tensor is not base and private.base_of(tensor) is base:
            private.allow_new_history(tensor)
    sources = [source for source in sources if private.base_of(source) is not base]
    if not base.is_floating_point() and not base.is_complex():
        return
    if _is_withheld(base, sources):  # A buffer that is written in a loop must not grow a chain.
        return
    line = user_line()
    refusal = refusal or (lambda gradient: refuse_gradient(name, line, advice))
    _no_gradient().apply(base, refusal, *sources)
    set_origin(base, name)


def _is_withheld(base: Tensor, sources: Sequence[Tensor]) -> bool:
    if origin_of(base) is None or not hasattr(base.grad_fn, "refusal"):
        return False
    edge_of = sys.modules["torch"].autograd.graph.get_gradient_edge
    return all(edge_of(source)[:2] in base.grad_fn.next_functions for source in sources)


@functools.cache
def _no_gradient() -> type[Function]:
    class NoGradient(sys.modules["torch"].autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(
            ctx: FunctionCtx, target: Tensor, refusal: GradientRefusal, *sources: Tensor
        ) -> Tensor:
            ctx.refusal = refusal
            ctx.kinds = [(source.shape, source.dtype) for source in sources]
            ctx.mark_dirty(target)
            ctx.set_materialize_grads(False)
            return target

        @staticmethod
        def backward(ctx: FunctionCtx, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
            if gradient is None:  # A later `autograd.Function` has gone around this result.
                return (None,) * len(ctx.needs_input_grad)
            traced = ctx.refusal(gradient)
            return None, None, *(traced.to(dtype).expand(shape) for shape, dtype in ctx.kinds)

    return NoGradient
