"""Figures keep users' text, save safely, and show themselves in IPython."""

import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest

import cute_py as cute
from cute_py import Layout
from cute_py.errors import CuteError
from cute_py.viz import draw
from tests.viz import gallery
from tests.viz.reading import cells, texts

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("title", "shown"),
    [
        ("a < b & <b>", "a < b & <b>"),
        ("</svg>\"' onload='x]]>&amp; 50%41 #1", "</svg>\"' onload='x]]>&amp; 50%41 #1"),
        ("\0\x1b[1m\ud800\u202e", r"\x00\x1b[1m\ud800\u202e"),
        ("布局 é", "布局 é"),
    ],
)
def test_text_stays_text(title, shown):
    figure = draw({title: "2:1"}, title)
    assert texts(figure, "title") == str(figure).splitlines()[:2] == [shown, shown]
    assert (figure.html.count("</svg>"), figure.html.count("<b>")) == (1, 0)
    notebook = figure._repr_mimebundle_()["text/html"]
    [source] = re.findall(r'<img alt="[^"<]*" src="data:image/svg\+xml,([^"&#]*)"', notebook)
    assert unquote(source) == figure.svg


def test_long_and_wide_titles_wrap_and_lose_nothing():
    narrow, wide = (texts(draw("2:1", char * 200), "title") for char in "x宽")
    assert ("".join(narrow), "".join(wide)) == ("x" * 200, "宽" * 200)
    assert len(wide[0]) == len(narrow[0]) // 2


def test_lists_wrap_and_dicts_have_captions():
    figure = draw({f"pitch {pitch}": Layout((2, 12), (pitch, 1)) for pitch in range(12, 17)})
    assert texts(figure, "title") == [f"pitch {pitch}" for pitch in range(12, 17)]
    grids = cells(figure)
    assert [grid[1, 0].label for grid in grids] == list(map(str, range(12, 17)))
    assert grids[0][0, 0].y == grids[1][0, 0].y < grids[4][0, 0].y


def test_a_profile_stands_beside_its_source():
    run = gallery.profiled_run()
    shown = texts(draw(run))
    at = shown.index("y[warp, lane] = tile[lane, warp]  # a < b & <b>")
    assert shown[at - 4 : at] == ["1024/32", "128/128", "64×4B", str(max(run.profile.lines).number)]
    assert shown[0] == "transpose: clean"
    assert re.search(r"1024/32 .* y\[warp, lane\]", str(draw(run.profile)))


def test_a_class_can_say_how_it_is_drawn():
    class Tile:
        def __drawn_as__(self):
            return {"mine": "4:2"}

    assert draw(Tile()).svg == draw({"mine": "4:2"}).svg


@pytest.mark.parametrize(
    ("thing", "options", "message"),
    [
        (None, {}, "no picture of a NoneType"),
        (8, {}, r"(?s)of an int.*Layout\(shape\)"),
        ("4:1", {"vector": 2}, "Pass `access` too"),
        ("4:1", {"access": "ldmatrx"}, "no access is called 'ldmatrx'"),
        ("(16,16)", {"access": "ldmatrix"}, "type of the elements"),
        ("SM75_U32x4_LDSM_N", {}, "needs a type"),
        (np.zeros(3), {}, "from_dlpack"),
        ([], {}, "nothing to draw"),
        (["2:1"] * 65, {}, "at most 64"),
        ("4:1", {"access": Layout(4)}, "type of the elements"),
        ("4:1@0", {"dtype": "f32"}, "gives coordinates"),
        ("4:1", {"within": 3}, "not int"),
        ("4:1", {"within": "8:1", "dtype": "f32"}, "cannot show both"),
        (cute.atoms.ldmatrix("f16"), {"dtype": "f16"}, "access=copy"),
    ],
)
def test_bad_input_is_refused(thing, options, message):
    with pytest.raises(CuteError, match=message):
        draw(thing, **options)


MMA = "SM80_16x8x16_F32F16F16F32_TN"
LDSM = "SM75_U32x4_LDSM_N"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ((4, 8), Layout((4, 8))),
        ([4, 8], Layout((4, 8))),
        (((2, 2), 8), Layout(((2, 2), 8))),
        (((4, 4), "(4,4):(4,1)"), ((4, 4), Layout((4, 4), (4, 1)))),
        (("4:2", 3), (Layout(4, 2), 3)),
        (("4:2", "2:1"), [Layout(4, 2), Layout(2)]),
        (MMA, cute.atoms.by_name(MMA)),
        (f"using Mma = cute::MMA_Atom< MMA_Traits<{MMA}> >;", cute.atoms.by_name(MMA)),
        ("MMA_Atom<UniversalFMA<float,float>>{}", cute.atoms.fma("f32")),
        (f"Copy_Atom<{LDSM}, cutlass::half_t>", cute.atoms.ldmatrix("f16")),
        (f"Copy_Atom<Copy_Traits<{LDSM}>, bfloat16_t>", cute.atoms.ldmatrix("bf16")),
        (f"Copy_Atom<{LDSM}, float_e4m3_t>", cute.atoms.ldmatrix("e4m3")),
    ],
)
def test_things_as_people_type_them(typed, meant):
    assert draw(typed).svg == draw(meant).svg


def test_saving(tmp_path):
    figure = draw("(4,8):(8,1)", "布局")
    for name, text in (("a.svg", figure.svg), ("a.b.HTML", figure.html)):
        figure.save(tmp_path / name)
        assert (tmp_path / name).read_text("utf-8") == text
    (tmp_path / "folder.svg").mkdir()
    for name, message in (("a", ".svg, .html"), ("no/a.svg", "no folder"), ("folder.svg", "save")):
        with pytest.raises(CuteError, match=message):
            figure.save(tmp_path / name)
    assert sorted(os.listdir(tmp_path)) == ["a.b.HTML", "a.svg", "folder.svg"]


def test_a_png_has_its_text(tmp_path):
    pytest.importorskip("resvg_py")
    file = tmp_path / "a.png"
    seen = set()
    for title in "ab":
        draw("(4,8):(8,1)", title).save(file)
        seen.add(file.read_bytes())
    assert [png[:4] for png in seen] == [b"\x89PNG"] * 2


def test_a_missing_extra_leaves_the_old_file(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "resvg_py", None)
    (tmp_path / "a.png").write_text("old")
    with pytest.raises(CuteError, match=r"cute-py\[png\]"):
        draw("4:1").save(tmp_path / "a.png")
    assert (tmp_path / "a.png").read_text() == "old"


def test_things_draw_themselves_in_a_notebook():
    formatter = pytest.importorskip("IPython.core.formatters").DisplayFormatter()
    copy = gallery.ldmatrix_copy()
    atom = cute.atoms.mma_sync("f16")
    things = [Layout((2, 2)), cute.make_smem_layout((8, 8, 2), "f32"), cute.Swizzle(1, 0, 1)]
    things += [cute.Tensor((2, 2)), copy, copy.atom, atom, cute.make_tiled_mma(atom)]
    for thing in (*things, gallery.profiled_run().profile):
        data, _ = formatter.format(thing)
        assert data == {"text/plain": repr(thing), **draw(thing)._repr_mimebundle_()}


def test_what_is_traced_falls_back_to_text():
    bundles = []

    @cute.kernel
    def kernel(x):
        thread = cute.thread_idx().x
        things = (Layout((thread + 1, 2)), x[thread, None], x)
        bundles.extend(thing._repr_mimebundle_() for thing in things)

    kernel.launch(np.zeros((2, 2), np.float32), grid=1, block=2)
    assert bundles == [{}, {}, {}]


def test_a_terminal_shows_the_grid(tmp_path, capsys):
    pytest.importorskip("IPython")
    command = [sys.executable, "-m", "IPython", "-c", "import cute_py as c; c.Layout((2, 3))"]
    environment = os.environ | {"IPYTHONDIR": str(tmp_path), "PYTHONUTF8": "1"}
    done = subprocess.run(command, capture_output=True, encoding="utf-8", cwd=ROOT, env=environment)
    cute.print_layout(Layout((2, 3)))
    grid = capsys.readouterr().out
    assert "1 │ 1 3 5 │" in grid
    assert grid in done.stdout


def test_the_picture_in_the_manual_is_current():
    page = (ROOT / "docs/reference/layouts/pictures.md").read_text("utf-8")
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    file = ROOT / "docs/images/conflicts.svg"
    if os.environ.get("UPDATE_PICTURES"):
        names["conflicts"].save(file)
    is_current = file.read_text("utf-8") == names["conflicts"].svg
    assert is_current, "run this test with UPDATE_PICTURES=1"


def test_a_tma_copy_shows_its_tile():
    layout = cute.make_smem_layout((8, 32), "f16")
    drawn = []

    @cute.jit
    def host(x):
        drawn.append(draw(cute.make_tma_copy(x, layout)))

    host(np.zeros((16, 64), np.float16))
    assert {c: int(x.label) for c, x in cells(drawn[0])[0].items()} == {
        c: layout(c) for c in np.ndindex(8, 32)
    }


def test_pictures_do_not_load_the_compiler():
    script = (
        "import sys, cute_py as c, cute_py.cli.show; c.viz.draw('(4,4)').svg;"
        "c.explain('coalesce', '(4,4)'); print(*sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert not {"cute_py.emit", "cute_py.ir"} & set(done.stdout.split())
