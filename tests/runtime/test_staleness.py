"""A later call never runs code that was traced for something else."""

import dataclasses
import functools
import gc
import itertools
import sys
import types
import weakref

import numpy as np
import pytest

import cute_py as cute
from cute_py.runtime.signature import lifetimes
from tests.devices import on_each_device

torch = pytest.importorskip("torch")

FACTOR = 2
SETTINGS = {"offset": 0}
config = types.ModuleType("config")
config.bias = 0
options = types.SimpleNamespace(sign=1)

on_each_path = pytest.mark.parametrize(
    "ones", [np.ones, torch.ones], ids=["slow path", "fast path"]
)


@pytest.fixture
def traces():
    """For a traced function to append to. A list that is only appended to causes no new trace."""
    return []


def python_calls(function, *args, **kwargs):
    """Return how many Python frames a call enters, which is what its host time comes from."""
    events = []
    gc.disable()
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        function(*args, **kwargs)
    finally:
        sys.setprofile(None)
        gc.enable()
    return events.count("call")


def twice(call):
    first = call()
    assert call() == first
    return first


@on_each_path
def test_changed_globals_closures_and_helpers_are_seen(monkeypatch, ones):
    extra = 0

    def helper(value, shift=0):
        return value * FACTOR + SETTINGS["offset"] + extra + config.bias + shift

    def other(value, shift=0):
        return extra - value * options.sign

    @cute.kernel
    def kernel(out):
        out[0] = helper(out[0])

    def result():
        kernel.launch(out := ones(1), grid=1, block=1)
        return out[0]

    assert twice(result) == 2
    monkeypatch.setitem(globals(), "FACTOR", 3)
    assert twice(result) == 3
    monkeypatch.setitem(SETTINGS, "offset", 10)
    assert twice(result) == 13
    extra = 100
    assert twice(result) == 113
    monkeypatch.setattr(config, "bias", 1000)
    assert twice(result) == 1113
    helper.__defaults__ = (5,)
    assert twice(result) == 1118
    helper.__code__ = other.__code__  # as IPython's autoreload does
    assert twice(result) == 99
    monkeypatch.setattr(options, "sign", -1)
    assert twice(result) == 101
    helper = abs
    assert twice(result) == 1


@on_each_path
def test_attributes_of_self_and_of_its_class_are_seen(monkeypatch, ones):
    class Base:
        bias = 0

        @property
        def factor(self):
            return FACTOR

    class Scaler(Base):
        def __init__(self):
            self.steps = [1]

        def apply(self, value):
            return value * self.factor + sum(self.steps) + self.bias

        @cute.kernel
        def kernel(self, out):
            out[0] = self.apply(out[0])

        @cute.jit
        def __call__(self, out):
            self.kernel.launch(out, grid=1, block=1)
            return out

    scaler = Scaler()

    def result():
        return scaler(ones(1))[0]

    assert twice(result) == 3
    scaler.steps.append(10)
    assert twice(result) == 13
    Base.bias = 100
    assert twice(result) == 113
    monkeypatch.setitem(globals(), "FACTOR", 3)
    assert twice(result) == 114
    Scaler.apply = lambda self, value: -value
    assert twice(result) == -1
    scaler.weight = ones(1)
    Scaler.apply = lambda self, value: value * self.weight[0].item()
    assert twice(result) == 1
    scaler.weight[0] = 5
    assert twice(result) == 5


def test_an_object_that_is_not_callable_cannot_hold_an_array():
    with pytest.raises(cute.LaunchError, match="weight` is or holds an array"):
        cute.jit(lambda parts: None)(types.SimpleNamespace(weight=np.ones(1)))


@on_each_path
def test_constants_keep_their_type_and_sign(ones):
    @cute.jit
    def show(x, value: cute.Constexpr):
        return repr(value)

    values = [1, 1.0, True, 0.0, -0.0, -1, -2, (1,), (1.0,), (True,), None, "1", np.int8(1)] * 2
    assert [show(ones(1), value) for value in values] == list(map(repr, values))


@on_each_path
def test_functions_are_keyed_by_code_and_closure(traces, ones):
    function = cute.jit(lambda x, f: traces.append(None) or f(1))
    assert [function(ones(1), lambda x, n=n: x + n) for n in (1, 1, 2, 1)] == [2, 2, 3, 2]
    assert len(traces) == 2


@on_each_path
def test_a_decision_is_traced_again_only_when_its_result_differs(traces, ones):
    @dataclasses.dataclass(frozen=True)
    class Tile:
        width: int

    def pick(shape, least):
        return Tile(max(1 << shape[0].bit_length(), least))

    function = cute.jit(lambda x: traces.append(None) or cute.static(pick, x.shape, 8).width)
    sizes = [1, 3, 7, 9, 15, 5, 17, 9]
    assert [function(ones(n)) for n in sizes] == [pick((n,), 8).width for n in sizes]
    assert len(traces) == 3
    assert cute.static(pick, (9,), 8) == Tile(16)


@cute.kernel
def add_kernel(x, y, amount):
    i = cute.thread_idx().x
    if i < x.shape[0]:
        rows = [cute.local_tile(t[i, None], 8, 0) for t in (x, y)]
        rows[1].store(rows[0].load().to(cute.float64) + amount)


@on_each_device
def test_the_fast_path_tells_apart_all_that_a_signature_does(device):
    bases = [torch.arange(400, device=device).to(dtype) for dtype in (torch.half, torch.int16)]
    geometries = [((8, 1), 0), ((8, 1), 1), ((1, 8), 0), ((0, 1), 0), ((9, 1), 0), ((16, 2), 8)]
    cases = [(bases[0], *geometry, 1) for geometry in geometries]
    cases += [(bases[1], (8, 1), 0, n) for n in (1, -(2**31), 2**31, 0.5, True, np.uint8(3))]
    for turn, (base, strides, offset, amount) in itertools.product(range(2), cases):
        x = base.as_strided((16 - 8 * turn, 8), strides, offset)
        y = torch.empty(x.shape, dtype=torch.float64, device=device)
        if turn:  # An empty grid leaves only the dispatch. A `Tensor` takes the slow path.
            fast = python_calls(add_kernel.launch, x, y, amount, grid=0, block=32)
            add_kernel.launch(x, view := cute.from_dlpack(y), amount, grid=0, block=32)
            assert 3 * fast < python_calls(add_kernel.launch, x, view, amount, grid=0, block=32)
        add_kernel.launch(x, y, amount, grid=1, block=32)
        assert torch.equal(y, x.double() + float(amount)), (strides, offset, amount)


def test_a_repeated_call_enters_only_generated_code():
    @cute.jit
    def rows(x, y):
        return x.shape[0] + y.shape[0]

    x = torch.ones(8, 8)
    assert [rows(x, x) for _ in range(4)] == [16] * 4
    assert python_calls(rows, x, x) <= 6


def test_tensors_in_a_tuple_take_the_fast_path_and_are_read_anew():
    @cute.jit
    def total(y, parts):
        for part in parts:
            if isinstance(part, cute.Tensor):
                add_kernel.launch(part, y, parts[-1], grid=y.shape[0], block=8)
        return len(parts)

    y = torch.empty(8, 8, dtype=torch.float64)
    x, half = torch.arange(64.0).view(8, 8), torch.ones(8, 8).half()
    for turn in range(3):
        for parts in ((x + turn, 1), (x.T, 2), (half, 1), (x, half + turn, 3), (half, x, 3)):
            assert total(y, parts) == len(parts) and torch.equal(y, parts[-2].double() + parts[-1])
    rows = cute.jit(lambda parts: parts[0].shape[0] + parts[2])
    assert [rows((x, half, 1)) for _ in range(4)] == [9] * 4
    assert python_calls(rows, (x, half, 1)) <= 6


def test_checks_run_on_later_calls_too():
    x, y = torch.ones(8, 8), torch.empty(8, 8, dtype=torch.float64)
    for _ in range(4):
        add_kernel.launch(x, y, 1, grid=1, block=32)
    for wrong, amount, message in [
        (x._neg_view(), 1, "lazily negated"),
        (x.to("meta"), 1, "`meta`"),
        (x.to_sparse(), 1, "not a plain strided"),
        (x.to(torch.complex64), 1, "complex64"),
        (x, 2**64, "does not fit 64 bits"),
    ]:
        with pytest.raises(cute.LaunchError, match=message):
            add_kernel.launch(wrong, y, amount, grid=1, block=32)


def test_the_dispatch_cache_holds_no_tensor():
    x, y = torch.ones(8, 8), torch.empty(8, 8, dtype=torch.float64)
    for _ in range(4):
        add_kernel.launch(x, y, 1, grid=(1, 1), block=(32,))
    x.resize_(4, 8)
    add_kernel.launch(x, y, 2, grid=(1, 1), block=(32,))
    assert y[:, 0].tolist() == [3] * 4 + [2] * 4
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert alive() is None


def test_attributes_of_torchs_own_modules_are_seen():
    dropout = torch.nn.Dropout(0.5)
    function = cute.jit(lambda: dropout.p * dropout.training)
    assert function() == 0.5
    dropout.p = 0.25
    assert function() == 0.25
    dropout.eval()
    assert function() == 0


@pytest.mark.parametrize("wrap", [lambda y: y, cute.from_dlpack])
def test_autograd_notices_an_overwritten_tensor(wrap):
    weight, y = torch.ones(8, 8, requires_grad=True), torch.ones(8, 8, dtype=torch.float64)
    loss = (weight.double() * y).sum()
    add_kernel.launch(torch.ones(8, 8), wrap(y), 4, grid=1, block=32)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        add_kernel.launch(torch.ones(8, 8), wrap(y.clone()), 4, grid=1, block=32)


def test_an_overlap_is_refused_after_calls_that_had_none():
    memory = torch.ones(16, 32, dtype=torch.half)
    a, b = memory[:, :16], torch.ones(16, 16, dtype=torch.half)
    for out in (torch.empty_like(memory)[:, :16], memory[:, 16:]):
        assert (cute.matmul(a, b, out=out) == 16).all()
    with pytest.raises(cute.LaunchError, match="`out` overlaps `a`"):
        cute.matmul(a, b, out=memory[:, 8:24])


def test_a_compiled_call_checks_on_its_fast_path_too(nvrtc):
    @cute.jit
    def add(x, y):
        add_kernel.launch(x, y, 1, grid=1, block=32)

    compiled = cute.compile(add, cute.Tensor((4, 8)), cute.Tensor((4, 8), "f64"))
    for value in (1.0, 2.0):
        compiled(torch.full((4, 8), value), y := torch.empty(4, 8, dtype=torch.float64))
        assert (y == value + 1).all()
    with pytest.raises(cute.LaunchError, match="`x` was compiled as"):
        compiled(torch.ones(5, 8), y)


def test_a_stream_is_a_run_time_value(nvrtc, fake_driver, traces):
    x = cute.to_device(np.ones((4, 8), np.float64))

    @cute.jit
    def add(x, stream):
        traces.append(None)
        add_kernel.launch(x, x, 1, grid=1, block=32, stream=stream)

    @cute.kernel
    def kernel(x):
        traces.append(None)

    for handle in (11, 2**47):
        stream = types.SimpleNamespace(__cuda_stream__=lambda handle=handle: (0, handle))
        add(x, stream)
        kernel.launch(x, grid=1, block=32, stream=stream)
    assert [launch.stream for launch in fake_driver.launches] == [11, 11, 2**47, 2**47]
    assert len(traces) == 2


class Layer(torch.nn.Module):
    def __init__(self, slope):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.arange(4.0).view(2, 2))
        self.slope, self.options = slope, {"shift": 0.0, "owner": self}

    def forward(self, v):
        if isinstance(v, cute.Arithmetic):
            print("traced with slope", self.slope)
        return v * self.slope + self.options["shift"] + self.weight[1, 1].item()


EPILOGUES = {
    "lambda": lambda layer: lambda v: layer.forward(v),
    "default": lambda layer: lambda v, layer=layer: layer.forward(v),
    "method": lambda layer: layer.forward,
    "partial": lambda layer: functools.partial(Layer.forward, layer),
    "module": lambda layer: layer,
}
on_each_epilogue = pytest.mark.parametrize("epilogue_of", EPILOGUES.values(), ids=EPILOGUES)


@on_each_epilogue
@torch.no_grad()
def test_an_epilogue_may_hold_a_model(capsys, epilogue_of):
    x, layers = torch.ones(1, 2), [Layer(2.0), Layer(3.0)]
    changes = [
        (lambda: None, 2),
        (lambda: layers[0].weight[0].add_(1), 0),
        (gc.collect, 0),
        (lambda: setattr(layers[0], "slope", 5.0), 1),
        (lambda: layers[1].options.update(shift=1.0), 1),
        (lambda: layers[1].weight.add_(1), 1),
    ]
    for change, new_traces in changes:
        change()
        for layer in layers * 2:
            result = cute.matmul(x, layer.weight, epilogue=epilogue_of(layer))
            assert torch.equal(result, layer(x @ layer.weight))
        assert len(set(capsys.readouterr().out.splitlines())) == new_traces


@on_each_path
@on_each_epilogue
def test_a_model_is_freed_with_its_plans(request, ones, epilogue_of):
    gc.disable()  # One collection must do, whenever the last one was.
    request.addfinalizer(gc.enable)
    layer = Layer(2.0)
    for _ in range(2):
        cute.matmul(ones((1, 2)), ones((2, 2)), epilogue=epilogue_of(layer))
        cute.ops.elementwise(functools.partial(Layer.forward, layer), ones(2))
    alive = weakref.ref(layer), weakref.ref(layer.weight)
    del layer
    gc.collect()
    assert [x() for x in alive] == [None, None]


def looked_up(table, elementwise=cute.ops.elementwise):
    return elementwise(lambda v: table[:2][1].item() * (v in table[:2]), np.arange(4))


@pytest.fixture
def counted(traces):
    return cute.jit(lambda f, x: traces.append(None) or cute.ops.elementwise(f, x))


@pytest.mark.parametrize("arange", [np.arange, torch.arange])
@pytest.mark.parametrize("length", [3, 1000])
def test_a_function_may_close_over_an_array(traces, counted, arange, length):
    table = arange(length)
    for second in (1, 3, 3):
        table[1] = second
        assert looked_up(table, counted).tolist() == [second * (v in (0, second)) for v in range(4)]
        gc.collect()
    assert 1 <= len(traces) <= 2
    assert looked_up(arange(length) + 1).tolist() == [0, 2, 2, 0]


def test_small_numpy_arrays_that_are_equal_share_a_trace(traces, counted):
    first, second = (looked_up(np.array([2, 7]), counted) for _ in range(2))
    assert first.tolist() == second.tolist()
    assert len(traces) == 1


@pytest.mark.parametrize("arange", [np.arange, torch.arange])
def test_a_later_trace_frees_an_array_that_was_closed_over(request, monkeypatch, arange):
    looked_up(arange(1000))  # A process's first trace leaves garbage in the oldest generation.
    request.addfinalizer(gc.enable)
    gc.disable()  # A collection in mid-trace would do the same.
    looked_up(table := arange(1000))
    alive = weakref.ref(table)
    del table
    gc.collect(0)
    monkeypatch.setattr(lifetimes, "_next_sweep", 0.0)  # Sweeps are spaced out in time.
    looked_up(arange(1000))
    gc.collect(1)
    assert alive() is None


@on_each_path
def test_a_closure_over_a_loop_variable_keeps_its_traces(traces, ones):
    function, layers = cute.jit(lambda x, f: traces.append(None) or f()), [Layer(2.0), Layer(3.0)]

    def slopes():
        found = []
        for layer in layers:
            found.append(function(ones(1), lambda: layer.slope))  # noqa: B023
        return found

    assert slopes() == slopes() == [2, 3]
    assert len(traces) == 2


def test_a_closure_that_is_also_reached_another_way_stays_watched():
    def reader(value):
        return lambda: value

    first = reader(1)
    for route in (lambda: first(), lambda held=(first,): held[0]()):
        first.__closure__[0].cell_contents = 1
        function = cute.jit(lambda f: (f(), route()))  # noqa: B023
        assert function(first) == (1, 1)
        first.__closure__[0].cell_contents = 2
        assert function(reader(1)) == (1, 2)


def test_an_array_that_only_garbage_holds_is_freed():
    trainer = types.SimpleNamespace(table=np.arange(1000))
    trainer.itself = trainer
    looked_up(trainer.table)
    alive = weakref.ref(trainer.table)
    del trainer
    gc.collect()
    assert alive() is None


def test_a_ready_kernel_refuses_an_array_that_is_only_held():
    host_function = cute.jit(lambda layer, x: cute.matmul(x, layer.weight))
    with pytest.raises(cute.LaunchError, match=r"`b` of matmul .* was not given"):
        host_function(Layer(1.0), torch.ones(2, 2))
