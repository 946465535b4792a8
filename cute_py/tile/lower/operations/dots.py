"""Products on tensor cores."""

from __future__ import annotations

import math

import numpy as np

import cute_py as cute
from cute_py import ir
from cute_py.dsl import index_type, with_facts
from cute_py.hardware import WARPGROUP_SIZE
from cute_py.tile.ir.access import Access
from cute_py.tile.ir.statements import Dot
from cute_py.tile.ir.values import TileValue, coordinates
from cute_py.tile.layouts.bits import BitLayout, fitted
from cute_py.tile.layouts.mma import PROMOTED_K, MmaPlan
from cute_py.tile.lower import accesses, registers
from cute_py.tile.lower.context import Context
from cute_py.tile.lower.convert_layout import held_as
from cute_py.tile.lower.shared_memory import Use

_MODES = {"a": (0, 2), "b": (1, 2), "c": (0, 1)}


def lower_dot(context: Context, dot: Dot) -> None:
    plan, layout = dot.plan, dot.result.layout
    assert plan and layout
    context.program.note("dot", str(plan), layout)
    sums = context.home(dot.result)
    sums = cute.make_rmem_tensor(layout.count, dot.result.dtype) if sums is None else sums
    if dot.acc and (start := held_as(context, dot.acc, layout)) is not sums:
        registers.assign(sums, start)
    context.tensors[dot.result] = sums
    sides = list(zip((dot.a, dot.b), dot.k_axes, strict=True))[:: -1 if plan.is_swapped else 1]
    a, b = (
        _Operand(context, plan, matrix, *side) for matrix, side in zip("ab", sides, strict=True)
    )
    acc = _fragments(sums, plan, "c", plan.layout("c"))  # (MMA, MMA_M, MMA_N)
    steps = plan.repeats(2)
    with cute.region("mma"):
        if not plan.promotes:
            context.trace.record(branch := ir.If(dot.guard, [], []))
            with context.trace.recording(branch.then):
                _multiply(plan, acc, a, b, range(steps), dot.acc is not None)
            if dot.guard is not ir.TRUE:
                with context.trace.recording(branch.otherwise):
                    cute.wgmma_wait()  # since later waits count on one more group
        else:
            _multiply_and_promote(plan, acc, a, b, dot.acc is not None)
    if not plan.is_async:
        for operand in (x for x in (dot.a, dot.b) if x.shared):
            context.mark(Use([], context.buffer_of[operand]))


def _multiply(
    plan: MmaPlan, acc: cute.Tensor, a: _Operand, b: _Operand, steps: range, adds: bool
) -> None:
    if plan.instruction == "wgmma":
        return cute.gemm(plan.atom, acc, a.over(steps), b.over(steps), acc, accumulate=adds)
    for k in steps:  # so that fragments are loaded as they are needed
        step = range(k, k + 1)
        cute.gemm(plan.atom, acc, a.over(step), b.over(step), acc, accumulate=adds or k > steps[0])


def _multiply_and_promote(
    plan: MmaPlan, acc: cute.Tensor, a: _Operand, b: _Operand, adds: bool
) -> None:
    """Sum a part of K apart, and for wgmma a part of the tile, and add that to the accumulator."""
    unit = PROMOTED_K // plan.atom.shape_mnk[2]
    if plan.instruction == "wgmma" and plan.repeats(2) > unit:
        unit = math.gcd(unit, plan.repeats(2))  # so that each part lies in one swizzle atom
    for first in range(0, plan.repeats(2), unit):
        steps = range(first, min(first + unit, plan.repeats(2)))
        if plan.instruction != "wgmma":
            _multiply(plan, partial := cute.make_fragment_like(acc), a, b, steps, False)
            acc.store(acc + partial if adds or first else partial)
            continue
        for m, n in np.ndindex(plan.repeats(0), plan.repeats(1)):
            total = acc[None, m : m + 1, n : n + 1]
            partial = cute.make_fragment_like(total)
            left, right = (x.over(steps)[None, i : i + 1, None] for x, i in ((a, m), (b, n)))
            cute.gemm(plan.atom, partial, left, right, partial, accumulate=False)
            cute.wgmma_wait()
            total.store(total + partial if adds or first else partial)


def _fragments(
    values: cute.Tensor, plan: MmaPlan, matrix: str, layout: BitLayout, steps: range | None = None
) -> cute.Tensor:
    """Return a thread's registers as (MMA, repeats, repeats)."""
    modes = _MODES[matrix]
    own = getattr(plan.atom, f"layout_{matrix}")[1]
    height, width = (plan.atom.shape_mnk[mode] for mode in modes)
    column, row = np.divmod(np.broadcast_to(own(np.arange(cute.size(own))), cute.size(own)), height)
    rows = row[:, None, None] + height * np.arange(plan.repeats(modes[0]))[:, None]
    columns = column[:, None, None] + width * np.array(steps or range(plan.repeats(modes[1])))
    places = np.broadcast_arrays(*map(plan.spread, modes, (rows, columns)))
    return registers.picked(values, layout.registers_of(np.array(places)))


class _Operand:
    """The instruction's A (M, K) or B (N, K)."""

    def __init__(
        self, context: Context, plan: MmaPlan, matrix: str, value: TileValue, k_axis: int
    ) -> None:
        self._context = context
        self._plan = plan
        self._matrix = matrix
        self._memory: cute.Tensor | None = None
        self._held: cute.Tensor | None = None
        if not value.shared:
            self._held = held_as(context, value, plan.layout(matrix, k_axis == 0))
            return
        self._memory = cute.select(context.tensors[value], (1 - k_axis, k_axis))
        if plan.instruction == "wgmma":
            self._whole, self._memory = self._described(self._memory), None

    def over(self, steps: range) -> cute.Tensor:
        """Return (MMA, repeats, steps) for some steps along K."""
        plan = self._plan
        if self._held is not None:
            return _fragments(self._held, plan, self._matrix, plan.layout(self._matrix), steps)
        if self._memory is None:
            if len(steps) == plan.repeats(2):
                return self._whole
            parts = cute.logical_divide(self._whole, (None, None, cute.Layout(len(steps))))
            return parts[None, None, (None, steps.start // len(steps))]
        whole = plan.layout(self._matrix)
        depth = plan.atom.shape_mnk[2]
        layout = fitted((whole.shape[0], depth), whole.threads, whole.values)
        row, column = coordinates(layout.shape)
        column = ir.build("add", column, ir.Const(steps.start * depth, index_type()))
        held = accesses.read(
            self._context, Access.of(self._memory, layout.shape, (row, column)), layout, "read"
        )
        return _fragments(held, plan, self._matrix, layout, range(1))

    def _described(self, memory: cute.Tensor) -> cute.Tensor:
        """Return the warpgroup's part of a shared operand, as `gemm` makes descriptors of it."""
        plan = self._plan
        mode = "ab".index(self._matrix)
        groups, unit = plan.groups[mode], 1 << plan.positions[mode]
        if groups > 1:
            count = self._context.threads // WARPGROUP_SIZE
            place = (
                with_facts(cute.warpgroup_idx(), ir.Facts(0, count - 1))
                // math.prod(plan.groups[:mode])
                % groups
            )
            own = cute.coalesce(
                cute.Layout((unit, plan.sizes[mode] // groups // unit), (1, unit * groups))
            )
            rows = cute.make_layout(own, cute.Layout(groups, unit))
            memory = cute.composition(memory, (rows, cute.Layout(plan.sizes[2])))[
                (None, place), None
            ]
        thread = cute.make_tiled_mma(plan.atom).get_slice(0)
        return thread.partition_B(memory) if mode else thread.partition_A(memory)
