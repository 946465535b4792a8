"""How every operator, ours or a user's, is registered with torch."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

import cute_py as cute
from cute_py.torch.blame import blames_caller
from cute_py.torch.derivatives import guard_derivatives


def define(
    name: str,
    schema: str,
    real: Callable[..., Any],
    fake: Callable[..., Any],
    written: Collection[str] = (),
) -> torch.library.CustomOpDef:
    """Return a new operator. `fake` gives its results without their elements."""

    def checked_fake(*arguments: Any) -> Any:
        _check_one_device(name, names, arguments)
        return fake(*arguments)

    made = torch.library.custom_op(
        name, blames_caller(real), mutates_args=sorted(written), schema=schema
    )
    names = [parameter.name for parameter in made._opoverload._schema.arguments]
    made.register_fake(blames_caller(checked_fake))
    guard_derivatives(made)
    return made


def _check_one_device(name: str, names: Sequence[str], arguments: Sequence[Any]) -> None:
    """One meta tensor is enough for torch to run `fake`, whose results would pass for real."""
    pairs = zip(names, arguments, strict=False)
    (first, device), *others = ((key, x.device) for key, x in pairs if isinstance(x, torch.Tensor))
    for key, other in others:
        if other != device:
            raise cute.LaunchError(
                f"{name} takes tensors on one device, but `{first}` is on {device} and `{key}` is "
                f"on {other}",
                "Move them to one. A tensor on the meta device has no elements, so load it first.",
            )
