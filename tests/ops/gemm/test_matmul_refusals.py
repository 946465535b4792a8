"""Wrong calls are refused at the user's line, with `out` untouched."""

import math
import operator

import numpy as np
import pytest

import cute_py as cute
from tests.devices import normal

GEMM = cute.Gemm(cute.CtaTile(128, [2, 2, 1]), 32, 32, 32)


def half(*shape):
    return np.ones(shape, np.float16)


SQUARE = half(8, 8)


@pytest.mark.parametrize("function", [cute.matmul, GEMM], ids=["matmul", "Gemm"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": np.ones((4, 8), np.int32)}, "`a` is int32"),
        ({"b": normal((8, 4), "bf16")}, "`b` is bfloat16, but `a` is float16"),
        ({"b": half(4, 8)}, r"`a` is \(4, 8\) and `b` is \(4, 8\)"),
        ({"a": half()}, "`a` is 0-d"),
        ({"a": 2.0}, "takes arrays"),
        ({"b": [[1.0]]}, "`b` holds a list"),
        ({"a": half(2, 4, 8), "b": half(3, 8, 4)}, "do not broadcast"),
        ({"out": half(4, 5)}, r"`out` has \(4, 5\)"),
        ({"out": np.ones((4, 4), np.int64)}, "also pass `out_dtype="),
        ({"out_dtype": np.float32}, "`out` is float16, but `out_dtype` is float32"),
        ({"out": np.broadcast_to(half(4), (4, 4))}, "overlap each other"),
        ({"a": SQUARE[:4], "out": SQUARE[2:6, :4]}, "`out` overlaps `a`"),
        ({"bias": SQUARE[0, :4], "out": SQUARE[:4, :4]}, "`out` overlaps `bias`"),
        ({"bias": half(5)}, r"`bias` has the shape \(5,\)"),
        ({"a": half(3, 8), "out": half(3, 4), "bias": half(3)}, "add an axis"),
        ({"bias": half(3, 4)}, "each extent is the product's or 1"),
        ({"scale_b": half(2, 4, 4)}, "`scale_b` has the shape"),
        ({"scale_a": "2"}, "`scale_a` is an array or a number"),
        *[({"out_dtype": x}, "Say which: cute.") for x in (float, int, "float", "int")],
        ({"epilogue": "relu"}, "`epilogue` is a function"),
        ({"epilogue": lambda x, y: x}, "a function of one number"),
        ({"epilogue": math.erf}, r"cute\.math"),
        ({"epilogue": lambda x: (x, x)}, "2 results, but `out` has 1"),
        ({"epilogue": lambda x: ()}, "empty tuple"),
        ({"epilogue": lambda x: None}, "NoneType"),
        ({"epilogue": lambda x: cute.Pair(x, x)}, "needs an epilogue that is `cute.Pairwise`"),
        ({"epilogue": lambda x: cute.RowReduction(x, "mean")}, "not 'mean'"),
        ({"epilogue": cute.RowReduction}, r"`out` has \(4, 4\)"),
        ({"epilogue": cute.Pairwise(sum), "b": half(8, 5)}, "even number of columns, not 5"),
        ({"epilogue_inputs": (half(4),)}, "no `epilogue` to take them"),
        ({"epilogue": abs, "epilogue_inputs": (half(4),)}, "cannot take 2"),
        *[
            (
                {"epilogue": operator.add, "epilogue_inputs": (x,)},
                r"`epilogue_inputs\[0\]` has the shape",
            )
            for x in (half(5), half(2), half(3, 4), half(2, 4, 4))
        ],
        (
            {"epilogue": cute.Pairwise(lambda x, y: x), "epilogue_inputs": (half(3),)},
            r"nor to its pairs' \(4, 2\)",
        ),
        (
            {
                "epilogue": operator.add,
                "epilogue_inputs": (SQUARE[:4, :4].T,),
                "out": SQUARE[:4, :4],
            },
            r"`out` overlaps `epilogue_inputs\[0\]`",
        ),
    ],
)
def test_refusals(function, changes, message):
    arguments = {"a": half(4, 8), "b": half(8, 4), "out": half(4, 4), **changes}
    with pytest.raises(cute.CuteError, match=message) as raised:
        function(**arguments)
    assert raised.value.line.file == __file__
    assert (arguments["out"] == 1).all()


def test_torchs_functions_and_tensors_in_an_epilogue_get_its_own_advice():
    import torch

    one = torch.ones(())
    for epilogue in (torch.tanh, lambda x: torch.tanh(x), lambda x: one * x):
        with pytest.raises(cute.TraceError, match="An epilogue works on one number"):
            cute.matmul(SQUARE, SQUARE, epilogue=epilogue)


def test_a_repeat_call_is_checked_too():
    whole, b = half(16, 8), half(8, 8)
    cute.matmul(whole[:8], b, whole[8:])
    before = whole.copy()
    with pytest.raises(cute.LaunchError, match="`out` overlaps `a`"):
        cute.matmul(whole[:8], b, whole[4:12])
    assert (whole == before).all()


def test_gpus_without_cp_async():
    with cute.target("sm_75"), pytest.raises(cute.LaunchError, match="sm_80 or later"):
        cute.matmul(SQUARE, SQUARE)


@pytest.mark.gpu
def test_arrays_on_two_devices():
    import torch

    a, out = torch.ones(2, 8, 8, device="cuda", dtype=torch.float16)
    with pytest.raises(cute.LaunchError, match="`b` is on cpu, but `a` is on cuda:0"):
        cute.matmul(a, a.cpu(), out)
    assert (out == 1).all()
