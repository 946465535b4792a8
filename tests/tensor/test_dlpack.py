import copy
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

from cute_py.errors import LaunchError
from cute_py.tensor import ALL_DTYPES, CPU, Device, Strided, dlpack, float32, tfloat32
from cute_py.tensor.dlpack import GpuDevice, describe, dlpack_device, export, is_array
from tests.tensor.producers import Producer

VERSIONS = [None, (1, 0)]
DTYPES = [dtype for dtype in ALL_DTYPES if dtype is not tfloat32]
VIEWS = {
    "transposed": np.arange(6.0).reshape(2, 3).T,
    "reversed": np.arange(6.0).reshape(2, 3)[::-1, ::-2],
    "one column": np.arange(8.0).reshape(8, 1),
    "0-d": np.array(3.0),
    "empty": np.zeros((0, 3)),
}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


class Exported:
    """A `Strided` as an array of some other library."""

    def __init__(self, strided):
        self.strided = strided

    def __dlpack__(self, **options):
        return export(self.strided, **options)

    def __dlpack_device__(self):
        return dlpack_device(self.strided)


def test_structures_match_the_header():
    assert (dlpack.DLTensor.shape.offset, dlpack.DLTensor.byte_offset.offset) == (24, 40)
    assert (
        dlpack.DLManagedTensor.deleter.offset,
        dlpack.DLManagedTensorVersioned.tensor.offset,
    ) == (56, 32)


def test_what_is_an_array(torch):
    assert all(map(is_array, [np.zeros(1), torch.zeros(1), np.zeros(1).__dlpack__()]))
    assert not any(map(is_array, [[1.0], 3, np.float32(1), np.ndarray, None]))
    with pytest.raises(LaunchError, match=r"expected an array.*`list`"):
        describe([1.0])


@pytest.mark.parametrize("array", VIEWS.values(), ids=VIEWS)
def test_numpy_views_directly_and_through_capsules(array):
    assert describe(array).owner is array
    for source in (array, array.__dlpack__(), array.__dlpack__(max_version=(1, 0))):
        view = describe(source).numpy()
        np.testing.assert_array_equal(view, array, strict=True)
        assert np.shares_memory(view, array) or array.size == 0


@pytest.mark.parametrize("array", VIEWS.values(), ids=VIEWS)
def test_views_are_exported(array, torch):
    for consumer in (np, torch):
        result = consumer.from_dlpack(Exported(describe(array)))
        assert (result.shape, result.tolist()) == (array.shape, array.tolist())


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_type_goes_from_numpy_to_torch_and_back(dtype, version, torch):
    if torch.__version__ < "2.9" and (version or dtype.name.startswith("float8")):
        pytest.skip("this torch's DLPack has neither versions nor float8")
    array = np.array([0, 1, 2]).astype(dtype.numpy)
    tensor = torch.from_dlpack(export(describe(array), max_version=version))
    assert tensor.double().tolist() == array.astype(float).tolist()
    capsule = tensor.__dlpack__(max_version=version) if version else tensor.__dlpack__()
    for source in (tensor, capsule):
        strided = describe(source)
        assert (strided.dtype, strided.pointer) == (dtype, array.ctypes.data)


def test_a_dense_export_has_dense_strides_in_modes_of_size_one():
    strided = Strided(256, float32, (1, 4, 1), (0, 1, -7), CPU, None, False)
    assert describe(export(strided)).strides == (4, 1, 1)


def test_tensors_from_autograd(torch):
    parameter = torch.nn.Parameter(torch.ones(2, 3))
    assert describe(parameter).owner is parameter
    (gradient,) = torch.autograd.grad(parameter.sum(), parameter)
    assert describe(gradient).strides == (0, 0)
    assert describe(gradient).numpy().tolist() == [[1, 1, 1]] * 2


def test_torch_tensors_that_are_not_plain_memory(torch):
    refused = {
        "resolve_neg": torch.tensor([1 + 2j]).conj().imag,
        "to_dense": torch.ones(2).to_sparse(),
        "meta": torch.ones(2, device="meta"),
        "complex64": torch.tensor([1j]),
    }
    for message, tensor in refused.items():
        with pytest.raises(LaunchError, match=message):
            describe(tensor)


def test_numpy_arrays_that_are_not_whole_elements():
    with pytest.raises(LaunchError, match="byte strides"):
        describe(np.zeros(4, "f4,u1")["f0"])
    with pytest.raises(LaunchError, match="not aligned"):
        describe(np.zeros(9, np.uint8)[1:].view(np.float32))
    with pytest.raises(LaunchError, match=">f4"):
        describe(np.zeros(4, ">f4"))


def test_null_strides_null_pointers_and_offsets():
    rows, empty = Producer((2, 3)), Producer((0, 3), data=None)
    offset, scalar = Producer((6,), byte_offset=8), Producer((), byte_offset=4)
    assert describe(rows.capsule).strides == (3, 1)
    assert describe(empty.capsule).numpy().shape == (0, 3)
    assert describe(offset.capsule).numpy().tolist() == [2, 3, 4, 5, 6, 7]
    assert describe(scalar.capsule).numpy().tolist() == 1


def test_the_deleter_runs_once_when_the_last_view_goes():
    producer = Producer((8,))
    view = describe(producer.capsule).numpy()[2:]
    with pytest.raises(LaunchError, match="used already"):
        describe(producer.capsule)
    assert producer.deletions == 0
    del view
    assert producer.deletions == 1


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"lanes": 4}, "4 lane"), ({"device_type": 10}, "type 10"), ({"data": None}, "no memory")],
)
def test_a_refused_capsule_is_left_unused(fields, message):
    producer = Producer((2,), **fields)
    with pytest.raises(LaunchError, match=message):
        describe(producer.capsule)
    assert dlpack.capsule_name(producer.capsule) == b"dltensor" and producer.deletions == 0


def test_a_future_major_version_is_refused():
    capsule = export(describe(np.zeros(1)), max_version=(2, 0))
    dlpack.contents(capsule).major = 2
    with pytest.raises(LaunchError, match="DLPack 2"):
        describe(capsule)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("consume", [lambda capsule: capsule, describe])
def test_an_export_holds_its_owner_for_just_as_long_as_it_lives(version, consume):
    array = np.zeros(3)
    holder, alive = consume(export(describe(array), max_version=version)), weakref.ref(array)
    del array
    assert alive() is not None
    del holder
    assert alive() is None


def test_deleters_do_not_disturb_an_exception():
    def capsule():
        return export(describe(np.zeros(3)))

    with pytest.raises(ZeroDivisionError):
        print(capsule(), describe(capsule()), np.from_dlpack(Exported(describe(capsule()))), 1 / 0)


def test_tensors_may_outlive_the_interpreter():
    program = """
import sys
import numpy as np
from cute_py.tensor.dlpack import describe, export
assert not any(name.startswith(("torch", "cuda.bindings", "sympy")) for name in sys.modules)
unused = export(describe(np.zeros(3)))
used = export(describe(np.zeros(3)), max_version=(1, 0))
sys.cycle = cycle = [unused, used, describe(used).numpy()]
cycle.append(cycle)
"""
    root = Path(__file__).parents[2]
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, cwd=root)
    assert (result.returncode, result.stderr) == (0, b"")


def test_read_only_stays_read_only():
    strided = describe(np.broadcast_to(np.arange(3), (2, 3)))
    assert strided.readonly and not strided.numpy().flags.writeable
    assert describe(Exported(strided)).readonly
    assert not np.from_dlpack(Exported(strided)).flags.writeable
    with pytest.raises(BufferError, match="read-only"):
        export(strided)


def test_copies_are_made_only_when_allowed():
    array = np.arange(4.0)
    assert describe(export(describe(array), copy=False)).pointer == array.ctypes.data
    assert describe(export(describe(array), copy=True)).pointer != array.ctypes.data
    assert describe(Exported(describe(array[::-1]))).readonly  # Writes would be lost.
    with pytest.raises(BufferError, match="negative strides"):
        export(describe(array[::-1]), copy=False)
    with pytest.raises(LaunchError, match="deep-copied"):
        copy.deepcopy(describe(array))


def test_refusals_for_gpu_memory():
    strided = Strided(256, float32, (4,), (1,), Device("cuda", 1), None, False)
    for options in (
        {"dl_device": (1, 0), "copy": False},
        {"dl_device": (2, 0)},
        {"stream": "side"},
        {"stream": 77},  # Nothing is known of the work on it.
    ):
        with pytest.raises(BufferError) as refusal:
            export(strided, **options)
        assert isinstance(refusal.value, LaunchError)
    with pytest.raises(LaunchError, match="cuda:1"):
        strided.numpy()


@pytest.mark.parametrize("array", VIEWS.values(), ids=VIEWS)
def test_gpu_memory_is_copied_on_request(array):
    def moved(x, device):
        return Strided(x.pointer, x.dtype, x.shape, x.strides, device, x.owner, x.readonly)

    class SameMemory(GpuDevice):
        transfer = staticmethod(moved)

    on_gpu = moved(describe(array), SameMemory("cuda", 1))
    on_host = np.from_dlpack(Exported(on_gpu), device="cpu")
    capsule = export(on_gpu, stream=-1, max_version=(1, 0), copy=True)
    assert dlpack.contents(capsule).flags == dlpack.FLAG_COPIED
    copied = describe(capsule)
    assert copied.device == on_gpu.device and copied.is_row_major()
    for result in (on_host, moved(copied, CPU).numpy()):
        np.testing.assert_array_equal(result, array, strict=True)
        assert not np.shares_memory(result, array)


def test_a_reversed_array_on_a_gpu_is_not_copied_unasked():
    with pytest.raises(BufferError, match=r"(?s)negative strides.*copy=True"):
        export(Strided(256, float32, (4,), (-1,), Device("cuda", 1), None, False))


def test_a_scalar_needs_neither_shape_nor_strides():
    producer = Producer((), byte_offset=8)
    producer.managed.tensor.shape = None
    assert describe(producer.capsule).numpy().tolist() == 2


def test_the_producer_learns_our_stream():
    class Recording(GpuDevice):
        def hand_over(self, array, stream):
            streams.append(stream)

    streams, device = [], Recording("cuda", 1)
    array = Exported(Strided(256, float32, (4,), (1,), device, None, False))
    assert describe(array).device == device
    for stream_on in (lambda _: 0, lambda _: 77, lambda device: 100 + device.index):
        assert describe(array, stream_on).device == device
    assert streams == [1, 1, 77, 101]


def test_old_and_unwilling_producers():
    class Old:
        def __dlpack__(self, stream=None):
            return np.arange(3).__dlpack__(stream=stream)

    class Unwilling:
        def __dlpack__(self, **options):
            raise BufferError("it is sharded")

    assert describe(Old(), lambda _: 77).device == CPU
    with pytest.raises(LaunchError, match=r"`Unwilling`.*it is sharded"):
        describe(Unwilling())


@pytest.mark.parametrize("version", VERSIONS)
def test_an_export_without_elements_has_a_null_pointer(version):
    capsule = export(describe(np.ones((4, 3))[2:2]), max_version=version)
    assert not dlpack.contents(capsule).tensor.data
    assert describe(capsule).shape == (0, 3)
