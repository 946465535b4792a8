"""TMA's im2col mode. Only the elements that are read differ from a tiled load."""

import numpy as np

from cute_py.atoms import Im2colFormat, PixelWalk
from cute_py.errors import OutOfBoundsError
from cute_py.sim.instructions.copy.tma import TmaBox, boxes_of, issue_load
from cute_py.sim.machine.execution import Execution, model


@model("tma_load_im2col")
def load(call: Execution) -> None:
    """Start each lane's copy of some channels of each pixel that it traverses."""
    format: Im2colFormat = call.site.operands["map"].format
    channels, count = format.box
    walk = format.walk
    for box in boxes_of(call, "dst"):
        offsets = tuple(call.integer(f"o{i}", box.lane) for i in range(len(walk.steps)))
        if obstacle := walk.obstacle(offsets):
            raise call.error(f"this im2col load is beyond TMA: {obstacle}", lane=box.lane)
        pixels = _visited(box, walk, count) + (*offsets, 0)  # noqa: RUF005 (an array)
        indices = [box.corner[0] + np.arange(channels), *pixels.T[:, :, None]]
        issue_load(box, *box.elements_at(indices))


def _visited(box: TmaBox, walk: PixelWalk, count: int) -> np.ndarray:
    """Return a row (axes..., image) for each pixel. An axis that runs out starts at its corner."""
    here = list(box.corner[1:])
    extents = box.tensor.array.shape[1:-1]
    lasts = [extent - 1 + upper for extent, upper in zip(extents, walk.upper, strict=True)]
    if not all(low <= x <= high for low, x, high in zip(walk.lower, here, lasts, strict=False)):
        raise box.call.error(
            f"an im2col load of `{box.tensor.extent.name}` starts at {tuple(here[:-1])}, outside "
            f"its corners {walk.lower} and {tuple(lasts)}",
            kind=OutOfBoundsError,
            lane=box.lane,
        )
    rows = []
    for _ in range(count):
        rows.append(tuple(here))
        for axis, step in enumerate(walk.steps):
            here[axis] += step
            if here[axis] <= lasts[axis]:
                break
            here[axis] = walk.lower[axis]
        else:
            here[-1] += 1
    return np.array(rows)
