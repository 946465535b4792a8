"""One adapter for each array library. Generic code asks `adapter_of(array)`.

No library but NumPy is imported here: an adapter finds its own in `sys.modules`.
"""

# mypy: implicit-reexport
import functools
from typing import Any

from cute_py.tensor.interop.adapter import (
    ALLOCATION_ALIGNMENT,
    Adapter,
    Ints,
    RawBytes,
    check_pointer,
    element_type,
    plain_stream,
)
from cute_py.tensor.interop.cupy import CupyAdapter
from cute_py.tensor.interop.jax import JaxAdapter
from cute_py.tensor.interop.numpy import NumpyAdapter, check_plain_values, empty_on_host
from cute_py.tensor.interop.torch.adapter import TorchAdapter
from cute_py.tensor.interop.torch.private import breaks_graph, skip_frames

TORCH = TorchAdapter()
"""Its current GPU and stream also serve the arrays of libraries that have none of their own."""
GENERIC: Adapter[Any] = Adapter()
"""The adapter of any other value."""
ADAPTERS: tuple[Adapter[Any], ...] = (TORCH, NumpyAdapter(), CupyAdapter(), JaxAdapter())
WITH_OWN_STREAM = [x for x in ADAPTERS if x.has_streams and x is not TORCH]


def adapter_of(value: object) -> Adapter[Any]:
    """Return the adapter of an array. It goes by the class, and so runs none of a value's code."""
    kind: type = type(value)
    return _adapter_of_class(kind)


@functools.lru_cache(4096)
def _adapter_of_class(kind: type) -> Adapter[Any]:
    return next((x for x in ADAPTERS if issubclass(kind, x.array_classes())), GENERIC)


def refuse_placeholder(value: object) -> None:
    """Refuse what any library's tracer passes in place of an array."""
    for adapter in ADAPTERS:
        adapter.refuse_placeholder(value)
