"""The kernel that writes a function of each element of some tensors.

It is not tile-level, since a tile cannot run on from one row into the next, and its padding would
reach the function.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import cute_py as cute
from cute_py.hardware import VECTOR_BITS, VECTOR_BYTES
from cute_py.ops.modes import Mode, assume_multiple, fastest_first, merged, modes_of, offset_view

ArrayOrScalar = cute.Tensor | cute.Scalar
ScalarFunction = Callable[..., cute.Scalar]

_THREADS = 256
_MAX_VECTORS = 8  # of a thread


def common_modes(*tensors: cute.Tensor) -> list[Mode]:
    """Return the fewest modes for tensors of one shape, in the first one's memory order."""
    modes = modes_of(*tensors)
    order = cute.static(fastest_first, tuple(mode[1] for mode in modes))
    return merged([modes[i] for i in order]) or [(1, *[0] * len(tensors))]


def apply(function: ScalarFunction, operands: Sequence[ArrayOrScalar], out: cute.Tensor) -> None:
    """Launch `out = function(*operands)`. Each is a number or a tensor with the shape of `out`."""
    tensors = [out, *(x for x in operands if isinstance(x, cute.Tensor))]
    (length, *steps), *outer = common_modes(*tensors)
    widest = max(x.dtype.bits for x in tensors)
    width = VECTOR_BITS // widest if steps[0] == 1 and out.alignment >= VECTOR_BYTES else 1
    while outer and length % width != 0:  # only a tensor of one mode has its tail peeled
        width //= 2
    count = length // width
    bodies, tails = [], []
    for i, (tensor, step) in enumerate(zip(tensors, steps, strict=True)):
        if step == 1 or step == 0:  # As Python ints, these give vectors and broadcasts.
            step = 1 if step == 1 else 0
        strides = [assume_multiple(mode[1 + i], width) for mode in outer]
        shape = (width, (count, *(mode[0] for mode in outer)))
        layout = cute.Layout(shape, (step, (step * width, *strides)))
        bodies.append(cute.make_tensor(tensor, layout))
        if width > 1 and not outer and length % width != 0:
            layout = cute.Layout((1, length % width), (0, step))
            tails.append(offset_view(tensor, count * width * step, layout))

    def with_numbers(views: list[cute.Tensor]) -> tuple[ArrayOrScalar, ...]:
        remaining = iter(views)
        return tuple(next(remaining) if isinstance(x, cute.Tensor) else x for x in (out, *operands))

    vectors = min(VECTOR_BITS // (width * widest), _MAX_VECTORS)
    blocks = cute.math.maximum(cute.ceil_div(cute.size(bodies[0], 1), _THREADS * vectors), 1)
    body = with_numbers(bodies) if count > 0 else ()
    tail = with_numbers(tails) if tails else ()
    map_kernel.launch(function, body, tail, vectors, grid=blocks, block=_THREADS, overlap=True)


@cute.kernel
def map_kernel(
    function: ScalarFunction,
    body: tuple[ArrayOrScalar, ...],
    tail: tuple[ArrayOrScalar, ...],
    vectors: cute.Constexpr[int],
) -> None:
    """`body` and `tail` hold the result and then the operands, as (element, vector)."""
    block = cute.block_idx().x
    thread = cute.thread_idx().x
    if body:
        indices = [(block * vectors + i) * _THREADS + thread for i in range(vectors)]
        _map_vectors(function, body, indices)
    if tail and block == 0:
        _map_vectors(function, tail, [thread])


@cute.jit
def _map_vectors(
    function: ScalarFunction, tensors: tuple[ArrayOrScalar, ...], indices: list[cute.Int]
) -> None:
    out, *operands = tensors
    assert isinstance(out, cute.Tensor)
    width, count = cute.product_each(out.shape)
    # All loads start before the first result is needed.
    loaded = [[_elements(x, index, index < count, width) for x in operands] for index in indices]
    for index, elements in zip(indices, loaded, strict=True):
        if index < count:  # the function only sees real elements, since it may divide or assert
            results = cute.make_rmem_tensor(width, out.dtype)
            for i in range(width):
                results[i] = function(*[own[i] for own in elements])
            out[None, index].store(results)


def _elements(
    operand: ArrayOrScalar, index: cute.Int, is_inside: cute.Bool, width: int
) -> cute.Tensor | list[cute.Scalar]:
    if not isinstance(operand, cute.Tensor):
        return [operand] * width
    vector = operand[None, index]
    step = operand.layout.stride[0]
    if isinstance(step, int) and step == 0:
        return [cute.make_tensor(vector, cute.Layout(1)).load(pred=is_inside)[0]] * width
    return vector.load(pred=is_inside)
