"""Random recurrences on loop-carried tiles, against each lane's own sequence of elements."""

import operator
import random

import numpy as np
import pytest

import cute_py as cute
from cute_py import tile
from tests.devices import run
from tests.tile.harness import SIMULATOR, integers, on_each_target

LANES = 8
ABSENT = 99_999
OPERATIONS = ("+", "+", "+", "-", "max", "min", "halve", "pick", "scale", "clip", "lanes")
UPDATES = (*OPERATIONS, "+=", "+=", "+=", "*=")


def operate(name, a, b, library, lane):
    if name in ("scale", "*="):
        b = library.where(b > 0, 0.5, -1.0)
    functions = {
        "+": operator.add,
        "+=": operator.iadd,
        "-": operator.sub,
        "scale": operator.mul,
        "*=": operator.imul,
        "max": library.maximum,
        "min": library.minimum,
        "halve": lambda a, b: a * 0.5 + b,
        "pick": lambda a, b: library.where(a > b, a + 1, b),
        "clip": lambda a, b: library.where(b > 0, a + b, a) * 0.5,
        "lanes": lambda a, b: library.where(lane % 2 == 0, a - b, library.maximum(a, b) + 1),
    }
    return functions[name](a[()] if library is np else a, b)  # `+=` would change an array


def random_step(rng, count):
    """Return a function from the states and two elements to the next states.

    Each update of a state depends on that and on an element, and may on the others, old or new.
    """
    lines = []
    outputs = list(range(count))
    for state in [*range(count), *rng.choices(range(count), k=rng.randint(0, 2))]:
        addend = count + rng.randrange(2)
        for _ in range(rng.randint(0, 2)):
            operands = [addend, rng.randrange(count + 2 + len(lines))]
            lines.append((rng.choice(OPERATIONS), *rng.sample(operands, 2)))
            addend = count + 1 + len(lines)
        name = rng.choice(UPDATES)
        operands = [outputs[state], addend]
        lines.append((name, *(operands if "=" in name else rng.sample(operands, 2))))
        outputs[state] = count + 1 + len(lines)

    def step(states, elements, library, lane):
        values = [*states, *elements]
        for name, a, b in lines:
            values.append(operate(name, values[a], values[b], library, lane))
        return tuple(values[i] for i in outputs)

    return step


class Recurrence:
    """Steps over the tiles of one or two matrices: in each row, and in some rows a further one."""

    def __init__(self, seed):
        rng = random.Random(seed)
        self.starts = [float(rng.randint(-2, 2)) for _ in range(rng.randint(1, 3))]
        self.step = random_step(rng, len(self.starts))
        self.branch = random_step(rng, len(self.starts)) if rng.random() < 0.3 else None
        self.is_reversed = rng.random() < 0.5
        self.is_nested = rng.random() < 0.4
        self.tensors = rng.choice([1, 1, 2])

    def lane_by_lane(self, arrays):
        expected = np.full((len(self.starts), LANES), ABSENT, np.float32)
        for lane in range(LANES):
            states = tuple(map(np.float32, self.starts))
            for x, other in arrays[: self.tensors]:
                for column in range(lane, x.shape[1], LANES)[:: -1 if self.is_reversed else 1]:
                    for row in range(len(x) if self.is_nested else 1):
                        elements = x[row, column], other[row, column]
                        if self.branch and (row + column // LANES) % 2 == 0:
                            states = self.branch(states, elements, np, lane)
                        expected[:, lane] = states = self.step(states, elements, np, lane)
        return expected

    def check(self, target):
        step, branch, starts = self.step, self.branch, tuple(self.starts)
        is_reversed, is_nested, tensors = self.is_reversed, self.is_nested, self.tensors

        @cute.jit
        def advance(states, x, other, row, i):
            elements = [tile.load(own, LANES, (row, i)) for own in (x, other)]
            if branch and (row + i) % 2 == 0:
                states = branch(states, elements, cute.math, tile.arange(LANES))
            return step(states, elements, cute.math, tile.arange(LANES))

        @tile.kernel
        def kernel(pairs, y):
            states = tuple(tile.full(LANES, start) for start in starts)
            for x, other in pairs[:tensors]:
                count = cute.ceil_div(x.shape[1], LANES)
                for j in cute.range(count):
                    i = count - 1 - j if is_reversed else j
                    if is_nested:
                        for row in cute.range(x.shape[0]):
                            states = advance(states, x, other, row, i)
                    else:
                        states = advance(states, x, other, 0, i)
            for row, state in enumerate(states):
                tile.store(y, state.filled(ABSENT), (row, 0))

        @cute.jit
        def launch(a, b, c, d, y):
            kernel.launch(((a, b), (c, d)), y, grid=1)

        for sizes in (5, 7), (19, 3), (3, 21):
            arrays = [integers((2, sizes[i // 2]), "f32", i) for i in range(4)]
            y = np.zeros((len(starts), LANES), np.float32)
            with target.chosen():
                run(target.device, launch, *arrays, y)
            expected = self.lane_by_lane([arrays[:2], arrays[2:]])
            is_spare = (expected == ABSENT) & (y == np.c_[self.starts])  # which the manual allows
            np.testing.assert_allclose(
                np.where(is_spare, ABSENT, y), expected, 1e-5, err_msg=f"sizes {sizes}"
            )


@on_each_target
@pytest.mark.parametrize("seed", [*range(12), 35, 1223])
def test_a_lane_skips_just_the_steps_that_it_has_no_element_for(target, seed):
    Recurrence(seed).check(target)


@pytest.mark.slow
def test_many_more_recurrences():
    for seed in range(12, 300):
        Recurrence(seed).check(SIMULATOR)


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
