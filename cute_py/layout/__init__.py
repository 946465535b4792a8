"""Int tuples, layouts, swizzles and their algebra, over static and dynamic integers."""

from cute_py.arithmetic import DynamicInt as DynamicInt, Int as Int
from cute_py.layout.algebra.complement import (
    Gaps as Gaps,
    complement as complement,
    find_gaps as find_gaps,
    left_inverse as left_inverse,
    max_common_layout as max_common_layout,
    max_common_vector as max_common_vector,
    right_inverse as right_inverse,
)
from cute_py.layout.algebra.compose import (
    compose as compose,
    composition as composition,
    outer_modes as outer_modes,
    split_nested as split_nested,
)
from cute_py.layout.algebra.digits import Digits as Digits, SplitError as SplitError
from cute_py.layout.algebra.modes import (
    append as append,
    coalesce as coalesce,
    dice as dice,
    filter as filter,
    filter_zeros as filter_zeros,
    flatten as flatten,
    group_modes as group_modes,
    make_layout_like as make_layout_like,
    prepend as prepend,
    select as select,
    slice_and_offset as slice_and_offset,
    zip as zip,
)
from cute_py.layout.algebra.recast import (
    as_factor as as_factor,
    downcast as downcast,
    upcast as upcast,
)
from cute_py.layout.algebra.tiling import (
    arrange as arrange,
    blocked_product as blocked_product,
    evenly_divides as evenly_divides,
    flat_divide as flat_divide,
    flat_product as flat_product,
    logical_divide as logical_divide,
    logical_product as logical_product,
    make_layout_tv as make_layout_tv,
    padded_to_rank as padded_to_rank,
    raked_product as raked_product,
    tile_to_shape as tile_to_shape,
    tiled_divide as tiled_divide,
    tiled_product as tiled_product,
    zipped_divide as zipped_divide,
    zipped_product as zipped_product,
)
from cute_py.layout.basis import (
    Basis as Basis,
    CoordVector as CoordVector,
    E as E,
    as_coord as as_coord,
    is_vector as is_vector,
)
from cute_py.layout.composed import (
    ComposedLayout as ComposedLayout,
    LayoutHolder as LayoutHolder,
    LayoutT as LayoutT,
    inner_layout as inner_layout,
)
from cute_py.layout.coordinates import (
    crd2idx as crd2idx,
    elem_less as elem_less,
    has_underscore as has_underscore,
    idx2crd as idx2crd,
    match_modes as match_modes,
)
from cute_py.layout.flat import (
    Mode as Mode,
    by_increasing_stride as by_increasing_stride,
    filtered_modes as filtered_modes,
    flat_modes as flat_modes,
    from_modes as from_modes,
    is_empty as is_empty,
    merge as merge,
    require_offsets as require_offsets,
    with_positive_strides as with_positive_strides,
)
from cute_py.layout.integers.queries import (
    Immutable as Immutable,
    all_of as all_of,
    as_integer as as_integer,
    divide_up as divide_up,
    has_symbols as has_symbols,
    is_integer as is_integer,
    is_one as is_one,
    is_static as is_static,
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
    ColMajor as ColMajor,
    Layout as Layout,
    Major as Major,
    RowMajor as RowMajor,
    Tiler as Tiler,
    as_tiler as as_tiler,
    concatenate as concatenate,
    make_identity_layout as make_identity_layout,
    make_layout as make_layout,
    make_ordered_layout as make_ordered_layout,
    pair_modes as pair_modes,
    require_layout as require_layout,
    unchecked_layout as unchecked_layout,
)
from cute_py.layout.parse.grammar import parse_layout
from cute_py.layout.parse.tokens import (
    MAX_CHARACTERS as MAX_CHARACTERS,
    Token as Token,
    Tokens as Tokens,
    without_tables as without_tables,
)
from cute_py.layout.sizes import (
    can_enumerate as can_enumerate,
    cosize as cosize,
    depth as depth,
    first_difference as first_difference,
    fits_int64 as fits_int64,
    offset_range as offset_range,
    offsets as offsets,
    rank as rank,
    shape as shape,
    size as size,
    stride as stride,
)
from cute_py.layout.swizzle import Swizzle as Swizzle, permuted_block as permuted_block
from cute_py.layout.tuples import (
    Coord as Coord,
    IntTuple as IntTuple,
    as_int_tuple as as_int_tuple,
    as_shape as as_shape,
    ceil_div as ceil_div,
    check_depth as check_depth,
    compatible as compatible,
    congruent as congruent,
    leaves as leaves,
    product as product,
    product_each as product_each,
    round_up as round_up,
    shape_div as shape_div,
    show as show,
    transform_leaf as transform_leaf,
    unflatten as unflatten,
    weakly_congruent as weakly_congruent,
    wrap as wrap,
)
from cute_py.pickles import pickle_by_name

Layout.parse = staticmethod(parse_layout)  # type: ignore[method-assign]
pickle_by_name(Layout, ComposedLayout, Swizzle)
pickle_by_name(Basis, CoordVector, prefix="layout.")
