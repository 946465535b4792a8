"""Pictures of shared memory by bank, with the conflicts of an access."""

from __future__ import annotations

import numpy as np

from cute_py import analysis
from cute_py.analysis import AccessPattern, WarpAccesses
from cute_py.hardware import BANK_BYTES, VECTOR_BYTES, WARP_SIZE, Space
from cute_py.tensor import DType, DTypeLike
from cute_py.viz.pictures.layouts import Elements
from cute_py.viz.pictures.window import CROPPED_SIDE, Window, extents, window_on
from cute_py.viz.render.scene import Cell, Scene, Stack, Text, category

_BANKS_PER_COLOR = VECTOR_BYTES // BANK_BYTES


def bank_picture(elements: Elements, dtype: DTypeLike) -> Scene:
    """Return each element's offset and bank."""
    analysis.as_function(elements.thing, "a picture of banks")
    element = analysis.element_type(None, elements.thing, dtype, "draw")
    is_wide = extents(elements.layout.shape)[1] > CROPPED_SIDE
    window, run = _window(elements, element.count_in(VECTOR_BYTES) if is_wide else 1)
    blocks = elements.draw(window, lambda i, coord: _cell(elements.place(i), coord, element, run))
    return Stack([*blocks, _legend(f"offset and bank (b) of {element} elements", run)])


def conflict_picture(
    elements: Elements,
    dtype: DTypeLike | None,
    access: AccessPattern,
    vector: int | None,
    store: bool,
) -> Scene:
    """Return the banks, and on them the threads of the instruction that conflicts most."""
    memory = elements.thing
    report = analysis.bank_conflicts(access, memory, dtype, vector=vector, store=store)
    accesses = analysis.warp_accesses(access, memory, dtype, vector, store, Space.SHARED, "draw")
    window, run = _window(elements, accesses.offsets.shape[-1])
    shown = {elements.place(index) for index in window.indices()}
    warp, instruction = report.worst
    worst = warp * (len(accesses.offsets) // accesses.warps) + instruction
    readers: dict[int, list[int]] = {}
    for lane, element in np.argwhere(accesses.active[worst]).tolist():
        offset = int(accesses.offsets[worst, lane, element])
        readers.setdefault(offset, []).append(warp * WARP_SIZE + lane)
    colliding = {warp * WARP_SIZE + lane for each in report.collisions for lane in each.lanes}
    owners = _first_threads(accesses, shown)
    phases = _phases(accesses, worst, warp)

    def paint(index: int, coord: str) -> Cell:
        offset = elements.place(index)
        _, hint, color, banks, *_ = _cell(offset, coord, accesses.dtype, run)
        threads = readers.get(offset) or ([owners[offset]] if offset in owners else [])
        groups = tuple(("thread", thread) for thread in threads)
        if threads:
            hint += f", thread {', '.join(map(str, threads))}"
        if offset not in readers:
            return Cell("", hint, color, banks, groups, "pale")
        if len(phases) > 1:
            served = [str(n) for n, phase in enumerate(phases) if set(phase) & set(threads)]
            hint += f", phase {' and '.join(served)}"
        label = f"T{threads[0]}+" if len(threads) > 1 else f"T{threads[0]}"
        if colliding.isdisjoint(threads):
            return Cell(label, hint, color, banks, groups)
        return Cell(label, f"{hint}, in conflict", color, banks, groups, "marked")

    verdict = repr(report).partition("\n")[0].replace(": ", "\n")
    marks = ", the worst, marked if they conflict" if report else ""
    legend = f"T: threads in instruction {instruction} of warp {warp}{marks}; b: banks"
    if not shown.issuperset(set(accesses.offsets[worst, :, 0].tolist()) & set(readers)):
        legend += "; some are cropped away"
    blocks = elements.draw(window, paint)
    blocks += [Text(verdict, "bad" if report else "good"), _legend(legend, run)]
    if len(phases) > 1:
        spans = ", ".join(f"T{phase[0]}-{phase[-1]}" for phase in phases)
        blocks.append(Text(f"threads conflict only within a phase: {spans}", "note"))
    return Stack(blocks)


def _cell(offset: int, coord: str, dtype: DType, run: int) -> Cell:
    """Return the cell of `run` elements from `offset` on, with their banks."""
    first = analysis.bank(offset * dtype.bits // 8)
    last = analysis.bank(dtype.bytes_of(offset + run) - 1)
    banks = str(first) if first == last else f"{first}-{last}"
    hint = f"{coord} offset {offset}, bank {banks}"
    color = category(first // _BANKS_PER_COLOR)
    return Cell(str(offset), hint, color, f"b{banks}", (("bank", first),))


def _phases(accesses: WarpAccesses, instruction: int, warp: int) -> list[list[int]]:
    """Return the threads that each phase of an instruction serves."""
    addresses, masks, width = accesses.lanes()
    active = masks[instruction]
    phases = analysis.phases(addresses[instruction], active, width, load=accesses.load)
    threads = warp * WARP_SIZE + np.arange(WARP_SIZE)
    return [threads[active & (phases == phase)].tolist() for phase in np.unique(phases[active])]


def _legend(text: str, run: int) -> Text:
    if run > 1:
        text += f"; a cell is {run} elements"
    in_terminal = text.replace("marked", "with *")
    return Text(f"{text}; a colour is {_BANKS_PER_COLOR} banks", "note", in_terminal)


def _window(elements: Elements, run: int) -> tuple[Window, int]:
    """Return a window whose cells are aligned runs of `run` elements, or else single ones."""
    shape = elements.layout.shape
    rows, columns, _ = extents(shape)
    for steps, extent, step in (((1, run), columns, rows), ((run, 1), rows, 1)):
        if run > 1 and extent % run == 0:
            window = window_on(shape, steps)
            if all(_is_run(elements, index, step, run) for index in window.indices()):
                return window, run
    return window_on(shape), 1


def _is_run(elements: Elements, index: int, step: int, run: int) -> bool:
    first = elements.place(index)
    return first % run == 0 and all(
        elements.place(index + i * step) == first + i
        and elements.is_inside(index + i * step) == elements.is_inside(index)
        for i in range(1, run)
    )


def _first_threads(accesses: WarpAccesses, wanted: set[int]) -> dict[int, int]:
    """Return the first thread to access each of the offsets."""
    hits = accesses.active & np.isin(accesses.offsets, list(wanted))
    offsets, first = np.unique(accesses.offsets[hits], return_index=True)
    instructions, lanes, _ = (axis[first] for axis in np.nonzero(hits))
    threads = instructions // (len(accesses.offsets) // accesses.warps) * WARP_SIZE + lanes
    return dict(zip(offsets.tolist(), threads.tolist(), strict=True))
