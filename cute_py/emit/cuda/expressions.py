"""Values and register elements in C++, under the names that they have been given."""

from cute_py import ir
from cute_py.emit.cuda import arithmetic, conversions
from cute_py.emit.cuda.declarations import Helpers, Identifiers
from cute_py.emit.cuda.syntax import Code, asm_body, converted, infix, literal, prefix, type_name
from cute_py.emit.cuda.words import ReadWord, is_ptx, ptx_call
from cute_py.hardware import REGISTER_BITS
from cute_py.tensor import DType, int32

# A signature, and then a body.
_GET = """{T} get_{name}(const unsigned* words, int i)
return ({T})(words[i / {per_word}] >> (i % {per_word} * {bits}));
"""
_SET = """void set_{name}(unsigned* words, int i, {T} x)
const int shift = i % {per_word} * {bits};
words[i / {per_word}] = (words[i / {per_word}] & ~({mask}u << shift)) | ((x & {mask}u) << shift);
"""
_BUILT_IN = {"tid": "threadIdx", "ctaid": "blockIdx", "nctaid": "gridDim", "ntid": "blockDim"}


def elements_per_word(registers: ir.Registers) -> int:
    """Narrow elements are packed as instructions take them, so that loads need no shuffling."""
    dtype = registers.dtype
    is_packed = registers.size is not None and dtype.bits < REGISTER_BITS and dtype.kind != "bool"
    return REGISTER_BITS // dtype.bits if is_packed else 1


def word_type(registers: ir.Registers) -> str:
    """Return the C++ type of the array that holds `registers`."""
    return "unsigned" if elements_per_word(registers) > 1 else type_name(registers.dtype)


class ExpressionEmitter:
    """Writes the expressions of one kernel."""

    def __init__(self, kernel: ir.Kernel) -> None:
        self.kernel = kernel
        self.names = Identifiers()
        self.helpers = Helpers(self.names, kernel.arch)
        self.identifiers: dict[ir.Named, str] = {}
        self.inlined: dict[ir.Symbol, ir.Read] = {}
        """The reads that are written where their results are used."""

    def bind(self, thing: ir.Named) -> str:
        """Give `thing` the identifier by which it is known from now on."""
        name = self.identifiers[thing] = self.names.local(self.kernel.name_of(thing))
        return name

    def definition(self, value: ir.Expr, code: Code) -> str:
        """Return the statement that gives `value` a name."""
        return f"const {type_name(value.dtype)} {self.bind(value)} = {code};"

    def code(self, expr: ir.Expr) -> Code:
        """Return `expr`, by its name if it has one."""
        if isinstance(expr, ir.Const):
            return literal(expr)
        if isinstance(expr, ir.Symbol) and expr in self.inlined:
            return self.read(self.inlined[expr])
        if expr in self.identifiers or not isinstance(expr, ir.Op):
            return Code(self.identifiers[expr])
        if expr.name == "cast":
            return self._cast(expr.args[0], expr.dtype)
        args = [self.code(arg) for arg in expr.args]
        if is_ptx(expr):
            return ptx_call(expr, args, self.helpers)
        if expr.name in ir.DIRECTED_CASTS:
            source = expr.args[0].dtype
            return conversions.directed_cast(expr.name, args[0], source, expr.dtype, self.helpers)
        if expr.name == "bitcast":
            return conversions.bitcast(args[0], expr.args[0].dtype, expr.dtype)
        return arithmetic.operation(expr, args, self.helpers)

    def _cast(self, x: ir.Expr, dtype: DType) -> Code:
        is_inline = isinstance(x, ir.Op) and x not in self.identifiers
        mode = conversions.INTEGER_ROUNDINGS.get(x.name) if isinstance(x, ir.Op) else None
        if mode and is_inline and dtype.is_integer:
            return conversions.to_integer(self.code(x.args[0]), x.dtype, dtype, mode, self.helpers)
        return conversions.cast(self.code(x), x.dtype, dtype, self.helpers)

    def special(self, register: ir.Special) -> Code:
        vector, _, axis = register.name.partition(".")
        if vector in _BUILT_IN:
            return Code(f"{_BUILT_IN[vector]}.{axis}")
        body = asm_body("int", f"mov.u32 %0, %%{register.name}")
        return self.helpers.call(f"int read_{register.name}()", body)

    def read(self, read: ir.Read) -> Code:
        if isinstance(read, ReadWord) and read.index is not None:
            return Code(f"{self.identifiers[read.registers]}[{self.code(read.index)}]")
        return self.element(read.registers, read.index)

    def element(self, registers: ir.Registers, index: ir.Expr | None) -> Code:
        """Return the value of a variable, or of an element of an array."""
        name = self.identifiers[registers]
        if index is None:
            return Code(name)
        if elements_per_word(registers) == 1:
            return Code(f"{name}[{self.code(index)}]")
        return self._packed_access(_GET, registers, registers.dtype, index)

    def assignment(self, registers: ir.Registers, index: ir.Expr | None, value: ir.Expr) -> str:
        """Return the statement that sets a variable, or an element of an array."""
        if index is None or elements_per_word(registers) == 1:
            return f"{self.element(registers, index)} = {self.code(value)};"
        return self.packed_assignment(registers, registers.dtype, index, value)

    def packed_assignment(
        self, registers: ir.Registers, dtype: DType, index: ir.Expr, value: ir.Expr
    ) -> str:
        """Return the statement that sets an element of a packed array, seen as one of `dtype`."""
        return f"{self._packed_access(_SET, registers, dtype, index, value)};"

    def _packed_access(
        self, template: str, registers: ir.Registers, dtype: DType, *operands: ir.Expr
    ) -> Code:
        sizes = {"per_word": REGISTER_BITS // dtype.bits, "bits": dtype.bits}
        mask = hex((1 << dtype.bits) - 1)
        text = template.format(T=type_name(dtype), name=dtype.short, mask=mask, **sizes)
        signature, body = text.split("\n", 1)
        words = Code(self.identifiers[registers])
        return self.helpers.call(signature, body, words, *map(self.code, operands))

    def words(self, registers: ir.Registers, start: ir.Expr, skip: int = 0) -> Code:
        """Return a pointer to the machine register that holds element `start + skip`."""
        pointer = Code(self.identifiers[registers])
        per_word = elements_per_word(registers)
        if registers.size is None:
            return prefix("&", pointer)
        if isinstance(start, ir.Const):
            skip += start.value
        else:
            first = self.code(start)
            first = first if per_word == 1 else infix(first, "/", Code(str(per_word)))
            pointer = infix(pointer, "+", first)
        return infix(pointer, "+", Code(str(skip // per_word))) if skip else pointer

    def pointer_type(self, buffer: ir.GlobalBuffer, dtype: DType) -> str:
        """Return the type of a pointer into `buffer`, const unless the kernel writes to it."""
        return f"{'' if buffer in self.kernel.written else 'const '}{type_name(dtype)}*"

    def address(self, address: ir.Address) -> Code:
        """Return a pointer into global memory, or the 32-bit address of shared memory."""
        buffer = address.buffer
        offset = address.offset
        base = Code(self.identifiers[buffer])
        scale = 1 if isinstance(buffer, ir.GlobalBuffer) else address.dtype.bytes_of(1)
        element = type_name(address.dtype)
        if isinstance(buffer, ir.GlobalBuffer) and element != type_name(buffer.dtype):
            base = prefix(f"({self.pointer_type(buffer, address.dtype)})", base)
        if isinstance(offset, ir.Const):
            distance = offset.value * scale
            sign = "-" if distance < 0 else "+"
            return infix(base, sign, Code(str(abs(distance)))) if distance else base
        code = self.code(offset)
        if offset.dtype is not int32 and not isinstance(buffer, ir.GlobalBuffer):
            code = converted(code, int32)
        return infix(base, "+", code if scale == 1 else infix(code, "*", Code(str(scale))))
