"""Ragged tensor maps, whose boxes are clipped at a row that each copy chooses.

TMA only clips at a map's extents. So the ragged dimension gets the extent 2**30, and a box with
`n` rows left starts at 2**30 - n. Two more dimensions bring the address back, modulo 2**64:

    dimension   coordinate   stride          adds
    ragged      2**30 - n    s               (2**30 - n) * s
    end         row + n      s               (row + n) * s
    wrap        2**30        2**34 - s       2**64 - 2**30 * s

The idea is that of Triton's `ragged_tma`.
"""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral

from cute_py.atoms.tensor_map import MAX_RANK, MapGeometry, TensorMapFormat
from cute_py.errors import LaunchError, LayoutError
from cute_py.layout import Int

MAX_ROWS = 2**30
_WRAP_STRIDE = 2**64 // MAX_ROWS


@dataclass(frozen=True)
class RaggedFormat(TensorMapFormat):
    """A map of the tensor's dimensions, and then of the end and the wrap."""

    dimension: int
    """The ragged one."""

    def geometry(self, extents: tuple[int, ...], strides: tuple[int, ...]) -> MapGeometry:
        rows = extents[self.dimension]
        if rows > MAX_ROWS:
            raise LaunchError(f"the ragged mode of a TMA copy has at most 2**30 rows, not {rows}")
        stride = strides[self.dimension]
        stretched = list(extents)
        stretched[self.dimension] = MAX_ROWS if rows else 0
        return MapGeometry(
            (*stretched, rows + 1, MAX_ROWS + 1),
            (*strides, stride, _WRAP_STRIDE - stride % _WRAP_STRIDE),
        )

    def corner(self, plain: list[Int], step: Int, rows_left: Int) -> list[Int]:
        """Return the coordinates of a box, given those in a plain map.

        The box starts `step` rows into a tile that has `rows_left`, which is not negative.
        """
        corner = list(plain)
        corner[self.dimension] = MAX_ROWS - rows_left + step
        return [*corner, plain[self.dimension] - step + rows_left, MAX_ROWS]


def ragged_format(plain: TensorMapFormat, modes: tuple[int, ...], ragged: object) -> RaggedFormat:
    """Return `plain`, whose dimensions are the tensor's `modes`, with the mode `ragged` clipped."""
    if isinstance(ragged, bool) or not isinstance(ragged, Integral) or int(ragged) not in modes:
        raise LayoutError(
            f"`ragged` is None or a mode of the tensor, from 0 to {len(modes) - 1}, not {ragged!r}"
        )
    if ragged == modes[0]:
        raise LayoutError(
            f"mode {ragged} is contiguous, so it cannot be ragged",
            "Make another mode ragged, or copy without TMA.",
        )
    if plain.rank + 2 > MAX_RANK:
        raise LayoutError(
            f"a ragged TMA copy takes 2 of a tensor map's {MAX_RANK} dimensions, so its tensor has "
            f"at most {MAX_RANK - 2} modes, not {plain.rank}",
            "Merge some modes, or make a copy for each slice.",
        )
    box = (*plain.box, 1, 1)
    return RaggedFormat(plain.dtype, box, plain.swizzle_bytes, modes.index(int(ragged)))
