"""What is known of tiles of indices, so that `gather` and `scatter` can move vectors."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import NamedTuple

import cute_py as cute
from cute_py.layout import known_multiple


class Contiguity(NamedTuple):
    """Integers that count up by one along `axis`, from a multiple of `multiple`."""

    axis: int
    multiple: int


def after(
    function: object, contiguity: Contiguity, operands: Sequence[cute.Int], position: int
) -> Contiguity | None:
    """Return what is left of one operand's contiguity, if the others are integers."""
    if function is not operator.add and (function is not operator.sub or position):
        return None
    addend = operands[1 - position] + 0  # the sum makes a bool an integer
    multiple = contiguity.multiple
    while multiple > 1 and not known_multiple(addend, multiple):
        multiple //= 2
    return Contiguity(contiguity.axis, multiple)
