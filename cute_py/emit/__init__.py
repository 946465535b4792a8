"""From the IR to CUDA C++, and through NVRTC to a cubin."""

from cute_py.emit.cuda.kernel import Source as Source, emit_cuda as emit_cuda
from cute_py.emit.toolchain import cache as cache, nvdisasm as nvdisasm, nvrtc as nvrtc
