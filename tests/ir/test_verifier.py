"""Values that are used out of their reach are refused at the line that uses them."""

import pytest

from cute_py.atoms import load_store
from cute_py.errors import SourceLine, TraceError
from cute_py.ir import (
    Address,
    Call,
    Declare,
    Exit,
    GlobalBuffer,
    Group,
    If,
    Label,
    Parameter,
    Read,
    Registers,
    Special,
    Symbol,
    Write,
    verify,
)
from cute_py.tensor import bool_, int32
from tests.ir.building import RECORD, call, for_range, kernel, number, op, record

FLAG = Parameter("flag", bool_)


def test_a_value_that_escapes_its_if_names_both_lines():
    x, value = Registers("x", int32), Symbol("value", int32)
    derived = op("add", value, Special("tid.x", int32))
    inside = [Group([Read(value, x, line=SourceLine("user.py", 3))]), record(derived)]
    body = [Declare(x), If(FLAG, inside, [])]
    verify(kernel(body, [FLAG]))
    escape = Call(RECORD, {"value": derived}, line=SourceLine("user.py", 7))
    with pytest.raises(TraceError, match=r"user.py:7: .*`value`.*user.py:3, outside the `if`"):
        verify(kernel([*body, escape], [FLAG]))


def test_an_index_ends_with_its_loop():
    loop = for_range(4, lambda k: [record(k)])
    with pytest.raises(TraceError, match="outside the loop"):
        verify(kernel([loop, record(loop.index)]))


STRANGER = Address(GlobalBuffer("a", int32), int32, number(0))


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        (record(Parameter("n", int32)), "`n`.*another kernel"),
        (record(Symbol("s", int32)), "`s`.*another kernel"),
        (call(load_store.store("global", int32, 1), address=STRANGER, value=1), "`a`.*another"),
        (Write(Registers("x", int32), number(1)), "`x` were not made in this kernel"),
        (Exit(Label("loop")), "not inside"),
    ],
)
def test_things_from_elsewhere_are_refused(statement, message):
    with pytest.raises(TraceError, match=message):
        verify(kernel([statement]))
