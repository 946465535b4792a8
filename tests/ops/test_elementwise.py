"""`elementwise` and `gelu`, against NumPy in float64."""

import functools
import math
import operator

import ml_dtypes
import numpy as np
import pytest

import cute_py as cute
from cute_py.ops import elementwise, gelu
from tests.devices import normal, on_each_device, run
from tests.ops.gemm.products import on_each_device_slowly


def leaky_sum(x, y):
    if x + y > 0:
        return x + y
    return (x + y) / 4


@on_each_device
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((37, 71), (37, 71)),
        ((3,), (3,)),
        ((9, 40), (40,)),
        ((9, 40), (9, 1)),
        ((2, 1, 6), (5, 1)),
        ((), (7, 3)),
        ((), ()),
        ((0, 3), (1, 3)),
    ],
    ids=str,
)
def test_shapes_broadcast_and_functions_branch(device, first, second):
    x, y = normal(first, np.float16), normal(second, np.float16, 1)
    total = x.astype(np.float32) + y
    expected = np.where(total > 0, total, total / 4).astype(np.float16)
    np.testing.assert_array_equal(run(device, elementwise, leaky_sum, x, y), expected, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, 1:],
        lambda x: x[::-1, ::-2],
        lambda x: x.T,
        lambda x: x.ravel()[3:],
        lambda x: x[:, :12],
    ],
)
def test_any_strides_in_and_out(view):
    x, memory = normal((10, 24)), normal((10, 24), seed=1)
    expected = memory.copy()
    view(expected)[...] = -view(x)
    elementwise(operator.neg, view(x), out=view(memory))
    np.testing.assert_array_equal(memory, expected)
    np.testing.assert_array_equal(elementwise(operator.neg, view(x)), -view(x))


def test_the_result_lies_as_the_first_whole_operand_does():
    x = normal((2, 4, 5, 3)).transpose(0, 3, 1, 2)
    assert elementwise(operator.add, normal((3, 1, 1)), x).strides == x.strides


@on_each_device
def test_out_may_be_an_input(device):
    x, y = normal(5001), normal(5001, seed=1)
    expected = x * y
    run(device, elementwise, operator.mul, x, y, out=x)
    np.testing.assert_array_equal(x, expected)


def test_narrow_floats_round_once():
    x = np.array([300, 1e-4], np.float16)
    np.testing.assert_array_equal(elementwise(lambda v: v * v / v, x), x, strict=True)
    wide = elementwise(lambda v: v * v, x, out=np.empty(2, np.float32))
    np.testing.assert_array_equal(wide, x.astype(np.float32) ** 2)


@pytest.mark.parametrize(
    ("function", "operands", "expected"),
    [
        (operator.add, ("f16", "bf16"), np.float32(6)),
        (operator.add, ("f16", "f64"), np.float64(6)),
        (operator.add, ("i32", "bf16"), ml_dtypes.bfloat16(6)),
        (operator.add, ("f16", 0.5), np.float16(3.5)),
        (operator.mul, (0.1, "f64"), np.float64(0.1) * 3),
        (operator.add, ("u8", 2), np.uint8(5)),
        (operator.add, ("u32", 2), np.uint32(5)),
        (operator.add, ("u32", 1 << 31), np.uint32(3 + (1 << 31))),
        (operator.add, ("u64", 1 << 40), np.uint64(3 + (1 << 40))),
        (operator.add, ("i8", 127), np.int8(-126)),
        (operator.lt, ("i8", 1000), np.True_),
        (operator.gt, ("u32", -1), np.True_),
        (operator.truediv, ("u8", 256), np.float32(3 / 256)),
        (lambda x, n: x.to(cute.int32) + n, ("i8", 1000), np.int32(1003)),
        (lambda x, n: (x + n).to(cute.int8), ("i8", 1000), np.int8(-21)),
        (operator.add, ("bool", "bool"), np.int32(2)),
        (lambda x: cute.math.where(x > 0, 0.1, 0.2), ("f64",), np.float64(0.1)),
        (lambda x: x * cute.math.where(x < 0, 1, 1e-300), ("f64",), np.float64(3 * 1e-300)),
        (lambda x: cute.math.where(x > 0, 0.1, 0.2), ("f32",), np.float32(0.1)),
        (lambda x, a, b: a / b if x > 0 else b, ("f64", 0.1, 0.3), np.float64(0.1 / 0.3)),
        (operator.mul, ("i64", 1 << 40), np.int64(3 << 40)),
        (operator.truediv, ("i32", 2), np.float32(1.5)),
        (operator.gt, ("f16", 2), np.True_),
        (max, ("f32", 7, "f32"), np.float32(7)),
        (lambda x: x.to(cute.int8), ("f32",), np.int8(3)),
        (lambda x: 1.5, ("f16",), np.float16(1.5)),
        (lambda x, flag: x if flag else -x, ("f32", False), np.float32(-3)),
        (functools.partial(leaky_sum, -5), ("f32",), np.float32(-0.5)),
    ],
)
def test_types(function, operands, expected):
    given = [
        (normal(2, x) * 0 + 3).astype(normal(2, x).dtype) if isinstance(x, str) else x
        for x in operands
    ]
    np.testing.assert_array_equal(elementwise(function, *given), np.full(2, expected), strict=True)


@pytest.mark.parametrize(
    ("dtype", "number"), [(np.int8, 128), (np.uint8, -1), (np.uint32, -1), (np.int32, 1 << 31)]
)
def test_an_int_that_does_not_fit_the_result_never_wraps(dtype, number):
    x = np.array([0, 3], dtype)
    np.testing.assert_array_equal(elementwise(operator.add, x, 1), x + 1, strict=True)
    for out in (None, x):
        with pytest.raises(
            cute.LaunchError, match=f"is {number}, which does not fit the {x.dtype}"
        ):
            elementwise(operator.add, x, number, out=out)
    wide = elementwise(operator.add, x, number, out=np.empty(2, np.int64))
    assert wide.tolist() == [number, number + 3]


def stepped(x, n):
    total = 0.0
    for _ in range(n):
        total += 0.1
    if x > 0:
        return total
    return 0.7


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: 0.1 if x > 0 else 0.2,
        lambda x, n: math.pi,
        lambda x, n: x * (1 / n),
        lambda x, n: (x > 0) * 0.1 + n * 0.3,
        lambda x, n: x * cute.math.sqrt(n) + float(n) / 7,
        lambda x, n: x * cute.math.where(n > 2, 0.1, 0.2),
        stepped,
    ],
)
def test_untyped_floats_beside_float64_keep_all_bits(function):
    x, n = np.array([1 / 3, -2 / 3]), np.array([3, 2], np.int32)
    expected = list(map(function, x.tolist(), n.tolist()))
    np.testing.assert_allclose(elementwise(function, x, n), expected, rtol=1e-15)


def test_untyped_floats_in_a_float64_epilogue_keep_all_bits():
    found = cute.matmul(np.eye(2), np.eye(2), epilogue=lambda v: 0.1 if v > 0 else 0.2)
    assert found.tolist() == [[0.1, 0.2], [0.2, 0.1]]


def test_the_function_sees_no_padding():
    x = np.arange(1, 20, dtype=np.int32)
    np.testing.assert_array_equal(elementwise(operator.floordiv, 100, x), 100 // x)


def test_later_calls_see_new_sizes_numbers_and_closures():
    for count, factor in [(40, 2), (41, 3), (1, 3), (3, 4), (47, 4)]:
        x = normal(count)
        result = elementwise(lambda v, shift, factor=factor: v * factor + shift, x, count)
        np.testing.assert_array_equal(result, x * factor + count)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2670, 50257), (70001, 70001)])
def test_contiguous_arrays_move_as_vectors_whatever_their_size(shape):
    x = cute.Tensor(shape, "bf16", dynamic=True)
    sass = cute.compile(elementwise(operator.add, x, x)).asm["sass"]
    assert "LDG.E.128" in sass
    assert "STG.E.128" in sass


def true_gelu(x, approximate):
    if approximate == "tanh":
        return x / (1 + np.exp(-2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2


@on_each_device_slowly
@pytest.mark.parametrize("approximate", ["none", "tanh"])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_gelu(device, dtype, approximate):
    is_narrow = np.dtype(dtype).itemsize == 2
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype if is_narrow else np.float16)
    with np.errstate(all="ignore"):
        x = every[every != -np.inf].astype(dtype)
        expected, limits = true_gelu(x.astype(np.float64), approximate), ml_dtypes.finfo(dtype)
        found = run(device, gelu, x, approximate).astype(np.float64)
    eps = float(limits.eps)
    rtol, atol = (0.55 * eps, 4e-8) if is_narrow else (8 * eps, 4 * eps)
    np.testing.assert_allclose(found, expected, rtol, atol)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_of_a_few_numbers(approximate):
    x = np.linspace(-4, 4, 8, dtype=np.float16)
    expected = true_gelu(x.astype(np.float64), approximate)
    np.testing.assert_allclose(gelu(x, approximate), expected, rtol=1e-3, atol=1e-7)


def test_gelu_of_infinities():
    x = np.array([-np.inf, np.inf])
    np.testing.assert_array_equal(gelu(x.astype(np.float16)), [0, np.inf])
    np.testing.assert_array_equal(gelu(x.astype(np.float16), "tanh"), [np.nan, np.inf])
    np.testing.assert_array_equal(gelu(x.astype(np.float32)), [np.nan, np.inf])


X = np.zeros((4, 4), np.float32)


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda: elementwise(gelu, X), "cute.math.gelu"),
        (lambda: elementwise(lambda v: gelu(v, "tanh") + 1, X), "cute.math.gelu"),
        (lambda: cute.matmul(X, X, epilogue=gelu), "cute.math.gelu"),
        (lambda: cute.ops.conv2d(X[None], X[None, None], epilogue=gelu), "cute.math.gelu"),
        (lambda: elementwise(cute.ops.softmax, X), "cute.math there"),
        (lambda: elementwise(cute.ops.rms_norm, X), "cute.math there"),
        (lambda: elementwise(cute.ops.transpose, X), "cute.math there"),
        (lambda: elementwise(cute.matmul, X, X), "cute.math there"),
        (lambda: elementwise(cute.ops.conv2d, X, X), "cute.math there"),
        (lambda: elementwise(cute.ops.attention, X, X, X), "cute.math there"),
        (lambda: elementwise(lambda v: cute.ops.relayout(v, cute.Layout(1)), X), "cute.math there"),
        (lambda: elementwise(lambda v: elementwise(abs, v), X), "cute.math there"),
    ],
)
def test_ready_kernels_are_no_functions_of_numbers(call, advice):
    with pytest.raises(cute.TraceError, match=f"(?s)on whole arrays.*{advice}") as raised:
        call()
    assert raised.value.line.file == __file__


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: elementwise(max, X, X[:3]), r"\(4, 4\), \(3, 4\) do not broadcast"),
        (lambda: elementwise(abs, X[1:], out=X[:3]), "not element for element"),
        (lambda: elementwise(abs, X.T, out=X), "not element for element"),
        (lambda: elementwise(max, X, X[0], out=X), r"overlaps `tensors\[1\]`"),
        (lambda: elementwise(abs, X, out=X[0].copy()), r"but `out` has \(4,\)"),
        (lambda: elementwise(abs, X, out=X.astype(np.int32)), "float32, but `out` is int32"),
        (lambda: elementwise(X, abs), "takes a function first"),
        (lambda: elementwise(abs, 1.0), "at least one array"),
        (lambda: elementwise(max, X, None), r"`tensors\[1\]` is None"),
        (lambda: elementwise(leaky_sum, X), "cannot take 1 operands"),
        (lambda: elementwise(lambda v: (v, v), X), "must return one number"),
        (lambda: gelu(1.0), "cute.math.gelu"),
        (lambda: gelu(X, "fast"), '"none" or "tanh"'),
        (lambda: gelu(X.astype(np.int32)), "`x` is int32"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(cute.CuteError, match=message):
        call()
