"""Random expression trees, each beside the values that plain NumPy gives for it."""

import math
from typing import NamedTuple

import numpy as np

from cute_py.ir import (
    COMPARISONS,
    Const,
    Expr,
    Facts,
    Parameter,
    build,
    cast,
    function_of,
    subexpressions,
)
from cute_py.tensor import ALL_DTYPES, bool_

INTEGERS = [dtype for dtype in ALL_DTYPES if dtype.is_integer]
SAMPLES = 24
_INDEXING = ["add", "add", "sub", "mul", "floordiv", "mod"]
_BINARY = [*_INDEXING, *_INDEXING, "min", "max", "and", "or", "xor", "shl", "shr"]


class Sampled(NamedTuple):
    expr: Expr
    values: np.ndarray


def evaluate(root, inputs):
    """Return the value of `root`, given those of its symbols."""
    values = dict(inputs)
    with np.errstate(all="ignore"):
        for expr in subexpressions(root, set(inputs)):
            if isinstance(expr, Const):
                values[expr] = expr.dtype.numpy.type(expr.value)
            else:
                values[expr] = function_of(expr.name, expr.dtype)(*(values[x] for x in expr.args))
    return values[root]


class Trees:
    """A few parameters with random facts, and trees over them."""

    def __init__(self, random):
        self.random = random
        self.inputs = {}
        self.valid = np.ones(SAMPLES, bool)
        """The samples that neither divide by zero nor overflow an index."""
        self.nodes = []
        self.like_an_index = random.random() < 0.5
        """Whether to keep to sums and small numbers, which the simplifier works hardest on."""

    def number(self, dtype):
        choice = self.random.random()
        if self.like_an_index and choice < 0.9:
            value = self.random.choice([1, 2, 3, 4, 6, 8, 12, 16, -4])
        elif choice < 0.7:
            value = self.random.choice([0, 1, 2, 3, 4, 6, 7, 8, 12, 16, 31, 32, 64, -1, -2, -8])
        elif choice < 0.85:
            value = self.random.choice([dtype.min, dtype.min + 1, dtype.max - 1, dtype.max])
        else:
            value = self.random.randint(dtype.min, dtype.max) >> self.random.randrange(dtype.bits)
        return min(max(value, dtype.min), dtype.max)

    def parameter(self, dtype):
        random = self.random
        divisor = random.choice([1, 1, 1, 2, 3, 4, 8])
        low, high = sorted(self.number(dtype) for _ in range(2))
        if random.random() < 0.2:
            low, high = dtype.min, dtype.max
        first, last = -(-low // divisor), high // divisor
        if first > last:
            divisor, first, last = 1, low, high
        picks = [first, last, *(random.randint(first, last) for _ in range(4))]
        picks += [min(max(self.number(dtype), first), last) for _ in range(4)]
        values = np.array([divisor * random.choice(picks) for _ in range(SAMPLES)], dtype.numpy)
        if dtype.kind == "int" and dtype.bits >= 32 and random.random() < 0.3:
            low, high = random.choice([low, low, -math.inf]), math.inf
        parameter = Parameter("p", dtype, Facts(low, high, divisor))
        self.inputs[parameter] = values
        return Sampled(parameter, values)

    def leaf(self, dtype):
        earlier = [node for node in self.nodes if node.expr.dtype is dtype]
        if earlier and self.random.random() < 0.6:
            return self.random.choice(earlier)
        self.nodes.append(self.parameter(dtype))
        return self.nodes[-1]

    def constant(self, dtype):
        value = self.number(dtype)
        return Sampled(Const(value, dtype), np.full(SAMPLES, value, dtype.numpy))

    def tree(self, dtype, depth):
        random = self.random
        if dtype is bool_:
            if depth > 1 and random.random() < 0.3:
                name = random.choice(["and", "or", "xor", "invert"])
                count = 1 if name == "invert" else 2
                return self.apply(name, dtype, *(self.tree(dtype, depth - 1) for _ in range(count)))
            operands = self.operands(random.choice(INTEGERS), depth)
            return self.apply(random.choice(COMPARISONS), dtype, *operands)
        choice = random.random()
        if depth <= 0:
            return self.leaf(dtype)
        if choice < 0.08:
            return self.apply(
                "cast", dtype, self.tree(random.choice([*INTEGERS, bool_]), depth - 1)
            )
        if choice < 0.14:
            return self.apply(
                "select", dtype, self.tree(bool_, depth - 1), *self.operands(dtype, depth)
            )
        if choice < 0.22:
            name = random.choice(["neg", "abs", "invert"])
            return self.apply(name, dtype, self.tree(dtype, depth - 1))
        name = random.choice(_INDEXING if self.like_an_index else _BINARY)
        return self.apply(name, dtype, *self.operands(dtype, depth))

    def operands(self, dtype, depth):
        first, choice = self.tree(dtype, depth - 1), self.random.random()
        if choice < 0.5:
            return (first, self.constant(dtype))[:: 1 if choice < 0.42 else -1]
        return first, self.tree(dtype, depth - self.random.choice([1, 2]))

    def apply(self, name, dtype, *operands):
        exprs, arrays = zip(*operands, strict=True)
        with np.errstate(all="ignore"):
            values = function_of(name, dtype)(*arrays)
        if name in ("floordiv", "mod"):
            self.valid &= arrays[1] != 0
        expr = cast(exprs[0], dtype) if name == "cast" else build(name, *exprs)
        if name in _EXACT and any(math.isinf(end) for x in exprs for end in x.facts[:2]):
            exact = [_EXACT[name](*map(int, sample)) for sample in zip(*arrays, strict=True)]
            self.valid &= [dtype.min <= value <= dtype.max for value in exact]
        self.nodes.append(Sampled(expr, values))
        return self.nodes[-1]


_EXACT = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "floordiv": lambda a, b: a // (b or 1),
    "shl": lambda a, b: a << min(max(b, 0), 64),
    "neg": lambda a: -a,
    "abs": abs,
}
