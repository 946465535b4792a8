"""Plain strided tensors, taken apart into modes and viewed through others."""

import math
from collections.abc import Iterable, Sequence

import cute_py as cute

Mode = tuple[cute.Int, ...]
"""An extent, and then its stride in each of some tensors."""
UNIT: Mode = (1, 0)
Ints = Sequence[cute.Int]


def modes_of(*tensors: cute.Tensor) -> list[Mode]:
    """Return the modes of plain tensors of one shape."""
    strides = ([mode.stride for mode in tensor.layout] for tensor in tensors)
    return list(zip([mode.shape for mode in tensors[0].layout], *strides, strict=True))


def with_modes(tensor: cute.Tensor, *modes: tuple[cute.IntTuple, ...]) -> cute.Tensor:
    """Return a view of `tensor` with these (extent, stride) pairs, which may be nested."""
    return cute.make_tensor(tensor, cute.Layout([x[0] for x in modes], [x[1] for x in modes]))


def shape_of(tensor: cute.Tensor) -> tuple[cute.Int, ...]:
    """Return one extent for each mode."""
    return tuple(cute.size(mode) for mode in tensor.layout)


def broadcast_modes(modes: Sequence[Mode], shape: Ints) -> list[Mode]:
    """Return the modes of a tensor that is broadcast to `shape`."""
    strides = [0 if extent == 1 else stride for extent, stride in modes]
    return list(zip(shape, [*[0] * (len(shape) - len(modes)), *strides], strict=True))


def dense_strides(shape: Ints, order: Iterable[int], unit: int = 1) -> list[cute.Int]:
    """Return the strides of modes that lie in `order`. The first is padded to whole `unit`s."""
    strides: dict[int, cute.Int] = {}
    below: cute.Int = 1
    for mode in order:
        extent = shape[mode] if strides else cute.round_up(shape[mode], unit)
        strides[mode] = below
        below *= extent
    return [strides[mode] for mode in range(len(shape))]


def merged(modes: Sequence[Mode]) -> list[Mode]:
    """Drop the modes of extent 1, and join those that continue the one before in every tensor.

    >>> merged([(4, 1, 2), (1, 0, 0), (3, 4, 8), (5, 12, 0)])
    [(12, 1, 2), (5, 12, 0)]
    """
    result: list[Mode] = []
    for extent, *strides in modes:
        if extent == 1:
            continue
        last = result[-1] if result else None
        if last and all(x == y * last[0] for x, y in zip(strides, last[1:], strict=True)):
            result[-1] = (last[0] * extent, *last[1:])
        else:
            result.append((extent, *strides))
    return result


def common_modes(modes: Sequence[Mode], tensors: int) -> list[Mode]:
    """Return the fewest modes, at least one, of so many `tensors`, in the first's memory order."""
    order = cute.static(fastest_first, tuple(mode[1] for mode in modes))
    return merged([modes[i] for i in order]) or [(1, *[0] * tensors)]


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
