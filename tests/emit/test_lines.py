"""The cubin and the compiler's errors cite the lines of Python."""

import dataclasses
import linecache
import re
import runpy
import statistics

import numpy as np
import pytest

import cute_py as cute
from cute_py.emit import nvdisasm
from cute_py.errors import CompileError, SourceLine
from cute_py.ir import Call, walk
from examples import gemm_hopper

PROGRAM = """\
import cute_py as cute

@cute.kernel
def pick(x, y, limit):
    lane = cute.thread_idx().x
    loaded = x[lane]
    if loaded > limit:
        y[lane] = loaded * loaded
    elif loaded < -5:
        y[lane + 32] = loaded + limit
"""
VECTOR = cute.Tensor((64,), "f32")


def from_file(path):
    path.parent.mkdir(exist_ok=True)
    path.write_text(PROGRAM)
    return compiled(runpy.run_path(str(path)))


def from_cell(name, monkeypatch):
    monkeypatch.setitem(linecache.cache, name, (len(PROGRAM), None, PROGRAM.splitlines(True), name))
    exec(compile(PROGRAM, name, "exec"), namespace := {})
    return compiled(namespace)


def compiled(namespace):
    return cute.compile(namespace["pick"].launch(VECTOR, VECTOR, 1.0, grid=1, block=32)).kernels[0]


@pytest.fixture
def sass(nvrtc):
    try:
        nvdisasm.find_nvdisasm()
    except CompileError:
        pytest.skip("needs nvdisasm")
    return lambda cubin: nvdisasm.disassemble(cubin, lines=True)


def places(sass):
    """Return the outermost file and line of each instruction, by its mnemonic."""
    found, place = {}, None
    for line in sass.splitlines():
        if match := re.search(r'//## File "([^"]*)", line (\d+)$', line):
            place = match[1], int(match[2])
        elif match := re.search(r"/\*[0-9a-f]{4}\*/\s+(?:@\S+ )?(\w+)", line):
            found.setdefault(match[1], set()).add(place)
    return found


@pytest.mark.parametrize(
    ("name", "recorded"),
    [
        ("plain.py", "plain.py"),
        ("a folder/it's (1).py", "a folder/it's (1).py"),
        ('"quoted"\n#error.py', "%22quoted%22%0A#error.py"),
        ("back\\slash??/x\\", "back%5Cslash%3F%3F/x%5C"),
        ("größe/核.py", "gr%C3%B6%C3%9Fe/%E6%A0%B8.py"),
    ],
)
def test_instructions_cite_their_python_lines(sass, tmp_path, name, recorded):
    found, file = places(sass(from_file(tmp_path / name).asm["cubin"])), f"{tmp_path}/{recorded}"
    assert found["LDG"] == {(file, 6)}
    assert found["FSETP"] == {(file, 7), (file, 9)}
    assert (found["FMUL"], found["FADD"]) == ({(file, 8)}, {(file, 10)})
    assert found["STG"] == {(file, 8), (file, 10)}


def test_a_notebook_cites_its_cell_and_finds_it_cached_after_a_restart(sass, monkeypatch):
    first, second = (from_cell(f"/nowhere/ipykernel_{n}/4711.py", monkeypatch) for n in (1, 2))
    ((file, line),) = places(sass(first.asm["cubin"]))["LDG"]
    assert file.endswith("/4711.py") and line == 6
    assert second.binary.cached
    ((file, line),) = places(sass(from_cell("<cell 3>", monkeypatch).asm["cubin"]))["LDG"]
    assert file.endswith("<cell 3>") and line == 6


def test_a_moved_file_reads_the_same_but_cites_its_new_place(nvrtc, tmp_path):
    old, new = (from_file(tmp_path / folder / "pick.py") for folder in ("old", "new"))
    assert old.asm["cuda"] == new.asm["cuda"]
    assert str(tmp_path / "new") in new.asm["ptx"] and str(tmp_path / "old") not in new.asm["ptx"]


def test_the_source_keeps_the_authors_names_and_lines(tmp_path):
    source = from_file(tmp_path / "pick.py").asm["cuda"]
    assert "// pick.py:6  loaded = x[lane]" in source and "#line" not in source
    assert "const float loaded = " in source and "loaded * loaded" in source
    assert re.search(r"pick_kernel\(const float\* x,.* float\* y,.* float limit\)", source)


def test_lines_change_no_instruction(nvrtc, sass, monkeypatch):
    matrix = cute.Tensor((512, 512), "bf16", dynamic=True)
    (kernel,) = cute.compile(gemm_hopper.gemm(matrix, matrix, matrix)).kernels
    monkeypatch.setattr(nvrtc, "OPTIONS", [x for x in nvrtc.OPTIONS if x != "-lineinfo"])
    plain = nvrtc.compile_cuda(kernel.asm["cuda"], kernel.arch)
    located, bare = (
        re.findall(r"/\*[0-9a-f]{4}\*/[^`;]*", sass(binary.cubin))
        for binary in (kernel.binary, plain)
    )
    assert located == bare and len(bare) > 100


def test_a_rejected_instruction_is_reported_at_its_line(nvrtc, tmp_path):
    path = tmp_path / 'größe "1".py'
    kernel = from_file(path)
    store = [x for x in walk(kernel._lowered.body) if isinstance(x, Call)][-1]
    store.instruction = dataclasses.replace(store.instruction, ptx="frob [$address], $value;")
    del kernel.source, kernel.binary
    with pytest.raises(CompileError, match=r"(?s)loaded \+ limit.*frob") as failure:
        kernel.asm["cubin"]
    assert failure.value.line == SourceLine(str(path), 10)
    assert len(str(failure.value).splitlines()) <= 5


def test_rejected_cuda_is_reported_at_its_line(nvrtc, tmp_path):
    source = from_file(tmp_path / "pick.py").source
    source = source._replace(text=source.text.replace("loaded * loaded", "unknown"))
    with pytest.raises(CompileError, match='"unknown" is undefined') as failure:
        nvrtc.compile_cuda(source.located, "sm_80", source.files)
    assert failure.value.line == SourceLine(str(tmp_path / "pick.py"), 8)


def test_an_error_passes_over_the_standard_library():
    @cute.kernel
    def kernel(x):
        x[0] = statistics.mean([x[0], 1.0])

    with pytest.raises(cute.TraceError) as caught:
        kernel.launch(np.zeros(1), grid=1, block=1)
    assert caught.value.line.text == "x[0] = statistics.mean([x[0], 1.0])"


INSTALLED = {
    "a bystander": ("def run(call):\n    call((4, 8), (1,))", None),
    "a helper": ("from cute_py import size\ndef run(call):\n    call((4, 8), (1,))", 3),
    "a kernel": (
        "def run(call):\n    import cute_py as cute\n    @cute.jit\n    def host():\n"
        "        call((4, 8), (1,))\n    host()",
        5,
    ),
}


@pytest.mark.parametrize(("source", "number"), INSTALLED.values(), ids=INSTALLED)
def test_an_error_names_an_installed_module_only_if_that_uses_cute_py(tmp_path, source, number):
    (path := tmp_path / "site-packages" / "installed.py").parent.mkdir()
    path.write_text(source)
    exec(compile(source, path, "exec"), module := {"__name__": "installed"})
    with pytest.raises(cute.LayoutError) as caught:
        module["run"](cute.Layout)
    if number:
        assert caught.value.line == (str(path), number)
    else:
        assert caught.value.line.text == 'module["run"](cute.Layout)'
