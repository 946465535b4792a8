"""Dependent launch."""

from __future__ import annotations

from cute_py.sim.machine.execution import Execution, model


@model("follow_previous")
def follow_previous(call: Execution) -> None:
    """Do nothing: the previous launch has ended before this one is simulated."""
