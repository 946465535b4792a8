"""What a call does about the arrays that its kernels write: it checks them, and reports them."""

from __future__ import annotations

from collections.abc import Sequence

from cute_py.errors import LaunchError
from cute_py.runtime.codegen import Writer
from cute_py.runtime.plan.steps import Launch
from cute_py.runtime.signature.arguments import Arguments
from cute_py.tensor import Strided
from cute_py.tensor.interop import adapter_of

Flows = dict[int, set[int]]
"""For the slot of each written array, those of the arguments that its values may come from."""


class ObservedArrays(list[object]):
    """A call's arrays, if their library records what is written. Else a runner gets a tuple."""

    def check(self, flows: Flows) -> None:
        """Refuse the call, before anything is written, if that could not be recorded."""
        raise NotImplementedError

    def record(self, flows: Flows, arrays: Sequence[object]) -> None:
        """Report what was written. `arrays` includes the allocations."""
        raise NotImplementedError


def _flows_of(launches: Sequence[Launch]) -> Flows:
    """Follow the arrays through the launches. What a kernel writes may depend on all it takes."""
    flows: Flows = {}
    for launch in launches:
        taken = {source.slot for source in launch.sources}
        sources = taken.union(*(flows.get(slot, ()) for slot in taken))
        flows.update(dict.fromkeys(launch.written_slots, sources))
    return flows


def around_launches(
    code: Writer, launches: Sequence[Launch], call: Arguments
) -> tuple[list[str], list[str]]:
    """Return the lines of a runner that go before its steps, and those that go after."""
    flows = _flows_of(launches)
    before = [f"if is_observed := type(given) is not tuple: given.check({code.constant(flows)})"]
    if slots := sorted(slot for slot in flows if slot < len(call.names)):
        before.append(_before_writing(code, slots, call))
    return before, [f"if is_observed: given.record({code.constant(flows)}, arrays)"]


def _before_writing(code: Writer, slots: list[int], call: Arguments) -> str:
    """Return the line that refuses what must not change, and counts a version of what does."""
    if call.inline:
        arrays = "".join(f"given[{slot}], " for slot in slots)
        return f"{code.constant(call.inline.mark_written)}(({arrays}))"
    names = call.names

    def prepare(arrays: Sequence[Strided]) -> None:
        for slot in slots:
            if arrays[slot].readonly:
                raise LaunchError(
                    f"`{names[slot]}` is read-only, but a kernel writes to it",
                    "Write to a copy, or to `cute.empty(...)` in a @cute.jit function.",
                )
        for slot in slots:
            adapter_of(arrays[slot].owner).mark_written(arrays[slot].owner)

    return f"{code.constant(prepare)}(arrays)"
