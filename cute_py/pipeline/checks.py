"""How the parts of the Hopper kernel check what a kernel's author gives them."""

from __future__ import annotations

from typing import Any

import cute_py as cute
from cute_py.hardware import WARPGROUP_SIZE, WGMMA_M
from cute_py.pipeline.tiling import Tiling


def check_matrices(matrices: Any, name: str, modes: str) -> None:
    """Refuse all but a batch of matrices, whose first two `modes` are named for the error."""
    if not isinstance(matrices, cute.Tensor | cute.Im2col):
        raise cute.LayoutError(f"`{name}` is a tensor ({modes}, batch), not {matrices!r}")
    if cute.rank(matrices.shape) != 3:
        raise cute.LayoutError(
            f"`{name}` has the modes ({modes}, batch), not the shape {cute.static(matrices.shape)}",
            "Give a lone matrix a batch of 1: "
            "`cute.make_tensor(x, cute.append(x.layout, cute.Layout(1, 0)))`.",
        )


def check_mma(mma: Any, tiling: Any) -> None:
    """Refuse an MMA that is not one warpgroup's, or not as wide as its part."""
    if not isinstance(tiling, Tiling):
        raise cute.LayoutError(f"`tiling` is a Tiling, not {tiling!r}")
    needed = WARPGROUP_SIZE, (WGMMA_M, tiling.part[1])
    if not isinstance(mma, cute.TiledMMA) or (cute.size(mma), mma.atom.shape_mnk[:2]) != needed:
        raise cute.LayoutError(
            f"`mma` is one warpgroup's, and as wide as its part {tiling.part}, unlike {mma!r}",
            "Use `cute.make_tiled_mma(cute.atoms.warpgroup_mma(dtype, tiling.part[1]))`. The "
            "tiling's `warpgroups` place it.",
        )


def check_coordinate(value: Any, name: str, *entries: str) -> None:
    """Refuse all but a tuple with one value for each of `entries`."""
    if not isinstance(value, tuple | list) or len(value) != len(entries):
        raise cute.TraceError(f"`{name}` is ({', '.join(entries)}), not {value!r}")
