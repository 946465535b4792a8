"""Operators made from jit functions."""

import pytest

import cute_py as cute
from tests.devices import on_each_device
from tests.runtime.kernels import double_into, double_kernel, doubled, launch

torch = pytest.importorskip("torch")
operator = pytest.importorskip("cute_py.torch").operator
VECTOR = torch.empty(8, device="meta")


@cute.kernel
def scale_kernel(x, y, factor):
    i = cute.block_idx().x * cute.block_dim().x + cute.thread_idx().x
    if i < cute.size(y):
        y[i] = x[i % cute.size(x)] * factor


@cute.autotune([{"threads": 64}])
@cute.jit
def repeated(x, factor, threads: cute.Constexpr):
    y = cute.empty(2 * x.shape[0] if x.shape[0] < 20 else x.shape[0], like=x)
    scale_kernel.launch(x, y, factor, grid=cute.ceil_div(cute.size(y), threads), block=threads)
    return y


def repeated_backward(gradient, result, x, factor):
    return gradient.reshape(-1, x.shape[0]).sum(0) * factor, None


@cute.jit
def both(x):
    return doubled(x), doubled(doubled(x))


repeat = operator("cute_tests::repeat", repeated, VECTOR, 1.0, backward=repeated_backward)
into = operator("cute_tests::into", double_into, VECTOR, VECTOR)
pair = operator("cute_tests::pair", both, VECTOR, backward=lambda g, _, x: 2 * g[0] + 4 * g[1])


@on_each_device
def test_opcheck(device):
    x, y = torch.randn(2, 8, device=device).unbind()
    leaf = x.clone().requires_grad_()
    for made, arguments in [(repeat, (leaf, 3.0)), (into, (x.clone(), y.clone())), (pair, (leaf,))]:
        assert set(torch.library.opcheck(made, arguments).values()) == {"SUCCESS"}
    (repeat(leaf, 3.0).sum() + sum(pair(leaf)).sum()).backward()
    assert leaf.grad.tolist() == [12] * 8


def test_written_arguments_are_in_the_schema():
    assert [x.is_write for x in torch.ops.cute_tests.into.default._schema.arguments] == [
        False,
        True,
    ]


def test_a_written_argument_may_share_a_tensor_with_another():
    whole = torch.ones(2, 8)
    into(whole[0], whole[1])
    assert whole[:, 0].tolist() == [1, 2]


def test_shapes_stay_symbolic_and_branches_on_them_become_guards():
    graphs = []

    def numbered(x):
        y = repeat(x, 2.0)
        return y + torch.arange(y.shape[0])

    def backend(graph, examples):
        graphs.append(graph)
        return graph

    compiled = torch.compile(numbered, fullgraph=True, dynamic=True, backend=backend)
    for count, length in [(8, 16), (12, 24), (16, 32), (24, 24)]:
        assert compiled(torch.ones(count)).tolist() == list(range(2, 2 + length))
    assert len(graphs) == 2


def test_a_write_that_the_examples_did_not_show_is_an_error():
    @cute.jit
    def sometimes(x):
        if x.shape[0] > 8:
            launch(double_kernel, x, x)
        return doubled(x)

    made = operator("cute_tests::sometimes", sometimes, VECTOR)
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            x = torch.ones(12)
            assert made(x[:8]).tolist() == [2] * 8
            for argument in (x, x.to("meta"), x):
                with pytest.raises(cute.LaunchError, match="writes `x`"):
                    made(argument)
            assert x.tolist() == [1] * 12


def test_parameters_may_have_any_of_pythons_names():
    @cute.jit
    def named(self, größe, argument1, Ellipsis, _all_bases, *更多):
        launch(double_kernel, self, größe)
        return cute.ops.elementwise(lambda v, *s: v + sum(s), self, argument1, Ellipsis, *更多)

    def model(x):
        y = torch.empty_like(x)
        return made(self=x, Ellipsis=2.0, größe=y, argument1=1.0, _all_bases=0, 更多0=4.0) + y

    made = operator("cute_tests::named", named, VECTOR, VECTOR, 1.0, 1.0, 0, 1.0)
    for function in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        assert function(torch.ones(8)).tolist() == [10] * 8


def test_a_gemm_is_a_function_too():
    gemm, x = cute.Gemm(cute.CtaTile(32, [1, 1, 1]), 16, 16, 16), torch.arange(16.0).view(4, 4)
    assert torch.equal(operator("cute_tests::gemm", gemm, x, x)(x, x), x @ x)


@pytest.mark.parametrize("count", [1, 3])
def test_a_wrong_number_of_gradients(count):
    made = operator(
        f"cute_tests::count{count}", repeated, VECTOR, 1.0, backward=lambda *_: [None] * count
    )
    with pytest.raises(cute.LaunchError, match=f"returns {count} values for 2 arguments"):
        made(torch.ones(8, requires_grad=True), 2.0).sum().backward()


@cute.jit
def returns_its_argument(x):
    return x


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("scale", doubled, VECTOR), "a name like"),
        (("cute_tests::bad", print, VECTOR), "@cute.jit"),
        (("cute_tests::bad", doubled), "needs examples"),
        (("cute_tests::bad", double_into, VECTOR, [1]), "cannot take a list"),
        (("cute_tests::bad", returns_its_argument, VECTOR), "no argument"),
        (("cute_tests::bad", double_into, VECTOR, VECTOR), "no gradient"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(cute.TraceError, match=message):
        operator(*arguments, backward=print)
