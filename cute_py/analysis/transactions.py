"""The transactions of a warp's access: wavefronts in shared memory, and sectors in global memory.

Each function takes byte addresses of the shape (..., 32), one row for each access of a warp, and
gives counts of the shape (...). `active` is a mask that broadcasts to the addresses. `width` is the
bytes that a lane moves, and divides every active address, as the hardware demands.
"""

from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cute_py.errors import LayoutError
from cute_py.hardware import BANK_BYTES, BANKS, LINE_BYTES, SECTOR_BYTES, WARP_SIZE

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Offsets = TypeVar("Offsets", int, Ints)

WIDTHS = (1, 2, 4, 8, 16)
"""The bytes that a lane can move at once."""

_LANE = np.arange(WARP_SIZE, dtype=np.int64)
_IDLE = np.iinfo(np.int64).max


class Transactions(NamedTuple):
    """Wavefronts or sectors of each access: what it takes, and the least that it could."""

    actual: Ints
    ideal: Ints


def shared_wavefronts(
    addresses: ArrayLike, active: ArrayLike, width: int, *, load: bool
) -> Transactions:
    """Return the wavefronts of plain loads, or of stores, in shared memory.

    >>> column = np.arange(32) * 128
    >>> [int(n) for n in shared_wavefronts(column, True, 4, load=True)]
    [32, 1]
    """
    ways = phase_ways(addresses, active, width, load=load)
    return Transactions(ways.sum(-1), (ways > 0).sum(-1))


def global_sectors(addresses: ArrayLike, active: ArrayLike, width: int) -> Transactions:
    """Return the sectors that accesses touch, and how many their distinct bytes would fill."""
    addresses, active = _checked(addresses, active, width)
    ordered = np.sort(np.where(active, addresses, _IDLE))
    present = ordered != _IDLE
    touched = (_run_starts(ordered // SECTOR_BYTES) & present).sum(-1)
    moved = (_run_starts(ordered) & present).sum(-1) * width
    return Transactions(touched, -(-moved // SECTOR_BYTES))


def phases(addresses: ArrayLike, active: ArrayLike, width: int, *, load: bool) -> Ints:
    """Return the phase that serves each lane. Only lanes of one phase can conflict.

    A phase moves 128 bytes: a warp's words, a half-warp's 8 bytes each or a quarter-warp's 16.
    In a load it holds twice the lanes if, throughout the warp, lanes 1 apart share their address,
    or lanes 2 apart do.
    """
    addresses, active = _checked(addresses, active, width)
    phase = np.broadcast_to(_LANE * max(width, BANK_BYTES) // LINE_BYTES, addresses.shape)
    if not load or width <= BANK_BYTES:
        return phase
    paired = np.zeros(addresses.shape[:-1], bool)
    for other in (_LANE ^ 1, _LANE ^ 2):
        differ = (addresses != addresses[..., other]) & active & active[..., other]
        paired |= ~differ.any(-1)
    return phase >> paired[..., None]


def phase_ways(addresses: ArrayLike, active: ArrayLike, width: int, *, load: bool) -> Ints:
    """Return (..., phase): the most distinct words that the phase wants from one bank."""
    addresses, active = _checked(addresses, active, width)
    # Aligned accesses share all their banks or none, so each counts as one wide word.
    word_bytes = max(width, BANK_BYTES)
    count = word_bytes // BANK_BYTES
    keys = addresses // word_bytes * count + phases(addresses, active, width, load=load)
    keys = np.sort(np.where(active, keys, _IDLE)).reshape(-1, WARP_SIZE)
    # A key modulo 32 tells the bank and the phase.
    bins = keys % BANKS + np.arange(0, keys.size, BANKS)[:, None]
    words = np.bincount(bins[_run_starts(keys) & (keys != _IDLE)], minlength=keys.size)
    return np.asarray(words.reshape(*addresses.shape[:-1], BANKS // count, count).max(-2))


def bank(address: Offsets) -> Offsets:
    """Return the bank of a byte address."""
    return address // BANK_BYTES % BANKS


def _run_starts(ordered: Ints) -> Mask:
    """Mark the first of each run of equal values."""
    starts = np.ones(ordered.shape, bool)
    starts[..., 1:] = ordered[..., 1:] != ordered[..., :-1]
    return starts


def _checked(addresses: ArrayLike, active: ArrayLike, width: int) -> tuple[Ints, Mask]:
    addresses = np.asarray(addresses, np.int64)
    if addresses.shape[-1:] != (WARP_SIZE,):
        raise LayoutError(f"a warp has {WARP_SIZE} addresses, unlike the shape {addresses.shape}")
    if width not in WIDTHS:
        raise LayoutError(f"a lane moves one of {WIDTHS} bytes, not {width!r}")
    return addresses, np.broadcast_to(np.asarray(active, bool), addresses.shape)
