"""How C++ spells types, literals, operators and comments."""

import math
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from cute_py.ir import Const, is_narrow_float
from cute_py.tensor import DType, float32

WIDTH = 100
INDENT = "  "

_SIGNED = {8: "signed char", 16: "short", 32: "int", 64: "long long"}
_UNSIGNED = {8: "unsigned char", 16: "unsigned short", 32: "unsigned", 64: "unsigned long long"}
_SUFFIXES = {"uint32": "u", "int64": "ll", "uint64": "ull"}
CONSTRAINTS = {
    **dict.fromkeys(("signed char", "unsigned char", "short", "unsigned short"), "h"),
    **dict.fromkeys(("bool", "int", "unsigned"), "r"),
    **dict.fromkeys(("long long", "unsigned long long", "const void*", "const TensorMap*"), "l"),
    **{"float": "f", "double": "d"},
}
"""The constraint of inline assembly for each C++ type."""

Level = IntEnum("Level", "CONDITIONAL OR AND BITWISE COMPARISON SHIFT SUM PRODUCT PREFIX ATOM")
"""The precedence of operators, from the loosest to the tightest."""
_LEVELS = {
    "||": Level.OR,
    "&&": Level.AND,
    **dict.fromkeys(("&", "|", "^"), Level.BITWISE),
    **dict.fromkeys(("<", "<=", ">", ">=", "==", "!="), Level.COMPARISON),
    **dict.fromkeys(("<<", ">>"), Level.SHIFT),
    **dict.fromkeys(("+", "-"), Level.SUM),
    **dict.fromkeys(("*", "/", "%"), Level.PRODUCT),
}


class Code(NamedTuple):
    """A C++ expression, and the level of its outermost operator."""

    text: str
    level: Level = Level.ATOM

    def __str__(self) -> str:
        return self.text

    def at(self, level: int) -> str:
        """Return the text for a place that needs at least `level`."""
        return self.text if self.level >= level else f"({self.text})"


def infix(a: Code, operator: str, b: Code) -> Code:
    """Apply a binary operator, with parentheses only where C++ or its readers need them."""
    level = _LEVELS[operator]
    if level in (Level.BITWISE, Level.SHIFT):  # few know these levels by heart
        return Code(f"{a.at(Level.PREFIX)} {operator} {b.at(Level.PREFIX)}", level)
    if level is Level.COMPARISON:
        return Code(f"{a.at(Level.SUM)} {operator} {b.at(Level.SUM)}", level)
    if level in (Level.AND, Level.OR):
        left, right = (x.text if x.level is level else x.at(Level.COMPARISON) for x in (a, b))
        return Code(f"{left} {operator} {right}", level)
    return Code(f"{a.at(level)} {operator} {b.at(level + 1)}", level)


def prefix(operator: str, a: Code) -> Code:
    """Apply a unary operator or a cast."""
    would_merge = operator == "-" and a.text.startswith("-")
    return Code(operator + a.at(Level.ATOM if would_merge else Level.PREFIX), Level.PREFIX)


def conditional(condition: Code, a: Code, b: Code) -> Code:
    return Code(f"{condition.at(Level.OR)} ? {a.at(Level.OR)} : {b}", Level.CONDITIONAL)


def call(function: str, *arguments: Code) -> Code:
    return Code(f"{function}({', '.join(argument.text for argument in arguments)})")


def converted(a: Code, dtype: DType) -> Code:
    """Return `a` under a C++ cast to the type that holds `dtype`."""
    return prefix(f"({type_name(dtype)})", a)


def type_name(dtype: DType) -> str:
    """Return the C++ type that holds `dtype`. Narrow floats are held as their bits."""
    if dtype.kind == "bool":
        return "bool"
    if dtype.is_float and not is_narrow_float(dtype):
        return "float" if dtype is float32 else "double"
    return (_SIGNED if dtype.kind == "int" else _UNSIGNED)[dtype.bits]


def unsigned_name(dtype: DType) -> str:
    return _UNSIGNED[dtype.bits]


def literal(constant: Const) -> Code:
    """Return a constant, exactly. Those narrower than 32 bits are ints, as C++ would make them."""
    value = constant.value
    dtype = constant.dtype
    if dtype.kind == "bool":
        return Code("true" if value else "false")
    if dtype.is_integer:
        suffix = _SUFFIXES.get(dtype.name, "")
        if value == dtype.min < -(1 << 16):  # its magnitude is not of this type
            return Code(f"{value + 1}{suffix} - 1", Level.SUM)
        is_mask = value > 0xFFFF and (value & (value + 1) == 0 or dtype.kind == "uint")
        text = f"{value:#x}{suffix}" if is_mask else f"{value}{suffix}"
    elif is_narrow_float(dtype) or not math.isfinite(value):
        bits = int(np.array(value, dtype.numpy).view(f"u{dtype.numpy.itemsize}"))
        if is_narrow_float(dtype):
            return Code(f"{bits:#x}{'u' if dtype.bits == 32 else ''} /* {value:g} */")
        function = "__uint_as_float" if dtype is float32 else "__longlong_as_double"
        return Code(f"{function}({bits:#x} /* {value} */)")
    else:
        text = f"{np.float32(value)!s}f" if dtype is float32 else repr(float(value))
    return Code(text, Level.PREFIX if text.startswith("-") else Level.ATOM)


def asm_body(result: str, ptx: str, inputs: str = "", returned: str = "result") -> str:
    """Return a function's body, in which `ptx` sets `%0`, a variable of the type `result`."""
    operands = f'"={CONSTRAINTS[result]}"(result)' + (f" : {inputs}" if inputs else "")
    return f'{result} result;\nasm("{ptx};" : {operands});\nreturn {returned};'


def comment(text: str, width: int = WIDTH) -> str:
    """Return a one-line comment that no text can break out of."""
    plain = "".join(c if " " <= c <= "~" else "?" for c in text)
    if len(plain) > width - 3:
        plain = plain[: width - 6] + "..."
    return "// " + plain.rstrip("\\/ ")  # a backslash, or its trigraph, would join the next line


def indented(lines: Iterable[str]) -> list[str]:
    return [INDENT + line if line else line for line in lines]


def filled(first: str, items: list[str], last: str, indent: str) -> list[str]:
    """Return `first`, the comma-separated `items` and `last`, on as many lines as they need."""
    lines = [first]
    for position, item in enumerate(items):
        piece = item + ("," if position + 1 < len(items) else last)
        if position and len(lines[-1]) + len(piece) >= WIDTH - len(INDENT):
            lines.append(indent + piece)
        else:
            lines[-1] += f" {piece}" if position else piece
    return lines if items else [first + last]
