"""The table of targets. No other module compares or takes apart an architecture's name."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Collection
from typing import Literal, NamedTuple, get_args

from cute_py.errors import TraceError

DEFAULT_ARCH = "sm_90a"
# An H100's, where no GPU is known.
USUAL_SM_COUNT = 132
_USUAL_L2_BYTES = 50 << 20
_USUAL_BANDWIDTH = 3_352_320_000_000
# By their size, how many clusters an H100 holds. Each lies within a GPC, which strands some SMs.
_USUAL_CLUSTERS = {1: 132, 2: 66, 3: 39, 4: 30, 5: 22, 6: 17, 7: 15, 8: 15}

_SHARED_KIB = {75: 64, 80: 163, 87: 163, **dict.fromkeys((90, 100, 101, 103, 110), 227)}
_SHARED_KIB_ELSEWHERE = 99
# The threads and the blocks that an SM holds.
_SM_SLOTS = {75: (1024, 16), 86: (1536, 16), 87: (1536, 16)}
_SM_SLOTS |= dict.fromkeys((80, 90, 100, 103), (2048, 32))
_SM_SLOTS_ELSEWHERE = (1536, 24)
_FIRST_WITH_SUFFIX = {"": 75, "a": 90, "f": 100}
_NATIVE_SUFFIX = {90: "a"}  # where our kernels use instructions that need one
_TEGRA = (87, 101)  # Their cubins run on no other GPU.


class Requirement(NamedTuple):
    """The architectures that have an instruction: those from `since` to `last`."""

    since: int
    last: float = math.inf
    suffixes: str = ""
    """If there are any, the target's name must end in one."""

    @staticmethod
    def at_least(arch: str) -> Requirement:
        """Return what code for `arch` needs: with `a` just that one, with `f` its family."""
        number, suffix = _parts(as_arch(arch))
        if suffix == "f":
            return Requirement(number, number // 10 * 10 + 9, "af")
        return Requirement(number, number, "a") if suffix else Requirement(number)

    def met_by(self, arch: str) -> bool:
        """Return whether `arch` has the instruction."""
        has_suffix = not self.suffixes or arch[-1] in self.suffixes
        return has_suffix and self.since <= _parts(arch)[0] <= self.last

    def __str__(self) -> str:
        if self.since == self.last:
            return f"sm_{self.since}{self.suffixes}"
        end = "or later" if self.last == math.inf else f"to sm_{self.last}"
        suffix = f" with the suffix {' or '.join(self.suffixes)}" if self.suffixes else ""
        return f"sm_{self.since} {end}{suffix}"


OLDEST = Requirement(75)

_Ampere = Literal[
    "bf16", "cache_hints", "cp_async", "min_max_nan", "mma_m16n8k16", "redux", "sparse_mma"
]
_Hopper = Literal["clusters", "dependent_launch", "elect", "mma_f64_m16", "stmatrix", "tma"]
Feature = Literal[
    _Ampere, _Hopper, "bf16_add", "fp8", "mbarrier", "setmaxnreg", "vector_atomics", "wgmma"
]
"""Some stand for more: "bf16" for conversions to tf32 and to pairs of 16-bit floats too,
"mma_m16n8k16" for the `mma.sync` of that depth in each type, and "tma" for the async proxy."""

FEATURES: dict[Feature, Requirement] = {
    **dict.fromkeys(get_args(_Ampere), Requirement(80)),
    "fp8": Requirement(89),  # conversions and `mma.sync`
    **dict.fromkeys(get_args(_Hopper), Requirement(90)),
    "bf16_add": Requirement(90),  # also `mul`, atomic `add`, and `cvt` in each rounding mode
    "mbarrier": Requirement(90),  # sm_80 lacks `try_wait` and the transaction count
    "vector_atomics": Requirement(90),
    "setmaxnreg": Requirement(90, suffixes="af"),
    "wgmma": Requirement(90, 90, "a"),
}


class Target(NamedTuple):
    """A GPU, or the simulator standing in for one.

    >>> Target("sm_90a").has("wgmma"), Target("sm_100").has("wgmma")
    (True, False)
    """

    arch: str
    sm_count: int = USUAL_SM_COUNT
    l2_bytes: int = _USUAL_L2_BYTES
    bandwidth: int = _USUAL_BANDWIDTH
    """The peak of global memory, in bytes a second."""

    def resident_clusters(self, blocks: int) -> int:
        """Return how many clusters of so many `blocks` run at once, at one block an SM.

        It scales an H100's figures, so that all cards of one model make the same choices.
        """
        fitting = _USUAL_CLUSTERS.get(blocks, 1)
        return max(fitting * self.sm_count // USUAL_SM_COUNT, 1)

    @property
    def max_shared_bytes(self) -> int:
        """The most shared memory that a block can have."""
        return max_shared_bytes(as_arch(self.arch))

    @property
    def features(self) -> frozenset[Feature]:
        """The features that it has."""
        return frozenset(filter(self.has, FEATURES))

    def has(self, feature: Feature) -> bool:
        """Return whether it has a feature, such as "tma", "clusters" or "wgmma"."""
        return has_feature(as_arch(self.arch), feature)


def has_feature(arch: str, feature: Feature) -> bool:
    """Return whether code for `arch` may use `feature`."""
    if feature not in FEATURES:
        raise TraceError(f"there is no feature {feature!r}", f"Use one of {', '.join(FEATURES)}.")
    return FEATURES[feature].met_by(arch)


def max_shared_bytes(arch: str) -> int:
    return 1024 * _SHARED_KIB.get(_parts(arch)[0], _SHARED_KIB_ELSEWHERE)


class SmLimits(NamedTuple):
    """What the blocks that are resident on one SM share."""

    threads: int
    blocks: int
    shared_bytes: int
    reserved_bytes: int
    """The shared memory that the system takes for each block."""
    shared_unit: int
    """A block gets its shared memory in multiples of this many bytes."""


def sm_limits(arch: str) -> SmLimits:
    number = _parts(arch)[0]
    threads, blocks = _SM_SLOTS.get(number, _SM_SLOTS_ELSEWHERE)
    reserved, unit = (1024, 128) if number >= 80 else (0, 256)
    return SmLimits(threads, blocks, max_shared_bytes(arch) + reserved, reserved, unit)


def as_arch(name: str) -> str:
    """Return an architecture's canonical name.

    >>> as_arch("SM90a"), as_arch("8.0")
    ('sm_90a', 'sm_80')
    """
    match = re.fullmatch(r"(?:sm|compute)?_?(\d{1,2})\.?(\d)([af]?)", str(name).strip().lower())
    if match is None or int(match[1] + match[2]) < _FIRST_WITH_SUFFIX[match[3]]:
        raise TraceError(
            f"{name!r} is not an architecture that can be targeted",
            'Name one from "sm_75" on. The suffixes begin with "sm_90a" and "sm_100f".',
        )
    return f"sm_{match[1]}{match[2]}{match[3]}"


@functools.cache
def _parts(arch: str) -> tuple[int, str]:
    """Return the compute capability and the suffix: (90, "a") for sm_90a."""
    digits = arch[3:].rstrip("af")
    return int(digits), arch[3 + len(digits) :]


def is_among(name: object, capabilities: Collection[int]) -> bool:
    """Return whether `name` is the canonical name of one of a compiler's `capabilities`."""
    match = re.fullmatch(r"sm_(\d+)[af]?", name) if isinstance(name, str) else None
    return match is not None and int(match[1]) in capabilities


def native_arch(major: int, minor: int) -> str:
    """Return the architecture that calls on a GPU of this compute capability are traced for."""
    return f"sm_{major}{minor}{_NATIVE_SUFFIX.get(10 * major + minor, '')}"


def is_portable(arch: str) -> bool:
    """Return whether a trace for `arch` may be compiled for any later GPU."""
    return not _parts(arch)[1]


def can_run(traced_arch: str, gpu_arch: str) -> bool:
    """Return whether a GPU can run a kernel that was traced for `traced_arch`."""
    needed = Requirement.at_least(traced_arch)
    return needed.since <= _parts(gpu_arch)[0] <= needed.last


def nearest_arch(arch: str, known: Collection[int]) -> str:
    """Return `arch`, or the latest of a compiler's `known` capabilities whose cubins run on it.

    A cubin without a suffix runs on the later minor versions of its major one.
    """
    number, suffix = _parts(arch)
    earlier = [x for x in known if number - number % 10 <= x < number and x not in _TEGRA]
    return arch if suffix or number in known or not earlier else f"sm_{max(earlier)}"
