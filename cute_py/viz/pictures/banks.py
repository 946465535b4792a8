"""Pictures of shared memory by bank, with the conflicts of an access."""

from __future__ import annotations

from typing import Any

import numpy as np

from cute_py import analysis
from cute_py.analysis import (
    Access,
    WarpAccesses,
    bank_conflicts,
    element_type,
    numeric,
    warp_accesses,
)
from cute_py.viz.pictures.elements import Elements
from cute_py.viz.pictures.layouts import overhang_cell
from cute_py.viz.pictures.window import CROPPED_SIDE, Window, extents, window_on
from cute_py.viz.render.scene import Block, Cell, Stack, Text
from cute_py.viz.render.style import category

_CHUNK_BYTES = analysis.WIDTHS[-1]


def bank_picture(elements: Elements, dtype: Any) -> Block:
    """Return each element's offset and bank."""
    numeric(elements.thing, "a picture of banks")
    dtype = element_type(None, elements.thing, dtype, "draw")
    is_wide = extents(elements.layout.shape)[1] > CROPPED_SIDE
    window, run = _window(elements, _CHUNK_BYTES // dtype.bytes if is_wide else 1)

    def paint(index: int, coord: str) -> Cell:
        if not elements.is_inside(index):
            return overhang_cell(elements, index, coord)
        offset = elements.place(index)
        bank, banks = _banks(offset * dtype.bytes, run * dtype.bytes)
        hint = f"{coord} offset {offset}, bank {banks}"
        return Cell(str(offset), hint, _color(bank), f"b{banks}", (("bank", bank),))

    legend = f"offset and bank (b) of {dtype} elements{_run_note(run)}"
    return Stack([Text(str(elements.thing), "heading"), window.draw(paint), _legend(legend)])


def conflict_picture(
    elements: Elements, dtype: Any, access: Access, vector: int | None, store: bool
) -> Block:
    """Return the banks, and on them the threads of the instruction that conflicts most."""
    report = bank_conflicts(access, elements.thing, dtype, vector=vector, store=store)
    accesses = warp_accesses(access, elements.thing, dtype, vector, store, "shared", "draw")
    size, (warp, turn) = accesses.dtype.bytes, report.worst
    window, run = _window(elements, accesses.offsets.shape[-1])
    shown = {elements.place(index) for index in window.indices()}
    worst = warp * (len(accesses.offsets) // accesses.warps) + turn
    readers: dict[int, list[int]] = {}
    for lane, element in np.argwhere(accesses.active[worst]).tolist():
        offset = int(accesses.offsets[worst, lane, element])
        readers.setdefault(offset, []).append(warp * analysis.LANES + lane)
    colliding = {warp * analysis.LANES + lane for each in report.collisions for lane in each.lanes}
    owners, phases = _first_threads(accesses, shown), _phases(accesses, worst, warp)

    def paint(index: int, coord: str) -> Cell:
        if not elements.is_inside(index):
            return overhang_cell(elements, index, coord)
        offset = elements.place(index)
        bank, banks = _banks(offset * size, run * size)
        hint = f"{coord} offset {offset}, bank {banks}"
        threads = readers.get(offset) or ([owners[offset]] if offset in owners else [])
        groups = tuple(("thread", thread) for thread in threads)
        hint += f", thread {', '.join(map(str, threads))}" * bool(threads)
        if offset not in readers:
            return Cell("", hint, _color(bank), f"b{banks}", groups, "pale")
        if len(phases) > 1:
            served = [str(n) for n, phase in enumerate(phases) if set(phase) & set(threads)]
            hint += f", phase {' and '.join(served)}"
        cell = Cell(f"T{threads[0]}{'+' * (len(threads) > 1)}", hint, _color(bank), f"b{banks}")
        if colliding.isdisjoint(threads):
            return cell._replace(groups=groups)
        return cell._replace(hint=f"{hint}, in conflict", groups=groups, style="marked")

    legend = f"T: threads in instruction {turn} of warp {warp}"
    legend += ", the worst, marked if they conflict" * bool(report) + "; b: banks"
    if not shown.issuperset(set(accesses.offsets[worst, :, 0].tolist()) & set(readers)):
        legend += "; some are cropped away"
    return Stack(
        [
            Text(str(elements.thing), "heading"),
            window.draw(paint),
            Text(repr(report).partition("\n")[0].replace(": ", "\n"), "bad" if report else "good"),
            _legend(legend + _run_note(run)),
            *_phase_note(phases),
        ]
    )


def _phases(accesses: WarpAccesses, instruction: int, warp: int) -> list[list[int]]:
    """Return the threads that each phase of an instruction serves."""
    addresses, active, width = accesses.lanes()
    addresses, active = addresses[instruction], active[instruction]
    phases = analysis.phases(addresses, active, width, load=accesses.load)
    threads = warp * analysis.LANES + np.arange(analysis.LANES)
    return [threads[active & (phases == phase)].tolist() for phase in np.unique(phases[active])]


def _phase_note(phases: list[list[int]]) -> list[Text]:
    spans = ", ".join(f"T{phase[0]}-{phase[-1]}" for phase in phases)
    return [Text(f"threads conflict only within a phase: {spans}", "note")] * (len(phases) > 1)


def _legend(text: str) -> Text:
    colors = f"; a colour is {_CHUNK_BYTES // analysis.BANK_BYTES} banks"
    return Text(text + colors, "note", text.replace("marked", "with *"))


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
    first, inside = elements.place(index), elements.is_inside(index)
    return first % run == 0 and all(
        elements.place(index + i * step) == first + i
        and elements.is_inside(index + i * step) == inside
        for i in range(1, run)
    )


def _first_threads(accesses: WarpAccesses, wanted: set[int]) -> dict[int, int]:
    """Return the first thread to access each of the offsets."""
    hits = accesses.active & np.isin(accesses.offsets, list(wanted))
    offsets, first = np.unique(accesses.offsets[hits], return_index=True)
    instructions, lanes, _ = (axis[first] for axis in np.nonzero(hits))
    threads = instructions // (len(accesses.offsets) // accesses.warps) * analysis.LANES + lanes
    return dict(zip(offsets.tolist(), threads.tolist(), strict=True))


def _banks(address: int, width: int) -> tuple[int, str]:
    first, last = analysis.bank(address), analysis.bank(address + width - 1)
    return first, str(first) if first == last else f"{first}-{last}"


def _color(bank: int) -> str:
    return category(bank * analysis.BANK_BYTES // _CHUNK_BYTES)


def _run_note(run: int) -> str:
    return f"; a cell is {run} elements" * (run > 1)
