"""What holds for all ready kernels."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import cute_py as cute

KERNELS = [name for name in cute.ops.__all__ if callable(getattr(cute.ops, name))]
SOURCES = sorted(Path(cute.ops.__file__).parent.rglob("*.py"))
PUBLIC_MODULES = ("cute_py", "cute_py.hardware", "cute_py.tile")
OF_NAMED_TUPLES = ("_replace", "_make", "_asdict", "_fields")


@pytest.mark.parametrize("name", KERNELS)
def test_out_is_the_last_keyword_or_follows_a_products_operands(name):
    parameters = list(inspect.signature(getattr(cute.ops, name)).parameters.values())
    is_product = name in ("matmul", "spmm")
    out = parameters[2 if is_product else -1]
    kind = out.POSITIONAL_OR_KEYWORD if is_product else out.KEYWORD_ONLY
    assert (out.name, out.kind, out.default) == ("out", kind, None)


def private_uses(path):
    """Yield the library's inner modules that a file imports, and private names of other files."""
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    stored = [x for x in nodes if isinstance(getattr(x, "ctx", None), ast.Store)]
    own = {getattr(x, "attr", None) or getattr(x, "id", None) for x in stored}
    own |= {x.name for x in nodes if isinstance(x, ast.FunctionDef)}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("cute_py"):
            if node.module not in PUBLIC_MODULES and not node.module.startswith("cute_py.ops"):
                yield node.module
            yield from (x.name for x in node.names if x.name.startswith("_"))
        elif isinstance(node, ast.Attribute) and node.attr not in (*own, *OF_NAMED_TUPLES):
            yield from re.findall(r"^_[^_]\w*", node.attr)


def test_they_use_only_what_users_have():
    found = {name for path in SOURCES for name in private_uses(path)}
    # A door registers its package, and `spmm` alone reads a SparseTensor's storage.
    assert found == {"cute_py.errors", "_arrays", "_partial_rows"}
