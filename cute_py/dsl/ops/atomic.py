"""Atomic access to tensors in global and shared memory, and the memory fence."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from cute_py.atoms import atomic as instructions
from cute_py.dsl.memory import elements, registers, vectorize
from cute_py.dsl.memory.elements import for_each, mask_at, offset_at
from cute_py.dsl.memory.global_shared import MemoryEngine
from cute_py.dsl.trace import KernelTrace, kernel_trace
from cute_py.dsl.values import Value, as_expr, common_type, condition, typed, where
from cute_py.errors import TraceError
from cute_py.hardware import Space
from cute_py.ir import (
    Call,
    Expr,
    Fragment,
    Operand,
    Read,
    Registers,
    Statement,
    Symbol,
    build,
    cast,
    subexpressions,
    walk,
)
from cute_py.layout import size
from cute_py.tensor import (
    Tensor,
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


def atomic(
    tensor: Tensor,
    coord: Any = ...,
    *,
    order: str = "relaxed",
    scope: str | None = None,
    pred: Any = None,
) -> Atomic:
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
    _check_choice("scope", scope, tuple(instructions.SCOPES))
    if scope == "block" and engine.space is Space.CLUSTER:
        raise TraceError('the scope "block" does not reach a peer\'s memory', 'Use "cluster".')
    is_tile = coord is ...
    if not is_tile:
        tensor, is_tile = subscript(tensor, coord)
    return Atomic(tensor, is_tile, order, scope, pred)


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
    _check_choice("order", order, ("acq_rel", "seq_cst"))
    _check_choice("scope", scope, tuple(instructions.SCOPES))
    kernel_trace("cute.memory_fence").call(instructions.fence(order, scope))


def _check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise TraceError(f"here `{name}` is one of {', '.join(map(repr, choices))}, not {value!r}")


@dataclass(frozen=True, eq=False)
class Atomic:
    """Elements of memory. Each update returns their old values, and 0 for those that it skips."""

    tensor: Tensor
    is_tile: bool
    order: str
    scope: str
    pred: Any

    def add(self, value: Any) -> Any:
        """Add `value`."""
        return self._access("add", value=value)

    def min(self, value: Any) -> Any:
        """Keep the smaller."""
        return self._access("min", value=value)

    def max(self, value: Any) -> Any:
        """Keep the larger."""
        return self._access("max", value=value)

    def and_(self, value: Any) -> Any:
        """Clear the bits that `value` lacks."""
        return self._access("and", value=value)

    def or_(self, value: Any) -> Any:
        """Set the bits of `value`."""
        return self._access("or", value=value)

    def xor(self, value: Any) -> Any:
        """Flip the bits of `value`."""
        return self._access("xor", value=value)

    def exchange(self, value: Any) -> Any:
        """Store `value`."""
        return self._access("exch", value=value)

    def compare_and_swap(self, expected: Any, value: Any) -> Any:
        """Store `value` where the memory has the bits of `expected`."""
        return self._access("cas", expected=expected, value=value)

    def load(self) -> Any:
        """Return what the memory holds now."""
        return self._access("ld")

    def store(self, value: Any) -> None:
        """Store `value`, and return nothing."""
        self._access("st", value=value)

    def _access(self, operation: str, **operands: Any) -> Any:
        trace, tensor = kernel_trace("cute.atomic"), self.tensor
        _check_choice("order", self.order, _ORDERS.get(operation, _UPDATE_ORDERS))
        is_float_extreme = operation in ("min", "max") and tensor.dtype in _BITS_OF
        if not (is_float_extreme or instructions.supports(operation, tensor.dtype)):
            raise TraceError(
                f"there is no atomic {operation} of {tensor.dtype}",
                "Use a wider type, or a loop round `compare_and_swap`.",
            )
        elements.element_count(tensor)
        registers.check_access(tensor, self.pred)
        held = {name: self._held(value) for name, value in operands.items()}
        old = registers.make_rmem_tensor(vectorize.register_order(tensor), tensor.dtype)
        if tensor.bounds or self.pred is not None:
            old.fill(0)
        place = trace.place()
        with trace.recording(place):
            self._record(operation, held, old, fetch=operation != "st")
        if instructions.can_skip_fetch(operation, self.order):
            without_fetch: list[Statement] = []
            with trace.recording(without_fetch):
                self._record(operation, held, old, fetch=False)
            _replace_if_unread(
                trace, registers.fragment(old, 0, 1, True).registers, place, without_fetch
            )
        return old if self.is_tile else old[0]

    def _held(self, value: Any) -> Tensor:
        """Return an operand in registers, in the order that suits vectors."""
        dtype = self.tensor.dtype
        if not isinstance(value, Tensor) and common_type(value).is_float and not dtype.is_float:
            raise TraceError(
                f"{self.tensor} holds {dtype}, not a float", "Convert the value first."
            )
        held = registers.make_rmem_tensor(vectorize.register_order(self.tensor), dtype)
        held.store(value)
        return held

    def _record(self, operation: str, held: dict[str, Tensor], old: Tensor, fetch: bool) -> None:
        trace, tensor, width = kernel_trace(), self.tensor, 1
        engine: Any = tensor.engine
        most = instructions.widest(operation, tensor.dtype, engine.space, trace.arch)
        if most > 1 and size(tensor) > 1 and not isinstance(self.pred, Tensor):
            tensor, old = vectorize.contiguous_first(tensor, old)
            held = {"value": view(held["value"].engine, old.layout)}
            width = min(most, vectorize.widest(tensor))
            width = width if registers.fits_fragments(old, width) else 1
        with for_each(size(tensor) // width) as step:
            index = step * width
            mask = build("and", registers.enabled(self.pred, index), mask_at(tensor, index))
            place = engine.operands(offset_at(tensor, index), operation != "ld")
            if width > 1:
                place["value"] = registers.fragment(held["value"], index, width, False)
                place |= {"old": registers.fragment(old, index, width, True)} if fetch else {}
                options = (tensor.dtype, width, self.order, self.scope, fetch)
                trace.call(instructions.atomic(operation, engine.space, *options), mask, **place)
                return
            scalars = {
                name: cast(registers.element_at(x, index).expr, engine.stored)
                for name, x in held.items()
            }
            if operation in ("min", "max") and tensor.dtype.is_float:
                result = self._float_extreme(operation, mask, fetch, place, scalars["value"])
            else:
                result = self._one(operation, engine.stored, mask, fetch, place | scalars)
            if fetch:
                registers.set_element(old, index, cast(result, tensor.dtype))

    def _one(
        self, operation: str, dtype: Any, mask: Expr, fetch: bool, operands: dict[str, Operand]
    ) -> Expr:
        result, space = Symbol("old", dtype), self.tensor.engine.space
        instruction = instructions.atomic(operation, space, dtype, 1, self.order, self.scope, fetch)
        kernel_trace().call(instruction, mask, **operands, **({"old": result} if fetch else {}))
        return result

    def _float_extreme(
        self, operation: str, mask: Expr, fetch: bool, place: dict[str, Operand], value: Expr
    ) -> Expr:
        """Positive floats order as their signed bits, and negative ones against their unsigned."""
        signed, unsigned = _BITS_OF[value.dtype]
        winning_nan = signed.max if operation == "max" else -1
        bits = typed(build("bitcast", value, dtype=signed))
        # A NaN that is in memory may have the sign that loses, so it is replaced as well.
        present = replace(self, order="relaxed")._one("ld", value.dtype, mask, True, place)
        has_nan = build("or", build("ne", value, value), build("ne", present, present))
        bits = typed(as_expr(where(typed(has_nan), winning_nan, bits), signed))
        results = [
            self._one(
                name,
                dtype,
                build("and", mask, condition(applies)),
                fetch,
                place | {"value": as_expr(bits, dtype)},
            )
            for name, dtype, applies in (
                (operation, signed, bits >= 0),
                ("min" if operation == "max" else "max", unsigned, bits < 0),
            )
        ]
        return build(
            "bitcast", build("or", results[0], cast(results[1], signed)), dtype=value.dtype
        )


def _replace_if_unread(
    trace: KernelTrace, old: Registers, place: list[Statement], replacement: list[Statement]
) -> None:
    """When the kernel is complete, put `replacement` in `place` unless something reads `old`."""

    def finish() -> None:
        if old not in trace.once("registers read", lambda: _registers_read(trace.kernel.body)):
            place[:] = replacement

    trace.finishers.append(finish)


def _registers_read(body: list[Statement]) -> set[Registers]:
    used: set[Expr] = set()
    for statement in walk(body):
        for root in statement.expressions():
            list(subexpressions(root, used))
    found: set[Registers] = set()
    for statement in walk(body):
        if isinstance(statement, Read) and statement.result in used:
            found.add(statement.registers)
        elif isinstance(statement, Call):
            found.update(
                operand.registers
                for name, operand in statement.operands.items()
                if isinstance(operand, Fragment) and name not in statement.instruction.outputs
            )
    return found
