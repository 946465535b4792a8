"""Finding out whether torch has drawn random numbers."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from cute_py.tensor.interop.torch import private

if TYPE_CHECKING:
    from torch import Generator


def generator_state(generator: Generator) -> bytes | None:
    """Return the state of a generator on the CPU. Reading a GPU's would take a sync."""
    if generator.device.type != "cpu":
        return None
    with private.unobserved():
        state = generator.get_state()
        return ctypes.string_at(state.data_ptr(), state.nbytes)


def run_watching_draws(call: Callable[[], object]) -> tuple[object, bool]:
    """Return a call's result, and whether this thread drew from a global generator in it."""
    torch = sys.modules["torch"]
    has_drawn = False

    def run(
        operator: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        nonlocal has_drawn
        is_random = torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())
        operands = (*args, *kwargs.values())
        if not is_random or any(isinstance(x, torch.Generator) for x in operands):
            return operator(*args, **kwargs)
        # The tag is also on operators that draw only for some arguments, such as attention.
        before = generator_state(torch.default_generator)
        result = operator(*args, **kwargs)
        is_on_gpu = any(getattr(x, "is_cuda", False) for x in (result, *operands))
        has_drawn |= is_on_gpu or generator_state(torch.default_generator) != before
        return result

    result = private.intercepting(run, call)
    return result, has_drawn
