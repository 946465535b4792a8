"""Pictures of layouts, tensors, atoms and profiles, as SVG, HTML, PNG or text."""

from cute_py.viz.arguments import named_atom as named_atom
from cute_py.viz.drawing import MOST_THINGS as MOST_THINGS, draw, print_layout as print_layout
from cute_py.viz.explaining import explain as explain
from cute_py.viz.explorer import explore
from cute_py.viz.figure import Figure

__all__ = ["Figure", "draw", "explore"]
