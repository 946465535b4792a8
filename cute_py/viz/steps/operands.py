"""Reading operands that are given as text, and looking into the others."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from cute_py.layout import Layout, Tiler, Token, Tokens, check_depth, flat_modes, is_symbolic

_NESTING = {"(": 1, "[": 1, "<": 1, ")": -1, "]": -1, ">": -1}


def parse_tiler(text: str, symbols: Sequence[Any] = ()) -> Tiler:
    """Return the tiler that `text` spells. Unlike in `Layout.parse`, a shape stays a tuple.

    >>> parse_tiler("(2, 4)"), parse_tiler("(2,4):(1,2)"), parse_tiler("<3:2, _>")
    ((2, 4), Layout((2, 4), (1, 2)), (Layout(3, 2), None))
    """
    cursor, tokens = Tokens(text), []
    while (token := cursor.peek()).kind != "end":
        tokens.append(token)
        cursor.take(token.kind)
    return _tiler(tokens, symbols, 0)


def _tiler(tokens: list[Token], symbols: Sequence[Any], depth: int) -> Tiler:
    check_depth(depth)
    level, closings = 0, []
    entries: list[list[Token]] = [[]]
    for position, token in enumerate(tokens):
        level += _NESTING.get(token.kind, 0)
        if level == 0 and token.kind in _NESTING:
            closings.append(position)
        if level == 0 and token.kind == ",":
            entries.append([])
        else:
            entries[-1].append(token)
    if len(entries) > 1:
        entries = entries if entries[-1] else entries[:-1]
        return tuple(_tiler(entry, symbols, depth + 1) for entry in entries)
    if closings == [len(tokens) - 1] and _NESTING.get(tokens[0].kind) == 1:
        comma = [] if tokens[-2].kind == "," else [Token(",", ",", 0)]
        return _tiler(tokens[1:-1] + comma, symbols, depth) if len(tokens) > 2 else ()
    text = "".join(" " * _apart(a, b) + b.text for a, b in pairwise(tokens[:1] + tokens)).strip()
    if text in ("_", "None"):
        return None
    if any(token.kind == ":" or "layout" in token.text.lower() for token in tokens):
        return Layout.parse(text, symbols)
    if any(token.kind == "name" for token in tokens):  # a formula is a shape only within a tuple
        return Layout.parse(f"({text})", symbols).shape[0]
    return Layout.parse(text).shape


def _apart(before: Token, after: Token) -> bool:
    return after.position > before.position + len(before.text)


def modes_in(value: Any, depth: int = 0) -> list[tuple[Any, ...]]:
    """Return the extent and stride of each leaf of a layout, a tensor or a tiler."""
    value = getattr(value, "layout", value)
    value = getattr(value, "inner", value)
    if isinstance(value, Layout):
        return list(flat_modes(value))
    if isinstance(value, tuple | list):
        check_depth(depth)
        return [mode for entry in value for mode in modes_in(entry, depth + 1)]
    return [(value,)]


def symbols_in(*values: Any) -> list[Any]:
    """Return the SymPy symbols of the operands, for names in text to stand for."""
    numbers = [number for value in values for mode in modes_in(value) for number in mode]
    return [symbol for number in numbers if is_symbolic(number) for symbol in number.free_symbols]
