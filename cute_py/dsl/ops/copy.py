"""`copy`: elements from one tensor to another, with or without a chosen instruction."""

from cute_py.atoms import CopyAtom, CopyOp, CopyOperands, TiledCopy, TmaCopy
from cute_py.dsl.memory import elements, registers, vectorize
from cute_py.dsl.memory.global_shared import MemoryEngine
from cute_py.dsl.ops.builder import KernelBuilder, plain_copy
from cute_py.dsl.sync.mbarrier import Mbarrier
from cute_py.dsl.trace import kernel_trace
from cute_py.errors import TraceError
from cute_py.layout import size
from cute_py.tensor import Tensor, TensorOrScalar, require_tensor


def copy(
    *operands: Tensor | CopyOp | TiledCopy,
    pred: TensorOrScalar | None = None,
    barrier: Mbarrier | None = None,
) -> None:
    """`copy(source, destination)` or `copy(atom, source, destination)`, for tensors of one shape.

    Without an atom, it uses the widest plain accesses that are safe. The atom is a `CopyAtom`,
    a `TiledCopy` or a TMA copy, whose loads count their bytes on `barrier`.

    The source's overhang reads as zero, and the destination's is skipped. So are the elements at
    which `pred` is false: one bool, or a register tensor of bools.

    >>> import numpy as np, cute_py as cute
    >>> @cute.kernel
    ... def double(x):
    ...     part = cute.local_tile(x, 4, cute.thread_idx().x)
    ...     held = cute.make_fragment_like(part)
    ...     cute.copy(part, held)
    ...     cute.copy(held * 2, part)
    >>> double.launch(x := np.arange(6), grid=1, block=2)
    >>> x.tolist()
    [0, 2, 4, 6, 8, 10]
    """
    if len(operands) not in (2, 3):
        raise TraceError(
            f"copy takes (source, destination), perhaps after an atom, not {len(operands)} operands"
        )
    atom = operands[0] if len(operands) == 3 else None
    source = require_tensor(operands[-2], "the source of a copy")
    destination = require_tensor(operands[-1], "the destination of a copy")
    if not isinstance(barrier, Mbarrier | None):
        raise TraceError(
            f"`barrier=` needs an mbarrier, not a {type(barrier).__name__}",
            "With a Pipeline, pass `barrier=stage.full`.",
        )
    arguments = CopyOperands(source, destination, pred, barrier)
    if atom is None:
        arguments.refuse_barrier()
        return plain_copy(source, destination, pred)
    atom = atom.atom if isinstance(atom, TiledCopy) else atom
    if not isinstance(atom, CopyOp):
        raise TraceError(f"the first of three operands of copy is an atom, not {atom!r}")
    builder = KernelBuilder(kernel_trace("a copy with an atom"))
    if isinstance(atom, CopyAtom):
        _check_against_layouts(atom, source, destination)
    atom.lower_copy(builder, arguments)


def prefetch(atom: TmaCopy, tile: Tensor) -> None:
    """In one thread, start bringing a tile of a TMA copy's `.tensor` into the L2 cache.

    It is only a hint. In a launch with `overlap`, it does not wait for the previous kernel.

    >>> import numpy as np, cute_py as cute
    >>> @cute.kernel
    ... def warm(tma):
    ...     cute.prefetch(tma, cute.local_tile(tma.tensor, 128, cute.block_idx().x))
    >>> @cute.jit
    ... def host(x):
    ...     warm.launch(cute.make_tma_copy(x, cute.Layout(128)), grid=2, block=1, overlap=True)
    >>> host(np.ones(256, np.float32))
    """
    builder = KernelBuilder(kernel_trace("cute.prefetch"))
    if not isinstance(atom, TmaCopy):
        raise TraceError(f"`prefetch` takes a TMA copy first, not {atom!r}")
    atom.lower_prefetch(builder, require_tensor(tile, "what is prefetched"))


def _check_against_layouts(atom: CopyAtom, source: Tensor, destination: Tensor) -> None:
    """Refuse tensors that do not fit the spaces, type and layouts which the atom states."""
    spaces = (source.engine.space, destination.engine.space)
    if atom.spaces not in (None, spaces):
        expected = " to ".join(atom.spaces or ())
        raise TraceError(f"{atom} copies {expected}, not {' to '.join(spaces)}")
    if source.dtype.bits != atom.dtype.bits:
        raise TraceError(f"{atom} was made for {atom.dtype}, but the source holds {source.dtype}")
    if size(atom.layout_src, 1) == size(atom.layout_dst, 1):
        registers.check_copy(source, destination)
    for tensor, layout in ((source, atom.layout_src), (destination, atom.layout_dst)):
        width = size(layout, 1)
        if elements.element_count(tensor) % width:
            raise TraceError(
                f"{atom} takes {width} elements at a time, which do not make up {tensor}"
            )
        reason = isinstance(tensor.engine, MemoryEngine) and vectorize.obstacle(tensor, width)
        if reason:
            raise TraceError(
                f"this copy moves {atom.dtype.bytes_of(width)} bytes of {tensor.engine} at a time, "
                f"but {reason}",
                f"Pad its rows to a multiple of {width} elements, or use a narrower copy atom.",
            )
