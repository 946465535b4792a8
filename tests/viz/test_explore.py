"""The widget, driven through its controls' values."""

import sys

import pytest

import cute_py as cute
from cute_py import Layout, Swizzle

widgets = pytest.importorskip("ipywidgets")


def parts(widget):
    return [widget, *(part for child in getattr(widget, "children", ()) for part in parts(child))]


def control(explorer, name):
    (found,) = (part for part in parts(explorer.widget) if getattr(part, "description", "") == name)
    return found


def enter(explorer, **values):
    for name, value in values.items():
        control(explorer, name).value = value


def shown(explorer):
    return "".join(part.value for part in parts(explorer.widget) if isinstance(part, widgets.HTML))


def test_each_bit_of_the_swizzle_halves_the_conflicts():
    explorer = cute.viz.explore("(16,64):(64,1)", dtype="f16", access="ldmatrix")
    for bits, ways in enumerate([8, 4, 2, 1]):
        enter(explorer, bits=bits)
        assert explorer.conflicts.ways == ways
        assert (f"{ways}-way bank" if ways > 1 else "no bank conflicts") in shown(explorer)
        assert explorer.figure.svg in shown(explorer)
    assert explorer.layout == cute.composition(Swizzle(3, 3, 3), Layout((16, 64), (64, 1)))


@pytest.mark.parametrize(
    ("layout", "dtype", "access", "ways"),
    [
        ("(32,32):(32,1)", "f32", "columns", 32),
        ("(32,32):(33,1)", "f32", "columns", 1),
        ("(8,32):(32,1)", "f32", "columns", 8),
        ("(32,32):(32,1)", "f32", "rows", 1),
        ("(32,32):(1,32)", "f32", "rows", 32),
        ("(32,64):(64,1)", "bf16", "columns of vectors", 8),
        ("(32,64):(64,1)", "f16", "rows of vectors", 1),
        ("(16,32):(32,1)", "f32", "ldmatrix", 8),
        ("(16,128):(128,1)", "int8", "ldmatrix", 8),
        ("32:2", "f32", "rows", 2),
        ("(32,32):(32,1)", "f32", Layout(32), 32),
    ],
)
def test_patterns(layout, dtype, access, ways):
    assert cute.viz.explore(layout, dtype=dtype, access=access).conflicts.ways == ways


def test_the_button_finds_a_swizzle_or_says_why_not():
    explorer = cute.viz.explore(Layout((32, 32), (32, 1)), dtype="f32", access="columns")
    control(explorer, "Find a swizzle").click()
    assert [control(explorer, name).value for name in ("bits", "base", "shift")] == [5, 0, 5]
    assert not explorer.conflicts
    enter(explorer, access="none")
    control(explorer, "Find a swizzle").click()
    assert "Choose a dtype and an access" in shown(explorer)


@pytest.mark.parametrize("layout", ["(64,64):(64,1)", "(40,128):(128,1)"])
@pytest.mark.parametrize(
    ("tiler", "access"),
    [("(16,16)", "ldmatrix"), ("(32,8)", "columns of vectors"), ("(8,4)", "columns")],
)
def test_the_button_may_move_elements_between_tiles(layout, tiler, access):
    explorer = cute.viz.explore(layout, tiler, dtype="f16", access=access)
    assert explorer.conflicts
    control(explorer, "Find a swizzle").click()
    assert not explorer.conflicts, shown(explorer)[:300]


def test_a_tiler_narrows_the_access_to_the_first_tile():
    explorer = cute.viz.explore("(32,32):(32,1)", (4, 8), dtype="f32", access="columns")
    assert explorer.conflicts.ways == 4
    assert "((4,8),(8,4)):((32,1),(128,8))" in shown(explorer)


def test_sliders_follow_a_typed_swizzle():
    explorer = cute.viz.explore()
    enter(explorer, layout="Sw<2,9,-3> o 0 o (8,8):(8,1)")
    enter(explorer, bits=1)
    assert explorer.layout.outer == Swizzle(1, 9, -3)
    enter(explorer, layout="(8,8):(8,1)")
    assert explorer.layout == Layout((8, 8), (8, 1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layout": "<b>(4,"}, "&lt;b&gt;(4"),
        ({"layout": ""}, "the text ends"),
        ({"tiler": "(2,2,2)"}, "has 3 modes"),
        ({"bits": 5}, "overlap"),
        ({"dtype": "none"}, "Choose a dtype"),
        ({"layout": "(M,8):(8,1)"}, "needs numbers"),
        ({"layout": "(65536,65536):(65536,1)"}, "the limit is"),
    ],
)
def test_a_mistake_shows_in_place_and_keeps_the_picture(change, message):
    explorer = cute.viz.explore("(8,8):(8,1)", dtype="f32", access="rows")
    figure = explorer.figure
    before = {name: control(explorer, name).value for name in change}
    enter(explorer, **change)
    assert message in shown(explorer) and figure.svg in shown(explorer)
    assert explorer.figure is figure
    enter(explorer, **before)
    assert "role='alert'" not in shown(explorer)


def test_symbolic_layouts_show_as_formulas():
    explorer = cute.viz.explore("(M,N):(N,1)", "(4,N)")
    assert "ceiling(M/4)" in shown(explorer) and "role='alert'" not in shown(explorer)


def test_an_unknown_pattern_is_refused():
    with pytest.raises(cute.CuteError, match="Use one of 'columns'"):
        cute.viz.explore(access="diagonal")


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    with pytest.raises(cute.CuteError, match=r"cute-py\[widgets\]"):
        cute.viz.explore()
