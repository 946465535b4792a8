"""`dot`: products of tiles."""

from __future__ import annotations

import math

import numpy as np

import cute_py as cute
from cute_py.analysis import is_power_of_two
from cute_py.tile import advice
from cute_py.tile.api import reshaping
from cute_py.tile.api.recording import current, record
from cute_py.tile.api.tile import Tile
from cute_py.tile.ir.statements import Dot
from cute_py.tile.ir.values import TileValue
from cute_py.tile.layouts import shapes
from cute_py.tile.layouts.bits import Shape
from cute_py.tile.layouts.mma import INSTRUCTIONS

_FLOAT8 = {cute.float8_e4m3, cute.float8_e5m2}
_INT8 = {cute.int8, cute.uint8}
_MAX_BATCH = 64


@advice.on_keywords
def dot(
    a: Tile,
    b: Tile,
    acc: Tile | None = None,
    *,
    instruction: str | None = None,
    warps: tuple[int, int] | None = None,
) -> Tile:
    """Return `a @ b + acc` for tiles (M, K) and (K, N), summed in float32, int32 or float64.

    Earlier axes are a batch, and broadcast. `instruction` is "wgmma", "mma.sync" or "fma", and
    `warps` counts those along M and N. `acc` does not change, so keep the result. `pipeline` has
    an example.
    """
    current()
    shape = _result_shape(a, b, acc)
    _check_options(instruction, warps)

    def multiply(*operands: Tile | None) -> Tile:
        left, right, addend = (None if x is None else x._value() for x in operands)
        assert left and right
        result = TileValue(shape[-2:], a.dtype.accumulator)
        record(Dot(result, left, right, addend, instruction=instruction, warps=warps))
        current().expect_use(result)
        return Tile._of(result)

    if len(shape) == 2:
        return multiply(a, b, acc)
    products = [
        multiply(*(None if x is None else _matrix(x, index) for x in (a, b, acc)))
        for index in np.ndindex(shape[:-2])
    ]
    return reshaping.join(*products, axis=0).reshape(shape)


def _matrix(tile: Tile, index: tuple[int, ...]) -> Tile:
    own = zip(index[len(index) + 2 - tile.ndim :], tile.shape, strict=False)
    result: Tile = tile[tuple(i % extent for i, extent in own)]
    return result


def _result_shape(a: Tile, b: Tile, acc: Tile | None) -> Shape:
    if not all(isinstance(x, Tile) and x.ndim >= 2 for x in (a, b)) or a.shape[-1] != b.shape[-2]:
        has_vector = any(isinstance(x, Tile) and x.ndim == 1 for x in (a, b))
        raise cute.LayoutError(
            f"a product takes tiles (M, K) and (K, N), not {a!r} and {b!r}",
            "Make a vector a column by `v[:, None]`, or a row by `v[None]`."
            if has_vector
            else "For a B that is stored as (N, K), pass its `.T`.",
        )
    if a.dtype is not b.dtype and {a.dtype, b.dtype} not in (_FLOAT8, _INT8):
        raise cute.TraceError(f"this multiplies {a.dtype} by {b.dtype}", "Convert one with `.to`.")
    if not a.dtype.is_float and a.dtype not in (*_INT8, cute.int16, cute.int32):
        raise cute.TraceError(f"a product takes floats or integers that fit int32, not {a.dtype}")
    shape = shapes.broadcast((*a.shape[:-1], 1), (*b.shape[:-2], 1, b.shape[-1]))
    if math.prod(shape[:-2]) > _MAX_BATCH:
        raise cute.TraceError(
            f"a product has a batch of at most {_MAX_BATCH} matrices, not {shape[:-2]}",
            "Loop over the batch, or spread it over the grid.",
        )
    dtype = a.dtype.accumulator
    if acc is not None and not (isinstance(acc, Tile) and (acc.shape, acc.dtype) == (shape, dtype)):
        raise cute.TraceError(f"this product adds to a Tile({dtype}, {shape}), not to {acc!r}")
    return shape


def _check_options(instruction: object, warps: object) -> None:
    if instruction not in (None, *INSTRUCTIONS):
        raise cute.TraceError(f"`instruction` is one of {INSTRUCTIONS}, not {instruction!r}")
    counts = warps if isinstance(warps, tuple | list) and len(warps) == 2 else [None]
    if warps is not None and not all(type(x) is int and is_power_of_two(x) for x in counts):
        raise cute.TraceError(f"`warps` is two powers of two, along M and N, unlike {warps!r}")
