"""The dispatch cache: the fast path from a repeated call on torch tensors to its launch plan.

Working out a signature takes several times as long as a launch. So for each form of call (its
keywords and the types of its arguments), a generated function reads just the properties that decide
the signature, and looks them up among those of earlier calls. It refuses nothing itself: on any
miss or doubt it takes the slow path.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from cute_py.dsl import active, chosen_settings
from cute_py.errors import CuteError
from cute_py.hardware import VECTOR_BYTES
from cute_py.runtime import stream_order
from cute_py.runtime.codegen import Writer
from cute_py.runtime.plan.plan import LaunchPlans
from cute_py.runtime.signature.arguments import (
    Arguments,
    ScalarKey,
    StaticTensorKey,
    TensorKey,
    classify,
)
from cute_py.runtime.signature.keys import argument_key
from cute_py.runtime.signature.lifetimes import Table, Tables
from cute_py.tensor import Device, DType, span
from cute_py.tensor.interop import breaks_graph, element_type, skip_frames
from cute_py.tensor.interop.torch import private

_MAX_FORMS = 12  # a call tries them one after another
_OWN_KEYS = (int, bool, str, bytes, type(None), DType)
_PROPERTIES = ("dtype", "shape", "stride()", "is_neg()", "get_device()", "requires_grad")
_CACHED_LAYOUTS = 1024

Entry = Callable[..., object]
Arrange = Callable[[Sequence[object], Mapping[str, object]], Sequence[object]]
"""From a call's positional and keyword arguments to the values of its signature, in order."""


class DispatchCache:
    """The fast paths of one function. It keeps the first of them in the slot `name` of `owner`.

    Python then calls that with no frame in between. `unpacked` is a keyword whose tuple `arrange`
    takes apart.
    """

    def __init__(
        self, owner: object, name: str, slow_path: Entry, arrange: Arrange, unpacked: str = ""
    ) -> None:
        self._install = functools.partial(setattr, owner, name)
        self._slow_path = slow_path
        self._arrange = arrange
        self._unpacked = unpacked
        self._first_path = slow_path
        self._recorders: dict[Hashable, Entry] = {}
        self._tables = Tables()

        @functools.wraps(slow_path)
        def until_torch_is_imported(*args: object, **kwargs: object) -> object:
            if sys.modules.get("torch"):
                self._hide_from_dynamo(until_torch_is_imported)
            return slow_path(*args, **kwargs)

        self._install(until_torch_is_imported)

    @breaks_graph
    def _hide_from_dynamo(self, entry: Entry) -> None:
        skip_frames(entry, self._slow_path)
        self._install(self._first_path)

    def record(
        self,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        arguments: Arguments,
        plans: LaunchPlans,
    ) -> None:
        """Send later calls that look like this one to `plans`."""
        if not arguments.is_inline or plans.device is None or private.is_intercepted():
            return
        keys = [part for key in arguments.keys for part in _parts(key)]
        if sum(isinstance(key, TensorKey) for key in keys) != len(arguments.given):
            return  # some tensors are inside a dataclass, or deeper in a tuple
        values = (*args, *kwargs.values())
        # Other tuples are compared whole, so their lengths need no forms of their own.
        are_split = any(_parts(key)[0] is not key for key in arguments.keys)
        split = values if are_split else [kwargs.get(self._unpacked)]
        parts = [tuple(map(type, x)) for x in split if type(x) is tuple]
        form = len(args), tuple(kwargs), tuple(map(type, values)), *parts
        if form not in self._recorders:
            if len(self._recorders) >= _MAX_FORMS:
                return
            self._recorders[form] = self._add_fast_path(args, kwargs, arguments.keys)
        self._recorders[form](args, kwargs, plans, _stream_getter(plans.device))

    def _add_fast_path(
        self, args: Sequence[object], kwargs: Mapping[str, object], keys: Sequence[object]
    ) -> Entry:
        """Put a path for this form of call first, and return the function that fills its table."""
        writer = _FastPathWriter()
        values = self._arrange(*writer.variables(args, kwargs, self._unpacked))
        for value, key in zip(values, keys, strict=True):
            parts = _parts(key)
            items = [value] if parts[0] is key else writer.items(value)
            for item, part in zip(items, parts, strict=True):
                writer.read(item, part)
        table = self._tables.new()
        fast_path = writer.fast_path(table, self._first_path, self._slow_path)
        skip_frames(fast_path)
        self._first_path = functools.wraps(self._slow_path)(fast_path)
        self._install(self._first_path)
        return writer.recorder(table)


def _parts(key: object) -> Sequence[object]:
    """Return the keys of the items of a plain tuple that holds tensors, or else just `key`."""
    is_tuple = type(key) is tuple and key[:1] == (tuple,)
    parts: Sequence[object] = key[1:] if type(key) is tuple and is_tuple else ()
    return parts if any(isinstance(part, TensorKey) for part in parts) else [key]


def _stream_getter(device: Device) -> Callable[[], int]:
    if device.kind == "cuda":
        return functools.partial(private.raw_stream_getter(), device.index)
    return functools.partial(stream_order.current_stream, device, ())


@dataclass(frozen=True)
class _Argument:
    """An argument in the generated code."""

    name: str
    kind: type
    item_kinds: tuple[type, ...] = ()
    """Of a tuple."""


class _FastPathWriter:
    """Code for a call's scalar arguments, and for a cache key that differs where signatures do."""

    def __init__(self) -> None:
        self._code = Writer()
        self._form_tests: list[str] = []
        self._key = [f"{self._code.constant(chosen_settings.get)}()"]
        self._scalars: list[str] = []
        self._tensors: list[str] = []
        self._groups: list[list[bool]] = []
        """For each run of tensors with no scalar between them, whether each has a static layout."""

    def variables(
        self, args: Sequence[object], kwargs: Mapping[str, object], unpacked: str
    ) -> tuple[Sequence[object], Mapping[str, object]]:
        """Return the arguments as variables, of calls that have the same form."""
        self._form_tests += [f"len(args) == {len(args)}", f"len(kwargs) == {len(kwargs)}"]
        positional = [self._variable(f"args[{i}]", value) for i, value in enumerate(args)]
        named: dict[str, object] = {}
        for keyword, value in kwargs.items():
            self._form_tests.append(f"{keyword!r} in kwargs")
            whole = named[keyword] = self._variable(f"kwargs[{keyword!r}]", value)
            if keyword == unpacked and type(value) is tuple:
                named[keyword] = self.items(whole)
        return positional, named

    def _variable(self, source: str, value: object) -> _Argument:
        item_kinds = tuple(map(type, value)) if type(value) is tuple else ()
        return _Argument(self._of_type(source, type(value)), type(value), item_kinds)

    def _of_type(self, source: str, kind: type) -> str:
        name = f"a{len(self._form_tests)}"
        self._form_tests.append(f"type({name} := {source}) is {self._code.constant(kind)}")
        return name

    def items(self, whole: object) -> Sequence[object]:
        """Return variables for the items of a tuple, or the items of a default value."""
        if not isinstance(whole, _Argument):
            return list(cast(Sequence[object], whole))
        self._form_tests.append(f"len({whole.name}) == {len(whole.item_kinds)}")
        kinds = enumerate(whole.item_kinds)
        return [_Argument(self._of_type(f"{whole.name}[{i}]", x), x) for i, x in kinds]

    def read(self, value: object, key: object) -> None:
        """Read a variable or a default value, whose part of the signature is like `key`."""
        constant = self._code.constant
        is_default = not isinstance(value, _Argument)
        name = value.name if isinstance(value, _Argument) else constant(value)
        kind = value.kind if isinstance(value, _Argument) else type(value)
        if isinstance(key, TensorKey):
            self._read_tensor(name, isinstance(key, StaticTensorKey))
        elif not isinstance(key, ScalarKey):
            if kind not in _OWN_KEYS:
                self._key.append(f"{constant(argument_key)}({name}, '')")
            elif not is_default:
                self._key.append(name)
        elif issubclass(kind, np.generic):
            self._scalars.append(f"{name}.item()")
        elif issubclass(kind, int | float):
            self._scalars.append(name)
            if issubclass(kind, int) and not is_default:  # whether it needs 32 bits, 64 or more
                words = f"max({name}, ~{name}).bit_length() >> 5"
                self._key.append(f"0 if 0 <= {name} < 2**30 else {words}")
        else:
            self._scalars.append(f"{constant(stream_order.as_stream)}({name})")

    def _read_tensor(self, name: str, is_static: bool) -> None:
        if not (self._scalars and self._scalars[-1].startswith("*")):
            self._scalars.append(f"*layouts.scalars[{len(self._groups)}]")
            self._groups.append([])
        self._groups[-1].append(is_static)
        self._tensors.append(name)
        self._key.append(f"{name}_pointer % {VECTOR_BYTES}")

    @functools.cached_property
    def _finding_layouts(self) -> list[str]:
        """The lines that find `layouts` and the pointers, unless torch is intercepting."""
        constant = self._code.constant
        tensors = ", ".join(self._tensors)
        known = constant(_LayoutCache(self._groups))
        properties = ", ".join(f"{name}.{part}" for name in self._tensors for part in _PROPERTIES)
        return [
            # `matches` aborts the process for a tensor that has no storage or no sizes.
            *(f"{name}_pointer = {name}.data_ptr()" for name in self._tensors),
            f"if {' or '.join(f'{name}.is_nested' for name in self._tensors)}: raise KeyError",
            f"if not (layouts := {known}.latest).matches({tensors}):",
            f"    if not (layouts := (last := layouts).next).matches({tensors}):",
            f"        if {constant(private.is_intercepted)}(): raise KeyError",
            f"        layouts = last.next = {known}[{properties}]",
            f"        if layouts.matches is {constant(_never)}: layouts.learn({tensors})",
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

    def _entry(self, table: Table) -> str:
        return f"{self._code.constant(table)}[layouts.token, {', '.join(self._key)}]"

    def recorder(self, table: Table) -> Entry:
        """Return `record(args, kwargs, plans, stream_getter)`, which adds a call to `table`."""
        variables = " and ".join(self._form_tests)  # which these tests assign
        self._code.lines = [variables, *self._finding_layouts, f"{self._entry(table)} = entry"]
        return self._code.function("args", "kwargs", "*entry")

    def fast_path(self, table: Table, next_path: Entry, slow_path: Entry) -> Entry:
        """Return the function that makes the calls in `table`. Other forms go to `next_path`."""
        constant = self._code.constant
        has_form = " and ".join([*self._form_tests, f"{constant(active.get)}() is None"])
        # `layouts.matches` overlooks the modes of torch's own tracers, and tangents.
        is_observed = private.mode_or_tangent_code(constant)
        is_recorded = (
            f"layouts.requires_grad and {constant(sys.modules['torch'].is_grad_enabled)}()"
        )
        scalars = f"({', '.join(self._scalars)},)"
        if len(self._scalars) == 1:  # A copy would cost as much as the tests above.
            scalars = "layouts.scalars[0]"
        run = f"plans.run({scalars}, pointers, given, given, stream())"
        self._code.lines = [
            f"if not ({has_form}): return {constant(next_path)}(*args, **kwargs)",
            "try:",
            *(f"    {line}" for line in self._finding_layouts),
            f"    if {is_observed} or {is_recorded}: raise KeyError",
            *(f"    {line}" for line in self._checking_storages()),
            f"    plans, stream = {self._entry(table)}",
            f"    given = {', '.join(self._tensors)},",
            f"except {constant((KeyError, RuntimeError, CuteError))}: plans = None",
            f"if plans and (result := {run}) is not MISS: return result",
            f"return {constant(slow_path)}(*args, **kwargs)",
        ]
        return self._code.function("*args", "**kwargs")


def _never(*tensors: object) -> bool:
    """Stand in for `_Layouts.matches` until there is a real guard."""
    return False


@dataclass(slots=True, eq=False, repr=False)
class _Layouts:
    """The tensors of one call, apart from their addresses."""

    token: object
    """It is one object for layouts that give the same signature."""
    scalars: list[tuple[int, ...]]
    sizes: list[int]
    """For each tensor, the bytes of an element, and then those up to the end of its last."""
    requires_grad: bool
    pointers: tuple[int, ...] = ()
    """The addresses at which such tensors were last found to have their memory."""
    matches: Callable[..., bool] = _never
    """True only for tensors with these `_PROPERTIES`, and much quicker than reading them.

    It also compares the thread's dispatch keys, so it is false under a tracer or a transform.
    """
    next: _Layouts = field(init=False)
    """The layouts that last came after these. A model's calls come in the same order."""
    _is_new: bool = True

    def __post_init__(self) -> None:
        self.next = self

    def learn(self, *tensors: object) -> None:
        """Make `matches`, which is only worth it for layouts that come a second time."""
        if not self._is_new and private.tensor_guards_work():
            self.matches = private.tensor_guard(*tensors)
        self._is_new = False


class _LayoutCache(dict[tuple[object, ...], _Layouts]):
    """From the `_PROPERTIES` of each tensor of a call, in one tuple, to their `_Layouts`."""

    def __init__(self, groups: list[list[bool]]) -> None:
        """Each group's scalars go in one tuple. It says of each tensor whether it is static."""
        self.latest = _Layouts(None, [], [], False)
        self._groups = groups
        self._tokens: dict[Hashable, object] = {}

    def __missing__(self, properties: tuple[Any, ...]) -> _Layouts:
        found = _Layouts(None, [], [], False)
        signature: list[Hashable] = []
        for group in self._groups:
            scalars: list[int] = []
            for is_static in group:
                start = len(signature) * len(_PROPERTIES)
                own = properties[start : start + len(_PROPERTIES)]
                dtype, shape, strides, is_negated, device, requires_grad = own
                passed, modes, wide = classify(tuple(shape), strides, element_type(dtype).bits)
                layout = (shape, strides) if is_static else (modes, wide)
                signature.append((dtype, is_negated, device, layout))
                scalars += (0,) if is_static else (*shape, *passed)  # a static tensor's offset
                found.sizes += dtype.itemsize, span(shape, strides)[1] * dtype.itemsize
                found.requires_grad |= requires_grad
            found.scalars.append(tuple(scalars))
        found.token = self._tokens.setdefault(tuple(signature), object())
        if len(self) >= _CACHED_LAYOUTS:
            self.clear()
        self[properties] = found
        return found
