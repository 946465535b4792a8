"""Other libraries' arrays as the arguments and results of calls, in the simulator."""

import gc
import weakref

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal

import cute_py as cute
from cute_py.tensor.interop import adapter_of
from tests.devices import normal
from tests.dsl.tracing import python
from tests.runtime.kernels import copied, double_into, double_kernel, doubled, quadrupled
from tests.tensor.producers import Foreign, Producer, Unversioned

NARROW_TYPES = ["bfloat16", "float8_e4m3fn", "float8_e5m2"]
ROUTES = {
    "array": lambda array: array,
    "tensor": cute.from_dlpack,
    "protocol": Foreign,
    "old protocol": Unversioned,
    "capsule": lambda array: array.__dlpack__(max_version=(1, 0)),
    "old capsule": lambda array: array.__dlpack__(),
}
by_each_route = pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)


def values(result):
    return cute.from_dlpack(result).numpy()


@by_each_route
@pytest.mark.parametrize(
    "cut",
    [np.s_[:, :], np.s_[::-1, ::-2], np.s_[:0], np.s_[2, 3, ...], np.s_[:1], np.s_[1:, 2:3]],
    ids=str,
)
def test_views_are_read_and_written_in_place(route, cut):
    x, y = normal((4, 6)), np.zeros((4, 6), np.float32)
    expected = y.copy()
    expected[cut] = 2 * x[cut]
    double_into(route(x[cut]), route(y[cut]))
    assert_array_equal(y, expected)
    assert_array_equal(values(doubled(route(x[cut]))), 2 * x[cut], strict=True)


@by_each_route
def test_matmul_takes_every_route(route):
    a, b = np.arange(24, dtype=np.float16).reshape(3, 8), np.ones((8, 8), np.float16)
    out = np.zeros((3, 8), np.float16)
    assert_array_equal(values(cute.matmul(route(a), route(b))), a @ b)
    cute.matmul(route(a), route(b), out=route(out))
    assert_array_equal(out, a @ b)


@pytest.mark.parametrize(
    ("shape", "all_strides"),
    [((8, 1), [(1, 1), (1, 8), (1, 99)]), ((1, 8), [(1, 1), (8, 1), (99, 1), (-3, 1)])],
)
def test_the_stride_of_a_mode_of_size_one_changes_nothing(shape, all_strides):
    data = normal(8)
    arrays = [as_strided(data, shape, [4 * step for step in strides]) for strides in all_strides]
    for x in arrays:
        assert_array_equal(doubled(x), 2 * data.reshape(shape))
    assert len({cute.compile(doubled, x).asm["cuda"] for x in arrays}) == 1


@pytest.mark.parametrize("strides", [(0, 0), (3, 1)])
def test_an_empty_array_needs_no_memory(strides):
    producer = Producer((0, 3), strides, data=None)
    assert doubled(producer.capsule).shape == (0, 3)


@pytest.mark.parametrize(
    ("shape", "fields", "expected"),
    [
        ((), {}, 0),
        ((2, 3), {}, [[0, 2, 4], [6, 8, 10]]),
        ((6,), {"byte_offset": 8}, [4, 6, 8, 10, 12, 14]),
    ],
)
def test_null_strides_and_byte_offsets(shape, fields, expected):
    producer = Producer(shape, **fields)
    assert values(doubled(producer.capsule)).tolist() == expected


def test_a_capsule_works_once_and_is_freed_once():
    producer = Producer((8,))
    result = doubled(producer.capsule)
    with pytest.raises(cute.LaunchError, match="used already") as refusal:
        doubled(producer.capsule)
    gc.collect()
    assert refusal.value.line.file == __file__
    assert producer.deletions == 1 and result[7] == 14


def test_a_refused_call_hands_back_what_it_borrowed():
    taken, refused = Producer((8,)), Producer((2,), lanes=4)
    with pytest.raises(cute.LaunchError, match="4 lane"):
        double_into(taken.capsule, refused.capsule)
    gc.collect()
    assert (taken.deletions, refused.deletions) == (1, 0)


@by_each_route
def test_a_view_keeps_its_owner_alive_and_no_cache_does(route):
    array = np.arange(8, dtype=np.float32)
    view, alive = cute.local_tile(cute.from_dlpack(route(array)), 4, 1), weakref.ref(array)
    del array
    assert values(doubled(view)).tolist() == [8, 10, 12, 14] and alive() is not None
    del view
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("route", ["array", "tensor", "protocol", "capsule"])
def test_read_only_arrays_are_inputs_only(route):
    route, x, y = ROUTES[route], np.ones((8, 8), np.float16), np.zeros((8, 8), np.float16)
    double_into(route(x), route(y))  # A call that is already planned is checked too.
    y.flags.writeable = False
    assert_array_equal(values(doubled(route(y))), 4 * x)
    for write in (
        lambda: double_into(route(x), route(y)),
        lambda: double_kernel.launch(route(x), route(y), grid=1, block=64),
        lambda: cute.matmul(x, x, out=route(y)),
    ):
        with pytest.raises(cute.LaunchError, match="read-only"):
            write()
    assert_array_equal(y, 2 * x)


@pytest.mark.parametrize("route", ["tensor", "export"])
def test_an_array_cannot_be_resized_under_its_view(route):
    array = np.arange(8.0)
    view = cute.recast(cute.from_dlpack(array[2:]), "i64")
    view = np.from_dlpack(view) if route == "export" else view
    with pytest.raises(ValueError, match="cannot resize"):
        array.resize(1 << 20, refcheck=False)
    del view
    array.resize(16, refcheck=False)
    assert array[7] == 7


def test_subclasses_that_mean_more_than_their_numbers_are_refused(tmp_path):
    class Metres(np.ndarray):
        def __array_ufunc__(self, *args, **kwargs):
            return NotImplemented

    x = np.ones(4)
    uses = [doubled, lambda y: double_into(x, y), cute.from_dlpack, cute.from_dlpack(x).store]
    for array, message in [
        (np.ma.array(x, mask=[0, 1, 0, 0]), "masked"),
        (x.view(Metres), "Metres"),
    ]:
        for use in uses:
            with pytest.raises(cute.LaunchError, match=message):
                use(array)
    mapped = np.memmap(tmp_path / "file", x.dtype, "w+", shape=4)
    double_into(np.ma.array(x, mask=False), mapped)
    assert doubled(mapped).tolist() == [4] * 4


def test_a_reversed_view_reaches_torch_as_a_copy(torch):
    view = cute.from_dlpack(np.arange(4)[::-1])
    assert torch.from_dlpack(view).tolist() == [3, 2, 1, 0]
    assert torch.from_dlpack(cute.to_dlpack(view)).tolist() == [3, 2, 1, 0]


def test_autograd_tensors_are_taken(torch):
    parameter = torch.nn.Parameter(torch.ones(8, 8, dtype=torch.float16))
    (gradient,) = torch.autograd.grad(parameter.sum(), parameter)
    assert gradient.stride() == (0, 0)
    for x in (parameter, parameter * 1, gradient):
        for result, expected in ((doubled(x), 2), (cute.matmul(x, x), 8)):
            assert type(result) is torch.Tensor and result.requires_grad == x.requires_grad
            assert result.tolist() == [[expected] * 8] * 8


def test_lazy_negation_is_refused_even_when_the_call_is_planned(torch):
    numbers = torch.tensor([1 + 2j])
    assert doubled(numbers.imag).tolist() == [4]
    with pytest.raises(cute.LaunchError, match="resolve_neg"):
        doubled(numbers.conj().imag)


@pytest.mark.parametrize("name", [*NARROW_TYPES, "bool"])
def test_types_that_numpy_cannot_export(name, torch):
    array = np.array([0, 1.5, -3]).astype(name)
    assert_array_equal(copied(array), array, strict=True)
    if torch.__version__ < "2.9" and name.startswith("float8"):
        pytest.skip("this torch's DLPack has no float8")
    tensor = torch.from_dlpack(cute.from_dlpack(array))
    result = copied(tensor)
    assert result.dtype == getattr(torch, name)
    assert result.double().tolist() == array.astype(float).tolist()


@pytest.mark.parametrize("name", [*NARROW_TYPES, "bool", "int8", "uint32", "float16", "float32"])
def test_jax_arrays_go_in_and_out_without_a_copy(name, jax):
    array = np.array([[0, 1, 2], [3, 4, 6]]).astype(name)
    x = jax.numpy.asarray(array)
    assert cute.from_dlpack(x).numpy().ctypes.data == x.unsafe_buffer_pointer()
    tensor = copied(cute.from_dlpack(x))
    back = jax.numpy.from_dlpack(tensor)
    assert back.unsafe_buffer_pointer() == tensor.numpy().ctypes.data
    assert_array_equal(np.asarray(back), array, strict=True)


@pytest.mark.parametrize("shape", [(), (0, 3), (1, 5), (5, 1), (2, 1, 3)])
def test_jax_arrays_give_jax_results(shape, jax):
    array = normal(shape)
    result = quadrupled(jax.numpy.asarray(array))
    assert isinstance(result, jax.Array)
    assert_array_equal(jax.jit(jax.numpy.negative)(result), -4 * array, strict=True)


def test_a_jax_result_is_on_its_inputs_device(jax):
    script = """if True:
        import jax, cute_py as cute
        for device in jax.devices("cpu"):
            x = jax.device_put(jax.numpy.ones((8, 8), "float16"), device)
            for result in (cute.ops.gelu(x), cute.matmul(x, x), cute.ops.softmax(x[:0])):
                assert result.devices() == {device}
            print((cute.matmul(x, x) + x)[0, 0])
    """
    flags = "--xla_force_host_platform_device_count=3"
    done = python("-c", script, XLA_FLAGS=flags, JAX_PLATFORMS="cpu")
    assert done.stdout.split() == ["9.0"] * 3, done.stderr


def test_matmul_gives_a_jax_result(jax):
    a = jax.numpy.ones((3, 5), "bfloat16")
    product = cute.matmul(a, a.T)
    assert isinstance(product, jax.Array) and product.tolist() == [[5] * 3] * 3


def test_results_that_jax_cannot_hold_stay_tensors(jax):
    @cute.jit
    def unusual(x):
        wide = cute.empty(x.shape, cute.float64, like=x)
        spaced = cute.empty(x.shape, like=x, strides=(2,))
        double_into(x, spaced)
        return wide, spaced

    wide, spaced = unusual(jax.numpy.ones(3))
    assert wide.dtype is cute.float64 and spaced.numpy().tolist() == [2] * 3


def test_jax_arrays_are_never_written(jax):
    x = jax.numpy.ones(8)
    for output in (x, cute.from_dlpack(x), doubled(x)):
        with pytest.raises(cute.LaunchError, match="read-only"):
            double_into(x, output)
    out = cute.empty(8, like=x)
    double_into(x, out)
    assert (x.tolist(), jax.numpy.from_dlpack(out).tolist()) == ([1] * 8, [2] * 8)


def test_each_allocation_from_jax_has_bytes_of_its_own(jax):
    x = jax.numpy.ones(1)
    first, second = (adapter_of(x).lend_bytes(1, x) for _ in range(2))
    assert first.unsafe_buffer_pointer() != second.unsafe_buffer_pointer()


def test_jax_arrays_without_memory_are_refused(jax):
    with pytest.raises(cute.LaunchError, match=r"jax\.jit"):
        jax.jit(lambda x: doubled(x))(jax.numpy.ones(8))
    x = jax.numpy.ones(8)
    x.delete()
    with pytest.raises(cute.LaunchError, match="refused to export"):
        doubled(x)


def test_a_traced_call_lets_go_of_its_arrays_without_a_collection():
    @cute.kernel
    def kernel(x):
        for i in cute.range(cute.size(x)):
            if x[i] > 0:
                return
            x[i] = 1

    array = np.zeros(4, np.float32)
    alive = weakref.ref(array)
    gc.disable()
    try:
        (lambda held: cute.compile(kernel, held, grid=1, block=2))(array)
        del array
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_numpy_matrix_stands_for_its_elements():
    matrix = np.matrix([[1.0, 2.0], [3.0, 4.0]])
    assert (cute.matmul(matrix, matrix.T) == matrix * matrix.T).all()
    product = cute.ops.elementwise(lambda a, b: a * b, matrix, matrix[:, 0])
    assert (product == np.multiply(matrix, matrix[:, 0])).all()
