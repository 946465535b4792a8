"""What is known of tiles of indices, so that `gather` and `scatter` can move vectors."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import cute_py as cute


class Contiguity(NamedTuple):
    """Integers that count up by one along `axis`, from a multiple of `multiple`."""

    axis: int
    multiple: int


def _is_known_multiple(number: Any, factor: int) -> bool:
    """Return whether an integer is a multiple of `factor` whenever the kernel runs."""
    if isinstance(number, cute.Arithmetic):
        return bool((number + 0).known_multiple_of(factor))  # the sum makes a bool an integer
    return bool(number % factor == 0)


def after(
    function: Any, contiguity: Contiguity, operands: tuple[Any, ...], position: int
) -> Contiguity | None:
    """Return what is left of one operand's contiguity, if the others are integers."""
    if function is not operator.add and (function is not operator.sub or position):
        return None
    multiple = contiguity.multiple
    while multiple > 1 and not _is_known_multiple(operands[1 - position], multiple):
        multiple //= 2
    return Contiguity(contiguity.axis, multiple)
