"""The record of a pipeline, and what the host makes of it: checks and tensor maps."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cute_py as cute
from cute_py.atoms import TmaCopy
from cute_py.errors import SourceLine
from cute_py.hardware import FEATURES, WARPGROUP_SIZE
from cute_py.tile import checks
from cute_py.tile.bits import Shape, padded
from cute_py.tile.layouts import MemoryLayout
from cute_py.tile.program import AccessRecord, Program, current


@dataclass(frozen=True, eq=False)
class Tiles:
    """A row of tiles in a tensor. See `tiles`."""

    tensor: cute.Tensor
    order: tuple[int, ...]
    shape: Shape
    coord: tuple[cute.Int | None, ...]
    layout: MemoryLayout
    """Of one tile in shared memory."""

    def of(self, tensor: cute.Tensor) -> cute.Tensor:
        """Return (the tile's modes..., tile) of `tensor`, whose modes are in `order` already."""
        return cute.local_tile(tensor, self.shape, self.coord)

    def count(self, tensor: cute.Tensor) -> cute.Int:
        """Return how many tiles the row has, in its tensor or in the host's view of that."""
        mode = next(i for i, entry in enumerate(self.coord) if entry is None)
        step = self.shape[mode] if mode < len(self.shape) else 1
        return cute.ceil_div(cute.size(tensor, self.order[mode]), step)

    @functools.cached_property
    def windows(self) -> cute.Tensor:
        """(the tile's modes..., tile)."""
        return self.of(cute.select(self.tensor, self.order))


class PipelineInput(NamedTuple):
    """The record of one of a pipeline's rows."""

    row: Tiles
    read: AccessRecord
    label: str
    argument: str | None
    """The kernel's argument that it is of, unless it is of a view."""


@dataclass(eq=False)
class PipelineRecord:
    """The record of a pipeline."""

    stages: int
    instruction: str | None
    sources: list[PipelineInput]
    is_checked_on_host: bool
    """Whether its rows must be equally long, and the host knows their lengths."""
    line: SourceLine | None = field(default_factory=lambda: cute.source_line())
    depth: int = field(default_factory=lambda: cute.loop_depth())
    has_map: bool = False
    running: int = 0
    """How many products of each iteration run on into the next."""
    copies: tuple[TmaCopy, ...] = ()
    barriers: Any = None

    def check(self, arguments: dict[Any, Any]) -> None:
        """On the host, refuse rows that differ in length."""
        if self.is_checked_on_host:
            counts = [source.row.count(arguments[source.argument]) for source in self.sources]
            checks.require_equal_rows(counts, self.line)

    def map(self, analysis: Program, arguments: dict[Any, Any]) -> tuple[TmaCopy, ...]:
        """On the host, return a TMA copy for each source, or none if one cannot have it."""
        if self.instruction == "cp.async":
            return ()
        copies = []
        for source in self.sources:
            try:
                _require_mappable(source, analysis)
                tensor = cute.select(arguments[source.argument], source.row.order)
                copies.append(cute.make_tma_copy(tensor, source.row.layout))
            except (cute.TraceError, cute.LayoutError) as error:
                if self.instruction is None:
                    return ()
                problem = f"TMA cannot fetch {source.label}: {error.problem}"
                advice = f"{error.advice} Without `instruction=`, it falls back to cp.async."
                raise type(error)(problem, advice.strip(), self.line) from None
        self.has_map = True
        return tuple(copies)

    def open(self, copies: tuple[TmaCopy, ...]) -> None:
        """At the start of the real trace, make the barriers."""
        self.copies = copies
        if copies:
            self.barriers = cute.Pipeline(self.stages, current().threads // WARPGROUP_SIZE)


def _require_mappable(source: PipelineInput, analysis: Program) -> None:
    if not analysis.target.has("tma"):
        raise cute.TraceError(f"it needs {FEATURES['tma']}, not {analysis.target.arch}")
    if source.argument is None:
        raise cute.TraceError(
            "the row is of a view that the kernel made, and a tensor map is made before the launch",
            "Pass the view as an argument, or select with the row's coordinate.",
        )
    if any(map(source.read.conflicts_with, analysis.all(AccessRecord))):
        raise cute.TraceError("the kernel also writes it", "Write to another tensor.")
    if padded(source.row.shape) != source.row.shape:
        raise cute.TraceError(
            f"the extents of its tiles, {source.row.shape}, are not powers of two"
        )
    if analysis.threads < WARPGROUP_SIZE:
        raise cute.TraceError(
            f"the block has {analysis.threads} threads", f"Launch with `block={WARPGROUP_SIZE}`."
        )
