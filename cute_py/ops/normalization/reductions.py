"""What each operation computes.

A formula sums up a thread's elements in a few numbers. Those of all threads are merged in a single
reduction, from which each thread finishes its elements.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import cute_py as cute
from cute_py.ops.normalization.fragments import Share
from cute_py.ops.normalization.row_reduce import Summary

_LOWEST = -cute.float32.max
_LEAST_VARIANCE = 2.0**-80  # below it, squares and products with a gradient may have underflowed
_LARGEST_MEAN = 2.0**24  # in deviations; beyond it, the mean's rounding error outweighs the spread


def is_in_range(variance: Any) -> Any:
    """Return whether float32 has found this mean square, `eps` included, with all its digits."""
    return (variance >= _LEAST_VARIANCE) & (variance < cute.math.inf)


class Part(NamedTuple):
    """What a thread has of a row."""

    share: Share
    inputs: list[cute.Tensor]
    """Registers of x, and then of the gradient if there is one."""
    weights: Callable[[], list[Any]]
    """Loads the weight and the bias, each of which may be None."""
    length: Any
    eps: Any
    result_dtype: cute.DType


class Formula:
    """One thread's work on a `Part`, in float32."""

    NUMBERS = 1
    """The length of the summary."""
    summary: Summary

    def __init__(self, part: Part) -> None:
        self.part, self.share = part, part.share
        self.summary = self.summarise(*(x.to(cute.float32) for x in part.inputs))

    def summarise(self, *inputs: Any) -> Summary:
        """Return the summary of the thread's elements, and keep what `finish` needs."""
        raise NotImplementedError

    @staticmethod
    def merge(a: Summary, b: Summary) -> Summary:
        """Return the summary of two sets of elements. If the first is empty, so is the second."""
        return tuple(x + y for x, y in zip(a, b, strict=True))

    def finish(self, total: Summary) -> Any:
        """Return the thread's results, given the summary of the row."""
        raise NotImplementedError

    def is_sound(self, total: Summary) -> Any:
        """Return whether nothing has left the range of float32. If not, the row is done again."""
        return True

    def statistics(self, total: Summary) -> tuple[Any, Any, Any]:
        """Return a, b and c such that a norm's row, before its weights, is `(x - a - b) * c`."""
        raise NotImplementedError

    def variance(self, squares: Any) -> Any:
        """Return the mean square of a row with this sum of squares, plus `eps`."""
        return _ratio(squares, self.part.length) + self.part.eps

    def inverse_deviation(self, squares: Any) -> Any:
        """Return what scales a row with this sum of squares to a mean square of 1."""
        return cute.math.rsqrt(self.variance(squares))

    def weighted(self, values: Any) -> Any:
        """Return `values * weight + bias`."""
        weight, bias = (None if x is None else x.to(cute.float32) for x in self.part.weights())
        if bias is None:
            return values if weight is None else values * weight
        return values + bias if weight is None else cute.math.fma(values, weight, bias)


class Softmax(Formula):
    """The summary is a peak, and the sum of `exp(x - peak)`."""

    NUMBERS = 2

    def summarise(self, *inputs: Any) -> Summary:
        (x,), is_narrow = inputs, self.part.result_dtype.bits < 32
        # With a peak of -inf, differences would be NaN.
        peak = cute.math.maximum(self.share.reduce(x, "max", _LOWEST), _LOWEST)
        self.powers = cute.math.exp(x - peak, approx=is_narrow)
        return peak, self.share.reduce(self.powers)

    @staticmethod
    def merge(a: Summary, b: Summary) -> Summary:
        # The approximation is only poor where this factor is too small to matter.
        factor, rises = cute.math.exp(-abs(a[0] - b[0]), approx=True), a[0] < b[0]
        low, high = cute.math.where(rises, a[1], b[1]), cute.math.where(rises, b[1], a[1])
        return cute.math.maximum(a[0], b[0]), cute.math.fma(low, factor, high)

    def finish(self, total: Summary) -> Any:
        factor = cute.math.exp(self.summary[0] - total[0])
        return self.powers * cute.math.divide(factor, total[1], approx=True)


class RmsNorm(Formula):
    """The summary is the sum of squares."""

    def summarise(self, *inputs: Any) -> Summary:
        self.x = inputs[0]
        return (self.share.dot(self.x, self.x),)

    def finish(self, total: Summary) -> Any:
        return self.weighted(self.x * self.inverse_deviation(total[0]))

    def is_sound(self, total: Summary) -> Any:
        return is_in_range(self.variance(total[0]))


class LayerNorm(Formula):
    """The summary is a count, a rough mean, its error, and the sum of squares about the mean.

    With the mean in two parts, a large one costs no digits.
    """

    NUMBERS = 4

    def summarise(self, *inputs: Any) -> Summary:
        count = self.share.count()
        rough = _ratio(self.share.reduce(inputs[0]), count)
        self.centred = inputs[0] - rough
        excess = self.share.reduce(self.centred)
        error = _ratio(excess, count)
        error += _ratio(cute.math.fma(-error, count, excess), count)  # exact for equal elements
        squares = self.share.dot(self.centred, self.centred) - excess * error
        return count, rough, error, cute.math.maximum(squares, 0)

    @staticmethod
    def merge(a: Summary, b: Summary) -> Summary:
        """A further pair is another mean, and the sum of products about both means."""
        count = a[0] + b[0]
        portion = _ratio(b[0], count)
        gap = (b[1] - a[1]) + (b[2] - a[2])
        merged, lever = [count, a[1]], gap * (a[0] * portion)
        for i in range(2, len(a), 2):
            step = gap if i == 2 else b[i] - a[i]
            merged.append(cute.math.fma(step, portion, a[i]))
            merged.append(cute.math.fma(step, lever, a[i + 1] + b[i + 1]))
        return tuple(merged)

    def normalised(self, total: Summary) -> Any:
        """Return the results before their weights."""
        scale, offset = self.inverse_deviation(total[3]), self.summary[1] - total[1] - total[2]
        return cute.math.fma(self.centred, scale, offset * scale)

    def finish(self, total: Summary) -> Any:
        return self.weighted(self.normalised(total))

    def is_sound(self, total: Summary) -> Any:
        has_spread = abs(total[1]) * self.inverse_deviation(total[3]) < _LARGEST_MEAN
        return is_in_range(self.variance(total[3])) & has_spread


class SoftmaxGradient(Formula):
    """From the result y and its gradient g. The summary is the sum of `y * g`."""

    def summarise(self, *inputs: Any) -> Summary:
        self.y, self.gradient = inputs
        return (self.share.dot(self.y, self.gradient),)

    def finish(self, total: Summary) -> Any:
        # `gradient - total` can overflow where the result does not.
        return cute.math.fma(self.y, self.gradient, self.y * -total[0])


class RmsNormGradient(RmsNorm):
    """Adds the sum of x times the weighted gradient to the summary."""

    NUMBERS = 2

    def summarise(self, *inputs: Any) -> Summary:
        self.gradient = self.weighted(inputs[1])
        return *super().summarise(*inputs), self.share.dot(inputs[0], self.gradient)

    def finish(self, total: Summary) -> Any:
        scale = self.inverse_deviation(total[0])
        return (self.gradient - self.x * scale * _ratio(total[1] * scale, self.part.length)) * scale

    def is_sound(self, total: Summary) -> Any:
        projection = total[1] * self.inverse_deviation(total[0])
        return super().is_sound(total) & cute.math.isfinite(projection)

    def statistics(self, total: Summary) -> tuple[Any, Any, Any]:
        return 0.0, 0.0, self.inverse_deviation(total[0])


class LayerNormGradient(LayerNorm):
    """Adds the mean of the weighted gradient, and the sum of its products with the centred x."""

    NUMBERS = 6

    def summarise(self, *inputs: Any) -> Summary:
        own, self.gradient = super().summarise(*inputs), self.weighted(inputs[1])
        mean = _ratio(self.share.reduce(self.gradient), own[0])
        return *own, mean, self.share.dot(self.centred, self.gradient - mean)

    def finish(self, total: Summary) -> Any:
        scale = self.inverse_deviation(total[3])
        slope = _ratio(total[5] * scale, self.part.length)
        return (self.gradient - total[4] - self.normalised(total) * slope) * scale

    def is_sound(self, total: Summary) -> Any:
        projection = total[5] * self.inverse_deviation(total[3])
        return super().is_sound(total) & cute.math.isfinite(total[4] + projection)

    def statistics(self, total: Summary) -> tuple[Any, Any, Any]:
        return total[1], total[2], self.inverse_deviation(total[3])


def _ratio(amount: Any, count: Any) -> Any:
    return amount * cute.math.reciprocal(cute.math.maximum(count, 1.0), approx=True)
