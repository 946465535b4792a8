"""The parameters of a decorated function, and what their annotations say of each argument."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cute_py.errors import LaunchError
from cute_py.runtime.signature.annotations import as_annotated, meaning_of, scope_of
from cute_py.tensor import DType


class BoundArguments(NamedTuple):
    """The arguments of one call, the positional ones first."""

    values: Sequence[Any]
    names: tuple[str, ...]
    static: tuple[bool, ...]
    keywords: tuple[str, ...]
    """The names of the trailing values, which are passed by keyword."""
    dtypes: tuple[DType | None, ...] = ()
    """The annotated type of each value. It is empty if none has one."""

    def converted(self, values: Sequence[Any]) -> Sequence[Any]:
        """Return traced values in the same places, with numbers in their annotated types."""
        return list(map(as_annotated, values, self.dtypes, self.names)) if self.dtypes else values

    def call(self, function: Callable[..., Any], values: Sequence[Any]) -> Any:
        """Call `function` with other values in the same places."""
        values = self.converted(values)
        split = len(values) - len(self.keywords)
        return function(*values[:split], **dict(zip(self.keywords, values[split:], strict=True)))


class Parameters:
    """Binds arguments to a function's parameters."""

    def __init__(
        self, function: Callable[..., Any], signature: inspect.Signature | None = None
    ) -> None:
        self._name = function.__name__
        self._signature = signature or inspect.signature(function)
        listed = self._signature.parameters.values()
        scope = scope_of(function)
        self._meanings = {p.name: meaning_of(p.annotation, scope) for p in listed}
        self.has_dtypes = any(meaning.dtype for meaning in self._meanings.values())
        plain = all(p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in listed)
        self._plain = self._bound([(None, x, x) for x in self._meanings], ())[1:] if plain else None

    def _bound(
        self, entries: list[tuple[Any, str, str]], keywords: tuple[str, ...]
    ) -> BoundArguments:
        """Return the call that has these values, each with its own name and its parameter's."""
        values, names, parameters = zip(*entries, strict=True) if entries else ((), (), ())
        meanings = [self._meanings[name] for name in parameters]
        dtypes = tuple([meaning.dtype for meaning in meanings]) if self.has_dtypes else ()
        return BoundArguments(
            values, names, tuple([x.is_static for x in meanings]), keywords, dtypes
        )

    def __str__(self) -> str:
        listed = [x.replace(annotation=x.empty) for x in self._signature.parameters.values()]
        return f"{self._name}{inspect.Signature(listed)}"

    def values(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
        """Return the arguments in order, with defaults."""
        return self.bind(args, kwargs).values

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> BoundArguments:
        """Return the arguments with their names and defaults."""
        if self._plain and not kwargs and len(args) == len(self._meanings):
            return BoundArguments(args, *self._plain)  # `Signature.bind` takes as long as a launch
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            advice = ""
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
