"""Every private name of torch's that cute_py uses, each with the reason why no public one does.

A new version of torch can break this file and no other. Apart from `breaks_graph` and
`skip_frames`, its functions need torch to have been imported.
"""
# torch's private names have no types, so these signatures supply them.
# mypy: no-warn-return-any

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from torch import Argument, DispatchKeySet, SymInt, Tensor
    from torch._ops import OpOverload
    from torch.library import CustomOpDef

T = TypeVar("T")
Namer = Callable[[object], str]
"""Gives an object a name in generated code."""

# Public functions exist for these, but would cost a repeated call several microseconds.


def raw_stream_getter() -> Callable[[int], int]:
    """Return the function from a GPU's index to its current stream. The public one wraps that."""
    torch = sys.modules["torch"]
    try:
        return torch._C._cuda_getCurrentRawStream
    except AttributeError:
        return lambda index: torch.cuda.current_stream(index).cuda_stream


@functools.cache
def version_counter() -> Callable[[Sequence[Tensor]], None]:
    """Return the function that marks tensors as changed, without its public Python wrapper."""
    torch = sys.modules["torch"]
    return getattr(torch._C, "_increment_version", torch.autograd.graph.increment_version)


def tensor_guard(*tensors: Tensor) -> Callable[..., bool]:
    """Return Dynamo's C++ test for tensors like these, which keeps none of them alive."""
    guards = sys.modules["torch"]._C._dynamo.guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


@functools.cache
def tensor_guards_work() -> bool:
    """Return whether `tensor_guard` still tells apart all that it must. If not, it is not used."""
    torch = sys.modules["torch"]
    x = torch.empty(4, 4, device="cpu", dtype=torch.float32)
    try:
        matches = tensor_guard(x)
        tracked = torch.empty_like(x, requires_grad=True)
        others = (x[:2], x.T, x.view(16), x.int(), x._neg_view(), x.to("meta"), tracked)
        with torch._C._IncludeDispatchKeyGuard(torch._C.DispatchKey.PreDispatch):
            misses_tracer = matches(x)
        return bool(matches(x) and not misses_tracer and not any(map(matches, others)))
    except (AttributeError, TypeError, RuntimeError):
        return False


# The dispatcher. torch has no public way to ask what watches a thread, or to step outside that.


def tracer() -> str | None:
    """Return the name of what is making a graph of this thread's torch operations, if any is."""
    internals = sys.modules["torch"]._C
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


def is_intercepted() -> bool:
    """Return whether a dispatch mode, a tracer or a transform sees this thread's operations."""
    internals = sys.modules["torch"]._C
    return bool(
        internals._len_torch_dispatch_stack()
        or internals._is_tracing()
        or internals._are_functorch_transforms_active()
        # The modes that come before the dispatcher are also modes of torch's functions.
        or (internals._is_torch_function_mode_enabled() and tracer())
    )


def is_transformed() -> bool:
    """Return whether a transform of `torch.func` is running."""
    return sys.modules["torch"]._C._are_functorch_transforms_active()


def mode_or_tangent_code(constant: Namer) -> str:
    """Return an inline test for a dispatch mode or forward-mode AD."""
    torch = sys.modules["torch"]
    modes = constant(torch._C._len_torch_dispatch_stack)
    return f"{modes}() or {constant(torch.autograd.forward_ad)}._current_level >= 0"


def first_dispatch_key(tensor: Tensor, names: tuple[str, ...]) -> str | None:
    """Return the first of these keys that a tensor has. Only its keys say what wraps it."""
    internals = sys.modules["torch"]._C
    keys = internals._dispatch_keys(tensor)
    query = keys.raw_repr(), names
    if query not in _first_keys:
        present = (name for name in names if keys.has(internals._parse_dispatch_key(name)))
        _first_keys[query] = next(present, None)
    return _first_keys[query]


_first_keys: dict[tuple[int, tuple[str, ...]], str | None] = {}


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide single operators from all modes and transforms, which would wrap or record them."""
    internals = sys.modules["torch"]._C
    with (
        internals._DisableTorchDispatch(),
        internals._DisableFuncTorch(),
        internals.DisableTorchFunction(),
    ):
        yield


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Leave dispatch modes and transforms, so that allocations have memory and autograd works."""
    torch = sys.modules["torch"]
    with (
        torch._C._DisableTorchDispatch(),
        torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack(),
    ):
        yield


def intercepting(handler: Callable[..., object], call: Callable[[], T]) -> T:
    """Make a call, in which `handler(operator, args, kwargs)` runs this thread's operators."""
    internals = sys.modules["torch"]._C
    mode = _mode_class()()
    mode.handler = handler
    internals._push_on_torch_dispatch_stack(mode)  # `with` would also set flags of the process
    try:
        return call()
    finally:
        internals._pop_torch_dispatch_stack(None)


@functools.cache
def _mode_class() -> type:
    # The documented base class of dispatch modes is in a private module.
    class Mode(sys.modules["torch"].utils._python_dispatch.TorchDispatchMode):  # type: ignore[misc]
        supports_higher_order_operators = True

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # or torch imports Dynamo, which takes seconds

        def __torch_dispatch__(
            self, operator: OpOverload, types: object, args: object = (), kwargs: object = None
        ) -> object:
            return self.handler(operator, args, kwargs or {})

    return Mode


# Autograd.


def autograd_is_active() -> bool:
    """Return False in inference mode and inside an operator. `is_grad_enabled` misses those."""
    internals = sys.modules["torch"]._C
    key = internals.DispatchKey.AutogradFunctionality
    return not internals._dispatch_tls_is_dispatch_key_excluded(key)


def in_forward_mode() -> bool:
    """Return whether a `dual_level` is open. The public way is to unpack every tensor."""
    return sys.modules["torch"].autograd.forward_ad._current_level >= 0


def version(tensor: Tensor) -> int:
    """Return torch's count of a tensor's changes, which has no public getter."""
    return tensor._version


def base_of(tensor: Tensor) -> Tensor:
    """Return the base of a view, which has no public getter, and any other tensor itself."""
    return tensor if tensor._base is None else tensor._base


def allow_new_history(view: Tensor) -> None:
    """Lift torch's refusal to follow a view from `unbind` or `chunk` once its base is written."""
    internals = sys.modules["torch"]._C._autograd
    internals._set_creation_meta(view, internals.CreationMeta.DEFAULT)


# Dynamo. `torch.compiler.disable` needs torch imported, and adds a wrapper to every call.

_REASON = (
    "cute_py's jit functions and kernels are opaque to torch.compile. For one graph, call "
    "cute_py.torch.matmul or linear, or make an operator with cute_py.torch.operator"
)


def breaks_graph(marked: T) -> T:
    """Make `torch.compile` end its graph at each call of a function, or of a class's instances.

    >>> @breaks_graph
    ... class Scale:
    ...     def __call__(self, x): ...
    """
    if isinstance(marked, type):
        # Dynamo reads the mark only on functions, but follows a TorchScript wrapper to one.
        setattr(marked, "__script_if_tracing_wrapper", True)
        setattr(marked, "__original_fn", staticmethod(_cute_py_function))
    else:
        vars(marked).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=_REASON)
    return marked


@breaks_graph
def _cute_py_function(*args: object, **kwargs: object) -> None:
    """What Dynamo finds in place of a marked class's instance. It never runs."""


@breaks_graph
def skip_frames(*functions: Callable[..., object]) -> None:
    """Stop Dynamo from compiling these functions, and all they call, after a graph break."""
    internals = getattr(sys.modules.get("torch"), "_C", None)
    frames = getattr(getattr(internals, "_dynamo", None), "eval_frame", None)
    if frames is not None and hasattr(frames, "_FrameExecStrategy"):
        skip = frames._FrameAction.SKIP
        for function in functions:
            frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


# Custom operators.


def overload_of(operator: CustomOpDef) -> OpOverload:
    """Return the entry in `torch.ops` that an operator calls, which it does not show."""
    return operator._opoverload


def parameters_of(operator: CustomOpDef) -> list[Argument]:
    """Return the parameters of an operator's schema, which has no public getter."""
    return operator._opoverload._schema.arguments


def has_backward(operator: CustomOpDef) -> bool:
    """Return whether `register_autograd` has been called, which a user may do at any time."""
    return operator._backward_fn is not None


def wrap_autograd_kernel(
    operator: CustomOpDef, wrapper: Callable[..., object], keys: Collection[str]
) -> None:
    """Run `wrapper(usual, *arguments)` at these dispatch keys, where `usual` is torch's kernel.

    `torch.library` has no hook before autograd, the last place at which tangents can be seen.
    """
    autograd = importlib.import_module("torch._library.autograd")
    usual = autograd.make_autograd_impl(operator._opoverload, operator)

    def kernel(keyset: DispatchKeySet, *arguments: object) -> object:
        return wrapper(functools.partial(usual, keyset), *arguments)

    for key in keys:
        operator._lib.impl(operator._name, kernel, key, with_keyset=True)


def is_schema_word(name: str) -> bool:
    """Return whether a schema can have a parameter `name`. Only the parser knows its keywords."""
    try:
        sys.modules["torch"]._C.parse_schema(f"f(Tensor {name}) -> ()")
    except RuntimeError:
        return False
    return True


def size_hint(size: SymInt) -> int | None:
    """Return the number that a symbol now stands for. `int` would also guard on that."""
    return size.node.hint


def key_sharding_by_all_arguments(overload: OpOverload) -> None:
    """DTensor caches a call by its tensors and ints, and has no option to add a float `eps`."""
    dispatcher = sys.modules["torch.distributed.tensor"].DTensor._op_dispatcher
    dispatcher.sharding_propagator.op_to_schema_info[overload].static_argnum = 0
