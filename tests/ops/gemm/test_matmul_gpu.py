"""What only a GPU shows: large products, streams, graphs and dependent launches."""

import pytest

import cute_py as cute
from tests.ops.gemm.products import on_each_path

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    module.manual_seed(0)
    yield module
    module.cuda.empty_cache()


def normal(torch, *shape):
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def assert_product(torch, c, a, b):
    torch.testing.assert_close(c.double(), a.double() @ b.double(), rtol=2**-7, atol=1e-2)


@on_each_path
@pytest.mark.parametrize(
    "shape", [(4096, 4096, 4096), (4097, 4095, 4099), (16, 4096, 4096), (33000, 33000, 64)]
)
def test_large_products_repeat_bit_for_bit(torch, arch, shape):
    m, n, k = shape
    a, b = normal(torch, m, k), normal(torch, n, k).T
    with cute.target(arch):
        first = cute.matmul(a, b)
        assert all(torch.equal(first, cute.matmul(a, b)) for _ in range(4))
    rows = slice(None, None, 1 if m < 5000 else 61)
    assert_product(torch, first[rows], a[rows], b)
    assert_product(torch, first[-130:], a[-130:], b)


@on_each_path
def test_an_operand_of_over_2_to_the_31_elements(torch, arch):
    a, b = normal(torch, 2**21 + 200, 1024), normal(torch, 1024, 24)
    with cute.target(arch):
        c = cute.matmul(a, b)
        assert torch.equal(c, cute.matmul(a, b))
    for rows in slice(None, None, 997), slice(-400, None):
        assert_product(torch, c[rows], a[rows], b)


def permutations(torch, size, count):
    """Return matrices that shuffle columns, so that a long chain has an exact result."""
    orders = [torch.randperm(size, device="cuda") for _ in range(count)]
    identity = torch.eye(size, device="cuda", dtype=torch.bfloat16)
    return [identity[:, order].contiguous() for order in orders], orders


def chain(x, matrices):
    """Multiply by each in turn. Each product overwrites what the one before it reads."""
    buffers = [x.new_full(x.shape, float("nan")) for _ in range(2)]
    for index, matrix in enumerate(matrices):
        x = cute.matmul(x, matrix, buffers[index % 2])
    return x


def shuffled(x, orders):
    for order in orders:
        x = x[:, order]
    return x


# Many tiles; few, which leave room for the next kernel; a split K; and repacked operands.
CHAINS = [(4096, 2048), (256, 512), (16, 4096), (300, 1001)]


@on_each_path
@pytest.mark.parametrize(("rows", "size"), CHAINS)
def test_chains_of_dependent_products_on_two_streams_and_in_a_graph(torch, arch, rows, size):
    matrices, orders = (items * 4 for items in permutations(torch, size, 6))
    inputs = [normal(torch, rows, size) for _ in range(2)]
    with cute.target(arch):
        assert torch.equal(chain(inputs[0], matrices), shuffled(inputs[0], orders))
        torch.cuda.synchronize()
        streams, results = [torch.cuda.Stream() for _ in inputs], []
        for stream, x in zip(streams, inputs, strict=True):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(20_000_000)  # so that the launches queue up, and then overlap
                results.append(chain(x, matrices))
        torch.cuda.synchronize()
        for x, result in zip(inputs, results, strict=True):
            assert torch.equal(result, shuffled(x, orders))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = chain(inputs[0], matrices)
    for _ in range(5):
        inputs[0].normal_()
        graph.replay()
        assert torch.equal(result, shuffled(inputs[0], orders))


def normalized_residual(x, residual):
    total = x + residual
    return total, cute.RowReduction(total * total)


@pytest.mark.parametrize(("rows", "size"), CHAINS)
def test_reductions_on_two_streams_and_in_a_graph(torch, rows, size):
    """Their partial results lie in scratch memory, which calls in flight must not share."""
    weight = normal(torch, size, size)
    inputs = [normal(torch, rows, size) for _ in range(2)]

    def layer(x):
        return cute.matmul(x, weight, epilogue=normalized_residual, epilogue_inputs=(x,))

    def assert_same(found, x):
        assert all(map(torch.equal, found, layer(x)))
        exact = (x.double() @ weight.double() + x).square().sum(1)
        torch.testing.assert_close(found[1].double(), exact, rtol=1e-4, atol=0)

    layer(inputs[0])
    torch.cuda.synchronize()
    results = []
    for x in inputs:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)
            results += [(layer(x), x) for _ in range(5)]
    torch.cuda.synchronize()
    for found, x in results:
        assert_same(found, x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = layer(inputs[0])
    for _ in range(3):
        inputs[0].normal_()
        graph.replay()
        assert_same(found, inputs[0])


def test_a_layer_at_many_numbers_of_tokens(torch):
    """Most of these calls take plans that were traced ahead, for other sizes."""
    x, weight, bias = normal(torch, 2100, 1536), normal(torch, 2304, 1536), normal(torch, 2304)
    exact = x.double() @ weight.double().T + bias
    for m in [*range(1, 130, 3), *range(130, 2100, 37)]:
        found = cute.matmul(x[:m], weight.T, bias=bias)
        torch.testing.assert_close(found.double(), exact[:m], rtol=2**-7, atol=1e-2)
