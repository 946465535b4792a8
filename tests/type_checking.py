"""Checking a user's program with mypy."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import cute_py as cute


def assert_errors_as_commented(program, tmp_path):
    """Each line with a comment must get that error code, and no other line any."""
    pytest.importorskip("mypy")
    (tmp_path / "program.py").write_text(program)
    (tmp_path / "mypy.ini").write_text("[mypy]\n[mypy-torch.*,sympy.*]\nfollow_imports = skip\n")
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "program.py"]
    environment = os.environ | {"MYPYPATH": str(Path(cute.__file__).parents[1])}
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment)
    found = re.findall(r"(?m)^program.py:(\d+): error: .*\[(.*)\]$", done.stdout)
    lines = enumerate(program.splitlines(), 1)
    assert set(found) == {(str(i), x.split("# ")[1]) for i, x in lines if "# " in x}, done.stdout
