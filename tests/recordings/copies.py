"""Plain loads and stores, `ldmatrix`, `stmatrix` and `cp.async`."""

import itertools
from functools import partial

import numpy as np

import cute_py as cute
from cute_py.dsl import as_expr
from cute_py.dsl.memory.global_shared import address_at
from cute_py.dsl.trace import kernel_trace
from tests.recordings.case import Case, blank, copy_together, launching, noise, numbered, raw


def scattered(lane):
    """Return a permutation of the lanes, so that no address follows from its neighbour's."""
    return (lane * 13 + 5) % 32


def load_and_store(dtype, count):
    """Through shared memory, with some lanes idle on the way out."""
    atom = cute.atoms.vector_copy(dtype, count * noise(1, dtype).itemsize * 8)

    @cute.kernel
    def kernel(x, y):
        lane, shared = cute.lane_idx(), cute.make_smem_tensor(x.layout, x.dtype)
        cute.copy(atom, x[lane, :], shared[scattered(lane), :])
        cute.sync_warp()
        cute.copy(atom, shared[lane, :], y[lane, :], pred=lane % 5 != 0)

    return Case(launching(kernel, 32), [noise((32, count), dtype)], [blank((32, count), dtype)])


def ldmatrix(count, transpose):
    @cute.kernel
    def kernel(x, y):
        lane, shared = cute.lane_idx(), cute.make_smem_tensor(x.layout, x.dtype)
        cute.copy(x[lane, :], shared[lane, :])
        cute.sync_warp()
        held = cute.make_rmem_tensor(2 * count, x.dtype)
        cute.copy(cute.atoms.ldmatrix(x.dtype, count, transpose), shared[scattered(lane), :], held)
        cute.copy(held, y[lane, :])

    return Case(launching(kernel, 32), [numbered((32, 8), "u16")], [blank((32, 2 * count), "u16")])


def stmatrix(count, transpose):
    @cute.kernel
    def kernel(x, y):
        lane, shared = cute.lane_idx(), cute.make_smem_tensor(y.layout, y.dtype)
        cute.copy(y[lane, :], shared[lane, :])
        cute.sync_warp()
        atom = cute.atoms.stmatrix(x.dtype, count, transpose)
        cute.copy(atom, x[lane, :].load(), shared[scattered(lane), :])
        cute.sync_warp()
        cute.copy(shared[lane, :], y[lane, :])

    return Case(launching(kernel, 32), [numbered((32, 2 * count), "u16")], [blank((32, 8), "u16")])


def cp_async(size, cache_in_l1):
    """Lanes read every length from nothing to `size` bytes."""
    instruction = cute.atoms.async_copy("u8", 8 * size, cache_in_l1).instruction

    @cute.kernel
    def kernel(x, lengths, y):
        lane, shared = cute.lane_idx(), cute.make_smem_tensor(x.layout, x.dtype)
        copy_together(y, raw(shared))
        cute.sync_warp()
        kernel_trace().call(
            instruction,
            dst=address_at(shared[scattered(lane), :], 0, write=True),
            src=address_at(x[lane, :], 0, write=False),
            read=as_expr(lengths[lane]),
        )
        cute.cp_async_commit()
        cute.cp_async_wait()
        cute.sync_warp()
        copy_together(raw(shared), y)

    inputs = [noise((32, size), "u8") | 1, np.arange(32, dtype=np.int32) % (size + 1)]
    return Case(launching(kernel, 32), inputs, [blank(32 * size, "u8")])


def cp_async_groups():
    """Each group is read as soon as a wait covers it. An empty group counts."""

    @cute.kernel
    def kernel(x, y):
        lane, shared = cute.lane_idx(), cute.make_smem_tensor(x.layout, x.dtype)
        for group in range(3):
            cute.copy(cute.atoms.async_copy(x.dtype), x[group, lane, :], shared[group, lane, :])
            cute.cp_async_commit()
        cute.cp_async_commit()
        for group in range(3):
            cute.cp_async_wait(pending=3 - group)
            cute.copy(shared[group, lane, :], y[group, lane, :])

    return Case(launching(kernel, 32), [numbered((3, 32, 4), "u32")], [blank((3, 32, 4), "u32")])


_VECTORS = [("i8", 1), ("u16", 1), ("u32", 1), ("u64", 1), ("u8", 4), ("u16", 4), ("u32", 4)]
CASES = {
    **{f"load_store_{t}x{count}": partial(load_and_store, t, count) for t, count in _VECTORS},
    **{
        f"{make.__name__}_x{count}{'_transposed' * transpose}": partial(make, count, transpose)
        for make, count, transpose in itertools.product(
            (ldmatrix, stmatrix), (1, 2, 4), (False, True)
        )
    },
    **{f"cp_async_{size}": partial(cp_async, size, True) for size in (4, 8, 16)},
    "cp_async_16_past_l1": partial(cp_async, 16, False),
    "cp_async_groups": cp_async_groups,
}
