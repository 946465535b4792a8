"""What a function may read, as far as its bytecode tells."""

from __future__ import annotations

import dis
import itertools
from collections.abc import Iterable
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
    line: int
    steps: tuple[Step, ...] = ()
    arguments: tuple[Any, ...] | None = None
    """Those of a call that ends the chain, if they are all constants and positional."""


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
            line = instruction.positions and instruction.positions.lineno
            chain = Chain(name, is_global, line or code.co_firstlineno)
            following = (listed[i] for i in range(index + 1, len(listed)))
            is_load = instruction.opname.startswith("LOAD")
            found.append(_extended(chain, following) if is_load else chain)
        elif instruction.opname == "IMPORT_NAME":
            found.append(Import(name, listed[index - 1].argval, listed[index - 2].argval))
    inner = (x for nested in _nested(code) for x in reach(nested))
    return found + [
        x for x in inner if isinstance(x, Import) or x.is_global or x.name in code.co_freevars
    ]


def _extended(chain: Chain, following: Iterable[dis.Instruction]) -> Chain:
    """Return a variable's chain with the steps and the call that the next instructions make."""
    steps: list[Step] = []
    constants: list[Any] = []
    # Where paths meet, as in `(a if p else b).c`, the step applies to only one of the chains.
    for instruction in itertools.takewhile(lambda x: not x.is_jump_target, following):
        name = instruction.opname
        if name in ("LOAD_ATTR", "LOAD_METHOD") and not constants:
            steps.append(Step(True, instruction.argval))
        elif name in _CONSTANT:
            constants.append(instruction.argval)
        elif (name == "BINARY_SUBSCR" or instruction.argrepr == "[]") and len(constants) == 1:
            steps.append(Step(False, constants.pop()))
        elif name in ("PRECALL", "CALL") and instruction.arg == len(constants):
            return chain._replace(steps=tuple(steps), arguments=tuple(constants))
        elif name != "PUSH_NULL":
            break
    return chain._replace(steps=tuple(steps))
