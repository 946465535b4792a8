"""Generated operands, fitting or not: every result obeys its law, and refusals are not the rule."""

from collections import Counter

import pytest
from hypothesis import given, seed, strategies as st

import cute_py as cute
from cute_py import ComposedLayout, Layout, testing
from cute_py.errors import LayoutError
from cute_py.layout import leaves, unflatten
from cute_py.testing.evaluation import values
from tests.testing.seeding import seeded


def plain(size):
    return st.one_of(
        testing.layouts(max_size=size, max_stride=12),
        testing.layouts(max_size=size, min_stride=-8, max_stride=16),
        testing.layouts(max_size=size, min_extent=0, max_extent=4, min_stride=-2, max_stride=6),
        testing.injective_layouts(max_size=size, max_gap=2),
        testing.injective_layouts(max_size=size, padded=True),
    )


def plain_or_swizzled(size):
    swizzled = st.builds(ComposedLayout, testing.swizzles(), st.integers(0, 64), plain(size))
    return st.sampled_from([*[plain(size)] * 3, swizzled]).flatmap(lambda chosen: chosen)


LAYOUTS, BLOCKS, TILES = plain(128), plain_or_swizzled(24), plain(16)
WHOLES = plain_or_swizzled(128)
ENTRIES = st.integers(0, 9) | TILES
TILERS = st.one_of(
    st.integers(0, 12), TILES, st.lists(ENTRIES | st.none(), min_size=1, max_size=2).map(tuple)
)


@st.composite
def tilings(draw):
    layout = draw(WHOLES)
    return layout, draw(testing.tilers(layout) if draw(st.integers(0, 3)) == 3 else TILERS)


@st.composite
def slices(draw):
    def coord(shape):
        if isinstance(shape, tuple) and draw(st.integers(0, 3)):
            return tuple(map(coord, shape))
        return draw(st.none() | st.integers(0, cute.size(shape)))

    layout = draw(WHOLES)
    if draw(st.booleans()):
        layout = cute.zipped_divide(layout, draw(testing.tilers(layout)))
    return coord(layout.shape), layout


@st.composite
def targets(draw):
    block = draw(BLOCKS)
    sizes = [*cute.product_each(block.shape), *[1] * draw(st.integers(0, 1))]
    shape = tuple(n * draw(st.integers(1, 3)) + (draw(st.integers(0, 9)) == 9) for n in sizes)
    return block, shape, draw(st.none() | st.permutations(range(len(shape))).map(tuple))


@st.composite
def orders(draw):
    shape = draw(testing.shapes(min_extent=0))
    profile = draw(st.sampled_from([shape, cute.product_each(shape)][: 1 + cute.depth(shape)]))
    return shape, unflatten([draw(st.integers(0, 3)) for _ in leaves(profile)], profile)


FORMS = ("logical", "zipped", "tiled", "flat")
OPERANDS = {
    "composition": st.one_of(st.tuples(WHOLES, plain(32)), tilings(), testing.composable_pairs()),
    "complement": st.tuples(LAYOUTS, st.none() | st.integers(0, 200) | testing.shapes()),
    "right_inverse": st.tuples(LAYOUTS),
    "left_inverse": st.tuples(LAYOUTS),
    **{f"{form}_divide": tilings() for form in FORMS},
    **{f"{form}_product": st.tuples(BLOCKS, TILERS) for form in FORMS},
    "blocked_product": st.tuples(BLOCKS, TILES),
    "raked_product": st.tuples(BLOCKS, TILES),
    "tile_to_shape": targets(),
    "coalesce": st.tuples(WHOLES),
    "filter": st.tuples(WHOLES),
    "slice_and_offset": slices(),
    "make_ordered_layout": orders(),
    "max_common_layout": st.tuples(LAYOUTS, LAYOUTS),
    "upcast": st.tuples(WHOLES, st.integers(1, 8)),
    "downcast": st.tuples(WHOLES, st.integers(1, 4)),
}


@pytest.mark.parametrize("count", [100, pytest.param(4600, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", OPERANDS)
def test_result_obeys_its_law(name, count):
    """With `-s`, this prints how many calls were answered and how many refused."""
    tally = Counter()

    @seed(name)  # or operations that share a strategy would share their cases
    @seeded(count)
    @given(OPERANDS[name])
    def obeys(operands):
        try:
            result = getattr(cute, name)(*operands)
        except LayoutError:
            tally["refused"] += 1
        else:
            getattr(testing, f"check_{name}")(*operands, result)
            tally["answered"] += 1

    obeys()
    print(name, dict(tally))
    assert tally.total() >= count and tally["answered"] > count // 5


@pytest.mark.parametrize("count", [100, pytest.param(2000, marks=pytest.mark.slow)])
def test_evaluation_measures_and_regrouping_agree_with_the_offsets(count):
    @seeded(count)
    @given(WHOLES, LAYOUTS)
    def agrees(layout, other):
        expected = values(layout)
        indices = range(cute.size(layout))
        assert [layout(index) for index in indices] == expected
        coords = [cute.idx2crd(index, layout.shape) for index in indices]
        assert [layout(coord) for coord in coords] == expected
        assert [cute.crd2idx(coord, layout.shape) for coord in coords] == list(indices)
        testing.check_coalesce(layout, cute.flatten(layout))
        testing.check_coalesce(layout, cute.group_modes(layout, 0, len(layout)))
        testing.check_coalesce(layout, cute.coalesce(layout, (1,) * len(layout)))
        testing.check_coalesce(layout, cute.select(layout, tuple(range(len(layout)))))
        if isinstance(layout, Layout):
            assert cute.cosize(layout) == (max(expected) - min(expected) + 1 if expected else 0)
            common = cute.max_common_layout(layout, other)
            assert cute.max_common_vector(layout, other) == cute.size(common)

    agrees()


@seeded(100)
@given(testing.composable_pairs(min_stride=-4))
def test_composition_with_coordinates_obeys_the_law(pair):
    layout, inner = pair
    coords = cute.composition(cute.make_identity_layout(layout.shape), inner)
    result = cute.composition(layout, coords)
    testing.check_composition(layout, inner, result)
    assert [layout(coords(index)) for index in range(cute.size(inner))] == values(result)
