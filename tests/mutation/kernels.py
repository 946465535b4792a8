"""A small, checked run of every example and shipped kernel, in the simulator or on a GPU.

Examples are found, and run through their `main`. Shipped kernels need a case here, and
test_cases.py fails until they have one.
"""

import contextlib
import functools
import importlib
import io
import pathlib
from dataclasses import replace

import numpy as np

import cute_py as cute
from cute_py.ops.flash_attention.scheduler import AttentionConfig
from cute_py.ops.gemm import ampere, hopper, small
from cute_py.ops.gemm.hopper import HopperConfig
from cute_py.pipeline import WarpTiling
from tests.mutation import blocks, convolution, copies, normalization, sparse, tiles
from tests.ops import attentions
from tests.ops.gemm.products import tiled

ROOT = pathlib.Path(__file__).parents[2]
_PLACES = {"cpu": cute.to_host, "cuda": cute.to_device}
_NARROW = HopperConfig(64, 16, 16, warpgroups=(1, 1), stages=3)
_SQUARE = HopperConfig(128, 128, stages=3, defers_stores=False)


def cases():
    """Return, by name, functions of "cpu" or "cuda" that run kernels and check the results."""
    found = {
        f"examples/{path.stem}": functools.partial(_example, path.stem)
        for path in sorted((ROOT / "examples").glob("*.py"))
    }
    found |= {
        "ampere/packed": _packed,
        "hopper/deferred": _hopper(replace(_NARROW, n=128)),
        "hopper/deferred_one_buffer": _hopper(_NARROW),
        "hopper/immediate": _hopper(replace(_NARROW, n=128, defers_stores=False)),
        "hopper/immediate_one_buffer": _hopper(replace(_NARROW, defers_stores=False)),
        "hopper/direct_store": _hopper(_NARROW, overhang=3),
        "hopper/multicast": _hopper(replace(_NARROW, m=128, warpgroups=(2, 1), cluster=2)),
        "hopper/split_k": _hopper(replace(_NARROW, splits=2), laps=1, steps=8),
        "hopper/one_wave": _hopper(replace(_SQUARE, persistent=False), laps=0, overhang=120),
        "hopper/ping_pong": _hopper(replace(_NARROW, warpgroups=(2, 1), ping_pong=True), steps=2),
        "hopper/rows_and_columns": _hopper(replace(_NARROW, cluster=(2, 2)), laps=3, overhang=24),
        "hopper/cluster_split": _hopper(replace(_SQUARE, cluster=(1, 1, 2)), laps=0, steps=8),
        "hopper/fetched": _fetched,
        "small/batch": _small,
        "hopper/promotion": _hopper(replace(_NARROW, m=128, k=32), "e4m3"),
        "ampere/staged_store": _ampere(WarpTiling(64, 64, 16, (2, 1, 1)), "f16", "f32"),
        "ampere/transposed": _ampere(WarpTiling(32, 32, 32, (2, 1, 1)), "f16", "f16", "F"),
        "ampere/warps_along_k": _ampere(WarpTiling(16, 16, 64, (1, 1, 2), 4), "f16", "f16"),
        "ampere/promotion": _ampere(WarpTiling(32, 32, 64, (2, 1, 1)), "e4m3", "f16"),
        "ampere/fma": _ampere(WarpTiling(32, 32, 16, (2, 1, 1)), "f32", "f32"),
        "attention/hopper": functools.partial(_attention, "sm_90a"),
        "attention/portable": functools.partial(_attention, "sm_80"),
        "collectives/block_reduce": functools.partial(_reduce, cute.block_reduce, 1),
        "collectives/cluster_reduce": functools.partial(_reduce, cute.cluster_reduce, 2),
        "collectives/block_scan": _scan,
        "pipeline/plain_reads": _plain_reads,
        **blocks.cases(),
        **convolution.cases(),
        **tiles.cases(),
        **copies.cases(),
        **normalization.cases(),
        **sparse.cases(),
    }
    return {name: functools.partial(_on_device, case) for name, case in found.items()}


def _on_device(case, device):
    case(_PLACES[device])


def _integers(shape, dtype, seed=0, order="C"):
    """Return small integers, whose sums are exact, in an aligned array."""
    array = cute.empty(shape if order == "C" else shape[::-1], dtype, like=np.empty(0))
    array[...] = np.random.default_rng(seed).integers(-2, 3, array.shape)
    return array if order == "C" else array.T


def _assert_equal(result, expected):
    np.testing.assert_array_equal(cute.to_host(result).numpy(), expected)


def _example(name, place):
    with contextlib.redirect_stdout(io.StringIO()):
        importlib.import_module(f"examples.{name}").main(place)


def _packed(place):
    """Odd strides send A through the pack kernel as it lies, and B turned."""
    a, b = _integers((32, 115), "f16", 1), _integers((115, 41), "f16", 2)
    c = place(_integers((32, 41), "f16"))
    tiled(ampere.gemm, WarpTiling(32, 32, 16, (2, 1, 1)))(place(a), place(b), c)
    _assert_equal(c, a.astype(np.float32) @ b)


def _product(function, sizes, dtype, result, place, order="C"):
    m, n, k = sizes
    a, b = _integers((m, k), dtype, 1, order), _integers((n, k), dtype, 2, order).T
    c = place(_integers((m, n), result))
    function(place(a), place(b), c, out_dtype=result)
    _assert_equal(c, a.astype(np.float32) @ b.astype(np.float32))


def _hopper(tiling, dtype="f16", overhang=8, laps=2, steps=4):
    """Give the first cluster a tile more than `laps`, each of which takes it round its ring."""

    def case(place):
        along_m, along_n, _ = tiling.cluster_shape
        clusters = cute.target_of(place(np.empty(1))).resident_clusters(along_m * along_n)
        m, n = tiling.m * along_m - 5, laps * clusters * along_n * tiling.n + overhang
        _product(tiled(hopper.gemm, tiling), (m, n, steps * tiling.k), dtype, "f16", place)

    return case


def _fetched(place):
    """Each block has several tiles of a residual, and the sums of rows take a second kernel."""
    n = 2 * cute.target_of(place(np.empty(1))).sm_count * _NARROW.n + 8
    a, b = _integers((59, 64), "f16", 1), _integers((n, 64), "f16", 2)
    residual = _integers((59, n), "f16", 3)
    sums = tiled(hopper.gemm, _NARROW)(
        place(a),
        place(b.T),
        epilogue=lambda x, y: cute.RowReduction(x + y),
        epilogue_inputs=(place(residual),),
    )
    _assert_equal(sums, (a.astype(np.float32) @ b.T + residual).sum(1))


def _small(place):
    _product(tiled(small.gemm, (16, 16, 16)), (20, 16, 40), "f16", "f16", place)


def _ampere(tiling, dtype, result, order="C"):
    """One block has a whole tile, and so the loop without masks. The other has a ragged one."""

    def case(place):
        sizes = (tiling.m, tiling.n + 8, (2 * tiling.stages + 1) * tiling.k)
        _product(tiled(ampere.gemm, tiling), sizes, dtype, result, place, order)

    return case


def _attention(arch, place):
    """On Hopper, the first block has a second tile, and each result leaves in two pieces."""
    heads = cute.target_of(place(np.empty(1))).sm_count + 1 if arch == "sm_90a" else 1
    q, k, v = attentions.inputs(100, 60 if arch == "sm_90a" else 260, heads=(heads, 1))
    arrays = [place(x) for x in (q, k, v, _integers(q.shape, "f16"))]
    if arch == "sm_90a":
        attentions.tiled(*arrays, False, AttentionConfig(128, 16, subtile=32))
    else:
        with cute.target(arch):
            cute.ops.attention(*arrays[:3], out=arrays[3])
    attentions.assert_close(cute.to_host(arrays[3]).numpy(), attentions.exact(q, k, v))


@cute.kernel
def collective_kernel(x, y, collective):
    i = cute.block_idx().x * cute.block_dim().x + cute.thread_idx().x
    for step in cute.range(x.shape[0]):
        y[step, i] = collective(x[step, i])


def _collective(collective, blocks, place):
    """Return the input and the result of enough calls in a row to reuse their shared memory."""
    x = _integers((4, 96 * blocks), "i32")
    y = place(np.zeros_like(x))
    collective_kernel.launch(place(x), y, collective, grid=blocks, block=96, cluster=blocks)
    return x, y


def _reduce(reduce, blocks, place):
    x, y = _collective(reduce, blocks, place)
    _assert_equal(y, np.broadcast_to(x.sum(1, keepdims=True), x.shape))


def _scan(place):
    x, y = _collective(cute.block_scan, 1, place)
    _assert_equal(y, x.cumsum(1))


@cute.kernel
def column_sums_kernel(tma, layout, sums):
    ring = cute.make_smem_tensor(layout, cute.float32)  # (row, column, stage)
    tiles = cute.local_tile(tma.tensor, (4, 128), (None, 0))  # (row, column, k)
    pipe = cute.Pipeline(cute.size(ring, 2))
    if cute.warpgroup_idx() == 0:
        if cute.elect_one():
            for k in cute.range(tiles.shape[2]):
                with pipe.produce() as stage:
                    cute.copy(tma, tiles[..., k], ring[..., stage.index], barrier=stage.full)
    else:
        column, total = cute.thread_idx().x % 128, cute.float32(0)
        for _ in cute.range(tiles.shape[2]):
            stage = pipe.wait()
            for row in range(4):
                total += ring[row, column, stage.index]
            pipe.release()
        sums[column] = total


@cute.jit
def _column_sums(x, sums):
    layout = cute.Layout((4, 128, 3), (128, 1, 512))
    column_sums_kernel.launch(cute.make_tma_copy(x, layout), layout, sums, grid=1, block=256)


def _plain_reads(place):
    """Threads read the stages themselves, so the pipeline adds a fence to each release."""
    x, sums = _integers((30, 128), "f32"), place(np.zeros(128, np.float32))
    _column_sums(place(x), sums)
    _assert_equal(sums, x.sum(0))
