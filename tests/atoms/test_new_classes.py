"""An atom of a new class brings its own lowering, so `gemm` and `copy` need not know of it."""

import numpy as np
import pytest

import cute_py as cute
from cute_py import Layout, atoms
from cute_py.atoms import CopyOp, TensorSlice, load_store
from cute_py.hardware import Space
from tests.devices import on_each_device, run

ONE = Layout((1, 1))


class SharedAccumulator(atoms.MmaAtom):
    """One thread's multiply-add, whose accumulator stays outside its registers."""

    def space_of(self, matrix):
        return Space.SHARED if matrix == "C" else Space.REGISTER

    def lower_gemm(self, builder, operands):
        rows, columns, depth = operands.repeats
        fma, total = atoms.fma("f32").instruction, cute.make_rmem_tensor(1, "f32")
        for n, m in np.ndindex(columns, rows):
            total[0] = cute.math.where(operands.accumulate, operands.d[0, m, n], 0.0)
            for k in range(depth):
                a, b = (
                    TensorSlice(operands.a, m + rows * k),
                    TensorSlice(operands.b, n + columns * k),
                )
                builder.issue(fma, d=TensorSlice(total), a=a, b=b)
            operands.d[0, m, n] = total[0]


SHARED_ACCUMULATOR = SharedAccumulator(
    "shared_fma", (1, 1, 1), *[cute.float32] * 3, Layout(1), ONE, ONE, ONE
)


@cute.kernel
def multiply(a, b, c, make_accumulator):
    mma = cute.make_tiled_mma(SHARED_ACCUMULATOR, (2, 2, 1))
    thread = mma.get_slice(cute.thread_idx().x)
    a, b, c = (cute.local_tile(x, (4, 4), (0, 0)) for x in (a, b, c))
    acc = thread.partition_C(make_accumulator((4, 4), "f32"))
    tA, tB = thread.partition_A(a).load(), thread.partition_B(b).load()
    acc.fill(1)
    cute.gemm(mma, acc, tA, tB, acc)
    cute.copy(acc, thread.partition_C(c))


@on_each_device
def test_an_mma_atom_with_its_accumulator_in_shared_memory(device):
    a, b, c = np.arange(48, dtype=np.float32).reshape(3, 4, 4).copy()
    run(device, multiply.launch, a, b, c, cute.make_smem_tensor, grid=1, block=4)
    np.testing.assert_array_equal(c, a @ b.T + 1)


def test_gemm_holds_the_operands_to_the_spaces_that_the_atom_states():
    a = np.zeros((4, 4), np.float32)
    with pytest.raises(cute.TraceError, match="takes a shared tensor as `d`"):
        multiply.launch(a, a, a.copy(), cute.make_rmem_tensor, grid=1, block=4)


class ReversedStore(CopyOp):
    """Stores registers in reverse order."""

    def lower_copy(self, builder, operands):
        source, destination, pred, _ = operands
        store = load_store.store(Space.GLOBAL, source.dtype, 1)
        count = cute.size(source)
        for index in range(count):
            address = TensorSlice(destination, count - 1 - index)
            conditions = builder.enabled(pred, index), builder.in_bounds(address)
            builder.issue(store, *conditions, address=address, value=source[index])


@on_each_device
def test_a_copy_of_a_new_class_is_masked_and_known_to_write(device):
    @cute.kernel
    def reverse(x, y):
        held = cute.local_tile(x, 4, 0).load()
        cute.copy(ReversedStore(), held, cute.local_tile(y, 4, 0), pred=held != 3)

    x, y = np.int32([1, 2, 3, 4]), np.zeros(4, np.int32)
    run(device, reverse.launch, x, y[:3], grid=1, block=1)
    assert y.tolist() == [4, 0, 2, 0]
