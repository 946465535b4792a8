"""`printf` prints what Python would."""

import ctypes

import numpy as np
import pytest

import cute_py as cute
from tests.devices import on_each_device, run

AWKWARD = "100% \"a\" 'b' \\n $x $$ $x[0] %d %s ??/ é 漢 {{}} {}"
INTEGERS = "{0} {0:5d}|{0:<5}|{0:+} {0:05} {1} {2:#x} {2:#010x} {2:X} {2:o} {3} {4} {5} {name}"
FLOATS = "{0} {0:.3f} {0:10.2e} {0:<8g}| {1:.17g} {2} {3:06.1f} {4} {4:G} {0:.{5}f}"


@cute.kernel
def prints(ints, floats, matrix):
    if cute.thread_idx().x == 1:
        n, x = ints[0], floats[0]
        cute.printf(AWKWARD, n)
        unsigned = cute.uint64(n)
        cute.printf(
            INTEGERS, cute.int8(n), ints[1], cute.uint8(n), unsigned, n < 0, n > 0, name="5%"
        )
        cute.printf(FLOATS, x, cute.float64(x), cute.bfloat16(x), floats[1], floats[2], 1)
        rows = matrix.shape[0]
        cute.printf(
            "{} {} {}\n", (n, (cute.Var(x), None)), cute.Layout((rows, (2, 2))), cute.Layout(4)
        )
        cute.printf("{:.1f}", cute.local_tile(matrix, (2, 3), (0, 0)))
        cute.printf("done")


def operands():
    floats = np.array([1.5, -np.inf, -np.nan], np.float32)
    return np.array([-7, 1 << 40]), floats, np.arange(6, dtype=np.float32).reshape(2, 3)


@on_each_device
def test_printf_matches_python(device, capfd):
    run(device, prints.launch, *operands(), grid=1, block=32)
    if device == "cuda":
        ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out.splitlines() == [
        AWKWARD.format(-7),
        INTEGERS.format(-7, 1 << 40, 249, (1 << 64) - 7, True, False, name="5%"),
        FLOATS.format(1.5, 1.5, 1.5, -np.inf, np.nan, 1).replace("-00inf", "  -inf"),
        "(-7, (1.5, None)) (2,(2,2)):(1,(2,4)) 4:1",
        "[[0.0, 1.0, 2.0], [3.0, 4.0, 5.0]]",
        "done",
    ]


def test_printf_compiles(nvrtc):
    compiled = cute.compile(lambda *xs: prints.launch(*xs, grid=1, block=32), *operands())
    assert b"vprintf" in compiled.asm["cubin"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: cute.printf(f"x is {x[0]}"), "f-string"),
        (lambda x: cute.printf("x is " + str(x[0])), "f-string"),
        (lambda x: cute.printf("{}", f"{x[0]:3}"), "f-string"),
        (lambda x: cute.printf("%d", x[0]), "not with `%`"),
        (lambda x: cute.printf("{} {}", x[0]), "does not suit"),
        (lambda x: cute.printf("{:x}", x[0]), "unsigned"),
        (lambda x: cute.printf("{:^9}", x[0]), "cannot show"),
        (lambda x: cute.printf("{}", cute.local_tile(x, 33, 0)), "at most 32"),
        (lambda x: cute.printf(x[0]), "starts with a format"),
    ],
)
def test_printf_refuses_what_it_cannot_show(body, message):
    with pytest.raises(cute.TraceError, match=message):
        cute.kernel(body).launch(np.zeros(4, np.int32), grid=1, block=1)


def test_printf_warns_that_it_serialises_wgmma():
    @cute.kernel
    def kernel():
        mma = cute.make_tiled_mma(
            cute.atoms.by_name("SM90_64x8x16_F32F16F16_SS"), cute.Layout((1, 1, 1))
        )
        thread = mma.get_slice(cute.thread_idx().x)
        a, b = (
            cute.make_smem_tensor(cute.make_smem_layout((n, 16), "f16"), "f16") for n in (64, 8)
        )
        acc = cute.make_rmem_tensor(((2, 2, 1), 1, 1), "f32")
        if cute.thread_idx().x == 0:
            a.fill(1)
            b.fill(1)
        cute.fence_proxy_async()
        cute.sync_threads()
        cute.gemm(mma, acc, thread.partition_A(a), thread.partition_B(b), acc, accumulate=False)
        cute.wgmma_wait()
        cute.printf("issued")

    with pytest.warns(RuntimeWarning, match="one at a time"):
        kernel.launch(grid=1, block=128)
