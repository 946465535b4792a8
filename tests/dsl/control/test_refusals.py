"""What cannot keep Python's meaning is refused at the user's line."""

import contextlib
import itertools

import numpy as np
import pytest

import cute_py as cute
from tests.dsl.tracing import load, traced, zeros

REFUSED = []


def refused(message, line):
    """Mark a function whose trace fails with `message`, at the line that holds `line`."""
    return lambda function: REFUSED.append(
        pytest.param(function, message, line, id=function.__name__)
    )


@refused("`items` is changed", "items.append")
def append_under_a_branch(x):
    items = []
    if x > 0:
        items.append(1)
    return len(items)


@refused("is changed under", "items.pop")
def mutation_in_a_lazy_operand(x):
    items = [1, 2]
    return (x > 0 and items.pop()) + len(items)


@refused("is changed under", "items.pop")
def mutation_in_a_chained_comparison(x):
    items = [1, 2]
    return (0 < x < items.pop()) + len(items)


@refused("`items` is changed", "items.pop")
def mutation_in_an_elif_test(x):
    items = [1, 2]
    if x > 5:
        x = 0
    elif x > items.pop():
        x = 1
    return x + len(items)


@refused("`items` is changed", "items.append")
def mutation_after_a_return(x):
    def fill(items, y):
        if y > 0:
            return
        items.append(1)

    mine = []
    fill(mine, x)
    return len(mine)


@refused("`items` is changed", "items.append")
def mutation_after_a_break(x):
    items = []
    for i in range(3):
        if x == i:
            break
        items.append(i)
    return len(items)


@refused("`counter` is changed", "+= 1")
def attribute_in_a_loop(n):
    class Base:
        __slots__ = ("count",)

    class Counter(Base):
        __slots__ = ()

    counter = Counter()
    counter.count = 0
    for _ in range(n):
        counter.count += 1
    return counter.count


@refused("is changed under", "bump()")
def nonlocal_under_a_branch(x):
    count = 0

    def bump():
        nonlocal count
        count += 1

    if x > 0:
        bump()
    return count


@refused("`name` has no value here: .* branch at test_refusals.py:", "return name")
def set_in_one_branch(x):
    if x > 0:
        name = 1
    return name


@refused("`last` has no value here: .* only set inside", "return last")
def set_in_a_loop(n):
    for i in range(n):
        last = i
    return last


@refused("starts as int32 and becomes float32", "for _ in")
def carried_value_changes_type(n):
    total = 0
    for _ in range(n):
        total += 0.5
    return total


@refused("'a' on one path and 'b' on another|'b' on one path and 'a'", "return len")
def static_values_differ(x):
    text = "a"
    if x > 0:
        text = "b"
    return len(text)


@refused("cannot leave a `with`", "if x > 0")
def jump_out_of_with(x):
    with contextlib.nullcontext():
        if x > 0:
            return 1
    return 2


@refused("cannot have an `else`", "for i in")
def else_of_a_run_time_loop(n):
    for i in range(n):
        if i == 3:
            break
    else:
        n = 0
    return n


@refused("caught outside", "if x > 0")
def exception_leaves_a_branch(x):
    try:
        if x > 0:
            raise KeyError
    except KeyError:
        return 1
    return 2


@refused("caught outside", "for _ in")
def exception_leaves_a_loop(n):
    with contextlib.suppress(KeyError):
        for _ in range(n):
            raise KeyError
    return 2


@refused("Python needs it now", "if i < x")
def condition_in_a_comprehension(x):
    return len([i for i in range(3) if i < x])


@refused("Python needs it now", "[1, 2]")
def index_into_a_list(x):
    return [1, 2][x]


@refused("from 0 to 22", "round")
def rounding_to_hundreds(x):
    return round(x / 3, -2)


@refused("cannot be reversed", "reversed")
def reversed_range(n):
    for i in reversed(range(n)):
        n += i
    return n


@refused("only a `for` statement", "enumerate")
def wrapped_range(n):
    for i, j in enumerate(range(n)):
        n += i * j
    return n


@refused("unrolled more than 1024 times", "for i in")
def unroll_limit(x):
    total = cute.Var(0)
    for i in range(2000):
        total.value = x + i
    return total.value


@refused("changed in place while it has another name", "if x > 0")
def alias_after_a_branch(x):
    first = chosen = zeros(x)
    if x > 0:
        chosen = first + 1
    chosen += 1
    return first[0]


@refused("changed in place while it has another name", "if x > 0")
def two_names_for_one_new_tensor(x):
    if x > 0:
        a = b = zeros(x)
    else:
        a, b = zeros(x), zeros(x)
    a += 1
    return b[0]


@refused("changed in place while it has another name", "for _ in")
def alias_round_a_loop(n):
    a, b, seen = zeros(n), zeros(n), 0
    for _ in range(n):
        a += 1
        seen += b[0]
        a = b = a * 2
    return seen


@refused("changed in place while it has another name", "chosen =")
def alias_seen_by_the_next_iteration(n):
    a, b, seen = zeros(n), zeros(n), 0
    for i in range(n):
        chosen = a if i % 2 else b
        chosen += 1
        seen += chosen[0]
    return seen


@refused("`items` is changed", "items[0] =")
def mutation_deep_in_a_body(n):
    items = [0]
    for i in range(n):
        n += 1
        if i > 2:
            n += 2
            items[0] = 1
            n += 3
    return items[0]


@refused("`count` is changed", "bump()")
def nonlocal_after_a_continue(x):
    count = 0

    def bump():
        nonlocal count
        count += 1

    for i in range(3):
        if x == i:
            continue
        bump()
    return count


@refused("Python needs it now", "[5, 6]")
def refusal_under_a_broad_handler(x):
    try:
        return [5, 6][x]
    except Exception:
        return 7


@refused("`y` has no value", "return y")
def unset_name_under_a_handler(x):
    if x > 0:
        y = 1
    try:
        return y
    except NameError:
        return 7


@refused("`.value`", "cute.Var")
def truth_of_a_var(x):
    return 1 if cute.Var(x) else 0


@refused("Python needs it now", "range(n)")
def truth_of_a_range(n):
    return 1 if range(n) else 0


@refused("only a `for` statement", "in numbers")
def iterator_of_a_range(n):
    numbers = iter(range(n))
    for i in numbers:
        n += i
    return n


@refused("`NEW_GLOBAL` is changed", "NEW_GLOBAL = 1")
def global_made_under_a_branch(x):
    global NEW_GLOBAL
    if x > 0:
        NEW_GLOBAL = 1
    return NEW_GLOBAL


@refused("`items` is changed", "any(")
def mutation_in_a_generator(x):
    items = [1, 2, 3]
    return any(x == items.pop() for _ in range(3)) + len(items)


@refused("`numbers` is changed", "all(")
def iterator_left_by_a_quantifier(x):
    numbers = iter([1, 2, 3])
    return all(x > i for i in numbers) + next(numbers, 0)


@refused("`last` is changed", "any(")
def assignment_in_a_generator(x):
    return any((last := i) > x for i in range(3)) + last


@refused("Python needs it now", ":=")
def assignment_in_a_lazy_operand(x):
    y = 0
    return (x > 0 and (y := 3)) + y


@refused("Python needs it now", "case 1")
def match_on_a_value(x):
    match x:
        case 1:
            return 5
    return 0


@refused("never match", "match")
def match_on_a_bool(x):
    match (x > 0, 1):
        case (True, _):
            return 5
    return 0


@refused("never match", "match")
def match_on_a_type(x):
    match x:
        case int():
            return 5
    return 0


@refused("`is` compares", "is True")
def identity_of_a_bool(x):
    return (x > 0) is True


@refused("`is` compares", "is first")
def identity_of_a_carried_tensor(x):
    first = zeros(x)
    chosen = first if x > 0 else first + 1
    return chosen is first


@refused("Python needs it now", "sorted")
def sorting(x):
    return sorted([x, 3])[0]


@refused("Python needs it now", "key=")
def least_by_a_key(x):
    return min([1, 2], key=lambda i: abs(i - x))


@refused("only a `for` statement", "zip")
def zipped_range(n):
    for i, j in zip(range(3), cute.range(n), strict=False):
        n += i * j
    return n


@refused("only a `for` statement", "sum")
def sum_over_a_range(n):
    return sum(i for i in range(n))


@refused("`i` has no value here", "total += i")
def loop_variable_of_an_earlier_iteration(n):
    total = 0
    for j in range(n):
        for i in range(2 - j):  # noqa: B007
            pass
        total += i
    return total


@refused(r"raises ValueError\('negative'\) while tracing", "raise")
def raise_under_a_branch(x):
    if x < -100:
        raise ValueError("negative")
    return x


@refused("raises KeyError.* while tracing", "raise")
def raise_after_a_return(x):
    for i in range(20):
        if x < i:
            return i
    raise KeyError


@refused("caught outside", "def found")
def exception_leaves_a_helper_that_may_have_returned(x):
    def found(y):
        if y > 0:
            return 1
        raise KeyError

    try:
        return found(x)
    except KeyError:
        return 2


@refused("no `except` can catch it", "assert")
def assertion_that_would_be_caught(x):
    try:
        assert x > 0
    except AssertionError:
        return 1
    return 2


@pytest.mark.parametrize(("function", "message", "line"), REFUSED)
def test_is_refused_at_the_users_line(function, message, line):
    with pytest.raises(cute.TraceError, match=message) as caught:
        traced(cute.jit(function))
    assert caught.value.line.file == __file__
    assert line in caught.value.line.text


@pytest.mark.parametrize(
    "make_iterator",
    [
        lambda: iter([1, 2, 3]),
        lambda: (i for i in range(3)),
        lambda: map(abs, range(3)),
        itertools.count,
    ],
)
def test_an_iterator_cannot_advance_in_a_run_time_loop(make_iterator):
    @cute.jit
    def function(n):
        numbers, total = make_iterator(), 0
        next(numbers)
        for _ in range(n):
            total += next(numbers)
        return total

    with pytest.raises(cute.TraceError, match="`numbers` is changed"):
        traced(function)


def test_nesting_beyond_pythons_limit_is_refused(tmp_path):
    loops = [" " * depth + "for _ in range(1):" for depth in range(15)]
    function = load(tmp_path, [*loops, " " * 15 + "x += 1", "return x"])
    with pytest.raises(cute.TraceError, match=r"generated\.py.*nested blocks"):
        traced(cute.jit(function))


@pytest.mark.parametrize(
    "lines",
    [
        ["return " + " or ".join(f"x == {i}" for i in range(1000))],
        ["return " + " ".join(f"{i} if x == {i} else" for i in range(400)) + " 0"],
        ["def f(n): return 1 if n < 2 else n * f(n - 1)", "return f(x)"],
    ],
    ids=["or", "conditional", "recursion"],
)
def test_what_is_too_deep_for_python_is_refused(lines, tmp_path):
    with pytest.raises(cute.TraceError, match="nested"):
        traced(cute.jit(load(tmp_path, lines)))


def test_the_limit_of_nesting(tmp_path):
    def nested(depth):
        step = ["def f(n, depth):", " if depth and n > depth: n = f(n - 1, depth - 1)", " return n"]
        return load(tmp_path, [*step, f"return f(x, {depth})"])

    function = nested(97)
    assert traced(cute.jit(function), [5, 500]) == [function(5), function(500)]
    with pytest.raises(cute.TraceError, match="more than 100 deep"):
        traced(cute.jit(nested(105)))


def test_a_helper_of_a_lambda_is_not_taken_for_the_kernel():
    @cute.jit
    def fill(items, x):
        if x > 0:
            return
        items.append(1)

    with pytest.raises(cute.TraceError, match="`items` is changed"):
        cute.kernel(lambda x: fill([], x[0])).launch(np.zeros(1), grid=1, block=1)


def test_a_var_is_not_compared_as_an_object():
    @cute.kernel
    def kernel(out):
        out[0] = cute.Var(0) == 0

    with pytest.raises(cute.TraceError, match="not a number"):
        kernel.launch(np.zeros(1), grid=1, block=1)


def test_an_attribute_of_a_function_cannot_change_under_a_branch():
    def counter():
        pass

    @cute.kernel
    def kernel(out):
        if out[0] > 0:
            counter.calls = 1

    with pytest.raises(cute.TraceError, match="counter"):
        kernel.launch(np.zeros(1), grid=1, block=1)
