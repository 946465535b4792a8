"""GPU architectures: their names, their limits, and what an instruction requires of them."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from cute_py.errors import TraceError

WARP_SIZE = 32
WARPGROUP_SIZE = 128
WARPS_PER_GROUP = WARPGROUP_SIZE // WARP_SIZE

_SHARED_KIB = {75: 64, 80: 163, 87: 163, **dict.fromkeys((90, 100, 101, 103, 110), 227)}
_SHARED_KIB_ELSEWHERE = 99
_FIRST_WITH_SUFFIX = {"": 75, "a": 90, "f": 100}


def as_arch(name: str) -> str:
    """Return an architecture's usual name.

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


def capability(arch: str) -> int:
    """Return the number in an architecture's name."""
    return int(arch[3:].rstrip("af"))


def max_shared_bytes(arch: str) -> int:
    """Return the most shared memory that one block can have."""
    return 1024 * _SHARED_KIB.get(capability(arch), _SHARED_KIB_ELSEWHERE)


class Requirement(NamedTuple):
    """The architectures that have an instruction: those from `since` to `last`."""

    since: int
    last: float = math.inf
    suffixes: str = ""
    """If there are any, the target's name must end in one."""

    def met_by(self, arch: str) -> bool:
        """Return whether `arch` has the instruction."""
        has_suffix = not self.suffixes or arch[-1] in self.suffixes
        return has_suffix and self.since <= capability(arch) <= self.last

    def __str__(self) -> str:
        if self.since == self.last:
            return f"sm_{self.since}{self.suffixes}"
        end = "or later" if self.last == math.inf else f"to sm_{self.last}"
        suffix = f" with the suffix {' or '.join(self.suffixes)}" * bool(self.suffixes)
        return f"sm_{self.since} {end}{suffix}"


SM75, SM80, SM90 = Requirement(75), Requirement(80), Requirement(90)
SM90A = Requirement(90, 90, "a")
