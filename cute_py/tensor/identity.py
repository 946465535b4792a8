"""Identity tensors, whose elements are their own coordinates."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from cute_py import layout as algebra
from cute_py.arithmetic import ScalarLike
from cute_py.errors import TraceError
from cute_py.hardware import Space
from cute_py.layout import IntTuple
from cute_py.tensor.dtypes import int32
from cute_py.tensor.engine import Engine
from cute_py.tensor.host import bounds_mask, compact_tensor
from cute_py.tensor.tensor import Tensor, TensorOrScalar, view


@dataclass(frozen=True)
class CoordinateEngine(Engine):
    """No storage: the element at an offset is that offset, as a tuple nested like `profile`."""

    profile: IntTuple
    dtype = int32
    space = Space.COORDINATE
    in_kernel: ClassVar[Callable[[], Engine | None]] = staticmethod(lambda: None)
    """Set by the tracer: returns the engine that puts coordinates in registers, in a kernel."""

    def __str__(self) -> str:
        return "coordinates"

    def read(self, element: Tensor) -> object:
        return algebra.as_coord(element.offset, self.profile)

    def load(self, tensor: Tensor, fill: ScalarLike, pred: TensorOrScalar | None) -> Tensor:
        engine = CoordinateEngine.in_kernel() or self.refuse("loaded outside a kernel")
        return engine.load(tensor, fill, pred)

    def in_bounds(self, tensor: Tensor) -> Tensor:
        if engine := CoordinateEngine.in_kernel():
            return engine.in_bounds(tensor)
        parts = [(bound.offset, bound.limit) for bound in tensor.bounds]
        if not algebra.is_static((tensor.shape, parts)):
            raise TraceError(
                "a tensor of coordinates has no mask whose limits are only known at run time",
                "Call `.in_bounds()` on the tile of data, or compare each coordinate.",
            )
        return compact_tensor(bounds_mask(tensor), tensor.shape)


def make_identity_tensor(shape: IntTuple) -> Tensor:
    """Return the tensor whose element at each coordinate is that coordinate.

    Tiled like a tensor of data, it tells where each element came from, in the overhang too.

    >>> make_identity_tensor((4, 8))[13]
    (1, 3)
    """
    layout = algebra.make_identity_layout(shape)
    return view(CoordinateEngine(algebra.transform_leaf(lambda _: 0, layout.shape)), layout)
