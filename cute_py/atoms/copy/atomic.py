"""Atomic updates, loads and stores, and the fence that orders other accesses."""

import functools
from dataclasses import replace
from string import Template

from cute_py.atoms.copy.load_store import in_space, vector_name
from cute_py.atoms.instruction import Effects, Instruction
from cute_py.hardware import FEATURES, OLDEST, REGISTER_BITS, VECTOR_BITS, Space, has_feature
from cute_py.tensor import DType, bfloat16, float16, float32, float64, int64

SCOPES = {"block": "cta", "cluster": "cluster", "gpu": "gpu", "system": "sys"}

# It compares bits, since a NaN equals nothing. `$update` makes `wanted` from `seen` and `$value`.
_RETRY = """.reg .b16 seen, wanted, found, low;
.reg .b32 a, b, odd;
.reg .pred is_nan, has_changed;
ld.relaxed.$scope.$space.b16 found, [$address];
retry:
mov.b16 seen, found;
$update
atom.$order.$scope.$space.cas.b16 found, [$address], seen, wanted;
setp.ne.b16 has_changed, found, seen;
@has_changed bra retry;"""
_WIDEN = {
    float16: "cvt.f32.f16 a, seen;\ncvt.f32.f16 b, $value;",
    bfloat16: "mov.b16 low, 0;\nmov.b32 a, {low, seen};\nmov.b32 b, {low, $value};",
}
_NARROW = {float16: "cvt.rn.f16.f32 wanted, a;", bfloat16: "mov.b32 {low, wanted}, a;"}
# These need nothing that sm_75 lacks, such as `max.NaN` or a conversion to bfloat16.
_EXTREME = "setp.nan.f32 is_nan, a, b;\n{operation}.f32 a, a, b;"
_BFLOAT16_SUM = """add.rn.f32 a, a, b;
setp.nan.f32 is_nan, a, a;
bfe.u32 odd, a, 16, 1;
add.u32 a, a, odd;
add.u32 a, a, 0x7fff;"""


def supports(operation: str, dtype: DType) -> bool:
    """Return whether some architecture has `operation`, by its name in PTX, for `dtype`."""
    if operation in ("ld", "st"):
        return True
    if operation in ("exch", "cas"):
        return dtype.bits >= (16 if operation == "cas" else 32)
    adds_floats = operation == "add" and dtype in (float16, bfloat16, float32, float64)
    return adds_floats or (dtype.is_integer and dtype.bits >= 32)


def needs_loop(operation: str, dtype: DType, arch: str) -> bool:
    """Return whether `operation` takes `compare_and_swap_loop` on `arch`.

    The `min` and `max` of sm_90 are no help: they take only vectors, and let a NaN lose.
    """
    if operation == "add":
        return dtype is bfloat16 and not has_feature(arch, "bf16_add")
    if operation in ("min", "max"):
        return dtype in (float16, bfloat16)
    return operation == "exch" and dtype.bits == 16


def widest(operation: str, dtype: DType, space: Space, arch: str) -> int:
    """Return the most elements that one instruction updates. Each is atomic by itself."""
    if operation != "add" or dtype not in (float16, bfloat16, float32):
        return 1
    if needs_loop(operation, dtype, arch):
        return 1
    has_vectors = space == Space.GLOBAL and has_feature(arch, "vector_atomics")
    return (VECTOR_BITS if has_vectors else REGISTER_BITS) // dtype.bits


@functools.cache
def atomic(
    operation: str, space: Space, dtype: DType, count: int, order: str, scope: str, fetch: bool
) -> Instruction:
    """Apply `operation` with `value` to `count` elements at `address`.

    With `fetch`, `old` gets what they held. "ld" has no `value`, and "cas" also has `expected`.
    """
    if operation in ("ld", "st"):
        opcode = name = operation
        suffix = f"b{dtype.bits}"
    else:
        opcode = "atom" if fetch else "red"
        name = f"{opcode}_{operation}"
        suffix = f"{operation}{_type(operation, dtype, count)}"
    bits = count * dtype.bits
    word = "[0]" if count > 1 and bits == REGISTER_BITS else ""  # PTX takes no vector of one
    operands = [f"$old{word}", "[$address]"] if fetch else ["[$address]"]
    if operation == "cas":
        operands.append("$expected")
    if operation != "ld":
        operands.append(f"$value{word}")
    needs_hopper = scope == "cluster" or bits > max(REGISTER_BITS, dtype.bits)
    needs_hopper |= operation == "add" and dtype is bfloat16
    effects = Effects(
        reads={} if operation == "st" else {"address": space},
        writes={} if operation == "ld" else {"address": space},
        atomic=True,
        orders_memory=order != "relaxed",
        uniform=operation == "ld",  # each update sees the one before it
    )
    instruction = Instruction(
        "atomic",
        f"{opcode}.{order}.{SCOPES[scope]}.$space.{suffix} {', '.join(operands)};",
        {"operation": operation, "dtype": dtype, "count": count, "order": order, "scope": scope},
        outputs=("old",) if fetch else (),
        requires=FEATURES["vector_atomics"] if needs_hopper else OLDEST,
        variant=f"{name}_{space}_{vector_name(dtype, count)}_{order}_{scope}",
        effects=effects,
    )
    return in_space(instruction, space)


@functools.cache
def compare_and_swap_loop(
    operation: str, space: Space, dtype: DType, order: str, scope: str, fetch: bool
) -> Instruction:
    """Like `atomic` for one element of 16 bits, by a loop within the instruction's PTX."""
    if operation == "exch":
        update = ["mov.b16 wanted, $value;"]
    else:
        combine = _BFLOAT16_SUM if operation == "add" else _EXTREME.format(operation=operation)
        update = [_WIDEN[dtype], combine, _NARROW[dtype], "@is_nan mov.b16 wanted, 0x7fff;"]
    loop = Template(_RETRY).safe_substitute(
        update="\n".join(update), order=order, scope=SCOPES[scope]
    )
    instruction = replace(
        atomic(operation, space, dtype, 1, order, scope, fetch),
        ptx=f"{loop}\nmov.b16 $old, seen;" if fetch else loop,
        requires=FEATURES["clusters"] if scope == "cluster" else OLDEST,
    )
    return in_space(instruction, space)


def can_skip_fetch(operation: str, order: str) -> bool:
    """Return whether an update has a form that does not wait for the old value: `red`."""
    return operation not in ("ld", "st", "exch", "cas") and order in ("relaxed", "release")


def _type(operation: str, dtype: DType, count: int) -> str:
    if operation not in ("add", "min", "max"):
        return f".b{dtype.bits}"
    if operation == "add" and dtype is int64:  # there is no signed form, and the bits are the same
        return ".u64"
    words = count * dtype.bits // REGISTER_BITS if count > 1 else 1
    vector = f".v{words}" if words > 1 else ""
    if dtype.bits == 16:
        return f".noftz{vector}.{vector_name(dtype, min(count, 2))}"
    return f"{vector}.{dtype.short}"


@functools.cache
def fence(order: str, scope: str) -> Instruction:
    """Order this thread's accesses for the threads of `scope`. `order` is acq_rel or seq_cst."""
    return Instruction(
        "memory_fence",
        f"fence.{'sc' if order == 'seq_cst' else order}.{SCOPES[scope]};",
        {"order": order, "scope": scope},
        requires=FEATURES["clusters"] if scope == "cluster" else OLDEST,
        variant=f"{order}_{scope}",
        effects=Effects(orders_memory=True, publishes=scope != "block"),
    )
