"""Giving each product its instruction, and its operands their place: memory or registers."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import cute_py as cute
from cute_py import ir
from cute_py.dsl import index_type
from cute_py.errors import at_line
from cute_py.hardware import Space
from cute_py.ir.passes import Body, Cloner, expand
from cute_py.pipeline import needs_promotion
from cute_py.tile.ir import statements as tiles
from cute_py.tile.ir.statements import Dot, Load, Map, Take, TileStatement
from cute_py.tile.ir.takes import is_transpose
from cute_py.tile.ir.values import TileValue, TileVariable, all_of, below, coordinates, tiles_in
from cute_py.tile.layouts.bits import Shape, padded
from cute_py.tile.layouts.mma import MmaPlan, Product, has_tensor_cores, plan_product
from cute_py.tile.layouts.shared import shared_layout
from cute_py.tile.program import Program

_MAX_KEPT_WORDS = 32
"""Of an operand that stays in registers through a loop, and is not read again in each iteration."""


def fuse_additions(program: Program) -> None:
    """Let a product accumulate into the tile that it is only added to."""
    users = tiles.users(program.body)
    for body in tiles.bodies_in(program.body):
        dots = {x.result: x for x in body if isinstance(x, Dot) and x.acc is None}
        fused = []
        for position, statement in enumerate(body if dots else ()):
            for product, addend in _addends(statement):
                if product in dots and len(users[product]) == 1 and not product.layout:
                    assert isinstance(statement, Map) and isinstance(product, TileValue)
                    acc = statement.outputs[0].like()
                    if isinstance(addend, TileValue) and addend.shape == acc.shape:
                        acc = addend
                    dot = replace(dots[product], result=statement.outputs[0], acc=acc)
                    start = [] if acc is addend else [Map.of(acc, addend, statement.line)]
                    body[position] = ir.Group([*start, dot])
                    fused.append(dots[product])
                    break
        parts = (x.body if isinstance(x, ir.Group) else [x] for x in body if x not in fused)
        body[:] = [statement for part in parts for statement in part]


def _addends(statement: ir.Statement) -> list[tuple[ir.Expr, ir.Expr]]:
    """Return both readings of an accumulating sum of two tiles, the later operand first."""
    if not isinstance(statement, Map) or statement.function.body or len(statement.updates) != 1:
        return []
    (total,) = statement.function.values
    if not (isinstance(total, ir.Op) and total.name == "add"):
        return []
    pairs = [(total.args[1], total.args[0]), (total.args[0], total.args[1])]
    shape = statement.shape
    return [
        (x, y)
        for x, y in pairs
        if getattr(x, "shape", None) == shape
        and x is not y
        and ((isinstance(y, TileValue) and y.shape == shape) or not tiles_in(y))
    ]


def fold_transposes(program: Program) -> None:
    """Have a product read a transposed operand where it lies."""
    definitions = tiles.definitions(program.body)

    def resolved(value: TileValue, k_axis: int) -> tuple[TileValue, int]:
        while isinstance(take := definitions[value], Take) and is_transpose(take):
            value, k_axis = take.source, 1 - k_axis
        return value, k_axis

    for dot in tiles.tile_statements(program.body):
        if isinstance(dot, Dot):
            (dot.a, a_axis), (dot.b, b_axis) = map(resolved, (dot.a, dot.b), dot.k_axes)
            dot.k_axes = a_axis, b_axis


def place_products(program: Program) -> None:
    """Plan each product, and round its operands up to whole instructions."""
    placer = _Placer(program)
    for dot in [x for x in tiles.tile_statements(program.body) if isinstance(x, Dot)]:
        with at_line(dot.line):
            placer.place(dot)
    program.body = placer.rewritten(program.body)


def is_stageable(statement: TileStatement | None) -> bool:
    """Return whether a statement is a load that can go straight to shared memory."""
    if not isinstance(statement, Load) or statement.pin or statement.result.layout:
        return False
    fill = statement.fill
    is_zero = fill is None or fill is ir.constant(0, fill.dtype)
    return is_zero and statement.access.engine.space is Space.GLOBAL


class _Placer:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._definitions = tiles.definitions(program.body)
        self._users = tiles.users(program.body)
        self._after: dict[ir.Statement, Body] = {}
        """What prepares a tile follows its definition, and so stays out of later loops."""
        self._instead: dict[ir.Statement, Body] = {}
        self._prepared: dict[object, TileValue] = {}
        self._written: dict[TileVariable, list[TileValue]] = defaultdict(list)
        for write in tiles.tile_statements(program.body):
            if isinstance(write, tiles.WriteTile):
                self._written[write.variable].append(write.source)
        self._depths: dict[ir.Statement, int] = {}
        self._measure(program.body, 0)

    def _measure(self, body: Body, depth: int) -> None:
        for statement in body:
            self._depths[statement] = depth
            for nested in statement.bodies:
                self._measure(nested, depth + isinstance(statement, ir.For | ir.Loop))

    def rewritten(self, body: Body) -> Body:
        def rule(statement: ir.Statement) -> Body:
            later = [x for added in self._after.pop(statement, []) for x in rule(added)]
            return [*self._instead.pop(statement, [statement]), *later]

        return expand(body, rule)

    def place(self, dot: Dot) -> None:
        program = self._program
        if needs_promotion(dot.a.dtype) and not has_tensor_cores(dot.a.dtype, program.target):
            dot.a, dot.b = (self._derived(x, ir.cast(x, cute.float16)) for x in (dot.a, dot.b))
        operands = dot.a, dot.b
        axes = [self._memory_axis(x) for x in operands]
        is_k_major = [
            axis in (None, k) or dot.a.dtype.bits != 16
            for axis, k in zip(axes, dot.k_axes, strict=True)
        ]
        result_axes = [
            k if self._is_computed_from_result(x, True) else None
            for x, k in zip(operands, dot.k_axes, strict=True)
        ]
        product = Product(
            dot.sizes,
            (dot.a.dtype, dot.b.dtype),
            (axes[0] is None, axes[1] is None),
            (is_k_major[0], is_k_major[1]),
            dot.acc is not None,
            self._feeds_product(dot.result) or self._is_computed_from_result(dot.acc, False),
            (result_axes[0], result_axes[1]),
        )
        dot.plan = plan_product(
            product, program.target, program.threads, dot.instruction, dot.warps
        )
        if dot.plan:
            return self._on_tensor_cores(dot, dot.plan)
        if dot.instruction not in (None, "fma") or dot.warps:
            by_warps = f" by {dot.warps} warps" if dot.warps else ""
            raise cute.TraceError(
                f"{dot.instruction or 'tensor cores'} cannot multiply {dot.a.dtype} tiles with "
                f"(M, N, K) = {dot.sizes}{by_warps}{program.in_block} on {program.target.arch}",
                "Tensor cores take no float32 and no integers above 8 bits. A warp needs 16 × 8 of "
                "the result and 32 bytes along K. wgmma needs sm_90a, and four warps along M.",
            )
        program.note("dot", "fma")
        self._instead[dot] = self._by_fma(dot)

    def _memory_axis(self, value: TileValue) -> int | None:
        """Return the contiguous axis of a tile that can come from memory without registers."""
        load = self._definitions[value]
        if value.shared:
            return value.shared.axis or 0
        return load.access.axis if isinstance(load, Load) and is_stageable(load) else None

    def _feeds_product(self, value: TileValue) -> bool:
        pending = [value]
        seen = {value}
        while pending:
            tile = pending.pop()
            for user in self._users.get(tile, ()):
                if isinstance(user, Dot) and user.a is tile and user.k_axes[0] == 1:
                    return True
                if isinstance(user, Map) and user.shape == value.shape:
                    pending += [x for x in user.outputs if x not in seen]
                    seen.update(user.outputs)
        return False

    def _is_computed_from_result(self, value: TileValue | None, is_carried: bool) -> bool:
        """Return whether a tile takes its layout from a product that is not transposed."""
        pending = [value] if value else []
        seen = {value}
        while pending:
            maker = self._definitions[pending.pop()]
            if isinstance(maker, Dot):
                return not (maker.plan and maker.plan.is_swapped)
            sources = maker.operands() if isinstance(maker, Map) else []
            if isinstance(maker, tiles.ReadTile) and is_carried:
                sources = self._written[maker.variable]
            pending += [x for x in sources if x not in seen and x.shape == maker.tiles()[0].shape]
            seen.update(sources)
        return False

    def _add(self, source: TileValue, statement: TileStatement) -> TileValue:
        """Put a statement that prepares `source` behind the definition of that."""
        origin = self._definitions[source]
        statement.line = cute.source_line()
        self._after.setdefault(origin, []).append(statement)
        (result,) = statement.tiles()
        self._definitions[result] = statement
        self._depths[statement] = self._depths[origin]
        return result

    def _derived(self, source: TileValue, formula: ir.Expr) -> TileValue:
        return self._add(source, Map.of(source.like(formula.dtype), formula, None))

    def _on_tensor_cores(self, dot: Dot, plan: MmaPlan) -> None:
        m, n, k = plan.sizes
        extents = (n, m) if plan.is_swapped else (m, n)
        placed = []
        for side, (value, k_axis) in enumerate(zip((dot.a, dot.b), dot.k_axes, strict=True)):
            shape = (extents[side], k) if k_axis else (k, extents[side])
            matrix = "ab"[side ^ plan.is_swapped]
            placed.append(self._operand(dot, self._widened(value, shape), k_axis, plan, matrix))
        dot.a, dot.b = placed
        layout = plan.layout("c", plan.is_swapped)
        if extents == dot.result.shape and dot.result.layout in (None, layout):
            dot.result.layout = layout
            return
        result = TileValue(extents, dot.result.dtype)
        result.layout = layout
        steps: Body = []
        acc = dot.acc
        if dot.acc and dot.acc.shape != extents:
            steps.append(_resized(acc := result.like(), dot.acc))
        steps += [replace(dot, result=result, acc=acc), _resized(dot.result, result)]
        for step in steps:
            step.line = dot.line
        self._instead[dot] = steps

    def _widened(self, value: TileValue, shape: Shape) -> TileValue:
        """Return a tile with zeros up to a larger shape. A load just makes those itself."""
        if shape == value.shape:
            return value
        places = coordinates(shape)
        is_own = all_of(below(*pair) for pair in zip(places, value.shape, strict=True))
        load = self._definitions[value]
        result = TileValue(shape, value.dtype)
        is_plain = isinstance(load, Load) and is_stageable(load) and not load.operands()
        is_pinned = value.shared is not None and value.shared.is_pinned
        if isinstance(load, Load) and is_plain and not is_pinned and len(self._users[value]) == 1:
            own = zip(coordinates(value.shape), places, strict=True)
            moved = Cloner({old: new for old, new in own if not isinstance(old, ir.Const)})
            load.access = replace(load.access.substituted(moved.expr), shape=shape).masked(is_own)
            load.result = result
            result.shared = value.shared and shared_layout(shape, value.dtype, load.access.axis)
            self._definitions[result] = load
            return result
        self._add(value, _resized(result, value))
        return self._derived(
            result, ir.build("select", is_own, result, ir.constant(0, value.dtype))
        )

    def _operand(
        self, dot: Dot, value: TileValue, k_axis: int, plan: MmaPlan, matrix: str
    ) -> TileValue:
        axis = self._memory_axis(value)
        if plan.instruction == "wgmma":
            if matrix == "a" and plan.atom.space_of("A") is Space.REGISTER:
                return value
            is_readable = axis == k_axis or (axis is not None and value.dtype.bits == 16)
            return self._shared(value, axis if is_readable and axis is not None else k_axis)
        if axis is None:
            # Each warp that shares an operand would need all of it in its own registers.
            return value if plan.groups[matrix == "a"] == 1 else self._shared(value, k_axis)
        value = value if value.shared else self._shared(value, axis)
        layout = plan.layout(matrix, k_axis == 0)
        is_invariant = self._depths[self._definitions[value]] < self._depths[dot]
        if not is_invariant or layout.words(value.dtype) > _MAX_KEPT_WORDS:
            return value
        kept = self._derived(value, value)
        kept.layout = layout
        return kept

    def _shared(self, value: TileValue, axis: int) -> TileValue:
        """Return the tile in shared memory, in the usual layout that is contiguous along `axis`."""
        wanted = shared_layout(value.shape, value.dtype, axis)
        if value.shared and value.shared.layout == wanted.layout:
            return value
        load = self._definitions[value]
        if not value.shared and isinstance(load, Load) and is_stageable(load):
            value.shared = shared_layout(value.shape, value.dtype, load.access.axis)
            return self._shared(value, axis)
        if (value, axis) not in self._prepared:
            result = value.like()
            result.shared = wanted
            self._prepared[value, axis] = self._add(value, tiles.ToShared(result, value))
        return self._prepared[value, axis]

    def _by_fma(self, dot: Dot) -> Body:
        """Add the product of one column of A and one row of B at a time."""
        m, n, depth = dot.sizes
        dtype = dot.result.dtype
        k = ir.Symbol("k", index_type(), ir.Facts(0, depth - 1))
        total = TileVariable("sums", dtype, shape=(m, n))
        start, old, new = (dot.result.like() for _ in range(3))
        step: Body = [tiles.ReadTile(old, total)]
        factors = []
        for side, (value, k_axis) in enumerate(zip((dot.a, dot.b), dot.k_axes, strict=True)):
            axis = self._memory_axis(value)
            value = (
                value if value.shared else self._shared(value, 1 - k_axis if axis is None else axis)
            )
            line = TileValue((1, n) if side else (m, 1), value.dtype)
            place = coordinates(line.shape)[side]
            step.append(Take(line, value, (place, k) if k_axis else (k, place)))
            factors.append(ir.cast(line, dtype))
        if dtype.is_float:
            formula = ir.build("fma", *factors, old)
        else:
            formula = ir.build("add", ir.build("mul", *factors), old)
        step += [Map.of(new, formula, None), tiles.WriteTile(total, new)]
        zero, stop, one = (ir.Const(x, k.dtype) for x in (0, depth, 1))
        body = [
            tiles.DeclareTile(total),
            Map.of(start, dot.acc or ir.constant(0, dtype), None),
            tiles.WriteTile(total, start),
            ir.For(ir.Label("fma"), step, k, zero, stop, one, unroll=4),
            tiles.ReadTile(dot.result, total),
        ]
        for statement in ir.walk(body):
            statement.line = dot.line
        return body


def _resized(result: TileValue, source: TileValue) -> Take:
    """Return the statement that cuts a tile short, or extends it with arbitrary elements."""
    extents = (ir.Const(x, index_type()) for x in padded(source.shape))
    places = zip(coordinates(result.shape), extents, strict=True)
    return Take(result, source, tuple(ir.build("mod", *pair) for pair in places))
