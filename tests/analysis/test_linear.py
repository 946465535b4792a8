"""Linear layouts, against their definition and Triton's formulas for its own encodings."""

import random
from types import SimpleNamespace

import pytest

import cute_py as cute
from cute_py import Layout, LayoutError, RowMajor, Swizzle, analysis
from cute_py.analysis import LinearLayout, from_linear, to_linear


def coordinate(linear, **inputs):
    result = [0] * len(linear.shape)
    for name, value in inputs.items():
        for bit, basis in enumerate(linear.bases[name]):
            if value >> bit & 1:
                result = [a ^ b for a, b in zip(result, basis, strict=True)]
    return tuple(result)


def random_swizzled(rng, extents, broadcast):
    counts = [extent.bit_length() - 1 for extent in extents]
    strides = [0 if rng.random() < broadcast else 1 << bit for bit in range(sum(counts))]
    rng.shuffle(strides)
    stride = [[strides.pop() for _ in range(count)] for count in counts]
    layout = Layout([[2] * count for count in counts], stride)
    bits = rng.randint(0, 2)
    shift = rng.randint(bits, sum(counts) - bits)
    base = rng.randint(0, sum(counts) - bits - shift)
    return cute.composition(Swizzle(bits, base, shift * rng.choice((1, -1))), layout)


def test_memory_layouts_are_inverted_and_come_back():
    rng = random.Random(0)
    for _ in range(60):
        layout = random_swizzled(rng, (rng.choice((4, 8)), 2, rng.choice((2, 8))), 0)
        linear, offsets = to_linear(layout), list(range(cute.size(layout)))
        assert [layout(coordinate(linear, offset=offset)) for offset in offsets] == offsets
        assert (analysis.offsets(from_linear(linear)) == analysis.offsets(layout)).all()


def test_thread_value_layouts_keep_their_owners_and_come_back():
    rng = random.Random(1)
    for _ in range(30):
        threads = rng.choice((8, 32, 64))
        layout = random_swizzled(rng, (threads, 4), 0.2)
        linear = to_linear(layout, (8, threads // 2))
        for index in range(4 * threads):
            value, thread = divmod(index, threads)
            row, column = coordinate(linear, register=value, lane=thread % 32, warp=thread // 32)
            assert row + 8 * column == layout(thread, value)
        assert (analysis.offsets(from_linear(linear)) == analysis.offsets(layout)).all()


def test_the_accumulator_of_mma_sync():
    assert to_linear(cute.atoms.mma_sync("f16").layout_c, (16, 8)).bases == {
        "register": [[0, 1], [8, 0]],
        "lane": [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]],
        "warp": [],
        "block": [],
    }


def test_a_tiled_copy_is_a_blocked_layout():
    copy = cute.make_tiled_copy(cute.atoms.vector_copy("f32"), Layout((8, 8), RowMajor), (1, 4))
    gluon = SimpleNamespace(
        reg_bases=[[0, 1], [0, 2]],
        lane_bases=[[0, 4], [0, 8], [0, 16], [1, 0], [2, 0]],
        warp_bases=[[4, 0]],
        block_bases=[],
        shape=[8, 32],
    )
    assert to_linear(from_linear(gluon), gluon.shape) == to_linear(copy)
    assert analysis.same_function(from_linear(gluon), copy.layout_tv)


@pytest.mark.parametrize(("columns", "per_phase", "phases"), [(64, 1, 8), (32, 2, 4), (16, 4, 2)])
def test_the_hardware_swizzles_are_tritons_swizzled_layouts(columns, per_phase, phases):
    bases = [[0, 1 << bit] for bit in range(columns.bit_length() - 1)]
    bases += [[row, 8 * (row // per_phase % phases)] for row in (1, 2, 4, 8)]
    layout = cute.make_smem_layout((16, columns), "f16")
    assert to_linear(layout) == LinearLayout({"offset": bases}, (16, columns))
    assert from_linear(SimpleNamespace(offset_bases=bases, block_bases=[])) == layout


def test_blocks_are_a_third_mode():
    layout = Layout((32, 2, 2), (2, 1, 64))
    assert to_linear(layout, 128).bases["block"] == [[64]]
    assert from_linear(to_linear(layout, 128)) == layout


def test_a_huge_layout_is_converted_from_its_modes():
    layout = cute.composition(Swizzle(3, 3, 17), Layout((1 << 20, 1 << 20), RowMajor))
    assert from_linear(to_linear(layout)) == layout


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda: to_linear(Layout((3, 4))), "powers of two"),
        (lambda: to_linear(Layout((4, 4), (5, 1))), "not linear"),
        (lambda: to_linear(Layout(4, -1)), "not linear"),
        (lambda: to_linear(cute.ComposedLayout(Swizzle(1, 0, 1), 4, Layout(4))), "not linear"),
        (lambda: to_linear(Layout((4, 4), (8, 1))), "each offset"),
        (lambda: to_linear(Layout((32, 4)), (8, 8)), "outside the tile"),
        (lambda: to_linear(Layout(32), (4, 8)), r"\(thread, value\)"),
        (lambda: from_linear(LinearLayout({"lane": [[7], [2], [4]]})), "no strides"),
        (lambda: from_linear(LinearLayout({"offset": [[1], [1]]}, [4])), "each coordinate once"),
        (lambda: from_linear(LinearLayout({"offset": [[1]], "block": [[2]]})), "one block"),
        (lambda: from_linear({"offset": [[1]]}), "Wrap a dict"),
        (lambda: LinearLayout({"thread": [[1]]}), "keys among"),
        (lambda: LinearLayout({"lane": [1, 2]}), "list of lists"),
        (lambda: LinearLayout({"lane": [[4]]}, [4]), "no coordinate"),
        (lambda: LinearLayout({"lane": [[1], [0, 1]]}), "no coordinate"),
    ],
)
def test_refusals(ask, message):
    with pytest.raises(LayoutError, match=message):
        ask()


@pytest.mark.parametrize("dtype", [cute.int8, cute.float16, cute.float32, cute.float64])
def test_a_conversion_costs_what_its_accesses_do_and_a_transpose_has_no_conflicts(dtype):
    rng, bases = random.Random(0), [1 << bit for bit in range(10)]
    orders = [(bases, bases[5:] + bases[:5])]
    orders += [(rng.sample(bases, 10), rng.sample(bases, 10)) for _ in range(10)]
    for number, pair in enumerate(orders):
        writer, reader = (analysis.WarpBases(tuple(x[5:]), tuple(x[:5])) for x in pair)
        shared, wavefronts = analysis.conversion_layout(writer, reader, bases, dtype)
        assert sorted(shared.offset) == bases
        memory, reports = cute.composition(shared.swizzle, Layout(1024)), []
        for warp in (writer, reader):
            lanes = [1 << shared.offset.index(basis) for basis in warp.lanes]
            registers = sorted(1 << shared.offset.index(basis) for basis in warp.registers)
            access = Layout(((2,) * 5, (2,) * 5), (tuple(lanes), tuple(registers)))
            options = {"vector": analysis.widest_vector(access, memory, dtype)}
            options["store"] = warp is writer
            reports.append(analysis.bank_conflicts(access, memory, dtype, **options))
        assert wavefronts == sum(report.wavefronts for report in reports)
        assert number or not any(reports)
