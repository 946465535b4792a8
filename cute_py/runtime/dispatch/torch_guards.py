"""What the torch tensors of a call add to its signature and its numbers, read quickly."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable
from typing import Any

from cute_py.runtime.signature.arguments import classify
from cute_py.tensor import as_dtype, span
from cute_py.tensor.dlpack import tracer

PROPERTIES = ("dtype", "shape", "stride()", "is_neg()", "get_device()", "requires_grad")
_REMEMBERED = 1024


def is_intercepted() -> bool:
    """Return whether a dispatch mode, a tracer or a transform sees this thread's operations."""
    internals = sys.modules["torch"]._C
    return bool(
        internals._len_torch_dispatch_stack()
        or internals._is_tracing()
        or internals._are_functorch_transforms_active()
        # The modes that come before the dispatcher are also modes of torch's functions.
        or (internals._is_torch_function_mode_enabled() and tracer())
    )


def never(*tensors: Any) -> bool:
    """Stand in for `Layouts.matches` until there is a real one."""
    return False


class Layouts:
    """The tensors of one call, apart from their addresses."""

    __slots__ = (
        "_is_new",
        "matches",
        "next",
        "numbers",
        "pointers",
        "requires_grad",
        "sizes",
        "token",
    )

    def __init__(
        self,
        token: object,
        numbers: list[tuple[int, ...]],
        sizes: list[int],
        requires_grad: bool,
    ) -> None:
        self.token = token
        """It is one object for layouts that give the same signature."""
        self.numbers = numbers
        self.requires_grad = requires_grad
        self.pointers: tuple[int, ...] = ()
        """The addresses at which such tensors were last found to have their memory."""
        self.matches: Callable[..., bool] = never
        """True only for tensors with these `PROPERTIES`, and much quicker than reading them.

        It also compares the thread's dispatch keys, so it is false under a tracer or a transform.
        """
        self.sizes = sizes
        """For each tensor, the bytes of an element, and then those up to the end of its last."""
        self.next = self
        """The layouts that last came after these. A model's calls come in the same order."""
        self._is_new = True

    def learn(self, *tensors: Any) -> None:
        """Make `matches`, which is only worth it for layouts that come a second time."""
        if not self._is_new and _guards_work():
            self.matches = _guard(*tensors)
        self._is_new = False


class LayoutCache(dict[tuple[Any, ...], Layouts]):
    """From the `PROPERTIES` of each tensor of a call, in one tuple, to their `Layouts`."""

    def __init__(self, groups: list[list[bool]]) -> None:
        """Each group's numbers go in one tuple. It says of each tensor whether it is static."""
        self.latest = Layouts(None, [], [], False)
        self._groups = groups
        self._tokens: dict[Hashable, object] = {}

    def __missing__(self, properties: tuple[Any, ...]) -> Layouts:
        tensors = zip(*[iter(properties)] * len(PROPERTIES), strict=True)
        classes, numbers, requires_grad = [], [], False
        sizes: list[int] = []
        for group in self._groups:
            gathered: list[int] = []
            for is_static, described in zip(group, tensors, strict=False):
                dtype, shape, strides, *place, is_tracked = described
                width = _bytes_of(dtype)
                passed, *known = classify(tuple(shape), strides, width)
                classes.append((dtype, *place, *((shape, strides) if is_static else known)))
                gathered += (0,) if is_static else (*shape, *passed)
                sizes += width, span(shape, strides)[1] * width
                requires_grad |= is_tracked
            numbers.append(tuple(gathered))
        if len(self) >= _REMEMBERED:
            self.clear()
        token = self._tokens.setdefault(tuple(classes), object())
        found = Layouts(token, numbers, sizes, requires_grad)
        self[properties] = found
        return found


_bytes_of = functools.cache(lambda dtype: as_dtype(dtype).bytes)


def _guard(*tensors: Any) -> Callable[..., bool]:
    """Return torch.compile's test for tensors like these. It keeps none of them alive."""
    guards = sys.modules["torch"]._C._dynamo.guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


@functools.cache
def _guards_work() -> bool:
    """Return whether that test, which is private to torch, still does what it is used for."""
    torch = sys.modules["torch"]
    x = torch.empty(4, 4, device="cpu", dtype=torch.float32)
    try:
        matches, tracked = _guard(x), torch.empty_like(x, requires_grad=True)
        others = (x[:2], x.T, x.view(16), x.int(), x._neg_view(), x.to("meta"), tracked)
        with torch._C._IncludeDispatchKeyGuard(torch._C.DispatchKey.PreDispatch):
            misses_tracer = matches(x)
        return bool(matches(x) and not misses_tracer and not any(map(matches, others)))
    except (AttributeError, TypeError, RuntimeError):
        return False
