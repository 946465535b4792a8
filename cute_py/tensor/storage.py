"""A flat strided array in memory that someone else may own."""

from __future__ import annotations

import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Literal, NamedTuple, NoReturn, Protocol

import numpy as np

from cute_py.errors import LaunchError
from cute_py.tensor.dtypes import DType


class Device(NamedTuple):
    """Where memory lives."""

    kind: Literal["cpu", "cuda"]
    index: int  # type: ignore[assignment]  # It hides `tuple.index`, which nobody needs here.

    def __str__(self) -> str:
        return "cpu" if self.kind == "cpu" else f"{self.kind}:{self.index}"

    def __repr__(self) -> str:
        return str(self)


CPU = Device("cpu", 0)


class ArrayLike(Protocol):
    """An array that speaks DLPack: a `Tensor`, or one of NumPy, torch, CuPy or JAX."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...


@dataclass(slots=True, eq=False)
class Strided:
    """An array whose element (0, ..., 0) is at `pointer`, valid for as long as `owner` lives.

    Strides count elements, and may be zero or negative. Where an owner could let go of its memory,
    `anchor` is what prevents that.
    """

    pointer: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: Device
    owner: object
    readonly: bool
    anchor: object = None

    def __repr__(self) -> str:
        return f"Strided({self.dtype}, {self.shape}:{self.strides}, {self.device})"

    def __reduce__(self) -> NoReturn:
        # A duplicate would keep this pointer, but not the owner that makes it valid.
        raise LaunchError(
            "a view of memory cannot be pickled or deep-copied",
            "Do that to `cute.to_host(t).numpy()`, and make a new view.",
        )

    def view(
        self, offset: int, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> Strided:
        """Return another view of the same memory, which starts `offset` of these elements on."""
        pointer = self.pointer + offset * self.dtype.bits // 8
        return Strided(
            pointer, dtype, shape, strides, self.device, self.owner, self.readonly, self.anchor
        )

    def pin(self) -> None:
        """Keep the memory at its address, for another library that is about to hold that."""

    def span(self) -> tuple[int, int]:
        """Return the lowest element offset and one past the highest; (0, 0) if there are none."""
        return span(self.shape, self.strides)

    def is_row_major(self) -> bool:
        """Whether the elements lie densely, last mode fastest. Unused strides do not count."""
        modes = zip(self.shape, self.strides, row_major(self.shape), strict=True)
        return 0 in self.shape or all(extent == 1 or own == dense for extent, own, dense in modes)

    def numpy(self) -> np.ndarray:
        """Return a view of the same host memory, which keeps the owner alive."""
        if self.device.kind != "cpu":
            raise LaunchError(
                f"this tensor is on {self.device}, where NumPy cannot read it",
                "Copy it to the host first.",
            )
        if 0 in self.shape:  # Its pointer may be null, which NumPy refuses.
            empty = np.empty(self.shape, self.dtype.numpy)
            empty.flags.writeable = not self.readonly
            return empty
        width = self.dtype.numpy.itemsize
        interface = {
            "version": 3,
            "data": (self.pointer, self.readonly),
            "typestr": f"=u{width}",  # The protocol has no names for bfloat16 and the like.
            "shape": tuple(self.shape),
            "strides": tuple(stride * width for stride in self.strides),
        }
        base = SimpleNamespace(__array_interface__=interface, strided=self)
        return np.asarray(base).view(self.dtype.numpy)


def span(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, int]:
    """Return the range of offsets that a flat layout reaches.

    >>> span((4,), (-1,)), span((2, 3), (8, 1)), span((0, 3), (3, 1))
    ((-3, 1), (0, 11), (0, 0))
    """
    lowest = highest = 0
    for extent, stride in zip(shape, strides, strict=True):
        if extent == 0:
            return 0, 0
        if stride < 0:
            lowest += (extent - 1) * stride
        else:
            highest += (extent - 1) * stride
    return lowest, highest + 1


def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the strides of a dense array whose last mode is fastest.

    >>> row_major((2, 1, 3))
    (3, 3, 1)
    """
    return tuple(math.prod(shape[mode + 1 :]) for mode in range(len(shape)))
