"""The arithmetic of a softmax that sees a row piece by piece, on tiles or register tensors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import cute_py as cute

LOWEST = -cute.float32.max
"""A row's first peak. It is finite, so that scores of -inf weigh 0 and not NaN."""

_COARSE = 2.0**24  # from here on, float32 has no fractions
_EXPONENT_BITS = 0x7F80_0000


@dataclass(frozen=True, eq=False)
class SoftmaxScale:
    """The factor of the scores, as a static sign and a positive rate for `exp2`."""

    sign: int
    rate: Any

    @classmethod
    def of(cls, scale: Any) -> SoftmaxScale:
        """Return the parts of a number."""
        sign = 1 if scale > 0 else -1 if scale < 0 else 0
        return cls(sign, scale * (sign * cute.math.log2e) if sign else 1.0)

    def signed(self, scores: Any) -> Any:
        """Return scores of which the highest weighs most."""
        return scores if self.sign == 1 else scores * self.sign

    def weights(self, scores: Any, peak: Any) -> Any:
        """Return `exp2((scores - peak) * rate)`, in two instructions for each score."""
        # The fma sees the rounding error of `peak * rate`, which for a huge peak would overflow
        # `exp2`. A power of two has none, and moves such scores less than their own rounding.
        bits = cute.math.bitcast(cute.float32(self.rate), cute.uint32) & _EXPONENT_BITS
        power = cute.math.bitcast(bits, cute.float32)
        rate = cute.math.where(abs(peak * self.rate) < _COARSE, self.rate, power)
        shift = cute.math.maximum(peak * rate, LOWEST)
        return cute.math.exp2(cute.math.fma(scores, rate, -shift), approx=True)

    def fade(self, old_peak: Any, peak: Any) -> Any:
        """Return the factor that moves earlier weights to a new peak."""
        return cute.math.exp2((old_peak - peak) * self.rate, approx=True)


def normaliser(total: Any) -> Any:
    """Return `1 / total`, or 0 for a row in which nothing has any weight."""
    return cute.math.where(total == 0, 0.0, cute.math.reciprocal(total, approx=True))
