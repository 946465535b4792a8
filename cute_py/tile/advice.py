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

_METHODS = "sum max min argmax argmin any all cumsum transpose reshape"
NAMES = Spellings(
    {
        " ".join(cute.math.__all__): "use cute.math.{name}",
        _METHODS: "it is a method: `t.{name}()`",
        "view ravel flatten squeeze": "use `t.reshape(*shape)`",
        "split chunk unbind unstack": "use `tile.split(t, axis=)`, after a `reshape` if need be",
        "stack cat concatenate interleave": "use `tile.join(a, b, axis=)`, and then `reshape`",
        "expand_dims unsqueeze": "use `t[:, None]`",
        "broadcast_to expand": "operators broadcast, as in `t + tile.zeros(shape, t.dtype)`",
        "trans permute": "use `t.T` or `t.transpose(*axes)`",
        " ".join(dtype.name for dtype in ALL_DTYPES if dtype.kind != "bool"): "use cute.{name}",
        "astype cast half float* bfloat* int* uint*": "use `t.to(dtype)`",
        "mean": "divide `t.sum(axis)` by the extent",
        "item": "`t.sum()` of one element is that number",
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
        "num_stages": "Pass `stages=` to tile.pipeline.",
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
