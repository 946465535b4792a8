"""The cases of the kernels behind `SparseTensor` and `spmm`."""

from dataclasses import replace

import numpy as np

import cute_py as cute
from cute_py.ops.gemm.hopper import HopperConfig
from tests.ops.sparse_products import pruned, tiled_2_4, uneven

_NARROW = HopperConfig(64, 16, warpgroups=(1, 1), stages=3)


def cases():
    """Return, by name, functions of `place`."""
    return {
        "sparse/csr": _csr,
        "sparse/hopper": _hopper(_NARROW),
        "sparse/multicast": _hopper(replace(_NARROW, cluster=2)),
        "sparse/ampere": _ampere,
    }


def _integers(*shape):
    return np.random.default_rng(0).integers(-2, 3, shape).astype(np.float16)


def _assert_product(found, a, b):
    np.testing.assert_array_equal(cute.to_host(found).numpy(), a.astype(np.float32) @ b)


def _csr(place):
    offsets, columns = uneven([2, 0, 300], 20)
    a, b = cute.SparseTensor(place(_integers(302)), (offsets, columns), (3, 20)), _integers(20, 8)
    _assert_product(cute.spmm(a, place(b)), cute.to_host(a.to_dense()).numpy(), b)


def _hopper(tiling):
    """The first cluster gets three tiles, of four steps: one of each copy of the loop's body."""

    def case(place):
        clusters = cute.target_of(place(np.empty(1))).sm_count // tiling.cluster
        m, n = tiling.m * tiling.cluster - 5, 2 * clusters * tiling.n + 8
        x, b, c = pruned(m, 256, "f16").round(), _integers(256, n), place(_integers(m, n))
        tiled_2_4(tiling)(place(x), place(b), c)
        _assert_product(c, x, b)

    return case


def _ampere(place):
    x, b = pruned(70, 320, "f16").round(), _integers(320, 40)
    with cute.target("sm_80"):
        _assert_product(cute.spmm(cute.SparseTensor.from_dense(place(x), "2:4"), place(b)), x, b)
