"""`printf`: Python's `{}` formats, turned into those of C."""

from __future__ import annotations

import inspect
import itertools
import math
import re
import string
from collections.abc import Sequence
from typing import Protocol, TypeGuard

import numpy as np

from cute_py.atoms import printf as printing
from cute_py.dsl import pytree
from cute_py.dsl.control.loops import RunTimeRange
from cute_py.dsl.control.traceable import traceable
from cute_py.dsl.memory import elements, registers
from cute_py.dsl.threads import block_idx, thread_idx
from cute_py.dsl.trace import kernel_trace
from cute_py.dsl.values import Value, as_expr, condition, where
from cute_py.dsl.variables import Var
from cute_py.errors import SourceLine, TraceError, user_line
from cute_py.hardware import Space
from cute_py.ir import Expr, calls_in
from cute_py.layout import ComposedLayout, Int, Layout, idx2crd, product_each
from cute_py.tensor import Tensor, bool_, float64, int64, uint64

_SPECIFICATION = re.compile(
    r"(?: ?(?P<align>[<>]))?(?P<sign>[-+ ]?)(?P<prefix>#?)(?P<zero>0?)(?P<width>\d*)"
    r"(?P<precision>\.\d+)?(?P<type>[dxXoeEfgG]?)"
)
_PER_LINE = 16  # elements of a tile that has lines of its own
_SHOWN = pytree.CONTAINERS.extended({Tensor: None})
_NUL = "\0"  # stands round each C conversion in a line's text, since C cannot print it


class _Tile(Protocol):
    shape: tuple[int, ...]

    def __gather__(self) -> Tensor: ...


def printf(text: str, /, *args: object, **named: object) -> None:
    """Print a line from each thread that gets here, with `{}` filled in as by `str.format`.

    It takes scalars, tuples, layouts and small tensors, with at most 32 run-time numbers in all.
    It also takes tiles of any size, and then only the block's first thread prints.

    >>> import numpy as np, cute_py as cute
    >>> @cute.kernel
    ... def show(x):
    ...     cute.printf("{} of {}: {:.1f}", cute.thread_idx().x, cute.size(x), x[0])
    >>> show.launch(np.ones(3), grid=1, block=1)
    0 of 3: 1.0
    """
    trace = kernel_trace("cute.printf")
    if not isinstance(text, str):
        raise TraceError("printf starts with a format", 'Write `cute.printf("{}", value)`.')
    for part in (text, *args, *named.values()):
        if isinstance(part, str) and not _is_written_out(part):
            raise TraceError(
                "this text was built by Python, which cannot see run-time values",
                'Instead of an f-string, write `cute.printf("x = {}", x)`.',
            )
    line = _Line(text, args, named)
    if not line.tiles:
        line.print()
    elif len(line.values) + sum(math.prod(x.shape) for x, _ in line.tiles) <= printing.MAX_VALUES:
        _Line(text, args, named, gathers=True).print_once()
    else:
        line.print_once()
        for tile, specification in line.tiles:
            traceable(_print_rows)(tile.__gather__(), specification)
    place = user_line(in_kernel=True)
    trace.once(printf, lambda: trace.finishers.append(lambda: _warn_of_wgmma(place)))


def _print_rows(tensor: Tensor, specification: str) -> None:
    """Print a gathered tile. Each line says where it is from, since those of blocks interleave."""
    *outer, columns = tensor.shape
    whole = columns - columns % _PER_LINE
    text = "block {} [" + "{}, " * len(outer) + "{}:{}] = {:{}}"

    def print_piece(row: tuple[Int, ...], start: Int, count: int) -> None:
        piece = [tensor[*row, start + i] for i in range(count)]
        parts = tuple(block_idx()), *row, start, start + count, piece, specification
        _Line(text, parts, {}).print_once()

    for number in RunTimeRange(math.prod(outer), unroll=1):
        row = idx2crd(number, (*outer[::-1], 1))[-2::-1]  # the last axis counts fastest
        for start in RunTimeRange(0, whole, _PER_LINE, unroll=1):
            print_piece(row, start, _PER_LINE)
        if whole < columns:
            print_piece(row, whole, columns - whole)


def _is_written_out(text: str) -> bool:
    """Whether a caller has `text` as a literal or a global, so that it holds no placeholder."""
    frame = inspect.currentframe()
    while frame is not None:
        constants = (x for c in frame.f_code.co_consts for x in (c if type(c) is tuple else (c,)))
        if any(type(x) is str and x == text for x in (*constants, *frame.f_globals.values())):
            return True
        frame = frame.f_back
    return False


def _warn_of_wgmma(line: SourceLine | None) -> None:
    calls = calls_in(kernel_trace().kernel.body)
    if line and any(call.instruction.effects.completion == "wgmma_group" for call in calls):
        line.warn("printf is a function call, so this kernel's wgmmas will run one at a time")


class _Line:
    """Text and C conversions in turn, and the value of each conversion.

    Unless it `gathers` tiles, it only names them, and notes each with its format in `tiles`.
    """

    def __init__(
        self, text: str, args: Sequence[object], named: dict[str, object], gathers: bool = False
    ) -> None:
        self.values: list[Expr] = []
        self.tiles: list[tuple[_Tile, str]] = []
        self._gathers = gathers
        try:
            text = self._format(text, args, named)
        except (LookupError, ValueError, TypeError, AttributeError) as error:
            raise TraceError(f"the format {text!r} does not suit its arguments: {error}") from None
        text = text.encode(errors="backslashreplace").decode().removesuffix("\n") + "\n"
        self._pieces = tuple(text.split(_NUL))
        if len(self._pieces) > 2 * len(self.values) + 1:
            raise TraceError("printf cannot print the character NUL")

    def print(self) -> None:
        operands = {f"v{i}": value for i, value in enumerate(self.values)}
        dtypes = tuple(value.dtype for value in self.values)
        kernel_trace().call(printing.printf(self._pieces, dtypes), **operands)

    def print_once(self) -> None:
        with kernel_trace().only_if(condition(sum(thread_idx()) == 0)):
            self.print()

    def _format(self, text: str, args: Sequence[object], named: dict[str, object]) -> str:
        formatter = string.Formatter()
        unused = set(range(len(args)))
        numbers = itertools.count()

        def look_up(field: str) -> object:
            field = f"{next(numbers)}{field}" if field[:1] in ("", ".", "[") else field
            value, key = formatter.get_field(field, args, named)
            unused.discard(key)
            return value

        result = ""
        for literal, field, specification, conversion in formatter.parse(text):
            result += literal
            if field is not None:
                value = look_up(field)
                nested = re.sub(r"{(.*?)}", lambda m: str(look_up(m[1])), specification or "")
                if conversion and not _holds_traced(value):
                    value = formatter.convert_field(value, conversion)
                result += self._show(value, nested)
        if unused:
            raise TraceError(
                f"the format {text!r} has no place for argument {min(unused) + 1}",
                "Mark each place with `{}`, not with `%`.",
            )
        return result

    def _show(self, value: object, specification: str, comma: str = ", ") -> str:
        value = value.value if isinstance(value, Var) else value
        if isinstance(value, Value):
            return self._number(value, specification)
        if isinstance(value, Tensor):
            return self._show(_as_lists(value), specification)
        if _is_tile(value):
            if self._gathers:
                return self._show(value.__gather__(), specification)
            self.tiles.append((value, specification))
            return repr(value)
        if isinstance(value, tuple | list):
            items = comma.join([self._show(part, specification, comma) for part in value])
            if isinstance(value, list):
                return f"[{items}]"
            return f"({items},)" if len(value) == 1 and comma == ", " else f"({items})"
        if not _holds_traced(value):
            return format(value, specification)
        if isinstance(value, Layout | ComposedLayout):
            parts = [self._show(part, specification, ",") for part in value._parts()]
            return (":" if isinstance(value, Layout) else " o ").join(parts)
        raise TraceError(
            f"printf cannot show a {type(value).__name__} that holds run-time values",
            "Print its parts.",
        )

    def _number(self, value: Value, specification: str) -> str:
        if len(self.values) == printing.MAX_VALUES:
            raise TraceError(
                f"one printf shows at most {printing.MAX_VALUES} run-time numbers",
                "Print a slice at a time.",
            )
        prefix, conversion, expr = _conversion(value, specification)
        self.values.append(expr)
        return f"{prefix}{_NUL}{conversion}{_NUL}"


def _conversion(value: Value, specification: str) -> tuple[str, str, Expr]:
    """Return the text before a number, its C conversion, and the operand for that."""
    dtype = value.dtype
    match = _SPECIFICATION.fullmatch(specification)
    refusal = TraceError(
        f"printf cannot show a run-time {dtype} with the format {specification!r}",
        "It takes [<>][+ ][#][0][width][.precision] and one of d, e, f, g; and x or o for "
        "integers that are unsigned or known not to be negative.",
    )
    if match is None or (match["align"] and match["zero"]):
        raise refusal
    if dtype is bool_ and not specification:
        return "", "%s", value.expr
    kind = match["type"] or ("g" if dtype.is_float else "d")
    width = match["width"]
    sign = match["sign"].strip("-")
    flags = f"-{sign}" if match["align"] == "<" else sign
    if kind in "eEfgG":
        number = value.to(float64)
        number = where(number != number, float("nan"), number)  # C shows the sign of a NaN
        details = f"{match['prefix']}{match['zero']}{width}{match['precision'] or ''}"
        return "", f"%{flags}{details}{kind}", as_expr(number, float64)
    if dtype.is_float or match["precision"]:
        raise refusal
    prefix = f"0{kind}" if match["prefix"] and kind != "d" else ""
    if kind != "d" or dtype is uint64:
        may_be_negative = dtype.kind == "int" and value.expr.facts.low < 0
        if sign or may_be_negative or (prefix and width and not match["zero"]):
            raise refusal
        width = str(max(int(width) - len(prefix), 1)) if width else ""
        kind = kind.replace("d", "u")
    wide = int64 if kind == "d" else uint64
    return prefix, f"%{flags}{match['zero']}{width}ll{kind}", as_expr(value, wide)


def _is_tile(value: object) -> TypeGuard[_Tile]:
    return hasattr(type(value), "__gather__")


def _holds_traced(value: object) -> bool:
    return any(isinstance(x, Value | Tensor | Var) or _is_tile(x) for x in _SHOWN.leaves(value))


def _as_lists(tensor: Tensor) -> object:
    """Return the elements as nested lists, one level for each mode."""
    count = elements.element_count(tensor)
    held = tensor if tensor.engine.space is Space.COORDINATE else registers.in_registers(tensor)
    indices = np.arange(count).reshape(product_each(tensor.shape), order="F").tolist()
    return pytree.PLAIN_SEQUENCES.map_leaves(indices, held.__getitem__)
