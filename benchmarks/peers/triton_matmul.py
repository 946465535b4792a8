"""The peer in Triton: a persistent GEMM on tensor descriptors, for A and B both K-major."""

import functools

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import cute_py as cute

TILES = [(128, 256, 3, 8), (128, 128, 5, 8), (64, 128, 6, 4), (64, 64, 8, 4)]
"""Rows, columns, stages and warps."""


@triton.jit
def kernel(a, b, c, m, n, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCKS: tl.constexpr):
    rows, columns = tl.cdiv(m, ROWS), tl.cdiv(n, COLUMNS)
    for tile in tl.range(tl.program_id(0), rows * columns, BLOCKS, flatten=True):
        top = tile // (8 * columns) * 8
        height, within = tl.minimum(rows - top, 8), tile % (8 * columns)
        row, column = (top + within % height) * ROWS, within // height * COLUMNS
        acc = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(tl.cdiv(k, 64)):
            acc = tl.dot(a.load([row, step * 64]), b.load([column, step * 64]).T, acc)
        c.store([row, column], acc.to(tl.bfloat16))


def matmul(a, b, c, tile):
    rows, columns, stages, warps = tile
    blocks = torch.cuda.get_device_properties().multi_processor_count
    boxes = (a, [rows, 64]), (b.T, [columns, 64]), (c, [rows, columns])
    maps = [TensorDescriptor.from_tensor(*box) for box in boxes]
    sizes = *c.shape, a.shape[1]
    kernel[(blocks,)](*maps, *sizes, rows, columns, blocks, num_stages=stages, num_warps=warps)
    return c


def best_for(a, b, c):
    """Return `matmul` with the tile that is quickest on these operands."""
    rivals = {str(tile): functools.partial(matmul, tile=tile) for tile in TILES}
    times = cute.bench(rivals, a, b, c, turn_seconds=0.02, rounds=2)
    return rivals[min(rivals, key=times.__getitem__)]
