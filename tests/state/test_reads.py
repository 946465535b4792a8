"""A call sees the present value of all that its trace has read, and is blind to the rest."""

import argparse
import builtins
import contextlib
import contextvars
import dataclasses
import decimal
import enum
import functools
import importlib
import math
import sys
import types

import numpy as np
import pytest

import cute_py as cute
from cute_py import tile
from tests.state.programs import assert_follows, assert_ignores, without_source

RATE = 1


@pytest.fixture
def set_rate(monkeypatch):
    return lambda: monkeypatch.setitem(globals(), "RATE", RATE + 1)


def by_from_import():
    from site_settings import gain

    return gain


def by_alias():
    import site_settings as alias

    return alias.gain


@pytest.mark.parametrize(
    "read",
    [
        by_from_import,
        by_alias,
        lambda: sys.modules["site_settings"].gain,
        lambda: vars(sys.modules.get("site_settings"))["gain"],
        lambda: importlib.import_module("site_settings").__dict__.get("gain"),
        lambda: __import__("site_settings").gain,
    ],
)
def test_modules(settings, monkeypatch, read):
    other = types.ModuleType("site_settings")
    other.gain = 7
    assert_ignores(read, lambda: setattr(settings, "unread", 1))
    assert_follows(
        read,
        lambda: setattr(settings, "gain", 2),
        lambda: monkeypatch.setitem(sys.modules, "site_settings", other),
    )


class Operators:
    def __add__(self, other):
        return RATE + other

    def __getitem__(self, index):
        return RATE

    def __getattr__(self, name):
        if name != "anything":
            raise AttributeError(name)
        return RATE

    def __len__(self):
        return RATE

    def __iter__(self):
        yield RATE

    def __call__(self):
        return RATE

    def __float__(self):
        return float(RATE)


class Descriptor:
    def __get__(self, instance, owner):
        return RATE


class Members:
    described = Descriptor()

    def __init__(self):
        self.__hidden = RATE

    def hidden(self):
        return self.__hidden

    @property
    def computed(self):
        return RATE

    @functools.cached_property
    def cached(self):
        return RATE

    @classmethod
    def of_class(cls):
        return RATE

    @staticmethod
    def static():
        return RATE


class Derived(Members):
    @property
    def computed(self):
        return super().computed * super().static()


@dataclasses.dataclass
class Made:
    rate: int = dataclasses.field(default_factory=lambda: RATE)


@dataclasses.dataclass
class Finished:
    rate: int

    def __post_init__(self):
        self.rate *= RATE


@contextlib.contextmanager
def providing():
    yield RATE


def by_context_manager():
    with providing() as rate:
        return rate


def by_pattern():
    match 1:
        case THIS_MODULE.RATE:
            return 10
    return 20


def by_local_class():
    class Local:
        rate = RATE

    return Local.rate


@functools.singledispatch
def dispatched(x):
    return 0


dispatched.register(int, lambda x: RATE)
THIS_MODULE, OPERATORS = sys.modules[__name__], Operators()

ROUTES = {
    "operator": lambda: OPERATORS + 1,
    "operator of a new object": lambda: Operators() + 1,
    "item": lambda: OPERATORS[0],
    "fallback": lambda: Operators().anything,
    "length": lambda: len(OPERATORS),
    "iteration": lambda: [x for x in OPERATORS if x][0],  # noqa: RUF015
    "call": lambda: OPERATORS(),
    "conversion": lambda: float(OPERATORS),
    "constructor": lambda: Members().hidden(),
    "property": lambda: Members().computed,
    "cached property": lambda: Members().cached,
    "descriptor": lambda: Members.described + Members().described,
    "class method": lambda: Derived.of_class(),
    "super": lambda: Derived().computed,
    "default factory": lambda: Made().rate,
    "post init": lambda: Finished(3).rate,
    "context manager": by_context_manager,
    "pattern": by_pattern,
    "local class": by_local_class,
    "dispatch": lambda: dispatched(1),
    "callback": lambda: next(map(dispatched, [1])),
    "key": lambda: min([1, 2], key=lambda x: abs(x - RATE)),
    "partial": functools.partial(Members.computed.fget, None),
    "globals": lambda: globals()["RATE"],
    "eval": lambda: eval("RATE + 1"),
    "text": lambda: int(f"{RATE}0"),
}


@pytest.mark.parametrize("read", ROUTES.values(), ids=ROUTES)
def test_every_way_to_run_code_that_reads_a_global(read, set_rate):
    assert_follows(read, set_rate)


def test_definitions_that_are_replaced():
    def helper(a=1, *, b=10):
        return a + b

    class Base:
        __slots__ = ("size",)

        def area(self):
            return self.size * helper()

    class Square(Base):
        __slots__ = ()

    shape = Square()
    shape.size = 1
    assert_follows(
        lambda: shape.area(),
        lambda: setattr(shape, "size", 2),
        lambda: setattr(helper, "__defaults__", (2,)),
        lambda: helper.__kwdefaults__.update(b=20),
        lambda: setattr(helper, "__code__", (lambda a, *, b: a - b).__code__),
        lambda: setattr(Square, "area", lambda self: 5),
    )


def test_a_library_that_is_patched(monkeypatch):
    assert_follows(
        lambda: math.gamma(3) + getattr(np, "site_gain", 0),
        lambda: monkeypatch.setattr(math, "gamma", float),
        lambda: monkeypatch.setattr(np, "site_gain", 5, raising=False),
    )


def test_a_kernel_whose_own_code_is_replaced():
    def before(out):
        out[0] = 1

    def after(out):
        out[0] = 2 if out[0] > 0 else 3

    kernel, out = cute.kernel(before), np.zeros(1)
    kernel.launch(out, grid=1, block=1)
    before.__code__ = after.__code__
    kernel.launch(out, grid=1, block=1)
    assert out[0] == 2


def test_names_that_appear(monkeypatch):
    options = argparse.Namespace()

    def read():
        try:
            late = LATE
        except NameError:
            late = 0
        try:
            import plugin_that_is_late as plugin
        except ImportError:
            plugin = options
        return late + getattr(plugin, "bias", 0) + 10 * hasattr(options, "flag") + divmod(4, 2)[0]

    assert_follows(
        read,
        lambda: setattr(options, "bias", 1),
        lambda: setattr(options, "flag", None),
        lambda: monkeypatch.setattr(builtins, "LATE", 100, raising=False),
        lambda: monkeypatch.setitem(globals(), "LATE", 200),
        lambda: monkeypatch.setitem(globals(), "divmod", lambda a, b: (7,)),
        lambda: monkeypatch.setitem(sys.modules, "plugin_that_is_late", types.ModuleType("late")),
    )


def test_the_sign_and_type_of_a_number_count():
    box = types.SimpleNamespace(value=0.0)
    assert_follows(
        lambda: len(repr(box.value)),
        lambda: setattr(box, "value", -0.0),
        lambda: setattr(box, "value", 0),
        lambda: setattr(box, "value", False),
    )
    box.value = (0.5, "a")
    assert_ignores(lambda: box.value[0], lambda: setattr(box, "value", (float("0.5"), "a")))


def test_a_cached_function_counts_by_its_result(set_rate):
    cached = functools.cache(lambda n: n * RATE)
    assert_ignores(lambda: cached(2), set_rate)
    assert_follows(lambda: cached(2), cached.cache_clear)


def test_state_that_is_not_read_is_not_looked_at():
    class Loud(list):
        def __iter__(self):
            raise AssertionError("nothing has read this")

    server = types.SimpleNamespace(gain=2, requests=Loud(), debug=False, level=0)

    def gain_of(owner):
        return owner.level + RATE if owner.debug else owner.gain

    assert_ignores(
        lambda: gain_of(server),
        lambda: server.requests.append(1),
        lambda: setattr(server, "level", 1),
    )


def scaled(x):
    return x * RATE if x > 0 else x


def test_functions_that_ready_kernels_are_given(set_rate):
    x = np.ones((8, 8), np.float32)
    for _ in range(2):
        assert (cute.ops.elementwise(scaled, x) == RATE).all()
        assert (cute.matmul(x, x, epilogue=functools.partial(scaled)) == 8 * RATE).all()
        set_rate()


def test_tile_kernels_and_host_functions():
    traces = []
    plan = types.SimpleNamespace(shape=[4], gain=2, grid=[1])

    @tile.kernel
    def scale(x):
        part = cute.local_tile(x, 4, cute.block_idx().x)
        tile.store(part, tile.load(part, plan.shape) * plan.gain)

    @cute.jit
    def host(x):
        traces.append(None)
        scale.launch(x, grid=plan.grid)
        return x

    for plan.gain, plan.shape[0], plan.grid[0] in [(2, 4, 1), (3, 4, 1), (3, 2, 1), (3, 2, 2)]:
        expected = np.ones((2, 4))
        expected[: plan.grid[0], : plan.shape[0]] = plan.gain
        for _ in range(2):
            assert (host(np.ones(8)) == expected.ravel()).all()
    assert len(traces) == 4


def test_attributes_of_enum_members_and_of_functions():
    mode = enum.Enum("Mode", "FAST").FAST
    mode.stages = 1
    assert_follows(lambda: mode.stages, lambda: setattr(mode, "stages", 2))
    width_of = cute.jit(lambda x, function: function.width)
    for width in (1, 2):
        activation = lambda x: x  # noqa: E731
        activation.width = width
        assert width_of(np.ones(1), activation) == width


def test_a_method_that_a_tensor_maps_depends_on_what_it_reads():
    traces = []

    class Layer:
        slope, steps = 1, []

        def activate(self, x):
            return x * self.slope

    layer = Layer()

    @cute.kernel
    def kernel(x):
        traces.append(None)
        x[0] = cute.local_tile(x, 2, 0).load().map(layer.activate)[0]

    for layer.slope in (1, 1, 3):
        layer.steps.append(None)
        kernel.launch(x := np.ones(2), grid=1, block=1)
        assert x[0] == layer.slope
    assert len(traces) == 2


def test_containers_that_a_host_function_returns():
    sizes, names = [1], {"rows": 1}
    host = cute.jit(lambda x: (sizes, names))
    for sizes[0], names["rows"] in [(1, 1), (2, 1), (2, 3)]:
        assert host(np.ones(1)) == (sizes, names)


def test_a_table_that_a_host_function_indexes_by_size():
    blocks = {2: 10, 3: 10}
    direct = cute.jit(lambda x: blocks[x.shape[0]])
    decided = cute.jit(lambda x: cute.static(lambda n: blocks[n], x.shape[0]))
    for blocks[3] in (10, 20):
        for n in (2, 3):
            assert direct(np.ones(n)) == decided(np.ones(n)) == blocks[n]


def test_a_kernel_that_a_plain_helper_makes_during_the_trace(set_rate):
    def make(bias):
        @cute.kernel
        def kernel(x):
            if x[0] > 0:
                x[0] = bias + RATE

        return kernel

    host = cute.jit(lambda x: make(10).launch(x, grid=1, block=1))
    for _ in range(2):
        host(x := np.ones(1))
        assert x[0] == 10 + RATE
        set_rate()


TWO = decimal.Decimal(2)


@pytest.mark.parametrize(
    "read",
    [
        lambda: float(decimal.Decimal(2) / 3),
        lambda: float(TWO / 3),
        lambda: float(sum([TWO]) / 3),
        without_source("read = lambda: float(two / 3)", two=TWO)["read"],
    ],
)
def test_the_context_of_decimals(read):
    with decimal.localcontext() as context:
        assert_follows(
            read,
            lambda: setattr(context, "prec", 3),
            lambda: setattr(context, "rounding", decimal.ROUND_DOWN),
            lambda: decimal.setcontext(decimal.Context(prec=5)),
        )


def test_the_precision_of_mpmath(monkeypatch):
    mpmath = pytest.importorskip("mpmath")
    one = mpmath.mpf(1)
    assert_follows(lambda: float(one / 3), lambda: monkeypatch.setattr(mpmath.mp, "prec", 8))


def test_a_context_variable_that_is_read_without_source():
    gain = contextvars.ContextVar("gain", default=1)
    read = without_source("read = lambda: gain.get()", gain=gain)["read"]
    assert_follows(read, lambda: gain.set(2))
