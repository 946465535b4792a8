"""An explanation as HTML, with the pictures of its steps."""

from __future__ import annotations

from collections.abc import Callable
from html import escape
from typing import TYPE_CHECKING, Any

from cute_py.analysis import is_injective
from cute_py.errors import CuteError
from cute_py.layout import ComposedLayout, Layout, is_static, size
from cute_py.viz import saving
from cute_py.viz.drawing import draw
from cute_py.viz.figure import Figure
from cute_py.viz.steps.story import Part

if TYPE_CHECKING:
    from cute_py.viz.explaining import Explanation

_MOST_CELLS = 512
_MOST_PICTURES = 12

# Styles are inline, since notebooks strip a sheet, and leave the text's colour to the theme.
_CODE = "font-family:ui-monospace,Menlo,Consolas,monospace;overflow-wrap:anywhere"
_CARD = "margin:10px 0;padding:4px 12px;border-left:3px solid"
_PLAIN, _RIGHT, _WRONG = "#8888", "#3b8fd9", "#e2622b"


def fragment(explanation: Explanation) -> str:
    """Return HTML for a notebook's cell."""
    return _body(explanation, lambda figure: figure._repr_mimebundle_().get("text/html", ""))


def page(explanation: Explanation) -> str:
    """Return a whole page that needs no script and no network."""
    body = _body(explanation, lambda figure: f"<div style='overflow-x:auto'>{figure.svg}</div>")
    return saving.page(explanation._call, body, "font-family:system-ui,sans-serif;margin:24px")


def _body(explanation: Explanation, embed: Callable[[Figure], str]) -> str:
    pictures = _Pictures(embed)
    parts = [
        f"<div style='{_CODE};font-size:1.15em;font-weight:700'>{escape(explanation._call)}</div>",
        _paragraph(explanation._idea),
        pictures.of(explanation._operands),
    ]
    last = explanation.steps[-1]
    is_drawn = any(picture is last.layout for picture in last._pictures.values())
    ending = "" if is_drawn else pictures.of({"result": explanation.result})  # before the limit
    for number, step in enumerate(explanation.steps, 1):
        content = "".join(map(_paragraph, step.lines))
        if step.layout is not None:
            content += f"<div style='{_CODE};font-weight:700'>→ {escape(str(step.layout))}</div>"
        content += pictures.of(step._pictures)
        parts.append(_card(f"{number}. {step.title}", content, _WRONG if step.failed else _PLAIN))
    if explanation.error is None:
        parts.append(_card(f"Result: {explanation.result}", ending, _RIGHT))
    else:
        refusal = f"Refused at step {len(explanation.steps)}"
        parts.append(_card(refusal, _paragraph(explanation.error.advice), _WRONG))
    if pictures.left_out:
        parts.append(_paragraph("Some pictures are left out for their size: see cute.viz.draw."))
    return f"<div style='max-width:1000px;line-height:1.5'>{''.join(parts)}</div>"


def _paragraph(text: str) -> str:
    return f"<div style='margin:3px 0;overflow-wrap:anywhere'>{escape(text)}</div>"


def _card(title: str, content: str, color: str) -> str:
    heading = f"<div style='font-weight:700;overflow-wrap:anywhere'>{escape(title)}</div>"
    return f"<div style='{_CARD} {color}'>{heading}{content}</div>"


class _Pictures:
    """Draws what is small enough to teach something."""

    def __init__(self, embed: Callable[[Figure], str]) -> None:
        self._embed, self._drawn = embed, 0
        self.left_out = False

    def of(self, things: dict[str, Any]) -> str:
        """Return the pictures of layouts, tensors and parts, side by side under their captions."""
        figures = {caption: self._figure(thing) for caption, thing in things.items()}
        figures = {caption: figure for caption, figure in figures.items() if figure is not None}
        return f"<div style='margin:6px 0'>{self._embed(draw(figures))}</div>" if figures else ""

    def _figure(self, thing: Any) -> Figure | None:
        part, parent = thing if isinstance(thing, Part) else (getattr(thing, "layout", thing), None)
        if not isinstance(part, Layout | ComposedLayout):
            return None
        sizes = [size(each) for each in (part, parent) if each is not None]
        if self._drawn == _MOST_PICTURES or (is_static(sizes) and max(sizes) > _MOST_CELLS):
            self.left_out = True
            return None
        try:
            if parent is not None and not is_injective(parent):
                return None  # An offset would light up cells that were not picked.
            figure = draw(part, within=parent)
        except CuteError:  # Run-time values, say, have no picture.
            return None
        self._drawn += 1
        return figure
