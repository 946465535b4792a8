"""A GEMM for each expert, over its own rows. Only the device knows where those start and end."""

import numpy as np

import cute_py as cute
from cute_py import tile

M, N, K = 64, 64, 32


@tile.kernel
def grouped_kernel(x, weights, offsets, y):
    n, expert = cute.block_idx()[:2]
    first, end = offsets[expert], offsets[expert + 1]
    tokens, results = x[first:end], y[first:end]  # whose tiles are masked at `end`
    columns = tile.tiles(weights, (K, N), (expert, None, n))
    for m in cute.range(cute.ceil_div(tokens.shape[0], M)):
        acc = tile.zeros((M, N))
        for _, left, right in tile.pipeline(tile.tiles(tokens, (M, K), (m, None)), columns):
            acc += left @ right
        tile.store(results, acc, (m, n))


@cute.jit
def grouped_gemm(x, weights, offsets):
    """Multiply the rows `offsets[e] : offsets[e + 1]` of `x` by `weights[e]`, for each e."""
    experts, depth, width = weights.shape
    if x.shape[1] != depth or cute.size(offsets) != experts + 1:
        raise cute.LaunchError(f"{x.shape} and {offsets.shape} do not suit {weights.shape}")
    y = cute.empty((x.shape[0], width), like=x)
    grouped_kernel.launch(x, weights, offsets, y, grid=(cute.ceil_div(width, N), experts))
    return y


def main(place=cute.to_host):  # or cute.to_device, to run on a GPU
    random = np.random.default_rng(0)
    counts = [70, 0, 1, 33]
    x, weights = (random.integers(-3, 4, s).astype(np.float16) for s in ((104, 136), (4, 136, 72)))
    offsets = np.cumsum([0, *counts], dtype=np.int32)
    y = cute.to_host(grouped_gemm(place(x), place(weights), place(offsets))).numpy()
    expected = np.einsum("mk,mkn->mn", x.astype(float), weights.repeat(counts, axis=0))
    np.testing.assert_array_equal(y, expected)
    print(f"experts with {counts} rows match NumPy")


if __name__ == "__main__":
    main()
