"""Tensors whose elements are their own coordinates."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from cute_py.arithmetic import ScalarLike
from cute_py.errors import TraceError
from cute_py.hardware import Space
from cute_py.layout import IntTuple, as_coord, is_static, leaves, make_identity_layout, unflatten
from cute_py.tensor import host
from cute_py.tensor.dtypes import int32
from cute_py.tensor.engine import Engine
from cute_py.tensor.tensor import Tensor, TensorOrScalar, view


@dataclass(frozen=True)
class Coordinates(Engine):
    """No storage: the element at an offset is that offset, as a tuple nested like `profile`."""

    profile: IntTuple
    dtype = int32
    space = Space.COORDINATE
    in_kernel: ClassVar[Callable[[], Engine | None]] = staticmethod(lambda: None)
    """Set by the tracer: returns the engine that puts coordinates in registers, in a kernel."""

    def __str__(self) -> str:
        return "coordinates"

    def read(self, element: Tensor) -> object:
        return as_coord(element.offset, self.profile)

    def load(self, tensor: Tensor, fill: ScalarLike, pred: TensorOrScalar | None) -> Tensor:
        engine = Coordinates.in_kernel() or self.refuse("loaded outside a kernel")
        return engine.load(tensor, fill, pred)

    def in_bounds(self, tensor: Tensor) -> Tensor:
        if engine := Coordinates.in_kernel():
            return engine.in_bounds(tensor)
        parts = [part for bound in tensor.bounds for part in (bound.offset, bound.limit)]
        if not all(map(is_static, (tensor.layout.shape, *parts))):
            raise TraceError(
                "a tensor of coordinates has no mask whose limits are only known at run time",
                "Call `.in_bounds()` on the tile of data, or compare each coordinate.",
            )
        return host.in_bounds(tensor)


def make_identity_tensor(shape: IntTuple) -> Tensor:
    """Return the tensor whose element at each coordinate is that coordinate.

    Tiled like a tensor of data, it tells where each element came from, in the overhang too.

    >>> make_identity_tensor((4, 8))[13]
    (1, 3)
    """
    layout = make_identity_layout(shape)
    return view(Coordinates(unflatten([0] * len(leaves(layout.shape)), layout.shape)), layout)
