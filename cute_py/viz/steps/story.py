"""The steps of an explanation, and the phrases that all operations share."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from cute_py import layout as algebra
from cute_py.errors import CuteError, LayoutError
from cute_py.layout import ComposedLayout, Int, Layout, Mode, Tiler, is_static, show, size

_Result = TypeVar("_Result", bound=Layout | ComposedLayout | None)
_LISTED = 8


class Part(NamedTuple):
    """A layout to draw within the layout that it was cut from."""

    layout: Layout
    parent: Layout


def picked(caption: str, part: Layout, parent: Layout, tiler: Tiler) -> dict[str, Part]:
    """Return the picture of what `tiler` picks, unless offsets past the end would mislead."""
    return {caption: Part(part, parent)} if _stays_within(parent, tiler) else {}


def _stays_within(parent: Layout, tiler: Tiler) -> bool:
    if isinstance(tiler, tuple):
        return all(map(_stays_within, parent, tiler))
    if tiler is None or not is_static((parent, tiler)):
        return False
    least, greatest = algebra.offset_range(tiler if isinstance(tiler, Layout) else Layout(tiler))
    return bool(least >= 0 and greatest < size(parent))


@dataclass
class Step:
    """One step: what it does, its reasoning, and the layout that it arrives at, if any."""

    title: str
    lines: list[str] = field(default_factory=list)
    layout: Layout | ComposedLayout | None = None
    failed: bool = False
    """Whether the operation is refused here. The last line then says why."""
    _pictures: Mapping[str, Layout | Part] = field(default_factory=dict, repr=False)
    """What to draw, by caption."""


class Story:
    """The steps so far, and the mode that they are about."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._path: list[int] = []

    @contextlib.contextmanager
    def step(self, title: str, *lines: str) -> Iterator[Step]:
        """Add a step to fill in. A refusal within it marks it as the one that fails."""
        if self._path:
            title = f"Mode {'.'.join(map(str, self._path))}: {title[0].lower()}{title[1:]}"
        step = Step(title, list(lines))
        self.steps.append(step)
        try:
            yield step
        except (algebra.SplitError, CuteError) as error:
            reason = error.problem if isinstance(error, CuteError) else str(error)
            step.lines.append(f"This fails: {reason.rstrip('.')}.")
            step.failed = True
            raise LayoutError(reason) from None

    def tell(self, title: str, *lines: str, layout: _Result) -> _Result:
        """Add a step that cannot fail, and return its layout."""
        with self.step(title, *lines) as step:
            step.layout = layout
        return layout

    def by_mode(
        self,
        narrator: Callable[[Story, Layout, Layout | Int], Layout],
        layout: Layout,
        tiler: Tiler,
        *,
        drop_others: bool = False,
    ) -> Layout:
        """Run `narrator` on the whole of `layout`, or on each mode if `tiler` is a tuple."""
        if tiler is None:
            return self.tell(f"Keep {layout}", "None leaves a mode as it is.", layout=layout)
        if not isinstance(tiler, tuple):
            return narrator(self, layout, tiler)
        with self.step(f"Pair the modes of {layout} with {show(tiler)}") as step:
            step.lines.append("A tuple applies mode by mode: each pair is a problem of its own.")
            zipped, others = algebra.pair_modes(layout, tiler)
            pairs = list(zipped)
            step.lines += [
                f"Mode {index} is {mode}, and goes with {show(entry)}."
                for index, (mode, entry) in enumerate(pairs)
            ]
            if others:
                fate = "dropped" if drop_others else "kept"
                step.lines.append(f"What the tuple does not reach is {fate}: {listed(others)}.")
        results = []
        for index, (mode, entry) in enumerate(pairs):
            self._path.append(index)
            results.append(self.by_mode(narrator, mode, entry, drop_others=drop_others))
            self._path.pop()
        joined = algebra.concatenate(results if drop_others else results + others)
        return self.tell("Put the modes side by side", layout=joined)


def spelled(mode: Mode) -> str:
    """Return a mode as `extent:stride`."""
    return f"{show(mode[0])}:{show(mode[1])}"


def factor(value: object) -> str:
    """Return an integer as an operand of `*` or `/`: in brackets if it is a formula."""
    text = str(value)
    return text if text.isalnum() else f"({text})"


def counted(number: Int, noun: str, plural: str = "") -> str:
    """Return "1 step" or "4 steps"."""
    return f"{factor(number)} {noun if algebra.is_one(number) else plural or noun + 's'}"


def listed(things: Iterable[object]) -> str:
    """Return the things with commas between them."""
    return ", ".join(map(str, things))


def first_values(layout: Layout, through: Callable[[int], int] = lambda value: value) -> str:
    """Return the first few values of a static layout, and "" for any other."""
    if not is_static(layout):
        return ""
    values = listed(through(layout(index)) for index in range(min(size(layout), _LISTED)))
    return f"{values} and so on" if size(layout) > _LISTED else values
