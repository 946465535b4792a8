"""Signatures, plans, launches and `compile`."""

import dataclasses
import gc
import inspect
import subprocess
import sys
import weakref

import numpy as np
import pytest

import cute_py as cute
from cute_py.tensor.host import from_strided
from cute_py.tensor.storage import Device, Strided
from tests.devices import normal, on_each_device, run


@cute.kernel
def scale_kernel(x, y, factor):
    i = cute.block_idx().x * cute.block_dim().x + cute.thread_idx().x
    if i < cute.size(x):
        y[i] = x[i] * factor


@cute.jit
def scale(x, factor):
    y = cute.empty(x.shape, like=x)
    scale_kernel.launch(x, y, factor, grid=cute.ceil_div(cute.size(x), 64), block=64)
    return y


@on_each_device
@pytest.mark.parametrize(
    "cut",
    [np.s_[:, :], np.s_[1:, 1:], np.s_[::2, ::3], np.s_[:1], np.s_[:0], np.s_[3, 4, ...]],
    ids=str,
)
def test_any_view_is_read_rightly(device, cut):
    x = normal((9, 16))[cut]
    np.testing.assert_array_equal(run(device, scale, x, 3.0), x * 3)


def test_reversed_and_broadcast_arrays():
    for x in (normal((5, 7))[::-1, ::-2], np.broadcast_to(np.float32(2), (3, 4))):
        np.testing.assert_array_equal(scale(x, 3.0), x * 3)


@on_each_device
@pytest.mark.parametrize(
    "factor", [3, True, 2**40, 0.5, np.float16(1.5), np.uint8(200), np.float64(0.1)], ids=repr
)
def test_scalars_of_each_type(device, factor):
    x = normal(8, np.float64)
    np.testing.assert_array_equal(run(device, scale, x, factor), x * factor)


def test_only_a_new_signature_is_traced():
    traces = []
    function = cute.jit(lambda x, factor: traces.append(None) or scale(x, factor))
    function(normal(64), 2.0)
    function(normal(4096), 5.0)
    assert len(traces) == 1
    function(normal(65)[1:], 2.0)
    function(normal(64, "f16"), 2.0)
    assert len(traces) == 3


def test_static_retraces_and_assume_refuses():
    traces = []

    @cute.jit
    def function(x):
        traces.append(None)
        return cute.static(cute.assume(x.shape[0], divisible_by=8))

    assert [function(normal(n)) for n in (8, 16, 8)] == [8, 16, 8]
    assert len(traces) == 2
    with pytest.raises(cute.LaunchError, match="12 is assumed to be divisible by 8"):
        function(normal(12))


def test_tensors_inside_tuples_and_dataclasses():
    @dataclasses.dataclass(frozen=True)
    class Job:
        arrays: tuple
        factor: float

    @cute.kernel
    def kernel(job):
        job.arrays[1][0] = job.arrays[0][0] * job.factor

    for value in (2, 5):
        x, y = np.full(1, value, np.float32), np.zeros(1, np.float32)
        kernel.launch(Job((x, y), 1.5), grid=1, block=1)
        assert y[0] == value * 1.5


def test_results_and_tiles_of_host_tensors():
    @cute.jit
    def parts(x):
        return {"same": x, "row": x[1, None], "sizes": [x.shape[0] * 2, x.shape]}

    x = normal((3, 5))
    result = parts(x)
    assert result["same"] is x
    assert result["sizes"] == [6, (3, 5)]
    np.testing.assert_array_equal(result["row"].numpy(), x[1])
    tile = cute.local_tile(cute.from_dlpack(x), (2, 4), (1, 1))
    np.testing.assert_array_equal(scale(tile, 1.0).numpy(), [[x[2, 4], 0, 0, 0], [0] * 4])


def test_offsets_past_two_to_the_31():
    memory = np.zeros(2**31 + 2**20, np.uint8)  # untouched pages cost nothing
    x = np.lib.stride_tricks.as_strided(memory, (3,), (2**30 + 5,))
    scale(np.ones(6, np.uint8)[::2], 1)
    x[:] = 1, 2, 3
    np.testing.assert_array_equal(scale(x, 2), [2, 4, 6])


def test_a_plan_holds_no_array():
    x = np.ones(40, np.int16)
    alive = weakref.ref(x)
    scale(x, 2)
    del x
    gc.collect()
    assert alive() is None


def on_gpu(index, pointer=4096):
    return from_strided(
        Strided(pointer, cute.float32, (64,), (1,), Device("cuda", index), None, False)
    )


def launch(*args, grid=1, block=32, **options):
    scale_kernel.launch(*(args or (normal(8), normal(8), 1.0)), grid=grid, block=block, **options)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: scale_kernel(1, 2, 3), "launched rather than called"),
        (lambda: scale_kernel.launch(1, 2, 3), "needs a `grid=` and a `block=`"),
        (lambda: launch(normal(8)), "missing a required argument: 'y'"),
        (lambda: launch(block=1025), "1025 threads.*1024"),
        (lambda: launch(grid=(1, 65536)), "65536.*65535"),
        (lambda: launch(grid=2.5), "(?s)`grid` is one to three integers.*a float, 2.5.*ceil_div"),
        (lambda: cute.jit(lambda n: launch(1, 2, 3, grid=(2, n / 4)))(10), "a float64, 2.5"),
        (lambda: launch(grid=lambda meta: (1,)), "(?s)is a function.*ceil_div"),
        (lambda: launch(grid=(1, 1, 1, 1)), r"one to three integers, not \(1, 1, 1, 1\)"),
        (lambda: launch(grid=normal(8)), "(?s)is an array.*shape"),
        (lambda: launch(block=((2, 2), 8)), "(?s)`block` is one to three integers.*product_each"),
        (lambda: launch(num_warps=4), r"(?s)scale_kernel\(x, y, factor\).*`block=128`"),
        (lambda: launch(blocks=4), "(?s)'blocks'.*`grid=`, `block=`"),
        (lambda: scale.launch(normal(8), 1.0, grid=1), "(?s)called rather than.*@cute.kernel"),
        (lambda: scale[1](normal(8), 1.0), "called rather than launched"),
        (lambda: scale(normal(8), 1.0, grid=1), "Only a kernel's `.launch` takes a grid"),
        (lambda: cute.compile(scale(cute.Tensor(8, "f32"), 1.0), 2.0), "already has its arguments"),
        (lambda: launch(grid=3, cluster=2), "3 is not a multiple of the cluster's 2"),
        (lambda: launch([1.0], normal(8), 1.0), "`x` holds a list"),
        (lambda: launch(normal(8), np.broadcast_to(normal(1), 8), 1.0), "`y` is read-only"),
        (lambda: launch(on_gpu(0), normal(8), 1.0), "`y` is on cpu, but `x` is on cuda:0"),
        (lambda: launch(on_gpu(0), on_gpu(1), 1.0), "`y` is on cuda:1"),
        (lambda: launch(on_gpu(0, 4098), on_gpu(0), 1.0), "`x` is not aligned"),
        (lambda: launch(grid=10**9), "on the CPU.*would take about"),
        (lambda: cute.make_tma_copy(normal((8, 8)), cute.Layout((8, 8))), "@cute.jit"),
        (cute.thread_idx, "only works inside a kernel"),
    ],
)
def test_mistakes_are_named_at_the_users_line(mistake, message):
    with pytest.raises(cute.CuteError, match=message) as raised:
        mistake()
    assert raised.value.line.file == __file__


def test_outside_a_kernel_each_function_without_arguments_names_itself():
    functions = {name: getattr(cute, name) for name in cute.__all__}
    names = [
        name
        for name, function in functions.items()
        if inspect.isfunction(function) and not inspect.signature(function).parameters
    ]
    assert "thread_idx" in names
    for name in set(names) - {"in_kernel", "source_line"}:  # which work anywhere
        with pytest.raises(cute.TraceError, match=f"cute.{name} only works inside a kernel"):
            functions[name]()


@pytest.mark.parametrize(
    ("call", "error", "advice"),
    [
        ("cute.compile(cute.matmul, x, x).asm['cubin']", "CompileError", "cu13"),
        ("cute.to_device(x)", "LaunchError", "cu13"),
    ],
)
def test_without_cuda_python(call, error, advice):
    script = (
        "import sys; sys.modules['cuda'] = None\n"
        "import numpy, cute_py as cute; x = numpy.ones((8, 8), 'f2')\n"
        "print(cute.matmul(x, x)[0, 0], 'wgmma' in cute.compile(cute.matmul, x, x).asm['cuda'])\n"
    )
    done = subprocess.run([sys.executable, "-c", script + call], capture_output=True, text=True)
    assert done.stdout == "8.0 True\n"
    assert f"cute_py.errors.{error}" in done.stderr
    assert advice in done.stderr


def test_a_launch_goes_to_the_tensors_gpu(nvrtc, fake_driver):
    launch(on_gpu(1), on_gpu(1, 8192), 2.0, grid=2)
    assert len(fake_driver.launches) == 1
    with cute.target("sm_100"), pytest.raises(cute.LaunchError, match="sm_100 cannot run"):
        launch(on_gpu(1), on_gpu(1, 8192), 2.0)


def test_a_compiled_call_checks_its_arguments(nvrtc):
    fixed = cute.compile(scale, cute.Tensor((4, 8)), 1.0)
    x = normal((4, 8))
    np.testing.assert_array_equal(fixed(x, 2.0), x * 2)
    assert set(fixed.asm) == {"ir", "cuda", "ptx", "cubin", "sass"}
    assert fixed.asm["cubin"].startswith(b"\x7fELF")
    for wrong in (normal((4, 9)), normal((8, 4)).T, normal((4, 8), "f16")):
        with pytest.raises(cute.LaunchError, match="`x` was compiled as"):
            fixed(wrong, 2.0)

    flexible = cute.compile(scale(cute.Tensor((4, 7), dynamic=True), 1.0))
    np.testing.assert_array_equal(flexible(x, 2.0), x * 2)
    with pytest.raises(cute.LaunchError, match="`x` was compiled as"):
        flexible(x.T, 2.0)


def test_what_is_printed_has_the_authors_names():
    x = cute.Tensor(8, cute.float32)
    assert repr(scale) == "<jit function scale(x, factor)>"
    assert repr(scale_kernel) == "<kernel scale_kernel(x, y, factor)>"
    assert "call of scale on declared" in repr(scale(x, 2.0))
    assert "call of scale_kernel on" in repr(scale_kernel.launch(x, x, 2.0, grid=1, block=8))


def test_a_jit_method_can_be_compiled():
    class Doubler:
        @cute.jit
        def apply(self, x):
            return scale(x, 2.0)

    assert cute.compile(Doubler().apply, normal(8)).kernels[0].name == "scale_kernel"


@pytest.mark.parametrize("shape", [128, (128,)])
def test_a_dynamic_declared_vector_compiles_for_any_length(shape):
    compiled = cute.compile(scale, cute.Tensor(shape, "f32", dynamic=True), 2.0)
    for length in (128, 256):
        x = cute.empty(length, like=normal(1))  # which is aligned, as a declared tensor is
        x[:] = normal(length)
        np.testing.assert_array_equal(compiled(x, 2.0), 2 * x)


@pytest.mark.parametrize(
    ("keywords", "advice"),
    [
        ({"num_warps": 4}, "block=128"),
        ({"num_warps": None}, "threads"),
        ({"num_stages": 3}, "Pipeline"),
    ],
)
def test_tritons_launch_options_get_advice(keywords, advice):
    @cute.kernel
    def kernel(x):
        pass

    with pytest.raises(cute.LaunchError, match=advice):
        kernel.launch(normal(1), grid=1, block=1, **keywords)
