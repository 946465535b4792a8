"""torch's tensors, read directly. Many of them only look like memory, and those are refused."""

from __future__ import annotations

import sys
from typing import Any

from cute_py.errors import LaunchError
from cute_py.tensor.dlpack.libraries import check_pointer, cuda_device, element_type
from cute_py.tensor.dtypes import DType
from cute_py.tensor.storage import CPU, Device, Strided, span

USE_AN_OPERATOR = (
    "Call an operator instead: one of cute_py.torch, or your own from `cute_py.torch.operator`."
)

# By dispatch key, the tensors whose values are not what their memory holds, and the way out.
_NOT_MEMORY = {
    "FuncTorchBatched": ("is batched by `torch.vmap`", USE_AN_OPERATOR),
    "FuncTorchGradWrapper": (
        "is wrapped by a transform of `torch.func`",
        "Call the kernel in a `torch.autograd.Function` that has a `setup_context`.",
    ),
    "Functionalize": ("is a functional tensor", USE_AN_OPERATOR),
    "Python": (
        "is a {kind}, which defines its own operations",
        f"Pass the plain tensor that it holds. {USE_AN_OPERATOR}",
    ),
    "Negative": (
        "is lazily negated, so its memory holds the opposite of its values",
        "Call `.resolve_neg()` on it first.",
    ),
    "ZeroTensor": ("is a zero tensor, which has no memory", "Call `.clone()` on it first."),
}


class InStorage(Strided):
    """A view of a torch storage, which is its `anchor`.

    The tensor may be given another storage, as by `module.half()`. And a storage moves when it is
    resized, so the address is found anew at each use, as it is for torch's own views.
    """

    __slots__ = ("_end", "_start")
    anchor: Any

    def __init__(
        self,
        storage: Any,
        start: int,
        dtype: DType,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        device: Device,
        owner: object,
    ) -> None:
        self.anchor, self.owner, self.device, self.readonly = storage, owner, device, False
        self.dtype, self.shape, self.strides = dtype, shape, strides
        self._start = start
        self._end = 0 if 0 in shape else start + span(shape, strides)[1] * dtype.bytes

    @property
    def pointer(self) -> int:  # type: ignore[override]
        """The address of the element (0, ..., 0)."""
        if (size := self.anchor.nbytes()) < self._end:
            raise LaunchError(
                f"this torch tensor of shape {self.shape} needs {self._end} bytes of its storage, "
                f"but that has {'been freed' if size == 0 else f'shrunk to {size}'}",
                "Use it before `resize_` takes its memory, or give the storage its size back.",
            )
        return self.anchor.data_ptr() + self._start

    def view(
        self, offset: int, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> Strided:
        start = self._start + offset * self.dtype.bytes
        return InStorage(self.anchor, start, dtype, shape, strides, self.device, self.owner)

    def pin(self) -> None:
        # `.numpy()` is the only way to make a storage refuse `resize_`, and only on the CPU.
        if self.device == CPU and self.anchor.resizable():
            torch = sys.modules["torch"]
            with torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
                torch.empty(0, dtype=torch.uint8, device="cpu").set_(self.anchor).numpy()


_special_keys: dict[int, str | None] = {}  # by the bits of a set of dispatch keys


def describe_torch(tensor: Any) -> Strided:
    """Describe a torch tensor, whether or not it requires a gradient."""
    refuse_tracer()
    if (key := special_key(tensor)) is not None:
        problem, advice = _NOT_MEMORY[key]
        raise LaunchError(f"this torch tensor {problem.format(kind=type(tensor).__name__)}", advice)
    try:
        device = _device_of(tensor)
        storage, shape, strides = tensor.untyped_storage(), tuple(tensor.shape), tensor.stride()
        has_address = bool(storage.data_ptr())
    except (RuntimeError, ValueError) as error:  # The latter is a lazy module's parameter's.
        raise LaunchError(
            f"this torch tensor is not a plain strided array ({error})",
            "Pass an ordinary dense tensor; `.to_dense()` makes one of a sparse tensor.",
        ) from None
    dtype = element_type(tensor.dtype)
    start = tensor.storage_offset() * dtype.bytes
    strided = InStorage(storage, start, dtype, shape, strides, device, tensor)
    check_pointer(strided.pointer * has_address, dtype, shape)
    return strided


def _device_of(tensor: Any) -> Device:
    if tensor.is_cuda:
        return cuda_device(tensor.get_device())
    if tensor.is_cpu:
        return CPU
    raise LaunchError(
        f"this torch tensor is on the device `{tensor.device}`",
        "Move it to the CPU or to a CUDA GPU.",
    )


def special_key(tensor: Any) -> str | None:
    """Return the dispatch key that makes a tensor more than its memory, if it has one."""
    internals = sys.modules["torch"]._C
    keys = internals._dispatch_keys(tensor)
    if (bits := keys.raw_repr()) not in _special_keys:
        present = (key for key in _NOT_MEMORY if keys.has(internals._parse_dispatch_key(key)))
        _special_keys[bits] = next(present, None)
    return _special_keys[bits]


def tracer() -> str | None:
    """Return the name of what is making a graph of this thread's torch operations, if any is."""
    torch = sys.modules["torch"]
    internals = torch._C
    if internals._is_tracing():
        return "`torch.jit.trace`"
    if internals._dispatch_tls_is_dispatch_key_included(internals.DispatchKey.PreDispatch):
        return "`make_fx` or `torch.export`"
    if not internals._len_torch_dispatch_stack():
        return None
    modes = internals._TorchDispatchModeKey
    if any(internals._get_dispatch_mode(key) for key in (modes.PROXY, modes.FUNCTIONAL)):
        return "`make_fx` or `torch.export`"
    return "a `FakeTensorMode`" if internals._get_dispatch_mode(modes.FAKE) else None


def refuse_tracer() -> None:
    """Refuse to use a tensor's memory while a graph is made, which would lack that use."""
    if (name := tracer()) is not None:
        raise LaunchError(
            f"{name} follows only torch's operators, so it would miss what is done here with a "
            "tensor's memory",
            USE_AN_OPERATOR,
        )


def refuse_proxy(value: object) -> None:
    """Refuse what `torch.fx.symbolic_trace` passes in place of a tensor."""
    if isinstance(value, getattr(sys.modules.get("torch.fx"), "Proxy", ())):
        raise LaunchError(
            "`torch.fx.symbolic_trace` passes a proxy in place of a tensor, which has no memory",
            "Make the call in a function that `torch.fx.wrap` keeps as one node, or call an "
            "operator from `cute_py.torch.operator`.",
        )
