"""State that changes while a function is traced, by its own doing or another thread's."""

import collections
import threading
import types

import pytest

from tests.state.programs import Program


def test_a_change_by_another_thread_during_the_trace_is_seen_next_time():
    box = types.SimpleNamespace(value=1)

    def read():
        value = box.value
        thread = threading.Thread(target=setattr, args=(box, "value", 2))
        thread.start()
        thread.join()
        return value

    program = Program(read)
    assert [program(), program(), program()] == [1, 2, 2]


def test_what_the_trace_itself_stores_causes_no_new_trace():
    box, counts, calls = types.SimpleNamespace(), collections.Counter(), 0

    def read():
        nonlocal calls
        calls += 1
        counts["traces"] += 1
        box.items = []
        box.items.append(len(box.items))
        box.items.append(len(box.items))
        return sum(box.items)

    program = Program(read)
    assert (program(), program(), calls, counts["traces"]) == (1, 1, 1, 1)


def test_a_value_that_the_trace_reads_and_then_changes_is_new_on_each_call():
    tickets = [3, 2, 1]
    program = Program(lambda: tickets.pop())
    assert [program(), program(), program()] == [1, 2, 3]


def by_attribute(state):
    state.step += 1
    return state.step


def by_entry(state):
    state.counts["steps"] += 1
    return state.counts["steps"]


def by_element(state):
    state.slots[0] += 1
    return state.slots[0]


def by_length(state):
    state.slots.append(0)
    return len(state.slots) - 2


def make_state():
    return types.SimpleNamespace(step=0, counts=collections.Counter(gain=2), slots=[0, 3])


@pytest.mark.parametrize("advance", [by_attribute, by_entry, by_element, by_length])
def test_a_counter_whose_value_the_trace_uses_counts_every_call(advance):
    state = make_state()
    program = Program(lambda: advance(state))
    assert [program(), program(), program()] == [1, 2, 3]


def test_a_counter_beside_what_is_read_counts_the_traces():
    state = make_state()

    def read():
        state.counts["steps"] += 1
        state.slots[0] += 1
        return state.counts["gain"] * state.slots[1]

    program = Program(read)
    assert (program(), program(), state.counts["steps"], state.slots[0]) == (6, 6, 1, 1)


def test_a_table_that_the_trace_fills_settles():
    squares, groups = {}, collections.defaultdict(list)
    program = Program(lambda: squares.setdefault(3, 9) + len(groups["new"]))
    assert [program(), program()] == [9, 9]
    squares[4], groups["other"], settled = 16, [1], len(program.traces)
    assert (program(), len(program.traces)) == (9, settled)
