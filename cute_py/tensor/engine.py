"""The protocol through which a tensor reaches its elements."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from cute_py.errors import TraceError
from cute_py.hardware import Space
from cute_py.tensor.dtypes import DType

if TYPE_CHECKING:
    from cute_py.tensor.tensor import Tensor


class Engine:
    """Storage, or a rule, that gives each offset an element. What is not overridden is refused."""

    dtype: DType
    space: Space
    alignment: int = 1
    """A power of two that divides the address of offset 0, in bytes."""

    def read(self, element: Tensor) -> Any:
        """Return the value of a view with no modes, or 0 if it overhangs."""
        self.refuse("read")

    def write(self, element: Tensor, value: Any) -> None:
        """Set the value of a view with no modes, unless it overhangs."""
        self.refuse("written")

    def load(self, tensor: Tensor, fill: Any, pred: Any) -> Tensor:
        """Return a compact copy, with `fill` where it overhangs or `pred` is false."""
        self.refuse("read")

    def store(self, tensor: Tensor, source: Any, pred: Any) -> None:
        """Write a tensor or one number to the elements that are in bounds and satisfy `pred`."""
        self.refuse("written")

    def in_bounds(self, tensor: Tensor) -> Tensor:
        """Return which elements do not overhang."""
        self.refuse("masked")

    def apply(self, function: Callable[..., Any], like: Tensor, *operands: Any) -> Tensor:
        """Return a new tensor: `function` of each element of the operands, broadcast."""
        self.refuse("used in arithmetic")

    def map(self, tensor: Tensor, function: Callable[[Any], Any], pred: Any) -> Tensor:
        """Return a new tensor: `function`, which may branch, of each element where `pred` holds."""
        self.refuse("mapped")

    def reduce(self, tensor: Tensor, function: Callable[..., Any], modes: Any) -> Tensor:
        """Return a new tensor that holds the elements along `modes`, combined by `function`."""
        self.refuse("reduced")

    def recast(self, dtype: DType) -> Engine:
        """Return the engine of the same bytes as another type, with the same origin."""
        self.refuse("recast")

    def refuse(self, action: str) -> NoReturn:
        """Raise the error for something that this engine does not do."""
        raise TraceError(f"a tensor of {self} cannot be {action}")
