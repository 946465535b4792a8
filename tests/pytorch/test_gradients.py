"""A plain call on tensors that require a gradient records one, or raises in `backward`."""

import dataclasses
import gc
import weakref

import pytest

import cute_py as cute
from cute_py import tile
from tests.devices import on_each_device
from tests.runtime.kernels import double_into, double_kernel, doubled, launch

torch = pytest.importorskip("torch")
from torch.autograd import forward_ad  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from cute_py.torch import operator  # noqa: E402

NO_GRADIENT = r"(?s)has none.*cute_py\.torch\.operator.*autograd\.Function"
MATRICES = [(3, 8), (8, 4)]


def leaves(*shapes, device="cpu", dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    values = (torch.randint(-3, 4, shape, generator=generator) for shape in shapes)
    return [x.to(device, dtype).requires_grad_() for x in values]


def with_bias(a, b, bias):
    return cute.matmul(a, b, bias=bias)


RECORDED = {
    "matmul": (cute.matmul, torch.matmul, MATRICES),
    "batches": (cute.matmul, torch.matmul, [(2, 1, 3, 8), (2, 8, 4)]),
    "vectors": (cute.matmul, torch.matmul, [(8,), (8,)]),
    "keywords": (lambda a, b: cute.matmul(b=b, a=a, out=None), torch.matmul, MATRICES),
    "bias": (with_bias, lambda a, b, c: a @ b + c, [*MATRICES, (4,)]),
    "column": (with_bias, lambda a, b, c: a @ b + c, [*MATRICES, (3, 1)]),
    "number": (lambda a, b: with_bias(a, b, 0.5), lambda a, b: a @ b + 0.5, MATRICES),
    "tf32": (lambda a, b: cute.matmul(a, b, tf32=True), torch.matmul, MATRICES),
    "out_dtype": (
        lambda a, b: cute.matmul(a.half(), b.half(), out_dtype="f32"),
        torch.matmul,
        MATRICES,
    ),
    "softmax": (lambda x: cute.ops.softmax(x, 0), lambda x: x.softmax(0), [(3, 8)]),
    "layer_norm": (
        cute.ops.layer_norm,
        lambda x, *weights: functional.layer_norm(x, (8,), *weights),
        [(3, 8), (8,), (8,)],
    ),
    "rms_norm": (
        lambda x, weight: cute.ops.rms_norm(x, weight, eps=0.5),
        lambda x, weight: functional.rms_norm(x, (8,), weight, 0.5),
        [(3, 8), (8,)],
    ),
}


@on_each_device
@pytest.mark.parametrize(("ours", "theirs", "shapes"), RECORDED.values(), ids=RECORDED)
def test_ready_kernels_with_an_operator_record_the_gradient(device, ours, theirs, shapes):
    inputs, exact = leaves(*shapes, device=device), leaves(*shapes, dtype=torch.float64)
    with torch.no_grad():
        plain = [ours(*inputs) for _ in range(3)][-1]  # Repeat calls take a shortcut.
    found, expected = ours(*inputs), theirs(*exact)
    assert torch.equal(found, plain) and not plain.requires_grad
    (weights,) = leaves(expected.shape)
    gradients = torch.autograd.grad(found, inputs, weights.to(found))
    truths = torch.autograd.grad(expected, exact, weights.double())
    for value, truth in zip((found, *gradients), (expected, *truths), strict=True):
        torch.testing.assert_close(value.cpu().double(), truth, rtol=1e-5, atol=1e-5)


def test_matmul_has_a_second_derivative():
    a, b, bias = leaves((2, 2), (2, 2), (2, 1), dtype=torch.float64)
    assert torch.autograd.gradgradcheck(with_bias, (a, b, bias), fast_mode=True)


@dataclasses.dataclass(frozen=True)
class Pair:
    first: object
    second: object


@cute.jit
def nested(pair):
    return {"results": [doubled(doubled(pair.second[0]))]}


@tile.kernel
def copy_tile(x, y):
    tile.store(y, tile.load(x, (8, 8)))


def written_by(write):
    def function(x):
        out = torch.zeros_like(x)
        write(x, out)
        return out

    return function


def attention(x):
    q = x.half().repeat(1, 8)[None, None]
    return cute.ops.attention(q, q, q)


def sparse_product(make):
    return lambda x: cute.spmm(make(x), x.detach())


def diagonal(x):
    return cute.SparseTensor(x[0], (range(9), range(8)), (8, 8))


def pruned(x):
    return cute.SparseTensor.from_dense(x.half().triu(7), "2:4")


WITHHELD = {
    "jit": doubled,
    "epilogue": lambda x: cute.matmul(x, x, epilogue=abs),
    "scale": lambda x: cute.matmul(x.detach(), x.detach(), scale_a=x[0]),
    "Gemm": lambda x: cute.Gemm(cute.CtaTile(32, [1, 1, 1]), 16, 16, 16)(x, x),
    "attention": attention,
    "transpose": cute.ops.transpose,
    "CSR values": sparse_product(diagonal),
    "CSR from dense": sparse_product(cute.SparseTensor.from_dense),
    "torch's CSR": sparse_product(lambda x: cute.SparseTensor.from_csr(x.to_sparse_csr())),
    "2:4 to dense": lambda x: pruned(x).to_dense(),
    "nested": lambda x: nested(Pair(1, (x,)))["results"][0],
    "compiled": lambda x: cute.compile(doubled, x)(x),
    "out": written_by(lambda x, out: cute.ops.softmax(x, out=out)),
    "launch": written_by(lambda x, out: launch(double_kernel, x, out)),
    "tile": written_by(lambda x, out: copy_tile.launch(x, out, grid=1)),
    "row": written_by(lambda x, out: double_into(x[0], out.unbind()[1])),
    "views": written_by(lambda *both: double_into(*map(cute.from_dlpack, both))),
    "view's result": written_by(lambda x, out: double_into(doubled(cute.from_dlpack(x)), out)),
    "in place": lambda x: cute.ops.gelu(y := cute.matmul(x, x), out=y),
}


@on_each_device
@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("function", WITHHELD.values(), ids=WITHHELD)
def test_any_other_result_raises_in_backward(device, function):
    (x,) = leaves((8, 8), device=device)
    expected = [function(x.detach()) for _ in range(3)][-1]
    assert not expected.requires_grad
    for differentiate in (torch.Tensor.backward, lambda loss: torch.autograd.grad(loss, x)):
        result = function(x)
        assert torch.equal(result, expected)
        with pytest.raises(cute.LaunchError, match=NO_GRADIENT) as raised:
            differentiate(result.sum() + x.sum())
        assert raised.value.line.file.startswith(__file__.partition("pytorch")[0])
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not function(x).requires_grad


def test_a_flag_that_changes_between_calls_is_seen():
    x = torch.ones(4)
    for flag in [False] * 3 + [True] * 3 + [False, True]:
        assert doubled(x.requires_grad_(flag)).requires_grad == flag


def test_results_that_cannot_depend_on_the_input_need_no_gradient():
    @cute.jit
    def several(x, constant):
        twice = cute.empty(x.shape, like=x)
        double_into(constant, twice)
        return x, twice, cute.ops.elementwise(lambda v: v > 0, x)

    (x,) = leaves((4,))
    same, twice, signs = several(x, torch.ones(4))
    (same * twice * signs).sum().backward()
    assert same is x and torch.equal(x.grad, 2.0 * (x > 0))


def test_a_buffer_is_written_again_and_again_without_a_growing_history():
    (x, other), buffer = leaves((4,), (4,)), torch.zeros(3, 4)
    rows = buffer.unbind()
    double_into(x, rows[0])
    node = buffer.grad_fn
    for row in (*rows, buffer[1]):
        double_into(x, row)
    assert buffer.grad_fn is node and torch.equal(rows[2] + 0, 2 * x)
    double_into(other, buffer[0])
    for source in (x, other):
        with pytest.raises(cute.LaunchError, match=NO_GRADIENT):
            torch.autograd.grad(buffer.sum() + source.sum(), source)


def test_a_result_keeps_no_input_alive():
    x = leaves((4,))[0] + 1
    result, alive = doubled(x), weakref.ref(x.untyped_storage())
    del x
    gc.collect()
    assert alive() is None and result.requires_grad


def test_an_inference_tensor_takes_no_result_that_needs_a_gradient():
    with torch.inference_mode():
        out = torch.zeros(4)
    with pytest.raises(cute.LaunchError, match="made in inference mode"):
        double_into(*leaves((4,)), out)
    assert not out.any()


def test_a_result_does_not_leave_through_dlpack_unnoticed():
    (x,) = leaves((4,))
    result = doubled(cute.from_dlpack(x))
    with pytest.raises(cute.LaunchError, match="DLPack would drop"):
        torch.from_dlpack(result)
    with torch.no_grad():
        assert torch.equal(torch.from_dlpack(result), 2 * x)


def test_a_store_from_python_is_seen():
    (x,), saved = leaves((4,)), torch.ones(4)
    product = x * saved
    with pytest.raises(cute.LaunchError, match="would miss a store"):
        cute.from_dlpack(product)[0] = 5
    cute.from_dlpack(saved)[0] = 5
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


class Square(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return cute.ops.elementwise(lambda v: v * v, x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        return cute.ops.elementwise(lambda v, g: 2 * v * g, *ctx.saved_tensors, gradient)

    @staticmethod
    def jvp(ctx, tangent):
        return Square.backward(ctx, tangent)


class Substitute(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, value: value.clone())
    backward = staticmethod(lambda ctx, gradient: (2 * gradient, None))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_function_supplies_the_derivatives_that_it_has():
    (x,) = leaves((4,))
    (gradient,) = torch.autograd.grad(Square.apply(x).sum(), x, create_graph=True)
    assert torch.equal(gradient, 2 * x)
    with pytest.raises(cute.LaunchError, match=NO_GRADIENT):
        (gradient + x).sum().backward()
    with forward_ad.dual_level():
        dual = Square.apply(forward_ad.make_dual(x.detach(), torch.ones(4)))
        assert torch.equal(forward_ad.unpack_dual(dual).tangent, 2 * x)
    assert torch.autograd.grad(Substitute.apply(x, doubled(x)).sum(), x)[0].tolist() == [2] * 4


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("function", [doubled, cute.ops.softmax, WITHHELD["views"]])
def test_a_tangent_is_refused(function):
    x = torch.ones(4)
    expected = [function(x) for _ in range(3)][-1]
    with forward_ad.dual_level():
        assert torch.equal(function(x), expected)
        with pytest.raises(cute.LaunchError, match="no forward-mode derivative"):
            function(forward_ad.make_dual(x, x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints(reentrant):
    a, b = leaves(*MATRICES)
    checkpoint(cute.matmul, a, b, use_reentrant=reentrant).sum().backward()
    assert torch.equal(a.grad, b.sum(1).expand(3, 8))
    result = checkpoint(lambda x: doubled(x) + x, a, use_reentrant=reentrant)
    with pytest.raises(cute.LaunchError, match=NO_GRADIENT):
        result.sum().backward()


VECTOR = torch.empty(4, device="meta")
twice = operator("gradients::twice", doubled, VECTOR)
twice_into = operator("gradients::twice_into", double_into, VECTOR, VECTOR)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("function", [twice, written_by(twice_into), doubled])
def test_operators_without_backward_and_compiled_calls_raise_there_too(function, compiles):
    def model(x):
        return function(x * 1) + x

    (x,) = leaves((4,))
    torch.compiler.reset()
    result = (torch.compile(model, backend="aot_eager") if compiles else model)(x)
    assert torch.equal(result, 3 * x)
    with pytest.raises(cute.LaunchError, match=NO_GRADIENT):
        result.sum().backward()


def test_a_compiled_model_gets_the_gradient_of_a_ready_kernel():
    a, b = leaves(*MATRICES)
    torch.compiler.reset()
    torch.compile(lambda a: cute.matmul(2 * a, b).sum(), backend="aot_eager")(a).backward()
    assert torch.equal(a.grad, 2 * b.sum(1).expand(3, 8))


@pytest.mark.parametrize(
    ("convert", "why"),
    [(cute.from_dlpack, "cute.from_dlpack"), (lambda b: b.detach().numpy(), "another library's")],
)
def test_backward_names_the_array_that_kept_a_call_from_its_operator(convert, why):
    a, b = leaves(*MATRICES)
    with pytest.raises(cute.LaunchError, match=f"`b` is .*{why}"):
        cute.matmul(a, convert(b)).sum().backward()


def test_backward_names_a_ready_kernel_as_its_user_does():
    (b,) = leaves((2, 3))
    with pytest.raises(cute.LaunchError, match="this call of spmm,"):
        cute.spmm(cute.SparseTensor.from_dense(torch.eye(2)), b).sum().backward()
