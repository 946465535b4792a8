"""`info`: what is installed, and what to install."""

import argparse
import functools
import importlib.metadata
import os
import platform
import sys
from collections.abc import Callable

from cute_py import versions
from cute_py.errors import CuteError

_REQUIRED = ("numpy", "sympy", "ml_dtypes", "tqdm")
_OPTIONAL = {
    "torch": ("PyTorch operators", "torch"),
    "hypothesis": ("cute.testing", "'cute-py[testing]'"),
    "resvg-py": ("saving pictures as PNG", "'cute-py[png]'"),
    "ipywidgets": ("cute.viz.explore", "'cute-py[widgets]'"),
}
"""For each distribution, what needs it and what to install."""
_LABEL_WIDTH = 13


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments, of which there are none."""


def run(options: argparse.Namespace) -> int:
    """Print the report. A part that cannot be found out says why."""
    probes: dict[str, Callable[[], str]] = {
        "cute-py": lambda: f"{own_version()} in {os.path.dirname(os.path.dirname(__file__))}",
        "Python": lambda: f"{platform.python_version()} at {sys.executable}",
        "System": platform.platform,
        **{name: functools.partial(_package, name, "cute-py", name) for name in _REQUIRED},
        "GPU": _gpus,
        "Driver": _driver,
        "NVRTC": _nvrtc,
        "nvdisasm": _nvdisasm,
        "Cache": _cache,
        **{name: functools.partial(_package, name, *use) for name, use in _OPTIONAL.items()},
    }
    for label, probe in probes.items():
        try:
            found = probe()
        except CuteError as error:
            state = "too old" if isinstance(error, versions.VersionError) else "missing"
            found = f"{state}: {error.problem}\n{error.advice}".rstrip()
        except Exception as error:  # This report is most needed where the installation is broken.
            found = f"unknown: {type(error).__name__}: {error}"
        print(label.ljust(_LABEL_WIDTH) + found.replace("\n", "\n" + " " * _LABEL_WIDTH))
    return 0


def own_version() -> str:
    """Return the version of cute-py, which a bare checkout does not have."""
    return _version("cute-py") or "(not installed)"


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _package(name: str, user: str, install: str) -> str:
    if (version := _version(name)) is None:
        return f"missing: for {user}, run `pip install {install}`"
    if bound := versions.missed_bound(name, version):
        return f"too old: {version}; for {user}, run `pip install '{name}>={bound}'`"
    return version


# Each probe imports what it asks, so that a broken dependency spoils one line only.


def _gpus() -> str:
    from cute_py.runtime import driver

    gpus = map(driver.gpu, range(driver.gpu_count()))
    lines = [f"cuda:{g.index}, {g.name}, {g.arch}, {g.sm_count} multiprocessors" for g in gpus]
    return "\n".join(lines) or "none, so kernels run in the simulator"


def _driver() -> str:
    from cute_py.runtime.driver import call, check_compiler

    try:
        version = call("cuDriverGetVersion")
    except CuteError as error:
        if isinstance(error.__cause__, RuntimeError | OSError):  # the library did not load
            return "missing: to use a GPU, install NVIDIA's driver, version 525 or later"
        raise
    try:
        check_compiler(version)
    except CuteError as error:
        return f"too old: {error.problem}\n{error.advice}"
    return f"supports CUDA {version // 1000}.{version % 1000 // 10}"


def _nvrtc() -> str:
    from cute_py.emit import nvrtc

    major, minor = nvrtc.nvrtc_version()
    try:
        nvrtc.check_version()
    except CuteError as error:
        return f"too old: {error.problem}\n{error.advice}"
    return f"{major}.{minor}, through cuda-bindings {_version('cuda-bindings')}"


def _nvdisasm() -> str:
    from cute_py.emit import nvdisasm

    return nvdisasm.find_nvdisasm()


def _cache() -> str:
    from cute_py.emit import cache

    folder = cache.directory()
    if folder is None:
        return "off: CUTE_PY_NO_CACHE is set, or there is no home directory"
    if refusal := cache.refusal(folder):
        return f"off: {refusal}"
    sizes = [size for _, size, _ in cache.listing(folder)]
    return (
        f"{folder}: {len(sizes)} {'entry' if len(sizes) == 1 else 'entries'}, "
        f"{sum(sizes) / 2**20:.1f} of {cache.MAX_BYTES // 2**20} MiB"
    )
