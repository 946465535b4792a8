"""What torch's transforms do with operators, and `torch.compile` with plain calls."""

import subprocess
import sys

import pytest

import cute_py as cute
from tests.devices import on_each_device
from tests.runtime.kernels import double_kernel, doubled

torch = pytest.importorskip("torch")
ours = pytest.importorskip("cute_py.torch")
forward_ad = torch.autograd.forward_ad

twice = ours.operator(
    "cute_tests::twice", doubled, torch.empty(8, device="meta"), backward=lambda g, *_: 2 * g
)
GEMM = cute.Gemm(cute.CtaTile(32, [1, 1, 1]), 16, 16, 16)


def with_dual(function, x):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(x, x))


@on_each_device
@pytest.mark.parametrize(
    "transform",
    [
        with_dual,
        lambda f, x: torch.func.jvp(f, (x,), (x,)),
        lambda f, x: torch.func.jacfwd(f)(x),
        lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
        lambda f, x: torch.func.jacrev(f)(x),
    ],
    ids=["dual", "jvp", "jacfwd", "grad", "jacrev"],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_derivatives_that_would_be_lost_are_refused(device, transform):
    w = torch.ones(8, 8, device=device)
    for function in [
        lambda x: ours.matmul(x, w),
        lambda x: ours.linear(w, w, x),
        lambda x: torch.ops.cute_py.matmul(w, x),
        twice,
    ]:
        with pytest.raises(cute.LaunchError, match="Use reverse mode"):
            transform(function, torch.ones(8, device=device))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_constants_may_come_from_operators_under_a_transform():
    x, constant = torch.ones(2, 8)
    assert torch.func.jvp(lambda x: x * twice(constant), (x,), (x,))[1].tolist() == [2] * 8
    assert torch.func.grad(lambda x: x @ twice(constant))(x).tolist() == [2] * 8


def test_vmap_has_gradients():
    x = torch.ones(2, 8, requires_grad=True)
    torch.vmap(twice)(x).sum().backward()
    assert (x.grad == 2).all()


def launched(x):
    y = torch.empty_like(x)
    double_kernel.launch(x, y, grid=1, block=32)
    return y


@cute.tile.kernel
def tile_kernel(x, y):
    cute.tile.store(y, 2 * cute.tile.load(x, 8))


def tile_launched(x):
    y = torch.empty_like(x)
    tile_kernel.launch(x, y, grid=1)
    return y


tuned = cute.autotune([{"tf32": False}])(cute.matmul)
PLAIN = {
    "matmul": (lambda x: cute.matmul(x, x, epilogue=lambda v: v + 2) + 1, 11),
    "Gemm": (lambda x: GEMM(x, x) + 1, 9),
    "tuned": (lambda x: tuned(x, x) + 1, 9),
    "jit": (lambda x: doubled(x + 1) + 1, 5),
    "launch": (lambda x: launched(x) + 1, 3),
    "tile launch": (lambda x: tile_launched(x) + 1, 3),
}


@pytest.mark.parametrize("case", PLAIN)
def test_a_plain_call_is_a_graph_break(case):
    (function, expected), files = PLAIN[case], set()
    reason = r"cute_py\.torch\.operator"
    if torch.__version__ < "2.8":  # Its Dynamo shows no reason of ours.
        reason = r"torch\.compiler\.disable"
    elif torch.__version__ >= "2.14":  # Its Dynamo gives its own reason for callable objects.
        reason += "|no traceable __call__"

    def backend(graph, examples):
        files.update(node.meta.get("stack_trace") or "" for node in graph.graph.nodes)
        return graph

    for _ in range(2):  # the slow path, and then the fast one
        torch.compiler.reset()
        with pytest.raises(Exception, match=reason):
            torch.compile(function, backend=backend, fullgraph=True)(torch.ones(8))
        assert (torch.compile(function, backend=backend)(torch.ones(8)) == expected).all()
    assert files and not any(cute.__path__[0] + "/" in text for text in files)


@pytest.mark.slow
def test_the_first_call_of_a_function_that_is_older_than_torch():
    program = """
import sys
from cute_py import matmul
assert "torch" not in sys.modules
import torch
f = torch.compile(lambda x: matmul(x, x) + 1, backend="aot_eager")
assert [f(torch.ones(n)).item() for n in (4, 4, 5)] == [5, 5, 6]
"""
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", program], check=True)
