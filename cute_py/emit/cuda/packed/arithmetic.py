"""Arithmetic on a word of two float16 or bfloat16.

The IR computes these in float32 and rounds again. That equals rounding once, since float32 has more
than twice their precision and two bits besides. It is not so for `fma`, which stays in float32.
"""

from cute_py import ir
from cute_py.emit.cuda.words import ptx, word
from cute_py.hardware import has_feature
from cute_py.tensor import DType, bfloat16, uint16

OPERATIONS = ("add", "sub", "mul", "min", "max", "neg", "abs")


def holds_exactly(dtype: DType, number: float) -> bool:
    return bool(ir.constant(number, dtype).value == number)


def both_halves(number: float, dtype: DType) -> ir.Const:
    """Return the word that holds `number` twice."""
    bits = ir.function_of("bitcast", uint16)(dtype.numpy.type(number))
    return word(int(bits) * 0x10001)


def packed_operation(name: str, dtype: DType, arch: str, *words: ir.Expr) -> ir.Expr | None:
    """Return one of `OPERATIONS` on both halves of `words`, or None if `arch` lacks it."""
    pair = f"{dtype.short}x2"
    if dtype is bfloat16 and not has_feature(arch, "bf16"):
        return None
    if name in ("neg", "abs"):
        return ptx(f"{name}.{pair}", *words)
    if name in ("min", "max"):
        return ptx(f"{name}.NaN.{pair}", *words) if has_feature(arch, "min_max_nan") else None
    if dtype is not bfloat16 or has_feature(arch, "bf16_add"):
        return ptx(f"{name}.rn.{pair}", *words)  # `.rn` forbids fusing a product into a sum
    a, b = words
    if name == "mul":  # adding -0.0 keeps the sign of a zero
        return ptx(f"fma.rn.{pair}", a, b, both_halves(-0.0, dtype))
    return ptx(f"fma.rn.{pair}", b, both_halves(1 if name == "add" else -1, dtype), a)
