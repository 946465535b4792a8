"""The steps of the divides and the products, which pair a layout with its complement."""

from cute_py import layout as algebra
from cute_py.layout import Int, Layout, Mode, Tiler, flat_modes, from_modes, is_one, is_static, size
from cute_py.viz.steps.complement import fill_gaps, repeats
from cute_py.viz.steps.composition import gives_coordinates, look_up, simplify, walk
from cute_py.viz.steps.story import Story, counted, factor, first_values, picked, spelled

# In the order of how many of the two groups they spread into modes.
_ARRANGEMENTS = {
    "zipped": "Each group becomes one mode: ({0}, {1}).",
    "tiled": "The {0} stays one mode, and those of the {1} follow singly.",
    "flat": "Neither stays a group: the {0}'s modes come first, then the others.",
}
FORMS = ("logical", *_ARRANGEMENTS)


def divide(story: Story, layout: Layout, tiler: Tiler, *, form: str) -> Layout:
    """Tell the divide whose name starts with `form`."""
    tiler = algebra.as_tiler(tiler)
    result = story.by_mode(_divide, layout, tiler)
    if isinstance(tiler, tuple) and not any(isinstance(entry, tuple | None) for entry in tiler):
        tile = algebra.concatenate([mode[0] for mode in result[: len(tiler)]])
        story.steps[-1]._pictures = picked("the first tile", tile, layout, tiler)
    return _regroup(story, result, tiler, form, "tile", "rest")


def _regroup(story: Story, pairs: Layout, tiler: Tiler, form: str, *names: str) -> Layout:
    """Add the step that turns a logical divide or product into another form."""
    if form == "logical":
        return pairs
    with story.step(f"Regroup into the {form} form") as step:
        zipped = algebra.arrange(pairs, tiler, 0)
        step.lines.append(f"Gather the {names[0]}'s modes, {zipped[0]}.")
        step.lines.append(f"Gather the modes of the {names[1]}, {zipped[1]}.")
        step.lines.append(_ARRANGEMENTS[form].format(*names))
        step.layout = algebra.arrange(pairs, tiler, list(_ARRANGEMENTS).index(form))
    return step.layout


def _divide(story: Story, layout: Layout, tiler: Layout | Int) -> Layout:
    modes = algebra.outer_modes(layout)
    if algebra.is_empty(modes):
        with story.step(f"Cut {layout} into tiles", "It is empty, so there are none.") as step:
            step.layout = algebra.logical_divide(layout, tiler)
        return step.layout
    has_static_shape = is_static([extent for extent, _ in modes])
    if not has_static_shape and is_one(modes[-1][0]):
        modes.pop()
    simplify(story, layout, modes)
    if not isinstance(tiler, Layout):
        if len(modes) == 1 and not algebra.is_zero(tiler):
            return _divide_mode(story, from_modes(modes), tiler)
        tiler = algebra.unchecked_layout(tiler, 0 if is_one(tiler) else 1)
    algebra.require_offsets(tiler, flat_modes(tiler), "a divide's tiler")
    gaps = fill_gaps(story, tiler, "the tiler ")
    is_known = has_static_shape and is_static(tiler)
    starts = rest = None
    digits = algebra.Digits(modes)
    if is_known or not gaps.padded:
        tile = walk(story, digits, tiler, "the tiler's ", rounds_up=True)
    if is_known:
        starts = _count_tiles(story, modes, tiler, gaps)
        rest = walk(story, digits, starts, "the rest's ", rounds_up=True)
    with story.step("Pair the tile with the rest") as step:
        step.lines.append("The walks must add up, and the tiles must hold every element.")
        checked = algebra.logical_divide(layout, tiler)
        step.layout = algebra.concatenate((tile, rest or checked[1]))
        step.lines.append(f"Mode 0, {tile}, moves within a tile.")
        step.lines.append(f"Mode 1, {step.layout[1]}, moves from tile to tile.")
        step.lines += _tile_starts(modes, starts, checked[1])
        step.lines += _overhang(layout, step.layout)
        step._pictures = picked("the first tile", tile, layout, tiler)
    return step.layout


def _count_tiles(story: Story, modes: list[Mode], tiler: Layout, gaps: algebra.Gaps) -> Layout:
    extents = tuple(extent for extent, _ in modes)
    counts = algebra.ceil_div(extents, gaps.span)
    lines = ["A run would end part of the way through a mode, so count mode by mode."]
    span = gaps.span
    is_even = True
    for position, (mode, count) in enumerate(zip(modes, counts, strict=True), 1):
        extent = mode[0]
        is_last = position == len(modes)
        is_even &= bool(is_last or extent % span == 0 or span % extent == 0)
        line = f"Along mode {spelled(mode)}, a run spans {counted(span, 'position')}"
        span_in_next = algebra.ceil_div(span, extent)
        if span > extent and not is_last:
            line += f", which is all of it and reaches {span_in_next} of the next mode's."
        else:
            line += f", so {repeats(extent, span)}." if span > 1 else f", so it takes {count}."
        lines.append(line)
        span = span_in_next
    lines.append(f"Multiplied, that makes {counted(size(counts), 'run')}.")
    if is_even:
        total = size(extents)
        lines = [f"To cover {counted(total, 'index', 'indices')}, {repeats(total, gaps.span)}."]
    starts = gaps.repeated(size(counts))
    if starts == algebra.complement(tiler, extents):
        lines.append("The gaps and the runs make the rest, which is the tiler's complement.")
    return story.tell("Count the runs", *lines, layout=starts)


def _tile_starts(modes: list[Mode], starts: Layout | None, rest: Layout) -> list[str]:
    """Say where the tiles of the result start, and at which indices unless one overhangs."""
    layout = from_modes(modes)
    if starts is None or gives_coordinates(layout) or not is_static(layout) or not size(rest):
        return []
    compact = algebra.Digits(flat_modes(Layout(layout.shape)))
    indices = Layout(*algebra.split_nested(compact.split, starts.shape, starts.stride))
    offsets = f"the offsets {first_values(rest)}"
    if first_values(indices, through=layout) != first_values(rest):
        return [f"Tiles start at {offsets}."]
    return [f"Tiles start at the indices {first_values(indices)}, which hold {offsets}."]


def _divide_mode(story: Story, mode: Layout, tile: Int) -> Layout:
    result = algebra.logical_divide(mode, tile)
    [(extent, stride)] = flat_modes(mode)
    between = algebra.times(stride, tile)
    lines = [
        f"To cover {counted(extent, 'element')}, {repeats(extent, tile, 'tile')}.",
        f"Within a tile the stride stays {stride}. "
        f"From tile to tile it is {factor(tile)} * {factor(stride)} = {between}.",
    ]
    if any(is_one(count) and algebra.is_zero(step) for count, step in flat_modes(result)):
        lines.append("A mode of size 1 never moves, and gets the stride 0.")
    lines += _overhang(mode, result)
    return story.tell(f"Cut {mode} into tiles of {tile}", *lines, layout=result)


def _overhang(layout: Layout, divided: Layout) -> list[str]:
    elements, places = map(size, (layout, divided))
    if not is_static((elements, places)) or places <= elements:
        return []
    return [f"The tiles have {places} places for {elements} elements, so they need a mask."]


def multiply(story: Story, block: Layout, tiler: Tiler, *, form: str) -> Layout:
    """Tell the logical, zipped, tiled or flat product."""
    tiler = algebra.as_tiler(tiler)
    pairs = story.by_mode(_multiply, algebra.require_layout(block, "a product"), tiler)
    return _regroup(story, pairs, tiler, form, "block", "copies")


def interleave(story: Story, block: Layout, layout: Layout, *, block_first: bool) -> Layout:
    """Tell the blocked or the raked product."""
    block, layout = (algebra.require_layout(operand, "a product") for operand in (block, layout))
    ranks = {len(block), len(layout)}
    # With an integer for its shape, the leading operand pairs with all of the other.
    is_scalar = ranks == {1} and type((block if block_first else layout).shape) is not tuple
    if not is_scalar:
        block, layout = (algebra.padded_to_rank(operand, max(ranks)) for operand in (block, layout))
    if len(ranks) > 1:
        padding = f"Modes of size 1 make them {block} and {layout}."
        story.tell("Give both the same rank", padding, layout=None)
    first, second = _multiply(story, block, layout)
    order = "The block's mode comes first in each pair, so each copy stays in one piece."
    if not block_first:
        first, second = second, first
        order = "The copies' mode comes first in each pair, so the copies are dealt out like cards."
    pairs = [(first, second)] if is_scalar else list(zip(first, second, strict=True))
    lines = [f"Mode {index} pairs {a} with {b}." for index, (a, b) in enumerate(pairs)]
    result = algebra.concatenate([algebra.concatenate(pair) for pair in pairs])
    return story.tell("Interleave the block and the copies", order, *lines, layout=result)


def _multiply(story: Story, block: Layout, tiler: Layout | Int) -> Layout:
    tiler = tiler if isinstance(tiler, Layout) else Layout(tiler)
    algebra.require_offsets(tiler, algebra.filtered_modes(tiler), "a product")
    free = _free_places(block, tiler, fill_gaps(story, block, "the block "))
    places = from_modes(free)
    lines = ["A copy can start in each gap, and again after the filled run, as often as needed."]
    if starts := first_values(places):
        lines.append(f"The free places are the offsets {starts}. That is the block's complement.")
    lines.append(f"The values of {tiler} say which place each copy gets.")
    story.tell("List the free places", *lines, layout=places)
    signs = {algebra.known_sign(stride) for _, stride in algebra.filtered_modes(tiler)}
    if len(free) > 1 and len(signs) > 1:
        with story.step(f"Try {algebra.with_positive_strides(tiler)} first") as step:
            step.lines.append("Copies on both sides of 0 lie as far apart as with these strides.")
            algebra.compose(places, algebra.with_positive_strides(tiler))
    digits = algebra.Digits(flat_modes(places))
    copies = look_up(story, places, tiler) or walk(story, digits, tiler)
    with story.step("Pair the block with its copies") as step:
        step.lines.append("The walks must add up without a carry, or copies could overlap.")
        algebra.logical_product(block, tiler)
        step.lines.append(f"Mode 0, {block}, moves within a copy.")
        step.lines.append(f"Mode 1, {copies}, moves from copy to copy.")
        step.layout = algebra.concatenate((block, copies))
        step._pictures = {"each column is a copy of the block": step.layout}
    return step.layout


def _free_places(block: Layout, tiler: Layout, gaps: algebra.Gaps) -> list[Mode]:
    """Return the modes that a product walks. The last is unbounded, but shown with an extent."""
    count: Int = 2
    if is_static((block, tiler)):
        least, greatest = algebra.offset_range(tiler)
        places = greatest - least + 1
        in_gaps = size(from_modes(gaps.modes))
        if algebra.divide_up(size(block) * places, gaps.span) == 1 and places <= in_gaps:
            return algebra.merge(gaps.modes)
        count = max(count, algebra.divide_up(places, in_gaps))
    return algebra.merge([*gaps.modes, (count, gaps.span)])
