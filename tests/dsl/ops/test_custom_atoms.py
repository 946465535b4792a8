"""Atoms that users define work like the built-in ones."""

import numpy as np
import pytest

import cute_py as cute
from cute_py.atoms import custom_copy, custom_mma
from tests.devices import normal, on_each_device, run

DOUBLE = {
    "ptx": "mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 $d, $a, $b, $d;",
    "shape_mnk": (8, 8, 4),
    "dtypes": ("f64",) * 3,
    "layout_a": "((4,8),1):((8,1),0)",
    "layout_b": "((4,8),1):((8,1),0)",
    "layout_c": "((4,8),2):((16,1),8)",
    "arch": "sm_80",
}
QUAD_PAIR = {
    "ptx": "mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32 $d, $a, $b, $d;",
    "shape_mnk": (8, 8, 4),
    "dtypes": ("f16", "f16", "f32"),
    "thr_id": "(4,2):(1,16)",
    "layout_a": "(8,4):(1,8)",
    "layout_b": "(8,4):(1,8)",
    "layout_c": "((2,2,2),(2,2,2)):((1,16,4),(8,2,32))",
}
BYTES = {
    "ptx": "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 $d, $a, $b, $d;",
    "shape_mnk": (16, 8, 32),
    "dtypes": ("i8", "i8", "i32"),
    "layout_a": "((4,8),(4,2,2)):((64,1),(16,8,256))",
    "layout_b": "((4,8),(4,2)):((32,1),(8,128))",
    "layout_c": "((4,8),(2,2)):((32,1),(16,8))",
    "arch": "sm_80",
}
LOAD = {
    "ptx": "ld.global.nc.L1::no_allocate.v4.f32 $dst, [$src];",
    "dtype": "f32",
    "source": "global",
    "destination": "register",
    "layout_src": "(1,4):(0,1)",
}
STORE = LOAD | {"ptx": "st.global.cs.v4.f32 [$dst], $src;"}
STORE |= {"source": "register", "destination": "global"}
MATRIX = {
    "ptx": "ldmatrix.sync.aligned.x1.m8n8.shared.b16 $dst, [$src];",
    "dtype": "f16",
    "source": "shared",
    "destination": "register",
    "layout_src": "((8,4),8):((8,0),1)",
    "layout_dst": "(32,2):(2,1)",
}
TRANSPOSE = MATRIX | {"ptx": "movmatrix.sync.aligned.m8n8.trans.b16 $dst[0], $src[0];"}
TRANSPOSE |= {"source": "register", "layout_src": "(32,2):(2,1)"}
TRANSPOSE |= {"layout_dst": "((4,8),2):((16,1),8)"}


@cute.kernel
def multiply(a, b, c, atom):
    mma = cute.make_tiled_mma(atom, cute.Layout((2, 2, 1)))
    thread = mma.get_slice(cute.thread_idx().x)
    tA = thread.partition_A(cute.local_tile(a, (32, 32), (0, 0)))
    tB = thread.partition_B(cute.local_tile(b, (16, 32), (0, 0)))
    tC = thread.partition_C(cute.local_tile(c, (32, 16), (0, 0)))
    acc = tC.load()
    cute.gemm(mma, acc, tA.load(), tB.load(), acc)
    tC.store(acc)


def operands(atom):
    random = np.random.default_rng(0)
    shapes = {"a": (30, 29), "b": (13, 29), "c": (30, 13)}
    return [
        random.integers(-9, 10, shape).astype(getattr(atom, f"dtype_{name}").numpy)
        for name, shape in shapes.items()
    ]


@on_each_device
@pytest.mark.parametrize("definition", [DOUBLE, QUAD_PAIR, BYTES], ids=["f64", "f16", "i8"])
def test_gemm(device, definition):
    atom = custom_mma(**definition)
    a, b, c = operands(atom)
    expected = a.astype(float) @ b.astype(float).T + c
    run(device, multiply.launch, a, b, c, atom, grid=1, block=4 * cute.size(atom.thr_id))
    np.testing.assert_array_equal(c, expected)


def test_an_atom_with_another_model_or_text_is_another_atom():
    for added in (1, 2):
        atom = custom_mma(**DOUBLE, model=lambda d, a, b, added=added: d + added)
        a, b, c = operands(atom)
        expected = c + 8 * added
        multiply.launch(a, b, c, atom, grid=1, block=128)
        np.testing.assert_array_equal(c, expected)
    assert custom_mma(**DOUBLE) == custom_mma(**DOUBLE)
    assert custom_mma(**DOUBLE) != custom_mma(**DOUBLE | {"ptx": "mma.other $d, $a, $b;"})


@cute.kernel
def stream(x, y, load, store):
    def mine(atom, vector):
        tiled = cute.make_tiled_copy(atom, cute.Layout(32), cute.Layout(4))
        return tiled.get_slice(cute.thread_idx().x).partition_S(cute.local_tile(vector, 256, 0))

    held = cute.make_fragment_like(mine(load, x))
    cute.copy(load, mine(load, x), held)
    cute.copy(store, held + 1, mine(store, y))


@on_each_device
@pytest.mark.parametrize("modelled", [False, True])
def test_copies_of_one_thread_mask_the_overhang(device, modelled):
    load = custom_copy(**LOAD, model=(lambda src: src.read(4)) if modelled else None)
    store = custom_copy(**STORE, model=(lambda src, dst: dst.write(src)) if modelled else None)
    x, y = normal(256), normal(256, seed=1)
    expected = np.concatenate([x[:100] + 1, np.ones(100), y[200:]])
    run(device, stream.launch, x[:100], y[:200], load, store, grid=1, block=32)
    np.testing.assert_array_equal(y, expected)


@cute.kernel
def transpose(x, y):
    t, load = cute.thread_idx().x, custom_copy(**MATRIX)
    shared = cute.make_smem_tensor(64, "f16")
    shared[2 * t], shared[2 * t + 1] = x[2 * t], x[2 * t + 1]
    cute.sync_threads()
    thread = cute.make_tiled_copy(load, cute.Layout(32), cute.Layout(2)).get_slice(t)
    held = cute.make_fragment_like(thread.partition_D(shared))
    cute.copy(load, thread.partition_S(shared), held)
    cute.copy(custom_copy(**TRANSPOSE), held, held)
    y[2 * t], y[2 * t + 1] = held[0], held[1]


@on_each_device
def test_copies_of_a_warp(device):
    x, y = np.arange(64, dtype=np.float16), np.zeros(64, np.float16)
    run(device, transpose.launch, x, y, grid=1, block=32)
    np.testing.assert_array_equal(y.reshape(8, 8), x.reshape(8, 8).T)


def test_they_compile(nvrtc):
    def ptx(kernel, dtypes, rank, *atoms, block=32):
        tensors = [cute.Tensor((64,) * rank, dtype, dynamic=True) for dtype in dtypes]
        return cute.compile(kernel.launch(*tensors, *atoms, grid=1, block=block)).asm["ptx"]

    for definition in (DOUBLE, QUAD_PAIR, BYTES):
        text = ptx(multiply, definition["dtypes"], 2, custom_mma(**definition), block=128)
        assert definition["ptx"].split()[0] in text
    assert "no_allocate" in ptx(stream, ["f32"] * 2, 1, custom_copy(**LOAD), custom_copy(**STORE))
    assert "movmatrix" in ptx(transpose, ["f16"] * 2, 1)


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        (DOUBLE | {"shape_mnk": (8, 8)}, r"is \(M, N, K\)"),
        (DOUBLE | {"shape_mnk": (8, 8, 0)}, "positive"),
        (DOUBLE | {"dtypes": "f64"}, "those of A, B and C"),
        (DOUBLE | {"dtypes": ("f64", "f64", "i32")}, "cannot add into"),
        (DOUBLE | {"dtypes": ("f16", "f16", "f32")}, "do not fill 32-bit registers"),
        (DOUBLE | {"layout_a": (32, 1)}, "static Layout"),
        (DOUBLE | {"layout_a": "32:1"}, r"\(thread, value\)"),
        (
            DOUBLE | {"layout_b": "(32,1):(2,0)"},
            "`layout_b` must reach each of the elements 0 to 31",
        ),
        (DOUBLE | {"layout_c": "(32,(2,2)):(1,(32,0))"}, "one owner"),
        (DOUBLE | {"layout_a": "(16,2):(1,16)"}, "disagree on the number of threads"),
        (DOUBLE | {"thr_id": "32:2"}, "do not fill a warp"),
        (DOUBLE | {"ptx": "mma $d, $a, $b, $c;"}, "Its operands are d, a, b"),
        (DOUBLE | {"model": lambda a, b: 0}, "does not fit the operands"),
        (LOAD | {"source": "local"}, "unlike 'local'"),
        (LOAD | {"layout_src": "(1,3):(0,1)"}, "1, 2, 4, 8 or 16 bytes"),
        (LOAD | {"layout_dst": "(1,2):(0,1)"}, "`layout_dst` must reach"),
        (LOAD | {"ptx": "ld.global.f32 $dst[4], [$src];"}, "has 4 registers"),
    ],
)
def test_mistakes_in_definitions(definition, message):
    with pytest.raises(cute.LayoutError, match=message):
        (custom_mma if "shape_mnk" in definition else custom_copy)(**definition)


def test_atoms_with_scattered_threads_must_fill_a_warp():
    with pytest.raises(cute.LayoutError, match="leave gaps"):
        cute.make_tiled_mma(custom_mma(**QUAD_PAIR))
