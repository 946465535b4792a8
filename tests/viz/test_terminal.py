"""Pictures as text fit a terminal, and speak only of what it shows."""

import re

import numpy as np
import pytest

import cute_py as cute
from cute_py.viz import draw
from tests.viz.gallery import figures, profiled_run


def test_every_kind_fits_the_page_and_names_no_colour():
    for name, figure in figures().items():
        text = str(figure)
        assert not re.search("colour|dashed|shaded|blue|orange|marked|bars", text), name
        assert name == "profile" or max(map(len, text.splitlines())) <= 100, name


@pytest.mark.parametrize("columns", [24, 50, 128])
def test_a_wide_grid_loses_nothing(columns):
    layout = cute.Layout((3, columns), (1000, 1))
    rows = {}
    for row, entries in re.findall(r"(?m)^(\d) │(.*)│$", str(draw(layout))):
        rows.setdefault(int(row), []).extend(map(int, entries.split()))
    assert rows == {i: [layout(i, j) for j in range(columns)] for i in range(3)}


def test_overhang_is_marked():
    tile = cute.local_tile(cute.make_identity_tensor((3, 3)), (2, 2), (1, 1))
    assert re.findall(r"!\(.*?\)", str(draw(tile))) == ["!(2,3)", "!(3,2)", "!(3,3)"]


# fmt: off
@cute.kernel
def double(x):
    x[0] = x[0] * 2
UNRELATED = 1
# fmt: on


def test_a_profile_shows_only_its_functions():
    with cute.simulation(profile=True) as run:
        double.launch(np.ones(1, np.float32), grid=1, block=1)
    assert "def double" in str(draw(run)) and "UNRELATED" not in str(draw(run))
    assert "cute.sync_threads()" in str(draw(profiled_run()))
