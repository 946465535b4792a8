"""What the tracer can prove constant has no say in a program's meaning."""

import contextlib
import random
import runpy

import numpy as np
import pytest

import cute_py as cute
from cute_py.ir import Facts, Op, simplify
from tests.devices import on_each_device, run

WARP = 32

# With one warp, `warp` is 0 and `t < 32` holds. With two, the first must get the same.
SAME_IN_ANY_BLOCK = [
    (lambda t, warp, x: ~(warp == 0), False),
    (lambda t, warp, x: ~(t >= 32) & (x > 0), True),
    (lambda t, warp, x: (t < 32) + (t < 32), 2),
    (lambda t, warp, x: x + (t // 32 + 100), 300),
    (lambda t, warp, x: x << (warp + 4), 3200),
    (lambda t, warp, x: x * ((t & 32) + 3), 600),
    (lambda t, warp, x: x - (warp + 201), -1),
    (lambda t, warp, x: (x if t < 32 else cute.int32(0)) * x, 40_000),
    (lambda t, warp, x: ((t >= 32 and 0.5) or x) * 2, 400),
    (lambda t, warp, x: (warp + 300).to(cute.uint8), 44),
    (lambda t, warp, x: (cute.int32(warp) + (2**31 - 1) + 1) // 2**30, -2),
    (lambda t, warp, x: ((warp + 1) / 3).dtype.bits, 32),
    (lambda t, warp, x: (t < 32).to(cute.float16) / 4, 0.25),
    (lambda t, warp, x: cute.uint8(1) << (warp + 8), 256),
]


@cute.kernel
def evaluate(formula, x, out):
    t = cute.thread_idx().x
    out[t] = cute.jit(formula)(t, cute.warp_idx(), x[0])


@on_each_device
@pytest.mark.parametrize(("formula", "expected"), SAME_IN_ANY_BLOCK)
def test_the_size_of_the_block_changes_nothing(device, formula, expected):
    for threads in (WARP, 2 * WARP):
        out = np.zeros(threads)
        run(device, evaluate.launch, formula, np.uint8([200]), out, grid=1, block=threads)
        assert (out[:WARP] == expected).all()


def test_an_arm_that_never_runs_has_its_say_in_the_types():
    @cute.kernel
    def square(x, out):
        value = x[0]
        if cute.thread_idx().x >= WARP:
            value = cute.int32(0)
        out[0] = value * value

    out = np.zeros(1, np.int32)
    square.launch(np.uint8([200]), out, grid=1, block=1)
    assert out[0] == 40_000


def test_a_mask_that_always_holds_is_still_a_bool():
    @cute.kernel
    def count_padding(x, out):
        out[0] = (~cute.local_tile(x, 8, 0).in_bounds()).to(cute.int32).sum()

    for size, padding in ((8, 0), (5, 3)):
        out = np.zeros(1, np.int32)
        x = cute.make_tensor(np.zeros(size), cute.Layout(size))
        count_padding.launch(x, out, grid=1, block=1)
        assert out[0] == padding


def test_a_folded_index_still_selects_from_python_containers():
    @cute.kernel
    def pick(out):
        out[0] = [5, 6][cute.warp_idx()] + {0: 10}[cute.thread_idx().y]

    out = np.zeros(1)
    pick.launch(out, grid=1, block=1)
    assert out[0] == 15


DATA = ["bool_", "int8", "uint8", "int16", "int32", "int64", "float16", "float32", "float64"]
FOLDING = ["warp", "row", "(t // 32)", "(t & 32)", "(t < 32)", "(t > 31)", "(t - t)", "(row + 2)"]
MODULE = """
import cute_py as cute
from cute_py import {types}

@cute.jit
def program(t, warp, row, {names}):
    {body}

@cute.kernel
def kernel(context, seen, integers, floats, *data):
    t, row, _ = cute.thread_idx()
    warp, loaded = cute.warp_idx(), [x[t] for x in data]
    with context():
        result = program(t, warp, row, *loaded)
    result = cute.Var(result).value
    seen(result.dtype)
    (floats if result.dtype.is_float else integers)[row, t] = result
"""


class Author:
    """Writes a function that mixes types freely, with many parts that fold."""

    def __init__(self, seed):
        self.pick = random.Random(seed).choice
        self.variables = []

    def leaf(self):
        data, number = self.pick(DATA), self.pick([0, 1, 2, 3, 100, 127])
        forms = [f"x_{data}", f"x_{data}", f"(x_{data} * 0)", f"{data}({number})", "t"]
        return self.pick([*forms, *self.variables, *(self.pick(FOLDING) for _ in range(4))])

    def integer(self, depth):
        x = self.expression(depth)
        return f"(lambda x: int16(x) if x.dtype.is_float else x)({x})"

    def expression(self, depth):
        if depth == 0:
            return self.leaf()
        x, y, z = (self.expression(self.pick(range(depth))) for _ in range(3))
        i, j = self.integer(depth - 1), self.integer(0)
        number = self.pick([1, 3, 100, 0.1, -2.5])
        forms = [
            f"({x} {operator} {y})" for operator in ("+", "-", "*", "/", "<", "==", "and", "or")
        ]
        forms += [f"({x} {operator} {number})" for operator in ("+", "*", "//", "%", ">")]
        forms += [f"({i} {operator} {j})" for operator in "&|^"]
        forms += [f"(~{i})", f"({i} << ({j} & 7))", f"({i} >> ({j} & 7))", f"({x} ** ({j} & 3))"]
        forms += [
            f"{call}({x})" for call in ("-", "abs", "not ", "bool", "float", "cute.math.floor")
        ]
        forms += [f"{call}({x}, {y})" for call in ("min", "max", "cute.math.maximum")]
        forms += [
            f"{x}.to({self.pick(DATA)})",
            f"({x} if {y} else {z})",
            f"({x} if {y} else {number})",
        ]
        return f"({self.pick([*forms, f'cute.math.where({x}, {y}, {z})'])})"

    def source(self):
        lines = []
        for name in "ab":
            lines += [f"{name} = {self.expression(2)}"]
            self.variables.append(name)
            branch = [f"if {self.expression(1)}:", f"    {name} = {self.expression(1)}"]
            step = f"    {name} = ({self.expression(1)}).to({name}.dtype)"
            lines += self.pick([branch, [f"for _ in range({self.pick(FOLDING)} + 1):", step], []])
        lines += [f"if {self.pick(FOLDING)}:", f"    return {self.expression(1)}"] * self.pick(
            [0, 1]
        )
        # A dead arm that sets nothing of later use is not traced, so it could hide a refusal.
        body = "\n    ".join([*lines, f"return [{self.expression(2)}, a, b][0]"])
        names = ", ".join(f"x_{name}" for name in DATA)
        return MODULE.format(types=", ".join(DATA), names=names, body=body)


@contextlib.contextmanager
def without_folding():
    """Make the simplifier record each operation as it is written."""

    def unfolded(name, args, dtype):
        return Op(name, args, dtype, Facts.of_type(dtype), wraps=True)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(simplify, "_RULES", {kind: {} for kind in simplify._RULES})
        patch.setattr(simplify, "_fold", unfolded)
        patch.setattr(simplify, "infer", lambda name, args, dtype: (Facts.of_type(dtype), True))
        yield


def outcome(device, kernel, data, context, block):
    """Return the type and the bits of the first warp's results, or how the program was refused."""
    types = set()
    integers, floats = (np.zeros(block[::-1], dtype) for dtype in (np.int64, np.float64))
    try:
        run(device, kernel.launch, context, types.add, integers, floats, *data, grid=1, block=block)
    except cute.CuteError as error:
        return type(error)
    floats[np.isnan(floats)] = np.nan
    return types, integers[0, :WARP].tolist(), floats[0, :WARP].view(np.int64).tolist()


def compare(device, seeds, folder):
    refused = 0
    for seed in seeds:
        path = folder / f"program_{seed}.py"
        path.write_text(source := Author(seed).source())
        kernel = runpy.run_path(str(path))["kernel"]
        numbers = np.random.default_rng(seed).integers(-200, 200, (len(DATA), 2 * WARP)) / 2
        data = [
            x.astype(np.int64 if "int" in t else t).astype(t)
            for x, t in zip(numbers, DATA, strict=True)
        ]
        folded = outcome(device, kernel, data, contextlib.nullcontext, (WARP, 1))
        assert folded == outcome(device, kernel, data, without_folding, (2 * WARP, 2)), source
        refused += isinstance(folded, type)
    assert refused < len(seeds) / 2


@on_each_device
@pytest.mark.parametrize("first", range(0, 100, 25))
def test_random_programs_give_the_same_bits_without_folding(device, first, tmp_path):
    compare(device, range(first, first + 25), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(100, 2000, 100))
def test_more_random_programs(first, tmp_path):
    compare("cpu", range(first, first + 100), tmp_path)
