import io
import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest

import cute_py as cute
from cute_py.cli import main

COMMAND = [sys.executable, "-m", "cute_py", "show"]


@pytest.mark.parametrize(
    ("words", "layout"),
    [
        (["(4,8):(8,1)"], "(4,8):(8,1)"),
        (["(_4,", "_8)", ":", "(_8,", "_1)"], "(4,8):(8,1)"),
        (["(4,", "2):(1,", "-4)"], "(4,2):(1,-4)"),
        (["4:", "-1"], "4:-1"),
        (["Sw<1,0,1>", "o", "0", "o", "(2,2):(2,1)"], "Sw<1,0,1> o (2,2):(2,1)"),
        (["(M,N):(N,1)"], "(M,N):(N,1)"),
        (["SM80_layout = (2,2):(1,2)"], "(2,2)"),
    ],
)
def test_it_prints_the_picture(capsys, words, layout):
    assert main(["show", *words]) == 0
    assert capsys.readouterr().out == f"{cute.viz.draw(layout)}\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_standard_input(capsys, monkeypatch, encoding):
    data = io.BytesIO("(4,8):\r\n(8,1)\r\n".encode(encoding))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(data))
    assert main(["show", "-"]) == 0
    assert capsys.readouterr().out == f"{cute.viz.draw('(4,8):(8,1)')}\n"


@pytest.mark.parametrize(
    ("name", "dtype"), [("SM80_16x8x16_F32F16F16F32_TN", None), ("SM75_U32x4_LDSM_N", "f16")]
)
def test_atoms_by_name(capsys, name, dtype):
    assert main(["show", name, *["--dtype=f16"] * bool(dtype)]) == 0
    assert capsys.readouterr().out == f"{cute.viz.draw(cute.atoms.by_name(name, dtype))}\n"


TABLE = "(_2,_2):(_1,_2)\r\n      0   1 \r\n    +---+---+\r\n 0  | 0 | 2 |\r\n    +---+---+\r\n"
ATOM = "SM80_16x8x8_F32F16F16F32_TN"


@pytest.mark.parametrize(
    ("text", "thing"),
    [
        (TABLE, "(2,2)"),
        (TABLE + "\n(2,4):(4,1)\n" + TABLE, ["(2,2)", "(2,4):(4,1)", "(2,2)"]),
        ("(_2,_2):(_1,_2)\n(_2,_4):(_1,_2)\n", ["(2,2)", "(2,4)"]),
        *(
            (str(cute.viz.draw(layout)), layout)
            for layout in ("8:2", "((2,2),(2,3))", "(2,2,9)", "(999,999)", "Sw<1,0,1> o 4:1")
        ),
        (f"MMA_Atom<{ATOM}>", ATOM),
        ("tensor<ptr<f16, smem, align<16>> o (2,4):(4,1)>", "(2,4):(4,1)"),
        ("sA: tensor<ptr<f32, gmem> o (2,4):(4,1)>", "(2,4):(4,1)"),
        ('!cute.layout<"(4,2):(1,4)">', "(4,2)"),
    ],
)
def test_pasted_output(capsys, text, thing):
    assert main(["show", text]) == 0
    assert capsys.readouterr().out == f"{cute.viz.draw(thing)}\n"


def test_a_file_with_a_title_and_banks(tmp_path):
    file = tmp_path / "a.svg"
    title = "a < b & <b>"
    assert main(["show", "(4,8):", "-o", str(file), "(8,1)", "--title", title, "--dtype=f32"]) == 0
    assert {title, "b31"} <= set(ElementTree.parse(file).getroot().itertext())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["(4,8):(8"], "cannot read a layout"),
        (["(2,2)\n(4,8):(8"], "cannot read a layout"),
        (["tensor<ptr<f16, smem, S<3,4,3>> o (8,64):(64,1)>"], "cannot read a layout"),
        (["(2,2)\n" * 65], "at most 64"),
        ([""], "the text ends"),
        (["SM80_nothing"], "no atom is called"),
        (["SM75_U32x4_LDSM_N"], "Add --dtype"),
        (["4:1", "--dtype", "f17"], "not a supported element type"),
        (["4:1", "-o", "a.doc"], "End it with"),
        (["4:1", "-o", "missing/a.svg"], "missing"),
    ],
)
def test_mistakes_get_a_message_and_status_2(capsys, monkeypatch, tmp_path, words, message):
    monkeypatch.chdir(tmp_path)
    assert main(["show", *words]) == 2
    output = capsys.readouterr()
    assert output.err.startswith("error: ") and message in output.err and not output.out
    assert not list(tmp_path.iterdir())


def test_a_terminal_without_unicode_gets_a_grid_in_ascii():
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    done = subprocess.run([*COMMAND, "(2,(2,2)):(1,(4,2))"], capture_output=True, env=environment)
    assert (done.returncode, done.stderr) == (0, b"")
    assert b"| 0 4 | 2 6 |" in done.stdout and b"?" not in done.stdout


def test_a_product_in_ascii_has_a_star():
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    assert b"-> i + M*j" in subprocess.check_output([*COMMAND, "(M,2):(1,M)"], env=environment)


def test_a_closed_pipe_is_quiet():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*COMMAND, "(64,64)"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


def test_the_kernel_language_stays_unloaded():
    script = "import sys; from cute_py.cli import main; main(['show', '4:1']); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    slow = {"cute_py.dsl", "cute_py.sim", "cute_py.runtime", "sympy", "ipywidgets"}
    assert "cute_py.viz" in modules and not slow.intersection(modules)
