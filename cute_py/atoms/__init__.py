"""Instructions as data: a factory for each family of atoms."""

from cute_py.atoms.copy import (
    atomic as atomic,
    cp_async as cp_async,
    load_store as load_store,
    tma as tma,
    tma_im2col as tma_im2col,
)
from cute_py.atoms.copy.atom import CopyAtom
from cute_py.atoms.copy.bulk_reduce import bulk_reduce, make_tma_reduce as make_tma_reduce
from cute_py.atoms.copy.cp_async import async_copy
from cute_py.atoms.copy.ldmatrix import ldmatrix, stmatrix
from cute_py.atoms.copy.load_store import vector_copy
from cute_py.atoms.copy.st_async import async_store as async_store
from cute_py.atoms.copy.tiled import (
    TiledCopy as TiledCopy,
    make_tiled_copy as make_tiled_copy,
    make_tiled_copy_A as make_tiled_copy_A,
    make_tiled_copy_B as make_tiled_copy_B,
    make_tiled_copy_C as make_tiled_copy_C,
    operand_layout as operand_layout,
)
from cute_py.atoms.copy.tma_copy import TmaCopy as TmaCopy, make_tma_copy as make_tma_copy
from cute_py.atoms.copy.tma_im2col import (
    Im2col as Im2col,
    Im2colFormat as Im2colFormat,
    PixelWalk as PixelWalk,
)
from cute_py.atoms.custom.atoms import custom_copy, custom_mma
from cute_py.atoms.custom.user_ptx import (
    BEFORE as BEFORE,
    UserModel as UserModel,
    UserPtx as UserPtx,
)
from cute_py.atoms.debug import printf as printf
from cute_py.atoms.debug.breakpoint import (
    Breakpoint as Breakpoint,
    StoppedThread as StoppedThread,
    breakpoint_at as breakpoint_at,
)
from cute_py.atoms.debug.trap import TRAP as TRAP, assert_fail as assert_fail
from cute_py.atoms.instruction import (
    LIST_ITEM as LIST_ITEM,
    MEMORY_SPACES as MEMORY_SPACES,
    PURE as PURE,
    Effects,
    Instruction as Instruction,
    Proxy as Proxy,
)
from cute_py.atoms.lowering import (
    AtomOperand as AtomOperand,
    Builder as Builder,
    CopyOp as CopyOp,
    CopyOperands as CopyOperands,
    GemmOperands as GemmOperands,
    TensorSlice as TensorSlice,
)
from cute_py.atoms.mma import wgmma as wgmma
from cute_py.atoms.mma.atom import MmaAtom
from cute_py.atoms.mma.fma import fma
from cute_py.atoms.mma.mma_sync import mma_sync
from cute_py.atoms.mma.sparse_mma import sparse_mma_sync, sparse_warpgroup_mma
from cute_py.atoms.mma.tiled import TiledMMA as TiledMMA, make_tiled_mma as make_tiled_mma
from cute_py.atoms.mma.wgmma import ADDRESS_MASK as ADDRESS_MASK, warpgroup_mma
from cute_py.atoms.names import by_name
from cute_py.atoms.pickling import pickle_atoms_by_name
from cute_py.atoms.smem_layout import (
    SWIZZLE_WIDTHS as SWIZZLE_WIDTHS,
    hardware_swizzle as hardware_swizzle,
    make_smem_layout as make_smem_layout,
)
from cute_py.atoms.sync import (
    barrier as barrier,
    mbarrier as mbarrier,
    setmaxnreg as setmaxnreg,
    warp as warp,
)
from cute_py.atoms.sync.dependent_launch import FOLLOW_PREVIOUS as FOLLOW_PREVIOUS
from cute_py.atoms.sync.mbarrier import MAX_COUNT as MAX_COUNT
from cute_py.atoms.sync.setmaxnreg import registers_at_entry as registers_at_entry
from cute_py.atoms.tensor_map import (
    MAX_BOX_EXTENT as MAX_BOX_EXTENT,
    MAX_EXTENT as MAX_EXTENT,
    MAX_RANK as MAX_RANK,
    STRIDE_LIMIT as STRIDE_LIMIT,
    MappedTensor as MappedTensor,
    TensorMap as TensorMap,
    TensorMapFormat as TensorMapFormat,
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
