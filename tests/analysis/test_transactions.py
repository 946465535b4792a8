"""The cost of one access, against the rules spelled out byte by byte."""

import collections
import random

import numpy as np
import pytest

from cute_py import LayoutError, analysis

LANE = np.arange(32)


def wavefronts(addresses, width, load):
    """Take a dict from each active lane to its address."""
    group = min(32, 128 // width)
    if load and any(
        all(addresses.get(lane ^ gap, address) == address for lane, address in addresses.items())
        for gap in (1, 2)
    ):
        group *= 2
    banks = collections.defaultdict(lambda: collections.defaultdict(set))
    for lane, address in addresses.items():
        for byte in range(address, address + width):
            banks[lane // group][byte // 4 % 32].add(byte // 4)
    return sum(max(map(len, phase.values())) for phase in banks.values()), len(banks)


def sectors(addresses, width):
    touched = {byte for start in addresses.values() for byte in range(start, start + width)}
    return len({byte // 32 for byte in touched}), (len(touched) + 31) // 32


@pytest.mark.parametrize("width", [1, 2, 4, 8, 16])
def test_random_accesses(width):
    rng, warps = random.Random(width), []
    for _ in range(120):
        reach, share, shared = (
            rng.choice((4, 64, 999)),
            rng.choice((0, 0.2, 1, 1)),
            rng.randrange(4),
        )
        places = [rng.randrange(-2, reach) * width for _ in range(32)]
        warps.append({lane: places[lane & ~shared] for lane in range(32) if rng.random() < share})
    addresses = np.reshape([[w.get(lane, 7) for lane in range(32)] for w in warps], (4, 30, 32))
    active = np.reshape([[lane in w for lane in range(32)] for w in warps], (4, 30, 32))

    def pairs(cost):
        assert cost.actual.shape == cost.ideal.shape == (4, 30)
        return list(zip(cost.actual.flat, cost.ideal.flat, strict=True))

    for load in (False, True):
        cost = analysis.shared_wavefronts(addresses, active, width, load=load)
        assert pairs(cost) == [wavefronts(warp, width, load) for warp in warps]
    cost = analysis.global_sectors(addresses, active, width)
    assert pairs(cost) == [sectors(warp, width) for warp in warps]


@pytest.mark.parametrize(
    ("elements", "width", "expected"),
    [
        (LANE * 0, 4, (1, 1)),
        (LANE, 1, (1, 1)),
        (LANE * 2, 4, (2, 1)),
        (LANE * 3, 4, (1, 1)),
        (LANE, 8, (2, 2)),
        (LANE // 2, 8, (1, 1)),
        (LANE % 16, 8, (2, 2)),
        (LANE, 16, (4, 4)),
        (LANE * 0, 16, (2, 2)),
        (LANE // 4 * 2 + LANE % 2, 16, (2, 2)),
        (np.where(LANE < 16, LANE // 2, LANE // 4 * 2 + LANE % 2), 16, (4, 4)),
        (LANE * 8, 16, (32, 4)),
    ],
)
def test_known_loads(elements, width, expected):
    assert analysis.shared_wavefronts(elements * width, True, width, load=True) == expected


@pytest.mark.parametrize("count", [1, 2, 4])
def test_each_matrix_is_served_alone(count):
    rows = 8 * count > LANE
    assert analysis.shared_wavefronts(LANE * 0, rows, 16, load=False) == (count, count)
    assert analysis.shared_wavefronts(LANE * 128, rows, 16, load=False) == (8 * count, count)


def test_no_accesses_cost_nothing():
    none = np.zeros((0, 32), int)
    assert analysis.shared_wavefronts(none, True, 8, load=True).actual.shape == (0,)
    assert analysis.global_sectors(none, True, 8).actual.shape == (0,)


def test_refusals():
    with pytest.raises(LayoutError, match="32 addresses"):
        analysis.global_sectors(LANE[:16], True, 4)
    with pytest.raises(LayoutError, match="not 12"):
        analysis.shared_wavefronts(LANE, True, 12, load=True)
