import sys
from types import SimpleNamespace

import pytest

from cute_py.emit import nvrtc as module
from cute_py.errors import CompileError

DOUBLE = 'extern "C" __global__ void twice(float* x) { x[threadIdx.x] *= 2; }'
SPILLING = """
extern "C" __global__ void __maxnreg__(24) crowd(volatile float* x) {
    float kept[64];
    _Pragma("unroll") for (int i = 0; i < 64; ++i) kept[i] = x[i];
    _Pragma("unroll") for (int i = 0; i < 64; ++i) x[i] = kept[63 - i];
}
"""
UNFENCED_WGMMA = """
extern "C" __global__ void product(float* x, unsigned long long tile) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0,%1,%2,%3}, %4, %4, 1, 1, 1, 0, 0;"
        : "+f"(x[0]), "+f"(x[1]), "+f"(x[2]), "+f"(x[3]) : "l"(tile));
}
"""


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTE_PY_CACHE_DIR", str(tmp_path))


def test_a_binary_and_its_report_come_back_from_the_cache(nvrtc, monkeypatch):
    first = nvrtc.compile_cuda(DOUBLE, "sm_90a")
    assert first.cubin.startswith(b"\x7fELF") and ".target sm_90a" in first.ptx
    assert ".loc" in first.ptx and "\0" not in first.ptx + first.log
    assert first.registers > 0
    assert (first.spill_bytes, first.stack_bytes, first.serialized_wgmma) == (0, 0, ())
    monkeypatch.delattr(nvrtc, "_run_compiler")
    second = nvrtc.compile_cuda(DOUBLE, "sm_90a")
    assert second == first and (first.cached, second.cached) == (False, True)


def test_every_input_is_in_the_key(nvrtc, monkeypatch):
    nvrtc.compile_cuda(DOUBLE, "sm_90a")
    assert not nvrtc.compile_cuda(DOUBLE, "sm_90").cached
    assert not nvrtc.compile_cuda(DOUBLE.replace("2", "3"), "sm_90a").cached
    monkeypatch.setattr(nvrtc, "OPTIONS", (*nvrtc.OPTIONS, "--ftz=true"))
    assert not nvrtc.compile_cuda(DOUBLE, "sm_90a").cached
    monkeypatch.setattr(nvrtc, "_FORMAT", "binary 2")
    assert not nvrtc.compile_cuda(DOUBLE, "sm_90a").cached
    monkeypatch.setattr(nvrtc, "_identity", lambda: "another build")
    assert not nvrtc.compile_cuda(DOUBLE, "sm_90a").cached


@pytest.mark.parametrize("kept", [0, 100])
def test_a_damaged_entry_is_compiled_again_and_replaced(nvrtc, tmp_path, kept):
    first = nvrtc.compile_cuda(DOUBLE, "sm_80")
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:kept])
    again = [nvrtc.compile_cuda(DOUBLE, "sm_80") for _ in range(2)]
    assert [(x.cubin, x.cached) for x in again] == [(first.cubin, False), (first.cubin, True)]


def test_compiling_again_reports_the_same(nvrtc, monkeypatch):
    monkeypatch.setenv("CUTE_PY_NO_CACHE", "1")
    for _ in range(2):
        binary = nvrtc.compile_cuda(SPILLING, "sm_80")
        assert binary.registers == 24 and not binary.cached
        assert binary.spill_bytes > 0 and binary.stack_bytes > 0


def test_notes_on_wgmma(nvrtc):
    notes = nvrtc.compile_cuda(UNFENCED_WGMMA, "sm_90a").serialized_wgmma
    assert notes and all("C75" in note for note in notes)


def test_a_failure_shows_the_start_of_the_log(nvrtc):
    source = "\n".join(f"__device__ int value{i} = unknown{i};" for i in range(30))
    with pytest.raises(CompileError, match=r'(?s)"unknown0" is undefined.*more lines') as failure:
        nvrtc.compile_cuda(source, "sm_80")
    assert len(str(failure.value).splitlines()) < 20
    with pytest.raises(CompileError, match=r"(?s)for sm_80.*wgmma"):
        nvrtc.compile_cuda(UNFENCED_WGMMA, "sm_80")


@pytest.mark.parametrize("arch", ["sm_35", "sm_999", "sm_80a", "hopper", "compute_90", 90])
def test_unknown_architectures(nvrtc, arch):
    with pytest.raises(CompileError, match=rf"(?s)architecture {arch!r}.*sm_80, .*install -U"):
        nvrtc.compile_cuda(DOUBLE, arch)


def no_library():
    raise RuntimeError("Failed to dlopen libnvrtc.so")


@pytest.mark.parametrize(
    ("bindings", "missing"),
    [(None, "cuda-python"), (SimpleNamespace(nvrtcVersion=no_library), "NVRTC library")],
)
def test_missing_compiler(monkeypatch, bindings, missing):
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", bindings)
    module._bindings.cache_clear()
    assert not module.is_available()
    with pytest.raises(CompileError, match=rf"(?s){missing}.*pip install"):
        module.compile_cuda(DOUBLE, "sm_80")
