"""The strategies keep their promises and limits, never filter, and shrink to tiny examples."""

import subprocess
import sys

import pytest
from hypothesis import find, given, settings, strategies as st

import cute_py as cute
from cute_py import Layout, Swizzle, testing
from cute_py.layout import leaves
from tests.testing.seeding import seeded


def values(layout):
    return cute.analysis.offsets(layout).ravel().tolist()


LIMITS = st.fixed_dictionaries(
    {
        "max_size": st.integers(2, 300),
        "max_rank": st.integers(1, 4),
        "max_depth": st.integers(0, 3),
        "min_extent": st.integers(0, 2),
        "max_extent": st.integers(2, 12),
    }
)
NESTED = Layout((12, (2, 6)), (1, (100, 13)))


def ranks(shape):
    return [len(shape), *(n for mode in shape for n in ranks(mode))] if cute.depth(shape) else [1]


@seeded(100)
@given(LIMITS, st.data())
def test_limits_hold(limits, data):
    layout = data.draw(testing.layouts(min_stride=-2, max_stride=5, **limits))
    assert all(-2 <= stride <= 5 for stride in leaves(layout.stride))
    for shape in (layout.shape, data.draw(testing.shapes(**limits))):
        assert cute.size(shape) <= limits["max_size"] and cute.depth(shape) <= limits["max_depth"]
        assert min(ranks(shape)) >= 1 and max(ranks(shape)) <= limits["max_rank"]
        assert all(limits["min_extent"] <= n <= limits["max_extent"] for n in leaves(shape))


@seeded(100)
@given(testing.injective_layouts(padded=True), testing.injective_layouts(max_gap=1))
def test_injective_layouts_repeat_no_offset(padded, compact):
    assert len(set(values(padded))) == cute.size(padded)
    assert sorted(values(compact)) == list(range(cute.size(compact)))


@pytest.mark.parametrize("count", [150, pytest.param(5000, marks=pytest.mark.slow)])
def test_pairs_and_tilers_are_never_refused(count):
    @seeded(count)
    @given(testing.composable_pairs(min_stride=-6, min_extent=0, max_extent=12), st.data())
    def accepted(pair, data):
        a, b = pair
        testing.check_composition(a, b, cute.composition(a, b))
        assert max(values(b)) < max(cute.size(a), 1)
        tiler = data.draw(testing.tilers(a))
        testing.check_composition(a, tiler, cute.composition(a, tiler))
        tiles = cute.zipped_divide(a, tiler)
        testing.check_zipped_divide(a, tiler, tiles)
        assert sorted(values(tiles)) == sorted(values(a))

    accepted()


@seeded(20)
@given(testing.tilers(Layout((1 << 40, (1 << 61) - 1))))
def test_huge_layouts_have_tilers(tiler):
    huge = Layout((1 << 40, (1 << 61) - 1))
    assert cute.size(cute.logical_divide(huge, tiler)) == cute.size(huge)


@seeded(50)
@given(testing.swizzles(max_bits=4, max_base=1, max_shift=3))
def test_swizzles_permute_their_period(swizzle):
    assert swizzle.bits <= abs(swizzle.shift) <= 3 and swizzle.base <= 1
    assert sorted(map(swizzle, range(swizzle.period))) == list(range(swizzle.period))


@pytest.mark.parametrize(
    "strategy",
    [
        testing.shapes(max_size=8),
        testing.layouts(max_size=8),
        testing.injective_layouts(),
        testing.composable_pairs(),
        testing.tilers(NESTED),
        testing.swizzles(),
    ],
    ids=repr,
)
def test_no_draw_is_thrown_away(strategy):
    started = []
    finished = []

    @seeded(40)
    @given(st.data())
    def draw(data):
        started.append(1)
        finished.append(data.draw(strategy))

    draw()
    # Hypothesis itself cuts a few early examples short, to keep them small.
    assert len(finished) == 40 and len(started) <= 50
    assert len(set(finished)) >= 10


@pytest.mark.parametrize(
    ("strategy", "fails", "smallest"),
    [
        (testing.shapes(), lambda shape: cute.rank(shape) > 1, (1, 1)),
        (testing.layouts(), lambda a: len(set(values(a))) < cute.size(a), Layout(2, 0)),
        (testing.injective_layouts(), lambda a: cute.cosize(a) > cute.size(a), Layout(2, 2)),
        (
            testing.composable_pairs(),
            lambda pair: cute.cosize(cute.composition(*pair)) > 1,
            (Layout(2, 1), Layout(2, 1)),
        ),
        (testing.tilers(NESTED), lambda tiler: isinstance(tiler, tuple), (1,)),
        (testing.swizzles(), lambda swizzle: swizzle.bits > 0, Swizzle(1, 0, 1)),
    ],
)
def test_a_failure_shrinks_to_the_smallest_example(strategy, fails, smallest):
    assert find(strategy, fails, settings=settings(seeded(500), database=None)) == smallest


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: testing.shapes(max_size=0), "max_size must be an integer from 1 up"),
        (lambda: testing.shapes(min_extent=4, max_extent=3), "max_extent .* from 4 up"),
        (lambda: testing.layouts(max_rank=2.5), "max_rank"),
        (lambda: testing.layouts(min_stride=30), "max_stride .* from 30 up"),
        (lambda: testing.injective_layouts(max_gap=0), "max_gap"),
        (lambda: testing.composable_pairs(size=4), "no limit called size.*\n.*\n.*max_size"),
        (lambda: testing.tilers((4, 4)), "needs a Layout"),
        (lambda: testing.swizzles(max_bits=-1), "max_bits"),
    ],
)
def test_bad_limits_are_refused_at_once(call, reason):
    with pytest.raises(cute.LayoutError, match=reason):
        call()


def test_the_laws_work_without_hypothesis_and_a_strategy_says_what_to_install():
    script = (
        "import sys; sys.modules['hypothesis'] = None\n"
        "from cute_py import Layout\n"
        "from cute_py.testing import *\n"
        "check_coalesce(Layout((2, 2)), Layout(4)); print('checked'); layouts()"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "checked\n"
    assert "layouts needs Hypothesis. Run: pip install 'cute-py[testing]'" in done.stderr
