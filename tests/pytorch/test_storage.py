"""Tensors that are not their memory are refused, and views keep theirs."""

import gc

import numpy as np
import pytest

import cute_py as cute
from tests.devices import on_each_device
from tests.runtime.kernels import double_into, doubled

torch = pytest.importorskip("torch")
from torch._subclasses import FakeTensorMode  # noqa: E402

import cute_py.torch as ours  # noqa: E402

LARGE = 1 << 22  # elements whose memory goes back to the system when it is freed


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls, x):
        return cls._make_wrapper_subclass(cls, x.shape, x.stride(), x.storage_offset())

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return NotImplemented


def resized(x, size):
    x.untyped_storage().resize_(size)
    return x


IMPOSTORS = {
    "freed": (lambda x: resized(x, 0), "been freed"),
    "shrunk": (lambda x: resized(x, 63), "needs 64 bytes.*shrunk to 63"),
    "meta": (lambda x: torch.empty(16, device="meta")[8:], "`meta`"),
    "fake": (lambda x: FakeTensorMode().from_tensor(x), "FakeTensor"),
    "wrapper": (Wrapper, "is a Wrapper"),
    "masked": (lambda x: torch.masked.masked_tensor(x, x > 0), "MaskedTensor"),
    "functional": (lambda x: torch._to_functional_tensor(x), "functional"),
    "zero": (lambda x: torch._efficientzerotensor(8, device=x.device), "zero tensor"),
    "sparse": (lambda x: x[None].to_sparse_csr(), "not a plain strided"),
    "nested": (lambda x: torch.nested.nested_tensor([x, x[1:]]), "not a plain strided"),
    "jagged": (lambda x: torch.nested.nested_tensor([x], layout=torch.jagged), "NestedTensor"),
    "quantised": (lambda x: torch.quantize_per_tensor(x, 0.5, 3, torch.quint8), "quint8"),
    "lazy": (lambda x: torch.nn.UninitializedParameter(), "uninitialized"),
}


@on_each_device
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("spoil", "message"), IMPOSTORS.values(), ids=IMPOSTORS)
def test_a_tensor_that_is_not_its_memory_is_refused(device, spoil, message):
    x, other = torch.ones(16, device=device)[8:], torch.ones(8, device=device)
    calls = [doubled, lambda x: double_into(other, x), cute.from_dlpack]
    for call in calls * 3:  # Repeat calls take a shortcut.
        call(x)
    spoilt = spoil(x)
    for call in calls:
        with pytest.raises(cute.LaunchError, match=message):
            call(spoilt)


@on_each_device
def test_a_repeat_call_checks_the_storage_before_it_launches(device):
    """With no block to run, the simulator does not look at the tensor again."""

    @cute.kernel
    def idle(x):
        pass

    x = torch.ones(64, device=device)[32:]
    for size in (0, 200):
        for _ in range(3):
            idle.launch(resized(x, 256), grid=0, block=1)
        with pytest.raises(cute.LaunchError, match="needs 256 bytes"):
            idle.launch(resized(x, size), grid=0, block=1)


def test_a_subclass_with_plain_memory_is_taken():
    class Tagged(torch.Tensor):
        pass

    assert doubled(torch.ones(2).as_subclass(Tagged)).tolist() == [2, 2]


@cute.jit
def tail(x):
    return x[4:]


VIEWS = {
    "from_dlpack": cute.from_dlpack,
    "make_tensor": lambda x: cute.make_tensor(x, cute.Layout(len(x))),
    "recast": lambda x: cute.recast(cute.recast(cute.from_dlpack(x), "u8"), "f32"),
    "result": tail,
}
CHANGES = {
    "data": lambda x: setattr(x, "data", torch.zeros(1, device=x.device)),
    "set_": lambda x: x.set_(),
    "swap": lambda x: torch.utils.swap_tensors(x, torch.zeros(1)),
    "resize_": lambda x: x.resize_(2 * LARGE),
    "share_memory_": lambda x: x.share_memory_(),
}


@on_each_device
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("make", VIEWS.values(), ids=VIEWS)
def test_a_view_keeps_its_elements_whatever_becomes_of_the_tensor(device, make, change):
    x = torch.full((LARGE,), 3.0, device=device)
    view = make(x)[8:12]
    change(x)
    gc.collect(0)
    torch.zeros(LARGE, device=device)  # This would take memory that had been freed.
    assert cute.to_host(doubled(view)).numpy().tolist() == [6] * 4


def test_a_view_of_a_freed_storage_is_refused_until_that_is_filled_again():
    x = torch.ones(8)
    view = cute.from_dlpack(x)
    assert (view + 1).sum() == 16
    resized(x, 0)
    for use in (lambda: view[0], lambda: view.fill(0), view.numpy, lambda: doubled(view)):
        with pytest.raises(cute.LaunchError, match="been freed"):
            use()
    resized(x, 32).fill_(5)
    assert view[7] == 5


@pytest.mark.parametrize("export", [torch.from_dlpack, np.from_dlpack, np.asarray])
def test_an_export_keeps_the_memory_where_it_is(export):
    parameter = torch.nn.Parameter(torch.full((LARGE,), 3.0))
    exported = export(cute.from_dlpack(parameter))
    with pytest.raises(RuntimeError, match="not resizable"):
        resized(parameter, 0)
    parameter.data = torch.zeros(1)
    assert exported[-1] == 3


@cute.jit
def added(x, y):
    return cute.ops.elementwise(lambda v, w: v + w, x, y)


VECTOR = torch.empty(8, device="meta")
add = ours.operator("storage::add", added, VECTOR, VECTOR)
into = ours.operator("storage::into", double_into, VECTOR, VECTOR)


@on_each_device
@pytest.mark.parametrize(
    "function",
    [
        add,
        into,
        ours.matmul,
        ours.rms_norm,
        lambda x, y: ours.layer_norm(x, None, y),
        lambda x, y: ours.linear(x, x.expand(8, 8), y),
        lambda x, y: cute.matmul(x.requires_grad_(), x, bias=y[0]),
        lambda x, y: torch.ops.cute_py._softmax_gradient(x, y, 0),
    ],
)
def test_no_operator_takes_a_meta_tensor_beside_real_data(device, function):
    for devices in ((device, "meta"), ("meta", device)):
        with pytest.raises(cute.LaunchError, match="on one device") as raised:
            function(*(torch.ones(8, device=x) for x in devices))
        assert raised.value.line.file == __file__
