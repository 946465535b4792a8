"""`copy`: elements from one tensor to another, with or without a chosen instruction."""

from __future__ import annotations

from typing import Any

from cute_py.atoms import CopyAtom, Instruction, TiledCopy, TmaCopy
from cute_py.dsl.memory import elements, registers, vectorize
from cute_py.dsl.memory.elements import for_each, mask_at
from cute_py.dsl.memory.global_shared import MemoryEngine, address_at
from cute_py.dsl.ops.tma import tma_copy
from cute_py.dsl.sync.mbarrier import Mbarrier
from cute_py.dsl.trace import kernel_trace
from cute_py.dsl.values import as_expr, operate, typed, where
from cute_py.errors import TraceError
from cute_py.ir import Operand, build
from cute_py.layout import size
from cute_py.tensor import Tensor, int32, require_tensor


def copy(*operands: Any, pred: Any = None, barrier: Mbarrier | None = None) -> None:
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
    if isinstance(atom, TmaCopy):
        return tma_copy(atom, source, destination, pred, barrier)
    if barrier is not None:
        raise TraceError("only a TMA load counts its bytes on a barrier")
    if atom is None:
        return _plain_copy(source, destination, pred)
    atom = atom.atom if isinstance(atom, TiledCopy) else atom
    _check_atom(atom, source, destination)
    if atom.instruction is None:
        _plain_copy(source, destination, pred)
    elif "user" in atom.instruction.options:
        _custom_copy(atom, atom.instruction, source, destination, pred)
    elif atom.spaces == ("global", "shared"):
        _async_copy(atom.instruction, atom.values, source, destination, pred)
    else:
        _matrix_copy(atom, atom.instruction, source, destination, pred)


def _plain_copy(source: Tensor, destination: Tensor, pred: Any) -> None:
    if not isinstance(source.engine, MemoryEngine):
        return destination.store(source, pred)
    registers.check_copy(source, destination)
    if destination.engine.space != "register":
        return destination.store(source.load(pred=pred), pred)
    if source.bounds:
        destination.store(0, pred)
    source.engine.transfer(source, destination, pred, write=False)


def _check_atom(atom: CopyAtom, source: Tensor, destination: Tensor) -> None:
    if not isinstance(atom, CopyAtom):
        raise TraceError(f"the first of three operands of copy is an atom, not {atom!r}")
    kernel_trace("a copy with an atom")
    spaces = (source.engine.space, destination.engine.space)
    if atom.spaces not in (None, spaces):
        raise TraceError(
            f"{atom} copies {' to '.join(atom.spaces or ())}, not {' to '.join(spaces)}"
        )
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
        if isinstance(tensor.engine, MemoryEngine) and (
            reason := vectorize.obstacle(tensor, width)
        ):
            raise TraceError(
                f"this copy moves {width * atom.dtype.bytes} bytes of {tensor.engine} at a time, "
                f"but {reason}",
                f"Pad its rows to a multiple of {width} elements, or use a narrower copy atom.",
            )


def _async_copy(
    instruction: Instruction, width: int, source: Tensor, destination: Tensor, pred: Any
) -> None:
    steps = [vectorize.steps_within(bound, width) for bound in source.bounds]
    if None in steps or not all(vectorize.is_uniform(bound, width) for bound in destination.bounds):
        raise TraceError(f"{source} or {destination} may end inside a run of {width} elements")
    if isinstance(pred, Tensor) and size(pred) != size(source) // width:
        raise TraceError(
            f"`pred` needs one bool for each {width} elements of {source}, unlike {pred}"
        )
    for tensor in (source, destination):
        elements.check_indices(tensor, registers.any_enabled(pred))
    with for_each(size(source) // width) as step:
        index = step * width
        count = width  # the hardware writes zeros for the rest
        for bound in source.bounds:
            if not vectorize.is_uniform(bound, width):
                count = operate(min, count, bound.limit - bound.position(index))
        count = where(typed(mask_at(source, index)), count * source.dtype.bytes, 0)
        kernel_trace().call(
            instruction,
            build("and", registers.enabled(pred, step), mask_at(destination, index)),
            dst=address_at(destination, index, write=True),
            src=address_at(source, index, write=False),
            read=as_expr(count, int32),
        )


def _matrix_copy(
    atom: CopyAtom, instruction: Instruction, source: Tensor, destination: Tensor, pred: Any
) -> None:
    loads = source.engine.space == "shared"
    shared, held = (source, destination) if loads else (destination, source)
    row = size(atom.layout_src if loads else atom.layout_dst, 1)
    if shared.bounds or pred is not None:
        raise TraceError(f"{atom} moves whole matrices, so it takes no overhang and no `pred`")
    if size(shared) // row != size(held) // atom.values or shared.dtype is not held.dtype:
        raise TraceError(f"{atom} cannot copy {source} to {destination}")
    elements.check_indices(shared)
    elements.check_indices(held)
    if loads and not registers.fits_fragments(held, atom.values):
        operand = registers.make_fragment_like(held)
    else:
        operand = registers.packed(held, atom.values)
    with for_each(size(shared) // row) as step:
        value = registers.fragment(operand, step * atom.values, atom.values, write=loads)
        kernel_trace().call(
            instruction, value=value, address=address_at(shared, step * row, not loads)
        )
    if loads and operand is not held:
        held.store(operand)


def _custom_copy(
    atom: CopyAtom, instruction: Instruction, source: Tensor, destination: Tensor, pred: Any
) -> None:
    taken, given = size(atom.layout_src, 1), size(atom.layout_dst, 1)
    steps, loads = size(source) // taken, destination.engine.space == "register"
    if size(destination) // given != steps or source.dtype is not destination.dtype:
        raise TraceError(f"{atom} cannot copy {source} to {destination}")
    _check_custom_masks(atom, source, destination, pred)
    for tensor in (source, destination):
        elements.check_indices(tensor, registers.any_enabled(pred))
    if source.engine.space == "register":  # the destination may be a view of the same registers
        source = registers.packed(
            source.load() if source.engine is destination.engine else source, taken
        )
    target = registers.packed(destination, given) if loads else destination

    def operand(tensor: Tensor, index: Any, count: int, write: bool) -> Operand:
        if isinstance(tensor.engine, MemoryEngine):
            return address_at(tensor, index, write)
        return registers.fragment(tensor, index, count, write)

    if source.bounds:
        with for_each(size(target)) as index:
            wanted = typed(registers.enabled(pred, index // given))
            kept = where(wanted, 0, registers.element_at(target, index))
            registers.set_element(target, index, as_expr(kept, target.dtype))
    with for_each(steps) as step:
        inside = build("and", mask_at(source, step * taken), mask_at(target, step * given))
        kernel_trace().call(
            instruction,
            build("and", registers.enabled(pred, step), inside),
            dst=operand(target, step * given, given, write=True),
            src=operand(source, step * taken, taken, write=False),
        )
    if target is not destination:
        destination.store(target)


def _check_custom_masks(atom: CopyAtom, source: Tensor, destination: Tensor, pred: Any) -> None:
    """Refuse what skipping whole instructions cannot mask."""
    bounds, width = (*source.bounds, *destination.bounds), atom.values
    if size(atom.thr_id) > 1 and (bounds or pred is not None):
        raise TraceError(f"the threads of {atom} work together, so it takes no overhang or `pred`")
    if not all(vectorize.is_uniform(bound, width) for bound in bounds):
        raise TraceError(
            f"{source} or {destination} may end inside a run of {width} elements",
            f"Pad its rows to a multiple of {width} elements, or use a narrower copy atom.",
        )
    if source.bounds and destination.engine.space != "register":
        raise TraceError(
            f"{atom} cannot write zeros to memory for the overhang of {source}",
            "Copy through registers.",
        )
    if isinstance(pred, Tensor) and size(pred) != size(source) // width:
        raise TraceError(
            f"`pred` needs one bool for each {width} elements of {source}, unlike {pred}"
        )
