"""Global and shared memory, as a kernel sees them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from cute_py.atoms import load_store
from cute_py.dsl.control.switching import PointerEngine, note_written
from cute_py.dsl.memory import elements, registers, vectorize
from cute_py.dsl.memory.elements import for_each, mask_at, offset_at
from cute_py.dsl.memory.registers import Predicate, TracedEngine, enabled
from cute_py.dsl.threads import as_rank
from cute_py.dsl.trace import allocate_shared, kernel_trace
from cute_py.dsl.values import Value, as_expr, as_index, typed
from cute_py.errors import OutOfBoundsError, TraceError
from cute_py.hardware import SHARED_BASE_ALIGNMENT, TMA_TILE_ALIGNMENT, VECTOR_BYTES, Space
from cute_py.ir import (
    TRUE,
    Address,
    Buffer,
    Choice,
    Expr,
    GlobalBuffer,
    Operand,
    SharedBuffer,
    Symbol,
    Workspace,
    build,
    candidates_of,
    cast,
)
from cute_py.layout import (
    ComposedLayout,
    Int,
    IntTuple,
    Layout,
    Swizzle,
    cosize,
    is_static,
    offset_range,
    size,
)
from cute_py.tensor import (
    DType,
    DTypeLike,
    ScalarLike,
    Tensor,
    TensorOrScalar,
    as_dtype,
    bool_,
    indices_of,
    int32,
    require_tensor,
    uint8,
    view,
)

_ALIGNMENTS = (128, 256, 512, 1024)


@dataclass(eq=False)
class MemoryEngine(TracedEngine, PointerEngine):
    """A pointer parameter or a part of the block's shared memory, or a run-time choice of them."""

    buffer: Buffer | Choice[Buffer]
    dtype: DType
    alignment: int = 1
    rank: Expr | None = None
    """The block of the cluster whose shared memory this is, unless it is the thread's own."""
    lone_rank: Expr | None = None
    """The run-time rank that was asked for in a cluster of one block, which has to be 0."""
    evict: str = "normal"
    """The L2 cache's eviction priority for its plain loads and stores, in global memory."""

    def __post_init__(self) -> None:
        self.stored = uint8 if self.dtype is bool_ else self.dtype
        """The type that instructions move."""
        if isinstance(self.candidates[0], GlobalBuffer):
            self.space = Space.GLOBAL
        elif self.rank is None:
            self.space = Space.SHARED
            self.storage = self.buffer if isinstance(self.buffer, SharedBuffer) else None
        else:
            self.space = Space.CLUSTER

    def __str__(self) -> str:
        return f"`{kernel_trace().kernel.name_of(self.buffer)}`"

    def recast(self, dtype: DType) -> MemoryEngine:
        return replace(self, dtype=dtype)

    @property
    def candidates(self) -> tuple[Buffer, ...]:
        """The buffers that it may point into. They are complete once the trace has ended."""
        return candidates_of(self.buffer)

    def expressions(self) -> list[Expr]:
        """Return the run-time values that it depends on."""
        selector = self.buffer.selector if isinstance(self.buffer, Choice) else None
        return [x for x in (selector, self.rank, self.lone_rank) if x is not None]

    def substituted(self, function: Callable[[Expr], Expr]) -> MemoryEngine:
        """Return a copy with `function` of each of its expressions."""
        buffer = self.buffer
        buffer = buffer.substituted(function) if isinstance(buffer, Choice) else buffer
        ranks = [function(x) for x in (self.rank, self.lone_rank) if x is not None]
        return self.moved(buffer, self.alignment, ranks)

    def moved(
        self, buffer: Buffer | Choice[Buffer], alignment: int, ranks: list[Expr]
    ) -> MemoryEngine:
        rest = iter(ranks)
        rank, lone_rank = (x and next(rest) for x in (self.rank, self.lone_rank))
        return replace(self, buffer=buffer, alignment=alignment, rank=rank, lone_rank=lone_rank)

    def operands(self, offset: Int, write: bool) -> dict[str, Operand]:
        """Return the operands that place a load, a store or an atomic at `offset`."""
        address: dict[str, Operand] = {"address": self.address(offset, write)}
        return address if self.rank is None else address | {"rank": self.rank}

    def address(self, offset: Int, write: bool) -> Address:
        if write:
            note_written(self.buffer)
        if self.lone_rank is not None:
            is_own = build("eq", self.lone_rank, as_expr(0, int32))
            problem = "a cluster of 1 block has no block of rank {}"
            kernel_trace().require(is_own, problem, self.lone_rank, error=OutOfBoundsError)
        return Address(self.buffer, self.stored, as_index(offset))

    def read(self, element: Tensor) -> Value:
        elements.check_indices(element)
        return typed(self._load_one(offset_at(element, 0), mask_at(element, 0)))

    def write(self, element: Tensor, value: ScalarLike) -> None:
        elements.check_indices(element)
        self._store_one(offset_at(element, 0), mask_at(element, 0), value)

    def _load_one(self, offset: Int, mask: Expr) -> Expr:
        result = Symbol("loaded", self.stored)
        instruction = load_store.load(self.space, self.stored, 1, self.evict)
        kernel_trace().call(instruction, mask, value=result, **self.operands(offset, False))
        return cast(result, self.dtype)

    def _store_one(self, offset: Int, mask: Expr, value: ScalarLike) -> None:
        stored = cast(as_expr(value, self.dtype), self.stored)
        instruction = load_store.store(self.space, self.stored, 1, self.evict)
        kernel_trace().call(instruction, mask, **self.operands(offset, True), value=stored)

    def load(self, tensor: Tensor, fill: ScalarLike, pred: Predicate) -> Tensor:
        elements.element_count(tensor)
        result = registers.staging(tensor, fill if tensor.bounds or pred is not None else None)
        self.transfer(tensor, result, pred, write=False)
        return result

    def store(self, tensor: Tensor, source: TensorOrScalar, pred: Predicate) -> None:
        elements.element_count(tensor)
        if isinstance(source, Tensor):
            registers.check_copy(source, tensor)
            fragment = registers.in_registers(source)
        else:
            fragment = registers.staging(tensor, source)
        self.transfer(tensor, fragment, pred, write=True)

    def transfer(self, tensor: Tensor, fragment: Tensor, pred: Predicate, write: bool) -> None:
        """Move elements between memory and registers, in the widest vectors that are safe."""
        registers.check_access(tensor, pred)
        if not (write or isinstance(pred, Tensor)) and (found := vectorize.broadcast_of(tensor)):
            return self._load_broadcast(tensor, found, fragment, pred)
        width = 1
        if not isinstance(pred, Tensor):
            tensor, fragment = vectorize.contiguous_first(tensor, fragment)
            width = vectorize.widest(tensor)
        if width > 1 and not registers.fits_fragments(fragment, width):
            if write:
                fragment = registers.packed(fragment, width)
            else:
                width = 1
        with for_each(size(tensor) // width) as step:
            index = step * width
            offset = offset_at(tensor, index)
            mask = build("and", enabled(pred, index), mask_at(tensor, index))
            if width > 1:
                access = load_store.store if write else load_store.load
                value = registers.fragment(fragment, index, width, not write)
                operands = self.operands(offset, write) | {"value": value}
                instruction = access(self.space, self.dtype, width, self.evict)
                kernel_trace().call(instruction, mask, **operands)
            elif write:
                self._store_one(offset, mask, registers.element_at(fragment, index))
            else:
                loaded = self._load_one(offset, mask)
                if mask is not TRUE:
                    old = registers.element_at(fragment, index)
                    loaded = build("select", mask, loaded, old.expr)
                registers.set_element(fragment, index, loaded)

    def _load_broadcast(
        self, tensor: Tensor, broadcast: vectorize.Broadcast, fragment: Tensor, pred: Predicate
    ) -> None:
        """Load each address once, and give its value to all the elements that share it."""
        distinct = self.load(broadcast.distinct, 0, pred)
        with for_each(size(tensor)) as index:
            value = registers.element_at(distinct, broadcast.source(index)).expr
            mask = build("and", enabled(pred, index), mask_at(tensor, index))
            if mask is not TRUE:
                value = build("select", mask, value, registers.element_at(fragment, index).expr)
            registers.set_element(fragment, index, value)


def address_at(tensor: Tensor, index: Int, write: bool) -> Address:
    """Return the address of an element, for an instruction that cannot reach another block."""
    if not isinstance(tensor.engine, MemoryEngine):
        raise TraceError(f"this needs a tensor in memory, not {tensor}")
    if tensor.engine.rank is not None:
        raise TraceError(f"only plain copies and atomics reach {tensor.engine} in another block")
    return tensor.engine.address(offset_at(tensor, index), write)


def with_eviction(tensor: Tensor, evict: str) -> Tensor:
    """Return the same view, with an eviction priority if it is of global memory."""
    engine = tensor.engine
    if not isinstance(engine, MemoryEngine) or engine.space is not Space.GLOBAL:
        return tensor
    if evict != engine.evict:
        engine = replace(engine, evict=evict)
    return view(engine, tensor.layout, tensor.offset, tensor.bounds, indices_of(tensor))


def workspace(name: str, dtype: DType, count: int) -> Tensor:
    """Return a vector of zeros in global memory that is new in each launch."""
    buffer = Workspace(name, dtype, count)
    kernel_trace().kernel.parameters.append(buffer)
    return view(MemoryEngine(buffer, dtype, VECTOR_BYTES), Layout(count, 1))


def make_smem_tensor(
    layout: Layout | ComposedLayout | IntTuple,
    dtype: DTypeLike,
    *,
    alignment: int = TMA_TILE_ALIGNMENT,
) -> Tensor:
    """Return an uninitialised tensor in the block's shared memory, of a static layout or shape.

    It starts on `alignment` bytes, or on the period of its swizzle if that is longer.

    >>> import numpy as np, cute_py as cute
    >>> @cute.kernel
    ... def reverse(x):
    ...     shared, i = cute.make_smem_tensor(64, x.dtype), cute.thread_idx().x
    ...     shared[i] = x[i]
    ...     cute.sync_threads()
    ...     x[i] = shared[63 - i]
    >>> reverse.launch(x := np.arange(64), grid=1, block=64)
    >>> x[:3].tolist()
    [63, 62, 61]
    """
    dtype = as_dtype(dtype)
    layout = layout if isinstance(layout, Layout | ComposedLayout) else Layout(layout)
    inner = layout.inner if isinstance(layout, ComposedLayout) else layout
    if not is_static(layout) or offset_range(inner)[0] < 0:
        raise TraceError(
            f"shared memory needs a static layout without negative strides, not {layout}"
        )
    if alignment not in _ALIGNMENTS:
        raise TraceError(f"`alignment` is one of {_ALIGNMENTS}, not {alignment!r}")
    if isinstance(layout, ComposedLayout) and isinstance(layout.outer, Swizzle):
        # The hardware swizzles addresses, which agree with offsets from a whole period on.
        period = dtype.bytes_of(layout.outer.period)
        alignment = min(max(alignment, period), SHARED_BASE_ALIGNMENT)
    buffer = allocate_shared("shared", dtype, cosize(layout), alignment)
    buffer.layout = layout
    return view(MemoryEngine(buffer, dtype, alignment), layout)


def peer_tensor(tensor: Tensor, rank: Int) -> Tensor:
    """Return the same view of shared memory, in the block of the cluster that has `rank`.

    That block must have started and not yet exited, so put its use between cluster barriers.

    >>> import numpy as np, cute_py as cute
    >>> @cute.kernel
    ... def rotate(x):
    ...     shared, rank = cute.make_smem_tensor(1, x.dtype), cute.cluster_rank()
    ...     shared[0] = x[rank]
    ...     cute.sync_cluster()
    ...     x[rank] = cute.peer_tensor(shared, (rank + 1) % cute.cluster_dim().x)[0]
    ...     cute.cluster_arrive()
    ...     cute.cluster_wait()
    >>> rotate.launch(x := np.arange(4), grid=4, block=1, cluster=4)
    >>> x.tolist()
    [1, 2, 3, 0]
    """
    blocks = math.prod(kernel_trace("cute.peer_tensor").kernel.cluster or (1,))
    engine = require_tensor(tensor, "the argument of peer_tensor").engine
    if not isinstance(engine, MemoryEngine) or engine.space is Space.GLOBAL:
        raise TraceError(f"only shared memory has a copy in each block, unlike {tensor}")
    as_index(rank, "a rank")
    operand = as_rank(rank)
    if blocks > 1:  # the simulator checks the rank of each access
        engine = replace(engine, rank=operand)
    elif not isinstance(rank, int):
        engine = replace(engine, lone_rank=operand)
    return view(engine, tensor.layout, tensor.offset, tensor.bounds, indices_of(tensor))
