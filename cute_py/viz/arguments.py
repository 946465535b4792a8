"""What text and plain tuples stand for, where a thing to draw is expected."""

from __future__ import annotations

import re
from typing import Any

from cute_py import atoms
from cute_py.errors import LayoutError
from cute_py.layout import Layout, is_integer, leaves
from cute_py.viz.patterns import PATTERNS

_DECLARATION = re.compile(r"^(using|auto)\s+\w+\s*=|\s|(cute|cutlass)::|\{\}")
_WRAPPED = re.compile(r"(?:MMA|Copy)_(?:Atom|Traits)<(.*?)(?:,(\w+))?>")
_ATOM_NAME = re.compile(r"(SM\d+(_|::)|Universal)[^=]*", re.IGNORECASE)
_COPY_NAME = re.compile("LDSM|STSM|CP_ASYNC|Copy", re.IGNORECASE)
_QUOTES = " \t\r\n\"'`;"


def named_atom(text: str, dtype: Any, how_to_give_dtype: str) -> Any:
    """Return the atom that `text` names as C++ does, or None if it does not look like a name."""
    name = _DECLARATION.sub("", text.strip(_QUOTES))
    for _ in range(2):  # an atom around traits
        if wrapped := _WRAPPED.fullmatch(name):
            name, dtype = wrapped[1], _plain_type(wrapped[2]) if dtype is None else dtype
    if not _ATOM_NAME.fullmatch(name):
        return None
    if dtype is None and _COPY_NAME.search(name):
        raise LayoutError(f"the copy atom {name} needs a type", how_to_give_dtype)
    return atoms.by_name(name, dtype)


def _plain_type(name: str | None) -> str | None:
    """Return a type of CUTLASS's, such as `half_t`, by the name that it has here."""
    return name and name.removesuffix("_t").removeprefix("float_")


def as_layout(thing: Any) -> Any:
    """Return the layout of text or of a shape, also within a pair, and anything else as it is."""
    if isinstance(thing, str):
        return Layout.parse(thing)
    if isinstance(thing, tuple | list) and _is_shape(thing):
        return Layout(thing)
    if isinstance(thing, tuple) and len(thing) == 2:
        first, second = thing
        if isinstance(second, str) and _is_shape(first):
            return first, Layout.parse(second)
        if isinstance(first, str) and type(second) is int:
            return Layout.parse(first), second
    return thing


def as_access(access: Any) -> Any:
    """Return an access with its text read, unless that is the name of a pattern."""
    if isinstance(access, str) and access.replace(" ", "").isalpha():
        if (name := " ".join(access.lower().split())) not in PATTERNS:
            raise LayoutError(
                f"no access is called {access!r}",
                f"Use one of {', '.join(map(repr, PATTERNS))}, a layout or a TiledCopy.",
            )
        return name
    return as_layout(access)


def _is_shape(thing: Any) -> bool:
    entries = leaves(tuple(thing) if isinstance(thing, list) else thing)
    return bool(entries) and all(map(is_integer, entries))
