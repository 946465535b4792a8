"""The cases of softmax and the norms."""

import numpy as np

import cute_py as cute
from cute_py.ops.normalization.heuristic import BlockTiling, RowTiling
from tests.devices import normal
from tests.ops.test_normalization import assert_close, exact, tiled, weights_for


def cases():
    """Return, by name, functions of `place`."""
    return {
        "normalization/cluster": _case("softmax", RowTiling(32, 1, cluster=2), (1, 200)),
        "normalization/two_pass": _case("rms_norm", RowTiling(64, 1, is_two_pass=True), (1, 600)),
        "normalization/interleaved": _case(
            "softmax", RowTiling(2, 2, rows_per_block=32), (30, 4), transposed=True
        ),
        "normalization/persistent": _case("rms_norm", RowTiling(256, 1, iterations=4), (24, 250)),
        "normalization/cluster_persistent": _case(
            "rms_norm", RowTiling(128, 1, cluster=2, iterations=4), (24, 750)
        ),
        "normalization/tile_softmax": _case("softmax", None, (1, 2048)),
        "normalization/tile_norm": _case("layer_norm", None, (1, 2048)),
        "normalization/tile_cluster": _case(
            "softmax", BlockTiling(1, 512, 64, cluster=2, chunks=2), (1, 1000)
        ),
        "normalization/gradients": _gradients,
    }


def _case(name, tiling, shape, transposed=False):
    def case(place):
        x = normal(shape[::-1]).T if transposed else normal(shape)
        if name != "softmax":
            x *= 1e20  # so that the float64 fallback runs too
        weights = weights_for(name, shape[1], "f32")
        operation = tiled(name, tiling) if tiling else getattr(cute.ops, name)
        result = operation(*map(place, (x, *weights)))
        assert_close(name, cute.to_host(result).numpy(), exact(name, x, *weights))

    return case


def _gradients(place):
    x, gradient, sums = normal((20, 8)), normal((20, 8), seed=1), place(normal((2, 8)))
    x[::3] *= 1e20
    cute.ops.norm_gradient(place(x), place(gradient), None, 1e-5, True, place(x.copy()), sums)
    expected = [(exact("layer_norm", x) * gradient).sum(0), gradient.sum(0)]
    np.testing.assert_allclose(cute.to_host(sums).numpy(), expected, atol=1e-4)
