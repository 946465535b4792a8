"""What a call does before its kernels write to the caller's arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cute_py.errors import LaunchError
from cute_py.runtime.autograd import check_untracked, version_counter
from cute_py.runtime.host_code import Writer
from cute_py.runtime.signature import Arguments
from cute_py.tensor.dlpack import belongs_to


def before_writing(code: Writer, slots: list[int], call: Arguments) -> str:
    """Return the line that refuses what must not change, and tells autograd of what does."""
    names = call.names

    def prepare(arrays: Sequence[Any]) -> None:
        for slot in slots:
            if arrays[slot].readonly:
                raise LaunchError(
                    f"`{names[slot]}` is read-only, but a kernel writes to it",
                    "Write to a copy, or to `cute.empty(...)` in a @cute.jit function.",
                )
        if torchs := [slot for slot in slots if belongs_to(arrays[slot].owner, "torch")]:
            for slot in torchs:
                check_untracked(arrays[slot].owner, names[slot])
            version_counter()([arrays[slot].owner for slot in torchs])

    if not call.on_torch:
        return f"{code.constant(prepare)}(arrays)"
    check, written = code.constant(check_untracked), "".join(f"given[{x}], " for x in slots)
    tests = (f"given[{x}].requires_grad and {check}(given[{x}], {names[x]!r}); " for x in slots)
    return f"{''.join(tests)}{code.constant(version_counter())}(({written}))"
