"""Dependent launch."""

from cute_py.sim.machine.execution import Execution, model


@model("follow_previous")
def follow_previous(call: Execution) -> None:
    """Do nothing: the previous launch has ended before this one is simulated."""
