"""Casts and bit casts in C++, which has no narrow floats and leaves overflow undefined."""

import ml_dtypes
import numpy as np

from cute_py.emit.cuda.declarations import Helpers
from cute_py.emit.cuda.syntax import CONSTRAINTS, Code, asm_body, call, converted, infix, type_name
from cute_py.ir import is_narrow_float
from cute_py.tensor import DType, bfloat16, float16, float32, float64, tfloat32

_PTX_ROUNDINGS = {"cast_zero": "rz", "cast_down": "rm", "cast_up": "rp"}
INTEGER_ROUNDINGS = {"rint": "rn", "floor": "rd", "ceil": "ru"}
"""The functions that a conversion to an integer can include, and its suffix for each."""

# The same results, for architectures that lack the instructions.
_ROUND_BF16 = """
const unsigned bits = __float_as_uint(x);
return x != x ? 0x7fff : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
"""
_DIRECT_BF16 = """
const unsigned bits = __float_as_uint(x);
return x != x ? 0x7fff : (bits + {addend}) >> 16;
"""
_BF16_ADDENDS = {"rz": "0", "rm": "(x < 0 ? 0xffff : 0)", "rp": "(x > 0 ? 0xffff : 0)"}
_ROUND_TF32 = """
const unsigned bits = __float_as_uint(x);
return (bits & 0x7f800000) == 0x7f800000 ? bits : (bits + 0x1000) & 0xffffe000;
"""
_ROUND_FP8 = """
if (x != x) return 0x7f;
const unsigned sign = (__float_as_uint(x) >> 24) & 0x80;
const float size = fabsf(x) < {largest}f ? fabsf(x) : {largest}f;
if (size < {least_normal}f) return sign | __float2int_rn(size * {subnormal_scale}f);
const unsigned bits = __float_as_uint(size) - ({rebias}u << 23);
return sign | ((bits + {half_step} + ((bits >> {dropped}) & 1)) >> {dropped});
"""
_UNPACK_E4M3 = """
if ((bits & 0x7f) == 0x7f) return __uint_as_float(0x7fffffff);
return __uint_as_float(((bits & 0x80u) << 24) | ((bits & 0x7fu) << 20)) * 0x1p120f;
"""


def cast(x: Code, source: DType, target: DType, helpers: Helpers) -> Code:
    """Return `x` converted to `target`. Narrow floats only convert to and from float32."""
    if is_narrow_float(source):
        return _widened(x, source, helpers)
    if is_narrow_float(target):
        return _narrowed(x, target, helpers)
    if target.kind == "bool":
        return infix(x, "!=", Code("0"))
    if source.is_float and target.is_integer:
        return to_integer(x, source, target, "rz", helpers)
    return converted(x, target)


def directed_cast(name: str, x: Code, source: DType, target: DType, helpers: Helpers) -> Code:
    """Return one of `ir.DIRECTED_CASTS`."""
    mode = _PTX_ROUNDINGS[name]
    if target is bfloat16 and not helpers.has("bf16" if mode == "rz" else "bf16_add"):
        body = _DIRECT_BF16.format(addend=_BF16_ADDENDS[mode])
    else:
        ptx = f"cvt.{mode}.{target.short}.{source.short} %0, %1"
        body = asm_body(type_name(target), ptx, f'"{CONSTRAINTS[type_name(source)]}"(x)')
    signature = f"{type_name(target)} to_{target.short}_{mode}({type_name(source)} x)"
    return helpers.call(signature, body, x)


def bitcast(x: Code, source: DType, target: DType) -> Code:
    """Return the bits of `x` as the type `target`."""
    if type_name(source) == type_name(target):
        return x
    if source is float32:
        return call("__float_as_int" if target.kind == "int" else "__float_as_uint", x)
    if target is float32:
        return call("__int_as_float" if source.kind == "int" else "__uint_as_float", x)
    if target is float64:
        return call("__longlong_as_double", x)
    return converted(call("__double_as_longlong", x) if source is float64 else x, target)


def _narrowed(x: Code, dtype: DType, helpers: Helpers) -> Code:
    spelled = type_name(dtype)
    if dtype.bits == 8 and helpers.has("fp8"):
        ptx = f"cvt.rn.satfinite.{dtype.short}x2.f32 %0, %1, %1"
        body = asm_body("unsigned short", ptx, '"f"(x)', "(unsigned char)result")
    elif dtype.bits == 8:
        body = _rounding_to_fp8(dtype)
    elif dtype is float16 or helpers.has("bf16"):
        rounding = "rna" if dtype is tfloat32 else "rn"
        body = asm_body(spelled, f"cvt.{rounding}.{dtype.short}.f32 %0, %1", '"f"(x)')
    else:
        body = _ROUND_TF32 if dtype is tfloat32 else _ROUND_BF16
    return helpers.call(f"{spelled} to_{dtype.short}(float x)", body, x)


def _rounding_to_fp8(dtype: DType) -> str:
    info = ml_dtypes.finfo(dtype.numpy)
    dropped = np.finfo(np.float32).nmant - info.nmant
    return _ROUND_FP8.format(
        largest=dtype.max,
        least_normal=float(info.smallest_normal),
        subnormal_scale=1 / float(info.smallest_subnormal),
        rebias=info.minexp - np.finfo(np.float32).minexp,
        half_step=hex((1 << (dropped - 1)) - 1),
        dropped=dropped,
    )


def _widened(x: Code, dtype: DType, helpers: Helpers) -> Code:
    if dtype is tfloat32:
        return call("__uint_as_float", x)
    if dtype is float16:
        body = asm_body("float", "cvt.f32.f16 %0, %1", '"h"(bits)')
    elif dtype is bfloat16:
        body = "return __uint_as_float((unsigned)bits << 16);"
    elif dtype.short == "e5m2":  # the upper half of a float16
        body = f"return {_widened(Code('bits << 8'), float16, helpers)};"
    elif helpers.has("fp8"):
        widen = _widened(Code("(unsigned short)result"), float16, helpers).text
        ptx = "cvt.rn.f16x2.e4m3x2 %0, %1"
        body = asm_body("unsigned", ptx, '"h"((unsigned short)bits)', widen)
    else:
        body = _UNPACK_E4M3
    return helpers.call(f"float from_{dtype.short}({type_name(dtype)} bits)", body, x)


def to_integer(x: Code, source: DType, target: DType, mode: str, helpers: Helpers) -> Code:
    """Convert with the intrinsics, which saturate, though only some give zero for NaN."""
    unsigned = "u" if target.kind == "uint" and target.bits >= 32 else ""
    intrinsic = f"__{type_name(source)}2{unsigned}{'ll' if target.bits == 64 else 'int'}_{mode}"
    value = f"{intrinsic}(x)"
    if target.bits < 32:
        value = f"min(max({value}, {target.min}), {target.max})"
    name = f"{source.short}_to_{target.short}" + ("" if mode == "rz" else f"_{mode}")
    signature = f"{type_name(target)} {name}({type_name(source)} x)"
    return helpers.call(signature, f"return x != x ? 0 : {value};", x)
