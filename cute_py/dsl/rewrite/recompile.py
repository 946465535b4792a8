"""Compiling a transformed copy of a function from its source, with the same globals and closure."""

from __future__ import annotations
import __future__

import ast
import copy
import dis
import functools
import inspect
import itertools
import linecache
import tokenize
import warnings
from importlib.machinery import SourceFileLoader
from types import CellType, CodeType, FunctionType
from typing import cast

from cute_py.code_cache import per_code
from cute_py.dsl.frames import HOOKS, INSTRUMENTED, SUPPORT, is_instrumented
from cute_py.dsl.rewrite.control_flow import rewrite
from cute_py.dsl.rewrite.instrument import instrument, mark_uses
from cute_py.dsl.rewrite.templates import statements
from cute_py.errors import SourceLine, TraceError

_POSTPONED_ANNOTATIONS = __future__.annotations.compiler_flag
_LAMBDA = "<lambda>"

SourceLines = tuple[list[str], int]
"""The lines of a function, or none if they cannot be found, and the number of the first."""


def nested_code(code: CodeType) -> list[CodeType]:
    """Return the code of the functions, classes and comprehensions directly inside `code`."""
    return [x for x in code.co_consts if isinstance(x, CodeType)]


def source_of(function: FunctionType) -> SourceLines:
    """Return the lines of a function, unless its file has changed since it was compiled."""
    code = function.__code__
    loader = type(function.__globals__.get("__loader__"))
    # Code from an import hook, such as pytest's, and instrumented code differ from their source.
    can_compare = loader in (SourceFileLoader, type(None)) and not is_instrumented(code)
    try:
        return _read_source(code, code.co_filename, can_compare)
    except (OSError, SyntaxError, tokenize.TokenError):
        return [], 0


@functools.lru_cache(4096)  # a closure may be made again after its file has been edited
def _read_source(code: CodeType, file: str, can_compare: bool) -> SourceLines:
    # A lambda may start in the middle of a statement, so it takes the whole file.
    found = inspect.findsource(code) if code.co_name == _LAMBDA else inspect.getsourcelines(code)
    entry = linecache.cache.get(file)
    if can_compare and entry and len(entry) == 4:
        _, modified, lines, _ = entry
        flags = code.co_flags & _POSTPONED_ANNOTATIONS
        is_notebook_cell = modified is None
        if not is_notebook_cell and code not in _code_in("".join(lines), flags):
            raise OSError(f"{file} has changed")
    return found


@functools.lru_cache(16)
def _code_in(text: str, flags: int) -> set[CodeType]:
    """Return all the code that a file now compiles to."""
    try:
        with warnings.catch_warnings(action="ignore"):
            found = [compile(text, "", "exec", flags, dont_inherit=True)]
    except SyntaxError:
        return set()
    for code in found:
        found += nested_code(code)
    return set(found)


def _parse(code: CodeType, source: SourceLines) -> ast.FunctionDef | None:
    """Return the `def` of `code`, with the line numbers of its file. A lambda becomes one too."""
    lines, first_line = source
    text = "".join(lines)
    if code.co_name == _LAMBDA:
        return _parse_lambda(code, text)
    if text[:1].isspace():  # under an `if`, it parses with its columns and strings intact
        text = "if 1:\n" + text
        first_line -= 1
    try:
        module = ast.parse(text)
    except SyntaxError:
        return None
    ast.increment_lineno(module, first_line - 1)
    found = next((x for x in ast.walk(module) if isinstance(x, ast.FunctionDef)), None)
    return found if found and found.name == code.co_name else None


def _parse_lambda(code: CodeType, text: str) -> ast.FunctionDef | None:
    """Pick among the lambdas on one line by the positions of the instructions."""
    positions = [((a, c), (b, d)) for a, b, c, d in code.co_positions() if c is not None]
    # The instructions that enter and leave the function have no width.
    spans = [(start, end) for start, end in positions if start != end]

    def covers_spans(body: ast.expr) -> bool:
        first = body.lineno, body.col_offset
        last = body.end_lineno, body.end_col_offset
        return all(first <= start and end <= last for start, end in spans)

    found = [x for x in _lambdas(text) if x.lineno == code.co_firstlineno and covers_spans(x.body)]
    if not spans or not found:
        return None
    node = copy.deepcopy(found[-1])  # the innermost
    (statement,) = statements("def function(): return $VALUE", node, VALUE=node.body)
    definition = cast(ast.FunctionDef, statement)
    definition.args = node.args
    return definition


@functools.lru_cache(16)
def _lambdas(text: str) -> list[ast.Lambda]:
    try:
        with warnings.catch_warnings(action="ignore"):
            return [x for x in ast.walk(ast.parse(text)) if isinstance(x, ast.Lambda)]
    except SyntaxError:
        return []


@per_code
def global_names(code: CodeType) -> frozenset[str]:
    """Return the globals and built-ins that code loads, its nested functions included."""
    found = set()
    extension = 0
    # `dis.get_instructions` takes quadratic time.
    for opcode, low_byte in zip(code.co_code[::2], code.co_code[1::2], strict=True):
        argument = extension | low_byte
        extension = argument << 8 if opcode == dis.EXTENDED_ARG else 0
        if dis.opname[opcode] == "LOAD_NAME":
            found.add(code.co_names[argument])
        elif dis.opname[opcode] == "LOAD_GLOBAL":  # its lowest bit is a flag
            found.add(code.co_names[argument >> 1])
    return frozenset(found).union(*map(global_names, nested_code(code)))


@per_code
def _versions(code: CodeType) -> dict[tuple[bool, bool], CodeType | None]:
    return {}


def recompile(
    function: FunctionType, source: SourceLines | None = None, *, rewrites: bool, instruments: bool
) -> CodeType | None:
    """Return a function's code, rewritten, instrumented or both. Without source, return None."""
    code = function.__code__
    versions = _versions(code)
    if (rewrites, instruments) not in versions:
        try:
            definition = _parse(code, source or source_of(function))
            compiled = _compile(definition, code, rewrites, instruments) if definition else None
        except (RecursionError, MemoryError):  # the parser reports deep nesting as a MemoryError
            line = SourceLine(code.co_filename, code.co_firstlineno)
            problem = f"`{code.co_name}` has a statement too long or too deeply nested to trace"
            raise TraceError(problem, "Split it, or use a loop.", line) from None
        versions[rewrites, instruments] = compiled
    return versions[rewrites, instruments]


def _compile(
    definition: ast.FunctionDef, original: CodeType, rewrites: bool, instruments: bool
) -> CodeType:
    """Transform `definition`, and compile it in scopes like those round `original`."""
    if instruments:
        mark_uses(definition)
    if rewrites:
        rewrite(definition)
    if instruments:
        instrument(definition, global_names(original).union(original.co_freevars))
    # In a class of the same name, private names are mangled as before. In a function with these
    # parameters, the same names compile as free variables.
    owner = _enclosing_class(original.co_qualname)
    parameters = ", ".join({*original.co_freevars, SUPPORT, HOOKS})
    module = ast.parse(f"class {owner}:\n    def factory({parameters}): pass")
    factory = next(x for x in ast.walk(module) if isinstance(x, ast.FunctionDef))
    definition.decorator_list = []
    definition.name = "_cute_definition"
    factory.body = [definition]
    try:
        flags = original.co_flags & _POSTPONED_ANNOTATIONS
        code = compile(module, original.co_filename, "exec", flags, dont_inherit=True)
    except SyntaxError as error:  # the rewritten loops use more of Python's 20 nested blocks
        line = SourceLine(original.co_filename, error.lineno or original.co_firstlineno)
        advice = "Move the inner statements to a @cute.jit function."
        raise TraceError(f"this cannot be traced: {error.msg}", advice, line) from None
    for name in (owner, factory.name, definition.name):
        code = next(x for x in nested_code(code) if x.co_name == name)
    code = code.replace(co_name=original.co_name)
    marks = (INSTRUMENTED,) if instruments else ()
    return _renamed(code, code.co_qualname, original.co_qualname, marks)


def _renamed(code: CodeType, old: str, new: str, marks: tuple[str, ...]) -> CodeType:
    """Change the prefix of the qualified names in `code`, and add `marks` to all its constants."""
    constants = [
        _renamed(x, old, new, marks) if isinstance(x, CodeType) else x for x in code.co_consts
    ]
    qualified_name = code.co_qualname.replace(old, new, 1)
    return code.replace(co_consts=(*constants, *marks), co_qualname=qualified_name)


def _enclosing_class(qualified_name: str) -> str:
    """Return the name of the innermost class round a function, or `_`, which mangles nothing."""
    pairs = itertools.pairwise(qualified_name.split("."))
    classes = [name for name, inner in pairs if name.isidentifier() and inner != "<locals>"]
    return classes[-1] if classes else "_"


def closure_of(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def with_code(original: FunctionType, code: CodeType, cells: dict[str, CellType]) -> FunctionType:
    """Return a copy of a function that has other code, and `cells` added to its closure."""
    cells = closure_of(original) | cells
    closure = tuple(cells[name] for name in code.co_freevars)
    result = FunctionType(code, original.__globals__, original.__name__, None, closure)
    result.__defaults__ = original.__defaults__
    result.__dict__ = original.__dict__
    result.__kwdefaults__ = original.__kwdefaults__
    return result
