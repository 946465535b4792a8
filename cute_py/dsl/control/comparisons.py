"""`in`, `is`, `match` and `==` of tuples, which Python does not leave to a traced value."""

from __future__ import annotations

import functools
import operator
from collections.abc import KeysView, ValuesView
from typing import Any

import numpy as np

from cute_py.dsl import pytree
from cute_py.dsl.control.expressions import logical_not, truth
from cute_py.dsl.control.loops import comprehended
from cute_py.dsl.control.phi import is_carried
from cute_py.dsl.control.ranges import RunTimeRange
from cute_py.dsl.trace import in_kernel
from cute_py.dsl.values import Value, is_scalar, where
from cute_py.errors import TraceError
from cute_py.layout import all_of
from cute_py.tensor import Tensor
from cute_py.tensor.dlpack import belongs_to

_COLLECTIONS = (tuple, list, set, frozenset, dict, KeysView, ValuesView)


def contains(item: Any, collection: Any) -> Any:
    """`item in collection`."""
    if not in_kernel():
        return item in collection
    if isinstance(collection, Tensor):
        return _in_tensor(item, collection)
    if isinstance(item, Value) and belongs_to(collection, "torch"):
        # NumPy lacks some narrow floats, and `numpy()` forbids a tensor to be resized.
        is_narrow = collection.is_floating_point() and collection.element_size() < 4
        collection = (collection.float() if is_narrow else collection.clone()).numpy(force=True)
    if isinstance(item, Value) and isinstance(collection, np.ndarray):
        collection = list(np.unique(collection))
    is_integer = item.dtype.is_integer if isinstance(item, Value) else isinstance(item, int)
    if is_integer and isinstance(collection, range | RunTimeRange):
        if isinstance(collection, RunTimeRange) and collection.function:
            return item in collection
        start, stop, step = collection.start, collection.stop, collection.step
        between = where(step > 0, (start <= item) & (item < stop), (stop < item) & (item <= start))
        return truth(between & (item % abs(step) == start % abs(step)))
    if isinstance(collection, _COLLECTIONS) and _holds_traced([item, *collection]):
        tests = (truth(equals(x, item)) for x in comprehended(collection))
        return functools.reduce(operator.or_, tests, False)
    return item in collection


def _in_tensor(item: Any, tensor: Tensor) -> Any:
    found = tensor.load() == item
    return (found & tensor.in_bounds() if tensor.bounds else found).reduce(operator.or_)


def equals(a: Any, b: Any) -> Any:
    """`a == b`. Python would need the truth of each pair in two tuples at once."""
    if _are_traced_sequences(a, b):
        return len(a) == len(b) and all_of(map(equals, a, b))
    return a == b


def differs(a: Any, b: Any) -> Any:
    """`a != b`."""
    return logical_not(equals(a, b)) if _are_traced_sequences(a, b) else a != b


def _are_traced_sequences(a: Any, b: Any) -> bool:
    are_alike = any(isinstance(a, kind) and isinstance(b, kind) for kind in (tuple, list))
    return are_alike and in_kernel() and _holds_traced([a, b])


def identical(a: Any, b: Any) -> bool:
    """`a is b`."""
    traced = is_scalar(a) and is_scalar(b) and (isinstance(a, Value) or isinstance(b, Value))
    if traced or (type(a) is type(b) and in_kernel() and (is_carried(a) or is_carried(b))):
        raise TraceError(
            "`is` compares Python objects, and here one stands for a run-time value",
            "Compare numbers with `==`. To know which of two tensors a name holds, keep a flag.",
        )
    return a is b


def untraced_subject(subject: Any) -> Any:
    """Return the subject of a `match` whose patterns ask for `True`, `False` or a number's type."""
    if _holds_traced(subject):
        raise TraceError(
            "the patterns `True`, `False`, `bool()`, `int()` and `float()` never match a run-time "
            "value",
            "Use `if` and `elif`.",
        )
    return subject


def _holds_traced(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_holds_traced, value.values() if isinstance(value, dict) else value))
    apart = pytree.flatten_one_level(value)
    return any(map(_holds_traced, apart[0])) if apart else isinstance(value, Value)
