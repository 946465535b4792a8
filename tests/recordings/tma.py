"""TMA at coordinates that tiles never have, with shared memory as raw bytes."""

import dataclasses
import math
from functools import partial

import cute_py as cute
from cute_py import Layout, RowMajor
from cute_py.atoms import tma
from cute_py.dsl import as_expr
from cute_py.dsl.memory.global_shared import address_at
from cute_py.dsl.trace import allocate_shared, kernel_trace
from tests.recordings.case import Case, blank, copy_together, numbered, raw


def mapped(tensor, box, swizzle=0):
    """Return a TMA copy of row-major boxes with exactly this swizzle, in bytes."""
    copy = cute.make_tma_copy(tensor, Layout(box, RowMajor))
    format = dataclasses.replace(copy.map.format, swizzle_bytes=swizzle)
    return dataclasses.replace(copy, map=dataclasses.replace(copy.map, format=format))


def _place(copy, corner):
    coordinates = {f"x{i}": as_expr(x, cute.int32) for i, x in enumerate(reversed(corner))}
    return {"map": copy.map, **coordinates}


def load_box(copy, corner, shared, barrier, mask=None):
    operands = {} if mask is None else {"mask": as_expr(mask, cute.uint16)}
    operands |= {"dst": address_at(shared, 0, write=True), "barrier": barrier.address()}
    kernel_trace().call(tma.load(len(corner), mask is not None), **_place(copy, corner), **operands)


def store_box(copy, corner, shared):
    kernel_trace().kernel.written.add(copy.map)
    source = address_at(shared, 0, write=False)
    kernel_trace().call(tma.store(len(corner)), **_place(copy, corner), src=source)


def staged(x, skew=0):
    """Return a shared copy of flat `x`, `skew` bytes past a multiple of 1024, fit for TMA."""
    allocate_shared("skew", cute.uint8, skew, 1024)
    shared = cute.make_smem_tensor(cute.size(x), x.dtype)
    copy_together(x, shared)
    cute.fence_proxy_async()
    return shared


@cute.jit
def barriers(*arrivals):
    """Return initialised barriers. A block or cluster barrier must follow."""
    made = cute.make_mbarriers(len(arrivals))
    if cute.thread_idx().x == 0:
        for barrier, count in zip(made, arrivals, strict=True):
            barrier.init(count)
        cute.fence_mbarrier_init()
    return made


def load(shape, box, corners, dtype="u16", swizzle=0, skew=0):
    """Load a box at each corner, in successive phases of one barrier."""

    @cute.kernel
    def kernel(copy, y):
        [full], shared = barriers(1), staged(y[0, :], skew)
        for phase, corner in enumerate(corners):
            cute.sync_threads()
            if cute.thread_idx().x == 0:
                full.arrive(expect_bytes=copy.tile_bytes)
                load_box(copy, corner, shared, full)
            full.wait(phase % 2)
            copy_together(shared, y[phase, :])
            cute.fence_proxy_async()

    @cute.jit
    def host(x, y):
        kernel.launch(mapped(x, box, swizzle), y, grid=1, block=32)

    return Case(host, [numbered(shape, dtype)], [blank((len(corners), math.prod(box)), dtype)])


def store(shape, box, corners, dtype="u16", swizzle=0, skew=0):
    """Store one box at each corner of a tensor that has a margin, which clipping must spare."""
    whole = Layout((*(n + 1 for n in shape[:-1]), cute.round_up(shape[-1], 16) + 16), RowMajor)

    @cute.kernel
    def kernel(copy, x):
        shared = staged(x, skew)
        cute.sync_threads()
        if cute.thread_idx().x == 0:
            for corner in corners:
                store_box(copy, corner, shared)
                cute.tma_store_commit()
            cute.tma_store_wait(pending=1)
            cute.tma_store_wait(read=True)

    @cute.jit
    def host(x, y):
        inner = cute.make_tensor(y, Layout(shape, whole.stride))
        kernel.launch(mapped(inner, box, swizzle), x, grid=1, block=32)

    return Case(host, [numbered((math.prod(box),), dtype)], [blank(whole.shape, dtype)])


def bytes_in_parts():
    """One phase counts two tiles: the first expected ahead, the second only after its issue."""

    @cute.kernel
    def kernel(copy, y):
        [full] = barriers(1)
        tiles = [cute.make_smem_tensor(copy.smem_layout, y.dtype) for _ in range(2)]
        cute.sync_threads()
        if cute.thread_idx().x == 0:
            full.expect(copy.tile_bytes)
            for i, tile in enumerate(tiles):
                cute.copy(copy, cute.local_tile(copy.tensor, (8, 64), (i, 0)), tile, barrier=full)
            full.arrive(expect_bytes=copy.tile_bytes)
        full.wait(0)
        for i, tile in enumerate(tiles):
            copy_together(raw(tile), y[i, :])

    @cute.jit
    def host(x, y):
        copy = cute.make_tma_copy(x, cute.make_smem_layout((8, 64), x.dtype))
        kernel.launch(copy, y, grid=1, block=32)

    return Case(host, [numbered((13, 40), "u16")], [blank((2, 512), "u16")])


def evicting():
    """A tile goes in and out again under each hint to the L2 cache, which must change nothing."""
    hints = ("first", "last")

    @cute.kernel
    def kernel(loads, stores):
        [full] = barriers(1)
        cute.sync_threads()
        for i, (load, store) in enumerate(zip(loads, stores, strict=True)):
            tile = cute.make_smem_tensor(load.smem_layout, cute.uint16)
            source, target = (cute.local_tile(x.tensor, (8, 64), (i, 0)) for x in (load, store))
            if cute.thread_idx().x == 0:
                full.arrive(expect_bytes=load.tile_bytes)
                cute.copy(load, source, tile, barrier=full)
                full.wait(i)
                cute.copy(store, tile, target)
                cute.tma_store_commit()
                cute.tma_store_wait()

    @cute.jit
    def host(x, y):
        layout = cute.make_smem_layout((8, 64), x.dtype)
        copies = (tuple(cute.make_tma_copy(z, layout, evict=e) for e in hints) for z in (x, y))
        kernel.launch(*copies, grid=1, block=32)

    return Case(host, [numbered((13, 40), "u16")], [blank((16, 64), "u16")])


def multicast():
    """Block 0 sends to all, and once all have released the box, to blocks 1 and 3 alone."""

    @cute.kernel
    def kernel(copy, y):
        rank, leads = cute.cluster_rank(), cute.thread_idx().x == 0
        (full, empty), shared = barriers(1, 4), staged(y[0, rank, :])
        cute.sync_cluster()
        for phase, mask in enumerate((0b1111, 0b1010)):
            if leads:
                full.arrive(expect_bytes=(mask >> rank & 1) * copy.tile_bytes)
                if rank == 0:
                    empty.wait(1 - phase)
                    load_box(copy, (6 * phase, 16), shared, full, mask)
            full.wait(phase)
            copy_together(shared, y[phase, rank, :])
            cute.fence_proxy_async()
            cute.sync_threads()
            if leads and phase == 0:
                empty.arrive(rank=0)
        cute.sync_cluster()

    @cute.jit
    def host(x, y):
        kernel.launch(mapped(x, (8, 32), 64), y, grid=4, block=32, cluster=4)

    return Case(host, [numbered((12, 40), "u16")], [blank((2, 4, 256), "u16")])


_AROUND = [(0, 0), (3, 8), (-5, -8), (14, 72), (-40, 0), (0, 4096)]
_SWIZZLES = (0, 32, 64, 128)
CASES = {
    **{
        f"tma_load_swizzle{width}": partial(
            load, (20, 88), (16, width // 2 or 24), _AROUND, swizzle=width
        )
        for width in _SWIZZLES
    },
    **{
        f"tma_store_swizzle{width}": partial(
            store,
            (20, 136),
            (16, width // 2 or 24),
            [(0, 0), (9, 128), (17, 8), (40, 0)],
            swizzle=width,
        )
        for width in _SWIZZLES
    },
    "tma_load_within_a_period": partial(load, (20, 88), (8, 64), [(1, 8)], swizzle=128, skew=384),
    "tma_store_within_a_period": partial(store, (9, 72), (8, 64), [(1, 8)], swizzle=128, skew=384),
    "tma_load_1d": partial(load, (101,), (64,), [(0,), (-12,), (72,)], "u32"),
    "tma_load_3d": partial(load, (3, 5, 16), (2, 4, 32), [(0, 0, 0), (2, -1, -16)], "u8", 32),
    "tma_load_4d": partial(load, (3, 3, 3, 6), (2, 2, 2, 4), [(-1, 2, 0, 4), (1, 1, 1, 2)], "u64"),
    "tma_load_5d": partial(load, (2, 3, 2, 3, 8), (2, 2, 2, 2, 4), [(1, -1, 0, 2, 4)], "f32"),
    "tma_store_1d": partial(store, (100,), (64,), [(4,), (80,)], "u32"),
    "tma_store_3d": partial(store, (3, 5, 48), (2, 4, 32), [(0, 0, 0), (2, 3, 32)], "u8", 32),
    "tma_store_4d": partial(store, (3, 3, 3, 6), (2, 2, 2, 4), [(2, 0, 2, 4)], "u64"),
    "tma_store_5d": partial(store, (2, 2, 2, 2, 8), (2, 2, 2, 2, 4), [(1, 0, 1, 0, 4)], "f32"),
    "tma_bytes_in_parts": bytes_in_parts,
    "tma_evicting": evicting,
    "tma_multicast": multicast,
}
