"""From the IR to CUDA C++, and through NVRTC to a cubin."""

from cute_py.emit.cuda.kernel import emit_cuda
from cute_py.emit.cuda.source import Source

__all__ = ["Source", "emit_cuda"]
