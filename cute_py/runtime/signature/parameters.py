"""The parameters of a decorated function, and what their annotations say of each argument."""

from __future__ import annotations

import copy
import enum
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from cute_py.dsl import is_scalar
from cute_py.errors import LaunchError
from cute_py.runtime.signature.annotations import Meaning, as_annotated, meaning_of, scope_of
from cute_py.tensor import DType

T = TypeVar("T")


class BoundArguments(NamedTuple):
    """The arguments of one call, the positional ones first."""

    values: Sequence[object]
    names: tuple[str, ...]
    static: tuple[bool, ...]
    keywords: tuple[str, ...] = ()
    """The names of the trailing values, which are passed by keyword."""
    dtypes: tuple[DType | None, ...] = ()
    """The annotated type of each value. It is empty if none has one."""

    def after(self, name: str, value: object) -> BoundArguments:
        """Return these arguments behind one more, which has no annotation."""
        return self._replace(
            values=(value, *self.values),
            names=(name, *self.names),
            static=(False, *self.static),
            dtypes=(None, *self.dtypes) if self.dtypes else (),
        )

    def converted(self, values: Sequence[object]) -> Sequence[object]:
        """Return traced values in the same places, with numbers in their annotated types."""
        return list(map(as_annotated, values, self.dtypes, self.names)) if self.dtypes else values

    def call(self, function: Callable[..., T], values: Sequence[object]) -> T:
        """Call `function` with other values in the same places."""
        values = self.converted(values)
        split = len(values) - len(self.keywords)
        return function(*values[:split], **dict(zip(self.keywords, values[split:], strict=True)))


class Parameters:
    """Binds arguments to a function's parameters."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function
        self._signature = inspect.signature(function)
        scope = scope_of(function)
        listed = self._signature.parameters.values()
        self._use({x.name: meaning_of(x.annotation, scope) for x in listed})

    def restricted(self, signature: inspect.Signature) -> Parameters:
        """Return those of the parameters that `signature` has."""
        result = copy.copy(self)
        result._signature = signature
        result._use({name: self._meanings[name] for name in signature.parameters})
        return result

    def _use(self, meanings: dict[str, Meaning]) -> None:
        self._meanings = meanings
        self.has_dtypes = any(meaning.dtype for meaning in meanings.values())
        self._undefined = [i for i, meaning in enumerate(meanings.values()) if meaning.undefined]
        self._positional = None
        if all(x.kind < x.VAR_POSITIONAL for x in self._signature.parameters.values()):
            self._positional = self._bound([(None, name, name) for name in meanings], ())[1:]

    def _bound(
        self, entries: list[tuple[object, str, str]], keywords: tuple[str, ...]
    ) -> BoundArguments:
        """Return the call that has these values, each with its own name and its parameter's."""
        values, names, parameters = zip(*entries, strict=True) if entries else ((), (), ())
        if self._undefined:
            for value, parameter in zip(values, parameters, strict=True):
                if is_scalar(value) and not isinstance(value, enum.Enum):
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
        meaning = meaning_of(self._signature.parameters[parameter].annotation, scope)
        if meaning.undefined:
            raise LaunchError(
                f"`{parameter}` of {self} is annotated `{meaning.undefined}`, which is not defined "
                "at run time, so it is unknown whether the number is static",
                "Define or import that name outside `if TYPE_CHECKING:`, or write "
                "`cute.Constexpr`, `int` or `float`.",
            )
        self._use(self._meanings | {parameter: meaning})

    def __str__(self) -> str:
        listed = [x.replace(annotation=x.empty) for x in self._signature.parameters.values()]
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
            is_simple = not any(is_scalar(args[i]) for i in self._undefined)
        if is_simple and self._positional:
            return BoundArguments(args, *self._positional)
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            advice = advise(kwargs) if advise else ""
            if "grid" in kwargs and "grid" not in self._signature.parameters:
                advice = "Only a kernel's `.launch` takes a grid. Is this meant for @cute.kernel?"
            raise LaunchError(f"cannot call {self}: {error}", advice) from None
        bound.apply_defaults()
        entries = []
        for name, value in bound.arguments.items():
            kind = self._signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_POSITIONAL:
                expanded = {f"{name}{i}": item for i, item in enumerate(value)}
            else:
                expanded = value if kind is inspect.Parameter.VAR_KEYWORD else {name: value}
            entries += [(item, key, name) for key, item in expanded.items()]
        return self._bound(entries, tuple(bound.kwargs))
