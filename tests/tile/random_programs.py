"""Random tile programs on small integers, with ragged tiles, loops, branches and launch options."""

import math
import random

import numpy as np

import cute_py as cute

SIDE = 150
STEPS = 3
EXTENTS = (1, 2, 5, 8, 10, 16, 16, 24, 32, 32, 36, 64, 64, 64, 96)
NUMBERS = ("int8", "int16", "int64", "float16", "bfloat16", "float32", "float64")
FACTORS = ("float16", "float16", "bfloat16", "int8", "float32", "tfloat32", "float64", "e4m3")
HEADER = """\
def nonzero(left, right):
    return right or left

def program(rows, columns, odd, halves, out, n, block):
    b = block()
"""


class Writer:
    """Writes `program(sources..., out, n, block)`. Tiles are int32 matrices with small elements.

    Two tiles only meet in a `+` or a maximum if one is a loop's accumulator, since elsewhere the
    result depends on whether they are of one tensor.
    """

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = pick = self.random.choice
        self.arch = pick(("sm_80", None, None))
        self.options = {
            "grid": pick((1, 2, 2)),
            "block": pick((None, 32, 64, 128, 128, 128, 256, 256)),
            "stages": pick((None, None, 1, 2, 3)),
            "persistent": pick((False, False, True)),
            "producer": pick((None, None, None, False)),
            "ping_pong": pick((None, None, False)),
        }
        if self.arch is None and self.options["grid"] == 2 and self.chance(0.3):
            self.options["cluster"] = 2
        self.extents = self.random.choices(EXTENTS, k=3)
        self.fills = pick((0, 0.3, 0.3, 1))
        self.shapes = {}
        self.lines = []
        self.depth = 1
        self.count = 0
        self.is_in_loop = False

    def chance(self, probability):
        return self.random.random() < probability

    def source(self):
        for _ in range(self.random.randint(2, 6)):
            self.statement()
        for i, name in enumerate(list(self.shapes)[-4:]):
            self.store(name, i)
        return HEADER + "".join(self.lines)

    def write(self, line):
        self.lines.append("    " * self.depth + line + "\n")

    def store(self, name, place):
        forms = ("{0}.filled(8), {1}",) * 2 + ("{0}, {1}, atomic='add'",)
        form = self.pick((*forms, "{0}, {1}, mask={0}.filled(-3) > -2"))
        self.write(f"tile.store(out, {form.format(name, f'(b, {place}, 0, 0)')})")

    def shape(self):
        return tuple(self.random.choices(self.extents, k=2))

    def statement(self):
        if self.depth > 2 or not self.shapes or self.chance(0.45):
            shape = self.shape()
            return self.assign(shape, self.expression(shape, 2))
        forms = [self.branch] if self.is_in_loop else [self.loop, self.mainloop] * 2
        self.pick([*forms, self.branch, self.pipeline])()

    def assign(self, shape, text):
        self.count += 1
        name = f"t{self.count}"
        self.write(f"{name} = {text}")
        self.shapes[name] = shape
        return name

    def nested(self, header, write_body, is_loop=False):
        outer = dict(self.shapes), self.is_in_loop
        self.write(header)
        self.depth += 1
        self.is_in_loop |= is_loop
        write_body()
        self.depth -= 1
        self.shapes, self.is_in_loop = outer

    def branch(self):
        name = self.pick(list(self.shapes))
        shape = self.shapes[name]
        result = self.assign(shape, self.pick((name, self.loaded(shape))))
        del self.shapes[result]

        def body():
            self.statement()
            self.write(f"{result} = {self.expression(shape, 1)} - {self.loaded(shape)} % 2")
            self.write(f"{result} = {result} % 7 - 3")

        tests = ["n > 1", "n > 5", "b == 1"] + ["i == 1"] * self.is_in_loop
        self.nested(f"if {self.pick(tests)}:", body)
        self.shapes[result] = shape

    def accumulator(self, shape, dtype):
        """Return the name of a new variable, which nothing but its own update reads in the loop."""
        start = self.pick((f"tile.full({shape}, 2)", self.loaded(shape)))
        name = self.assign(shape, f"{start}.to('{dtype}')")
        del self.shapes[name]
        return name

    def finish(self, name, shape):
        self.assign(shape, f"finished({name}).to('int32') % 7 - 3")

    def loop_header(self):
        return f"for i in cute.range({self.pick(('n', 'n', STEPS, 'n - b', '1, n'))}):"

    def loop(self):
        shape = self.shape()
        name = self.accumulator(shape, "int32")

        def body():
            self.statement()
            self.write(f"u = {self.expression(shape, 1)} - {self.loaded(shape)}")
            update = self.pick(("{} + u", "maximum({}, u)", "({} + u) % 7", "{} * 2 - u", "u ^ {}"))
            self.write(f"{name} = accumulate({name}, {update.format(name)}, u)")
            if self.chance(0.2):
                self.store(self.pick(list(self.shapes)), "4 + i")
            if self.chance(0.15):
                self.write("if i == b + 1: break")

        self.nested(self.loop_header(), body, is_loop=True)
        self.finish(name, shape)

    def factor(self, shape):
        """Return a tile of float16 that may come to a product straight from memory."""
        return self.pick(
            (
                lambda: self.loaded(shape, "halves"),
                lambda: self.loaded(shape, "halves"),
                lambda: f"{self.loaded(shape[::-1], 'halves')}.T",
                lambda: f"({self.loaded(shape, 'halves')} + 1)",
                lambda: f"{self.expression(shape, 1)}.to('float16')",
            )
        )()

    def add_product(self, name):
        update = self.pick(("{} + p @ q", "tile.dot(p, q, {})", "p @ q + {}"))
        self.write(f"{name} = accumulate({name}, {update.format(name)}, addend(p, q))")

    def mainloop(self):
        m, n = shape = self.shape()
        k, inner = self.random.choices((16, 24, 32, 64), k=2)
        name = self.accumulator(shape, "float32")
        is_chained = self.chance(0.4)
        if is_chained:  # as in attention
            self.write(f"first = {self.factor((m, inner))}")

        def body():
            if is_chained:
                self.write(f"s = first @ {self.factor((inner, k))}")
                self.write("p = ((s - s.max(1, keepdims=True)).to('int32') % 3).to('float16')")
            else:
                self.write(f"p = {self.factor((m, k))}")
            self.write(f"q = {self.loaded((k, n), 'halves')}")
            self.add_product(name)

        self.nested(self.loop_header(), body, is_loop=True)
        self.finish(name, shape)

    def pipeline(self):
        m, n = shape = self.shape()
        k = self.pick((16, 24, 32))
        name = self.accumulator(shape, "float32")

        def body():
            if self.chance(0.3):
                self.write("p = p + 1")
            self.add_product(name)
            if self.chance(0.3):
                self.write("if k == n: break")

        self.nested(
            f"for k, p, q in tile.pipeline(tile.tiles(halves, {m, k}, ({(SIDE - 1) // m}, None)), "
            f"tile.tiles(halves, {k, n}, (None, b)), stages={self.pick((None, 2, 3, 4))}, "
            f"stop={self.pick(('None', 'None', 'n', '0'))}):",
            body,
        )
        self.finish(name, shape)

    def place(self, extent):
        last = (SIDE - 1) // extent
        places = [0, last, last, "b", f"{last} - b"]
        if self.is_in_loop:
            places += [f"{last} - i", f"{last - 2} + i"] * 3 if last > 1 else ["i % 2"] * 4
        return self.pick(places)

    def fill(self):
        return f", fill={self.pick((0, 1))}" if self.chance(self.fills) else ""

    def loaded(self, shape, array=None, mask=""):
        array = array or self.pick(("rows", "columns", "odd"))
        coord = ", ".join(str(self.place(extent)) for extent in shape)
        return f"tile.load({array}, {shape}, ({coord}){self.fill()}{mask})"

    def leaf(self, shape):
        known = [name for name, own in self.shapes.items() if own == shape]
        if known and self.chance(0.55):
            return self.pick(known)
        if self.chance(0.1):
            return f"((tile.arange({shape[0]})[:, None] * n + tile.arange({shape[1]})) % 5 - 2)"
        return self.loaded(shape)

    def layout(self, shape):
        rounded = [1 << (extent - 1).bit_length() for extent in shape]
        strides = [1 << i for i in range((rounded[0] * rounded[1]).bit_length() - 1)]
        strides += [0] * self.random.randint(0, 1)
        self.random.shuffle(strides)
        count = (self.options["block"] or 128).bit_length() - 1
        threads, values = [0, *strides[:count]], [0, *filter(None, strides[count:])]
        extents = [(1, *[2] * (len(mode) - 1)) for mode in (threads, values)]
        return f"cute.Layout({extents}, {[threads, values]})"

    def expression(self, shape, depth):
        if depth == 0:
            return self.leaf(shape)
        pick, (m, n) = self.pick, shape
        axis, flag, other = pick((0, 1)), pick((False, True)), pick(self.extents)

        def inner(*extents):
            return self.expression(extents or shape, depth - 1)

        def along(extent):
            return inner(m, extent) if axis else inner(extent, n)

        def small(text):
            return f"(({text}) % 7 - 3)"

        def reduced():
            name = pick(("sum", "max", "min"))
            return pick(
                (
                    lambda: f"{along(other)}.{name}({axis}, keepdims=True)",
                    lambda: f"{inner(other, m)}.{name}(-2)[:, None]",
                    lambda: f"{inner(other, n)}.{name}()",
                    lambda: f"tile.reduce(nonzero, {along(other)}, axis={axis}, keepdims=True)",
                )
            )()

        def product():
            dtype = pick(FACTORS)
            shapes = (m, other), (other, n)
            sides = (f"{inner(*x)}.to('{dtype}'){pick(('', '.to_shared()'))}" for x in shapes)
            return small(f"({' @ '.join(sides)}).to('int32')")

        def converted():
            changed = f"{inner()}.to('{pick(NUMBERS)}').to_layout({self.layout(shape)})"
            return f"{changed}.to_layout({self.layout(shape)}).to('int32')"

        def sliced():
            start, step = pick((0, 1, shape[axis])), pick((1, 1, 2))
            extent = start + step * shape[axis]
            if extent >= SIDE:
                return f"{inner()}[::-1, ::-1]"
            return f"{along(extent)}[{':, ' * axis}{start}::{step}][::{pick((1, -1))}]"

        def line():
            return f"{along(other)}[{':, ' * axis}{pick((0, other // 3, -1))}, None]"

        def concatenated():
            cut = pick((1, shape[axis] // 2, shape[axis] // 3))
            parts = (along(x) for x in (cut, shape[axis] - cut) if x)
            return f"tile.concatenate([{', '.join(parts)}], {axis})"

        def can_sort(*extents):
            """A lone warp is refused a sort of the largest tiles."""
            return math.prod(extents) <= 32 * (self.options["block"] or 128)

        def ordered():
            if not can_sort(m, n):
                return inner()
            return small(f"tile.{pick(('sort', 'argsort'))}({inner()}, {axis}, {flag})")

        def top():
            extent = max(other, shape[axis])
            if not can_sort(extent, shape[1 - axis]):
                return inner()
            return small(f"tile.topk({along(extent)}, {shape[axis]}, {axis})[{int(flag)}]")

        def masked():
            test = pick((f"{inner(m, pick((1, n)))} > 0", f"tile.arange({n}) > b"))
            return self.loaded(shape, mask=f", mask={test}")

        forms = (
            lambda: small(f"{inner()} {pick('-*^')} {inner()}"),
            lambda: small(f"{inner()} - {reduced()}"),
            lambda: small(f"{inner()} - {reduced()}"),
            lambda: small(f"{inner()} - {line()}"),
            lambda: f"{inner()}.filled(2)",
            lambda: f"tile.where({inner(m, 1)} > {inner(1, n)}, {inner()}, {pick((2, inner()))})",
            lambda: f"({inner()} > 0).to_layout({self.layout(shape)}).to('int32')",
            lambda: f"{inner(n, m)}.T",
            lambda: small(f"{inner()}.cumsum({axis}, reverse={flag})"),
            lambda: f"tile.scan(nonzero, {inner()}, axis={axis}, reverse={flag})",
            ordered,
            lambda: f"({inner()}[:, None] * {inner(2, n)}).transpose(1, 2, 0).max(0).T % 4",
            lambda: f"tile.gather(odd, ({inner(m, 1)} * 60, {inner()} + 2){self.fill()})",
            lambda: f"tile.gather(rows, ({inner(m, 1)} * 60, tile.arange({n}) + 128){self.fill()})",
            lambda: f"tile.take_along_axis({along(other)}, {inner()} * 3 + 6, {axis})",
            lambda: f"{inner()}.to('{pick(NUMBERS)}').to_shared().to('int32')",
            lambda: f"{inner(n, m)}.reshape({m}, -1)",
            lambda: f"tile.split(tile.join({inner()}, {inner()}).reshape(2, {m}, {n}), axis=0)[1]",
            *(converted, sliced, concatenated, top, masked, product, product),
        )
        return f"({pick(forms)()})"


def inputs(seed):
    """Return the arrays that a program takes."""
    values = np.random.default_rng(seed).integers(-3, 4, (4, SIDE, SIDE), np.int32)
    padded = cute.empty((2, 152, 152), "int32", like=values)
    padded[:] = np.pad(values[:2], ((0, 0), (0, 2), (0, 2)), constant_values=1)
    halves = cute.empty((SIDE, 152), "float16", like=values)
    halves[:] = np.pad(values[3], ((0, 0), (0, 2)), constant_values=1)
    odd = np.pad(values[2], (0, 1), constant_values=2)
    out = cute.empty((2, 4 + STEPS, 90, 96), "int32", like=values)
    out[:] = 9
    return padded[0], padded[1].T, odd, halves[:, :SIDE], out
