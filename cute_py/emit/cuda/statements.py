"""A kernel's statements in C++, with the plainest jump that each exit allows."""

from __future__ import annotations

import math
from collections.abc import Hashable

from cute_py.emit.cuda import conversions
from cute_py.emit.cuda.arithmetic import comparison
from cute_py.emit.cuda.calls import call_statement
from cute_py.emit.cuda.conversions import paired_conversions
from cute_py.emit.cuda.expressions import Expressions, elements_per_word
from cute_py.emit.cuda.syntax import (
    Code,
    Level,
    comment,
    indented,
    prefix,
    type_name,
    unsigned_name,
)
from cute_py.errors import CompileError, SourceLine
from cute_py.ir import (
    Block,
    Call,
    Const,
    Declare,
    Exit,
    Expr,
    For,
    ForEach,
    If,
    Label,
    Labelled,
    Let,
    Op,
    Pin,
    Read,
    Registers,
    Statement,
    Write,
)

_END_OF_KERNEL = "end of kernel"
_COMMENT_WIDTH = 90
_PIN = """
#pragma unroll
for (int i = 0; i < count; ++i) asm volatile("" : "+{constraint}"(registers[i]) : : "memory");
"""
_OPPOSITES = {"lt": ">=", "le": ">", "eq": "!=", "ne": "=="}


class Statements:
    """Writes the body of one kernel.

    Each statement is told its `sequel`: a token for the point where control goes after it. An exit
    whose label has the same sequel as a loop, a loop's body or the kernel needs no `goto`.
    """

    def __init__(self, expressions: Expressions) -> None:
        self.expressions = expressions
        self.names, self.helpers = expressions.names, expressions.helpers
        self.code = expressions.code
        self._sequels: dict[Label, Hashable] = {}
        self._loops: list[Label] = []
        self._goto_labels: dict[Label, str] = {}
        self._staged: dict[Statement, tuple[str, Expr]] = {}
        self._line: SourceLine | None = None
        self.comments: list[tuple[str, SourceLine]] = []
        """The comments that cite Python, in order. Each speaks for the code up to the next."""

    def body(self, body: list[Statement], sequel: Hashable = _END_OF_KERNEL) -> list[str]:
        """Return the lines of `body`."""
        lines: list[str] = []
        visible = self._visible(body)
        for statement, line in zip(visible, _python_lines(visible), strict=True):
            if line and line != self._line and not isinstance(statement, Block):
                lines.append(self._cite(line, line.text))
            lines += self._statement(statement, sequel if statement is visible[-1] else statement)
        return lines

    def _cite(self, line: SourceLine, code: str = "") -> str:
        self._line = line
        self.comments.append((comment(f"{line}  {code}", _COMMENT_WIDTH), line))
        return self.comments[-1][0]

    def _visible(self, body: list[Statement]) -> list[Statement]:
        inlined = self.expressions.inlined
        return [x for x in body if not (isinstance(x, Read) and x.result in inlined)]

    def _nested(self, body: list[Statement], sequel: Hashable) -> list[str]:
        with self.names.scope():
            return indented(self.body(body, sequel))

    def _statement(self, statement: Statement, sequel: Hashable) -> list[str]:
        expressions = self.expressions
        match statement:
            case Let(value=value):
                return [expressions.definition(value, self.code(value))]
            case Read(result=result, registers=registers, index=index):
                return [expressions.definition(result, expressions.element(registers, index))]
            case Write() if statement in self._staged:
                element, source = self._staged[statement]
                return [f"{element} = {self.code(source)};"]
            case Write(registers=registers, index=index, value=value):
                return [expressions.assignment(registers, index, value)]
            case Call():
                return call_statement(statement, expressions)
            case Declare(registers=registers):
                return [self._declaration(registers)]
            case Pin(registers=registers):
                return [self._pin(registers)]
            case Exit(label=label):
                return [self._jump(label)]
            case If():
                return self._branches(statement, sequel)
            case ForEach():
                return self._unrolled(statement)
            case Labelled():
                return self._labelled(statement, sequel)
        raise CompileError(
            f"a {type(statement).__name__} statement has no C++ form",
            "Lower the kernel with `checks=False` first.",
        )

    def _declaration(self, registers: Registers) -> str:
        name, spelled = self.expressions.bind(registers), type_name(registers.dtype)
        if registers.size is None:
            return f"{spelled} {name};"
        if elements_per_word(registers) == 1:
            return f"{spelled} {name}[{_word_count(registers)}];"
        # Setting an element reads the rest of its word, which must therefore have a value.
        return f"unsigned {name}[{_word_count(registers)}] = {{}};  // {registers.dtype}, packed"

    def _pin(self, registers: Registers) -> str:
        spelled = "unsigned" if elements_per_word(registers) > 1 else type_name(registers.dtype)
        body = _PIN.format(constraint="f" if spelled == "float" else "r")
        arguments = Code(self.expressions.identifiers[registers]), Code(str(_word_count(registers)))
        parameters = f"{spelled}* registers, int count"
        return f"{self.helpers.call('pin', 'void', parameters, body, *arguments)};"

    def _jump(self, label: Label) -> str:
        sequel = self._sequels[label]
        if self._loops and sequel is self._sequels[self._loops[-1]]:
            return "break;"
        if self._loops and sequel is self._loops[-1]:
            return "continue;"
        if sequel is _END_OF_KERNEL:
            return "return;"
        if label not in self._goto_labels:
            # Numbered here, since searching for a free name takes longer with each namesake.
            number = len(self._goto_labels) or ""
            self._goto_labels[label] = self.names.permanent(f"after_{label.name}_{number}")
        return f"goto {self._goto_labels[label]};"

    def _branches(self, branch: If, sequel: Hashable) -> list[str]:
        head = f"if ({self.code(branch.condition)})"
        if len(branch.then) == 1 and isinstance(branch.then[0], Exit) and not branch.otherwise:
            return [f"{head} {self._jump(branch.then[0].label)}"]
        lines = [f"{head} {{", *self._nested(branch.then, sequel)]
        while len(rest := self._visible(branch.otherwise)) == 1 and isinstance(rest[0], If):
            branch = rest[0]
            citation = f"  {self._cite(branch.line)}" if branch.line else ""
            lines.append(f"}} else if ({self.code(branch.condition)}) {{{citation}")
            lines += self._nested(branch.then, sequel)
        if rest:
            lines += ["} else {", *self._nested(rest, sequel)]
        return [*lines, "}"]

    def _labelled(self, statement: Labelled, sequel: Hashable) -> list[str]:
        label = statement.label
        self._sequels[label] = sequel
        if isinstance(statement, Block):
            lines = self.body(statement.body, sequel)
            if label in self._goto_labels:  # a `goto` may not pass a declaration in its own scope
                lines = ["{", *indented(lines), "}"]
        else:
            self._loops.append(label)
            with self.names.scope():
                if isinstance(statement, For):
                    head, body = self._counted_head(statement), statement.body
                else:
                    head, body = self._open_head(statement)
                lines = [*head, *self._nested(body, label), "}"]
            self._loops.pop()
        return [*lines, f"{self._goto_labels[label]}:;"] if label in self._goto_labels else lines

    def _open_head(self, loop: Labelled) -> tuple[list[str], list[Statement]]:
        """Return the head of a `while`, which takes in a leading exit test, and what remains."""

        def only_leaves(arm: list[Statement]) -> bool:
            return len(arm) == 1 and isinstance(arm[0], Exit) and arm[0].label is loop.label

        body = self._visible(loop.body)
        if body and isinstance(test := body[0], If):
            if only_leaves(test.then):
                return [f"while ({self._negation(test.condition)}) {{"], test.otherwise + body[1:]
            if only_leaves(test.otherwise):
                return [f"while ({self.code(test.condition)}) {{"], test.then + body[1:]
        return ["while (true) {"], body

    def _negation(self, condition: Expr) -> Code:
        if isinstance(condition, Op) and condition not in self.expressions.identifiers:
            args = condition.args
            if condition.name == "invert":
                return self.code(args[0])
            if condition.name in _OPPOSITES and args[0].dtype.is_integer:
                return comparison(_OPPOSITES[condition.name], args, list(map(self.code, args)))
        return prefix("!", self.code(condition))

    def _counted_head(self, loop: For) -> list[str]:
        start, stop, step = map(self.code, (loop.start, loop.stop, loop.step))
        dtype, index = loop.index.dtype, self.expressions.bind(loop.index)
        advance = f"{index} += {step}"
        if isinstance(loop.step, Const) and loop.step.value == 1:
            advance = f"++{index}"
        elif dtype.max < loop.stop.facts.high - 1 + loop.step.facts.high < math.inf:
            # The last step could pass the end of the type.
            spelled, unsigned = type_name(dtype), unsigned_name(dtype)
            body = (
                f"return ({unsigned})(({unsigned})stop - i) > ({unsigned})step ? i + step : stop;"
            )
            parameters = f"{spelled} i, {spelled} step, {spelled} stop"
            following = self.helpers.call(
                "advance", spelled, parameters, body, Code(index), step, stop
            )
            advance = f"{index} = {following}"
        test = f"{index} < {stop.at(Level.SUM)}"
        pragma = [] if loop.unroll is None else [f"#pragma unroll {loop.unroll}"]
        return [*pragma, f"for ({type_name(dtype)} {index} = {start}; {test}; {advance}) {{"]

    def _unrolled(self, loop: ForEach) -> list[str]:
        expressions = self.expressions
        pairs = [
            (pair, self.names.local(f"{expressions.identifiers[pair.write.registers]}_f32"))
            for pair in paired_conversions(loop)
            if conversions.converts_pairs(pair.write.registers.dtype, self.helpers)
        ]
        lines = [f"float {staging}[{loop.count}];" for _, staging in pairs]
        with self.names.scope():
            i = expressions.bind(loop.index)
            for pair, staging in pairs:
                self._staged[pair.write] = f"{staging}[{i}]", pair.source
            head = f"for ({type_name(loop.index.dtype)} {i} = 0; {i} < {loop.count}; ++{i})"
            body = self.body(loop.body, loop)
        lines.append("#pragma unroll")
        if len(body) == 1 and len(head) + len(body[0]) < _COMMENT_WIDTH:
            lines.append(f"{head} {body[0]}")
        else:
            lines += [f"{head} {{", *indented(body), "}"]
        for pair, staging in pairs:
            target = pair.write.registers
            words = expressions.words(target, pair.start)
            packing = conversions.packed(
                words, Code(staging), loop.count, target.dtype, self.helpers
            )
            lines.append(f"{packing};")
        return lines


def _python_lines(body: list[Statement]) -> list[SourceLine | None]:
    """Return each statement's line. A `Let` with none takes that of the statement it serves."""
    lines: list[SourceLine | None] = []
    for statement in reversed(body):
        serves = lines[-1] if lines and isinstance(statement, Let) else None
        lines.append(statement.line or serves)
    return lines[::-1]


def _word_count(registers: Registers) -> int:
    return math.ceil((registers.size or 1) / elements_per_word(registers))
