"""`explain`: an operation of the algebra as numbered steps, in text or in HTML with pictures."""

import inspect
import os
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from html import escape
from typing import Any

from cute_py import layout as algebra
from cute_py.analysis import is_injective
from cute_py.errors import CuteError, LayoutError
from cute_py.layout import ComposedLayout, Layout, Swizzle, is_static, show, size
from cute_py.viz.arguments import modes_in, parse_tiler, symbols_in
from cute_py.viz.drawing import draw
from cute_py.viz.figure import Figure, div, html_page, save_as
from cute_py.viz.steps import complement, composition, tiling
from cute_py.viz.steps.story import Part, Step, Story, listed

_WIDTH = 96
_MOST_MODES = 128  # The text grows with the square of their number.
_MOST_CELLS = 512
_MOST_PICTURES = 12

# No style sets the text's colour, which is left to the notebook's theme.
_CODE = "font-family:ui-monospace,Menlo,Consolas,monospace;overflow-wrap:anywhere"
_CARD = "margin:10px 0;padding:4px 12px;border-left:3px solid"
_BORDERS = {"step": "#8888", "result": "#3b8fd9", "refusal": "#e2622b"}

_DIVIDE = "A divide cuts a layout into tiles, and indexes it by (position in a tile, which tile)."
_PRODUCT = "A product repeats a block, with one copy for each coordinate of the second operand."
_OPERATIONS: dict[str, tuple[Callable[..., Layout], str]] = {
    "composition": (
        composition.composition,
        "The right operand picks indices, and the left one looks them up: R(i) = left(right(i)).",
    ),
    "complement": (
        complement.complement,
        "The complement lists the offsets at which copies of a layout fit together.",
    ),
    **{f"{form}_divide": (partial(tiling.divide, form=form), _DIVIDE) for form in tiling.FORMS},
    **{f"{form}_product": (partial(tiling.multiply, form=form), _PRODUCT) for form in tiling.FORMS},
    "blocked_product": (partial(tiling.interleave, block_first=True), _PRODUCT),
    "raked_product": (partial(tiling.interleave, block_first=False), _PRODUCT),
    "coalesce": (
        composition.coalesce,
        "Coalescing finds the fewest modes that give the same offsets.",
    ),
    "right_inverse": (
        complement.right_inverse,
        "The right inverse lists the indices that hold the offsets 0, 1, 2 and so on.",
    ),
    "left_inverse": (complement.left_inverse, "The left inverse takes an offset to its index."),
}
"""For each operation, its narrator and the idea behind it."""


@dataclass(frozen=True, repr=False, eq=False)
class Explanation:
    """The steps of one operation. It prints as text, and has pictures in a notebook."""

    steps: tuple[Step, ...]
    result: Any
    """What the operation returns, or None if it is refused."""
    error: CuteError | None
    """What the operation raises, if it is refused. The last step is then the one that fails."""
    _call: str
    _idea: str
    _operands: dict[str, object]

    def __repr__(self) -> str:
        lines = [self._call, *textwrap.wrap(self._idea, _WIDTH)]
        for number, step in enumerate(self.steps, 1):
            indent = " " * len(f"{number}. ")
            lines += ["", f"{number}. {step.title}", *(_fill(line, indent) for line in step.lines)]
            if step.layout is not None:
                lines.append(f"{indent}-> {step.layout}")
        ending = f"Result: {self.result}"
        if self.error is not None:
            ending = _fill(f"Refused at step {len(self.steps)}. {self.error.advice}", "")
        return "\n".join([*lines, "", ending])

    def _repr_html_(self) -> str:
        return self._html(lambda figure: figure._repr_mimebundle_().get("text/html", ""))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the steps to an `.html` file with their pictures, or to a `.txt` file."""
        save_as(path, {".html": self._page, ".txt": lambda: f"{self}\n"})

    def _page(self) -> str:
        body = self._html(lambda figure: div("overflow-x:auto", figure.svg))
        return html_page(self._call, body, "font-family:system-ui,sans-serif;margin:24px")

    def _html(self, embed: Callable[[Figure], str]) -> str:
        pictures = _Pictures(embed)
        html = div(f"{_CODE};font-size:1.15em;font-weight:700", escape(self._call))
        html += _paragraph(self._idea) + pictures.of(self._operands)
        # The result is drawn ahead of the steps, which may use up the pictures.
        last = self.steps[-1]
        is_drawn = any(picture is last.layout for picture in last._pictures.values())
        ending = "" if is_drawn else pictures.of({"result": self.result})
        for number, step in enumerate(self.steps, 1):
            content = "".join(map(_paragraph, step.lines))
            if step.layout is not None:
                content += div(f"{_CODE};font-weight:700", escape(f"→ {step.layout}"))
            content += pictures.of(step._pictures)
            html += _card(f"{number}. {step.title}", content, "refusal" if step.failed else "step")
        if self.error is None:
            html += _card(f"Result: {self.result}", ending, "result")
        else:
            advice = _paragraph(self.error.advice)
            html += _card(f"Refused at step {len(self.steps)}", advice, "refusal")
        if pictures.left_out:
            html += _paragraph("Some pictures are left out for their size: see cute.viz.draw.")
        return div("max-width:1000px;line-height:1.5", html)


def _fill(text: str, indent: str) -> str:
    width = _WIDTH - len(indent)
    lines = textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)
    return "\n".join(indent + line for line in lines)


def _paragraph(text: str) -> str:
    return div("margin:3px 0;overflow-wrap:anywhere", escape(text))


def _card(title: str, content: str, kind: str) -> str:
    heading = div("font-weight:700;overflow-wrap:anywhere", escape(title))
    return div(f"{_CARD} {_BORDERS[kind]}", heading + content)


@dataclass
class _Pictures:
    """Draws the pictures of one page, leaving out those too large or too many to teach anything."""

    embed: Callable[[Figure], str]
    drawn: int = 0
    left_out: bool = False

    def of(self, things: Mapping[str, object]) -> str:
        """Return the pictures of layouts, tensors and parts, side by side under their captions."""
        figures = {caption: self._figure(thing) for caption, thing in things.items()}
        figures = {caption: figure for caption, figure in figures.items() if figure is not None}
        return div("margin:6px 0", self.embed(draw(figures))) if figures else ""

    def _figure(self, thing: object) -> Figure | None:
        part, parent = thing if isinstance(thing, Part) else (getattr(thing, "layout", thing), None)
        if not isinstance(part, Layout | ComposedLayout):
            return None
        sizes = [size(each) for each in (part, parent) if each is not None]
        if self.drawn == _MOST_PICTURES or (is_static(sizes) and max(sizes) > _MOST_CELLS):
            self.left_out = True
            return None
        try:
            if parent is not None and not is_injective(parent):
                return None  # An offset would light up cells that were not picked.
            figure = draw(part, within=parent)
        except CuteError:  # Run-time values, say, have no picture.
            return None
        self.drawn += 1
        return figure


def explain(op: Callable[..., object] | str, /, *args: object, **kwargs: object) -> Explanation:
    """Return the steps by which `op(*args)` reaches its result, or the step at which it fails.

    `op` is a function of the algebra or its name. An operand may be text.

    >>> print(explain("logical_divide", "10:2", 4))
    logical_divide(10:2, 4)
    A divide cuts a layout into tiles, and indexes it by (position in a tile, which tile).
    <BLANKLINE>
    1. Cut 10:2 into tiles of 4
       To cover 10 elements, it takes 3 tiles, which is 10 / 4 rounded up.
       Within a tile the stride stays 2. From tile to tile it is 4 * 2 = 8.
       The tiles have 12 places for 10 elements, so they need a mask.
       -> (4,3):(2,8)
    <BLANKLINE>
    Result: (4,3):(2,8)
    """
    name = op.strip().rpartition(".")[2] if isinstance(op, str) else getattr(op, "__name__", "")
    if name not in _OPERATIONS or not (isinstance(op, str) or op is getattr(algebra, name)):
        raise LayoutError(
            f"explain has no steps for {name or op!r}",
            f"Pass the operation and then its operands. It knows {listed(_OPERATIONS)}.",
        )
    operation = getattr(algebra, name)
    operands = _operands(operation, *args, **kwargs)
    result = error = None
    try:
        result = operation(*operands.values())
    except CuteError as refusal:
        error = refusal
    story = Story()
    try:
        _narrate(story, name, result, *operands.values())
    except CuteError:
        if error is None:
            raise
    if error is not None and not any(step.failed for step in story.steps):
        reason = f"This fails: {error.problem}."
        story.steps.append(Step("Check the operands", [reason], failed=True))
    _, idea = _OPERATIONS[name]
    call = f"{name}({listed(map(show, operands.values()))})"
    return Explanation(tuple(story.steps), result, error, call, idea, operands)


def _operands(
    operation: Callable[..., object], /, *args: object, **kwargs: object
) -> dict[str, object]:
    """Return the operands by name, with text read as a layout or a tiler."""
    signature = inspect.signature(operation)
    try:
        operands = dict(signature.bind(*args, **kwargs).arguments)
    except TypeError as error:
        raise LayoutError(
            f"cannot explain {operation.__name__}: {error}",
            f"Its operands are {listed(signature.parameters)}.",
        ) from None
    for name, value in operands.items():
        symbols = symbols_in(*operands.values())
        if isinstance(value, str) and name in ("layout", "block"):
            operands[name] = Layout.parse(value, symbols)
        elif isinstance(value, tuple | list):
            operands[name] = tuple(
                parse_tiler(entry, symbols) if isinstance(entry, str) else entry for entry in value
            )
        elif isinstance(value, str):
            operands[name] = parse_tiler(value, symbols)
        count = len(modes_in(operands[name]))
        if count > _MOST_MODES:
            raise LayoutError(
                f"the {name} has {count} modes; the limit for explain is {_MOST_MODES}",
                "Explain the operation on some of its modes.",
            )
    return operands


def _narrate(story: Story, name: str, result: object, first: object, *others: object) -> None:
    """Tell the operation on the plain layout within `first`, and put back what surrounded it."""
    narrator, _ = _OPERATIONS[name]
    if isinstance(first, Swizzle) and name == "composition" and isinstance(result, ComposedLayout):
        reason = "No strides can express an XOR, so the two stay apart and apply one after another."
        story.tell(f"Keep {first} outside {show(others[0])}", reason, layout=result)
        return
    layout = getattr(first, "layout", first)
    plain = getattr(layout, "inner", layout)
    if not isinstance(plain, Layout):
        return
    if plain is first:
        narrator(story, plain, *others)
        return
    is_tensor = layout is not first
    if name.endswith(("complement", "inverse")) or (is_tensor and name.endswith("product")):
        return  # Those refuse all but a plain layout, and a tensor has no memory for more copies.
    lines = ["The tensor keeps its memory: only its layout changes."] if is_tensor else []
    if isinstance(layout, ComposedLayout):
        lines.append(f"{layout.outer} acts on offsets, and this operation only on coordinates.")
    story.tell("Take out the plain layout", *lines, layout=plain)
    plain = narrator(story, plain, *others)
    if result is None:
        return
    if isinstance(layout, ComposedLayout):
        composed = ComposedLayout(layout.outer, layout.offset, plain)
        story.tell(f"Put {layout.outer} back", layout=composed)
    if getattr(result, "bounds", ()):
        story.steps[-1].lines.append("The tensor gets a mask for what lies past its end.")
