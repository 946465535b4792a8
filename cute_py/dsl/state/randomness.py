"""Finding the random numbers that code draws without reporting it, as a library's does."""

from __future__ import annotations

import functools
import pickle
import random
import sys
from collections.abc import Callable, Collection

from cute_py.dsl.state.volatile import RANDOM
from cute_py.tensor.interop.torch import generator_state, run_watching_draws

States = dict[str | int, object]
"""The states of global generators by their library's name, and of others by their `id`."""


class Draws:
    """The random generators that one trace may draw from.

    A change of state does not say which thread drew. So it is refused only in a program of one
    thread. Otherwise the trace is used for one call only, which is right whichever thread drew.
    """

    def __init__(self) -> None:
        self.seeded: set[str] = set()
        """The libraries whose global generators the trace has seeded."""
        self._generators: dict[int, object] = {}
        self._initial = _global_states()
        self._may_have_drawn = False

    def watch(self, generator: object) -> None:
        """Take in a generator from outside the trace, which a library can reach."""
        if id(generator) not in self._generators and not _is_global(generator):
            self._generators[id(generator)] = generator
            self._initial[id(generator)] = _state_of(generator)

    def checked(self, name: str, label: str, call: Callable[[], object]) -> Callable[[], object]:
        """Return `call`, of the library's function with this full name, refused if it draws."""
        if name.startswith("torch.") and "torch" not in self.seeded:
            call = functools.partial(_refusing_random_operators, label, call)
        is_global = _may_use_globals(name)
        if not (is_global or (self._generators and name.startswith("torch."))):
            return call

        def compared() -> object:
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
        return states | {key: _state_of(generator) for key, generator in self._generators.items()}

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


def _is_global(generator: object) -> bool:
    homes = (("random", "_inst"), ("numpy.random.mtrand", "_rand"), ("torch", "default_generator"))
    return any(generator is getattr(sys.modules.get(module), name, None) for module, name in homes)


def _global_states() -> States:
    states: States = {"random": random.getstate()}
    if get_state := getattr(sys.modules.get("numpy.random"), "get_state", None):
        states["numpy"] = pickle.dumps(get_state(legacy=False))
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        states["torch"] = generator_state(generator)
    return states


def _state_of(generator: object) -> bytes | None:
    if type(generator).__module__.startswith("torch"):
        return generator_state(generator)
    try:
        return pickle.dumps(generator)
    except (TypeError, NotImplementedError, pickle.PicklingError):
        return None


def _refusing_random_operators(label: str, call: Callable[[], object]) -> object:
    result, has_drawn = run_watching_draws(call)
    if has_drawn:
        raise RANDOM.refusal(label)
    return result
