"""Tiles in control flow: the variables that carry them, and which of them are accumulators."""

from __future__ import annotations

from collections.abc import Callable

import cute_py as cute
from cute_py.dsl import as_expr, common_type, is_scalar
from cute_py.tile.api.recording import record
from cute_py.tile.api.tile import Tile
from cute_py.tile.ir.statements import DeclareTile, Map, ReadTile, WriteTile
from cute_py.tile.ir.values import TileValue, TileVariable
from cute_py.tile.layouts.bits import Shape


class TilePhi:
    """The variable of a tile where paths of control meet."""

    def __init__(self, sample: Tile) -> None:
        self._variable = TileVariable("carried", sample.dtype, shape=sample.shape)
        self.arrivals: list[Tile] = []
        self._latest: Tile | None = None
        record(DeclareTile(self._variable))

    def stage(self, value: object) -> Callable[[], None]:
        """Read `value`, and return the function that writes it here."""
        variable = self._variable
        value = widener(variable.shape, variable.dtype)(value)
        kind = variable.shape, variable.dtype
        if not isinstance(value, Tile) or (value.shape, value.dtype) != kind:
            differs_in_type = isinstance(value, Tile) and value.shape == variable.shape
            advice = ". Start it in that type, or convert it with `.to`" if differs_in_type else ""
            raise cute.TraceError(
                f"it is Tile({variable.dtype}, {variable.shape}) on one path and {value!r} on "
                f"another{advice}"
            )
        if self._latest is not None:  # this is a loop's back edge
            note_update(self._latest, value)
        self.arrivals.append(value)
        write = WriteTile(variable, value._value())
        return lambda: record(write)

    def load(self) -> Tile:
        """Return the tile that came by whichever path was taken."""
        result = TileValue(self._variable.shape, self._variable.dtype)
        record(ReadTile(result, self._variable))
        self._latest = Tile._of(result)
        self._latest._maker = self
        return self._latest


def widener(shape: Shape, dtype: cute.DType) -> Callable[[object], object]:
    """Return what makes such a tile of a number that its type can hold."""

    def widen(value: object) -> object:
        fits = is_scalar(value) and common_type(dtype.numpy.type(0), value) is dtype
        return Tile(shape, as_expr(value, dtype)) if fits else value

    return widen


def note_update(old: Tile, new: object) -> None:
    """Note that `new` takes the place of `old`, as a loop's next iteration or `+=` makes it."""
    if not isinstance(new, Tile):
        return
    for tile in sorted(_history(old, new, False), key=lambda x: x._formula.birth):
        steps = [x for x in _history(old, tile, True) if x is not old]
        if all(x._replaces is not None and _is_newer(x, old) for x in steps):
            for step in steps:  # Each of `h *= a` and `h += b` updates `h` by itself.
                _mark(step._replaces, step)
        elif _is_newer(tile, old):
            _mark(old, tile)


def _is_newer(tile: Tile, other: Tile) -> bool:
    return tile._formula.birth > other._formula.birth


def _history(old: Tile, new: Tile, has_steps: bool) -> list[Tile]:
    """Return what `new` is on each path since `old`, and with `has_steps`, what those replaced."""
    found = []
    pending = [new]
    seen = set()
    while pending:
        if id(tile := pending.pop()) in seen:
            continue
        seen.add(id(tile))
        if isinstance(tile._maker, TilePhi) and _is_newer(tile, old):
            pending += tile._maker.arrivals
            continue
        found.append(tile)
        if has_steps and tile._replaces is not None and _is_newer(tile, old):
            pending.append(tile._replaces)
    return found


def _mark(old: Tile | None, new: Tile) -> None:
    maker = new._maker
    if (
        old is None
        or not isinstance(maker, Map)
        or (new.shape, new.dtype) != (old.shape, old.dtype)
    ):
        return
    new._replaces = old
    if not any(x is old._formula for x in maker.updates):
        maker.updates += (old._formula,)
