"""A thread's elements of a tile, as a flat register tensor in the order of its layout's digits."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

import cute_py as cute
from cute_py import ir
from cute_py.dsl import as_expr, element_at, for_each, set_element
from cute_py.tensor import view
from cute_py.tile.layouts.bits import BitLayout


def _offsets(registers: cute.Tensor) -> np.ndarray:
    count = cute.size(registers)
    return np.broadcast_to(registers.layout(np.arange(count)) + int(registers.offset), count)


def _as_layout(offsets: np.ndarray) -> cute.Layout | None:
    """Return the flat layout whose values are `offsets` less the first, if there is one."""
    extents = []
    strides = []
    while len(offsets) > 1:
        stride = int(offsets[1] - offsets[0])
        run = int(np.argmin(np.append(np.diff(offsets) == stride, False))) + 1
        extent = math.gcd(run, len(offsets))
        table = offsets.reshape(-1, extent)
        if extent == 1 or (table - table[:, :1] != np.arange(extent) * stride).any():
            return None
        extents.append(extent)
        strides.append(stride)
        offsets = table[:, 0]
    return cute.Layout(tuple(extents) or 1, tuple(strides) or 0)


def picked(registers: cute.Tensor, numbers: np.ndarray) -> cute.Tensor:
    """Return the registers with these `numbers`, with a mode for each axis: a view, or a copy."""
    table = _offsets(registers)[numbers]
    first = int(table.flat[0])
    axes = range(table.ndim)
    lines = [table[tuple(slice(None) if x == axis else 0 for x in axes)] - first for axis in axes]
    modes = [mode for mode in map(_as_layout, lines) if mode is not None]
    if len(modes) == table.ndim and (sum(np.ix_(*lines)) + first == table).all():
        return view(registers.engine, cute.make_layout(*modes), first)
    result = cute.make_rmem_tensor(table.shape, registers.dtype)
    for target, source in enumerate(numbers.ravel("F").tolist()):
        set_element(result, target, element_at(registers, source).expr)
    return result


def reordered(registers: cute.Tensor, source: BitLayout, target: BitLayout) -> cute.Tensor:
    """Return a thread's own registers in another order, repeated along the bits that they lack."""
    if source.digits == target.digits:
        return registers
    return picked(registers, source.registers_of(target.places))


def half(
    registers: cute.Tensor, layout: BitLayout, bit: tuple[int, int], value: int
) -> cute.Tensor:
    """Return the registers in which `bit` has `value`, in the order of the layout without it."""
    places = layout.without([bit]).places.copy()
    places[bit[0]] += value << bit[1]
    return picked(registers, layout.registers_of(places))


def tabulated(
    count: int, dtypes: Sequence[cute.DType], values_at: Callable[[cute.Int], Sequence[ir.Expr]]
) -> list[cute.Tensor]:
    """Return registers that are computed by one unrolled loop."""
    results = [cute.make_rmem_tensor(count, dtype) for dtype in dtypes]
    with for_each(count) as index:
        for result, value in zip(results, values_at(index), strict=True):
            set_element(result, index, value)
    return results


def selected(test: cute.Bool, first: cute.Tensor, second: cute.Tensor) -> cute.Tensor:
    def value_at(index: cute.Int) -> list[ir.Expr]:
        arms = (element_at(x, index).expr for x in (first, second))
        return [ir.build("select", as_expr(test), *arms)]

    return tabulated(cute.size(first), [first.dtype], value_at)[0]


def merged(halves: Sequence[cute.Tensor], layout: BitLayout, bit: tuple[int, int]) -> cute.Tensor:
    """Undo `half`."""
    result = cute.make_rmem_tensor(layout.count, halves[0].dtype)
    for value, part in enumerate(halves):
        assign(half(result, layout, bit, value), part)
    return result


def assign(target: cute.Tensor, source: cute.Tensor) -> None:
    with for_each(cute.size(target)) as index:
        set_element(target, index, element_at(source, index).expr)


def as_words(registers: cute.Tensor, count: int) -> cute.Tensor:
    """Return each `count` narrow elements in one 32-bit word."""
    bits = registers.dtype.bits
    unsigned = cute.as_dtype(f"uint{bits}")

    def word_at(index: cute.Int) -> list[ir.Expr]:
        parts = (
            cute.math.bitcast(element_at(registers, index * count + i), unsigned)
            for i in range(count)
        )
        word = cute.uint32(0)
        for i, part in enumerate(parts):
            word = word | cute.uint32(part) << i * bits
        return [as_expr(word)]

    return tabulated(cute.size(registers) // count, [cute.uint32], word_at)[0]


def from_words(words: cute.Tensor, count: int, dtype: cute.DType) -> cute.Tensor:
    """Undo `as_words`."""
    unsigned = cute.as_dtype(f"uint{dtype.bits}")

    def element(index: cute.Int) -> list[ir.Expr]:
        shift = cute.uint32(index % count * dtype.bits)
        return [
            as_expr(cute.math.bitcast(unsigned(element_at(words, index // count) >> shift), dtype))
        ]

    return tabulated(cute.size(words) * count, [dtype], element)[0]
