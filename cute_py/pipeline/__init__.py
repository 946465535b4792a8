"""The parts of a pipelined kernel: stages, loaders, mainloops, epilogues and tile schedulers.

The ready kernels are made of them, and they are written only with what users have.
"""

# mypy: implicit-reexport
from cute_py.errors import note_kernel_package
from cute_py.pickles import pickle_by_name
from cute_py.pipeline.checks import whole_number
from cute_py.pipeline.epilogue import (
    SUBTILE_BYTES,
    DirectStore,
    TmaStore,
    best_store,
)
from cute_py.pipeline.fragments import Fragment, FragmentLayout
from cute_py.pipeline.inputs import EpilogueLoader, Fetcher
from cute_py.pipeline.loaders import CpAsyncLoader, TmaLoader
from cute_py.pipeline.mainloop import Mainloop, Ring, warp_specialize, wgmma_mainloop
from cute_py.pipeline.multistage import MultistageMainloop, warp_mainloop, warp_mma
from cute_py.pipeline.operands import (
    assume_vectors,
    has_vectors,
    padded_copy,
    store_major,
    vector_major,
    vector_ready,
)
from cute_py.pipeline.scheduler import TileScheduler, rasterize
from cute_py.pipeline.staged import ClusterStore, StagedStore
from cute_py.pipeline.stages import (
    BARRIER_BYTES,
    MAX_STAGES,
    MIN_STAGES,
    CpAsyncStages,
    TmaStages,
    auto_stage_count,
)
from cute_py.pipeline.tiling import WARP_TILE_UNIT, Tiling, WarpTiling, k_block, needs_promotion

note_kernel_package(__file__)

pickle_by_name(TileScheduler, Tiling, WarpTiling, prefix="pipeline.")

__all__ = [
    "ClusterStore",
    "CpAsyncLoader",
    "CpAsyncStages",
    "DirectStore",
    "EpilogueLoader",
    "Fetcher",
    "Fragment",
    "FragmentLayout",
    "Mainloop",
    "MultistageMainloop",
    "Ring",
    "StagedStore",
    "TileScheduler",
    "Tiling",
    "TmaLoader",
    "TmaStages",
    "TmaStore",
    "WarpTiling",
    "auto_stage_count",
    "best_store",
    "rasterize",
    "vector_ready",
    "warp_mainloop",
    "warp_mma",
    "warp_specialize",
    "wgmma_mainloop",
]
