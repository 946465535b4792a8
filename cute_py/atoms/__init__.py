"""Instructions as data: a factory for each family of atoms."""

from cute_py.atoms.copy.atom import CopyAtom
from cute_py.atoms.copy.cp_async import async_copy
from cute_py.atoms.copy.ldmatrix import ldmatrix, stmatrix
from cute_py.atoms.copy.load_store import vector_copy
from cute_py.atoms.custom.atoms import custom_copy, custom_mma
from cute_py.atoms.mma.atom import MmaAtom
from cute_py.atoms.mma.fma import fma
from cute_py.atoms.mma.mma_sync import mma_sync
from cute_py.atoms.mma.sparse_mma import sparse_mma_sync, sparse_warpgroup_mma
from cute_py.atoms.mma.wgmma import warpgroup_mma
from cute_py.atoms.names import by_name

__all__ = [
    "CopyAtom",
    "MmaAtom",
    "async_copy",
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
