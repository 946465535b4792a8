"""Each kind of GEMM kernel as a function like `matmul`, with tiles small enough to simulate."""

import cute_py as cute
from cute_py.ops.gemm import ampere, hopper, small
from cute_py.ops.gemm.hopper import HopperConfig
from cute_py.pipeline import WarpTiling
from tests.ops.gemm.products import tiled

ONE = {"warpgroups": (1, 1)}

HOPPER = {
    "cooperative": HopperConfig(128, 96),
    "wide": HopperConfig(64, 192, **ONE),
    "tall": HopperConfig(256, 96, defers_stores=False),
    "tall, swapped": HopperConfig(256, 80, swaps=True),
    "one tile": HopperConfig(128, 160, cluster=2, persistent=False),
    "one tile, swapped": HopperConfig(64, 24, 16, **ONE, swaps=True, persistent=False, stages=3),
    "side by side": HopperConfig(64, 64, warpgroups=(1, 2)),
    "swapped": HopperConfig(128, 72, swaps=True, prefetched=2),
    "swapped, narrow": HopperConfig(64, 8, **ONE, swaps=True),
    "three consumers": HopperConfig(192, 24, warpgroups=(3, 1), swaps=True),
    "ping-pong": HopperConfig(64, 32, ping_pong=True, stages=3),
    "ping-pong, swapped": HopperConfig(128, 24, ping_pong=True, swaps=True, cluster=(1, 2)),
    "multicast": HopperConfig(64, 48, **ONE, cluster=(2, 2), prefetched=1, stages=2),
    "cluster split": HopperConfig(128, 32, cluster=(1, 1, 2)),
    "cluster split, swapped": HopperConfig(64, 24, **ONE, cluster=(1, 1, 3), swaps=True),
    "multicast and split": HopperConfig(64, 40, **ONE, cluster=(2, 1, 2), swaps=True),
    "split in memory": HopperConfig(64, 24, **ONE, splits=2, swaps=True),
}


def on(arch, function):
    def call(*args, **kwargs):
        with cute.target(arch):
            return function(*args, **kwargs)

    return call


KERNELS = {
    **{name: on("sm_90a", tiled(hopper.gemm, config)) for name, config in HOPPER.items()},
    "multistage": on("sm_80", tiled(ampere.gemm, WarpTiling(64, 64, 16, stages=2))),
    "sliced": on("sm_80", tiled(ampere.gemm, WarpTiling(32, 48, 32, (2, 1, 2)))),
    "small": on("sm_80", tiled(small.gemm, (32, 16, 16))),
    "matmul": on("sm_90a", cute.matmul),
    "matmul, sm_80": on("sm_80", cute.matmul),
    "Gemm": on("sm_90a", cute.Gemm(cute.CtaTile(256, [4, 2, 1]), 64, 96, 32)),
}
