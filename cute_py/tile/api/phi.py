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
    pending = [new]
    seen = {old}
    while pending:
        tile = pending.pop()
        if not isinstance(tile, Tile) or tile in seen or tile._formula.birth <= old._formula.birth:
            continue
        seen.add(tile)
        maker = tile._maker
        if isinstance(maker, TilePhi):
            pending += maker.arrivals
        elif isinstance(maker, Map) and (tile.shape, tile.dtype) == (old.shape, old.dtype):
            maker.updates = maker.updates or old._formula
