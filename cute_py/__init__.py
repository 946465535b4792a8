"""A CuTe-style layout algebra and Python kernel language.

`__init__.pyi` lists the public names and where each lives. A name is imported when it is first
used, so that the algebra does not wait for the kernel language to load.
"""

import ast
import importlib
import os
import sys

from cute_py.pickles import MovedModules as _MovedModules
from cute_py.unpatched import real_builtins as _real_builtins


def _read_stub() -> dict[str, str]:
    with open(os.path.join(os.path.dirname(__file__), "__init__.pyi"), encoding="utf-8") as stub:
        statements = ast.parse(stub.read()).body
    return {
        alias.name: str(statement.module)
        for statement in statements
        if isinstance(statement, ast.ImportFrom)
        for alias in statement.names
    }


sys.meta_path.append(_MovedModules())

_HOMES = _read_stub()
__all__ = sorted(_HOMES)

_SPELLINGS = {
    "atomic_*": "use cute.atomic(tensor, coord).{name}",
    "attention conv2d conv3d softmax layer_norm rms_norm gelu": "use cute.ops.{name}",
    "exp exp2 log log2 sqrt rsqrt tanh where maximum minimum": "use cute.math.{name}",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        from cute_py.advice import Spellings

        raise Spellings(_SPELLINGS).no_attribute(f"module {__name__!r}", name)
    home = _HOMES[name]
    with _real_builtins():
        if home == __name__:
            return importlib.import_module(f"{home}.{name}")
        value = globals()[name] = getattr(importlib.import_module(home), name)
    return value


def __dir__() -> list[str]:
    return __all__
