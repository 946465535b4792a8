"""All that rewritten code calls."""
# ruff: noqa: F401 (the rewritten code uses these names)

from cute_py.dsl.control.branches import IfScope, MessageField, assertion
from cute_py.dsl.control.expressions import (
    builtin,
    choose,
    compare,
    comprehended,
    contains,
    differs,
    equals,
    identical,
    logical_and,
    logical_not,
    logical_or,
    truth,
    untraced_subject,
)
from cute_py.dsl.control.loops import LoopNames, for_loop, while_loop
from cute_py.dsl.control.phi import KernelEngine, Undefined, read
from cute_py.dsl.control.scopes import CleanupScope, FunctionScope, Jump
from cute_py.dsl.sync.mbarrier import Mbarriers
from cute_py.dsl.trace import in_kernel, kernel_trace
from cute_py.dsl.values import Value
from cute_py.dsl.variables import Var
from cute_py.ir import Const, Input
from cute_py.tensor import Tensor


def is_undefined(value: object) -> bool:
    return isinstance(value, Undefined)


def remember_names(**variables: object) -> None:
    """Note what the user calls things, for the emitted code and for reports."""
    if not in_kernel():
        return
    names = kernel_trace().kernel.names
    for name, value in variables.items():
        holder = value.engine if isinstance(value, Tensor) else value
        if isinstance(holder, Value) and not isinstance(holder.expr, Const | Input):
            names.setdefault(holder.expr, name)
        elif isinstance(holder, KernelEngine) and holder.storage is not None:
            names.setdefault(holder.storage, name)
        elif isinstance(holder, Var):
            names.setdefault(holder.registers, name)
        elif isinstance(holder, Mbarriers):
            names.setdefault(holder.buffer, name)
