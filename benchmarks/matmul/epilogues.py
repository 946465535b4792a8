"""What epilogues cost, and gain over `torch.compile`: `python -m benchmarks.matmul.epilogues`.

M and N are 4,096, in bfloat16. A rotation has tables of cosines and sines as large as the result.
"""

import functools
from concurrent.futures import ThreadPoolExecutor

import torch

import cute_py as cute
from benchmarks.matmul.turns import in_turns

SIDE = 4096


@cute.Pairwise
def swiglu(sums):
    return cute.math.silu(sums.even) * sums.odd


@cute.Pairwise
def rotate(x, cos, sin):
    return cute.Pair(x.even * cos - x.odd * sin, x.even * sin + x.odd * cos)


def torch_swiglu(a, b, *_):
    gate, up = (a @ b).unflatten(-1, (-1, 2)).unbind(-1)
    return torch.nn.functional.silu(gate) * up


def torch_rotate(a, b, _, cos, sin):
    even, odd = (a @ b).unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack((even * cos - odd * sin, even * sin + odd * cos), -1).flatten(-2)


def add(total, residual):
    return total + residual


def plain(a, b, *_):
    return cute.matmul(a, b)


CASES = {
    "Residual": (
        lambda a, b, residual, *_: cute.matmul(a, b, epilogue=add, epilogue_inputs=(residual,)),
        lambda a, b, residual, *_: a @ b + residual,
    ),
    "SwiGLU": (lambda a, b, *_: cute.matmul(a, b, epilogue=swiglu), torch_swiglu),
    "Rotation": (
        lambda a, b, _, *tables: cute.matmul(a, b, epilogue=rotate, epilogue_inputs=tables),
        torch_rotate,
    ),
}


def arguments(k):
    normal = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    tables = normal(SIDE, SIDE // 2), normal(SIDE, SIDE // 2)
    return normal(SIDE, k), normal(SIDE, k).T / k**0.5, normal(SIDE, SIDE), *tables


def main():
    deep, shallow = ([arguments(k) for _ in range(4)] for k in (SIDE, 1024))
    with ThreadPoolExecutor(1) as pool:  # Our kernels compile while Inductor's do.
        pool.submit(lambda: [f(*x[0]) for f, _ in CASES.values() for x in (deep, shallow)])
        compiled = {name: torch.compile(theirs) for name, (_, theirs) in CASES.items()}
        for function in compiled.values():
            function(*shallow[0])
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print(
        "| Epilogue | Time over the plain product's | Speed over torch.compile's |\n|---|---|---|"
    )
    for name, (ours, theirs) in CASES.items():
        exact = theirs(*(x.double() for x in shallow[0]))
        assert (ours(*shallow[0]) - exact).norm() < 0.003 * exact.norm(), name
        _, cost = in_turns(ours, plain, deep, seconds=2)
        _, gain = in_turns(compiled[name], ours, shallow, seconds=1)
        print(f"| {name} | {cost:.3f} | {gain:.2f} |", flush=True)


if __name__ == "__main__":
    main()
