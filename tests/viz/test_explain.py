"""The steps of an explanation lead to exactly what the algebra gives, or refuses."""

import html
import random
import re
from types import SimpleNamespace
from urllib.parse import unquote

import numpy as np
import pytest
import sympy

import cute_py as cute
from cute_py import Layout, LayoutError, Swizzle
from tests.conformance import cases
from tests.viz.reading import cells

M, N = sympy.symbols("M N", integer=True, positive=True)
FORMS = ("logical", "zipped", "tiled", "flat")
OPERATIONS = ["composition", "complement", "coalesce", "right_inverse", "left_inverse"]
OPERATIONS += [f"{form}_divide" for form in FORMS]
OPERATIONS += [f"{form}_product" for form in (*FORMS, "blocked", "raked")]
ARITHMETIC = re.compile(r"(?<![\w*/])\(?(-?\d+)\)? ([*/]) \(?(-?\d+)\)? = (-?\d+)(?![\w*@/])")


def check(name, *args):
    explanation = cute.explain(name, *args)
    text = str(explanation)
    steps = explanation.steps
    assert text.isascii()
    for a, sign, b, c in ARITHMETIC.findall(" ".join(text.split())):
        assert int(a) * int(b) == int(c) if sign == "*" else int(a) == int(b) * int(c), text
    try:
        result = getattr(cute, name)(*args)
    except LayoutError as error:
        assert (explanation.result, explanation.error.problem) == (None, error.problem)
        assert [step.failed for step in steps] == [False] * (len(steps) - 1) + [True], text
        reason = steps[-1].lines[-1].removeprefix("This fails: ").removesuffix(".")
        assert reason.rpartition(": ")[2] in error.problem, (text, error.problem)
        return explanation
    layout = getattr(result, "layout", result)
    assert explanation.error is None and not any(step.failed for step in steps), text
    assert getattr(explanation.result, "layout", explanation.result) == layout
    assert steps[-1].layout == layout, text
    for step in steps:
        if kept := re.findall(r"keep (-?\d+):(-?\d+)\.", " ".join(step.lines)):
            pairs = cute.layout.flat_modes(step.layout)
            assert kept == [(str(a), str(b)) for a, b in pairs] or "@" in text or symbolic(args)
    return explanation


def symbolic(args):
    return not cute.is_static(args)


def check_the_cases_of_cpp(every):
    chosen = [case for case in cases("algebra") if case["op"] in OPERATIONS][::every]
    refused = [check(case["op"], *case["args"]).error is not None for case in chosen]
    assert 0 < sum(refused) < len(refused)


def test_some_cases_of_cpp():
    check_the_cases_of_cpp(every=5)


@pytest.mark.slow
def test_all_cases_of_cpp():
    check_the_cases_of_cpp(every=1)


def random_layout(rng, extents, strides, depth=2):
    if depth == 0 or rng.random() < 0.4:
        return Layout(rng.choice(extents), rng.choice(strides))
    modes = [random_layout(rng, extents, strides, depth - 1) for _ in range(rng.randint(1, 3))]
    layout = cute.make_layout(*modes)
    return Layout(layout.shape, cute.RowMajor) if rng.random() < 0.3 else layout


def random_tiler(rng, extents, strides, depth=1):
    kind = rng.random()
    if depth and kind < 0.3:
        return tuple(random_tiler(rng, extents, strides, 0) for _ in range(rng.randint(1, 2)))
    if kind < 0.35:
        return None
    return rng.choice(extents) if kind < 0.5 else random_layout(rng, extents, strides, 1)


POOLS = {
    "plain": (150, [1, 2, 2, 3, 4, 4, 6, 8], [0, 1, 1, 2, 3, 4, 6, 8, 16, 24]),
    "odd": (60, [0, 1, 1, 2, 3, 4, 5], [-4, -1, 0, 1, 2, 4, 7]),
    "symbolic": (15, [1, 2, 4, M, 4 * M, N], [1, 1, 2, 4, M, 4 * M, M * N]),
    "coordinates": (20, [1, 2, 4], [cute.E(0), cute.E(1), 2 * cute.E(0), 0]),
}


def check_random_operands(name, pool, scale):
    count, *numbers = POOLS[pool]
    rng = random.Random(name + pool)
    for _ in range(count * scale):
        first = random_layout(rng, *rng.choice([numbers, numbers, POOLS["plain"][1:]]))
        if rng.random() < 0.1 and pool == "plain":
            first = cute.composition(Swizzle(2, 1, 2), first)
        if name.endswith("inverse"):
            others = []
        elif name in ("complement", "coalesce"):
            others = rng.choice([[], [24], [(4, 6)], [rng.choice(numbers[0])]])
        elif name in ("blocked_product", "raked_product"):
            others = [random_layout(rng, *numbers, 1)]
        else:
            others = [random_tiler(rng, *numbers)]
        check(name, first, *others)


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("name", OPERATIONS)
def test_random_operands(name, pool):
    check_random_operands(name, pool, 1)


@pytest.mark.slow
@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("name", OPERATIONS)
def test_many_random_operands(name, pool):
    check_random_operands(name, pool, 15)


def said(explanation):
    return " ".join(str(explanation).split())


def test_a_walk_names_what_it_skips_and_keeps():
    text = said(cute.explain(cute.composition, "(4,6,2):(100,8,2)", "4:12"))
    assert "It picks the indices 0, 12, 24, 36." in text
    assert (
        "Skip mode 4:100: a step of 12 passes over all of it, and is a step of 12 / 4 = 3" in text
    )
    assert "by 3 * 8 = 24. Only 2 of the 4 fit there: keep 2:24." in text
    assert text.endswith("Result: (2,2):(24,2)")


def test_a_complement_names_its_gaps_and_holes():
    assert "Fill the gap with 2:1" in said(cute.explain("complement", "4:2", 24))
    assert "A hole of 2 offsets stays" in said(cute.explain("complement", "(4,4):(6,1)", 51))


def numbers(pattern, text):
    return [list(map(int, found.split(", "))) for found in re.findall(pattern, text)]


def test_a_divide_quotes_the_numbers_of_its_result():
    rng = random.Random(7)
    listing = r"(\d+(?:, \d+)*)"
    uneven = 0
    for _ in range(500):
        extents = tuple(rng.randint(2, 8) for _ in range(rng.randint(2, 3)))
        layout = Layout(extents, (1, 100, 10000)[: len(extents)])
        tiler = Layout(rng.randint(2, 8), rng.randint(1, 4))
        explanation = check("logical_divide", layout, tiler)
        text = said(explanation)
        if explanation.result is None:
            assert "Tiles start" not in text
            continue
        tile, rest = ([m(i) for i in range(cute.size(m))] for m in explanation.result)
        every = {layout(i) for i in range(cute.size(layout))}
        assert every <= {a + b for a in tile for b in rest}
        assert numbers(f"the offsets {listing}", text) == [rest[:8]], text
        for indices in numbers(f"start at the indices {listing}", text):
            assert list(map(layout, indices)) == rest[:8], text
        for step in explanation.steps:
            for indices in numbers(f"picks the indices {listing}", " ".join(step.lines)):
                assert all(layout(at) == step.layout(i) for i, at in enumerate(indices)), text
        [[runs]] = numbers(r"(?:indices, it takes(?: \d+ / \d+ =)?|that makes) (\d+) run", text)
        assert runs * tiler.stride == len(rest), text
        uneven += "mode by mode" in text
    assert uneven > 20


def test_tiles_start_afresh_in_each_column():
    text = said(cute.explain("logical_divide", "(6,5):(1,10)", 4))
    assert "start at the indices 0, 4, 6, 10, 12," in text and "0, 4, 8" not in text
    refused = said(cute.explain("logical_divide", "(4,6):(1,10)", "6:1"))
    assert "Refused at step 2" in refused and "3:6" not in refused


def test_a_left_inverse_says_when_offsets_repeat():
    assert "not injective" in said(cute.explain("left_inverse", "(4,2):(1,0)"))
    assert "not injective" not in said(cute.explain("left_inverse", "(4,1):(1,0)"))


def test_a_carry_keeps_indices_and_offsets_apart():
    text = said(cute.explain("composition", "(4,4):(1,10)", "(3,3):(1,1)"))
    assert "index 4, which holds the offset 10. The walks add up to the offset 4." in text
    assert "belongs at" not in text


def test_a_refusal_ends_at_its_step():
    explanation = cute.explain("composition", "(8,(6,2)):(1,(8,100))", (4, "3:4"))
    assert explanation.steps[-1].title == "Mode 1: walk 3:4 through (6,2):(8,100)"
    assert "neither of the step 4 and the extent 6 divides the other" in said(explanation)
    assert "Refused at step 3. The left layout coalesces to" in said(explanation)


@pytest.mark.parametrize("name", OPERATIONS)
def test_tensors_and_swizzles(name):
    tensor = cute.from_dlpack(np.zeros((6, 10), np.float32))
    others = [] if name.endswith(("inverse", "complement", "coalesce")) else [Layout((2, 2))]
    check(name, tensor, *others)
    check(name, cute.zipped_divide(tensor, (4, 4)), *others)
    check(name, Swizzle(1, 0, 1), *others)
    check(name, 3.5, *others)


def test_names_in_text_are_the_symbols_of_the_other_operand():
    explanation = cute.explain("logical_divide", Layout(4 * M), tiler="M")
    assert explanation.result == Layout((M, 4), (1, M))


def test_huge_layouts_take_few_words():
    huge = cute.explain("zipped_divide", Layout((2**40, 2**40), cute.RowMajor), Layout(2**20, 2))
    assert huge.error is None and len(str(huge)) < 3500
    deep = Layout((2,) * 128, cute.RowMajor)
    assert len(check("composition", deep, Layout(2, 2**120)).steps[-1].lines) == 3


@pytest.mark.parametrize(
    ("text", "tiler"),
    [
        ("4", 4),
        ("(4)", (4,)),
        ("2, 4", (2, 4)),
        (" (_2, _4,) ;", (2, 4)),
        ("\uff08\uff12\uff0c\uff14\uff09", (2, 4)),
        ("Shape<_2,_4>{}", (2, 4)),
        ("(2,4):(1,2)", Layout((2, 4))),
        ("Layout((2, 4))", Layout((2, 4))),
        ("((2,2):(1,4), None)", (Layout((2, 2), (1, 4)), None)),
        ("[(2, 3:2), _]", ((2, Layout(3, 2)), None)),
    ],
)
def test_tilers_as_people_type_them(text, tiler):
    layout = Layout(((8, 12), 16))
    typed, meant = (cute.explain("logical_divide", layout, each) for each in (text, tiler))
    assert typed.result == cute.logical_divide(layout, tiler)
    assert str(typed) == str(meant)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("upcast", "4:1", 2), "no steps for 'upcast'"),
        ((Layout(4), 2), "Pass the operation and then"),
        (("coalesce", Layout((2,) * 129)), "the limit for explain is 128"),
        (("composition", "4:1"), "missing a required argument"),
        (("composition", "(4:1", 2), "cannot read a layout"),
        (("composition", "4:1", "(2,,2)"), "cannot read a layout"),
        (("composition", "4:1", "(2,2"), "cannot read a layout"),
        (("composition", "4:1", "(" * 5000 + "2" + ")" * 5000), "nested"),
    ],
)
def test_what_cannot_be_explained_is_refused(args, message):
    with pytest.raises(LayoutError, match=message):
        cute.explain(*args)


@pytest.mark.parametrize(
    "args",
    [
        ("composition", "(6,2):(8,2)", "(4,3):(3,1)"),
        ("composition", "(4,4):(1,10)", "(3,3):(1,1)"),
        ("zipped_divide", "Sw<1,0,1> o (6,8):(8,1)", (4, 4)),
        ("logical_divide", "(M,N):(N,1)", (4, 2)),
        ("logical_divide", cute.make_identity_layout((4, 4)), (2, 3)),
        ("blocked_product", "(2,2)", "(3,4)"),
        ("complement", "4:2", 2**40),
    ],
)
def test_a_page_has_every_line_as_text_and_pictures(tmp_path, args):
    explanation = cute.explain(*args)
    explanation.save(tmp_path / "steps.html")
    explanation.save(tmp_path / "steps.txt")
    assert (tmp_path / "steps.txt").read_text() == f"{explanation}\n"
    for page in (explanation._repr_html_(), (tmp_path / "steps.html").read_text("utf-8")):
        assert "svg" in page and "Sw<" not in page
        for step in explanation.steps:
            assert all(html.escape(line) in page for line in [step.title, *step.lines])


def test_large_pictures_are_left_out_with_a_note():
    page = cute.explain("zipped_divide", Layout((65536, 65536)), (128, 64))._repr_html_()
    assert "left out for their size" in page and len(page) < 20_000


@pytest.mark.parametrize(("name", "message"), [("a.svg", ".html or .txt"), ("no/a.txt", "cannot")])
def test_a_save_that_fails_writes_nothing(tmp_path, name, message):
    with pytest.raises(cute.CuteError, match=message):
        cute.explain("coalesce", "(2,2)").save(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_a_walk_marks_only_the_cells_that_it_picks():
    matrix = Layout((4, 6), (6, 1))
    pictured = 0
    for count in range(2, 7):
        for stride in range(1, 8):
            page = cute.explain("composition", matrix, Layout(count, stride))._repr_html_()
            for svg in map(unquote, re.findall(r'src="data:image/svg\+xml,([^"]*)"', page)):
                if f"what {count}:{stride} picks" in svg:
                    [grid] = cells(SimpleNamespace(svg=svg))
                    own = Layout.parse(re.search(r"class='heading'>([^<]*)", svg)[1])
                    picks = [matrix(i * stride) for i in range(count)]
                    assert [own(i) for i in range(count)] == picks
                    assert {int(cell.label) for cell in grid.values() if cell.color} == set(picks)
                    pictured += 1
    assert pictured > 10
    assert "only a guess" in str(cute.explain("composition", matrix, "4:3"))
