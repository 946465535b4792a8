"""`cute_py.torch.matmul` and `linear` against torch's own, in the simulator and on a GPU."""

import pytest

import cute_py as cute
from tests.devices import on_each_device

torch = pytest.importorskip("torch")
ours = pytest.importorskip("cute_py.torch")
functional = torch.nn.functional


def small_integers(shape, device, dtype=torch.float16):
    """Return numbers whose products and sums are exact."""
    values = torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(sum(shape)))
    return values.to(device, dtype).requires_grad_()


def derivatives(function, operands):
    """Return the result, its gradients, and the gradients of those."""
    result = function(*operands)
    weights = small_integers(result.shape, result.device, result.dtype)
    first = torch.autograd.grad(result, operands, weights, create_graph=True)
    second = torch.autograd.grad(first[0].sum(), (operands[1], weights))
    return result, *first, *second


@on_each_device
@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("matmul", [(16, 8), (8, 24)]),
        ("linear", [(2, 8, 8), (16, 8), (16,)]),
        ("matmul", [(0, 8), (8, 8)]),
        ("matmul", [(8,), (2, 8, 8)]),
        *[
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("matmul", [(2, 1, 8, 8), (3, 8, 8)]),
                ("matmul", [(2, 8, 8), (8,)]),
                ("matmul", [(8,), (8,)]),
                ("linear", [(8,), (16, 8)]),
            ]
        ],
    ],
)
def test_values_and_two_derivatives(device, name, shapes):
    operands = [small_integers(shape, device) for shape in shapes]
    theirs = torch.matmul if name == "matmul" else functional.linear
    expected = derivatives(theirs, [x.detach().double().requires_grad_() for x in operands])
    found = derivatives(getattr(ours, name), operands)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_dtype=False)


@on_each_device
def test_opcheck(device):
    x, weight, bias = (small_integers(shape, device) for shape in [(2, 8, 8), (16, 8), (16,)])
    reports = [
        torch.library.opcheck(torch.ops.cute_py.linear.default, (x, weight, bias)),
        torch.library.opcheck(torch.ops.cute_py.matmul.default, (weight, x)),
    ]
    assert {outcome for report in reports for outcome in report.values()} == {"SUCCESS"}


def losses(linear, device, dtype, backend=None):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(8, 16, device=device), torch.nn.Linear(16, 8, device=device)]
    x, y = torch.randn(2, 16, 8, device=device)

    def loss(x, y):
        with torch.autocast(device, torch.bfloat16, enabled=dtype is torch.bfloat16):
            hidden = linear(x, layers[0].weight, layers[0].bias).relu()
            result = linear(hidden, layers[1].weight, layers[1].bias)
        return functional.mse_loss(result.float(), y), result

    step = torch.compile(loss, fullgraph=True, backend=backend) if backend else loss
    optimiser = torch.optim.SGD([p for layer in layers for p in layer.parameters()], lr=0.5)
    found = []
    for _ in range(4):
        optimiser.zero_grad()
        value, result = step(x, y)
        assert result.dtype is dtype
        value.backward()
        optimiser.step()
        found.append(value.item())
    return found


@on_each_device
@pytest.mark.parametrize(("dtype", "rounding"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_an_mlp_trains_under_compile_and_autocast(device, dtype, rounding):
    expected = losses(functional.linear, device, dtype)
    found = losses(ours.linear, device, dtype, "aot_eager" if device == "cpu" else "inductor")
    assert found == pytest.approx(expected, rel=rounding) and found[-1] < 0.9 * found[0]


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("name", "shapes", "message"),
    [
        ("matmul", [(2, 3), (4, 2)], "cannot multiply"),
        ("matmul", [(), (4,)], "cannot multiply"),
        ("matmul", [(2, 3, 3), (3, 3, 3)], "do not broadcast"),
        ("linear", [(2, 3), (4, 3), (3,)], "a bias"),
        ("linear", [(3, 8), (8, 4)], r"a weight \(N, K\), not \(3, 8\) and \(8, 4\)"),
    ],
)
def test_refusals(device, name, shapes, message):
    with pytest.raises(cute.LaunchError, match=message):
        getattr(ours, name)(*[torch.ones(shape, device=device) for shape in shapes])
