"""Plain calls under torch's tracers, dispatch modes and transforms are right or refused."""

import subprocess
import sys

import pytest

import cute_py as cute
from tests.devices import on_each_device
from tests.runtime.kernels import double_into, doubled

torch = pytest.importorskip("torch")
from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore:.*torch.jit", "ignore:.*performance drop"
)


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


TRACERS = {
    "make_fx": lambda f, x: make_fx(f)(x),
    "pre_dispatch": lambda f, x: make_fx(f, pre_dispatch=True)(x),
    "symbolic": lambda f, x: make_fx(f, tracing_mode="symbolic")(x),
    "jit.trace": lambda f, x: torch.jit.trace(f, x, check_trace=False),
    "export": lambda f, x: torch.export.export(Model(f), (x,), strict=False).module(),
}
by_each_tracer = pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)


def ready(x):
    return cute.ops.layer_norm(cute.ops.softmax(cute.matmul(x, x, bias=0.5)), x[0])


def planned(function, x):
    for _ in range(3):  # Repeat calls take a shortcut.
        function(x)
    return lambda x: function(x)


@on_each_device
@by_each_tracer
def test_a_graph_has_the_operators_of_ready_kernels(device, trace):
    x, y = torch.randn(2, 8, 8, generator=torch.Generator().manual_seed(0)).to(device)
    graph = trace(planned(ready, x), x)
    expected = torch.nn.functional.layer_norm((y @ y + 0.5).softmax(-1), (8,), y[0])
    torch.testing.assert_close(graph(y), expected, rtol=1e-4, atol=1e-4)


@on_each_device
@by_each_tracer
def test_a_graph_that_would_lack_a_kernel_is_refused(device, trace):
    x, state = torch.ones(2, 8, 8, device=device).unbind()
    view = cute.from_dlpack(state)
    for function in (
        doubled,
        lambda x: cute.matmul(x, x, epilogue=abs),
        lambda x: (double_into(state, state), x + 1)[1],
        lambda x: (double_into(view, view), x + 1)[1],
        lambda x: x + cute.to_host(x)[0, 0],
    ):
        function, before = planned(function, x), state.clone()
        with pytest.raises(cute.LaunchError, match="follows only torch's operators"):
            trace(function, x)
        assert torch.equal(state, before)


def test_a_fake_mode_gets_shapes_or_a_refusal():
    real = torch.ones(8, 8)
    function = planned(doubled, real)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert cute.matmul(torch.ones(3, 8), real).shape == (3, 8)
        with pytest.raises(cute.LaunchError, match="FakeTensorMode"):
            function(real)


def test_another_mode_sees_operators_and_cannot_spoil_other_calls():
    seen = []

    class OnMeta(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {}).to("meta")

    x = torch.ones(8, 8)
    function, softmax = planned(doubled, x), planned(cute.ops.softmax, x)
    with OnMeta():
        result, _ = function(x), softmax(x)
    assert seen == [torch.ops.cute_py.softmax.default] and (result == 2).all()


def test_transforms():
    x, constant = torch.arange(16.0).view(2, 8), torch.ones(8)
    function = planned(doubled, constant)
    for transform in (torch.vmap, torch.func.functionalize):
        torch.testing.assert_close(transform(lambda x: cute.ops.softmax(x))(x), x.softmax(-1))
        with pytest.raises(cute.LaunchError, match="Call an operator"):
            transform(function)(x)
    for inner, message in ((function, "torch.func"), (cute.ops.softmax, "Use reverse mode")):
        with pytest.raises(cute.LaunchError, match=message):
            torch.func.grad(lambda x, inner=inner: inner(x).sum())(constant)
    assert torch.func.grad(lambda x: x @ function(constant))(x[0]).tolist() == [2] * 8
    parameter = torch.nn.Parameter(constant)
    with pytest.raises(cute.LaunchError, match="has none"):
        torch.vmap(lambda x: x * function(parameter))(x).sum().backward()


@pytest.mark.slow
def test_an_export_may_be_the_first_to_use_the_library():
    program = """
import torch, cute_py as cute
class Model(torch.nn.Module):
    def forward(self, x):
        return cute.ops.softmax(x)
x = torch.ones(4)
assert torch.export.export(Model(), (x,), strict=False).module()(x).tolist() == [0.25] * 4
assert cute.ops.elementwise(lambda v: cute.math.maximum(v, 3), x).tolist() == [3] * 4
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    "attempt",
    [
        lambda x: make_fx(doubled)(x),
        lambda x: torch.vmap(doubled)(x),
        lambda x: torch.from_dlpack(doubled(cute.from_dlpack(x.requires_grad_()))),
    ],
)
def test_a_refusal_under_torchs_code_names_the_users_line(attempt):
    with pytest.raises(cute.CuteError) as caught:
        attempt(torch.ones(2, 4))
    assert caught.value.line == (__file__, attempt.__code__.co_firstlineno)


@torch.fx.wrap
def doubled_in_one_node(x):
    return doubled(x)


def test_symbolic_trace_is_refused_with_a_way_out():
    for call in (doubled, cute.ops.softmax):
        with pytest.raises(cute.LaunchError, match=r"(?s)symbolic_trace.*torch\.fx\.wrap"):
            torch.fx.symbolic_trace(Model(call))
    graph = torch.fx.symbolic_trace(lambda x: doubled_in_one_node(x))
    assert graph(torch.ones(2)).tolist() == [2, 2]
