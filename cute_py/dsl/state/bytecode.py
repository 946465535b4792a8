"""What a function may read, as far as its bytecode tells."""

from __future__ import annotations

import dis
import itertools
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from cute_py.code_cache import per_code

_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL")
_FREE = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF", "STORE_DEREF", "DELETE_DEREF")
_CONSTANT = ("LOAD_CONST", "LOAD_SMALL_INT")


class Step(NamedTuple):
    """`.key` or `[key]`."""

    is_attribute: bool
    key: Any


class Chain(NamedTuple):
    """A global or closure variable with the steps that follow it, as in `config.sizes[0]`."""

    name: str
    is_global: bool
    steps: tuple[Step, ...]
    line: int


class Import(NamedTuple):
    """The arguments that an `import` statement gives to `__import__`."""

    module: str
    names: tuple[str, ...] | None
    level: int


def _nested(code: CodeType) -> list[CodeType]:
    return [x for x in code.co_consts if isinstance(x, CodeType)]


@per_code
def global_names(code: CodeType) -> frozenset[str]:
    """Return the globals and built-ins that code loads, its nested functions included."""
    found, extension = set(), 0
    # `dis.get_instructions` takes quadratic time.
    for opcode, low in zip(code.co_code[::2], code.co_code[1::2], strict=True):
        argument, name = extension | low, dis.opname[opcode]
        extension = argument << 8 if opcode == dis.EXTENDED_ARG else 0
        if name in ("LOAD_GLOBAL", "LOAD_NAME"):
            found.add(code.co_names[argument >> (name == "LOAD_GLOBAL")])
    return frozenset(found).union(*map(global_names, _nested(code)))


@per_code
def reach(code: CodeType) -> list[Chain | Import]:
    """Return the ways in which code and its nested functions get at state outside them."""
    listed = [x for x in dis.get_instructions(code) if x.opcode != dis.EXTENDED_ARG]
    found: list[Chain | Import] = []
    for index, instruction in enumerate(listed):
        name, is_global = instruction.argval, instruction.opname in _GLOBAL
        if is_global or (instruction.opname in _FREE and name in code.co_freevars):
            following = (listed[i] for i in range(index + 1, len(listed)))
            steps = tuple(_steps(following)) if instruction.opname.startswith("LOAD") else ()
            line = instruction.positions and instruction.positions.lineno
            found.append(Chain(name, is_global, steps, line or code.co_firstlineno))
        elif instruction.opname == "IMPORT_NAME":
            found.append(Import(name, listed[index - 1].argval, listed[index - 2].argval))
    inner = (x for nested in _nested(code) for x in reach(nested))
    return found + [
        x for x in inner if isinstance(x, Import) or x.is_global or x.name in code.co_freevars
    ]


def _steps(following: Iterator[dis.Instruction]) -> Iterator[Step]:
    # Where paths meet, as in `(a if p else b).c`, the step applies to only one of the chains.
    straight = itertools.takewhile(lambda x: not x.is_jump_target, following)
    for instruction in straight:
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            yield Step(True, instruction.argval)
        elif instruction.opname in _CONSTANT and _is_subscript(next(straight, None)):
            yield Step(False, instruction.argval)
        else:
            return


def _is_subscript(instruction: dis.Instruction | None) -> bool:
    if instruction is None:
        return False
    return instruction.opname == "BINARY_SUBSCR" or instruction.argrepr == "[]"
