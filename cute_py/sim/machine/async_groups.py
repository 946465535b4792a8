"""Asynchronous work that each thread commits in groups, and later waits for."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cute_py.hardware import WARP_SIZE
from cute_py.sim.lanes import Array, Mask, as_mask, restrict


class _Work(NamedTuple):
    group: Array
    """The number of the group that it joins in each lane."""
    lanes: Mask
    finish: Callable[[Mask], None]


class GroupQueue:
    """The unfinished work of one kind, for all lanes of a warp."""

    def __init__(self) -> None:
        self._committed = np.zeros(WARP_SIZE, np.int64)
        self._unfinished: list[_Work] = []

    def issue(self, lanes: Mask, finish: Callable[[Mask], None]) -> None:
        """Add work to the open group. `finish` will be told the lanes whose part is due."""
        self._unfinished.append(_Work(self._committed, lanes, finish))

    def commit(self, lanes: Mask) -> None:
        """Close the open group, even if it is empty."""
        self._committed = self._committed + lanes

    def wait(self, lanes: Mask, pending: int) -> None:
        """Finish all committed groups but the newest `pending`."""
        limit = np.where(lanes, self._committed - pending, 0)
        queue, self._unfinished = self._unfinished, []
        for work in queue:
            due = as_mask(work.lanes & (work.group < limit))
            if due is not None:
                work.finish(due)
            rest = work.lanes if due is None else restrict(work.lanes, ~due)
            if rest is not None:
                self._unfinished.append(_Work(work.group, rest, work.finish))
