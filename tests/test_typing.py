"""What a type checker sees of decorated functions, from a program outside the package."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import cute_py as cute

PROGRAM = """
from typing import Any, assert_type
import cute_py as cute

@cute.jit
def count(x: Any, threads: cute.Constexpr[int] = 128, *, bare: cute.Constexpr = 0) -> int:
    return threads

class Layer:
    @cute.jit
    def scale(self, factor: float) -> float:
        return factor

@cute.kernel
def fill(x: cute.Tensor) -> None: ...

x: Any = None
gemm = cute.Gemm(cute.CtaTile(128, [2, 2, 1]), 64, 64, 32)
assert_type(count(x, threads=64), int)
assert_type(Layer().scale(2.0), float)
assert_type(cute.autotune([{"threads": 64}])(count)(x), int)
fill.launch(x, grid=(2, 2), block=32)
cute.matmul(x, x, x, bias=x, tf32=True)
gemm(x, x, bias=x)
cute.ops.conv2d(x, x, stride=(1, 2), padding="same", out=x)
count(x, "many")  # arg-type
count.launch(x)  # attr-defined
Layer().scale()  # call-arg
fill.launch(x, grid=1)  # call-arg
cute.matmul(x, x, biass=x)  # call-arg
gemm(x)  # call-arg
cute.ops.softmax(x, dim=0.5)  # arg-type
cute.ops.gelu(x, "erf")  # arg-type
cute.ops.attention(x, x, x, causal="yes")  # arg-type
cute.spmm(3, x)  # arg-type
"""


@pytest.mark.slow
def test_right_calls_pass_and_each_wrong_one_is_found(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "mypy.ini").write_text("[mypy]\n[mypy-torch.*,sympy.*]\nfollow_imports = skip\n")
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "program.py"]
    environment = os.environ | {"MYPYPATH": str(Path(cute.__file__).parents[1])}
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment)
    found = re.findall(r"(?m)^program.py:(\d+): error: .*\[(.*)\]$", done.stdout)
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert found == [(str(i), x.split("# ")[1]) for i, x in lines if "# " in x], done.stdout
