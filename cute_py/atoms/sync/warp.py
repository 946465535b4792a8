"""Instructions through which the lanes of a warp exchange values."""

from __future__ import annotations

import functools

from cute_py.atoms.instruction import PURE, Effects, Instruction
from cute_py.hardware import FEATURES, WARP_SIZE
from cute_py.tensor import DType, bool_

_ALL_LANES = "0xffffffff"
_exchange = functools.partial(Instruction, outputs=("result",), effects=Effects(convergent="warp"))

ELECT = Instruction(
    "elect",
    "elect.sync _|$elected, 0xffffffff;",
    outputs=("elected",),
    requires=FEATURES["elect"],
    effects=Effects(convergent="warp", uniform=False, volatile=False),
)
FIRST_LANE = Instruction(
    "first_lane",
    "shfl.sync.idx.b32 $result, $value, 0, 0x1f, 0xffffffff;",
    outputs=("result",),
    effects=Effects(convergent="warp", volatile=False),
    forwards="value",
)
"""Broadcast a `value` that the lanes already share, so that it goes into a uniform register."""


@functools.cache
def shuffle(mode: str, dtype: DType, width: int) -> Instruction:
    """Set `result` to another lane's `value`. `mode` is "idx", "up", "down" or "bfly"."""
    # The high byte is the segment mask, and the low one the clamp value.
    control = (WARP_SIZE - width) << 8 | (0 if mode == "up" else WARP_SIZE - 1)

    def move(target: str, source: str) -> str:
        return f"shfl.sync.{mode}.b32 {target}, {source}, $lane, {control:#x}, {_ALL_LANES};"

    if dtype.bits == 32:
        lines = [move("$result", "$value")]
    elif dtype.bits == 64:
        lines = [".reg .b32 low, high;", "mov.b64 {low, high}, $value;"]
        lines += [move("low", "low"), move("high", "high"), "mov.b64 $result, {low, high};"]
    elif dtype is bool_:
        lines = [".reg .b32 word;", "selp.b32 word, 1, 0, $value;"]
        lines += [move("word", "word"), "setp.ne.b32 $result, word, 0;"]
    else:
        lines = [".reg .b32 word;", "cvt.u32.u16 word, $value;"]
        lines += [move("word", "word"), "cvt.u16.u32 $result, word;"]
    variant = f"{mode}_{dtype.short}" + (f"_width{width}" if width < WARP_SIZE else "")
    options = {"mode": mode, "control": control}
    return _exchange("shuffle", "\n".join(lines), options, variant=variant)


@functools.cache
def vote(mode: str) -> Instruction:
    """Set `result` from all lanes' `value`. `mode` is "any", "all" or "ballot"."""
    ptx = f"vote.sync.{mode}.{'b32' if mode == 'ballot' else 'pred'} $result, $value, {_ALL_LANES};"
    return _exchange("vote", ptx, {"mode": mode}, variant=mode)


@functools.cache
def redux(operation: str, dtype: DType) -> Instruction:
    """Set `result` to the add, min, max, and, or or xor of all lanes' 32-bit integer `value`."""
    kind = "b32" if operation in ("and", "or", "xor") else dtype.short
    ptx = f"redux.sync.{operation}.{kind} $result, $value, {_ALL_LANES};"
    options = {"operation": operation}
    variant = f"{operation}_{dtype.short}"
    return _exchange("redux", ptx, options, requires=FEATURES["redux"], variant=variant)


@functools.cache
def unfused_add(dtype: DType) -> Instruction:
    """Set `result` to `a + b`. The explicit rounding keeps it out of any fused multiply-add."""
    ptx = f"add.rn.{dtype.short} $result, $a, $b;"
    return Instruction("unfused_add", ptx, outputs=("result",), variant=dtype.short, effects=PURE)
