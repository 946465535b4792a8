"""TMA's im2col mode, with raw corners, starts and offsets, and shared memory as raw bytes.

Each element spells its place in decimal: 1, then a digit each for the image and the axes,
outermost first, then two for the channel. So 112304 is channel 4 of image 1 at row 2, column 3.
"""

import dataclasses
from functools import partial

import numpy as np

import cute_py as cute
from cute_py.atoms import Im2colFormat, PixelWalk, tma_im2col
from cute_py.dsl import as_expr
from cute_py.dsl.memory.global_shared import address_at
from cute_py.dsl.trace import kernel_trace
from tests.recordings.case import Case, blank, copy_together
from tests.recordings.tma import barriers, staged


def spelled(shape):
    """Return images (N, axes..., C)."""
    *place, channel = np.indices(shape)
    number = 1
    for digit in place:
        number = number * 10 + digit
    return (number * 100 + channel).astype(np.uint32)


def mapped(x, walk, pixels, channels, swizzle=0, used=None):
    """Return a copy with exactly this map of `x`, or of the first `used` of its channels."""
    whole = cute.Layout((*x.shape[:-1], used or x.shape[-1]), x.layout.stride)
    images = cute.select(cute.make_tensor(x, whole), (0, x.ndim - 1, *range(1, x.ndim - 1)))
    layout = cute.Layout((pixels, channels), cute.RowMajor)
    copy = cute.make_tma_copy(cute.Im2col(images, 1), layout)
    format = Im2colFormat(x.dtype, (channels, pixels), swizzle, PixelWalk(*walk))
    return dataclasses.replace(copy, map=dataclasses.replace(copy.map, format=format))


def load_pixels(copy, start, offsets, shared, barrier, mask=None, evict="normal"):
    operands = {f"x{i}": as_expr(x, cute.int32) for i, x in enumerate(start)}
    operands |= {f"o{i}": as_expr(x, cute.uint16) for i, x in enumerate(offsets)}
    operands |= {} if mask is None else {"mask": as_expr(mask, cute.uint16)}
    operands |= {"dst": address_at(shared, 0, write=True), "barrier": barrier.address()}
    instruction = tma_im2col.load(len(start), mask is not None, evict)
    kernel_trace().call(instruction, map=copy.map, **operands)


def load(shape, walk, loads, pixels=16, channels=4, cluster=1, evict="normal", **options):
    """Do each of `loads`, (start, offsets). Those and the `walk` go innermost first.

    In a cluster, block 0 sends to all. The output is (load, block, pixel, channel).
    """
    mask = 2**cluster - 1 if cluster > 1 else None

    @cute.kernel
    def kernel(copy, y):
        rank = cute.cluster_rank()
        flat = cute.make_tensor(
            y, cute.Layout((len(loads), cluster, pixels * channels), cute.RowMajor)
        )
        [full], shared = barriers(1), staged(flat[0, rank, :])
        for phase, (start, offsets) in enumerate(loads):
            cute.sync_cluster()
            if cute.thread_idx().x == 0:
                full.arrive(expect_bytes=copy.tile_bytes)
                if rank == 0:
                    load_pixels(copy, start, offsets, shared, full, mask, evict)
            full.wait(phase % 2)
            copy_together(shared, flat[phase, rank, :])
            cute.fence_proxy_async()
        cute.sync_cluster()

    @cute.jit
    def host(x, y):
        copy = mapped(x, walk, pixels, channels, **options)
        kernel.launch(copy, y, grid=cluster, block=32, cluster=cluster)

    return Case(host, [spelled(shape)], [blank((len(loads), cluster, pixels, channels), "u32")])


_IMAGES, _VOLUMES = (2, 3, 4, 4), (2, 2, 3, 4, 4)
_PLAIN = ((0, 0), (0, 0), (1, 1))
_SAME = ((-1, -1), (-1, -1), (1, 1))
_FIRST = (0, -1, -1, 0)
CASES = {
    # Over rows and images, into the end of the tensor, and wholly past it.
    "im2col_wrapping": partial(
        load, _IMAGES, _PLAIN, [((0, w, h, n), (0, 0)) for w, h, n in np.eye(3, dtype=int).tolist()]
    ),
    "im2col_past_the_end": partial(
        load, _IMAGES, _SAME, [((0, 1, 0, n), (1, 1)) for n in (1, 2, 40)]
    ),
    "im2col_offsets": partial(
        load, _IMAGES, _SAME, [(_FIRST, x) for x in [(0, 0), (1, 0), (0, 1), (2, 2)]]
    ),
    "im2col_corners": partial(
        load, _IMAGES, ((-2, 0), (1, -1), (1, 1)), [((0, -2, 0, 0), (0, 0)), ((0, 4, 1, 0), (0, 1))]
    ),
    # Neither stride divides its span, so a row that went on from the remainder would show.
    "im2col_strides": partial(
        load,
        (3, 5, 7, 4),
        ((-1, -1), (-1, -1), (3, 2)),
        [(_FIRST, (1, 1)), ((0, 5, 1, 1), (0, 2))],
    ),
    "im2col_strides_past_the_images": partial(
        load, (9, 1, 4, 4), ((-1, -1), (-1, -1), (8, 8)), [(_FIRST, (2, 1))], pixels=8
    ),
    "im2col_channels": partial(
        load,
        (1, 2, 3, 12),
        _PLAIN,
        [((c, 0, 0, 0), (0, 0)) for c in (0, 4, 8, 16)],
        pixels=4,
        channels=8,
        used=9,
    ),
    # The ends of the ranges of corners and offsets. Here the digits carry.
    "im2col_limits_4d": partial(
        load,
        (1, 129, 129, 4),
        ((-128, -128), (127, -128), (1, 1)),
        [
            ((0, -128, -128, 0), (128, 129)),
            ((0, 250, -127, 0), (128, 128)),
            ((0, -128, -128, 0), (255, 255)),
        ],
    ),
    "im2col_3d": partial(
        load, (3, 7, 4), ((-2,), (-1,), (2,)), [((0, -2, 0), (0,)), ((0, 2, 1), (3,))]
    ),
    "im2col_5d": partial(
        load,
        _VOLUMES,
        ((-1, -1, -1), (-1, -1, -1), (1, 1, 1)),
        [((0, 1, 0, -1, 0), x) for x in [(1, 1, 1), (2, 1, 1), (1, 0, 1), (1, 1, 2)]],
        pixels=48,
    ),
    "im2col_5d_corners_and_strides": partial(
        load,
        (2, 5, 4, 7, 4),
        ((-1, 0, -2), (0, -2, -1), (3, 1, 2)),
        [((0, -1, 0, -2, 0), (1, 0, 2)), ((0, 5, 1, 2, 0), (0, 2, 1))],
        pixels=24,
    ),
    "im2col_limits_5d": partial(
        load,
        (1, 17, 17, 17, 4),
        ((-16, -16, -16), (15, -16, -16), (1, 1, 1)),
        [
            ((0, -16, -16, -16, 0), (16, 17, 18)),
            ((0, 28, -15, -16, 0), (16, 16, 16)),
            ((0, -16, -16, -16, 0), (31, 31, 31)),
        ],
    ),
    **{
        f"im2col_swizzle{width}": partial(
            load, (2, 3, 4, 24), _SAME, [(_FIRST, (1, 2))], channels=width // 4, swizzle=width
        )
        for width in (32, 64, 128)
    },
    "im2col_256_pixels": partial(load, (9, 5, 7, 4), _SAME, [(_FIRST, (0, 1))], pixels=256),
    "im2col_multicast": partial(
        load, _IMAGES, _SAME, [(_FIRST, (1, 0)), (_FIRST, (0, 2))], cluster=2, evict="first"
    ),
}
