"""What instruction selection adds to the IR: accesses to whole words, and PTX as an operation.

Only the emitter sees these. They have no meaning in the simulator.
"""

from cute_py import ir
from cute_py.emit.cuda.declarations import Helpers
from cute_py.emit.cuda.syntax import CONSTRAINTS, Code, asm_body, type_name
from cute_py.tensor import DType, uint32

# The name of the C++ function and the operands, where they do not follow from the opcode.
_FORMS = {
    "mov.b32": ("join", "%0, {%1, %2}"),
    "lop3.b32": ("and_xor", "%0, %1, %2, %3, 0x6a"),  # (a & b) ^ c
    "prmt.b32": ("permute_bytes", "%0, %1, %2, %3"),
}
_MODIFIERS = ("rn", "NaN", "satfinite")


class ReadWord(ir.Read):
    """Read a uint32 from an array of packed elements. Its index counts words."""


class WriteWord(ir.Write):
    """Write a uint32 to an array of packed elements. Its index counts words."""


class WriteHalfWord(ir.Write):
    """Write a uint16 to an array of packed bytes. Its index counts pairs."""


def word(value: int) -> ir.Const:
    return ir.Const(value, uint32)


def ptx(opcode: str, *args: ir.Expr, dtype: DType = uint32) -> ir.Op:
    """Return the result of one pure instruction."""
    return ir.Op(opcode, args, dtype, ir.Facts.of_type(dtype))


def is_ptx(op: ir.Op) -> bool:
    return "." in op.name


def ptx_call(op: ir.Op, args: list[Code], helpers: Helpers) -> Code:
    """Return the call of a function around the instruction of `op`."""
    name = "_".join(part for part in op.name.split(".") if part not in _MODIFIERS)
    operands = ", ".join(f"%{position}" for position in range(len(args) + 1))
    name, operands = _FORMS.get(op.name, (name, operands))
    types = {parameter: type_name(x.dtype) for parameter, x in zip("abc", op.args, strict=False)}
    inputs = ", ".join(f'"{CONSTRAINTS[spelled]}"({x})' for x, spelled in types.items())
    parameters = ", ".join(f"{spelled} {x}" for x, spelled in types.items())
    result = type_name(op.dtype)
    body = asm_body(result, f"{op.name} {operands}", inputs)
    return helpers.call(f"{result} {name}({parameters})", body, *args)
