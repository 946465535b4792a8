"""Reading a picture as a person does: each cell by the labels of its row and column."""

import re
from typing import NamedTuple
from xml.etree import ElementTree

SVG = "{http://www.w3.org/2000/svg}"


class Seen(NamedTuple):
    label: str
    detail: str
    hint: str
    style: str
    color: str
    x: int
    y: int
    group: int


def texts(figure, style=None):
    found = ElementTree.fromstring(figure.svg).findall(f"{SVG}text")
    return [text.text or "" for text in found if style in (None, text.get("class"))]


def cells(figure):
    """Return {(row, column): cell} for each grid, in the order in which they were drawn."""
    root = ElementTree.fromstring(figure.svg)
    axes = []
    previous = None
    for text in root.findall(f"{SVG}text"):
        kind = text.get("class")
        x = int(text.get("x"))
        y = int(text.get("y"))
        if kind == "axis":
            if previous != ("axis", y):
                axes.append(({}, {}, y))
            axes[-1][1][x] = int(text.text)
        elif kind == "axis end":
            axes[-1][0][y] = int(text.text)
        previous = (kind, y)
    grids = [{} for _ in axes]
    for group, parent in enumerate(root.iter(f"{SVG}g")):
        for cell in parent.findall(f"{SVG}g[{SVG}title]"):
            x, y, width, height = map(int, re.findall(r"\d+", cell.find(f"{SVG}path").get("d"))[:4])
            lines = {text.get("class"): text.text for text in cell.findall(f"{SVG}text")}
            words = (lines.get(None, ""), lines.get("d", ""), cell.find(f"{SVG}title").text)
            seen = Seen(*words, cell.get("class", ""), cell.get("fill", ""), x, y, group)
            [(grid, coord)] = [
                (grid, (row, column))
                for grid, (rows, columns, top) in zip(grids, axes, strict=True)
                for at, column in columns.items()
                if x < at < x + width
                for level, row in (rows or {top + 20: 0}).items()
                if y < level < y + height
            ]
            assert coord not in grid
            grid[coord] = seen
    return grids


def labels(grid):
    return {coord: cell.label for coord, cell in grid.items()}
