"""Atoms, partitions and descriptors against values computed by CuTe C++."""

import pytest

import cute_py as cute
from cute_py.atoms import (
    by_name,
    hardware_swizzle,
    make_smem_layout,
    make_tiled_copy,
    make_tiled_mma,
    wgmma,
)
from cute_py.atoms.mma.wgmma import describe_operand
from cute_py.tensor import Tensor, as_dtype, local_partition, local_tile
from tests.conformance import cases

WIDTHS = {"INTER": 0, "SW32": 32, "SW64": 64, "SW128": 128}


def of_bits(bits):
    return as_dtype(f"uint{bits}")


def tiled_mma(case):
    return make_tiled_mma(by_name(case["atom"]), case["atom_layout"], case["permutation"])


@pytest.mark.parametrize("case", list(cases("mma_atoms")), ids=lambda case: case["name"])
def test_mma_atoms(case):
    atom = by_name(case["name"])
    found = (atom.name, atom.shape_mnk, atom.thr_id, atom.layout_a, atom.layout_b, atom.layout_c)
    assert found == tuple(case[key] for key in ("name", "shape_mnk", "thr_id", "a", "b", "c"))
    types = (atom.dtype_a, atom.dtype_b, atom.dtype_c, atom.dtype_c)
    assert dict(zip("abcd", (dtype.short for dtype in types), strict=True)) == case["types"]
    is_wgmma = isinstance(atom, wgmma.WarpgroupMmaAtom)
    instruction = wgmma.multiply(atom, False, False) if is_wgmma else atom.instruction
    assert case["ptx"] in instruction.ptx.split()


@pytest.mark.parametrize("case", list(cases("copy_atoms")), ids=lambda case: case["name"])
def test_copy_atoms(case):
    for bits in (16,) if case["name"].endswith(("_T", "<uint16_t>")) else (8, 16, 32):
        atom = by_name(case["name"], of_bits(bits))
        found = (atom.layout_src, atom.layout_dst, atom.layout_ref)
        assert found == tuple(cute.upcast(case[key], bits) for key in ("src", "dst", "ref"))
        assert atom.thr_id == case["thr_id"]
        assert case["ptx"] == (atom.instruction and atom.instruction.ptx.split()[0])


def partition(case, tensor):
    if case["kind"] == "local_tile":
        return local_tile(tensor, case["tiler"], case["coord"], case["proj"])
    if case["kind"] == "local_partition":
        return local_partition(tensor, case["thr_layout"], case["thread"], case["proj"])
    if case["kind"] == "mma":
        thread = tiled_mma(case).get_slice(case["thread"])
        return getattr(thread, "partition_" + case["operand"])(tensor)
    atom = by_name(case["atom"], of_bits(case["element_bits"]))
    if case["kind"] == "copy":
        copy = make_tiled_copy(atom, case["thr_layout"], case["val_layout"])
    else:
        make = getattr(cute, "make_tiled_copy_" + case["operand"])
        copy = make(atom, tiled_mma(case["mma"]))
    assert copy.layout_tv == case["layout_tv"]
    assert copy.tiler == tuple(map(cute.size, case["tiler"]))
    return getattr(copy.get_slice(case["thread"]), "partition_" + case["side"])(tensor)


@pytest.mark.parametrize("case", list(cases("partition")), ids=lambda case: case["kind"])
def test_partitions(case):
    part = partition(case, Tensor(case["tensor"].shape, layout=case["tensor"]))
    assert (part.layout, part.offset) == (case["result"], case["offset"])


def test_descriptors():
    for case in cases("wgmma_smem"):
        if case["kind"] != "descriptor":
            continue
        tile, pieces = cute.zipped_divide(case["layout"], case["instruction_tile"])
        found = describe_operand(tile, WIDTHS[case["mode"]], of_bits(case["element_bits"]))
        assert found.transposed == (case["major"] == "MN")
        assert found.high << 32 | found.low == int(case["descriptor"], 16), case
        for m, starts in enumerate(case["start_byte_offsets"]):
            assert starts == tuple(
                pieces(m, k) * case["element_bits"] // 8 for k in range(len(starts))
            )


def test_smem_layouts_are_the_canonical_atoms():
    for case in cases("wgmma_smem"):
        if case["kind"] != "atom":
            continue
        dtype, width = of_bits(case["element_bits"]), WIDTHS[case["mode"]]
        major = cute.RowMajor if case["major"] == "K" else cute.ColMajor
        layout = make_smem_layout(case["layout"].shape, dtype, major)
        offsets = tuple(layout(i) * dtype.bytes for i in range(cute.size(layout)))
        assert offsets == case["byte_offsets"]
        assert not width or hardware_swizzle(width, dtype) == cute.Swizzle(*case["element_swizzle"])
