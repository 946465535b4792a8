"""Epilogues of every form, each with its truth in NumPy, and a check of one call."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

import cute_py as cute
from tests.devices import run
from tests.ops.gemm.products import assert_untouched, operand, poisoned, truth


class Case(NamedTuple):
    function: object
    exact: object
    """Takes the sums and the inputs in float64, and returns a tuple."""
    inputs: tuple = ()
    """The sides that each has, of "m", "n" and "h" for half of n, and its type."""
    dtypes: tuple = ("bf16",)


def interleaved(even, odd):
    return np.stack(np.broadcast_arrays(even, odd), -1).reshape(*even.shape[:-1], -1)


def silu(x):
    return x / (1 + np.exp(-x))


@cute.Pairwise
def swiglu(sums):
    gate, up = sums
    return cute.math.silu(gate) * up


@cute.Pairwise
def rotate(x, cos, sin):
    return cute.Pair(x.even * cos - x.odd * sin, x.even * sin + x.odd * cos)


def rotated(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    return (interleaved(even * cos - odd * sin, even * sin + odd * cos),)


def residual_and_statistics(x, residual, weight):
    total = x + residual
    return total, total * weight, cute.RowReduction(total * total)


def branching(x, floor, shift):
    if x > floor:
        return x - shift, cute.ColumnReduction(x, "max")
    return floor - shift, cute.ColumnReduction(floor, "max")


@cute.Pairwise
def mixed(x, y, row):
    difference = x.even * y.odd - x.odd * y.even + row
    return (
        cute.Pair(x.odd, y.even),
        difference,
        cute.RowReduction(difference, "min"),
        cute.ColumnReduction(x),
        cute.ColumnReduction(x.odd),
    )


def mixed_exactly(x, y, row):
    difference = x[..., ::2] * y[..., 1::2] - x[..., 1::2] * y[..., ::2] + row
    swapped = interleaved(x[..., 1::2], y[..., ::2])
    return swapped, difference, difference.min(-1), x.sum(-2), x[..., 1::2].sum(-2)


CASES = {
    "residual": Case(lambda x, r: x + r, lambda x, r: (x + r,), (("mn", "bf16"),)),
    "swiglu": Case(swiglu, lambda x: (silu(x[..., ::2]) * x[..., 1::2],)),
    "rotary": Case(rotate, rotated, (("mh", "bf16"), ("mh", "f32"))),
    "statistics": Case(
        residual_and_statistics,
        lambda x, r, w: (x + r, (x + r) * w, ((x + r) ** 2).sum(-1)),
        (("mn", "f16"), ("n", "bf16")),
        ("bf16", "f32", "f32"),
    ),
    "branching": Case(
        branching,
        lambda x, f, s: (np.maximum(x, f) - s, np.maximum(x, f).max(-2)),
        (("m", "f32"), ("", "f32")),
        ("f32", "f32"),
    ),
    "mixed": Case(
        mixed, mixed_exactly, (("mn", "f32"), ("m", "f16")), ("bf16", "f16", "f32", "f32", "f32")
    ),
}


def check_epilogue(device, function, case, a, b, forms=("rows", "rows"), repeats=1):
    """Check a call with the inputs and the results in these `forms`, and the bytes round those."""
    sums, error = truth(a, b)
    *batch, m, n = sums.shape
    shapes = {"": (), "m": (m, 1), "n": (n,), "mn": (*batch, m, n), "mh": (m, n // 2)}
    inputs = tuple(
        operand(shapes[sides], dtype, forms[0] if len(sides) > 1 else "rows", seed)
        for seed, (sides, dtype) in enumerate(case.inputs, 5)
    )
    wide = [np.asarray(x, np.float64) for x in inputs]
    expected = case.exact(sums, *wide)
    # What the error of the sums, at its worst, and float32 do to each result.
    slack = 2**-16 * (1 + abs(sums).max()) + error.max()
    nudged = [case.exact(sums + x, *wide) for x in (slack, -slack)]

    def call(a, b, *arrays):
        outs = arrays[len(inputs) :]
        returned = function(
            a,
            b,
            outs if len(outs) > 1 else outs[0],
            epilogue=case.function,
            epilogue_inputs=arrays[: len(inputs)],
            out_dtype=case.dtypes if len(outs) > 1 else case.dtypes[0],
        )
        assert list(map(id, returned if len(outs) > 1 else [returned])) == list(map(id, outs))

    seen = set()
    for _ in range(repeats):
        outs = [
            poisoned(x.shape, dtype, forms[1] if x.ndim > 1 else "rows")
            for x, dtype in zip(expected, case.dtypes, strict=True)
        ]
        run(device, call, a, b, *inputs, *outs)
        seen.add(b"".join(x.tobytes() for x in outs))
        for out, exact, up, down in zip(outs, expected, *nudged, strict=True):
            moved = max(abs(up - exact).max(), abs(down - exact).max())
            allowed = 4 * (moved + slack) + abs(exact) * float(ml_dtypes.finfo(out.dtype).eps)
            wrong = np.argwhere(~(abs(out.astype(np.float64) - exact) <= allowed))
            assert not len(wrong), f"{len(wrong)} of {out.shape}, {wrong.min(0)} to {wrong.max(0)}"
            assert_untouched(out)
    assert len(seen) == 1
