"""Random programs of nested control flow, and a plain interpreter for them as recorded."""

import itertools

import numpy as np

from cute_py.ir import Parameter, Registers, Symbol, cast, statements as ir
from cute_py.tensor import int8, int16, int32
from tests.ir.building import for_each, number, op, record
from tests.ir.random_expressions import evaluate


class Programs:
    def __init__(self, random):
        self.random = random
        self.argument = Parameter("n", int32)
        self.variables = [Registers(name, int32) for name in "xyz"]
        self.array = Registers("array", random.choice([int8, int16, int32]), 4)

    def kernel_body(self):
        body = [ir.Declare(registers) for registers in (*self.variables, self.array)]
        body += [ir.Write(x, self.value([self.argument])) for x in self.variables]
        body.append(for_each(4, lambda i: [ir.Write(self.array, cast(i, self.array.dtype), i)]))
        label = ir.Label("function")
        return [*body, ir.Block(label, self.body([self.argument], [label], 3))]

    def value(self, values):
        a, b = (self.random.choice(values[-4:]) for _ in range(2))
        name = self.random.choice(["add", "sub", "mul", "xor"])
        return op(name, a, self.random.choice([b, self.random.randint(1, 9)]))

    def condition(self, values):
        return op("lt", op("mod", self.random.choice(values[-4:]), 3), self.random.choice([1, 2]))

    def body(self, values, labels, depth):
        values, body = list(values), []
        for _ in range(self.random.randint(1, 6)):
            if depth and self.random.random() < 0.4:
                body += self.compound(values, labels, depth - 1)
            else:
                body += self.simple(values, labels)
        return body + [ir.Exit(self.random.choice(labels))] * (self.random.random() < 0.15)

    def simple(self, values, labels):
        random, array = self.random, self.array
        kind = random.choice(["read", "read", "write", "get", "set", "record", "share", "exit"])
        if kind == "read":
            values.append(Symbol("v", int32))
            return [ir.Read(values[-1], random.choice(self.variables))]
        if kind == "get":
            element, index = Symbol("e", array.dtype), op("mod", values[-1], 4)
            values.append(cast(element, int32))
            return [ir.Read(element, array, index), record(values[-1])][: random.randint(1, 2)]
        if kind == "set":
            return [
                ir.Write(array, cast(self.value(values), array.dtype), op("mod", values[-1], 4))
            ]
        if kind == "write":
            return [ir.Write(random.choice(self.variables), self.value(values))]
        if kind == "exit":
            return [ir.If(self.condition(values), [ir.Exit(random.choice(labels))], [])]
        values.append(self.value(values))
        return [record(values[-1])] if kind == "record" else []

    def compound(self, values, labels, depth):
        kind, label = self.random.choice(["if", "if", "block", "for", "while"]), ir.Label("outer")
        if kind == "if":
            arms = (self.body(values, labels, depth) for _ in range(2))
            return [ir.If(self.condition(values), *arms)]
        if kind == "block":
            return [ir.Block(label, self.body(values, [*labels, label], depth))]
        index, iteration = Symbol("k", int32), ir.Label("iteration")
        inner = ir.Block(iteration, self.body([*values, index], [*labels, label, iteration], depth))
        if kind == "for":
            stop, step = op("mod", values[-1], 5), number(self.random.randint(1, 2))
            return [ir.For(label, [inner], index, number(-1), stop, step)]
        count = Registers("count", int32)
        test = [ir.Read(index, count), ir.If(op("lt", index, 3), [], [ir.Exit(label)])]
        loop = ir.Loop(label, [*test, ir.Write(count, op("add", index, 1)), inner])
        return [ir.Group([ir.Declare(count), ir.Write(count, number(0))]), loop]


def interpret(body, parameter, argument):
    """Return the values that a program records."""
    values, memory, recorded = {parameter: np.int32(argument)}, {}, []

    def value(expr):
        return None if expr is None else evaluate(expr, values)

    def repeat(loop, indices):
        for index in indices:
            if index is not None:
                values[loop.index] = np.int32(index)
            if label := run(loop.body):
                return label
        return None

    def run(body):
        """Return the label of the exit that ended `body`, if any did."""
        for statement in body:
            label = None
            match statement:
                case ir.Read():
                    values[statement.result] = memory[statement.registers, value(statement.index)]
                case ir.Write():
                    memory[statement.registers, value(statement.index)] = value(statement.value)
                case ir.Call():
                    recorded.append(int(value(statement.operands["value"])))
                case ir.Exit():
                    return statement.label
                case ir.If():
                    label = run(
                        statement.then if value(statement.condition) else statement.otherwise
                    )
                case ir.Block() | ir.Group():
                    label = run(statement.body)
                case ir.Loop():
                    label = repeat(statement, itertools.repeat(None))
                case ir.For():
                    label = repeat(statement, range(*map(value, statement.expressions())))
                case ir.ForEach():
                    repeat(statement, range(statement.count))
            if label not in (None, getattr(statement, "label", None)):
                return label
        return None

    run(body)
    return recorded
