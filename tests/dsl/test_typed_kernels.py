"""What a type checker sees of the language's functions. A comment names a line's error."""

import pytest

from tests.type_checking import assert_errors_as_commented

PROGRAM = """
from typing import assert_type
import cute_py as cute

def larger(a: tuple[cute.Scalar, cute.Int], b: tuple[cute.Scalar, cute.Int]) -> object:
    return a if a[0] >= b[0] else b

@cute.kernel
def indices(x: cute.Tensor) -> None:
    i = cute.block_idx().x * cute.block_dim().x + cute.thread_idx().x
    warp, lane = divmod(i, 32)
    x[max(i - 1, 0)] = i.to(cute.int64) + warp * lane + cute.warp_idx()
    assert_type(cute.block_dim().y, int)
    cute.thread_idx().w  # attr-defined
    cute.lane_idx().foo  # union-attr
    for k in cute.range(i):
        assert_type(k, cute.Int)
    for part in cute.range(4).map(lambda k: x[k, None]):
        assert_type(part, cute.Tensor)
    cute.range(0.5)  # arg-type

@cute.kernel
def collectives(x: cute.Tensor, value: cute.Scalar, i: cute.Int) -> None:
    assert_type(cute.warp_reduce(x.load(), "max"), cute.Tensor)
    assert_type(cute.block_scan(i, exclusive=True), cute.Int)
    assert_type(cute.warp_shuffle(value, xor=1), cute.Scalar)
    best, where = cute.block_reduce((value, i), larger)
    if cute.warp_any(best > 0) and cute.elect_one():
        x[where] = cute.warp_reduce(x[i]) * 2
    cute.warp_reduce("x")  # type-var
    cute.warp_reduce(x, width=i)  # arg-type

@cute.kernel
def state(x: cute.Tensor, counts: cute.Tensor, i: cute.Int) -> None:
    total = cute.Var(0.0)
    total.value += x[cute.atomic(counts, i, order="acquire").add(1)]
    assert_type(cute.atomic(x, (i, None)).max(total.value), cute.Tensor)
    assert_type(cute.atomic(x).load(), cute.Tensor)
    pipeline = cute.Pipeline(2)
    with pipeline.produce() as stage:
        assert_type(stage.index, cute.Int)
        stage.full.expect(i * 16)
    cute.inline_ptx("red.global.add.s32 [$p], $v;", p=(counts, i), v=total)
    total.value = x  # assignment
    cute.atomic(counts, i).add(1).foo  # union-attr
    cute.atomic(counts, i).subtract(1)  # attr-defined
    pipeline.wait().empty  # attr-defined
    cute.make_mbarriers(2)[i].wait("odd")  # arg-type
    cute.inline_ptx("mov.b32 $d, 0;", d="i32")  # arg-type
"""


@pytest.mark.slow
def test_right_kernels_pass_and_each_wrong_line_is_found(tmp_path):
    assert_errors_as_commented(PROGRAM, tmp_path)
