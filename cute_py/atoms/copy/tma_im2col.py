"""TMA's im2col mode: the rows of a box are pixels that the hardware walks through images."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

from cute_py.atoms.copy.tma import (
    TensorMapFormat,
    box_operand,
    cache_hint,
    load_effects,
    load_space,
)
from cute_py.atoms.instruction import Instruction
from cute_py.hardware import FEATURES

_BITS_BY_AXES = {1: 16, 2: 8, 3: 5}  # of a corner, which is signed, and of an offset
_LONGEST_STEP = 8


class Walk(NamedTuple):
    """Along each axis, innermost first, a pixel goes from `lower` to `extent - 1 + upper`."""

    lower: tuple[int, ...]
    upper: tuple[int, ...]
    steps: tuple[int, ...]

    def obstacle(self, offsets: tuple[int, ...] = ()) -> str:
        """Return the limit that the walk or one of `offsets` exceeds, or "" if there is none."""
        if (axes := len(self.steps)) not in _BITS_BY_AXES:
            return f"images have 1 to 3 axes, not {axes}"
        half = 1 << _BITS_BY_AXES[axes] - 1
        for name, numbers, least, most in (
            ("strides", self.steps, 1, _LONGEST_STEP),
            ("corners", self.lower + self.upper, -half, half - 1),
            ("offsets of taps", offsets, 0, 2 * half - 1),
        ):
            for number in numbers:
                if not least <= number <= most:
                    return f"with {axes} axes, {name} are from {least} to {most}, not {number}"
        return ""


@dataclass(frozen=True)
class Im2colFormat(TensorMapFormat):
    """A map of (channel, axes..., image), whose box is (channels, pixels)."""

    walk: Walk

    @property
    def rank(self) -> int:
        return len(self.walk.steps) + 2


@functools.cache
def load(rank: int, multicast: bool, evict: str = "normal") -> Instruction:
    """Like `tma.load`, for a walk that starts at `x0`, `x1`... and reads `o0`, `o1`... further."""
    qualifier, policy = cache_hint(evict)
    offsets = ", ".join(f"$o{i}" for i in range(rank - 2))
    ptx = (
        f"cp.async.bulk.tensor.{rank}d.{load_space(multicast)}.global.im2col"
        ".mbarrier::complete_tx::bytes"
        f"{'.multicast::cluster' * multicast}{qualifier} [$dst], {box_operand(rank)}, [$barrier], "
        f"{{{offsets}}}{', $mask' * multicast}{policy};"
    )
    variant = f"{rank}d{'_multicast' * multicast}"
    return Instruction(
        "tma_load_im2col",
        ptx,
        requires=FEATURES["tma"],
        variant=variant,
        effects=load_effects(multicast),
    )
