"""The array libraries. A test that asks for one is skipped without it."""

import os
import sys

import pytest

from tests.runtime.fake_cupy import module as imaginary_cupy


@pytest.fixture
def torch(request):
    torch = pytest.importorskip("torch")
    if request.node.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs torch with CUDA")
    return torch


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def fake_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", imaginary_cupy())


@pytest.fixture
def jax(request):
    """JAX, making its arrays on the GPU in a GPU test and else on the CPU."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Test processes share the GPU.
    jax = pytest.importorskip("jax")
    try:
        device = jax.devices("gpu" if request.node.get_closest_marker("gpu") else "cpu")[0]
    except RuntimeError:
        pytest.skip("needs JAX with CUDA")
    with jax.default_device(device):
        yield jax


@pytest.fixture
def clocked():
    """A fake driver whose clock the test controls."""
    from tests.runtime.clocked_driver import ClockedDriver
    from tests.runtime.fake_driver import installed

    with installed(ClockedDriver()) as fake:
        yield fake
