"""The `Builder` through which atoms record their instructions."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

from cute_py.atoms import ADDRESS_MASK, AtomOperand, Builder, Instruction, TensorSlice
from cute_py.dsl import threads
from cute_py.dsl.control.switching import ChosenMap, for_each_candidate, note_written
from cute_py.dsl.memory import elements, registers, vectorize
from cute_py.dsl.memory.global_shared import MemoryEngine, address_at, with_eviction
from cute_py.dsl.sync.mbarrier import Mbarrier
from cute_py.dsl.trace import KernelTrace
from cute_py.dsl.values import as_expr, as_index, condition, operate, typed, where
from cute_py.errors import TraceError
from cute_py.hardware import Space
from cute_py.ir import TRUE, Agreement, Choice, Expr, Memory, Operand, TensorMap, build, is_at_most
from cute_py.layout import Int
from cute_py.tensor import Bool, Tensor, TensorOrScalar, int32


class KernelBuilder(Builder):
    """Turns tensors and run-time numbers into the operands and statements of the IR."""

    def __init__(self, trace: KernelTrace) -> None:
        self._trace = trace

    def issue(
        self, instruction: Instruction, /, *conditions: Bool, **operands: AtomOperand
    ) -> None:
        guard: Expr = TRUE
        for test in conditions:
            guard = build("and", guard, condition(test))
        converted = {name: self._operand(instruction, name, x) for name, x in operands.items()}
        self._trace.call(instruction, guard, **converted)

    def _operand(self, instruction: Instruction, name: str, operand: AtomOperand) -> Operand:
        if isinstance(operand, TensorSlice):
            if operand.tensor.engine.space is Space.REGISTER:
                is_written = name in instruction.outputs or name in instruction.updates
                return registers.fragment(*operand, is_written)
            return address_at(operand.tensor, operand.first, instruction.effects.may_write(name))
        if isinstance(operand, TensorMap):
            tensor_map = operand.choice if isinstance(operand, ChosenMap) else operand
            if instruction.effects.may_write(name):
                note_written(tensor_map)
            return tensor_map
        return operand.address() if isinstance(operand, Mbarrier) else as_expr(operand)

    def issue_at_start(self, instruction: Instruction, /, **operands: AtomOperand) -> None:
        if isinstance(chosen := operands.get("map"), ChosenMap):

            def issue_for(candidate: Memory) -> None:
                assert isinstance(candidate, TensorMap)
                self.issue_at_start(instruction, **operands | {"map": candidate})

            return for_each_candidate(chosen.choice, issue_for)  # nothing is chosen by then
        is_first = threads.thread_rank() == 0
        key = (instruction, *operands.values())
        self._trace.once(key, lambda: self.issue(instruction, is_first, **operands))

    def for_each(self, count: int) -> AbstractContextManager[Int]:
        return elements.for_each(count)

    def only_if(self, pred: TensorOrScalar | None) -> AbstractContextManager[None]:
        return self._trace.only_if(TRUE if pred is None else condition(pred))

    def copy(
        self,
        source: Tensor,
        destination: Tensor,
        pred: TensorOrScalar | None,
        evict: str = "normal",
    ) -> None:
        if evict != "normal" and Space.GLOBAL not in (
            source.engine.space,
            destination.engine.space,
        ):
            raise TraceError(
                f"`evict={evict!r}` is for global memory, unlike {source} and {destination}",
                "Use an atom without it.",
            )
        plain_copy(with_eviction(source, evict), with_eviction(destination, evict), pred)

    def packed(self, tensor: Tensor, length: int, *, with_values: bool = True) -> Tensor:
        if with_values or registers.fits_fragments(tensor, length):
            return registers.packed(tensor, length)
        return registers.make_fragment_like(tensor)

    def clear(self, part: TensorSlice, enabled: Bool) -> None:
        for step in range(part.length):
            index = part.first + step
            kept = where(enabled, 0, registers.element_at(part.tensor, index))
            registers.set_element(part.tensor, index, as_expr(kept, part.tensor.dtype))

    def enabled(self, pred: TensorOrScalar | None, index: Int) -> Bool:
        return typed(registers.enabled(pred, index))

    def in_bounds(self, part: TensorSlice) -> Bool:
        if not all(vectorize.is_uniform(bound, part.length) for bound in part.tensor.bounds):
            raise _ragged_end(part)
        return typed(elements.mask_at(part.tensor, part.first))

    def bytes_in_bounds(self, part: TensorSlice) -> Int:
        tensor, first, length = part
        count: Int = length
        for bound in tensor.bounds:
            if vectorize.steps_within(bound, length) is None:
                raise _ragged_end(part)
            if not vectorize.is_uniform(bound, length):
                count = operate(min, count, bound.limit - bound.position(first))
        return where(typed(elements.mask_at(tensor, first)), count * tensor.dtype.bytes_of(1), 0)

    def check_indices(self, *tensors: Tensor, pred: TensorOrScalar | None = None) -> None:
        for tensor in tensors:
            elements.check_indices(tensor, registers.any_enabled(pred))

    def known_at_most(self, a: Int, b: Int) -> bool:
        return is_at_most(as_index(a), as_index(b))

    def shared_base(self, tensor: Tensor) -> Int:
        engine = tensor.engine
        assert isinstance(engine, MemoryEngine)
        base = engine.buffer.selector if isinstance(engine.buffer, Choice) else engine.buffer
        assert isinstance(base, Expr)
        return typed(base) & ADDRESS_MASK

    def cluster_shape(self) -> tuple[int, int, int]:
        return self._trace.kernel.cluster or (1, 1, 1)

    def cluster_rank(self) -> Int:
        return threads.cluster_rank()

    def require_agreement(self, message: str, keys: Sequence[Int], values: Sequence[Int]) -> None:
        expressions = tuple(as_expr(x, int32) for x in (*keys, *values))
        self._trace.record(Agreement(TRUE, message, expressions, keys=len(keys)))


def plain_copy(source: Tensor, destination: Tensor, pred: TensorOrScalar | None) -> None:
    """Copy with the widest plain loads and stores that are safe."""
    if not isinstance(source.engine, MemoryEngine):
        return destination.store(source, pred)
    registers.check_copy(source, destination)
    if destination.engine.space is not Space.REGISTER:
        return destination.store(source.load(pred=pred), pred)
    if source.bounds:
        destination.store(0, pred)
    source.engine.transfer(source, destination, pred, write=False)


def _ragged_end(part: TensorSlice) -> TraceError:
    return TraceError(
        f"{part.tensor} may end inside a run of {part.length} elements",
        f"Pad its rows to a multiple of {part.length} elements, or use a narrower copy atom.",
    )
