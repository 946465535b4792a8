"""How a simulation runs, and the clusters that it runs, found without listing the grid."""

import math
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from numbers import Real
from typing import Literal, NoReturn, TypeAlias, TypeGuard

import numpy as np

from cute_py.errors import LaunchError
from cute_py.sim.lanes import Coordinate, coordinate_of

Span: TypeAlias = int | range | slice
Choice: TypeAlias = Span | tuple[Span, ...]
"""Blocks by their numbers, x fastest; or a tuple that chooses along each axis."""

_MAX_SORTED = 20_000
_WORDS = {"schedule": ("late", "eager", "random"), "unmodelled": ("raise", "skip")}


@dataclass(frozen=True)
class Options:
    """What `cute.simulation` sets, and documents."""

    checks: bool = True
    schedule: str = "late"
    seed: int = 0
    blocks: list[Choice] | None = None
    time_limit: float | None = 120.0
    step_limit: int | Literal["auto"] | None = "auto"
    unmodelled: str = "raise"
    profile: bool = False
    progress: bool = True

    def __post_init__(self) -> None:
        for name in ("checks", "profile", "progress"):
            if not isinstance(getattr(self, name), bool):
                self._refuse(name, "True or False")
        for name, words in _WORDS.items():
            if not isinstance(getattr(self, name), str) or getattr(self, name) not in words:
                self._refuse(name, " or ".join(map(repr, words)))
        if self.time_limit is not None and not _is_at_least(self.time_limit, 0):
            self._refuse("time_limit", "a number of seconds, or None")
        self._make_whole("seed", 0, "an integer from 0 up")
        if self.step_limit is not None and str(self.step_limit) != "auto":
            self._make_whole("step_limit", 1, "a positive number of iterations, 'auto' or None")
        if self.blocks is not None:
            object.__setattr__(self, "blocks", _as_choices(self.blocks))

    def _make_whole(self, name: str, least: int, wanted: str) -> None:
        value = getattr(self, name)
        if not _is_at_least(value, least) or value == math.inf or value != int(value):
            self._refuse(name, wanted)
        object.__setattr__(self, name, int(value))

    def _refuse(self, name: str, wanted: str) -> NoReturn:
        raise LaunchError(f"`{name}` is {wanted}, not {getattr(self, name)!r}")


def _is_at_least(value: object, least: int) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and operator.ge(value, least)


def _as_choices(blocks: object) -> list[Choice]:
    """Return what a user gave as `blocks`, checked and copied."""
    blocks = blocks.tolist() if isinstance(blocks, np.ndarray) else blocks
    if isinstance(blocks, tuple | range | str | bytes) or not isinstance(blocks, Iterable):
        return [_as_choice(blocks)]
    choices = [_as_choice(item) for item in blocks]
    if not choices:
        raise LaunchError("`blocks` chooses no block", "Pass None to run them all.")
    return choices


def _as_choice(item: object) -> Choice:
    if isinstance(item, tuple | list) and 1 <= len(item) <= 3:
        return tuple(map(_as_span, item))
    return _as_span(item)


def _as_span(item: object) -> Span:
    if _is_integer(item):
        return int(item)
    if isinstance(item, range):
        return item
    if isinstance(item, slice):
        parts = (item.start, item.stop, item.step)
        if all(part is None or _is_integer(part) for part in parts) and item.step != 0:
            return item
    raise LaunchError(
        f"`blocks` cannot hold {item!r}",
        "Give a block's number, a coordinate such as (1, 2), a range, a slice, or a list of these.",
    )


def _is_integer(value: object) -> TypeGuard[int | np.integer]:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


class Selection:
    """The whole clusters that hold some chosen blocks."""

    def __init__(self, choices: list[Choice] | None, grid: Coordinate, cluster: Coordinate) -> None:
        self._grid = grid
        self._cluster = cluster
        self._boxes = [self._box(choice) for choice in choices or [slice(None)]]
        chosen = sum(math.prod(map(len, box)) for box in self._boxes)
        if choices and not chosen:
            raise LaunchError(f"`blocks` chooses no block of the grid {grid}")
        self._corners: Iterable[Coordinate] = self._first_blocks()
        if choices and chosen <= _MAX_SORTED:
            self._corners = sorted(self._corners, key=lambda corner: corner[::-1])
            chosen = len(self._corners)
        self.count = min(math.prod(grid), chosen * math.prod(cluster))
        """The number of blocks; for a very large choice, a bound on it."""

    def __iter__(self) -> Iterator[list[Coordinate]]:
        """Yield the blocks of each cluster, in the order of their ranks. It can be done once."""
        places = [coordinate_of(rank, self._cluster) for rank in range(math.prod(self._cluster))]
        for x, y, z in self._corners:
            yield [(x + i, y + j, z + k) for i, j, k in places]

    def _first_blocks(self) -> Iterator[Coordinate]:
        """Yield the block of rank 0 of each chosen cluster."""
        seen = set()
        for box in self._boxes:
            for block in self._blocks_in(box):
                corner = tuple(i - i % n for i, n in zip(block, self._cluster, strict=True))
                if corner not in seen:
                    seen.add(corner)
                    yield corner

    def _blocks_in(self, box: list[range]) -> Iterator[Coordinate]:
        if len(box) == 1:
            return (coordinate_of(n % math.prod(self._grid), self._grid) for n in box[0])
        xs, ys, zs = box
        nx, ny, nz = self._grid
        return ((x % nx, y % ny, z % nz) for z in zs for y in ys for x in xs)

    def _box(self, choice: Choice) -> list[range]:
        """Return one range of numbers, or a range for each axis. Negative entries stay."""
        spans = (*choice, 0, 0)[:3] if isinstance(choice, tuple) else (choice,)
        extents = self._grid if isinstance(choice, tuple) else (math.prod(self._grid),)
        box = []
        for span, extent in zip(spans, extents, strict=True):
            if isinstance(span, slice):
                span = range(extent)[span]
            numbers = span if isinstance(span, range) else range(span, span + 1)
            if numbers and not all(-extent <= numbers[end] < extent for end in (0, -1)):
                raise LaunchError(
                    f"the grid {self._grid} has no block {choice}",
                    "A tuple is one coordinate; put several blocks in a list. "
                    "A slice fits any grid, and -1 is the last block.",
                )
            box.append(numbers)
        return box
