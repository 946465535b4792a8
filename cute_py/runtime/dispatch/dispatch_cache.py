"""The quick way to a plan, for calls on torch tensors.

Working out a signature takes several times as long as a launch. So for each form of call, a
generated function reads just the properties that decide the signature, and looks them up among
those of the calls that went the long way. It refuses nothing itself.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cute_py.dsl import active, chosen_arch
from cute_py.errors import CuteError
from cute_py.runtime import dynamo, streams
from cute_py.runtime.codegen import Writer
from cute_py.runtime.dispatch.torch_guards import PROPERTIES, LayoutCache, is_intercepted, never
from cute_py.runtime.plan.plan import Plans
from cute_py.runtime.signature.arguments import (
    ALIGNMENT,
    Arguments,
    DynamicTensorKey,
    ScalarKey,
    StaticTensorKey,
)
from cute_py.runtime.signature.keys import argument_key
from cute_py.runtime.signature.lifetimes import Table, Tables
from cute_py.tensor import DType

_MOST_FORMS = 12  # a call tries them one after another
_OWN_KEYS = (int, bool, str, bytes, type(None), DType)

Arrange = Callable[[Sequence[Any], dict[str, Any]], Sequence[Any]]
"""From a call's positional and keyword arguments to the values of its signature, in order."""


class DispatchCache:
    """Where the calls of one function have led. `call` makes one, by `long_way` if it must."""

    def __init__(self, long_way: Callable[..., Any], arrange: Arrange, opened: str = "") -> None:
        """`opened` is a keyword whose tuple `arrange` takes apart."""
        self._long_way = long_way

        @functools.wraps(long_way)
        def until_torch_is_imported(*args: Any, **kwargs: Any) -> Any:
            if sys.modules.get("torch"):
                self._hide(until_torch_is_imported)
            return long_way(*args, **kwargs)

        self.call: Callable[..., Any] = until_torch_is_imported
        self._arrange, self._opened = arrange, opened
        self._recorders: dict[Hashable, Callable[..., Any]] = {}
        self._tables = Tables()

    @dynamo.breaks_graph
    def _hide(self, entrance: Callable[..., Any]) -> None:
        dynamo.hide(entrance, self._long_way)
        if self.call is entrance:
            self.call = self._long_way

    def record(self, args: Any, kwargs: Any, arguments: Arguments, plans: Plans) -> None:
        """Send later calls that look like this one to `plans`."""
        keys = arguments.keys
        tensors = [key for key in keys if isinstance(key, DynamicTensorKey | StaticTensorKey)]
        if not arguments.on_torch or len(tensors) != len(arguments.given) or is_intercepted():
            return
        opened = kwargs.get(self._opened)
        parts = opened if type(opened) is tuple else ()
        form = len(args), tuple(kwargs), tuple(map(type, (*args, *kwargs.values(), *parts)))
        if form not in self._recorders:
            if len(self._recorders) >= _MOST_FORMS:
                return
            reader = _Reader()
            places = self._arrange(*reader.unpack(args, kwargs, self._opened))
            for place, key in zip(places, keys, strict=True):
                reader.add(place, key)
            table = self._tables.new()
            self._recorders[form], call = reader.functions(table, self.call, self._long_way)
            self.call = functools.wraps(self._long_way)(call)
            dynamo.hide(call)
        self._recorders[form](args, kwargs, plans, _stream_getter(plans.device))


class _Entrance(property):
    # Python calls the getter it was given. Dynamo, which cannot follow that one, looks here.
    fget = staticmethod(lambda owner: owner._dispatch_cache.call)


through_shortcuts: Any = _Entrance(operator.attrgetter("_dispatch_cache.call"))
"""A method that is its object's `_dispatch_cache.call`, with no Python frame in between."""


def _stream_getter(device: Any) -> Callable[[], int]:
    quickest = getattr(sys.modules["torch"]._C, "_cuda_getCurrentRawStream", None)
    if quickest and device.kind == "cuda":
        return functools.partial(quickest, device.index)
    return functools.partial(streams.current_stream, device, ())


@dataclass(frozen=True)
class _Variable:
    """An argument in the generated code."""

    name: str
    kind: type


class _Reader:
    """Code for the numbers of a call, and for a key that differs wherever signatures do."""

    def __init__(self) -> None:
        self._code = Writer()
        self._tests: list[str] = []
        self._groups: list[list[bool]] = []
        self._key = [f"{self._code.constant(chosen_arch.get)}()"]
        self._numbers: list[str] = []
        self._tensors: list[str] = []

    def unpack(self, args: Any, kwargs: dict[str, Any], opened: str) -> tuple[Any, Any]:
        """Return the arguments as variables, of calls that have the same form and types."""
        self._tests += [f"len(args) == {len(args)}", f"len(kwargs) == {len(kwargs)}"]
        positional = [self._variable(f"args[{i}]", value) for i, value in enumerate(args)]
        named: dict[str, Any] = {}
        for keyword, value in kwargs.items():
            self._tests.append(f"{keyword!r} in kwargs")
            whole = named[keyword] = self._variable(f"kwargs[{keyword!r}]", value)
            if keyword == opened and type(value) is tuple:
                self._tests.append(f"len({whole.name}) == {len(value)}")
                named[keyword] = [
                    self._variable(f"{whole.name}[{i}]", x) for i, x in enumerate(value)
                ]
        return positional, named

    def _variable(self, source: str, value: Any) -> _Variable:
        name = f"a{len(self._tests)}"
        self._tests.append(f"type({name} := {source}) is {self._code.constant(type(value))}")
        return _Variable(name, type(value))

    def add(self, place: Any, key: Any) -> None:
        """Read a variable or a default value, whose part of the signature is like `key`."""
        constant, is_default = self._code.constant, not isinstance(place, _Variable)
        name, kind = (constant(place), type(place)) if is_default else (place.name, place.kind)
        if isinstance(key, DynamicTensorKey | StaticTensorKey):
            self._add_tensor(name, isinstance(key, StaticTensorKey))
        elif not isinstance(key, ScalarKey):
            if kind not in _OWN_KEYS:
                self._key.append(f"{constant(argument_key)}({name}, '')")
            elif not is_default:
                self._key.append(name)
        elif issubclass(kind, np.generic):
            self._numbers.append(f"{name}.item()")
        elif issubclass(kind, int | float):
            self._numbers.append(name)
            if issubclass(kind, int) and not is_default:  # whether it needs 32 bits, 64 or more
                words = f"max({name}, ~{name}).bit_length() >> 5"
                self._key.append(f"0 if 0 <= {name} < 2**30 else {words}")
        else:
            self._numbers.append(f"{constant(streams.as_stream)}({name})")

    def _add_tensor(self, name: str, is_static: bool) -> None:
        if not (self._numbers and self._numbers[-1].startswith("*")):
            self._numbers.append(f"*layouts.numbers[{len(self._groups)}]")
            self._groups.append([])
        self._groups[-1].append(is_static)
        self._tensors.append(name)
        self._key.append(f"{name}_pointer % {ALIGNMENT}")

    def _reading(self) -> list[str]:
        """Return the lines that find `layouts` and the pointers, unless torch is intercepting."""
        constant, tensors = self._code.constant, ", ".join(self._tensors)
        known = constant(LayoutCache(self._groups))
        properties = ", ".join(f"{name}.{part}" for name in self._tensors for part in PROPERTIES)
        return [
            # `matches` aborts the process for a tensor that has no storage or no sizes.
            *(f"{name}_pointer = {name}.data_ptr()" for name in self._tensors),
            f"if {' or '.join(f'{name}.is_nested' for name in self._tensors)}: raise KeyError",
            f"if not (layouts := {known}.latest).matches({tensors}):",
            f"    if not (layouts := (last := layouts).next).matches({tensors}):",
            f"        if {constant(is_intercepted)}(): raise KeyError",
            f"        layouts = last.next = {known}[{properties}]",
            f"        if layouts.matches is {constant(never)}: layouts.learn({tensors})",
            f"    {known}.latest = layouts",
        ]

    def _checking_storages(self) -> list[str]:
        """Return the lines that give up on a storage that does not hold all of its tensor.

        A storage moves when it is freed or shrunk, so the last call's pointers need no new test.
        """
        sizes = "".join(f"{name}_width, {name}_bytes, " for name in self._tensors)
        tests = " or ".join(
            f"{name}_pointer <= (start := {name}.storage_offset() * {name}_width)"
            f" or {name}.untyped_storage().nbytes() < start + {name}_bytes"
            for name in self._tensors
        )
        return [
            f"pointers = {''.join(f'{name}_pointer, ' for name in self._tensors)}",
            "if pointers != layouts.pointers:",
            f"    {sizes}= layouts.sizes",
            f"    if {tests}: layouts.pointers = (); raise KeyError",
            "    layouts.pointers = pointers",
        ]

    def functions(
        self, entries: Table, *fallbacks: Callable[..., Any]
    ) -> tuple[Callable[..., Any], ...]:
        """Return the function that records where a call leads, and the one that makes a call.

        The latter passes other forms to the first of `fallbacks`, and new calls to the second.
        """
        code, constant = self._code, self._code.constant
        other_form, long_way = (f"{constant(x)}(*args, **kwargs)" for x in fallbacks)
        table, tensors = constant(entries), ", ".join(self._tensors)
        has_form = " and ".join([*self._tests, f"{constant(active.get)}() is None"])
        key = f"{table}[layouts.token, {', '.join(self._key)}]"
        torch = sys.modules["torch"]
        # `layouts.matches` overlooks the modes of torch's own tracers, and tangents.
        is_followed = (
            f"{constant(torch._C._len_torch_dispatch_stack)}()"
            f" or {constant(torch.autograd.forward_ad)}._current_level >= 0"
            f" or layouts.requires_grad and {constant(torch.is_grad_enabled)}()"
        )
        reading = self._reading()
        code.lines = [has_form, *reading, f"{key} = entry"]
        record = code.function("args", "kwargs", "*entry")
        numbers = f"({', '.join(self._numbers)},)"
        if len(self._numbers) == 1:  # A copy would cost as much as the tests above.
            numbers = "layouts.numbers[0]"
        call = f"{numbers}, pointers, given, given, stream()"
        code.lines = [
            f"if not ({has_form}): return {other_form}",
            "try:",
            *(f"    {line}" for line in reading),
            f"    if {is_followed}: raise KeyError",
            *(f"    {line}" for line in self._checking_storages()),
            f"    plans, stream = {key}",
            f"    given = {tensors},",
            f"except {constant((KeyError, RuntimeError, CuteError))}: plans = None",
            f"if plans and (result := plans.run({call})) is not MISS: return result",
            f"return {long_way}",
        ]
        return record, code.function("*args", "**kwargs")
