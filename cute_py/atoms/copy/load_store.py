"""Plain loads and stores of up to 16 bytes."""

import functools
from dataclasses import replace

from cute_py.atoms.copy.atom import CopyAtom, one_of, one_thread_layouts
from cute_py.atoms.copy.eviction import check_eviction, with_eviction
from cute_py.atoms.instruction import Effects, Instruction
from cute_py.errors import TraceError
from cute_py.hardware import FEATURES, REGISTER_BITS, VECTOR_BITS, Space
from cute_py.tensor import DType, DTypeLike, as_dtype


def vector_copy(dtype: DTypeLike, bits: int = VECTOR_BITS, evict: str = "normal") -> CopyAtom:
    """Return the atom that moves `bits` contiguous, aligned bits with plain loads and stores.

    With `evict` "first" or "last", the L2 cache evicts what it moves to or from global memory
    sooner or later than other data.

    >>> vector_copy("f32", 64).values
    2
    """
    dtype = as_dtype(dtype)
    widths = [width for width in (8, 16, 32, 64, VECTOR_BITS) if width >= dtype.bits]
    bits = one_of(widths, bits, f"a vector of {dtype} has {{}} bits")
    check_eviction(evict)
    layouts = one_thread_layouts(bits // dtype.bits)
    return CopyAtom(f"UniversalCopy<uint{bits}_t>", dtype, *layouts, evict=evict)


@functools.cache
def load(space: Space, dtype: DType, count: int, evict: str = "normal") -> Instruction:
    """Read `count` elements at `address` into `value`: a scalar if one, else a fragment."""
    instruction = _access("load", "ld.$space{} $value, [$address];", space, dtype, count, evict)
    return replace(instruction, outputs=("value",), effects=Effects(reads={"address": space}))


@functools.cache
def store(space: Space, dtype: DType, count: int, evict: str = "normal") -> Instruction:
    """Write `value` at `address`: a scalar if `count` is one, else a fragment."""
    instruction = _access("store", "st.$space{} [$address], $value;", space, dtype, count, evict)
    return replace(instruction, effects=Effects(writes={"address": space}))


def _access(
    family: str, template: str, space: Space, dtype: DType, count: int, evict: str
) -> Instruction:
    check_eviction(evict)
    if evict != "normal" and space != Space.GLOBAL:
        raise TraceError(f"`evict={evict!r}` is for global memory, not for {space} memory")
    register_bits = dtype.bits if count == 1 else max(dtype.bits, REGISTER_BITS)
    registers = count * dtype.bits // register_bits
    ptx = template.format(f"{f'.v{registers}' if registers > 1 else ''}.b{register_bits}")
    options = {"bytes": dtype.bytes_of(count)}
    variant = f"{space}_{vector_name(dtype, count)}"
    return with_eviction(in_space(Instruction(family, ptx, options, variant=variant), space), evict)


def vector_name(dtype: DType, count: int) -> str:
    """Return a name such as f32 or f16x2."""
    return f"{dtype.short}x{count}" if count > 1 else dtype.short


def in_space(instruction: Instruction, space: Space) -> Instruction:
    """Fill in the `$space` of an instruction on `address`.

    In distributed shared memory it also takes `rank`: the rank in the cluster of the target block.
    """
    if space != Space.CLUSTER:
        return replace(instruction, ptx=instruction.ptx.replace("$space", space))
    remote = instruction.ptx.replace("$space", "shared::cluster").replace("$address", "remote")
    ptx = f".reg .b32 remote;\nmapa.shared::cluster.u32 remote, $address, $rank;\n{remote}"
    return replace(instruction, ptx=ptx, requires=FEATURES["clusters"])
