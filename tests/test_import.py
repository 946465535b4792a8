import ast
import subprocess
import sys
from pathlib import Path

import pytest

import cute_py as cute


def modules_after(code):
    script = f"import sys; {code}; print(*sys.modules)"
    root = Path(cute.__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=root)
    assert done.returncode == 0, done.stderr
    return {name.partition(".")[0] for name in done.stdout.split()}


@pytest.mark.parametrize(
    "code",
    [
        "import cute_py as c; c.zipped_divide(c.Layout.parse('(8,8):(8,1)'), (2, 2))",
        "from cute_py import *",
        "import cute_py.ops",
    ],
)
def test_optional_and_slow_libraries_stay_unloaded(code):
    assert not modules_after(code) & {"sympy", "torch", "cuda", "hypothesis", "tqdm"}


def test_the_stub_promises_exactly_the_names_that_exist():
    imports = ast.parse(Path(cute.__file__ + "i").read_text()).body
    exported = [x.name for line in imports for x in line.names if x.asname == x.name]
    assert sorted(exported) == dir(cute) == cute.__all__
    assert all(getattr(cute, name) is not None for name in cute.__all__)
    with pytest.raises(AttributeError, match="no attribute 'Layuot'"):
        _ = cute.Layuot
