"""A lowered kernel as CUDA C++ with inline PTX."""

from collections.abc import Sequence

from cute_py import ir
from cute_py.emit.cuda import kernel as source_file
from cute_py.emit.cuda.packed import select_packed_instructions


def emit_cuda(
    kernel: ir.Kernel, file: str = "", grid: Sequence[ir.Expr] = ()
) -> source_file.Source:
    """Select instructions for a kernel lowered with `checks=False`, and return its source."""
    return source_file.emit_cuda(select_packed_instructions(kernel), file, grid)
