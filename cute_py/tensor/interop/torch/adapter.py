"""torch's tensors, read directly. Many of them only look like memory, and those are refused."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, TypeGuard

from cute_py import versions
from cute_py.errors import LaunchError
from cute_py.tensor.dtypes import DType, DTypeLike, float8_e4m3, tfloat32
from cute_py.tensor.interop.adapter import (
    Adapter,
    Ints,
    check_pointer,
    cuda_device,
    element_type,
    plain_stream,
)
from cute_py.tensor.interop.torch import private
from cute_py.tensor.interop.torch.autograd import needs_gradient, origin_of
from cute_py.tensor.storage import CPU, Device, Strided, span

if TYPE_CHECKING:
    from torch import Stream, Tensor, UntypedStorage, dtype as TorchDType

_USE_AN_OPERATOR = (
    "Call an operator instead: one of cute_py.torch, or your own from `cute_py.torch.operator`."
)

# By dispatch key, the tensors whose values are not what their memory holds, and the way out.
_NOT_MEMORY = {
    "FuncTorchBatched": ("is batched by `torch.vmap`", _USE_AN_OPERATOR),
    "FuncTorchGradWrapper": (
        "is wrapped by a transform of `torch.func`",
        "Call the kernel in a `torch.autograd.Function` that has a `setup_context`.",
    ),
    "Functionalize": ("is a functional tensor", _USE_AN_OPERATOR),
    "Python": (
        "is a {kind}, which defines its own operations",
        f"Pass the plain tensor that it holds. {_USE_AN_OPERATOR}",
    ),
    "Negative": (
        "is lazily negated, so its memory holds the opposite of its values",
        "Call `.resolve_neg()` on it first.",
    ),
    "ZeroTensor": ("is a zero tensor, which has no memory", "Call `.clone()` on it first."),
}
_DTYPE_NAMES = {tfloat32: "float32", float8_e4m3: "float8_e4m3fn"}

special_key = functools.partial(private.first_dispatch_key, names=tuple(_NOT_MEMORY))
"""Returns the dispatch key that makes a tensor more than its memory, if it has one."""


class TorchAdapter(Adapter["Tensor"]):
    module = "torch"
    array_class = "Tensor"
    has_streams = True
    has_graph_pools = True

    def is_dtype(self, value: object) -> TypeGuard[DTypeLike]:
        return isinstance(value, getattr(sys.modules.get("torch"), "dtype", ()))

    def describe(self, array: Tensor) -> Strided:
        _require_version()
        refuse_tracer()
        if (key := special_key(array)) is not None:
            problem, advice = _NOT_MEMORY[key]
            problem = problem.format(kind=type(array).__name__)
            raise LaunchError(f"this torch tensor {problem}", advice)
        if not (array.is_cuda or array.is_cpu):
            raise LaunchError(
                f"this torch tensor is on the device `{array.device}`",
                "Move it to the CPU or to a CUDA GPU.",
            )
        try:
            device = cuda_device(array.get_device()) if array.is_cuda else CPU
            storage = array.untyped_storage()
            shape = tuple(array.shape)
            strides = array.stride()
            has_address = bool(storage.data_ptr())
        except (RuntimeError, ValueError) as error:  # The latter is a lazy module's parameter's.
            raise LaunchError(
                f"this torch tensor is not a plain strided array ({error})",
                "Pass an ordinary dense tensor; `.to_dense()` makes one of a sparse tensor.",
            ) from None
        dtype = element_type(array.dtype)
        start = array.storage_offset() * array.itemsize
        strided = _StorageView(storage, start, dtype, shape, strides, device, array)
        pointer = strided.pointer  # which refuses a storage that has shrunk
        check_pointer(pointer if has_address else 0, dtype, shape)
        return strided

    def refuse_placeholder(self, value: object) -> None:
        if isinstance(value, getattr(sys.modules.get("torch.fx"), "Proxy", ())):
            raise LaunchError(
                "`torch.fx.symbolic_trace` passes a proxy in place of a tensor, which has no "
                "memory",
                "Make the call in a function that `torch.fx.wrap` keeps as one node, or call an "
                "operator from `cute_py.torch.operator`.",
            )

    def are_plain(self, arrays: Sequence[object]) -> bool:
        """Return whether all are ordinary tensors, which a launch plan uses without `describe`."""
        torch = sys.modules.get("torch")
        plain = {torch.Tensor, torch.nn.Parameter} if torch and arrays else set()
        return bool(plain) and plain.issuperset(map(type, arrays))

    def empty_code(
        self, like: str, layout: str, dtype: DType, constant: private.Namer
    ) -> tuple[str, str]:
        """Return the code for a new tensor beside `like`, and the attribute with its address."""
        native = constant(torch_dtype(dtype))
        return f"{like}.new_empty_strided({layout}, dtype={native})", "data_ptr()"

    def mark_written_code(self, tensors: str, constant: private.Namer) -> str:
        """Return the code that does `mark_written` for a tuple of plain tensors."""
        return f"{constant(private.version_counter())}({tensors})"

    def current_stream(self, device: Device) -> int:
        torch = sys.modules.get("torch")
        if torch is None or not torch.cuda.is_initialized():
            return plain_stream.get()
        return private.raw_stream_getter()(device.index)

    def current_gpu(self) -> Device | None:
        """Return torch's current GPU, if it has begun to use CUDA."""
        torch = sys.modules.get("torch")
        if torch is None or not torch.cuda.is_initialized():
            return None
        return Device("cuda", torch.cuda.current_device())

    def clear_error(self) -> None:
        """Clear the CUDA runtime's last error, which torch's next launch would report."""
        if self.current_gpu():
            with contextlib.suppress(RuntimeError):
                sys.modules["torch"].ones(1, device="cuda")

    def stream_handle(self, stream: Stream) -> int | None:
        # This is the class that all of torch's devices share. CUDA's own has `cuda_stream`.
        is_stream = issubclass(type(stream), getattr(sys.modules.get("torch"), "Stream", ()))
        if not is_stream or stream.device.type != "cuda":
            return None
        if (handle := getattr(stream, "native_handle", None)) is None:  # an older torch
            identity = {x: getattr(stream, x) for x in ("stream_id", "device_index", "device_type")}
            handle = sys.modules["torch"].cuda.Stream(**identity).cuda_stream
        return int(handle)

    @contextlib.contextmanager
    def side_stream(self, device: Device, spare: int) -> Iterator[int]:
        if self.current_gpu():
            cuda = sys.modules["torch"].cuda
            switch = cuda.stream(cuda.ExternalStream(spare, device.index))
        else:
            switch = super().side_stream(device, spare)
        with switch:
            yield spare

    def empty(
        self, shape: Ints, strides: Ints, dtype: DType, device: Device, like: Tensor
    ) -> Strided:
        if strides and min(strides) < 0:
            raise LaunchError(f"a torch tensor cannot have the negative strides {strides}")
        empty_strided = sys.modules["torch"].empty_strided
        tensor = empty_strided(shape, strides, dtype=torch_dtype(dtype), device=str(device))
        return Strided(tensor.data_ptr(), dtype, shape, strides, device, tensor, False)

    def view(self, block: Tensor, offset: int, model: Strided, like: Tensor) -> Tensor:
        elements = block.view(like.dtype)
        return elements.as_strided(model.shape, model.strides, offset // like.itemsize)

    def to_numpy(self, array: Tensor) -> object:
        # NumPy lacks some narrow floats, and `numpy()` forbids a tensor to be resized.
        is_narrow = array.is_floating_point() and array.itemsize < 4
        return (array.float() if is_narrow else array.clone()).numpy(force=True)

    def mark_written(self, array: Tensor) -> None:
        private.version_counter()((array,))

    def before_host_write(self, array: Tensor) -> None:
        if not private.base_of(array).is_leaf and needs_gradient(array):  # A leaf has no history.
            raise LaunchError(
                "this tensor views a result that requires a gradient, so autograd would miss a "
                "store",
                "Assign to the torch tensor itself, or store under `torch.no_grad()`.",
            )
        self.mark_written(array)

    def recorded_writer(self, array: Tensor) -> str | None:
        return origin_of(array) if needs_gradient(array) else None

    def is_readable(self, array: Tensor) -> bool:
        torch = sys.modules["torch"]
        has_memory = array.is_cpu and array.layout is torch.strided and not array.is_nested
        return has_memory and type(array).__torch_dispatch__ is torch.Tensor.__torch_dispatch__

    def placement(self, array: Tensor) -> tuple[object, ...]:
        if not self.is_readable(array):
            return super().placement(array)
        return array.shape, array.stride(), array.dtype, array.data_ptr()

    def snapshot(self, array: Tensor) -> tuple[object, ...]:
        contents: bytes | int | None
        if self.is_readable(array):
            # `numpy()` would forbid the tensor to be resized, and lacks some types.
            dense = array if array.is_contiguous() else array.detach().contiguous()
            contents = ctypes.string_at(dense.data_ptr(), dense.nbytes) if dense.data_ptr() else b""
        else:
            contents = None if array.is_inference() else private.version(array)
        return array.shape, array.dtype, array.requires_grad, contents

    def hidden_referents(self, array: Tensor, counted: set[int]) -> list[object]:
        with private.unobserved():
            base = private.base_of(array)
        if base is array or id(base) in counted or not _views_hold_their_base():
            return []
        counted.add(id(base))  # All of its views share one reference.
        return [base]


class _StorageView(Strided):
    """A view of a torch storage, which is its `anchor`.

    The tensor may be given another storage, as by `module.half()`. And a storage moves when it is
    resized, so the address is found anew at each use, as it is for torch's own views.
    """

    __slots__ = ("_end", "_start")
    anchor: UntypedStorage

    def __init__(
        self,
        storage: UntypedStorage,
        start: int,
        dtype: DType,
        shape: Ints,
        strides: Ints,
        device: Device,
        owner: object,
        limit: int | None = None,
    ) -> None:
        self.anchor = storage
        self.dtype = dtype
        self.shape = shape
        self.strides = strides
        self.device = device
        self.owner = owner
        self.readonly = False
        self._start = start
        self._end = 0 if 0 in shape else start + dtype.bytes_of(span(shape, strides)[1])
        if limit is not None:  # a tensor map may overhang its array
            self._end = min(self._end, limit)

    @property
    def pointer(self) -> int:  # type: ignore[override]
        """The address of the element (0, ..., 0)."""
        if (size := self.anchor.nbytes()) < self._end:
            raise LaunchError(
                f"this torch tensor of shape {self.shape} needs {self._end} bytes of its storage, "
                f"but that has {'been freed' if size == 0 else f'shrunk to {size}'}",
                "Use it before `resize_` takes its memory, or give the storage its size back.",
            )
        return int(self.anchor.data_ptr()) + self._start

    def view(self, offset: int, dtype: DType, shape: Ints, strides: Ints) -> Strided:
        start = self._start + self.dtype.bytes_of(offset)
        place = self.anchor, start, dtype, shape, strides
        return _StorageView(*place, self.device, self.owner, self._end)

    def pin(self) -> None:
        # `.numpy()` is the only way to make a storage refuse `resize_`, and only on the CPU.
        if self.device == CPU and self.anchor.resizable():
            torch = sys.modules["torch"]
            with private.unobserved():
                torch.empty(0, dtype=torch.uint8, device="cpu").set_(self.anchor).numpy()


def torch_dtype(dtype: DType) -> TorchDType:
    """Return the type in which torch stores `dtype`."""
    return getattr(sys.modules["torch"], _DTYPE_NAMES.get(dtype, dtype.name))


def refuse_tracer() -> None:
    """Refuse to use a tensor's memory while a graph is made, which would lack that use."""
    if (name := private.tracer()) is not None:
        raise LaunchError(
            f"{name} follows only torch's operators, so it would miss what is done here with a "
            "tensor's memory",
            _USE_AN_OPERATOR,
        )


@functools.cache
def _require_version() -> None:
    versions.require(sys.modules["torch"])


@functools.cache
def _views_hold_their_base() -> bool:
    """Return whether this torch counts a reference to a tensor's Python object for its views."""
    torch = sys.modules["torch"]
    with private.unobserved(), torch.inference_mode(False):
        base = torch.empty(1, device="cpu")
        alone = sys.getrefcount(base)
        view = base[0]
        return private.base_of(view) is base and sys.getrefcount(base) > alone
