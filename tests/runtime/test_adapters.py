"""Libraries are reached through their adapters, and torch's private names through one file."""

import ast
import re
from pathlib import Path

import cute_py as cute

PACKAGE = Path(cute.__file__).parent
PRIVATE = "tensor/interop/torch/private.py"
FOR_ONE_LIBRARY = ("tensor/interop/", "runtime/dispatch/", "torch/")

# Without an underscore, or not written as an attribute.
ALSO_PRIVATE = {"TensorGuards", "node.hint", "_torchdynamo_disable", "_torchdynamo_disable_msg"}
ALSO_PRIVATE |= {"__script_if_tracing_wrapper", "__original_fn"}
# Others' classes may have attributes of these names too.
COMMON_WORDS = {"_name", "_base"}
BY_NAME = ("getattr", "hasattr", "setattr")


def modules():
    for path in sorted(PACKAGE.rglob("*.py")):
        yield path.relative_to(PACKAGE).as_posix(), ast.parse(path.read_text("utf-8"))


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def foreign_names(tree):
    """Yield a module's keywords, and the attributes that it reads, also by name or in code."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in (
            "self",
            "cls",
            "sys",
        ):
            yield node.attr
            if node.attr == "hint" and ast.unparse(node.value).endswith(".node"):
                yield "node.hint"
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in BY_NAME:
            yield from (x.value for x in node.args[1:2] if isinstance(x, ast.Constant))
        elif isinstance(node, ast.keyword) and node.arg:
            yield node.arg
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from re.findall(r"\.(_\w+)", node.value)


def imported(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def test_torchs_private_names_stand_in_one_file():
    trees = dict(modules())
    known = set(filter(is_private, foreign_names(trees.pop(PRIVATE)))) | ALSO_PRIVATE
    assert known > {"_C", "_version", "_opoverload", "_current_level"}
    found = set()
    for file, tree in trees.items():
        paths = [path.split(".") for path in imported(tree) if path.startswith("torch.")]
        names = set(foreign_names(tree))
        used = names & (known - COMMON_WORDS)
        if file.startswith(FOR_ONE_LIBRARY):  # Here any other object's private name is suspect.
            used |= set(filter(is_private, names))
        used |= {part for path in paths for part in path if is_private(part)}
        found |= {(file, name) for name in used}
    assert not found


def test_generic_code_looks_up_no_library():
    lookup = re.compile(r"'(torch|cupy|jax)[.']|import (torch|cupy|jax)\b")
    found = [
        file
        for file, tree in modules()
        if file.startswith(("runtime/", "tensor/dlpack.py", "dsl/state/arrays.py"))
        and not file.startswith(FOR_ONE_LIBRARY)
        and lookup.search(ast.unparse(tree))
    ]
    assert not found
