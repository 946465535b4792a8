"""Short ways to write IR by hand."""

from cute_py.atoms import Effects, Instruction
from cute_py.ir import (
    Call,
    Const,
    Expr,
    Facts,
    For,
    ForEach,
    Fragment,
    Kernel,
    Label,
    Symbol,
    build,
    format_kernel,
    verify,
)
from cute_py.ir.passes import lower
from cute_py.tensor import int32

RECORD = Instruction("record", "mov.b32 _, $value;", effects=Effects())


def number(value):
    return value if isinstance(value, Expr) else Const(value, int32)


def op(name, *args):
    return build(name, *map(number, args))


def call(instruction, guard=None, **operands):
    operands = {name: number(x) if isinstance(x, int) else x for name, x in operands.items()}
    return Call(instruction, operands, guard)


def record(value):
    """A statement with an effect, which keeps `value` alive."""
    return call(RECORD, value=value)


def fragment(registers, count=None, start=0):
    return Fragment(registers, number(start), tuple(range(count or registers.size)))


def for_each(count, make_body):
    index = Symbol("i", int32, Facts(0, count - 1))
    return ForEach(index, count, make_body(index))


def for_range(stop, make_body):
    index = Symbol("k", int32, Facts(0))
    return For(Label("loop"), make_body(index), index, number(0), number(stop), number(1))


def kernel(body, parameters=(), arch="sm_90a", **fields):
    return Kernel("example", arch, (128, 1, 1), None, list(parameters), body=body, **fields)


def lowered(body, parameters=(), checks=False, **fields):
    recorded = kernel(body, parameters, **fields)
    verify(recorded)
    return lower(recorded, checks=checks)


def listing(body, parameters=(), **fields):
    """Return the lines of the lowered body."""
    lines = format_kernel(lowered(body, parameters, **fields)).splitlines()
    return [line[2:] for line in lines[1:]]
