"""Immutable values taken apart and put together again, to reach the traced values inside."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from cute_py.layout import Immutable
from cute_py.tensor import DType, Engine, Tensor, indices_of, view

Parts = tuple[Sequence[Any], Callable[[Sequence[Any]], Any]]


def flatten_one_level(value: Any) -> Parts | None:
    """Return the parts of a tuple, frozen dataclass, layout or tensor, and how to rebuild it."""
    if isinstance(value, tuple):
        return value, getattr(value, "_make", tuple)
    if isinstance(value, Tensor):
        parts = (value.engine, value.layout, value.offset, value.bounds, indices_of(value))
        return parts, lambda parts: view(*parts)
    if isinstance(value, Immutable):
        return value._parts(), lambda parts: type(value)(*parts)
    if is_frozen_dataclass(value) and not isinstance(value, Engine | DType):
        names = [field.name for field in dataclasses.fields(value)]

        def rebuild(parts: Sequence[Any]) -> Any:
            result = object.__new__(type(value))  # its `__init__` has run once, and may do more
            for name, part in zip(names, parts, strict=True):
                object.__setattr__(result, name, part)
            return result

        return [getattr(value, name) for name in names], rebuild
    return None


def is_frozen_dataclass(value: Any) -> bool:
    """Return whether `value` is an instance of a frozen dataclass."""
    options = getattr(type(value), "__dataclass_params__", None)
    return options is not None and options.frozen


def map_leaves(value: Any, convert: Callable[[Any], Any], whole: tuple[type, ...] = ()) -> Any:
    """Return `value` with `convert` applied to each leaf, and to each instance of `whole`."""
    apart = None if isinstance(value, whole) else flatten_one_level(value)
    if apart is None:
        return convert(value)
    parts, rebuild = apart
    converted = [map_leaves(part, convert, whole) for part in parts]
    unchanged = all(new is old for new, old in zip(converted, parts, strict=True))
    return value if unchanged else rebuild(converted)
