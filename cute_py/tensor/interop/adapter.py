"""What cute_py asks of an array library, and the checks that its adapters share."""

import contextlib
import functools
import operator
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Generic, NamedTuple, TypeGuard, TypeVar

from cute_py.errors import CuteError, LaunchError, setting
from cute_py.tensor.dtypes import DType, DTypeLike, as_dtype
from cute_py.tensor.storage import Device, Strided

ALLOCATION_ALIGNMENT = 256
"""The alignment of a GPU's allocations, and of ours on the host."""

plain_stream: ContextVar[int] = ContextVar("plain_stream", default=0)
"""The current stream where no library has one. It leaves the default only to capture a graph."""

Ints = tuple[int, ...]
A = TypeVar("A")

_placement = operator.attrgetter("shape", "dtype", "device")
_description = operator.attrgetter("shape", "dtype")


class RawBytes(NamedTuple):
    """The owner of elements that a library has no type for. `source` is its array of the bytes."""

    source: object


class Adapter(Generic[A]):
    """An array library. These defaults suit one of which only DLPack is known."""

    module = ""
    array_class = ""
    is_immutable = False
    has_streams = False
    """Whether the library queues its work on `current_stream`. DLPack does not name a stream."""
    has_graph_pools = False
    """Whether its allocator keeps the memory of a CUDA graph that it captures."""

    # Recognising and describing.

    def array_classes(self) -> tuple[type, ...]:
        """Return the classes of its arrays: none until the library is imported."""
        found = getattr(sys.modules.get(self.module), self.array_class, None)
        return (found,) if found else ()

    def is_dtype(self, value: object) -> TypeGuard[DTypeLike]:
        """Return whether `value` is one of its element types."""
        return False

    def describe(self, array: A) -> Strided | None:
        """Return where an array lies, or None if DLPack has to say."""
        return None

    def refuse_placeholder(self, value: object) -> None:
        """Refuse what the library's tracer passes in place of an array."""

    # Streams.

    def current_stream(self, device: Device) -> int:
        """Return the handle of its current stream on a GPU."""
        return plain_stream.get()

    def stream_owner(self, device: Device) -> object:
        """Return what must stay alive for the handle of the current stream to stay valid."""
        return None

    def stream_handle(self, stream: object) -> int | None:
        """Return the handle of `stream`, if that is a CUDA stream of this library."""
        return None

    @contextlib.contextmanager
    def side_stream(self, device: Device, spare: int) -> Iterator[int]:
        """Make `spare` or another stream that can be captured current, and give its handle."""
        with setting(plain_stream, spare):
            yield spare

    # Allocating, and converting results.

    def empty(
        self, shape: Ints, strides: Ints, dtype: DType, device: Device, like: A
    ) -> Strided | None:
        """Return a new array from the library's allocator, if that can make one of any layout."""
        return None

    def lend_bytes(self, size: int, like: A) -> A | None:
        """Failing `empty`, return bytes from its pool on a GPU, to be borrowed through DLPack."""
        return None

    def view(self, block: A, offset: int, model: Strided, like: A) -> A | None:
        """Return an array laid out as `model`, `offset` bytes into `block`, if there can be one."""
        return None

    def adopt(self, producer: object, array: Strided, like: A) -> object:
        """Return a finished result, which `producer` exports, as the library's if it takes it."""
        return producer

    def to_numpy(self, array: A) -> object:
        """Return a copy of the values in NumPy's array, or `array` if the library gives none."""
        return array

    # Versions and history.

    def mark_written(self, array: A) -> None:
        """Note that a kernel writes to `array`."""

    def before_host_write(self, array: A) -> None:
        """Note a store from Python, or refuse it if it would falsify the array's history."""

    def recorded_writer(self, array: A) -> str | None:
        """Return the call that wrote `array`, if that is in a history which DLPack would drop."""
        return None

    def is_readable(self, array: A) -> bool:
        """Return whether each call can afford to read the elements, which on a GPU takes a sync."""
        return False

    def placement(self, array: A) -> tuple[object, ...]:
        """Return what stays equal for as long as views of `array` would be the same."""
        return _placement(array)

    def snapshot(self, array: A) -> tuple[object, ...]:
        """Return what stays equal for as long as the elements are not known to have changed."""
        return _description(array)

    def hidden_referents(self, array: A, counted: set[int]) -> list[object]:
        """Return what `array` holds unseen by the collector. `counted` is for shared references."""
        return []


cuda_device = functools.cache(functools.partial(Device, "cuda"))


@functools.cache
def element_type(foreign_dtype: DTypeLike) -> DType:
    """Return our type for another library's."""
    try:
        return as_dtype(foreign_dtype)
    except CuteError as error:
        raise LaunchError(
            f"arrays of {foreign_dtype} elements are not supported", error.advice
        ) from None


def check_pointer(pointer: int, dtype: DType, shape: Ints) -> None:
    """Refuse an address that elements cannot be read from, unless there are none."""
    if 0 in shape:
        return
    if not pointer:
        raise LaunchError(
            f"this array of shape {shape} has no memory behind it",
            "Fake tensors, and tensors whose storage was freed, cannot be used.",
        )
    if 8 * pointer % dtype.bits:
        raise LaunchError(
            f"this array's address {pointer:#x} is not aligned to its {dtype.bits}-bit elements",
            "Pass a copy of it.",
        )
