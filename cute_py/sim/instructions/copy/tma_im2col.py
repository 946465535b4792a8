"""TMA's im2col mode. Only the elements that are read differ from a tiled load."""

import numpy as np

from cute_py.atoms import Im2colFormat, PixelWalk
from cute_py.errors import OutOfBoundsError
from cute_py.sim.instructions.copy.tma import Boxes
from cute_py.sim.machine.execution import Execution, model


@model("tma_load_im2col")
def load(call: Execution) -> None:
    """Start each thread's copy of some channels of each pixel that it traverses."""
    format: Im2colFormat = call.site.operands["map"].format
    channels, count = format.box
    walk = format.walk
    boxes = Boxes(call, "dst")
    shifts = zip(*(call.each(f"o{i}").tolist() for i in range(len(walk.steps))), strict=True)
    pixels = []
    for corner, offsets, thread in zip(boxes.corners, shifts, call.threads, strict=True):
        if obstacle := walk.obstacle(offsets):
            raise call.error(f"this im2col load is beyond TMA: {obstacle}", thread=thread)
        pixels.append(_visited(boxes, corner, thread, walk, count) + np.array([*offsets, 0]))
    first_channels = np.array(boxes.corners)[:, :1, None]
    axes = np.array(pixels).transpose(2, 0, 1)[..., None]
    boxes.load(boxes.elements_at([first_channels + np.arange(channels), *axes]))


def _visited(
    boxes: Boxes, corner: tuple[int, ...], thread: int, walk: PixelWalk, count: int
) -> np.ndarray:
    """Return a row (axes..., image) for each pixel. An axis that runs out starts at its corner."""
    here = list(corner[1:])
    extents = boxes.tensor.map.shape[1:-1]
    lasts = [extent - 1 + upper for extent, upper in zip(extents, walk.upper, strict=True)]
    if not all(low <= x <= high for low, x, high in zip(walk.lower, here, lasts, strict=False)):
        raise boxes.call.error(
            f"an im2col load of `{boxes.tensor.extent.name}` starts at {tuple(here[:-1])}, outside "
            f"its corners {walk.lower} and {tuple(lasts)}",
            kind=OutOfBoundsError,
            thread=thread,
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
