"""Keeping a kernel's Python ints exact, at no cost to the kernel where the sizes allow that.

The host bounds each operation from the launch's scalar arguments. Where a bound fits the type,
later calls only check that it still does. Where it does not, the line is traced again in int64.
What has no bound is checked by an assertion in the kernel.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable

from cute_py import ir
from cute_py.dsl import ExactIntegers, OverflowCandidate
from cute_py.errors import SourceLine, TraceError
from cute_py.ir.analysis import Magnitudes, Polynomial, greatest
from cute_py.runtime.plan.host_trace import HostTrace
from cute_py.runtime.plan.steps import LaunchStep
from cute_py.tensor import DType, bool_, float64, int32, int64

_MODULAR = ("add", "sub", "mul", "neg", "and", "or", "xor", "invert", "assume")
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "shl": "<<", "pow": "**"}
_LONGEST_SHIFT = 64


class Overflows:
    """What may overflow in one trace of a kernel."""

    def __init__(self, host: HostTrace, launch: LaunchStep, integers: ExactIntegers) -> None:
        self.launch = launch
        self._host = host
        self._on_host = {extent: extent for extent in launch.grid}
        for parameter, _, values in launch.sources:
            if isinstance(parameter, ir.Expr):
                self._on_host[parameter] = values[0]
        self._too_narrow = integers.too_narrow
        self.needs_64_bits: set[Hashable] = set(self._too_narrow)
        self._unproven: list[OverflowCandidate] = []
        if integers.operations:
            magnitudes = Magnitudes(launch.kernel, dict(zip("xyz", launch.grid, strict=True)))
            operations = _without_wrapping(integers, magnitudes)
            for dtype in (int32, int64):
                self._prove([x for x in operations if x.args[0].dtype is dtype], dtype, magnitudes)

    def _prove(
        self, operations: list[OverflowCandidate], dtype: DType, magnitudes: Magnitudes
    ) -> None:
        by_line: dict[SourceLine, dict[int, Polynomial]] = defaultdict(dict)
        for number, operation in enumerate(operations):
            if (bound := magnitudes.of_operation(operation.name, operation.args)) is None:
                self._unproven.append(operation)
            else:
                by_line[operation.line][number] = bound
        # One test for the whole kernel costs a call least.
        if self._fits([x for bounds in by_line.values() for x in bounds.values()], dtype):
            return
        for line, bounds in by_line.items():
            if not self._fits(list(bounds.values()), dtype):
                self._unproven += [operations[number] for number in bounds]
                if dtype is int32:
                    self.needs_64_bits.add(line)

    def _fits(self, bounds: list[Polynomial], dtype: DType) -> bool:
        """Return whether the bounds fit in this call, and tie the plan to calls that agree."""
        polynomial = greatest(bounds) or {}
        if not any(polynomial):
            return bool(sum(polynomial.values()) <= dtype.max)
        fixed = len(polynomial)  # each term is rounded down
        terms = []
        for monomial, coefficient in polynomial.items():
            if not monomial:
                fixed += int(coefficient)
                continue
            above = _factors(coefficient.numerator)
            below = _factors(coefficient.denominator)
            for unknown, power in monomial:
                assert isinstance(unknown, ir.Expr)
                size = self._magnitude(unknown)
                above += [size] * power
                below += [_exact("max", size, ir.Const(1, int64))] * -power
            term = _folded("mul", above or [ir.Const(1, int64)])
            terms.append(_folded("floordiv", [term, *below]))
        room = ir.Const(dtype.max - fixed, int64)
        fits = ir.Op("le", (_folded("add", terms), room), bool_, ir.Facts())
        return bool(self._host.specialise(fits))

    def _magnitude(self, root: ir.Expr) -> ir.Expr:
        """Return the host's expression for the magnitude of one that all threads agree on."""
        for expr in ir.subexpressions(root, set(self._on_host)):
            args = [self._on_host[arg] for arg in expr.args]
            self._on_host[expr] = _without_traps(expr, args) if isinstance(expr, ir.Op) else expr
        value = self._on_host[root]
        if value.dtype not in (int32, int64):
            value = ir.Op("cast", (value,), int64, ir.Facts())
        return value if root.facts.low >= 0 else _exact("abs", value)

    def check_in_kernel(self) -> None:
        """Add an assertion for each operation that the host cannot vouch for."""
        if self._too_narrow:
            (line, name), dtype = next(iter(self._too_narrow.items()))
            raise TraceError(
                f"`{name}` starts as a Python number and becomes {dtype}",
                f"Start it with that type, as in `{dtype!r}(0)`.",
                line,
            )
        if not self._unproven:
            return
        whole, low_bits = _uses(self.launch.kernel)
        for name, args, result, line, place in self._unproven:
            # One that is in neither set may have been folded into a test, by its type's limits.
            may_wrap = isinstance(result, ir.Op) and (result in low_bits or not result.wraps)
            if may_wrap and result not in whole:
                continue
            dtype = args[0].dtype
            shown = f"{{}} {_SIGNS[name]} {{}}" if name in _SIGNS else f"{name}({{}})"
            advice = "For a larger range, start from `cute.int64(...)`. " if dtype is int32 else ""
            advice += f"To wrap round, give an operand a type, as in `{dtype!r}(x)`"
            if (fits := _result_fits(name, args)) is not ir.TRUE:
                message, text = (f"{x} overflows {dtype}. {advice}" for x in (shown, "an integer"))
                place.append(ir.Assert(fits, message, tuple(args), text=text, line=line))


def _exact(name: str, *args: ir.Expr) -> ir.Expr:
    """Return a host operation as it stands, since the simplifier would go by the type's width."""
    return ir.Op(name, args, args[-1].dtype, ir.Facts())


def _without_traps(op: ir.Op, args: list[ir.Expr]) -> ir.Expr:
    """Return `op` for the host, which lacks the branches that guard it in the kernel."""
    zero = ir.Const(0, op.dtype)
    one = ir.Const(1, op.dtype)
    if op.dtype.is_integer and op.name in ("floordiv", "mod"):
        args[1] = _exact("select", ir.Op("eq", (args[1], zero), bool_, ir.Facts()), one, args[1])
    elif op.dtype.is_integer and op.name in ("shl", "shr", "pow"):
        args[1] = _exact("min", _exact("max", args[1], zero), ir.Const(_LONGEST_SHIFT, op.dtype))
    return ir.Op(op.name, tuple(args), op.dtype, op.facts)


def _factors(number: int) -> list[ir.Expr]:
    return [] if number == 1 else [ir.Const(number, int64)]


def _folded(name: str, operands: list[ir.Expr]) -> ir.Expr:
    return functools.reduce(functools.partial(_exact, name), operands)


def _without_wrapping(integers: ExactIntegers, magnitudes: Magnitudes) -> list[OverflowCandidate]:
    """Leave out what was computed from a variable before it turned out to have a type."""
    variables = set(integers.wrapping)
    wrapping: set[ir.Expr] = set()
    seen: set[ir.Expr] = set()

    def wraps(root: ir.Expr) -> bool:
        for expr in ir.subexpressions(root, seen):
            inherits = expr.dtype is not bool_ and not wrapping.isdisjoint(expr.args)
            if inherits or magnitudes.reads.get(expr) in variables:
                wrapping.add(expr)
        return root in wrapping

    count = 0
    while count < len(variables):  # to a fixed point
        count = len(variables)
        seen.clear()
        writes = magnitudes.writes.items()
        variables |= {name for name, values in writes if any(wraps(x) for x, _ in values)}
    return [x for x in integers.operations if not (variables and any(map(wraps, x.args)))]


def _uses(kernel: ir.Kernel) -> tuple[set[ir.Expr], set[ir.Expr]]:
    """Return the expressions whose whole value matters, and those whose low bits do.

    An offset is among the latter: wrapping round on the way to one in range changes nothing.
    """
    pending: list[tuple[ir.Expr, bool]] = []
    for statement in ir.walk(kernel.body):
        if isinstance(statement, ir.Assert) or not isinstance(statement, ir.Check):
            operands = statement.operands.values() if isinstance(statement, ir.Call) else ()
            expressions = statement.expressions()
            for offset in (x.offset for x in operands if isinstance(x, ir.Address)):
                expressions.remove(offset)
                pending.append((offset, False))
            pending += [(expr, True) for expr in expressions]
    found: dict[bool, set[ir.Expr]] = {True: set(), False: set()}
    while pending:
        expr, is_whole = pending.pop()
        if isinstance(expr, ir.Op) and expr not in found[is_whole]:
            found[is_whole].add(expr)
            if _drops_high_bits(expr):
                is_whole = False
            elif expr.name not in _MODULAR:
                is_whole = True
            pending += [(arg, is_whole) for arg in expr.args]
    return found[True], found[False]


def _drops_high_bits(op: ir.Op) -> bool:
    last = op.args[-1]
    if op.name == "cast":
        return op.dtype.is_integer and op.dtype.bits <= op.args[0].dtype.bits
    if not (isinstance(last, ir.Const) and op.dtype.is_integer and last.value >= 0):
        return False
    return op.name == "and" or (op.name == "mod" and last.value.bit_count() == 1)


def _result_fits(name: str, args: list[ir.Expr]) -> ir.Expr:
    dtype = args[0].dtype
    if dtype is int32 and name not in ("shl", "pow"):
        exact = ir.build(name, *(ir.cast(arg, int64) for arg in args))
        return ir.build("eq", ir.cast(ir.cast(exact, int32), int64), exact)
    floats = [ir.cast(arg, float64) for arg in args]
    if name == "shl":
        amount = ir.build("min", floats[1], ir.constant(_LONGEST_SHIFT, float64))
        floats[1] = ir.build("exp2", amount)
        name = "mul"
    magnitude = ir.build("abs", ir.build(name, *floats))
    return ir.build("lt", magnitude, ir.constant(dtype.max + 1, float64))
