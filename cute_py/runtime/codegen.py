"""Host expressions as the text of a Python function, so that a launch does no layout algebra."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cute_py.errors import LaunchError, SourceLine
from cute_py.ir import Const, Expr, Op, Parameter, function_of, subexpressions
from cute_py.tensor import float32, float64, int32, int64, uint64

MISS = object()
"""What generated code returns, having done nothing, for a call that it was not made for."""
CURRENT_STREAM = Parameter("stream", uint64)
"""The stream that a plan's runner is given."""

# Signed integers are exact on the host. One that does not fit is refused when it is passed.
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "mod": "%", "pow": "**"}
_SIGNS |= {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_SIGNS |= {"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_EXACT = {name: f"{{}} {sign} {{}}" for name, sign in _SIGNS.items()}
_EXACT |= {"neg": "-{}", "invert": "~{}", "abs": "abs({})", "assume": "{}"}
_EXACT |= {"min": "{0} if {0} < {1} else {1}", "max": "{0} if {0} > {1} else {1}"}
_DOUBLE = {
    **{name: _EXACT[name] for name in ("add", "sub", "mul", "neg", "abs", "lt", "le", "eq", "ne")},
    # Where Python's operator would raise or give a complex number, the GPU's semantics apply.
    "truediv": "{0} / {1} if {1} else {device}",
    "pow": "{0} ** {1} if 1e-9 < {0} < 1e9 and abs({1}) < 32 else {device}",
}
_LOGICAL = {"and": "{} and {}", "or": "{} or {}", "invert": "not {}"}


class Writer:
    """The body of a function, in which each expression is computed once."""

    def __init__(self, **inputs: Sequence[Expr]) -> None:
        """Each keyword is a parameter of the function, which holds the values of these inputs."""
        self.lines: list[str] = []
        self._names: dict[Expr, str] = {CURRENT_STREAM: "stream"}
        self._namespace: dict[str, Any] = {"MISS": MISS}
        for parameter, exprs in inputs.items():
            self.lines.append(f"[{', '.join(map(self._new_name, exprs))}] = {parameter}")
        self._seen = set(self._names)

    def function(self, *parameters: str) -> Callable[..., Any]:
        """Return the function that has been written."""
        source = "\n    ".join([f"def generated({', '.join(parameters)}):", *self.lines])
        exec(compile(source, "<cute_py call>", "exec"), self._namespace)
        # Left in its own globals, it would be a cycle that keeps the constants alive.
        generated: Callable[..., Any] = self._namespace.pop("generated")
        return generated

    def constant(self, value: object) -> str:
        """Return a name for a Python object."""
        name = f"c{len(self._namespace)}"
        self._namespace[name] = value
        return name

    def name(self, root: Expr) -> str:
        """Return the name of an expression, which is computed here unless it has been already."""
        for expr in subexpressions(root, self._seen):
            if isinstance(expr, Const):
                literal = not expr.dtype.is_float
                self._names[expr] = f"({expr.value})" if literal else self.constant(expr.value)
            elif isinstance(expr, Op):
                code = self._code(expr, [self._names[arg] for arg in expr.args])
                if code.isidentifier():
                    self._names[expr] = code
                else:
                    self.lines.append(f"{self._new_name(expr)} = {code}")
            else:
                raise LaunchError("a traced value of another function or call is used here")
        return self._names[root]

    def listed(self, exprs: Iterable[Expr]) -> str:
        """Return the names of expressions, each followed by a comma."""
        return "".join([f"{self.name(expr)}, " for expr in exprs])

    def _new_name(self, expr: Expr) -> str:
        return self._names.setdefault(expr, f"v{len(self._names)}")

    def _code(self, op: Op, args: list[str]) -> str:
        if op.dtype.kind == "bool" and op.name in _LOGICAL:
            return _LOGICAL[op.name].format(*args)
        if op.name == "select":
            return "{1} if {0} else {2}".format(*args)
        signed = all(map(_is_exact, op.args))
        if signed and op.name == "cast" and op.dtype in (int64, float64):
            return args[0] if op.dtype is int64 else f"float({args[0]})"
        if signed and op.name in _EXACT:
            return _EXACT[op.name].format(*args)
        device = f"{self.constant(_as_on_the_device(op))}({', '.join(args)})"
        if op.name == "cast" and signed and op.dtype.is_integer:
            return f"{args[0]} if {op.dtype.min} <= {args[0]} <= {op.dtype.max} else {device}"
        if op.name == "cast" and (op.args[0].dtype, op.dtype) == (float64, float32):
            return f"{self.constant(ctypes.c_float)}({args[0]}).value"
        is_double = op.args[0].dtype is float64 and op.name in _DOUBLE
        return _DOUBLE[op.name].format(*args, device=device) if is_double else device


def _is_exact(expr: Expr) -> bool:
    return expr.dtype in (int32, int64)


def _as_on_the_device(op: Op) -> Callable[..., object]:
    function = function_of(op.name, op.dtype)
    # An exact int32 may have outgrown its type.
    types = [int64 if op.name == "cast" and _is_exact(arg) else arg.dtype for arg in op.args]

    def compute(*values: float) -> object:
        with np.errstate(all="ignore"):
            args = (np.asarray(x).astype(t.numpy) for x, t in zip(values, types, strict=True))
            return function(*args).item()

    return compute


# Each condition of a trace can `write` its test into the code of a call.


class ValueGuard(NamedTuple):
    """The trace only holds for calls in which `expr` has `value`."""

    expr: Expr
    value: object

    def write(self, code: Writer) -> None:
        found = code.name(self.expr)
        if isinstance(self.value, bool):
            fails = f"not {found}" if self.value else found
        elif self.expr.dtype.is_float:  # `!=` is wrong for NaN and -0.0
            fails = f"repr({found}) != {code.constant(repr(self.value))}"
        else:
            fails = f"{found} != {code.constant(self.value)}"
        code.lines.append(f"if {fails}: return MISS")


class FunctionGuard(NamedTuple):
    """The trace only holds for calls in which a Python function of `exprs` is true."""

    holds: Callable[..., bool]
    exprs: Sequence[Expr]

    def write(self, code: Writer) -> None:
        arguments = code.listed(self.exprs)
        code.lines.append(f"if not {code.constant(self.holds)}({arguments}): return MISS")


class Precondition(NamedTuple):
    """A call in which `expr` is false is refused, with its `values` put into `message`."""

    expr: Expr
    message: str
    values: tuple[Expr, ...]
    line: SourceLine | None

    def refuse(self, *values: object) -> None:
        raise LaunchError(self.message.format(*values), line=self.line)

    def write(self, code: Writer) -> None:
        holds = code.name(self.expr)
        values = code.listed(self.values)
        code.lines.append(f"if not {holds}: {code.constant(self.refuse)}({values})")


Condition = ValueGuard | FunctionGuard | Precondition
