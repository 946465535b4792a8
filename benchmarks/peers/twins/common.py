"""The tile scheduler and the tensor descriptors that several kernels share."""

import math

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

LOG2_E = tl.constexpr(math.log2(math.e))
LN_2 = tl.constexpr(math.log(2))
GROUP_M = tl.constexpr(8)


def configs(names, *rows):
    """Return a table's rows as dicts."""
    return [dict(zip(names, row, strict=True)) for row in rows]


def sm_count(device):
    if device.type == "cpu":  # The interpreter: few enough that each program takes several tiles.
        return 3
    return torch.cuda.get_device_properties(device).multi_processor_count


def tile_grid(device, tiles, persistent):
    """Return one program for each SM if `persistent`, else one for each tile."""
    return (min(tiles, sm_count(device)) if persistent else tiles,)


@triton.jit
def own_tiles(tiles, PERSISTENT: tl.constexpr):
    """Count this program's tiles. A constant 1 removes the loop, and frees its shared memory."""
    return tl.cdiv(tiles - tl.program_id(0), tl.num_programs(0)) if PERSISTENT else 1


@triton.jit
def grouped_order(tile, tiles_m, tiles_n):
    """Walk down GROUP_M rows of tiles before moving right, so that a wave shares operands in L2."""
    first = tile // (GROUP_M * tiles_n) * GROUP_M
    height = tl.minimum(tiles_m - first, GROUP_M)
    within = tile % (GROUP_M * tiles_n)
    return first + within % height, within // height


@triton.jit
def halves(tile):
    """Split a tile into its left and right columns."""
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


def head_descriptor(tensor, rows):
    """Describe (B, H, S, D) as (B * H, S, D), so that TMA clips a tile at the end of its head."""
    return TensorDescriptor.from_tensor(tensor.flatten(0, 1), [1, rows, tensor.shape[-1]])


@triton.jit
def load_rows(descriptor, head, row):
    tile = descriptor.load([head, row, 0])
    return tile.reshape(tile.shape[1], tile.shape[2])


@triton.jit
def store_rows(descriptor, head, row, tile):
    tile = tile.to(descriptor.dtype)
    descriptor.store([head, row, 0], tile.reshape(1, tile.shape[0], tile.shape[1]))
