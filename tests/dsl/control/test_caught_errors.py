"""No handler hides a refusal, and the errors of static values can still be caught."""

import contextlib
import fractions
import math
import struct

import numpy as np
import pytest

import cute_py as cute
from tests.dsl.tracing import traced
from tests.state.programs import without_source


def by_except(attempt, x):
    try:
        return attempt(x)
    except cute.CuteError:
        return 0


def by_bare_except(attempt, x):
    try:
        return attempt(x)
    except:  # noqa: E722
        return 0


def by_suppress(attempt, x):
    with contextlib.suppress(BaseException):
        return attempt(x)
    return 0


def by_finally(attempt, x):
    for _ in range(1):
        with contextlib.ExitStack() as stack:
            stack.push(lambda *_: True)
            return attempt(x)
    return 0


def by_another_error(attempt, x):
    try:
        attempt(x)
    except Exception:
        raise KeyError("instead") from None


by_return = without_source(
    "def swallow(attempt, x):\n  try: return attempt(x)\n  except Exception: return 0"
)["swallow"]

ATTEMPTS = [
    lambda x: math.floor(x / 2),
    lambda x: [1, 2, 3][x],
    lambda x: {1: 2}.get(x, 0),
    lambda x: np.asarray(x / 2, np.float32).item(),
    lambda x: struct.pack("f", x / 2)[0],
    lambda x: x.bit_length(),
    lambda x: (np.ones(2) * x)[0],
    lambda x: float(x + fractions.Fraction(1, 2)),
    lambda x: getattr(x / 2, "real", 0),
    lambda x: cute.size(cute.complement(cute.Layout((2, 2), (x, 8)))),
]


@pytest.mark.parametrize("attempt", ATTEMPTS)
@pytest.mark.parametrize(
    "swallow", [by_except, by_bare_except, by_suppress, by_finally, by_another_error, by_return]
)
@pytest.mark.parametrize("decorate", [cute.jit, lambda function: function], ids=["jit", "plain"])
def test_the_trace_fails_at_the_refused_line(attempt, swallow, decorate):
    helper = decorate(swallow)
    with pytest.raises(cute.CuteError) as caught:
        traced(cute.jit(lambda x: helper(attempt, x)), [1, 2])
    assert caught.value.line == (__file__, attempt.__code__.co_firstlineno)


@pytest.mark.parametrize("attempt", [lambda x: fractions.Fraction(x), lambda x: pow(x, 2, 5)])
@pytest.mark.parametrize("swallow", [by_bare_except, by_suppress])
def test_a_library_that_rejects_a_traced_number_by_its_type(attempt, swallow):
    with pytest.raises(cute.TraceError, match="cannot take a run-time value"):
        traced(cute.jit(lambda x: swallow(attempt, x)), [1, 2])


def test_a_host_function_cannot_swallow_its_own_refusal_or_a_kernels():
    @cute.kernel
    def kernel(x):
        x[0] = math.ceil(x[0])

    @cute.jit
    def launches(x):
        with contextlib.suppress(Exception):
            kernel.launch(x, grid=1, block=1)

    @cute.jit
    def peeks(x):
        return by_bare_except(lambda x: x[0], x)

    for function, message in [(launches, "run-time value"), (peeks, "host function's tensor")]:
        with pytest.raises(cute.TraceError, match=message):
            function(np.ones(1))


@pytest.mark.parametrize(
    "attempt",
    [
        lambda x: {}["missing"],
        lambda x: int("text"),
        lambda x: len(x),
        lambda x: x.no_number_has_this,
        lambda x: "".join([x]),
        lambda x: cute.complement(cute.Layout((2, 2), (1, 1))),
    ],
)
@pytest.mark.parametrize("decorate", [cute.jit, lambda function: function], ids=["jit", "plain"])
def test_an_error_that_python_would_raise_too_can_be_caught(attempt, decorate):
    helper = decorate(by_bare_except)
    assert traced(cute.jit(lambda x: x + helper(attempt, x)), [1, 2]) == [1, 2]
