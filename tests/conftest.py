"""What all tests share: skips for missing hardware and tools, and a throwaway disk cache."""

import tempfile

import pytest


def pytest_configure(config):
    # Through the environment, so that doctests and child processes use it too.
    folder = tempfile.TemporaryDirectory(prefix="cute_py_cache_")
    environment = pytest.MonkeyPatch()
    environment.setenv("CUTE_PY_CACHE_DIR", folder.name)
    environment.delenv("CUTE_PY_NO_CACHE", raising=False)
    config.add_cleanup(folder.cleanup)
    config.add_cleanup(environment.undo)


def pytest_collection_modifyitems(items):
    need_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if not need_gpu:
        return
    from cute_py.runtime.driver import gpu_count

    if gpu_count() == 0:
        for item in need_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(scope="session")
def nvrtc():
    """The module `cute_py.emit.toolchain.nvrtc`; skips the test if NVRTC is not installed."""
    import cute_py.emit.toolchain.nvrtc as module

    if not module.is_available():
        pytest.skip("needs NVRTC")
    return module


@pytest.fixture
def fake_driver():
    """Two imaginary H100s in place of the CUDA driver, which record what is asked of them."""
    from tests.runtime.fake_driver import FakeDriver, installed

    with installed(FakeDriver()) as fake:
        yield fake
