"""The results of a product, and how a thread of any GEMM kernel stores its share of them."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import cute_py as cute
from cute_py.hardware import WARP_SIZE
from cute_py.ops.gemm.fusion import EpilogueFusion, Form
from cute_py.pipeline import Fragment, FragmentLayout

Writer = Callable[[cute.Tensor], None]

_COMBINE: Mapping[str, Callable[..., Any]] = {
    "sum": operator.add,
    "max": cute.math.maximum,
    "min": cute.math.minimum,
}
_SLICES = 16  # the warps that share the partial results of a line


@dataclass(frozen=True, eq=False)
class Result:
    """One array that a product writes."""

    tensor: cute.Tensor
    """(M, N, batch), with half the columns or with extent 1 on one side, as its `form` says."""
    form: Form
    stays_integer: bool = False
    """Whether it is an integer by default, so that a float would be truncated unasked."""
    reduced_in: cute.DType = cute.float32
    """The type of a reduction's partial results."""


@dataclass(frozen=True, eq=False)
class Epilogue:
    """All that follows the mainloop: `fusion` turns the sums (M, N, batch) into `results`."""

    shape: tuple[cute.Int, ...]
    fusion: EpilogueFusion
    results: tuple[Result, ...]

    @classmethod
    def into(cls, c: cute.Tensor, fusion: EpilogueFusion | None = None) -> Epilogue:
        """Return the epilogue with the one result `c`."""
        return cls(cute.product_each(c.shape), fusion or EpilogueFusion(), (Result(c, Form()),))

    @property
    def matrices(self) -> dict[int, Result]:
        """The results that are no reductions, by position."""
        return {i: x for i, x in enumerate(self.results) if not x.form.op}

    def with_tensors(self, change: Callable[[cute.Tensor], cute.Tensor]) -> Epilogue:
        results = tuple(replace(x, tensor=change(x.tensor)) for x in self.results)
        return replace(self, fusion=self.fusion.with_tensors(change), results=results)

    def transposed(self) -> Epilogue:
        turned = self.with_tensors(lambda x: cute.select(x, (1, 0, 2)))
        fusion = replace(turned.fusion, column_side=1 - self.fusion.column_side)
        results = (replace(x, form=replace(x.form, side=1 - x.form.side)) for x in turned.results)
        m, n, batch = self.shape
        return Epilogue((n, m, batch), fusion, tuple(results))

    @contextlib.contextmanager
    def reducing(self, sums: FragmentLayout) -> Iterator[Epilogue]:
        """Give the epilogue to launch, for sums in this layout, and then finish its reductions.

        Each warp leaves its partial results in scratch memory, for a kernel that combines them in
        a fixed order.
        """
        results = list(self.results)
        for index, result in enumerate(self.results):
            if result.form.op:
                side = result.form.side
                layout = self.fusion.layout_of(sums, result.form.is_halved)
                per_tile = layout.reduced(side).tile[side]
                slots = cute.ceil_div(self.shape[side], sums.tile[side]) * per_tile
                results[index] = replace(result, tensor=self.partials(result, slots))
        yield replace(self, results=tuple(results))
        for partial, result in zip(results, self.results, strict=True):
            if result.form.op:
                finish_reduction(result, partial.tensor)

    def partials(self, result: Result, slots: cute.Int) -> cute.Tensor:
        """Return scratch memory for a reduction, with so many `slots` on the reduced side."""
        side = result.form.side
        lines = result.tensor.shape[1 - side]
        shape = self.shape[2], slots, lines
        partials = cute.from_dlpack(cute.empty(shape, result.reduced_in, like=result.tensor))
        return cute.select(partials, (2, 1, 0) if side else (1, 2, 0))

    @cute.jit
    def store(
        self,
        sums: cute.Tensor,
        fragment: Fragment,
        loaded: Mapping[int, cute.Tensor] | None = None,
        writers: Mapping[int, Writer] | None = None,
    ) -> None:
        """Finish a thread's `sums`. `writers` has those results that it does not store itself."""
        dtypes = [x.tensor.dtype for x in self.matrices.values()]
        if not self.fusion.has_floats:  # What is reduced in int64 should not wrap before.
            dtypes += [x.reduced_in for x in self.results if x.form.op and x.reduced_in.is_integer]
        values = self.fusion.apply(sums, fragment, self.shape, dtypes, loaded or {})
        for index, (result, (_, own)) in enumerate(zip(self.results, values, strict=True)):
            layout = self.fusion.layout_of(fragment.layout, result.form.is_halved)
            where = fragment.with_layout(layout)
            own = layout.shaped(own)
            if result.form.op:
                self._store_partial(own, where, result)
                continue
            if result.stays_integer:
                own = _checked(own, where, result)
            own = own.to(result.tensor.dtype)
            if writers and index in writers:
                writers[index](own)
            else:
                cute.copy(own, where.partition(result.tensor))

    @cute.jit
    def _store_partial(self, values: cute.Tensor, where: Fragment, result: Result) -> None:
        op, side = result.form.op, result.form.side
        shape = list(self.shape)
        shape[self.fusion.column_side] //= 2 if result.form.is_halved else 1
        inside = where.partition(cute.make_identity_tensor(tuple(shape))).in_bounds()
        dtype = result.tensor.dtype
        values = cute.math.where(inside, values.to(dtype), _identity(op, dtype))
        if modes := tuple(i for i, x in enumerate(where.layout.values) if x.side == side):
            values = values.reduce(_COMBINE[op], modes)
        lanes = where.layout.lanes_along(side)
        for lane in lanes:
            values = _COMBINE[op](values, cute.warp_shuffle(values, xor=lane))
        slots = where.with_layout(where.layout.reduced(side))
        is_first = where.thread & sum(lanes) == 0
        cute.copy(slots.layout.shaped(values), slots.partition(result.tensor), pred=is_first)


def _checked(values: cute.Tensor, where: Fragment, result: Result) -> cute.Tensor:
    """Return values that may have been computed in int64, for a result that may be narrower."""
    if result.tensor.dtype is not cute.int32 or values.dtype.bits <= 32:
        return values
    return values.map(_as_int32, where.partition(result.tensor).in_bounds())


def _as_int32(result: cute.Scalar) -> cute.Scalar:
    assert cute.int32(result) == result, "a product overflows int32; pass `out_dtype=cute.int64`"
    return cute.int32(result)


def reduction_dtype(dtype: cute.DType) -> cute.DType:
    """Return the type in which numbers of `dtype` are reduced."""
    return dtype.accumulator if dtype.is_float else cute.int64


def _identity(op: str, dtype: cute.DType) -> cute.Scalar:
    low, high = (-math.inf, math.inf) if dtype.is_float else (dtype.min, dtype.max)
    identity: cute.Scalar = dtype({"sum": 0, "max": low, "min": high}[op])
    return identity


def finish_reduction(result: Result, partials: cute.Tensor) -> None:
    """Combine `partials`, which are shaped as the result but for the side that is reduced."""
    order = (0, 1, 2) if result.form.side else (1, 0, 2)
    partials, lines = (cute.select(x, order) for x in (partials, result.tensor))
    grid = cute.ceil_div(lines.shape[0], WARP_SIZE) * cute.size(lines, 2)
    finish_reduction_kernel.launch(
        partials, lines, result.form.op, grid=grid, block=_SLICES * WARP_SIZE, overlap=True
    )


@cute.kernel
def finish_reduction_kernel(partials: cute.Tensor, lines: cute.Tensor, op: str) -> None:
    """A lane has a line of `partials` (line, slot, batch), and a warp every 16th slot."""
    warp, lane = divmod(cute.thread_idx().x, WARP_SIZE)
    groups = cute.assume(cute.ceil_div(lines.shape[0], WARP_SIZE), at_least=1)
    batch, group = divmod(cute.block_idx().x, groups)
    line = group * WARP_SIZE + lane
    total = cute.Var(_identity(op, partials.dtype), partials.dtype)
    if line < lines.shape[0]:
        for slot in cute.range(warp, partials.shape[1], _SLICES, unroll=4):
            total.value = _COMBINE[op](total.value, partials[line, slot, batch])
    shared = cute.make_smem_tensor((WARP_SIZE, _SLICES), partials.dtype)
    shared[lane, warp] = total.value
    cute.sync_threads()
    if warp == 0 and line < lines.shape[0]:
        lines[line, 0, batch] = functools.reduce(_COMBINE[op], shared[lane, None].load())
