"""A readable listing of a kernel."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Protocol, runtime_checkable

from cute_py.errors import SourceLine
from cute_py.ir import statements as ir
from cute_py.ir.choice import Choice
from cute_py.ir.expr import Const, Expr, Op, Special

_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%"},
    **{"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"},
    **{"lt": "<", "le": "<=", "eq": "==", "ne": "!="},
}
_COMMENT_COLUMN = 70


def format_kernel(kernel: ir.Kernel) -> str:
    """Return the listing of a lowered kernel, with the Python line wherever that changes."""
    printer = Printer(kernel)
    parameters = ", ".join(map(printer.parameter, kernel.parameters))
    cluster = f", cluster {kernel.cluster}" if kernel.cluster else ""
    launch = f"for {kernel.arch}, block {kernel.block}{cluster}"
    lines = [f"kernel {kernel.name}({parameters}) {launch}:"]
    for buffer in kernel.shared:
        extent = f"{buffer.bytes} bytes of {buffer.element} at {buffer.start}"
        lines.append(f"  shared {printer.name(buffer)}: {extent}")
    return "\n".join([*lines, *printer.body(kernel.body, "  "), ""])


@runtime_checkable
class Describes(Protocol):
    """A statement of a higher level than threads, which prints itself."""

    def describe(self, printer: "Printer") -> str: ...


class Printer:
    """Gives things their names in one listing."""

    def __init__(self, kernel: ir.Kernel) -> None:
        self.kernel = kernel
        self.names: dict[ir.Named | ir.Label, str] = {}
        self.taken: Counter[str] = Counter()
        self.line: SourceLine | None = None

    def body(self, body: list[ir.Statement], indent: str) -> Iterator[str]:
        for statement in body:
            text = indent + self.statement(statement)
            if statement.line not in (None, self.line):
                self.line = statement.line
                text = f"{text:{_COMMENT_COLUMN}}  # {self.line}"
            yield text
            for position, nested in enumerate(statement.bodies):
                if position and nested:
                    yield f"{indent}else:"
                yield from self.body(nested, indent + "  ")

    def statement(self, statement: ir.Statement) -> str:
        if isinstance(statement, Describes):
            return statement.describe(self)
        return _FORMATS[type(statement)](self, statement)

    def name(self, thing: ir.Named | ir.Label) -> str:
        if thing not in self.names:
            stem = thing.name if isinstance(thing, ir.Label) else self.kernel.name_of(thing)
            self.names[thing] = f"{stem}.{self.taken[stem]}" if self.taken[stem] else stem
            self.taken[stem] += 1
        return self.names[thing]

    def typed(self, thing: Expr | ir.Registers) -> str:
        return f"{self.name(thing)}: {thing.dtype}"

    def parameter(self, parameter: ir.KernelParameter) -> str:
        if isinstance(parameter, ir.TensorMap):
            return f"{self.name(parameter)}: map of {parameter.format.dtype}{parameter.format.box}"
        if isinstance(parameter, ir.GlobalBuffer):
            return f"{self.name(parameter)}: {parameter.dtype}*"
        return self.typed(parameter)

    def expr(self, expr: Expr, nested: bool = False) -> str:
        if isinstance(expr, Const):
            return repr(expr.value)
        if isinstance(expr, Special):
            return f"%{expr.name}"
        if expr in self.names or not isinstance(expr, Op):
            return self.name(expr)
        if expr.name in _INFIX:
            text = f" {_INFIX[expr.name]} ".join(self.expr(arg, True) for arg in expr.args)
            return f"({text})" if nested else text
        function = {"cast": f"{expr.dtype}", "bitcast": f"as_{expr.dtype}"}.get(expr.name)
        return f"{function or expr.name}({', '.join(map(self.expr, expr.args))})"

    def element(self, registers: ir.Registers, index: Expr | None) -> str:
        return self.name(registers) + ("" if index is None else f"[{self.expr(index)}]")

    def operand(self, operand: ir.Operand) -> str:
        if isinstance(operand, ir.Address):
            return f"&{self.memory(operand.buffer)}<{operand.dtype}>[{self.expr(operand.offset)}]"
        if isinstance(operand, ir.Fragment):
            count = len(operand.offsets)
            offsets = f":{count}" if operand.offsets == tuple(range(count)) else operand.offsets
            return f"{self.name(operand.registers)}[{self.expr(operand.start)} +{offsets}]"
        return self.expr(operand) if isinstance(operand, Expr) else self.memory(operand)

    def memory(self, memory: ir.Memory | Choice[ir.Memory]) -> str:
        if not isinstance(memory, Choice):
            return self.name(memory)
        return f"({' | '.join(map(self.name, memory.candidates))} by {self.expr(memory.selector)})"

    def call(self, call: ir.Call) -> str:
        results = call.results()
        operands = (f"{k}={self.operand(x)}" for k, x in call.operands.items() if x not in results)
        text = f"{call.instruction.name}({', '.join(operands)})"
        if results:
            text = f"{', '.join(map(self.typed, results))} = {text}"
        return text if call.guard is None else f"{text} if {self.expr(call.guard)}"

    def declare(self, statement: ir.Declare) -> str:
        size = statement.registers.size
        return f"var {self.typed(statement.registers)}" + ("" if size is None else f"[{size}]")

    def let(self, statement: ir.Let) -> str:
        value = self.expr(statement.value)  # before it has a name
        return f"{self.typed(statement.value)} = {value}"

    def counted_loop(self, loop: ir.For) -> str:
        bounds = ", ".join(map(self.expr, loop.expressions()))
        unroll = "" if loop.unroll is None else f" unroll {loop.unroll}"
        return f"for {self.name(loop.index)} in range({bounds}){unroll} as {self.name(loop.label)}:"


_FORMATS: dict[type[ir.Statement], Callable[[Printer, Any], str]] = {
    ir.Declare: Printer.declare,
    ir.Let: Printer.let,
    ir.Call: Printer.call,
    ir.For: Printer.counted_loop,
    ir.Read: lambda p, s: f"{p.typed(s.result)} = {p.element(s.registers, s.index)}",
    ir.Write: lambda p, s: f"{p.element(s.registers, s.index)} <- {p.expr(s.value)}",
    ir.OperandFence: lambda p, s: f"fence_operands {p.name(s.registers)}",
    ir.Assert: lambda p, s: f"assert {p.expr(s.condition)}, {s.message!r}",
    ir.Agreement: lambda p, s: f"check that blocks agree on {', '.join(map(p.expr, s.values))}",
    ir.Check: lambda p, s: f"check {p.expr(s.condition)}, {s.message!r}",
    ir.Exit: lambda p, s: f"exit {p.name(s.label)}",
    ir.If: lambda p, s: f"if {p.expr(s.condition)}:",
    ir.Group: lambda p, s: "group:",
    ir.Block: lambda p, s: f"block {p.name(s.label)}:",
    ir.Loop: lambda p, s: f"loop {p.name(s.label)}:",
    ir.ForEach: lambda p, s: f"for each {p.name(s.index)} in range({s.count}):",
}
