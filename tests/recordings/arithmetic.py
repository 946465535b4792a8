"""Conversions, rounded arithmetic and the approximate functions."""

import operator
from functools import partial

import ml_dtypes
import numpy as np

import cute_py as cute
from cute_py.tensor import as_dtype
from tests.recordings.case import Case, blank, launching, noise

THREADS = 256
_EDGES = 12


def awkward(dtype, seed=0):
    """Return a value for each thread: the edges of the type, then many ties of rounding."""
    dtype = as_dtype(dtype)
    width, sign = dtype.bits, 1 << dtype.bits - 1
    if width == 8:
        return np.arange(THREADS, dtype=np.uint8).view(dtype.numpy)
    words = noise(THREADS, f"u{width}", seed).tolist()
    if dtype.is_float:
        mantissa = ml_dtypes.finfo(dtype.numpy).nmant
        unit = 1 << mantissa
        infinity = sign - unit
        one, reach = infinity // 2 // unit * unit, min(infinity // unit // 2, 34)
        edges = [0, sign, 1, sign + unit - 1, unit, sign + unit + 1, one, sign + one]
        edges += [infinity - 1, infinity, sign + infinity, infinity + unit // 2]
        for i, word in enumerate(words):
            exponent, kept = word // unit % (2 * reach) - reach, mantissa - i % (mantissa + 1)
            words[i] = word & sign | one + exponent * unit | word % unit >> kept << kept
    else:
        edges = [0, 1, 2, 127, 128, 255, 257, sign - 1, sign, sign + 1, 2 * sign - 2, 2 * sign - 1]
        words = [word >> i % width if i % 3 else word for i, word in enumerate(words)]
    return np.array(edges + words[_EDGES:], f"u{dtype.bytes}").view(dtype.numpy)


def operand_pairs(dtype):
    """Return two operands for each thread, in which every edge of the type meets every other."""
    a, b, pairs = awkward(dtype, 1), awkward(dtype, 2), _EDGES**2
    a[:pairs], b[:pairs] = np.repeat(a[:_EDGES], _EDGES), np.tile(b[:_EDGES], _EDGES)
    return a, b


def uniform(low, high, count):
    """Return float32 values between the two."""
    return (noise(count, "u32") / 2**32 * (high - low) + low).astype(np.float32)


def elementwise(functions, inputs, dtypes, bounds=()):
    """Return the case with an output for each function of the inputs."""

    @cute.kernel
    def kernel(*tensors):
        thread = cute.thread_idx().x
        operands = [x[thread] for x in tensors[: len(inputs)]]
        for function, y in zip(functions, tensors[len(inputs) :], strict=True):
            y[thread] = function(*operands)

    outputs = [blank(THREADS, dtype) for dtype in dtypes]
    return Case(launching(kernel, THREADS), list(inputs), outputs, list(bounds))


FLOATS = [cute.float8_e4m3, cute.float8_e5m2, cute.float16, cute.bfloat16]
FLOATS += [cute.float32, cute.float64]
INTEGERS = [as_dtype(f"{kind}{bits}") for kind in "iu" for bits in (8, 16, 32, 64)]


def conversions(source):
    targets = [dtype for dtype in (*FLOATS, cute.tfloat32, *INTEGERS) if dtype is not source]
    return elementwise(
        [operator.methodcaller("to", t) for t in targets], [awkward(source)], targets
    )


def rounded_arithmetic(dtype):
    functions = [operator.add, operator.mul, operator.truediv, cute.math.minimum, cute.math.maximum]
    functions += [lambda a, b: cute.math.fma(a, b, a), lambda a, _: cute.math.sqrt(a)]
    return elementwise(functions, operand_pairs(dtype), [dtype] * len(functions))


def _ulp(y):
    return np.spacing(abs(y).astype(np.float32)).astype(np.float64)


# The range of the operands, and the PTX ISA's bound on the error at the exact result `y`. For
# `ex2` it allows 2 ulps from the correctly rounded result, which is 1.5 besides the rounding.
APPROXIMATE = {
    "exp2": (-120, 120, lambda y: 1.5 * _ulp(y)),
    "log2": (0.01, 9, lambda y: 2**-22 * np.maximum(abs(y), 1)),
    "sqrt": (0.01, 1e3, lambda y: 2**-23 * abs(y)),
    "rsqrt": (0.01, 1e3, lambda y: 2**-22.9 * abs(y)),
    "reciprocal": (-9, 9, _ulp),
    "sin": (-6.28, 6.28, lambda y: 2**-20.5),
    "cos": (-6.28, 6.28, lambda y: 2**-20.5),
    "tanh": (-9, 9, lambda y: 2**-11 * abs(y)),
}


def approximate(name):
    """The simulator rounds the exact result, which adds half an ulp to the ISA's bound."""
    low, high, bound = APPROXIMATE[name]
    x = uniform(low, high, THREADS)
    x[:8] = [0.0, -0.0, 1.0, -1.0, 1e-40, np.inf, -np.inf, np.nan]
    function = partial(getattr(cute.math, name), approx=True)
    return elementwise([function], [x], [cute.float32], [lambda y: bound(y) + _ulp(y) / 2])


CASES = {
    **{f"convert_{dtype.name}": partial(conversions, dtype) for dtype in (*FLOATS, *INTEGERS)},
    **{f"arithmetic_{dtype.name}": partial(rounded_arithmetic, dtype) for dtype in FLOATS[2:]},
    **{f"approximate_{name}": partial(approximate, name) for name in APPROXIMATE},
}
