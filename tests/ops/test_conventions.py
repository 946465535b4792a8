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
# What the ready kernels share with the parts. It is no promise, and users could write each.
SHARED_WITH_PIPELINE = {
    "BARRIER_BYTES",
    "MAX_STAGES",
    "MIN_STAGES",
    "SUBTILE_BYTES",
    "WARP_TILE_UNIT",
    "assume_vectors",
    "has_vectors",
    "k_block",
    "needs_promotion",
    "padded_copy",
    "store_major",
    "vector_major",
    "whole_number",
}
OF_NAMED_TUPLES = ("_replace", "_make", "_asdict", "_fields")


@pytest.mark.parametrize("name", KERNELS)
def test_out_is_the_last_keyword_or_follows_a_products_operands(name):
    parameters = list(inspect.signature(getattr(cute.ops, name)).parameters.values())
    is_product = name in ("matmul", "spmm")
    out = parameters[2 if is_product else -1]
    kind = out.POSITIONAL_OR_KEYWORD if is_product else out.KEYWORD_ONLY
    assert (out.name, out.kind, out.default) == ("out", kind, None)


def run_time_nodes(node):
    """Yield the nodes of a module, but for its annotations."""
    yield node
    annotations = getattr(node, "annotation", None), getattr(node, "returns", None)
    for child in ast.iter_child_nodes(node):
        if child not in annotations:
            yield from run_time_nodes(child)


def private_uses(path, package):
    """Yield the names that a file uses of other packages, but that are not public."""
    nodes = list(run_time_nodes(ast.parse(path.read_text(encoding="utf-8"))))
    used = {x.id for x in nodes if isinstance(x, ast.Name)}
    stored = [x for x in nodes if isinstance(getattr(x, "ctx", None), ast.Store)]
    own = {getattr(x, "attr", None) or getattr(x, "id", None) for x in stored}
    own |= {x.name for x in nodes if isinstance(x, ast.FunctionDef)}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("cute_py"):
            yield from (x.name for x in node.names if x.name.startswith("_"))
            if not node.module.startswith(package.__name__):
                yield from {x.name for x in node.names} & used - public_names(node.module)
        elif isinstance(node, ast.Attribute):
            module = f"cute_py.{ast.unparse(node.value)}"
            if module in PUBLIC_MODULES and package is cute.ops:
                yield from {node.attr} - public_names(module)
            if node.attr not in (*own, *OF_NAMED_TUPLES):
                yield from re.findall(r"^_[^_]\w*", node.attr)


def public_names(module):
    return set(importlib.import_module(module).__all__ if module in PUBLIC_MODULES else ())


@pytest.mark.parametrize(
    ("package", "allowed"),
    [(cute.ops, {"ForeignOperandError", "reduced", *SHARED_WITH_PIPELINE}), (cute.pipeline, set())],
)
def test_they_use_only_what_users_have(package, allowed):
    door = Path(package.__file__)
    found = {name for path in door.parent.rglob("*.py") for name in private_uses(path, package)}
    assert found == {"note_kernel_package", "pickle_by_name", *allowed}
