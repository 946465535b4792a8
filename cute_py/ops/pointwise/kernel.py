"""The kernel that writes a function of each element of some tensors.

It is not tile-level, since a tile cannot run on from one row into the next, and its padding would
reach the function.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import cute_py as cute
from cute_py.hardware import VECTOR_BYTES
from cute_py.ops.modes import Mode, fastest_first, known_multiple, merged, modes_of, offset_view

_THREADS, _MOST_VECTORS = 256, 8


def common_modes(*tensors: cute.Tensor) -> list[Mode]:
    """Return as few modes as will do for tensors of one shape, in the first one's memory order."""
    modes = modes_of(*tensors)
    order = cute.static(fastest_first, tuple(mode[1] for mode in modes))
    return merged([modes[i] for i in order]) or [(1, *[0] * len(tensors))]


def apply(function: Callable[..., Any], operands: Sequence[Any], out: cute.Tensor) -> None:
    """Launch `out = function(*operands)`. Each is a number or a tensor with the shape of `out`."""
    tensors = [out, *(x for x in operands if isinstance(x, cute.Tensor))]
    (length, *steps), *outer = common_modes(*tensors)
    widest = max(x.dtype.bytes for x in tensors)
    width = VECTOR_BYTES // widest if steps[0] == 1 and out.alignment >= VECTOR_BYTES else 1
    while outer and length % width != 0:  # only a single run can have a tail
        width //= 2
    count, bodies, tails = length // width, [], []
    for i, (tensor, step) in enumerate(zip(tensors, steps, strict=True)):
        step = 1 if step == 1 else 0 if step == 0 else step
        strides = [known_multiple(mode[1 + i], width) for mode in outer]
        shape = (width, (count, *(mode[0] for mode in outer)))
        bodies.append(
            cute.make_tensor(tensor, cute.Layout(shape, (step, (step * width, *strides))))
        )
        if width > 1 and not outer and length % width != 0:
            tail = cute.Layout((1, length % width), (0, step))
            tails.append(offset_view(tensor, count * width * step, tail))

    def with_numbers(views: list[cute.Tensor]) -> tuple[Any, ...]:
        remaining = iter(views)
        return tuple(next(remaining) if isinstance(x, cute.Tensor) else x for x in (out, *operands))

    vectors = min(VECTOR_BYTES // (width * widest), _MOST_VECTORS)  # for each thread
    blocks = cute.math.maximum(cute.ceil_div(cute.size(bodies[0], 1), _THREADS * vectors), 1)
    parts = with_numbers(bodies) if count > 0 else (), with_numbers(tails) if tails else ()
    map_kernel.launch(function, *parts, vectors, grid=blocks, block=_THREADS, overlap=True)


@cute.kernel
def map_kernel(
    function: Callable[..., Any],
    body: tuple[Any, ...],
    tail: tuple[Any, ...],
    vectors: cute.Constexpr[int],
) -> None:
    """`body` and `tail` hold the result and then the operands, as (element, vector)."""
    block, thread, threads = cute.block_idx().x, cute.thread_idx().x, cute.block_dim().x
    if body:
        _map_vectors(
            function, body, [(block * vectors + i) * threads + thread for i in range(vectors)]
        )
    if tail and block == 0:
        _map_vectors(function, tail, [thread])


@cute.jit
def _map_vectors(function: Callable[..., Any], tensors: tuple[Any, ...], indices: Any) -> None:
    out, *operands = tensors
    width, count = cute.size(out, 0), cute.size(out, 1)
    # All loads start before the first result is needed.
    loaded = [[_elements(x, index, index < count, width) for x in operands] for index in indices]
    for index, elements in zip(indices, loaded, strict=True):
        if index < count:  # the function only sees real elements, since it may divide or assert
            results = cute.make_rmem_tensor(width, out.dtype)
            for i in range(width):
                results[i] = function(*[own[i] for own in elements])
            out[None, index].store(results)


def _elements(operand: Any, index: Any, is_inside: Any, width: int) -> Any:
    if not isinstance(operand, cute.Tensor):
        return [operand] * width
    vector, step = operand[None, index], operand.layout.stride[0]
    if isinstance(step, int) and step == 0:
        return [cute.make_tensor(vector, cute.Layout(1)).load(pred=is_inside)[0]] * width
    return vector.load(pred=is_inside)
