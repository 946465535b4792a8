"""The state of torch's tensors, modules, optimisers and modes is watched like any other."""

from operator import setitem

import pytest

import cute_py as cute
from tests.state.programs import (
    Program,
    assert_follows,
    assert_ignores,
    in_another_thread,
    without_source,
)

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "read",
    [
        lambda t: t[1, 0].item(),
        lambda t: float(t.data.T[0][1]),
        lambda t: t.tolist()[1][0],
        lambda t: (t.detach() * 2).sum().item(),
        lambda t: t[:, 0].max().item(),
    ],
)
def test_elements(read, dtype):
    weights = torch.zeros(2, 3, dtype=dtype)
    assert_follows(
        lambda: read(weights),
        lambda: weights.add_(1),
        lambda: weights.data.add_(1),
        lambda: setitem(weights.view(torch.uint8).numpy()[1], dtype.itemsize - 1, 65),
        lambda: setattr(weights, "data", torch.full((2, 3), 50, dtype=dtype)),
    )


def test_elements_that_are_not_read():
    weights = torch.zeros(2, 3)
    assert_ignores(
        lambda: weights[0, 0].item() + weights.size(1) + len(weights) + weights.T.shape[0],
        lambda: weights[1].add_(1),
    )
    weights.resize_(100)  # which a NumPy view of it would forbid


def test_a_training_loop():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LayerNorm(2, eps=0.5))
    optimizer = torch.optim.Adam(model.parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)

    def step():
        model(torch.ones(2)).sum().backward()
        optimizer.step()

    def read():
        sizes = sum(x.numel() for x in model.parameters()) + sum(x.training for x in model)
        return scheduler.get_last_lr()[0] + model[1].eps + model[0].weight.shape[0] + sizes

    assert_ignores(read, step)
    assert_follows(read, scheduler.step, model.eval, lambda: setattr(model[1], "eps", 0.25))


def test_global_modes():
    with torch.enable_grad():
        assert_follows(lambda: torch.is_grad_enabled(), lambda: torch.set_grad_enabled(False))


@pytest.mark.parametrize(
    "read", [lambda: torch.get_default_dtype().itemsize, lambda: torch.tensor(0.1).item()]
)
def test_the_default_type(read):
    try:
        assert_follows(read, lambda: torch.set_default_dtype(torch.float64))
    finally:
        torch.set_default_dtype(torch.float32)


def test_autocast():
    tenth = torch.full((1, 1), 0.1)
    try:
        assert_follows(
            lambda: torch.mm(tenth, tenth).item(), lambda: torch.set_autocast_enabled("cpu", True)
        )
    finally:
        torch.set_autocast_enabled("cpu", False)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_tensor_on_another_device_shows_its_shape_but_not_its_elements(device):
    gain = torch.ones(3, device=device)
    assert_follows(lambda: gain.shape[0] + gain.numel(), lambda: gain.resize_(4))
    for read in (lambda: gain[0].item(), lambda: float(gain.sum()), lambda: 1 if gain[0] else 0):
        with pytest.raises(cute.TraceError, match=r"(?s)`gain` reads the elements.*as an argument"):
            Program(read)()


def test_random_numbers():
    with pytest.raises(cute.TraceError, match="`rand` reads random numbers"):
        Program(lambda: torch.rand(()).item())()
    assert_ignores(lambda: torch.rand((), generator=torch.Generator().manual_seed(1)).item())


DROPOUT, functional = torch.nn.Dropout(0.5), torch.nn.functional


@pytest.mark.parametrize(
    "draw",
    [
        lambda: torch.empty(1).exponential_(),
        lambda: functional.alpha_dropout(torch.ones(9), training=True),
        lambda: DROPOUT(torch.ones(9)),
        lambda: torch.nn.init.orthogonal_(torch.empty(2, 2)),
        lambda: torch.nn.Embedding(2, 2).weight,
        lambda: torch.distributions.Dirichlet(torch.ones(2)).sample(),
    ],
)
def test_a_draw_inside_torch_is_refused_at_the_users_line(draw):
    program = Program(lambda: draw().sum().item())
    with in_another_thread(int), pytest.raises(cute.TraceError, match="random numbers") as caught:
        program()
    assert caught.value.line == (__file__, draw.__code__.co_firstlineno)


def seeded_dropout():
    torch.manual_seed(1)
    return functional.dropout(torch.ones(99))


@pytest.mark.parametrize(
    "compute",
    [
        lambda: functional.dropout(torch.ones(9), training=False),
        lambda: functional.rrelu(-torch.ones(9)),
        lambda: functional.scaled_dot_product_attention(*torch.ones(3, 1, 1, 2, 2)),
        lambda: torch.empty(9).uniform_(generator=torch.Generator().manual_seed(1)),
        seeded_dropout,
    ],
)
def test_a_random_operator_that_repeats_is_allowed(compute):
    assert_ignores(lambda: compute().sum().item())


def test_another_thread_may_draw_meanwhile():
    with in_another_thread(lambda: torch.rand(4)):
        assert_ignores(lambda: sum(torch.ones(64, 64).sum().item() for _ in range(5)))


def test_a_function_without_source_draws_on_each_call():
    read = without_source("read = lambda: torch.empty(1).normal_().item()", torch=torch)["read"]
    program = Program(read)
    torch.manual_seed(2)
    expected = [read() for _ in range(3)]
    torch.manual_seed(2)
    assert [program() for _ in range(3)] == expected


@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16, torch.float32])
def test_a_run_time_number_in_a_tensor(dtype):
    wanted = torch.tensor([[1, 4], [4, 6]], dtype=dtype)

    @cute.kernel
    def search(found):
        found[cute.thread_idx().x] = cute.thread_idx().x in wanted

    for _ in range(2):
        search.launch(found := torch.zeros(8, dtype=torch.bool), grid=1, block=8)
        assert found.tolist() == [i in wanted for i in range(8)]
        wanted.add_(1)


def test_arithmetic_with_a_tensor_that_is_no_argument_has_advice():
    gain = torch.nn.Parameter(torch.tensor(2.0))
    for read in (lambda: cute.thread_idx().x * gain, lambda: gain + cute.thread_idx().x):
        with pytest.raises(cute.TraceError, match=r"as an argument.*`\.item\(\)`"):
            Program(read)()
