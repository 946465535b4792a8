"""What a GPU does where NVIDIA's manuals are silent. Each probe returns what it saw.

The simulator refuses most of these kernels, so they are kept as observations and never replayed.
"""

from functools import partial
from unittest import mock

import numpy as np

import cute_py as cute
from cute_py.atoms import Instruction
from cute_py.dsl import typed
from cute_py.dsl.trace import kernel_trace
from cute_py.ir import Symbol
from cute_py.runtime import driver
from cute_py.runtime.driver import tensor_map
from tests.recordings import tma
from tests.recordings.case import Case, blank, copy_together, numbered

_MAP_ADDRESS = Instruction("map_address", "mov.b64 $address, $map;", outputs=("address",))
_PATIENT_WAIT = """
.reg .b32 tries;
.reg .pred again;
mov.b32 tries, 0;
RETRY:
nanosleep.u32 10000;
mbarrier.test_wait.parity.shared::cta.b64 $done, [$barrier], 0;
add.s32 tries, tries, 1;
setp.lt.and.s32 again, tries, 2000, !$done;
@again bra RETRY;
"""


def _load_once(x, box, swizzle, padding=0):
    """Return shared memory after one load, whether its bytes came, and where the map was.

    The wait gives up, so a wrong guess cannot hang. `padding` pointers come before the map.
    """

    @cute.kernel
    def kernel(spares, copy, y, facts):
        [full], shared = tma.barriers(1), tma.staged(y)
        cute.sync_threads()
        if cute.thread_idx().x == 0:
            full.arrive(expect_bytes=copy.tile_bytes)
            tma.load_box(copy, (0, 0), shared, full)
        facts[0] = cute.inline_ptx(_PATIENT_WAIT, done=cute.bool_, barrier=full)
        copy_together(shared, y)
        address = Symbol("address", cute.uint64)
        kernel_trace().call(_MAP_ADDRESS, address=address, map=copy.map)
        facts[1] = typed(address)
        for spare in spares:
            spare[0] = 0

    @cute.jit
    def host(x, y, facts, *spares):
        kernel.launch(spares, tma.mapped(x, box, swizzle), y, facts, grid=1, block=32)

    outputs = [np.zeros(2048, np.uint16), blank(2, "u64"), *[blank(1, "u8")] * padding]
    shared, (done, address), *_ = Case(host, [x], outputs).run("cuda")
    return shared, bool(done), int(address)


def tensor_map_alignment():
    """The emitter aligns maps to 64 bytes, where CUDA 13's header asks for 128."""
    x, seen = numbered((8, 64), "u16"), []
    for padding in (0, 4):  # each tensor takes 16 bytes of parameters
        shared, done, address = _load_once(x, x.shape, 0, padding)
        is_right = done and bool((shared[: x.size] == x.ravel()).all())
        seen.append({"address mod 128": address % 128, "loads rightly": is_right})
    return seen


def small_tensor_bit():
    """The library clears a bit of small tensors' maps. Does the driver set it, and to what end?"""
    gpu, dtype, x = driver.gpu(0), cute.uint8, numbered((8, 64), "u16")
    memory = cute.to_device(np.zeros(1 << 20, np.uint8))

    def is_set(kib):
        pointer = memory.engine.array.pointer
        data = tensor_map.encode_tensor_map(gpu, dtype, pointer, (1024, kib), (1024,), (64, 8), 0)
        return bool(int.from_bytes(data, "little") >> tensor_map._SMALL_TENSOR_BIT & 1)

    cleared = _load_once(x, (16, 64), 128)
    with mock.patch.object(tensor_map, "_LAST_AFFECTED_DRIVER", 0):
        kept = _load_once(x, (16, 64), 128)
        bits = {f"{kib} KiB": is_set(kib) for kib in (1, 64, 127, 128, 1024)}
    is_same = cleared[1] and kept[1] and bool((cleared[0] == kept[0]).all())
    return {"the driver sets it": bits, "a load is the same with it": is_same}


def narrow_box(row_bytes, swizzle):
    """The library refuses rows narrower than the swizzle. Where would their 16-byte chunks go?"""
    shared, done, _ = _load_once(numbered((8, row_bytes // 2), "u16"), (8, row_bytes // 2), swizzle)
    firsts = shared[::8].tolist()
    places = [firsts.index(x) if x in firsts else None for x in range(1, 4 * row_bytes, 8)]
    return {"the box's bytes end the phase": done, "place of each chunk": places}


def store_clipping():
    """The library refuses rows that end inside 16 bytes, expecting a store to fill those."""
    seen = {}
    for dtype, columns in (("u8", 17), ("u16", 10), ("u32", 5), ("u32", 8)):
        [y] = tma.store((2, columns), (2, 32), [(0, 0)], dtype).run("cuda")
        written = y[0] != blank(1, dtype)
        seen[f"columns written of {columns} x {dtype}"] = int(written.sum())
    return seen


def exit_after_store(wait):
    """Shipped kernels exit once a store has been read. Later blocks reuse its shared memory."""
    blocks, box = 1024, (256, 128)

    @cute.kernel
    def kernel(copy):
        shared, block = cute.make_smem_tensor(copy.smem_layout, cute.int32), cute.block_idx().x
        for row in cute.range(box[0]):
            shared[box[0] - 1 - row, cute.thread_idx().x] = block
        cute.fence_proxy_async()
        cute.sync_threads()
        if cute.thread_idx().x == 0:
            cute.copy(copy, shared, cute.local_tile(copy.tensor, box, (block, 0)))
            cute.tma_store_commit()
            if wait:
                cute.tma_store_wait(read=True)

    @cute.jit
    def host(y):
        kernel.launch(tma.mapped(y, box), grid=blocks, block=box[1])

    [y] = Case(host, [], [blank((blocks * box[0], box[1]), "i32")]).run("cuda")
    wrong = y.reshape(blocks, -1) != np.arange(blocks)[:, None]
    return {"elements": y.size, "wrong": int(wrong.sum())}


PROBES = {
    "tensor_map_alignment": tensor_map_alignment,
    "small_tensor_bit": small_tensor_bit,
    "store_clipping": store_clipping,
    "exit_once_a_store_is_read": partial(exit_after_store, True),
    "exit_without_waiting_for_a_store": partial(exit_after_store, False),
    "box_of_32_bytes_in_swizzle_128": partial(narrow_box, 32, 128),
    "box_of_64_bytes_in_swizzle_128": partial(narrow_box, 64, 128),
}
