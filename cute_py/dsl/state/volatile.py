"""Sources that no guard can watch, and sinks that need no watching."""

from __future__ import annotations

import functools
import io
import random
import re
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from cute_py.dsl.state.trace_rules import (
    LOGGERS,
    Author,
    author_of_class,
    is_value_class,
    per_class,
)
from cute_py.errors import SourceLine, TraceError

_AS_ARGUMENT = "Get the value before the call, and pass it as an argument."


class Source(NamedTuple):
    """Something whose next value cannot be told without taking it."""

    what: str
    advice: str = _AS_ARGUMENT

    def refusal(self, name: str, line: SourceLine | None = None) -> TraceError:
        """Return the error for a read of it through `name`."""
        return TraceError(
            f"`{name}` reads {self.what}, which cannot be watched for changes, so later calls "
            "would keep this call's value",
            self.advice,
            line,
        )


RANDOM = Source(
    "random numbers",
    "Draw them before the call, and pass them as an argument. For the same numbers on every call, "
    "make a seeded generator here.",
)
CLOCK = Source("a clock")
FILES = Source(
    "a file or the operating system",
    f"{_AS_ARGUMENT} To read it only once, do so in a function with @functools.cache.",
)
CONTEXT = Source("all context variables", f"{_AS_ARGUMENT} Or read one variable, with `.get()`.")
ITERATOR = Source("an iterator that was made outside the trace", f"{_AS_ARGUMENT} Or use a tuple.")
OPAQUE = Source("an object whose state is hidden in an extension module")
DEVICE_ARRAY = Source(
    "the elements of an array that is not plain CPU memory",
    "Pass the array as an argument, and read it in the kernel. Or pass `.item()` as an argument.",
)

# By the module and the qualified name of a function or a class.
_SOURCES = {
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
_SINK = re.compile(
    r"builtins\.(print|breakpoint)|time\.sleep|(logging|_?warnings|_py_warnings|pprint|traceback"
    r"|pdb|tqdm|IPython|ipykernel|threading|_thread|concurrent)\..*(?<!\._local)"
    r"|_?io\.\w+\.(write|writelines|flush|close)|_?queue\.\w+\.put\w*"
    rf"|({'|'.join(LOGGERS)})\..*"
)
# Python's own types show their state. Those of the others only describe arrays or schemas.
_TRANSPARENT = (
    *("builtins", "types", "collections", "weakref", "_thread"),
    *("numpy", "torch", "jaxlib", "pydantic_core"),
)
_DATES = re.compile(r"numpy\.datetime64|pandas\.[\w.]*(Timestamp|to_datetime)")
_SEEDABLE = re.compile(r"random\.Random|numpy\.random\.[\w.]*(default_rng|RandomState)")


def full_name(function: Any) -> str:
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
def _source_named(name: str) -> Source | None:
    return next((x for x, pattern in _SOURCES.items() if re.fullmatch(pattern, name)), None)


def source_called(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Source | None:
    """Return what a call of the library's function with this full name reads, if it is such."""
    if _SEEDABLE.fullmatch(name):
        return None if any(x is not None for x in (*args, *kwargs.values())) else RANDOM
    if any(type(x) is str and x in ("now", "today") for x in args) and _DATES.fullmatch(name):
        return CLOCK
    source = _source_named(name)
    if source is FILES and name.endswith(".open"):
        mode = kwargs.get("mode", args[1] if len(args) > 1 else "r")
        return None if isinstance(mode, str) and not {"r", "+"} & set(mode) else FILES
    if source is CLOCK and args and name.endswith(("gmtime", "localtime", "ctime", "mktime")):
        return None
    return None if source is RANDOM and kwargs.get("generator") is not None else source


def source_in(value: Any) -> Source | None:
    """Return what an object from outside the trace is, if its state cannot be seen."""
    kind = type(value)
    if isinstance(value, random.Random) or _is_generator_of_numbers(kind):
        return RANDOM
    if isinstance(value, io.IOBase):
        return FILES
    if isinstance(value, Iterator) and author_of_class(kind) is not Author.USER:
        return ITERATOR
    return OPAQUE if _is_opaque(kind) and not callable(value) else None


def _is_generator_of_numbers(kind: type) -> bool:
    is_torch_generator = kind is getattr(sys.modules.get("torch"), "Generator", None)
    return is_torch_generator or kind.__module__.startswith(("numpy.random", "cupy.random"))


def _is_opaque(kind: type) -> bool:
    """Return whether a class is written in C, and has methods that may read what it hides."""
    base = getattr(kind.__new__, "__self__", object)
    if not isinstance(base, type) or is_value_class(kind) or is_sink_class(base):
        return False
    return base.__module__.partition(".")[0] not in _TRANSPARENT


@functools.lru_cache(1024)
def is_query(name: str) -> bool:
    """Return whether the library's function with this full name may report a setting."""
    return _QUERY.fullmatch(name) is not None


@functools.lru_cache(1024)
def is_sink(name: str) -> bool:
    """Return whether a library's function or class only logs, prints or synchronises."""
    return _SINK.fullmatch(name) is not None


@per_class
def is_sink_class(kind: type) -> bool:
    """Return whether the state of a class's instances is that of logs, locks and the like."""
    return any(is_sink(f"{base.__module__}.{base.__name__}") for base in kind.__mro__)
