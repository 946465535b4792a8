"""Users' models: Python functions that get a warp's operands as arrays, lanes first."""

from __future__ import annotations

import copy
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cute_py.atoms import BEFORE, UserModel
from cute_py.errors import SimulationError, SourceLine
from cute_py.hardware import VECTOR_BYTES, WARP_SIZE
from cute_py.ir import Address, Expr, Fragment
from cute_py.sim.instructions.sync import mbarrier
from cute_py.sim.lanes import ALL, LANES
from cute_py.sim.machine.execution import Execution, model
from cute_py.sim.machine.memory import Access
from cute_py.sim.races.clocks import SyncScope
from cute_py.sim.races.events import Atomicity
from cute_py.tensor import DType, DTypeLike, as_dtype, int32, int64, uint8, uint32, uint64


@dataclass(eq=False, repr=False)
class Pointer:
    """An address operand, in the lanes that execute the instruction."""

    _call: Execution
    _name: str
    _offsets: np.ndarray
    _is_writable: bool
    _is_atomic: bool = False

    def __post_init__(self) -> None:
        self._address: Address = self._call.site.operands[self._name]

    def read(
        self, count: int | None = None, dtype: DTypeLike | None = None, offset: int = 0
    ) -> np.ndarray:
        """Return each lane's element, or its `count` elements, `offset` bytes from the address.

        Lanes that do not run get zeros.
        """
        if not self._call.site.effects.may_read(self._name):
            problem = (
                f"the model reads through `{self._name}`, but the effects say that it does not"
            )
            raise self._call.error(problem, "Name it in their `reads`.")
        element = as_dtype(dtype or self._address.dtype)
        data = self._access(offset, 1 if count is None else count, element, "load").read()
        values = np.zeros((WARP_SIZE, count or 1), element.numpy)
        values[self._call.mask] = data.view(element.numpy)
        return values[:, 0] if count is None else values

    def write(self, values: ArrayLike, dtype: DTypeLike | None = None, offset: int = 0) -> None:
        """Store an array (lane,) or (lane, element), `offset` bytes from the address."""
        if not self._is_writable:
            problem = f"the model writes through `{self._name}`, which the instruction only reads"
            raise self._call.error(problem, "Name it in `updates`.")
        element = as_dtype(dtype or self._address.dtype)
        shape = (WARP_SIZE, *np.shape(values)[1:2])
        array = _checked(self._call, f"the memory at `{self._name}`", values, element, shape)
        data = array.reshape(WARP_SIZE, -1)[self._call.mask]
        self._access(offset, data.shape[1], element, "update").write(data)

    def each_lane(self) -> Iterator[Pointer]:
        """Yield this pointer for one running lane at a time, as an atomic instruction needs."""
        for lane in self._call.lanes:
            yield replace(self, _call=self._call.only(np.equal(LANES, lane)), _is_atomic=True)

    def arrive(self) -> None:
        """Count an arrival for each running lane, on the mbarrier at this address."""
        mbarrier.arrive(self._at(0, "barrier"))

    def _access(self, offset: int, count: int, dtype: DType, kind: str) -> Access:
        if count < 1 or VECTOR_BYTES % dtype.bytes_of(count):
            problem = f"the model moves {count} elements of {dtype} at `{self._name}` at once"
            raise self._call.error(problem, "Move 1, 2, 4, 8 or 16 bytes at each `offset`.")
        access = self._at(offset).access("address", dtype.bytes_of(count))
        # The model does not tell its order and scope, and the strongest raise no false alarm.
        atomicity = Atomicity(kind, "acq_rel", SyncScope.GPU) if self._is_atomic else None
        return access._replace(atomicity=atomicity)

    def _at(self, offset: int, name: str = "address") -> Execution:
        """Return an execution whose one operand is this address, counted in bytes."""
        positions = self._offsets.astype(np.int64) * self._address.dtype.bytes_of(1) + offset
        site = copy.copy(self._call.site)
        site.shape = (1, WARP_SIZE)
        site.is_profiled = False
        site.operands = {name: replace(self._address, dtype=uint8)}
        site.evaluators = {name: lambda values: positions}
        return replace(self._call, site=site)


@model("inline_ptx")
def run_model(call: Execution, user: UserModel) -> None:
    """Call the user's model, once for each iteration in which some lane runs."""
    if user.whole_warp:
        call.require_whole_warp(but_for_exited=True)
    operands = call.site.operands
    masks = np.broadcast_to(call.mask, call.site.shape)
    constants = dict(user.constants)
    inputs = {name: _input(call, name, constants) for name in user.inputs}
    results = {name: _zeros(call, operands[name]) for name in user.results}
    for iteration in np.flatnonzero(masks.any(axis=1)):
        mask = masks[iteration]
        running = call.only(ALL if mask.all() else mask)
        arguments: dict[str, Any] = {name: x[iteration].copy() for name, x in inputs.items()}
        for name in arguments:
            if isinstance(operands.get(name), Address):
                is_writable = name in user.updated_memory
                arguments[name] = Pointer(running, name, arguments[name], is_writable)
        if user.wants_active:
            arguments["active"] = mask.copy()
        returned = _returned(call, user, arguments)
        for (name, values), value in zip(results.items(), returned, strict=True):
            value = _checked(call, f"`{name}`", value, _dtype(operands[name]), values.shape[1:])
            values[iteration, mask] = value[mask]
    for name, values in results.items():
        call.set_bytes(name, values.reshape(*call.site.shape, -1).view(np.uint8))


def _dtype(operand: Fragment | Expr) -> DType:
    return operand.registers.dtype if isinstance(operand, Fragment) else operand.dtype


def _zeros(call: Execution, operand: Fragment | Expr) -> np.ndarray:
    elements = (len(operand.offsets),) if isinstance(operand, Fragment) else ()
    return np.zeros((*call.site.shape, *elements), _dtype(operand).numpy)


def _input(call: Execution, name: str, constants: dict[str, int]) -> np.ndarray:
    """Return an operand as (iteration, lane), or a list as (iteration, lane, element)."""
    if name in constants:
        dtype = next(t for t in (int32, uint32, int64, uint64) if t.min <= constants[name] <= t.max)
        return np.full(call.site.shape, constants[name], dtype.numpy)
    if isinstance(call.site.operands[name], Fragment):
        return call.fragment(name).read().swapaxes(1, 2)
    return call.values(name + BEFORE if name + BEFORE in call.site.operands else name)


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
        wanted += ", as a tuple" if len(user.results) > 1 else ""
        problem = (
            f"the model of `{user.name}` returned {len(values)} values, not {len(user.results)}"
        )
        raise call.error(problem, f"Return {wanted or 'nothing'}.")
    return values


def _checked(
    call: Execution, what: str, value: object, dtype: DType, shape: tuple[int, ...]
) -> np.ndarray:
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
