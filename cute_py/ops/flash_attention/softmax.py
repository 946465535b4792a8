"""The arithmetic of the online softmax, on tiles or register tensors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

import cute_py as cute
from cute_py.tile import Tile

LOWEST = -cute.float32.max
"""The first `row_max`. It is finite, so that scores of -inf give 0 and not NaN."""

_COARSE = 2.0**24  # from here on, float32 has no fractions
_EXPONENT_BITS = 0x7F80_0000

Rows = TypeVar("Rows", cute.Tensor, Tile)


@dataclass(frozen=True, eq=False)
class SoftmaxScale:
    """The factor of the scores, as a static sign and a positive factor for `exp2`."""

    sign: int
    scale_log2: cute.Scalar

    @classmethod
    def of(cls, scale: cute.Scalar) -> SoftmaxScale:
        if scale > 0:
            return cls(1, scale * cute.math.log2e)
        return cls(-1, scale * -cute.math.log2e) if scale < 0 else cls(0, 1.0)

    def signed(self, scores: Rows) -> Rows:
        """Return scores of which the highest has the greatest probability."""
        return scores if self.sign == 1 else scores * self.sign

    def exp(self, scores: Rows, row_max: Rows) -> Rows:
        """Return P, `exp2((scores - row_max) * scale_log2)`, in two instructions for each score."""
        # The fma keeps the rounding error of `row_max * scale`, which for huge scores overflows
        # `exp2`. There the scale is cut to a power of two, whose product is exact. Only scores near
        # the maximum still count, and that moves them no more than their own rounding does.
        bits = cute.math.bitcast(cute.float32(self.scale_log2), cute.uint32) & _EXPONENT_BITS
        power = cute.math.bitcast(bits, cute.float32)
        scale = cute.math.where(abs(row_max * self.scale_log2) < _COARSE, self.scale_log2, power)
        shift = cute.math.maximum(row_max * scale, LOWEST)
        return cute.math.exp2(cute.math.fma(scores, scale, -shift), approx=True)

    def rescale(self, old_max: Rows, row_max: Rows) -> Rows:
        """Return the factor that moves `row_sum` and the output to a new `row_max`."""
        return cute.math.exp2((old_max - row_max) * self.scale_log2, approx=True)


def normaliser(row_sum: Rows) -> Rows:
    """Return `1 / row_sum`, or 0 for a row that is masked throughout."""
    return cute.math.where(row_sum == 0, 0.0, cute.math.reciprocal(row_sum, approx=True))
