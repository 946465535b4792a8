"""The parameters of a decorated function, and what their annotations say of each argument."""

from __future__ import annotations

import ast
import contextlib
import copy
import enum
import inspect
import sys
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Generic, NamedTuple, TypeVar

import numpy as np

from cute_py import dsl
from cute_py.errors import CuteError, LaunchError
from cute_py.ir import Const, Expr, build, cast
from cute_py.tensor import ALL_DTYPES, DType, as_dtype, int64, interop, uint64

if TYPE_CHECKING:
    import typing_extensions

    T = typing_extensions.TypeVar("T", default=Any)
    Constexpr = Annotated[T, "static"]  # so that `n: Constexpr[int]` is an int
else:
    T = TypeVar("T")

    class Constexpr(Generic[T]):
        """The annotation of a number that is fixed while tracing. Each value is traced anew.

        See `kernel` for an example. To a type checker, a `Constexpr[int]` is an int.
        """


# For names that are only imported for a type checker, which leaves nothing but their spelling.
_BY_SPELLING: dict[str, object] = {"Constexpr": Constexpr, **{x.name: x for x in ALL_DTYPES}}
_BY_SPELLING |= {"Int": int, "Scalar": float}
_UNIONS = (typing.Union, types.UnionType, typing.Optional, typing.Final)


class _UndefinedName(NamedTuple):
    """A name in a postponed annotation that cannot be looked up."""

    name: str


class Meaning(NamedTuple):
    """All of an annotation that matters to a trace."""

    is_static: bool
    dtype: DType | None
    undefined: str = ""
    """A name that may stand for `Constexpr`, so that a number cannot be taken yet."""


def scope_of(function: Callable[..., object]) -> dict[str, object]:
    """Return the names that the annotations of a function may use, while it is being decorated."""
    function = inspect.unwrap(function)
    scope = getattr(function, "__globals__", {})
    code = getattr(function, "__code__", None)
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None and not any(x is code for x in frame.f_code.co_consts):
        frame = frame.f_back
    # Postponed annotations make no closure of the local names that they use.
    enclosing: dict[str, object] = {}
    while frame is not None and frame.f_globals is scope and frame.f_locals is not scope:
        enclosing = {**frame.f_locals, **enclosing}
        code = frame.f_code
        frame = frame.f_back
        if frame is not None and not any(x is code for x in frame.f_code.co_consts):
            break
    return scope | enclosing


def meaning_of(annotation: object, scope: dict[str, object]) -> Meaning:
    """Return what an annotation means, under any alias and inside a union."""
    found = [x for x in _alternatives(annotation, scope) if x is not None and x is not type(None)]
    if any(x is Constexpr for x in found):
        return Meaning(True, None)
    undefined = [x.name for x in found if isinstance(x, _UndefinedName)]
    if undefined and not any(x is int or x is float or x is bool or _dtype(x) for x in found):
        return Meaning(False, None, undefined[0])
    dtypes = set(map(_dtype, found))
    return Meaning(False, dtypes.pop() if len(dtypes) == 1 else None)


def _dtype(annotation: object) -> DType | None:
    if isinstance(annotation, DType):
        return annotation
    for adapter in interop.ADAPTERS:
        if adapter.is_dtype(annotation):
            with contextlib.suppress(CuteError):  # such as `np.floating`
                return as_dtype(annotation)
    return None


def _alternatives(annotation: object, scope: dict[str, object]) -> list[object]:
    """Return the members of a union, without their subscripts."""
    head, parts = _subscripted(annotation, scope)
    if head is Annotated and parts:
        notes = [x for x in parts[1:] if not isinstance(x, str | ast.Constant)]
        found = [x for note in notes for x in _alternatives(note, scope)]
        return [x for x in found if x is Constexpr or _dtype(x)] or _alternatives(parts[0], scope)
    if any(head is x for x in _UNIONS):
        return [x for part in parts for x in _alternatives(part, scope)]
    return [head]


def _subscripted(annotation: Any, scope: dict[str, object]) -> tuple[object, Sequence[object]]:
    """Split `head[parts]`. Postponed text is evaluated piecewise, as any name may be undefined."""
    if isinstance(annotation, str | typing.ForwardRef):
        text = annotation if isinstance(annotation, str) else annotation.__forward_arg__
        try:
            annotation = ast.parse(text.strip(), mode="eval").body
        except SyntaxError:  # prose is a legal annotation
            return None, ()
    if isinstance(annotation, ast.BinOp) and isinstance(annotation.op, ast.BitOr):
        return typing.Union, (annotation.left, annotation.right)
    if isinstance(annotation, ast.Subscript):
        head, parts = _subscripted(annotation.value, scope)  # An alias has parts of its own.
        return head, parts or getattr(annotation.slice, "elts", [annotation.slice])
    if isinstance(annotation, ast.expr):
        return _subscripted(_evaluate(annotation, scope), scope)
    origin = typing.get_origin(annotation) or annotation
    if type(origin).__name__ == "TypeAliasType":
        return _subscripted(origin.__value__, scope)
    return origin, typing.get_args(annotation)


def _evaluate(node: ast.expr, scope: dict[str, object]) -> object:
    text = ast.unparse(node)
    try:
        value = eval(text, scope)
    except Exception:
        unknown = _UndefinedName(text) if isinstance(node, ast.Name | ast.Attribute) else object
        return _BY_SPELLING.get(text.rpartition(".")[2], unknown)
    # A name that holds text is not a second annotation to look up.
    return None if isinstance(value, str) and not isinstance(node, ast.Constant) else value


def as_annotated(value: Any, dtype: DType | None, name: str) -> object:
    """Return a number in the type that its parameter is annotated with, if it keeps its value."""
    if dtype is None or not dsl.is_scalar(value):
        return value
    if not dtype.is_float:
        if dsl.dtype_of(value).is_float:
            raise LaunchError(
                f"`{name}` is annotated {dtype}, but is given a float",
                "Round it first, or annotate a float type.",
            )
        trace = dsl.any_trace("an annotation")
        if trace.is_host or dsl.is_python_number(value):  # elsewhere it converts as `.to` does
            message = f"`{name}` is {{}}, which does not fit its annotation {dtype}"
            if isinstance(value, dsl.Value | np.generic):
                number = dsl.as_expr(value)
            else:
                number = Const(int(value), uint64 if value > int64.max else int64)
            trace.enforce(_fits(number, dtype), message, number)
            return dsl.typed(cast(number, dtype))
    return dsl.typed(dsl.as_expr(value, dtype))


def _fits(number: Expr, dtype: DType) -> Expr:
    if number.dtype.kind == "bool":
        return dsl.condition(True)
    own = number.dtype if number.dtype.kind == "uint" else int64
    number = cast(number, own)
    low = Const(int(max(dtype.min, own.min)), own)
    high = Const(int(min(dtype.max, own.max)), own)
    return build("and", build("le", low, number), build("le", number, high))


R = TypeVar("R")


class BoundArguments(NamedTuple):
    """The arguments of one call, the positional ones first."""

    values: Sequence[object]
    names: tuple[str, ...]
    static: tuple[bool, ...]
    keywords: tuple[str, ...] = ()
    """The names of the trailing values, which are passed by keyword."""
    dtypes: tuple[DType | None, ...] = ()
    """The annotated type of each value. It is empty if none has one."""

    def by_name(self) -> dict[str, object]:
        return dict(zip(self.names, self.values, strict=True))

    def after(self, name: str, value: object, is_static: bool = False) -> BoundArguments:
        """Return these arguments behind one more, which has no annotation."""
        return self._replace(
            values=(value, *self.values),
            names=(name, *self.names),
            static=(is_static, *self.static),
            dtypes=(None, *self.dtypes) if self.dtypes else (),
        )

    def converted(self, values: Sequence[object]) -> Sequence[object]:
        """Return traced values in the same places, with numbers in their annotated types."""
        return list(map(as_annotated, values, self.dtypes, self.names)) if self.dtypes else values

    def call(self, function: Callable[..., R], values: Sequence[object]) -> R:
        """Call `function` with other values in the same places."""
        values = self.converted(values)
        split = len(values) - len(self.keywords)
        return function(*values[:split], **dict(zip(self.keywords, values[split:], strict=True)))


class Parameters:
    """Binds arguments to a function's parameters."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function
        self.signature = inspect.signature(function)
        scope = scope_of(function)
        listed = self.signature.parameters.values()
        self._use({x.name: meaning_of(x.annotation, scope) for x in listed})

    def restricted(self, signature: inspect.Signature) -> Parameters:
        """Return those of the parameters that `signature` has."""
        result = copy.copy(self)
        result.signature = signature
        result._use({name: self._meanings[name] for name in signature.parameters})
        return result

    def _use(self, meanings: dict[str, Meaning]) -> None:
        self._meanings = meanings
        self.has_dtypes = any(meaning.dtype for meaning in meanings.values())
        self._undefined = [i for i, meaning in enumerate(meanings.values()) if meaning.undefined]
        self._positional = None
        if all(x.kind < x.VAR_POSITIONAL for x in self.signature.parameters.values()):
            self._positional = self._bound([(None, name, name) for name in meanings], ())[1:]

    def _bound(
        self, entries: list[tuple[object, str, str]], keywords: tuple[str, ...]
    ) -> BoundArguments:
        """Return the call that has these values, each with its own name and its parameter's."""
        values, names, parameters = zip(*entries, strict=True) if entries else ((), (), ())
        if self._undefined:
            for value, parameter in zip(values, parameters, strict=True):
                if dsl.is_scalar(value) and not isinstance(value, enum.Enum):
                    self._require_defined(parameter)
        meanings = [self._meanings[name] for name in parameters]
        static = tuple([meaning.is_static for meaning in meanings])
        dtypes = tuple([meaning.dtype for meaning in meanings]) if self.has_dtypes else ()
        return BoundArguments(values, names, static, keywords, dtypes)

    def _require_defined(self, parameter: str) -> None:
        """Look up an annotation again, since a module may define its names further down."""
        if not self._meanings[parameter].undefined:
            return
        scope = getattr(inspect.unwrap(self._function), "__globals__", {})
        meaning = meaning_of(self.signature.parameters[parameter].annotation, scope)
        if meaning.undefined:
            raise LaunchError(
                f"`{parameter}` of {self} is annotated `{meaning.undefined}`, which is not defined "
                "at run time, so it is unknown whether the number is static",
                "Define or import that name outside `if TYPE_CHECKING:`, or write "
                "`cute.Constexpr`, `int` or `float`.",
            )
        self._use(self._meanings | {parameter: meaning})

    def __str__(self) -> str:
        listed = [x.replace(annotation=x.empty) for x in self.signature.parameters.values()]
        return f"{self._function.__name__}{inspect.Signature(listed)}"

    def bind(
        self,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        advise: Callable[[Mapping[str, object]], str] | None = None,
    ) -> BoundArguments:
        """Return the arguments with their names and defaults. `advise` helps if they do not fit."""
        # `Signature.bind` takes as long as a launch.
        is_simple = not kwargs and len(args) == len(self._meanings)
        if is_simple and self._undefined:
            is_simple = not any(dsl.is_scalar(args[i]) for i in self._undefined)
        if is_simple and self._positional:
            return BoundArguments(args, *self._positional)
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            advice = advise(kwargs) if advise else ""
            if "grid" in kwargs and "grid" not in self.signature.parameters:
                advice = "Only a kernel's `.launch` takes a grid. Is this meant for @cute.kernel?"
            raise LaunchError(f"cannot call {self}: {error}", advice) from None
        bound.apply_defaults()
        entries = []
        for name, value in bound.arguments.items():
            kind = self.signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_POSITIONAL:
                expanded = {f"{name}{i}": item for i, item in enumerate(value)}
            else:
                expanded = value if kind is inspect.Parameter.VAR_KEYWORD else {name: value}
            entries += [(item, key, name) for key, item in expanded.items()]
        return self._bound(entries, tuple(bound.kwargs))
