"""Loads, stores and `cp.async`, and the reports on bad accesses."""

import numpy as np
import pytest

from cute_py.atoms import async_copy
from cute_py.atoms.copy.cp_async import COMMIT, wait
from cute_py.atoms.sync.barrier import SYNC_WARP
from cute_py.errors import OutOfBoundsError, RaceError, SimulationError, UninitializedError
from cute_py.ir import Fragment, Symbol, Write
from cute_py.tensor import int32
from tests.sim.programs import (
    THREAD,
    Program,
    at,
    call,
    for_each,
    linear,
    load,
    number,
    op,
    store,
    whole,
)

COPY = async_copy(int32).instruction


def test_guarded_loads_keep_fragments_and_zero_scalars():
    program, data, out = Program(), np.arange(1, 161, dtype=np.int32), np.ones(288, np.int32)
    source, target, held = program.pointer(data), program.pointer(out), program.registers(int32, 8)
    scalar = Symbol("scalar", int32)

    def copy(i):
        offset, part = linear((i, 128), (THREAD, 4)), Fragment(held, op("mul", i, 4), (0, 1, 2, 3))
        return [
            load(source, offset, part, guard=op("lt", offset, 160)),
            store(target, offset, part),
        ]

    program.run(
        for_each(8, lambda i: [Write(held, number(-1), i)]),
        for_each(2, copy),
        load(source, linear(THREAD, 158), scalar, guard=op("lt", THREAD, 2)),
        store(target, linear(THREAD, 256), scalar),
    )
    assert out.tolist() == [*data, *[-1] * 96, 159, 160, *[0] * 30]


def test_a_reversed_array_spans_negative_offsets():
    program, out = Program(), np.zeros(32, np.int32)
    program.run(store(program.pointer(out[::-1]), op("neg", THREAD), THREAD))
    assert out[::-1].tolist() == list(range(32))


@pytest.mark.parametrize(("length", "thread"), [(31, 31), (0, 0)])
def test_an_access_beyond_an_array_is_reported_before_it_happens(length, thread):
    program, out = Program(), np.zeros(32, np.int32)
    with pytest.raises(OutOfBoundsError, match=rf"`out` is out of bounds.*thread {thread}\)"):
        program.run(store(program.pointer(out[:length], "out"), THREAD, 1))
    assert not out.any()


def test_a_shared_access_may_not_reach_the_next_buffer():
    program = Program()
    tile, _ = program.shared(int32, 256), program.shared(int32, 256, "next")
    with pytest.raises(OutOfBoundsError, match="byte 1024 of `tile`"):
        program.run(store(tile, 256, 1))


def test_alignment_is_that_of_the_real_address():
    program = Program()
    source, held = program.pointer(np.zeros(9, np.int32)[1:]), program.registers(int32, 4)
    with pytest.raises(SimulationError, match="misaligned"):
        program.run(load(source, 0, whole(held)))


def test_a_read_only_array_is_not_written():
    program, data = Program(), np.zeros(1, np.int32)
    data.flags.writeable = False
    with pytest.raises(SimulationError, match="`data`, which is read-only"):
        program.run(store(program.pointer(data), 0, 1))


def test_an_uninitialised_shared_read_is_reported():
    program = Program()
    tile = program.shared(int32, 33)
    read = load(tile, linear(THREAD, 1), Symbol("x", int32))
    with pytest.raises(UninitializedError, match=r"`tile` at offset 32.*thread 31\)"):
        program.run(store(tile, THREAD, 1), call(SYNC_WARP), read)


def copy_two_groups(pending):
    """Copy 150 elements and zeros up to 256 in two groups, and return the second's."""
    program, out = Program(), np.ones(128, np.int32)
    source = program.pointer(np.arange(150, dtype=np.int32))
    tile, held = program.shared(int32, 256), program.registers(int32, 4)
    body = []
    for start in (0, 128):
        offset = linear(start, (THREAD, 4))
        read = op("mul", op("max", op("min", op("sub", 150, offset), 4), 0), 4)
        body += [call(COPY, dst=at(tile, offset), src=at(source, offset), read=read), call(COMMIT)]
    program.run(
        *body,
        call(wait(pending)),
        load(tile, linear((THREAD, 4)), whole(held)),
        load(tile, linear(128, (THREAD, 4)), whole(held)),
        store(program.pointer(out), linear((THREAD, 4)), whole(held)),
    )
    return out.tolist()


def test_cp_async_fills_with_zeros_and_touches_only_what_it_reads():
    assert copy_two_groups(pending=0) == [*range(128, 150), *[0] * 106]


def test_cp_async_leaves_the_newest_groups_in_flight():
    with pytest.raises(RaceError, match=r"`tile` at offset 128 races with the unfinished cp.async"):
        copy_two_groups(pending=1)
