"""The mathematical functions in C++: NVRTC's built-in ones, and single instructions."""

from __future__ import annotations

from cute_py.emit.cuda.helpers import Helpers
from cute_py.emit.cuda.syntax import Code, call, type_name, unsigned_name
from cute_py.ir import Op
from cute_py.tensor import float32

_INSTRUCTIONS = {
    "approx_exp2": "ex2.approx.ftz",
    "approx_log2": "lg2.approx.ftz",
    "approx_reciprocal": "rcp.approx.ftz",
    "approx_sqrt": "sqrt.approx.ftz",
    "approx_rsqrt": "rsqrt.approx.ftz",
    "approx_sin": "sin.approx.ftz",
    "approx_cos": "cos.approx.ftz",
    "approx_tanh": "tanh.approx",
}
_INSTRUCTION = """
float result;
asm("{instruction}.f32 %0, %1;" : "=f"(result) : "f"(x));
return result;
"""
_INTRINSICS = {
    "popcount": {"u32": "__popc", "u64": "__popcll"},
    "leading_zeros": {"u32": "__clz", "u64": "__clzll"},
    "mul_hi": {"s32": "__mulhi", "u32": "__umulhi", "s64": "__mul64hi", "u64": "__umul64hi"},
}
_NEGATIVE_POWER = "if (b < 0 && a != 1 && a != -1) return 0;"
_POWER = """
{U} result = 1;
for ({U} factor = a, rest = b; rest != 0; rest >>= 1, factor *= factor) {{
  if (rest & 1) result *= factor;
}}
return result;
"""


def function(op: Op, args: list[Code], helpers: Helpers) -> Code:
    """Return `op`, one of `ir.functions.FUNCTIONS`, applied to the code of its operands."""
    name, dtype = op.name, op.args[0].dtype
    if name in _INSTRUCTIONS:
        body = _INSTRUCTION.format(instruction=_INSTRUCTIONS[name])
        return helpers.call(name, "float", "float x", body, *args)
    if name in _INTRINSICS:
        return call(_INTRINSICS[name][dtype.short], *args)
    if dtype.is_float:
        return call(name + "f" * (dtype is float32), *args)
    spelled = type_name(dtype)
    body = _NEGATIVE_POWER * (dtype.kind == "int") + _POWER.format(U=unsigned_name(dtype))
    return helpers.call(f"power_{dtype.short}", spelled, f"{spelled} a, {spelled} b", body, *args)
