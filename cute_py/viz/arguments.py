"""What text and plain tuples stand for as arguments: atoms, layouts, tilers and access patterns."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, cast

from cute_py import analysis, atoms, layout as algebra
from cute_py.errors import LayoutError
from cute_py.hardware import VECTOR_BITS, WARP_SIZE
from cute_py.layout import ComposedLayout, Layout, RowMajor, Tiler, Token, ceil_div, leaves, size
from cute_py.tensor import DType, DTypeLike, Tensor

_DECLARATION = re.compile(r"^(using|auto)\s+\w+\s*=|\s|(cute|cutlass)::|\{\}")
_WRAPPED = re.compile(r"(?:MMA|Copy)_(?:Atom|Traits)<(.*?)(?:,(\w+))?>")
_ATOM_NAME = re.compile(r"(SM\d+(_|::)|Universal)[^=]*", re.IGNORECASE)
_COPY_NAME = re.compile("LDSM|STSM|CP_ASYNC|Copy", re.IGNORECASE)
_QUOTES = " \t\r\n\"'`;"
_NESTING = {"(": 1, "[": 1, "<": 1, ")": -1, "]": -1, ">": -1}


def named_atom(text: str, dtype: DTypeLike | None, advice: str) -> object:
    """Return the atom that `text` names as C++ does, or None if it does not look like a name.

    `advice` tells how to give the `dtype` that a copy atom needs.
    """
    name = _DECLARATION.sub("", text.strip(_QUOTES))
    for _ in range(2):  # an atom around traits
        if wrapped := _WRAPPED.fullmatch(name):
            name, element = wrapped.groups()
            if dtype is None and element:  # such as half_t or float_e4m3_t
                dtype = element.removesuffix("_t").removeprefix("float_")
    if not _ATOM_NAME.fullmatch(name):
        return None
    if dtype is None and _COPY_NAME.search(name):
        raise LayoutError(f"the copy atom {name} needs a type", advice)
    return atoms.by_name(name, dtype)


def as_layout(thing: object) -> object:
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


def _is_shape(thing: object) -> bool:
    entries = leaves(tuple(thing) if isinstance(thing, list) else thing)
    return bool(entries) and all(map(algebra.is_integer, entries))


def parse_tiler(text: str, symbols: Sequence[object] = ()) -> Tiler:
    """Return the tiler that `text` spells. Unlike in `Layout.parse`, a shape stays a tuple.

    >>> parse_tiler("(2, 4)"), parse_tiler("(2,4):(1,2)"), parse_tiler("<3:2, _>")
    ((2, 4), Layout((2, 4), (1, 2)), (Layout(3, 2), None))
    """
    cursor = algebra.Tokens(text)
    tokens = []
    while (token := cursor.peek()).kind != "end":
        tokens.append(token)
        cursor.take(token.kind)
    return _tiler(tokens, symbols, 0)


def _tiler(tokens: list[Token], symbols: Sequence[object], depth: int) -> Tiler:
    algebra.check_depth(depth)
    level = 0
    closings = []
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
    text = "".join(_spaced(*pair) for pair in pairwise(tokens[:1] + tokens))
    if text in ("_", "None"):
        return None
    if any(token.kind == ":" or "layout" in token.text.lower() for token in tokens):
        return cast(Layout, Layout.parse(text, symbols))  # The algebra refuses a swizzled one.
    if any(token.kind == "name" for token in tokens):  # a formula is a shape only within a tuple
        return cast(Tiler, Layout.parse(f"({text})", symbols).shape[0])
    return cast(Tiler, Layout.parse(text).shape)


def _spaced(before: Token, token: Token) -> str:
    """Return a token's text, with a space if it does not touch the token before."""
    return f" {token.text}" if token.position > before.position + len(before.text) else token.text


def modes_in(value: object, depth: int = 0) -> list[tuple[object, ...]]:
    """Return the extent and stride of each leaf of a layout, a tensor or a tiler."""
    value = getattr(value, "layout", value)
    value = getattr(value, "inner", value)
    if isinstance(value, Layout):
        return list(algebra.flat_modes(value))
    if isinstance(value, tuple | list):
        algebra.check_depth(depth)
        return [mode for entry in value for mode in modes_in(entry, depth + 1)]
    return [(value,)]


def symbols_in(*values: object) -> list[object]:
    """Return the SymPy symbols of the operands, for names in text to stand for."""
    numbers = [number for value in values for mode in modes_in(value) for number in mode]
    return [name for n in numbers if algebra.is_symbolic(n) for name in n.free_symbols]


def _warp_copy(
    memory: Layout | ComposedLayout, dtype: DType, *, down: bool, vectors: bool
) -> atoms.TiledCopy:
    """Return one warp's copy, with its lanes down a column or along a row until that ends."""
    bits = VECTOR_BITS if vectors else dtype.bits
    values = bits // dtype.bits
    atom = atoms.vector_copy(dtype, bits)
    if len(memory) < 2:
        return atoms.make_tiled_copy(atom, Layout(WARP_SIZE), Layout(values))
    extent = size(memory, 0) if down else ceil_div(size(memory, 1), values)
    first = min(WARP_SIZE, 1 << max(extent - 1, 0).bit_length())
    second = WARP_SIZE // first
    lanes = Layout((first, second)) if down else Layout((second, first), RowMajor)
    return atoms.make_tiled_copy(atom, lanes, Layout((1, values)))


def _ldmatrix_copy(memory: Layout | ComposedLayout, dtype: DType) -> atoms.TiledCopy:
    operand = {8: "int8", 16: "float16", 32: "tfloat32"}.get(dtype.bits)
    if operand is None:
        raise LayoutError(f"ldmatrix does not load {dtype}", "Choose a type of 1, 2 or 4 bytes.")
    mma = atoms.make_tiled_mma(atoms.mma_sync(operand))
    return atoms.make_tiled_copy_A(atoms.ldmatrix(dtype), mma)


PATTERNS: dict[str, Callable[[Layout | ComposedLayout, DType], atoms.TiledCopy]] = {
    "columns": partial(_warp_copy, down=True, vectors=False),
    "rows": partial(_warp_copy, down=False, vectors=False),
    "columns of vectors": partial(_warp_copy, down=True, vectors=True),
    "rows of vectors": partial(_warp_copy, down=False, vectors=True),
    "ldmatrix": _ldmatrix_copy,
}


def as_access(access: object) -> Any:
    """Return the name of a pattern, or else the access with its text parsed. Analysis checks it."""
    if isinstance(access, str) and access.replace(" ", "").isalpha():
        if (name := " ".join(access.lower().split())) not in PATTERNS:
            raise LayoutError(
                f"no access is called {access!r}",
                f"Use one of {', '.join(map(repr, PATTERNS))}, a layout or a TiledCopy.",
            )
        return name
    return as_layout(access)


def resolve_access(
    access: analysis.AccessPattern | str,
    memory: Layout | ComposedLayout | Tensor,
    dtype: DTypeLike | None,
) -> analysis.AccessPattern:
    """Return the copy that the name of a pattern stands for, and any other access as it is."""
    if not isinstance(access, str):
        return access
    layout = memory.layout if isinstance(memory, Tensor) else memory
    algebra.require_numbers(layout, "counting bank conflicts")
    dtype = analysis.element_type(None, memory, dtype, f"the access {access!r}")
    return PATTERNS[access](layout, dtype)
