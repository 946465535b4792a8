"""TMA, mbarriers, clusters and the other ways in which warps wait for one another."""

import numpy as np
import pytest

from cute_py.atoms import TensorMapFormat, barrier as sync, mbarrier, tma, warp
from cute_py.errors import (
    DeadlockError,
    LaunchError,
    OutOfBoundsError,
    RaceError,
    SimulationError,
    SourceLine,
    UninitializedError,
)
from cute_py.ir import Const, If, Symbol
from cute_py.tensor import bool_, int32, uint16, uint64
from tests.sim.programs import (
    RANK,
    THREAD,
    Program,
    at,
    call,
    for_each,
    linear,
    load,
    op,
    store,
    thread_zero,
)

DATA = np.arange(1, 481, dtype=np.int32).reshape(12, 40)
CLUSTER_SYNC = (call(sync.cluster_arrive(relaxed=False)), call(sync.CLUSTER_WAIT))


def new_barrier(program, arrivals=1):
    barrier = at(program.shared(uint64, 2, "full"), 1)
    initialise = thread_zero(
        call(mbarrier.INIT, barrier=barrier, arrivals=arrivals), call(mbarrier.INIT_FENCE)
    )
    program.kernel.body += [initialise, *CLUSTER_SYNC]
    return barrier


def load_box(swizzle=0, corner=(0, 0), missing_bytes=0, parity=0, blocks=1):
    """Have block 0 load 8 rows for every block, and return the image of each one's tile."""
    program, columns = Program(cluster=(blocks, 1, 1)), swizzle // 4 or 32
    format = TensorMapFormat(int32, (columns, 8), swizzle)
    tile, out = program.shared(int32, 8 * columns), np.zeros((blocks, 8, columns), np.int32)
    barrier, target, x = new_barrier(program), program.pointer(out), Symbol("x", int32)
    copy = call(
        tma.load(2, blocks > 1),
        guard=op("eq", RANK, 0),
        dst=at(tile),
        map=program.tensor_map(DATA, format),
        x0=corner[0],
        x1=corner[1],
        barrier=barrier,
        **({"mask": Const(2**blocks - 1, uint16)} if blocks > 1 else {}),
    )

    def save(i):
        offset = linear((i, 32), THREAD)
        return [load(tile, offset, x), store(target, linear(offset, (RANK, 8 * columns)), x)]

    expect = call(mbarrier.ARRIVE_EXPECT, barrier=barrier, bytes=format.box_bytes + missing_bytes)
    program.run(
        thread_zero(expect, copy),
        call(mbarrier.WAIT, barrier=barrier, parity=parity, line=SourceLine("kernel.py", 9)),
        for_each(columns // 4, save),
        *CLUSTER_SYNC,
        blocks=blocks,
    )
    return out


@pytest.mark.parametrize("swizzle", [32, 64, 128])
def test_a_load_is_swizzled(swizzle):
    chunks = load_box(swizzle).reshape(8, -1, 4)
    for row, chunk in np.ndindex(chunks.shape[:2]):
        place = chunk ^ (row * swizzle // 128)
        np.testing.assert_array_equal(chunks[row, place], DATA[row, 4 * chunk : 4 * chunk + 4])


def test_a_multicast_reaches_each_block_with_zeros_outside_the_tensor():
    expected = np.pad(DATA[:6, 16:], ((2, 0), (0, 8)))
    np.testing.assert_array_equal(load_box(corner=(16, -2), blocks=2), [expected, expected])


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (
            {"missing_bytes": 64},
            DeadlockError,
            r"kernel.py:9: .*`full\[1\]`.*phase 0.*64 bytes mis",
        ),
        ({"missing_bytes": -64}, DeadlockError, "64 bytes too many"),
        ({"parity": 1}, RaceError, "unfinished TMA load"),
        ({"corner": (3, 0)}, SimulationError, "multiple of 16 bytes"),
    ],
)
def test_mistakes_in_a_load_are_reported(mistake, error, message):
    with pytest.raises(error, match=message):
        load_box(**mistake)


def store_box(out, *after_commit):
    """Store a box of 4 × 8 at row 1, then overwrite it in shared memory."""
    program = Program()
    tile, format = program.shared(int32, 32), TensorMapFormat(int32, (8, 4), 0)
    copy = call(tma.store(2), src=at(tile), map=program.tensor_map(out, format), x0=0, x1=1)
    issue = thread_zero(copy, call(tma.STORE_COMMIT), *after_commit)
    fence, barrier = call(sync.FENCE_PROXY_ASYNC), call(sync.SYNC_WARP)
    program.run(
        store(tile, THREAD, THREAD), fence, barrier, issue, barrier, store(tile, THREAD, -1)
    )
    return out.tolist()


def test_a_store_is_clipped_and_holds_its_source_until_the_wait():
    wait = call(tma.store_wait(0, read=True))
    assert store_box(np.zeros((3, 4), np.int32), wait) == [[0] * 4, [0, 1, 2, 3], [8, 9, 10, 11]]
    with pytest.raises(RaceError, match="tma_store_wait"):
        store_box(np.zeros((3, 4), np.int32))


def test_a_store_to_ragged_rows_is_reported():
    with pytest.raises(OutOfBoundsError, match="overwrites 12 bytes"):
        store_box(np.zeros((3, 8), np.int32)[:, :5])


def test_a_tensor_map_with_a_bad_pitch_is_refused():
    with pytest.raises(LaunchError, match="multiples of 16 bytes"):
        store_box(np.zeros((3, 5), np.int32))


@pytest.mark.parametrize(
    ("rows", "stride", "message"),
    [(2**31 + 1, 0, "extents up to"), (2, 2**40, r"below 2\*\*40")],
)
def test_a_tensor_map_beyond_the_limits_of_tma_is_refused(rows, stride, message):
    out = np.lib.stride_tricks.as_strided(np.zeros(4, np.int32), (rows, 4), (stride, 4))
    program = Program()
    program.tensor_map(out, TensorMapFormat(int32, (4, 4), 0))
    with pytest.raises(LaunchError, match=message):
        program.run()


@pytest.mark.parametrize(("second", "shown"), [(-1, -1), (2**20, 2**20), (2**20 - 16, 2**20)])
def test_a_phase_expects_fewer_bytes_than_its_counter_holds(second, shown):
    program = Program()
    barrier = new_barrier(program)
    expects = (call(mbarrier.EXPECT, barrier=barrier, bytes=n) for n in (16, second))
    with pytest.raises(SimulationError, match=f"counts 0 to 1048575 bytes, not {shown} "):
        program.run(thread_zero(*expects))


def test_a_deadlock_groups_the_warps_that_wait_alike():
    program = Program(threads=96)
    barrier = new_barrier(program, arrivals=100)
    with pytest.raises(DeadlockError, match=r"warps 0-2: .* 4 of 100 arrivals missing"):
        program.run(
            call(mbarrier.ARRIVE, barrier=barrier), call(mbarrier.WAIT, barrier=barrier, parity=0)
        )


def test_a_barrier_must_be_initialised():
    program = Program()
    with pytest.raises(UninitializedError, match="`empty` is used before"):
        program.run(call(mbarrier.ARRIVE, barrier=at(program.shared(uint64, 1, "empty"))))


@pytest.mark.parametrize("peer_waits", [True, False])
def test_a_remote_arrival_needs_a_live_peer(peer_waits):
    program, out = Program(cluster=(2, 1, 1)), np.zeros(1, np.int32)
    barrier, elected = new_barrier(program), Symbol("elected", bool_)
    waiter = [call(mbarrier.WAIT, barrier=barrier, parity=0), store(program.pointer(out), 0, 1)]
    signaller = [
        call(warp.ELECT, elected=elected),
        call(mbarrier.ARRIVE_REMOTE, guard=elected, barrier=barrier, rank=1),
    ]
    if peer_waits:
        program.run(If(op("eq", RANK, 1), waiter, signaller), blocks=2)
        assert out[0] == 1
    else:
        with pytest.raises(SimulationError, match=r"block \(1, 0, 0\), which has exited"):
            program.run(If(op("eq", RANK, 1), [], [*CLUSTER_SYNC, *signaller]), blocks=2)


def test_a_numbered_barrier_hands_data_from_one_warp_to_another():
    program, out = Program(threads=96), np.zeros(32, np.int32)
    tile, x, leader = program.shared(int32, 1), Symbol("x", int32), Symbol("leader", int32)
    take = [
        call(sync.BARRIER_SYNC, id=3, threads=64),
        load(tile, 0, x),
        store(program.pointer(out), THREAD, x),
    ]
    give = [store(tile, 0, leader), call(sync.BARRIER_ARRIVE, id=3, threads=64)]
    program.run(
        call(warp.FIRST_LANE, result=leader, value=THREAD),
        If(op("eq", leader, 0), take, [If(op("eq", leader, 64), give, [])]),
    )
    assert (out == 64).all()
