"""Thread-value layouts, which say which elements of a tile each thread owns."""

from __future__ import annotations

from typing import Any

from cute_py.errors import LayoutError
from cute_py.layout.algebra.compose import composition
from cute_py.layout.algebra.inverse import right_inverse
from cute_py.layout.algebra.product import raked_product
from cute_py.layout.integers.queries import known_equal
from cute_py.layout.layout import Layout
from cute_py.layout.sizes import size
from cute_py.layout.tuples import IntTuple, product_each


def make_layout_tv(
    thr_layout: Layout | IntTuple, val_layout: Layout | IntTuple
) -> tuple[tuple[int | Any, ...], Layout]:
    """Return the tile in which each thread has a block of values, and who owns what in it.

    `thr_layout` gives the thread at each block, and `val_layout` the value at each place in a
    block. The layout takes (thread, value) to a column-major index into the tile.

    >>> print(*make_layout_tv(Layout((4, 32), (32, 1)), Layout((4, 8), (8, 1))))
    (16, 256) ((32,4),(8,4)):((128,4),(16,1))
    """
    threads, values = (x if isinstance(x, Layout) else Layout(x) for x in (thr_layout, val_layout))
    for role, layout in (("thread", threads), ("value", values)):
        if not known_equal(size(right_inverse(layout)), size(layout)):
            raise LayoutError(f"the {role} layout {layout} must give each {role} one place")
    owners = raked_product(threads, values)
    layout_tv = composition(right_inverse(owners), Layout((size(threads), size(values))))
    return product_each(owners.shape), layout_tv
