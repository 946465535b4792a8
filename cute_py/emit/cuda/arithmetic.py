"""The operations of the IR in C++, with NumPy's results and no undefined behaviour.

A plain operator serves wherever the facts show that it agrees; a small function serves elsewhere.
Integers narrower than 32 bits are computed as ints, and narrowed again if they may not fit.
"""

from cute_py.emit.cuda import syntax
from cute_py.emit.cuda.declarations import Helpers
from cute_py.errors import CompileError
from cute_py.ir import FUNCTIONS, Const, Expr, Op, is_narrow_float
from cute_py.tensor import DType, float32, int32, uint32, uint64

_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_MIRROR = str.maketrans("<>", "><")
_RING = {"add": "+", "sub": "-", "mul": "*"}
_BITWISE = {"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_INTEGER_OPERATORS = {**_RING, **_BITWISE, "floordiv": "/", "mod": "%"}
_LOGICAL = {
    **dict.fromkeys(("and", "mul", "min"), "&&"),
    **dict.fromkeys(("or", "add", "max"), "||"),
    "xor": "!=",
}

# T is the type, U the unsigned one of that width, and F the suffix of its math functions.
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
    "power": """
{U} result = 1;
for ({U} factor = a, rest = b; rest != 0; rest >>= 1, factor *= factor) {{
  if (rest & 1) result *= factor;
}}
return result;
""",
}
_FLOAT_BODIES = {
    "minimum": "return a < b || a != a || (a == b && copysign{F}(1.0{F}, a) < 0) ? a : b;",
    "maximum": "return a > b || a != a || (a == b && copysign{F}(1.0{F}, b) < 0) ? a : b;",
    "floor_div": """
if (b == 0) return a / b;
const {T} rest = fmod{F}(a, b);
const {T} exact = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));
if (exact == 0) return copysign{F}(0.0{F}, a / b);
const {T} whole = floor{F}(exact);
return exact - whole > 0.5{F} ? whole + 1 : whole;
""",
    "floor_mod": """
const {T} rest = fmod{F}(a, b);
if (rest == 0) return copysign{F}(0.0{F}, b);
return (rest < 0) != (b < 0) ? rest + b : rest;
""",
}
_FLOAT_NAMES = {"min": "minimum", "max": "maximum", "floordiv": "floor_div", "mod": "floor_mod"}
_APPROXIMATIONS = {
    "approx_exp2": "ex2.approx.ftz",
    "approx_log2": "lg2.approx.ftz",
    "approx_reciprocal": "rcp.approx.ftz",
    **{f"approx_{name}": f"{name}.approx.ftz" for name in ("sqrt", "rsqrt", "sin", "cos")},
    "approx_tanh": "tanh.approx",
}
_INTRINSICS = {
    "popcount": {"u32": "__popc", "u64": "__popcll"},
    "leading_zeros": {"u32": "__clz", "u64": "__clzll"},
    "mul_hi": {"s32": "__mulhi", "u32": "__umulhi", "s64": "__mul64hi", "u64": "__umul64hi"},
}


def operation(op: Op, args: list[syntax.Code], helpers: Helpers) -> syntax.Code:
    """Return `op`, which is not a conversion, applied to the code of its operands."""
    dtype = op.args[-1].dtype
    if op.name == "assume":
        return args[0]
    if op.name == "select":
        return syntax.conditional(*args)
    if is_narrow_float(dtype):
        code = None
    elif op.name in _COMPARISONS:
        code = comparison(_COMPARISONS[op.name], op.args, args)
    elif dtype.is_integer:
        code = _integer(op, args, helpers)
        may_not_fit = op.wraps or (op.name == "invert" and dtype.kind == "uint")
        if code is not None and dtype.bits < int32.bits and may_not_fit:
            code = syntax.converted(code, dtype)
    else:
        code = _float(op, args, helpers) if dtype.is_float else _logical(op, args)
    if code is None:
        raise CompileError(f"{dtype} has no operation `{op.name}`", "Cast the operands first.")
    return code


def comparison(operator: str, operands: tuple[Expr, ...], args: list[syntax.Code]) -> syntax.Code:
    """Return a comparison, with a constant on the right."""
    if isinstance(operands[0], Const):
        return syntax.infix(args[1], operator.translate(_MIRROR), _bare(operands[0], args[0]))
    return syntax.infix(args[0], operator, _bare(operands[1], args[1]))


def _logical(op: Op, args: list[syntax.Code]) -> syntax.Code | None:
    if op.name in _LOGICAL:
        return syntax.infix(args[0], _LOGICAL[op.name], args[1])
    return {"invert": syntax.prefix("!", args[0]), "abs": args[0]}.get(op.name)


def _float(op: Op, args: list[syntax.Code], helpers: Helpers) -> syntax.Code | None:
    if op.name in _RING or op.name == "truediv":
        return syntax.infix(args[0], _RING.get(op.name, "/"), args[1])
    if op.name == "neg":
        return syntax.prefix("-", args[0])
    if op.name in _APPROXIMATIONS:
        body = syntax.asm_body("float", f"{_APPROXIMATIONS[op.name]}.f32 %0, %1", '"f"(x)')
        return helpers.call(f"float {op.name}(float x)", body, *args)
    if op.name in FUNCTIONS or op.name == "abs":
        name = "fabs" if op.name == "abs" else op.name
        return syntax.call(f"{name}f" if op.dtype is float32 else name, *args)
    if op.name not in _FLOAT_NAMES:
        return None
    body = _FLOAT_BODIES[_FLOAT_NAMES[op.name]]
    if op.name in ("min", "max") and op.dtype is float32 and helpers.has("min_max_nan"):
        body = syntax.asm_body("float", f"{op.name}.NaN.f32 %0, %1, %2", '"f"(a), "f"(b)')
    return _helper(_FLOAT_NAMES[op.name], op.dtype, args, helpers, body)


def _integer(op: Op, args: list[syntax.Code], helpers: Helpers) -> syntax.Code | None:
    if op.name in _INTRINSICS:
        return syntax.call(_INTRINSICS[op.name][op.args[0].dtype.short], *args)
    if op.name == "mul" and op.dtype is uint64 and all(map(_is_word, op.args)):
        # The C++ compiler would do the steps around it in 64 bits too, and add their zero halves.
        body = syntax.asm_body("unsigned long long", "mul.wide.u32 %0, %1, %2", '"r"(a), "r"(b)')
        return helpers.call("unsigned long long mul_wide(unsigned a, unsigned b)", body, *args)
    working = int32 if op.dtype.bits < int32.bits else op.dtype
    function = _integer_helper(op, working)
    if function is None:
        return _integer_operator(op, args, working)
    body = _INTEGER_BODIES[function]
    if function == "power" and working.kind == "int":
        body = f"if (b < 0 && a != 1 && a != -1) return 0;{body}"
    return _helper(function, working, args, helpers, body)


def _is_word(x: Expr) -> bool:
    """Return whether a uint64 is a widened uint32, or a constant that could be one."""
    if isinstance(x, Op):
        return x.name == "cast" and x.args[0].dtype is uint32
    return isinstance(x, Const) and x.value <= uint32.max


def _integer_helper(op: Op, working: DType) -> str | None:
    """Return the function that `op` needs, or None if the facts show that C++'s operator agrees."""
    a, b = (op.args[i].facts for i in (0, -1))
    overflows = op.wraps and working.kind == "int"
    if op.name in ("shl", "shr"):
        is_within = b.low >= 0 and b.high < working.bits
        if op.name == "shr":
            return None if is_within else "shift_right"
        return None if is_within and not overflows and a.low >= 0 else "shift_left"
    if op.name in ("floordiv", "mod"):
        return _division_helper(op, working)
    if op.name in (*_RING, "neg"):
        if working is not op.dtype:  # only the product of two large ones exceeds an int
            overflows = overflows and op.name == "mul" and op.dtype.max**2 > int32.max
        return f"wrapping_{op.name}" if overflows else None
    if op.name == "abs" and op.dtype.kind == "int":
        return "magnitude"
    return "power" if op.name == "pow" else None


def _division_helper(op: Op, working: DType) -> str | None:
    """C++ truncates where Python floors, and leaves a division by zero undefined."""
    a, b = op.args
    divisor = b.value if isinstance(b, Const) else 0
    is_shift_or_exact = divisor > 0 and (divisor.bit_count() == 1 or a.facts.divisor % divisor == 0)
    if is_shift_or_exact or (a.facts.low >= 0 and b.facts.low > 0):
        return None
    if working.kind == "uint" or (a.facts.low >= 0 and b.facts.low >= 0):
        return "quotient" if op.name == "floordiv" else "modulo"
    return "floor_div" if op.name == "floordiv" else "floor_mod"


def _integer_operator(op: Op, args: list[syntax.Code], working: DType) -> syntax.Code | None:
    last = op.args[-1]
    value = last.value if isinstance(last, Const) else 0
    if op.name == "add" and working.min < value < 0:
        return syntax.infix(args[0], "-", syntax.Code(str(-value)))
    if op.name in ("floordiv", "mod") and value > 0 and value.bit_count() == 1:
        if op.name == "floordiv":
            return syntax.infix(args[0], ">>", syntax.Code(str(value.bit_length() - 1)))
        mask = Const(value - 1, last.dtype)
        return syntax.infix(args[0], "&", _bare(mask, syntax.literal(mask)))
    if op.name in _INTEGER_OPERATORS:
        return syntax.infix(args[0], _INTEGER_OPERATORS[op.name], _bare(last, args[1]))
    if op.name in ("min", "max"):
        return syntax.call(op.name, *args)
    if op.name in ("neg", "invert"):
        return syntax.prefix("-" if op.name == "neg" else "~", args[0])
    return args[0] if op.name == "abs" else None


def _bare(operand: Expr, code: syntax.Code) -> syntax.Code:
    """Drop a small constant's suffix, beside an operand that already has its type."""
    if isinstance(operand, Const) and operand.dtype.is_integer and abs(operand.value) <= 0xFFFF:
        return syntax.Code(str(operand.value), code.level)
    return code


def _helper(
    name: str, dtype: DType, args: list[syntax.Code], helpers: Helpers, body: str
) -> syntax.Code:
    spelled = syntax.type_name(dtype)
    suffix = "f" if dtype is float32 else ""
    body = body.format(
        T=spelled, U=syntax.unsigned_name(dtype), F=suffix, bits=dtype.bits, top=dtype.bits - 1
    )
    parameters = ", ".join(f"{spelled} {parameter}" for parameter in "ab"[: len(args)])
    name = name if dtype is int32 else f"{name}_{dtype.short}"
    return helpers.call(f"{spelled} {name}({parameters})", body, *args)
