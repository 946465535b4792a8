"""The known libraries, and finding the adapter of an array."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from cute_py.tensor.interop.adapter import Adapter, InlineAccess
from cute_py.tensor.interop.cupy import CupyAdapter
from cute_py.tensor.interop.jax import JaxAdapter
from cute_py.tensor.interop.numpy import NumpyAdapter
from cute_py.tensor.interop.torch.adapter import TorchAdapter

TORCH = TorchAdapter()
"""Its current GPU and stream also serve the arrays of libraries that have none of their own."""
GENERIC: Adapter[Any] = Adapter()
"""The adapter of any other value."""
ADAPTERS: tuple[Adapter[Any], ...] = (TORCH, NumpyAdapter(), CupyAdapter(), JaxAdapter())
WITH_OWN_STREAM = [x for x in ADAPTERS if x.has_streams and x is not TORCH]

_CACHED_CLASSES = 4096


def adapter_of(value: object) -> Adapter[Any]:
    """Return the adapter of an array. It goes by the class, and so runs none of a value's code."""
    kind: type = type(value)
    return _adapter_of_class(kind)


@functools.lru_cache(_CACHED_CLASSES)
def _adapter_of_class(kind: type) -> Adapter[Any]:
    return next((x for x in ADAPTERS if issubclass(kind, x.array_classes())), GENERIC)


def inline_access(arrays: Iterable[object]) -> InlineAccess | None:
    """Return how a plan can use all of `arrays` as they are, if it can."""
    found = set(map(_inline_access_of_class, map(type, arrays)))
    return found.pop() if len(found) == 1 else None


@functools.lru_cache(_CACHED_CLASSES)
def _inline_access_of_class(kind: type) -> InlineAccess | None:
    return _adapter_of_class(kind).inline_access(kind)


def refuse_placeholder(value: object) -> None:
    """Refuse what any library's tracer passes in place of an array."""
    for adapter in ADAPTERS:
        adapter.refuse_placeholder(value)
