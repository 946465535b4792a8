"""A kernel's statements in C++, with the plainest jump that each exit allows."""

from __future__ import annotations

import math
from collections.abc import Hashable

from cute_py import ir
from cute_py.emit.cuda.arithmetic import comparison
from cute_py.emit.cuda.calls import call_statement
from cute_py.emit.cuda.expressions import ExpressionEmitter, elements_per_word, word_type
from cute_py.emit.cuda.reads import inlinable_reads
from cute_py.emit.cuda.syntax import (
    Code,
    Level,
    comment,
    indented,
    prefix,
    type_name,
    unsigned_name,
)
from cute_py.emit.cuda.words import WriteHalfWord, WriteWord
from cute_py.errors import CompileError, SourceLine
from cute_py.tensor import float32, uint16

_END_OF_KERNEL = "end of kernel"
_COMMENT_WIDTH = 90
_OPERAND_FENCE = """
#pragma unroll
for (int i = 0; i < count; ++i) asm volatile("" : "+{constraint}"(registers[i]) : : "memory");
"""
_ADVANCE = "return ({U})(({U})stop - i) > ({U})step ? i + step : stop;"
_OPPOSITES = {"lt": ">=", "le": ">", "eq": "!=", "ne": "=="}


class StatementEmitter(ExpressionEmitter):
    """Writes the body of one kernel.

    Each statement is given its `successor`: a token for where control goes after it. An exit whose
    label has the same successor as a loop, a loop's body or the kernel needs no `goto`.
    """

    def __init__(self, kernel: ir.Kernel) -> None:
        super().__init__(kernel)
        self.inlined = inlinable_reads(kernel.body)
        self._successors: dict[ir.Label, Hashable] = {}
        self._loops: list[ir.Label] = []
        self._goto_labels: dict[ir.Label, str] = {}
        self._line: SourceLine | None = None
        self.comments: list[tuple[str, SourceLine]] = []
        """The comments that cite Python, in order. Each covers the code up to the next."""

    def body(self, body: list[ir.Statement], successor: Hashable = _END_OF_KERNEL) -> list[str]:
        """Return the lines of `body`."""
        lines: list[str] = []
        visible = self._visible(body)
        for statement in visible:
            is_block = isinstance(statement, ir.Block)
            if statement.line and statement.line != self._line and not is_block:
                lines.append(self._cite(statement.line, statement.line.text))
            lines += self._statement(
                statement, successor if statement is visible[-1] else statement
            )
        return lines

    def _cite(self, line: SourceLine, code: str = "") -> str:
        self._line = line
        self.comments.append((comment(f"{line}  {code}", _COMMENT_WIDTH), line))
        return self.comments[-1][0]

    def _visible(self, body: list[ir.Statement]) -> list[ir.Statement]:
        return [x for x in body if not (isinstance(x, ir.Read) and x.result in self.inlined)]

    def _nested(self, body: list[ir.Statement], successor: Hashable) -> list[str]:
        with self.names.scope():
            return indented(self.body(body, successor))

    def _statement(self, statement: ir.Statement, successor: Hashable) -> list[str]:
        match statement:
            case ir.Let(value=value):
                return [self.definition(value, self.code(value))]
            case ir.Read(result=result):
                return [self.definition(result, self.read(statement))]
            case WriteWord(registers=registers, index=ir.Expr() as index, value=value):
                return [f"{self.identifiers[registers]}[{self.code(index)}] = {self.code(value)};"]
            case WriteHalfWord(registers=registers, index=ir.Expr() as index, value=value):
                return [self.packed_assignment(registers, uint16, index, value)]
            case ir.Write(registers=registers, index=index, value=value):
                return [self.assignment(registers, index, value)]
            case ir.Call():
                return call_statement(statement, self)
            case ir.Declare(registers=registers):
                return [self._declaration(registers)]
            case ir.OperandFence(registers=registers):
                return [self._operand_fence(registers)]
            case ir.Exit(label=label):
                return [self._jump(label)]
            case ir.If():
                return self._branches(statement, successor)
            case ir.ForEach():
                return self._unrolled(statement)
            case ir.Labelled():
                return self._labelled(statement, successor)
        raise CompileError(
            f"a {type(statement).__name__} statement has no C++ form",
            "Lower the kernel with `checks=False` first.",
        )

    def _declaration(self, registers: ir.Registers) -> str:
        declaration = f"{word_type(registers)} {self.bind(registers)}"
        if registers.size is None:
            return f"{declaration};"
        if elements_per_word(registers) == 1:
            return f"{declaration}[{_word_count(registers)}];"
        # Setting an element reads the rest of its word, which must therefore have a value.
        return f"{declaration}[{_word_count(registers)}] = {{}};  // {registers.dtype}, packed"

    def _operand_fence(self, registers: ir.Registers) -> str:
        signature = f"void fence_operands({word_type(registers)}* registers, int count)"
        body = _OPERAND_FENCE.format(constraint="f" if registers.dtype is float32 else "r")
        arguments = Code(self.identifiers[registers]), Code(str(_word_count(registers)))
        return f"{self.helpers.call(signature, body, *arguments)};"

    def _jump(self, label: ir.Label) -> str:
        successor = self._successors[label]
        if self._loops and successor is self._successors[self._loops[-1]]:
            return "break;"
        if self._loops and successor is self._loops[-1]:
            return "continue;"
        if successor is _END_OF_KERNEL:
            return "return;"
        if label not in self._goto_labels:
            # Numbered here, since the search for a free name is linear in the earlier ones.
            number = len(self._goto_labels) or ""
            self._goto_labels[label] = self.names.permanent(f"after_{label.name}_{number}")
        return f"goto {self._goto_labels[label]};"

    def _branches(self, branch: ir.If, successor: Hashable) -> list[str]:
        head = f"if ({self.code(branch.condition)})"
        if len(branch.then) == 1 and isinstance(branch.then[0], ir.Exit) and not branch.otherwise:
            return [f"{head} {self._jump(branch.then[0].label)}"]
        lines = [f"{head} {{", *self._nested(branch.then, successor)]
        while len(rest := self._visible(branch.otherwise)) == 1 and isinstance(rest[0], ir.If):
            branch = rest[0]
            citation = f"  {self._cite(branch.line)}" if branch.line else ""
            lines.append(f"}} else if ({self.code(branch.condition)}) {{{citation}")
            lines += self._nested(branch.then, successor)
        if rest:
            lines += ["} else {", *self._nested(rest, successor)]
        return [*lines, "}"]

    def _labelled(self, statement: ir.Labelled, successor: Hashable) -> list[str]:
        label = statement.label
        self._successors[label] = successor
        if isinstance(statement, ir.Block):
            lines = self.body(statement.body, successor)
            if label in self._goto_labels:  # a `goto` may not pass a declaration in its own scope
                lines = ["{", *indented(lines), "}"]
        else:
            self._loops.append(label)
            with self.names.scope():
                head, body = self._loop_head(statement)
                lines = [*head, *self._nested(body, label), "}"]
            self._loops.pop()
        return [*lines, f"{self._goto_labels[label]}:;"] if label in self._goto_labels else lines

    def _loop_head(self, loop: ir.Labelled) -> tuple[list[str], list[ir.Statement]]:
        """Return a loop's head and body. A `while` takes a leading exit test into its head."""
        if isinstance(loop, ir.For):
            return self._for_head(loop), loop.body

        def only_leaves(arm: list[ir.Statement]) -> bool:
            return len(arm) == 1 and isinstance(arm[0], ir.Exit) and arm[0].label is loop.label

        body = self._visible(loop.body)
        if body and isinstance(test := body[0], ir.If):
            if only_leaves(test.then):
                return [f"while ({self._negation(test.condition)}) {{"], test.otherwise + body[1:]
            if only_leaves(test.otherwise):
                return [f"while ({self.code(test.condition)}) {{"], test.then + body[1:]
        return ["while (true) {"], body

    def _negation(self, condition: ir.Expr) -> Code:
        if isinstance(condition, ir.Op) and condition not in self.identifiers:
            args = condition.args
            if condition.name == "invert":
                return self.code(args[0])
            if condition.name in _OPPOSITES and args[0].dtype.is_integer:
                return comparison(_OPPOSITES[condition.name], args, list(map(self.code, args)))
        return prefix("!", self.code(condition))

    def _for_head(self, loop: ir.For) -> list[str]:
        start, stop, step = map(self.code, (loop.start, loop.stop, loop.step))
        dtype = loop.index.dtype
        index = self.bind(loop.index)
        advance = f"{index} += {step}"
        if isinstance(loop.step, ir.Const) and loop.step.value == 1:
            advance = f"++{index}"
        elif dtype.max < loop.stop.facts.high - 1 + loop.step.facts.high < math.inf:
            # The last step could pass the end of the type.
            signature = "{T} advance({T} i, {T} step, {T} stop)".format(T=type_name(dtype))
            body = _ADVANCE.format(U=unsigned_name(dtype))
            advance = f"{index} = {self.helpers.call(signature, body, Code(index), step, stop)}"
        test = f"{index} < {stop.at(Level.SUM)}"
        pragma = [] if loop.unroll is None else [f"#pragma unroll {loop.unroll}"]
        return [*pragma, f"for ({type_name(dtype)} {index} = {start}; {test}; {advance}) {{"]

    def _unrolled(self, loop: ir.ForEach) -> list[str]:
        with self.names.scope():
            i = self.bind(loop.index)
            head = f"for ({type_name(loop.index.dtype)} {i} = 0; {i} < {loop.count}; ++{i})"
            body = self.body(loop.body, loop)
        if len(body) == 1 and len(head) + len(body[0]) < _COMMENT_WIDTH:
            return ["#pragma unroll", f"{head} {body[0]}"]
        return ["#pragma unroll", f"{head} {{", *indented(body), "}"]


def _word_count(registers: ir.Registers) -> int:
    return math.ceil((registers.size or 1) / elements_per_word(registers))
