import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import cute_py as cute
from cute_py import versions
from tests.lower_bounds import pins

ROOT = Path(__file__).parents[1]
SYMBOLIC = "cute.Layout((sympy.Symbol('P'), 4), (4, 1))(1)"
COMPILING = "cute.compile(cute.ops.gelu, cute.Tensor(8, 'f32'))"


def test_every_users_dependency_has_a_bound_that_is_known_at_run_time():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    stated = [pin.split("==") for pin in pins(*(x for x in extras if not x.startswith("dev")))]
    assert all(versions.missed_bound(name, version) is None for name, version in stated)
    assert all(versions.missed_bound(name, "0.0") for name, _ in stated)


def test_an_installed_package_reads_its_metadata_and_no_other_projects(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text('name = "other"\ndependencies = ["sympy>=9"]')
    (folder := tmp_path / "cute_py-0.1.0.dist-info").mkdir()
    (folder / "METADATA").write_text(
        "Name: cute-py\nRequires-Dist: sympy>=1.14\n"
        'Requires-Dist: cuda-bindings<13,>=12.9.1; extra == "cu12"\n'
        'Requires-Dist: cuda-bindings<14,>=13.0; extra == "cu13"\n'
    )
    monkeypatch.setattr(versions, "_ROOT", str(tmp_path))
    assert versions.lower_bounds.__wrapped__() == {"sympy": "1.14", "cuda-bindings": "12.9.1"}


@pytest.mark.parametrize(
    ("version", "is_refused"),
    [
        *[(x, True) for x in ("2.7.0", "2.6.0+cu124", "1.13", "2.7.0a0+git1")],
        *[(x, False) for x in ("2.7.1+cu126", "2.10.0", "2.8.0.dev1", "3", "unknown")],
    ],
)
def test_versions_compare_by_their_numbers(version, is_refused):
    assert bool(versions.missed_bound("torch", version)) == is_refused


@pytest.mark.parametrize(
    ("module", "version", "use"),
    [
        ("sympy", "1.13.3", SYMBOLIC),
        ("numpy", "2.0.2", "cute.ops.gelu(numpy.ones(4))"),
        ("ml_dtypes", "0.4.1", "cute.bfloat16"),
        ("cuda.bindings", "12.8.0", COMPILING),
        ("torch", "2.6.0", "cute.ops.gelu(torch.ones(4))"),
        ("torch", "2.6.0", "import cute_py.torch"),
    ],
)
def test_an_old_library_is_refused_at_its_first_use(module, version, use):
    pytest.importorskip(module)
    script = f"import {module}, cute_py as cute; {module}.__version__ = {version!r}; {use}"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT)
    assert re.search(
        rf"(?s)<string>:1: .* or later, but this is {version}.*pip install", done.stderr
    )


def test_an_old_nvrtc_is_refused_with_the_way_past_torchs_pin(nvrtc, monkeypatch):
    monkeypatch.setattr(nvrtc, "nvrtc_version", lambda: (12, 8))
    with pytest.raises(cute.CompileError, match=r"(?s)NVRTC 12\.9 or later.* 12\.8.*-U.*torch"):
        eval(COMPILING)


def test_the_oldest_sympy_evaluates_a_remainder_of_one_rightly():
    sympy = pytest.importorskip("sympy")
    assert eval(SYMBOLIC).subs(sympy.Symbol("P"), 8) == cute.Layout((8, 4), (4, 1))(1)
