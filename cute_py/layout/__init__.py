"""Int tuples, layouts, swizzles and their algebra, over static and dynamic integers."""

# mypy: implicit-reexport
from cute_py.arithmetic import DynamicInt, Int
from cute_py.layout.algebra.complement import Gaps, complement, find_gaps
from cute_py.layout.algebra.compose import compose, composition, outer_modes, split_nested
from cute_py.layout.algebra.digits import Digits, SplitError
from cute_py.layout.algebra.inverse import (
    left_inverse,
    max_common_layout,
    max_common_vector,
    right_inverse,
)
from cute_py.layout.algebra.modes import (
    append,
    coalesce,
    dice,
    filter,
    filter_zeros,
    flatten,
    group_modes,
    make_layout_like,
    prepend,
    select,
    slice_and_offset,
    zip,
)
from cute_py.layout.algebra.recast import as_factor, downcast, upcast
from cute_py.layout.algebra.tiling import (
    arrange,
    blocked_product,
    evenly_divides,
    flat_divide,
    flat_product,
    logical_divide,
    logical_product,
    make_layout_tv,
    padded_to_rank,
    raked_product,
    tile_to_shape,
    tiled_divide,
    tiled_product,
    zipped_divide,
    zipped_product,
)
from cute_py.layout.basis import Basis, CoordVector, E, as_coord, is_vector
from cute_py.layout.composed import ComposedLayout, LayoutHolder, LayoutT, inner_layout
from cute_py.layout.coordinates import crd2idx, elem_less, has_underscore, idx2crd, match_modes
from cute_py.layout.flat import (
    Mode,
    by_increasing_stride,
    filtered_modes,
    flat_modes,
    from_modes,
    is_empty,
    merge,
    require_offsets,
    with_positive_strides,
)
from cute_py.layout.integers.queries import (
    Immutable,
    all_of,
    as_integer,
    divide_up,
    has_symbols,
    is_integer,
    is_one,
    is_static,
    is_symbolic,
    is_zero,
    key_of,
    known_at_most,
    known_equal,
    known_multiple,
    known_sign,
    plus,
    quotient,
    require_numbers,
    times,
)
from cute_py.layout.layout import (
    ColMajor,
    Layout,
    Major,
    RowMajor,
    Tiler,
    as_tiler,
    concatenate,
    make_identity_layout,
    make_layout,
    make_ordered_layout,
    pair_modes,
    require_layout,
    unchecked_layout,
)
from cute_py.layout.parse.grammar import parse_layout
from cute_py.layout.parse.tokens import MAX_CHARACTERS, Token, Tokens, without_tables
from cute_py.layout.sizes import (
    can_enumerate,
    cosize,
    depth,
    first_difference,
    fits_int64,
    offset_range,
    offsets,
    rank,
    shape,
    size,
    stride,
)
from cute_py.layout.swizzle import Swizzle, permuted_block
from cute_py.layout.tuples import (
    Coord,
    IntTuple,
    as_int_tuple,
    as_shape,
    ceil_div,
    check_depth,
    compatible,
    congruent,
    leaves,
    product,
    product_each,
    round_up,
    shape_div,
    show,
    transform_leaf,
    unflatten,
    weakly_congruent,
    wrap,
)
from cute_py.pickles import pickle_by_name

Layout.parse = staticmethod(parse_layout)  # type: ignore[method-assign]
pickle_by_name(Layout, ComposedLayout, Swizzle)
pickle_by_name(Basis, CoordVector, prefix="layout.")
