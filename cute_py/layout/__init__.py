"""Int tuples, layouts, swizzles and their algebra, over static and dynamic integers."""

from cute_py.layout.algebra.complement import complement
from cute_py.layout.algebra.compose import composition
from cute_py.layout.algebra.divide import (
    flat_divide,
    logical_divide,
    regroup as regroup,
    tiled_divide,
    zipped_divide,
)
from cute_py.layout.algebra.inverse import (
    left_inverse,
    max_common_layout,
    max_common_vector,
    right_inverse,
)
from cute_py.layout.algebra.modes import (
    append,
    coalesce,
    filter,
    flatten,
    group_modes,
    prepend,
    select,
    slice_and_offset,
)
from cute_py.layout.algebra.predicates import elem_less, evenly_divides, round_up, weakly_congruent
from cute_py.layout.algebra.product import (
    blocked_product,
    flat_product,
    logical_product,
    raked_product,
    tile_to_shape,
    tiled_product,
    zipped_product,
)
from cute_py.layout.algebra.rearranging import dice, filter_zeros, make_layout_like, stride, zip
from cute_py.layout.algebra.recast import downcast, upcast
from cute_py.layout.algebra.thread_value import make_layout_tv
from cute_py.layout.basis import (
    Basis as Basis,
    CoordVector as CoordVector,
    E,
    as_coord as as_coord,
    component as component,
)
from cute_py.layout.composed import ComposedLayout
from cute_py.layout.construct import (
    as_tiler as as_tiler,
    make_identity_layout,
    make_layout,
    make_ordered_layout,
)
from cute_py.layout.coordinates import crd2idx, idx2crd
from cute_py.layout.integers.dynamic import DynamicInt as DynamicInt, Int as Int
from cute_py.layout.integers.queries import is_static
from cute_py.layout.layout import ColMajor, Layout, Major as Major, RowMajor
from cute_py.layout.sizes import cosize, depth, rank, shape, size
from cute_py.layout.swizzle import Swizzle
from cute_py.layout.tuples import (
    ceil_div,
    compatible,
    congruent,
    leaves as leaves,
    product,
    product_each,
    shape_div,
    unflatten,
)

__all__ = [
    "ColMajor",
    "ComposedLayout",
    "E",
    "Layout",
    "RowMajor",
    "Swizzle",
    "append",
    "blocked_product",
    "ceil_div",
    "coalesce",
    "compatible",
    "complement",
    "composition",
    "congruent",
    "cosize",
    "crd2idx",
    "depth",
    "dice",
    "downcast",
    "elem_less",
    "evenly_divides",
    "filter",
    "filter_zeros",
    "flat_divide",
    "flat_product",
    "flatten",
    "group_modes",
    "idx2crd",
    "is_static",
    "left_inverse",
    "logical_divide",
    "logical_product",
    "make_identity_layout",
    "make_layout",
    "make_layout_like",
    "make_layout_tv",
    "make_ordered_layout",
    "max_common_layout",
    "max_common_vector",
    "prepend",
    "product",
    "product_each",
    "raked_product",
    "rank",
    "right_inverse",
    "round_up",
    "select",
    "shape",
    "shape_div",
    "size",
    "slice_and_offset",
    "stride",
    "tile_to_shape",
    "tiled_divide",
    "tiled_product",
    "unflatten",
    "upcast",
    "weakly_congruent",
    "zip",
    "zipped_divide",
    "zipped_product",
]
