"""Random recurrences on loop-carried tiles, against each lane's own sequence of elements."""

import operator
import random

import numpy as np
import pytest

import cute_py as cute
from cute_py import tile
from tests.tile.harness import SIMULATOR, integers, on_each_target

LANES = 8
ABSENT = 99_999
OPERATIONS = ("+", "+", "+", "-", "-", "max", "min", "halve", "pick")


def operate(name, a, b, library):
    if name == "halve":
        return a * 0.5 + b
    if name == "pick":
        return library.where(a > b, a + 1, b)
    functions = {"+": operator.add, "-": operator.sub}
    return (functions.get(name) or getattr(library, f"{name}imum"))(a, b)


def random_step(rng, count):
    """Return a function from the states and an element to the next states.

    Each state depends on itself and on the element, and may on the others, old or new.
    """
    lines = []
    outputs = []
    element = count
    for state in range(count):
        addend = element
        for _ in range(rng.randint(0, 3)):
            operands = [addend, rng.randrange(count + 1 + len(lines))]
            lines.append((rng.choice(OPERATIONS), *rng.sample(operands, 2)))
            addend = count + len(lines)
        lines.append((rng.choice(OPERATIONS), *rng.sample([state, addend], 2)))
        outputs.append(count + len(lines))

    def step(states, element, library):
        values = [*states, element]
        for name, a, b in lines:
            values.append(operate(name, values[a], values[b], library))
        return tuple(values[i] for i in outputs)

    return step


def lane_by_lane(step, starts, arrays, is_reversed):
    expected = np.full((len(starts), LANES), ABSENT, np.float32)
    for lane in range(LANES):
        states = tuple(map(np.float32, starts))
        for x in arrays:
            for element in x[lane::LANES][:: -1 if is_reversed else 1]:
                expected[:, lane] = states = step(states, element, np)
    return expected


def check_recurrence(target, seed):
    rng = random.Random(seed)
    starts = [float(rng.randint(-2, 2)) for _ in range(rng.randint(1, 3))]
    step = random_step(rng, len(starts))
    is_reversed = rng.random() < 0.5
    tensors = rng.choice([1, 1, 2])

    @tile.kernel
    def kernel(a, b, y):
        states = tuple(tile.full(LANES, start) for start in starts)
        for x in (a, b)[:tensors]:
            count = cute.ceil_div(x.shape[0], LANES)
            for i in cute.range(count):
                t = tile.load(x, LANES, count - 1 - i if is_reversed else i)
                states = step(states, t, cute.math)
        for row, state in enumerate(states):
            tile.store(y, state.filled(ABSENT), (row, 0))

    for sizes in (5, 7), (8, 16), (19, 3), (3, 21):
        arrays = [integers(size, "f32", seed + size) for size in sizes]
        y = np.zeros((len(starts), LANES), np.float32)
        target.launch(kernel, *arrays, y)
        expected = lane_by_lane(step, starts, arrays[:tensors], is_reversed)
        np.testing.assert_allclose(y, expected, 1e-5, err_msg=f"sizes {sizes}")


@on_each_target
@pytest.mark.parametrize("seed", range(12))
def test_a_lane_skips_just_the_steps_that_it_has_no_element_for(target, seed):
    check_recurrence(target, seed)


@pytest.mark.slow
def test_many_more_recurrences():
    for seed in range(12, 300):
        check_recurrence(SIMULATOR, seed)


@on_each_target
@pytest.mark.parametrize("count", [5, 8, 19])
def test_running_means_compensated_sums_and_differences(target, count):
    @tile.kernel
    def kernel(x, y):
        mean, total, error, previous, variation = (tile.zeros(LANES) for _ in range(5))
        for i in cute.range(cute.ceil_div(x.shape[0], LANES)):
            t = tile.load(x, LANES, i)
            mean += (t - mean) / (i + 1)
            addend = t - error
            rounded = total + addend
            error = (rounded - total) - addend
            total = rounded
            variation += abs(t - previous)
            previous = t
        for i, result in enumerate((mean.max(), total.sum(), variation.sum())):
            tile.store(y, result, i)

    x, y = integers(count, "f32"), np.zeros(3, np.float32)
    target.launch(kernel, x, y)
    lanes = [x[lane::LANES] for lane in range(min(count, LANES))]
    variation = sum(abs(np.diff(lane, prepend=0)).sum() for lane in lanes)
    np.testing.assert_allclose(y, [max(map(np.mean, lanes)), x.sum(), variation], 1e-6)
