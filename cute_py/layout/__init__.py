"""Int tuples, layouts, swizzles and their algebra, over static and dynamic integers."""

from cute_py.layout.algebra.arrangements import arrange as arrange
from cute_py.layout.algebra.complement import (
    Gaps as Gaps,
    by_increasing_stride as by_increasing_stride,
    complement,
    find_gaps as find_gaps,
)
from cute_py.layout.algebra.compose import (
    compose as compose,
    composition,
    outer_modes as outer_modes,
    split_nested as split_nested,
)
from cute_py.layout.algebra.digits import Digits as Digits, SplitError as SplitError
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
    padded_to_rank as padded_to_rank,
    raked_product,
    tile_to_shape,
    tiled_product,
    zipped_product,
)
from cute_py.layout.algebra.rearranging import dice, filter_zeros, make_layout_like, stride, zip
from cute_py.layout.algebra.recast import as_factor as as_factor, downcast, upcast
from cute_py.layout.algebra.thread_value import make_layout_tv
from cute_py.layout.basis import (
    Basis as Basis,
    CoordVector as CoordVector,
    E,
    Immutable as Immutable,
    as_coord as as_coord,
    component as component,
    is_vector as is_vector,
)
from cute_py.layout.composed import ComposedLayout
from cute_py.layout.construct import (
    Tiler as Tiler,
    as_tiler as as_tiler,
    make_identity_layout,
    make_layout,
    make_ordered_layout,
    pair_modes as pair_modes,
)
from cute_py.layout.coordinates import (
    crd2idx,
    has_underscore as has_underscore,
    idx2crd,
    match_modes as match_modes,
)
from cute_py.layout.enumeration import (
    can_enumerate as can_enumerate,
    can_evaluate as can_evaluate,
    first_difference as first_difference,
    offsets as offsets,
)
from cute_py.layout.flat import (
    Mode as Mode,
    flat_modes as flat_modes,
    from_modes as from_modes,
    is_empty as is_empty,
    merge as merge,
    mirrored as mirrored,
    moving_modes as moving_modes,
    require_offsets as require_offsets,
)
from cute_py.layout.integers.dynamic import DynamicInt as DynamicInt, Int as Int
from cute_py.layout.integers.queries import (
    all_of as all_of,
    as_integer as as_integer,
    divide_up as divide_up,
    has_symbols as has_symbols,
    is_integer as is_integer,
    is_one as is_one,
    is_static,
    is_symbolic as is_symbolic,
    is_zero as is_zero,
    key_of as key_of,
    known_at_most as known_at_most,
    known_equal as known_equal,
    known_multiple as known_multiple,
    known_sign as known_sign,
    plus as plus,
    quotient as quotient,
    require_numbers as require_numbers,
    times as times,
)
from cute_py.layout.layout import (
    ColMajor,
    Layout,
    Major as Major,
    RowMajor,
    concatenate as concatenate,
    require_layout as require_layout,
    unchecked_layout as unchecked_layout,
)
from cute_py.layout.parse.tokens import (
    MAX_CHARACTERS as MAX_CHARACTERS,
    Token as Token,
    Tokens as Tokens,
    without_tables as without_tables,
)
from cute_py.layout.sizes import cosize, depth, offset_range as offset_range, rank, shape, size
from cute_py.layout.swizzle import Swizzle, permuted_block as permuted_block
from cute_py.layout.tuples import (
    IntTuple as IntTuple,
    as_int_tuple as as_int_tuple,
    as_shape as as_shape,
    ceil_div,
    check_depth as check_depth,
    compatible,
    congruent,
    leaves as leaves,
    product,
    product_each,
    shape_div,
    show as show,
    unflatten,
    wrap as wrap,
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
