"""Identity tensors in kernels: their masks and their coordinates, in registers."""

from __future__ import annotations

from typing import Any

from cute_py.dsl.memory import elements, registers
from cute_py.dsl.trace import in_kernel
from cute_py.dsl.values import as_expr
from cute_py.errors import TraceError
from cute_py.ir import Expr, build
from cute_py.layout import leaves
from cute_py.tensor import Coordinates, Tensor


class _TracedCoordinates(registers.TracedEngine):
    def load(self, tensor: Tensor, fill: Any, pred: Any) -> Tensor:
        registers.check_access(tensor, pred)

        def coordinate(index: Any) -> Expr:
            found = leaves(tensor[index])
            if len(found) != 1:
                raise TraceError(
                    f"each element of {tensor} has {len(found)} coordinates, not one number",
                    "Index it, as in `row, column = t[i]`.",
                )
            mask = build("and", registers.enabled(pred, index), elements.mask_at(tensor, index))
            return build(
                "select", mask, as_expr(found[0], tensor.dtype), as_expr(fill, tensor.dtype)
            )

        return registers.tabulate(tensor, tensor.dtype, coordinate)


Coordinates.in_kernel = staticmethod(lambda: _TracedCoordinates() if in_kernel() else None)
