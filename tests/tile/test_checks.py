"""Mistakes that would give wrong numbers are refused or reported."""

import warnings

import numpy as np
import pytest

import cute_py as cute
from cute_py import tile
from tests.devices import normal


@tile.kernel
def dot_kernel(a, b, out, view, stop=None):
    total = tile.zeros(8, a.dtype)
    for _, left, right in tile.pipeline(tile.tiles(view(a), 8), tile.tiles(b, 8), stop=stop):
        total += left * right
    tile.store(out, total.sum())


VIEWS = {"arguments": lambda x: x, "views": lambda x: cute.select(x, (0,))}


@pytest.mark.parametrize("kind", ["arguments", "views", "static"])
def test_rows_of_unequal_length_are_refused_unless_there_is_a_stop(kind):
    def dot(first, second, **options):
        a, b, out = np.ones(first), np.ones(second), np.zeros(1)
        if kind == "static":
            a, b = (cute.make_tensor(x, cute.Layout(len(x))) for x in (a, b))
        dot_kernel.launch(a, b, out, VIEWS.get(kind, VIEWS["views"]), **options, grid=1)
        return out[0]

    assert dot(24, 20) == 20
    for first, second in [(24, 8), (8, 24)]:
        message = f"have {first // 8} and {second // 8} tiles(.|\n)*`stop=`"
        with pytest.raises(cute.CuteError, match=message) as caught:
            dot(first, second)
        assert "tile.pipeline" in caught.value.line.text
    assert (dot(24, 8, stop=9), dot(40, 40)) == (8, 40)


@pytest.mark.parametrize("in_pipeline", [False, True])
def test_offsets_in_elements_are_told_from_tile_numbers(in_pipeline):
    @tile.kernel
    def copy(x, y):
        m = cute.block_idx().x * 8
        if in_pipeline:
            for _, piece in tile.pipeline(tile.tiles(x, (8, 8), (m, None))):
                tile.store(y, piece, (m, 0))
        else:
            tile.store(y, tile.load(x, (8, 8), (m, 0)), (m, 0))

    with pytest.raises(cute.OutOfBoundsError, match="counts tiles, not elements"):
        copy.launch(normal((16, 8)), normal((16, 8)), grid=2)


@cute.jit
def adds_a_product(acc, t):
    acc += (t @ t) * 2


@cute.jit
def adds_a_tile(acc, t):
    acc += t


@cute.jit
def drops_a_product_in_a_loop(acc, t):
    for _ in cute.range(2):
        tile.dot(t, t, acc)


@cute.jit
def leaves_the_last_update_unused(acc, t):
    for _ in range(2):
        acc += (t @ t).to(t.dtype) @ t
        t += 1
    return acc


@tile.kernel
def step_kernel(x, y, step):
    acc = tile.zeros((16, 16))
    result = step(acc, tile.load(x, (16, 16)))
    tile.store(y, acc if result is None else result)


def warned_lines(step):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step_kernel.choices(normal((16, 16), "f16"), normal((16, 16)), step)
    assert all("never used" in str(x.message) and x.filename == __file__ for x in caught)
    return [x.lineno - step.__wrapped__.__code__.co_firstlineno for x in caught]


def test_a_dropped_result_is_reported_once_at_its_line():
    assert warned_lines(adds_a_product) == warned_lines(adds_a_tile) == [2]
    assert warned_lines(drops_a_product_in_a_loop) == [3]
    assert warned_lines(leaves_the_last_update_unused) == []


@pytest.mark.parametrize("instruction", ["cp.async", "tma"])
def test_a_race_with_a_pipelines_load_has_the_authors_line(instruction):
    @tile.kernel
    def copy(x, y):
        for _, piece in tile.pipeline(tile.tiles(x, 128), instruction=instruction):
            tile.store(y, piece)

    x = normal(256)
    with pytest.raises(cute.RaceError) as caught:
        copy.launch(x, x, grid=2, block=128)
    assert "tile.pipeline" in str(caught.value)
