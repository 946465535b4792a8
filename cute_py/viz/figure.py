"""A finished picture, and the forms in which it is shown and saved."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any
from urllib.parse import quote

from cute_py.errors import CuteError
from cute_py.viz import saving
from cute_py.viz.render import svg, terminal
from cute_py.viz.render.canvas import escaped
from cute_py.viz.render.scene import Block
from cute_py.viz.render.style import FONTS, LEAST_SCALE
from cute_py.viz.render.text import visible

_DATA = "data:image/svg+xml,"
_PNG_SCALE = 2
_PROBE = (
    "<svg xmlns='http://www.w3.org/2000/svg' width='16' height='16'>"
    f"<text y='12' font-family='{FONTS}'>{{}}</text></svg>"
)


class Figure:
    """A picture, as `draw` makes it. It shows itself in a notebook, and `print` gives it as text.

    >>> from cute_py.viz import draw
    >>> figure = draw("(4,8):(8,1)", "Row-major")
    >>> figure, figure.svg[:4]
    (<Figure: Row-major>, '<svg')
    """

    def __init__(self, scene: Block, title: str | None, /) -> None:
        self._scene = scene
        self._title = visible(title or "cute_py figure")

    @functools.cached_property
    def _rendered(self) -> tuple[str, int]:
        return svg.render(self._scene)

    @property
    def svg(self) -> str:
        """An SVG document, which can also stand inside a page of HTML."""
        return self._rendered[0]

    @property
    def html(self) -> str:
        """A whole page that needs no script and no network."""
        return saving.page(self._title, self.svg)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.svg`, `.html` or `.png` file. A failure leaves an earlier file as it was."""
        saving.save(path, {".svg": lambda: self.svg, ".html": lambda: self.html, ".png": self._png})

    def _png(self) -> bytes:
        try:
            import resvg_py
        except ImportError:
            raise CuteError(
                "saving a PNG needs resvg-py, which is not installed",
                'Run `pip install "cute-py[png]"`, or save as .svg or .html.',
            ) from None
        # Without a font, resvg silently leaves the text out.
        blank, lettered = (resvg_py.svg_to_bytes(svg_string=_PROBE.format(x)) for x in ("", "0"))
        if blank == lettered:
            raise CuteError(
                "saving a PNG needs a fixed-width font, and none was found",
                "Install DejaVu Sans Mono, or save as .svg or .html.",
            )
        return bytes(resvg_py.svg_to_bytes(svg_string=self.svg, zoom=_PNG_SCALE))

    def __str__(self) -> str:
        return terminal.render(self._scene)

    def __repr__(self) -> str:
        return f"<Figure: {self._title}>"

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, str]:
        if _in_terminal():
            return {"text/plain": str(self)}
        # An untrusted notebook strips inline SVG but keeps an image. A trusted one also keeps the
        # handler, which turns the image into inline SVG, where hovering works.
        document, width = self._rendered
        source = _DATA + quote(document, safe=" !$'()*+,/:;<=>@[]{}")
        inline = (
            f"this.outerHTML=decodeURIComponent(this.src.slice({len(_DATA)}))"
            ".replace('<svg','<svg style=max-width:100%;height:auto')"
        )
        alt = escaped(self._title).replace('"', "&quot;")
        return {
            "text/html": '<div style="overflow-x:auto">'
            f'<div style="min-width:{round(width * LEAST_SCALE)}px">'
            f'<img alt="{alt}" src="{source}" onload="{inline}"></div></div>'
        }


def _in_terminal() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell is not None and shell.display_formatter.active_types == ["text/plain"]
