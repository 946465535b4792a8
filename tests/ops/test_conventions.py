"""What holds for all ready kernels, and for the parts that they are made of."""

import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest

import cute_py as cute

KERNELS = [name for name in cute.ops.__all__ if callable(getattr(cute.ops, name))]
PUBLIC_MODULES = ("cute_py", "cute_py.hardware", "cute_py.pipeline", "cute_py.tile")
OF_NAMED_TUPLES = ("_replace", "_make", "_asdict", "_fields")


@pytest.mark.parametrize("name", KERNELS)
def test_out_is_the_last_keyword_or_follows_a_products_operands(name):
    parameters = list(inspect.signature(getattr(cute.ops, name)).parameters.values())
    is_product = name in ("matmul", "spmm")
    out = parameters[2 if is_product else -1]
    kind = out.POSITIONAL_OR_KEYWORD if is_product else out.KEYWORD_ONLY
    assert (out.name, out.kind, out.default) == ("out", kind, None)


def run_time_nodes(node):
    """Yield the nodes of a module, but for the imports that only its annotations need."""
    if not (
        isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING" and not node.orelse
    ):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from run_time_nodes(child)


def private_uses(path, package):
    """Yield the library's inner modules and names that a file imports, and others' privates."""
    nodes = list(run_time_nodes(ast.parse(path.read_text(encoding="utf-8"))))
    stored = [x for x in nodes if isinstance(getattr(x, "ctx", None), ast.Store)]
    own = {getattr(x, "attr", None) or getattr(x, "id", None) for x in stored}
    own |= {x.name for x in nodes if isinstance(x, ast.FunctionDef)}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("cute_py"):
            yield from (x.name for x in node.names if x.name.startswith("_"))
            if node.module in PUBLIC_MODULES:
                public = importlib.import_module(node.module).__all__
                yield from (x.name for x in node.names if x.name not in public)
            elif not node.module.startswith(package.__name__):
                yield node.module
        elif isinstance(node, ast.Attribute) and node.attr not in (*own, *OF_NAMED_TUPLES):
            yield from re.findall(r"^_[^_]\w*", node.attr)


@pytest.mark.parametrize(
    ("package", "allowed"),
    [
        # `spmm` alone reads a SparseTensor's storage, and `Gemm` shares a check with the tilings.
        (cute.ops, {"_arrays", "_partial_rows", "whole_number"}),
        (cute.pipeline, set()),
    ],
)
def test_they_use_only_what_users_have(package, allowed):
    door = Path(package.__file__)
    found = {name for path in door.parent.rglob("*.py") for name in private_uses(path, package)}
    assert found == {"cute_py.errors", *allowed}  # with which the door registers its package
