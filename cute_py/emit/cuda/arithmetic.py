"""The operations of the IR in C++, with NumPy's results and no undefined behaviour.

A plain operator serves wherever the facts show that it agrees; a small function serves elsewhere.
Integers narrower than 32 bits are computed as ints, and narrowed again if they may not fit.
"""

from __future__ import annotations

from cute_py.emit.cuda.declarations import Helpers
from cute_py.emit.cuda.syntax import (
    Code,
    call,
    conditional,
    converted,
    infix,
    literal,
    prefix,
    type_name,
    unsigned_name,
)
from cute_py.errors import CompileError
from cute_py.ir import FUNCTIONS, Const, Expr, Op, is_narrow_float
from cute_py.tensor import DType, float32, int32

_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_MIRROR = str.maketrans("<>", "><")
_RING = {"add": "+", "sub": "-", "mul": "*"}
_BITWISE = {"and": "&", "or": "|", "xor": "^"}
_LOGICAL = {
    **dict.fromkeys(("and", "mul", "min"), "&&"),
    **dict.fromkeys(("or", "add", "max"), "||"),
    "xor": "!=",
}

# In these bodies T is the type, U its unsigned twin, and F the suffix of its math functions.
_INTEGER_BODIES = {
    "wrapping_add": "return ({T})(({U})a + ({U})b);",
    "wrapping_sub": "return ({T})(({U})a - ({U})b);",
    "wrapping_mul": "return ({T})(({U})a * ({U})b);",
    "wrapping_neg": "return ({T})(0 - ({U})a);",
    "magnitude": "return a < 0 ? ({T})(0 - ({U})a) : a;",
    "shift_left": "return ({U})b < {bits} ? ({T})(({U})a << b) : 0;",
    "shift_right": "return ({U})b < {bits} ? a >> b : a >> {top} >> 1;",
    "quotient": "return b == 0 ? 0 : ({U})a / ({U})b;",
    "modulo": "return b == 0 ? 0 : ({U})a % ({U})b;",
    "floor_div": """
if (b == 0) return 0;
if (b == -1) return ({T})(0 - ({U})a);
return a / b - (a % b != 0 && (a < 0) != (b < 0));
""",
    "floor_mod": """
if (b == 0 || b == -1) return 0;
const {T} rest = a % b;
return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
""",
}
_FLOAT_BODIES = {
    "min": "return a < b || a != a || (a == b && copysign{F}(1.0{F}, a) < 0) ? a : b;",
    "max": "return a > b || a != a || (a == b && copysign{F}(1.0{F}, b) < 0) ? a : b;",
    "floordiv": """
if (b == 0) return a / b;
const {T} rest = fmod{F}(a, b);
const {T} exact = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));
if (exact == 0) return copysign{F}(0.0{F}, a / b);
const {T} whole = floor{F}(exact);
return exact - whole > 0.5{F} ? whole + 1 : whole;
""",
    "mod": """
const {T} rest = fmod{F}(a, b);
if (rest == 0) return copysign{F}(0.0{F}, b);
return (rest < 0) != (b < 0) ? rest + b : rest;
""",
}
_FLOAT_NAMES = {"min": "minimum", "max": "maximum", "floordiv": "floor_div", "mod": "floor_mod"}
_EXTREME_INSTRUCTION = """
float result;
asm("{name}.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
return result;
"""


def operation(op: Op, args: list[Code], helpers: Helpers) -> Code:
    """Return `op`, which is not a conversion, applied to the code of its operands."""
    dtype = op.args[-1].dtype
    code = None
    if op.name == "assume":
        code = args[0]
    elif op.name == "select":
        code = conditional(*args)
    elif is_narrow_float(dtype):
        pass
    elif op.name in FUNCTIONS:
        code = function(op, args, helpers)
    elif op.name in _COMPARISONS:
        code = comparison(_COMPARISONS[op.name], op.args, args)
    elif dtype.is_integer:
        code = _integer(op, args, helpers)
        may_not_fit = op.wraps or (op.name == "invert" and dtype.kind == "uint")
        if code is not None and dtype.bits < 32 and may_not_fit:
            code = converted(code, dtype)
    else:
        code = _float(op, args, helpers) if dtype.is_float else _logical(op, args)
    if code is None:
        raise CompileError(f"{dtype} has no operation `{op.name}`", "Cast the operands first.")
    return code


def comparison(operator: str, operands: tuple[Expr, ...], args: list[Code]) -> Code:
    """Return a comparison, with a constant on the right."""
    if isinstance(operands[0], Const):
        operator, operands, args = operator.translate(_MIRROR), operands[::-1], args[::-1]
    return infix(args[0], operator, _bare(operands[1], args[1]))


def _logical(op: Op, args: list[Code]) -> Code | None:
    if op.name in _LOGICAL:
        return infix(args[0], _LOGICAL[op.name], args[1])
    return {"invert": prefix("!", args[0]), "abs": args[0]}.get(op.name)


def _float(op: Op, args: list[Code], helpers: Helpers) -> Code | None:
    name, dtype = op.name, op.dtype
    if name in _RING or name == "truediv":
        return infix(args[0], _RING.get(name, "/"), args[1])
    if name == "neg":
        return prefix("-", args[0])
    if name == "abs":
        return call("fabsf" if dtype is float32 else "fabs", *args)
    if name not in _FLOAT_BODIES:
        return None
    body = _FLOAT_BODIES[name]
    if name in ("min", "max") and dtype is float32 and helpers.has("min_max_nan"):
        body = _EXTREME_INSTRUCTION.format(name=name)
    return _helper(_FLOAT_NAMES[name], body, dtype, args, helpers)


def _integer(op: Op, args: list[Code], helpers: Helpers) -> Code | None:
    name, first, last = op.name, op.args[0], op.args[-1]
    working = int32 if op.dtype.bits < 32 else op.dtype
    overflows = op.wraps and working.kind == "int"
    if op.dtype.bits < 32 and name != "shl":  # only the product of two large ones exceeds an int
        overflows = overflows and name == "mul" and op.dtype.max**2 > int32.max

    def helper(function: str) -> Code:
        return _helper(function, _INTEGER_BODIES[function], working, args, helpers)

    def plain(operator: str) -> Code:
        return infix(args[0], operator, _bare(last, args[1]))

    if name in _RING:
        if overflows:
            return helper(f"wrapping_{name}")
        if name == "add" and isinstance(last, Const) and working.min < last.value < 0:
            return infix(args[0], "-", Code(str(-last.value)))
        return plain(_RING[name])
    if name in _BITWISE:
        return plain(_BITWISE[name])
    if name in ("floordiv", "mod"):
        divides = name == "floordiv"
        if isinstance(last, Const) and last.value > 0 and last.value.bit_count() == 1:
            if divides:
                return infix(args[0], ">>", Code(str(last.value.bit_length() - 1)))
            mask = Const(last.value - 1, last.dtype)
            return infix(args[0], "&", _bare(mask, literal(mask)))
        exact = isinstance(last, Const) and last.value > 0 and first.facts.divisor % last.value == 0
        if exact or (first.facts.low >= 0 and last.facts.low > 0):
            return plain("/" if divides else "%")
        if working.kind == "uint" or (first.facts.low >= 0 and last.facts.low >= 0):
            return helper("quotient" if divides else "modulo")
        return helper("floor_div" if divides else "floor_mod")
    if name in ("shl", "shr"):
        within = last.facts.low >= 0 and last.facts.high < working.bits
        if name == "shr":
            return plain(">>") if within else helper("shift_right")
        safe = within and not overflows and first.facts.low >= 0
        return plain("<<") if safe else helper("shift_left")
    if name == "neg":
        return helper("wrapping_neg") if overflows else prefix("-", args[0])
    if name == "abs":
        return args[0] if op.dtype.kind == "uint" else helper("magnitude")
    if name == "invert":
        return prefix("~", args[0])
    return call(name, *args) if name in ("min", "max") else None


def _bare(operand: Expr, code: Code) -> Code:
    """Drop a small constant's suffix, for use beside an operand that already has its type."""
    if isinstance(operand, Const) and operand.dtype.is_integer and abs(operand.value) <= 0xFFFF:
        return Code(str(operand.value), code.level)
    return code


def _helper(name: str, body: str, dtype: DType, args: list[Code], helpers: Helpers) -> Code:
    spelled, suffix = type_name(dtype), "f" * (dtype is float32)
    body = body.format(
        T=spelled, U=unsigned_name(dtype), F=suffix, bits=dtype.bits, top=dtype.bits - 1
    )
    parameters = ", ".join(f"{spelled} {parameter}" for parameter in "ab"[: len(args)])
    wish = name if dtype is int32 else f"{name}_{dtype.short}"
    return helpers.call(wish, spelled, parameters, body, *args)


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
