"""The sizes that all supported GPUs have in common, and the number that tells them apart."""

import cute_py as cute

WARP = 32
WARPGROUP = 128
WGMMA_ROWS = 64
VECTOR_BYTES = 16
"""The widest access of a thread, and the alignment that TMA and `cp.async` need."""
LINE_BYTES = 128
"""A line of the cache, and a row of shared memory's banks."""


def capability(array: cute.Tensor) -> int:
    """Return the compute capability that a call on `array` is traced for: 90 for sm_90a."""
    return int(cute.target_of(array).arch.removeprefix("sm_").rstrip("af"))
