"""The protocol through which a tensor reaches its elements."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from cute_py.arithmetic import ScalarLike
from cute_py.errors import TraceError
from cute_py.hardware import VECTOR_BYTES, Space
from cute_py.layout import IntTuple
from cute_py.tensor.dtypes import DType

if TYPE_CHECKING:
    from cute_py.tensor.tensor import Tensor, TensorOrScalar


class Engine:
    """Storage, or a rule, that gives each offset an element. What is not overridden is refused."""

    dtype: DType
    space: Space
    alignment: int = 1
    """A power of two that divides the address of offset 0, in bytes."""

    def read(self, element: Tensor) -> object:
        """Return the value of a view with no modes, or 0 if it overhangs."""
        self.refuse("read")

    def write(self, element: Tensor, value: Any) -> None:
        """Set the value of a view with no modes, unless it overhangs."""
        self.store(element, value, None)

    def load(self, tensor: Tensor, fill: ScalarLike, pred: TensorOrScalar | None) -> Tensor:
        """Return a compact copy, with `fill` where it overhangs or `pred` is false."""
        self.refuse("read")

    def store(self, tensor: Tensor, source: TensorOrScalar, pred: TensorOrScalar | None) -> None:
        """Write a tensor or one number to the elements that are in bounds and satisfy `pred`."""
        self.refuse("written")

    def in_bounds(self, tensor: Tensor) -> Tensor:
        """Return which elements do not overhang."""
        self.refuse("masked")

    def apply(
        self, function: Callable[..., Any], like: Tensor, *operands: TensorOrScalar
    ) -> Tensor:
        """Return a new tensor: `function` of each element of the operands, broadcast."""
        self.refuse("used in arithmetic")

    def map(
        self, tensor: Tensor, function: Callable[..., ScalarLike], pred: TensorOrScalar | None
    ) -> Tensor:
        """Return a new tensor: `function`, which may branch, of each element where `pred` holds."""
        self.refuse("mapped")

    def reduce(
        self, tensor: Tensor, function: Callable[..., Any], modes: IntTuple | None
    ) -> Tensor:
        """Return a new tensor that holds the elements along `modes`, combined by `function`."""
        self.refuse("reduced")

    def recast(self, dtype: DType) -> Engine:
        """Return the engine of the same bytes as another type, with the same origin."""
        self.refuse("recast")

    def numpy(self, tensor: Tensor, may_copy: bool = True) -> np.ndarray:
        """Return the elements as an array with an axis per mode."""
        self.refuse("made into an array")

    def export(self, tensor: Tensor, **options: Any) -> object:
        """Return a DLPack capsule, given the options of `__dlpack__`."""
        self.refuse("made into an array")

    def dlpack_device(self) -> tuple[int, int]:
        """Return DLPack's type and number of the device."""
        self.refuse("made into an array")

    def refuse(self, action: str) -> NoReturn:
        """Raise the error for something that this engine does not do."""
        raise TraceError(f"a tensor of {self} cannot be {action}")


@dataclass(frozen=True, eq=False)
class DeclaredEngine(Engine):
    """The engine of a tensor that only describes an argument."""

    dtype: DType
    dynamic: bool
    space = Space.GLOBAL
    alignment = VECTOR_BYTES

    def __str__(self) -> str:
        return "declared elements, which have no storage,"

    def recast(self, dtype: DType) -> Engine:
        return DeclaredEngine(dtype, self.dynamic)
