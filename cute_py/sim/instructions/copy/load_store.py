"""Plain loads and stores."""

import functools
import operator

from cute_py.sim.machine.execution import Execution, model


@model("load")
def load(call: Execution, bytes: int) -> None:
    parts = (part.expand(access.read()) for part, access in call.accesses("address", bytes))
    call.set_bytes("value", functools.reduce(operator.or_, parts))


@model("store")
def store(call: Execution, bytes: int) -> None:
    for part, access in call.accesses("address", bytes):
        access.write(part.active(call.get_bytes("value"), bytes))
