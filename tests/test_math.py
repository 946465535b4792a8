"""`cute.math` against exact values, on every kind of operand."""

import itertools
import math
import re
from fractions import Fraction
from functools import partial

import mpmath
import numpy as np
import pytest

import cute_py as cute
from cute_py import Arithmetic
from tests.devices import DEVICES, normal, on_each_device, run
from tests.dsl.scalars import converted, differences, results, rounded, spacing

everywhere = pytest.mark.parametrize("device", ["folded", *DEVICES])
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -3.5, 1e-40, 1e30, math.inf, -math.inf, math.nan]

# For each: C's answers at special values, the exact function, and the bound in ulps.
ACCURATE = {
    **{name: (getattr(np, name), getattr(mpmath, name), 2) for name in ("exp", "expm1", "tanh")},
    **{name: (getattr(np, name), getattr(mpmath, name), 2) for name in ("log", "log10", "log1p")},
    **{name: (getattr(np, name), getattr(mpmath, name), 2) for name in ("sin", "cos")},
    "exp2": (np.exp2, lambda x: 2**x, 2),
    "log2": (np.log2, lambda x: mpmath.log(x, 2), 2),
    "rsqrt": (lambda x: 1 / np.sqrt(x), lambda x: 1 / mpmath.sqrt(x), 2),
    "erf": (math.erf, mpmath.erf, 2),
    "tan": (np.tan, mpmath.tan, 4),
    "atan2": (np.arctan2, mpmath.atan2, 3),
    "pow": (lambda x, y: np.float64(x) ** y, mpmath.power, 4),
    "sqrt": (np.sqrt, mpmath.sqrt, 0),
    "reciprocal": (np.reciprocal, lambda x: 1 / x, 0),
    "divide": (np.divide, lambda x, y: x / y, 0),
    "copysign": (np.copysign, None, 0),
    **{name: (getattr(np, name), None, 0) for name in ("floor", "ceil", "trunc", "round")},
}
BINARY = ("atan2", "pow", "divide", "copysign")


def of_a_pair(name, **options):
    function = partial(getattr(cute.math, name), **options)
    return function if name in BINARY else lambda x, _: function(x)


def reference(name, row, dtype):
    usual, exact, _ = ACCURATE[name]
    operands = row if name in BINARY else row[:1]
    with np.errstate(all="ignore"), mpmath.workprec(120):
        value = float(usual(*operands))
        if exact and all(x and math.isfinite(x) for x in (value, *operands)):
            value = float(exact(*map(mpmath.mpf, operands)).real)
    return converted(value, dtype)


@everywhere
@pytest.mark.parametrize("dtype", [cute.float32, cute.float64, cute.float16, cute.bfloat16])
def test_accurate_functions_keep_their_bounds(device, dtype):
    random = normal((40, 2), np.float64) * np.geomspace(1e-3, 50, 40)[:, None]
    pairs = [*random.tolist(), *itertools.product(SPECIAL, (0.0, -1.0, 3.0, -math.inf))]
    rows = [tuple(converted(x, dtype) for x in pair) for pair in pairs]
    columns, wrong = results(device, list(map(of_a_pair, ACCURATE)), dtype, rows), []
    for (name, (*_, ulps)), actual in zip(ACCURATE.items(), columns, strict=True):
        bound = ulps if dtype.bits >= 32 else min(ulps, 1)
        expected = [reference(name, row, dtype) for row in rows]
        for i, (a, b) in enumerate(zip(actual, expected, strict=True)):
            if math.isfinite(b) and a != b and abs(a - b) <= bound * spacing(b, dtype):
                expected[i] = a
        wrong += differences(name, rows, actual, expected)
    assert not wrong, "\n".join(wrong)


# For each: the range of its operands, the bound on its error, and its instruction.
APPROXIMATE = {
    "exp2": (-120, 120, lambda x, y: 2**-21 * y, "EX2"),
    "exp": (-80, 80, lambda x, y: (3 + 1.2 * abs(x)) * 2**-23 * y, "EX2"),
    **dict.fromkeys(
        ("log2", "log", "log10"), (0.01, 9, lambda x, y: 2**-21 * max(abs(y), 1), "LG2")
    ),
    "sqrt": (0.01, 1e3, lambda x, y: 2**-22 * y, "SQRT"),
    "rsqrt": (0.01, 1e3, lambda x, y: 2**-22 * y, "RSQ"),
    "reciprocal": (-9, 9, lambda x, y: 2**-22 * abs(y), "RCP"),
    "divide": (-9, 9, lambda x, y: 2**-22 * abs(y), "RCP"),
    "sin": (-6.28, 6.28, lambda x, y: 2**-20, "SIN"),
    "cos": (-6.28, 6.28, lambda x, y: 2**-20, "COS"),
    "tanh": (-9, 9, lambda x, y: 2**-10 * abs(y), "TANH"),
}


@on_each_device
@pytest.mark.parametrize("name", APPROXIMATE)
def test_approximate_functions_keep_their_bounds(device, name):
    low, high, bound, _ = APPROXIMATE[name]
    rows = np.random.default_rng(0).uniform(low, high, (100, 2)).astype(np.float32).tolist()
    [actual] = results(device, [of_a_pair(name, approx=True)], cute.float32, rows)
    for row, value in zip(rows, actual, strict=True):
        exact = reference(name, row, cute.float64)
        assert abs(value - exact) <= bound(row[0], exact), row


@everywhere
def test_approximate_functions_at_the_edges(device):
    names, inf, nan = ("exp2", "log2", "rsqrt", "reciprocal"), math.inf, math.nan
    table = {-inf: (0.0, nan, nan, -0.0), inf: (inf, inf, 0.0, 0.0), 1e-40: (1.0, -inf, inf, inf)}
    rows = [(x, 0.0) for x in table]
    actual = results(device, [of_a_pair(x, approx=True) for x in names], cute.float32, rows)
    assert repr(list(zip(*actual, strict=True))) == repr(list(table.values()))


def compiled(function, dtype=cute.float32, arch="sm_90a"):
    @cute.kernel
    def tanh(x):  # both names are also C++ functions
        expf = function(x[0], x[1])
        x[2] = expf.to(dtype)

    tensor = cute.Tensor((4,), dtype)
    return cute.compile(tanh.launch(tensor, grid=1, block=1), arch=arch)


@pytest.mark.parametrize("name", APPROXIMATE)
def test_an_approximate_function_is_one_special_instruction(nvrtc, name):
    sass = compiled(of_a_pair(name, approx=True)).asm["sass"]
    assert re.findall(r"MUFU\.(\w+)", sass) == [APPROXIMATE[name][3]]
    scaled = name in ("exp", "log", "log10", "divide", "sin", "cos")
    assert re.findall(r"\bF(?:MUL|ADD|FMA|SETP|SEL)", sass) == ["FMUL"] * scaled


@pytest.mark.parametrize("dtype", [cute.float32, cute.float64])
def test_every_function_compiles_for_the_oldest_target(nvrtc, dtype):
    def everything(x, y):
        functions = [*map(of_a_pair, ACCURATE), *(of_a_pair(f, approx=True) for f in APPROXIMATE)]
        words = [t(x) for t in (cute.int32, cute.uint32, cute.int64, cute.uint64)]
        counts = [cute.math.popcount(n) + cute.math.leading_zeros(n) for n in words]
        products = [dtype(cute.math.mul_hi(n, n) ** n) for n in words]
        return sum([*(f(x, y) for f in functions), *counts, *products], cute.math.fma(x, y, x))

    assert "fma.rn" in compiled(everything, dtype, "sm_75").asm["ptx"]


def test_equal_calls_are_shared_and_unused_ones_vanish(nvrtc):
    def function(x, y):
        cute.math.erf(y)
        return cute.math.exp(x) / (1 + cute.math.exp(x))

    source = compiled(function).asm["cuda"]
    assert source.count("expf(") == 1 and "erf" not in source


@everywhere
@pytest.mark.parametrize("dtype", [cute.float32, cute.float64])
def test_fma_rounds_once(device, dtype):
    rows = [(a, b, -converted(a * b, dtype)) for a, b in normal((50, 2), dtype).tolist()]
    rows += [tuple(row) for row in normal((50, 3), dtype).tolist()]
    rows += [(1 + 2**-12, 1 + 2**-12, sign * 2.0**-100) for sign in (1, -1)]  # just off a tie
    rows += [(dtype.max, 2.0, -dtype.max), (dtype.max, 2.0, 1.0), (2.0**-75, 1.5 * 2.0**-75, 0.0)]
    expected = [rounded(Fraction(a) * Fraction(b) + Fraction(c), dtype) for a, b, c in rows]
    rows += [(dtype.max, 2.0, -math.inf), (math.inf, 0.0, 1.0), (-0.0, 1.0, -0.0)]
    expected += [-math.inf, math.nan, -0.0]
    assert not differences("fma", rows, *results(device, [cute.math.fma], dtype, rows), expected)


@everywhere
def test_pack_and_unpack(device):
    functions = [cute.math.pack, lambda a, b: cute.math.pack(b, a, a, 1.0)]
    functions += [lambda a, b: cute.math.unpack(cute.math.pack(a, b), cute.float16)[1]]
    functions += [lambda a, b: cute.math.unpack(cute.math.pack(a, b), cute.int8)[3]]
    actual = results(device, functions, cute.float16, [(1.0, -2.0)])
    assert actual == [[0xC0003C00], [0x3C003C003C00C000], [-2.0], [-0x40]]


@on_each_device
def test_register_tensors_mix_with_scalars(device):
    @cute.kernel
    def kernel(x, scale, out, bits):
        held = x.load()
        gelu = 0.5 * held * (1 + cute.math.erf(held * cute.math.rsqrt(2)))
        out.store(cute.math.where(held > 1, 2**held, cute.math.fma(scale, gelu, 1)))
        bits.store(cute.math.bitcast(cute.math.clamp(held, -0.5, scale), cute.int32))
        payload = cute.math.bitcast(cute.int32(-5), cute.float32)  # a NaN
        bits[0] = cute.math.bitcast(payload, cute.int32)

    x, out, bits = normal(16), np.zeros(16, np.float32), np.zeros(16, np.int32)

    @cute.jit
    def host(x, out, bits):
        x, out, bits = (cute.make_tensor(t, cute.Layout(16)) for t in (x, out, bits))
        kernel.launch(x, 0.25, out, bits, grid=1, block=1)

    run(device, host, x, out, bits)
    expected = [2**v if v > 1 else v * (1 + math.erf(v / 2**0.5)) / 8 + 1 for v in x.tolist()]
    np.testing.assert_allclose(out, expected, rtol=1e-6)
    assert bits.tolist() == [-5, *x.clip(-0.5, 0.25).view(np.int32)[1:]]


@on_each_device
def test_a_host_function_computes_on_each_call(device):
    traces = []

    @cute.kernel
    def kernel(out, scale, bits):
        out[0], out[1] = scale, bits

    @cute.jit
    def host(out, n):
        traces.append(None)
        scale = cute.math.fma(cute.math.rsqrt(n), n**-1, cute.math.maximum(n**0.5, 3))
        kernel.launch(out, scale, cute.math.leading_zeros(n) + 3**n % 7, grid=1, block=1)

    out = np.zeros(2, np.float32)
    for n, expected in [(4, [3.125, 33]), (16, [4.015625, 31])]:
        run(device, host, out, n)
        assert out.tolist() == expected
    assert len(traces) == 1


def test_host_tensors_and_numpy_values_follow_the_same_rules():
    x = np.array([[1, 4, 9], [16, 25, -1]], np.int16)
    tensor = cute.from_dlpack(x)
    roots = cute.math.where(tensor > 0, cute.math.sqrt(tensor), -cute.math.inf)
    assert roots.dtype is cute.float32
    assert roots.numpy().tolist() == [[1, 2, 3], [4, 5, -math.inf]]
    assert cute.math.popcount(x).tolist() == [[1, 1, 2], [1, 3, 16]]
    assert repr(cute.math.exp2(np.float16(3))) == repr(np.float16(8))
    with pytest.raises(cute.TraceError, match="negative power"):
        cute.math.pow(2, tensor)


def test_python_numbers_give_python_numbers():
    m = cute.math
    actual = [m.sqrt(2, approx=True), m.pow(3, 50), m.pow(2, -1), m.floor(-2.5), m.ceil(2**40 + 1)]
    actual += [m.clamp(7, max=5), m.where(0, 1, 0.1), m.isnan(m.nan), m.leading_zeros(1)]
    assert repr(actual) == repr([math.sqrt(2), 3**50, 0.5, -3.0, 2**40 + 1, 5, 0.1, True, 31])


def test_another_elementwise_type_takes_part_even_after_a_tensor():
    class Boxed(Arithmetic):
        def __init__(self, inner):
            self.inner = inner

        def _operate(self, function, *operands):
            return Boxed(function(*(x.inner if isinstance(x, Boxed) else x for x in operands)))

    tensor = cute.from_dlpack(np.array([1.0, 2.0]))
    assert cute.math.fma(tensor, Boxed(tensor), 0.1).inner.numpy().tolist() == [1.1, 4.1]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, _: math.exp(x), "cute.math"),
        (lambda x, _: math.floor(x), "cute.math"),
        (lambda x, _: math.trunc(x), "cute.math"),
        (lambda x, _: np.exp(x), "cute.math"),
        (lambda x, y: np.maximum(x, y), "cute.math"),
        (lambda x, _: cute.math.exp("1"), "not a str"),
        (lambda x, _: cute.math.maximum(x, np.ones(2)), "beside a run-time value"),
        (lambda x, _: cute.math.bitcast(x, cute.int16), "float32 has 32 bits and int16 has 16"),
        (lambda x, _: cute.math.bitcast(x > 0, cute.int8), "a bool has no bits"),
        (lambda x, _: cute.math.bitcast(1.0, cute.int16), "Name one"),
        (lambda x, _: cute.math.popcount(x), "takes integers, not float32"),
        (lambda x, _: cute.math.pack(x, cute.float16(x)), "of one type"),
        (lambda x, _: cute.math.pack(x, x, x, x), "at most 64 bits"),
        (lambda x, _: cute.math.unpack(x, cute.int64), "too narrow"),
    ],
)
def test_refusals_name_the_line(function, message):
    with pytest.raises(cute.TraceError, match=message) as caught:
        compiled(function)
    assert "lambda x" in caught.value.line.text


def test_an_index_cannot_change_its_count_of_bits_with_the_tensor():
    @cute.kernel
    def kernel(x):
        x[0] = cute.math.leading_zeros(cute.block_idx().x)

    with pytest.raises(cute.TraceError, match="Fix the width"):
        cute.compile(kernel.launch(cute.Tensor((2**32,), cute.int32), grid=2, block=1))


def test_sigmoid():
    x = np.array([-200, -3, 0, 0.5, 200], np.float32)
    found = cute.math.sigmoid(cute.from_dlpack(x)).numpy()
    np.testing.assert_allclose(found, 1 / (1 + np.exp(-x.astype(float))), rtol=1e-6, atol=1e-38)


def exact_silu(x):
    with mpmath.workprec(120):
        return float(x / (1 + mpmath.exp(-mpmath.mpf(x))))


@everywhere
@pytest.mark.parametrize("dtype", [cute.float32, cute.float64, cute.float16, cute.bfloat16])
def test_silu_keeps_its_bound_at_any_magnitude(device, dtype):
    # Around -90 and -712, `exp(-x)` overflows though the result is a normal number.
    points = [*np.linspace(-110, 20, 131) + 0.37, *np.linspace(-750, -700, 26), 1e-30, dtype.max]
    rows = [(converted(float(x), dtype),) for x in (*points, dtype.min)]
    [actual] = results(device, [cute.math.silu], dtype, rows)
    for (x,), value in zip(rows, actual, strict=True):
        exact = converted(exact_silu(x), dtype)
        assert abs(value - exact) <= (16 if dtype.bits >= 32 else 1) * spacing(exact, dtype), x


@everywhere
@pytest.mark.parametrize("approx", [False, True])
def test_silu_at_the_edges(device, approx):
    rows = [(x,) for x in (-math.inf, -(2.0**100), -0.0, 0.0, 2.0**100, math.inf, math.nan)]
    [actual] = results(device, [partial(cute.math.silu, approx=approx)], cute.float32, rows)
    assert repr(actual) == repr([-0.0, -0.0, -0.0, 0.0, 2.0**100, math.inf, math.nan])


def test_approximate_silu_is_close_and_takes_two_special_instructions(nvrtc):
    x = np.linspace(-80, 80, 321, dtype=np.float32)
    expected = list(map(exact_silu, x.tolist()))
    np.testing.assert_allclose(cute.math.silu(x, approx=True), expected, rtol=2e-5)
    sass = compiled(of_a_pair("silu", approx=True)).asm["sass"]
    assert re.findall(r"MUFU\.(\w+)", sass) == ["EX2", "RCP"]


@pytest.mark.parametrize("dtype", [np.float16, np.uint8, np.int8])
@pytest.mark.parametrize(
    ("name", "approx", "exact"),
    [
        ("sigmoid", False, lambda x: 1 / (1 + math.exp(-x))),
        ("silu", False, exact_silu),
        ("gelu", False, lambda x: x / 2 * math.erfc(-x / 2**0.5)),
        ("gelu", True, lambda x: x / (1 + math.exp(-1.5957691 * (x + 0.044715 * x**3)))),
    ],
)
def test_no_step_of_an_activation_is_taken_in_a_narrow_type(dtype, name, approx, exact):
    points = [3, 12, 100] + [-3, -12] * (dtype is not np.uint8)
    found = getattr(cute.math, name)(np.array(points, dtype), approx=approx)
    assert found.dtype == (np.float16 if dtype is np.float16 else np.float32)
    np.testing.assert_allclose(found, list(map(exact, points)), rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize("form", ["none", "tanh"])
def test_gelu(form):
    torch = pytest.importorskip("torch")
    x = torch.linspace(-12, 12, 97)
    found = cute.math.gelu(cute.from_dlpack(x), approx=form == "tanh").numpy()
    expected = torch.nn.functional.gelu(x.double(), approximate=form)
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_a_relu_in_other_spellings_gets_advice():
    with pytest.raises(AttributeError, match=r"use maximum\(x, 0\)"):
        _ = cute.math.relu
    with pytest.raises(cute.TraceError, match="maximum"):
        max(cute.from_dlpack(np.zeros(2)), 0)
