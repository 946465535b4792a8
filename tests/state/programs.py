"""Running a function of Python state in a kernel, and counting how often that is traced."""

import contextlib
import threading

import numpy as np

import cute_py as cute


class Program:
    """A kernel that stores `read()`."""

    def __init__(self, read):
        traces = self.traces = []

        @cute.kernel
        def kernel(out):
            traces.append(None)
            out[0] = read()

        self._kernel = kernel

    def __call__(self):
        self._kernel.launch(out := np.zeros(1), grid=1, block=1)
        return out[0]


def assert_follows(read, *changes):
    """Check that a kernel gets what Python does after each change, with one trace for each."""
    program, seen = Program(read), []
    for change in (lambda: None, *changes):
        change()
        assert program() == program() == read()
        assert seen[-1:] != [read()], "this change makes no difference"
        seen.append(read())
        assert len(program.traces) == len(seen)


def assert_ignores(read, *changes):
    """Check that none of the changes makes a kernel be traced again."""
    program = Program(read)
    for change in (lambda: None, *changes):
        change()
        assert program() == read()
    assert len(program.traces) == 1


def without_source(text, **variables):
    """Return the variables of a module that was typed at a prompt."""
    variables["__name__"] = "prompt"
    exec(text, variables)
    return variables


@contextlib.contextmanager
def in_another_thread(step):
    """Repeat `step` in another thread for as long as the block runs."""
    done = threading.Event()

    def repeat():
        while not done.is_set():
            step()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
