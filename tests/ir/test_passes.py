"""Each pass, seen in the listing of a small kernel."""

from dataclasses import replace

from cute_py.atoms import Effects, warp, wgmma
from cute_py.ir import (
    Address,
    Block,
    Check,
    Declare,
    Exit,
    Facts,
    GlobalBuffer,
    Group,
    If,
    Label,
    Loop,
    Parameter,
    Read,
    Registers,
    Symbol,
    Write,
    format_kernel,
)
from cute_py.ir.passes import lower, wait_for_previous
from cute_py.tensor import bool_, float32, int32
from tests.ir.building import (
    RECORD,
    call,
    for_each,
    for_range,
    fragment,
    kernel,
    listing,
    number,
    op,
    record,
)

N, FLAG = Parameter("n", int32, Facts(0)), Parameter("flag", bool_)
INPUTS = [N, FLAG]


def test_groups_dissolve_and_checks_are_optional():
    body = [Group([Check(FLAG, "no"), Group([record(1)])])]
    assert listing(body, INPUTS) == ["record(value=1)"]
    assert listing(body, INPUTS, checks=True) == ["check flag, 'no'", "record(value=1)"]


def test_the_recorded_kernel_is_unchanged():
    twice, join = op("mul", N, 2), Label("join")
    recorded = kernel([Block(join, [If(FLAG, [], [record(twice), record(twice), Exit(join)])])])
    before = format_kernel(recorded)
    assert format_kernel(lower(recorded, checks=False)) != before
    assert format_kernel(recorded) == before


def test_exits_that_fall_through_vanish_with_their_block():
    join = Label("join")
    body = [Block(join, [If(FLAG, [Exit(join), record(0)], [record(1), Exit(join)]), record(2)])]
    assert listing(body, INPUTS) == ["if invert(flag):", "  record(value=1)"]


def test_an_exit_that_skips_something_stays():
    join = Label("join")
    body = [Block(join, [If(FLAG, [Exit(join)], []), record(1)])]
    assert listing(body, INPUTS) == [
        "block join:",
        "  if flag:",
        "    exit join",
        "  record(value=1)",
    ]


def test_a_variable_that_only_feeds_itself_is_dead():
    total, old, elected = Registers("total", int32), Symbol("old", int32), Symbol("e", bool_)
    step = [Read(old, total), If(op("lt", old, 9), [Write(total, op("add", old, 1))], [])]
    body = [Declare(total), for_range(N, lambda k: step), call(warp.ELECT, elected=elected)]
    assert listing(body, INPUTS) == []
    assert listing([Loop(Label("spin"), [])]) == ["loop spin:"]


def test_a_declaration_moves_out_only_as_far_as_it_must():
    x, value = Registers("x", int32), Symbol("value", int32)
    inner = [record(0), If(FLAG, [Declare(x), Write(x, number(1))], []), Read(value, x)]
    assert listing([for_range(N, lambda k: [*inner, record(value)])], INPUTS)[1:4] == [
        "  record(value=0)",
        "  var x: int32",
        "  if flag:",
    ]


def test_shared_and_named_values_are_computed_once_in_the_innermost_body():
    twice, row = op("mul", N, 2), op("add", N, 1)
    arm = [record(0), for_range(N, lambda k: [record(twice)]), record(twice), record(row)]
    assert listing([If(FLAG, arm, [])], INPUTS, names={row: "row"}) == [
        "if flag:",
        "  record(value=0)",
        "  t: int32 = n * 2",
        "  for k in range(0, n, 1) as loop:",
        "    record(value=t)",
        "  record(value=t)",
        "  row: int32 = n + 1",
        "  record(value=row)",
    ]


def test_invariants_leave_an_unrolled_loop():
    body = [for_each(4, lambda i: [record(op("add", op("mul", N, 4), i))])]
    assert listing(body, INPUTS) == [
        "t: int32 = n * 4",
        "for each i in range(4):",
        "  record(value=t + i)",
    ]


def test_a_division_made_before_a_loop_stays_before_it():
    quotient = op("floordiv", 1000, N)
    body = [for_range(N, lambda k: [record(op("add", quotient, k))])]
    assert "//" in listing(body, INPUTS)[0]


def test_a_division_leaves_a_loop_only_if_it_cannot_be_by_zero():
    def first_line(divisor):
        body = [for_range(N, lambda k: [record(op("add", op("floordiv", 999, divisor), k))])]
        return listing(body, INPUTS)[0]

    assert "//" in first_line(op("max", N, 1))
    assert "//" not in first_line(op("max", N, 0))


def read(memory, family="record", **effects):
    effects = Effects(reads={"value": "global"}, **effects)
    return call(replace(RECORD, family=family, effects=effects), value=Address(memory, int32, N))


def test_an_overlapping_kernel_waits_just_before_it_needs_global_memory():
    memory = GlobalBuffer("x", int32)
    touch = If(FLAG, [record(2), read(memory)], [])
    lines = listing(wait_for_previous([Group([record(1), touch]), record(3)]), [*INPUTS, memory])
    assert lines[:3] == ["record(value=1)", "follow_previous()", "if flag:"]
    assert lines.count("follow_previous()") == 1


def test_an_overlapping_kernel_waits_before_any_thread_returns():
    end, memory = Label("returned"), GlobalBuffer("x", int32)
    body = [Block(end, [If(FLAG, [Exit(end)], []), read(memory)])]
    lines = [line.strip() for line in listing(wait_for_previous(body), [*INPUTS, memory])]
    assert lines.index("follow_previous()") + 1 == lines.index("if flag:")


def test_a_producer_waits_in_its_own_branch_and_every_other_path_waits_too():
    memory = GlobalBuffer("x", int32)
    load = read(memory, "bulk_load", completion="mbarrier")
    producer = If(op("lt", N, 1), [record(1), load], [])
    body = [If(FLAG, [producer], [record(2)]), record(3)]
    lines = [line.strip() for line in listing(wait_for_previous(body), [*INPUTS, memory])]
    assert [line.partition("(")[0] for line in lines] == [
        *("if flag:", "if n < 1:", "record", "follow_previous", "bulk_load"),
        *("else:", "follow_previous"),
        *("else:", "record", "follow_previous"),
        "record",
    ]


def test_a_very_deep_expression_is_cut_into_short_lines():
    value = N
    for step in range(3000):
        value = op("xor", op("mul", value, 3), step + 1)
    assert max(map(len, listing([record(value)], INPUTS))) < 100


def test_pins_follow_registers_round_a_loop_until_they_are_drained():
    acc = Registers("acc", float32, 4)
    multiply = wgmma.multiply(wgmma.warpgroup_mma("bf16", 8), False, False)
    step = [call(wgmma.wait(1)), call(wgmma.FENCE), call(multiply, d=fragment(acc))]
    body = [Declare(acc), for_range(N, lambda k: step), call(wgmma.wait(0)), call(wgmma.wait(0))]
    assert listing(body, INPUTS)[2:] == [
        "  wgmma_wait_1()",
        "  fence_operands acc",
        "  fence_operands acc",
        "  wgmma_fence()",
        "  wgmma_m64n8k16_bf16(d=acc[0 +:4])",
        "wgmma_wait_0()",
        "fence_operands acc",
        "wgmma_wait_0()",
    ]
