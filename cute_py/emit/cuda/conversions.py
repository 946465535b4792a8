"""Casts and bit casts in C++, which has no narrow floats and leaves overflow undefined."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import ml_dtypes
import numpy as np

from cute_py.emit.cuda.declarations import Helpers
from cute_py.emit.cuda.syntax import Code, call, converted, infix, type_name
from cute_py.ir import Const, Expr, ForEach, Let, Op, Write, is_narrow_float, walk
from cute_py.tensor import DType, bfloat16, float16, float32, float64, tfloat32

_NARROW = """
{T} bits;
asm("cvt.{mode}.{type}.f32 %0, %1;" : "={constraint}"(bits) : "f"(x));
return bits;
"""
_NARROW_FP8 = """
unsigned short pair;
asm("cvt.rn.satfinite.{type}x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
return (unsigned char)pair;
"""
_WIDEN_F16 = """
float x;
asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
return x;
"""
_WIDEN_E4M3 = """
unsigned pair;
asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((unsigned short)bits));
return {widen};
"""
_PACK = """
#pragma unroll
for (int i = 0; i < count / 2; ++i) {{
  asm("cvt.rn.{type}x2.f32 %0, %1, %2;" : "=r"(words[i]) : "f"(x[2 * i + 1]), "f"(x[2 * i]));
}}
"""

# The same results, for architectures that lack the instructions.
_ROUND_BF16 = """
const unsigned bits = __float_as_uint(x);
return x != x ? 0x7fff : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
"""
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


def cast(op: Op, x: Code, helpers: Helpers) -> Code:
    """Return the conversion `op` of `x`. Narrow floats only convert to and from float32."""
    source, target = op.args[0].dtype, op.dtype
    if is_narrow_float(source):
        return _widened(x, source, helpers)
    if is_narrow_float(target):
        return _narrowed(x, target, helpers)
    if target.kind == "bool":
        return infix(x, "!=", Code("0"))
    if source.is_float and target.is_integer:
        return _truncated(x, source, target, helpers)
    return converted(x, target)


def bitcast(op: Op, x: Code) -> Code:
    """Return the bits of `x` as the type of `op`."""
    source, target = op.args[0].dtype, op.dtype
    if type_name(source) == type_name(target):
        return x
    if source is float32:
        return call("__float_as_int" if target.kind == "int" else "__float_as_uint", x)
    if target is float32:
        return call("__int_as_float" if source.kind == "int" else "__uint_as_float", x)
    if target is float64:
        return call("__longlong_as_double", x)
    return converted(call("__double_as_longlong", x) if source is float64 else x, target)


def converts_pairs(dtype: DType, helpers: Helpers) -> bool:
    """Whether one instruction turns two float32 values into a word of `dtype`."""
    return dtype in (float16, bfloat16) and helpers.has("bf16")


def packed(words: Code, values: Code, count: int, dtype: DType, helpers: Helpers) -> Code:
    """Return the call that converts an array of float32 `values` into `words`, pair by pair."""
    parameters = "unsigned* words, const float* x, int count"
    body = _PACK.format(type=dtype.short)
    name = f"pack_{dtype.short}"
    return helpers.call(name, "void", parameters, body, words, values, Code(str(count)))


def _narrowed(x: Code, dtype: DType, helpers: Helpers) -> Code:
    spelled = type_name(dtype)
    if dtype.bits == 8:
        native = helpers.has("fp8")
        body = _NARROW_FP8.format(type=dtype.short) if native else _rounding_to_fp8(dtype)
    elif dtype is not float16 and not helpers.has("bf16"):
        body = _ROUND_TF32 if dtype is tfloat32 else _ROUND_BF16
    else:
        mode, constraint = ("rna", "r") if dtype is tfloat32 else ("rn", "h")
        body = _NARROW.format(T=spelled, mode=mode, type=dtype.short, constraint=constraint)
    return helpers.call(f"to_{dtype.short}", spelled, "float x", body, x)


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
        body = _WIDEN_F16
    elif dtype is bfloat16:
        body = "return __uint_as_float((unsigned)bits << 16);"
    elif dtype.short == "e5m2":  # the upper half of a float16
        body = f"return {_widened(Code('bits << 8'), float16, helpers)};"
    elif helpers.has("fp8"):
        body = _WIDEN_E4M3.format(widen=_widened(Code("(unsigned short)pair"), float16, helpers))
    else:
        body = _UNPACK_E4M3
    return helpers.call(f"from_{dtype.short}", "float", f"{type_name(dtype)} bits", body, x)


def _truncated(x: Code, source: DType, target: DType, helpers: Helpers) -> Code:
    """Convert with the intrinsics, which saturate, though only some give zero for NaN."""
    unsigned = "u" * (target.kind == "uint" and target.bits >= 32)
    intrinsic = f"__{type_name(source)}2{unsigned}{'ll' if target.bits == 64 else 'int'}_rz"
    value = f"{intrinsic}(x)"
    if target.bits < 32:
        value = f"min(max({value}, {target.min}), {target.max})"
    name, parameter = f"{source.short}_to_{target.short}", f"{type_name(source)} x"
    return helpers.call(name, type_name(target), parameter, f"return x != x ? 0 : {value};", x)


class Conversion(NamedTuple):
    """A write of `cast(source)` to the element `start + index`, where `start` is even."""

    write: Write
    source: Expr
    start: Expr


def paired_conversions(loop: ForEach) -> list[Conversion]:
    """Return the writes of `loop` that can wait until its end, and then be made in pairs."""
    if loop.count % 2:
        return []
    accesses = Counter(registers for x in walk(loop.body) for registers in x.storage())
    bound = {x.value for x in loop.body if isinstance(x, Let)}
    found = []
    for write in loop.body:
        if not isinstance(write, Write) or accesses[write.registers] > 1:
            continue
        value, start = write.value, _start(write.index, loop, bound)
        is_cast = isinstance(value, Op) and value.name == "cast" and value not in bound
        if is_cast and value.args[0].dtype is float32 and start is not None:
            found.append(Conversion(write, value.args[0], start))
    return found


def _start(index: Expr | None, loop: ForEach, bound: set[Expr]) -> Expr | None:
    if index is loop.index:
        return Const(0, index.dtype)
    if isinstance(index, Op) and index.name == "add" and loop.index in index.args:
        start = index.args[index.args[0] is loop.index]
        # Being older than the index, it cannot depend on anything in the loop.
        if start.birth < loop.index.birth and start.facts.divisor % 2 == 0 and index not in bound:
            return start
    return None
