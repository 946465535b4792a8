"""What a C++ file declares: identifiers close to the user's names, and helper functions."""

from __future__ import annotations

import contextlib
import functools
import re
import unicodedata
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence

from cute_py.emit.cuda.syntax import INDENT, WIDTH, Code, call, filled, indented
from cute_py.hardware import has_feature

_KEYWORDS = """
alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t
char32_t class co_await co_return co_yield compl concept const const_cast consteval constexpr
constinit continue decltype default delete do double dynamic_cast else enum explicit export extern
false float for friend goto if inline int long mutable namespace new noexcept not not_eq nullptr
operator or or_eq private protected public register reinterpret_cast requires restrict return short
signed sizeof static static_assert static_cast struct switch template this thread_local throw true
try typedef typeid typename typeof union unsigned using virtual void volatile wchar_t while xor
xor_eq
"""
_BUILT_IN = """
threadIdx blockIdx blockDim gridDim warpSize dim3 size_t main min max assert offsetof linux unix
errno stdin stdout stderr NULL EOF NAN INFINITY va_start va_arg va_end va_copy TensorMap cute_py
"""
_MATH = """
atan2 ceil copysign cos erf exp exp2 expm1 fabs floor fma fmod log log10 log1p log2 pow rint rsqrt
sin sqrt tan tanh trunc
"""
_RESERVED = frozenset((_KEYWORDS + _BUILT_IN + _MATH).split()) | {f"{x}f" for x in _MATH.split()}
_LIKE_A_MACRO = re.compile(r"cuda[A-Z]|CU(DA\w*)?_|NV\w*_|[A-Z0-9]+_(MAX|MIN|BIT)$|M_[A-Z0-9]{2}")


def identifier(name: str) -> str:
    """Return the nearest thing to `name` that C++ allows.

    >>> identifier("größe"), identifier("_tile__λ"), identifier("2d")
    ('grosse', 'tile_lamda', 'v2d')
    """
    if not name.isascii():
        name = "".join(map(_in_ascii, unicodedata.normalize("NFKD", name.replace("ß", "ss"))))
    name = "_".join(re.findall("[A-Za-z0-9]+", name))  # other underscores are the compiler's
    return name if name[:1].isalpha() and not _LIKE_A_MACRO.match(name) else f"v{name}"


def _in_ascii(character: str) -> str:
    description = unicodedata.name(character, "")
    if description.startswith("GREEK"):
        return description.split()[-1].lower()
    return character if character.isascii() else ""


class Identifiers:
    """Hands out identifiers. None hides another, but each is free again after its scope."""

    def __init__(self) -> None:
        self._visible = set(_RESERVED)
        self._ever_used: set[str] = set()
        self._counts: dict[str, int] = {}
        self._undo: list[tuple[str, str, int]] = []

    def local(self, hint: str) -> str:
        """Return a name that lasts until the end of the current scope."""
        stem = identifier(hint)
        first = self._counts.get(stem, 0)
        name, count = self._claim(stem, first, ())
        self._counts[stem] = count + 1
        self._ever_used.add(name)
        self._undo.append((name, stem, first))
        return name

    def permanent(self, hint: str) -> str:
        """Return a name that nothing else has had or will have."""
        return self._claim(identifier(hint), 0, self._ever_used)[0]

    def _claim(self, stem: str, count: int, taken: Collection[str]) -> tuple[str, int]:
        while (name := f"{stem}_{count}" if count else stem) in self._visible or name in taken:
            count += 1
        self._visible.add(name)
        return name, count

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Free the local names made inside, as a pair of braces does."""
        mark = len(self._undo)
        yield
        while len(self._undo) > mark:
            name, stem, self._counts[stem] = self._undo.pop()
            self._visible.remove(name)


class Helpers:
    """The functions that one kernel needs, in the order in which it first needs them."""

    def __init__(self, names: Identifiers, arch: str) -> None:
        self.has = functools.partial(has_feature, arch)
        self.definitions: list[str] = []
        self._names = names
        self._defined: dict[Hashable, str] = {}

    def define(self, key: Hashable, hint: str, write: Callable[[str], list[str]]) -> str:
        """Return the name of the function for `key`, which `write(name)` spells out if new."""
        if key not in self._defined:
            name = self._defined[key] = self._names.permanent(hint)
            self.definitions.append("\n".join(write(name)))
        return self._defined[key]

    def call(self, signature: str, body: str, *arguments: Code) -> Code:
        """Return a call of the function with this `signature`, such as `int twice(int x)`."""
        head, _, parameters = signature.removesuffix(")").partition("(")
        result, _, hint = head.rpartition(" ")

        def write(name: str) -> list[str]:
            return function(result, name, parameters.split(", "), body.strip("\n").splitlines())

        return call(self.define((signature, body), hint, write), *arguments)


def function(result: str, name: str, parameters: list[str], body: Sequence[str]) -> list[str]:
    """Return the lines of a device function."""
    start = f"__device__ __forceinline__ {result} {name}("
    head = [f"{start}{', '.join(parameters)}) {{"]
    if len(head[0]) > WIDTH:
        head = [start, *filled(2 * INDENT, parameters, ") {", 2 * INDENT)]
    return [*head, *indented(body), "}"]
