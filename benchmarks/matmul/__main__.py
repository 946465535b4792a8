"""`cute.matmul` against torch and Triton: `python -m benchmarks.matmul [MxNxK ...]` on a GPU.

The type is bfloat16, with A row-major and B column-major, unless a row says otherwise.
"""

import functools
import statistics
import sys

import torch
from torch.nn.functional import gelu, linear

import cute_py as cute
from benchmarks.peers import triton_matmul

LARGE = [
    (4096, 4096, 4096),
    (8192, 8192, 8192),
    (4096, 14336, 4096),
    (4096, 4096, 14336),
    (8192, 6144, 4096),
]
OTHERS = [
    (1024, 1024, 1024),
    (2048, 2048, 2048),
    (16384, 1024, 1024),
    (512, 4096, 4096),
    (128, 8192, 8192),
    (16, 14336, 4096),
    (512, 512, 32768),
    (4000, 4008, 4040),
]


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda").to(dtype)


def operands(m, n, k, dtype=torch.bfloat16):
    return normal(m, k, dtype=dtype), normal(n, k, dtype=dtype).T, normal(m, n, dtype=dtype)


def cublas(a, b, c):
    return torch.matmul(a, b, out=c)


def error(rival, arguments, exact):
    """Return the relative error of the first rows of a result."""
    arguments[2].fill_(torch.nan)
    found = rival(*arguments)[: len(exact)].double()
    return float((found - exact).norm() / exact.norm())


def compare(rivals, arguments, finish=lambda product: product):
    """Return the times, and each rival's error. Ours must be as accurate as the first."""
    exact = finish(arguments[0][:512].double() @ arguments[1].double())
    errors = {name: error(rival, arguments, exact) for name, rival in rivals.items()}
    if not errors["cute"] <= 1.05 * errors["torch"]:
        sys.exit(f"cute.matmul is less accurate: {errors}")
    return cute.bench(rivals, *arguments, rounds=4, turn_seconds=0.04), errors


def shapes_table(shapes):
    print("| M, N, K | torch TFLOPS | cute | Triton | torch again |\n|---|---|---|---|---|")
    speeds = {}
    for shape in shapes:
        arguments = operands(*shape)
        triton = triton_matmul.best_for(*arguments)
        rivals = {"torch": cublas, "cute": cute.matmul, "Triton": triton}
        times, _ = compare(rivals, arguments)
        speeds[shape] = [times["torch"] / times[name] for name in ("cute", "Triton")]
        rate = 2e-12 * cute.size(shape) / times["torch"]
        ratios = " | ".join(f"{x:.3f}" for x in (*speeds[shape], times.control))
        print(f"| {', '.join(map(str, shape))} | {rate:.0f} | {ratios} |", flush=True)
    for name, group in (("the five large", LARGE), ("all", shapes)):
        if set(group) <= set(shapes):
            means = map(statistics.geometric_mean, zip(*map(speeds.get, group), strict=True))
            print(f"| Geometric mean of {name} | | {' | '.join(f'{x:.3f}' for x in means)} | |")


def mma_sync(a, b, c):
    with cute.target("sm_80"):
        return cute.matmul(a, b, c)


def variants():
    """Yield each other case's name, its two rivals, its arguments and what follows the product."""
    a, b, c = square = operands(4096, 4096, 4096)
    plain, same = (cublas, cute.matmul), lambda product: product
    yield "4096³, B row-major", plain, (a, b.T, c), same
    yield "4096³, A column-major", plain, (a.T, b, c), same
    yield "4096³, both", plain, (a.T, b.T, c), same
    yield "4096³, float16", plain, operands(4096, 4096, 4096, torch.float16), same
    yield "4097, 4095, 4099", plain, operands(4097, 4095, 4099), same
    yield "4096³, the `mma.sync` path", (cublas, mma_sync), square, same
    bias = normal(4096)
    for form in ("none", "tanh"):
        activate = functools.partial(gelu, approximate=form)
        epilogue = functools.partial(cute.math.gelu, approx=form == "tanh")
        fused = functools.partial(cute.matmul, bias=bias, epilogue=epilogue)
        eagers = {
            "a @ b + bias": lambda a, b, c, activate=activate: activate(a @ b + bias),
            "linear(a, b.T, bias)": lambda a, b, c, activate=activate: activate(
                linear(a, b.T, bias)
            ),
        }
        for text, eager in eagers.items():
            name = f"4096³, `gelu({text}, approximate={form!r})`"
            yield name, (eager, fused), square, lambda x, activate=activate: activate(x + bias)
    a, b, _ = operands(8192, 8192, 8192, torch.float8_e4m3fn)
    scale = torch.full((), 0.5, device="cuda")
    scaled = (
        lambda a, b, c: torch._scaled_mm(a, b, scale, scale, out_dtype=c.dtype, out=c),
        functools.partial(cute.matmul, scale_a=scale, scale_b=scale),
    )
    yield "8192³, float8, `_scaled_mm`", scaled, (a, b, normal(8192, 8192)), lambda x: x / 4


def variants_table():
    print("| Case | torch µs | cute | torch again | Errors: torch, cute |\n|---|---|---|---|---|")
    for name, (theirs, ours), arguments, finish in variants():
        times, errors = compare({"torch": theirs, "cute": ours}, arguments, finish)
        print(
            f"| {name} | {1e6 * times['torch']:.0f} | {times['torch'] / times['cute']:.3f} "
            f"| {times.control:.3f} | {errors['torch']:.2e}, {errors['cute']:.2e} |",
            flush=True,
        )


def main():
    shapes = [tuple(map(int, text.split("x"))) for text in sys.argv[1:]]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; speeds over torch's\n")
    # A cold card is faster for its first seconds, which would favour whoever goes first.
    cute.bench(cublas, *operands(*LARGE[0]), rounds=1, turn_seconds=0.5)
    shapes_table(shapes or LARGE + OTHERS)
    if not shapes:
        print()
        variants_table()


if __name__ == "__main__":
    main()
