"""Our spellings of what users of Triton, NumPy and torch try first."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import cute_py as cute
from cute_py.advice import Spellings
from cute_py.tensor import ALL_DTYPES

P = ParamSpec("P")
T = TypeVar("T")

_METHODS = "sum max min argmax argmin any all cumsum transpose reshape filled"
_FUNCTIONS = "sort argsort topk histogram dot take_along_axis"
NAMES = Spellings(
    {
        " ".join(cute.math.__all__): "use cute.math.{name}",
        _METHODS: "it is a method: `t.{name}()`",
        _FUNCTIONS: "it is a function: `tile.{name}(t, ...)`",
        "view ravel flatten squeeze": "use `t.reshape(*shape)`",
        "split chunk unbind unstack": "use slices, or `tile.split(t, axis=)` for each index",
        "cat concat hstack vstack": "use `tile.concatenate(tiles, axis=)`",
        "stack interleave": "use `tile.join(a, b, axis=)`, and then `reshape` if need be",
        "flip": "use `t[::-1]` or `t[:, ::-1]`",
        "roll": "use `tile.concatenate([t[-shift:], t[:-shift]])`",
        "gather take index_select": "use `t[indices]` or `tile.take_along_axis(t, indices, axis)`",
        "masked_fill": "use `tile.where(mask, value, t)`",
        "scan associative_scan cumprod cummax cummin": "use `tile.scan(combine, t, axis=)`",
        "reduce prod xor_sum": "use `tile.reduce(combine, t, axis=)`",
        "bincount": "use `tile.histogram(t, bins)`",
        "matmul mm bmm": "use `a @ b` or `tile.dot(a, b, acc)`",
        "rand": "use `cute.random.uniform(seed, counters)`",
        "randn": "use `cute.random.normal(seed, counters)`",
        "randint": "use `cute.random.bits(seed, counters)`",
        "inline_asm_elementwise": "use `cute.inline_ptx(..., pure=True)` on tiles",
        "device_assert static_assert": "use `assert`",
        "device_print": "use `cute.printf`",
        "expand_dims unsqueeze": "use `t[:, None]`",
        "broadcast_to expand": "operators broadcast, as in `t + tile.zeros(shape, t.dtype)`",
        "trans permute": "use `t.T` or `t.transpose(*axes)`",
        " ".join(dtype.name for dtype in ALL_DTYPES if dtype.kind != "bool"): "use cute.{name}",
        "astype cast half float* bfloat* int* uint*": "use `t.to(dtype)`",
        "mean": "divide `t.sum(axis)` by the extent",
        "item": "an index for each axis, as in `t[0]`, gives a number",
        "numel size": "use `math.prod(t.shape)`",
        "abs": "use `abs(t)`",
        "atomic_*": 'use tile.store or tile.scatter with `atomic=`, as in `atomic="add"`',
        "program_id": "use `cute.block_idx()`",
        "num_programs": "use `cute.grid_dim()`",
        "constexpr": "use `cute.Constexpr`",
        "cdiv": "use `cute.ceil_div`",
        "jit": "use `@tile.kernel`, or `@cute.jit` for a helper",
        "range static_range": "use `cute.range` for a loop, and `range` to unroll",
        "make_block_ptr advance": "use `tile.load(x, shape, coord)`, where `coord` counts tiles",
    }
)
KEYWORDS = Spellings(
    {
        "other": "Use `fill=`.",
        "boundary_check": "Bounds are always checked.",
        "dim": "Use `axis=`.",
        "keep_dims keepdim": "Use `keepdims=`.",
        "return_indices": "Use `argmax` or `argmin`.",
        "num_warps": "Count threads, as in `block=128`, or leave the choice to the library.",
        "num_stages": "Pass `stages=` to the launch, or to tile.pipeline.",
        "num_ctas": "Pass `cluster=` to the launch.",
        "eviction_policy cache_modifier": 'Use `evict="first"` or `evict="last"`.',
        "sem": "Use `order=`.",
        "reverse": "A sort takes `descending=`.",
        "stable": "Sorts are always stable.",
        "largest": "For the least elements, take a slice of `tile.sort` or `tile.argsort`.",
        "out_dtype": "Convert the result with `.to(dtype)`.",
        "allow_tf32 input_precision": "For TF32, convert the operands with `.to(cute.tfloat32)`.",
        "rounding fp_downcast_rounding": "Use `cute.math.convert(t, dtype, rounding)`.",
        "bitcast": "Use `cute.math.bitcast(t, dtype)`.",
    }
)


def on_keywords(function: Callable[P, T]) -> Callable[P, T]:
    """Make a function refuse an unknown keyword with advice."""
    known = [name for name in inspect.signature(function).parameters if name != "self"]

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        for name in kwargs:
            if name not in known:
                raise cute.TraceError(
                    f"`{function.__name__}` takes {', '.join(known)}, but no `{name}=`",
                    KEYWORDS.advice(name),
                )
        return function(*args, **kwargs)

    return checked
