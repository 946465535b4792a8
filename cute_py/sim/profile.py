"""What the instructions of each source line cost, as plain data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, fields

from cute_py.display import Drawn
from cute_py.errors import LaunchError, SourceLine


@dataclass
class Counts:
    """Sums over instructions, each counted once for every warp that executes it."""

    wavefronts: int = 0
    """Of plain loads and stores, `ldmatrix` and `stmatrix`, in a block's own shared memory."""
    ideal_wavefronts: int = 0
    """The same without bank conflicts."""
    other_wavefronts: int = 0
    """Of `cp.async`, atomics, copies of unstated effects and accesses to other blocks."""
    ideal_other_wavefronts: int = 0
    sectors: int = 0
    """The 32-byte sectors of global memory that each instruction touches."""
    ideal_sectors: int = 0
    """Those that its distinct bytes would fill."""
    fma: int = 0
    """Of the `fma` atom, which uses no tensor core. Other arithmetic is not counted."""
    mma: int = 0
    wgmma: int = 0
    """Four for each instruction of a warpgroup."""
    wgmma_bytes: int = 0
    """The operands that wgmma reads from shared memory."""
    tma_bytes: int = 0
    """The boxes that TMA loads and stores, overhang included. A multicast counts once."""
    widths: Counter[int] = field(default_factory=Counter)
    """The number of accesses, by the bytes that a lane moves."""

    @property
    def excess(self) -> int:
        """The wavefronts and sectors beyond the ideal."""
        actual = self.wavefronts + self.other_wavefronts + self.sectors
        return actual - self.ideal_wavefronts - self.ideal_other_wavefronts - self.ideal_sectors

    def _add(self, other: Counts) -> None:
        for name in (x.name for x in fields(Counts)):
            setattr(self, name, getattr(self, name) + getattr(other, name))


@dataclass(repr=False)
class Profile(Counts, Drawn):
    """The totals, and the counts of each line in source order."""

    lines: dict[SourceLine, Counts] = field(default_factory=dict)

    def table(self, order: str = "worst") -> str:
        """Return a table of the lines: with the most `excess` first, or in "source" order."""
        if order not in ("worst", "source"):
            raise LaunchError(f"`order` is 'worst' or 'source', not {order!r}")
        if not self.lines:
            return "no memory or tensor-core instruction ran"
        lines = list(self.lines.items())
        if order == "worst":
            lines.sort(key=lambda item: -item[1].excess)
        titles = [title for title, cell in table_cells(self).items() if cell]
        rows = [["line", *titles, "source"]]
        for line, counts in lines:
            rows.append([str(line), *(table_cells(counts)[title] for title in titles), line.text])
        rows.append(["total", *(table_cells(self)[title] for title in titles), ""])
        sizes = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            "  ".join([name.ljust(sizes[0]), *map(str.rjust, cells, sizes[1:]), text]).rstrip()
            for name, *cells, text in rows
        )

    def __repr__(self) -> str:
        return self.table()


def summed(lines: Iterable[tuple[SourceLine, Counts]]) -> Profile:
    """Return the profile of these counts, in which a line may occur many times."""
    profile = Profile()
    for line, counts in sorted(lines, key=lambda item: item[0]):
        if counts != Counts():
            profile.lines.setdefault(line, Counts())._add(counts)
            profile._add(counts)
    return profile


def table_cells(counts: Counts) -> dict[str, str]:
    def show(*numbers: int) -> str:
        return "/".join(map(str, numbers)) if numbers[0] else ""

    return {
        "wavefronts/ideal": show(counts.wavefronts, counts.ideal_wavefronts),
        "other/ideal": show(counts.other_wavefronts, counts.ideal_other_wavefronts),
        "sectors/ideal": show(counts.sectors, counts.ideal_sectors),
        "accesses": " ".join(f"{n}×{width}B" for width, n in sorted(counts.widths.items())),
        "fma": show(counts.fma),
        "mma": show(counts.mma),
        "wgmma": show(counts.wgmma),
        "wgmma bytes": show(counts.wgmma_bytes),
        "TMA bytes": show(counts.tma_bytes),
    }
