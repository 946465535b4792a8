"""`Tensor.map`, and the lambdas that it has to find in their files."""

import functools
import math

import numpy as np
import pytest

import cute_py as cute
from tests.devices import on_each_device, run
from tests.dsl.tracing import traced

X = np.linspace(-3, 3, 16, dtype=np.float32)


def clipped(x, top=1):
    if x > top:
        return top
    if x < -2:
        x = -x
    return x


def leaky(slope):
    return lambda x: x if x > 0 else slope * x


def halved_until_small(x):
    while abs(x) > 0.5:
        x /= 2
    return x


class Shrink:
    def __call__(self, x):
        return 0 if -1 < x < 1 else x


# fmt: off
FUNCTIONS = (
    cute.math.tanh, abs, lambda x: max(x, 0), lambda x: min(x, 0), leaky(0.1), clipped,
    (lambda a: lambda x: a if x > a and x < 2 else -x)(0.5), lambda x: 7, Shrink(),
    Shrink().__call__,
    functools.partial(clipped, top=2), functools.partial(max, 0.5), halved_until_small,
    lambda x, unused=lambda y: y or 1: (
        x * x if not x > 0
        else 2 - x
    ),
)
# fmt: on


@cute.kernel
def map_each(x, out, functions):
    for row, function in enumerate(functions):
        out[row, None].store(x.load().map(function).to(out.dtype))


@cute.jit
def mapped(x, out, functions):
    fixed = (
        cute.make_tensor(x, 16),
        cute.make_tensor(out, cute.Layout((len(functions), 16), (16, 1))),
    )
    map_each.launch(*fixed, functions, grid=1, block=1)


@on_each_device
def test_any_function_keeps_its_meaning(device):
    out = np.zeros((len(FUNCTIONS) + 1, 16), np.float32)
    run(device, mapped, X, out, (*FUNCTIONS, cute.jit(clipped)))
    expected = [[function(float(x)) for x in X] for function in (*FUNCTIONS, clipped)]
    np.testing.assert_allclose(out, expected, rtol=1e-5)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_host_tensors(function):
    result = cute.from_dlpack(X.reshape(4, 4).T).map(function).numpy()
    assert result.dtype == np.float32
    np.testing.assert_allclose(result.T.ravel(), [function(float(x)) for x in X], rtol=1e-5)


def test_a_straight_line_is_traced_once(capsys):
    mapped(X, np.zeros((1, 16), np.float32), (lambda x: print("traced") or (x if x > 0 else 0),))
    assert capsys.readouterr().out == "traced\n"


def test_a_lambda_can_be_a_jit_function():
    assert traced(cute.jit(lambda x: 1 if x > 0 else 2), [5, -5]) == [1, 2]


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda x: None, "one number, not a NoneType"), (3, "not 3"), (math.exp, "cute.math")],
)
def test_refusals(function, message):
    with pytest.raises(cute.TraceError, match=message):
        mapped(X, np.zeros((1, 16), np.float32), (function,))


def test_torch_functions_point_to_cute_math():
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    for function in torch.relu, functional.gelu, functional.silu, torch.nn.GELU():
        with pytest.raises(cute.TraceError, match=r"cute\.math"):
            mapped(X, np.zeros((1, 16), np.float32), (function,))
        with pytest.raises(cute.TraceError, match=r"cute\.math"):
            cute.from_dlpack(X).map(function)


def checked(x):
    assert x != 0
    return 12 // x


@cute.kernel
def map_ragged(x, function, has_pred: cute.Constexpr[bool] = True):
    own = cute.local_tile(x, 8, 0)
    own.store(own.load().map(function, own.in_bounds() if has_pred else None).to(x.dtype))


@on_each_device
def test_a_function_has_no_effect_where_the_predicate_is_false(device):
    x = np.int32([1, 2, 3])
    run(device, map_ragged.launch, x, checked, grid=1, block=1)
    assert x.tolist() == [12, 6, 4]


def test_nor_has_it_on_the_host():
    x, wanted = cute.from_dlpack(np.int32([1, 0, 3])), cute.from_dlpack(np.bool_([1, 0, 1]))
    assert x.map(checked, wanted).numpy()[::2].tolist() == [12, 4]


@pytest.mark.parametrize("function", [cute.math.gelu, clipped, lambda x: cute.int32(x) // 3])
def test_a_function_without_effects_is_not_guarded(function):
    def branches(has_pred):
        call = map_ragged.launch(cute.Tensor(3, dynamic=True), function, has_pred, grid=1, block=1)
        return cute.compile(call).asm["cuda"].count("if (")

    assert branches(True) == branches(False)


@cute.kernel
def transform_kernel(x, column, shift, sums, signs, function):
    tiles = [cute.local_tile(t, (4, 2), (0, 0)) for t in (x, sums, signs)]
    operands = tiles[0], (cute.local_tile(column, (4, 1), (0, 0)), shift)
    total, (sign,) = cute.transform(function, *operands, pred=tiles[0].in_bounds())
    tiles[1].store(total)
    tiles[2].store(sign)


def sum_and_sign(x, others):
    return x + others[0] * others[1], (x > 0,)


def with_a_branch_and_an_assert(x, others):
    assert x != 0, "padding"
    if x > 0:
        return x + others[0] * others[1], (True,)
    return x + others[0] * others[1], (False,)


@on_each_device
@pytest.mark.parametrize("function", [sum_and_sign, with_a_branch_and_an_assert])
def test_transform_broadcasts_nested_operands_and_gives_nested_results(device, function):
    x, column = np.float32([[1, -2], [-3, 4], [5, 6]]), np.int32([[1], [2], [3]])
    sums, signs = np.zeros_like(x), np.zeros(x.shape, bool)
    run(device, transform_kernel.launch, x, column, 10, sums, signs, function, grid=1, block=1)
    assert (sums == x + 10 * column).all() and (signs == (x > 0)).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: cute.transform(abs, 1.0), "at least one tensor"),
        (lambda x: cute.transform(x, abs), "takes a function"),
        (lambda x: cute.transform(lambda _: x, x), "must return numbers"),
        (lambda x: cute.transform(min, x, cute.zeros_like(x[:3])), "broadcast"),
    ],
)
def test_transform_refuses(call, message):
    @cute.kernel
    def kernel(x):
        call(cute.local_tile(x, 4, 0).load())

    with pytest.raises(cute.CuteError, match=message):
        kernel.launch(X, grid=1, block=1)
