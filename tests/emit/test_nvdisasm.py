import shutil

import pytest

from cute_py.emit import nvdisasm
from cute_py.errors import CompileError
from tests.emit.test_nvrtc import DOUBLE


def test_disassembly(nvrtc):
    try:
        nvdisasm.find_nvdisasm()
    except CompileError:
        pytest.skip("needs nvdisasm")
    assert "STG" in nvdisasm.disassemble(nvrtc.compile_cuda(DOUBLE, "sm_80").cubin)
    with pytest.raises(CompileError, match="could not read"):
        nvdisasm.disassemble(b"no cubin")


def test_missing_nvdisasm(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda *arguments, **options: None)
    with pytest.raises(CompileError, match=r"cute-py\[sass\]"):
        nvdisasm.disassemble(b"")
