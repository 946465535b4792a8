"""`conv2d` and `conv3d` against cuDNN: `python -m benchmarks.convolution` on a GPU.

The layers are those with 3×3 filters in ResNet-50, and 3×3×3 in a 3-D ResNet-18 on clips of
16×112×112. All are channels-last bfloat16 with a padding of 1, and torch searches for its fastest.
"""

import functools
import math
import statistics
import sys
from typing import NamedTuple

import torch

import cute_py as cute


class Layer(NamedTuple):
    batch: int
    channels: int
    filters: int
    extents: tuple
    stride: int = 1

    def __str__(self):
        extents = "×".join(map(str, self.extents))
        return f"{self.batch}×{extents}, {self.channels}→{self.filters}, stride {self.stride}"

    def operands(self):
        x = torch.randn(self.batch, *self.extents, self.channels, device="cuda")
        weight = torch.randn(self.filters, *[3] * len(self.extents), self.channels, device="cuda")
        return x.bfloat16().movedim(-1, 1), weight.bfloat16().movedim(-1, 1)

    def function(self, library):
        convolve = getattr(library, f"conv{len(self.extents)}d")
        return functools.partial(convolve, stride=self.stride, padding=1)

    @property
    def operations(self):
        pixels = self.batch * math.prod(-(-extent // self.stride) for extent in self.extents)
        return 2 * pixels * self.filters * self.channels * 3 ** len(self.extents)


LAYERS = [
    Layer(128, 64, 64, (56, 56)),
    Layer(128, 128, 128, (56, 56), 2),
    Layer(128, 128, 128, (28, 28)),
    Layer(128, 256, 256, (28, 28), 2),
    Layer(128, 256, 256, (14, 14)),
    Layer(128, 512, 512, (14, 14), 2),
    Layer(128, 512, 512, (7, 7)),
    Layer(16, 64, 64, (16, 56, 56)),
    Layer(16, 64, 128, (16, 56, 56), 2),
    Layer(16, 128, 128, (8, 28, 28)),
    Layer(16, 128, 256, (8, 28, 28), 2),
    Layer(16, 256, 256, (4, 14, 14)),
    Layer(16, 256, 512, (4, 14, 14), 2),
    Layer(16, 512, 512, (2, 7, 7)),
]


def check(layer, rivals, x, weight):
    """Exit unless ours is as accurate as torch's on the two end images, and near it on all."""
    ends, results = [0, -1], {name: rival(x, weight).float() for name, rival in rivals.items()}
    exact = rivals["torch"](x[ends].double(), weight.double())
    errors = {name: float((y[ends] - exact).norm() / exact.norm()) for name, y in results.items()}
    apart = float((results["cute"] - results["torch"]).abs().max() / exact.abs().max())
    if not (errors["cute"] <= 1.05 * errors["torch"] and apart < 0.03):
        sys.exit(f"{layer}: the errors are {errors}, and the results are {apart} apart")


def main():
    torch.backends.cudnn.benchmark = True
    versions = f"torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    print(f"{torch.cuda.get_device_name()}, {versions}; speeds over cuDNN's\n")
    print("| Layer | cuDNN µs | cuDNN TFLOPS | cute | cuDNN again |\n|---|---|---|---|---|")
    speeds = []
    for layer in LAYERS:
        rivals = {"torch": layer.function(torch.nn.functional), "cute": layer.function(cute.ops)}
        operands = layer.operands()
        check(layer, rivals, *operands)
        times = cute.bench(rivals, *operands, rounds=4, turn_seconds=0.04)
        speeds.append(times["torch"] / times["cute"])
        print(
            f"| {layer} | {1e6 * times['torch']:.0f} "
            f"| {1e-12 * layer.operations / times['torch']:.0f} "
            f"| {speeds[-1]:.3f} | {times.control:.3f} |",
            flush=True,
        )
    print(f"| Geometric mean | | | {statistics.geometric_mean(speeds):.3f} | |")
    print(f"| Least | | | {min(speeds):.3f} | |")


if __name__ == "__main__":
    main()
