"""Running functions of scalars of any type, and rounding by the definition of each format."""

import math
from fractions import Fraction

import numpy as np

import cute_py as cute
from cute_py.dsl import as_expr, typed
from cute_py.ir import Const
from tests.devices import run

# The bits of the mantissa, and the least exponent of a normal number.
FORMATS = {
    cute.float8_e4m3: (3, -6),
    cute.float8_e5m2: (2, -14),
    cute.float16: (10, -14),
    cute.bfloat16: (7, -126),
    cute.tfloat32: (10, -126),
    cute.float32: (23, -126),
    cute.float64: (52, -1022),
}


def spacing(x, dtype):
    """Return the distance between the values of `dtype` near `x`: one ulp."""
    mantissa, least = FORMATS[dtype]
    return Fraction(2) ** (max(math.frexp(x)[1] - 1 if x else least, least) - mantissa)


def rounded(x, dtype):
    """Return the value of a float type that is nearest to an exact number."""
    if x != x or x == 0:
        return float(x)
    size = math.inf
    if abs(x) <= cute.float64.max:
        step = spacing(x, dtype)
        steps = abs(Fraction(x)) / step
        size = step * (int(steps + Fraction(1, 2)) if dtype is cute.tfloat32 else round(steps))
    if size > dtype.max:
        size = dtype.max if dtype.bits == 8 else math.inf
    return float(size) if x > 0 else -float(size)


def converted(x, dtype):
    """Return a Python number as the manual says that `.to(dtype)` converts it."""
    if dtype is cute.bool_:
        return x != 0
    if dtype.is_float:
        return rounded(x if dtype is cute.float64 else rounded(x, cute.float32), dtype)
    if isinstance(x, float):
        return 0 if x != x else int(min(max(x, dtype.min), dtype.max))
    return (x - dtype.min) % 2**dtype.bits + dtype.min


def _unsigned(dtype):
    return getattr(cute, f"uint{dtype.bits}")


def computed(device, functions, dtype, rows):
    """Return each function's results for `rows` of operands, from one kernel.

    Numbers travel as their bits in an int64, so that every type can take part.
    """
    operands = np.array(rows, dtype.numpy).view(_unsigned(dtype).numpy).astype(np.int64)
    arity = operands.shape[1]

    def from_bits(word):
        bits = word.to(_unsigned(dtype))
        return bits != 0 if dtype is cute.bool_ else cute.math.bitcast(bits, dtype)

    def to_bits(x):
        return x if x.dtype is cute.bool_ else cute.math.bitcast(x, _unsigned(x.dtype))

    @cute.kernel
    def kernel(operands, out):
        row = cute.block_idx().x * 128 + cute.thread_idx().x
        if row < operands.shape[0]:
            scalars = [from_bits(operands[row, i]) for i in range(arity)]
            for column, function in enumerate(functions):
                out[row, column] = to_bits(typed(as_expr(function(*scalars)))).to(cute.int64)

    out = np.zeros((len(rows), len(functions)), np.int64)
    run(device, kernel.launch, operands, out, grid=cute.ceil_div(len(rows), 128), block=128)
    types = [_folded(function, dtype, [1] * arity).dtype for function in functions]
    return [
        bits.astype(_unsigned(result).numpy).view(result.numpy).tolist()
        for bits, result in zip(out.T, types, strict=True)
    ]


def _folded(function, dtype, row):
    number = float if dtype.is_float else int if dtype.is_integer else bool
    return as_expr(function(*(typed(Const(number(x), dtype)) for x in row)))


def results(device, functions, dtype, rows):
    """As `computed`, but the device "folded" works them out from constants while tracing."""
    if device != "folded":
        return computed(device, tuple(functions), dtype, rows)
    return [[_folded(function, dtype, row).value for row in rows] for function in functions]


def differences(name, rows, actual, expected):
    """Return the first few that differ. As text, NaN equals itself and the zeros differ."""
    triples = zip(rows, actual, expected, strict=True)
    return [f"{name}{row} is {a!r}, not {b!r}" for row, a, b in triples if repr(a) != repr(b)][:4]
