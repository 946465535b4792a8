"""Shuffles and votes among the lanes of a warp."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cute_py.atoms import warp
from cute_py.dsl.combining import map_item
from cute_py.dsl.trace import kernel_trace
from cute_py.dsl.uniformity import note_uniform
from cute_py.dsl.values import Value, as_expr, as_index, condition, typed
from cute_py.errors import TraceError
from cute_py.hardware import WARP_SIZE
from cute_py.ir import Symbol
from cute_py.tensor import DType, Tensor, bool_, int32, uint32

WIDTHS = (1, 2, 4, 8, 16, 32)


def warp_shuffle(
    value: Any,
    lane: Any = None,
    *,
    up: Any = None,
    down: Any = None,
    xor: Any = None,
    width: int = WARP_SIZE,
) -> Any:
    """Return the `value` of another lane in this group of `width` lanes.

    That is number `lane` of the group, the one `up` places before or `down` places after, or the
    one whose number differs by `xor`. Where there is none before or after, a lane keeps its own.
    """
    kernel_trace("cute.warp_shuffle")
    choices = {"idx": lane, "up": up, "down": down, "bfly": xor}
    given = [(mode, operand) for mode, operand in choices.items() if operand is not None]
    if len(given) != 1:
        raise TraceError("a shuffle takes exactly one of `lane`, `up`, `down` and `xor`")
    check_width(width)
    ((mode, operand),) = given
    as_index(operand, "the lane or distance of a shuffle")
    if mode != "idx":  # the hardware would take it modulo 32
        limit = width if mode == "bfly" else WARP_SIZE
        inside = (operand >= 0) & (operand < limit)
        message = f"the distance of this shuffle is from 0 to {limit - 1}, not {{}}"
        if not isinstance(inside, Value) and not inside:
            raise TraceError(message.format(operand))
        kernel_trace().require(condition(inside), message, as_index(operand))

    def shuffle(scalar: Any) -> Value:
        result = shuffled(scalar, mode, operand, width)
        if mode == "idx" and isinstance(operand, int) and width >= kernel_trace().kernel.threads:
            note_uniform(result)
        return result

    return _each(shuffle, value)


def check_width(width: Any) -> None:
    """Refuse a number of lanes into which a warp does not split."""
    if type(width) is not int or width not in WIDTHS:
        raise TraceError(f"`width` is a Python int among {WIDTHS}, not {width!r}")


def shuffled(value: Any, mode: str, lane: Any, width: int = WARP_SIZE) -> Value:
    """Return one scalar, shuffled in a `mode` of PTX."""
    source = as_expr(value)
    result = Symbol("shuffled", source.dtype)
    instruction = warp.shuffle(mode, source.dtype, width)
    kernel_trace().call(instruction, result=result, value=source, lane=as_expr(lane, int32))
    return typed(result)


def warp_any(value: Any) -> Any:
    """Return whether `value` is true in some lane of the warp."""
    return _vote("any", bool_, value)


def warp_all(value: Any) -> Any:
    """Return whether `value` is true in every lane of the warp."""
    return _vote("all", bool_, value)


def warp_ballot(value: Any) -> Any:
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


def _vote(mode: str, dtype: DType, value: Any) -> Any:
    trace = kernel_trace(f"cute.warp_{mode}")

    def vote(scalar: Any) -> Value:
        result = Symbol(mode, dtype)
        trace.call(warp.vote(mode), result=result, value=condition(typed(as_expr(scalar))))
        if trace.kernel.threads <= WARP_SIZE:
            note_uniform(typed(result))
        return typed(result)

    return _each(vote, value)


def _each(function: Callable[[Any], Value], value: Any) -> Any:
    """Apply `function` to a scalar, or to every scalar of a tensor or a tuple."""
    return map_item(
        lambda x: x._operate(function, x) if isinstance(x, Tensor) else function(x), value
    )
