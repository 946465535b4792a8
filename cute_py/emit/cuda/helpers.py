"""The device functions that stand above a kernel: each written once, and only if it is used."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence

from cute_py.emit.cuda.names import Names
from cute_py.emit.cuda.syntax import INDENT, WIDTH, Code, call, filled, indented
from cute_py.hardware import has_feature

_QUALIFIERS = "__device__ __forceinline__"


class Helpers:
    """The functions that one kernel needs, in the order in which it first needs them."""

    def __init__(self, names: Names, arch: str) -> None:
        self.has = functools.partial(has_feature, arch)
        self.definitions: list[str] = []
        self._names = names
        self._defined: dict[Hashable, str] = {}

    def define(self, key: Hashable, wish: str, write: Callable[[str], list[str]]) -> str:
        """Return the name of the function for `key`, which `write(name)` spells out if new."""
        if key not in self._defined:
            name = self._defined[key] = self._names.permanent(wish)
            self.definitions.append("\n".join(write(name)))
        return self._defined[key]

    def call(self, wish: str, result: str, parameters: str, body: str, *arguments: Code) -> Code:
        """Return a call of the function with this signature and body."""

        def write(name: str) -> list[str]:
            return function(result, name, parameters.split(", "), body.strip("\n").splitlines())

        return call(self.define((wish, result, parameters, body), wish, write), *arguments)


def function(result: str, name: str, parameters: list[str], body: Sequence[str]) -> list[str]:
    """Return the lines of a device function."""
    head = [f"{_QUALIFIERS} {result} {name}({', '.join(parameters)}) {{"]
    if len(head[0]) > WIDTH:
        head = [f"{_QUALIFIERS} {result} {name}("]
        head += filled(2 * INDENT, parameters, ") {", 2 * INDENT)
    return [*head, *indented(body), "}"]
