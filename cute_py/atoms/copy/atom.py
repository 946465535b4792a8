"""A copy instruction, with the layouts that say which thread moves which element."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral

from cute_py.atoms.instruction import Instruction
from cute_py.atoms.lowering import Builder, CopyOp, CopyOperands, TensorSlice
from cute_py.display import Drawn
from cute_py.errors import LayoutError, TraceError
from cute_py.hardware import Space
from cute_py.layout import Layout, size
from cute_py.tensor import DType, Tensor


@dataclass(frozen=True, repr=False)
class CopyAtom(CopyOp, Drawn):
    """One instruction's worth of copying.

    Each layout maps (thread, value) to an element of the atom. `layout_src` and `layout_dst` say
    what a thread passes; `layout_ref` says what it owns, which is how a `TiledCopy` is described.

    >>> from cute_py.atoms import ldmatrix
    >>> atom = ldmatrix("f16", count=1)
    >>> print(atom.layout_src, atom.layout_dst)
    ((8,4),8):((8,0),1) (32,2):(2,1)
    """

    name: str
    dtype: DType
    thr_id: Layout
    layout_src: Layout
    layout_dst: Layout
    layout_ref: Layout
    spaces: tuple[Space, Space] | None = None
    """Where the source and the destination must be, or None for plain loads and stores."""
    instruction: Instruction | None = None
    evict: str = field(default="normal", kw_only=True)
    """The L2 cache's eviction priority for its accesses to global memory."""

    @property
    def values(self) -> int:
        """The number of elements that each thread owns."""
        return size(self.layout_ref, 1)

    def lower_copy(self, builder: Builder, operands: CopyOperands) -> None:
        """Record an instruction for each vector of a thread's values, or plain loads and stores."""
        operands.refuse_barrier()
        if self.instruction is None:
            builder.copy(operands.source, operands.destination, operands.pred, self.evict)
        else:
            self._issue(builder, self.instruction, operands, self._steps(operands))

    def _issue(
        self, builder: Builder, instruction: Instruction, operands: CopyOperands, steps: int
    ) -> None:
        """Copy `src` to `dst` in each of the `steps` that is enabled and in bounds."""
        source, destination, pred, _ = operands
        src_values = size(self.layout_src, 1)
        dst_values = size(self.layout_dst, 1)
        if source.bounds and destination.engine.space is not Space.REGISTER:
            raise TraceError(
                f"{self} cannot write zeros to memory for the overhang of {source}",
                "Copy through registers.",
            )
        builder.check_indices(source, destination, pred=pred)
        if source.engine is destination.engine and not source.engine.space.is_memory:
            source = source.load()  # the two views may overlap
        source = source if source.engine.space.is_memory else builder.packed(source, src_values)
        in_memory = destination.engine.space.is_memory
        target = destination if in_memory else builder.packed(destination, dst_values)
        with builder.for_each(steps) as step:
            src = TensorSlice(source, step * src_values, src_values)
            dst = TensorSlice(target, step * dst_values, dst_values)
            enabled = builder.enabled(pred, step)
            if source.bounds:
                builder.clear(dst, enabled)
            inside = builder.in_bounds(src), builder.in_bounds(dst)
            builder.issue(instruction, enabled, *inside, dst=dst, src=src)
        if target is not destination:
            destination.store(target)

    def _steps(self, operands: CopyOperands) -> int:
        """Return how many instructions a thread issues, having checked that they can be masked."""
        source, destination, pred, _ = operands
        steps = size(source) // size(self.layout_src, 1)
        is_alike = size(destination) // size(self.layout_dst, 1) == steps
        if not is_alike or source.dtype is not destination.dtype:
            raise TraceError(f"{self} cannot copy {source} to {destination}")
        if size(self.thr_id) > 1 and (source.bounds or destination.bounds or pred is not None):
            raise TraceError(
                f"the threads of {self} work together, so it takes no overhang and no `pred`"
            )
        if isinstance(pred, Tensor) and size(pred) != steps:
            raise TraceError(
                f"`pred` needs one bool for each {self.values} elements of {source}, unlike {pred}"
            )
        return steps

    def __repr__(self) -> str:
        hint = "" if self.evict == "normal" else f", evict={self.evict!r}"
        return f"CopyAtom({self.name}, {self.dtype}{hint})"


def one_of(choices: Sequence[int], given: object, what: str) -> int:
    """Return `given` as an int, fit to stand in PTX. `what` has a `{}` for the choices."""
    if isinstance(given, bool) or not isinstance(given, Integral) or int(given) not in choices:
        listed = " or ".join(", ".join(map(str, choices)).rsplit(", ", 1))
        raise LayoutError(f"{what.format(listed)}, not {given!r}")
    return int(given)


def one_thread_layouts(count: int) -> tuple[Layout, Layout, Layout, Layout]:
    """Return the four layouts of an atom in which one thread moves `count` contiguous elements."""
    values = Layout((1, count), (0, 1))
    return Layout(1, 0), values, values, values
