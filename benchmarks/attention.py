"""`cute.ops.attention` against torch's cuDNN backend: `python -m benchmarks.attention` on a GPU.

The type is bfloat16, with a batch of 4 and 16 heads. A causal case counts half the operations.
"""

import functools
import itertools
import statistics
import sys

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import cute_py as cute

BATCH, HEADS = 4, 16
CASES = list(itertools.product((2048, 8192), (64, 128), (False, True)))


def cudnn(q, k, v, causal):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return scaled_dot_product_attention(q, k, v, is_causal=causal)


def check(rivals, arguments, causal):
    """Return each rival's relative error on the last head. Ours must be about as accurate."""
    exact = scaled_dot_product_attention(*(x[-1, -1].double() for x in arguments), is_causal=causal)
    results = {name: rival(*arguments) for name, rival in rivals.items()}
    errors = {name: float((x[-1, -1] - exact).norm() / exact.norm()) for name, x in results.items()}
    if not errors["cute"] <= 1.1 * errors["cuDNN"]:
        sys.exit(f"cute.ops.attention is less accurate: {errors}")
    torch.testing.assert_close(results["cute"], results["cuDNN"], rtol=0.02, atol=0.02)
    return errors


def main():
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; speeds over cuDNN's\n")
    print("| Sequence | Dim | Causal | cuDNN TFLOPS | cute | cuDNN again | Errors: cuDNN, cute |")
    print("|---|---|---|---|---|---|---|")
    speeds = []
    for length, dim, causal in CASES:
        shape = BATCH, HEADS, length, dim
        arguments = [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for _ in range(3)]
        rivals = {
            "cuDNN": functools.partial(cudnn, causal=causal),
            "cute": functools.partial(cute.ops.attention, causal=causal),
        }
        errors = check(rivals, arguments, causal)
        times = cute.bench(rivals, *arguments, rounds=1)
        speeds.append(times["cuDNN"] / times["cute"])
        rate = (2e-12 if causal else 4e-12) * cute.size(shape) * length / times["cuDNN"]
        print(
            f"| {length} | {dim} | {'Yes' if causal else 'No'} | {rate:.0f} | {speeds[-1]:.3f} "
            f"| {times.control:.3f} | {errors['cuDNN']:.2e}, {errors['cute']:.2e} |",
            flush=True,
        )
    print(f"| Geometric mean | | | | {statistics.geometric_mean(speeds):.3f} | | |")
    print(f"| Least | | | | {min(speeds):.3f} | | |", flush=True)


if __name__ == "__main__":
    main()
