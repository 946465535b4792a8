"""A scene as one SVG document: measuring its blocks, and placing them."""

from __future__ import annotations

from collections.abc import Sequence

from cute_py.viz.render import style
from cute_py.viz.render.canvas import ADVANCE, LINE, Box, Canvas, grid_box, metrics, text_width
from cute_py.viz.render.scene import Block, Flow, Grid, Listing, Product, Stack, Text
from cute_py.viz.render.text import columns, wrapped

_PAGE_WIDTH = 1100
_NARROWEST_TEXT = 360
_PADDING = 14
_GAP = 24
_BAR = 90

_Placed = tuple[Box, int, int]


def render(block: Block) -> tuple[str, int]:
    """Return the document, and its width in pixels."""
    box, canvas = _measured(block), Canvas()
    box.paint(canvas, _PADDING, _PADDING)
    width, height = box.width + 2 * _PADDING, box.height + 2 * _PADDING
    document = (
        f"<svg xmlns='http://www.w3.org/2000/svg' class='cute-py' width='{width}' "
        f"height='{height}' viewBox='0 0 {width} {height}' font-family='{style.FONTS}' "
        f"xml:space='preserve'><style>{style.SHEET}</style>"
        f"<rect class='card' x='.5' y='.5' width='{width - 1}' height='{height - 1}' rx='8'/>"
        f"{canvas.markup()}</svg>"
    )
    return document, width


def _measured(block: Block) -> Box:
    match block:
        case Grid():
            return grid_box(block, metrics(block))
        case Text():
            return _paragraph(block, _PAGE_WIDTH * 2 // 3)
        case Stack():
            return _stack(block.blocks)
        case Flow():
            return _flow(_aligned(block.blocks))
        case Product():
            return _product(block)
        case Listing():
            return _listing(block)


def _aligned(blocks: Sequence[Block]) -> list[Box]:
    """Measure blocks, giving the grids among them cells of one size."""
    grids = [block for block in blocks if isinstance(block, Grid)]
    sizes = metrics(*grids) if grids else None
    return [grid_box(b, sizes) if sizes and isinstance(b, Grid) else _measured(b) for b in blocks]


def _group(placed: Sequence[_Placed]) -> Box:
    def paint(canvas: Canvas, x: int, y: int) -> None:
        for box, left, top in placed:
            box.paint(canvas, x + left, y + top)

    width = max((left + box.width for box, left, _ in placed), default=0)
    return Box(width, max((top + box.height for box, _, top in placed), default=0), paint)


def _paragraph(text: Text, width: int) -> Box:
    font_size, height = (15, LINE + 6) if text.style == "title" else (12, LINE)
    lines = wrapped(text.text, int(width / (font_size * ADVANCE)))

    def paint(canvas: Canvas, x: int, y: int) -> None:
        for number, line in enumerate(lines):
            canvas.text(x, y + font_size + number * height, line, text.style)

    return Box(text_width(max(map(columns, lines)), font_size), height * len(lines), paint)


def _stack(blocks: Sequence[Block]) -> Box:
    pictures = _aligned([block for block in blocks if not isinstance(block, Text)])
    width = max((box.width for box in pictures), default=_PAGE_WIDTH * 2 // 3)
    width = min(max(width, _NARROWEST_TEXT), _PAGE_WIDTH)
    placed, top, remaining = [], 0, iter(pictures)
    for block in blocks:
        box = _paragraph(block, width) if isinstance(block, Text) else next(remaining)
        placed.append((box, 0, top))
        top += box.height + (3 if isinstance(block, Text) else 8)
    return _group(placed)


def _flow(boxes: Sequence[Box]) -> Box:
    placed, left, top, bottom = [], 0, 0, 0
    for box in boxes:
        if left and left + box.width > _PAGE_WIDTH:
            left, top = 0, bottom + _GAP * 2 // 3
        placed.append((box, left, top))
        left, bottom = left + box.width + _GAP, max(bottom, top + box.height)
    return _group(placed)


def _product(product: Product) -> Box:
    left, top, result = _aligned([product.left, product.top, product.result])
    x, y = left.width + _GAP // 2, top.height + _GAP // 2
    return _group([(left, 0, y), (top, x, 0), (result, x, y)])


def _listing(listing: Listing) -> Box:
    lines = listing.lines
    edges, edge = [], _BAR
    for position, title in enumerate(listing.titles):
        widest = max(len(line.columns[position]) for line in lines if line.columns)
        edge += text_width(max(widest, len(title)) + 2)
        edges.append(edge)
    numbers = edge + text_width(max(len(line.number) for line in lines) + 3)
    width = numbers + text_width(max(columns(line.source) for line in lines) + 2)
    scale = _BAR / max(1, *(line.ideal + line.excess for line in lines))

    def paint(canvas: Canvas, x: int, y: int) -> None:
        for title, right in zip(listing.titles, edges, strict=True):
            canvas.text(x + right, y + 12, title, "note end")
        for row, line in enumerate(lines, 1):
            top = y + row * (LINE + 2)
            if line.columns:
                canvas.marks.append(f"<path fill='#8882' d='M{x} {top}h{width}v{LINE}H{x}z'/>")
            start = x
            for amount, color in ((line.ideal, style.IDEAL), (line.excess, style.EXCESS)):
                if amount:
                    end = start + max(round(amount * scale), 1)
                    bar = f"M{start} {top + 3}H{end}v{LINE - 6}H{start}z"
                    canvas.marks.append(f"<path fill='{color}' d='{bar}'/>")
                    start = end
            for text, right in zip(line.columns, edges, strict=False):
                actual, _, ideal = text.partition("/")
                is_bad = line.excess and ideal and actual != ideal
                canvas.text(x + right, top + 13, text, "bad end" if is_bad else "end")
            canvas.text(x + numbers, top + 13, line.number, "note end")
            canvas.text(x + numbers + 10, top + 13, line.source, "" if line.columns else "note")

    return Box(width, (len(lines) + 1) * (LINE + 2), paint)
