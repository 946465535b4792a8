"""Plain strided tensors, taken apart into modes and viewed through others."""

from __future__ import annotations

import math
from collections.abc import Sequence

import cute_py as cute

Mode = tuple[cute.Int, ...]
"""An extent, and then its stride in each of some tensors."""
UNIT: Mode = (1, 0)


def modes_of(*tensors: cute.Tensor) -> list[Mode]:
    """Return the modes of plain tensors of one shape."""
    strides = ([mode.stride for mode in tensor.layout] for tensor in tensors)
    return list(zip([mode.shape for mode in tensors[0].layout], *strides, strict=True))


def with_modes(tensor: cute.Tensor, *modes: tuple[cute.IntTuple, ...]) -> cute.Tensor:
    """Return a view of `tensor` with these (extent, stride) pairs, which may be nested."""
    return cute.make_tensor(tensor, cute.Layout(*zip(*modes, strict=True)))


def shape_of(tensor: cute.Tensor) -> tuple[cute.Int, ...]:
    """Return one extent for each mode."""
    return tuple(cute.size(mode) for mode in tensor.layout)


def merged(modes: Sequence[Mode]) -> list[Mode]:
    """Drop the modes of extent 1, and join those that continue the one before in every tensor.

    >>> merged([(4, 1, 2), (1, 0, 0), (3, 4, 8), (5, 12, 0)])
    [(12, 1, 2), (5, 12, 0)]
    """
    result: list[Mode] = []
    for extent, *strides in modes:
        if extent == 1:
            continue
        if result and all(
            x == y * result[-1][0] for x, y in zip(strides, result[-1][1:], strict=True)
        ):
            result[-1] = (result[-1][0] * extent, *result[-1][1:])
        else:
            result.append((extent, *strides))
    return result


def fastest_first(strides: Sequence[int]) -> tuple[int, ...]:
    """Return the numbers of the modes by stride. Those that stand still come last."""
    return tuple(sorted(range(len(strides)), key=lambda i: (abs(strides[i]) or math.inf, -i)))


def offset_view(tensor: cute.Tensor, offset: cute.Int, layout: cute.Layout) -> cute.Tensor:
    """Return the memory from `offset` elements past the tensor's origin on, through `layout`."""
    both = cute.make_tensor(tensor, cute.make_layout(layout, cute.Layout(2, offset)))
    modes = (None,) * len(layout) if isinstance(layout.shape, tuple) else None
    return both[modes, 1]


def assume_multiple(number: cute.Int, width: int) -> cute.Int:
    """Return `number`. If it is a multiple of `width`, kernels will know."""
    return cute.assume(number, divisible_by=width) if number % width == 0 else number
