"""The L2 cache's eviction priorities on loads, stores and `cp.async`."""

import pickle
import re

import numpy as np
import pytest

import cute_py as cute
from cute_py.atoms import async_copy, load_store, vector_copy
from cute_py.hardware import Space
from tests.devices import on_each_device, run

COUNT = 1024


@cute.kernel
def relay_kernel(x, y, load, store):
    width = load.values
    shared = cute.make_smem_tensor(32 * width, x.dtype)
    thread = cute.thread_idx().x
    own = cute.local_tile(shared, width, thread)
    for step in cute.range(cute.ceil_div(x.shape[0], 32 * width)):
        cute.copy(load, cute.local_tile(x, width, 32 * step + thread), own)
        if load.instruction:
            cute.cp_async_commit()
            cute.cp_async_wait()
        cute.copy(store, own, cute.local_tile(y, width, 32 * step + thread))


@cute.jit
def relay(x, y, factory, bits: cute.Constexpr, evict):
    atoms = factory(x.dtype, bits, evict=evict), vector_copy(x.dtype, bits, evict=evict)
    relay_kernel.launch(x, y, *atoms, grid=1, block=32)


@on_each_device
@pytest.mark.parametrize("evict", ["first", "last"])
@pytest.mark.parametrize("bits", [32, 128])
@pytest.mark.parametrize("factory", [vector_copy, async_copy])
def test_hints_change_no_values(device, factory, bits, evict):
    x, y = np.arange(COUNT, dtype=np.float32), np.zeros(COUNT, np.float32)
    run(device, relay, x, y, factory, bits, evict)
    np.testing.assert_array_equal(y, x)


@pytest.mark.parametrize("evict", ["first", "last"])
@pytest.mark.parametrize("bits", [32, 128])
@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90a"])
@pytest.mark.parametrize("factory", [vector_copy, async_copy])
def test_hints_assemble_where_the_target_has_them(nvrtc, factory, arch, bits, evict):
    if (factory, arch) == (async_copy, "sm_75"):
        return
    x = cute.Tensor(COUNT, "f32", dynamic=True)
    asm = cute.compile(relay, x, x, factory, bits, evict, arch=arch).asm
    hints = re.findall(r"(ld|st|cp)\S*\.L2::cache_hint", asm["ptx"])
    assert set(hints) == (
        set() if arch == "sm_75" else {"st", "cp" if factory is async_copy else "ld"}
    )
    assert ("0x12f00000" if evict == "first" else "0x14f00000") in asm["sass"] or arch == "sm_75"


@cute.kernel
def stages_kernel(x, y):
    shared = cute.make_smem_tensor((512, 4), x.dtype)
    thread = cute.thread_idx().x
    atom = async_copy(x.dtype, evict="first")
    stage = 0
    for step in cute.range(x.shape[0] // 512, unroll=1):
        own = cute.local_tile(shared[None, stage], 4, thread)
        cute.copy(atom, cute.local_tile(x, 4, 128 * step + thread), own)
        cute.cp_async_commit()
        cute.cp_async_wait()
        y[128 * step + thread] = own[0]
        stage = 0 if stage == 2 else stage + 1


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_120"])
def test_a_hinted_cp_async_has_no_uniform_register_in_its_shared_address(nvrtc, arch):
    x = cute.Tensor(COUNT, "f32", dynamic=True)
    sass = cute.compile(stages_kernel, x, x, grid=1, block=128, arch=arch).asm["sass"]
    addresses = re.findall(r"LDGSTS\S* (\[.*?\])", sass)
    assert addresses and not any("UR" in address for address in addresses)


@pytest.mark.parametrize("factory", [vector_copy, async_copy])
def test_a_hinted_atom_is_a_value(factory):
    atom = factory("f16", 64, evict="last")
    assert pickle.loads(pickle.dumps(atom)) == atom != factory("f16", 64)
    assert "evict='last'" in repr(atom)
    with pytest.raises(cute.TraceError, match="`evict` is one of 'normal', 'first', 'last'"):
        factory("f16", evict="soon")


def test_only_global_memory_takes_a_hint():
    @cute.kernel
    def kernel():
        shared = cute.make_smem_tensor(4, "f32")
        cute.copy(vector_copy("f32", evict="first"), shared, cute.make_fragment_like(shared))

    with pytest.raises(cute.TraceError, match="is for global memory"):
        kernel.launch(grid=1, block=1)
    with pytest.raises(cute.TraceError, match="not for shared memory"):
        load_store.load(Space.SHARED, cute.float32, 1, "first")
