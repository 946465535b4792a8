"""Packed instructions give NumPy's bits, and are the ones that reach the SASS."""

import operator
import re
from collections import Counter

import numpy as np
import pytest

import cute_py as cute
from cute_py.emit import nvdisasm
from tests.emit.on_cpu import launch, on_each_backend

COUNT = 16  # results of one thread
HALVES = [cute.float16, cute.bfloat16]
FLOAT8S = [cute.float8_e4m3, cute.float8_e5m2]


def kernel_of(functions, widths):
    """Return a kernel of each function's result and then the operands, a row for each thread."""

    @cute.kernel
    def kernel(*arrays):
        row = cute.block_idx().x * 32 + cute.thread_idx().x
        operands = [
            cute.local_tile(x, width, row).load()
            for x, width in zip(arrays[len(functions) :], widths, strict=True)
        ]
        for function, out in zip(functions, arrays, strict=False):
            result = function(*operands)
            viewed(cute.local_tile(out, COUNT, row), result.shape).store(result)

    return kernel


def rounded(x, dtype):
    """Convert with NumPy, as the manual says: through float32, and saturating in float8."""
    x = np.asarray(x).astype(np.float32)
    return (np.clip(x, dtype.min, dtype.max) if dtype.bits == 8 else x).astype(dtype.numpy)


def check(backend, cases, *operands):
    """Compare bits, but for a NaN's. A case is a function and its result, as (thread, element)."""
    functions, expected = zip(*cases.values(), strict=True)
    outs = [np.zeros(x.size, x.dtype) for x in expected]
    kernel = kernel_of(functions, tuple(x.shape[1] for x in operands))
    flat = (x.ravel() for x in operands)
    launch(backend, kernel, *outs, *flat, grid=len(operands[0]) // 32, block=32)
    for name, actual, wanted in zip(cases, outs, map(np.ravel, expected), strict=True):
        bits = f"u{actual.itemsize}"
        are_nan = np.isnan(actual.astype(float)) & np.isnan(wanted.astype(float))
        wrong = np.flatnonzero((actual.view(bits) != wanted.view(bits)) & ~are_nan)[:4]
        assert not len(wrong), f"{name} at {wrong} is {actual[wrong]}, not {wanted[wrong]}"


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def every_value(dtype, copies=1):
    values = np.arange(1 << dtype.bits, dtype=f"u{dtype.bytes}").view(dtype.numpy)
    return np.random.default_rng(0).permutation(np.tile(values, copies)).reshape(-1, COUNT)


def partners(a, dtype):
    """Return operands for `a`: any, close in size, opposite, and special."""
    random = np.random.default_rng(1)
    bits = a.view(np.uint16)
    special = rounded([0, -0.0, 1, np.inf, -np.inf, np.nan, dtype.max], dtype).view(np.uint16)
    noise = random.integers(1 << 16, size=a.shape, dtype=np.uint16)
    choices = [noise, bits ^ (noise & 0x8FFF), bits ^ 0x8000, random.choice(special, a.shape)]
    return np.choose(random.integers(4, size=a.shape), choices).view(dtype.numpy)


def extreme(sign, a, b):
    """The larger for +1 and the smaller for -1. A NaN wins, and -0.0 is less than 0.0."""
    wins = np.isnan(a) | (sign * a > sign * b) | ((a == b) & (np.copysign(1, a) == sign))
    return np.where(wins, a, b)


def viewed(tensor, shape, stride=None):
    return cute.composition(tensor, cute.Layout(shape, stride) if stride else cute.Layout(shape))


def window(tensor, start, count):
    return viewed(tensor, (count, COUNT - count + 1), (1, 1))[:, start]


@on_each_backend
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_arithmetic_on_every_value(backend, dtype):
    a = every_value(dtype)
    b = partners(a, dtype)
    a[0, :4], b[0, :4] = [0, 0, -0.0, -0.0], [0, -0.0, 0, -0.0]
    x, y = a.astype(np.float32), b.astype(np.float32)
    product = rounded(x * y, dtype).astype(np.float32)
    cases = {
        "add": (operator.add, x + y),
        "sub": (operator.sub, x - y),
        "mul": (operator.mul, product),
        "min": (cute.math.minimum, extreme(-1, x, y)),
        "max": (cute.math.maximum, extreme(+1, x, y)),
        "neg": (lambda a, b: -a, -x),
        "abs": (lambda a, b: abs(a), abs(x)),
        "unfused": (lambda a, b: cute.transform(lambda p, q: p * q - p, a, b), product - x),
        # The assembler makes the maximum a modifier of the sum.
        "relu": (lambda a, b: cute.math.maximum(a + b, 0), extreme(+1, x + y, np.float32(0))),
        "exact constant": (lambda a, b: 3 - a, 3 - x),
        "inexact constant": (lambda a, b: a * 0.1, x * np.float32(0.1)),
        "scalar": (lambda a, b: a * b[3], x * y[:, 3:4]),
    }
    cases = {name: (f, rounded(result, dtype)) for name, (f, result) in cases.items()}
    cases["widened"] = (
        lambda a, b: cute.transform(lambda p, q: cute.float32(p * q), a, b),
        product,
    )
    check(backend, cases, a, b)


@on_each_backend
def test_operands_in_any_order(backend):
    a, b = np.random.default_rng(2).standard_normal((2, 32, COUNT)).astype(np.float16)
    i = np.arange(COUNT)
    turned = i % 4 * 4 + i // 4

    def in_place(a, b):
        total = a.load()
        viewed(total, (4, 4), (4, 1)).store(viewed(a, (4, 4), (4, 1)) + viewed(b, (4, 4)))
        return total

    def shifted(a, b):
        total = a.load()
        for start, count in ((1, 6), (8, 3)):  # neither is whole words
            part = window(total, start, count)
            part.store(part * viewed(b, count))
        return total

    @cute.jit
    def at_run_time(a, b):
        total = a.load()
        for start in cute.range(0, COUNT, 8):
            for offset in (start, start + 3):  # even, and odd
                part = window(total, offset, 2)
                part.store(part * viewed(b, 2))
        return total

    moving = a.copy()
    moving[:, [0, 1, 3, 4, 8, 9, 11, 12]] *= np.tile(b[:, :2], 4)
    partly = a.copy()
    partly[:, 1:7] *= b[:, :6]
    partly[:, 8:11] *= b[:, :3]
    cases = {
        "rows": (lambda a, b: viewed(a, (4, 4)) * viewed(b, (1, 4)), a * b[:, i // 4]),
        "columns": (lambda a, b: viewed(a, (4, 4)) * viewed(b, (4, 1)), a * b[:, i % 4]),
        "transposed": (
            lambda a, b: viewed(a, (4, 4), (4, 1)) - viewed(b, (4, 4)),
            a[:, turned] - b,
        ),
        "in place": (in_place, a + b[:, turned]),
        "shifted": (shifted, partly),
        "at run time": (at_run_time, moving),
        "masked": (
            lambda a, b: cute.transform(lambda p, q: cute.math.where(p < q, p + q, q), a, b),
            np.where(a < b, a + b, b),
        ),
    }
    check(backend, cases, a, b)


@on_each_backend
def test_every_byte_widens(backend):
    bits = every_value(cute.uint8, copies=2)
    sources = [cute.int8, cute.uint8, *FLOAT8S]
    operands = [bits.view(source.numpy) for source in sources]
    apart = np.arange(COUNT).reshape(2, -1).T.ravel()
    cases = {}
    for position, x in enumerate(operands):
        for target in (*HALVES, cute.float32):
            cases[x.dtype, target] = (
                lambda *xs, i=position, to=target: xs[i].to(to),
                rounded(x, target),
            )
            cases[x.dtype, target, "apart"] = (
                lambda *xs, i=position, to=target: viewed(xs[i], (2, 8), (8, 1)).load().to(to),
                rounded(x, target)[:, apart],
            )
    check(backend, cases, *operands)


@on_each_backend
def test_narrowing_at_every_tie(backend):
    # Each float16 lies on or between float8's ties. The low bits make float16's and bfloat16's.
    exact = every_value(cute.float16).astype(np.float32).view(np.uint32)
    low = np.random.default_rng(3).choice(np.uint32([0, 0, 1, 0xFFF, 0x1000, 0x1001]), exact.shape)
    x = (exact | low).view(np.float32)
    cases = {to: (lambda x, to=to: x.to(to), rounded(x, to)) for to in (*HALVES, *FLOAT8S)}
    check(backend, cases, x)


def shifts_of(dtype, amounts):
    shifts = cute.make_rmem_tensor((len(amounts), 1), dtype)
    for position, amount in enumerate(amounts):
        shifts[position] = amount
    return shifts


def nibbles(w):
    """Return the words' fields of four bits, the lowest first, with the higher bits still there."""
    per_word = w.dtype.bits // 4
    return viewed(w, (1, COUNT // per_word)) >> shifts_of(w.dtype, range(0, w.dtype.bits, 4))


def dequantize(w, scale):
    return ((nibbles(w) & 15).to(scale.dtype) - 8) * scale[0]


@on_each_backend
@pytest.mark.parametrize("dtype", [*HALVES, cute.float32], ids=str)
def test_fields_of_wider_integers(backend, dtype):
    random = np.random.default_rng(4)
    words = random.integers(1 << 32, size=(128, 2), dtype=np.uint32)
    scale = rounded(random.standard_normal((128, 2)), dtype)
    w = random.integers(-(1 << 31), 1 << 31, (128, COUNT), np.int32)
    kinds = [words.view(kind) for kind in ("i4", "u4", "u1", "i1", "i2", "u8")]
    fields = (words[:, :, None] >> np.arange(0, 32, 4) & 15).reshape(-1, COUNT)
    weights = rounded((fields - 8) * scale[:, :1].astype(np.float32), dtype)
    cases = {
        x.dtype: (lambda w, scale, *xs, i=position: dequantize(xs[i], scale), weights)
        for position, x in enumerate(kinds)
    }
    integers = {
        "biased": lambda w: (w & 15) - 8,
        "two's complement": lambda w: ((w >> 4 & 15) ^ 8) - 8,
        "signed": lambda w: w >> 28,
        "across bytes": lambda w: w >> 5 & 127,
        "byte": lambda w: w >> 24 & 255,
        "unaligned byte": lambda w: (w >> 3 & 255) - 100,
        "past the top": lambda w: w >> 30 & 15,
        "sparse mask": lambda w: w & 0x55,
        "divided": lambda w: w // 16 % 8,
        "remainder": lambda w: w % 7,
        "large bias": lambda w: (w & 15) + 2041,
        "nine bits": lambda w: w & 511,
        "run-time shift": lambda w: w >> (w & 15) & 31,
        "unbounded shift": lambda w: w >> (w & 63) & 3,
    }
    for name, f in integers.items():
        expected = rounded(f(w), dtype)
        cases[name] = (lambda w, *_, f=f: f(w).to(dtype), expected)
        cases[name, "in one loop"] = (lambda w, *_, f=f: w.map(lambda x: f(x).to(dtype)), expected)
    for addend in (-8, 0.5, 250, 3000):
        expected = rounded((w & 15) + addend, dtype)
        cases[addend] = (lambda w, *_, addend=addend: (w & 15).to(dtype) + addend, expected)
    check(backend, cases, w, scale, *kinds)


@on_each_backend
def test_a_changed_array_is_not_taken_for_its_origin(backend):
    w = np.random.default_rng(5).integers(1 << 20, size=(32, COUNT), dtype=np.int32)

    def source_changes(w):
        words = w.load()
        low = words & 15
        words.store(words >> 4)
        return low.to("f16") + (words & 15).to("f16")

    @cute.jit
    def element_changes(w):
        low = w & 15
        if w[0] % 2:
            low[3] = 1000
        return low.to("f16")

    @cute.jit
    def grows_in_a_loop(w):
        low = w & 15
        total = cute.zeros_like(w, "f16")
        for _ in cute.range(w[0] % 2 + 2):
            total.store(low.to("f16"))
            low.store(low * 5)
        return total

    def wraps(w):
        return ((w & 15).to("u8") - 8).to("f16")

    one_changed = w & 15
    one_changed[w[:, 0] % 2 == 1, 3] = 1000
    cases = {
        source_changes: (w & 15) + (w >> 4 & 15),
        element_changes: one_changed,
        grows_in_a_loop: (w & 15) * 5 ** (w[:, :1] % 2 + 1),
        wraps: ((w & 15) - 8) % 256,
    }
    check(backend, {f.__name__: (f, x.astype(np.float16)) for f, x in cases.items()}, w)


def opcodes(function, result, *operands, arch="sm_90a"):
    """Count the SASS instructions of `function` for one thread. An operand is (type, width)."""
    try:
        nvdisasm.find_nvdisasm()
    except cute.CompileError:
        pytest.skip("needs nvdisasm")
    kernel = kernel_of((function,), tuple(width for _, width in operands))
    arrays = (cute.Tensor((32 * width,), dtype) for dtype, width in [(result, COUNT), *operands])
    compiled = cute.compile(lambda *xs: kernel.launch(*xs, grid=1, block=32), *arrays, arch=arch)
    return Counter(re.findall(r"\*/\s+(?:@!?P\d )?([A-Z]\w+)", compiled.asm["sass"]))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_each_operation_is_one_instruction_for_a_pair(nvrtc, dtype, arch):
    operands = [(dtype, COUNT)] * 2
    found = opcodes(lambda a, b: cute.math.maximum(a * b + a, b), dtype, *operands, arch=arch)
    assert found["HADD2"] + found["HMUL2"] + found["HFMA2"] in (COUNT, COUNT + 1)  # or a constant
    assert found["HMNMX2"] == COUNT // 2
    assert not found.keys() & {"FADD", "FMUL", "F2F", "F2FP", "PRMT"}


@pytest.mark.parametrize("words", [("int32", 2), ("uint8", 8)], ids=str)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_dequantizing_takes_four_instructions_for_a_pair(nvrtc, dtype, words):
    found = opcodes(dequantize, dtype, words, (dtype, 2))
    work = ("SHF", "PRMT", "LOP3", "HADD2", "HMUL2", "HFMA2")
    assert sum(found[name] for name in work) <= 2 * COUNT + 4
    assert not found.keys() & {"I2F", "I2FP", "F2FP"}


@pytest.mark.parametrize(
    ("source", "target", "conversions"),
    [
        ("f32", "e4m3", COUNT // 2),
        ("e4m3", "f16", COUNT // 2),
        ("e5m2", "f32", COUNT // 2),
        ("e4m3", "bf16", COUNT),
        *[(source, target, 0) for source in ("i8", "u8") for target in ("f16", "bf16", "f32")],
    ],
)
def test_conversions_are_made_in_pairs(nvrtc, source, target, conversions):
    found = opcodes(lambda x: x.to(target), target, (source, COUNT))
    assert found["F2FP"] == conversions
    assert not found.keys() & {"I2F", "I2FP", "F2F"}
