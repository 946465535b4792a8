"""The parts of a pipelined kernel: stages, loaders, mainloops, epilogues and tile schedulers."""

from cute_py.pipeline.scheduler import TileScheduler

__all__ = ["TileScheduler"]
