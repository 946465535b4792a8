"""Control flow on run-time values gives Python's answer."""

import contextlib
import dataclasses
from typing import NamedTuple

import numpy as np
import pytest

import cute_py as cute
from tests.devices import on_each_device, run
from tests.dsl.tracing import INPUTS, load, traced

AS_IN_PYTHON = []


def as_in_python(function):
    AS_IN_PYTHON.append(function)
    return function


@as_in_python
def break_and_continue(n):
    total = i = 0
    for i in range(n):
        if i == 2:
            continue
        if i == 5:
            break
        total += i
    return 100 * total + i


@as_in_python
def return_leaves_only_its_function(n):
    def root(limit):
        for i in range(limit):
            if i * i >= limit:
                return i
        return -1

    return 10 * root(n) + root(n + 7)


@as_in_python
def simultaneous_assignment(n):
    a, b = 0, 1
    for _ in range(n):
        a, b = b, a + b
    return 1000 * a + b


@as_in_python
def loop_reuses_a_name(n):
    i, count = 77, 0
    for i in range(n):  # noqa: B007
        count += 1
    return 100 * count + i


@as_in_python
def bounds_are_read_once(n):
    count = 0
    for i in range(n):
        n, i = n + 1, 100
        count += i
    return count + n


@as_in_python
def chained_comparison(x):
    return 0 < x < 4 != x + 1


@as_in_python
def lazy_operators_give_their_operands(x):
    return (x and 100 // x) + (x - 1 or 7) + (not x) + (9 % x if x else 5)


@as_in_python
def builtins(x):
    flags = any(x == i for i in (2, 5)) + 2 * all(x % i for i in (2, 3))
    return flags + 4 * min(x, 3, 5) + max([x, 0]) + int(x / 2) + float(x) + bool(x) + sum((x, 1))


@as_in_python
def constant_false_branch_is_not_traced(x):
    table = None
    if x > 0:
        x = 1
    else:
        x = 2
        if table is not None:
            x = table[0]
    return x


@as_in_python
def object_is_only_read(x):
    table = {"scale": [3, 4]}
    if x > 2:
        x *= table["scale"][1]
    return x


@as_in_python
def constants_stay_static(x):
    index = 0
    if x > 0:
        index, x = 1, x + 1
    else:
        index = 1
    return x * [5, 7][index]


@as_in_python
def branches_promote(x):
    if x > 3:
        x = 0.5
    return x


@as_in_python
def endless_loop(x):
    steps = 0
    while True:
        if x <= 1:
            break
        x = 3 * x + 1 if x % 2 else x // 2
        steps += 1
    return steps


@as_in_python
def assignment_expression(x):
    total = 0
    while (x := x - 2) > 0:
        if (rest := x % 3) == 1:
            total += 10
        total += rest
    return total + x


@as_in_python
def jumps_in_an_unrolled_loop(x):
    total = 0
    for index, weight in enumerate([3, 5, 7, 9]):
        if x % 3 == index:
            continue
        if x < weight:
            break
        total += weight
    return 10 * total + index


@as_in_python
def else_of_a_static_loop(x):
    for i in range(3):
        if i == 7:
            break
    else:
        x += 1
    return x


@as_in_python
def closure_follows_its_variable(n):
    total = 1

    def doubled():
        return 2 * total

    for i in range(n):
        if i % 2:
            total = doubled() + i
    return doubled()


@as_in_python
def own_objects_change_after_a_return(x):
    parts = [1]
    if x < 0:
        return 0
    parts.append(x)
    return sum(parts)


@as_in_python
def names_like_those_of_templates(x):
    BODY = TEST = OTHERWISE = 1
    for _ in range(x):
        if x > 4:
            BODY, TEST, OTHERWISE = BODY + 1, BODY, TEST
    return BODY + TEST + OTHERWISE


@as_in_python
def with_and_try(x):
    events = []

    @contextlib.contextmanager
    def noted():
        yield 5
        events.append("exit")

    def inner(y):
        with noted() as step:
            try:
                if y > 3:
                    y += step
                return y
            except BaseException:
                return -1
            finally:
                events.append("finally")

    return inner(x) + 100 * (events == ["finally", "exit"])


@as_in_python
def exception_caught_within_a_branch(x):
    if x > 2:
        try:
            x += {}["missing"]
        except KeyError:
            x += 50
    return x


@as_in_python
def static_recursion(x):
    def halve(y, depth):
        if depth == 0 or y % 2:
            return y
        return halve(y // 2, depth - 1)

    return halve(x, 3)


class Point(NamedTuple):
    x: int
    y: int


@dataclasses.dataclass(frozen=True)
class Walker:
    place: Point
    name: str


@as_in_python
def carried_structures(n):
    walker, pair = Walker(Point(0, 1), "static"), (1, (2, 0.5))
    for i in range(n):
        x, y = walker.place
        walker = dataclasses.replace(walker, place=Point(y, x + i))
        if i % 2:
            pair = (pair[1][0], (pair[0] + 1, pair[1][1] + 1))
    return walker.place.x + len(walker.name) + 100 * pair[0] + pair[1][1]


@as_in_python
def membership(x):
    listed = (x in (1, 5)) + 2 * (x not in [0, 2]) + 4 * (x in {3: "a"}) + 8 * (4 in (x, x + 1))
    ranged = (x in range(1, 9, 3)) + 2 * (x in range(7, -3, -2)) + 4 * (2 in range(x))
    return listed + 16 * ranged + 128 * (0 < x in (-1, 4)) + 256 * (x in (None, "a", 7))


@as_in_python
def identity_of_other_things(x):
    missing = None
    return x + (x is None) + 2 * (missing is not x) + 4 * (missing is None)


@as_in_python
def conditions_of_mixed_kinds(x):
    name, nothing = "text", []
    if x > 2 and name:
        x += 10
    while x < 0 or nothing:
        x += 2
    return x


@as_in_python
def match_on_python_values(x):
    match ("scale", x):
        case ("shift", y):
            return y + 1
        case ("scale", y):
            if y > 3:
                return 2 * y
    return 0


@as_in_python
def long_quantifiers(x):
    return any(x == 3 * i for i in range(300)) + 2 * all(x != 2 * i for i in range(300))


@as_in_python
def quantifiers_are_lazy(x):
    return all(12 // y for y in (x + 50, 1) if True) + 2 * any(y == 0 or 9 // y > 2 for y in [x])


@as_in_python
def loop_variable_is_read_only_if_set(n):
    for i in range(n):
        if i == 5:
            break
    for i in range(n, 1):  # noqa: B007
        pass
    i += 1
    for j in range(n):  # noqa: B007
        pass
    return 100 * i + (j if n > 0 else -1)


@as_in_python
def a_handler_sees_what_came_before_the_exception(x):
    y = z = 0
    with contextlib.suppress(KeyError):
        if x > 0:
            y = 1
        y = {}["missing"]
    try:
        if x > 1:
            z = 10
        z = {}["missing"]
    except KeyError:
        return y + z


@as_in_python
def a_change_that_is_undone(x):
    stack = [1]
    if x > 0:
        stack.append(x)
        x = sum(stack)
        stack.pop()
    return x


@on_each_device
@pytest.mark.parametrize("function", AS_IN_PYTHON)
def test_gives_pythons_answer(device, function):
    assert traced(cute.jit(function), device=device) == [function(x) for x in INPUTS]


@on_each_device
def test_lazy_operands_do_not_load(device):
    @cute.kernel
    def kernel(a, out):
        i, n = cute.thread_idx().x, cute.size(a)
        out[i] = (i < n and a[i] > 0) + (a[i] if i < n else 0) + 100 * (i >= n or a[i] < 0)

    out = np.zeros(4, np.int32)
    run(device, kernel.launch, np.array([5, -7], np.int32), out, grid=1, block=4)
    assert out.tolist() == [6, 93, 100, 100]


@on_each_device
@pytest.mark.parametrize("count", [15, 31, 400])
def test_a_long_elif_chain(device, count, tmp_path):
    arms = [
        f"elif x == {i}: y = {i * i}" if i % 7 else f"elif x == {i}: return 7" for i in range(count)
    ]
    function = load(tmp_path, ["if x < 0: y = -1", *arms, "else: y = -2", "return y"])
    inputs = [-5, 0, 1, 14, 15, 16, 30, 31, 399, 400]
    assert traced(cute.jit(function), inputs, device) == [function(x) for x in inputs]


@on_each_device
def test_a_host_function_that_branches_on_sizes_is_traced_again(device):
    @cute.kernel
    def add(out, amount):
        out[0] += amount

    @cute.jit
    def function(out):
        size = cute.size(out)
        if size > 4 and size != 7:
            add.launch(out, 100, grid=1, block=1)
        for _ in range(size // 3):
            add.launch(out, 10, grid=1, block=1)
        while size > 5:
            add.launch(out, 1, grid=1, block=1)
            size -= 1

    for size, expected in [(2, 0), (5, 110), (7, 22), (3, 10), (9, 134), (2, 0)]:
        out = np.zeros(size, np.int32)
        run(device, function, out)
        assert out[0] == expected
