"""A layout as a flat list of (extent, stride) pairs, the form in which the algebra works."""

from collections.abc import Iterable
from itertools import combinations
from operator import itemgetter
from typing import Any, TypeVar

from cute_py.arithmetic import DynamicInt, Int
from cute_py.errors import LayoutError
from cute_py.layout.basis import is_vector
from cute_py.layout.integers.queries import (
    if_multiple,
    if_not_negative,
    is_static,
    is_zero,
    known_at_most,
    known_equal,
    known_multiple,
    known_sign,
    require_nonzero,
    times,
)
from cute_py.layout.layout import Layout, unchecked_layout
from cute_py.layout.tuples import unflatten

Mode = tuple[Int, Int]
"""An extent and a stride."""
M = TypeVar("M", bound=tuple[Int, ...])

_stride_of = itemgetter(1)


def flat_modes(layout: Layout) -> list[Mode]:
    """Return the leaves of `layout` from left to right."""
    if type(layout.shape) is not tuple:
        return [(layout.shape, layout.stride)]
    modes: list[Mode] = []
    _collect(layout.shape, layout.stride, modes)
    return modes


def _collect(shape: Any, stride: Any, modes: list[Mode]) -> None:
    for position, extent in enumerate(shape):
        if type(extent) is tuple:
            _collect(extent, stride[position], modes)
        else:
            modes.append((extent, stride[position]))


def transpose(pairs: Iterable[tuple[object, object]]) -> tuple[Any, ...]:
    """Return a tuple of the first entries and one of the second, such as a shape and a stride."""
    return tuple(zip(*pairs)) or ((), ())  # noqa: B905 (a keyword doubles the cost of this zip)


def merge(modes: list[Mode], *, keep_last: bool = False) -> list[Mode]:
    """Drop the modes of size 1, and join each mode to the one before if it continues it.

    With `keep_last` a last mode of size 1 stays, since indices past the end run along it.
    """
    merged: list[Mode] = []
    before: Int = 1
    step: Int = 0
    remaining = len(modes)
    for mode in modes:
        extent, stride = mode
        remaining -= 1
        if type(extent) is int and extent == 1 and (remaining or not keep_last):
            continue
        if not merged:
            continues = False
        elif type(before) is int and type(step) is int and type(stride) is int:
            continues = before * step == stride
        else:
            continues = known_equal(0 if is_zero(step) else times(step, before), stride)
        if continues:
            before = times(before, extent)
            merged[-1] = (before, step)
        else:
            before, step = mode
            merged.append(mode)
    return merged


def from_modes(modes: list[Mode]) -> Layout:
    """Return the flat layout of `modes`: `1:0` for none, and no tuple around a single one."""
    if len(modes) > 1:
        return unchecked_layout(*transpose(modes))
    extent, stride = modes[0] if modes else (1, 0)
    return unchecked_layout(extent, stride)


def with_strides(layout: Layout, strides: Iterable[object]) -> Layout:
    """Return the layout of the same shape that has these strides, one for each leaf."""
    return unchecked_layout(layout.shape, unflatten(strides, layout.shape))


def specialize_zero_strides(layout: Layout) -> Layout:
    """Return `layout` with no dynamic stride that is 0, for operations that treat those apart."""
    if is_static(layout.stride):
        return layout
    modes = flat_modes(layout)
    strides = (d._zero_or_nonzero(n) if isinstance(d, DynamicInt) else d for n, d in modes)
    return with_strides(layout, strides)


def filtered_modes(layout: Layout) -> list[Mode]:
    """Return the merged modes that change the offset."""
    return merge_moving(flat_modes(layout))


def merge_moving(modes: list[Mode]) -> list[Mode]:
    """Return `merge` of the modes whose stride is not 0."""
    return merge([mode for mode in modes if type(mode[1]) is not int or mode[1]])


def with_positive_strides(layout: Layout) -> Layout:
    """Return `layout` flat, and with every stride that is known to be negative negated."""
    return from_modes([(n, -d if known_sign(d) == -1 else d) for n, d in flat_modes(layout)])


def is_empty(modes: list[Mode]) -> bool:
    """Return whether some extent is certainly 0."""
    for extent, _ in modes:  # noqa: SIM110 (every operation asks, and `any` costs thrice as much)
        if type(extent) is int and extent == 0:
            return True
    return False


def require_offsets(layout: Layout, modes: list[Mode], operation: str) -> None:
    """Refuse basis strides in an operation that has a meaning only for offsets."""
    for _, stride in modes:
        if type(stride) is not int and is_vector(stride):
            raise LayoutError(
                f"{operation} needs integer strides, but {layout} has the basis stride {stride}"
            )


def by_increasing_stride(layout: Layout, modes: list[M], operation: str) -> list[M]:
    """Sort tuples that start with an extent and a stride; refuse negative or unordered strides."""
    for mode in modes:
        if type(mode[1]) is not int or mode[1] < 0:
            return _by_known_order(layout, modes, operation)
    return sorted(modes, key=_stride_of)


def _by_known_order(layout: Layout, modes: list[M], operation: str) -> list[M]:
    require_offsets(layout, [(mode[0], mode[1]) for mode in modes], operation)
    for extent, stride, *_ in modes:
        if known_sign(stride) != 1:
            raise LayoutError(
                f"{operation} needs strides that are known not to be negative, "
                f"but {layout} has the mode {extent}:{stride}",
                if_not_negative(stride) if known_sign(stride) is None else "",
            )
        require_nonzero(stride, layout, operation)
    ordered = []
    left = list(modes)
    while left:
        least = next((i for i, a in enumerate(left) if all(_precedes(a, b) for b in left)), None)
        if least is None:
            pairs = list(combinations(left, 2))
            unordered = [(a, b) for a, b in pairs if not (_precedes(a, b) or _precedes(b, a))]
            lower, upper = sorted(
                (unordered or pairs)[0], key=lambda mode: type(mode[1]) is not int
            )
            raise LayoutError(
                f"{operation} needs the order of the strides of {layout}, which is not known",
                if_multiple(upper[1], times(lower[1], lower[0])),
            )
        ordered.append(left.pop(least))
    return ordered


def _precedes(a: M, b: M) -> bool:
    return known_multiple(b[1], a[1]) or known_at_most(a[1], b[1])
