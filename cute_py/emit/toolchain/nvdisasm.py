"""A cubin to SASS, through nvdisasm."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from cute_py.emit.toolchain.nvrtc import excerpt
from cute_py.errors import CompileError


def disassemble(cubin: bytes, *, lines: bool = False) -> str:
    """Return the SASS of `cubin`; with `lines`, also the source lines that it records."""
    program = find_nvdisasm()
    options = ["--print-code", "--print-line-info-inline"] if lines else ["--print-code"]
    try:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "kernel.cubin")
            path.write_bytes(cubin)
            result = subprocess.run(
                [program, *options, path], capture_output=True, encoding="utf-8", errors="replace"
            )
    except OSError as error:
        raise CompileError(f"{program} could not be run: {error}") from None
    if result.returncode:
        raise CompileError("nvdisasm could not read this cubin", excerpt(result.stderr))
    return result.stdout


def find_nvdisasm() -> str:
    """Return the path of the disassembler, or raise a `CompileError` that says how to get it."""
    # The wheel's comes first, since a toolkit on the PATH may be too old for this NVRTC's cubins.
    folders = [str(x) for folder in sys.path for x in sorted(Path(folder).glob("nvidia/*/bin"))]
    program = shutil.which("nvdisasm", path=os.pathsep.join(folders)) or shutil.which("nvdisasm")
    if program is None:
        raise CompileError(
            "showing SASS needs nvdisasm, which was not found", "Run `pip install 'cute-py[sass]'`."
        )
    return program
