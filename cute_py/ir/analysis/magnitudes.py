"""Upper bounds on the magnitude of a kernel's integers, in terms of what its launch knows.

A bound is a polynomial with positive coefficients. Its unknowns stand for the magnitudes of
expressions that are the same in all threads, and a negative power for a division by one of them.
So `block_idx().x // n * stride` is at most `grid * n**-1 * stride + stride`.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from fractions import Fraction

from cute_py.ir.expr import Const, Expr, Facts, Op, Parameter, Special, subexpressions
from cute_py.ir.statements import For, Kernel, Loop, Read, Registers, Statement, Write

Monomial = frozenset[tuple[Expr | Registers, int]]
Polynomial = dict[Monomial, Fraction]
Magnitude = Polynomial | None
"""None if there is no bound, since the value depends on data or on a `while` loop."""

_SMALL = 1 << 16  # below this, a constant bound is as good as one that follows the sizes
_MAX_TERMS = 64
_MAX_FACTORS = 8
_MAX_SHIFT = 64


def _constant(number: float | Fraction) -> Polynomial:
    return {frozenset(): Fraction(number)} if number else {}


def _unknown(thing: Expr | Registers, power: int = 1) -> Polynomial:
    return {frozenset([(thing, power)]): Fraction(1)}


def _sum(*terms: Magnitude) -> Magnitude:
    total: Polynomial = defaultdict(Fraction)
    for term in terms:
        if term is None:
            return None
        for monomial, coefficient in term.items():
            total[monomial] += coefficient
    return dict(total) if len(total) <= _MAX_TERMS else None


def greatest(bounds: Iterable[Magnitude]) -> Magnitude:
    """Return a bound that is no less than any of `bounds`."""
    result: Polynomial = {}
    for bound in bounds:
        if bound is None:
            return None
        result |= {key: max(scale, result.get(key, scale)) for key, scale in bound.items()}
    return result


def _product(a: Magnitude, b: Magnitude) -> Magnitude:
    if a is None or b is None:
        return None
    terms = []
    for first, scale in a.items():
        for second, factor in b.items():
            powers = dict(first)
            powers |= {thing: powers.get(thing, 0) + power for thing, power in second}
            if sum(map(abs, powers.values())) > _MAX_FACTORS:
                return None
            terms.append({frozenset(x for x in powers.items() if x[1]): scale * factor})
    return _sum(*terms)


def _variables(monomial: Monomial) -> list[Registers]:
    return [thing for thing, _ in monomial if isinstance(thing, Registers)]


class Magnitudes:
    """The bounds of one kernel. `grid` has the expression that limits each block index."""

    def __init__(self, kernel: Kernel, grid: Mapping[str, Expr]) -> None:
        self._grid = grid
        self._loops: dict[Expr, For] = {}
        self.reads: dict[Expr, Registers] = {}
        """The variable behind each snapshot."""
        self.writes: dict[Registers, list[tuple[Expr, tuple[For | Loop, ...]]]] = defaultdict(list)
        """What each variable is given, and inside which loops."""
        self._seen: set[Expr] = set()
        self._uniform: set[Expr] = set()
        self._bounds: dict[Expr, Magnitude] = {}
        self._variables: dict[Registers, Magnitude] = {}
        self._collect(kernel.body, ())

    def _collect(self, body: list[Statement], loops: tuple[For | Loop, ...]) -> None:
        for statement in body:
            if isinstance(statement, Read) and statement.index is None:
                self.reads[statement.result] = statement.registers
            elif isinstance(statement, Write) and statement.index is None:
                self.writes[statement.registers].append((statement.value, loops))
            elif isinstance(statement, For):
                self._loops[statement.index] = statement
            inside = (*loops, statement) if isinstance(statement, For | Loop) else loops
            for nested in statement.bodies:
                self._collect(nested, inside)

    def of_operation(self, name: str, args: list[Expr]) -> Magnitude:
        """Return the bound of an operation's exact result."""
        for arg in args:
            self._of(arg)
        return self._resolved(self._operation(name, tuple(args)))

    def _of(self, root: Expr) -> Magnitude:
        """Return a bound in which variables are still unknowns."""
        for expr in subexpressions(root, self._seen):
            is_input = isinstance(expr, Const | Parameter)
            if is_input or (expr.args and self._uniform.issuperset(expr.args)):
                self._uniform.add(expr)
            self._bounds[expr] = self._expression(expr)
        return self._bounds[root]

    def _expression(self, expr: Expr) -> Magnitude:
        if not expr.dtype.is_integer:
            return _constant(1) if expr.dtype.kind == "bool" else None
        largest = max(-expr.facts.low, expr.facts.high)
        if largest <= _SMALL or isinstance(expr, Const):
            return _constant(largest)
        if isinstance(expr, Op):
            bound = self._operation(expr.name, expr.args)
            return _unknown(expr) if bound is None and expr in self._uniform else bound
        if isinstance(expr, Parameter):
            return _unknown(expr)
        if isinstance(expr, Special):
            return _unknown(self._grid[expr.name[-1]])
        if loop := self._loops.get(expr):
            return greatest([self._of(loop.start), self._of(loop.stop)])
        return _unknown(self.reads[expr]) if expr in self.reads else None

    def _operation(self, name: str, args: tuple[Expr, ...]) -> Magnitude:
        bounds = [self._bounds[arg] for arg in args]
        are_natural = all(arg.facts.low >= 0 for arg in args)
        if name in ("cast", "assume", "neg", "abs") or (name == "sub" and are_natural):
            return greatest(bounds)
        if name in ("add", "sub") or (name in ("or", "xor") and are_natural):
            return _sum(*bounds)
        if name == "mul":
            return _product(*bounds)
        if name in ("floordiv", "shr"):
            return _sum(_product(bounds[0], self._reciprocal(name, args[1])), _constant(1))
        if name == "mod":
            return bounds[0] if bounds[1] is None and are_natural else bounds[1]
        if name == "and" or (name == "min" and are_natural):
            # Either operand is a bound if it is not negative. A constant usually stands last.
            natural = [x for x, arg in zip(bounds, args, strict=True) if arg.facts.low >= 0]
            if limits := [x for x in natural if x is not None]:
                return limits[-1]
        if name in ("and", "or", "xor", "invert"):
            return _sum(_product(greatest(bounds), _constant(2)), _constant(1))
        if name in ("min", "max", "select"):
            return greatest(bounds[-2:])
        return self._power(name, *args) if name in ("shl", "pow") else None

    def _reciprocal(self, name: str, divisor: Expr) -> Polynomial:
        if name == "shr":
            return _constant(Fraction(1, 1 << int(min(max(divisor.facts.low, 0), _MAX_SHIFT))))
        if divisor in self._uniform and not isinstance(divisor, Const):
            return _unknown(divisor, -1)
        return _constant(Fraction(1, int(max(divisor.facts.low, -divisor.facts.high, 1))))

    def _power(self, name: str, base: Expr, amount: Expr) -> Magnitude:
        bound = self._bounds[base]
        most = amount.facts.high
        if amount in self._uniform and most > _MAX_SHIFT:
            if name == "shl":
                power = Op("shl", (Const(1, amount.dtype), amount), amount.dtype, Facts())
                return _product(bound, _unknown(power))
            if base in self._uniform:
                return _unknown(Op("pow", (base, amount), base.dtype, Facts()))
        if most > _MAX_SHIFT:
            return None
        if name == "shl":
            return _product(bound, _constant(1 << int(max(most, 0))))
        result: Magnitude = _constant(1)
        for _ in range(int(most)):
            result = greatest([_product(result, bound), _constant(1)])
        return result

    def _resolved(self, bound: Magnitude) -> Magnitude:
        """Put the bound of each variable in its place."""
        terms = []
        for monomial, coefficient in (bound or {}).items():
            term: Magnitude = _constant(coefficient)
            for thing, power in monomial:
                if isinstance(thing, Registers):
                    for _ in range(power):
                        term = _product(term, self._variable(thing))
                else:
                    term = _product(term, _unknown(thing, power))
            terms.append(term)
        return None if bound is None else _sum(*terms)

    def _variable(self, variable: Registers) -> Magnitude:
        """Bound variables that feed each other, as a running sum does, by all that is added."""
        if variable not in self._variables:
            cycle = {x for x in self._sources(variable) if variable in self._sources(x)}
            cycle.add(variable)
            self._variables |= dict.fromkeys(cycle)  # in case a loop's bounds depend on them
            writes = [write for member in cycle for write in self.writes[member]]
            # The loops that enclose every write restart the sum, so they do not multiply it.
            outside = min((len(loops) for _, loops in writes), default=0)
            starts: list[Magnitude] = []
            steps: list[Magnitude] = []
            for value, loops in writes:
                bound = self._of(value)
                own = {key: x for key, x in (bound or {}).items() if cycle & set(_variables(key))}
                is_linear = all([power for _, power in key] == [1] for key in own)
                if bound is None or not is_linear or sum(own.values()) > 1:
                    return None
                rest = self._resolved({key: x for key, x in bound.items() if key not in own})
                for loop in loops[outside:] if own and rest else ():
                    rest = _product(rest, self._iterations(loop))
                (steps if own else starts).append(rest)
            self._variables |= dict.fromkeys(cycle, _sum(greatest(starts), *steps))
        return self._variables[variable]

    def _sources(self, variable: Registers) -> set[Registers]:
        """Return the variables on whose magnitude this one's depends, directly or not."""
        found: set[Registers] = set()
        pending = [variable]
        while pending:
            bounds = [self._of(value) or {} for value, _ in self.writes[pending.pop()]]
            new = {x for bound in bounds for key in bound for x in _variables(key)} - found
            found |= new
            pending += new
        return found

    def _iterations(self, loop: For | Loop) -> Magnitude:
        if not isinstance(loop, For):
            return None
        self._of(loop.step)
        distance = self._of(loop.stop)
        if loop.start.facts.low < 0:
            distance = _sum(distance, self._of(loop.start))
        steps = _product(distance, self._reciprocal("floordiv", loop.step))
        return self._resolved(_sum(steps, _constant(1)))
