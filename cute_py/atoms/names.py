"""Atoms by their names in CuTe C++."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

from cute_py.atoms.copy.atom import CopyAtom
from cute_py.atoms.copy.cp_async import async_copy
from cute_py.atoms.copy.ldmatrix import ldmatrix, stmatrix
from cute_py.atoms.copy.load_store import vector_copy
from cute_py.atoms.mma.atom import MmaAtom
from cute_py.atoms.mma.fma import fma
from cute_py.atoms.mma.mma_sync import mma_sync
from cute_py.atoms.mma.sparse_mma import sparse_mma_sync, sparse_warpgroup_mma
from cute_py.atoms.mma.wgmma import warpgroup_mma
from cute_py.errors import LayoutError
from cute_py.tensor import DTypeLike

_OPERAND = "(F16|BF16|TF32|F64|E4M3|E5M2|S8|U8)"
_TYPES = f"(F16|F32|F64|S32){_OPERAND}{_OPERAND}"
_IN_SM75 = ("SM80_16x8x8_F32F16F16F32_TN", "SM80_8x8x16_S32S8S8S32_TN")
_SPELLINGS = {
    r"\s|cute::|(<>)?(\{\})?\s*$": "",
    r"^SM90::GMMA::MMA_": "SM90_",
    r"<([\w:]*Major::(K|MN),?){2}>$": "",  # `gemm` takes the majors from the operands' layouts
    r"<(\w+)(,\1)+>$": r"<\1>",
}
"""Other ways to write a name in C++, and what replaces them."""


def _mma_sync(m: str, k: str, c: str, a: str, b: str, order: str, saturate: str) -> MmaAtom:
    return mma_sync((a, b), c, int(k), m=int(m), saturate=bool(saturate), order=order)


def _warpgroup_mma(n: str, c: str, a: str, b: str, source: str, saturate: str) -> MmaAtom:
    return warpgroup_mma((a, b), int(n), c, source == "RS", saturate=bool(saturate))


def _matrix_copy(dtype: DTypeLike, count: str, direction: str, form: str) -> CopyAtom:
    factory = ldmatrix if direction == "LD" else stmatrix
    return factory(dtype, int(count) // (2 if form == "T" else 1), form == "T")


_MMA_FAMILIES: dict[str, Callable[..., MmaAtom]] = {
    rf"SM\d\d_(\d+)x8x(\d+)_{_TYPES}[FS]\d\d_([TN][TN])(_SATURATE|)": _mma_sync,
    rf"SM90_64x(\d+)x\d+_{_TYPES}_(SS|RS)(?:_TN)?(_SATURATE|)": _warpgroup_mma,
    rf"SM80_SPARSE_16x8x32_{_TYPES}F\d\d_TN": lambda c, a, b: sparse_mma_sync((a, b), c),
    rf"SM90_SPARSE_64x(\d+)x32_{_TYPES}_(SS|RS)": (
        lambda n, c, a, b, source: sparse_warpgroup_mma((a, b), int(n), c, source == "RS")
    ),
    r"UniversalFMA<(float|double)>": fma,
}
_COPY_FAMILIES: dict[str, Callable[..., CopyAtom]] = {
    r"SM\d+_U\d+x(\d)_(LD|ST)SM_(N|T)": _matrix_copy,
    r"SM80_CP_ASYNC_CACHE(ALWAYS|GLOBAL)<uint(\d+)_t>": (
        lambda dtype, cache, bits: async_copy(dtype, int(bits), cache == "ALWAYS")
    ),
    r"UniversalCopy<uint(\d+)_t>": lambda dtype, bits: vector_copy(dtype, int(bits)),
}


def by_name(name: str, dtype: DTypeLike | None = None) -> Any:
    """Return the atom that CuTe C++ calls `name`. A copy atom needs the `dtype` that it moves.

    >>> by_name("SM80_16x8x16_F32F16F16F32_TN").shape_mnk
    (16, 8, 16)
    >>> by_name("SM75_U32x4_LDSM_N", "f16").values
    8
    """
    wanted = str(name)
    for spelling, usual in _SPELLINGS.items():
        wanted = re.sub(spelling, usual, wanted)
    for pattern, factory in (_MMA_FAMILIES | _COPY_FAMILIES).items():
        if match := re.fullmatch(pattern, wanted, re.IGNORECASE):
            if pattern in _COPY_FAMILIES and dtype is None:
                raise LayoutError(f"the copy atom {wanted} needs a dtype: by_name(name, dtype)")
            fields = [field.upper() for field in match.groups()]
            atom = factory(dtype, *fields) if pattern in _COPY_FAMILIES else factory(*fields)
            if atom.name.lower() == wanted.lower():
                return atom
            if atom.name in _IN_SM75 and wanted.lower() == f"sm75{atom.name[4:]}".lower():
                return dataclasses.replace(atom, name=f"SM75{atom.name[4:]}")
    raise LayoutError(
        f"no atom is called {name!r}",
        "Names look like SM80_16x8x16_F32F16F16F32_TN, SM90_64x256x16_F32BF16BF16_SS, "
        "UniversalFMA<float>, SM75_U32x4_LDSM_N, SM80_CP_ASYNC_CACHEGLOBAL<uint128_t> or "
        "UniversalCopy<uint128_t>.",
    )
