"""Matrix products. These parts of the Hopper kernel also serve in other kernels."""

from cute_py.pipeline.epilogue import DirectStore, TmaStore
from cute_py.pipeline.mainloop import Mainloop, Ring
from cute_py.pipeline.operands import vector_ready
from cute_py.pipeline.tiling import Tiling

__all__ = ["DirectStore", "Mainloop", "Ring", "Tiling", "TmaStore", "vector_ready"]
