"""What is done with events: timing a stream, and acting once its work is done."""

from __future__ import annotations

import atexit
import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from cute_py.errors import LaunchError
from cute_py.runtime.driver.api import bindings, call
from cute_py.runtime.driver.captures import is_in_a_capture

if TYPE_CHECKING:
    from cute_py.runtime.driver.device import Gpu

Action = Callable[[], object]
Attempt = Callable[[], bool]
"""Returns False if another thread began a capture just before it, so that it must be repeated."""

_RETRY_SECONDS = 0.05


@contextlib.contextmanager
def temporary_event(*flags: str) -> Iterator[object]:
    """Give an event of the current context, with flags such as "DISABLE_TIMING"."""
    event = _new_event(*flags)
    try:
        yield event
    finally:
        bindings().cuEventDestroy(event)


def _new_event(*flags: str) -> object:
    values = [getattr(bindings().CUevent_flags, f"CU_EVENT_{flag}") for flag in flags]
    return call("cuEventCreate", sum(map(int, values)))


def time_on_gpu(gpu: Gpu, fn: Callable[[], object], repeats: int, stream: int = 0) -> float:
    """Return the seconds per call that `repeats` calls of `fn` take on `stream`.

    Call `fn` once beforehand, or its compilation is timed too.
    """
    if repeats < 1:
        raise LaunchError(f"timing needs at least one repeat, not {repeats}")
    with gpu.current(), temporary_event() as start, temporary_event() as end:
        call("cuEventRecord", start, stream)
        for _ in range(repeats):
            fn()
        call("cuEventRecord", end, stream)
        call("cuEventSynchronize", end, purpose="finish the timed work")
        return call("cuEventElapsedTime", start, end) / 1000 / repeats


class Waiter:
    """Puts off actions until a stream's earlier work is done, or its capture has ended.

    Finalizers use it, and they can interrupt anything. So it has simple queues and no executor.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._held: queue.SimpleQueue[tuple[int, Attempt]] = queue.SimpleQueue()

    def when_done(self, stream: int, action: Action) -> None:
        """Call `action`, in another thread, after what is now queued on `stream`."""
        self.outside_capture(stream, functools.partial(self._record, stream, action))

    def outside_capture(self, stream: int, attempt: Attempt) -> None:
        """Call `attempt` now, or if `stream` is being captured, once that has ended.

        What it queued would become part of the graph, while work from before may still run.
        """
        self._held.put((stream, attempt))
        self.retry()
        if not self._held.empty():
            self._tasks.put(lambda: None)  # This wakes the thread, which then goes on retrying.

    def retry(self) -> None:
        """Make the attempts whose streams are no longer captured."""
        if self._held.empty():
            return
        # The queue runs out early if another thread or a finalizer takes the rest.
        with self._gpu.beside_captures(), contextlib.suppress(queue.Empty):
            for _ in range(self._held.qsize()):
                stream, attempt = self._held.get_nowait()
                if is_in_a_capture(stream) or not attempt():
                    self._held.put((stream, attempt))

    def _record(self, stream: int, action: Action) -> bool:
        try:
            event = _new_event("BLOCKING_SYNC", "DISABLE_TIMING")
            call("cuEventRecord", event, stream)
        except LaunchError:  # A kernel has faulted, so none is running.
            action()
            return True
        if is_in_a_capture(stream):
            call("cuEventDestroy", event)
            return False
        self._tasks.put(functools.partial(self._await, event, action))
        return True

    def _await(self, event: object, action: Action) -> None:
        # This fails only once a kernel has faulted, which the next call reports to a caller.
        with contextlib.suppress(LaunchError), self._gpu.beside_captures():
            call("cuEventSynchronize", event)
            call("cuEventDestroy", event)
        action()

    @functools.cached_property
    def _tasks(self) -> queue.SimpleQueue[Action | None]:
        tasks: queue.SimpleQueue[Action | None] = queue.SimpleQueue()
        thread = threading.Thread(target=self._work, args=(tasks,), name="cute_py", daemon=True)
        thread.start()
        atexit.register(thread.join)  # Last: a thread must not be in the driver as Python exits.
        atexit.register(tasks.put, None)
        return tasks

    def _work(self, tasks: queue.SimpleQueue[Action | None]) -> None:
        while True:
            try:  # The driver does not tell of a capture's end, so held attempts are polled.
                task = tasks.get(timeout=None if self._held.empty() else _RETRY_SECONDS)
            except queue.Empty:
                task = self.retry
            if task is None:
                return
            with contextlib.suppress(LaunchError):
                task()
            del task  # It may own memory, which must not wait for the next task.
