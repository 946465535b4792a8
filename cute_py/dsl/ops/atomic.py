"""Atomic access to tensors in global and shared memory, and the memory fence."""

from __future__ import annotations

import typing
from dataclasses import dataclass, replace
from typing import Any, Generic, TypedDict, TypeVar, Unpack, overload

from cute_py import ir
from cute_py.atoms import atomic as instructions, check_choice
from cute_py.dsl.memory import elements, registers, vectorize
from cute_py.dsl.memory.elements import for_each, mask_at, offset_at
from cute_py.dsl.memory.global_shared import MemoryEngine
from cute_py.dsl.memory.registers import Predicate
from cute_py.dsl.promotion import common_type
from cute_py.dsl.trace import kernel_trace
from cute_py.dsl.values import Value, as_expr, typed, where
from cute_py.errors import TraceError
from cute_py.hardware import Space
from cute_py.layout import IntTuple, size
from cute_py.tensor import (
    DType,
    DynamicNumber,
    Subscript,
    Tensor,
    TensorOrScalar,
    float32,
    float64,
    int32,
    int64,
    require_tensor,
    subscript,
    uint32,
    uint64,
    view,
)

_ORDERS = {"ld": ("relaxed", "acquire"), "st": ("relaxed", "release")}
_UPDATE_ORDERS = ("relaxed", "acquire", "release", "acq_rel")
_BITS_OF = {float32: (int32, uint32), float64: (int64, uint64)}
_Operands = dict[str, ir.Operand]
_Old = TypeVar("_Old", covariant=True)


class _Options(TypedDict, total=False):
    order: str
    scope: str | None
    pred: Predicate


@overload
def atomic(  # type: ignore[overload-overlap]
    tensor: Tensor, coord: IntTuple, **options: Unpack[_Options]
) -> Atomic[DynamicNumber | Any]: ...
@overload
def atomic(
    tensor: Tensor, coord: Subscript = ..., **options: Unpack[_Options]
) -> Atomic[Tensor]: ...
def atomic(
    tensor: Tensor,
    coord: Subscript = ...,
    *,
    order: str = "relaxed",
    scope: str | None = None,
    pred: Predicate = None,
) -> Atomic[object]:
    """Return `tensor[coord]`, one element or a tile, for atomic access: `atomic(t, i).add(1)`.

    `order` and `scope` are those of the PTX memory model. By default the scope is all threads that
    can reach the memory. Elements in the overhang, or where `pred` is false, are skipped.

    >>> import numpy as np, cute_py as cute
    >>> @cute.kernel
    ... def count(samples, counts):
    ...     cute.atomic(counts, samples[cute.thread_idx().x]).add(1)
    >>> count.launch(np.array([1, 0, 1]), counts := np.zeros(2, np.int32), grid=1, block=3)
    >>> counts.tolist()
    [1, 2]
    """
    kernel = kernel_trace("cute.atomic").kernel
    if isinstance(tensor, Value):
        raise TraceError(
            "an element has been read already", "Write `atomic(t, i)`, not `atomic(t[i])`."
        )
    engine = require_tensor(tensor, "the first argument of cute.atomic").engine
    if not isinstance(engine, MemoryEngine):
        raise TraceError(f"atomics work on global and shared memory, not on {tensor}")
    if scope is None and engine.space is Space.GLOBAL:
        scope = "gpu"
    elif scope is None:
        scope = "cluster" if kernel.cluster else "block"
    check_choice("here `scope`", scope, instructions.SCOPES)
    if scope == "block" and engine.space is Space.CLUSTER:
        raise TraceError('the scope "block" does not reach a peer\'s memory', 'Use "cluster".')
    is_tile = coord is ...
    if not is_tile:
        tensor, is_tile = subscript(tensor, coord)
    return Atomic(tensor, engine, is_tile, order, scope, pred)


def memory_fence(*, order: str = "acq_rel", scope: str = "gpu") -> None:
    """Keep this thread's earlier accesses before its later ones, for the threads of `scope`.

    >>> import numpy as np, cute_py as cute
    >>> @cute.kernel
    ... def publish(x, ready):
    ...     x[0] = 7
    ...     cute.memory_fence()  # whoever sees the flag, and then fences, sees x[0]
    ...     cute.atomic(ready, 0).store(1)
    >>> publish.launch(np.zeros(1), np.zeros(1, np.int32), grid=1, block=1)
    """
    check_choice("here `order`", order, ("acq_rel", "seq_cst"))
    check_choice("here `scope`", scope, instructions.SCOPES)
    kernel_trace("cute.memory_fence").call(instructions.fence(order, scope))


@dataclass(frozen=True, eq=False)
class Atomic(Generic[_Old]):
    """Elements of memory. Each update returns their old values, and 0 for those that it skips."""

    tensor: Tensor
    engine: MemoryEngine
    is_tile: bool
    order: str
    scope: str
    pred: Predicate

    def add(self, value: TensorOrScalar) -> _Old:
        return self._access("add", value=value)

    def min(self, value: TensorOrScalar) -> _Old:
        return self._access("min", value=value)

    def max(self, value: TensorOrScalar) -> _Old:
        return self._access("max", value=value)

    def and_(self, value: TensorOrScalar) -> _Old:
        return self._access("and", value=value)

    def or_(self, value: TensorOrScalar) -> _Old:
        return self._access("or", value=value)

    def xor(self, value: TensorOrScalar) -> _Old:
        return self._access("xor", value=value)

    def exchange(self, value: TensorOrScalar) -> _Old:
        return self._access("exch", value=value)

    def compare_and_swap(self, expected: TensorOrScalar, value: TensorOrScalar) -> _Old:
        """Store `value` where the memory has the bits of `expected`."""
        return self._access("cas", expected=expected, value=value)

    def load(self) -> _Old:
        return self._access("ld")

    def store(self, value: TensorOrScalar) -> None:
        self._access("st", value=value)

    def _access(self, operation: str, **operands: TensorOrScalar) -> _Old:
        trace = kernel_trace("cute.atomic")
        tensor = self.tensor
        check_choice("here `order`", self.order, _ORDERS.get(operation, _UPDATE_ORDERS))
        is_float_extreme = operation in ("min", "max") and tensor.dtype in _BITS_OF
        is_emulated = is_float_extreme or instructions.needs_loop(
            operation, tensor.dtype, trace.arch
        )
        if not (is_emulated or instructions.supports(operation, tensor.dtype)):
            raise TraceError(
                f"there is no atomic {operation} of {tensor.dtype}",
                "Use a wider type, or a loop round `compare_and_swap`.",
            )
        elements.element_count(tensor)
        registers.check_access(tensor, self.pred)
        for value in operands.values():
            is_float = not isinstance(value, Tensor) and common_type(value).is_float
            if is_float and not tensor.dtype.is_float:
                problem = f"{tensor} holds {tensor.dtype}, not a float"
                raise TraceError(problem, "Convert the value first.")
        held = {name: registers.staging(tensor, value) for name, value in operands.items()}
        old = registers.staging(tensor, 0 if tensor.bounds or self.pred is not None else None)
        place = trace.place()
        with trace.recording(place):
            self._record(operation, held, old, fetch=operation != "st")
        if instructions.can_skip_fetch(operation, self.order):
            without_fetch: list[ir.Statement] = []
            with trace.recording(without_fetch):
                self._record(operation, held, old, fetch=False)
            result = registers.storage_of(old, write=True)
            trace.finishers.append(lambda: _replace_if_unread(result, place, without_fetch))
        return typing.cast(_Old, old if self.is_tile else old[0])

    def _record(self, operation: str, held: dict[str, Tensor], old: Tensor, fetch: bool) -> None:
        tensor = self.tensor
        width = 1
        most = instructions.widest(operation, tensor.dtype, self.engine.space, kernel_trace().arch)
        if most > 1 and size(tensor) > 1 and not isinstance(self.pred, Tensor):
            tensor, old = vectorize.contiguous_first(tensor, old)
            held = {"value": view(held["value"].engine, old.layout)}
            width = min(most, vectorize.widest(tensor))
            width = width if registers.fits_fragments(old, width) else 1
        with for_each(size(tensor) // width) as step:
            index = step * width
            mask = ir.build("and", registers.enabled(self.pred, index), mask_at(tensor, index))
            place = self.engine.operands(offset_at(tensor, index), operation != "ld")
            if width > 1:
                place["value"] = registers.fragment(held["value"], index, width, False)
                if fetch:
                    place["old"] = registers.fragment(old, index, width, True)
                self._issue(operation, tensor.dtype, width, mask, place)
                return
            scalars = {
                name: ir.cast(registers.element_at(x, index).expr, self.engine.stored)
                for name, x in held.items()
            }
            if operation in ("min", "max") and tensor.dtype in _BITS_OF:
                result = self._float_extreme(operation, mask, fetch, place, scalars["value"])
            else:
                result = self._one(operation, self.engine.stored, mask, fetch, place | scalars)
            if fetch:
                registers.set_element(old, index, ir.cast(result, tensor.dtype))

    def _issue(
        self, name: str, dtype: DType, width: int, mask: ir.Expr, operands: _Operands
    ) -> None:
        trace = kernel_trace()
        space = self.engine.space
        options = (self.order, self.scope, "old" in operands)
        if instructions.needs_loop(name, dtype, trace.arch):
            instruction = instructions.compare_and_swap_loop(name, space, dtype, *options)
        else:
            instruction = instructions.atomic(name, space, dtype, width, *options)
        trace.call(instruction, mask, **operands)

    def _one(
        self, name: str, dtype: DType, mask: ir.Expr, fetch: bool, operands: _Operands
    ) -> ir.Expr:
        old = ir.Symbol("old", dtype)
        self._issue(name, dtype, 1, mask, operands | {"old": old} if fetch else operands)
        return old

    def _float_extreme(
        self, operation: str, mask: ir.Expr, fetch: bool, place: _Operands, value: ir.Expr
    ) -> ir.Expr:
        """Positive floats order as their signed bits, and negative ones against their unsigned."""
        signed, unsigned = _BITS_OF[value.dtype]
        winning_nan = signed.max if operation == "max" else -1
        bits = typed(ir.build("bitcast", value, dtype=signed))
        # A NaN that is in memory may have the sign that loses, so it is replaced as well.
        present = replace(self, order="relaxed")._one("ld", value.dtype, mask, True, place)
        has_nan = ir.build("or", ir.build("ne", value, value), ir.build("ne", present, present))
        bits = where(typed(has_nan), winning_nan, bits).to(signed)

        def update(name: str, dtype: DType, applies: Value) -> ir.Expr:
            guard = ir.build("and", mask, applies.expr)
            return self._one(name, dtype, guard, fetch, place | {"value": as_expr(bits, dtype)})

        if_positive = update(operation, signed, bits >= 0)
        if_negative = update("min" if operation == "max" else "max", unsigned, bits < 0)
        old = ir.build("or", if_positive, ir.cast(if_negative, signed))
        return ir.build("bitcast", old, dtype=value.dtype)


def _replace_if_unread(
    old: ir.Registers, place: list[ir.Statement], other: list[ir.Statement]
) -> None:
    """In the complete kernel, turn an `atom` whose result is not read into a `red`."""
    trace = kernel_trace()
    if old not in trace.once(_registers_read, lambda: _registers_read(trace.kernel.body)):
        place[:] = other


def _registers_read(body: list[ir.Statement]) -> set[ir.Registers]:
    seen: set[ir.Expr] = set()
    roots = (root for statement in ir.walk(body) for root in statement.expressions())
    used = {expr for root in roots for expr in ir.subexpressions(root, seen)}
    found = {x.registers for x in ir.walk(body) if isinstance(x, ir.Read) and x.result in used}
    for call in ir.calls_in(body):
        inputs = (x for name, x in call.operands.items() if name not in call.instruction.outputs)
        found.update(x.registers for x in inputs if isinstance(x, ir.Fragment))
    return found
