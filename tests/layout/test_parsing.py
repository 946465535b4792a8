import pickle
import random
import sys

import numpy as np
import pytest
import sympy
from hypothesis import given, settings

import cute_py as cute
from cute_py import ComposedLayout, E, Layout, LayoutError, Swizzle, testing

MATRIX = Layout((4, 8), (1, 4))
TILE = Layout((8, 64), (64, 1))
SWIZZLED = ComposedLayout(Swizzle(3, 3, 3), 0, TILE)
M, N = sympy.symbols("M N")

SPELLINGS = {
    MATRIX: [
        "(4,8):(1,4)",
        "(_4,_8):(_1,_4)",
        "cute::Layout<cute::Shape<cute::_4, ::cute::_8>, cute::Stride<cute::_1, cute::C<4> > >",
        "ptr[32b](0x7f00) o (4,8):(_1,4):\n  1.00e+00  -2.50e-01\n  nan  inf\n-----\n  3  4\n",
        "ptr[32b](0x7f00) o (4,8):\n  (1,4)",
        "ArithTuple(0,_128) o (4,8):(1,4)",
        "(4, 8) : (1, 4)",
        "\ufeff(\r\n  4,\r\n  8,\r\n):(\r\n\t1,\u00a04,\r\n)\r\n",
        "\uff08\uff14\uff0c\uff18\uff09\uff1a\uff08\uff11\u3001\u3000\uff14\uff09\u3002",
        "(4,8)",
        "[4, 8]:[1, 4]",
        "'(4,8):(1,4)',",
        "\u201c(4,8):(1,4)\u201d",
        "`(4,8):(1,4)`.",
        "```text\n(4,8):(1,4)\n```",
        "Layout((4, 8), (1, 4))",
        "cute.Layout(torch.Size([4, 8]), stride=(np.int64(1), np.int64(4)))",
        "Layout(stride=(1, 4), shape=(4, 8))",
        "Layout((4, 8), cute.ColMajor)",
        "Layout<Shape<_4,_8>, Stride<_1,_4>>{};",
        "cute::Layout<cute::tuple<cute::C<4>, cute::C<8l> >, cute::tuple<cute::C<1>, Int<4> > >",
        "make_layout(make_shape(Int<4>{}, 8), make_stride(_1{}, 0x4))",
        "gmem_ptr[16b](0x7f42efc00000) o (4,_8):(_1,4)",
        "tAgA: ptr[32b](0x7f) o (_4,_8):(_1,_4):",
        "a: (4,8):(1,4)  // column-major, isn't it?",
        "auto a = make_layout(make_shape(4, // rows\n ceil_div(15, 2)));  // done",
        "a = (4, 8)  # (M, N)",
        "make_layout(Layout<_4,_1>{}, Layout<_8,_4>{})",
        "(2*2,2**3):(1,(9-1)/2)",
    ],
    SWIZZLED: [
        "Sw<3,3,3> o _0 o (_8,_64):(_64,_1)",
        "composition(Swizzle<3,3,3>{}, Layout<Shape<_8,_64>,Stride<_64,_1>>{})",
        "ComposedLayout<Swizzle<3,4,3>, smem_ptr_flag_bits<16>, Layout<Shape<_8,_64>,LayoutRight>>",
        "S<3,3,3> o 0 o (8,64):(64,1)",
        "SW_3_3_3 o 0 o (8, 64):(64, 1)",
        "Swizzle(3, 3, 3) \u2218 (8,64):(64,1)",
        "Sw<3,4,3> o smem_ptr[16b](unset) o (_8,_64):(_64,_1)",
        "Sw<3,4,3>_smem_ptr[16b](0x7f0400) o (_8,_64):(_64,_1)",
    ],
    Layout(4, -1): ["4:-1", "_4:_-1", "4:\u22121"],
    Layout((4,), (1,)): ["(4):(1)", "(4,):(1,)"],
    Layout(4096, 1): ["4096", "4_096:1"],
    Layout((4, 8), (E(0), 2 * E(1, 0))): [
        "(4,8):(1@0,2@0@1)",
        "ArithTuple(_0,_0) o (_4,_8):(_1@0,_2@0@1)",
    ],
    Layout((M, N), (N, 1)): ["(M,N):(N,1)", "Layout((M, N), RowMajor)"],
    Layout((M + 127) // 128, 128 * N): ["(M + 127)//128:128*N"],
    Layout(4, 2): ["8:1 o 4:2"],
}


@pytest.mark.parametrize(
    ("text", "layout"), [(text, layout) for layout, texts in SPELLINGS.items() for text in texts]
)
def test_reads_layouts_as_they_are_pasted(text, layout):
    assert Layout.parse(text) == layout


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "the text ends"),
        ("(4,8):(1,4", "expected ',' or '\\)'"),
        ("(4,8):(1,4))", "expected the end"),
        ("(4 8):(1 4)", "found '8'"),
        ("(4,8):(1)", "not nested alike"),
        ("(4.5,8):(1,4)", "unlike 4.5"),
        ("(4,8):(1,1e3)", "found '1e3'"),
        ("7/2:1", "must be an integer"),
        ("(-4,8):(1,4)", "negative extent"),
        ("2\u00b2:1", "found '2\u00b2'"),
        ("(?,8):(1,?)", "not known"),
        ("(_,8):(1,4)", "found '_'"),
        ("(None,8):(1,4)", "None is not an integer"),
        ("8:4 // stride", "may divide or start a comment"),
        ("hello", "neither a shape nor a layout"),
        ("Sw<3,3,3>", "has no shape"),
        ("Sw<3,3> o 8:1", "missing a required argument"),
        ("Sw<3,4,3>_smem_ptr[16b](0x80) o 8:1", "middle of the pattern"),
        ("4:1/0", "divides by zero"),
        ("4:9**9**9", "expected the end"),
        ("4:((a+b+c)**9)**9", "about 1000 terms"),
        ("Sw<3,3,99> o 8:1", "past the 63 bits"),
        ("4:" + "9" * 5000, "at most 4096 bits"),
        ("(" * 33 + "4" + ")" * 33, "at most 32 deep"),
        ("(" * 50_000, "at most 32 deep"),
        ("4," * 60_000, "the limit is 100000"),
        (b"4:1", "takes a string"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_refusals_name_their_cause(text, reason):
    with pytest.raises(LayoutError, match=reason):
        Layout.parse(text)


def test_a_refusal_points_at_the_place():
    with pytest.raises(LayoutError) as caught:
        Layout.parse("(4,8):(1;4)")
    assert "  (4,8):(1;4)\n          ^\n" in str(caught.value)


def test_text_is_never_evaluated(tmp_path):
    mark = tmp_path / "mark"
    for text in (f"open({str(mark)!r}, 'w')", f"(4,8):(1,floor(open({str(mark)!r}, 'w')))"):
        with pytest.raises(LayoutError, match="no part of a layout's notation"):
            Layout.parse(text)
    assert not mark.exists()


def test_given_symbols_keep_their_assumptions():
    k = sympy.Symbol("k", positive=True, integer=True)
    layout = cute.zipped_divide(Layout((k, N), (N, 1)), (128, 64))
    assert Layout.parse(str(layout), symbols=[k]) == layout


def check_round_trip(layout):
    assert Layout.parse(str(layout)) == layout
    assert Layout.parse(repr(layout)) == layout
    names = {name: getattr(cute, name) for name in ("Layout", "ComposedLayout", "Swizzle", "E")}
    assert eval(repr(layout), {**vars(sympy), **names, "M": M, "N": N}) == layout
    assert pickle.loads(pickle.dumps(layout)) == layout


@settings(max_examples=100, derandomize=True, deadline=None)
@given(testing.layouts(), testing.swizzles())
def test_str_repr_and_pickle_round_trip(layout, swizzle):
    check_round_trip(layout)
    check_round_trip(ComposedLayout(swizzle, 3, layout))
    check_round_trip(cute.make_identity_layout(layout.shape))


@pytest.mark.parametrize(
    "layout",
    [
        Layout((), ()),
        Layout((M + 1) ** 2, 2**N),
        Layout(((), 4), ((), 1)),
        Layout(4, E(0) + 2 * E(1)),
        Layout((4, M), ((M + 1) * E(0), -2 * E(1, 1))),
        ComposedLayout(SWIZZLED, -3, MATRIX),
        ComposedLayout(TILE, 0, cute.make_identity_layout((8, 64)))(3, None),
        ComposedLayout(Swizzle(1, 0, -1), M + 1, MATRIX),
        cute.zipped_divide(Layout((M, N), (N, 1)), (128, 64)),
    ],
    ids=str,
)
def test_unusual_layouts_round_trip(layout):
    check_round_trip(layout)


def test_constructors_take_other_libraries_sequences():
    torch = pytest.importorskip("torch")
    x = torch.empty(8, 4).T
    for shape in ([4, 8], np.array([4, 8]), (np.int8(4), np.uint64(8)), x.shape):
        assert Layout(shape) == MATRIX
        assert repr(Layout(shape, list(x.stride()))) == "Layout((4, 8), (1, 4))"


def fuzz(seed, count):
    rng = random.Random(seed)
    samples = [text for texts in SPELLINGS.values() for text in texts]
    pieces = [*"()[]<>,:@*/%+-_=.o 019M\n", "**", "//", "E(", "Mod(", "Max(", "floor(", "Sw<", "()"]
    accepted = 0
    for _ in range(count):
        text = rng.choice(samples)
        for _ in range(rng.randint(1, 4)):
            start = rng.randint(0, len(text))
            new = rng.choice(
                [
                    "",
                    rng.choice(pieces),
                    rng.choice(pieces),
                    rng.choice(samples)[rng.randrange(9) :],
                ]
                + [chr(rng.randrange(sys.maxunicode))] * (rng.random() < 0.2)
            )
            text = text[:start] + new + text[start + rng.choice((0, 0, 1, 3)) :]
        try:
            layout = Layout.parse(text)
        except LayoutError as error:
            assert str(error)
        else:
            accepted += 1
            assert Layout.parse(str(layout)) == layout, text
    assert 0 < accepted < count


def test_mutated_text_gives_a_layout_or_a_layout_error():
    fuzz(0, 3000)


@pytest.mark.slow
def test_a_long_fuzz_run():
    fuzz(1, 300_000)
