"""Tiles, which all threads of a block hold together, and their elementwise operations."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self, TypeAlias

import numpy as np

import cute_py as cute
from cute_py.layout import known_multiple
from cute_py.tensor import DTypeLike, ScalarLike
from cute_py.tile import advice, shapes
from cute_py.tile.bits import Axes, BitLayout, padded, rearranged
from cute_py.tile.layouts import LayoutLike, MemoryLayout, shown
from cute_py.tile.program import Node, current

Axis = int | Sequence[int] | None
Other: TypeAlias = "Tile | ScalarLike | np.ndarray"

_DIVISIONS = (operator.floordiv, operator.mod)


class Contiguity(NamedTuple):
    """Indices that count up along `axis` from a multiple of `multiple`, and so can pick vectors."""

    axis: int
    multiple: int


class Tile(cute.Arithmetic):
    """An array with a static shape, spread over a block. It never changes.

    Operators and `cute.math` work elementwise and broadcast, as in NumPy. All threads of the
    block must come to each operation together.

    >>> import numpy as np
    >>> from cute_py import tile
    >>> def outer(a: tile.Tile, b: tile.Tile) -> tile.Tile:
    ...     return a[:, None] * b
    >>> @tile.kernel
    ... def table(y):
    ...     tile.store(y, outer(tile.arange(2, 4), tile.arange(3)).T)
    >>> y = np.zeros((3, 2), int)
    >>> table.launch(y, grid=1)
    >>> y.tolist()
    [[0, 0], [2, 3], [4, 6]]
    """

    shape: tuple[int, ...]
    dtype: cute.DType
    _node: Node | None = None
    _masks: tuple[storage.TileOperand, ...] = ()
    """For each load that it follows from elementwise: where that had memory rather than `fill`."""
    _contiguity: Contiguity | None = None

    __hash__ = object.__hash__

    def __init_subclass__(cls) -> None:
        cls.__name__ = "Tile"  # which errors show, Python's too; users know of no other kind

    def _registers(self, layout: BitLayout) -> cute.Tensor:
        """Return this thread's elements under `layout`."""
        raise NotImplementedError

    def _along(self, layout: BitLayout, axes: Axes) -> cute.Tensor:
        """Return what lies along each of this thread's elements of a larger tile."""
        own = layout.projected(self.shape, axes)
        have = [(axes[axis], position) for axis, position in own.values]
        return rearranged(self._registers(own), have, layout.values)

    def _with_masks(self, masks: tuple[storage.TileOperand, ...]) -> Self:
        """Give a tile that has just been made its masks."""
        self._masks = masks
        return self

    def _in_registers(self) -> storage.RegisterTile:
        """Return the same elements in registers."""
        return storage.derive(self.shape, [storage.whole(self)], owns=False)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def T(self) -> Tile:
        """The tile with its axes reversed."""
        return self.transpose()

    def transpose(self, *axes: int | Sequence[int]) -> Tile:
        """Return the tile whose axis i is this one's `axes[i]`. No data moves."""
        order = shapes.permutation(axes, self.shape)
        places = tuple(map(order.index, range(self.ndim)))
        return self._moved(tuple(self.shape[axis] for axis in order), places)

    def __getitem__(self, index: object) -> Tile:
        """Return the tile with new axes of extent 1, as in `t[:, None]`."""
        return self._moved(*shapes.expanded(self.shape, index))

    def _moved(self, shape: tuple[int, ...], places: tuple[int, ...]) -> Tile:
        result = storage.lazily(shape, [(self, places)])
        if self._contiguity:
            result._contiguity = self._contiguity._replace(axis=places[self._contiguity.axis])
        return result

    def reshape(self, *shape: int | Sequence[int]) -> Tile:
        """Return the same elements, in row-major order, in a shape that may have one -1."""
        return reshaping.reshape(self, shapes.reshaped(self.shape, shape))

    def to(self, dtype: DTypeLike) -> Tile:
        """Return the tile converted to `dtype`."""
        dtype = cute.as_dtype(dtype)
        return self if dtype is self.dtype else self._operate(lambda x: x.to(dtype), self)

    _cast = to

    def map(self, function: Callable[[cute.Scalar], cute.Scalar]) -> Tile:
        """Return `function` of each element. It takes one number, and may branch.

        It must be pure, since each thread that holds a copy of an element calls it.
        """
        dtype = storage.result_type([storage.whole(self)], lambda x: x.map(function))

        def compute(layout: BitLayout) -> cute.Tensor:
            registers = self._registers(layout)
            if padded(self.shape) == self.shape:
                return registers.map(function)
            inside = layout.masked(~cute.zeros_like(registers, cute.bool_), range(self.ndim), False)
            return registers.map(function, inside)  # so that it has no effect on the padding

        node = current().node(self.shape, dtype)
        return storage.make(node, [storage.whole(self)], compute)._with_masks(self._masks)

    def _operate(self, function: Callable[..., cute.Tensor], *operands: Any) -> Any:
        shapes.require_numbers(*(x for x in operands if not isinstance(x, Tile)))
        tiles = [x for x in operands if isinstance(x, Tile)]
        shape = shapes.broadcast(*(tile.shape for tile in tiles))
        current().require_uniform(*operands)
        if len(operands) == 2 and isinstance(operands[1], Tile):
            tiles[-1] = _guarded(function, *operands)

        def compute(*registers: cute.Tensor) -> cute.Tensor:
            own = iter(registers)
            return function(*(next(own) if isinstance(x, Tile) else x for x in operands))

        result = storage.lazily(shape, [storage.aligned(tile, shape) for tile in tiles], compute)
        if self._contiguity and len(tiles) == 1 and result.dtype.is_integer:
            result._contiguity = _contiguity_of(function, operands, int(operands[0] is not self))
        return result

    @advice.on_keywords
    def sum(self, axis: Axis = None, *, keepdims: bool = False) -> Any:
        """Add along `axis`, several axes, or all. With no axis left, the result is a number."""
        return reductions.reduce(self, "sum", axis, keepdims)

    @advice.on_keywords
    def max(self, axis: Axis = None, *, keepdims: bool = False) -> Any:
        """Like `sum`, for the largest element. A NaN wins."""
        return reductions.reduce(self, "max", axis, keepdims)

    @advice.on_keywords
    def min(self, axis: Axis = None, *, keepdims: bool = False) -> Any:
        """Like `sum`, for the smallest element. A NaN wins."""
        return reductions.reduce(self, "min", axis, keepdims)

    @advice.on_keywords
    def any(self, axis: Axis = None, *, keepdims: bool = False) -> Any:
        """Like `sum`, for whether some element is not zero."""
        return (self != 0).max(axis, keepdims=keepdims)

    @advice.on_keywords
    def all(self, axis: Axis = None, *, keepdims: bool = False) -> Any:
        """Like `sum`, for whether no element is zero."""
        return (self != 0).min(axis, keepdims=keepdims)

    @advice.on_keywords
    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Any:
        """Return the index of the first maximum along `axis`, or of all in row-major order."""
        return reductions.first_extreme(self, "max", axis, keepdims)

    @advice.on_keywords
    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Any:
        """Like `argmax`, for the first minimum."""
        return reductions.first_extreme(self, "min", axis, keepdims)

    @advice.on_keywords
    def cumsum(self, axis: int = -1) -> Tile:
        """Return the sum of each element and those before it along `axis`."""
        return reductions.cumulative_sum(self, axis)

    def __matmul__(self, other: Tile) -> Tile:
        return dot.dot(self, other)

    def to_layout(self, layout: LayoutLike, *, free: bool = False) -> Tile:
        """Return the tile in `layout`. With `free`, refuse if that moves data between threads."""
        program = current()
        wanted = program.demand(self.shape, layout)
        own = self._node.layout if self._node and not program.is_analysis else wanted
        if free and own.threads != wanted.threads:
            raise cute.TraceError(
                f"going from {shown(own)} to {shown(wanted)} moves elements between threads, "
                "which is not free",
                "Print the kernel's `.choices(...)` to see where the first layout comes from.",
            )
        return storage.derive(self.shape, [storage.whole(self)], layout=wanted, owns=False)

    def to_shared(self, layout: MemoryLayout | None = None) -> Tile:
        """Return the tile in shared memory, from which any layout can read it."""
        return storage.stage(self, object(), given=layout)

    @property
    def layout(self) -> Any:
        """Its `TileLayout`, or the layout of its shared memory. Asking for it fixes it."""
        raise NotImplementedError

    @property
    def tensor(self) -> cute.Tensor:
        """The CuTe tensor under it: this thread's registers, or the shared memory."""
        raise NotImplementedError

    def __carrier__(self) -> storage.TilePhi:
        return storage.TilePhi(self)

    def __gather__(self) -> cute.Tensor:
        advice = "Call it outside the branch or loop: only one thread prints a line with a tile."
        cute.require_uniform("printf of a tile", advice=advice)
        layout = cute.Layout(padded(self.shape), cute.RowMajor)
        memory = storage.stage(self, "printf", given=layout).tensor
        return cute.make_tensor(memory, cute.Layout(self.shape, layout.stride))

    def __bool__(self) -> bool:
        raise cute.TraceError(
            "a tile has no single truth value",
            "Use tile.where, `&` and `|`, cute.math.maximum, or a reduction such as `t.max()`.",
        )

    def __iter__(self) -> NoReturn:
        raise cute.TraceError("a tile cannot be looped over", "Use `.map`, or a reduction.")

    def __setitem__(self, index: object, value: object) -> NoReturn:
        raise cute.TraceError("a tile never changes", "Make a new one with tile.where.")

    if not TYPE_CHECKING:  # a type checker would take it for a source of any attribute

        def __getattr__(self, name: str) -> NoReturn:
            raise advice.NAMES.no_attribute("a Tile", name)

    def __repr__(self) -> str:
        return f"Tile({self.dtype}, {self.shape})"


def _contiguity_of(function: object, operands: Sequence[Any], position: int) -> Contiguity | None:
    """Return what `function` leaves of one operand's contiguity, if the others are integers."""
    if function is not operator.add and (function is not operator.sub or position):
        return None
    addend = operands[1 - position] + 0  # the sum makes a bool an integer
    axis, multiple = operands[position]._contiguity
    while multiple > 1 and not known_multiple(addend, multiple):
        multiple //= 2
    return Contiguity(axis, multiple)


def _guarded(function: object, left: object, right: Tile) -> Tile:
    """Return the right operand of `function`, with ones where it could fault for no real reason."""
    if _is_float(left) or _is_float(right):
        return right
    if function in _DIVISIONS and right._masks:
        operands = [storage.whole(right), *right._masks]
        right = storage.derive(right.shape, operands, _without_filled_zeros)
    is_opaque = not isinstance(function, BuiltinFunctionType)  # as cute.math.pow is
    may_fault = is_opaque or function in (*_DIVISIONS, operator.pow)
    return _padded_with_ones(right) if may_fault and padded(right.shape) != right.shape else right


def _is_float(operand: object) -> bool:
    is_traced_float = getattr(getattr(operand, "dtype", None), "is_float", False)
    return is_traced_float or isinstance(operand, float | np.floating)


def _without_filled_zeros(registers: cute.Tensor, *masks: cute.Tensor) -> cute.Tensor:
    is_kept = functools.reduce(operator.and_, masks) | (registers != 0)
    return cute.math.where(is_kept, registers, registers.dtype(1))


def _padded_with_ones(tile: Tile) -> Tile:
    def compute(layout: BitLayout) -> cute.Tensor:
        return layout.masked(tile._registers(layout), range(tile.ndim), 1)

    if isinstance(tile, storage.RematerialisedTile):
        return storage.RematerialisedTile(tile.shape, tile.dtype, compute, tile._length + 1)
    node = current().node(tile.shape, tile.dtype)
    return storage.make(node, [storage.whole(tile)], compute)._with_masks(tile._masks)


def _augmented(function: Callable[[Tile, Other], Tile]) -> Callable[[Tile, Other], Tile]:
    """Return `+=` or its like. It makes a new tile, which a user may not expect."""

    def assign(self: Tile, other: Other) -> Tile:
        result = function(self, other)
        current().expect_use(result._node)
        return result

    return assign


for _name in "add sub mul truediv floordiv mod pow and or xor lshift rshift".split():  # noqa: SIM905
    setattr(Tile, f"__i{_name}__", _augmented(getattr(operator, f"__{_name}__")))

# These build on `Tile`, so they come last, and the package imports this module before them.
from cute_py.tile import storage  # noqa: E402
from cute_py.tile.api import dot, reductions, reshaping  # noqa: E402
