"""A read that no guard can watch is refused, and its harmless relatives are not."""

import contextvars
import datetime
import functools
import io
import itertools
import logging
import os
import pathlib
import queue
import random
import re
import secrets
import statistics
import sys
import threading
import time
import warnings
from fractions import Fraction

import numpy as np
import pytest

import cute_py as cute
from tests.state.programs import (
    Program,
    assert_follows,
    assert_ignores,
    in_another_thread,
    without_source,
)

GENERATOR, COUNTER, STREAM = np.random.default_rng(0), itertools.count(), io.StringIO("1\n2\n")
PENDING, INBOX = (x for x in range(9)), queue.SimpleQueue()

REFUSED = [
    ("random numbers", lambda: random.random()),
    ("random numbers", lambda: random.randint(1, 6)),
    ("random numbers", lambda: random.Random().random()),
    ("random numbers", lambda: np.random.rand()),
    ("random numbers", lambda: np.random.default_rng().random()),
    ("random numbers", lambda: GENERATOR.normal()),
    ("random numbers", lambda: secrets.randbits(4)),
    ("random numbers", lambda: os.urandom(1)[0]),
    ("all context variables", lambda: len(contextvars.copy_context())),
    ("a clock", lambda: time.time()),
    ("a clock", lambda: time.perf_counter_ns()),
    ("a clock", lambda: datetime.datetime.now().second),
    ("a clock", lambda: np.datetime64("now").astype(int)),
    ("an iterator", lambda: next(COUNTER)),
    ("an iterator", lambda: sum(x for x in PENDING)),
    ("an iterator", lambda: PENDING.send(None)),
    ("a file", lambda: len(open(__file__).read())),  # noqa: SIM115
    ("a file", lambda: len(pathlib.Path(__file__).read_text())),
    ("a file", lambda: np.loadtxt(__file__)),
    ("a file", lambda: int(STREAM.readline())),
    ("an object whose state is hidden", lambda: INBOX.qsize()),
]


@pytest.mark.parametrize(("what", "read"), REFUSED)
def test_is_refused_at_its_line(what, read):
    with pytest.raises(cute.TraceError, match=f"(?s)reads {what}.*as an argument") as caught:
        Program(read)()
    assert caught.value.line == (__file__, read.__code__.co_firstlineno)


@pytest.mark.parametrize(
    "source", ["random.random()", "random.Random().random()", "time.time()", "next(numbers)"]
)
def test_is_refused_without_source(source):
    prompt = without_source(f"import random, time\nread = lambda: {source}", numbers=iter([1]))
    with pytest.raises(cute.TraceError, match="cannot be watched"):
        Program(prompt["read"])()


def sample_of_statistics():
    return statistics.NormalDist().samples(1)[0]


def sample_of_scipy():
    return sparse.random(1, 1, density=1.0).sum()


def sample_of_a_held_generator():
    return DISTRIBUTION.rvs()


@pytest.fixture(scope="module")
def scipy():
    global sparse, DISTRIBUTION
    sparse = pytest.importorskip("scipy.sparse")
    DISTRIBUTION = pytest.importorskip("scipy.stats").norm()
    DISTRIBUTION.random_state = np.random.default_rng(0)


@pytest.mark.parametrize(
    "read", [sample_of_statistics, sample_of_scipy, sample_of_a_held_generator]
)
def test_a_draw_inside_a_library_is_refused_at_the_users_line(monkeypatch, scipy, read):
    monkeypatch.setattr(sys, "_current_frames", lambda: {0: None})  # hides pytest's own threads
    with pytest.raises(cute.TraceError, match="reads random numbers") as caught:
        Program(read)()
    assert caught.value.line == (__file__, read.__code__.co_firstlineno + 1)


def test_a_draw_that_may_be_another_threads_is_made_on_each_call():
    program = Program(sample_of_statistics)
    random.seed(5)
    expected = [sample_of_statistics() for _ in range(3)]
    random.seed(5)
    with in_another_thread(lambda: time.sleep(0.001)):
        assert [program() for _ in range(3)] == expected


def test_another_thread_may_draw_meanwhile(scipy):
    def read():
        time.sleep(0.02)
        return np.sum([1, 2])

    with in_another_thread(lambda: (random.random(), np.random.rand())):
        assert_ignores(read)
        assert Program(lambda: sparse.eye(300).tocsr().sum())() == 300


def test_a_library_may_use_a_generator_that_the_trace_has_seeded():
    def read():
        random.seed(1)
        return sample_of_statistics()

    assert_ignores(read)


def test_a_cached_draw_is_allowed():
    read = functools.cache(sample_of_statistics)
    program = Program(lambda: read())
    assert program() == program() == program() == read()
    assert len(program.traces) <= 2


def seeded_globally():
    np.random.seed(3)
    random.seed(3)
    return np.random.randint(100) + random.randrange(100)


PATTERN, LOCK, PATH = re.compile("[0-9]+"), threading.Lock(), pathlib.PurePath("a/b12")


def with_harmless_objects():
    with LOCK:
        return int(PATTERN.search(PATH.name)[0]) + float(Fraction(1, 2)) + len(str(PATH))


@pytest.mark.parametrize(
    "read",
    [
        lambda: random.Random(1).randrange(100),
        lambda: np.random.default_rng(1).integers(100),
        lambda: sum(x * x for x in iter([1, 2, 3])),
        seeded_globally,
        with_harmless_objects,
    ],
)
def test_what_is_the_same_on_each_call_is_allowed(read):
    assert_ignores(read)


def test_output_is_allowed(tmp_path):
    log, buffer = logging.getLogger(__name__), io.StringIO()

    def read():
        log.warning("tracing %s", log.name)
        print("tracing", file=buffer)
        buffer.write("more")
        with warnings.catch_warnings(action="ignore"):
            warnings.warn("tracing", stacklevel=1)
        with open(tmp_path / "notes", "a") as notes:
            notes.write("traced")
        return 1

    assert_ignores(read)


def test_a_file_may_be_looked_for_and_read_through_a_cache(tmp_path):
    path = tmp_path / "rows"
    rows = functools.cache(lambda: int(path.read_text()))
    assert_follows(lambda: rows() if path.exists() else 0, lambda: path.write_text("5"))
