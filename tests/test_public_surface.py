"""Every public name is a promise. `python -m tests.test_public_surface` rewrites the snapshot."""

import doctest
import functools
import importlib
import inspect
import re
from pathlib import Path

import pytest

import cute_py

SNAPSHOT = Path(__file__).parent / "data" / "public_surface.txt"
IR_MANUAL = Path(__file__).parents[1] / "docs/reference/runtime/compiling.md"
SUBMODULES = (
    "analysis",
    "atoms",
    "hardware",
    "ir",
    "math",
    "ops",
    "ops.gemm",
    "pipeline",
    "random",
    "testing",
    "tile",
    "torch",
    "viz",
)
MODULES = ("cute_py", *(f"cute_py.{name}" for name in SUBMODULES))


@functools.cache
def public_objects():
    modules = map(importlib.import_module, MODULES)
    return {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}


def is_ours(kind):
    return kind.__module__.startswith("cute_py")


def members(kind):
    """Return the public attributes that a class has from this library."""
    found = {}
    for base in filter(is_ours, reversed(kind.__mro__)):
        found |= dict.fromkeys(inspect.get_annotations(base)) | dict(vars(base))
    if kind.__module__.startswith("cute_py.ir."):  # The others are the compiler's own.
        listed = re.findall(r"`\.(\w+)`", IR_MANUAL.read_text("utf-8").partition("## Passes")[2])
        return {name: x for name, x in found.items() if name in listed}
    return {name: x for name, x in found.items() if not name.startswith("_")}


def parameters(function):
    """Return the names, kinds and defaults, which are what a caller can depend on."""
    signature = inspect.signature(function)
    public = (x for name, x in signature.parameters.items() if not name.startswith("_"))
    plain = [x.replace(annotation=x.empty) for x in public]
    text = str(signature.replace(parameters=plain, return_annotation=signature.empty))
    return re.sub(r"<[^>]*>", "...", text)


def describe(name, thing):
    if isinstance(thing, staticmethod | classmethod):
        thing = thing.__func__
    if inspect.isclass(thing):
        makers = (
            vars(base).keys() & {"__init__", "__new__"} for base in thing.__mro__ if is_ours(base)
        )
        yield f"class {name}{parameters(thing) if any(makers) else ''}"
        for member, value in sorted(members(thing).items()):
            yield from describe(f"{name}.{member}", value)
    elif inspect.isfunction(inspect.unwrap(thing)):
        yield f"{name}{parameters(thing)}"
    else:
        yield name


def surface():
    return [line for item in sorted(public_objects().items()) for line in describe(*item)]


def test_the_signatures_are_those_of_the_snapshot():
    promised, found = set(SNAPSHOT.read_text().splitlines()), set(surface())
    assert not promised - found, "programs that use these may break"
    assert not found - promised, "if these are meant to be public, rewrite the snapshot"


def kinds_of(error):
    return [x for kind in error.__subclasses__() for x in (kind, *kinds_of(kind))]


def documented():
    return {
        name: inspect.getdoc(thing) or ""
        for name, thing in public_objects().items()
        if inspect.isclass(thing) or inspect.isfunction(inspect.unwrap(thing))
    }


@pytest.mark.parametrize("module", MODULES)
def test_every_function_and_class_is_shown_in_a_docstring(module):
    parser, texts = doctest.DocTestParser(), documented()
    code = "".join(x.source + x.want for text in texts.values() for x in parser.get_examples(text))
    shown = set(re.findall(r"\w+", code))
    own = {name: text for name, text in texts.items() if name.rpartition(".")[0] == module}
    assert not [name for name, text in own.items() if not text], "these have no docstring"
    errors = {kind.__name__ for kind in kinds_of(cute_py.CuteError)}  # which are caught, not called
    missing = [name for name in own if name.rpartition(".")[2] not in shown | errors]
    assert not missing, f"no example uses {', '.join(missing)}"


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in surface()))
