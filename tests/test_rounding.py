"""`cute.math.convert`, against exact rational arithmetic."""

import functools
import math
from fractions import Fraction

import numpy as np
import pytest

import cute_py as cute
from cute_py import tile
from cute_py.math import convert
from tests.devices import on_each_device, run
from tests.dsl.scalars import FORMATS, spacing
from tests.emit.on_cpu import launch, on_each_backend

MODES = ("nearest", "zero", "down", "up", "stochastic")
SOURCES = [cute.float64, cute.float32, cute.float16, cute.bfloat16]
TARGETS = [*FORMATS, cute.int8, cute.uint8, cute.int32, cute.uint32, cute.int64]
COUNT = 512


def exactly(x, dtype, mode, bits):
    """Return a Python float rounded to `dtype`, by the manual's definition."""
    if not math.isfinite(x):
        saturates = dtype.is_integer or dtype.bits == 8
        nan = 0 if dtype.is_integer else x
        return nan if x != x else min(max(x, dtype.min), dtype.max) if saturates else x
    step = 1 if dtype.is_integer else spacing(x, dtype)
    steps = abs(Fraction(x)) / step
    is_inward = mode in ("zero", "up" if x < 0 else "down")
    if mode == "stochastic":
        steps = math.floor(steps + Fraction(bits, 2**32))
    else:
        steps = (round if mode == "nearest" else math.floor if is_inward else math.ceil)(steps)
    if dtype.is_integer:
        return min(max(-steps if x < 0 else steps, dtype.min), dtype.max)
    size = steps * step
    if size > dtype.max:
        size = dtype.max if is_inward or dtype.bits == 8 else math.inf
    return math.copysign(size, x)


@functools.cache
def samples(source):
    """Return values at, beside and between the edges and ties of every target, and random bits."""
    random = np.random.default_rng(0)
    values = [0.0, math.inf, math.nan, 0.5, 2.5, 127.5, 255.5, 2.0**31, 2.0**63, 1e-320, 1e300]
    with np.errstate(all="ignore"):
        for dtype, (mantissa, least) in FORMATS.items():
            tiny = 2.0 ** (least - mantissa)
            top = dtype.max + float(spacing(dtype.max, dtype)) / 2
            ties = [tiny / 2, 1.5 * tiny, 2.0**least - tiny / 2, 1 + 2.0 ** -(mantissa + 1), top]
            values += [*ties, 0.3 * tiny, 5.7 * tiny, dtype.max]
        edges = np.array(values).astype(source.numpy).view(f"u{source.bytes}")
        sign = 1 << (source.bits - 1)
        # Beside infinity and zero lie the NaNs with the least and the greatest payload.
        near = np.concatenate([edges - 1, edges, edges + 1])
        near = np.concatenate([near, near ^ sign]).view(source.numpy)
        rest = COUNT - len(near)
        others = random.standard_normal(rest) * 2.0 ** random.integers(-20, 20, rest)
        x = np.concatenate([near, others.astype(source.numpy)])
    bits = random.integers(1 << 32, size=COUNT, dtype=np.uint32)
    return x, np.choose(random.integers(3, size=COUNT), [bits, bits & 0, bits | 0xFFFFFFFF])


@functools.cache
def truth(source, target, mode):
    x, bits = samples(source)
    with np.errstate(invalid="ignore"):
        pairs = zip(x.astype(float).tolist(), bits.tolist(), strict=True)
    return [exactly(number, target, mode, noise) for number, noise in pairs]


def converted(x, target, mode, bits):
    return convert(x, target, mode, bits if mode == "stochastic" else None)


def check(source, target, mode, actual):
    assert actual.dtype == target.numpy
    with np.errstate(invalid="ignore"):
        found = (actual.astype(float) if target.is_float else actual).tolist()
    rows = zip(samples(source)[0], found, truth(source, target, mode), strict=True)
    wrong = [row for row in rows if repr(row[1]) != repr(row[2])]  # NaN equals itself as text
    assert not wrong[:4], f"to {target}, {mode}"


@pytest.mark.parametrize("source", SOURCES, ids=str)
def test_arrays(source):
    x, bits = samples(source)
    for target in TARGETS:
        for mode in MODES:
            check(source, target, mode, converted(x, target, mode, bits))


@on_each_backend
@pytest.mark.parametrize("source", SOURCES[:3], ids=str)
def test_registers(backend, source):
    @cute.kernel
    def kernel(x, bits, *outs):
        def mine(array, row=0):
            return cute.local_tile(array, 2, row * COUNT // 2 + cute.thread_idx().x)

        x, bits = mine(x).load(), mine(bits).load()
        for target, out in zip(TARGETS, outs, strict=True):
            for row, mode in enumerate(MODES):
                mine(out, row).store(converted(x, target, mode, bits).to(out.dtype))

    outs = [np.zeros(len(MODES) * COUNT, target.numpy) for target in TARGETS]
    launch(backend, kernel, *samples(source), *outs, grid=1, block=COUNT // 2)
    for target, out in zip(TARGETS, outs, strict=True):
        for mode, row in zip(MODES, out.reshape(-1, COUNT), strict=True):
            check(source, target, mode, row)


def test_python_floats_keep_all_their_bits():
    above_a_tie = 1 + 2**-11 + 2**-40
    assert convert(above_a_tie, "float16") == 1 + 2**-10
    assert convert(1 + 2**-40, "float32", "up") == 1 + 2**-23
    assert convert(1 - 2**-40, "int32", "stochastic", np.uint32([0, 1])).tolist() == [0, 1]


@pytest.mark.parametrize("target", [*list(FORMATS)[:-1], cute.int32], ids=str)
@pytest.mark.parametrize("source", [cute.float32, cute.float64], ids=str)
def test_stochastic_rounding_is_unbiased(source, target):
    evenly = np.arange(256, dtype=np.uint32) << 24
    for base in (0.0, 3.0):  # a subnormal, and a normal number
        step = 1 if target.is_integer else float(spacing(base, target))
        for x in np.array([base + step * 5 / 256, -base - step * 201 / 256], source.numpy):
            assert convert(x, target, "stochastic", evenly).astype(float).mean() == x


@on_each_device
def test_tiles(device):
    @tile.kernel
    def kernel(x, bits, out):
        x, bits = (tile.load(array, COUNT, 0) for array in (x, bits))
        tile.store(out, convert(x, out.dtype, "stochastic", bits), 0)

    out = np.zeros(COUNT, cute.bfloat16.numpy)
    run(device, kernel.launch, *samples(cute.float32), out, grid=1)
    check(cute.float32, cute.bfloat16, "stochastic", out)


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90a"])
def test_the_hardware_rounds_where_it_can(nvrtc, arch):
    @cute.kernel
    def kernel(x, out):
        for row, target in enumerate(("f16", "bf16", "f32", "i32")):
            for column, mode in enumerate(MODES[:4]):
                source = x[0] if target == "f32" else cute.float32(x[1])
                out[row, column] = convert(source, target, mode)

    compiled = cute.compile(
        lambda *xs: kernel.launch(*xs, grid=1, block=1), np.zeros(2), np.zeros((4, 4)), arch=arch
    )
    ptx = compiled.asm["ptx"]
    for mode in ("rz", "rm", "rp"):
        assert all(f"cvt.{mode}{types}" in ptx for types in (".f16.f32", ".f32.f64", "i.s32.f32"))
    assert ("cvt.rz.bf16" in ptx, "cvt.rp.bf16" in ptx) == (arch != "sm_75", arch == "sm_90a")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1.5, "f16", "even"), "`rounding` is one of 'nearest'"),
        ((1.5, "f16", "stochastic"), "needs random `bits`"),
        ((1.5, "f16", "up", 7), "is for stochastic rounding"),
        ((1.5, "f16", "stochastic", np.uint16(7)), "a uint32, not uint16"),
        ((1.5, "f16", "stochastic", 0.5), "a uint32, not float"),
        ((1.5, "f16", "stochastic", -1), "cannot hold -1"),
        ((np.int32(3), "f16"), "rounds floats, not int32"),
        ((1.5, bool), "not to bool"),
    ],
)
def test_bad_conversions_are_refused(arguments, message):
    with pytest.raises(cute.TraceError, match=message):
        convert(*arguments)
