"""An author sees the library's choices, overrides them, and is told of mistakes."""

import numpy as np
import pytest

import cute_py as cute
from cute_py import tile
from tests.devices import normal

BY_ROWS = cute.make_layout_tv(cute.Layout((4, 32), cute.RowMajor), cute.Layout((1, 1)))
BY_COLUMNS = cute.make_layout_tv(cute.Layout((32, 4)), cute.Layout((1, 1)))


@tile.kernel
def body_kernel(x, y, n, body):
    body(x, y, n)


def launch(body, **options):
    x, y = normal((64, 64), "f16"), np.zeros((64, 64), np.float16)
    body_kernel.launch(x, y, 2, body, grid=1, **options)
    return x, y, body_kernel.choices(x, y, 2, body, **options)


def square(x):
    return tile.load(x, (64, 64))


def test_a_demanded_layout_reaches_the_load_and_the_block():
    x, y, choices = launch(
        lambda x, y, _: tile.store(y, (-square(x)).to_layout(BY_ROWS, free=True))
    )
    assert (y == -x).all() and choices.threads == 128
    assert (choices[0].operation, choices[0].detail) == ("load", "2-byte accesses, masked")
    assert "conversion" not in [c.operation for c in choices]
    index = cute.make_identity_tensor((64, 64))
    assert list(choices[0].layout.partition(index, thread=33))[:3] == [(1, 1), (1, 33), (5, 1)]


def test_a_conversion_is_reported_at_its_line_or_refused():
    def body(free):
        return lambda x, y, _: tile.store(
            y,
            tile.load(x, (64, 64), layout=BY_ROWS).to_layout(BY_COLUMNS, free=free),
            layout=BY_COLUMNS,
        )

    x, y, choices = launch(body(False))
    (conversion,) = (choice for choice in choices if choice.operation == "conversion")
    assert (y == x).all() and "to_layout" in conversion.line.text
    assert f"conversion: {conversion.detail}" in str(choices)
    with pytest.raises(cute.TraceError, match="not free"):
        launch(body(True))


def test_a_layout_shows_itself_in_a_notebook_and_checks_its_arguments():
    layout = tile.TileLayout.of((5, 32), BY_ROWS, 128)
    assert layout._repr_mimebundle_() == cute.viz.draw(((8, 32), layout.tv))._repr_mimebundle_()
    with pytest.raises(cute.LayoutError, match="power of two"):
        tile.TileLayout.of((5, 32), BY_ROWS, 160)


def test_choices_and_layouts_can_be_drawn():
    *_, choices = launch(lambda x, y, _: tile.store(y, tile.load(x, (8, 16)).T), block=32)
    assert "store" in cute.viz.draw(choices).svg and "T31" in cute.viz.draw(choices[0].layout).svg


@pytest.mark.parametrize("layout", [cute.Layout((64, 64), (72, 1)), cute.Layout((64, 64))])
def test_a_shared_layout_of_the_authors(layout):
    @cute.jit
    def body(x, y, _):
        for _, piece in tile.pipeline(tile.tiles(x, (64, 64), (0, None), layout=layout)):
            assert piece.layout.stride == layout.stride
            tile.store(y, (piece + 1).to_shared(layout))

    x, y, _ = launch(body)
    assert (y == x + 1).all()


@pytest.mark.parametrize(
    ("instruction", "detail"), [(None, "TMA"), ("tma", "TMA"), ("cp.async", "16-byte cp.async")]
)
def test_a_pipeline_fetches_a_view_as_it_is_asked_to(instruction, detail):
    @cute.jit
    def loop(x, y, _):
        rows = tile.tiles(cute.select(x, (1, 0)), (64, 64), (0, None))
        for _, piece in tile.pipeline(rows, instruction=instruction):
            tile.store(y, piece)

    x, y, choices = launch(loop)
    assert (y == x.T).all() and choices[0].detail.startswith(detail)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"arch": "sm_80"}, "`x`: it needs sm_90 or later, not sm_80"),
        ({"step": 2}, "`y`: none of its axes is known to be contiguous"),
        ({"writes": True}, "`y`: the kernel also writes it"),
        ({"width": 67}, "`y`: .*16 bytes"),
    ],
)
def test_each_obstacle_to_tma_is_named_with_its_tensor_and_line(change, message):
    @tile.kernel
    def fetch(x, y, out):
        rows = (tile.tiles(t, (8, 64), (None, 0)) for t in (x, y))
        for _, a, b in tile.pipeline(*rows, instruction="tma"):
            tile.store(out, a + b)
        if "writes" in change:
            tile.store(y, tile.zeros((8, 8)))

    x, y = normal((8, 64), "f16"), normal((8, change.get("width", 64)), "f16")
    with (
        cute.target(change.get("arch", "sm_90a")),
        pytest.raises(cute.CuteError, match=f"TMA cannot fetch {message}") as caught,
    ):
        fetch.launch(x, y[:, :: change.get("step", 1)], normal((8, 64)), grid=1)
    assert "tile.pipeline" in caught.value.line.text


def test_the_choices_and_a_refusal_say_why_a_load_has_no_producer():
    @tile.kernel
    def kernel(x, table, out):
        acc = tile.zeros((64, 64))
        for k in cute.range(4):
            t = tile.load(x, (64, 64), (tile.load(table, 2, k).sum(), 0))
            acc += t @ t
        tile.store(out, acc)

    for width, cause in (67, "`x` has no tensor map"), (64, "its place depends on a tile"):
        arguments = normal((512, width), "f16"), np.zeros(8, np.int32), normal((64, 64))
        assert cause in str(kernel.choices(*arguments))
        with pytest.raises(cute.TraceError, match=rf"test_choices.py:\d+: .*{cause}"):
            kernel.choices(*arguments, producer=True)


def test_a_changed_closure_is_traced_again():
    scale = {"by": 2}

    @tile.kernel
    def scaled(x):
        tile.store(x, tile.load(x, 4, cute.block_idx().x) * scale["by"], cute.block_idx().x)

    x = np.ones(8)
    scaled.launch(x, grid=(1, 1))
    scale["by"] = 3
    scaled.launch(x, grid=[2])
    assert x.tolist() == [6] * 4 + [3] * 4


def test_another_grid_is_not_traced_again(capsys):
    @tile.kernel
    def loud(x):
        print("traced")

    loud.launch(np.ones(8), grid=(1, 1))
    assert capsys.readouterr().out
    loud.launch(np.ones(8), grid=(2, 3))
    assert not capsys.readouterr().out


@cute.jit
def changes_type(x, y, n):
    total = square(x)
    for _ in cute.range(n):
        total += total @ total


@cute.jit
def changes_shape(x, y, n):
    total = square(x)
    for _ in cute.range(n):
        total = total[1:]


@cute.jit
def returns_from_a_pipeline(x, y, n):
    for k, _ in tile.pipeline(tile.tiles(x, (8, 8), (0, None))):
        if k == n:
            return


@cute.jit
def branches_on_a_tile(x, y, n):
    if square(x) > 0:
        pass


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x, y, n: tile.load(x, (n, 8)), "annotate it with cute.Constexpr"),
        (lambda x, y, n: tile.load(x, 8), "an entry for every mode"),
        (lambda x, y, n: tile.load(x, (1024, 1024)), "at most 131072"),
        (lambda x, y, n: tile.load(x, 8, (tile.arange(4), 0)), "use tile.gather"),
        (lambda x, y, n: tile.store(square(x), y), "tensor comes first"),
        (lambda x, y, n: tile.store(y, x), "Read a tensor with `tile.load"),
        (lambda x, y, n: tile.store(y, square(x), atomic="sum"), "one of 'add'"),
        (lambda x, y, n: square(x) + x, "Read a tensor with `tile.load"),
        (lambda x, y, n: x + square(x), "tile"),
        (lambda x, y, n: square(x) + tile.arange(5), "do not broadcast"),
        (lambda x, y, n: square(x).sum(2), "distinct axes"),
        (lambda x, y, n: square(x) @ tile.load(x, (32, 64)), r"\(M, K\) and \(K, N\)"),
        (lambda x, y, n: square(x) @ square(x).to("f32"), "float16 by float32"),
        (lambda x, y, n: tile.dot(square(x), square(x), square(x)), "adds to a Tile.float32"),
        (lambda x, y, n: tile.dot(square(x), square(x), warps=(3, 1)), "powers of two"),
        (lambda x, y, n: tile.store(y, tile.dot(*[square(x)] * 2, warps=(8, 1))), "cannot multi"),
        (lambda x, y, n: tile.gather(x, (square(x), 0)), "tiles of integers"),
        (lambda x, y, n: tile.store(y, square(x), layout=cute.Layout((32, 3))), "no layout of a"),
        (lambda x, y, n: tile.pipeline(square(x)), "tile.tiles"),
        (lambda x, y, n: tile.load(x, (8, 8), mask=square(x) > 0), "larger than the tile"),
        (lambda x, y, n: tile.load(x, (8, 8), mask=x), "needs a tile or a number"),
        (lambda x, y, n: tile.load(x[n], 64), r"its row is `x\[r, None\]`"),
        (lambda x, y, n: tile.load(x + tile.arange(8), 8), r"tile.load\(x, shape.*no pointer"),
        (lambda x, y, n: x[tile.arange(8), 0], "use tile.gather"),
        (lambda x, y, n: tile.load(x, (n, 0), (8, 8)), "shape comes before the coordinate"),
        (lambda x, y, n: tile.tiles(x, (0, None), (8, 8)), "shape comes before the coordinate"),
        (lambda x, y, n: tile.store(y, (0, 0), square(x)), r"tile.store\(y, value, coord\)"),
        (lambda x, y, n: square(x).reshape(3, -1), "Keep its 4096 elements"),
        (lambda x, y, n: square(x).reshape(-1, -1), "One extent may be -1"),
        (lambda x, y, n: square(x).reshape(64, 32), "cannot be reshaped"),
        (lambda x, y, n: square(x).reshape(n, -1), "annotate it with cute.Constexpr"),
        (lambda x, y, n: tile.split(tile.arange(2)), "two axes or more"),
        (lambda x, y, n: tile.split(square(x), axis=2), "2 is not the number of an axis"),
        (lambda x, y, n: tile.join(square(x), square(x).to("f32")), "one shape and type"),
        (lambda x, y, n: tile.join([square(x)] * 2), "Pass each as an argument"),
        (lambda x, y, n: tile.join(), "one shape and type"),
        (lambda x, y, n: tile.gather(x, (0, 0), other=1), "Use `fill=`"),
        (lambda x, y, n: tile.load(x, tile.arange(8)), "use tile.gather"),
        (lambda x, y, n: square(x).sum(1, keep_dims=True), "`sum` takes(.|\n)*Use `keepdims=`"),
        (lambda x, y, n: square(x).argmax((0, 1)), r"\(0, 1\) is not the number of an axis"),
        (lambda x, y, n: tile.arange(n, 8), r"start \+ tile.arange"),
        (lambda x, y, n: tile.arange(8, 8), "`start` below `stop`"),
        (lambda x, y, n: tile.zeros_like(x), "needs a tile"),
        (lambda x, y, n: cute.Var(square(x) @ square(x)), "not a Tile"),
        (lambda x, y, n: square(x)[64], "outside a tile's axis of 64"),
        (lambda x, y, n: square(x)[0, 0, 0], "too many entries"),
        (lambda x, y, n: square(x)[n : n + 4], r"`t\[start \+ tile.arange"),
        (lambda x, y, n: square(x)[5:5], "has no elements"),
        (lambda x, y, n: square(x)[square(x) > 0], "use tile.where"),
        (lambda x, y, n: tile.gather(square(x), 0), "tile.take_along_axis"),
        (lambda x, y, n: tile.take_along_axis(square(x), tile.arange(4)), "with 2 axes"),
        (lambda x, y, n: tile.concatenate(square(x), square(x)), "a list of tiles"),
        (lambda x, y, n: tile.concatenate([square(x), square(x)[0]]), "more than axis 0"),
        (lambda x, y, n: tile.sort(square(x), axis=None), "None is not the number of an axis"),
        (lambda x, y, n: tile.sort(square(x), reverse=True), "`descending=`"),
        (lambda x, y, n: tile.topk(square(x), n), "annotate it with cute.Constexpr"),
        (lambda x, y, n: tile.scan(square(x), 0, max), "a function, and then tiles"),
        (lambda x, y, n: tile.scan(lambda a, b, c, d: 0, square(x)), "two arguments"),
        (lambda x, y, n: tile.reduce(lambda a, b: a / b, tile.arange(4)), "returns float32"),
        (lambda x, y, n: tile.histogram(square(x), 4), "a tile of integers"),
        (lambda x, y, n: square(x).map(lambda v: [v]), "a tuple of numbers, not a list"),
        (lambda x, y, n: square(x).map(lambda v: square(x).sum()), "works on tiles"),
        (lambda x, y, n: square(x).map(cute.atomic(y, (0, 0)).add), "cannot write memory"),
        (lambda x, y, n: square(x).map(cute.warp_reduce), "other threads"),
        (lambda x, y, n: square(x).to("bf16", rounding="zero"), "cute.math.convert"),
        (lambda x, y, n: tile.load(x, (8, 8), fill=square(x)), "t.filled"),
        (lambda x, y, n: tile.load(x, (8, 8), eviction_policy=""), "`evict="),
        (lambda x, y, n: tile.store(y, square(x), order="release"), "are for an `atomic`"),
        (lambda x, y, n: tile.store(y, square(x), atomic="compare_and_swap"), "`expected=`"),
        (lambda x, y, n: tile.store(y, square(x), atomic="xor"), "no atomic xor of float16"),
        (lambda x, y, n: cute.atomic(y, (0, 0)).add(square(x).sum()), "To add it once"),
        (lambda x, y, n: tile.gather(x, (tile.arange(8), slice(None))), "For whole rows"),
        (lambda x, y, n: square(x) @ square(x)[0], "Make a vector a column"),
        (changes_shape, r"`total` cannot be carried.*\(64, 64\).*\(63, 64\)"),
        (changes_type, r"`total` cannot be carried.*float16.*float32"),
        (returns_from_a_pipeline, "`break` the loop"),
        (branches_on_a_tile, "no single truth value"),
    ],
)
def test_mistakes_are_named_at_their_line(body, message):
    with pytest.raises(cute.CuteError, match=message) as caught:
        launch(body)
    assert caught.value.line.file == __file__ and "body" not in caught.value.line.text


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x, y, n: square(x).flatten(), "use `t.reshape"),
        (lambda x, y, n: tile.cat, "use `tile.concatenate"),
        (lambda x, y, n: square(x).topk(2), r"a function: `tile.topk\(t"),
        (lambda x, y, n: tile.associative_scan, "use `tile.scan"),
        (lambda x, y, n: tile.rand, "cute.random.uniform"),
        (lambda x, y, n: square(x).exp(), "use cute.math.exp"),
        (lambda x, y, n: square(x).astype("f32"), r"use `t.to\(dtype\)`"),
        (lambda x, y, n: tile.sum(square(x)), r"a method: `t.sum\(\)`"),
        (lambda x, y, n: tile.program_id(0), "cute.block_idx"),
        (lambda x, y, n: tile.atomic_add(y, 1), "`atomic=`"),
        (lambda x, y, n: tile.float32, "use cute.float32"),
        (lambda x, y, n: tile.int1, r"use `t.to\(dtype\)`"),
        (lambda x, y, n: cute.softmax, "'softmax'; use cute.ops.softmax"),
        (lambda x, y, n: cute.atomic_add, r"use cute.atomic\(tensor, coord\).add$"),
        (lambda x, y, n: tile.unheard_of, "has no attribute 'unheard_of'$"),
        (lambda x, y, n: len(square(x)), "type 'Tile'"),
        (lambda x, y, n: square(x).max(0, 1), r"^Tile.max\(\) takes"),
    ],
)
def test_the_names_of_other_libraries_get_ours(body, message):
    with pytest.raises((AttributeError, TypeError), match=message):
        launch(body)


@pytest.mark.parametrize(
    "body",
    [
        lambda x, y, n: tile.store(y, tile.dot(square(x), square(x), warps=(8, 1))),
        lambda x, y, n: tile.store(y, tile.dot(*[tile.zeros((8, 8))] * 2, instruction="wgmma")),
        lambda x, y, n: tile.from_registers(square(x).tensor, BY_ROWS),
    ],
)
def test_an_error_only_cites_a_block_that_is_real(body):
    with pytest.raises(cute.CuteError) as caught:
        launch(body)
    assert "block of" not in caught.value.problem and "1024" not in caught.value.problem
    with pytest.raises(cute.CuteError, match="in a block of 64"):
        launch(body, block=64)


def test_mistakes_in_a_launch():
    with pytest.raises(cute.LaunchError, match="power of two"):
        launch(lambda *_: None, block=96)
    with pytest.raises(cute.LaunchError, match="needs a `grid=`"):
        body_kernel.launch(np.ones(1))
    for call in (body_kernel.launch, body_kernel.choices):
        with pytest.raises(cute.LaunchError, match=r"body_kernel\(x, y, n, body\): missing"):
            call(np.ones(1), grid=1)
    arguments = np.ones(1), np.ones(1), 1, lambda *_: None
    with pytest.raises(cute.LaunchError, match=r"kernel\(x, y, n, body\)(.|\n)*`block=128`"):
        body_kernel.launch(*arguments, grid=1, num_warps=4)
    with pytest.raises(cute.LaunchError, match="`stages=` to the launch"):
        body_kernel.launch(*arguments, grid=1, num_stages=4)
    with pytest.raises(cute.LaunchError, match="`stages` is a Python int"):
        body_kernel.launch(*arguments, grid=1, stages=0)
    for grid, kind in [(1.5, "float"), ((1, lambda: 1), "function")]:
        with pytest.raises(cute.LaunchError, match=f"one is a {kind}(.|\n)*cute.ceil_div"):
            body_kernel.launch(*arguments, grid=grid)
    with pytest.raises(cute.LaunchError, match="one is a float64"):
        cute.jit(lambda x: body_kernel.launch(x, x, 1, print, grid=x.shape[0] / 2))(np.ones(4))
    with pytest.raises(cute.TraceError, match=r"@cute\.tile\.kernel"):
        cute.kernel(lambda x: square(x)).launch(np.ones((1, 1)), grid=1, block=32)


def test_a_kernel_is_traced_once(capsys):
    @tile.kernel
    def square_in_place(x):
        print("traced")
        tile.store(x, square(x) @ square(x))

    square_in_place.launch(normal((64, 64), "f16"), grid=1)
    assert capsys.readouterr().out == "traced\n"
