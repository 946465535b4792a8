"""One kernel at each stage from the IR to machine code."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from cute_py.emit import Source, emit_cuda, nvdisasm, nvrtc
from cute_py.errors import CompileError, SourceLine, user_line
from cute_py.files import write_atomically
from cute_py.hardware import MAX_THREAD_REGISTERS, REGISTER_UNIT, SM_REGISTERS
from cute_py.ir import Expr, Kernel, calls_in, format_kernel
from cute_py.ir.passes import lower

_SUFFIXES = ("ir", "cu", "ptx", "cubin", "log", "sass")
_LONGEST_STEM = 100
_HARMLESS_SPILL_BYTES = 16


class CompiledKernel:
    """A traced kernel. Each stage is made when first asked for; "ir" and "cuda" need no NVRTC."""

    def __init__(self, kernel: Kernel, arch: str, grid: Sequence[Expr] = ()) -> None:
        self.name = kernel.name
        self.arch = arch
        self.shared_bytes = kernel.shared_bytes
        self._lowered = lower(kernel, checks=False)
        self._grid = grid
        self._early: nvrtc.Binary | None = None
        self._dump(None)  # now, since these stages matter most when the compiler fails

    @functools.cached_property
    def source(self) -> Source:
        """The CUDA C++, and the name of its entry point."""
        return emit_cuda(self._lowered)

    def _compile(self) -> nvrtc.Binary:
        return nvrtc.compile_cuda(self.source.located, self.arch, self.source.files)

    @functools.cached_property
    def binary(self) -> nvrtc.Binary:
        """The cubin with the compiler's report."""
        binary = self._early or self._compile()
        self._dump(binary)
        remarks = [f"had its wgmma changed by the compiler: {x}" for x in binary.serialized_wgmma]
        if binary.spill_bytes and not self._spills_by_choice(binary):
            advice = "Use smaller tiles: the block has all of an SM's registers."
            if 2 * self._lowered.threads * MAX_THREAD_REGISTERS <= SM_REGISTERS:
                advice = "Give each thread less to hold: smaller tiles, or a larger `block=`."
            remarks.append(f"spills {binary.spill_bytes} bytes of registers. {advice}")
        line = user_line() or SourceLine(__file__, 0)
        for remark in remarks:
            line.warn(f"{self.name} {remark}")
        return binary

    def _spills_by_choice(self, binary: nvrtc.Binary) -> bool:
        """The assembler may spill a little with registers to spare: to fit another block, or to
        hand a value to a warpgroup that gives up most of its registers."""
        limit = min(SM_REGISTERS // self._lowered.threads, MAX_THREAD_REGISTERS)
        has_spare = binary.registers + REGISTER_UNIT <= limit
        calls = calls_in(self._lowered.body)
        has_roles = any(call.instruction.effects.resizes_registers for call in calls)
        return (has_spare or has_roles) and binary.spill_bytes <= _HARMLESS_SPILL_BYTES

    @property
    def registers(self) -> int:
        """Registers per thread, at the kernel's entry."""
        return self.binary.registers

    @property
    def spill_bytes(self) -> int:
        """Bytes per thread that did not fit in registers."""
        return self.binary.spill_bytes

    @property
    def asm(self) -> Mapping[str, Any]:
        """The text of "ir", "cuda", "ptx" and "sass", and the bytes of "cubin"."""
        return _Stages(
            ir=lambda: format_kernel(self._lowered),
            cuda=lambda: self.source.text,
            ptx=lambda: self.binary.ptx,
            cubin=lambda: self.binary.cubin,
            sass=lambda: nvdisasm.disassemble(self.binary.cubin),
        )

    def save(self, directory: str | os.PathLike[str]) -> Path:
        """Write each stage that the installed tools can make, and return the `.cu` file's path."""
        return save_all([self], directory)[0]

    def _files(self, stem: str, binary: nvrtc.Binary | None) -> dict[str, bytes]:
        """Return the contents of the stages by their files' suffixes."""
        source = emit_cuda(self._lowered, f"{stem}.cu", self._grid)
        texts = {"ir": self.asm["ir"], "cu": source.text}
        if binary:
            texts |= {"ptx": binary.ptx, "log": binary.log}
            with contextlib.suppress(CompileError):  # nvdisasm is optional
                texts["sass"] = nvdisasm.disassemble(binary.cubin, lines=True)
        files = {suffix: text.encode(errors="backslashreplace") for suffix, text in texts.items()}
        return files | ({"cubin": binary.cubin} if binary else {})

    def _dump(self, binary: nvrtc.Binary | None) -> None:
        if directory := os.environ.get("CUTE_PY_DUMP_DIR"):
            digest = hashlib.sha256((self.arch + self.source.located).encode()).hexdigest()
            stem = f"{self.source.entry[:_LONGEST_STEM]}_{digest[:8]}"
            _write(_folder(directory), {stem: self._files(stem, binary)})

    def __repr__(self) -> str:
        return f"CompiledKernel({self.name}, {self.arch})"


def full_source(kernel: CompiledKernel) -> str:
    """Return the CUDA C++, under a comment that says how it is launched."""
    return emit_cuda(kernel._lowered, grid=kernel._grid).text


def compile_early(kernel: CompiledKernel) -> None:
    """Run the compiler, in any thread. Its errors and warnings wait for `binary`."""
    with contextlib.suppress(CompileError):
        kernel._early = kernel._compile()


def save_all(kernels: Iterable[CompiledKernel], directory: str | os.PathLike[str]) -> list[Path]:
    """Save `kernels` side by side, numbering namesakes, and return the paths of the `.cu` files."""
    folder = _folder(directory)
    saved: dict[str, dict[str, bytes]] = {}
    for kernel in kernels:
        stem = wish = kernel.source.entry[:_LONGEST_STEM]
        count = 1
        while stem.lower() in map(str.lower, saved):  # some file systems ignore case
            count += 1
            stem = f"{wish}_{count}"
        saved[stem] = kernel._files(stem, kernel.binary if nvrtc.is_available() else None)
    _write(folder, saved)
    for stem, files in saved.items():
        for suffix in set(_SUFFIXES) - set(files):  # an earlier save's would be of other code
            with contextlib.suppress(OSError):
                (folder / f"{stem}.{suffix}").unlink()
    return [folder / f"{stem}.cu" for stem in saved]


def _folder(directory: object) -> Path:
    if not isinstance(directory, str | os.PathLike) or directory == "":
        raise CompileError(f"cannot save kernels in {directory!r}", "Give a directory's path.")
    return Path(os.path.expanduser(directory))


def _write(folder: Path, kernels: Mapping[str, Mapping[str, bytes]]) -> None:
    contents = {folder / f"{stem}.{x}": files[x] for stem, files in kernels.items() for x in files}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(contents)
    except (OSError, ValueError) as error:
        raise CompileError(
            f"cannot save kernels in {folder}: {error}", "Choose a directory that you can write to."
        ) from None


class _Stages(Mapping[str, str | bytes]):
    def __init__(self, **makers: Callable[[], str | bytes]) -> None:
        self._makers = makers

    def __getitem__(self, stage: str) -> str | bytes:
        if stage not in self._makers:
            raise KeyError(f"there is no stage {stage!r}, only {', '.join(self)}")
        return self._makers[stage]()

    def __contains__(self, stage: object) -> bool:
        return stage in self._makers

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)
