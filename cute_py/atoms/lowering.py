"""How an atom's class turns a `copy` or a `gemm` into instructions.

Atoms lie beneath the tracer, so they record through a `Builder` that it hands them. They compute
with tensors and run-time numbers as a kernel does, and never see the IR.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, TypeAlias

from cute_py.atoms.instruction import Instruction
from cute_py.atoms.tensor_map import TensorMap
from cute_py.errors import TraceError
from cute_py.layout import Int
from cute_py.tensor import Bool, Scalar, Tensor, TensorOrScalar


class TensorSlice(NamedTuple):
    """`length` elements from the index `first` on: a list of registers, or else their address."""

    tensor: Tensor
    first: Int = 0
    length: int = 1


class TransactionBarrier(Protocol):
    """An mbarrier. As an operand it is its address."""

    def count_copy(self, size: int, multicast: bool) -> None:
        """Note that a copy will complete `size` bytes on it."""


AtomOperand: TypeAlias = Scalar | TensorSlice | TransactionBarrier | TensorMap


class Builder(Protocol):
    """What a lowering may do to the kernel that is being traced."""

    def issue(
        self, instruction: Instruction, /, *conditions: Bool, **operands: AtomOperand
    ) -> None:
        """Record `instruction`, for the threads in which all `conditions` hold."""

    def issue_at_start(self, instruction: Instruction, /, **operands: AtomOperand) -> None:
        """Have the block's first thread run `instruction` once, when the kernel starts."""

    def for_each(self, count: int) -> AbstractContextManager[Int]:
        """Repeat a straight-line body for each index below `count`, in any order."""

    def only_if(self, pred: TensorOrScalar | None) -> AbstractContextManager[None]:
        """Run a body where one bool holds, or everywhere for None."""

    def copy(
        self,
        source: Tensor,
        destination: Tensor,
        pred: TensorOrScalar | None,
        evict: str = "normal",
    ) -> None:
        """Copy with plain loads and stores, of which those of global memory follow `evict`."""

    def packed(self, tensor: Tensor, length: int, *, with_values: bool = True) -> Tensor:
        """Return `tensor`, or a copy of it, whose slices of `length` are whole registers."""

    def clear(self, part: TensorSlice, enabled: Bool) -> None:
        """Set registers to zero, where `enabled`."""

    def enabled(self, pred: TensorOrScalar | None, index: Int) -> Bool:
        """Return an element of a `pred=` argument."""

    def in_bounds(self, part: TensorSlice) -> Bool:
        """Return whether `part` is in bounds. It is refused if it may be so only in part."""

    def bytes_in_bounds(self, part: TensorSlice) -> Int:
        """Return the length of the in-bounds prefix of `part`. Any other overhang is refused."""

    def check_indices(self, *tensors: Tensor, pred: TensorOrScalar | None = None) -> None:
        """Have the simulator check the run-time indices that led to these views."""

    def known_at_most(self, a: Int, b: Int) -> bool:
        """Return whether `a <= b` is certain, by all that the IR knows of them."""

    def shared_base(self, tensor: Tensor) -> Int:
        """Return the address of offset 0 of a shared tensor's buffer, within its block."""

    def cluster_shape(self) -> tuple[int, int, int]:
        """Return the extents of the cluster."""

    def cluster_rank(self) -> Int:
        """Return this block's number in its cluster."""

    def require_agreement(self, message: str, keys: Sequence[Int], values: Sequence[Int]) -> None:
        """Have the simulator check that blocks with equal `keys` have equal `values`."""


class CopyOperands(NamedTuple):
    """The arguments of `copy`."""

    source: Tensor
    destination: Tensor
    pred: TensorOrScalar | None
    barrier: TransactionBarrier | None

    def refuse_barrier(self) -> None:
        """Raise an error if there is a barrier, for a copy that does not complete on one."""
        if self.barrier is not None:
            raise TraceError(
                "only a TMA load counts its bytes on a barrier, so this copy takes no `barrier=`",
                "For a store from shared memory, wait with cute.tma_store_wait.",
            )


class CopyOp:
    """The base of all copy atoms: what `copy` takes before its source and destination."""

    def lower_copy(self, builder: Builder, operands: CopyOperands) -> None:
        """Record the instructions of one call of `copy`."""
        raise NotImplementedError


class GemmOperands(NamedTuple):
    """The arguments of `gemm`, checked against the atom. `d` already holds `c`."""

    d: Tensor
    a: Tensor
    b: Tensor
    metadata: Tensor | None
    accumulate: Bool
    """The constant `True` if it is known to hold."""
    repeats: tuple[int, int, int]
    """How often the atom repeats along M, N and K."""
