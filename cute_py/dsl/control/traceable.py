"""From a Python function to its twin, which shares its globals and closure.

A twin of a user's function reports what it reads. That of a kernel, of a jit function or of one
that `Tensor.map` is given also has its control flow rewritten.
"""

from __future__ import annotations
import __future__

import ast
import functools
import inspect
import itertools
import linecache
import operator
import tokenize
import types
import warnings
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from typing import Any

from cute_py.code_cache import per_code
from cute_py.dsl.control import support
from cute_py.dsl.frames import HOOKS, SUPPORT, is_rewritten
from cute_py.dsl.rewrite import source as lambdas
from cute_py.dsl.rewrite.control_flow import rewrite
from cute_py.dsl.rewrite.instrument import instrument, mark
from cute_py.dsl.state.bytecode import global_names
from cute_py.dsl.state.escapes import escape
from cute_py.dsl.state.guards import cell_contents
from cute_py.dsl.state.hooks import Hooks
from cute_py.dsl.state.trace_rules import INSTRUMENTED, Author, author_of_function, is_instrumented
from cute_py.dsl.state.tracker import Recorder, recording
from cute_py.errors import SourceLine, TraceError

_LAMBDA = "<lambda>"
_POSTPONED_ANNOTATIONS = __future__.annotations.compiler_flag

Source = tuple[list[str], int]
"""The lines of a function, if they are at hand, and the number of the first."""


class Traceable:
    """A function whose control flow may depend on traced values.

    Without its source, as at a plain prompt, it runs as it is, so straight-line code still works.
    """

    def __init__(self, function: Any) -> None:
        self.function = function
        # Now, as the file may be edited before the first call.
        self._source = function.__code__, _source(function)
        inner = getattr(function, "__wrapped__", None)
        self._inner = Traceable(inner) if inspect.isfunction(inner) else None
        self._latest: tuple[tuple[Any, ...], Any] = (None,), None

    @property
    def rewritten(self) -> Callable[..., Any]:
        """The function to call while tracing."""
        original, inner = self.function, self._inner and self._inner.rewritten
        parts = original.__code__, original.__defaults__, original.__kwdefaults__, inner
        made_from, twin = self._latest
        if not all(map(operator.is_, parts, made_from)):  # a reload replaces them
            twin = self._make_twin(inner)
            self._latest = parts, twin
        if recorder := recording.get():
            note_rewritten(recorder, twin)
        return twin

    def _make_twin(self, inner: Any) -> Any:
        original = self.function
        code, source = self._source
        if code is not original.__code__:
            code, source = original.__code__, _source(original)
        if not is_rewritten(code):  # with the function round it
            code = _twin_code(original, source, rewrites=True) or code
        if code is original.__code__ and self._inner is None:
            return original
        cells = _cells(original)
        if self._inner:  # a decorator's wrapper is to call the twin of the function that it wraps
            names = [k for k, cell in cells.items() if cell_contents(cell) is self._inner.function]
            cells |= dict.fromkeys(names, types.CellType(inner))
        twin = _function(original, code, cells)
        twin.__annotations__ = original.__annotations__
        return twin


def note_rewritten(recorder: Recorder, function: Any) -> None:
    """Watch all that a function for tracing can reach, if it is a user's and has no source."""
    is_users = inspect.isfunction(function) and author_of_function(function) is Author.USER
    if is_users and not is_instrumented(function.__code__):
        escape(recorder, [function], is_read=True)
        recorder.arguments_escape = True


def plain_twin(function: types.FunctionType) -> Callable[..., Any] | None:
    """Return a function that reports what it reads, and otherwise runs as `function` does."""
    if "locals" in global_names(function.__code__):  # which would show the hooks
        return None
    try:
        code = _twin_code(function, None, rewrites=False)
    except TraceError:  # it is too deeply nested
        return None
    return code and _function(function, code, _cells(function))


def _cells(function: types.FunctionType) -> dict[str, types.CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _function(original: Any, code: types.CodeType, cells: dict[str, types.CellType]) -> Any:
    cells = cells | {SUPPORT: types.CellType(support)}
    if code is not original.__code__:
        cells[HOOKS] = types.CellType(Hooks(original))
    closure = tuple(cells[name] for name in code.co_freevars)
    result = types.FunctionType(code, original.__globals__, original.__name__, None, closure)
    result.__dict__ = original.__dict__
    result.__defaults__, result.__kwdefaults__ = original.__defaults__, original.__kwdefaults__
    return result


@per_code
def _twins_of(code: types.CodeType) -> dict[bool, types.CodeType | None]:
    return {}


def _twin_code(function: Any, source: Source | None, *, rewrites: bool) -> types.CodeType | None:
    """Return the code of a twin, or None if there is no source. `rewrites` is for control flow."""
    code = function.__code__
    if rewrites not in (twins := _twins_of(code)):
        try:
            definition = _parse(code, source or _source(function))
            reports = author_of_function(function) is not Author.OWN
            twins[rewrites] = _compile(definition, code, rewrites, reports) if definition else None
        except (RecursionError, MemoryError):  # the second is how the parser says it
            line = SourceLine(code.co_filename, code.co_firstlineno)
            problem = f"`{code.co_name}` has a statement too long or too deeply nested to trace"
            raise TraceError(problem, "Split it, or use a loop.", line) from None
    return twins[rewrites]


def _parse(code: types.CodeType, source: Source) -> ast.FunctionDef | None:
    lines, first = source
    if code.co_name == _LAMBDA:
        return lambdas.as_definition(code, "".join(lines))
    # Under an `if`, indented source parses as it stands, with its columns and strings intact.
    indented = bool(lines) and lines[0][:1].isspace()
    try:
        module = ast.parse("if 1:\n" * indented + "".join(lines))
    except SyntaxError:
        return None
    ast.increment_lineno(module, first - 1 - indented)
    found = next((x for x in ast.walk(module) if isinstance(x, ast.FunctionDef)), None)
    return found if found and found.name == code.co_name else None


def traceable(function: Any) -> Any:
    """Return what to call while tracing, for a callable that has no decorator."""
    if inspect.isfunction(function):
        return Traceable(function).rewritten
    if isinstance(function, functools.partial):
        inner = traceable(support.builtin(function.func))
        return functools.partial(inner, *function.args, **function.keywords)
    if inspect.ismethod(function):
        return types.MethodType(traceable(function.__func__), function.__self__)
    if inspect.isfunction(call := inspect.getattr_static(type(function), "__call__", None)):
        return types.MethodType(traceable(call), function)
    return support.builtin(function)


def _source(function: Any) -> Source:
    """Return the lines that `function` was compiled from, if they are at hand, and where."""
    code, loader = function.__code__, type(function.__globals__.get("__loader__"))
    # An import hook, such as pytest's, may compile what it likes, and so does a twin.
    compare = loader in (SourceFileLoader, type(None)) and not is_instrumented(code)
    try:
        return _read_source(code, code.co_filename, compare)
    except (OSError, SyntaxError, tokenize.TokenError):
        return [], 0


@functools.lru_cache(4096)  # a closure may be made again after its file has been edited
def _read_source(code: types.CodeType, file: str, compare: bool) -> Source:
    # A lambda may start in the middle of a statement, so it takes the whole file.
    found = inspect.findsource(code) if code.co_name == _LAMBDA else inspect.getsourcelines(code)
    entry: Any = linecache.cache.get(file, ())
    if compare and len(entry) == 4 and entry[1] is not None:  # a notebook's cell has no file time
        flags = code.co_flags & _POSTPONED_ANNOTATIONS
        if code not in _functions_in("".join(entry[2]), flags):
            raise OSError(f"{file} has changed")
    return found


@functools.lru_cache(16)
def _functions_in(text: str, flags: int) -> set[types.CodeType]:
    """Return all the code that a file now compiles to."""
    try:
        with warnings.catch_warnings(action="ignore"):
            found = [compile(text, "", "exec", flags, dont_inherit=True)]
    except SyntaxError:
        return set()
    for code in found:
        found += [x for x in code.co_consts if isinstance(x, types.CodeType)]
    return set(found)


def _compile(
    definition: ast.FunctionDef, original: types.CodeType, rewrites: bool, reports: bool
) -> types.CodeType:
    """Return the code of the changed `definition`, in surroundings like those of `original`."""
    # In a class of the same name, private names are mangled as before. In a function with these
    # parameters, the same names compile as free variables.
    owner = _enclosing_class(original.co_qualname)
    parameters = ", ".join({*original.co_freevars, SUPPORT, HOOKS})
    module = ast.parse(f"class {owner}:\n    def factory({parameters}): pass")
    factory = next(x for x in ast.walk(module) if isinstance(x, ast.FunctionDef))
    definition.decorator_list, definition.name = [], "_cute_definition"
    factory.body = [definition]
    if reports:
        mark(definition)
    if rewrites:
        rewrite(definition)
    if reports:
        instrument(definition, global_names(original).union(original.co_freevars))
    try:
        flags = original.co_flags & _POSTPONED_ANNOTATIONS
        code = compile(module, original.co_filename, "exec", flags, dont_inherit=True)
    except SyntaxError as error:  # the rewritten loops use more of Python's 20 nested blocks
        line = SourceLine(original.co_filename, error.lineno or original.co_firstlineno)
        advice = "Move the inner statements to a @cute.jit function."
        raise TraceError(f"this cannot be traced: {error.msg}", advice, line) from None
    for name in (owner, factory.name, definition.name):
        code = _child(code, name)
    code = code.replace(co_name=original.co_name)
    return _finished(code, code.co_qualname, original.co_qualname, reports)


def _finished(code: types.CodeType, prefix: str, name: str, reports: bool) -> types.CodeType:
    """Return code whose qualified names start with `name`, and that says whether it `reports`."""
    constants = [
        _finished(x, prefix, name, reports) if isinstance(x, types.CodeType) else x
        for x in code.co_consts
    ]
    if reports:
        constants.append(INSTRUMENTED)
    qualified = code.co_qualname.replace(prefix, name, 1)
    return code.replace(co_consts=tuple(constants), co_qualname=qualified)


def _enclosing_class(qualified_name: str) -> str:
    """Return the name of the innermost class round a function, or `_`, which mangles nothing."""
    pairs = itertools.pairwise(qualified_name.split("."))
    classes = [name for name, inner in pairs if name.isidentifier() and inner != "<locals>"]
    return classes[-1] if classes else "_"


def _child(code: types.CodeType, name: str) -> types.CodeType:
    return next(x for x in code.co_consts if isinstance(x, types.CodeType) and x.co_name == name)
