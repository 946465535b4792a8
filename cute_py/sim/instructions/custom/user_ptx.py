"""Users' models: Python functions that get a warp's operands as arrays, lanes first."""

from __future__ import annotations

import copy
import traceback
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from cute_py.atoms import BEFORE, UserModel
from cute_py.errors import SimulationError, SourceLine
from cute_py.hardware import VECTOR_BYTES, WARP_SIZE
from cute_py.ir import Address, Fragment
from cute_py.sim.instructions.sync import mbarrier
from cute_py.sim.lanes import LANES, Array, Mask, as_mask
from cute_py.sim.machine.execution import Execution, model
from cute_py.sim.machine.memory import Access, Atomicity
from cute_py.tensor import DType, as_dtype, int32, int64, uint8, uint32, uint64


class Pointer:
    """An address operand, in the lanes that execute the instruction."""

    def __init__(
        self,
        call: Execution,
        name: str,
        offsets: Array,
        mask: Mask,
        writable: bool,
        is_atomic: bool = False,
    ) -> None:
        self._call, self._name, self._offsets = call, name, offsets
        self._mask, self._writable, self._is_atomic = mask, writable, is_atomic
        self._address: Address = call.site.operands[name]

    def read(self, count: int | None = None, dtype: Any = None, offset: int = 0) -> Array:
        """Return each lane's element, or its `count` elements, `offset` bytes from the address.

        Lanes that do not run get zeros.
        """
        if not self._call.site.effects.may_read(self._name):
            problem = (
                f"the model reads through `{self._name}`, but the effects say that it does not"
            )
            raise self._call.error(problem, "Name it in their `reads`.")
        element = as_dtype(dtype or self._address.dtype)
        size, call = self._size(1 if count is None else count, element), self._at(offset)
        values = call.expand(self._access(call, size, "load").read())[0].view(element.numpy)
        return values[:, 0] if count is None else values

    def write(self, values: Any, dtype: Any = None, offset: int = 0) -> None:
        """Store an array (lane,) or (lane, element), `offset` bytes from the address."""
        if not self._writable:
            problem = f"the model writes through `{self._name}`, which the instruction only reads"
            raise self._call.error(problem, "Name it in `updates`.")
        element, values = as_dtype(dtype or self._address.dtype), np.asarray(values)
        shape = (WARP_SIZE, *values.shape[1:2])
        values = _checked(self._call, f"the memory at `{self._name}`", values, element, shape)
        size, call = self._size(values.size // WARP_SIZE, element), self._at(offset)
        data = np.array(values, order="C").reshape(WARP_SIZE, -1).view(np.uint8)
        self._access(call, size, "update").write(call.active(data, size))

    def each_lane(self) -> Iterator[Pointer]:
        """Yield this pointer for one running lane at a time, as an atomic instruction needs."""
        for lane in np.flatnonzero(self._mask):
            yield Pointer(
                self._call, self._name, self._offsets, lane == LANES, self._writable, True
            )

    def arrive(self) -> None:
        """Count an arrival for each running lane, on the mbarrier at this address."""
        mbarrier.arrive(self._at(0, "barrier"))

    def _access(self, call: Execution, size: int, kind: str) -> Access:
        # The model does not tell its order and scope, and the strongest raise no false alarm.
        atomicity = Atomicity(kind, "acq_rel", "system") if self._is_atomic else None
        return call.access(self._name, size)._replace(atomicity=atomicity)

    def _size(self, count: int, dtype: DType) -> int:
        if count < 1 or VECTOR_BYTES % dtype.bytes_of(count):
            problem = f"the model moves {count} elements of {dtype} at `{self._name}` at once"
            raise self._call.error(problem, "Move 1, 2, 4, 8 or 16 bytes at each `offset`.")
        return dtype.bytes_of(count)

    def _at(self, offset: int, name: str | None = None) -> Execution:
        """Return an execution whose one operand is this address, counted in bytes."""
        name, site = name or self._name, copy.copy(self._call.site)
        positions = self._offsets.astype(np.int64) * self._address.dtype.bytes_of(1) + offset
        site.shape = (1, WARP_SIZE)
        site.operands = {name: replace(self._address, dtype=uint8)}
        site.evaluators = {name: lambda values: positions}
        return Execution(site, self._call.warp, self._mask)


@model("inline_ptx")
def run_model(call: Execution, user: UserModel) -> None:
    """Call the user's model, once for each iteration in which some lane runs."""
    if user.whole_warp:
        call.require_whole_warp(but_for_exited=True)
    operands, masks = call.site.operands, np.broadcast_to(call.mask, call.site.shape)
    constants = dict(user.constants)
    inputs = {name: _input(call, name, constants) for name in user.inputs}
    results = {name: _zeros(call, operands[name]) for name in user.results}
    for iteration in np.flatnonzero(masks.any(axis=1)):
        mask = masks[iteration].copy()
        arguments: dict[str, Any] = {name: x[iteration].copy() for name, x in inputs.items()}
        for name in arguments:
            if isinstance(operands.get(name), Address):
                lanes, writable = as_mask(mask), name in user.updated_memory
                assert lanes is not None
                arguments[name] = Pointer(call, name, arguments[name], lanes, writable)
        if user.wants_active:
            arguments["active"] = mask.copy()
        returned = _returned(call, user, arguments)
        for (name, values), value in zip(results.items(), returned, strict=True):
            value = _checked(call, f"`{name}`", value, _dtype(operands[name]), values.shape[1:])
            values[iteration, mask] = value[mask]
    for name, values in results.items():
        call.set_bytes(name, values.reshape(*call.site.shape, -1).view(np.uint8))


def _dtype(operand: Any) -> DType:
    dtype: DType = operand.registers.dtype if isinstance(operand, Fragment) else operand.dtype
    return dtype


def _zeros(call: Execution, operand: Any) -> Array:
    elements = (len(operand.offsets),) if isinstance(operand, Fragment) else ()
    return np.zeros((*call.site.shape, *elements), _dtype(operand).numpy)


def _input(call: Execution, name: str, constants: dict[str, int]) -> Array:
    """Return an operand as (iteration, lane), or a list as (iteration, lane, element)."""
    if name in constants:
        dtype = next(t for t in (int32, uint32, int64, uint64) if t.min <= constants[name] <= t.max)
        return np.full(call.site.shape, constants[name], dtype.numpy)
    if isinstance(call.site.operands[name], Fragment):
        return call.fragment(name).read().swapaxes(1, 2)
    name = name + BEFORE if name + BEFORE in call.site.operands else name
    return np.broadcast_to(call.value(name), call.site.shape)


def _returned(call: Execution, user: UserModel, arguments: dict[str, Any]) -> tuple[Any, ...]:
    """Return what the model gives for each result."""
    assert user.function is not None
    try:
        returned = user.function(**arguments)
    except SimulationError:
        raise
    except Exception as error:
        frames = [*traceback.walk_tb(error.__traceback__)][1:2]
        place = "".join(f" at {SourceLine(f.f_code.co_filename, line)}" for f, line in frames)
        problem = f"the model of `{user.name}` raised {type(error).__name__}{place}: {error}"
        raise call.error(problem) from error
    values = returned if isinstance(returned, tuple) else () if returned is None else (returned,)
    if len(values) != len(user.results):
        wanted = ", ".join(f"`{name}`" for name in user.results)
        raise call.error(
            f"the model of `{user.name}` returned {len(values)} values, not {len(user.results)}",
            f"Return {wanted or 'nothing'}{', as a tuple' * (len(user.results) > 1)}.",
        )
    return values


def _checked(call: Execution, what: str, value: Any, dtype: DType, shape: Any) -> Array:
    """Return a model's value as an array of this type and shape."""
    try:
        array = np.asarray(value)
    except ValueError:  # rows of different lengths
        array = np.asarray(value, object)
    if array.shape not in (shape, ()):
        raise call.error(
            f"the model gave the shape {array.shape} for {what}, which needs {shape}",
            "The first axis is the warp's lanes, and the second a list's elements.",
        )
    if array.dtype.kind not in ("biufV" if dtype.is_float else "biu"):
        problem = f"the model gave {array.dtype} values for {what}, which holds {dtype}"
        raise call.error(problem, "Convert them with `.astype`, or take their bits with `.view`.")
    return np.broadcast_to(array.astype(dtype.numpy), shape)
