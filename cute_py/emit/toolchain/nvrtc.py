"""CUDA C++ to a cubin through NVRTC, which needs neither a GPU nor a toolkit."""

import contextlib
import functools
import importlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from cute_py import versions
from cute_py.emit.toolchain import cache
from cute_py.errors import CompileError, SourceLine
from cute_py.hardware import is_among, nearest_arch

# `a * b + c` rounds twice, as in Python and the simulator, so it is never fused.
LANGUAGE_OPTIONS = ("-std=c++17", "--fmad=false")
# A hit in NVRTC's own cache would skip ptxas, and so its report.
OPTIONS = (*LANGUAGE_OPTIONS, "--ptxas-options=-v", "-lineinfo", "--no-cache")
_FORMAT = "binary 1"  # of a cache entry's parts
_WHEEL_12 = "nvidia-cuda-nvrtc-cu12"

INSTALL = "Run `pip install 'cute-py[cu13]'`, or `'cute-py[cu12]'` for a driver older than 580."

_LINES_SHOWN = 6
_WIDTH_SHOWN = 200
_IN_CUDA = re.compile(r"(.*?)\((\d+)\): (?:catastrophic )?error")
_IN_PTX = re.compile(r"ptxas .*?, line (\d+); ")
_NOISE = re.compile(r"\s*\^?\s*$|ptxas info|.*Ptx assembly aborted|\d+ errors? detected")


@dataclass(frozen=True)
class Binary:
    """A compiled module, and what the compiler said of it."""

    cubin: bytes = field(repr=False)
    ptx: str = field(repr=False)
    log: str = field(repr=False)
    cached: bool = field(default=False, compare=False)
    """Whether it came from the disk cache."""

    @property
    def registers(self) -> int:
        """Registers per thread; of several kernels, the most."""
        return self._largest(r"Used (\d+) registers")

    @property
    def spill_bytes(self) -> int:
        """Bytes of registers that a thread stores to local memory for lack of room."""
        return self._largest(r"(\d+) bytes spill stores")

    @property
    def stack_bytes(self) -> int:
        """Bytes of local memory per thread, for spills and for arrays indexed at run time."""
        return self._largest(r"(\d+) bytes (?:stack frame|cumulative stack size)")

    @property
    def serialized_wgmma(self) -> tuple[str, ...]:
        """The log's notes that wgmma was serialised, or given a fence or a wait that it lacked."""
        return tuple(re.findall(r"(?im)^.*\bC75\d\d\b.*(?:gmma|warpgroup).*$", self.log))

    def _largest(self, pattern: str) -> int:
        return max(map(int, re.findall(pattern, self.log)), default=0)


def is_available() -> bool:
    """Whether NVRTC and its Python bindings are installed."""
    try:
        _bindings()
    except CompileError:
        return False
    return True


def nvrtc_version() -> tuple[int, int]:
    """Return NVRTC's major and minor version."""
    _, major, minor = _bindings().nvrtcVersion()
    return major, minor


def check_version() -> None:
    """Refuse an NVRTC, or bindings, that are missing or too old."""
    version = "{}.{}".format(*nvrtc_version())
    versions.require(importlib.import_module("cuda.bindings"), "cuda-bindings")
    if bound := versions.missed_bound(_WHEEL_12, version):
        raise CompileError(
            f"compiling a kernel needs NVRTC {bound.rpartition('.')[0]} or later, "
            f"but this is {version}",
            f"Run `pip install -U {_WHEEL_12}`. Do so even beside NVRTC 13: torch's builds for "
            "CUDA 12 load their own copy first. pip then warns that torch pins the older one.",
        )


def nearest_architecture(arch: str) -> str:
    """Return `arch`, or if NVRTC predates it, the latest one whose cubins run on it."""
    return nearest_arch(arch, *_call("GetSupportedArchs")) if is_available() else arch


def compile_cuda(source: str, arch: str, files: Mapping[str, str] | None = None) -> Binary:
    """Compile `source` for an architecture such as "sm_90a", or fetch it from the disk cache.

    `files` are the Python files that an error may point at, with their names in `source`.
    """
    check_target(arch)
    options = [f"--gpu-architecture={arch}", *OPTIONS]
    key = cache.make_key(_FORMAT, _identity(), *options, source)
    if (entry := cache.load(key)) is not None:
        cubin, ptx, log = entry
        return Binary(cubin, ptx.decode(), log.decode(), cached=True)
    binary = _run_compiler(source, arch, options, files or {})
    cache.store(key, (binary.cubin, binary.ptx.encode(), binary.log.encode()))
    return binary


@functools.cache
def _bindings() -> ModuleType:
    try:
        nvrtc = importlib.import_module("cuda.bindings.nvrtc")
    except ImportError:
        raise CompileError(
            "compiling a kernel needs cuda-python, which is not installed", INSTALL
        ) from None
    try:
        nvrtc.nvrtcVersion()  # The first call loads the library.
    except (RuntimeError, OSError) as error:
        raise CompileError(
            "compiling a kernel needs the NVRTC library, which was not found", INSTALL
        ) from error
    return nvrtc


@functools.cache
def _identity() -> str:
    """Tell builds of NVRTC apart, which its version does not: it leaves out the patch level."""
    library = importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("nvrtc")
    try:
        status = os.stat(library.abs_path)
    except OSError:  # It was replaced or removed after it was loaded.
        return str(nvrtc_version())
    return f"{nvrtc_version()} {status.st_size} {status.st_mtime_ns}"


def check_target(arch: str) -> None:
    """Refuse an architecture that the installed NVRTC cannot compile for."""
    check_version()
    if not is_among(arch, *_call("GetSupportedArchs")):
        raise _unknown_architecture(arch)


def _unknown_architecture(arch: str) -> CompileError:
    (supported,) = _call("GetSupportedArchs")
    major, minor = nvrtc_version()
    wheel = _WHEEL_12 if major == 12 else "nvidia-cuda-nvrtc"
    return CompileError(
        f"NVRTC {major}.{minor} does not know the architecture {arch!r}",
        f"It knows {', '.join(f'sm_{x}' for x in supported)}. From sm_90 on, the suffix "
        "`a` adds the instructions that only that architecture has. A later GPU needs a later "
        f"NVRTC: run `pip install -U {wheel}`.",
    )


def _run_compiler(source: str, arch: str, options: list[str], files: Mapping[str, str]) -> Binary:
    nvrtc = _bindings()
    (program,) = _call("CreateProgram", source.encode(), b"kernel.cu", 0, [], [])
    try:
        encoded = [option.encode() for option in options]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(encoded), encoded)
        log = _text(_output(program, "ProgramLog"))
        if status and re.search("--nv_arch|--gpu-architecture", log):  # A suffix that it lacks.
            raise _unknown_architecture(arch)
        if status:
            ptx = ""
            with contextlib.suppress(CompileError):  # There is PTX if only the assembler objected.
                ptx = _text(_output(program, "PTX"))
            raise CompileError(
                f"NVRTC did not accept this kernel for {arch}",
                excerpt(log) or status.name,
                _error_line(log, ptx, files),
            )
        return Binary(_output(program, "CUBIN"), _text(_output(program, "PTX")), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _output(program: object, name: str) -> bytes:
    (size,) = _call(f"Get{name}Size", program)
    buffer = bytearray(size)
    _call(f"Get{name}", program, buffer)
    return bytes(buffer)


def _call(name: str, *arguments: object) -> list[Any]:
    status, *results = getattr(_bindings(), f"nvrtc{name}")(*arguments)
    if status:
        raise CompileError(f"NVRTC failed with {status.name}")
    return list(results)


def _text(output: bytes) -> str:
    return output.replace(b"\0", b"").decode(errors="replace")


def excerpt(log: str) -> str:
    """Return a few lines of a log, from its first error on."""
    lines = list(dict.fromkeys(_IN_PTX.sub("", line) for line in _from_first_error(log)))
    if len(lines) > _LINES_SHOWN:
        lines[_LINES_SHOWN:] = [f"... and {len(lines) - _LINES_SHOWN} more lines"]
    return "\n".join(x if len(x) <= _WIDTH_SHOWN else f"{x[:_WIDTH_SHOWN]}..." for x in lines)


def _error_line(log: str, ptx: str, files: Mapping[str, str]) -> SourceLine | None:
    """Return the Python line of the first error. `files` gives each file's name in the source."""
    first = "".join(_from_first_error(log)[:1])
    places = []
    if match := _IN_CUDA.match(first):
        places = [(match[1], match[2])]
    elif match := _IN_PTX.match(first):
        names = dict(re.findall(r'(?m)^\s*\.file\s+(\d+) "(.*)"', ptx))
        before = "\n".join(ptx.split("\n")[: int(match[1])])
        marks = re.findall(r"(?:\.loc|inlined_at)\s+(\d+) (\d+)", before)
        places = [(names.get(file, ""), number) for file, number in reversed(marks)]
    for name, number in places:
        for file, recorded in files.items():
            # The compiler puts the working directory before a name that has no folder.
            if recorded in (name, name.rpartition("/")[2]) and int(number):
                return SourceLine(file, int(number))
    return None


def _from_first_error(log: str) -> list[str]:
    lines = [line for line in log.splitlines() if not _NOISE.match(line)]
    errors = (i for i, line in enumerate(lines) if re.search(r"\b(error|fatal)( #\S+)?\s*:", line))
    return lines[next(errors, 0) :]
