"""An author of random functions, to be run both traced and as plain Python."""

import random

NAMES = "abcd"
"""Small integers, which are Python's own in a plain run."""
TYPED = {"n": "int8", "h": "uint32", "w": "int64", "f": "float32", "g": "float64"}
"""Numbers that wrap round or are rounded, which are NumPy's in a plain run."""
RESULTS = [*NAMES, *TYPED, "pair[0]", "pair[1][0]", "state.value"]
NARROWER = {"int64": "n", "float64": "f"}


def indent(lines):
    return ["    " + line for line in lines]


class Author:
    """Writes `main_SEED(a, b, c, d)`, which always ends, and a helper for it."""

    def __init__(self, seed, depth):
        self.random = random.Random(seed)
        self.seed, self.depth = seed, depth
        self.helper = None
        self.counters = 0
        self.typed = self.random.sample(sorted(TYPED), 2)

    def program(self):
        self.result = self.name
        early = [f"if {self.condition()}:", f"    return {self.name()}"]
        helper = [*self.random.choice([early, self.statement(1, False)]), f"return {self.small()}"]
        self.helper = f"helper_{self.seed}"
        start = [f"{x} = {TYPED[x]}({self.name()} % 50)" for x in TYPED]
        start += [f"{self.name()} = {self.random.randint(-3, 3)}"]
        start += ["pair, state = (a, (f, 2)), Var(b)"]
        self.result = lambda: ", ".join(RESULTS)
        main = [*start, *self.statement(self.depth, False, plain=0), self.assignment()]
        return "\n".join(
            [
                *["@jit", f"def {self.helper}(a, b, c, d):", *indent(helper)],
                *["@jit", f"def main_{self.seed}(a, b, c, d):", *indent(main)],
                f"    return {self.result()}\n",
            ]
        )

    def name(self):
        return self.random.choice(NAMES)

    def atom(self):
        return self.name() if self.random.random() < 0.75 else str(self.random.randint(-4, 9))

    def small(self):
        return f"{self.expression(self.random.choice([1, 1, 2]))} % 23 - 9"

    def expression(self, depth):
        if depth == 0:
            return self.atom()
        x, y = self.expression(depth - 1), self.expression(self.random.randrange(depth))
        divisor = self.random.choice([2, 3, 4, -2, -3])
        forms = [
            *(f"({x} {operator} {y})" for operator in ("+", "-", "*", "&", "^", "and", "or")),
            f"({x} // {divisor})",
            f"({x} % {divisor})",
            f"({x} // ({y} or 3))",
            f"({x} >> 1)",
            f"min({x}, {y})",
            f"max({x}, {y})",
            f"abs({x})",
            f"({x} if {self.condition(0)} else {y})",
        ]
        return self.random.choice(forms)

    def typed_expression(self, name, depth):
        """Return an expression of the same type as the variable `name`."""
        dtype = TYPED[name]
        is_float = dtype.startswith("float")
        if depth == 0:
            constant = self.random.choice([0.1, -1.7, 3.0] if is_float else [3, 101, 127])
            other = self.random.choice("fgnw" if is_float else "nhw")
            forms = [f"{dtype}({x})" for x in (constant, f"{self.name()} % 50", other)]
            return self.random.choice([name, name, *forms])
        x, y = self.typed_expression(name, depth - 1), self.typed_expression(name, 0)
        z = NARROWER.get(dtype, name)
        forms = [f"({x} {operator} {y})" for operator in "+-*"]
        forms += [f"({x} * {y} + {z})", f"max({x}, {y})", f"({x} if {self.condition(0)} else {y})"]
        if is_float:
            forms += [f"({x} / (abs({y}) + {dtype}(1)))", f"(-{x})"]
        else:
            forms += [f"({x} {operator} {dtype}(5))" for operator in ("//", "%", "<<", ">>")]
            forms += [f"({x} ^ {y})", f"({x} or {y})"]
        return self.random.choice(forms)

    def typed_assignment(self):
        name, small = self.random.choice(self.typed), self.name()
        dtype, value = TYPED[name], self.typed_expression(name, 2)
        if dtype.startswith("float"):  # it stays finite, and fits an integer
            value = f"min(max({value}, {dtype}(-999)), {dtype}(999))"
            back = f"int({name}) % 11"
        else:
            back = f"int(int32({name} % {dtype}(11)))"
        return self.random.choice([f"{name} = {value}"] * 3 + [f"{small} = {back}"])

    def condition(self, depth=1):
        x, y, z = self.name(), self.atom(), self.atom()
        if depth and self.random.random() < 0.4:
            operator = self.random.choice(["and", "or", "and not"])
            return f"({self.condition(depth - 1)} {operator} {self.condition(depth - 1)})"
        comparison = self.random.choice(["<", "<=", ">", ">=", "!="])
        forms = [f"{x} {comparison} {y}", f"{y} < {x} <= {z}", f"{x} % 3 == 0", f"{x} & 1"]
        forms += [f"{x} in ({y}, 2, -1)"]
        if self.helper:
            typed = self.random.choice(self.typed)
            forms += [f"{typed} {comparison} {TYPED[typed]}({y} % 50)"] * 2
        return self.random.choice(forms)

    def block(self, depth, in_loop):
        count = self.random.randint(1, 2)
        return [line for _ in range(count) for line in self.statement(depth, in_loop)]

    def statement(self, depth, in_loop, plain=0.4):
        if depth == 0 or self.random.random() < plain:
            return [self.assignment()]
        if self.random.random() < 0.45:
            return self.branch(depth - 1, in_loop)
        return self.loop(depth - 1)

    def assignment(self):
        x, y = self.random.sample(NAMES, 2)
        forms = [
            f"{x} = {self.small()}",
            f"{x} = {self.small()}",
            f"{x} = {self.atom()}",
            f"{x}, {y} = {y}, {x}",
            f"{x} += 1",
        ]
        if self.helper:
            arguments = ", ".join(self.atom() for _ in NAMES)
            forms += [
                *[f"{x} = {self.helper}({arguments})"] * 3,
                f"pair, {x} = ({y}, (f, pair[0])), pair[1][1]",
                f"state.value, {x} = {y} + 1, state.value",
                *(self.typed_assignment() for _ in range(6)),
            ]
        return self.random.choice(forms)

    def suite(self, depth, in_loop, jump_chance):
        lines = self.block(depth, in_loop)
        if self.random.random() < jump_chance:
            jumps = [f"return {self.result()}", *["break", "continue"] * 2 * in_loop]
            lines.append(self.random.choice(jumps))
        return indent(lines)

    def branch(self, depth, in_loop):
        heads = [f"if {self.condition()}:"]
        heads += [f"elif {self.condition()}:" for _ in range(self.random.choice([0, 0, 0, 1]))]
        heads += ["else:"] * self.random.randint(0, 1)
        chance = 0.5 if in_loop else 0.15
        return [line for head in heads for line in (head, *self.suite(depth, in_loop, chance))]

    def loop(self, depth):
        body = self.suite(depth, True, 0.1)
        if self.random.random() < 0.3:
            self.counters += 1
            fuel = f"fuel{self.counters}"
            head = f"while {fuel} < 3 and {self.condition()}:"
            return [f"{fuel} = 0", head, f"    {fuel} += 1", *body]
        x, y = self.name(), self.name()
        items = [
            f"range({self.random.randint(0, 2)})",
            "(5, -1)",
            f"range({x} % 4)",
            "loop(3)",
            f"loop({x} % 5, {y} % 3 - 1, -2)",
            f"loop({x} % 3, {y} % 4, {self.name()} % 4 - 2 or 2)",
        ]
        return [f"for {self.random.choice(NAMES + '__')} in {self.random.choice(items)}:", *body]
