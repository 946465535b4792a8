"""`gemm`: run a GEMM, and check it against float64."""

from __future__ import annotations

import argparse
import contextlib
import time

import ml_dtypes
import numpy as np

import cute_py as cute
from cute_py.emit import nvrtc
from cute_py.hardware import FEATURES, has_feature
from cute_py.runtime import arch_of, driver
from cute_py.runtime.driver import SIMULATE, check_compiler

_GPU_SIZE = 4096
_SIMULATED_SIZE = 256
_CHECKED_ROWS = 256  # float64 on the CPU is slow, so a large product is checked on a sample
_TIMED_SECONDS = 0.5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument(
        "size",
        nargs="*",
        type=_extents,
        help=f"M N K, MxNxK or one for all (default: {_GPU_SIZE}, simulated {_SIMULATED_SIZE})",
    )
    parser.add_argument("--dtype", default="bfloat16", help="bfloat16 (default) or float16")
    parser.add_argument("--arch", help="such as sm_80 (default: the GPU's, simulated sm_90a)")
    parser.add_argument("--simulate", action="store_true", help="even if there is a GPU")


def run(options: argparse.Namespace) -> int:
    """Run and check the GEMM, and return 1 if it is wrong."""
    options.size = [extent for group in options.size for extent in group]
    if len(options.size) not in (0, 1, 3):
        raise cute.CuteError("give one size, or three")
    try:
        with cute.target(options.arch) if options.arch else contextlib.nullcontext():
            return _gemm(options)
    except cute.CuteError as error:
        raise cute.CuteError(error.problem) from None  # its advice is for programs


def _extents(text: str) -> list[int]:
    parts = text.lower().replace("×", " ").replace("x", " ").replace(",", " ").split()
    if not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not made of positive whole numbers")
    return [int(part) for part in parts]


def _gemm(options: argparse.Namespace) -> int:
    obstacle = "" if options.simulate else _gpu_obstacle()
    on_gpu = not (options.simulate or obstacle)
    sizes = options.size or [_GPU_SIZE if on_gpu else _SIMULATED_SIZE]
    m, n, k = sizes * 3 if len(sizes) == 1 else sizes
    dtype = cute.as_dtype(options.dtype)
    if dtype not in (cute.float16, cute.bfloat16):
        raise cute.LaunchError(f"this command takes float16 or bfloat16, not {dtype}")
    random = np.random.default_rng(0)
    a, b = (random.standard_normal((rows, k), np.float32).astype(dtype.numpy) for rows in (m, n))
    print(f"C = A @ B.T in {dtype}, with M = {m}, N = {n}, K = {k}")
    if obstacle:
        print(f"Not run on a GPU: {obstacle}")
    c = _on_gpu(a, b) if on_gpu else _in_simulator(a, b)

    rows = np.unique(np.linspace(0, m - 1, _CHECKED_ROWS).astype(int))
    exact = a[rows].astype(np.float64) @ b.astype(np.float64).T
    error = np.abs(c[rows].astype(np.float64) - exact).max() / np.abs(exact).max()
    correct = bool(error <= float(ml_dtypes.finfo(dtype.numpy).eps))
    print(
        f"{'Correct' if correct else 'WRONG'}: on {len(rows)} of {m} rows, the largest error "
        f"against float64 is {error:.1e} of the largest element"
    )
    return 0 if correct else 1


def _gpu_obstacle() -> str:
    """Return why the first GPU cannot run the product, or "" if it can."""
    try:
        gpu = driver.gpu(0)
        if not has_feature(gpu.arch, "cp_async"):
            return f"matmul needs {FEATURES['cp_async']}, but the {gpu.name} is an {gpu.arch}"
        nvrtc.check_target(arch_of(gpu))
        check_compiler(gpu.driver_version)
    except cute.CuteError as error:
        return f"{error.problem}\n{error.advice.removesuffix(SIMULATE)}".rstrip()
    return ""


def _on_gpu(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    gpu = driver.gpu(0)
    left, right = map(cute.to_device, (a, b.T))
    c = cute.matmul(left, right)

    def seconds_per_call(repeats: int) -> float:
        return driver.time_on_gpu(gpu, lambda: cute.matmul(left, right, out=c), repeats)

    repeats = max(1, round(_TIMED_SECONDS / seconds_per_call(3)))
    seconds_per_call(repeats)  # until the clock has settled
    teraflops = 2e-12 * a.size * len(b) / seconds_per_call(repeats)
    print(f"Ran on the {gpu.name} as {cute.target_of(left).arch}: {teraflops:.1f} TFLOPS")
    return cute.to_host(c).numpy()


def _in_simulator(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    start = time.perf_counter()
    c: np.ndarray = cute.matmul(a, b.T)
    arch = cute.target_of(a).arch
    print(f"Ran in the simulator, on the CPU, as {arch}: {time.perf_counter() - start:.2f} s")
    try:
        nvrtc.check_target(arch)
    except cute.CuteError as error:
        print(f"Not compiled: {error.problem}\n{error.advice}")
        return c
    kernel = cute.compile(cute.matmul, a, b.T).kernels[-1]
    print(
        f"Compiled for {arch} with NVRTC {'.'.join(map(str, nvrtc.nvrtc_version()))}: "
        f"{kernel.registers} registers, {kernel.spill_bytes} bytes spilled, "
        f"{kernel.shared_bytes} bytes of shared memory"
    )
    return c
