"""Running a function of tiles on each target, and comparing it with NumPy."""

import contextlib
from typing import NamedTuple

import numpy as np
import pytest

import cute_py as cute
from cute_py import tile
from tests.devices import normal, run


class Target(NamedTuple):
    device: str
    arch: str | None
    """None is the GPU's own."""

    def chosen(self):
        return cute.target(self.arch) if self.arch else contextlib.nullcontext()

    def launch(self, kernel, *arguments, grid=1, **options):
        with self.chosen():
            run(self.device, kernel.launch, *arguments, grid=grid, **options)


SIMULATOR = Target("cpu", "sm_90a")
on_each_target = pytest.mark.parametrize(
    "target",
    [
        pytest.param(Target("cpu", "sm_80"), id="sm_80"),
        pytest.param(SIMULATOR, id="sm_90a"),
        pytest.param(Target("cuda", "sm_80"), id="cuda-sm_80", marks=pytest.mark.gpu),
        pytest.param(Target("cuda", None), id="cuda", marks=pytest.mark.gpu),
    ],
)


def integers(shape, dtype="int32", seed=0, low=-3, high=4):
    """Return an aligned array of whole numbers, which by default are exact in every type."""
    array = normal(shape, dtype)
    array[...] = np.random.default_rng(seed).integers(low, high, shape)
    return array


def check(target, function, expected, *arrays, shapes=None, rtol=0, **options):
    """Assert that `function` of the arrays' tiles gives an array, or a tuple of them.

    With `shapes`, the tiles have those, and so may overhang.
    """
    wanted = [np.atleast_1d(x) for x in (expected if isinstance(expected, tuple) else [expected])]
    tile_shapes = shapes or [x.shape for x in arrays]
    result_shapes = None if shapes else [x.shape for x in wanted]

    @tile.kernel
    def kernel(*tensors):
        results = function(*map(tile.load, tensors, tile_shapes))
        results = results if isinstance(results, tuple) else (results,)
        assert result_shapes in (None, [getattr(x, "shape", None) or (1,) for x in results])
        for tensor, result in zip(tensors[len(tile_shapes) :], results, strict=True):
            tile.store(tensor, result)

    found = [np.full(x.shape, 77).astype(x.dtype) for x in wanted]
    target.launch(kernel, *arrays, *found, **options)
    for ours, theirs in zip(found, wanted, strict=True):
        if ours.dtype.kind not in "biu":
            ours, theirs = ours.astype(float), theirs.astype(float)
        if rtol:
            np.testing.assert_allclose(ours, theirs, rtol, atol=rtol)
        else:
            np.testing.assert_array_equal(ours, theirs)
    return found
