"""Guards on a call's torch tensors, and what those add to its cache key and scalar arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from cute_py.runtime.signature.arguments import classify
from cute_py.tensor import as_dtype, span
from cute_py.tensor.interop.torch import private

PROPERTIES = ("dtype", "shape", "stride()", "is_neg()", "get_device()", "requires_grad")
_CACHED_LAYOUTS = 1024
_as_dtype = functools.cache(as_dtype)


def never(*tensors: object) -> bool:
    """Stand in for `Layouts.matches` until there is a real guard."""
    return False


@dataclass(slots=True, eq=False, repr=False)
class Layouts:
    """The tensors of one call, apart from their addresses."""

    token: object
    """It is one object for layouts that give the same signature."""
    scalars: list[tuple[int, ...]]
    sizes: list[int]
    """For each tensor, the bytes of an element, and then those up to the end of its last."""
    requires_grad: bool
    pointers: tuple[int, ...] = ()
    """The addresses at which such tensors were last found to have their memory."""
    matches: Callable[..., bool] = never
    """True only for tensors with these `PROPERTIES`, and much quicker than reading them.

    It also compares the thread's dispatch keys, so it is false under a tracer or a transform.
    """
    next: Layouts = field(init=False)
    """The layouts that last came after these. A model's calls come in the same order."""
    _is_new: bool = True

    def __post_init__(self) -> None:
        self.next = self

    def learn(self, *tensors: object) -> None:
        """Make `matches`, which is only worth it for layouts that come a second time."""
        if not self._is_new and private.tensor_guards_work():
            self.matches = private.tensor_guard(*tensors)
        self._is_new = False


class LayoutCache(dict[tuple[object, ...], Layouts]):
    """From the `PROPERTIES` of each tensor of a call, in one tuple, to their `Layouts`."""

    def __init__(self, groups: list[list[bool]]) -> None:
        """Each group's scalars go in one tuple. It says of each tensor whether it is static."""
        self.latest = Layouts(None, [], [], False)
        self._groups = groups
        self._tokens: dict[Hashable, object] = {}

    def __missing__(self, properties: tuple[Any, ...]) -> Layouts:
        found = Layouts(None, [], [], False)
        signature: list[Hashable] = []
        for group in self._groups:
            scalars: list[int] = []
            for is_static in group:
                start = len(signature) * len(PROPERTIES)
                own = properties[start : start + len(PROPERTIES)]
                dtype, shape, strides, is_negated, device, requires_grad = own
                element = _as_dtype(dtype)
                passed, modes, wide = classify(tuple(shape), strides, element.bits)
                layout = (shape, strides) if is_static else (modes, wide)
                signature.append((dtype, is_negated, device, layout))
                scalars += (0,) if is_static else (*shape, *passed)  # a static tensor's offset
                found.sizes += dtype.itemsize, span(shape, strides)[1] * dtype.itemsize
                found.requires_grad |= requires_grad
            found.scalars.append(tuple(scalars))
        found.token = self._tokens.setdefault(tuple(signature), object())
        if len(self) >= _CACHED_LAYOUTS:
            self.clear()
        self[properties] = found
        return found
