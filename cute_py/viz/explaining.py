"""`explain`: an operation of the algebra as numbered steps."""

from __future__ import annotations

import inspect
import os
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from cute_py import layout as algebra
from cute_py.errors import CuteError, LayoutError
from cute_py.layout import ComposedLayout, Layout, Swizzle, show
from cute_py.viz import explain_page, saving
from cute_py.viz.steps import complement, composition, inverting, merging, multiplying, tiling
from cute_py.viz.steps.operands import modes_in, parse_tiler, symbols_in
from cute_py.viz.steps.story import Step, Story, listed

_WIDTH = 96
_MOST_MODES = 128  # The text grows with the square of their number.
_FORMS = ("logical", *tiling.ARRANGEMENTS)
_DIVIDE = "A divide cuts a layout into tiles, and indexes it by (position in a tile, which tile)."
_PRODUCT = "A product repeats a block, with one copy for each coordinate of the second operand."
_OPERATIONS: dict[str, tuple[Callable[..., Layout], str]] = {
    "composition": (
        composition.composition,
        "The right operand picks indices, and the left one looks them up: R(i) = left(right(i)).",
    ),
    "complement": (
        complement.complement,
        "The complement lists the offsets at which copies of a layout fit together.",
    ),
    **{f"{form}_divide": (partial(tiling.divide, form=form), _DIVIDE) for form in _FORMS},
    **{f"{form}_product": (partial(multiplying.multiply, form=form), _PRODUCT) for form in _FORMS},
    "blocked_product": (partial(multiplying.interleave, block_first=True), _PRODUCT),
    "raked_product": (partial(multiplying.interleave, block_first=False), _PRODUCT),
    "coalesce": (merging.coalesce, "Coalescing finds the fewest modes that give the same offsets."),
    "right_inverse": (
        inverting.right_inverse,
        "The right inverse lists the indices that hold the offsets 0, 1, 2 and so on.",
    ),
    "left_inverse": (inverting.left_inverse, "The left inverse takes an offset to its index."),
}
"""For each operation, its narrator and the idea behind it."""


@dataclass(frozen=True, repr=False, eq=False)
class Explanation:
    """The steps of one operation. It prints as text, and has pictures in a notebook."""

    steps: tuple[Step, ...]
    result: Any
    """What the operation returns, or None if it is refused."""
    error: CuteError | None
    """What the operation raises, if it is refused. The last step is then the one that fails."""
    _call: str
    _idea: str
    _operands: dict[str, Any]

    def __repr__(self) -> str:
        lines = [self._call, *textwrap.wrap(self._idea, _WIDTH)]
        for number, step in enumerate(self.steps, 1):
            indent = " " * len(f"{number}. ")
            lines += ["", f"{number}. {step.title}", *(_fill(line, indent) for line in step.lines)]
            if step.layout is not None:
                lines.append(f"{indent}-> {step.layout}")
        ending = f"Result: {self.result}"
        if self.error is not None:
            ending = _fill(f"Refused at step {len(self.steps)}. {self.error.advice}", "")
        return "\n".join([*lines, "", ending])

    def _repr_html_(self) -> str:
        return explain_page.fragment(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the steps to an `.html` file with their pictures, or to a `.txt` file."""
        saving.save(path, {".html": lambda: explain_page.page(self), ".txt": lambda: f"{self}\n"})


def _fill(text: str, indent: str) -> str:
    return textwrap.fill(
        text,
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def explain(op: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> Explanation:
    """Return the steps by which `op(*args)` reaches its result, or the step at which it fails.

    `op` is a function of the algebra or its name. An operand may be text.

    >>> print(explain("logical_divide", "10:2", 4))
    logical_divide(10:2, 4)
    A divide cuts a layout into tiles, and indexes it by (position in a tile, which tile).
    <BLANKLINE>
    1. Cut 10:2 into tiles of 4
       To cover 10 elements, it takes 3 tiles, which is 10 / 4 rounded up.
       Within a tile the stride stays 2. From tile to tile it is 4 * 2 = 8.
       The tiles have 12 places for 10 elements, so they need a mask.
       -> (4,3):(2,8)
    <BLANKLINE>
    Result: (4,3):(2,8)
    """
    name = _name_of(op)
    operation, (narrator, idea) = getattr(algebra, name), _OPERATIONS[name]
    operands = _operands(operation, args, kwargs)
    result, error = None, None
    try:
        result = operation(*operands.values())
    except CuteError as refusal:
        error = refusal
    story = Story()
    try:
        _narrate(story, name, narrator, result, *operands.values())
    except CuteError:
        if error is None:
            raise
    if error is not None and not any(step.failed for step in story.steps):
        reason = f"This fails: {error.problem}."
        story.steps.append(Step("Check the operands", [reason], failed=True))
    call = f"{name}({listed(map(show, operands.values()))})"
    return Explanation(tuple(story.steps), result, error, call, idea, operands)


def _name_of(op: Any) -> str:
    name = op.strip().rpartition(".")[2] if isinstance(op, str) else getattr(op, "__name__", "")
    if name not in _OPERATIONS or not (isinstance(op, str) or op is getattr(algebra, name)):
        raise LayoutError(
            f"explain has no steps for {name or op!r}",
            f"Pass the operation and then its operands. It knows {listed(_OPERATIONS)}.",
        )
    return name


def _operands(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the operands by name, with text read as a layout or a tiler."""
    signature = inspect.signature(operation)
    try:
        operands = dict(signature.bind(*args, **kwargs).arguments)
    except TypeError as error:
        raise LayoutError(
            f"cannot explain {operation.__name__}: {error}",
            f"Its operands are {listed(signature.parameters)}.",
        ) from None
    for name, value in operands.items():
        symbols = symbols_in(*operands.values())
        if isinstance(value, str) and name in ("layout", "block"):
            operands[name] = Layout.parse(value, symbols)
        elif isinstance(value, tuple | list):
            operands[name] = tuple(
                parse_tiler(entry, symbols) if isinstance(entry, str) else entry for entry in value
            )
        elif isinstance(value, str):
            operands[name] = parse_tiler(value, symbols)
        if (count := len(modes_in(operands[name]))) > _MOST_MODES:
            raise LayoutError(
                f"the {name} has {count} modes; the limit for explain is {_MOST_MODES}",
                "Explain the operation on some of its modes.",
            )
    return operands


def _narrate(
    story: Story, name: str, narrator: Callable[..., Layout], result: Any, first: Any, *others: Any
) -> None:
    """Run `narrator` on the plain layout within `first`, and put back what surrounded it."""
    if isinstance(first, Swizzle) and name == "composition" and result is not None:
        reason = "No strides can express an XOR, so the two stay apart and apply one after another."
        story.tell(f"Keep {first} outside {show(others[0])}", reason, layout=result)
        return
    layout = getattr(first, "layout", first)
    plain = getattr(layout, "inner", layout)
    if not isinstance(plain, Layout):
        return
    if plain is first:
        narrator(story, plain, *others)
        return
    if name.endswith(("complement", "inverse")):
        return  # These refuse all but a plain layout.
    if name.endswith("product") and layout is not first:
        return  # A tensor has no memory for more copies.
    lines = []
    if layout is not first:
        lines.append("The tensor keeps its memory: only its layout changes.")
    if isinstance(layout, ComposedLayout):
        lines.append(f"{layout.outer} acts on offsets, and this operation only on coordinates.")
    story.tell("Take out the plain layout", *lines, layout=plain)
    plain = narrator(story, plain, *others)
    if result is None:
        return
    if isinstance(layout, ComposedLayout):
        story.tell(f"Put {layout.outer} back", layout=layout._with_inner(plain))
    if getattr(result, "bounds", ()):
        story.steps[-1].lines.append("The tensor gets a mask for what lies past its end.")
