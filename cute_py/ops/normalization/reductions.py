"""The arithmetic of each operation, as a reduction op.

A thread reduces its fragment to a partial state of a few numbers. One reduction merges the states
of a row's threads, and from the total each thread computes its results.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cute_py as cute
from cute_py.ops.normalization.fragments import RowFragment

State = tuple[cute.Scalar, ...]
Weights = Sequence[cute.Tensor | None]
"""The weight and the bias, or a thread's registers of them, with None for one that is absent."""

_LOWEST = -cute.float32.max
_MIN_VARIANCE = 2.0**-80  # below it, squares and products with a gradient may have underflowed
_MAX_MEAN = 2.0**24  # in deviations; beyond it, the mean's rounding error outweighs the spread


def is_in_range(variance: cute.Scalar | cute.Arithmetic) -> Any:
    """Return whether float32 has found this variance, `eps` included, with all its digits."""
    return (variance >= _MIN_VARIANCE) & (variance < cute.math.inf)


@dataclass(eq=False)
class ReductionOp:
    """One thread's work on its fragment, in float32. `inputs` are x, and maybe a gradient."""

    fragment: RowFragment
    inputs: Sequence[cute.Tensor]
    _load_weights: Callable[[], Weights]
    _eps: cute.Scalar
    _result_dtype: cute.DType

    def __post_init__(self) -> None:
        self.state = self._partial_state([x.to(cute.float32) for x in self.inputs])

    def _partial_state(self, inputs: list[cute.Tensor]) -> State:
        """Reduce the thread's elements, and keep the registers that `finish` needs."""
        raise NotImplementedError

    @staticmethod
    def merge(a: State, b: State) -> State:
        """Merge the states of two sets of elements. If the first is empty, so is the second."""
        return tuple(x + y for x, y in zip(a, b, strict=True))

    def finish(self, total: State) -> cute.Tensor:
        """Return the thread's results, given the state of the whole row."""
        raise NotImplementedError

    def is_accurate(self, total: State) -> cute.Bool:
        """Return whether float32 has sufficed. If not, the row is recomputed in float64."""
        return True

    def statistics(self, total: State) -> State:
        """Return a norm's (mean, residual, rstd), for the gradients of its weights."""
        raise NotImplementedError


class Softmax(ReductionOp):
    """Online softmax. The state is (max, sum of `exp(x - max)`)."""

    def _partial_state(self, inputs: list[cute.Tensor]) -> State:
        (x,) = inputs
        # With a maximum of -inf, differences would be NaN.
        self._max: cute.Scalar = cute.math.maximum(self.fragment.reduce(x, "max", _LOWEST), _LOWEST)
        self._exp: cute.Tensor = cute.math.exp(x - self._max, approx=self._result_dtype.bits < 32)
        return self._max, self.fragment.reduce(self._exp)

    @staticmethod
    def merge(a: State, b: State) -> State:
        max_a, sum_a = a
        max_b, sum_b = b
        # The approximation is only poor where this factor is too small to matter.
        rescale = cute.math.exp(-abs(max_a - max_b), approx=True)
        lower = cute.math.where(max_a < max_b, sum_a, sum_b)
        higher = cute.math.where(max_a < max_b, sum_b, sum_a)
        return cute.math.maximum(max_a, max_b), cute.math.fma(lower, rescale, higher)

    def finish(self, total: State) -> cute.Tensor:
        row_max, row_sum = total
        rescale = cute.math.exp(self._max - row_max)
        return self._exp * cute.math.divide(rescale, row_sum, approx=True)


class SoftmaxGradient(ReductionOp):
    """From the result y and its gradient dy. The state is the sum of `y * dy`."""

    def _partial_state(self, inputs: list[cute.Tensor]) -> State:
        self._y, self._dy = inputs
        return (self.fragment.dot(self._y, self._dy),)

    def finish(self, total: State) -> cute.Tensor:
        # `dy - total` can overflow where the result does not.
        return cute.math.fma(self._y, self._dy, self._y * -total[0])


class Norm(ReductionOp):
    """What the norms share. M2 is a row's sum of squares, about its mean if it is centred."""

    def _variance(self, m2: cute.Scalar) -> cute.Scalar:
        return _average(m2, self.fragment.length) + self._eps

    def _rstd(self, m2: cute.Scalar) -> cute.Scalar:
        """Return the reciprocal of the standard deviation."""
        return cute.math.rsqrt(self._variance(m2))

    def _affine(self, values: cute.Tensor) -> cute.Tensor:
        """Return `values * weight + bias`."""
        weight, bias = (None if x is None else x.to(cute.float32) for x in self._load_weights())
        if bias is None:
            return values if weight is None else values * weight
        return values + bias if weight is None else cute.math.fma(values, weight, bias)


class RmsNorm(Norm):
    """The state is M2."""

    def _partial_state(self, inputs: list[cute.Tensor]) -> State:
        self._x = inputs[0]
        return (self.fragment.dot(self._x, self._x),)

    def finish(self, total: State) -> cute.Tensor:
        return self._affine(self._x * self._rstd(total[0]))

    def is_accurate(self, total: State) -> cute.Bool | Any:
        return is_in_range(self._variance(total[0]))


class RmsNormGradient(RmsNorm):
    """The state is (M2, sum of `x * dy`), where dy has been multiplied by the weight."""

    def _partial_state(self, inputs: list[cute.Tensor]) -> State:
        x, dy = inputs
        self._dy = self._affine(dy)
        return *super()._partial_state(inputs), self.fragment.dot(x, self._dy)

    def finish(self, total: State) -> cute.Tensor:
        m2, comoment = total
        rstd = self._rstd(m2)
        return (self._dy - self._x * rstd * _average(comoment * rstd, self.fragment.length)) * rstd

    def is_accurate(self, total: State) -> cute.Bool:
        m2, comoment = total
        return super().is_accurate(total) & cute.math.isfinite(comoment * self._rstd(m2))

    def statistics(self, total: State) -> State:
        return 0.0, 0.0, self._rstd(total[0])


class LayerNorm(Norm):
    """Welford's algorithm. The state is (count, mean, residual, M2).

    The true mean is `mean + residual`. Kept in two floats, a large one costs no digits.
    """

    def _partial_state(self, inputs: list[cute.Tensor]) -> State:
        count = self.fragment.count()
        self._mean = _average(self.fragment.reduce(inputs[0]), count)
        self._centred = inputs[0] - self._mean
        excess = self.fragment.reduce(self._centred)
        residual = _average(excess, count)
        # One Newton step, which makes the quotient exact for equal elements.
        residual += _average(cute.math.fma(-residual, count, excess), count)
        m2 = self.fragment.dot(self._centred, self._centred) - excess * residual
        return count, self._mean, residual, cute.math.maximum(m2, 0)

    @staticmethod
    def merge(a: State, b: State) -> State:
        """Merge two partial states: the parallel form of Welford's algorithm.

        The gradient's state goes on with (mean of dy, co-moment), which merge like (residual, M2).
        """
        count_a, mean_a, residual_a, m2_a = a[:4]
        count_b, mean_b, residual_b, m2_b = b[:4]
        count = count_a + count_b
        fraction_b = _average(count_b, count)
        delta = (mean_b - mean_a) + (residual_b - residual_a)
        weighted_delta = delta * (count_a * fraction_b)
        residual = cute.math.fma(delta, fraction_b, residual_a)
        m2 = cute.math.fma(delta, weighted_delta, m2_a + m2_b)
        if not a[4:]:
            return count, mean_a, residual, m2
        dy_mean_a, comoment_a = a[4:]
        dy_mean_b, comoment_b = b[4:]
        dy_mean = cute.math.fma(dy_mean_b - dy_mean_a, fraction_b, dy_mean_a)
        comoment = cute.math.fma(dy_mean_b - dy_mean_a, weighted_delta, comoment_a + comoment_b)
        return count, mean_a, residual, m2, dy_mean, comoment

    def statistics(self, total: State) -> State:
        _, mean, residual, m2 = total[:4]
        return mean, residual, self._rstd(m2)

    def _normalised(self, total: State) -> cute.Tensor:
        mean, residual, rstd = self.statistics(total)
        return cute.math.fma(self._centred, rstd, (self._mean - mean - residual) * rstd)

    def finish(self, total: State) -> cute.Tensor:
        return self._affine(self._normalised(total))

    def is_accurate(self, total: State) -> cute.Bool | Any:
        _, mean, _, m2 = total[:4]
        return is_in_range(self._variance(m2)) & (abs(mean) * self._rstd(m2) < _MAX_MEAN)


class LayerNormGradient(LayerNorm):
    """Adds to the state the mean of the weighted dy, and the co-moment of x and that dy."""

    def _partial_state(self, inputs: list[cute.Tensor]) -> State:
        state = super()._partial_state(inputs)
        self._dy = self._affine(inputs[1])
        dy_mean = _average(self.fragment.reduce(self._dy), state[0])
        return *state, dy_mean, self.fragment.dot(self._centred, self._dy - dy_mean)

    def finish(self, total: State) -> cute.Tensor:
        m2, dy_mean, comoment = total[3:]
        rstd = self._rstd(m2)
        slope = _average(comoment * rstd, self.fragment.length)
        return (self._dy - dy_mean - self._normalised(total) * slope) * rstd

    def is_accurate(self, total: State) -> cute.Bool:
        m2, dy_mean, comoment = total[3:]
        return super().is_accurate(total) & cute.math.isfinite(dy_mean + comoment * self._rstd(m2))


def _average(total: cute.Scalar, count: cute.Scalar) -> cute.Scalar:
    return total * cute.math.reciprocal(cute.math.maximum(count, 1.0), approx=True)
