"""`relayout`: a copy between layouts with nested modes, cut into plain strided copies."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import cute_py as cute
from cute_py.ops import checks
from cute_py.ops.copies.transpose import as_bits, copy_strided
from cute_py.ops.modes import merged, modes_of, offset_view, shape_of
from cute_py.ops.pointwise import apply

IndexBox = tuple[int, list[tuple[int, int]]]
"""The indices `start + sum(i * step)` of one mode: its start, and each (count, step)."""


@cute.jit
def relayout(x: cute.ArrayLike, layout: cute.Layout, *, out: cute.ArrayLike | None = None) -> Any:
    """Return memory in which `x[i, j, ...]` lies at `layout(i, j, ...)`, and all else is zero.

    It is a row-major array with an axis for each leaf of the layout, the largest stride first.
    `cute.make_tensor(result, layout)` has the indices of `x`, and can itself be an `x`.

    >>> import numpy as np, cute_py as cute
    >>> relayout(np.array([[1, 2], [3, 4], [5, 6]]), cute.Layout(((2, 2), 2), ((1, 4), 2))).tolist()
    [[[1, 3], [2, 4]], [[5, 0], [6, 0]]]
    """
    if not isinstance(x, cute.Tensor) or not isinstance(x.layout, cute.Layout):
        x = checks.checked_array("relayout", "x", x)
    layout = _checked_layout(cute.static(layout), x)
    shape = _common_shape(x, layout)
    memory = _memory_shape(layout)
    out = checks.result_array("relayout", out, memory, x=x)
    if math.prod(memory) == 0:
        return out
    if [mode[1] for mode in merged(modes_of(out)[::-1])] not in ([], [1]):
        raise cute.LaunchError(f"`out` must be contiguous, but it is {cute.static(out.layout)}")
    target = cute.make_tensor(out, layout)
    _zero_padding(target, shape, out)
    if math.prod(shape) > 0:
        _copy_nested(x, target, shape)
    return out


def _checked_layout(layout: object, x: cute.Tensor) -> cute.Layout:
    if not isinstance(layout, cute.Layout):
        raise cute.LaunchError(
            f"relayout takes a cute.Layout of shapes and strides, not {layout!r}",
            "For NHWC, that is `cute.Layout((n, c, h, w), (h * w * c, 1, w * c, c))`.",
        )
    if len(layout) != x.ndim:
        raise cute.LaunchError(f"`x` has {x.ndim} modes, but the layout {layout} has {len(layout)}")
    if any(not isinstance(stride, int) or stride < 0 for _, stride in _leaves(layout)):
        raise cute.LaunchError(f"relayout takes strides that are 0 or more, unlike {layout}")
    if cute.size(layout) > 0 and not cute.analysis.is_injective(layout):
        raise cute.LaunchError(
            f"the layout {layout} is not injective: it gives several elements one place"
        )
    return layout


def _modes(tensor: cute.Tensor) -> list[cute.Layout]:
    return [cute.Layout(shape, stride) for shape, stride in modes_of(tensor)]


def _leaves(layout: cute.Layout) -> list[tuple[int, int]]:
    return [(leaf.shape, leaf.stride) for leaf in cute.flatten(layout)]


def _common_shape(x: cute.Tensor, layout: cute.Layout) -> tuple[int, ...]:
    """Return the extents to copy. Only padding, the end of a last block, may be dropped."""
    shape = []
    for i, (given, wanted) in enumerate(zip(_modes(x), layout, strict=True)):
        extents = cute.static(tuple(extent for extent, _ in _leaves(given)))
        if cute.size(wanted) <= math.prod(extents) - max(math.prod(extents[:-1]), 1):
            raise cute.LaunchError(
                f"mode {i} of `x` has {math.prod(extents)} elements, but that of the layout "
                f"{layout} has room for {cute.size(wanted)}"
            )
        shape.append(min(math.prod(extents), cute.size(wanted)))
    return tuple(shape)


def _memory_shape(layout: cute.Layout) -> tuple[int, ...]:
    """Return the row-major shape whose axes are the leaves, each with the gap that follows it."""
    leaves = _leaves(layout)
    if cute.size(layout) <= 1:
        return tuple(extent for extent, _ in leaves)
    reach = max(extent * stride for extent, stride in leaves if extent > 1)

    def sort_key(i: int) -> tuple[int, bool]:
        extent, stride = leaves[i]
        if stride == 0:  # Its extent is 1, and it stays beside its neighbours.
            later = [n * step for n, step in leaves[i + 1 :] if n > 1]
            earlier = [step for n, step in leaves[:i] if n > 1]
            if not earlier:
                return -reach, True
            stride = later[0] if later else earlier[-1]
        return -stride, extent == 1

    shape = []
    above = reach
    for extent, stride in (leaves[i] for i in sorted(range(len(leaves)), key=sort_key)):
        if extent == 1:
            shape.append(1)
        elif above % stride or above < extent * stride:
            return (cute.cosize(layout),)  # the leaves interleave
        else:
            shape.append(above // stride)
            above = stride
    return (*shape, above) if above > 1 else tuple(shape)


def _leaf_steps(*modes: cute.Layout) -> list[int]:
    """Return the indices at which a leaf of any of the modes first moves."""
    extents = [cute.static(tuple(n for n, _ in _leaves(mode)[:-1])) for mode in modes]
    return sorted({math.prod(own[:i]) for own in extents for i in range(len(own) + 1)})


def _boxes(start: int, stop: int, steps: Sequence[int]) -> Iterator[IndexBox]:
    """Cut a range of indices into boxes. Each of `steps` divides the next."""
    while start < stop:
        level = max(i for i, step in enumerate(steps) if start % step == 0 and start + step <= stop)
        end = min([stop, *(cute.round_up(start + 1, step) for step in steps[level + 1 :])])
        count = (end - start) // steps[level]
        whole = [(above // step, step) for step, above in itertools.pairwise(steps[: level + 1])]
        yield start, [*whole, (count, steps[level])]
        start += count * steps[level]


def _view_of(tensor: cute.Tensor, boxes: Sequence[IndexBox]) -> cute.Tensor:
    """Return the plain tensor of one box of each mode."""
    offset = 0
    modes = [(1, 0)]
    for mode, (start, digits) in zip(_modes(tensor), boxes, strict=True):
        offset += mode(start)
        modes += [(count, mode(step)) for count, step in digits if count > 1]
    return offset_view(tensor, offset, cute.Layout(*zip(*modes, strict=True)))


def _copy_nested(source: cute.Tensor, target: cute.Tensor, shape: tuple[int, ...]) -> None:
    steps = [_leaf_steps(*modes) for modes in zip(_modes(source), _modes(target), strict=True)]
    if any(above % step for own in steps for step, above in itertools.pairwise(own)):
        plain = cute.empty(shape, like=source)  # blocks of 3 and of 8 have no common boxes
        _copy_nested(source, plain, shape)
        _copy_nested(plain, target, shape)
        return
    for boxes in itertools.product(*map(_boxes, itertools.repeat(0), shape, steps)):
        copy_strided(_view_of(source, boxes), _view_of(target, boxes))


def _zero_padding(target: cute.Tensor, shape: tuple[int, ...], memory: cute.Tensor) -> None:
    if cute.size(memory) > cute.size(target):
        apply(lambda: 0, [], as_bits(memory))
        return
    steps = [_leaf_steps(mode) for mode in _modes(target)]
    for padded in range(len(shape)):
        starts = [extent if i == padded else 0 for i, extent in enumerate(shape)]
        for boxes in itertools.product(*map(_boxes, starts, cute.static(shape_of(target)), steps)):
            apply(lambda: 0, [], as_bits(_view_of(target, boxes)))
