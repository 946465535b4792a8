"""Add two vectors of any length: blocks take tiles, threads take vectors of 16 bytes."""

import numpy as np

import cute_py as cute

THREADS = 256
PER_THREAD = 4
TILE = THREADS * PER_THREAD


@cute.kernel
def add_kernel(a, b, c):
    def partition(vector):
        tile = cute.local_tile(vector, TILE, cute.block_idx().x)
        return cute.local_tile(tile, PER_THREAD, cute.thread_idx().x)

    # The last tile may overhang. It remembers where the vector ends, so no mask is written here.
    partition(c).store(partition(a).load() + partition(b).load())


@cute.jit
def add(a, b):
    c = cute.empty(a.shape, like=a)
    add_kernel.launch(a, b, c, grid=cute.ceil_div(cute.size(a), TILE), block=THREADS)
    return c


def main(place=cute.to_host):  # or cute.to_device, to run on a GPU
    a, b = np.random.default_rng(0).standard_normal((2, 5000), np.float32)
    c = add(place(a), place(b))
    np.testing.assert_array_equal(cute.to_host(c).numpy(), a + b)
    print(cute.compile(add, a, b).asm["cuda"])


if __name__ == "__main__":
    main()
