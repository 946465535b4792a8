"""`explore`: a notebook widget for trying layouts, tilers and swizzles."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from html import escape
from typing import Any

from cute_py.analysis import BankConflicts
from cute_py.errors import CuteError
from cute_py.layout import ComposedLayout, Layout, Swizzle, show
from cute_py.tensor import as_dtype
from cute_py.viz import explore_view
from cute_py.viz.arguments import as_access
from cute_py.viz.figure import Figure
from cute_py.viz.patterns import PATTERNS
from cute_py.viz.render.style import LEAST_SCALE

_DTYPES = ("int8", "float16", "float32", "float64")
_SLIDERS = {"bits": (0, 6), "base": (0, 7), "shift": (0, 10)}
_TEXT = "white-space:pre-wrap;overflow-wrap:anywhere;line-height:1.4;font-family:monospace"
_WRONG = "border-left:3px solid #e2622b;padding:2px 8px"


def explore(
    layout: Any = "(16,64):(64,1)",
    tiler: Any = None,
    *,
    dtype: Any = None,
    access: Any = None,
) -> Explorer:
    """Return a widget in which to edit a layout, tile it, swizzle it and watch its conflicts.

    The arguments are where it starts. `layout` and `tiler` may be text. `access` is "columns",
    "rows", "columns of vectors", "rows of vectors", "ldmatrix", or what `bank_conflicts` takes.
    It needs ipywidgets.

    >>> explore("(16,64):(64,1)", dtype="f16", access="ldmatrix").conflicts.ways
    8
    """
    try:
        widgets = importlib.import_module("ipywidgets")
    except ImportError:
        raise CuteError(
            "explore needs ipywidgets, which is not installed",
            "Run `pip install 'cute-py[widgets]'`, and restart Jupyter.",
        ) from None
    access = as_access(access)
    dtype = dtype if dtype is not None else getattr(layout, "dtype", None)
    if dtype is None and access is not None:
        dtype = access.atom.dtype if hasattr(access, "atom") else "float16"
    text = str(getattr(layout, "layout", layout))
    name = None if dtype is None else str(as_dtype(dtype))
    return Explorer(widgets, text, "" if tiler is None else show(tiler), name, access)


def _fitted(figure: Figure) -> str:
    """Return a picture that shrinks to the widget's width while legible, and then scrolls."""
    document, width = figure._rendered
    return (
        "<style>.cute-py-fitted>svg{max-width:100%;height:auto}</style>"
        f"<div style='overflow-x:auto'><div class='cute-py-fitted' "
        f"style='min-width:{round(width * LEAST_SCALE)}px'>{document}</div></div>"
    )


class Explorer:
    """The widget, and the last thing that it could show."""

    layout: Layout | ComposedLayout | None = None
    """The layout in the picture, with the sliders' swizzle."""
    figure: Figure | None = None
    conflicts: BankConflicts | None = None
    """What `bank_conflicts` reports, if an access is chosen."""

    def __init__(self, widgets: Any, layout: str, tiler: str, dtype: Any, access: Any) -> None:
        def box(width: str) -> dict[str, Any]:
            style = {"description_width": "52px"}
            return {"layout": widgets.Layout(flex=f"1 1 {width}"), "style": style}

        def row(*children: Any) -> Any:
            return widgets.HBox(children, layout=widgets.Layout(flex_flow="row wrap"))

        types = dict.fromkeys([None, *_DTYPES, dtype])
        self._accesses = {"none": None, **{name: name for name in PATTERNS}}
        chosen = access if isinstance(access, str) else "none" if access is None else "as given"
        self._accesses[chosen] = access
        self._text = widgets.Text(layout, description="layout", **box("420px"))
        self._tiler = widgets.Text(
            tiler, description="tiler", placeholder="such as (4,8)", **box("180px")
        )
        self._dtype = widgets.Dropdown(
            options=[name or "none" for name in types],
            value=dtype or "none",
            description="dtype",
            **box("200px"),
        )
        self._access = widgets.Dropdown(
            options=list(self._accesses), value=chosen, description="access", **box("240px")
        )
        self._sliders = [
            widgets.IntSlider(start, low, high, description=name, **box("200px"))
            for (name, (low, high)), start in zip(_SLIDERS.items(), (0, 3, 3), strict=True)
        ]
        self._find = widgets.Button(description="Find a swizzle")
        self._status, self._error, self._picture = (
            widgets.HTML(layout={"display": "block"}) for _ in range(3)
        )
        rows = [
            row(self._text, self._tiler),
            row(self._dtype, self._access, self._find),
            row(*self._sliders),
        ]
        self.widget = widgets.VBox(
            [*rows, self._error, self._status, self._picture],
            layout=widgets.Layout(max_width="1000px"),
        )
        """The ipywidgets box, to place among other widgets."""
        self._typed_swizzle: Swizzle | None = None
        self._moving = False
        for control in (self._text, self._tiler, self._dtype, self._access, *self._sliders):
            control.observe(self._refresh, "value")
        self._find.on_click(self._find_swizzle)
        self._refresh()

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        return {**self.widget._repr_mimebundle_(**options), "text/plain": repr(self)}

    def __repr__(self) -> str:
        return f"<Explorer of {self.layout}: it needs a running notebook>"

    @contextlib.contextmanager
    def _errors_in_place(self) -> Iterator[None]:
        try:
            yield
        except CuteError as error:
            message = escape(f"{error.problem}\n{error.advice}".rstrip())
            self._error.value = f"<div role='alert' style='{_TEXT};{_WRONG}'>{message}</div>"
        else:
            self._error.value = ""

    def _choices(self) -> tuple[str | None, Any]:
        dtype, access = self._dtype.value, self._accesses[self._access.value]
        if dtype == "none" and access is not None:
            raise CuteError("conflicts depend on the size of an element", "Choose a dtype.")
        return None if dtype == "none" else dtype, access

    def _refresh(self, _: Any = None) -> None:
        if self._moving:
            return
        with self._errors_in_place():
            layout = Layout.parse(self._text.value)
            typed = explore_view.own_swizzle(layout)
            if typed != self._typed_swizzle:  # The sliders follow a change in the text's swizzle.
                self._typed_swizzle = typed
                self._move_sliders(typed or Swizzle(0, 3, 3))
            swizzle = Swizzle(*(slider.value for slider in self._sliders))
            view = explore_view.view(layout, self._tiler.value, swizzle, *self._choices())
            picture = _fitted(view.figure)
            self.figure, self.layout, self.conflicts, summary = view
            count = "" if view.conflicts is None else repr(view.conflicts).partition("\n")[0]
            lines = f"<div>{escape(summary)}</div><b>{escape(count)}</b>"
            self._status.value = f"<div role='status' style='{_TEXT}'>{lines}</div>"
            self._picture.value = picture

    def _find_swizzle(self, _: Any) -> None:
        found = None
        with self._errors_in_place():
            layout = Layout.parse(self._text.value)
            found = explore_view.best_swizzle(layout, self._tiler.value, *self._choices())
        if found is not None:
            self._move_sliders(found)
            self._refresh()

    def _move_sliders(self, swizzle: Swizzle) -> None:
        """Set all three without drawing the states in between, which may not be swizzles."""
        self._moving = True
        try:
            for slider, value in zip(self._sliders, swizzle._parts(), strict=True):
                slider.min, slider.max = min(slider.min, value), max(slider.max, value)
                slider.value = value
        finally:
            self._moving = False
