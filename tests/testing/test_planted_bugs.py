"""Small implementations pass the laws, and fail them as soon as one step is done wrong."""

import math

import pytest
from hypothesis import Phase, given, settings, strategies as st

from cute_py import Layout, testing
from cute_py.layout import leaves, unflatten
from tests.testing.seeding import seeded


def flat(modes):
    return Layout(*zip(*modes, strict=True)) if modes else Layout(1, 0)


def indexed(layout):
    """Return the stride, extent and index stride of each leaf."""
    extents = leaves(layout.shape)
    below = [math.prod(extents[:leaf]) for leaf in range(len(extents))]
    return list(zip(leaves(layout.stride), extents, below, strict=True))


def composition(a, b, bug):
    outer = [(extent, stride) for stride, extent, _ in indexed(a)]
    if bug == "reads the last mode as fastest":
        outer.reverse()
    parts = []
    for step, count, _ in indexed(b):
        if step == 0:
            parts.append(Layout(count, outer[0][1] if bug == "moves along stride 0" else 0))
            continue
        pieces = []
        for extent, stride in outer[:-1]:
            taken = min(count, max(extent // step, 1))
            if bug == "takes a whole extent despite the step" and step < extent:
                taken = min(count, extent)
            pieces.append((taken, stride if bug == "leaves strides unscaled" else stride * step))
            count //= taken
            step = step if bug == "keeps the step for later modes" else -(-step // extent)
        parts.append(flat([*pieces, (count, outer[-1][1] * step)]))
    shape, stride = ([getattr(part, name) for part in parts] for name in ("shape", "stride"))
    return Layout(unflatten(shape, b.shape), unflatten(stride, b.shape))


def complement(layout, target, bug):
    modes = [mode for mode in indexed(layout) if mode[1] > 1]
    filling = []
    span = 1
    for stride, extent, _ in modes if bug == "does not sort" else sorted(modes):
        gap = -(-stride // span) if bug == "rounds gaps up" else stride // span
        filling.append((1 if bug == "skips the gaps" else gap, span))
        span = span * extent if bug == "forgets gaps in the span" else stride * extent
    filling.append((target // span if bug == "rounds the count down" else -(-target // span), span))
    return flat(filling[::-1] if bug == "gives the modes backwards" else filling)


def right_inverse(layout, bug):
    modes = [mode for mode in indexed(layout) if mode[1] > 1]
    inverse = []
    reached = 1
    for stride, extent, below in modes if bug == "does not sort" else sorted(modes):
        if stride == reached or bug == "jumps over gaps":
            inverse.append((extent, stride if bug == "keeps the strides" else below))
            reached = extent if bug == "forgets the earlier modes" else reached * extent
    return flat(inverse)


def left_inverse(layout, bug):
    modes = sorted(mode for mode in indexed(layout) if mode[1] > 1)
    inverse = []
    lower_stride = 1
    lower_extent = 1
    lower_below = 0
    for stride, extent, below in modes:
        room = lower_extent if bug == "ignores gaps" else stride // lower_stride
        inverse.append((room, below if bug == "is off by one mode" else lower_below))
        lower_stride = stride
        lower_extent = extent
        lower_below = stride if bug == "keeps the strides" else below
    return flat(
        inverse if bug == "drops the last mode" else [*inverse, (lower_extent, lower_below)]
    )


OPERANDS = {
    composition: testing.composable_pairs(),
    complement: st.tuples(testing.injective_layouts(padded=True), st.integers(1, 200)),
    right_inverse: st.tuples(testing.injective_layouts(max_gap=2)),
    left_inverse: st.tuples(testing.injective_layouts()),
}


def hunt(operation, bug, operands=None):
    @settings(seeded(500 if bug else 60), phases=[Phase.generate])
    @given(OPERANDS[operation] if operands is None else operands)
    def obeys(args):
        getattr(testing, f"check_{operation.__name__}")(*args, operation(*args, bug))

    obeys()


@pytest.mark.parametrize("operation", OPERANDS)
def test_without_a_bug_the_law_holds(operation):
    hunt(operation, None)


@pytest.mark.parametrize(
    ("operation", "bug"),
    [
        (composition, "reads the last mode as fastest"),
        (composition, "moves along stride 0"),
        (composition, "takes a whole extent despite the step"),
        (composition, "leaves strides unscaled"),
        (composition, "keeps the step for later modes"),
        (complement, "does not sort"),
        (complement, "rounds gaps up"),
        (complement, "skips the gaps"),
        (complement, "forgets gaps in the span"),
        (complement, "rounds the count down"),
        (complement, "gives the modes backwards"),
        (right_inverse, "does not sort"),
        (right_inverse, "jumps over gaps"),
        (right_inverse, "keeps the strides"),
        (right_inverse, "forgets the earlier modes"),
        (left_inverse, "ignores gaps"),
        (left_inverse, "is off by one mode"),
        (left_inverse, "keeps the strides"),
        (left_inverse, "drops the last mode"),
    ],
)
def test_a_planted_bug_is_caught(operation, bug):
    with pytest.raises(AssertionError, match="breaks the clause"):
        hunt(operation, bug)


@pytest.mark.parametrize("operation", [composition, left_inverse])
def test_answering_what_should_be_refused_is_caught(operation):
    operands = [testing.layouts(min_stride=1, max_size=32)] * (2 if operation is composition else 1)
    with pytest.raises(AssertionError, match="breaks the clause"):
        hunt(operation, "never refuses", st.tuples(*operands))
