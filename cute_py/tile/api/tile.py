"""Tiles, which all threads of a block hold together."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np

import cute_py as cute
from cute_py import ir
from cute_py.tensor import DTypeLike, ScalarLike
from cute_py.tile import advice
from cute_py.tile.api.recording import current, record
from cute_py.tile.ir.statements import Function, Load, Map
from cute_py.tile.ir.values import TileValue
from cute_py.tile.layouts import shapes
from cute_py.tile.layouts.bits import Shape
from cute_py.tile.layouts.public import LayoutLike, MemoryLayout

Axis = int | Sequence[int] | None
Other: TypeAlias = "Tile | ScalarLike | np.ndarray"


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
    _maker: Map | Load | phi.TilePhi | None = None
    _replaces: Tile | None = None
    """The tile whose name it took over, by an augmented assignment or as an accumulator."""
    _shared: tuple[Tile, tuple[int, ...]] | None = None
    """The tile in shared memory of which this is a view, and the order of that one's axes."""

    __hash__ = object.__hash__

    def __init__(
        self, _shape: Shape, _formula: ir.Expr, _sources: Sequence[TileValue] = ()
    ) -> None:
        self.shape = _shape
        self.dtype = _formula.dtype
        self._formula = _formula
        self._sources = tuple(_sources)
        """The statements' results that its formula is of, or was before it was simplified."""

    @staticmethod
    def _of(value: TileValue) -> Tile:
        return Tile(value.shape, value, [value])

    @property
    def _is_formula(self) -> bool:
        """Whether it takes no registers, and is computed afresh for each use."""
        return self._sources != (self._formula,) or self._sources[0].shape != self.shape

    def _value(self) -> TileValue:
        """Return it as a statement's result."""
        if not self._is_formula:
            return self._sources[0]
        result = TileValue(self.shape, self.dtype, self._formula.facts)
        record(Map((result,), Function((self._formula,)), self._sources))
        return result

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
        return indexing.transpose(self, shapes.permutation(axes, self.shape))

    def __getitem__(self, index: object) -> Any:
        """Return a part or a gather, as in NumPy. With an index for each axis, it is a number."""
        return indexing.subscript(self, index)

    def reshape(self, *shape: int | Sequence[int]) -> Tile:
        """Return the same elements, in row-major order, in a shape that may have one -1."""
        return reshaping.reshape(self, shapes.reshaped(self.shape, shape))

    @advice.on_keywords
    def to(self, dtype: DTypeLike) -> Tile:
        """Return the tile converted to `dtype`."""
        dtype = cute.as_dtype(dtype)
        return self if dtype is self.dtype else self._operate(lambda x: x.to(dtype), self)

    _cast = to

    def filled(self, value: Tile | ScalarLike) -> Tile:
        """Return the tile with `value` as data wherever an element is missing."""
        return elementwise.filled(self, value)

    def exists(self) -> Tile:
        """Return a tile of bools that is false wherever an element is missing."""
        return elementwise.exists(self, range(self.ndim))

    def map(self, function: Callable[[cute.Scalar], cute.Scalar]) -> Any:
        """Return `function` of each element, as `tile.map` does."""
        return elementwise.map(function, self)

    def _operate(self, function: Callable[..., Any], *operands: Any) -> Any:
        return elementwise.operate(function, operands)

    @advice.on_keywords
    def sum(self, axis: Axis = None, *, keepdims: bool = False) -> Any:
        """Add along `axis`, several axes, or all. With no axis left, the result is a number."""
        return reductions.builtin(self, "sum", axis, keepdims)

    @advice.on_keywords
    def max(self, axis: Axis = None, *, keepdims: bool = False) -> Any:
        """Like `sum`, for the largest element. A NaN wins."""
        return reductions.builtin(self, "max", axis, keepdims)

    @advice.on_keywords
    def min(self, axis: Axis = None, *, keepdims: bool = False) -> Any:
        """Like `sum`, for the smallest element. A NaN wins."""
        return reductions.builtin(self, "min", axis, keepdims)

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
    def cumsum(self, axis: int = -1, *, reverse: bool = False) -> Tile:
        """Return the sum of each element and those before it along `axis`, or those after it."""
        return reductions.cumulative_sum(self, axis, reverse)

    def __matmul__(self, other: Tile) -> Tile:
        return dot.dot(self, other)

    def to_layout(self, layout: LayoutLike, *, free: bool = False) -> Tile:
        """Return the tile in `layout`. With `free`, refuse if that moves data between threads."""
        return threads.to_layout(self, layout, free)

    def to_shared(self, layout: MemoryLayout | None = None) -> Tile:
        """Return the tile in shared memory, from which any layout can read it."""
        return threads.to_shared(self, layout)

    @property
    def layout(self) -> Any:
        """Its `TileLayout`, or the layout of its shared memory. Asking for it fixes it."""
        return threads.layout_of(self)

    @property
    def tensor(self) -> cute.Tensor:
        """The CuTe tensor under it: this thread's registers, or the shared memory."""
        return threads.tensor_of(self)

    # What the tracer asks of a value that goes through control flow, is printed or is asserted.

    def __carrier__(self) -> phi.TilePhi:
        return phi.TilePhi(self)

    def __widener__(self) -> Callable[[object], object]:
        return phi.widener(self.shape, self.dtype)

    def __updated__(self, new: object) -> None:
        phi.note_update(self, new)

    def __gather__(self) -> cute.Tensor:
        return threads.for_printing(self)

    def __mapped__(self, function: Callable[..., object], *operands: object) -> object:
        return elementwise.apply(function, operands)

    def __asserted__(self) -> object:
        return self.all()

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


def _augmented(name: str) -> Callable[[Tile, Other], Tile]:
    """Return `+=` or its like. It makes a new tile, which a user may not expect."""
    function = getattr(operator, f"__{name}__")

    def assign(self: Tile, other: Other) -> Tile:
        result: Tile = function(self, other)
        if not result._is_formula:
            current().expect_use(result._value())
        if name in ("add", "sub", "or", "xor"):
            phi.note_update(self, result)
        elif result is not self:
            result._replaces = self
        return result

    return assign


for _name in "add sub mul truediv floordiv mod pow and or xor lshift rshift".split():  # noqa: SIM905
    setattr(Tile, f"__i{_name}__", _augmented(_name))

# These build on `Tile`, so they come last, and the package imports this module before them.
from cute_py.tile.api import (  # noqa: E402
    dot,
    elementwise,
    indexing,
    phi,
    reductions,
    reshaping,
    threads,
)
