"""Colours and the style sheet. Every fill is light, so one dark ink serves in both themes."""

from __future__ import annotations

# Tints of Okabe and Ito's hues, which colour-blind readers tell apart, with neighbours far apart.
_CATEGORIES = (
    "#8ecbf0",
    "#f5bd56",
    "#62c9a9",
    "#f6ee8d",
    "#e3a9ca",
    "#7f9fe0",
    "#ee9468",
    "#d5d9de",
)
_RAMP = ((253, 246, 200), (166, 222, 196), (110, 168, 228))

IDEAL = _CATEGORIES[0]
EXCESS = _CATEGORIES[6]


def category(number: int) -> str:
    """Return the colour of a thread or of a group of banks."""
    return _CATEGORIES[number % len(_CATEGORIES)]


def shade(value: int, lowest: int, highest: int) -> str:
    """Return a colour that darkens steadily from `lowest` to `highest`."""
    position = (value - lowest) * (len(_RAMP) - 1) / max(highest - lowest, 1)
    below = min(int(position), len(_RAMP) - 2)
    part = position - below
    red, green, blue = (
        round(a + (b - a) * part) for a, b in zip(_RAMP[below], _RAMP[below + 1], strict=True)
    )
    return f"#{red:02x}{green:02x}{blue:02x}"


LEAST_SCALE = 0.75
"""How far a picture shrinks to fit a narrow window, before it scrolls."""

FONTS = "Menlo,Consolas,DejaVu Sans Mono,Liberation Mono,monospace"

# An inline sheet applies to its whole page, so it is the same in every figure, and each rule is
# confined to `&`. Cells that light up together are the children of one `.h`: hover needs no script.
_RULES = (
    "&{color:#1f2328;font-size:12px}"
    "& .card{fill:#fff;stroke:#8885}"
    "& text{fill:currentColor;white-space:pre}"
    "& .title{font-size:15px;font-weight:700}"
    "& .heading,& .good,& .bad{font-weight:700}"
    "& .note,& .axis{opacity:.72}"
    "& .good{fill:#0b62b0}"
    "& .bad{fill:#b8420a}"
    "& .axis{font-size:10px;text-anchor:middle}"
    "& .end{text-anchor:end}"
    "& .border{fill:none;stroke:currentColor;pointer-events:none}"
    "& .cells{text-anchor:middle;cursor:default}"
    "& .cells text{fill:#15181c}"
    "& .d{font-size:9px}"
    "& .empty path{fill:#8882}"
    "& .pale path{fill-opacity:.3}"
    "& .overhang path{fill:#8881;stroke:currentColor;stroke-dasharray:3 2}"
    "& .empty text,& .pale text,& .overhang text{fill:currentColor;opacity:.75}"
    "& .marked path{stroke:#8c1d00;stroke-width:2.5}"
    "& .marked text{font-weight:700}"
    "& .also{fill:none;pointer-events:none}"
    "& .h:hover g path{fill:#4331b8;fill-opacity:1}"
    "& .h:hover text{fill:#fff;opacity:1}"
    "& .h:hover .also{stroke:#4331b8;stroke-width:3}"
)
_DARK = (
    "&{color:#e6edf3}& .card{fill:#14181f}& .good{fill:#79c0ff}& .bad{fill:#ffa070}"
    "& .marked path{stroke:#ff5a26}"
)
# A notebook's theme need not be the system's.
_DARK_PAGE = ":is([data-jp-theme-light=false],.vscode-dark) .cute-py"
_SYSTEM_THEME = ".cute-py:not([data-jp-theme-light=true] *,.vscode-light *)"

SHEET = (
    _RULES.replace("&", ".cute-py")
    + _DARK.replace("&", _DARK_PAGE)
    + f"@media(prefers-color-scheme:dark){{{_DARK.replace('&', _SYSTEM_THEME)}}}"
)
