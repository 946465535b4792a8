"""Streams that are being captured, and the Python objects that their graphs keep alive."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterable

from cute_py.runtime.driver.api import bindings, call

# The driver calls a user object's destructor from a thread of its own, perhaps while Python exits
# or the GIL's holder waits for the driver. So the destructor is a C function that needs no GIL:
# the release of one of CPython's locks, for which a Python thread is waiting.
_POINTER = ctypes.c_void_p
_INT = ctypes.c_int
_new_lock = ctypes.CFUNCTYPE(_POINTER)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.CFUNCTYPE(_INT, _POINTER, _INT)(("PyThread_acquire_lock", ctypes.pythonapi))
_free_lock = ctypes.CFUNCTYPE(None, _POINTER)(("PyThread_free_lock", ctypes.pythonapi))
_RELEASE = ctypes.cast(ctypes.pythonapi.PyThread_release_lock, _POINTER).value


class Graphs:
    """One GPU's captured graphs that hold memory. Its methods need the GPU's context."""

    def __init__(self) -> None:
        self._kept: dict[int, dict[int, object]] = {}

    def keep(self, stream: int, owners: Iterable[object]) -> None:
        """Keep `owners` until the graph that `stream` records, and each instance of it, is gone."""
        if (capture := capture_of(stream)) is None:
            return
        number, graph = capture
        if number not in self._kept:
            lock = _lock_held_by(graph)
            self._kept[number] = {}
            name = "cute_py graph"
            threading.Thread(None, self._forget, name, (number, lock), daemon=True).start()
        self._kept[number].update({id(owner): owner for owner in owners})

    def _forget(self, number: int, lock: int) -> None:
        _acquire(lock, True)
        _free_lock(lock)
        self._kept.pop(number, None)


def _lock_held_by(graph: object) -> int:
    """Return a lock that the driver releases once `graph` can never run again."""
    cuda = bindings()
    lock = _new_lock()
    _acquire(lock, True)
    unordered = int(cuda.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
    user_object = call("cuUserObjectCreate", lock, _RELEASE, 1, unordered)
    move = int(cuda.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
    call("cuGraphRetainUserObject", graph, user_object, 1, move)
    return lock


def capture_of(stream: int) -> tuple[int, object] | None:
    """Return the number and the graph of the capture on `stream`, unless it has none or failed."""
    cuda = bindings()
    status, *found = cuda.cuStreamGetCaptureInfo(stream)
    if status or found[0] != cuda.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
        return None
    return int(found[1]), found[2]


def is_in_a_capture(stream: int) -> bool:
    """Whether `stream` is captured, or is the default one while a blocking stream is."""
    cuda = bindings()
    status, capture = cuda.cuStreamIsCapturing(stream)
    return status == cuda.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT if status else bool(capture)
