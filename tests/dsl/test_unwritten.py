"""Register tensors that are used before anything can have been written to them."""

import numpy as np
import pytest

import cute_py as cute


def launch(body):
    x = np.arange(4, dtype=np.float32)
    helper = cute.jit(body)
    kernel = cute.kernel(
        lambda x: helper(
            tile := cute.local_tile(x, 4, 0), cute.make_fragment_like(tile), x.shape[0]
        )
    )
    kernel.launch(x, grid=1, block=1)
    return x.tolist()


def swaps_a_copy(x, r, n):
    cute.copy(r, x)  # here


def sums_onto_nothing(x, r, n):
    for _ in range(n):
        r += x  # here
    x.store(r * 2)


def multiplies_onto_nothing(x, r, n):
    ones = cute.zeros_like(cute.Tensor((1, 1, 1))) + 1
    acc = cute.make_fragment_like(ones)
    for _ in range(n):
        cute.gemm(cute.atoms.fma("f32"), acc, ones, ones, acc)  # here
    x[0] = acc[0]


def writes_too_late(x, r, n):
    x[0] = r[0]  # here
    r.fill(0)


def writes_in_the_other_arm(x, r, n):
    if n > 9:
        r.fill(0)
    else:
        x.store(r)  # here


@pytest.mark.parametrize(
    "body",
    [
        writes_in_the_other_arm,
        swaps_a_copy,
        sums_onto_nothing,
        multiplies_onto_nothing,
        writes_too_late,
    ],
)
def test_refused_at_the_read(body):
    with pytest.raises(cute.TraceError, match="nothing has been written") as raised:
        launch(body)
    assert raised.value.line.text.endswith("# here")


def reads_the_last_iteration(x, r, n):
    older = cute.make_fragment_like(r)
    for i in range(n):
        if i > 1:
            x.store(older)
        older.store(r)
        r.fill(i)


def discards_what_it_read(x, r, n):
    for i in range(n):
        r.store(cute.math.where(i > 0, r + 1, 0.0))
    x.store(r)


def writes_under_a_mask(x, r, n):
    r.store(5, pred=n > 0)
    x.store(r)


@pytest.mark.parametrize(
    ("body", "value"),
    [(reads_the_last_iteration, 1), (discards_what_it_read, 3), (writes_under_a_mask, 5)],
)
def test_a_write_on_some_path_is_enough(body, value):
    assert launch(body) == [value] * 4
