"""Whether a change alters the SASS of the shipped kernels: `python -m benchmarks.sass`.

`save FOLDER` before the change, and `compare FOLDER` after it. Equal SASS means equal speed, so
only the cases that differ need a GPU. This needs NVRTC and nvdisasm.
"""

import argparse
import concurrent.futures
import functools
import importlib
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import cute_py as cute
from cute_py.ops import norm_gradient, softmax_gradient

Case = tuple[str, Callable[..., object], tuple[object, ...], dict[str, object]]
INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;")
SYMBOL = re.compile(r"`\(.*?\)")


def rows(*shape: int, dtype: str = "bf16") -> cute.Tensor:
    return cute.Tensor(shape, dtype, dynamic=True)


def columns(*shape: int, dtype: str = "bf16") -> cute.Tensor:
    return cute.Tensor(shape, dtype, cute.ColMajor, dynamic=True)


def channels_last(*shape: int) -> cute.Tensor:
    order = (len(shape), 0, *range(len(shape) - 2, 0, -1))
    return cute.Tensor(shape, "f16", cute.make_ordered_layout(shape, order), dynamic=True)


def relu(x: object) -> object:
    return cute.math.maximum(x, 0)


def products() -> Iterator[Case]:
    sizes = [(4096, 4096, 4096), (2048, 2048, 2048), (1024, 1024, 1024), (16, 4096, 14336)]
    for m, n, k in [*sizes, (256, 256, 32768), (3000, 1000, 520), (1001, 1003, 1005)]:
        yield f"matmul_{m}_{n}_{k}", cute.matmul, (rows(m, k), columns(k, n)), {}
    square = (2048, 2048)
    for dtype in ("f32", "f64", "i8", "e4m3"):
        operands = rows(*square, dtype=dtype), columns(*square, dtype=dtype)
        yield f"matmul_{dtype}", cute.matmul, operands, {}
    wide = rows(*square, dtype="f32"), columns(*square, dtype="f32")
    yield "matmul_tf32", cute.matmul, wide, {"tf32": True}
    yield "matmul_transposed", cute.matmul, (columns(*square), rows(*square)), {}
    yield "matmul_batched", cute.matmul, (rows(32, 512, 256), rows(32, 256, 512)), {}
    fused = {"bias": rows(8192), "epilogue": relu}
    yield "matmul_fused", cute.matmul, (rows(4096, 1024), columns(1024, 8192)), fused
    for channels, stride in ((256, 1), (64, 2), (3, 2)):
        operands = channels_last(32, channels, 56, 56), channels_last(128, channels, 3, 3)
        yield f"conv2d_{channels}", cute.ops.conv2d, operands, {"stride": stride, "padding": 1}
    operands = channels_last(4, 64, 16, 28, 28), channels_last(64, 64, 3, 3, 3)
    yield "conv3d", cute.ops.conv3d, operands, {"padding": 1}


def attentions() -> Iterator[Case]:
    for length, dim in ((4096, 64), (4096, 128), (1000, 128), (2048, 256)):
        for causal in (False, True):
            operands = (rows(4, 16, length, dim),) * 3
            yield f"attention_{length}_{dim}_{causal}", cute.ops.attention, (*operands, causal), {}


def memory_bound() -> Iterator[Case]:
    for width in (128, 1000, 4096, 32768, 50257, 1 << 20):
        x, weight = rows(4096 if width < 1 << 20 else 16, width), rows(width)
        yield f"softmax_{width}", cute.ops.softmax, (x,), {}
        yield f"layer_norm_{width}", cute.ops.layer_norm, (x, weight, weight), {}
        yield f"rms_norm_{width}", cute.ops.rms_norm, (x, weight), {}
    x, weight = rows(4096, 4096), rows(4096)
    yield "softmax_columns", cute.ops.softmax, (x, 0), {}
    yield "softmax_gradient", softmax_gradient, (x, x, -1, x), {}
    sums = rows(2, 4096, dtype="f32")
    yield "norm_gradient", norm_gradient, (x, x, weight, 1e-5, True, x, sums), {}
    yield "gelu", cute.ops.gelu, (x,), {}
    yield "transpose", cute.ops.transpose, (x,), {}
    yield "transpose_unaligned", cute.ops.transpose, (rows(4097, 4099),), {}


def sparse_products() -> Iterator[Case]:
    """A sparse matrix is made from real values, so these are small."""
    values = np.tile(np.array([1, 0, 1, 0], np.float16), (256, 64))
    for kind in ("2:4", "CSR"):
        matrix = cute.SparseTensor.from_dense(values, kind)
        for n in (64, 32768):
            product = functools.partial(spmm_of, matrix)
            yield f"spmm_{kind.replace(':', '_')}_{n}", product, (rows(256, n, dtype="f16"),), {}


def spmm_of(matrix: cute.SparseTensor, b: cute.Tensor) -> object:
    return cute.spmm(matrix, b)


def examples() -> Iterator[Case]:
    for name in ("gemm_hopper", "gemm_sm80", "tile_gemm"):
        function = importlib.import_module(f"examples.{name}").gemm
        yield name, function, (rows(4096, 4096, dtype="f16"),) * 3, {}


@functools.cache
def cases() -> dict[str, tuple[str, Case]]:
    found = {}
    for group in (products, attentions, sparse_products, examples, memory_bound):
        for case in group():
            found[f"sm_90a/{case[0]}"] = "sm_90a", case
            if group is not memory_bound and case[0] != "gemm_hopper":
                found[f"sm_80/{case[0]}"] = "sm_80", case
    return found


def machine_code(name: str) -> str:
    """Return a case's instructions, without the names that a refactoring may change."""
    arch, (_, function, args, kwargs) = cases()[name]
    lines = []
    for kernel in cute.compile(function, *args, arch=arch, **kwargs).kernels:
        lines.append(f"// {kernel.registers} registers, {kernel.shared_bytes} shared bytes")
        lines += [SYMBOL.sub("", text) for text in INSTRUCTION.findall(kernel.asm["sass"])]
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("save", "compare"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    options = parser.parse_args()
    names = [name for name in cases() if re.search(options.only, name)]
    changed = 0
    with concurrent.futures.ProcessPoolExecutor() as pool:
        for name, text in zip(names, pool.map(machine_code, names), strict=True):
            path = options.folder / f"{name}.sass"
            if options.action == "compare" and text == path.read_text():
                continue
            if options.action == "compare":
                changed += 1
                path = path.with_suffix(".new")
                print(f"{name} differs: see {path}", flush=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
    print(f"{len(names)} cases, {changed} changed")
    sys.exit(changed > 0)


if __name__ == "__main__":
    main()
