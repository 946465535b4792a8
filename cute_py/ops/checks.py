"""How all ready kernels check their arguments. `operation` is the name that errors give."""

import itertools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeGuard, TypeVar

import cute_py as cute
from cute_py.ops.modes import Ints, modes_of, shape_of

T = TypeVar("T")
R = TypeVar("R")

FLOATS = (cute.float16, cute.bfloat16, cute.float32, cute.float64)


def check_on_host(operation: str) -> None:
    """Refuse a call from inside a kernel, as from an epilogue."""
    if cute.in_kernel():
        raise cute.TraceError(
            f"cute.ops.{operation} launches a kernel on whole arrays, so it cannot be used inside "
            "a kernel, an `epilogue` or the function of `elementwise`",
            f"Use `cute.math.{operation}`, which takes numbers."
            if operation in cute.math.__all__
            else "Use operators and cute.math there, or call it on the result afterwards.",
        )


class _Traced(BaseException):
    """Ends a trace with a result, before it becomes a launch."""


def traced_result(function: Callable[[T], R], argument: T) -> R:
    """On the host, return what `function` returns when it is traced in a kernel that never runs."""
    held = [function]

    def infer_type(argument: T) -> None:
        raise _Traced(held[0](argument))

    try:
        cute.kernel(infer_type).launch(argument, grid=1, block=1)
    except _Traced as traced:
        result: R = traced.args[0]
        return result
    finally:  # The kernel is cyclic garbage, and must not keep a user's model until a collection.
        held.clear()
    raise AssertionError("the trace always ends with the result")


def check_cp_async(operation: str, array: cute.Tensor) -> None:
    target = cute.target_of(array)
    if not target.has("cp_async"):
        raise cute.LaunchError(f"{operation} needs sm_80 or later, but the target is {target.arch}")


def is_number(value: object) -> TypeGuard[cute.Scalar]:
    """Return whether `value` is a scalar, of Python, NumPy or a trace."""
    is_typed = hasattr(value, "dtype") and not isinstance(value, cute.Tensor)
    return is_typed or isinstance(value, int | float)


def shown_shape(tensor: cute.Tensor) -> str:
    """Return this call's extents, for a refusal."""
    return str(cute.static(shape_of(tensor)))


def checked_array(
    operation: str, name: str, array: object, dtypes: Collection[cute.DType] | None = None
) -> cute.Tensor:
    """Return a plain strided array, of one of `dtypes` if they are given, and refuse all else."""
    check_on_host(operation)
    if not isinstance(array, cute.Tensor):
        if hasattr(type(array), "__dlpack__"):
            raise cute.LaunchError(
                f"`{name}` of {operation} is an array that the host function was not given",
                "Pass it as an argument, or allocate it with cute.empty.",
            )
        given = cute.static(array)
        advice = ""
        if isinstance(given, tuple):
            advice = "Make it one, with `np.array(..., np.float32)` or `torch.tensor(...)`."
        elif isinstance(given, int | float) and operation in cute.math.__all__:
            advice = f"For a number, use `cute.math.{operation}`."
        raise cute.LaunchError(f"{operation} takes arrays, but `{name}` is {given!r}", advice)
    if not isinstance(array.layout, cute.Layout) or cute.depth(array) > 1:
        raise cute.LaunchError(f"{operation} takes plain strided arrays, but `{name}` is {array}")
    if array.bounds:
        raise cute.LaunchError(
            f"{operation} takes plain strided arrays, but `{name}` is a tile that may overhang",
            "Take a range, as in `x[lo:hi]`, or at a prompt a padded copy with `.load()`.",
        )
    if dtypes is not None and array.dtype not in dtypes:
        raise cute.LaunchError(
            f"{operation} takes {', '.join(map(str, dtypes))}, but `{name}` is {array.dtype}",
            "Convert it first.",
        )
    return array


def checked_dim(operation: str, name: str, dim: int, ndim: int) -> int:
    """Return the mode that `dim` names, which may count back from the end."""
    dim = cute.static(dim)
    count = max(ndim, 1)
    if isinstance(dim, bool) or not hasattr(dim, "__index__") or not -count <= dim < count:
        raise cute.LaunchError(
            f"{operation} of a {ndim}-d array takes `{name}` from {-count} to {count - 1}, "
            f"not {dim!r}"
        )
    return operator.index(dim) % count


def broadcast_shape(what: str, shapes: Sequence[Ints]) -> tuple[cute.Int, ...]:
    """Return the shape that `shapes` broadcast to. `what` names them in the refusal."""
    result = []
    for extents in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        first, *others = [extent for extent in extents if extent != 1] or [1]
        if any(extent != first for extent in others):
            listed = ", ".join(str(cute.static(shape)) for shape in shapes)
            raise cute.LaunchError(f"the {what} {listed} do not broadcast")
        result.append(first)
    return tuple(result[::-1])


def result_array(
    operation: str, out: object, shape: Ints, in_place: str = "", **inputs: object
) -> cute.Tensor:
    """Return `out`, checked, or else a new row-major array with the type of the first input."""
    like = cute.from_dlpack(next(iter(inputs.values())))
    if out is None:
        return cute.from_dlpack(cute.empty(shape, like=like))
    out = checked_out(operation, out, shape, like.dtype)
    check_writable(out, inputs, [in_place])
    return out


def checked_out(
    operation: str, out: object, shape: Ints, dtype: cute.DType | None = None, name: str = "out"
) -> cute.Tensor:
    """Return `out`, if it has this shape and can hold a `dtype` that is given."""
    out = checked_array(operation, name, out)
    if shape_of(out) != tuple(shape):
        raise cute.LaunchError(
            f"the result of {operation} has the shape {cute.static(tuple(shape))}, but "
            f"`{name}` has {shown_shape(out)}"
        )
    if dtype is not None and not holds(out.dtype, dtype):
        raise cute.LaunchError(
            f"the result of {operation} is {dtype}, but `out` is {out.dtype}",
            f"Pass an `out` of {dtype} or a wider type, and convert the result afterwards.",
        )
    return out


def holds(wide: cute.DType, dtype: cute.DType) -> bool:
    """Return whether `wide` has all the values of a result of `dtype`."""
    if wide.is_integer and dtype.is_integer:
        return bool(wide.min <= dtype.min and dtype.max <= wide.max)
    return wide is dtype or (wide.is_float and wide.bits > dtype.bits)


def check_writable(
    out: cute.Tensor,
    inputs: Mapping[str, object],
    in_place: Collection[str] = (),
    name: str = "out",
) -> None:
    """Refuse an `out` that overlaps itself or an input. It may be exactly one named `in_place`."""
    for other, array in inputs.items():
        if isinstance(array, cute.Tensor) and cute.shares_memory(out, array):
            if other not in in_place:
                raise cute.LaunchError(f"`{name}` overlaps `{other}`", "Pass an array of its own.")
            if not _is_same_view(out, array):
                raise cute.LaunchError(
                    f"`{name}` overlaps `{other}`, but not element for element",
                    f"Pass `{other}` itself, or an array of its own.",
                )
    if not _is_in_order(out) and cute.static(_may_repeat, out.layout):
        raise cute.LaunchError(
            f"the rows or columns of `{name}`, {cute.static(out.layout)}, overlap each other"
        )


def _is_in_order(out: cute.Tensor) -> bool:
    """Return whether each stride passes the later modes. A new size is far quicker to test so."""
    reach: cute.Int = 0
    is_ordered: cute.Bool = True
    for extent, stride in reversed(modes_of(out)):
        is_ordered &= (stride > reach) | (extent == 1)
        reach += stride * (extent - 1)
    return bool(is_ordered)


def _may_repeat(layout: cute.Layout) -> bool:
    """Return whether a stride is within the smaller ones' reach. `is_injective` is far slower."""
    reach = 0
    for step, extent in sorted((abs(mode.stride), mode.shape) for mode in layout):
        if extent > 1 and step <= reach:
            return bool(cute.size(layout))
        reach += step * (extent - 1)
    return False


def _is_same_view(a: cute.Tensor, b: cute.Tensor) -> bool:
    ours, theirs = ([mode for mode in modes_of(x) if mode[0] != 1] for x in (a, b))
    extents = zip(shape_of(a)[::-1], shape_of(b)[::-1], strict=False)
    is_alike = a.dtype.bits == b.dtype.bits and ours == theirs and all(x == y for x, y in extents)
    return is_alike and cute.shares_memory(*(cute.make_tensor(x, cute.Layout(1)) for x in (a, b)))
