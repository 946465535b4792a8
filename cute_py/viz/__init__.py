"""Pictures of layouts, tensors, atoms and profiles, as SVG, HTML, PNG or text."""

# mypy: implicit-reexport
from cute_py.viz.arguments import named_atom
from cute_py.viz.drawing import MOST_THINGS, draw, print_layout
from cute_py.viz.explaining import explain
from cute_py.viz.explorer import explore
from cute_py.viz.figure import Figure

__all__ = ["Figure", "draw", "explore"]
