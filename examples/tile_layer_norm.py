"""Layer normalisation at tile level: a block for a few rows."""

import numpy as np

import cute_py as cute
from cute_py import tile


@tile.kernel
def layer_norm_kernel(x, weight, bias, y, eps, shape):
    coord = (cute.block_idx().x, 0)
    width = shape[1]
    v = tile.load(x, shape, coord).to(cute.float32)
    centred = v - v.sum(1, keepdims=True) / width
    scale = cute.math.rsqrt((centred * centred).sum(1, keepdims=True) / width + eps)
    tile.store(y, centred * scale * tile.load(weight, width) + tile.load(bias, width), coord)


@cute.jit
def layer_norm(x, weight, bias, eps=1e-5):
    if not x.shape[1:] == weight.shape == bias.shape:
        raise cute.LaunchError(f"rows of {x.shape} do not match {weight.shape} and {bias.shape}")
    y = cute.empty(x.shape, like=x)
    width = cute.static(x.shape[1])
    rows = 4 if width <= 1024 else 1
    grid = cute.ceil_div(x.shape[0], rows)
    layer_norm_kernel.launch(x, weight, bias, y, eps, (rows, width), grid=grid)
    return y


def main(place=cute.to_host):  # or cute.to_device, to run on a GPU
    random = np.random.default_rng(0)
    x, (weight, bias) = (random.standard_normal((rows, 700), np.float32) for rows in (10, 2))
    y = cute.to_host(layer_norm(place(x), place(weight), place(bias))).numpy()
    centred = x - x.mean(1, float, keepdims=True)
    exact = centred / np.sqrt(centred.var(1, keepdims=True) + 1e-5) * weight + bias
    np.testing.assert_allclose(y, exact, atol=1e-5)
    print("10 rows of 700 match NumPy")


if __name__ == "__main__":
    main()
