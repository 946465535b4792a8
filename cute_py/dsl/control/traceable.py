"""The form in which a kernel, a jit function or the function of a `Tensor.map` is traced.

Its control flow is rewritten and, unless it is cute_py's own, it is instrumented.
"""

import functools
import inspect
import operator
from collections.abc import Callable
from types import CellType, FunctionType, MethodType
from typing import Any, cast

from cute_py.dsl.control import support
from cute_py.dsl.control.expressions import builtin
from cute_py.dsl.frames import HOOKS, SUPPORT, is_rewritten
from cute_py.dsl.rewrite.recompile import closure_of, recompile, source_of, with_code
from cute_py.dsl.state.guards import cell_contents
from cute_py.dsl.state.hooks import StateHooks
from cute_py.dsl.state.session import escape_if_uninstrumented
from cute_py.dsl.state.trace_rules import Category, function_category
from cute_py.dsl.state.tracker import active_tracker


class Traceable:
    """A function whose control flow may depend on traced values.

    Without its source, as at a plain prompt, it runs as it is, so straight-line code still works.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        self.function = cast(FunctionType, function)
        self._code = function.__code__
        self._source = source_of(self.function)  # now, as the file may change before the first call
        wrapped = getattr(function, "__wrapped__", None)
        self._wrapped = Traceable(wrapped) if inspect.isfunction(wrapped) else None
        self._cached: tuple[tuple[object, ...], FunctionType] = (None,), self.function

    @property
    def rewritten(self) -> Callable[..., Any]:
        """The function to call while tracing."""
        original = self.function
        wrapped = self._wrapped and self._wrapped.rewritten
        inputs = original.__code__, original.__defaults__, original.__kwdefaults__, wrapped
        cached_inputs, result = self._cached
        if not all(map(operator.is_, inputs, cached_inputs)):  # a reload replaces them
            result = self._rewrite(wrapped)
            self._cached = inputs, result
        if tracker := active_tracker.get():
            escape_if_uninstrumented(tracker, result)
        return result

    def _rewrite(self, wrapped: object) -> FunctionType:
        original = self.function
        code = original.__code__
        if not is_rewritten(code):  # as it is already, if it is nested in a rewritten function
            source = self._source if code is self._code else None
            instruments = function_category(original) is not Category.INTERNAL
            code = recompile(original, source, rewrites=True, instruments=instruments) or code
        if code is original.__code__ and self._wrapped is None:
            return original
        cells = {SUPPORT: CellType(support)}
        if code is not original.__code__:
            cells[HOOKS] = CellType(StateHooks(original))
        for name, cell in closure_of(original).items():
            if self._wrapped and cell_contents(cell) is self._wrapped.function:
                cells[name] = CellType(wrapped)  # a decorator's wrapper calls the rewritten one
        result = with_code(original, code, cells)
        result.__annotations__ = original.__annotations__
        return result


def traceable(function: Callable[..., object]) -> Callable[..., Any]:
    """Return what to call while tracing, for a callable that has no decorator."""
    if inspect.isfunction(function):
        return Traceable(function).rewritten
    if isinstance(function, functools.partial):
        inner = traceable(builtin(function.func))
        return functools.partial(inner, *function.args, **function.keywords)
    if inspect.ismethod(function):
        return MethodType(traceable(function.__func__), function.__self__)
    call = inspect.getattr_static(type(function), "__call__", None)
    if inspect.isfunction(call):
        return MethodType(traceable(call), function)
    return builtin(function)
