"""The functions that see a number as its bits."""

from __future__ import annotations

from cute_py.arithmetic import Scalar, ScalarLike
from cute_py.dsl import as_expr, common_type, index_type, typed
from cute_py.errors import TraceError
from cute_py.ir import Const, Expr, build, cast
from cute_py.math.elementwise import A, T, are_python_numbers, elementwise
from cute_py.tensor import DType, DTypeLike, as_dtype, bool_, int32, int64


def _unsigned(bits: int) -> DType:
    return as_dtype(f"uint{bits}")


def _reinterpreted(x: Expr, dtype: DType) -> Expr:
    if bool_ in (x.dtype, dtype):
        raise TraceError("a bool has no bits to reinterpret", "Convert it with `.to(dtype)`.")
    if x.dtype.bits != dtype.bits:
        raise TraceError(
            f"a bitcast keeps the width, but {x.dtype} has {x.dtype.bits} bits and {dtype} has "
            f"{dtype.bits}",
            "Convert it with `.to(dtype)` first, or use cute.math.pack and unpack.",
        )
    return x if x.dtype is dtype else build("bitcast", x, dtype=dtype)


def bitcast(x: A | ScalarLike, dtype: DTypeLike) -> A:
    """Return the bits of `x` as `dtype`, which is as wide. A Python number takes that width.

    >>> print(hex(bitcast(1.0, "uint32")), bitcast(0x3C00, "float16"))
    0x3f800000 1.0
    """
    target = as_dtype(dtype)
    if isinstance(x, int | float) and are_python_numbers(x):
        signedness = "int" if x < 0 else "uint"
        kind = "float" if isinstance(x, float) else signedness
        if kind == "float" and target.bits < 32:
            raise TraceError(
                f"several types of {target.bits} bits could hold {x}",
                "Name one, as in `cute.float16(x)`.",
            )
        x = as_dtype(f"{kind}{target.bits}")(x)
    return elementwise(lambda y: typed(_reinterpreted(as_expr(y), target)), x)


def pack(*parts: A | ScalarLike) -> A:
    """Return the unsigned integer that holds 2, 4 or 8 values of one type, the first lowest.

    >>> import cute_py as cute
    >>> word = pack(cute.float16(1), cute.float16(-2))
    >>> print(hex(word), *unpack(word, cute.float16))
    0xc0003c00 1.0 -2.0
    """

    def rule(*scalars: Scalar) -> Scalar:
        dtype = common_type(*scalars)
        types = {common_type(x) for x in scalars if not are_python_numbers(x)}
        if len(types) > 1 or len(scalars) not in (2, 4, 8) or len(scalars) * dtype.bits > 64:
            raise TraceError(
                "pack takes 2, 4 or 8 values of one type and at most 64 bits in all, not "
                f"({', '.join(str(common_type(x)) for x in scalars)})"
            )
        wide = _unsigned(len(scalars) * dtype.bits)
        word: Expr = Const(0, wide)
        for position, x in enumerate(scalars):
            bits = cast(_reinterpreted(as_expr(x, dtype), _unsigned(dtype.bits)), wide)
            word = build("or", word, build("shl", bits, Const(position * dtype.bits, wide)))
        return typed(word)

    return elementwise(rule, *parts)


def unpack(word: A | ScalarLike, dtype: DTypeLike) -> tuple[A, ...]:
    """Return the values of type `dtype` that lie in `word`, the lowest first."""
    target = as_dtype(dtype)
    if not hasattr(word, "dtype"):
        raise TraceError(f"{word!r} has no width", "Give it a type, as in `cute.uint32(x)`.")
    source = as_dtype(word.dtype)
    if source.bits < target.bits:
        raise TraceError(f"a {source} is too narrow to hold a {target}")

    def part(shift: int) -> A:
        def rule(x: Scalar) -> Scalar:
            bits = _reinterpreted(as_expr(x), _unsigned(source.bits))
            lowered = build("shr", bits, Const(shift, bits.dtype))
            return typed(_reinterpreted(cast(lowered, _unsigned(target.bits)), target))

        return elementwise(rule, word)

    return tuple(map(part, range(0, source.bits, target.bits)))


def _integers(name: str, *scalars: Scalar) -> list[Expr]:
    """Return the operands of a function whose result depends on their width."""
    dtype = common_type(*scalars)
    if not dtype.is_integer:
        raise TraceError(f"{name} takes integers, not {dtype}", "For its bits, use `bitcast`.")
    args = [as_expr(x, dtype) for x in scalars]
    if dtype is int64 is index_type() and (name != "popcount" or args[0].facts.low < 0):
        raise TraceError(
            f"{name} depends on the width of this int64, which may be an index that smaller "
            "tensors would make an int32",
            "Fix the width, as in `cute.uint32(x)` or `cute.uint64(x)`.",
        )
    return args


def _count(name: str, x: T) -> T:
    def rule(scalar: Scalar) -> Scalar:
        [arg] = _integers(name, scalar)
        bits = arg.dtype.bits
        word = cast(cast(arg, _unsigned(bits)), _unsigned(max(bits, 32)))
        padding = word.dtype.bits - bits if name == "leading_zeros" else 0
        return typed(build("sub", build(name, word, dtype=int32), Const(padding, int32)))

    return elementwise(rule, x)


def popcount(x: T) -> T:
    """Return how many bits of an integer are set, as an int32.

    >>> popcount(0b1011), leading_zeros(0b1011)
    (3, 28)
    """
    return _count("popcount", x)


def leading_zeros(x: T) -> T:
    """Return how many zeros stand above an integer's highest set bit, as an int32."""
    return _count("leading_zeros", x)


def mul_hi(a: A | ScalarLike, b: A | ScalarLike) -> A:
    """Return the upper half of the full product of two integers.

    >>> mul_hi(1 << 30, 12)
    3
    """

    def rule(*scalars: Scalar) -> Scalar:
        args = _integers("mul_hi", *scalars)
        dtype = args[0].dtype
        if dtype.bits >= 32:
            return typed(build("mul_hi", *args))
        wide = as_dtype(f"{dtype.kind}32")
        product = build("mul", *(cast(arg, wide) for arg in args))
        return typed(cast(build("shr", product, Const(dtype.bits, wide)), dtype))

    return elementwise(rule, a, b)
