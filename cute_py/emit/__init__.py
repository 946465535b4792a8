"""From the IR to CUDA C++, and through NVRTC to a cubin."""

# mypy: implicit-reexport
from cute_py.emit.cuda.kernel import Source, emit_cuda
from cute_py.emit.toolchain import cache, nvdisasm, nvrtc
