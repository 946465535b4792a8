"""Questions about layouts and copies: offsets, injectivity, bank conflicts, sectors, swizzles."""

# mypy: implicit-reexport
from cute_py.analysis.accesses import (
    AccessPattern,
    WarpAccesses,
    element_type,
    is_tile_and_layout,
    warp_accesses,
    widest_vector,
)
from cute_py.analysis.costs import BankConflicts, Sectors, bank_conflicts, sectors, spell_ranges
from cute_py.analysis.functions import (
    as_function,
    coordinates_at,
    integers_of,
    is_bijective,
    is_injective,
    offsets,
    require_ints,
    same_function,
)
from cute_py.analysis.gf2 import bases_of, ceil_log2, is_power_of_two, strided_mode
from cute_py.analysis.linear import LinearLayout, from_linear, to_linear
from cute_py.analysis.swizzle_search import WarpBases, conversion_layout, find_swizzle
from cute_py.analysis.transactions import bank, global_sectors, phases, shared_wavefronts

__all__ = [
    "BankConflicts",
    "LinearLayout",
    "Sectors",
    "bank_conflicts",
    "coordinates_at",
    "find_swizzle",
    "from_linear",
    "is_bijective",
    "is_injective",
    "offsets",
    "same_function",
    "sectors",
    "to_linear",
    "widest_vector",
]
