"""Instructions as data: a factory for each family of atoms."""

# mypy: implicit-reexport
from cute_py.atoms.copy import atomic, cp_async, load_store, tma, tma_im2col
from cute_py.atoms.copy.atom import CopyAtom
from cute_py.atoms.copy.bulk_reduce import bulk_reduce, make_tma_reduce
from cute_py.atoms.copy.cp_async import async_copy
from cute_py.atoms.copy.eviction import check_eviction
from cute_py.atoms.copy.ldmatrix import ldmatrix, stmatrix
from cute_py.atoms.copy.load_store import vector_copy
from cute_py.atoms.copy.st_async import async_store
from cute_py.atoms.copy.tiled import (
    TiledCopy,
    make_tiled_copy,
    make_tiled_copy_A,
    make_tiled_copy_B,
    make_tiled_copy_C,
    operand_layout,
)
from cute_py.atoms.copy.tma_copy import TmaCopy, make_tma_copy
from cute_py.atoms.copy.tma_im2col import Im2col, Im2colFormat, PixelWalk
from cute_py.atoms.custom.atoms import custom_copy, custom_mma
from cute_py.atoms.custom.user_ptx import BEFORE, UserModel, UserPtx
from cute_py.atoms.debug import printf, timeline
from cute_py.atoms.debug.breakpoint import Breakpoint, StoppedThread, breakpoint_at
from cute_py.atoms.debug.trap import FAULT, TRAP, assert_fail
from cute_py.atoms.instruction import (
    LIST_ITEM,
    MEMORY_SPACES,
    PURE,
    Effects,
    Instruction,
    Proxy,
    check_choice,
)
from cute_py.atoms.lowering import (
    AtomOperand,
    Builder,
    CopyOp,
    CopyOperands,
    GemmOperands,
    TensorSlice,
)
from cute_py.atoms.mma import wgmma
from cute_py.atoms.mma.atom import MmaAtom
from cute_py.atoms.mma.fma import fma
from cute_py.atoms.mma.mma_sync import mma_sync
from cute_py.atoms.mma.sparse_mma import sparse_mma_sync, sparse_warpgroup_mma
from cute_py.atoms.mma.tiled import TiledMMA, make_tiled_mma
from cute_py.atoms.mma.wgmma import ADDRESS_MASK, warpgroup_mma
from cute_py.atoms.names import by_name
from cute_py.atoms.pickling import pickle_atoms_by_name
from cute_py.atoms.smem_layout import SWIZZLE_WIDTHS, hardware_swizzle, make_smem_layout
from cute_py.atoms.sync import barrier, mbarrier, setmaxnreg, warp
from cute_py.atoms.sync.dependent_launch import FOLLOW_PREVIOUS
from cute_py.atoms.tensor_map import (
    MAX_BOX_EXTENT,
    MAX_EXTENT,
    MAX_RANK,
    STRIDE_LIMIT,
    MappedTensor,
    TensorMap,
    TensorMapFormat,
)
from cute_py.pickles import pickle_by_name

pickle_atoms_by_name()
pickle_by_name(TiledCopy, TiledMMA)
pickle_by_name(Effects, prefix="atoms.")

__all__ = [
    "CopyAtom",
    "Effects",
    "MmaAtom",
    "async_copy",
    "bulk_reduce",
    "by_name",
    "custom_copy",
    "custom_mma",
    "fma",
    "ldmatrix",
    "mma_sync",
    "sparse_mma_sync",
    "sparse_warpgroup_mma",
    "stmatrix",
    "vector_copy",
    "warpgroup_mma",
]
