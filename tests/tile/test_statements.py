"""Another front end can build a kernel from tile statements, without `Tile` or its functions."""

import numpy as np

import cute_py as cute
from cute_py import ir
from cute_py.dsl import as_index, index_type, kernel_trace
from cute_py.runtime import BoundArguments, LaunchOptions, add_launch, trace_kernel
from cute_py.tile.compiler import compile_tiles
from cute_py.tile.ir import statements as tiles
from cute_py.tile.ir.access import Access
from cute_py.tile.ir.values import TileValue, TileVariable, coordinates
from tests.devices import run
from tests.tile.harness import integers, on_each_target

SHAPE = 64, 64
THREADS = 128


def access(tensor, shape, starts):
    """Return the elements from `starts` on, as far as the tensor has them."""
    indices = tuple(ir.build("add", *pair) for pair in zip(starts, coordinates(shape), strict=True))
    tests = (ir.build("lt", x, as_index(n)) for x, n in zip(indices, tensor.shape, strict=True))
    return Access.of(tensor, shape, indices).masked(*tests)


def least_of_product(a, b, y):
    """Return the statements of `y = abs(a @ b).min(axis=1, keepdims=True)`."""
    zero, step = (ir.Const(x, index_type()) for x in (0, SHAPE[1]))
    k = ir.Symbol("k", index_type(), ir.Facts(0, np.inf, SHAPE[1]))
    left, right = (TileValue(SHAPE, cute.float16) for _ in range(2))
    start, old, new, total, magnitudes = (TileValue(SHAPE, cute.float32) for _ in range(5))
    acc = TileVariable("acc", cute.float32, shape=SHAPE)
    mainloop = [
        tiles.Load(left, access(a, SHAPE, (zero, k))),
        tiles.Load(right, access(b, SHAPE, (k, zero))),
        tiles.ReadTile(old, acc),
        tiles.Dot(new, left, right, old),
        tiles.WriteTile(acc, new),
    ]
    sides = ir.Symbol("left", cute.float32), ir.Symbol("right", cute.float32)
    lesser = tiles.Function((ir.build("min", *sides),), parameters=sides)
    least = TileValue((SHAPE[0], 1), cute.float32)
    return [
        tiles.DeclareTile(acc),
        tiles.Map.of(start, ir.constant(0, cute.float32), None),
        tiles.WriteTile(acc, start),
        ir.For(ir.Label("mainloop"), mainloop, k, zero, as_index(a.shape[1]), step),
        tiles.ReadTile(total, acc),
        tiles.Map.of(magnitudes, ir.build("abs", total), None),
        tiles.Reduce((least,), (magnitudes,), (1,), lesser, "reduce"),
        tiles.Store(access(y, least.shape, (zero, zero)), (least,)),
    ]


@on_each_target
def test_a_kernel_that_is_built_as_data(target):
    def body(*tensors):
        for statement in least_of_product(*tensors):
            kernel_trace().record(statement)

    @cute.jit
    def launch(a, b, y):
        options = LaunchOptions(1, THREADS, None, None, None, None)
        tracer = trace_kernel(body, BoundArguments((a, b, y), tuple("aby"), (False,) * 3), options)
        choices = compile_tiles(tracer, THREADS)
        assert any("stages" in x.detail or "cp.async" in x.detail for x in choices)
        add_launch(tracer.launch, options)

    a, b, y = integers((50, 200), "f16"), integers((200, 8), "f16", 1), integers((50, 1), "f32")
    with target.chosen():
        run(target.device, launch, a, b, y)
    np.testing.assert_array_equal(y, abs(a.astype(float) @ b).min(1, keepdims=True))
