"""`Gemm`, `CtaTile` and `auto_tile`."""

import inspect
import itertools
import pickle
import random
import re

import numpy as np
import pytest

import cute_py as cute
from cute_py import CtaTile, Gemm
from tests.devices import on_each_device
from tests.ops.gemm.products import (
    assert_right,
    check,
    fused,
    numpy_type,
    on_each_device_slowly,
    on_each_path,
    pair,
)

EIGHT, FOUR = CtaTile(256, [4, 2, 1]), CtaTile(128, [2, 2, 1])
USUAL = Gemm(EIGHT, 128, 128, 32)


@on_each_device
@on_each_path
def test_is_called_as_matmul_is(device, arch):
    with cute.target(arch):
        check(device, USUAL, *pair(130, 72, 100, "f16", ("rows", "rows")), **fused(130, 72))


def test_has_the_parameters_of_matmul_in_a_host_function_too():
    assert inspect.signature(USUAL.__call__) == inspect.signature(cute.matmul)
    a, b = pair(8, 8, 16, "f16")
    assert_right(cute.jit(lambda a, b: USUAL(a, b=b, bias=2.0))(a, b), a, b, bias=2.0)


@on_each_device_slowly
@pytest.mark.parametrize(
    ("gemm", "dtype", "result", "forms"),
    [
        (Gemm(EIGHT, 64, 96, 16, stages=2, cluster=2), "bf16", "bf16", ("columns", "rows")),
        (Gemm(EIGHT, 128, 64, 32), "s8", "s32", ("rows", "columns")),
        (Gemm(CtaTile(256, [2, 2, 2]), 64, 64, 64), "f16", "f16", ("columns", "rows")),
        (Gemm(CtaTile(96, [1, 1, 3]), 48, 16, 96), "bf16", "bf16", ("columns", "rows")),
        (Gemm(CtaTile(96, [3, 1, 1]), 96, 48, 48, stages=5), "f16", "f16", ("columns", "rows")),
        (Gemm(CtaTile(128, [1, 2, 2]), 16, 64, 8), "f32", "f32", ("rows", "rows")),
        (Gemm(FOUR, 32, 96, 12), "f64", "f64", ("rows", "columns")),
        (Gemm(CtaTile(1024, [8, 4, 1]), 128, 64, 32), "e4m3", "bf16", ("rows", "columns")),
    ],
    ids=str,
)
def test_arrangements(device, gemm, dtype, result, forms):
    with cute.target("sm_90a"):
        check(
            device,
            gemm,
            *pair(gemm.m + 9, gemm.n + 8, 7 * gemm.k - 4, dtype, forms),
            result,
            repeats=2,
        )


@pytest.mark.parametrize(
    ("gemm", "arch", "instruction", "threads"),
    [(USUAL, "sm_90a", "wgmma", 384), (USUAL, "sm_80", "mma.sync", 256)],
)
def test_declared_tensors_compile(nvrtc, gemm, arch, instruction, threads):
    a, b = cute.Tensor((512, 256), "f16"), cute.Tensor((256, 100), "f16", cute.ColMajor)
    ptx = cute.compile(gemm(a, b), arch=arch).asm["ptx"]
    assert instruction in ptx
    assert re.search(rf"ntid {threads}\b", ptx)


def test_equal_gemms_share_their_traces(capsys):
    for gemm in USUAL, Gemm(CtaTile(256, (4, 2, 1)), np.int64(128), 128, 32), None:
        gemm = gemm or pickle.loads(pickle.dumps(USUAL))
        gemm(*pair(8, 8, 8, "f16"), epilogue=lambda x: print("traced") or x)
    assert capsys.readouterr().out == 2 * "traced\n"  # for its results' types, and in the kernel


@pytest.mark.parametrize(
    ("threads", "asked", "result"),
    [(256, [4, 2, 2], [4, 2, 1]), (256, [2, 2, 4], [2, 2, 2]), (64, [4, 4, 4], [2, 1, 1])],
)
def test_too_many_warps_are_halved(threads, asked, result):
    with pytest.warns(UserWarning, match=re.escape(f"CtaTile({threads}, {result})")) as caught:
        assert CtaTile(threads, asked) == CtaTile(threads, result)
    assert [warning.filename for warning in caught] == [__file__]


def called(gemm, dtype="f16"):
    with cute.target("sm_86"):
        gemm(*pair(8, 8, 8, dtype))


@pytest.mark.parametrize(
    ("make", "nearest"),
    [
        (lambda: CtaTile(100, [2, 2, 1]), FOUR),
        (lambda: CtaTile(2048, [8, 8, 1]), CtaTile(1024, [8, 4, 1])),
        (lambda: CtaTile(256, [2, 2, 1]), FOUR),
        (lambda: Gemm(EIGHT, 100, 130, 32), USUAL),
        (lambda: Gemm(FOUR, 256, 256, 32), Gemm(FOUR, 128, 128, 32)),
        (lambda: Gemm(FOUR, 64, 64, 32, stages=1), Gemm(FOUR, 64, 64, 32, stages=2)),
        (lambda: Gemm(EIGHT, 64, 64, 32, cluster=3), Gemm(EIGHT, 64, 64, 32, cluster=2)),
        (lambda: called(Gemm(EIGHT, 128, 128, 32, cluster=2)), USUAL),
        (lambda: called(Gemm(EIGHT, 128, 128, 24)), USUAL),
        (lambda: called(Gemm(FOUR, 128, 128, 64, stages=8)), Gemm(FOUR, 128, 128, 64, stages=3)),
        (lambda: called(Gemm(FOUR, 128, 128, 256)), Gemm(FOUR, 128, 128, 96)),
        (lambda: called(Gemm(FOUR, 128, 128, 16), "f64"), Gemm(FOUR, 128, 64, 16)),
        (lambda: called(Gemm(EIGHT, 64, 256, 16), "f64"), Gemm(EIGHT, 64, 128, 16)),
        (lambda: cute.auto_tile(100, 40, 50, 32), "max_size=64"),
    ],
)
def test_impossible_choices_name_the_nearest(make, nearest):
    with pytest.raises(cute.LayoutError, match=re.escape(f"possible is {nearest}.")) as raised:
        make()
    assert raised.value.line.file == __file__


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(x, marks=pytest.mark.slow) for x in range(1, 30))]
)
def test_the_nearest_is_itself_possible(seed):
    """It runs, and gives the right product."""

    def mended(text, use):
        try:
            use(eval(text))
        except cute.LayoutError as error:
            text = re.fullmatch(r"The nearest possible is (.*)\.", error.advice)[1]
            use(eval(text))
        return text

    pick = random.Random(seed).choice
    assert mended("Gemm(FOUR, 250, 250, 64)", repr) == repr(Gemm(FOUR, 128, 128, 64))
    for _ in range(5):
        warps = pick([[4, 2, 1], [8, 1, 1], [2, 2, 2], [1, 1, 3], [1, 1, 32], [1, 8, 4], [3, 1, 1]])
        cta = mended(f"CtaTile({32 * cute.size(tuple(warps)) + pick([0, -5, 5, 64])}, {warps})", id)
        tile = ", ".join(str(pick([8, 64, 100, 250, 256, 2000])) for _ in "mnk")
        options = f"stages={pick([None, 1, 8, 40])}, cluster={pick([1, 2, 3, 16])}"
        a = np.ones((16, 16), numpy_type(pick(["f16", "f32", "f64", "s8", "e4m3"])))

        def multiply(gemm, a=a):
            assert (gemm(a, a.T) == 16).all()

        with cute.target(pick(["sm_86", "sm_90a"])):
            mended(mended(f"Gemm({cta}, {tile}, {options})", id), multiply)


@pytest.mark.parametrize("n", [16, 32, 128])
def test_by_default_wgmma_gets_all_the_stages_that_fit_and_may_be_asked_for(nvrtc, n):
    a, b = (cute.Tensor((256, 256), "f16", x) for x in (cute.RowMajor, cute.ColMajor))
    call = Gemm(CtaTile(128, [4, 1, 1]), 64, n, 64)(a, b)
    (kernel,) = cute.compile(call, arch="sm_90a").kernels
    stage = 2 * (64 + n) * 64
    is_full = kernel.shared_bytes + stage > 227 * 1024 - cute.pipeline.BARRIER_BYTES
    assert is_full or kernel.shared_bytes // stage == cute.pipeline.MAX_STAGES


@pytest.mark.parametrize(
    "make",
    [
        lambda: CtaTile(128, [2, 2]),
        lambda: CtaTile(128, [4, 0, 1]),
        lambda: Gemm(128, 64, 64, 32),
        lambda: Gemm(FOUR, 64.5, 64, 32),
        lambda: cute.auto_tile(-1),
        lambda: cute.auto_tile(64, multiple_of=8, granularity=16),
    ],
)
def test_malformed_choices(make):
    with pytest.raises(cute.LayoutError):
        make()


def test_auto_tile_has_the_fewest_tiles_and_then_the_least_overhang():
    for extent, (least, most, unit) in itertools.product(
        range(1, 600, 7), [(1, 256, 16), (40, 130, 32), (64, 64, 8)]
    ):
        sizes = [x for x in range(least, most + 1) if x % unit == 0]
        best = min((-(-extent // x), x) for x in sizes)[1]
        assert cute.auto_tile(extent, min_size=least, max_size=most, multiple_of=unit) == best
        assert cute.auto_tile(extent, least, most, granularity=unit) == best
