"""Integers of at most 8 bits to floats, by the exponent-bias trick instead of the slow I2F.

A float whose ulp is 1, such as 1024 in float16, counts in its mantissa. So an integer goes into the
mantissa by a bitwise operation, and a subtraction takes the 1024 away again. Each step is exact.
"""

from collections.abc import Callable
from typing import NamedTuple

from cute_py import ir
from cute_py.emit.cuda.packed.arithmetic import both_halves, holds_exactly, packed_operation
from cute_py.emit.cuda.packed.expressions import operands_of, with_number
from cute_py.emit.cuda.words import ptx, word
from cute_py.hardware import REGISTER_BITS
from cute_py.tensor import DType, bfloat16, float16, float32, int32, uint32

_BYTE = 8
_MANTISSA_BITS = {float16: 10, bfloat16: 7, float32: 23}
_MOST_STEPS = 8  # of a chain of casts and additions


class SmallInteger(NamedTuple):
    """The number `((source & mask) ^ flip) + bias`, where the mask has `width` bits."""

    source: ir.Expr
    width: int
    flip: int
    bias: int

    @property
    def mask(self) -> int:
        return (1 << self.width) - 1

    def fits(self, dtype: DType) -> bool:
        """Return whether a float type holds each of its values exactly."""
        largest = max(abs(self.bias), abs(self.bias + self.mask))
        return dtype in _MANTISSA_BITS and largest <= 2 << _MANTISSA_BITS[dtype]


class Field(NamedTuple):
    """Where some bits lie: in a uint32, from bit `offset` up."""

    word: ir.Expr
    offset: ir.Expr


def small_integer(expr: ir.Expr, steps: int = _MOST_STEPS) -> SmallInteger | None:
    """Return the small integer that a float equals, if it is one. Its zero is positive."""
    if not expr.dtype.is_float or not steps:
        return None
    found = None
    if args := operands_of(expr, "cast"):
        is_integer = args[0].dtype.is_integer
        found = _of_integer(args[0], steps) if is_integer else small_integer(args[0], steps - 1)
    elif (addend := _addend(expr)) is not None:
        found = small_integer(expr.args[0], steps - 1)
        found = found and found._replace(bias=found.bias + addend)
    return found if found and found.fits(expr.dtype) else None


def _addend(expr: ir.Expr) -> int | None:
    """Return the whole constant that `expr` adds to its first operand."""
    args = operands_of(expr, "add", "sub")
    if not (args and isinstance(args[1], ir.Const) and float(args[1].value).is_integer()):
        return None
    return int(args[1].value) if operands_of(expr, "add") else -int(args[1].value)


def _of_integer(expr: ir.Expr, steps: int) -> SmallInteger | None:
    if isinstance(expr, ir.Op) and not expr.wraps and steps:
        first = expr.args[0]
        addend = 0 if expr.name == "cast" and first.dtype.is_integer else _addend(expr)
        if addend is not None and (found := _of_integer(first, steps - 1)):
            return found._replace(bias=found.bias + addend)
    low, high = expr.facts.low, expr.facts.high
    for width in range(1, _BYTE + 1):
        half = 1 << (width - 1)
        if low >= 0 and high < 2 * half:
            args = operands_of(expr, "xor")
            if args and isinstance(args[1], ir.Const):
                return SmallInteger(args[0], width, args[1].value % (2 * half), 0)
            return SmallInteger(expr, width, 0, 0)
        if low >= -half and high < half:
            return SmallInteger(expr, width, half, -half)
    return None


def locate(expr: ir.Expr, width: int, in_array: Callable[[ir.Expr], Field | None]) -> Field:
    """Return where the low `width` bits of an integer lie, before it was shifted and masked."""
    if isinstance(expr, ir.Op) and expr.args[0].dtype.is_integer:
        first, last = expr.args[0], expr.args[-1]
        room = min(first.dtype.bits, REGISTER_BITS) - width
        number = last.value if isinstance(last, ir.Const) else 0
        is_power_of_two = number > 0 and number.bit_count() == 1
        kept = {
            "and": number,
            "mod": number - 1 if is_power_of_two else 0,
            "cast": -1,
            "assume": -1,
        }
        if room >= 0 and ~kept.get(expr.name, 0) % (1 << width) == 0:
            return locate(first, width, in_array)
        shift = last if expr.name == "shr" else None
        if expr.name == "floordiv" and is_power_of_two:
            shift = ir.Const(number.bit_length() - 1, int32)
        if shift and shift.facts.low >= 0 and shift.facts.high <= room:
            inner = locate(first, width + int(shift.facts.high), in_array)
            return Field(inner.word, ir.build("add", inner.offset, ir.cast(shift, uint32)))
    return in_array(expr) or Field(ir.cast(expr, uint32), word(0))


def to_float32(number: SmallInteger, field: Field) -> ir.Expr | None:
    """Return one number as a float32."""
    magic = 1 << _MANTISSA_BITS[float32]
    if not holds_exactly(float32, magic - number.bias):
        return None
    exponent = ir.build("bitcast", ir.constant(magic, float32), dtype=uint32)
    if _is_whole_byte(number, field):
        selector = with_number("add", _byte_index(field), 0x7440)
        bits = ptx("prmt.b32", _flipped_bytes(number, field), exponent, selector)
    else:
        lowered = ir.build("shr", field.word, field.offset)
        bits = ptx("lop3.b32", lowered, word(number.mask), with_number("or", exponent, number.flip))
    biased = ir.build("bitcast", bits, dtype=float32)
    return ir.build("sub", biased, ir.constant(magic - number.bias, float32))


def to_pair(
    number: SmallInteger, low: Field, high: Field, dtype: DType, arch: str
) -> ir.Expr | None:
    """Return two numbers as a word of float16 or bfloat16, if `arch` has its arithmetic."""
    if number.width > _MANTISSA_BITS[dtype]:
        return _bytes_to_bfloat16(number, low, high, arch)
    magic = 1 << _MANTISSA_BITS[dtype]
    if not holds_exactly(dtype, magic - number.bias):
        return None
    exponents = both_halves(magic, dtype)
    if low.word is high.word and _is_whole_byte(number, low) and _is_whole_byte(number, high):
        selector = _selector(low, high, 0x5050)
        biased = ptx("prmt.b32", _flipped_bytes(number, low), exponents, selector)
    else:
        biased = _into_mantissas(_gathered(low, high), number.mask, number.flip, exponents)
    return packed_operation("sub", dtype, arch, biased, both_halves(magic - number.bias, dtype))


def _bytes_to_bfloat16(number: SmallInteger, low: Field, high: Field, arch: str) -> ir.Expr | None:
    """The mantissa holds seven bits. The eighth lands in the exponent, and makes 128 or 256."""
    bits = _gathered(low, high)
    exponents = both_halves(128, bfloat16)
    seven = _into_mantissas(bits, 0x7F, number.flip & 0x7F, exponents)
    eighth = _into_mantissas(bits, 0x80, ~number.flip & 0x80, exponents)
    signed = packed_operation("sub", bfloat16, arch, seven, eighth)  # the flipped byte, less 128
    rest = number.bias + 128
    if signed is None or not rest:
        return signed
    return packed_operation("add", bfloat16, arch, signed, both_halves(rest, bfloat16))


def _into_mantissas(bits: ir.Expr, mask: int, flip: int, exponents: ir.Const) -> ir.Op:
    return ptx("lop3.b32", bits, word(mask * 0x10001), word(exponents.value | flip * 0x10001))


def _gathered(low: Field, high: Field) -> ir.Expr:
    """Return a word whose halves begin with the two fields.

    The permutation moves whole bytes, so that all the nibbles of a word share one shift.
    """
    is_one_byte = low.word is high.word and low.word.facts.high < 1 << _BYTE
    if is_one_byte and low.offset is word(0) and isinstance(high.offset, ir.Const):
        # One multiplication makes two copies that do not overlap.
        return with_number("mul", low.word, 1 + (1 << 16 - high.offset.value))
    words = (ir.build("shr", x.word, with_number("mod", x.offset, _BYTE)) for x in (low, high))
    return ptx("prmt.b32", *words, _selector(low, high, 0x0400))


def _selector(low: Field, high: Field, rest: int) -> ir.Expr:
    """Return the selector of `prmt` that takes bytes 0 and 2 from the fields, plus `rest`."""
    both = ir.build("add", _byte_index(low), with_number("mul", _byte_index(high), 0x100))
    return with_number("add", both, rest)


def _byte_index(field: Field) -> ir.Expr:
    return with_number("floordiv", field.offset, _BYTE)


def _is_whole_byte(number: SmallInteger, field: Field) -> bool:
    return number.width == _BYTE and field.offset.facts.divisor % _BYTE == 0


def _flipped_bytes(number: SmallInteger, field: Field) -> ir.Expr:
    return with_number("xor", field.word, number.flip * 0x01010101)
