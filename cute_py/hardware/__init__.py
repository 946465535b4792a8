"""The hardware as data: what all GPUs have in common, and the features and limits of each."""

# mypy: implicit-reexport
import enum

from cute_py.hardware.targets import (
    DEFAULT_ARCH,
    FEATURES,
    OLDEST,
    Feature,
    Requirement,
    Target,
    as_arch,
    can_run,
    has_feature,
    is_among,
    is_portable,
    max_shared_bytes,
    native_arch,
    nearest_arch,
    sm_limits,
)

__all__ = [
    "BANKS",
    "BANK_BYTES",
    "LINE_BYTES",
    "MAX_BLOCK_THREADS",
    "MAX_CLUSTER_SIZE",
    "MAX_THREAD_REGISTERS",
    "REGISTER_BITS",
    "REGISTER_UNIT",
    "SECTOR_BYTES",
    "SHARED_BASE_ALIGNMENT",
    "SM_REGISTERS",
    "VECTOR_BITS",
    "VECTOR_BYTES",
    "WARPGROUP_SIZE",
    "WARPS_PER_GROUP",
    "WARP_SIZE",
    "WGMMA_M",
    "Feature",
    "Space",
    "Target",
]

WARP_SIZE = 32
WARPGROUP_SIZE = 128
WARPS_PER_GROUP = WARPGROUP_SIZE // WARP_SIZE
WGMMA_M = 64
"""The rows of the accumulator of one `wgmma`."""

MAX_BLOCK_THREADS = 1024
MAX_CLUSTER_SIZE = 8
"""The most blocks of a cluster that every GPU with clusters can schedule."""

NAMED_BARRIERS = 16
MBARRIER_BYTES = 8

REGISTER_BITS = 32
SM_REGISTERS = 65_536
MAX_THREAD_REGISTERS = 255
REGISTER_UNIT = 8
"""A thread gets its registers in multiples of this."""

VECTOR_BITS = 128
VECTOR_BYTES = VECTOR_BITS // 8
"""The widest access of a thread, and the alignment that TMA and `cp.async` need."""
SECTOR_BYTES = 32
"""The unit in which the caches move global memory."""
BANKS = 32
BANK_BYTES = 4
LINE_BYTES = 128
"""A cache line, and one row of shared memory's banks."""
TMA_TILE_ALIGNMENT = 128
"""In bytes, of a tile in shared memory."""
SHARED_BASE_ALIGNMENT = 1024
"""In bytes, of a block's shared memory: one period of the widest swizzle."""


class Space(enum.StrEnum):
    """Where a tensor's elements are. Each member equals its name in lower case.

    >>> Space.SHARED == "shared", Space.SHARED.is_memory, Space.REGISTER.is_memory
    (True, True, False)
    """

    GLOBAL = "global"
    SHARED = "shared"
    CLUSTER = "cluster"
    """Distributed shared memory: that of another block of the cluster."""
    REGISTER = "register"
    COORDINATE = "coordinate"
    """Nowhere: each element is its own coordinate."""

    @property
    def is_memory(self) -> bool:
        """Whether elements have addresses."""
        return self not in (Space.REGISTER, Space.COORDINATE)

    def __repr__(self) -> str:
        return repr(self.value)
