"""Of a container, a call depends on the entries that its trace has read."""

import array
import collections
import configparser
import contextvars
import enum
import operator
import os
import threading
import types
from operator import setitem

import numpy as np
import pytest

import cute_py as cute
from tests.state.programs import assert_follows, assert_ignores


class Table(collections.abc.Mapping):
    def __init__(self, entries):
        self.entries = entries

    def __getitem__(self, key):
        return self.entries[key]

    def __iter__(self):
        return iter(self.entries)

    def __len__(self):
        return len(self.entries)


def around(entries):
    (wrapper := collections.UserDict()).data = entries
    return wrapper


@pytest.mark.parametrize(
    "wrap", [lambda x: x, types.MappingProxyType, collections.ChainMap, Table, around]
)
def test_mappings(wrap):
    entries = {}
    table = wrap(entries)
    for read in (
        lambda: table.get("b", 0),
        lambda: "b" in table,
        lambda: len(table),
        lambda: sum(map(ord, table)),
        lambda: sum(v for _, v in table.items()),
        lambda: (lambda **given: len(given))(**table),
    ):
        entries.clear()
        entries["a"] = 1
        assert_follows(read, lambda: entries.update(b=2))
    assert_follows(lambda: table["a"], lambda: entries.update(a=1.5))
    assert_ignores(lambda: table["a"] + table.get("c", 1), lambda: entries.update(b=3, d=4))


@pytest.mark.parametrize(
    "read",
    [
        lambda: int(os.environ.get("CUTE_TEST_STAGES", "0")),
        lambda: int(os.getenv("CUTE_TEST_STAGES") or 0),
        lambda: os.path.expandvars("$CUTE_TEST_STAGES") == "3",
        lambda: "CUTE_TEST_STAGES" in os.environ and int(os.environ["CUTE_TEST_STAGES"]),
    ],
)
def test_the_environment(monkeypatch, read):
    assert_follows(read, lambda: monkeypatch.setenv("CUTE_TEST_STAGES", "3"))
    assert_ignores(read, lambda: monkeypatch.setenv("CUTE_TEST_OTHER", "1"))


def by_unpacking(rows):
    _, (first, *_) = rows
    return first


def by_loop(rows):
    total = 0
    for index, (first, _) in enumerate(rows):
        total += index * first
    return total


@pytest.mark.parametrize(
    "read",
    [
        lambda rows: rows[-1][0],
        lambda rows: rows[1:][0][0],
        lambda rows: max(*rows[1]),
        lambda rows: 9 in rows[1],
        lambda rows: rows == [[1, 2], [3, 4]],
        lambda rows: np.array(rows).sum(),
        lambda rows: (rows + rows)[3][0],
        lambda rows: [{"rows": rows}][0]["rows"].copy().pop()[0],
        lambda rows: operator.itemgetter(1)(rows)[0],
        lambda rows: cute.size(cute.Layout(rows[1])),
        by_unpacking,
        by_loop,
    ],
)
def test_nested_lists(read):
    rows = [[1, 2], [3, 4]]
    assert_follows(lambda: read(rows), lambda: setitem(rows[1], 0, 9))


def test_other_containers():
    queue, seen, packed = collections.deque([1]), set(), array.array("i", [1])
    counts = collections.defaultdict(int, a=1)
    assert_follows(
        lambda: queue[0] + (10 if seen else 0) + 100 * (3 in seen) + sum(packed) + counts["a"],
        lambda: queue.appendleft(2),
        lambda: seen.add(1),
        lambda: seen.add(3),
        lambda: packed.append(5),
        lambda: counts.clear() or counts.update(a=7),
    )


def test_objects_of_the_standard_library():
    parser, local = configparser.ConfigParser(), threading.local()
    variable, event = contextvars.ContextVar("variable", default=0), threading.Event()
    mode = [enum.Enum("Mode", "SLOW FAST").SLOW]
    parser["tile"], local.depth = {"rows": "1"}, 0
    assert_follows(
        lambda: (
            parser.getint("tile", "rows")
            + local.depth
            + variable.get()
            + event.is_set()
            + mode[0].value
        ),
        lambda: parser.set("tile", "rows", "2"),
        lambda: setattr(local, "depth", 1),
        lambda: variable.set(1),
        event.set,
        lambda: setitem(mode, 0, type(mode[0]).FAST),
    )


def test_a_slice_whose_bound_is_an_array():
    sizes = [1, 2, 4]
    count = np.array(2)
    assert_follows(lambda: sum(sizes[:count]), lambda: count.fill(3), lambda: setitem(sizes, 0, 8))
