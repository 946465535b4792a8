"""Epilogues with inputs, several results, pairs of columns and reductions, in every kernel."""

import functools
import itertools
import pickle

import numpy as np
import pytest

import cute_py as cute
from tests.devices import on_each_device, run
from tests.ops.gemm.epilogues import CASES, check_epilogue, swiglu
from tests.ops.gemm.kernels import KERNELS
from tests.ops.gemm.products import (
    assert_right,
    assert_untouched,
    check,
    on_each_path,
    operand,
    pair,
)


def sweep(*lists, quick):
    """Return all combinations on both devices. One in `quick` is among the quick tests."""
    return [
        pytest.param(device, *values, marks=marks)
        for index, values in enumerate(itertools.product(*lists))
        for device, marks in (
            ("cpu", [pytest.mark.slow] if index % quick else []),
            ("cuda", [pytest.mark.gpu]),
        )
    ]


@pytest.mark.parametrize(("device", "kernel"), sweep(KERNELS, quick=1))
def test_the_plain_product(device, kernel):
    check(device, KERNELS[kernel], *pair(150, 208, 200, "bf16"))


@pytest.mark.parametrize(("device", "kernel", "case"), sweep(KERNELS, CASES, quick=5))
def test_each_form_in_each_kernel(device, kernel, case):
    check_epilogue(device, KERNELS[kernel], CASES[case], *pair(150, 208, 200, "bf16"))


@pytest.mark.parametrize(("device", "kernel", "form"), sweep(KERNELS, ["rows", "odd"], quick=3))
def test_a_bias_that_is_out_adds_in_place(device, kernel, form):
    a, b = pair(150, 208, 200, "bf16")
    out = operand((150, 208), "f32", form)
    before = out.copy()
    run(device, lambda a, b, out: KERNELS[kernel](a, b, out, bias=out), a, b, out)
    assert_right(out, a, b, bias=before)
    assert_untouched(out)


def product(device, *arrays, **options):
    """Return the results of `matmul` in NumPy. The arrays are A, B and the epilogue's inputs."""

    def call(a, b, *inputs):
        returned = cute.matmul(a, b, epilogue_inputs=inputs, **options)
        return [cute.to_host(x).numpy() for x in returned]

    return run(device, call, *arrays)


def reductions(x):
    kinds = cute.RowReduction, cute.ColumnReduction
    return tuple(kind(x, op) for kind in kinds for op in ("sum", "max", "min"))


def reduced(x):
    return [op(x, axis) for axis in (-1, -2) for op in (np.sum, np.max, np.min)]


@on_each_device
@on_each_path
def test_reductions_of_integers_are_exact_and_leave_out_the_padding(device, arch):
    a, b = np.full((2, 70, 1100), 127, np.int8), np.full((1100, 200), -127, np.int8)
    a[:, ::3, ::2] = 5
    with cute.target(arch):
        found = product(device, a, b, epilogue=reductions)
    for x, exact in zip(found, reduced(a.astype(np.int64) @ b), strict=True):
        np.testing.assert_array_equal(x, exact, strict=True)


@on_each_device
@on_each_path
def test_a_nan_reaches_the_reductions_of_its_row_and_column_alone(device, arch):
    a, b = np.ones((70, 16), np.float16), np.ones((16, 40), np.float16)
    term = np.zeros((70, 40), np.float32)
    term[66, 3] = np.nan
    term[5, 39] = -np.inf
    with cute.target(arch):
        found = product(device, a, b, term, epilogue=lambda x, y: reductions(x + y))
    for x, exact in zip(found, reduced(16 + term), strict=True):
        np.testing.assert_array_equal(x, exact, strict=True)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 3, 8), (3, 0, 8), (2, 3, 0)])
def test_reductions_of_empty_products(m, n, k):
    a, b = np.ones((m, k), np.float16), np.ones((k, n), np.float16)
    found = product("cpu", a, b, bias=2.0, epilogue=reductions)
    sums = np.full((m, n), 2.0)
    starts = {np.sum: 0, np.max: -np.inf, np.min: np.inf}
    expected = [op(sums, axis, initial=x) for axis in (1, 0) for op, x in starts.items()]
    assert [x.tolist() for x in found] == [x.tolist() for x in expected]


def test_a_vector_operand_drops_its_side_from_each_result():
    matrix, vector = np.arange(24.0).reshape(6, 4), np.arange(4.0)
    both = lambda x: (x, cute.RowReduction(x), cute.ColumnReduction(x))  # noqa: E731
    column = matrix @ vector
    found = product("cpu", matrix, vector, epilogue=both)
    assert [x.tolist() for x in found] == [column.tolist(), column.tolist(), column.sum()]
    found = product("cpu", vector, matrix.T, epilogue=both)
    assert [x.tolist() for x in found] == [column.tolist(), column.sum(), column.tolist()]
    assert cute.matmul(vector, matrix.T, epilogue=swiglu).shape == (3,)


def test_inputs_of_any_type_keep_it_and_are_read_on_each_call():
    a = np.eye(8, dtype=np.float16)

    def masked(x, keeps, label, shift):
        return (x + label + shift if keeps else -1.0,)

    for seed in range(2):
        random = np.random.default_rng(seed)
        keeps, labels = random.random((8, 8)) < 0.5, random.integers(9, size=(8, 1))
        (found,) = product("cpu", a, a, keeps, labels, seed, epilogue=masked)
        np.testing.assert_array_equal(found, np.where(keeps, a + labels + seed, -1))


def test_outs_may_be_given_for_some_results():
    a, second = np.ones((3, 8), np.float16), np.zeros((3, 3), np.float32)
    first, same = cute.matmul(a, a.T, (None, second), epilogue=lambda x: (x, -x))
    assert same is second and (first == 8).all() and (second == -8).all()
    with pytest.raises(cute.LaunchError, match=r"`out\[1\]` overlaps `out\[0\]`"):
        cute.matmul(a, a.T, (second, second), epilogue=lambda x: (x, x))
    assert (second == -8).all()


def test_an_input_with_a_period_of_one_head_works_as_a_batch():
    """Rotary tables are (tokens, head / 2), so each head is a product of its own."""
    x, weight = operand((20, 32), "f16"), operand((3 * 16, 32), "f16")
    check_epilogue("cpu", cute.matmul, CASES["rotary"], x, weight.reshape(3, 16, 32).mT)


@on_each_path
@pytest.mark.parametrize("case", [*CASES, "half a reduction"])
def test_static_tensors_trace(arch, case):
    shapes = {"": (), "m": (128, 1), "n": (128,), "mn": (128, 128), "mh": (128, 64)}
    halved = CASES["swiglu"]._replace(function=cute.Pairwise(lambda x: cute.ColumnReduction(x.odd)))
    function, _, inputs, _ = CASES.get(case, halved)
    a, b = cute.Tensor((128, 64), "bf16"), cute.Tensor((64, 128), "bf16")
    inputs = tuple(cute.Tensor(shapes[sides], dtype) for sides, dtype in inputs)
    call = cute.matmul(a, b, epilogue=function, epilogue_inputs=inputs)
    assert "gemm_kernel" in cute.compile(call, arch=arch).kernels[0].name


ONE, ROW = np.ones((1, 1)), np.array([[1.0, 2, 4, 8]])


def test_arithmetic_on_pairs_is_on_both_columns():
    @cute.Pairwise
    def mix(x, y, half):
        return (1 - x + y) * 2 / x - -y * half + half * x + x.odd / y

    found = cute.matmul(ONE, ROW, epilogue=mix, epilogue_inputs=(3 * ROW, ROW[:, :2]))
    x, y, half = ROW, 3 * ROW, ROW[:, :2].repeat(2)
    exact = (1 - x + y) * 2 / x + y * half + half * x + x[:, 1::2].repeat(2) / y
    np.testing.assert_allclose(found, exact, rtol=1e-15)


@pytest.mark.parametrize(
    ("epilogue", "message"),
    [
        (cute.Pairwise(lambda x, keep: x.even if keep else 0.0), "cannot be tested"),
        (cute.Pairwise(lambda x, y: x.even if y == 0 else x.odd), "cannot be tested"),
        (cute.Pairwise(lambda x, y: max(x, y)), "Pair"),
        (cute.Pairwise(lambda x, y: cute.math.exp(x)), "Pair"),
        (lambda x, y: x.even * y, "marked `@cute.Pairwise`"),
        (lambda x, y: cute.RowReduction(x) / 4, "can only return it"),
        (lambda x, y: 2 * cute.ColumnReduction(x), "can only return it"),
    ],
)
def test_pairs_and_reductions_do_not_pass_for_numbers(epilogue, message):
    with pytest.raises(cute.TraceError, match=message):
        cute.matmul(ONE, ROW, epilogue=epilogue, epilogue_inputs=(ROW > 9,))


def test_a_pairwise_method_and_a_partial():
    class Layer:
        gain = 3

        @cute.Pairwise
        def gate(self, x, shift=0):
            return self.gain * x.even * x.odd + shift

    assert cute.matmul(ONE, ROW, epilogue=Layer().gate).tolist() == [[6, 96]]
    shifted = functools.partial(Layer().gate, shift=1)
    assert cute.matmul(ONE, ROW, epilogue=shifted).tolist() == [[7, 97]]


def test_masks_and_indices_among_several_results_keep_their_types():
    a, labels = np.ones((2, 8), np.float16), np.int32([2049, 100_001])
    found = product("cpu", a, a.T, labels, epilogue=lambda x, y: (x, x > 0, y))
    assert [x.dtype for x in found] == [np.float16, np.bool_, np.int32]
    assert found[1].all() and (found[2] == labels).all()


def test_integers_do_not_wrap_unseen():
    a, large = np.full((4, 64), 100, np.int8), np.full(4, 2**40)
    (squares,) = product("cpu", a, a.T, epilogue=lambda x: (cute.RowReduction(x * x),))
    assert (squares == 4 * 640_000**2).all()
    options = {"epilogue": lambda x, y: x + y, "epilogue_inputs": (large,)}
    assert (cute.matmul(a, a.T, out_dtype="i64", **options) == 2**40 + 640_000).all()
    with pytest.raises(cute.CuteError, match="overflows int32"):
        cute.matmul(a, a.T, **options)


def test_a_pairwise_function_can_be_pickled():
    assert pickle.loads(pickle.dumps(swiglu)) is swiglu
    assert pickle.loads(pickle.dumps(cute.Pairwise(sum))) == cute.Pairwise(sum)
