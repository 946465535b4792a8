"""Instructions in C++: each form becomes a function around its PTX."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Callable
from dataclasses import replace
from string import Template
from typing import NamedTuple, TypeVar

from cute_py.atoms import LIST_ITEM, Instruction
from cute_py.emit.cuda.declarations import Identifiers, function
from cute_py.emit.cuda.expressions import ExpressionEmitter, elements_per_word, word_type
from cute_py.emit.cuda.syntax import (
    CONSTRAINTS,
    INDENT,
    WIDTH,
    Code,
    call,
    conditional,
    converted,
    filled,
    indented,
    infix,
    prefix,
    type_name,
)
from cute_py.errors import CompileError
from cute_py.hardware import Space
from cute_py.ir import Address, Call, Choice, Const, Fragment, Memory, Operand, TensorMap
from cute_py.tensor import int32

_Memory = TypeVar("_Memory", bound=Memory)

_CARRIERS = {"bool": "int", "signed char": "short", "unsigned char": "unsigned short"}
"""The types for which inline assembly has no register, and the types that carry them."""


class _Slot(NamedTuple):
    """All that the function around an instruction needs to know of one operand."""

    name: str
    access: str
    """The constraint's modifier: "" if it is read, "=" if written, and "+" if both."""
    type: str
    words: tuple[int, ...] | None = None
    """For a fragment, the positions of its machine registers."""

    @property
    def is_result(self) -> bool:
        return self.access == "=" and self.words is None


def call_statement(statement: Call, emitter: ExpressionEmitter) -> list[str]:
    """Return the lines that execute an instruction and name its results."""
    instruction = statement.instruction
    if instruction.hint:
        instruction = replace(instruction, ptx=instruction.ptx_for(emitter.kernel.arch))
    slots = tuple(_slot(name, x, instruction) for name, x in statement.operands.items())
    key = instruction.name, instruction.ptx, instruction.effects, slots
    name = emitter.helpers.define(
        key, instruction.name, lambda name: _Wrapper(instruction, slots).definition(name)
    )
    operands = list(zip(slots, statement.operands.values(), strict=True))
    arguments = [_argument(x, emitter) for slot, x in operands if not slot.is_result]
    guard = None if statement.guard is None else emitter.code(statement.guard)
    results = statement.results()
    if len(results) == 1:
        code = call(name, *arguments)
        code = code if guard is None else conditional(guard, code, Code("0"))
        return [emitter.definition(results[0], code)]
    lines = [f"{type_name(x.dtype)} {emitter.bind(x)} = 0;" for x in results]
    arguments += [_argument(x, emitter) for slot, x in operands if slot.is_result]
    condition = "" if guard is None else f"if ({guard}) "
    return lines + filled(f"{condition}{name}(", [x.text for x in arguments], ");", 2 * INDENT)


def _slot(name: str, operand: Operand, instruction: Instruction) -> _Slot:
    access = "=" if name in instruction.outputs else "+" if name in instruction.updates else ""
    if isinstance(operand, TensorMap | Choice):
        return _Slot(name, "", "const TensorMap*")
    if isinstance(operand, Address):
        return _Slot(name, "", "const void*" if operand.space is Space.GLOBAL else "int")
    if not isinstance(operand, Fragment):
        return _Slot(name, access, type_name(operand.dtype))
    per_word = elements_per_word(operand.registers)
    first = min(operand.offsets)
    words = tuple((offset - first) // per_word for offset in operand.offsets[::per_word])
    return _Slot(name, access, word_type(operand.registers), words)


def _argument(operand: Operand, emitter: ExpressionEmitter) -> Code:
    if isinstance(operand, TensorMap):
        return prefix("&", Code(emitter.identifiers[operand]))
    if isinstance(operand, Choice):
        return _chosen(operand, lambda x: _argument(x, emitter), emitter)
    if isinstance(operand, Address):
        return _address(operand, emitter)
    if isinstance(operand, Fragment):
        return emitter.words(operand.registers, operand.start, min(operand.offsets))
    return emitter.code(operand)


def _address(address: Address, emitter: ExpressionEmitter) -> Code:
    choice = address.buffer
    if not isinstance(choice, Choice):
        return emitter.address(address)
    offset = emitter.code(address.offset)
    if address.space is Space.GLOBAL:
        zero = Const(0, int32)
        base = _chosen(choice, lambda x: emitter.address(Address(x, address.dtype, zero)), emitter)
    else:
        base = emitter.code(choice.selector)
        offset = offset if address.offset.dtype is int32 else converted(offset, int32)
        offset = infix(offset, "*", Code(str(address.dtype.bytes_of(1))))
    return infix(base, "+", offset)


def _chosen(
    choice: Choice[_Memory], pointer: Callable[[_Memory], Code], emitter: ExpressionEmitter
) -> Code:
    """Return the `pointer` of the candidate that the selector picks."""
    *others, (last, _) = choice.options.selectors().items()
    code = pointer(last)
    for memory, number in reversed(others):
        is_picked = infix(emitter.code(choice.selector), "==", emitter.code(number))
        code = conditional(is_picked, pointer(memory), code)
    return code


class _Wrapper:
    """The function for one form of an instruction. Several results come back by reference."""

    def __init__(self, instruction: Instruction, slots: tuple[_Slot, ...]) -> None:
        if instruction.until:
            slots = (*slots, _Slot(instruction.until, "=", "bool"))
        self.instruction = instruction
        self.slots = slots
        self.names = Identifiers()
        self.variables = {slot: self.names.local(slot.name) for slot in slots}
        self.results = [slot for slot in slots if slot.is_result]
        self.written: list[str] = []
        self.read: list[str] = []
        self.lists: dict[str, list[str]] = {}
        self.locals: list[str] = []
        self.endings: list[str] = []
        self.ptx_before: list[str] = []
        self.ptx_after: list[str] = []

    def definition(self, name: str) -> list[str]:
        in_order = sorted(self.slots, key=lambda slot: not slot.access)  # outputs come first
        ptx = self._substitute({slot.name: self._bind(slot) for slot in in_order})
        parameters = [self._parameter(slot) for slot in self.slots if not slot.is_result]
        if len(self.results) > 1:
            parameters += [f"{slot.type}& {self.variables[slot]}" for slot in self.results]
        result = self.results[0].type if len(self.results) == 1 else "void"
        assembly = self._assembly([*self.ptx_before, *ptx.splitlines(), *self.ptx_after])
        if self.instruction.until:
            loop = ["do {", *indented(assembly), f"}} while (!{self.variables[self.slots[-1]]});"]
            lines = self.instruction.afterwards.splitlines()
            afterwards = [f'asm volatile("{line}" ::: "memory");' for line in lines]
            return function("void", name, parameters, [*self.locals, *loop, *afterwards])
        return function(result, name, parameters, [*self.locals, *assembly, *self.endings])

    def _parameter(self, slot: _Slot) -> str:
        if slot.words is None:
            return f"{slot.type} {self.variables[slot]}"
        return f"{'' if slot.access else 'const '}{slot.type}* {self.variables[slot]}"

    def _substitute(self, spellings: dict[str, str]) -> str:
        def item(match: re.Match[str]) -> str:
            return self.lists[match[1]][int(match[2])] if match[1] else match[0]

        try:
            ptx = LIST_ITEM.sub(item, self.instruction.ptx.replace("%", "%%"))
            return Template(ptx).substitute(spellings)
        except (LookupError, ValueError) as error:
            raise CompileError(
                f"the PTX of `{self.instruction.name}` has a `$` that names no operand: {error}",
                f"Its operands are {', '.join(spellings) or 'none'}. Write `$$` for a dollar sign.",
            ) from None

    def _bind(self, slot: _Slot) -> str:
        """Hand an operand to the assembly, and return how the PTX refers to it."""
        variable = self.variables[slot]
        if slot.words is not None:
            registers = [self._register(slot, f"{variable}[{word}]") for word in slot.words]
            self.lists[slot.name] = registers
            return f"{{{', '.join(registers)}}}"
        carrier = _CARRIERS.get(slot.type, slot.type)
        if slot.is_result and len(self.results) == 1:
            self.locals.append(f"{carrier} {variable};")
            self.endings.append(f"return {variable};")
        elif carrier != slot.type and slot.access:
            original = variable
            variable = self.names.local(f"{original}_bits")
            self.locals.append(f"{carrier} {variable} = {original};")
            self.endings.insert(0, f"{original} = {variable};")
        elif carrier != slot.type:
            variable = f"({carrier}){variable}"
        register = self._register(slot, variable)
        if slot.type != "bool":
            return register
        predicate = f"is_{self.variables[slot]}"
        self.ptx_before.append(f".reg .pred {predicate};")
        if slot.access != "=":
            self.ptx_before.append(f"setp.ne.b32 {predicate}, {register}, 0;")
        if slot.access:
            self.ptx_after.append(f"selp.b32 {register}, 1, 0, {predicate};")
        return predicate

    def _register(self, slot: _Slot, value: str) -> str:
        group = self.written if slot.access else self.read
        group.append(f'"{slot.access}{CONSTRAINTS[slot.type]}"({value})')
        return f"%{len(self.written) + len(self.read) - 1}"

    def _assembly(self, ptx: list[str]) -> list[str]:
        effects = self.instruction.effects
        keyword = "asm" if effects.pure else "asm volatile"
        clobbers = ['"memory"'] if effects.involves_memory else []
        groups = [self.written, self.read, clobbers]
        if not (self.written or self.read) and any("%" in line for line in ptx):
            groups[1] = ['"n"(0)']  # Without an operand, the compiler leaves `%%` as it is.
        while len(groups) > 1 and not groups[-1]:
            groups.pop()
        ptx = [line.strip().replace("\\", "\\\\").replace('"', '\\"') for line in ptx]
        if len(ptx) == 1:
            lists = "".join(f" : {', '.join(group)}".rstrip() for group in groups)
            line = f'{keyword}("{ptx[0]}"{lists});'
            if len(line) <= WIDTH - len(INDENT):
                return [line]
            strings = _strings(ptx[0])
        else:  # braces keep its registers and labels to itself
            inner = (string for line in ptx for string in _strings(f"  {line}\\n"))
            strings = ['"{\\n"', *inner, '"}"']
        margin = 2 * INDENT
        lines = [f"{keyword}(", *(margin + string for string in strings)]
        for group in groups:
            lines += filled(f"{margin}: ", group, "", margin + "  ") if group else [f"{margin}:"]
        return [*lines[:-1], lines[-1] + ");"]


def _strings(text: str) -> list[str]:
    """Return `text` as adjacent string literals that each fit on a line."""
    pieces = textwrap.wrap(
        text, WIDTH - 10, drop_whitespace=False, break_long_words=False, break_on_hyphens=False
    )
    return [f'"{piece}"' for piece in pieces or [""]]
