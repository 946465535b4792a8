"""Conversion to and from the linear layouts over GF(2) of Triton and Gluon."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from cute_py.analysis import gf2
from cute_py.analysis.accesses import AccessPattern
from cute_py.analysis.functions import OffsetFunction, as_function
from cute_py.atoms import TiledCopy
from cute_py.errors import LayoutError
from cute_py.hardware import WARP_SIZE
from cute_py.layout import (
    ComposedLayout,
    Layout,
    Swizzle,
    as_int_tuple,
    as_shape,
    crd2idx,
    idx2crd,
    make_layout,
    product,
    product_each,
    show,
)
from cute_py.tensor import Tensor

MAX_BITS = 48

_GLUON_FIELDS = {
    "register": "reg_bases",
    "lane": "lane_bases",
    "warp": "warp_bases",
    "offset": "offset_bases",
    "block": "block_bases",
}


@dataclass(frozen=True)
class LinearLayout:
    """A function from hardware indices to coordinates of a tile, as Triton holds it.

    `bases[name][k]` is the coordinate at which the input `name` is 2**k and the others are 0. Any
    other input has the XOR of the bases of its bits. The inputs are "register", "lane", "warp"
    and "block", or "offset" for shared memory. `shape` defaults to the least that holds the bases.
    """

    bases: Mapping[str, Sequence[Sequence[int]]]
    shape: Sequence[int] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.bases, Mapping) or not set(self.bases) <= set(_GLUON_FIELDS):
            raise LayoutError(
                f"the bases must be a dict with keys among {list(_GLUON_FIELDS)}, not {self.bases}"
            )
        bases = {name: _vectors(given, name) for name, given in self.bases.items()}
        every = [basis for vectors in bases.values() for basis in vectors]
        least = [1 << max(entries).bit_length() for entries in zip(*every, strict=False)]
        shape = _powers_of_two(product_each(as_shape(self.shape)) or tuple(least))
        for basis in every:
            if len(basis) != len(shape) or not all(
                0 <= entry < extent for entry, extent in zip(basis, shape, strict=True)
            ):
                raise LayoutError(f"the basis {basis} is no coordinate of the shape {show(shape)}")
        object.__setattr__(self, "bases", bases)
        object.__setattr__(self, "shape", list(shape))

    def __hash__(self) -> int:
        inputs = frozenset((name, tuple(map(tuple, each))) for name, each in self.bases.items())
        return hash((inputs, tuple(self.shape)))


def to_linear(layout: AccessPattern | Tensor, tile: Sequence[int] | None = None) -> LinearLayout:
    """Return the linear layout of a memory layout, a `TiledCopy`, or a thread-value layout.

    With `tile`, `layout` maps (thread, value) or (thread, value, block) to a column-major index
    into that shape. Without, it maps coordinates to offsets, and the result is its inverse.

    >>> to_linear(Layout((2, 4), (4, 1)))
    LinearLayout(bases={'offset': [[0, 1], [0, 2], [1, 0]]}, shape=[2, 4])
    """
    if isinstance(layout, TiledCopy):
        return to_linear(layout.layout_tv, layout.tiler if tile is None else tile)
    if isinstance(layout, tuple) and len(layout) == 2:  # as `make_layout_tv` gives
        return to_linear(layout[1], layout[0])
    function = as_function(layout, "to_linear")
    _powers_of_two(function.extents)
    images = _bases_if_linear(function)
    if images is None:
        raise LayoutError(
            f"{function} is not linear over GF(2)",
            "Offsets must start at 0 and add without carries, which rules out most padding.",
        )
    if tile is not None:
        return _distributed(function, images, _powers_of_two(product_each(as_shape(tile))))
    indices = gf2.inverse(images)
    if indices is None:
        raise LayoutError(
            f"{function} does not take each offset below {function.size} once, as the layout of "
            "shared memory must",
            "If it maps (thread, value) to an index, pass the tile's shape too.",
        )
    shape = function.extents
    return LinearLayout({"offset": [idx2crd(index, shape) for index in indices]}, shape)


def _bases_if_linear(function: OffsetFunction) -> list[int] | None:
    bases = gf2.bases_of(function, function.size)
    if function(0) != 0 or min(bases, default=0) < 0:
        return None
    layout = function.layout
    if function.origin == 0 and gf2.is_linear_by_stages(layout):
        return bases
    if function.origin == 0 and (isinstance(layout, Layout) or isinstance(layout.outer, Swizzle)):
        return None  # a swizzle is linear and has an inverse, so it cannot undo a carry
    return bases if np.array_equal(gf2.images_of(bases), function.listed("to_linear")) else None


def _distributed(
    function: OffsetFunction, images: list[int], tile: tuple[int, ...]
) -> LinearLayout:
    if len(function.extents) not in (2, 3):
        raise LayoutError(f"{function} must have the modes (thread, value), and perhaps block")
    if max(images, default=0) >= product(tile):
        raise LayoutError(f"{function} reaches outside the tile {show(tile)}")
    bases = [idx2crd(image, tile) for image in images]
    threads, values = map(gf2.ceil_log2, function.extents[:2])
    lanes = min(threads, gf2.ceil_log2(WARP_SIZE))
    inputs = {
        "register": bases[threads : threads + values],
        "lane": bases[:lanes],
        "warp": bases[lanes:threads],
        "block": bases[threads + values :],
    }
    return LinearLayout(inputs, tile)


def from_linear(linear: object) -> Layout | ComposedLayout:
    """Return the memory layout or the thread-value layout that `to_linear` takes to `linear`.

    It takes a `LinearLayout`, or Gluon's `DistributedLinearLayout` or `SharedLinearLayout`. What
    strides and one swizzle cannot express is refused.

    >>> print(from_linear(LinearLayout({"offset": [[0, 1], [0, 2], [1, 1], [2, 2]]})))
    Sw<2,0,2> o 0 o (4,4):(4,1)
    """
    linear = linear if isinstance(linear, LinearLayout) else _from_gluon(linear)
    shape = tuple(linear.shape)
    register, lane, warp, offset, block = (
        [crd2idx(basis, shape) for basis in linear.bases.get(name, ())] for name in _GLUON_FIELDS
    )
    if "offset" not in linear.bases:
        modes = [lane + warp, register, block] if block else [lane + warp, register]
        return _strided(modes, linear)
    images = gf2.inverse(offset) if 1 << len(offset) == product(shape) else None
    if images is None or register or lane or warp or block:
        raise LayoutError(
            f"{linear} is no layout of one block's memory",
            'The input "offset" alone must reach each coordinate once.',
        )
    rest = iter(images)
    return _strided([[next(rest) for _ in range(gf2.ceil_log2(n))] for n in shape], linear)


def _strided(modes: list[list[int]], linear: LinearLayout) -> Layout | ComposedLayout:
    """Return the layout in which the bits of each top-level mode have the given images."""
    images = [image for mode in modes for image in mode]
    for swizzle in gf2.swizzles_within(max(images, default=0).bit_length()):
        if gf2.are_disjoint(map(swizzle, images)):
            inner = make_layout(*(gf2.strided_mode(map(swizzle, mode)) for mode in modes))
            return ComposedLayout(swizzle, 0, inner) if swizzle.bits else inner
    raise LayoutError(f"no strides, alone or under one swizzle, give {linear}")


def _from_gluon(layout: object) -> LinearLayout:
    bases = {name: getattr(layout, f) for name, f in _GLUON_FIELDS.items() if hasattr(layout, f)}
    if not bases.keys() & {"register", "offset"} or hasattr(layout, "interval_padding_pairs"):
        raise LayoutError(
            "from_linear needs a LinearLayout, or Gluon's DistributedLinearLayout or "
            f"SharedLinearLayout, but got a {type(layout).__name__}",
            "Wrap a dict of bases as LinearLayout(bases, shape).",
        )
    return LinearLayout(bases, getattr(layout, "shape", ()))


def _vectors(given: object, name: str) -> list[list[int]]:
    vectors = as_int_tuple(given.tolist() if hasattr(given, "tolist") else given, "a basis entry")
    if type(vectors) is not tuple or not all(
        type(vector) is tuple and all(type(entry) is int for entry in vector) for vector in vectors
    ):
        raise LayoutError(f"the bases of {name!r} must be a list of lists of ints, not {given!r}")
    return [list(vector) for vector in vectors]


def _powers_of_two(shape: tuple[int, ...]) -> tuple[int, ...]:
    if not all(type(extent) is int and gf2.is_power_of_two(extent) for extent in shape):
        raise LayoutError(f"a linear layout's extents are powers of two, unlike {show(shape)}")
    if product(shape) > 1 << MAX_BITS:
        raise LayoutError(f"the shape {show(shape)} has more than 2**{MAX_BITS} elements")
    return shape
