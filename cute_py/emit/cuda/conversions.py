"""Casts and bit casts in C++, which has no narrow floats and leaves overflow undefined."""

from collections import Counter
from collections.abc import Iterator

import ml_dtypes
import numpy as np

from cute_py.emit.cuda.declarations import Helpers
from cute_py.emit.cuda.syntax import Code, asm_body, call, converted, infix, type_name
from cute_py.ir import Const, Expr, ForEach, Let, Op, Write, is_narrow_float, walk
from cute_py.tensor import DType, bfloat16, float16, float32, float64, tfloat32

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


def cast(x: Code, source: DType, target: DType, helpers: Helpers) -> Code:
    """Return `x` converted to `target`. Narrow floats only convert to and from float32."""
    if is_narrow_float(source):
        return _widened(x, source, helpers)
    if is_narrow_float(target):
        return _narrowed(x, target, helpers)
    if target.kind == "bool":
        return infix(x, "!=", Code("0"))
    if source.is_float and target.is_integer:
        return _truncated(x, source, target, helpers)
    return converted(x, target)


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


def _truncated(x: Code, source: DType, target: DType, helpers: Helpers) -> Code:
    """Convert with the intrinsics, which saturate, though only some give zero for NaN."""
    unsigned = "u" if target.kind == "uint" and target.bits >= 32 else ""
    intrinsic = f"__{type_name(source)}2{unsigned}{'ll' if target.bits == 64 else 'int'}_rz"
    value = f"{intrinsic}(x)"
    if target.bits < 32:
        value = f"min(max({value}, {target.min}), {target.max})"
    signature = f"{type_name(target)} {source.short}_to_{target.short}({type_name(source)} x)"
    return helpers.call(signature, f"return x != x ? 0 : {value};", x)


def paired_conversions(loop: ForEach, helpers: Helpers) -> Iterator[tuple[Write, Expr]]:
    """Yield the writes to `start + index` whose casts can be made in pairs, each with `start`.

    One instruction converts two values into a word, but the assembler does not find it by itself.
    """
    if loop.count % 2 or not helpers.has("bf16"):
        return
    accesses = Counter(registers for x in walk(loop.body) for registers in x.storage())
    bound = {x.value for x in loop.body if isinstance(x, Let)}
    for write in loop.body:
        if not isinstance(write, Write) or accesses[write.registers] > 1 or write.value in bound:
            continue
        is_cast = isinstance(write.value, Op) and write.value.name == "cast"
        narrows = is_cast and write.value.args[0].dtype is float32
        start = _even_start(write.index, loop, bound)
        if narrows and write.registers.dtype in (float16, bfloat16) and start is not None:
            yield write, start


def packed(words: Code, values: str, count: int, dtype: DType, helpers: Helpers) -> Code:
    """Return the call that converts an array of float32 `values` into `words`, pair by pair."""
    signature = f"void pack_{dtype.short}(unsigned* words, const float* x, int count)"
    body = _PACK.format(type=dtype.short)
    return helpers.call(signature, body, words, Code(values), Code(str(count)))


def _even_start(index: Expr | None, loop: ForEach, bound: set[Expr]) -> Expr | None:
    if index is loop.index:
        return Const(0, index.dtype)
    if isinstance(index, Op) and index.name == "add" and loop.index in index.args:
        start = index.args[1] if index.args[0] is loop.index else index.args[0]
        # Being older than the index, it cannot depend on anything in the loop.
        if start.birth < loop.index.birth and start.facts.divisor % 2 == 0 and index not in bound:
            return start
    return None
