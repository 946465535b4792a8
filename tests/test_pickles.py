"""Stored pickles of each version open. `python -m tests.test_pickles` prints today's."""

import json
import pickle
import pickletools
import subprocess
import sys
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest
import sympy

import cute_py as cute

DATA = Path(__file__).parent / "data"
BY_PUBLIC_NAME = [
    "",
    "cute.Layout((4, (2, 2)), (2, (1, 8)))",
    'cute.Layout((sympy.Symbol("M", positive=True, integer=True), 8), (8, 1))',
    "cute.RowMajor",
    "cute.Swizzle(3, 3, 3)",
    "cute.composition(cute.Swizzle(3, 3, 3), cute.Layout((8, 64), (64, 1)))",
    "cute.make_identity_layout((4, 6))",
    "cute.E(0) + 2 * cute.E(1)",
    "cute.bfloat16",
    "cute.CtaTile(128, (2, 2, 1))",
    "cute.Gemm(cute.CtaTile(256, (4, 2, 1)), 128, 128, 32, stages=3)",
    "cute.ops.gemm.Tiling(128, 64, cluster=2)",
    "cute.TileScheduler((4, 6), band=2)",
    'cute.atoms.mma_sync("f16")',
    'cute.atoms.mma_sync(("s8", "u8"), k=16, saturate=True)',
    'cute.atoms.warpgroup_mma("bf16", 64)',
    'cute.atoms.sparse_mma_sync("f16")',
    'cute.atoms.sparse_warpgroup_mma("f16", 32)',
    'cute.atoms.fma("f32")',
    'cute.atoms.ldmatrix("f16")',
    'cute.atoms.stmatrix("f16", 2, True)',
    'cute.atoms.async_copy("f16", 64)',
    'cute.atoms.vector_copy("f16")',
    'cute.make_tiled_mma(cute.atoms.mma_sync("f16"), (2, 2, 1))',
    'cute.make_tiled_copy_A(cute.atoms.ldmatrix("f16"), '
    'cute.make_tiled_mma(cute.atoms.mma_sync("f16")))',
    "cute.matmul",
    "cute.spmm",
    "cute.ops.attention",
    "cute.ops.conv2d",
    "cute.ops.conv3d",
    "cute.ops.elementwise",
    "cute.ops.gelu",
    "cute.ops.layer_norm",
    "cute.ops.relayout",
    "cute.ops.rms_norm",
    "cute.ops.softmax",
    "cute.ops.transpose",
    "",
][1:-1]
BY_MODULE = [
    "",
    "cute.zipped_divide",
    "cute.size",
    "cute.auto_tile",
    "cute.math.exp",
    'cute.LayoutError("a problem", "a way out").args[:2]',
    "cute.target_of(np.zeros(1))",
    "cute.analysis.to_linear(cute.Layout((32, 2), (2, 1)))",
    'cute.analysis.bank_conflicts(cute.Layout((32, 1)), cute.Layout(32, 2), "f32")',
    "cute.viz.draw(cute.Layout((2, 2)))",
    "cute.explain(cute.composition, cute.Layout((4, 3), (3, 1)), cute.Layout(6, 2))",
    "custom_load()",
    "custom_product()",
    "",
][1:-1]


def custom_load():
    ends = {"source": "global", "destination": "register"}
    ptx = "ld.global.nc.v4.f32 $dst, [$src];"
    return cute.atoms.custom_copy(ptx, dtype="f32", layout_src="(1,4):(0,1)", **ends)


def custom_product():
    one = "(1,1):(0,0)"
    layouts = {"layout_a": one, "layout_b": one, "layout_c": one}
    ptx = "fma.rn.f32 $d[0], $a[0], $b[0], $d[0];"
    return cute.atoms.custom_mma(ptx, shape_mnk=(1, 1, 1), dtypes=("f32",) * 3, **layouts)


def made(source):
    return eval(source, globals() | {"sympy": sympy})


def stored(version, source):
    return bytes.fromhex(json.loads((DATA / f"pickles_{version}.json").read_text())[source])


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, cute.TileScheduler):
        assert astuple(found) == astuple(expected)
    elif type(expected).__eq__ is object.__eq__ and not callable(expected):  # pictures and steps
        assert str(found) == str(expected)
    else:
        assert found == expected


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("source", BY_PUBLIC_NAME + BY_MODULE[:-2])
def test_a_stored_pickle_gives_what_was_pickled(source, version):
    assert_same(pickle.loads(stored(version, source)), made(source))


@pytest.mark.parametrize("version", [1, 2])
def test_stored_custom_atoms_still_run(version):
    load, product = (pickle.loads(stored(version, source)) for source in BY_MODULE[-2:])

    @cute.kernel
    def square_first(x, y):
        values, total = cute.make_fragment_like(x), cute.make_rmem_tensor((1, 1, 1), x.dtype)
        cute.copy(load, x, values)
        total.fill(0)
        first = cute.make_tensor(values, cute.Layout((1, 1, 1)))
        cute.gemm(cute.make_tiled_mma(product), total, first, first, total)
        y[0] = total[0] + values[3]

    @cute.jit
    def host(x, y):
        square_first.launch(cute.make_tensor(x, cute.Layout(4)), y, grid=1, block=1)

    x, y = cute.empty(4, "f32", like=np.empty(0)), np.zeros(1, np.float32)
    x[:] = 3, 0, 0, 5
    host(x, y)
    assert y[0] == 14


def test_a_new_process_opens_version_1_and_keeps_every_public_name():
    program = (
        "import json, pickle, sys\n"
        "[pickle.loads(bytes.fromhex(x)) for x in json.load(sys.stdin).values()]\n"
        "import cute_py as cute\n"
        "assert all(callable(getattr(cute.atoms, x)) for x in cute.atoms.__all__)\n"
        "assert cute.ops.gelu(__import__('numpy').zeros(1, 'f4')) == 0"
    )
    with open(DATA / "pickles_1.json") as pickles:
        subprocess.run(
            [sys.executable, "-c", program], stdin=pickles, cwd=DATA.parents[1], check=True
        )


@pytest.mark.parametrize("source", BY_PUBLIC_NAME)
def test_a_new_pickle_names_no_inner_module(source):
    value = made(source)
    data = pickle.dumps(value, 2)
    names = [x for operation, x, _ in pickletools.genops(data) if operation.name == "GLOBAL"]
    ours = {name for name in names if name.startswith("cute_py")}
    assert ours == {"cute_py unpickle"} or ours == {f"cute_py.ops {value.__name__}"}
    assert_same(pickle.loads(data), value)


class Named(cute.Layout):
    __slots__ = ()


def test_a_users_subclass_keeps_its_class():
    assert type(pickle.loads(pickle.dumps(Named(4)))) is Named


def test_a_later_version_is_refused():
    with pytest.raises(ValueError, match=r"Layout has version 3 .*pip install -U"):
        cute.unpickle(3, "Layout", (4, 1))


if __name__ == "__main__":
    sources = BY_PUBLIC_NAME + BY_MODULE
    print(json.dumps({x: pickle.dumps(made(x), 4).hex() for x in sources}, indent=1))
