"""A lowered kernel as one file of CUDA C++ that includes no header."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple
from urllib.parse import quote

from cute_py import ir
from cute_py.emit.cuda.declarations import identifier
from cute_py.emit.cuda.expressions import ExpressionEmitter
from cute_py.emit.cuda.packed import select_packed_instructions
from cute_py.emit.cuda.statements import StatementEmitter
from cute_py.emit.cuda.syntax import INDENT, comment, filled, indented, type_name
from cute_py.emit.toolchain.nvrtc import LANGUAGE_OPTIONS
from cute_py.errors import SourceLine
from cute_py.hardware import SHARED_BASE_ALIGNMENT

_HEADING_WIDTH = 1000  # the build command must not be truncated
_TENSOR_MAP = "struct alignas(64) TensorMap {\n  unsigned long long opaque[16];\n};"
# The assembler stops at a quote in a file's name, and garbles backslashes and all but ASCII.
_SAFE_IN_A_NAME = " !#$%&'()*+,/:;<=>@[]^`{|}"


class Source(NamedTuple):
    """CUDA C++, and the name of the kernel in it."""

    text: str
    entry: str
    origins: tuple[SourceLine | None, ...]
    """For each line of `text`, the line of Python that it comes from."""

    @property
    def files(self) -> dict[str, str]:
        """The Python files, each with its name in the cubin."""
        return {file: _recorded_name(file) for file in {x.file for x in self.origins if x}}

    @property
    def located(self) -> str:
        """The text to compile, with `#line` directives. Other lines keep their numbers."""
        files = self.files
        lines = []
        implied = ("", 0)
        for position, line in enumerate(self.text.split("\n")):
            origin = self.origins[position]
            file = files[origin.file] if origin else f"{self.entry}.cu"
            number = origin.number if origin else position + 1
            if (file, number) != implied:
                lines.append(f"#line {number}" + ("" if file == implied[0] else f' "{file}"'))
            lines.append(line)
            implied = file, number + 1
        return "\n".join(lines)


def _recorded_name(file: str) -> str:
    # A notebook's cell is no file, and its folder is named after the process: in the cache's key,
    # that would make each restart compile again.
    path = os.path.abspath(file) if os.path.isfile(file) else os.path.basename(file)
    return quote(os.fsencode(path.replace(os.sep, "/")), _SAFE_IN_A_NAME) or "<unknown>"


def emit_cuda(kernel: ir.Kernel, file: str = "", grid: Sequence[ir.Expr] = ()) -> Source:
    """Return the source of a kernel that was lowered with `checks=False`.

    Its `file` and the host's `grid` show in the first comment, and move no line.
    """
    kernel = select_packed_instructions(kernel)
    emitter = StatementEmitter(kernel)
    # An `extern "C"` name must differ from those of all the built-in functions, such as `norm`.
    stem = identifier(kernel.name)
    entry = emitter.names.permanent(stem if "kernel" in stem else f"{stem}_kernel")
    parameters = [_parameter(parameter, emitter) for parameter in kernel.parameters]
    # The assembler ignores `setmaxnreg` unless it knows how many blocks share the registers.
    resizes = any(call.instruction.effects.resizes_registers for call in ir.calls_in(kernel.body))
    blocks = f", {kernel.blocks_per_sm}" if resizes or kernel.blocks_per_sm > 1 else ""
    body = [*_shared_memory(emitter), *_special_registers(emitter)]
    if body:
        body.append("")
    body += emitter.body(kernel.body)
    function = [
        f'extern "C" __global__ __launch_bounds__({kernel.threads}{blocks})',
        *filled(f"void {entry}(", parameters, ") {", 2 * INDENT),
        *indented(body),
        "}",
    ]
    has_maps = any(isinstance(parameter, ir.TensorMap) for parameter in kernel.parameters)
    sections = [
        _heading(kernel, file or f"{entry}.cu", grid),
        "namespace cute_py {",  # here the names of instructions cannot clash with built-in ones
        *([_TENSOR_MAP] if has_maps else []),
        *emitter.helpers.definitions,
        "\n".join(function),
        "}  // namespace cute_py\n",
    ]
    text = "\n\n".join(sections)
    return Source(text, entry, tuple(_origins(text, emitter.comments)))


def _origins(text: str, comments: list[tuple[str, SourceLine]]) -> Iterator[SourceLine | None]:
    ahead = deque(comments)
    origin = None
    for line in text.split("\n"):
        if ahead and line.endswith(ahead[0][0]):
            _, origin = ahead.popleft()
        yield origin


def _heading(kernel: ir.Kernel, file: str, grid: Sequence[ir.Expr]) -> str:
    cluster = f", cluster {kernel.cluster}" if kernel.cluster else ""
    shared = f", {kernel.shared_bytes} bytes of dynamic shared memory" if kernel.shared else ""
    cooperative = ", cooperative" if kernel.cooperative else ""
    zeroed = "".join(f", {x.name} zeroed" for x in kernel.workspaces)
    host = ExpressionEmitter(kernel)
    for symbol in _symbols(grid):
        host.bind(symbol)
    extents = f"({', '.join(host.code(extent).text for extent in grid)})"
    lines = [
        f"{kernel.name} for {kernel.arch}",
        f"Build:  nvcc -cubin -arch={kernel.arch} {' '.join(LANGUAGE_OPTIONS)} {file}",
        f"Launch: block {kernel.block}{cluster}{shared}{cooperative}{zeroed}",
        f"Grid:   {extents if grid else 'set by each launch'}",
    ]
    return "\n".join(comment(line, _HEADING_WIDTH) for line in lines)


def _parameter(parameter: ir.KernelParameter, emitter: ExpressionEmitter) -> str:
    name = emitter.bind(parameter)
    if isinstance(parameter, ir.TensorMap):  # otherwise it is copied to where TMA cannot read it
        return f"const __grid_constant__ TensorMap {name}"
    if isinstance(parameter, ir.GlobalBuffer):
        return f"{emitter.pointer_type(parameter, parameter.dtype)} {name}"
    return f"{type_name(parameter.dtype)} {name}"


def _shared_memory(emitter: ExpressionEmitter) -> list[str]:
    if not emitter.kernel.shared:
        return []
    array = emitter.names.permanent("shared_memory")
    base = emitter.names.local("shared")
    lines = [
        f"extern __shared__ __align__({SHARED_BASE_ALIGNMENT}) unsigned char {array}[];",
        f"const int {base} = (int)__cvta_generic_to_shared({array});",
    ]
    for buffer in emitter.kernel.shared:
        address = f"{base} + {buffer.start}" if buffer.start else base
        contents = f"{buffer.element.count_in(buffer.bytes)} x {buffer.element}"
        lines.append(f"const int {emitter.bind(buffer)} = {address};  // {contents}")
    return lines


def _special_registers(emitter: ExpressionEmitter) -> list[str]:
    roots = (root for x in ir.walk(emitter.kernel.body) for root in x.expressions())
    used = [x for x in _symbols(roots) if isinstance(x, ir.Special)]
    return [emitter.definition(x, emitter.special(x)) for x in used]


def _symbols(roots: Iterable[ir.Expr]) -> list[ir.Symbol]:
    seen: set[ir.Expr] = set()
    return [x for root in roots for x in ir.subexpressions(root, seen) if isinstance(x, ir.Symbol)]
