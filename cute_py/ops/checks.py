"""How all ready kernels check their arguments. `operation` is the name that errors give."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeVar

import cute_py as cute
from cute_py.ops.modes import modes_of, shape_of

FLOATS = (cute.float16, cute.bfloat16, cute.float32, cute.float64)
Function = TypeVar("Function", bound=Callable[..., object])


def check_on_host(operation: str) -> None:
    """Refuse a call from inside a kernel, as from an epilogue."""
    if not cute.in_kernel():
        return
    raise cute.TraceError(
        f"cute.ops.{operation} launches a kernel on whole arrays, so it cannot be used inside a "
        "kernel, an `epilogue` or the function of `elementwise`",
        f"Use `cute.math.{operation}`, which takes numbers."
        if operation in cute.math.__all__
        else "Use operators and cute.math there, or call it on the result afterwards.",
    )


def check_cp_async(operation: str, array: cute.Tensor) -> None:
    """Refuse a target that has no `cp.async`."""
    target = cute.target_of(array)
    if not target.has("cp_async"):
        raise cute.LaunchError(f"{operation} needs sm_80 or later, but the target is {target.arch}")


def check_epilogue(epilogue: object) -> None:
    """Refuse all but a function or None."""
    if epilogue is not None and not callable(epilogue):
        raise cute.LaunchError(f"`epilogue` is a function of one number, not {epilogue!r}")


def is_number(value: object) -> bool:
    """Return whether `value` is a scalar, of Python, NumPy or a trace."""
    is_typed = hasattr(value, "dtype") and not isinstance(value, cute.Tensor)
    return is_typed or isinstance(value, int | float)


def shown_shape(tensor: cute.Tensor) -> tuple[int, ...]:
    """Return this call's extents, for a refusal."""
    return cute.static(shape_of(tensor))


def check_array(
    operation: str, name: str, array: object, dtypes: Collection[cute.DType] | None = None
) -> None:
    """Refuse all but a plain strided array, of one of `dtypes` if they are given."""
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


def result_array(
    operation: str,
    out: cute.Tensor | None,
    shape: Sequence[cute.Int],
    dtype: cute.DType,
    inputs: Mapping[str, object],
    in_place: Collection[str] = (),
) -> cute.Tensor:
    """Return `out`, checked, or else a new row-major array like the first array in `inputs`."""
    if out is None:
        like = next(x for x in inputs.values() if isinstance(x, cute.Tensor))
        return cute.empty(tuple(shape), dtype, like=like)
    check_out(operation, out, shape, dtype)
    check_writable(out, inputs, in_place)
    return out


def check_out(
    operation: str, out: cute.Tensor, shape: Sequence[cute.Int], dtype: cute.DType | None
) -> None:
    """Refuse an `out` of another shape, or one that cannot hold a `dtype` that is given."""
    check_array(operation, "out", out)
    if shape_of(out) != tuple(shape):
        raise cute.LaunchError(
            f"the result of {operation} has the shape {cute.static(tuple(shape))}, but `out` has "
            f"{shown_shape(out)}"
        )
    if dtype is not None and not holds(out.dtype, dtype):
        raise cute.LaunchError(
            f"the result of {operation} is {dtype}, but `out` is {out.dtype}",
            f"Pass an `out` of {dtype} or a wider type, and convert the result afterwards.",
        )


def holds(wide: cute.DType, dtype: cute.DType) -> bool:
    """Return whether `wide` has all the values of a result of `dtype`.

    >>> [holds(x, cute.float16) for x in (cute.float16, cute.float32, cute.bfloat16, cute.int64)]
    [True, True, False, False]
    """
    if wide.is_integer and dtype.is_integer:
        return bool(wide.min <= dtype.min and dtype.max <= wide.max)
    return wide is dtype or (wide.is_float and wide.bits > dtype.bits)


def check_writable(
    out: cute.Tensor, inputs: Mapping[str, object], in_place: Collection[str] = ()
) -> None:
    """Refuse an `out` that overlaps itself or an input. It may be exactly one named `in_place`."""
    for name, array in inputs.items():
        if isinstance(array, cute.Tensor) and cute.shares_memory(out, array):
            if name not in in_place:
                raise cute.LaunchError(f"`out` overlaps `{name}`", "Pass an array of its own.")
            if not _is_same_view(out, array):
                raise cute.LaunchError(
                    f"`out` overlaps `{name}`, but not element for element",
                    f"Pass `{name}` itself, or an array of its own.",
                )
    if cute.static(_may_repeat, out.layout):
        raise cute.LaunchError(
            f"the rows or columns of `out`, {cute.static(out.layout)}, overlap each other"
        )


def _may_repeat(layout: cute.Layout) -> bool:
    """Return whether some stride is within the reach of the smaller ones."""
    reach = 0
    for step, extent in sorted((abs(mode.stride), mode.shape) for mode in layout):
        if extent > 1 and step <= reach:
            return bool(cute.size(layout))
        reach += step * (extent - 1)
    return False


def _is_same_view(a: cute.Tensor, b: cute.Tensor) -> bool:
    ours, theirs = ([mode for mode in modes_of(x) if mode[0] != 1] for x in (a, b))
    ranks = (shape_of(x)[::-1] for x in (a, b))
    if (
        a.dtype.bits != b.dtype.bits
        or ours != theirs
        or any(x != y for x, y in zip(*ranks, strict=False))
    ):
        return False
    return cute.shares_memory(*(cute.make_tensor(x, cute.Layout(1)) for x in (a, b)))


def known_as(name: str) -> Callable[[Function], Function]:
    """Give a private host function, for its errors, the name that its users call."""

    def rename(function: Function) -> Function:
        function.__name__ = name
        return function

    return rename
