"""Finding out how fast each configuration of a call is: by timing them, or from the disk."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from cute_py.emit import cache, nvrtc
from cute_py.errors import CuteError
from cute_py.ir import calls_in
from cute_py.runtime import driver
from cute_py.runtime.codegen import CURRENT_STREAM
from cute_py.runtime.compiled_kernel import compile_early, full_source
from cute_py.runtime.plan.plan import LaunchPlan, Runner, make_call
from cute_py.runtime.plan.steps import Launch
from cute_py.runtime.signature.arguments import Arguments
from cute_py.runtime.targets import target_on
from cute_py.runtime.tuning.bench import RotatingBuffers, Timer, speed_table

IMPOSSIBLE = (CuteError, AssertionError, ValueError)
"""How a function says that it cannot take a configuration. Anything else is a bug in it."""

_FORMAT = "tuning 1"
_TURN_SECONDS = 0.04
_ROUNDS = 3

Config = Mapping[str, object]


class Tuning(NamedTuple):
    """How each configuration did for one kind of call. It prints as a table."""

    title: str
    configs: Sequence[Config]
    outcomes: Sequence[float | str]
    """For each configuration, its seconds per call, or the reason why it was skipped."""

    @property
    def ranking(self) -> list[int]:
        """The positions of the configurations, from the fastest to those that were skipped."""
        seconds = [math.inf if isinstance(x, str) else x for x in self.outcomes]
        return sorted(range(len(seconds)), key=seconds.__getitem__)

    @property
    def best(self) -> Mapping[str, Any]:
        """The fastest configuration."""
        return dict(self.configs[self.ranking[0]])

    def __repr__(self) -> str:
        rows = [(label(self.configs[i]), self.outcomes[i]) for i in self.ranking]
        timed = [(name, x) for name, x in rows if not isinstance(x, str)]
        skipped = [f"{name}  skipped: {x}" for name, x in rows if isinstance(x, str)]
        return "\n".join([self.title, *speed_table(timed, timed[0][1]), *skipped])


def label(config: Config) -> str:
    """Return a configuration as keyword arguments."""
    return ", ".join(f"{name}={stable_text(value)}" for name, value in config.items()) or "defaults"


def stable_text(value: object) -> str:
    """Return a value's `repr`, without the addresses that differ between processes."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def reason(error: Exception) -> str:
    """Return why a configuration is impossible, in a line."""
    return error.problem if isinstance(error, CuteError) else f"{type(error).__name__}: {error}"


class Trials:
    """One call on a GPU, traced with each configuration."""

    def __init__(
        self,
        function: Callable[..., object],
        configs: Sequence[Config],
        arguments: Arguments,
        gpu: driver.Gpu,
        title: str,
    ) -> None:
        self._gpu = gpu
        self._configs = configs
        self._arguments = arguments
        self._title = title
        self._plans: dict[int, LaunchPlan] = {}
        self.errors: dict[int, Exception] = {}
        target = target_on(arguments.device)
        for index, config in enumerate(configs):
            with self._attempt(index):
                self._plans[index] = LaunchPlan(
                    functools.partial(function, **config), arguments, target
                )
        self.guards = [plan.guards for plan in self._plans.values()]
        sources = [
            f"{index}\n{full_source(launch.compiled(self._gpu))}"
            for index, plan in self._plans.items()
            for launch in plan.launches
        ]
        compiler = str(nvrtc.nvrtc_version())
        parts = (self._gpu.name, target.arch, compiler, title, *map(label, configs), *sources)
        self._key = cache.make_key(_FORMAT, *parts)

    @contextlib.contextmanager
    def _attempt(self, index: int) -> Iterator[None]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The winner warns when the call compiles it.
            try:
                yield
            except IMPOSSIBLE as error:
                self.errors[index] = error
                self._plans.pop(index, None)

    def recall(self) -> Tuning | None:
        """Return what an earlier process found for the same kernels and GPU, if any did."""
        try:
            (text,) = cache.load(self._key) or [b""]
            outcomes = json.loads(text)
            times = [x for x in outcomes if not isinstance(x, str)]
            is_sound = len(outcomes) == len(self._configs) and min(times) > 0
        except (ValueError, TypeError):
            return None
        return Tuning(self._title, self._configs, outcomes) if is_sound else None

    def run(self, name: str) -> Tuning | None:
        """Compile and time all that can run, and store the result. It is None if none can."""
        self._gpu.synchronize()  # An earlier fault is no configuration's, and inputs must be ready.
        self._compile(name)
        runners: dict[int, Runner] = {}
        for index, plan in list(self._plans.items()):
            for launch in plan.launches:
                launch.stream = CURRENT_STREAM  # Only the current stream is timed.
            with self._attempt(index):
                runners[index] = plan.runners(self._arguments)[0]
        seconds = self._time(runners, name) if runners else {}
        if not seconds:
            return None
        outcomes = [seconds.get(i) or reason(self.errors[i]) for i in range(len(self._configs))]
        cache.store(self._key, [json.dumps(outcomes).encode()])
        return Tuning(self._title, self._configs, outcomes)

    def _launches(self) -> list[Launch]:
        return [launch for plan in self._plans.values() for launch in plan.launches]

    def _compile(self, name: str) -> None:
        kernels = [launch.compiled(self._gpu) for launch in self._launches()]
        progress = _progress_bar(f"compiling {name}", len(kernels), "kernel")
        with progress, ThreadPoolExecutor(os.cpu_count()) as pool:  # NVRTC releases the GIL.
            for _ in pool.map(compile_early, kernels):
                progress.update()

    def _time(self, runners: dict[int, Runner], name: str) -> dict[int, float]:
        bound = self._arguments.bound
        launches = self._launches()
        buffers = RotatingBuffers(bound.values)
        timer = Timer(buffers)
        written = {slot for launch in launches for slot in launch.use.written}
        updated = written & {slot for launch in launches for slot in _read_slots(launch)}
        # What is larger than the cache needs no rotation, so only what is written needs a copy.
        only = written if timer.sets_needed == 1 else None
        sets = [buffers.replicate(only) for _ in range(timer.sets_needed)]
        inputs = [(Arguments(bound._replace(values=values)), starts) for values, starts in sets]
        reset = [(i, x) for i, x in enumerate(buffers.regions) if updated.intersection(x.members)]

        def call(runner: Runner, arguments: Arguments, starts: list[int]) -> None:
            for position, region in reset:  # A counter, say, must not run past its list.
                buffers.restore(region, starts[position])
            make_call(runner, arguments)

        calls = {index: functools.partial(call, runner) for index, runner in runners.items()}
        for index, function in calls.items():
            with self._attempt(index):
                function(*inputs[0])
            self._gpu.synchronize()
        calls = {index: function for index, function in calls.items() if index in self._plans}
        with _progress_bar(f"timing {name}", len(calls) * (1 + _ROUNDS), "turn") as progress:
            seconds, _ = timer.compare(
                list(calls.values()), inputs, _TURN_SECONDS, _ROUNDS, after_turn=progress.update
            )
        return dict(zip(calls, seconds, strict=True))


def _progress_bar(title: str, total: int, unit: str) -> Any:
    with warnings.catch_warnings():  # a notebook without widgets gets a bar of text
        warnings.simplefilter("ignore")
        from tqdm.auto import tqdm
    return tqdm(desc=title, total=total, unit=unit, leave=False, disable=None)  # None: not in logs


def _read_slots(launch: Launch) -> list[int]:
    """Return the arrays whose contents a kernel may depend on."""
    read = {
        call.buffer_of(name)
        for call in calls_in(launch.kernel.body)
        for name in call.operands
        if call.instruction.effects.may_read(name)
    }
    return [source.slot for source in launch.sources if source.parameter in read]
