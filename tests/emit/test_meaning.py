"""Emitted C++, built for the CPU with a check for undefined behaviour, means what the IR does."""

import itertools
import re
import shutil
import subprocess
from random import Random

import numpy as np
import pytest

from cute_py.emit import emit_cuda
from cute_py.emit.cuda.expressions import ExpressionEmitter
from cute_py.emit.cuda.syntax import type_name
from cute_py.ir import Parameter, build, cast, constant, is_narrow_float
from cute_py.tensor import ALL_DTYPES, bool_, float8_e5m2, float16, float32, float64
from tests.emit.prelude import PRELUDE
from tests.ir.building import kernel, lowered
from tests.ir.random_expressions import INTEGERS, Trees, evaluate
from tests.ir.random_programs import Programs, interpret

pytestmark = pytest.mark.skipif(shutil.which("g++") is None, reason="needs g++")

FLOATS = [0.0, -0.0, 1.0, -1.0, 0.1, 2.0, -7.5, 17.0, 19.0, 257.0, 259.0, 500.0, 1 + 2**-11, 1e-40]
FLOATS += [3 * 2**-10, 2**-10, 5 * 2**-17, 2.0**31, -3e9, 2.0**63, 3e38, np.inf, -np.inf, np.nan]


def run(tmp_path, text):
    """Build and run a program, and return the numbers on each line that it prints."""
    (tmp_path / "main.cc").write_text(PRELUDE + text)
    options = ["-std=c++17", "-w", "-fsanitize=undefined", "-fsanitize-undefined-trap-on-error"]
    subprocess.run(["g++", *options, "main.cc", "-o", "main"], cwd=tmp_path, check=True)
    output = subprocess.run([tmp_path / "main"], capture_output=True, text=True, check=True).stdout
    return [list(map(int, line.split())) for line in output.splitlines()]


def check_expressions(tmp_path, cases):
    """Compare C++ with NumPy for each (expression, values of its parameters)."""
    expressions, blocks = ExpressionEmitter(kernel([], arch="sm_75")), []
    for expr, inputs in cases:
        count = len(next(iter(inputs.values()), [0]))
        lines = [f"for (int sample = 0; sample < {count}; ++sample) {{"]
        for parameter, values in inputs.items():
            spelled, name = type_name(parameter.dtype), expressions.bind(parameter)
            bits = ", ".join(f"{x}u" for x in values.view(f"u{values.itemsize}"))
            lines.append(f"static const unsigned long long {name}_bits[] = {{{bits}}};")
            lines.append(f"auto {name} = bits_as<{spelled}>({name}_bits[sample]);")
        code = expressions.code(expr)
        lines.append(f'show<{type_name(expr.dtype)}>({code}); }} puts("");')
        blocks.append("\n".join(lines))
    text = "\n".join([*expressions.helpers.definitions, "int main() {", *blocks, "}"])
    for (expr, inputs), block, bits in zip(cases, blocks, run(tmp_path, text), strict=True):
        actual = np.array(bits, f"u{expr.dtype.bytes}").view(expr.dtype.numpy)
        expected = np.broadcast_to(evaluate(expr, inputs), actual.shape)
        if expr.dtype.is_float:  # as text, NaN equals itself and the zeros differ
            actual, expected = (
                np.array([repr(float(x)) for x in values]) for values in (actual, expected)
            )
        assert actual.tolist() == expected.tolist(), block


def test_random_integer_expressions(tmp_path):
    cases = []
    for seed, dtype in itertools.product(range(60), [*INTEGERS, bool_]):
        trees = Trees(Random(f"{seed} {dtype}"))
        expr = trees.tree(dtype, 3).expr
        if trees.valid.any():
            cases.append((expr, {x: values[trees.valid] for x, values in trees.inputs.items()}))
    assert len(cases) > 400
    check_expressions(tmp_path, cases)


def edge_values(dtype):
    if dtype.is_float:
        with np.errstate(all="ignore"):
            return np.array(FLOATS).astype(dtype.numpy)
    values = [dtype.min, dtype.max, -40, -8, -7, -2, -1, 0, 1, 2, 7, dtype.bits - 1, dtype.bits]
    return np.array([x for x in values if dtype.min <= x <= dtype.max], dtype.numpy)


def test_every_operation_at_the_edges(tmp_path):
    cases = []
    for dtype in [*INTEGERS, float32, float64]:
        a, b, values = Parameter("a", dtype), Parameter("b", dtype), edge_values(dtype)
        pairs = {a: values.repeat(len(values)), b: np.tile(values, len(values))}
        names = ["add", "sub", "mul", "floordiv", "mod", "min", "max", "lt", "le", "eq", "ne"]
        names += ["truediv"] if dtype.is_float else ["shl", "shr", *["pow"] * (dtype.bits >= 32)]
        cases += [(build(name, a, b), pairs) for name in names]
        cases += [(build(name, a), {a: values}) for name in ("neg", "abs")]
    check_expressions(tmp_path, cases)


def test_casts_and_constants(tmp_path):
    cases = []
    for source in ALL_DTYPES:
        x, values = Parameter("x", source), edge_values(source)
        cases += [(constant(value, source), {}) for value in values]
        if source.bits == 8:
            values = np.arange(2 if source is bool_ else 256, dtype=np.uint8).view(source.numpy)
        for target in ALL_DTYPES:
            needs_the_gpu = float16 in (source, target) or source is float8_e5m2
            if not needs_the_gpu and (float32 in (source, target) or not is_narrow_float(source)):
                cases.append((cast(x, target), {x: values}))
            if source.bits == target.bits and bool_ not in (source, target):
                cases.append((build("bitcast", x, dtype=target), {x: values}))
    check_expressions(tmp_path, cases)


def test_random_programs_survive_lowering_and_emission(tmp_path):
    sources, calls, expected = [], [], []
    for seed in range(150):
        programs = Programs(Random(seed))
        body = programs.kernel_body()
        program = lowered(body, [programs.argument])
        program.name = f"kernel_{seed}"
        text = emit_cuda(program).text.replace("cute_py {", f"program_{seed} {{")
        sources.append(re.sub(r"asm volatile\(.*", "show(value);", text))
        for argument in (-3, 2, 7):
            calls.append(f'program_{seed}::kernel_{seed}({argument}); puts("");')
            expected.append([x % 2**32 for x in interpret(body, programs.argument, argument)])
    text = "\n".join([*sources, "int main() {", *calls, "}"])
    assert run(tmp_path, text) == expected
    for form in ("break;", "continue;", "return;", "goto ", "} else if (", "while (count"):
        assert form in text
