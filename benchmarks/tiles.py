"""The tile-level examples against their peers: `python -m benchmarks.tiles` on a GPU."""

import torch
import triton
import triton.language as tl

import cute_py as cute
from examples import tile_gemm, tile_softmax

ELEMENTS = 1 << 27  # 256 MiB of bfloat16


@triton.jit
def triton_kernel(x, y, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    places = tl.program_id(0) * width + columns
    v = tl.load(x + places, mask=columns < width, other=-float("inf")).to(tl.float32)
    e = tl.exp(v - tl.max(v))
    tl.store(y + places, e / tl.sum(e), mask=columns < width)


def triton_softmax(warps):
    def softmax(x, y):
        rows, width = x.shape
        triton_kernel[(rows,)](x, y, width, triton.next_power_of_2(width), num_warps=warps)

    return softmax


def normal(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def show(case, peer, times, name):
    speed = times[name] / times["tile"]
    print(f"| {case} | {peer} | {1e6 * times[name]:.0f} | {speed:.3f} | {times.control:.3f} |")


def gemm():
    a, b, c = normal(4096, 4096), normal(4096, 4096).T, normal(4096, 4096)
    tile_gemm.gemm(a, b, c)
    torch.testing.assert_close(c, (a.double() @ b.double()).bfloat16(), atol=0.01, rtol=0.01)
    rivals = {"torch": lambda a, b, c: torch.matmul(a, b, out=c), "tile": tile_gemm.gemm}
    show(
        "GEMM, 4096³",
        "`torch.matmul`",
        cute.bench(rivals, a, b, c, rounds=2),
        "torch",
    )


def softmax(width):
    x, y = normal(ELEMENTS // width, width), normal(ELEMENTS // width, width)
    peers = {
        f"Triton, {n} warps": triton_softmax(n) for n in (width // 1024 << i for i in range(3))
    }
    rivals = {"tile": tile_softmax.softmax, **peers}
    for rival in rivals.values():
        rival(x, y.zero_())
        torch.testing.assert_close(y[-9:], x[-9:].double().softmax(1).bfloat16())
    times = cute.bench(rivals, x, y, turn_seconds=0.04, rounds=5)
    best = min(peers, key=times.__getitem__)
    show(f"Softmax, {width:,} columns", best, times, best)


def main():
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}\n"
    )
    print("| Case | Peer | Its µs | Speed over it | Control |\n|---|---|---|---|---|")
    gemm()
    softmax(1024)
    softmax(8192)


if __name__ == "__main__":
    main()
