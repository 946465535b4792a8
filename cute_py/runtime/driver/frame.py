"""The bytes that the driver reads at a launch."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Sequence

from cute_py.runtime.driver.api import bindings

Triple = tuple[int, int, int]

_MAX_ALIGNMENT = 64  # A tensor map's.

# We write `CUlaunchConfig` as bytes, so that one `pack_into` fills it and the parameters after it.
# Its fields: grid; block and shared bytes; stream; the address and the number of attributes.
_GEOMETRY = struct.Struct("=4I4x")
_ATTRIBUTE_LIST = struct.Struct("=QI4x")
_CONFIG_FORMAT = f"=3I{_GEOMETRY.size}sQ{_ATTRIBUTE_LIST.size}s"
# `CUlaunchAttribute`: an identifier and a 64-byte union, of which we use up to three words.
_ATTRIBUTE = struct.Struct("=I4x3I52x")
_CLUSTER_DIMENSION = 4
_PROGRAMMATIC_STREAM_SERIALIZATION = 6


class Frame:
    """A launch's configuration, attributes and parameters.

    `pack(memory, 0, *grid, geometry, stream, attribute_list, *values)` fills it for one launch.
    """

    def __init__(
        self,
        formats: Sequence[str],
        block: Triple,
        shared_bytes: int,
        cluster: Triple | None,
        uses_pdl: bool,
    ) -> None:
        layout, offsets = _lay_out(formats)
        self.pack = layout.pack_into
        storage = ctypes.create_string_buffer(layout.size + _MAX_ALIGNMENT)
        padding = -ctypes.addressof(storage) % _MAX_ALIGNMENT
        start = ctypes.addressof(storage) + padding
        self.memory = memoryview(storage).cast("B")[padding:]
        self.config = bindings().CUlaunchConfig(start)  # A view of that address, not a copy.

        self._pointers = (ctypes.c_void_p * len(offsets))(*(start + offset for offset in offsets))
        self.parameters = ctypes.addressof(self._pointers) if offsets else 0

        attributes = []
        if cluster is not None:
            attributes.append(_ATTRIBUTE.pack(_CLUSTER_DIMENSION, *cluster))
        if uses_pdl:
            attributes.append(_ATTRIBUTE.pack(_PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0))
        self._attributes = ctypes.create_string_buffer(b"".join(attributes))
        address = ctypes.addressof(self._attributes) if attributes else 0
        self.attribute_list = _ATTRIBUTE_LIST.pack(address, len(attributes))
        self.geometry = _GEOMETRY.pack(*block, shared_bytes)


def _lay_out(formats: Sequence[str]) -> tuple[struct.Struct, list[int]]:
    """Return the format of a configuration followed by aligned parameters, and their offsets."""
    text = _CONFIG_FORMAT
    end = struct.calcsize(text)
    offsets = []
    for code in formats:
        size = struct.calcsize(f"={code}")
        padding = -end % math.gcd(size, _MAX_ALIGNMENT)
        offsets.append(end + padding)
        text += f"{padding}x{code}"
        end += padding + size
    return struct.Struct(text), offsets
