"""The operators for softmax and the norms, against torch's own in float64."""

import pytest

import cute_py as cute
from tests.devices import on_each_device

torch = pytest.importorskip("torch")
ours = pytest.importorskip("cute_py.torch")
functional = torch.nn.functional

THEIRS = {
    "softmax": lambda x, dim=-1: x.softmax(dim),
    "layer_norm": lambda x, *weights: functional.layer_norm(x, x.shape[-1:], *weights),
    "rms_norm": lambda x, weight=None: functional.rms_norm(x, x.shape[-1:], weight, 1e-6),
}
WEIGHTS = {"softmax": 0, "layer_norm": 2, "rms_norm": 1}
each_operation = pytest.mark.parametrize("name", THEIRS)


def normal(shape, device="cpu", dtype=torch.float32, seed=0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.to(device, dtype).requires_grad_()


def operands(name, shape, device="cpu", dtype=torch.float32, weights=torch.float32):
    others = [normal(shape[-1:], device, weights, 1 + i) for i in range(WEIGHTS[name])]
    return [normal(shape, device, dtype), *others]


def derivatives(function, arguments, gradient):
    result = function(*arguments)
    wanted = [x for x in arguments if getattr(x, "requires_grad", False)]
    return result, *torch.autograd.grad(result, wanted, gradient.to(result.dtype))


def check(name, arguments, function=None, gradient=None):
    x = arguments[0]
    gradient = normal(x.shape, x.device, x.dtype, 9).detach() if gradient is None else gradient
    wide = [a.double() if isinstance(a, torch.Tensor) else a for a in arguments]
    found = derivatives(function or getattr(ours, name), arguments, gradient)
    for result, exact in zip(found, derivatives(THEIRS[name], wide, gradient), strict=True):
        tolerance = 2e-5 if x.dtype is torch.float32 else 2 * torch.finfo(x.dtype).eps
        scale = float(exact.detach().abs().max()) if exact.numel() else 0
        torch.testing.assert_close(result.double(), exact, rtol=0, atol=tolerance * scale + 1e-7)
    return found


@on_each_device
@each_operation
@pytest.mark.parametrize(
    ("shape", "dtype", "weights"),
    [
        ((2, 9, 40), torch.bfloat16, torch.bfloat16),
        ((3, 131), torch.float32, torch.float32),
        ((0, 8), torch.float16, torch.float32),
    ],
)
def test_results_and_gradients(device, name, shape, dtype, weights):
    check(name, operands(name, shape, device, dtype, weights))


@pytest.mark.gpu
@each_operation
@pytest.mark.parametrize("length", [8200, 70_001])
def test_gradients_of_long_rows_repeat(name, length):
    arguments = operands(name, (300, length), "cuda", torch.bfloat16)
    assert all(map(torch.equal, check(name, arguments), check(name, arguments)))


@pytest.mark.slow
@each_operation
@pytest.mark.parametrize("length", [8200, 70_001])
def test_the_gradient_of_a_long_row(name, length):
    x, *weights = operands(name, (1, length), dtype=torch.bfloat16)
    check(name, [x, *(weight.detach() for weight in weights)])


@on_each_device
def test_softmax_along_another_dim(device):
    check("softmax", [normal((2, 5, 3), device), -2])


def test_a_large_mean_a_strided_x_and_a_broadcast_gradient():
    x, weight, bias = operands("layer_norm", (3, 20))
    strided = (x.T.contiguous() + 1e5).T
    check("layer_norm", [strided, weight, bias], gradient=torch.arange(20.0).expand(3, 20))


def test_weights_may_be_missing_or_frozen():
    x, weight, bias = operands("layer_norm", (3, 8))
    check("layer_norm", [x, None, bias])
    check("layer_norm", [x, weight.detach()])
    check("rms_norm", [x])


@pytest.mark.slow
@each_operation
def test_opcheck(name):
    last = -1 if name == "softmax" else 1e-5
    torch.library.opcheck(getattr(torch.ops.cute_py, name), (*operands(name, (3, 8)), last))


@pytest.mark.slow
@each_operation
def test_compiles_to_one_graph_with_dynamic_sizes(name):
    compiled = torch.compile(getattr(ours, name), backend="aot_eager", fullgraph=True, dynamic=True)
    for shape in [(3, 8), (5, 12)]:
        check(name, operands(name, shape), compiled)


@each_operation
def test_other_derivatives_are_refused(name):
    x, function = normal((2, 8)), getattr(ours, name)
    (gradient,) = torch.autograd.grad(function(x), x, x.detach(), create_graph=True)
    with pytest.raises(cute.LaunchError, match="no second derivative"):
        gradient.sum().backward()
    with pytest.raises(cute.LaunchError, match="no forward-mode"):
        torch.func.jvp(function, (x.detach(),), (x.detach(),))


def test_wrong_arguments_are_named():
    with pytest.raises(cute.LaunchError, match="not a float"):
        ours.layer_norm(normal((2, 8)), 1e-5)
    with pytest.raises(cute.LaunchError, match="`weight` has the shape"):
        ours.rms_norm(normal((2, 8)), normal(7))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_eps_of_none_is_torchs(dtype):
    x = torch.full((2, 8), 1e-4, dtype=dtype)
    expected = functional.rms_norm(x, (8,))
    for rms_norm in (ours.rms_norm, cute.ops.rms_norm):
        torch.testing.assert_close(rms_norm(x), functional.rms_norm(x, (8,), eps=1e-6))
        torch.testing.assert_close(rms_norm(x, eps=None), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ours.softmax(x, None), "an int as `dim`"),
        (lambda x: ours.softmax(x, 1.0), "an int as `dim`"),
        (lambda x: ours.softmax(x, 2), "from -2 to 1"),
        (lambda x: ours.layer_norm(x, eps=None), "a number as `eps`"),
        (lambda x: ours.rms_norm(x, eps="small"), "a number as `eps`"),
        (lambda x: ours.rms_norm(x, eps=-1), "at least 0"),
        (lambda x: ours.rms_norm(x.double()), "`x` is float64"),
        (lambda x: ours.rms_norm(x, [8]), "normalized_shape"),
        (lambda x: ours.layer_norm(x, x.shape[-1:], x[0], x[1]), "normalized_shape"),
        (lambda x: cute.ops.layer_norm(x, x.shape[-1:]), "normalized_shape"),
        (lambda x: ours.matmul(x, x), "cannot multiply"),
        (lambda x: ours.linear(x, x[0]), "linear takes a weight"),
        (lambda x: ours.matmul(x.to("meta"), x.to("meta")), "cannot multiply"),
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_mistakes_are_named_at_the_users_line(call, message, mode):
    with mode(), pytest.raises(cute.LaunchError, match=message) as raised:
        call(torch.ones(2, 8))
    assert raised.value.line == (__file__, call.__code__.co_firstlineno)
