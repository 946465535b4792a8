"""Type promotion: the type in which scalars are combined. Python's numbers are weakly typed."""

import contextlib
from collections.abc import Iterator

import numpy as np

from cute_py.arithmetic import DynamicNumber, ScalarLike
from cute_py.dsl.trace import active, any_trace
from cute_py.errors import TraceError
from cute_py.ir import COMPARISONS, constant
from cute_py.tensor import DType, as_dtype, bool_, float32, int32, int64, promote

BITWISE = ("and", "or", "xor", "invert")
NOT_A_NUMBER = "Pass an array as an argument, and take one element: `t[i]`, or `t[0]` if it is 0-d."


@contextlib.contextmanager
def default_float_type(dtype: DType) -> Iterator[None]:
    """Within this block, a float that no operand gives a type has `dtype`."""
    trace = any_trace("a traced value")
    outer = trace.float_type
    trace.float_type = dtype
    try:
        yield
    finally:
        trace.float_type = outer


def index_type() -> DType:
    """Return the type of extents and indices in the trace in progress."""
    trace = active.get()
    return trace.index_type if trace else int32


def float_type() -> DType:
    """Return the type of a float that no operand gives one."""
    trace = active.get()
    return trace.float_type if trace else float32


def common_type(*operands: object) -> DType:
    """Return the promoted type of scalars. Python's numbers adapt to the others."""
    result = bool_
    weak: list[float | DynamicNumber] = []
    for operand in operands:
        if isinstance(operand, DynamicNumber) and operand._is_weak_float:
            weak.append(operand)
        elif isinstance(operand, DynamicNumber | np.generic):
            result = promote(result, as_dtype(operand.dtype))
        elif isinstance(operand, int | float):
            weak.append(operand)
        else:
            raise TraceError(
                f"a number is needed here, not a {type(operand).__name__}", NOT_A_NUMBER
            )
    for number in weak:
        if isinstance(number, DynamicNumber):
            result = promote(result, float32) if result.is_float else float_type()
        elif isinstance(number, float):
            result = result if result.is_float else float_type()
        elif not isinstance(number, bool) and not result.is_float:
            result = index_type() if result is bool_ else result
            if result.kind == "int" and not result.min <= number <= result.max:
                result = int32 if result.bits < 32 and int32.min <= number <= int32.max else int64
    return result


def operand_type(name: str, operands: tuple[ScalarLike, ...]) -> DType:
    """Return the type to which the operator `name` converts its operands."""
    dtype = common_type(*operands)
    if dtype.is_float and name in (*BITWISE, "shl", "shr"):
        raise TraceError(f"bitwise operators take integers, not {dtype}")
    reciprocal = name == "pow" and isinstance(operands[1], int) and operands[1] < 0
    if (name == "truediv" or reciprocal) and not dtype.is_float:
        return float_type()
    if dtype is bool_ and name not in BITWISE:
        return int32
    outside = any(isinstance(x, int) and not dtype.min <= x <= dtype.max for x in operands)
    if outside and name in COMPARISONS and dtype.kind == "uint" and dtype.bits < 64:
        return int64  # as in `x > -1`
    return dtype


def adapted(name: str, operand: ScalarLike, dtype: DType) -> ScalarLike:
    """Return a Python number as the operator `name` reads it beside a value of `dtype`."""
    if dtype.kind == "uint" and name in BITWISE and isinstance(operand, int) and operand < 0:
        return operand & int(dtype.max)  # as in `x & -4`
    is_compared = dtype.is_float and name in COMPARISONS
    if is_compared and isinstance(operand, int | float) and dtype.min <= operand <= dtype.max:
        return float(constant(operand, dtype).value)  # so that `float16(0.1) == 0.1`
    return operand
