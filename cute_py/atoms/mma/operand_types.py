"""The element types that tensor cores multiply, and those that they add into."""

from __future__ import annotations

from typing import Any

from cute_py.errors import LayoutError
from cute_py.hardware import REGISTER_BITS
from cute_py.tensor import (
    DType,
    as_dtype,
    bfloat16,
    float8_e4m3,
    float8_e5m2,
    float16,
    float32,
    float64,
    int8,
    int32,
    tfloat32,
    uint8,
)

_ACCUMULATORS = {
    (float16,): (float32, float16),
    (bfloat16,): (float32,),
    (tfloat32,): (float32,),
    (float64,): (float64,),
    (float8_e4m3, float8_e5m2): (float32, float16),
    (int8, uint8): (int32,),
}
"""By the operand types that mix. The first is the default."""


def mma_types(
    family: str, dtype: Any, accumulator: Any, saturate: bool
) -> tuple[DType, DType, DType]:
    """Return the types of A, B and C, given one operand type or a pair."""
    pair = dtype if isinstance(dtype, tuple | list) else (dtype, dtype)
    if len(pair) != 2:
        raise LayoutError(f"{family} takes one dtype, or a pair for A and B, not {dtype!r}")
    a, b = map(as_dtype, pair)
    sums = next((sums for mix, sums in _ACCUMULATORS.items() if a in mix and b in mix), None)
    if sums is None:
        raise LayoutError(
            f"there is no {family} atom that multiplies {a} by {b}",
            "Use cute.tfloat32 operands, or atoms.fma for true float32."
            if float32 in (a, b)
            else "Tensor cores take two operands of float16, bfloat16, tfloat32 or float64, "
            "any two 8-bit floats, or any two 8-bit integers.",
        )
    c = sums[0] if accumulator is None else as_dtype(accumulator)
    if c not in sums:
        raise LayoutError(
            f"there is no {family} atom that adds products of {a} into {c}",
            f"They add into {' or '.join(map(str, sums))}.",
        )
    if saturate and not c.is_integer:
        raise LayoutError(f"only integer sums saturate, not those of {c}")
    return a, b, c


def per_register(dtype: DType) -> int:
    """Return how many elements one register of an operand holds."""
    return max(REGISTER_BITS // dtype.bits, 1)
