"""Refusals of what torch would reject in words of its own, as not matching a schema."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

import cute_py as cute


def is_number(value: Any) -> bool:
    """Return whether a schema would take `value` as a float."""
    return isinstance(value, (int, float, np.integer, np.floating, torch.SymInt, torch.SymFloat))


def require_tensors(x: Any, *optional: Any) -> None:
    """Refuse all but torch tensors, and None for those that are `optional`."""
    for value in (x, *(value for value in optional if value is not None)):
        if not isinstance(value, torch.Tensor):
            raise cute.LaunchError(f"an operator takes torch tensors, not a {type(value).__name__}")
