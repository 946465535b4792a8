"""Finding the random numbers that code draws without reporting it, as a library's does."""

from __future__ import annotations

import ctypes
import functools
import pickle
import random
import sys
from collections.abc import Callable, Collection
from typing import Any

from cute_py.dsl.state.volatile import RANDOM

States = dict[str | int, Any]
"""Of global generators by their library's name, and of others by their `id`."""


class Draws:
    """The random generators that one trace may draw from.

    A change of state does not say which thread drew. So it is refused only if there is no other.
    Otherwise the trace is used for one call only, which is right whoever it was.
    """

    def __init__(self) -> None:
        self.seeded: set[str] = set()
        """The libraries whose global generators the trace has seeded."""
        self._held: dict[int, Any] = {}
        self._initial = _global_states()
        self._may_have_drawn = False

    def watch(self, generator: Any) -> None:
        """Take in a generator from outside the trace, which a library can reach."""
        if id(generator) not in self._held and not _is_global(generator):
            self._held[id(generator)] = generator
            self._initial[id(generator)] = _pickled(generator)

    def checked(self, name: str, label: str, call: Callable[[], Any]) -> Callable[[], Any]:
        """Return `call`, of the library's function with this full name, refused if it draws."""
        if name.startswith("torch.") and "torch" not in self.seeded:
            call = functools.partial(_refusing_random_operators, label, call)
        is_global = _may_use_globals(name)
        if not (is_global or (self._held and name.startswith("torch."))):
            return call

        def compared() -> Any:
            before = self._states(is_global)
            result = call()
            after = self._states(is_global)
            if self._differ(before, after, before) and _is_only_thread():
                raise RANDOM.refusal(label)
            self._may_have_drawn |= self._differ(before, after, after)
            return result

        return compared

    def may_have_drawn(self, *, ran_unreported: bool) -> bool:
        """Return whether the finished trace may hold numbers that a later call would draw anew."""
        if self._may_have_drawn or not (ran_unreported or _is_only_thread()):
            return self._may_have_drawn
        final = self._states(True)
        return self._differ(self._initial, final, final)

    def _states(self, with_globals: bool) -> States:
        states = _global_states() if with_globals else {}
        return states | {key: _pickled(generator) for key, generator in self._held.items()}

    def _differ(self, before: States, after: States, keys: Collection[str | int]) -> bool:
        return any(before.get(x) != after.get(x) for x in keys if x not in self.seeded)


def _may_use_globals(name: str) -> bool:
    """Return whether a function is worth the comparison, which also hides its caller's frame."""
    package = name.partition(".")[0]
    if package in sys.stdlib_module_names:
        return getattr(sys.modules.get(package), "random", None) is random
    return package not in ("numpy", "torch")  # Their ways to draw are found exactly.


def _is_only_thread() -> bool:
    return len(sys._current_frames()) == 1


def _is_global(generator: Any) -> bool:
    homes = (("random", "_inst"), ("numpy.random.mtrand", "_rand"), ("torch", "default_generator"))
    return any(generator is getattr(sys.modules.get(module), name, None) for module, name in homes)


def _global_states() -> States:
    states: States = {"random": random.getstate()}
    if get_state := getattr(sys.modules.get("numpy.random"), "get_state", None):
        states["numpy"] = pickle.dumps(get_state(legacy=False))
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        states["torch"] = _torch_state(generator)
    return states


def _pickled(generator: Any) -> bytes | None:
    if type(generator).__module__.startswith("torch"):
        return _torch_state(generator) if generator.device.type == "cpu" else None
    try:
        return pickle.dumps(generator)
    except (TypeError, NotImplementedError, pickle.PicklingError):
        return None


def _torch_state(generator: Any) -> bytes:
    internals = sys.modules["torch"]._C
    # A mode or a transform would wrap the state's tensor, or put it in a graph.
    with (
        internals._DisableTorchDispatch(),
        internals._DisableFuncTorch(),
        internals.DisableTorchFunction(),
    ):
        state = generator.get_state()
        return ctypes.string_at(state.data_ptr(), state.nbytes)


def _refusing_random_operators(label: str, call: Callable[[], Any]) -> Any:
    """Make a call of torch's under a dispatch mode, which sees only this thread's operators."""
    internals, mode = sys.modules["torch"]._C, _mode_class()()
    internals._push_on_torch_dispatch_stack(mode)  # `with` would also set flags of the process
    try:
        result = call()
    finally:
        internals._pop_torch_dispatch_stack(None)
    if mode.has_drawn:
        raise RANDOM.refusal(label)
    return result


@functools.cache
def _mode_class() -> Any:
    torch = sys.modules["torch"]

    class FindDraws(torch.utils._python_dispatch.TorchDispatchMode):  # type: ignore[misc,name-defined]
        has_drawn = False
        supports_higher_order_operators = True

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # or torch imports Dynamo, which takes seconds

        def __torch_dispatch__(
            self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            kwargs = kwargs or {}
            is_random = torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())
            given = (*args, *kwargs.values())
            if not is_random or any(isinstance(x, torch.Generator) for x in given):
                return operator(*args, **kwargs)
            # The tag is also on operators that draw only for some arguments, such as attention.
            before = _torch_state(torch.default_generator)
            result = operator(*args, **kwargs)
            is_on_gpu = any(getattr(x, "is_cuda", False) for x in (result, *given))
            self.has_drawn |= is_on_gpu or _torch_state(torch.default_generator) != before
            return result

    return FindDraws
