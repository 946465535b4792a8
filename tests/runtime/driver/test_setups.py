"""GPUs, drivers and compilers of different ages, as a fake driver presents them."""

import numpy as np
import pytest

import cute_py as cute
from cute_py.cli import main
from cute_py.runtime import driver
from tests.runtime.test_launches import import_afresh


@pytest.fixture
def kernels(nvrtc, fake_driver):
    return import_afresh("tests.runtime.kernels")


def install_gpu(fake_driver, number):
    major, minor = divmod(number, 10)
    fake_driver.attributes.update(COMPUTE_CAPABILITY_MAJOR=major, COMPUTE_CAPABILITY_MINOR=minor)


def ones():
    return cute.to_device(np.ones((8, 8), np.float16))


@pytest.mark.parametrize(("gpu", "arch"), [(91, "sm_90"), (82, "sm_80"), (109, "sm_103")])
def test_a_gpu_of_a_minor_version_that_nvrtc_lacks(fake_driver, kernels, gpu, arch):
    install_gpu(fake_driver, gpu)
    x = ones()
    assert cute.target_of(x).arch == cute.compile(kernels.doubled, x).arch == arch
    kernels.doubled(x)
    with cute.target(f"sm_{gpu}"):
        kernels.doubled(x)
    import_afresh("cute_py.ops.gemm.dispatch").matmul(x, x)
    assert len(fake_driver.launches) >= 3


def test_a_later_minor_version_runs_its_familys_kernels_only(fake_driver, kernels):
    install_gpu(fake_driver, 109)
    with cute.target("sm_100f"):
        kernels.doubled(ones())
    with cute.target("sm_103a"), pytest.raises(cute.LaunchError, match=r"sm_103a cannot.*sm_109"):
        kernels.doubled(ones())
    assert len(fake_driver.launches) == 1


@pytest.mark.parametrize(
    ("gpu", "message"),
    [(70, "need sm_75 or later, but .* is an sm_70"), (200, r"(?s)'sm_200'.*install -U")],
)
def test_a_gpu_without_a_compiler_names_what_it_needs(fake_driver, kernels, gpu, message):
    install_gpu(fake_driver, gpu)
    x = ones()
    assert cute.to_host(x).numpy().sum() == 64
    with pytest.raises(cute.CuteError, match=message):
        kernels.doubled(x)


@pytest.mark.parametrize(
    ("setup", "reason"),
    [
        ("T4", "needs sm_80 or later, but the Fake H100 is an sm_75"),
        ("V100", "is an sm_70"),
        ("new GPU", "does not know the architecture 'sm_200'"),
        ("old driver", "which supports CUDA 11.8"),
        ("old NVRTC", "NVRTC 12.9 or later, but this is 12.6"),
        ("no GPU", "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_the_demo_says_why_it_simulates(fake_driver, nvrtc, monkeypatch, capsys, setup, reason):
    install_gpu(fake_driver, {"T4": 75, "V100": 70, "new GPU": 200}.get(setup, 90))
    if setup == "old driver":
        fake_driver.version = 11080
    elif setup == "old NVRTC":
        monkeypatch.setattr(nvrtc, "nvrtc_version", lambda: (12, 6))
    elif setup == "no GPU":
        fake_driver.fail("cuInit", "CUDA_ERROR_NO_DEVICE")
    assert main(["gemm", "16"]) == 0
    why, found, rest = capsys.readouterr().out.partition("Ran in the simulator")
    assert reason in why and found and "Correct" in rest
    assert not fake_driver.launches and driver.gpu_count() == 2 * (setup != "no GPU")
