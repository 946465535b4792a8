"""What libraries read and write besides their arguments.

A volatile input, such as a clock, cannot be guarded, so reading one is refused. A query reads a
setting, and its guard asks again. An output-only function, such as a logger's, needs no guard.
`Draws` finds the random numbers that a library draws without reporting it.
"""

from __future__ import annotations

import functools
import io
import pickle
import random
import re
import sys
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from cute_py.dsl.state.trace_rules import LOGGERS, is_user_class, is_value_class, per_class
from cute_py.errors import SourceLine, TraceError
from cute_py.tensor.interop.torch import generator_state, run_watching_draws

GLOBAL_GENERATORS = ("random", "numpy", "torch")
"""The libraries whose global random generator a trace may seed, and then use."""
_AS_ARGUMENT = "Get the value before the call, and pass it as an argument."


class VolatileInput(NamedTuple):
    """An input whose next value cannot be known without consuming it."""

    what: str
    advice: str = _AS_ARGUMENT

    def refusal(self, name: str, line: SourceLine | None = None) -> TraceError:
        return TraceError(
            f"`{name}` reads {self.what}, which cannot be watched for changes, so later calls "
            "would keep this call's value",
            self.advice,
            line,
        )


RANDOM = VolatileInput(
    "random numbers",
    "Draw them before the call, and pass them as an argument. For the same numbers on every call, "
    "make a seeded generator here.",
)
CLOCK = VolatileInput("a clock")
FILES = VolatileInput(
    "a file or the operating system",
    f"{_AS_ARGUMENT} To read it only once, do so in a function with @functools.cache.",
)
CONTEXT = VolatileInput(
    "all context variables", f"{_AS_ARGUMENT} Or read one variable, with `.get()`."
)
ITERATOR = VolatileInput(
    "an iterator that was made outside the trace", f"{_AS_ARGUMENT} Or use a tuple."
)
OPAQUE = VolatileInput("an object whose state is hidden in an extension module")
DEVICE_ARRAY = VolatileInput(
    "the elements of an array that is not plain CPU memory",
    "Pass the array as an argument, and read it in the kernel. Or pass `.item()` as an argument.",
)

# By the module and the qualified name of a function or a class.
_INPUTS = {
    RANDOM: r"secrets\..*|uuid\.uuid[1467]|(posix|nt)\.(urandom|getrandom)|random\.SystemRandom.*"
    r"|(numpy|cupy)\.random(\.mtrand|\._\w+)?\.[a-z]\w*(?<!default_rng)(?<!seed)"
    r"|torch\.(\w+\.)?(rand(n|int|perm)?(_like)?|normal|bernoulli|multinomial|poisson)",
    CLOCK: r"time\.(\w*time|monotonic|perf_counter)(_ns)?|timeit\..*"
    r"|datetime\.date(time)?\.(now|utcnow|today)",
    CONTEXT: r"_?contextvars\.copy_context",
    FILES: r"(_?io|codecs|gzip|bz2|lzma|shelve)\.open|builtins\.input|(subprocess|socket|glob)\..*"
    r"|(posix|nt)\.(open|read|l?stat|listdir|scandir|readlink|system)|os\.(walk|popen)"
    r"|genericpath\.get\w+|urllib\.request\..*|sqlite3\.connect|pandas\..*\.read_\w+"
    r"|pathlib\.(\w+\.)?Path\w*\.(open|read_\w+|l?stat|iterdir|r?glob|walk)"
    r"|configparser\.\w+\.read|torch\.(serialization\.load|\w+\.from_file)"
    r"|numpy\.(\w+\.)*(load|loadtxt|genfromtxt|fromfile|memmap)",
}
# What these return depends on settings or on the system, and asking again is quick and harmless.
_QUERY = re.compile(
    r"(torch|numpy|sys|logging|threading|decimal|locale)\.([\w.]+\.)?_?(get|is|are)\w*"
    r"(?<!_properties)(?<!_capability)(?<!_name)(?<!_available)(?<!_supported)"
    r"|torch\.(cuda\.current_device|backends\.[\w.]+_enabled)"
    r"|os\.getenv|(posix|nt)path\.expand(user|vars)|shutil\.which|tempfile\.gettempdir"
    r"|(posix|nt)\.(getcwd|getpid)|_?contextvars\.ContextVar\.get"
    r"|(genericpath|pathlib)\.[\w.]*(exists|is_?file|is_?dir)"
)
_OUTPUT_ONLY = re.compile(
    r"builtins\.(print|breakpoint)|time\.sleep|(logging|_?warnings|_py_warnings|pprint|traceback"
    r"|pdb|tqdm|IPython|ipykernel|threading|_thread|concurrent)\..*(?<!\._local)"
    r"|_?io\.\w+\.(write|writelines|flush|close)|_?queue\.\w+\.put\w*"
    rf"|({'|'.join(LOGGERS)})\..*"
)
# Python's own types show their state. Those of the others only describe arrays or schemas.
_PYTHON_TYPES = ("builtins", "types", "collections", "weakref", "_thread")
_TRANSPARENT = (*_PYTHON_TYPES, "numpy", "torch", "jaxlib", "pydantic_core")
_DATES = re.compile(r"numpy\.datetime64|pandas\.[\w.]*(Timestamp|to_datetime)")
_SEEDABLE = re.compile(r"random\.Random|numpy\.random\.[\w.]*(default_rng|RandomState)")


def full_name(function: object) -> str:
    """Return the module and the qualified name of a library's function, method or class."""
    module = getattr(function, "__module__", None)
    name = getattr(function, "__qualname__", "")
    if isinstance(function, types.BuiltinMethodType) and module is None:
        owner = function.__self__
        kind = owner if isinstance(owner, type) else type(owner)
        base = next((x for x in kind.__mro__ if function.__name__ in vars(x)), kind)
        module = "torch" if name.startswith("_VariableFunctionsClass") else base.__module__
        name = f"{base.__name__}.{function.__name__}"
    return f"{module}.{name}"


@functools.lru_cache(1024)
def _input_named(name: str) -> VolatileInput | None:
    return next((x for x, pattern in _INPUTS.items() if re.fullmatch(pattern, name)), None)


def input_of_call(
    name: str, args: Sequence[object], kwargs: Mapping[str, object]
) -> VolatileInput | None:
    """Return the volatile input that the library's function with this full name reads, if any."""
    if _SEEDABLE.fullmatch(name):
        return None if any(x is not None for x in (*args, *kwargs.values())) else RANDOM
    if any(type(x) is str and x in ("now", "today") for x in args) and _DATES.fullmatch(name):
        return CLOCK
    source = _input_named(name)
    if source is FILES and name.endswith(".open"):
        mode = kwargs.get("mode", args[1] if len(args) > 1 else "r")
        return None if isinstance(mode, str) and not {"r", "+"} & set(mode) else FILES
    if source is CLOCK and args and name.endswith(("gmtime", "localtime", "ctime", "mktime")):
        return None
    return None if source is RANDOM and kwargs.get("generator") is not None else source


def input_in(value: object) -> VolatileInput | None:
    """Return the volatile input that an external object is, if its state cannot be seen."""
    kind = type(value)
    is_torch_generator = kind is getattr(sys.modules.get("torch"), "Generator", None)
    is_array_generator = kind.__module__.startswith(("numpy.random", "cupy.random"))
    if isinstance(value, random.Random) or is_torch_generator or is_array_generator:
        return RANDOM
    if isinstance(value, io.IOBase):
        return FILES
    if isinstance(value, Iterator) and not is_user_class(kind):
        return ITERATOR
    return OPAQUE if _is_opaque(kind) and not callable(value) else None


def _is_opaque(kind: type) -> bool:
    """Return whether a class is written in C, and has methods that may read what it hides."""
    base = getattr(kind.__new__, "__self__", object)
    if not isinstance(base, type) or is_value_class(kind) or is_output_only_class(base):
        return False
    return base.__module__.partition(".")[0] not in _TRANSPARENT


@functools.lru_cache(1024)
def is_query(name: str) -> bool:
    """Return whether the library's function with this full name may report a setting."""
    return _QUERY.fullmatch(name) is not None


@functools.lru_cache(1024)
def is_output_only(name: str) -> bool:
    """Return whether a library's function or class only logs, prints or synchronises."""
    return _OUTPUT_ONLY.fullmatch(name) is not None


@per_class
def is_output_only_class(kind: type) -> bool:
    """Return whether the state of a class's instances is that of logs, locks and the like."""
    return any(is_output_only(f"{base.__module__}.{base.__name__}") for base in kind.__mro__)


def count_described(name: str, count: int) -> int:
    """Return of how many of its `count` first arguments a function reads just shape and type."""
    if name.endswith((".is_tensor", ".finfo", ".iinfo", ".result_type")):
        return count
    return 1 if name.endswith("_like") else 0


def hidden_settings(package: str) -> tuple[Callable[[], object], ...]:
    """Return a query for each setting that any function of a package may read."""
    if package == "torch":
        return sys.modules["torch"].get_default_dtype, _cpu_autocast
    if package in ("decimal", "_decimal"):
        return (_decimal_context,)
    return (_mpmath_precision,) if package == "mpmath" else ()


def _cpu_autocast() -> object:
    torch = sys.modules["torch"]
    return torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")


def _decimal_context() -> object:
    """Return all that results depend on. The flags only record what has happened."""
    context = sys.modules["decimal"].getcontext()
    limits = context.Emin, context.Emax, context.clamp
    return context.prec, context.rounding, *limits, context.capitals, *context.traps.values()


def _mpmath_precision() -> object:
    return sys.modules["mpmath"].mp.prec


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
