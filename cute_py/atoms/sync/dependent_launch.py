"""Programmatic dependent launch (PDL): a kernel starts before the previous one has ended."""

from cute_py.atoms.instruction import FENCE, Instruction
from cute_py.hardware import FEATURES

FOLLOW_PREVIOUS = Instruction(
    "follow_previous",
    "griddepcontrol.wait;\ngriddepcontrol.launch_dependents;",
    requires=FEATURES["dependent_launch"],
    effects=FENCE,
)
"""Wait until the previous kernel has ended and its writes show; then let the next one start."""
