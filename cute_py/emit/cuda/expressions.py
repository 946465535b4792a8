"""Values and register elements in C++, under the names that they have been given."""

from __future__ import annotations

from cute_py.emit.cuda import arithmetic, conversions
from cute_py.emit.cuda.declarations import Helpers, Names
from cute_py.emit.cuda.syntax import Code, converted, infix, literal, prefix, type_name
from cute_py.hardware import REGISTER_BITS
from cute_py.ir import (
    Address,
    Const,
    Expr,
    GlobalBuffer,
    Kernel,
    Named,
    Op,
    Read,
    Registers,
    Special,
    Symbol,
)
from cute_py.tensor import int32

_GET = "return ({T})(words[i / {lanes}] >> (i % {lanes} * {bits}));"
_SET = """
const int shift = i % {lanes} * {bits};
words[i / {lanes}] = (words[i / {lanes}] & ~({mask}u << shift)) | ((x & {mask}u) << shift);
"""
_BUILT_IN = {"tid": "threadIdx", "ctaid": "blockIdx", "nctaid": "gridDim", "ntid": "blockDim"}
_SPECIAL = """
int value;
asm("mov.u32 %0, %%{name};" : "=r"(value));
return value;
"""


def elements_per_word(registers: Registers) -> int:
    """Return how many elements share one C++ array element.

    Narrow ones are packed as instructions want them, so that loads feed them with no shuffling.
    """
    dtype = registers.dtype
    is_packed = registers.size is not None and dtype.bits < REGISTER_BITS and dtype.kind != "bool"
    return REGISTER_BITS // dtype.bits if is_packed else 1


class Expressions:
    """Writes the expressions of one kernel."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.names = Names()
        self.helpers = Helpers(self.names, kernel.arch)
        self.identifiers: dict[Named, str] = {}
        self.inlined: dict[Symbol, Read] = {}
        """The reads that are written where their results are used."""

    def bind(self, thing: Named) -> str:
        """Give `thing` the identifier by which it is known from now on."""
        unnamed = isinstance(thing, Op) and thing not in self.kernel.names
        wish = "t" if unnamed else self.kernel.name_of(thing)
        name = self.identifiers[thing] = self.names.local(wish)
        return name

    def definition(self, value: Expr, code: Code) -> str:
        """Return the statement that gives `value` a name."""
        return f"const {type_name(value.dtype)} {self.bind(value)} = {code};"

    def code(self, expr: Expr) -> Code:
        """Return `expr`, by its name if it has one."""
        if isinstance(expr, Const):
            return literal(expr)
        if isinstance(expr, Symbol) and expr in self.inlined:
            read = self.inlined[expr]
            return self.element(read.registers, read.index)
        if expr in self.identifiers or not isinstance(expr, Op):
            return Code(self.identifiers[expr])
        args = [self.code(arg) for arg in expr.args]
        if expr.name == "cast":
            return conversions.cast(expr, args[0], self.helpers)
        if expr.name == "bitcast":
            return conversions.bitcast(expr, args[0])
        return arithmetic.operation(expr, args, self.helpers)

    def special(self, register: Special) -> Code:
        """Return the value of a special register."""
        vector, _, axis = register.name.partition(".")
        if vector in _BUILT_IN:
            return Code(f"{_BUILT_IN[vector]}.{axis}")
        body = _SPECIAL.format(name=register.name)
        return self.helpers.call(f"read_{register.name}", "int", "", body)

    def element(self, registers: Registers, index: Expr | None) -> Code:
        """Return the value of a variable, or of an element of an array."""
        name = self.identifiers[registers]
        if index is None:
            return Code(name)
        if elements_per_word(registers) == 1:
            return Code(f"{name}[{self.code(index)}]")
        dtype, body = registers.dtype, _packing(_GET, registers)
        function, parameters = f"get_{dtype.short}", "const unsigned* words, int i"
        arguments = Code(name), self.code(index)
        return self.helpers.call(function, type_name(dtype), parameters, body, *arguments)

    def assignment(self, registers: Registers, index: Expr | None, value: Expr) -> str:
        """Return the statement that sets a variable, or an element of an array."""
        if index is None or elements_per_word(registers) == 1:
            return f"{self.element(registers, index)} = {self.code(value)};"
        dtype, body = registers.dtype, _packing(_SET, registers)
        parameters = f"unsigned* words, int i, {type_name(dtype)} x"
        arguments = Code(self.identifiers[registers]), self.code(index), self.code(value)
        return f"{self.helpers.call(f'set_{dtype.short}', 'void', parameters, body, *arguments)};"

    def words(self, registers: Registers, start: Expr, skip: int = 0) -> Code:
        """Return a pointer to the machine register that holds element `start + skip`."""
        pointer, lanes = Code(self.identifiers[registers]), elements_per_word(registers)
        if registers.size is None:
            return prefix("&", pointer)
        if isinstance(start, Const):
            skip += start.value
        else:
            first = self.code(start)
            first = first if lanes == 1 else infix(first, "/", Code(str(lanes)))
            pointer = infix(pointer, "+", first)
        return infix(pointer, "+", Code(str(skip // lanes))) if skip else pointer

    def address(self, address: Address) -> Code:
        """Return a pointer into global memory, or the 32-bit address of shared memory."""
        buffer, dtype, offset = address.buffer, address.dtype, address.offset
        base = Code(self.identifiers[buffer])
        scale = dtype.bytes_of(1)
        if isinstance(buffer, GlobalBuffer):
            scale = 1
            if type_name(dtype) != type_name(buffer.dtype):
                const = "" if buffer in self.kernel.written else "const "
                base = prefix(f"({const}{type_name(dtype)}*)", base)
        if isinstance(offset, Const):
            distance = offset.value * scale
            sign = "-" if distance < 0 else "+"
            return infix(base, sign, Code(str(abs(distance)))) if distance else base
        code = self.code(offset)
        if offset.dtype is not int32 and not isinstance(buffer, GlobalBuffer):
            code = converted(code, int32)
        return infix(base, "+", code if scale == 1 else infix(code, "*", Code(str(scale))))


def _packing(template: str, registers: Registers) -> str:
    bits = registers.dtype.bits
    mask = hex((1 << bits) - 1)
    return template.format(
        T=type_name(registers.dtype), lanes=REGISTER_BITS // bits, bits=bits, mask=mask
    )
