"""Ctrl-C: says where the kernel was, in place of the simulator's own stack."""

from __future__ import annotations

import traceback
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType
from typing import Any

from cute_py.errors import SourceLine


def describe_interruption(
    interruption: KeyboardInterrupt,
    kernel: str,
    tasks: Iterable[Any],
    lines: Mapping[Any, SourceLine | None],
) -> str:
    """Return the block and line of the warp that was running, or else of one that waits.

    They are read from the frames of `control.prepare_body`, so that running keeps no record.
    """
    running = [frame for frame, _ in traceback.walk_tb(interruption.__traceback__)]
    for frames in (running, *map(_suspended_frames, tasks)):
        for frame in reversed(list(frames)):
            names = frame.f_locals
            if frame.f_code.co_name == "body" and (line := lines.get(names.get("step"))):
                warp = names["warp"]
                who = f"block {warp.block.index}, warp {warp.index}"
                return f"Simulating {kernel}, {who}, at {line}:\n    {line.text}"
    return f"Simulating {kernel}, between blocks."


def _suspended_frames(task: Any) -> Iterator[FrameType]:
    while frame := getattr(task, "gi_frame", None):
        yield frame
        task = task.gi_yieldfrom
