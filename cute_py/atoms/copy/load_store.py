"""Plain loads and stores of up to 16 bytes."""

from __future__ import annotations

import functools
from typing import Any

from cute_py.atoms.copy.atom import CopyAtom, one_of, one_thread_atom
from cute_py.atoms.instruction import Instruction
from cute_py.hardware import FEATURES
from cute_py.tensor import DType, as_dtype

WIDEST_ACCESS_BYTES = 16


def vector_copy(dtype: Any, bits: int = 128) -> CopyAtom:
    """Return the atom that moves `bits` contiguous, aligned bits with plain loads and stores.

    >>> vector_copy("f32", 64).values
    2
    """
    dtype = as_dtype(dtype)
    widths = [width for width in (8, 16, 32, 64, 128) if width >= dtype.bits]
    bits = one_of(widths, bits, f"a vector of {dtype} has {{}} bits")
    return one_thread_atom(f"UniversalCopy<uint{bits}_t>", dtype, bits)


@functools.cache
def load(space: str, dtype: DType, count: int) -> Instruction:
    """Read `count` elements at `address` into `value`: a scalar if one, else a fragment."""
    ptx = f"ld.$space{_type(dtype, count)} $value, [$address];"
    return _access("load", ptx, space, dtype, count, outputs=("value",))


@functools.cache
def store(space: str, dtype: DType, count: int) -> Instruction:
    """Write `value` at `address`: a scalar if `count` is one, else a fragment."""
    return _access(
        "store", f"st.$space{_type(dtype, count)} [$address], $value;", space, dtype, count
    )


def _type(dtype: DType, count: int) -> str:
    register_bits = dtype.bits if count == 1 else max(dtype.bits, 32)
    registers = count * dtype.bits // register_bits
    return f"{f'.v{registers}' if registers > 1 else ''}.b{register_bits}"


def _access(
    family: str, ptx: str, space: str, dtype: DType, count: int, outputs: tuple[str, ...] = ()
) -> Instruction:
    variant = f"{space}_{dtype.short}" + (f"x{count}" if count > 1 else "")
    options = {"bytes": count * dtype.bytes}
    return memory_instruction(family, ptx, space, options, outputs=outputs, variant=variant)


def memory_instruction(
    family: str, ptx: str, space: str, options: dict[str, Any], **fields: Any
) -> Instruction:
    """Return an instruction on `address`, with `$space` filled in.

    In the space "cluster" it also takes `rank`: the block whose shared memory it reaches.
    """
    if space == "cluster":
        ptx = (
            ".reg .b32 remote;\nmapa.shared::cluster.u32 remote, $address, $rank;\n"
            + ptx.replace("$address", "remote")
        )
        space, fields["requires"] = "shared::cluster", FEATURES["clusters"]
    return Instruction(family, ptx.replace("$space", space), options, **fields)
