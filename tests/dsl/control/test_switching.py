"""Run-time branches and loops that switch between tensors, and between TMA copies."""

import numpy as np
import pytest

import cute_py as cute
from cute_py import Layout, RowMajor, ir
from cute_py.dsl import kernel_trace
from tests.devices import normal, on_each_device, run
from tests.dsl.ops.test_tma import GUARD, numbered

TILE = (8, 16)


@cute.kernel
def first_then_second(a, b, out):
    source = a
    for i in cute.range(out.shape[0]):
        out[i] = source[i]
        source = b


@on_each_device
def test_a_loop_reads_one_argument_and_then_another(device):
    a, out = np.arange(4, dtype=np.int32), np.zeros(4, np.int32)
    run(device, first_then_second.launch, a, np.repeat(a + 50, 3)[::3], out, grid=1, block=1)
    assert out.tolist() == [0, 51, 52, 53]


@cute.kernel
def smooth(a, b, steps, is_shared: cute.Constexpr = False, syncs: cute.Constexpr = True):
    """Each step adds each element's right neighbour to it. The result goes to `a`."""
    i, result = cute.thread_idx().x, a
    if is_shared:
        a, b = (cute.make_smem_tensor(64, result.dtype) for _ in range(2))
        a[i] = result[i]
        cute.sync_threads()
    for _ in cute.range(steps):
        b[i] = a[i] + a[(i + 1) % 64]
        if syncs:
            cute.sync_threads()
        a, b = b, a
    result[i] = a[i]


@on_each_device
@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("steps", [0, 1, 4])
def test_ping_pong_buffers(device, is_shared, steps):
    a = expected = numbered((64,), np.int32) ** 2
    for _ in range(steps):
        expected = expected + np.roll(expected, -1)
    expected = expected.copy()
    run(device, smooth.launch, a, np.zeros_like(a), steps, is_shared, grid=1, block=64)
    np.testing.assert_array_equal(a, expected)


@pytest.mark.parametrize("is_shared", [False, True])
def test_ping_pong_without_a_barrier_races(is_shared):
    with pytest.raises(cute.RaceError):
        smooth.launch(*np.ones((2, 64), np.int32), 2, is_shared, False, grid=1, block=64)


@cute.kernel
def rotate(a, b, c, steps):
    step = 0
    while step < steps:
        a[0] = step
        a, b, c = b, c, a
        step += 1
    a[1] = a.shape[0]


@on_each_device
@pytest.mark.parametrize("steps", [0, 2, 7])
def test_three_tensors_rotate_round_a_while_loop(device, steps):
    arrays = [np.full(n, GUARD, np.int32) for n in (2, 5, 8)]
    expected = [x.copy() for x in arrays]
    for step in range(steps):
        expected[step % 3][0] = step
    expected[steps % 3][1] = len(expected[steps % 3])
    run(device, rotate.launch, *arrays, steps, grid=1, block=1)
    assert [x.tolist() for x in arrays] == [x.tolist() for x in expected]


@pytest.mark.parametrize("which", range(3))
def test_every_candidate_counts_as_written(which):
    arrays = [np.zeros(2, np.int32) for _ in range(3)]
    arrays[which].flags.writeable = False
    with pytest.raises(cute.LaunchError, match=f"`{'abc'[which]}` is read-only"):
        rotate.launch(*arrays, 1, grid=1, block=1)


@cute.kernel
def pick_rows(a, b, out, counts):
    i = cute.thread_idx().x
    source = a if i % 3 == 0 else b
    out[i, 0] = source.shape[1]
    row = cute.local_tile(source[i, None], 8, 0)
    cute.local_tile(out[i, 1:], 8, 0).store(row.load(fill=-7))
    cute.atomic(counts[0] if i < 5 else counts[1], 0).add(1)


@on_each_device
@pytest.mark.parametrize("skew", [0, 1])
def test_each_thread_picks_among_shapes_strides_and_alignments(device, skew):
    a, b = numbered((40, 8), np.int32), numbered((40, 12), np.int32)[:, skew : 6 + skew]
    out, counts = np.zeros((40, 9), np.int32), np.zeros((2, 1), np.int32)

    @cute.jit
    def host(a, b, out, counts):
        pick_rows.launch(a, b, out, (counts[0, None], counts[1, None]), grid=1, block=40)

    run(device, host, a, b, out, counts)
    expected = [[8, *a[i]] if i % 3 == 0 else [6, *b[i], -7, -7] for i in range(40)]
    assert out.tolist() == expected
    assert counts.tolist() == [[5], [35]]


@pytest.mark.parametrize(
    ("skew", "offset", "width"), [(0, 0, 4), (0, 8, 4), (0, 2, 2), (0, 1, 1), (1, 0, 1)]
)
@pytest.mark.parametrize("in_loop", [False, True])
def test_vectors_are_as_wide_as_every_candidate_allows(skew, offset, width, in_loop):
    widths = []

    @cute.kernel
    def kernel(a, b, count):
        a, b = cute.make_tensor(a, 4), cute.make_tensor(cute.make_tensor(b, 12)[offset:], 4)
        if in_loop:
            for _ in cute.range(count):
                a = b
        elif count > 0:
            a = b
        widths.append(cute.vector_width(a))
        a.fill(5)

    b = normal(16)[skew:]
    kernel.launch(normal(4), b, 1, grid=1, block=1)
    assert widths[-1] == width
    assert np.flatnonzero(b == 5).tolist() == list(range(offset, offset + 4))


@on_each_device
def test_tiles_keep_their_own_masks(device):
    @cute.kernel
    def kernel(a, b, out):
        tile = cute.local_tile(a, 4, 1)
        for i in cute.range(out.shape[0]):
            cute.local_tile(out[i, None], 4, 0).store(tile.load())
            if i == 2:
                break
            tile = cute.local_tile(b, 4, i)

    a, b, out = np.arange(5), np.arange(10, 17), np.full((5, 4), GUARD)
    run(device, kernel.launch, a, b, out, grid=1, block=1)
    assert out.tolist() == [[4, 0, 0, 0], [10, 11, 12, 13], [14, 15, 16, 0], *[[GUARD] * 4] * 2]


@on_each_device
@pytest.mark.parametrize("limit", [5, 7])
def test_tiles_of_one_tensor_with_different_static_limits(device, limit):
    @cute.kernel
    def kernel(x):
        x = cute.make_tensor(x, 8)
        part = cute.local_tile(x[:5], 4, x[1]) if x[0] == 5 else cute.local_tile(x[:7], 4, x[1])
        part.fill(9)

    run(device, kernel.launch, x := np.int32([limit, 1, 0, 0, 0, 0, 0, 0]), grid=1, block=1)
    assert np.flatnonzero(x == 9).tolist() == list(range(4, limit))


@on_each_device
def test_a_loop_narrows_a_view(device):
    @cute.kernel
    def kernel(x):
        while x.shape[0] > 1:
            x[0] = x.shape[0]
            x = x[x.shape[0] // 2 :]
        x[0] = 99

    run(device, kernel.launch, x := np.zeros(8, np.int32), grid=1, block=1)
    assert x.tolist() == [8, 0, 0, 0, 4, 0, 2, 99]


@cute.jit
def longer(a, b):
    if a.shape[0] >= b.shape[0]:
        return a
    return b


@on_each_device
def test_nested_loops_with_jumps_and_a_helper(device):
    @cute.kernel
    def kernel(a, b, c):
        pair = a, b
        for i in cute.range(4):
            for j in cute.range(3):
                pair[0][j] += 10 * i + j
                if i == j:
                    pair = longer(pair[1], c), pair[0]
                    continue
                if i + j == 4:
                    pair = pair[::-1]
                    break
            c, pair = pair[1], (pair[0], c)

    arrays = [np.zeros(n, np.int32) for n in (3, 5, 4)]
    expected = [x.copy() for x in arrays]
    first, second, spare = expected
    for i in range(4):
        for j in range(3):
            first[j] += 10 * i + j
            if i == j:
                first, second = max(second, spare, key=len), first
            elif i + j == 4:
                first, second = second, first
                break
        spare, second = second, spare
    run(device, kernel.launch, *arrays, grid=1, block=1)
    assert [x.tolist() for x in arrays] == [x.tolist() for x in expected]


@on_each_device
def test_a_loop_goes_through_the_tensors_of_other_blocks(device):
    @cute.kernel
    def kernel(out):
        rank = cute.cluster_rank()
        a, b = (cute.make_smem_tensor(1, out.dtype) for _ in range(2))
        a[0], b[0] = rank, 10 + rank
        cute.sync_cluster()
        source = cute.peer_tensor(a, 1 - rank)
        for i in cute.range(out.shape[1]):
            out[rank, i] = source[0]
            source = cute.peer_tensor(b, i % 2)
        cute.sync_cluster()

    run(device, kernel.launch, out := np.zeros((2, 3), np.int32), grid=2, block=1, cluster=2)
    assert out.tolist() == [[1, 10, 11], [0, 10, 11]]


def test_the_bounds_are_those_of_the_chosen_tensor():
    with pytest.raises(cute.OutOfBoundsError, match="index 3 is outside a mode of size 3"):
        first_then_second.launch(np.ones(9), np.ones(3), np.ones(4), grid=1, block=1)


def test_a_chosen_shared_tensor_must_have_been_written():
    @cute.kernel
    def kernel(x):
        full, blank = (cute.make_smem_tensor(4, x.dtype) for _ in range(2))
        full.fill(1)
        x[0] = (full if x[0] == 0 else blank)[2]

    kernel.launch(x := np.zeros(1), grid=1, block=1)
    with pytest.raises(cute.UninitializedError, match=r"`blank\[2\]`"):
        kernel.launch(x, grid=1, block=1)


@cute.kernel
def alternate_kernel(first, second, one, other, steps):
    """Move tile `i` from `first` to `one` if `i` is even, and else from `second` to `other`."""
    here, there = (cute.make_smem_tensor(first.smem_layout, first.dtype) for _ in range(2))
    barrier = cute.make_mbarriers(1)[0]
    barrier.init(1)
    cute.fence_mbarrier_init()
    cute.sync_threads()
    for i in cute.range(steps):
        barrier.arrive(expect_bytes=first.tile_bytes)
        cute.copy(first, cute.local_tile(first.tensor, TILE, (i, 0)), here, barrier=barrier)
        barrier.wait(i % 2)
        store = one if i % 2 == 0 else other
        cute.copy(store, here, store.tile_at((TILE[0] * i, 0)))
        cute.tma_store_commit()
        cute.tma_store_wait(1, read=True)
        first, second = second, first
        here, there = there, here
    cute.tma_store_wait()


@cute.jit
def alternate(a, b, c, d, ragged: cute.Constexpr = None):
    layout = cute.make_smem_layout(TILE, a.dtype)
    copies = [cute.make_tma_copy(x, layout, ragged=ragged) for x in (a, b, c, d)]
    alternate_kernel.launch(*copies, 5, grid=1, block=1)


@on_each_device
@pytest.mark.parametrize("ragged", [None, 0])
def test_tma_copies_and_their_shared_tiles_alternate(device, ragged):
    a, b = numbered((35, 16)), -numbered((26, 24))
    c, d = np.full((40, 16), GUARD, np.int16), np.full((30, 8), GUARD, np.int16)
    is_even = np.arange(40)[:, None] // 8 % 2 == 0
    in_c = np.where(is_even, np.pad(a, ((0, 5), (0, 0))), GUARD)
    in_d = np.where(is_even[:30], GUARD, np.pad(b, ((0, 4), (0, 0)))[:, :8])
    run(device, alternate, a, b, c, d, ragged)
    np.testing.assert_array_equal(c, in_c)
    np.testing.assert_array_equal(d, in_d)


@cute.kernel
def product_kernel(a, b, c, out):
    """Multiply `a` by `b` and then by `c`, from shared tiles that the loop switches."""
    mma = cute.make_tiled_mma(cute.atoms.warpgroup_mma(a.dtype, 8))
    thread = cute.thread_idx().x
    tiles = []
    for x, rows in ((a, 64), (b, 8), (c, 8)):
        tiles.append(cute.make_smem_tensor(cute.make_smem_layout((rows, 64), x.dtype), x.dtype))
        if thread < rows:
            tiles[-1][thread, None].store(cute.local_tile(x[thread, None], 64, 0).load())
    cute.fence_proxy_async()
    cute.sync_threads()
    left, right, following = tiles
    own = mma.get_slice(thread)
    for i in cute.range(out.shape[0]):
        result = own.partition_C(cute.local_tile(out[i, None, None], (64, 8), (0, 0)))
        total = cute.zeros_like(result)
        cute.gemm(mma, total, own.partition_A(left), own.partition_B(right), total)
        cute.wgmma_wait()
        result.store(total)
        right = following


@on_each_device
def test_wgmma_reads_a_chosen_tile(device):
    a, b, c = (normal((rows, 64), np.float16, seed) for seed, rows in enumerate((64, 8, 8)))
    out = np.zeros((2, 64, 8), np.float32)
    run(device, product_kernel.launch, a, b, c, out, grid=1, block=128)
    expected = [np.float32(a) @ np.float32(x).T for x in (b, c)]
    np.testing.assert_allclose(out, expected, atol=1e-3)


def test_switches_assemble_without_local_memory(nvrtc):
    vector, matrix = (cute.Tensor(shape, "int16", dynamic=True) for shape in (64, (64, 64)))
    compiled = [
        cute.compile(alternate, *[matrix] * 4),
        cute.compile(rotate, vector, vector, vector, 3, grid=1, block=1),
        cute.compile(smooth, vector, vector, 3, True, grid=1, block=64),
    ]
    for kernel in compiled:
        assert " STL" not in kernel.asm["sass"] and " by " in kernel.asm["ir"]
    assert compiled[0].asm["ptx"].count("prefetch.tensormap") == 4


def test_a_kernel_that_switches_nothing_is_traced_once():
    traces = []

    @cute.kernel
    def kernel(x):
        traces.append(x)
        part = x[0, None]
        for i in cute.range(x.shape[0]):
            part[0] = i
            part = x[i, None]

    kernel.launch(np.zeros((3, 4)), grid=1, block=1)
    assert len(traces) == 1


def test_an_engine_tells_its_candidates_and_takes_other_values():
    engines = []

    @cute.kernel
    def kernel(a, b, c):
        for _ in cute.range(3):
            a, b = b, a
        engines.append((a.engine, kernel_trace().kernel))

    kernel.launch(*np.zeros((3, 4)), grid=1, block=1)
    engine, traced = engines[-1]
    assert sorted(map(traced.name_of, engine.candidates)) == ["a", "b"]
    (selector,) = engine.expressions()
    other = ir.Symbol("other", selector.dtype)
    copy = engine.substituted({selector: other}.get)
    assert (copy.expressions(), copy.candidates) == ([other], engine.candidates)
    address = ir.Address(engine.buffer, engine.dtype, selector).substituted({selector: other}.get)
    assert (address.expressions(), address.candidates) == ([other, other], engine.candidates)


def shared(shape, dtype="f32"):
    return cute.make_smem_tensor(shape, dtype)


@pytest.mark.parametrize("in_loop", [False, True])
@pytest.mark.parametrize(
    ("pair", "message"),
    [
        (lambda x: (shared(4), shared(8)), r"4:1.*8:1.*run-time extents|8:1.*4:1"),
        (lambda x: (shared(4), shared(4, "i32")), "int32.*only their memory"),
        (lambda x: (cute.make_tensor(x, 4), shared(4)), "global.*shared|shared.*global"),
        (lambda x: (cute.make_tensor(x, 4), cute.local_tile(x, 4, 0)), "masked"),
        (lambda x: (shared(4), cute.make_rmem_tensor(4, "f32")), "register"),
    ],
)
def test_tensors_of_different_kinds_are_refused(pair, message, in_loop):
    @cute.kernel
    def kernel(x):
        a, b = pair(x)
        if in_loop:
            for _ in cute.range(x.shape[0]):
                a = b
        elif x[0] > 0:
            a = b
        a[0] = 1

    with pytest.raises(cute.TraceError, match=message):
        kernel.launch(np.ones(5, np.float32), grid=1, block=1)


def test_tma_copies_of_different_tiles_are_refused():
    @cute.kernel
    def kernel(a, b):
        cute.prefetch(a if cute.block_idx().x == 0 else b, a.tile_at((0, 0)))

    @cute.jit
    def host(x, rows: cute.Constexpr):
        copies = (cute.make_tma_copy(x, Layout((n, 16), RowMajor)) for n in (8, rows))
        kernel.launch(*copies, grid=1, block=1)

    with pytest.raises(cute.TraceError, match="only their tensors may differ"):
        host(numbered((16, 16)), 16)
    with pytest.raises(cute.TraceError, match="a tile of its"):
        host(numbered((16, 16)), 8)
