"""The steps of a launch plan, each of which becomes a line of the plan's runner.

That line can use the call's `arrays` and the current `stream`. `pointers` has the name of each
array's address.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cute_py.atoms import Im2colFormat, TensorMapFormat
from cute_py.errors import LaunchError
from cute_py.hardware import can_run, is_portable
from cute_py.ir import Const, Expr, GlobalBuffer, Kernel, KernelParameter, TensorMap
from cute_py.ir.passes import TIMELINE_FORMATS, MarkSites, loaded_maps, lower
from cute_py.runtime import driver
from cute_py.runtime.arrays import allocate, borrow
from cute_py.runtime.codegen import Writer
from cute_py.runtime.compiled_kernel import CompiledKernel
from cute_py.runtime.plan import workspaces
from cute_py.runtime.plan.simulation import simulate_if_quick
from cute_py.runtime.profiling import recorder
from cute_py.runtime.signature.arguments import Arguments
from cute_py.runtime.stream_order import ArrayUse, Fork
from cute_py.runtime.targets import arch_of, gpu_of
from cute_py.sim import SM_COUNT, MappedArray, resident_clusters, track_unwritten
from cute_py.tensor import DType, Strided, float32, float64, int32
from cute_py.tensor.interop import TORCH, Ints, adapter_of

_STRUCT_CODES = {"l": "q", "L": "Q"}  # where NumPy's letter has another size in `struct`
_CACHED_MAPS = 512

Flows = dict[int, set[int]]
"""For the slot of each written array, those of the arguments that its values may come from."""


class ParameterSource(NamedTuple):
    """Where a kernel's parameter comes from."""

    parameter: KernelParameter
    slot: int
    """The array behind a pointer or a tensor map."""
    values: list[Expr]
    """A scalar, or a tensor map's offset, extents and strides."""

    def for_gpu(
        self, code: Writer, pointers: list[str], gpu: driver.Gpu, loaded: set[TensorMap]
    ) -> tuple[str, str]:
        """Return the parameter's `struct` format, and the code for its value.

        `loaded` has the tensor maps that the kernel loads through.
        """
        parameter = self.parameter
        if isinstance(parameter, GlobalBuffer):
            return "Q", pointers[self.slot]
        if isinstance(parameter, TensorMap):
            encode = code.constant(_map_encoder(gpu, parameter.format, parameter in loaded))
            return "128s", f"{encode}({pointers[self.slot]}, {code.listed(self.values)})"
        dtype = parameter.dtype
        value = code.name(self.values[0])
        if dtype is float32:  # `struct` refuses what rounds to infinity
            return "f", f"{value} if abs({value}) < 3e38 else {code.constant(dtype)}({value})"
        if dtype.is_float and dtype is not float64:
            return f"{dtype.numpy.itemsize}s", f"{code.constant(dtype)}({value}).tobytes()"
        return _STRUCT_CODES.get(dtype.numpy.char, dtype.numpy.char), value

    def for_simulator(
        self, arrays: Sequence[object], values: Ints
    ) -> Strided | MappedArray | float:
        """Return the parameter's value: a number, or the array that it stands for."""
        parameter = self.parameter
        if isinstance(parameter, GlobalBuffer):
            return described(arrays[self.slot])
        if isinstance(parameter, TensorMap):
            array = described(arrays[self.slot])
            offset, extents, strides = _map_geometry(parameter.format, values)
            return MappedArray(array.view(offset, array.dtype, extents, strides), array)
        (number,) = values
        dtype = parameter.dtype
        if dtype.is_integer and not dtype.min <= number <= dtype.max:
            raise LaunchError(f"`{parameter.name}` is {number}, which does not fit {dtype}")
        return number


def described(array: object) -> Strided:
    """Return one of a runner's arrays, which may be a plain torch tensor, as a `Strided`."""
    return array if isinstance(array, Strided) else borrow(array)


def _tracked(tensor: object) -> object:
    """Tell the simulator that a new torch tensor is unwritten, as `allocate` does of others."""
    new = borrow(tensor)
    track_unwritten(
        Strided(new.pointer, new.dtype, new.shape, new.strides, new.device, tensor, False)
    )
    return tensor


def _map_encoder(gpu: driver.Gpu, format: TensorMapFormat, is_loaded: bool) -> Callable[..., bytes]:
    dtype = format.dtype
    walk = format.walk if isinstance(format, Im2colFormat) else None

    @functools.lru_cache(_CACHED_MAPS)
    def encode(pointer: int, *values: int) -> bytes:
        offset, extents, strides = _map_geometry(format, values)
        start = pointer and pointer + dtype.bytes_of(offset)  # an empty array's may be null
        in_bytes = tuple(map(dtype.bytes_of, strides[1:]))
        return driver.encode_tensor_map(
            gpu, dtype, start, extents, in_bytes, format.box, format.swizzle_bytes, walk, is_loaded
        )

    return encode


def _map_geometry(format: TensorMapFormat, values: Ints) -> tuple[int, Ints, Ints]:
    """Return a tensor map's offset, extents and strides, given those of its tensor."""
    rank = len(values) // 2
    return values[0], *format.geometry(values[1 : 1 + rank], (1, *values[2 + rank :]))


class AllocationStep(NamedTuple):
    """Appends a new array to the call's, from the library of the one in the slot `beside`."""

    shape: list[Expr]
    strides: list[Expr]
    dtype: DType
    beside: int

    def layout(self, code: Writer) -> str:
        """Return the code for the shape and the strides."""
        return f"({code.listed(self.shape)}), ({code.listed(self.strides)})"

    def line(self, code: Writer, pointers: list[str], call: Arguments) -> str:
        like = f"arrays[{self.beside}]"
        if call.is_inline:
            new, address = TORCH.empty_code(like, self.layout(code), self.dtype, code.constant)
            if gpu_of(call.device) is None:
                new = f"{code.constant(_tracked)}({new})"
        else:
            where = f"{code.constant(self.dtype)}, {code.constant(call.device)}, {like}.owner"
            new = f"{code.constant(allocate)}({self.layout(code)}, {where})"
            address = "pointer"
        pointers.append(f"allocated{len(pointers)}")
        return f"arrays = *arrays, (new := {new}); {pointers[-1]} = new.{address}"


@dataclass
class LaunchStep:
    """Runs a kernel, on a GPU or in the simulator."""

    grid: list[Expr]
    kernel: Kernel
    sources: list[ParameterSource]
    stream: Expr
    uses_pdl: bool = False
    """Whether it is a programmatic dependent launch, which may overlap the previous kernel."""
    marks: MarkSites | None = None
    """None unless the kernel writes a timeline."""
    _compiled: CompiledKernel | None = None

    @property
    def use(self) -> ArrayUse:
        arrays = [source for source in self.sources if source.slot >= 0]
        written = {source.slot for source in arrays if source.parameter in self.kernel.written}
        return ArrayUse({source.slot for source in arrays}, written)

    def line(self, code: Writer, pointers: list[str], gpu: driver.Gpu | None) -> str:
        """Return the line that does this step, with the kernel compiled and loaded.

        On a GPU, its workspaces are the last of `pointers`.
        """
        kernel = self.kernel
        grid = code.listed(self.grid)
        if kernel.cooperative:
            self._require_fit(code, gpu)
        if gpu is None:
            values = "".join(f"({code.listed(source.values)}), " for source in self.sources)
            simulate = functools.partial(self._simulate, lower(kernel, checks=True))
            return f"{code.constant(simulate)}(arrays, ({grid}), ({values}))"
        loaded = self._loaded(gpu)
        slots = dict(enumerate(kernel.workspaces, len(pointers) - len(kernel.workspaces)))
        maps = loaded_maps(kernel.body)
        packing = [source.for_gpu(code, pointers, gpu, maps) for source in self.sources]
        packing += [("Q", pointers[slot]) for slot in slots]
        formats = [format for format, _ in packing]
        arguments = "".join(f"{argument}, " for _, argument in packing)
        stream = code.name(self.stream)
        if self.marks:
            reserve = functools.partial(recorder.reserve, gpu, kernel.name, self.marks)
            formats += TIMELINE_FORMATS
            arguments += f"*{code.constant(reserve)}(({grid}), {stream})"
        options = kernel.block, kernel.cluster, self.uses_pdl, kernel.cooperative
        launch = loaded.launcher(formats, *options)
        has_blocks = " and ".join(map(code.name, self.grid))
        statements = [f"{code.constant(launch)}({grid}{stream}, {arguments})"]
        for slot, workspace in slots.items():
            clear = code.constant(functools.partial(workspaces.clear, gpu, workspace))
            statements.insert(0, f"{clear}({pointers[slot]}, {stream})")
        return f"if {has_blocks}: {'; '.join(statements)}"

    def workspace_allocations(self) -> list[AllocationStep]:
        """Return the steps that make its workspaces on a GPU, beside the call's first array."""
        return [
            AllocationStep([Const(x.count, int32)], [Const(1, int32)], x.dtype, 0)
            for x in self.kernel.workspaces
        ]

    def resident_blocks(self, gpu: driver.Gpu | None, sm_count: int = SM_COUNT) -> int:
        """Return how many blocks fit at once on `gpu`, or else on `sm_count` simulated SMs."""
        kernel = self.kernel
        if gpu is None:
            return resident_clusters(kernel, sm_count) * math.prod(kernel.cluster or ())
        return self._loaded(gpu).resident_blocks(kernel.block, kernel.cluster)

    def _require_fit(self, code: Writer, gpu: driver.Gpu | None) -> None:
        """Write the test of a cooperative grid, which comes before the call's first launch."""
        limit = self.resident_blocks(gpu)
        refuse = code.constant(functools.partial(_refuse_grid, self.kernel, gpu, limit))
        blocks = " * ".join(map(code.name, self.grid))
        code.lines.append(f"if {blocks} > {limit}: {refuse}({blocks})")

    def _simulate(
        self, lowered: Kernel, arrays: Sequence[object], grid: driver.Triple, values: Sequence[Ints]
    ) -> None:
        driver.check_grid(grid)
        if 0 not in grid:
            pairs = zip(self.sources, values, strict=True)
            arguments = [source.for_simulator(arrays, numbers) for source, numbers in pairs]
            arguments += map(workspaces.zeros, lowered.workspaces)
            simulate_if_quick(lowered, grid, arguments)

    def _loaded(self, gpu: driver.Gpu) -> driver.LoadedKernel:
        if not can_run(self.kernel.arch, gpu.arch):
            raise LaunchError(
                f"a kernel for {self.kernel.arch} cannot run on the {gpu.name}, an {gpu.arch}"
            )
        compiled = self.compiled(gpu)
        return gpu.load(compiled.binary.cubin, compiled.source.entry, self.kernel.shared_bytes)

    def compiled(self, gpu: driver.Gpu) -> CompiledKernel:
        """Return the kernel for `gpu`, whose stages are made once."""
        # Only a target with a suffix has the instructions that a kernel for it may use.
        arch = arch_of(gpu) if is_portable(self.kernel.arch) else self.kernel.arch
        if self._compiled is None or self._compiled.arch != arch:
            self._compiled = CompiledKernel(self.kernel, arch, self.grid)
        return self._compiled


def _refuse_grid(kernel: Kernel, gpu: driver.Gpu | None, limit: int, blocks: int) -> None:
    device, sm_count = (gpu.name, gpu.sm_count) if gpu else ("simulated GPU", SM_COUNT)
    shared = f" and {kernel.shared_bytes} bytes of shared memory" if kernel.shared else ""
    clusters = f", in clusters of {math.prod(kernel.cluster)}" if kernel.cluster else ""
    raise LaunchError(
        f"the grid of {kernel.name} has {blocks} blocks, but only {limit} can be resident at once, "
        "and a cooperative launch needs them all to be",
        f"The {device} has {sm_count} SMs, and each block takes {kernel.threads} threads{shared}"
        f"{clusters}. Launch at most `{kernel.name}.resident_blocks(..., block=...)` blocks, and "
        "have each loop over its share of the work. A kernel that calls `cute.sync_grid` is always "
        "launched cooperatively.",
    )


def flows_of(launches: Sequence[LaunchStep]) -> Flows:
    """Follow the arrays through the launches. What a kernel writes may depend on all it takes."""
    flows: Flows = {}
    for used, written in (launch.use for launch in launches):
        sources = used.union(*(flows.get(slot, ()) for slot in used))
        flows.update(dict.fromkeys(written, sources))
    return flows


def written_arguments(launches: Sequence[LaunchStep], call: Arguments) -> dict[int, str]:
    """Return by slot the names of the arguments that a kernel may write."""
    flows = flows_of(launches)
    return {slot: name for slot, name in enumerate(call.names) if slot in flows}


def before_writing(code: Writer, written: dict[int, str], call: Arguments) -> str:
    """Return the line that refuses read-only arguments, and raises the versions of the others."""
    if call.is_inline:
        tensors = "".join(f"given[{slot}], " for slot in written)
        return TORCH.mark_written_code(f"({tensors})", code.constant)

    def prepare(arrays: Sequence[Strided]) -> None:
        for slot, name in written.items():
            if arrays[slot].readonly:
                raise LaunchError(
                    f"`{name}` is read-only, but a kernel writes to it",
                    "Write to a copy, or to `cute.empty(...)` in a @cute.jit function.",
                )
        for slot in written:
            adapter_of(arrays[slot].owner).mark_written(arrays[slot].owner)

    return f"{code.constant(prepare)}(arrays)"


def launch_lines(
    code: Writer, launches: Sequence[LaunchStep], pointers: list[str], call: Arguments
) -> list[str]:
    """Return the lines that launch the kernels, in stream order."""
    gpu = gpu_of(call.device)
    lines = []
    starts = []
    for launch in launches:
        if gpu:
            lines += [x.line(code, pointers, call) for x in launch.workspace_allocations()]
        starts.append(launch.line(code, pointers, gpu))
    streams = [code.name(launch.stream) for launch in launches]
    if gpu is None or not launches or (call.is_inline and set(streams) == {"stream"}):
        return lines + starts
    fork = f"{code.constant(Fork)}({code.constant(gpu)}, arrays, stream, ({', '.join(streams)},))"
    lines.append(f"with {fork} as fork:")
    uses = [launch.use for launch in launches]
    for count, start in enumerate(starts, 1):
        if len(set(streams[:count])) > 1:
            lines.append(f"    fork.wait_for_hazards({code.constant(uses[:count])})")
        lines.append(f"    {start}")
    written = ", ".join(f"given[{slot}]" for slot in written_arguments(launches, call))
    if written and not call.is_inline:
        lines.append(f"fork.synchronize_for({written})")
    return lines
