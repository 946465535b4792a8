"""Rewrite a loop so that each iteration does the work of two, in packed instructions."""

from __future__ import annotations

import functools
from dataclasses import replace

from cute_py import ir
from cute_py.emit.cuda.expressions import elements_per_word
from cute_py.emit.cuda.packed import arithmetic, small_integers
from cute_py.emit.cuda.packed.expressions import (
    are_a_pair,
    are_equal,
    operands_of,
    rebuilt,
    substitute,
    with_number,
)
from cute_py.emit.cuda.packed.small_integers import Field
from cute_py.emit.cuda.words import ReadWord, WriteHalfWord, WriteWord, ptx, word
from cute_py.hardware import has_feature
from cute_py.tensor import DType, as_dtype, bfloat16, float8_e5m2, float16, float32, uint16, uint32

_Two = tuple[ir.Expr, ir.Expr]
_HALVES = (float16, bfloat16)
_PAIRED_ROUNDINGS = {"cast": "rn", "cast_zero": "rz"}


def in_pairs(loop: ir.ForEach, arch: str, names: dict[ir.Named, str]) -> ir.ForEach | None:
    """Return a loop of reads and writes with half the iterations, unless that gains nothing."""
    if loop.count % 2:
        return None
    pairing = _Pairing(loop, arch, names)
    for statement in loop.body:
        pairing.add(statement)
    return pairing.loop if pairing.gains else None


def _iterations(loop: ir.ForEach, paired: ir.ForEach) -> _Two:
    """Return the two iterations of `loop` for each of `paired`: if possible, those of one word."""

    def at_distance(distance: int) -> _Two:
        group = with_number("mul", with_number("floordiv", paired.index, distance), 2 * distance)
        first = ir.build("add", group, with_number("mod", paired.index, distance))
        return first, with_number("add", first, distance)

    accesses = (x for kind in (ir.Write, ir.Read) for x in loop.body if isinstance(x, kind))
    for access in accesses:
        if access.index is None or elements_per_word(access.registers) == 1:
            continue
        for distance in (x for x in range(1, paired.count + 1) if paired.count % x == 0):
            low, high = (substitute(access.index, {loop.index: x}) for x in at_distance(distance))
            if are_a_pair(low, high, paired):
                return at_distance(distance)
    return at_distance(1)


class _Pairing:
    """Each value of the old loop becomes two scalars, and a narrow float also one packed pair.

    Dead code elimination later keeps only the forms that are used.
    """

    def __init__(self, old: ir.ForEach, arch: str, names: dict[ir.Named, str]) -> None:
        count = old.count // 2
        index = ir.Symbol("pair", old.index.dtype, ir.Facts(0, count - 1))
        self.loop = ir.ForEach(index, count, [], line=old.line)
        self.gains = False
        self._arch = arch
        self._names = names
        self._scalars: dict[ir.Expr, _Two] = {old.index: _iterations(old, self.loop)}
        self._pairs: dict[ir.Expr, ir.Expr] = {}
        self._fields: dict[ir.Expr, Field] = {}
        """For the elements that the new loop reads from packed arrays, where they lie."""
        self._varying: set[ir.Expr] = set()
        """The old values that depend on what the loop reads."""

    def add(self, statement: ir.Statement) -> None:
        for root in statement.expressions():
            for expr in ir.subexpressions(root, set(self._scalars)):
                self._translate(expr)
        if isinstance(statement, ir.Read):
            self._read(statement)
        elif isinstance(statement, ir.Write):
            self._write(statement)

    def _read(self, read: ir.Read) -> None:
        old = read.result
        self._varying.add(old)
        indices = (None, None) if read.index is None else self._scalars[read.index]
        low, high = (ir.Symbol(old.name, old.dtype, old.facts) for _ in indices)
        self.loop.body.append(replace(read, result=low, index=indices[0]))
        if indices[0] and indices[1] and are_equal(indices[0], indices[1], self.loop):
            high = low
        else:
            self.loop.body.append(replace(read, result=high, index=indices[1]))
        self._scalars[old] = low, high
        if read.index is not None and elements_per_word(read.registers) > 1:
            self._read_words(read, self._scalars[read.index])

    def _read_words(self, read: ir.Read, indices: _Two) -> None:
        per_word = elements_per_word(read.registers)
        dtype = read.result.dtype
        positions = [with_number("floordiv", index, per_word) for index in indices]
        is_pair = are_a_pair(*indices, self.loop)
        shares_word = is_pair or are_equal(positions[0], positions[1], self.loop)
        words = [ir.Symbol("word", uint32) for _ in range(1 if shares_word else 2)]
        for result, position in zip(words, positions, strict=False):
            self.loop.body.append(ReadWord(result, read.registers, position, line=read.line))
        scalars = self._scalars[read.result]
        for scalar, index, source in zip(scalars, indices, (words[0], words[-1]), strict=True):
            slot = ir.cast(with_number("mod", index, per_word), uint32)
            self._fields[scalar] = Field(source, with_number("mul", slot, dtype.bits))
        if is_pair and dtype.bits == 16:
            self._pairs[read.result] = words[0]
        elif is_pair:
            self._pairs[read.result] = ir.cast(ir.build("shr", *self._fields[scalars[0]]), uint16)

    def _write(self, write: ir.Write) -> None:
        assert write.index is not None
        indices = self._scalars[write.index]
        if write.value in self._pairs and are_a_pair(*indices, self.loop):
            kind = WriteWord if write.value.dtype.bits == 16 else WriteHalfWord
            position = with_number("floordiv", indices[0], 2)
            pair = self._pairs[write.value]
            self.loop.body.append(kind(write.registers, pair, position, line=write.line))
            return
        for value, index in zip(self._scalars[write.value], indices, strict=True):
            self.loop.body.append(replace(write, value=value, index=index))

    def _translate(self, expr: ir.Expr) -> None:
        low, high = (rebuilt(expr, [self._scalars[x][i] for x in expr.args]) for i in range(2))
        self._scalars[expr] = low, high
        if not self._varying.isdisjoint(expr.args):
            self._varying.add(expr)
        if low is expr or not isinstance(expr, ir.Op) or not expr.dtype.is_float:
            return
        if expr.dtype is float32:
            self._scalars[expr] = self._widened(expr) or (low, high)
        elif (pair := self._packed(expr)) is not None:
            self.gains = True
            self._pairs[expr] = pair
            self._scalars[expr] = _split(pair, expr.dtype)
        if expr in self._names:
            for new in (self._pairs[expr],) if expr in self._pairs else self._scalars[expr]:
                self._names.setdefault(new, self._names[expr])

    def _widened(self, expr: ir.Op) -> _Two | None:
        """Return a float32 that comes from a float8 or from a small integer."""
        if (halves := self._float8_as_float16(expr)) is not None:
            low, high = (ir.cast(x, float32) for x in _split(halves, float16))
        elif found := self._small_integer(expr):
            number, *fields = found
            first, second = (small_integers.to_float32(number, field) for field in fields)
            if first is None or second is None:
                return None
            low, high = first, second
        else:
            return None
        self.gains = True
        return low, high

    def _packed(self, expr: ir.Op) -> ir.Expr | None:
        """Return the pair of a narrow float, if an instruction makes it."""
        dtype = expr.dtype
        if expr.name not in _PAIRED_ROUNDINGS or expr.args[0].dtype is not float32:
            return None
        low, high = self._scalars[expr.args[0]]
        if dtype.bits == 8 and has_feature(self._arch, "fp8"):
            return ptx(f"cvt.rn.satfinite.{dtype.short}x2.f32", high, low, dtype=uint16)
        if dtype not in _HALVES:
            return None
        if expr.name == "cast" and (pair := self._without_float32(expr)) is not None:
            return pair
        if has_feature(self._arch, "bf16"):
            return ptx(f"cvt.{_PAIRED_ROUNDINGS[expr.name]}.{dtype.short}x2.f32", high, low)
        return None

    def _without_float32(self, cast: ir.Op) -> ir.Expr | None:
        dtype = cast.dtype
        [wide] = cast.args
        if dtype is float16 and (halves := self._float8_as_float16(wide)) is not None:
            return halves
        found = self._small_integer(cast)
        if found and (pair := small_integers.to_pair(*found, dtype, self._arch)) is not None:
            return pair
        if isinstance(wide, ir.Op) and wide.name in arithmetic.OPERATIONS:
            words = [x for arg in wide.args if (x := self._operand(arg, dtype)) is not None]
            if len(words) == len(wide.args):
                return arithmetic.packed_operation(wide.name, dtype, self._arch, *words)
        return None

    def _operand(self, wide: ir.Expr, dtype: DType) -> ir.Expr | None:
        """Return a float32 as a pair of `dtype`, if that loses nothing."""
        if isinstance(wide, ir.Const) and arithmetic.holds_exactly(dtype, wide.value):
            return arithmetic.both_halves(wide.value, dtype)
        args = operands_of(wide, "cast")
        return self._pair(args[0]) if args and args[0].dtype is dtype else None

    def _float8_as_float16(self, wide: ir.Expr) -> ir.Expr | None:
        args = operands_of(wide, "cast")
        if not (args and args[0].dtype.is_float and args[0].dtype.bits == 8):
            return None
        pair = self._pair(args[0])
        if has_feature(self._arch, "fp8"):
            return ptx(f"cvt.rn.f16x2.{args[0].dtype.short}x2", pair)
        if args[0].dtype is float8_e5m2:  # the upper byte of a float16
            return ptx("prmt.b32", ir.cast(pair, uint32), word(0), word(0x1404))
        return None

    def _small_integer(
        self, expr: ir.Expr
    ) -> tuple[small_integers.SmallInteger, Field, Field] | None:
        # One that depends only on indices is better left for the C++ compiler to fold.
        number = small_integers.small_integer(expr) if expr in self._varying else None
        if number is None:
            return None
        locate = functools.partial(small_integers.locate, in_array=self._fields.get)
        low, high = (locate(x, number.width) for x in self._scalars[number.source])
        return number, low, high

    def _pair(self, narrow: ir.Expr) -> ir.Expr:
        if narrow in self._pairs:
            return self._pairs[narrow]
        low, high = self._scalars[narrow]
        if narrow.dtype.bits == 16:
            return ptx("mov.b32", low, high)
        low, high = (
            ir.cast(ir.build("bitcast", x, dtype=as_dtype("u8")), uint16) for x in (low, high)
        )
        return ir.build("or", low, with_number("shl", high, 8))


def _split(pair: ir.Expr, dtype: DType) -> _Two:
    unsigned = as_dtype(f"uint{dtype.bits}")
    parts = pair, with_number("shr", pair, dtype.bits)
    low, high = (ir.build("bitcast", ir.cast(x, unsigned), dtype=dtype) for x in parts)
    return low, high
