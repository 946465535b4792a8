"""What a type checker sees from a program outside the package. A comment names a line's error."""

import runpy

import numpy as np
import pytest

import cute_py as cute
from tests.type_checking import assert_errors_as_commented

PROGRAM = """
from typing import Any, assert_type
import numpy as np
import cute_py as cute

def layouts(n: cute.Int) -> int:
    layout = cute.Layout((n, (4, 8)), cute.RowMajor)
    swizzled = cute.composition(cute.Swizzle(3, 3, 3), cute.Layout([8, 64], (64, 1)))
    assert_type(cute.coalesce(layout), cute.Layout)
    assert_type(cute.zipped_divide(layout, (2, None, cute.Layout(4))), cute.Layout)
    assert_type(cute.tile_to_shape(swizzled, (64, 64)), cute.ComposedLayout)
    assert_type(cute.flatten(swizzled(0, None)), cute.ComposedLayout)
    assert_type(cute.ceil_div(100, 32), int)
    assert_type(cute.ceil_div(n, 32) // 4 + 1, cute.Int)
    assert_type(cute.ceil_div(100, n), cute.Int)
    assert_type(cute.round_up((n, 7), (32, 8)), tuple[Any, ...])
    assert_type(cute.Swizzle(3, 3, 3)(cute.float16.bytes_of(8)), int)
    assert_type(cute.Swizzle(3, 3, 3)(cute.float16.bytes_of(n)), cute.Int)
    layout(np.arange(cute.size(layout))).max()
    cute.Layout(4.0)  # arg-type
    cute.Layout("4:1")  # arg-type
    cute.size(layout).foo  # union-attr
    cute.coalesce((4, 8))  # type-var
    cute.logical_divide(layout, 0.5)  # arg-type
    cute.ceil_div(0.5, 2)  # call-overload
    cute.Swizzle(n, 3, 3)  # arg-type
    return layout(1, (2, 3)) + cute.cosize(swizzled)

def relu(x: cute.Scalar) -> cute.Scalar:
    return max(x, 0.0)

@cute.kernel
def scale(x: cute.Tensor, y: cute.Tensor, i: cute.Int, factor: cute.Scalar) -> None:
    m, n = x.shape
    row, column = divmod(abs(i), x.shape[1] // 128)
    if i < n and row < m:
        y[i] = relu(x[i] * factor + 1)
        y[min(i, 7), x[row, column].to("i32")] = max(x[i], 0.0) + cute.float32(i)
    block = cute.local_tile(x, (4, 4), (row, None))
    acc = cute.zeros_like(block[..., 0], cute.float32)
    total = cute.float32(0)
    for k in cute.range(n):
        acc += cute.math.exp(block[:, :, k].load(fill=0) * factor, approx=True)
        total = max(total, cute.math.sqrt(acc.sum()) / 2)
    for j in range(cute.size(acc)):
        first, second = cute.make_identity_tensor(x.shape)[j]
        y[cute.math.where(first < m, second, 0)] = acc[j] * x.layout.stride[0]
    assert_type(x.layout, cute.Layout | cute.ComposedLayout)
    assert_type(cute.zipped_divide(x, (4, 4))[None, i], cute.Tensor)
    assert_type(i * acc < 1, cute.Tensor)
    assert_type(cute.math.maximum(0, cute.float16(acc.max(0))), cute.Tensor)
    x.layout.strides  # union-attr
    x[i].foo  # union-attr
    cute.math.exp(x[i]).foo  # union-attr
    x["row"]  # call-overload
    x[i / 2]  # index
    cute.local_partition(x, y, i)  # arg-type
    relu(acc)  # arg-type
    acc + "1"  # arg-type
    acc.to(16)  # arg-type
    cute.math.exp(x.layout)  # type-var

@cute.jit
def host(x: cute.Tensor) -> cute.Tensor:
    y = cute.from_dlpack(cute.empty(x.shape, like=x))
    scale.launch(x, y, 3, 0.5, grid=cute.ceil_div(cute.size(x), 128), block=128)
    return y

host(cute.from_dlpack(np.zeros((4, 4)))).numpy().sum()

@cute.jit
def count(x: Any, threads: cute.Constexpr[int] = 128, *, bare: cute.Constexpr = 0) -> int:
    return threads

class Layer:
    @cute.jit
    def scale(self, factor: float) -> float:
        return factor

@cute.kernel
def fill(x: cute.Tensor) -> None: ...

x: Any = None
gemm = cute.Gemm(cute.CtaTile(128, [2, 2, 1]), 64, 64, 32)
assert_type(count(x, threads=64), int)
assert_type(Layer().scale(2.0), float)
assert_type(cute.autotune([{"threads": 64}])(count)(x), int)
fill.launch(x, grid=(2, 2), block=32)
cute.matmul(x, x, x, bias=x, tf32=True)
gemm(x, x, bias=x)
cute.ops.conv2d(x, x, stride=(1, 2), padding="same", out=x)
count(x, "many")  # arg-type
count.launch(x)  # attr-defined
Layer().scale()  # call-arg
fill.launch(x, grid=1)  # call-arg
cute.matmul(x, x, biass=x)  # call-arg
gemm(x)  # call-arg
cute.ops.softmax(x, dim=0.5)  # arg-type
cute.ops.gelu(x, "erf")  # arg-type
cute.ops.attention(x, x, x, causal="yes")  # arg-type
cute.spmm(3, x)  # arg-type
"""

TRACED = """
import cute_py as cute

@cute.kernel
def put(x: cute.Tensor, n: cute.Int, value: cute.Scalar) -> None:
    x[n] = value * n

@cute.jit
def annotated(x: cute.Tensor, n: cute.Int, value: cute.Scalar) -> None:
    print(n.dtype, value.dtype, cute.is_static((n, value)))
    put.launch(x, n, value, grid=1, block=1)

@cute.jit
def bare(x, n, value):
    print(n.dtype, value.dtype, cute.is_static((n, value)))
    put.launch(x, n, value, grid=1, block=1)
"""


@pytest.mark.slow
def test_right_calls_pass_and_each_wrong_one_is_found(tmp_path):
    assert_errors_as_commented(PROGRAM, tmp_path)


@pytest.mark.parametrize("future", ["", "from __future__ import annotations"])
def test_the_types_mean_nothing_to_the_tracer(future, tmp_path, capsys):
    (tmp_path / "kernels.py").write_text(future + TRACED)
    kernels = runpy.run_path(str(tmp_path / "kernels.py"))
    x = np.zeros(4, np.float32)
    annotated, bare = (cute.compile(kernels[name], x, 2, 0.5) for name in ("annotated", "bare"))
    for compiled in (annotated, bare):
        x[:] = 0
        compiled(x, 3, 1.5)
        assert x.tolist() == [0, 0, 0, 4.5]
    with_types, without = capsys.readouterr().out.splitlines()
    assert with_types == without
