"""All that rewritten code calls."""

from __future__ import annotations

from typing import Any

from cute_py.dsl.control.assertions import Field, holds
from cute_py.dsl.control.branches import Branch
from cute_py.dsl.control.comparisons import contains, differs, equals, identical, untraced_subject
from cute_py.dsl.control.expressions import (
    builtin,
    choose,
    compare,
    logical_and,
    logical_not,
    logical_or,
    remember_names,
    truth,
)
from cute_py.dsl.control.loop_variables import read
from cute_py.dsl.control.loops import comprehended, for_loop, while_loop
from cute_py.dsl.control.merge_points import Unset
from cute_py.dsl.control.scopes import Cleanup, FunctionScope, Jump

__all__ = [
    "Branch",
    "Cleanup",
    "Field",
    "FunctionScope",
    "Jump",
    "builtin",
    "choose",
    "compare",
    "comprehended",
    "contains",
    "differs",
    "equals",
    "for_loop",
    "holds",
    "identical",
    "is_unset",
    "logical_and",
    "logical_not",
    "logical_or",
    "read",
    "remember_names",
    "truth",
    "untraced_subject",
    "while_loop",
]


def is_unset(value: Any) -> bool:
    """Return whether a name that was just bound to `value` is to be unbound."""
    return isinstance(value, Unset)
