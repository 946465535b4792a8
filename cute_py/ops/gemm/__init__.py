"""Dense matrix products. The names here are those of `cute_py.pipeline`."""

from cute_py.pipeline import DirectStore, Mainloop, Ring, Tiling, TmaStore, vector_ready

__all__ = ["DirectStore", "Mainloop", "Ring", "Tiling", "TmaStore", "vector_ready"]
