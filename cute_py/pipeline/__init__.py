"""The parts of a pipelined kernel: stages, loaders, mainloops, epilogues and tile schedulers."""

from cute_py.errors import note_kernel_package
from cute_py.pipeline.scheduler import TileScheduler

note_kernel_package(__file__)

__all__ = ["TileScheduler"]
