"""What autograd knows of a torch tensor whose memory is used behind its back."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from cute_py.errors import LaunchError

_ORIGIN = "cute_py"  # a key of the metadata of autograd's nodes


def autograd_is_active() -> bool:
    """Return False in inference mode and inside an operator, where autograd sees nothing."""
    internals = sys.modules["torch"]._C
    key = internals.DispatchKey.AutogradFunctionality
    return not internals._dispatch_tls_is_dispatch_key_excluded(key)


def needs_gradient(tensor: Any) -> bool:
    """Return whether an operation on `tensor` would be recorded for `backward`."""
    return tensor.requires_grad and sys.modules["torch"].is_grad_enabled() and autograd_is_active()


def has_tangent(tensor: Any) -> bool:
    """Return whether `tensor` carries a derivative of forward mode."""
    forward_ad = sys.modules["torch"].autograd.forward_ad
    if forward_ad._current_level < 0 or not autograd_is_active():
        return False
    return forward_ad.unpack_dual(tensor).tangent is not None


def base_of(tensor: Any) -> Any:
    """Return the tensor that holds the history of a view, and any other tensor itself."""
    return tensor if tensor._base is None else tensor._base


def set_origin(tensor: Any, name: str) -> None:
    """Note that the kernels of the call `name` were the last to write `tensor`."""
    if tensor.grad_fn is not None:
        tensor.grad_fn.metadata[_ORIGIN] = name


def origin_of(tensor: Any) -> str | None:
    """Return what `set_origin` noted of a tensor or its base, unless torch has written it since."""
    node = base_of(tensor).grad_fn
    return None if node is None else node.metadata.get(_ORIGIN)


def check_untracked(tensor: Any, name: str) -> None:
    """Refuse to write to a tensor whose gradient would then be that of its old values.

    What a kernel has computed may be written again, as a buffer is.
    """
    if needs_gradient(tensor) and origin_of(tensor) is None:
        raise LaunchError(
            f"`{name}` requires a gradient, but a kernel writes to it, unseen by autograd",
            "For a gradient, use an operator of cute_py.torch that returns its result. For none, "
            "call this under `torch.no_grad()`.",
        )


def before_host_write(tensor: Any) -> None:
    """Tell autograd of a store from Python. A leaf has no history that it could falsify."""
    if not base_of(tensor).is_leaf and needs_gradient(tensor):
        raise LaunchError(
            "this tensor views a result that requires a gradient, so autograd would miss a store",
            "Assign to the torch tensor itself, or store under `torch.no_grad()`.",
        )
    version_counter()((tensor,))


@functools.cache
def version_counter() -> Callable[[Sequence[Any]], None]:
    """Return the function that marks tensors as changed, for a backward pass that saved them."""
    return sys.modules["torch"]._C._increment_version  # It is quicker than its public wrapper.
