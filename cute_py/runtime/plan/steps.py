"""The steps of a launch plan, each of which becomes a line of the plan's runner.

That line can use the call's `arrays` and the current `stream`. `pointers` has the name of each
array's address.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cute_py.atoms import Im2colFormat
from cute_py.errors import LaunchError
from cute_py.hardware import can_run, is_portable
from cute_py.ir import Expr, GlobalBuffer, Kernel, KernelParameter, TensorMap
from cute_py.ir.passes import lower
from cute_py.runtime import driver
from cute_py.runtime.arrays import allocate, borrow
from cute_py.runtime.codegen import Writer
from cute_py.runtime.compiled_kernel import CompiledKernel
from cute_py.runtime.plan.simulation import simulate_if_quick
from cute_py.runtime.signature.arguments import Arguments
from cute_py.runtime.stream_order import ArrayUse, Fork
from cute_py.runtime.targets import arch_of, gpu_of
from cute_py.tensor import DType, Strided, float32, float64
from cute_py.tensor.interop import adapter_of

_STRUCT_CODES = {"l": "q", "L": "Q"}  # where NumPy's letter has another size in `struct`
_CACHED_MAPS = 512


class ParameterSource(NamedTuple):
    """Where a kernel's parameter comes from."""

    parameter: KernelParameter
    slot: int
    """The array behind a pointer or a tensor map."""
    values: list[Expr]
    """A scalar, or a tensor map's offset, extents and strides."""

    def for_gpu(self, code: Writer, pointers: list[str], gpu: driver.Gpu) -> tuple[str, str]:
        """Return the parameter's `struct` format, and the code for its value."""
        parameter = self.parameter
        if isinstance(parameter, GlobalBuffer):
            return "Q", pointers[self.slot]
        if isinstance(parameter, TensorMap):
            encode = code.constant(_map_encoder(gpu, parameter))
            return "128s", f"{encode}({pointers[self.slot]}, {code.listed(self.values)})"
        dtype = parameter.dtype
        value = code.name(self.values[0])
        if dtype is float32:  # `struct` refuses what rounds to infinity
            return "f", f"{value} if abs({value}) < 3e38 else {code.constant(dtype)}({value})"
        if dtype.is_float and dtype is not float64:
            return f"{dtype.numpy.itemsize}s", f"{code.constant(dtype)}({value}).tobytes()"
        return _STRUCT_CODES.get(dtype.numpy.char, dtype.numpy.char), value

    def for_simulator(self, arrays: Sequence[object], values: tuple[int, ...]) -> Strided | float:
        """Return the parameter's value: a number, or the array that it stands for."""
        parameter = self.parameter
        if isinstance(parameter, GlobalBuffer):
            return described(arrays[self.slot])
        if isinstance(parameter, TensorMap):
            array = described(arrays[self.slot])
            start, extents, strides = _mapped(array.pointer, array.dtype, values)
            strides = (1, *strides)
            return Strided(
                start, array.dtype, extents, strides, array.device, array.owner, array.readonly
            )
        (number,) = values
        dtype = parameter.dtype
        if dtype.is_integer and not dtype.min <= number <= dtype.max:
            raise LaunchError(f"`{parameter.name}` is {number}, which does not fit {dtype}")
        return number


def described(array: object) -> Strided:
    """Return one of a runner's arrays, which may be a library's own, as a `Strided`."""
    return array if isinstance(array, Strided) else borrow(array)


def _map_encoder(gpu: driver.Gpu, tensor_map: TensorMap) -> Callable[..., bytes]:
    format = tensor_map.format
    dtype = format.dtype
    walk = format.walk if isinstance(format, Im2colFormat) else None

    @functools.lru_cache(_CACHED_MAPS)
    def encode(pointer: int, *numbers: int) -> bytes:
        start, extents, strides = _mapped(pointer, dtype, numbers)
        in_bytes = tuple(map(dtype.bytes_of, strides))
        return driver.encode_tensor_map(
            gpu, dtype, start, extents, in_bytes, format.box, format.swizzle_bytes, walk
        )

    return encode


def _mapped(
    pointer: int, dtype: DType, numbers: tuple[int, ...]
) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """Return a tensor map's address, its extents, and its strides but for the innermost."""
    rank = len(numbers) // 2
    return pointer + dtype.bytes_of(numbers[0]), numbers[1 : 1 + rank], numbers[2 + rank :]


Flows = dict[int, set[int]]
"""For the slot of each written array, those of the arguments that its values may come from."""


@dataclass
class Allocation:
    """Appends a new array to the call's."""

    shape: list[Expr]
    strides: list[Expr]
    dtype: DType
    beside: int

    def code(self, code: Writer, pointers: list[str], call: Arguments) -> str:
        """Return the line that does this step."""
        like = f"arrays[{self.beside}]"
        shape = f"({code.listed(self.shape)})"
        strides = f"({code.listed(self.strides)})"
        if call.inline:
            dtype = code.constant(call.inline.native_dtype(self.dtype))
            new = call.inline.empty.format(like=like, shape=shape, strides=strides, dtype=dtype)
            address = call.inline.pointer.format("new")
        else:
            where = f"{code.constant(self.dtype)}, {code.constant(call.device)}, {like}.owner"
            new = f"{code.constant(allocate)}({shape}, {strides}, {where})"
            address = "new.pointer"
        pointers.append(f"allocated{len(pointers)}")
        return f"arrays = *arrays, (new := {new}); {pointers[-1]} = {address}"


@dataclass
class Launch:
    """Runs a kernel, on a GPU or in the simulator."""

    grid: list[Expr]
    kernel: Kernel
    sources: list[ParameterSource]
    stream: Expr | None
    uses_pdl: bool = False
    """Whether it is a programmatic dependent launch, which may overlap the previous kernel."""
    _compiled: CompiledKernel | None = None

    @property
    def written_slots(self) -> list[int]:
        """The arrays that the kernel may write."""
        return [source.slot for source in self.sources if source.parameter in self.kernel.written]

    @property
    def access(self) -> ArrayUse:
        """The arrays that the kernel may use and write."""
        used = frozenset(source.slot for source in self.sources if source.slot >= 0)
        return ArrayUse(used, frozenset(self.written_slots))

    def stream_name(self, code: Writer) -> str:
        """Return the name of the kernel's stream in the runner."""
        return "stream" if self.stream is None else code.name(self.stream)

    def code(self, code: Writer, pointers: list[str], call: Arguments) -> str:
        """Return the line that does this step, with the kernel compiled and loaded."""
        gpu = gpu_of(call.device)
        grid = code.listed(self.grid)
        if gpu is None:
            values = "".join(f"({code.listed(source.values)}), " for source in self.sources)
            return f"{code.constant(self._simulator())}(arrays, ({grid}), ({values}))"
        packing = [source.for_gpu(code, pointers, gpu) for source in self.sources]
        launch = code.constant(self._launcher(gpu, [format for format, _ in packing]))
        arguments = ", ".join(argument for _, argument in packing)
        has_blocks = " and ".join(map(code.name, self.grid))  # an empty tensor has no tensor map
        return f"if {has_blocks}: {launch}({grid}{self.stream_name(code)}, {arguments})"

    def _simulator(self) -> Callable[..., None]:
        lowered = lower(self.kernel, checks=True)

        def run(
            arrays: Sequence[object], grid: driver.Triple, values: Sequence[tuple[int, ...]]
        ) -> None:
            driver.check_grid(grid)
            if 0 not in grid:
                pairs = zip(self.sources, values, strict=True)
                simulate_if_quick(lowered, grid, [x.for_simulator(arrays, v) for x, v in pairs])

        return run

    def compiled(self, gpu: driver.Gpu) -> CompiledKernel:
        """Return the kernel for `gpu`, whose stages are made once."""
        # Only a target with a suffix has the instructions that a kernel for it may use.
        arch = arch_of(gpu) if is_portable(self.kernel.arch) else self.kernel.arch
        if self._compiled is None or self._compiled.arch != arch:
            self._compiled = CompiledKernel(self.kernel, arch, self.grid)
        return self._compiled

    def _launcher(self, gpu: driver.Gpu, formats: list[str]) -> Callable[..., None]:
        kernel = self.kernel
        if not can_run(kernel.arch, gpu.arch):
            raise LaunchError(
                f"a kernel for {kernel.arch} cannot run on the {gpu.name}, an {gpu.arch}"
            )
        compiled = self.compiled(gpu)
        function = gpu.load(compiled.binary.cubin, compiled.source.entry, kernel.shared_bytes)
        return function.launcher(formats, kernel.block, kernel.cluster, self.uses_pdl)


Step = Allocation | Launch


def code_of(steps: list[Step], code: Writer, pointers: list[str], call: Arguments) -> list[str]:
    """Return the lines that do all of a plan's steps.

    Allocations come first, so that other streams need to wait for the current one only once.
    """
    launches = [step for step in steps if isinstance(step, Launch)]
    lines = [step.code(code, pointers, call) for step in steps if not isinstance(step, Launch)]
    starts = [launch.code(code, pointers, call) for launch in launches]
    gpu = gpu_of(call.device)
    streams = [launch.stream_name(code) for launch in launches]
    if gpu is None or not launches or (call.inline and set(streams) == {"stream"}):
        return lines + starts
    fork = f"{code.constant(Fork)}({code.constant(gpu)}, arrays, stream, ({', '.join(streams)},))"
    lines.append(f"with {fork} as fork:")
    accesses = [launch.access for launch in launches]
    for count, start in enumerate(starts, 1):
        if len(set(streams[:count])) > 1:
            lines.append(f"    fork.wait_for_hazards({code.constant(accesses[:count])})")
        lines.append(f"    {start}")
    written = {slot for access in accesses for slot in access.written if slot < len(call.names)}
    if written and not call.inline:
        arrays = ", ".join(f"given[{slot}]" for slot in sorted(written))
        lines.append(f"fork.synchronize_for({arrays})")
    return lines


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
