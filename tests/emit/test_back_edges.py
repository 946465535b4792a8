"""A wgmma whose A is in registers must end before its loop goes round."""

import numpy as np
import pytest

import cute_py as cute
from tests.devices import on_each_device, run

STEPS = 64


@cute.kernel
def repeated_product(a, out, changes: cute.Constexpr):
    """By the PTX, each wgmma may run on until the next iteration's wait."""
    mma = cute.make_tiled_mma(cute.atoms.warpgroup_mma("f16", 256, a_in_registers=True))
    mine = mma.get_slice(cute.thread_idx().x)
    ones = cute.make_smem_tensor(cute.make_smem_layout((256, 64), "f16"), cute.float16)
    for i in cute.range(cute.thread_idx().x, 256 * 64, 128):
        ones[i] = 1
    cute.fence_proxy_async()
    cute.sync_threads()
    target = mine.partition_C(cute.local_tile(out, (64, 256), (0, 0)))
    acc = cute.zeros_like(target)
    first = mine.partition_A(cute.local_tile(a, (64, 64), (0, 0))).load()
    operand = first.load()
    for step in cute.range(STEPS, unroll=1):
        later = first + cute.float16(step)
        cute.wgmma_wait()
        if changes:
            operand.store(later)
        cute.gemm(mma, acc, operand, mine.partition_B(ones), acc)
    cute.wgmma_wait()
    cute.copy(acc, target)


@pytest.mark.parametrize("changes", [False, True])
def test_only_an_operand_that_the_loop_writes_gets_a_wait(nvrtc, changes):
    tensors = cute.Tensor((64, 64), "f16"), cute.Tensor((64, 256), "f32")
    launch = repeated_product.launch(*tensors, changes, grid=1, block=128)
    assert cute.compile(launch, arch="sm_90a").asm["ptx"].count("wgmma.wait_group") == 2 + changes


@on_each_device
def test_the_product_is_right(device):
    a = np.random.default_rng(0).integers(-3, 4, (64, 64)).astype(np.float16)
    out = np.zeros((64, 256), np.float32)
    with cute.target("sm_90a"):
        run(device, repeated_product.launch, a, out, True, grid=1, block=128)
    expected = STEPS * a.sum(1, dtype=float) + 64 * sum(range(STEPS))
    np.testing.assert_array_equal(out, np.broadcast_to(expected[:, None], out.shape))
