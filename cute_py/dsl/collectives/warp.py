"""Shuffles and votes among the lanes of a warp."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from cute_py.atoms import warp
from cute_py.dsl.assumptions import note_uniform
from cute_py.dsl.pytree import TUPLES
from cute_py.dsl.trace import kernel_trace
from cute_py.dsl.values import Value, as_expr, as_index, condition, typed
from cute_py.errors import TraceError
from cute_py.hardware import WARP_SIZE
from cute_py.ir import Symbol
from cute_py.layout import Int
from cute_py.tensor import DType, ScalarLike, Tensor, bool_, int32, uint32

WIDTHS = tuple(1 << bit for bit in range(WARP_SIZE.bit_length()))
Data = TypeVar("Data", bound=Tensor | ScalarLike | tuple[object, ...])
"""A scalar, a register tensor or a tuple of those. A collective gives back the same kind."""


def warp_shuffle(
    value: Data,
    lane: Int | None = None,
    *,
    up: Int | None = None,
    down: Int | None = None,
    xor: Int | None = None,
    width: int = WARP_SIZE,
) -> Data:
    """Return the `value` of another lane in this group of `width` lanes.

    That is number `lane` of the group, the one `up` places before or `down` places after, or the
    one whose number differs by `xor`. Where there is none before or after, a lane keeps its own.
    """
    trace = kernel_trace("cute.warp_shuffle")
    choices = {"idx": lane, "up": up, "down": down, "bfly": xor}
    given = [(mode, operand) for mode, operand in choices.items() if operand is not None]
    if len(given) != 1:
        raise TraceError("a shuffle takes exactly one of `lane`, `up`, `down` and `xor`")
    check_width(width)
    ((mode, operand),) = given
    source = as_index(operand, "the lane or distance of a shuffle")
    if mode != "idx":  # the hardware would take it modulo 32
        limit = width if mode == "bfly" else WARP_SIZE
        inside = (operand >= 0) & (operand < limit)
        message = f"the distance of this shuffle is from 0 to {limit - 1}, not {{}}"
        if not isinstance(inside, Value) and not inside:
            raise TraceError(message.format(operand))
        trace.require(condition(inside), message, source)

    def shuffle(scalar: ScalarLike) -> Value:
        result = shuffled(scalar, mode, operand, width)
        if mode == "idx" and isinstance(operand, int) and width >= trace.kernel.threads:
            note_uniform(result)
        return result

    return _each(shuffle, value)


def check_width(width: object) -> None:
    if type(width) is not int or width not in WIDTHS:
        raise TraceError(f"`width` is a Python int among {WIDTHS}, not {width!r}")


def shuffled(value: ScalarLike, mode: str, lane: Int, width: int = WARP_SIZE) -> Value:
    """Return one scalar, shuffled in a `mode` of PTX."""
    source = as_expr(value)
    result = Symbol("shuffled", source.dtype)
    instruction = warp.shuffle(mode, source.dtype, width)
    kernel_trace().call(instruction, result=result, value=source, lane=as_expr(lane, int32))
    return typed(result)


def warp_any(value: Data) -> Data:
    """Return whether `value` is true in some lane of the warp."""
    return _vote("any", bool_, value)


def warp_all(value: Data) -> Data:
    """Return whether `value` is true in every lane of the warp."""
    return _vote("all", bool_, value)


def warp_ballot(value: Data) -> Data:
    """Return a uint32 whose bit i says whether `value` is true in lane i.

    >>> import numpy as np, cute_py as cute
    >>> @cute.kernel
    ... def vote(x):
    ...     is_low = cute.lane_idx() < 3
    ...     results = cute.warp_ballot(is_low), cute.warp_any(is_low), cute.warp_all(is_low)
    ...     if cute.elect_one():
    ...         x[0], x[1], x[2] = results
    >>> vote.launch(x := np.zeros(3, np.uint32), grid=1, block=32)
    >>> x.tolist()
    [7, 1, 0]
    """
    return _vote("ballot", uint32, value)


def _vote(mode: str, dtype: DType, value: Data) -> Data:
    trace = kernel_trace(f"cute.warp_{mode}")

    def vote(scalar: ScalarLike) -> Value:
        result = Symbol(mode, dtype)
        trace.call(warp.vote(mode), result=result, value=condition(typed(as_expr(scalar))))
        if trace.kernel.threads <= WARP_SIZE:
            note_uniform(typed(result))
        return typed(result)

    return _each(vote, value)


def _each(function: Callable[[ScalarLike], Value], value: Data) -> Data:
    result: Data = TUPLES.map_leaves(
        value, lambda x: x._operate(function, x) if isinstance(x, Tensor) else function(x)
    )
    return result
