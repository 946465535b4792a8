"""Every MMA atom against NumPy, and what its sums do at the edges of their types."""

import itertools
import math
import re
from fractions import Fraction

import numpy as np
import pytest

import cute_py as cute
from cute_py import ColMajor, RowMajor, atoms
from tests.atoms.products import STEPS, check_products, compiled, multiplied, operands, tiled
from tests.conformance import cases
from tests.devices import on_each_device

SIXTEEN_BITS = [("f16", "f16", "f32"), ("f16", "f16", "f16"), ("bf16", "bf16", "f32")]
WGMMA_TYPES = [
    *SIXTEEN_BITS,
    ("tf32", "tf32", "f32"),
    *itertools.product(("e4m3", "e5m2"), ("e4m3", "e5m2"), ("f32", "f16")),
    *itertools.product(("s8", "u8"), ("s8", "u8"), ("s32",)),
]
WGMMA_FORMS = [
    *(pytest.param(types, RowMajor, id="-".join(types)) for types in WGMMA_TYPES),
    *(pytest.param(types, ColMajor, id="-".join(types) + "-MN") for types in SIXTEEN_BITS),
]


def register_atoms():
    """Return the atoms whose operands are all in registers, by their types."""
    names = [case["name"] for case in cases("mma_atoms") if case["ptx"].startswith("mma")]
    names += [f"SM70_8x8x4_{c}F16F16{c}_{x}" for c in ("F16", "F32") for x in ("NT", "NN", "TT")]
    groups = {}
    for atom in (*map(atoms.by_name, names), atoms.fma("f32"), atoms.fma("f64")):
        types = f"{atom.dtype_a.short}-{atom.dtype_b.short}-{atom.dtype_c.short}"
        groups.setdefault(types, []).append(atom)
    return groups


REGISTER_ATOMS = register_atoms()


def wgmma_atoms(types, widths):
    """Return the forms for each width. Those of integers take turns to saturate."""
    a, b, c = types
    return [
        atoms.warpgroup_mma(
            (a, b), n, c, in_registers, saturate=c == "s32" and i % 2 == in_registers
        )
        for i, n in enumerate(widths)
        for in_registers in (False, True)
    ]


def every_width(types):
    """Return the legal widths, in groups that can share an MN-major tile."""
    legal = [n for n in range(8, 257, 8) if types[2] != "s32" or n <= 32 or n % 16 == 0]
    return [[n for n in legal if math.gcd(n, 64) == slab] for slab in (8, 16, 32, 64)]


@on_each_device
@pytest.mark.parametrize("types", REGISTER_ATOMS)
def test_register_atoms(device, types):
    check_products(device, REGISTER_ATOMS[types])


@pytest.mark.parametrize("arch", [75, 80, 89, 90])
def test_register_atoms_compile_for_their_first_architecture(nvrtc, arch):
    for group in REGISTER_ATOMS.values():
        if new := [atom for atom in group if max(atom.instruction.requires.since, 75) == arch]:
            stages = compiled(new, f"sm_{arch}").asm
            assert stages["cubin"]
            assert {atom.instruction.ptx.split()[0] for atom in new} <= set(stages["ptx"].split())


@pytest.mark.parametrize(("types", "major"), WGMMA_FORMS)
def test_wgmma_of_some_widths(types, major):
    check_products("cpu", wgmma_atoms(types, (8, 24)), major)


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize(("types", "major"), WGMMA_FORMS)
def test_wgmma_of_every_width(device, types, major):
    for widths in every_width(types):
        check_products(device, wgmma_atoms(types, widths), major)


def check_wgmma_compiles(types, widths, major):
    stages = compiled(wgmma_atoms(types, widths), "sm_90a", major).asm
    assert stages["cubin"]
    found = re.findall(rf"m64n(\d+)k\d+\.{types[2]}\.{types[0]}\.{types[1]}", stages["ptx"])
    assert sorted(map(int, found)) == sorted(widths * 2 * STEPS)


@pytest.mark.parametrize(("types", "major"), WGMMA_FORMS)
def test_wgmma_compiles(nvrtc, types, major):
    check_wgmma_compiles(types, [8], major)


@pytest.mark.slow
@pytest.mark.parametrize(("types", "major"), WGMMA_FORMS)
def test_wgmma_compiles_in_every_width(nvrtc, types, major):
    for widths in every_width(types):
        check_wgmma_compiles(types, widths, major)


def both_families(dtype, **options):
    """Return groups of tiled atoms, each for one kernel."""
    wgmmas = (atoms.warpgroup_mma(dtype, 8, None, held, **options) for held in (False, True))
    return [(tiled(atoms.mma_sync(dtype, **options)),), tuple(map(tiled, wgmmas))]


@on_each_device
@pytest.mark.parametrize("saturate", [False, True])
def test_integer_sums_wrap_or_saturate(device, saturate):
    for mmas in both_families("s8", saturate=saturate):
        a, b, c = operands(mmas)
        signs = np.resize([1, -1], len(b))  # one sign for a sum, so that its order cannot matter
        a[:], b[:], c[:] = a & 127, (b & 127) * signs[:, None], (2**31 - 250_000) * signs
        exact = c + a.astype(np.int64) @ b.astype(np.int64).T
        assert 0 < (abs(exact) > 2**31).mean() < 1
        expected = exact.clip(-(2**31), 2**31 - 1) if saturate else exact.astype(np.int32)
        np.testing.assert_array_equal(multiplied(device, mmas, a, b, c), expected, str(mmas))


@on_each_device
def test_the_low_bits_of_tf32_are_ignored(device):
    for mmas in both_families("tf32"):
        a, b, c = operands(mmas)
        a[a == 0], b[b == 0] = 1, 1
        noisy = ((x.view(np.uint32) | 0x1FFF).view(np.float32) for x in (a, b))
        np.testing.assert_array_equal(multiplied(device, mmas, *noisy, c), c + a @ b.T, str(mmas))


@on_each_device
def test_float64_sums_keep_their_precision(device):
    mmas = (tiled(atoms.mma_sync("f64")),)
    a, b, c = operands(mmas)
    a += 2.0**-40
    np.testing.assert_array_equal(multiplied(device, mmas, a, b, c), c + a @ b.T)


def nearest(exact, dtype):
    """Round a fraction once."""
    guess = dtype(float(exact))
    neighbours = (guess, *(np.nextafter(guess, dtype(end)) for end in (-np.inf, np.inf)))
    return min(neighbours, key=lambda x: abs(Fraction(float(x)) - exact))


@on_each_device
@pytest.mark.parametrize(
    ("dtype", "scale"), [(np.float32, 1), (np.float64, 1), (np.float64, 1e-152)]
)
def test_fma_rounds_once(device, dtype, scale):
    mmas = (cute.make_tiled_mma(atoms.fma(dtype), (4, 8), (16, 32, 1)),)
    random = np.random.default_rng(0)
    a, b = (scale * random.standard_normal((rows, STEPS)).astype(dtype) for rows in (16, 32))
    c = -(a[:, :1] @ b[:, :1].T) * dtype(2) ** random.integers(-1, 2, (16, 32)).astype(dtype)
    a[::2, 1] = 0  # or the second step would hide what the first lost
    expected = c.copy()
    for (i, j), k in itertools.product(np.ndindex(c.shape), range(STEPS)):
        x, y, z = (Fraction(float(value)) for value in (a[i, k], b[j, k], expected[i, j]))
        expected[i, j] = nearest(x * y + z, dtype)
    np.testing.assert_array_equal(multiplied(device, mmas, a, b, c[None])[0], expected)


@on_each_device
def test_fma_of_values_that_are_not_finite(device):
    mmas = (tiled(atoms.fma("f64")),)
    a, b, c = operands(mmas)
    a[:3, 0], c[0, 3, :2] = (np.inf, -np.inf, np.nan), (np.inf, np.nan)
    with np.errstate(invalid="ignore"):
        expected = c + (a[:, None] * b).sum(axis=2)
    np.testing.assert_array_equal(multiplied(device, mmas, a, b, c), expected)


@pytest.mark.parametrize("dtype", ["tf32", "e4m3", "s8"])
def test_only_16_bit_operands_of_wgmma_are_mn_major(dtype):
    with pytest.raises(cute.LayoutError, match="only K-major"):
        check_products("cpu", [atoms.warpgroup_mma(dtype, 64)], ColMajor)


def test_an_atom_is_refused_on_an_older_architecture():
    with pytest.raises(cute.CuteError, match="sm_89"):
        compiled([atoms.mma_sync("e4m3")], "sm_80").asm["cuda"]
