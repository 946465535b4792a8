"""A CuTe-style layout algebra and Python kernel language.

`__init__.pyi` lists the public names and where each lives. A name is imported when it is first
used, so that the algebra does not wait for the kernel language to load.
"""

import ast
import importlib
import os

from cute_py.unpatched import real_builtins as _real_builtins


def _read_stub() -> dict[str, tuple[str, str]]:
    with open(os.path.join(os.path.dirname(__file__), "__init__.pyi"), encoding="utf-8") as stub:
        statements = ast.parse(stub.read()).body
    return {
        alias.asname or alias.name: (str(statement.module), alias.name)
        for statement in statements
        if isinstance(statement, ast.ImportFrom)
        for alias in statement.names
    }


_HOMES = _read_stub()
__all__ = sorted(_HOMES)


def _advice(name: str) -> str:
    if name.startswith("atomic_"):
        return f"; use cute.atomic(tensor, coord).{name.removeprefix('atomic_')}"
    if name in ("attention", "conv2d", "conv3d", "softmax", "layer_norm", "rms_norm", "gelu"):
        return f"; use cute.ops.{name}"
    common = ("exp", "exp2", "log", "log2", "sqrt", "rsqrt", "tanh", "where", "maximum", "minimum")
    return f"; use cute.math.{name}" if name in common else ""


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        advice = _advice(name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}{advice}", name=name)
    home, attribute = _HOMES[name]
    with _real_builtins():
        if home == __name__:
            return importlib.import_module(f"{home}.{attribute}")
        value = globals()[name] = getattr(importlib.import_module(home), attribute)
    return value


def __dir__() -> list[str]:
    return __all__
