"""Shuffles, votes, `redux`, reductions and atomics."""

import itertools
from functools import partial

import numpy as np

import cute_py as cute
from cute_py.atoms import warp
from cute_py.dsl import as_expr, typed
from cute_py.dsl.collectives.warp import shuffled
from cute_py.dsl.trace import kernel_trace
from cute_py.ir import Symbol
from cute_py.tensor import as_dtype
from tests.recordings.arithmetic import operand_pairs, uniform
from tests.recordings.case import Case, blank, launching, noise, small_integers


def shuffles(dtype):
    """Every mode and width, with a fixed distance and with distances that differ by lane."""
    forms = list(itertools.product(("idx", "up", "down", "bfly"), (1, 2, 4, 8, 16, 32)))

    @cute.kernel
    def kernel(x, distances, y):
        lane = cute.lane_idx()
        for i, (mode, width) in enumerate(forms):
            y[i, 0, lane] = shuffled(x[lane], mode, 3, width)
            y[i, 1, lane] = shuffled(x[lane], mode, distances[lane], width)

    is_bool = dtype == "bool"
    x = noise(32, "u8") > 127 if is_bool else noise(32, dtype)
    y = blank((len(forms), 2, 32), "u8" if is_bool else dtype)
    return Case(launching(kernel, 32), [x, noise(32, "i8", 1)], [y])


def votes(lanes):
    """Only the first `lanes` lanes have not exited."""

    @cute.kernel
    def kernel(x, y):
        lane = cute.lane_idx()
        if lane >= lanes:
            return
        for i, flag in enumerate((x[lane] > 0, x[lane] > 9, x[lane] < 9, lane < 20)):
            for j, vote in enumerate((cute.warp_any, cute.warp_all, cute.warp_ballot)):
                y[i, j, lane] = vote(flag)

    return Case(launching(kernel, 32), [small_integers(32, "i32")], [blank((4, 3, 32), "u32")])


def redux(dtype):
    operations = ("add", "min", "max", "and", "or", "xor")

    @cute.kernel
    def kernel(x, y):
        lane = cute.lane_idx()
        for i, operation in enumerate(operations):
            result, value = Symbol("total", x.dtype), as_expr(x[i, lane])
            kernel_trace().call(warp.redux(operation, x.dtype), result=result, value=value)
            y[i, lane] = typed(result)

    x, masks = noise((6, 32), dtype), noise(2, dtype, 1)
    x[3] |= masks[0]
    x[4] &= masks[1]
    return Case(launching(kernel, 32), [x], [blank((6, 32), dtype)])


def reductions(dtype):
    """Sums that round, so the order of their additions shows."""
    functions = (cute.warp_reduce, cute.block_reduce, cute.cluster_reduce)
    functions += (cute.warp_scan, cute.block_scan)

    @cute.kernel
    def kernel(x, y):
        place = cute.block_idx().x, cute.thread_idx().x
        for i, function in enumerate(functions):
            y[i, *place] = function(x[place] * x[place])

    x = uniform(-9, 9, 2 * 96).reshape(2, 96).astype(dtype) / 7
    return Case(launching(kernel, 96, 2, 2), [x], [blank((len(functions), 2, 96), dtype)])


def async_stores(dtype):
    """Every warp sends to every block with `st.async`, until both barriers have been reused."""

    @cute.kernel
    def kernel(x, y):
        place = cute.block_idx().x, cute.thread_idx().x
        for turn in cute.range(5):
            y[turn, *place] = cute.cluster_reduce(x[turn, *place], lambda a, b: a ^ b)

    return Case(launching(kernel, 64, 4, 4), [noise((5, 4, 64), dtype)], [blank((5, 4, 64), dtype)])


def _operations(dtype):
    if dtype.bits == 16:
        return ("add", "compare_and_swap")
    common = ("add", "min", "max", "exchange", "compare_and_swap")
    return common if dtype.is_float else (*common, "and_", "or_", "xor")


def _on(space, memory, update):
    """Call `update` on `memory` (row, thread, ...) itself, or on a shared copy of it."""
    if space == "global":
        return update(memory)
    shared, thread = cute.make_smem_tensor(memory.layout, memory.dtype), cute.thread_idx().x
    cute.copy(memory[:, thread, ...], shared[:, thread, ...])
    cute.sync_threads()
    update(shared)
    cute.sync_threads()
    return cute.copy(shared[:, thread, ...], memory[:, thread, ...])


def atomics(dtype, space):
    """Each thread updates elements of its own, with awkward values, and keeps the old ones."""
    operations, (before, values) = _operations(as_dtype(dtype)), operand_pairs(dtype)

    @cute.kernel
    def kernel(x, memory, old):
        thread = cute.thread_idx().x

        def update(target):
            for i, operation in enumerate(operations):
                expected = [x[thread // 2 * 2 % 16]] * (operation == "compare_and_swap")
                method = getattr(cute.atomic(target, (i, thread)), operation)
                old[i, thread] = method(*expected, x[thread])

        _on(space, memory, update)

    memory = np.stack([before] * len(operations))
    return Case(launching(kernel, len(values)), [values], [memory, blank(memory.shape, dtype)])


def vector_atomics(dtype, space):
    """Tiles add in vectors: row 0 returns the old values, and row 1 is a `red`."""
    before, values = (x.reshape(-1, 8) for x in operand_pairs(dtype))

    @cute.kernel
    def kernel(x, memory, old):
        thread = cute.thread_idx().x

        def update(target):
            mine = x[thread, :].load()
            cute.copy(cute.atomic(target, (0, thread, None)).add(mine), old[thread, :])
            cute.atomic(target, (1, thread, None)).add(mine)

        _on(space, memory, update)

    outputs = [np.stack([before] * 2), blank(before.shape, dtype)]
    return Case(launching(kernel, len(values)), [values], outputs)


def contended_atomics(space):
    """Many threads meet at each element, in operations whose order does not matter."""
    operations = ("add", "min", "max", "xor")

    @cute.kernel
    def kernel(x, memory):
        thread = cute.thread_idx().x

        def update(target):
            for i, operation in enumerate(operations):
                getattr(cute.atomic(target, (i, thread % 5)), operation)(x[thread])

        _on(space, memory, update)

    return Case(launching(kernel, 96), [noise(96, "i32")], [np.zeros((4, 96), np.int32)])


_SPACES = ("global", "shared")
CASES = {
    **{f"shuffle_{t}": partial(shuffles, t) for t in ("bool", "i8", "u16", "u32", "u64")},
    **{f"vote_{lanes}_lanes": partial(votes, lanes) for lanes in (32, 20)},
    **{f"redux_{t}": partial(redux, t) for t in ("i32", "u32")},
    **{f"async_store_{t}": partial(async_stores, t) for t in ("u8", "u32", "u64")},
    **{f"reductions_{t}": partial(reductions, t) for t in ("float32", "float64")},
    **{
        f"atomic_{space}_{t}": partial(atomics, t, space)
        for space in _SPACES
        for t in ("i32", "u32", "i64", "u64", "f16", "bf16", "f32", "f64")
    },
    **{
        f"atomic_vector_{space}_{t}": partial(vector_atomics, t, space)
        for space in _SPACES
        for t in ("f16", "bf16", "f32")
    },
    **{f"atomic_contended_{space}": partial(contended_atomics, space) for space in _SPACES},
}
