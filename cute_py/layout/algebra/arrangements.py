"""The zipped, tiled and flat arrangements of a logical divide or product."""

from __future__ import annotations

from cute_py.errors import LayoutError
from cute_py.layout.construct import Tiler
from cute_py.layout.flat import Mode, transpose
from cute_py.layout.layout import Layout, unchecked_layout
from cute_py.layout.tuples import IntTuple, wrap


def arrange(layout: Layout, tiler: Tiler, unpacked: int, like: Layout | None = None) -> Layout:
    """Return the two groups of `_unzip`, with the last `unpacked` of them spread into their modes.

    A group that has a single mode (in `like`, if given) stays as it is.
    """
    shape, stride = _unzip(layout.shape, layout.stride, tiler)
    guide = shape if like is None else _unzip(like.shape, like.stride, tiler)[0]
    for group in (1, 0)[:unpacked]:
        if len(wrap(guide[group])) != 1:
            shape, stride = _spread(shape, group), _spread(stride, group)
    return unchecked_layout(shape, stride)


def _unzip(shape: IntTuple, stride: IntTuple, tiler: Tiler) -> Mode:
    """Gather the first halves and the second halves of the pairs that `tiler` made."""
    if type(tiler) is tuple:
        shapes, strides = transpose(map(_unzip, shape, stride, tiler))
        return _gather(shapes, shape[len(tiler) :]), _gather(strides, stride[len(tiler) :])
    if type(shape) is not tuple or len(shape) != 2:
        raise LayoutError(
            f"None in the tiler reads the mode {unchecked_layout(shape, stride)} as (tile, rest), "
            "so it must have 2 modes",
            "Use the mode's size to keep it whole in the tile, or 1 to keep it in the rest.",
        )
    return shape, stride


def _gather(pairs: IntTuple, untouched: IntTuple) -> IntTuple:
    firsts, seconds = transpose(pairs)
    return firsts, seconds + untouched


def _spread(modes: IntTuple, position: int) -> IntTuple:
    return modes[:position] + wrap(modes[position]) + modes[position + 1 :]
