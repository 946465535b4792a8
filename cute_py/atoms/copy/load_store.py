"""Plain loads and stores of up to 16 bytes."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

from cute_py.atoms.copy.atom import CopyAtom, one_of, one_thread_atom
from cute_py.atoms.instruction import Effects, Instruction
from cute_py.hardware import FEATURES, REGISTER_BITS, VECTOR_BITS, Space
from cute_py.tensor import DType, as_dtype


def vector_copy(dtype: Any, bits: int = VECTOR_BITS) -> CopyAtom:
    """Return the atom that moves `bits` contiguous, aligned bits with plain loads and stores.

    >>> vector_copy("f32", 64).values
    2
    """
    dtype = as_dtype(dtype)
    widths = [width for width in (8, 16, 32, 64, VECTOR_BITS) if width >= dtype.bits]
    bits = one_of(widths, bits, f"a vector of {dtype} has {{}} bits")
    return one_thread_atom(f"UniversalCopy<uint{bits}_t>", dtype, bits)


@functools.cache
def load(space: Space, dtype: DType, count: int) -> Instruction:
    """Read `count` elements at `address` into `value`: a scalar if one, else a fragment."""
    instruction = Instruction(
        "load",
        f"ld.$space{_type(dtype, count)} $value, [$address];",
        {"bytes": dtype.bytes_of(count)},
        outputs=("value",),
        variant=_variant(space, dtype, count),
        effects=Effects(reads={"address": space}),
    )
    return in_space(instruction, space)


@functools.cache
def store(space: Space, dtype: DType, count: int) -> Instruction:
    """Write `value` at `address`: a scalar if `count` is one, else a fragment."""
    instruction = Instruction(
        "store",
        f"st.$space{_type(dtype, count)} [$address], $value;",
        {"bytes": dtype.bytes_of(count)},
        variant=_variant(space, dtype, count),
        effects=Effects(writes={"address": space}),
    )
    return in_space(instruction, space)


def _type(dtype: DType, count: int) -> str:
    register_bits = dtype.bits if count == 1 else max(dtype.bits, REGISTER_BITS)
    registers = count * dtype.bits // register_bits
    return f"{f'.v{registers}' if registers > 1 else ''}.b{register_bits}"


def _variant(space: Space, dtype: DType, count: int) -> str:
    return f"{space}_{dtype.short}x{count}" if count > 1 else f"{space}_{dtype.short}"


def in_space(instruction: Instruction, space: Space) -> Instruction:
    """Fill in the `$space` of an instruction on `address`.

    In distributed shared memory it also takes `rank`: the block that it reaches.
    """
    if space != Space.CLUSTER:
        return replace(instruction, ptx=instruction.ptx.replace("$space", space))
    remote = instruction.ptx.replace("$space", "shared::cluster").replace("$address", "remote")
    ptx = f".reg .b32 remote;\nmapa.shared::cluster.u32 remote, $address, $rank;\n{remote}"
    return replace(instruction, ptx=ptx, requires=FEATURES["clusters"])
