"""A scene as plain text."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from cute_py.viz.render.scene import Axis, Block, Cell, Flow, Grid, Listing, Product, Stack, Text
from cute_py.viz.render.text import columns, wrapped

_PAGE_COLUMNS = 100
_GAP = 3
_MARKS = {"marked": "*", "overhang": "!"}


def render(block: Block) -> str:
    """Return the lines of a scene, joined."""
    return "\n".join(line.rstrip() for line in _lines(block))


def _lines(block: Block, room: int = _PAGE_COLUMNS) -> list[str]:
    match block:
        case Text():
            text = block.text if block.in_terminal is None else block.in_terminal
            return wrapped(text, room) if text or not block.text else []
        case Grid():
            return _bands(block)
        case Stack():
            return [line for part in block.blocks for line in _lines(part)]
        case Flow():
            return _flow([_lines(part) for part in block.blocks])
        case Product():
            grids = (block.left, block.top, block.result)
            margin = max(len(label) for grid in grids for label in grid.rows.labels)
            left, top, result = (_grid(grid, _cell_width(*grids), margin) for grid in grids)
            if _width(left) + _GAP + _width(top + result) > _PAGE_COLUMNS:
                return _flow(list(map(_bands, grids)))
            return _beside([""] * (len(top) + 1) + left, [*top, "", *result])
        case Listing():
            return _listing(block)


def _width(lines: Sequence[str]) -> int:
    return max(map(columns, lines), default=0)


def _beside(left: Sequence[str], right: Sequence[str]) -> list[str]:
    edge = _width(left) + _GAP
    pairs = itertools.zip_longest(left, right, fillvalue="")
    return [a + " " * (edge - columns(a)) + b for a, b in pairs]


def _flow(parts: Sequence[list[str]]) -> list[str]:
    done: list[str] = []
    band: list[str] = []
    for part in parts:
        if band and _width(band) + _GAP + _width(part) > _PAGE_COLUMNS:
            done, band = [*done, *band, ""], []
        band = _beside(band, part) if band else part
    return done + band


def _cell(cell: Cell | None) -> str:
    if cell is None:
        return ""
    mark = "" if cell.label == "·" else _MARKS.get(cell.style, "")
    return mark + "/".join(filter(None, (cell.label, cell.detail)))


def _cell_width(*grids: Grid) -> int:
    texts = [_cell(cell) for grid in grids for row in grid.cells for cell in row]
    return max(map(len, texts + [label for grid in grids for label in grid.columns.labels]))


def _bands(grid: Grid) -> list[str]:
    """Return a grid, with its columns halved until they fit the page."""
    width, (labels, borders, cropped) = _cell_width(grid), grid.columns

    def band(start: int, count: int) -> list[str]:
        part = slice(start, start + count)
        axis = Axis(labels[part], borders[part], cropped and part.stop >= len(labels))
        caption = grid.caption and grid.caption + ", continued" * bool(start)
        return _grid(Grid(grid.rows, axis, [row[part] for row in grid.cells], caption), width)

    count = len(labels)
    while True:
        lines = [line for start in range(0, len(labels), count) for line in band(start, count)]
        if count == 1 or _width(lines) <= _PAGE_COLUMNS:
            return lines
        count = 1 << (count - 1).bit_length() - 1


def _grid(grid: Grid, width: int, margin: int = 0) -> list[str]:
    margin = max(margin, *map(len, grid.rows.labels))

    def line(label: str, texts: Sequence[str], ends: str, space: str = " ") -> str:
        parts = [label.rjust(margin), " " * bool(margin), ends[0]]
        for column, (text, depth) in enumerate(zip(texts, grid.columns.borders, strict=True)):
            parts += [space + ends[1]] * bool(column and depth) + [space + text.rjust(width, space)]
        return "".join([*parts, space, ends[2]])

    def rule(ends: str) -> str:
        return line("", [""] * len(grid.columns.labels), ends, "─")

    lines = [grid.caption] * bool(grid.caption) + [line("", grid.columns.labels, "   ")]
    for row, (label, cells) in enumerate(zip(grid.rows.labels, grid.cells, strict=True)):
        if row == 0 or grid.rows.borders[row]:
            lines.append(rule("├┼┤" if row else "┌┬┐"))
        lines.append(line(label, list(map(_cell, cells)), "│││") + " …" * grid.columns.cropped)
    return [*lines, rule("└┴┘")] + [" " * (margin + 3) + "…"] * grid.rows.cropped


def _listing(listing: Listing) -> list[str]:
    blank = [""] * len(listing.titles)
    rows = [[*listing.titles, ""]]
    rows += [[*(line.columns or blank), line.number] for line in listing.lines]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    sources = ["", *(line.source for line in listing.lines)]
    return [
        "  ".join([*map(str.rjust, row, widths), source])
        for row, source in zip(rows, sources, strict=True)
    ]
