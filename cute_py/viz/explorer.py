"""`explore`: a notebook widget for trying layouts, tilers and swizzles."""

from __future__ import annotations

import importlib
from html import escape
from typing import Any

from cute_py import analysis, layout as algebra
from cute_py.errors import CuteError
from cute_py.layout import ComposedLayout, Layout, LayoutT, Swizzle, Tiler, show
from cute_py.tensor import DTypeLike, Tensor, as_dtype
from cute_py.viz.arguments import PATTERNS, as_access, parse_tiler, resolve_access, symbols_in
from cute_py.viz.drawing import draw
from cute_py.viz.figure import Figure, div
from cute_py.viz.render.svg import LEAST_SCALE

_DTYPES = ("int8", "float16", "float32", "float64")
_NO_SWIZZLE = Swizzle(0, 3, 3)
_SLIDER_LIMITS = {"bits": 6, "base": 7, "shift": 10}
_TEXT = "white-space:pre-wrap;overflow-wrap:anywhere;line-height:1.4;font-family:monospace"
_LABEL = {"description_width": "52px"}
_FITTED = "<style>.cute-py-fitted>svg{max-width:100%;height:auto}</style>"
_WRONG = "border-left:3px solid #e2622b;padding:2px 8px"


def explore(
    layout: Layout | ComposedLayout | Tensor | str = "(16,64):(64,1)",
    tiler: Tiler | str = None,
    *,
    dtype: DTypeLike | None = None,
    access: analysis.AccessPattern | str | None = None,
) -> Explorer:
    """Return a widget in which to edit a layout, tile it, swizzle it and watch its conflicts.

    The arguments are where it starts. `layout` and `tiler` may be text. `access` is "columns",
    "rows", "columns of vectors", "rows of vectors", "ldmatrix", or what `bank_conflicts` takes.
    It needs ipywidgets.

    >>> explore("(16,64):(64,1)", dtype="f16", access="ldmatrix").conflicts.ways
    8
    """
    access = as_access(access)
    dtype = dtype if dtype is not None else getattr(layout, "dtype", None)
    if dtype is None and access is not None:
        dtype = access.atom.dtype if hasattr(access, "atom") else "float16"
    text = str(getattr(layout, "layout", layout))
    name = "none" if dtype is None else str(as_dtype(dtype))
    return Explorer(text, "" if tiler is None else show(tiler), name, access)


def _fitted(figure: Figure) -> str:
    """Return a picture that shrinks to the widget's width while legible, and then scrolls."""
    document, width = figure._rendered
    least = round(width * LEAST_SCALE)
    fitted = f"<div class='cute-py-fitted' style='min-width:{least}px'>{document}</div>"
    return _FITTED + div("overflow-x:auto", fitted)


class Explorer:
    """The widget, and the last thing that it could show."""

    layout: Layout | ComposedLayout | None = None
    """The layout in the picture, with the sliders' swizzle."""
    figure: Figure | None = None
    conflicts: analysis.BankConflicts | None = None
    """What `bank_conflicts` reports, if an access is chosen."""

    def __init__(self, layout: str, tiler: str, dtype: str, access: object) -> None:
        try:
            widgets = importlib.import_module("ipywidgets")
        except ImportError:
            raise CuteError(
                "explore needs ipywidgets, which is not installed",
                "Run `pip install 'cute-py[widgets]'`, and restart Jupyter.",
            ) from None

        def control(kind: type, label: str, width: int, **traits: object) -> Any:
            flex = widgets.Layout(flex=f"1 1 {width}px")
            widget = kind(description=label, layout=flex, style=_LABEL, **traits)
            widget.observe(self._refresh, "value")
            return widget

        chosen = access if isinstance(access, str) else "none" if access is None else "as given"
        self._accesses: dict[str, Any] = {"none": None, **{name: name for name in PATTERNS}}
        self._accesses[chosen] = access
        dtypes = list(dict.fromkeys(["none", *_DTYPES, dtype]))
        self._text = control(widgets.Text, "layout", 420, value=layout)
        self._tiler = control(widgets.Text, "tiler", 180, value=tiler, placeholder="such as (4,8)")
        self._dtype = control(widgets.Dropdown, "dtype", 200, options=dtypes, value=dtype)
        names = list(self._accesses)
        self._access = control(widgets.Dropdown, "access", 240, options=names, value=chosen)
        self._sliders = [
            control(widgets.IntSlider, name, 200, value=getattr(_NO_SWIZZLE, name), max=limit)
            for name, limit in _SLIDER_LIMITS.items()
        ]
        find = widgets.Button(description="Find a swizzle")
        find.on_click(lambda _: self._refresh(find_swizzle=True))
        outputs = [widgets.HTML(layout={"display": "block"}) for _ in range(3)]
        self._error, self._status, self._picture = outputs
        rows = [
            widgets.HBox(row, layout={"flex_flow": "row wrap"})
            for row in ([self._text, self._tiler], [self._dtype, self._access, find], self._sliders)
        ]
        self.widget = widgets.VBox(rows + outputs, layout={"max_width": "1000px"})
        """The ipywidgets box, to place among other widgets."""
        self._typed_swizzle: Swizzle | None = None
        self._moving = False
        self._refresh()

    def _repr_mimebundle_(self, **options: object) -> dict[str, object]:
        return {**self.widget._repr_mimebundle_(**options), "text/plain": repr(self)}

    def __repr__(self) -> str:
        return f"<Explorer of {self.layout}: it needs a running notebook>"

    def _choices(self) -> tuple[str | None, analysis.AccessPattern | str | None]:
        """Return the chosen dtype and access."""
        dtype = None if self._dtype.value == "none" else self._dtype.value
        access = self._accesses[self._access.value]
        if dtype is None and access is not None:
            raise CuteError("conflicts depend on the size of an element", "Choose a dtype.")
        return dtype, access

    def _tiles(self, layout: LayoutT) -> LayoutT | None:
        """Return the layout divided by the tiler, if one is typed."""
        text = self._tiler.value
        if not text.strip():
            return None
        return algebra.zipped_divide(layout, parse_tiler(text, symbols_in(layout)))

    def _refresh(self, _: object = None, *, find_swizzle: bool = False) -> None:
        """Follow the controls. An error shows in place, above the last picture."""
        if self._moving:
            return
        try:
            layout = Layout.parse(self._text.value)
            typed = _own_swizzle(layout)
            if typed != self._typed_swizzle:  # The sliders follow a change in the text's swizzle.
                self._typed_swizzle = typed
                self._move_sliders(typed or _NO_SWIZZLE)
            if find_swizzle:
                self._move_sliders(self._best_swizzle(_with_swizzle(layout, _NO_SWIZZLE)))
            self._show(_with_swizzle(layout, Swizzle(*(slider.value for slider in self._sliders))))
            self._error.value = ""
        except CuteError as error:
            message = escape(f"{error.problem}\n{error.advice}".rstrip())
            self._error.value = f"<div role='alert' style='{_TEXT};{_WRONG}'>{message}</div>"

    def _show(self, layout: Layout | ComposedLayout) -> None:
        """Draw a layout, or change nothing on an error. With a tiler, banks are of one tile."""
        dtype, access = self._choices()
        tiles = self._tiles(layout)
        memory = tiles[0] if tiles else layout
        figures = {}
        if tiles:
            figures["the first tile"] = draw(memory, within=None if symbols_in(layout) else layout)
        copy = None if access is None else resolve_access(access, memory, dtype)
        conflicts = None if copy is None else analysis.bank_conflicts(copy, memory, dtype)
        if dtype:
            figures["its banks"] = draw(memory, dtype=dtype, access=copy)
        figure = draw(figures if tiles else figures.get("its banks", layout))
        self._picture.value = _fitted(figure)
        self.figure = figure
        self.layout = layout
        self.conflicts = conflicts
        summary = f"zipped_divide gives {tiles}" if tiles else ""
        verdict = "" if conflicts is None else repr(conflicts).partition("\n")[0]
        lines = f"<div>{escape(summary)}</div><b>{escape(verdict)}</b>"
        self._status.value = f"<div role='status' style='{_TEXT}'>{lines}</div>"

    def _best_swizzle(self, layout: Layout) -> Swizzle:
        """Return a swizzle that frees the access from conflicts, or refuse."""
        dtype, access = self._choices()
        if access is None:
            raise CuteError("there are no conflicts to remove yet", "Choose a dtype and an access.")
        tiles = self._tiles(layout)
        memory = tiles[0] if tiles else layout
        copy = resolve_access(access, memory, dtype)
        found = analysis.find_swizzle(copy, memory, dtype)
        if found is None and tiles:  # A swizzle may also move elements between tiles.
            found = analysis.find_swizzle(copy, algebra.concatenate([*memory, tiles[1]]), dtype)
        if found is None:
            raise CuteError(
                f"no swizzle frees this access to {memory} from conflicts",
                "Only those count that keep every vector whole, and stay among the layout's "
                "offsets.",
            )
        return found

    def _move_sliders(self, swizzle: Swizzle) -> None:
        """Set all three without drawing the states in between, which may not be swizzles."""
        self._moving = True
        try:
            for slider in self._sliders:
                value = getattr(swizzle, slider.description)
                slider.min = min(slider.min, value)
                slider.max = max(slider.max, value)
                slider.value = value
        finally:
            self._moving = False


def _own_swizzle(layout: Layout | ComposedLayout) -> Swizzle | None:
    outer = getattr(layout, "outer", None)
    return outer if isinstance(outer, Swizzle) else None


def _with_swizzle(layout: Any, swizzle: Swizzle) -> Any:
    """Return a parsed layout with `swizzle` in place of its own."""
    offset, inner = (layout.offset, layout.inner) if _own_swizzle(layout) else (0, layout)
    return ComposedLayout(swizzle, offset, inner) if swizzle.bits or offset else inner
