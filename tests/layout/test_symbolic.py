"""With SymPy symbols the algebra refuses, or is right for every value of them."""

import collections
import math
import pickle
import random
import re
import subprocess
import sys

import numpy as np
import pytest
import sympy

import cute_py as cute
from cute_py import ComposedLayout, E, Layout, Swizzle, testing
from cute_py.errors import LayoutError
from cute_py.layout import (
    DynamicInt,
    is_static,
    known_at_most,
    known_equal,
    known_multiple,
    leaves,
    quotient,
    unflatten,
)

M, N, BM, BN, i, j, m, ld = sympy.symbols("M N BM BN i j m ld")
ROWS = Layout((M, N), (N, 1))
DECLARATIONS = [{}, {"positive": True, "integer": True}, {"integer": True}]


def at(value, numbers):
    """Substitute by SymPy's own means, which share nothing with `Layout.subs`."""
    if isinstance(value, Layout):
        return Layout(at(value.shape, numbers), at(value.stride, numbers))
    if isinstance(value, tuple):
        return tuple(at(part, numbers) for part in value)
    return int(sympy.S(value).xreplace({x: sympy.S(n) for x, n in numbers.items()}))


@pytest.mark.parametrize("declared", DECLARATIONS)
def test_tiling_a_matrix(declared):
    rows, columns = sympy.symbols("M N", **declared)
    matrix = Layout((rows, columns), (columns, 1))
    tiles = cute.zipped_divide(matrix, (128, 64))
    assert str(tiles) == "((128,64),(ceiling(M/128),ceiling(N/64))):((N,1),(128*N,64))"
    assert matrix.shape == (rows, columns) and matrix(i, j) == columns * i + j
    assert matrix(i) == columns * (i % rows) + i // rows
    assert cute.cosize(matrix) == cute.size(matrix) == rows * columns
    numeric = tiles.subs(M=256, N=100)
    assert numeric == cute.zipped_divide(Layout((256, 100), (100, 1)), (128, 64))
    assert {type(x) for x in leaves((numeric.shape, numeric.stride))} == {int}
    assert tiles.subs(rows, 128 * m).shape[1][0] == m


def test_symbolic_tiles_and_coordinates():
    tiles = cute.zipped_divide(ROWS, (BM, BN))
    assert str(tiles) == "((BM,BN),(ceiling(M/BM),ceiling(N/BN))):((N,1),(BM*N,BN))"
    origins = cute.zipped_divide(cute.make_identity_layout((M, N)), (BM + 1, 64))
    assert origins((i, j), (2, m)) == (2 * BM + 2 + i, 64 * m + j)
    assert cute.slice_and_offset((i, None), ROWS) == (Layout((N,), (1,)), N * i)
    assert cute.crd2idx((i, j), (M, N)) == i + M * j
    assert cute.idx2crd(i, (M, N), (N, 1)) == (i // N % M, i % N)
    assert cute.shape_div((M * N + M, 8 * m), (N + 1, 4)) == (M, 2 * m)
    assert cute.max_common_vector(ROWS, Layout((M, N), (ld, 1))) == N
    assert cute.right_inverse(Layout((M, N), (N + m, 1))) == Layout(N, M)


def test_an_index_that_may_be_zero_or_is_backward():
    layout = Layout((2, 3), (7, 1))
    assert at(layout(1 - i), {i: 0}) == layout(1)
    assert [at(layout(-i), {i: n}) for n in range(6)] == [layout(-n) for n in range(6)]


def test_numbers_become_python_ints():
    layout = Layout((sympy.Integer(4), M / M, (128 * m) % 128), (M - M, 1, (M + 1) * 2 - 2 * M))
    assert repr(layout) == "Layout((4, 1, 0), (0, 1, 2))" and is_static(layout)
    assert type(ROWS(0, 0)) is int and type((sympy.Integer(2) * E(0)).scale) is int


@pytest.mark.parametrize(
    "extent",
    [
        *(1.0 * M, M / 2, M / N, sympy.Rational(1, 2), sympy.Float(2), sympy.sqrt(M), sympy.oo),
        *(sympy.nan, sympy.pi, -M, sympy.Integer(-1), M < 4, 2 ** (M - 2), sympy.sin(M)),
        *(sympy.Symbol("x", integer=False), sympy.Symbol("x", negative=True)),
    ],
    ids=str,
)
def test_what_is_no_extent(extent):
    with pytest.raises(LayoutError):
        Layout((4, extent))


def test_the_ways_to_call_subs():
    for args in [({M: 4, N: 8},), ([(M, 4), ("N", np.int32(8))],), ([(M, N), (N, 8)],)]:
        assert ROWS.subs(*args).stride == (8, 1)
    assert ROWS.subs(M, 4).subs("N", 8) == ROWS.subs(M=4, N=8, K=3) == Layout((4, 8), (8, 1))
    assert ROWS.subs({M: N, N: M}, simultaneous=True) == Layout((N, M), (M, 1))
    assert ROWS.subs(sympy.Symbol("M", positive=True), 4).shape == (4, N)
    assert Layout(2 * M * N).subs(M * N, 12) == Layout(24)
    for args in [(M,), (4, 4), (M, 1, 2), ("M",), ([M, 4],)]:
        with pytest.raises(LayoutError, match="subs"):
            ROWS.subs(*args)


@pytest.mark.parametrize("value", [0, -1, 1.5, 2.0, True, "4", None, N / 2, N - 1])
@pytest.mark.parametrize("declared", DECLARATIONS)
def test_subs_keeps_to_what_a_symbol_was_taken_to_be(declared, value):
    with pytest.raises(LayoutError, match="M"):
        Layout(sympy.Symbol("M", **declared)).subs(M=value)


def test_declared_symbols():
    even, empty = sympy.Symbol("e", even=True), sympy.Symbol("n", nonnegative=True)
    assert cute.shape_div(even, 2) == even / 2
    with pytest.raises(LayoutError, match="e is even"):
        Layout(even / 2).subs(e=3)
    assert at(cute.cosize(Layout((empty, 4), (1, 8))), {empty: 0}) == 0
    for operation in (cute.filter, cute.complement, cute.left_inverse):
        with pytest.raises(LayoutError, match="whether n is 0"):
            operation(Layout(4, empty))
    for operation in (cute.filter, cute.right_inverse):
        with pytest.raises(LayoutError, match="whether n is 0"):
            operation(Layout((empty, 4), (0, 1)))
    backward = sympy.Symbol("s", negative=True)
    assert cute.cosize(Layout(4, backward)) == 1 - 3 * backward
    with pytest.raises(LayoutError, match="by 0"):
        cute.logical_divide(Layout(M), empty).subs(n=0)
    with pytest.raises(LayoutError, match="negative extent"):
        Layout(M - N).subs(M=1, N=2)


@pytest.mark.parametrize(
    ("operation", "layout"),
    [
        (lambda x: cute.logical_divide(x, 128), ROWS),
        (lambda x: cute.composition(x, Layout(4, 2)), ROWS),
        (lambda x: cute.composition(Layout((4, 8), (1, 10)), x), Layout(M)),
        (lambda x: cute.composition(Layout((4, 8), (1, 10)), x), Layout(2, M)),
        (lambda x: cute.logical_divide(Layout((6, 4), (4, 1)), x), Layout(BM)),
        (lambda x: cute.logical_product(x, 3), Layout(4, M)),
        (lambda x: cute.tile_to_shape(Layout((8, 64)), x.shape), Layout((M, 64))),
        (lambda x: cute.upcast(x, 4), ROWS),
        (lambda x: cute.shape_div(x.shape, 4), Layout(M)),
        (lambda x: cute.idx2crd(i, x.shape, x.stride), Layout((M, N), (ld, 1))),
        (cute.complement, Layout((BM, BN), (1, M))),
        (cute.complement, Layout((4, 4), (M, N))),
        (cute.left_inverse, Layout((M, N), (ld, 1))),
    ],
)
def test_following_the_advice_settles_a_refusal(operation, layout):
    with pytest.raises(LayoutError, match="It would be settled if") as refusal:
        operation(layout)
    name, formula = re.search(r"\.subs\((\w+), (.*?)\)", str(refusal.value)).groups()
    factors = [int(x) if x.isdigit() else sympy.Symbol(x) for x in formula.split("*")]
    assert operation(layout.subs(name, math.prod(factors))) is not None


def test_holes_that_depend_on_an_extent_of_one_are_refused():
    with pytest.raises(LayoutError, match="whether M is 1"):
        cute.logical_product(Layout((3, M), (1, 4)), 4)
    copies = cute.logical_product(Layout((3, M + 1), (1, 4)), 4)
    assert copies.subs(M=1) == cute.logical_product(Layout((3, 2), (1, 4)), 4)


def test_a_right_inverse_that_depends_on_values_is_refused():
    with pytest.raises(LayoutError, match=r"(?s)only if ld equals N.*N \+ pad"):
        cute.right_inverse(Layout((M, N), (ld, 1)))


@pytest.mark.parametrize("swizzle", [Swizzle(2, 0, 2), Swizzle(2, 1, -2), Swizzle(0, 1, 1)])
def test_swizzled_layouts(swizzle):
    swizzled = cute.composition(swizzle, Layout((M, 5), (ld, 1)))
    formula, nested, row = swizzled(i, j), swizzled(i), swizzled(i, None)
    for pitch in (1, 5, 16):
        numeric = cute.composition(swizzle, Layout((3, 5), (pitch, 1)))
        assert swizzled.subs(M=3, ld=pitch) == numeric
        assert at(cute.cosize(swizzled), {M: 3, ld: pitch}) >= cute.cosize(numeric)
        for index in range(15):
            assert at(nested, {M: 3, ld: pitch, i: index}) == numeric(index)
            assert at(formula, {ld: pitch, i: index % 3, j: index // 3}) == numeric(index)
        assert all(row.subs(i=n, ld=pitch) == numeric(n, None) for n in range(3))


@pytest.mark.parametrize(
    "layout",
    [
        cute.zipped_divide(ROWS, (128, BN)),
        cute.zipped_divide(cute.make_identity_layout((M, N)), (BM + 1, 64)),
        Layout(((M + 127) // 128, 2 * (M % 4), M // (BM * BN)), (-(M // 2), M**2, -(-N // BN))),
        ComposedLayout(Swizzle(3, 3, 3), 64 * ((i + 1) // 2), Layout((M,))),
    ],
    ids=str,
)
def test_round_trips(layout):
    names = {**{name: getattr(cute, name) for name in cute.__all__}, "i": i}
    names |= {"M": M, "N": N, "BM": BM, "BN": BN}
    copies = eval(repr(layout), names), pickle.loads(pickle.dumps(layout))
    assert {layout, *copies, Layout.parse(str(layout))} == {layout}


def test_equality_is_by_value():
    assert len({Layout(M * (N + 1)), Layout(M * N + M), Layout(M * N)}) == 2
    assert Layout(sympy.ceiling(M / 4)) == Layout((M + 3) // 4) != Layout(M // 4)


def test_symbols_meet_neither_run_time_values_nor_arrays():
    class Unknown(DynamicInt):
        def known_range(self):
            return 0, 9

    traced = Unknown()
    for mix in (
        lambda: Layout((M, traced), (1, 4)),
        lambda: Layout((M, traced)),
        lambda: ComposedLayout(Swizzle(1, 0, 1), traced, ROWS),
        lambda: ROWS(traced, 0),
        lambda: ROWS.subs(M=traced),
        lambda: cute.zipped_divide(ROWS, (traced, 4)),
        lambda: M * traced,
    ):
        with pytest.raises(LayoutError, match="run-time value"):
            mix()
    with pytest.raises(LayoutError, match="needs numbers"):
        ROWS(np.arange(4))


def test_numbers_do_not_import_sympy():
    script = (
        "import sys, cute_py as cute\n"
        "cute.cosize(cute.zipped_divide(cute.Layout([8, 8]), (4, 2)))\n"
        "sys.exit('sympy' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


UNKNOWNS = (M, sympy.Symbol("P", positive=True, integer=True), m)


def remainder(a, b):
    return a % b if is_static((a, b)) else cute.idx2crd(a, b, 1)


def random_formula(rng, depth):
    """Return an expression, and a Python function of the unknowns' values that computes it."""
    if not depth:
        leaf = rng.choice((*UNKNOWNS, *UNKNOWNS, 1, 2, 3, 4, 8))
        return leaf, lambda numbers: numbers.get(leaf, leaf)
    (a, f), (b, g) = (random_formula(rng, rng.randrange(depth)) for _ in "ab")
    operations = [lambda x, y: x + y, lambda x, y: x - y, lambda x, y: x * y]
    if known_at_most(1, b):
        operations += [cute.ceil_div, remainder, quotient]
    operation = rng.choice(operations)
    return operation(a, b), lambda numbers: operation(f(numbers), g(numbers))


def check_formulas(seed, count):
    rng = random.Random(seed)
    for _ in range(count):
        (a, f), (b, g) = random_formula(rng, 3), random_formula(rng, 2)
        multiple = known_multiple(a, b)
        equal = known_equal(a, b)
        layout, names = Layout(2, a), {"Layout": Layout, **{x.name: x for x in UNKNOWNS}}
        assert eval(repr(layout), names) == pickle.loads(pickle.dumps(layout)) == layout
        for _ in range(4):
            numbers = {x: rng.choice((1, 1, 2, 3, 8, 13)) for x in UNKNOWNS}
            x, y = f(numbers), g(numbers)
            assert at(a, numbers) == layout.subs(numbers).stride == x, (a, numbers)
            assert not (known_at_most(x + 1, a) or known_at_most(a, x - 1)), (a, numbers)
            assert x == y or not equal, (a, b, numbers)
            assert not multiple or (x % y if y else x) == 0, (a, b, numbers)


def random_layout(rng, symbolic):
    def entry(choices):
        number, unknown = rng.choice(choices), rng.choice(UNKNOWNS)
        forms = (unknown, unknown, number * unknown, number * unknown, unknown + abs(number))
        return rng.choice(forms) if rng.random() < symbolic else number

    profile = rng.choice((0, 0, (0, 0), (0, 0), (0, (0, 0))))
    extents = [entry((1, 2, 2, 3, 4, 4)) for _ in leaves(profile)]
    strides = [entry((-2, 0, 1, 1, 2, 3, 4, 8)) for _ in extents]
    if rng.random() < 0.7:  # modes that nest, as most operations need
        span = 1
        for position in rng.sample(range(len(extents)), len(extents)):
            strides[position] = span * (entry((2, 4)) if rng.random() < 0.25 else 1)
            span = strides[position] * extents[position]
    return Layout(unflatten(extents, profile), unflatten(strides, profile))


def random_tiler(rng, layout):
    if rng.random() < 0.6:
        return random_layout(rng, rng.choice((0, 0.4)))
    return tuple(rng.choice((1, 2, 4, *UNKNOWNS, 2 * m)) for _ in layout)


def random_operands(name, rng):
    layout = random_layout(rng, 0.45)
    if name.startswith(("blocked", "raked", "max_common")):
        return layout, random_layout(rng, 0.4)
    if name.endswith(("composition", "divide", "product")):
        return layout, random_tiler(rng, layout)
    if name == "tile_to_shape":
        return layout, tuple(cute.size(mode) * rng.choice((1, 2, M)) for mode in layout), None
    if name == "complement":
        return layout, rng.choice((None, 24, M, 8 * M * m))
    return (layout, rng.choice((2, 4))) if name.endswith("cast") else (layout,)


OPERATIONS = [
    *("composition", "logical_divide", "zipped_divide", "complement", "coalesce", "filter"),
    *("logical_product", "blocked_product", "raked_product", "tile_to_shape", "upcast"),
    *("downcast", "right_inverse", "left_inverse", "max_common_layout"),
]


def halves(zipped, mode):
    return cute.make_layout(zipped[0][mode], zipped[1][mode])


def check_law(name, operands, numeric, answer, numbers):
    tile = operands[-1]
    if "divide" in name and type(tile) is tuple:
        for mode, entry in enumerate(tile):
            pair = answer[mode] if name == "logical_divide" else halves(answer, mode)
            parts = (operands[0][mode], Layout(entry)), (numeric[0][mode], Layout(numeric[1][mode]))
            check_law("logical_divide", *parts, pair, numbers)
        return
    if "divide" in name:
        pairs = zip(leaves(tile.shape), leaves(numeric[1].shape), strict=True)
        shrunk = any(value == 1 != extent for extent, value in pairs)
        apart = at(cute.coalesce(operands[0]).shape, numbers)
        merged = cute.rank(cute.coalesce(numeric[0])) < sum(x > 1 for x in leaves(apart))
        if shrunk or merged or leaves(operands[0].shape)[-1] == 1:
            # Where modes merge or have one element, the overhang may be longer or elsewhere.
            (layout, tile), reached = numeric, set(map(answer, range(cute.size(answer))))
            assert reached.issuperset(map(layout, range(cute.size(layout))))
            inside = [x for x in range(cute.size(tile)) if tile(x) < cute.size(layout)]
            assert [answer(x, 0) for x in inside] == [layout(tile(x)) for x in inside]
            return
    getattr(testing, f"check_{name}")(*numeric, answer)


def check_operation(name, seed, count):
    rng, seen = random.Random(f"{name}{seed}"), collections.Counter()
    for _ in range(count):
        operands = random_operands(name, rng)
        try:
            result = getattr(cute, name)(*operands)
        except LayoutError:
            continue
        for choices in ((1,), (1, 2), (2, 3, 4), (1, 2, 3, 4, 6)):
            numbers = {x: rng.choice(choices) for x in UNKNOWNS}
            numeric = [None if x is None else at(x, numbers) for x in operands]
            answer = result.subs(numbers)
            assert answer == at(result, numbers)
            spans = [cute.cosize(x) + cute.size(x) for x in (numeric[0], answer)]
            if max(spans) <= 2000:
                check_law(name, operands, numeric, answer, numbers)
                seen[is_static(operands)] += 1
    assert seen[False] > count / 4


def check_evaluation(seed, count):
    rng = random.Random(seed)
    for _ in range(count):
        layout = random_layout(rng, 0.5)
        formula, coord, span = layout(i), cute.idx2crd(i, layout.shape), cute.cosize(layout)
        for choices in ((1,), (1, 2, 3), (2, 3, 5)):
            numbers = {x: rng.choice(choices) for x in UNKNOWNS}
            numeric = at(layout, numbers)
            assert at(span, numbers) == cute.cosize(numeric)
            for index in (0, rng.randrange(cute.size(numeric)), cute.size(numeric) + 1):
                assert at(formula, numbers | {i: index}) == numeric(index)
                assert at(layout(index), numbers) == numeric(index)
                assert at(coord, numbers | {i: index}) == cute.idx2crd(index, numeric.shape)


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_obey_their_laws(name):
    check_operation(name, 0, 60)


def test_formulas_and_evaluation():
    check_formulas(0, 150)
    check_evaluation(0, 40)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_obey_their_laws_at_length(name):
    check_operation(name, 1, 1000)


@pytest.mark.slow
def test_formulas_and_evaluation_at_length():
    check_formulas(1, 3000)
    check_evaluation(1, 500)


def test_keywords_are_substituted_at_once():
    assert Layout((M, N), (N, 1)).subs(M=N, N=M) == Layout((N, M), (M, 1))
