"""`printf`, by the rules of C."""

from __future__ import annotations

import math
import re
import sys
from typing import Any

import numpy as np

from cute_py.hardware import WARP_SIZE
from cute_py.sim.machine.execution import Execution, model


@model("printf")
def printf(call: Execution, pieces: tuple[str, ...]) -> None:
    """Print the text of each lane in turn."""
    columns = [np.broadcast_to(call.value(f"v{i}"), WARP_SIZE) for i in range(len(pieces) // 2)]
    for lane in np.flatnonzero(call.mask):
        parts = list(pieces)
        parts[1::2] = map(_convert, pieces[1::2], (column[lane].item() for column in columns))
        sys.stdout.write("".join(parts))


def _convert(conversion: str, value: Any) -> str:
    if isinstance(value, float) and not math.isfinite(value):  # C pads these with spaces
        conversion = re.sub(r"^(%[-+ #]*)0", r"\1", conversion)
    return conversion.replace("ll", "") % value
