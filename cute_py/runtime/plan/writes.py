"""What a call does about the arrays that its kernels write: its checks, and autograd's records."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cute_py.errors import LaunchError
from cute_py.runtime.autograd import allow_new_history, withhold_gradient
from cute_py.runtime.codegen import Writer
from cute_py.runtime.plan.steps import Launch
from cute_py.runtime.signature.arguments import Arguments
from cute_py.tensor import Strided, Tensor
from cute_py.tensor.dlpack import (
    belongs_to,
    check_untracked,
    has_tangent,
    needs_gradient,
    version_counter,
)

Flows = dict[int, set[int]]
"""For the slot of each written array, those of the arguments that its values may come from."""


class Differentiated(list[Any]):
    """The arrays of a call in which autograd follows some. A runner knows it by this type."""

    def __init__(self, call: Arguments, name: str, has_operator: bool) -> None:
        super().__init__(call.given)
        self._name, self._names = name, call.names
        self._tensors = _torch_tensors(call.arrays)
        self._advice = _advice_for_foreign_array(call) if has_operator else ""

    def check(self, flows: Flows) -> None:
        """Refuse the call, before anything is written, if autograd could not be told of it."""
        for slot, tensor in self._tensors.items():
            if has_tangent(tensor) and any(slot in sources for sources in flows.values()):
                raise LaunchError(
                    f"`{self._names[slot]}` has a tangent, but {self._name} has no forward-mode "
                    "derivative",
                    "Make the call in a `torch.autograd.Function` that has a `jvp`.",
                )
            if slot in flows:
                check_untracked(tensor, self._names[slot])
                if tensor.is_inference() and self._sources(flows[slot]):
                    raise LaunchError(
                        f"`{self._names[slot]}` was made in inference mode, so it cannot take a "
                        "result that depends on a tensor that requires a gradient",
                        "Make the call under `torch.inference_mode()` or `torch.no_grad()`.",
                    )

    def record(self, flows: Flows, arrays: Sequence[Any]) -> None:
        """Tell autograd what was written. `arrays` includes the allocations."""
        tensors = _torch_tensors(arrays)
        # All are found first, since a record makes its tensor require a gradient.
        written = [(tensors[slot], self._sources(flows[slot])) for slot in flows if slot in tensors]
        for target, sources in written:
            if sources:
                allow_new_history(self._tensors.values(), target)
                withhold_gradient(target, sources, self._name, advice=self._advice)

    def _sources(self, slots: set[int]) -> list[Any]:
        return [x for slot, x in self._tensors.items() if slot in slots and needs_gradient(x)]


def _advice_for_foreign_array(call: Arguments) -> str:
    """Say which array has kept a call from its operator by not being torch's, if one has."""
    for name, array in zip(call.names, call.given, strict=True):
        if not belongs_to(array, "torch"):
            is_view = isinstance(array, Tensor)
            kind = "a cute.Tensor, as from `cute.from_dlpack`" if is_view else "another library's"
            return (
                f"The gradient is only recorded if all arrays are torch tensors, but `{name}` is "
                f"{kind}. Pass a torch tensor."
            )
    return ""


def _torch_tensors(arrays: Sequence[Any]) -> dict[int, Any]:
    owners = (array.owner if isinstance(array, Strided) else array for array in arrays)
    return {slot: owner for slot, owner in enumerate(owners) if belongs_to(owner, "torch")}


def flows_of(launches: Sequence[Launch]) -> Flows:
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
    flows = flows_of(launches)
    test = f"type(given) is {code.constant(Differentiated)}"
    before = [f"if is_differentiated := {test}: given.check({code.constant(flows)})"]
    if slots := sorted(slot for slot in flows if slot < len(call.names)):
        before.append(_before_writing(code, slots, call))
    return before, [f"if is_differentiated: given.record({code.constant(flows)}, arrays)"]


def _before_writing(code: Writer, slots: list[int], call: Arguments) -> str:
    """Return the line that refuses what must not change, and counts a version of what does."""
    if call.on_torch:
        return f"{code.constant(version_counter())}(({''.join(f'given[{x}], ' for x in slots)}))"
    names = call.names

    def prepare(arrays: Sequence[Strided]) -> None:
        for slot in slots:
            if arrays[slot].readonly:
                raise LaunchError(
                    f"`{names[slot]}` is read-only, but a kernel writes to it",
                    "Write to a copy, or to `cute.empty(...)` in a @cute.jit function.",
                )
        if tensors := [arrays[x].owner for x in slots if belongs_to(arrays[x].owner, "torch")]:
            version_counter()(tensors)

    return f"{code.constant(prepare)}(arrays)"
