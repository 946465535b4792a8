"""Two levels in one kernel: tiles multiply, and threads pack the results' signs into words."""

import numpy as np

import cute_py as cute
from cute_py import tile

TILE = 64


@tile.kernel
def sign_hash_kernel(x, planes, hashes):
    block = cute.block_idx().x
    rows = tile.tiles(x, (TILE, 32), (block, None))
    columns = tile.tiles(planes, (32, 32), (None, 0))
    acc = tile.zeros((TILE, 32))
    for _, left, right in tile.pipeline(rows, columns):
        acc += left @ right

    # Give each warp whole rows, a column to a lane. Its vote on a row is then that row's hash.
    by_rows = cute.make_layout_tv(cute.Layout((4, 32), cute.RowMajor), cute.Layout((1, 1)))
    signs = (acc > 0).to_layout(by_rows)
    block_hashes = cute.local_tile(hashes, TILE, block)
    for sign, row in zip(signs.tensor, signs.layout.coordinates(0), strict=True):
        word = cute.warp_ballot(sign)
        if cute.lane_idx() == 0:
            block_hashes[row] = word


@cute.jit
def sign_hash(x, planes):
    """Return, for each row of `x`, a bit for the side of each of 32 planes on which it lies."""
    if planes.shape != (x.shape[1], 32):
        raise cute.LaunchError(f"{x.shape} and {planes.shape} do not multiply into 32 columns")
    hashes = cute.empty(x.shape[0], cute.uint32, like=x)
    sign_hash_kernel.launch(x, planes, hashes, grid=cute.ceil_div(x.shape[0], TILE))
    return hashes


def main(place=cute.to_host):  # or cute.to_device, to run on a GPU
    random = np.random.default_rng(0)
    x, planes = (random.integers(-4, 5, size).astype(np.float16) for size in ((99, 200), (200, 32)))
    hashes = cute.to_host(sign_hash(place(x), place(planes))).numpy()
    np.testing.assert_array_equal(hashes, (x.astype(int) @ planes > 0) @ (1 << np.arange(32)))
    print("99 hashes match NumPy")


if __name__ == "__main__":
    main()
