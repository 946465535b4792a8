"""With dynamic integers the algebra gives the same function as with their values."""

import functools
import math
import operator
import random
from collections import Counter

import pytest
from hypothesis import given, strategies as st

import cute_py as cute
from cute_py import Layout, testing
from cute_py.errors import LayoutError
from cute_py.layout import DynamicInt, is_static, known_equal, leaves, unflatten
from cute_py.testing.evaluation import values
from tests.testing.seeding import seeded


class Hidden(DynamicInt):
    """A value that the algebra cannot see, with a formula and a known divisor."""

    def __init__(self, value, text, divisor=1, least=0):
        self.value, self.text, self.divisor, self.least = value, text, divisor, least

    @property
    def key(self):
        return self.text

    def known_multiple_of(self, divisor):
        if isinstance(divisor, Hidden):
            return self.text == divisor.text
        return self.divisor % divisor == 0

    def known_range(self):
        return self.least, math.inf

    def split(self, divisor):
        return (self, 0) if self.divisor % divisor == 0 else (0, self)

    def __neg__(self):
        return self * -1

    def __str__(self):
        return self.text

    def _refuse(self, *other):
        raise AssertionError(f"the algebra looked at the value of {self}")

    __bool__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = _refuse


def reveal(value):
    if isinstance(value, Layout):
        return Layout(reveal(value.shape), reveal(value.stride))
    if isinstance(value, tuple):
        return tuple(map(reveal, value))
    return value.value if isinstance(value, Hidden) else value


def combine(name, symbol, a, b):
    if not isinstance(a, (int, Hidden)) or not isinstance(b, (int, Hidden)):
        return NotImplemented
    divisor = 1
    if name == "mul":
        a, b = sorted((a, b), key=str)
        divisor = math.prod(abs(getattr(x, "divisor", x)) for x in (a, b))
        if divisor == 0:
            return 0
    elif name == "floordiv" and isinstance(b, int) and a.divisor % b == 0:
        divisor = a.divisor // abs(b)
    natural = name != "sub" and all(getattr(x, "least", x) >= 0 for x in (a, b))
    value = getattr(operator, f"__{name}__")(reveal(a), reveal(b))
    return Hidden(value, f"({a}{symbol}{b})", divisor, 0 if natural else -math.inf)


SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "mod": "%"}
SYMBOLS |= {"and": "&", "xor": "^", "lshift": "<<", "rshift": ">>"}
for method, sign in SYMBOLS.items():
    setattr(Hidden, f"__{method}__", lambda a, b, n=method, s=sign: combine(n, s, a, b))
    setattr(Hidden, f"__r{method}__", lambda a, b, n=method, s=sign: combine(n, s, b, a))


def hide_some(rng, layout):
    def hide(value):
        if rng.random() < 0.7:
            return value
        divisor = rng.choice((1, max(abs(value), 1)))
        return Hidden(value, f"x{value}", divisor, 0 if value > 0 else -math.inf)

    return Layout(*(unflatten(map(hide, leaves(t)), t) for t in (layout.shape, layout.stride)))


def test_tiling_a_matrix():
    m, k, pitch = Hidden(100, "M"), Hidden(64, "K", 32), Hidden(72, "ld", least=-math.inf)
    tiles = cute.zipped_divide(Layout((m, k), (pitch, 1)), (64, 32))
    assert str(tiles) == "((64,32),(((M+63)//64),(K//32))):((ld,1),((64*ld),32))"
    again = cute.zipped_divide(Layout((m, k), (pitch, 1)), (64, 32))
    assert known_equal(tiles, again) and not is_static(tiles)


def test_evaluation_spends_no_operation_on_idle_modes():
    assert str(Layout((4, 1, 2, 8), (1, 5, 0, 16))(Hidden(9, "i"))) == "((i%4)+((i//8)*16))"


@pytest.mark.parametrize("value", [1, 2, 5])
def test_a_compact_layout_coalesces_and_inverts(value):
    layout = Layout((4, Hidden(value, "n")), (1, 4))
    assert reveal(cute.coalesce(layout)) == reveal(cute.right_inverse(layout)) == Layout(4 * value)


def test_an_unknown_divisibility_is_named():
    with pytest.raises(LayoutError, match="if M were known to be a multiple of 8"):
        cute.logical_divide(Layout((Hidden(16, "M"), 3), (3, 1)), 8)
    divided = cute.logical_divide(Layout((Hidden(16, "M", 8), 3), (3, 1)), 8)
    assert reveal(divided) == cute.logical_divide(Layout((16, 3), (3, 1)), 8)


def test_swizzles_and_coordinates():
    swizzled = cute.composition(cute.Swizzle(2, 0, 2), Layout((5, 3), (Hidden(3, "ld"), 1)))
    column = swizzled(None, Hidden(1, "j"))
    assert [reveal(column(i)) for i in range(5)] == [1, 5, 6, 8, 14]
    assert str(cute.Swizzle(2, 0, 2)(Hidden(32, "stage", 16))) == "stage"
    tiles = cute.zipped_divide(cute.make_identity_layout((Hidden(9, "M"), 1)), (4, 4))
    assert reveal(tuple(tiles(Hidden(7, "i"), (Hidden(2, "b"), 0)))) == (11, 1)


def small(size):
    return st.one_of(
        testing.injective_layouts(max_size=size, max_gap=2),
        testing.injective_layouts(max_size=size, padded=True),
        testing.layouts(max_size=size, min_stride=-4, max_stride=16),
    )


def check_divide(layout, tiler, result):
    """Modes that are not known to merge, or to have size 1, may add overhang but lose nothing."""
    if cute.size(result) == cute.size(layout):
        testing.check_logical_divide(layout, tiler, result)
    else:
        assert cute.compatible(tiler.shape, result[0].shape)
        assert set(values(result)) >= set(values(layout))


def check_product(block, tiler, result):
    """A mode that is not known to have size 1 may spread the copies, but they never overlap."""
    if 1 not in leaves(block.shape):
        testing.check_logical_product(block, tiler, result)
    else:
        assert result[0] == block and cute.compatible(tiler.shape, result[1].shape)
        assert len(set(values(result))) == len(set(values(block))) * len(set(values(tiler)))


CHECKS = {
    "composition": testing.check_composition,
    "logical_divide": check_divide,
    "logical_product": check_product,
    "max_common_layout": testing.check_max_common_layout,
    "complement": lambda layout, result: testing.check_complement(layout, None, result),
    "right_inverse": functools.partial(testing.check_right_inverse, largest=False),
    "left_inverse": testing.check_left_inverse,
    "coalesce": testing.check_coalesce,
}
BINARY = ("composition", "logical_divide", "logical_product", "max_common_layout")


@pytest.mark.parametrize("count", [60, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CHECKS)
def test_operations_obey_their_laws(name, count):
    tally = Counter()

    @seeded(count)
    @given(small(64), small(12), st.integers(0, 1 << 16))
    def obeys(a, b, seed):
        rng = random.Random(seed)
        operands = (a, b) if name in BINARY else (a,)
        for _ in range(8):  # hiding is cheaper than drawing
            hidden = hide_some(rng, a), rng.choice((b, b, hide_some(rng, b)))
            assert reveal(hidden[0](Hidden(37, "i"))) == a(37)
            try:
                result = getattr(cute, name)(*hidden[: len(operands)])
            except LayoutError:
                tally["refused"] += 1
            else:
                CHECKS[name](*operands, reveal(result))
                tally["answered"] += 1

    obeys()
    assert tally["answered"] > tally.total() // 5
