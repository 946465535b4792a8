"""Check that in a recorded kernel each use of a value is dominated by its definition."""

from cute_py.errors import SourceLine, TraceError
from cute_py.ir import statements as ir
from cute_py.ir.expr import Expr, Special, Symbol, subexpressions

MAX_DEPTH = 100  # the passes, the emitter and the simulator recurse through nested bodies


def verify(kernel: ir.Kernel) -> None:
    """Raise a `TraceError` at the first line that uses something which is out of scope."""
    _Verifier(kernel).body(kernel.body)


class _Verifier:
    def __init__(self, kernel: ir.Kernel) -> None:
        self.kernel = kernel
        self.name_of = kernel.name_of
        self.inputs: set[ir.Named] = {*kernel.parameters, *kernel.shared}
        self.declared: set[ir.Registers] = set()
        self.enclosing: list[ir.Statement] = []
        self.definitions: dict[Symbol, tuple[SourceLine | None, ir.Statement | None]] = {}
        """The line that defined each symbol, and the statement whose body it lives in."""
        self.valid: set[Expr] = set()
        self.scopes: list[list[Expr]] = [[]]
        """For each open body, the expressions that stop being valid at its end."""
        self.depths: dict[Expr, int] = {}

    def body(self, body: list[ir.Statement]) -> None:
        for statement in body:
            if isinstance(statement, ir.Group):
                self.body(statement.body)
                continue
            self.check_uses(statement)
            if isinstance(statement, ir.Declare):
                self.declared.add(statement.registers)
            for result in statement.results():
                self.define(result, statement.line)
            for nested in statement.bodies:
                self.nested_body(nested, statement)

    def nested_body(self, body: list[ir.Statement], owner: ir.Statement) -> None:
        if len(self.scopes) > MAX_DEPTH:
            raise TraceError(
                f"run-time control flow is nested more than {MAX_DEPTH} deep here",
                "Use a loop in place of recursion or of a long chain of conditions.",
                owner.line,
            )
        self.enclosing.append(owner)
        self.scopes.append([])
        if isinstance(owner, ir.For | ir.ForEach):
            self.define(owner.index, owner.line)
        self.body(body)
        self.valid.difference_update(self.scopes.pop())
        self.enclosing.pop()

    def define(self, symbol: Symbol, line: SourceLine | None) -> None:
        if symbol in self.definitions:
            raise TraceError(f"`{self.name_of(symbol)}` is defined twice", line=line)
        self.definitions[symbol] = line, self.enclosing[-1] if self.enclosing else None
        self.valid.add(symbol)
        self.depths[symbol] = len(self.enclosing)
        self.scopes[-1].append(symbol)

    def check_uses(self, statement: ir.Statement) -> None:
        for root in statement.expressions():
            for expr in subexpressions(root, self.valid):
                if isinstance(expr, Symbol):
                    self.check_input(expr, statement)
                self.depths[expr] = max((self.depths[arg] for arg in expr.args), default=0)
                self.scopes[self.depths[expr]].append(expr)
        for registers in statement.storage():
            if registers not in self.declared:
                raise TraceError(
                    f"the registers `{self.name_of(registers)}` were not made in this kernel",
                    "Registers last for one kernel. Make them in the kernel that uses them.",
                    statement.line,
                )
        if isinstance(statement, ir.Call):
            for name in statement.operands:
                for buffer in statement.candidates_of(name):
                    self.check_input(buffer, statement)
        elif isinstance(statement, ir.Exit):
            label = statement.label
            if not any(isinstance(x, ir.Labelled) and x.label is label for x in self.enclosing):
                problem = f"this jump leaves `{label.name}`, which it is not inside"
                raise TraceError(problem, line=statement.line)

    def check_input(self, thing: ir.Named, user: ir.Statement) -> None:
        """Refuse `thing`, which has no definition in scope, unless it is an input."""
        if isinstance(thing, Symbol) and thing in self.definitions:
            line, owner = self.definitions[thing]
            is_loop = isinstance(owner, ir.Loop | ir.For | ir.ForEach)
            construct = "`if`" if isinstance(owner, ir.If) else "loop" if is_loop else "block"
            raise TraceError(
                f"this uses `{self.name_of(thing)}`, a run-time value from {line or 'above'}, "
                f"outside the {construct} in which it was computed",
                "To carry it out, assign it to a plain local variable, or to a `cute.Var` made "
                "beforehand. A list or an attribute cannot carry it.",
                user.line,
            )
        if thing not in self.inputs and not isinstance(thing, Special):
            raise TraceError(
                f"`{self.name_of(thing)}` does not exist at this point of `{self.kernel.name}`: "
                "it comes from another kernel or from the host function",
                "Pass it to the kernel as an argument.",
                user.line,
            )
