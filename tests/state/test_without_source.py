"""A function that was typed at a prompt is watched for all that its bytecode names."""

import os
import sys
import weakref
from operator import setitem

import numpy as np
import pytest

import cute_py as cute
from tests.state.programs import assert_follows, assert_ignores, without_source

PROMPT = """
import os, types
box = types.SimpleNamespace(sizes=[1], unread=0)
class Gain:
    value = 1
    def of(self, x): return self.value * x
def inner(): return Gain().of(box.sizes[0]) + int(os.environ.get("CUTE_TEST_STAGES", 0))
def outer():
    import site_settings
    return inner() * site_settings.gain
def kernel(out): out[0] = outer()
"""


def test_functions_without_source(settings, monkeypatch):
    prompt = without_source(PROMPT)
    assert_ignores(prompt["outer"], lambda: setattr(prompt["box"], "unread", 1))
    assert_follows(
        prompt["outer"],
        lambda: setitem(prompt["box"].sizes, 0, 2),
        lambda: setattr(prompt["Gain"], "value", 3),
        lambda: setattr(settings, "gain", 5),
        lambda: monkeypatch.setenv("CUTE_TEST_STAGES", "1"),
    )
    kernel, out = cute.kernel(prompt["kernel"]), np.zeros(1)
    for settings.gain in (1, 2):
        kernel.launch(out, grid=1, block=1)
        assert out[0] == prompt["outer"]()


CLASSES = """
class Sized(type):
    def __len__(cls): return box.gain
class Shape(metaclass=Sized): pass
class Options(dict):
    __getattr__ = dict.__getitem__
class Box: gain = 1
box = Box()
options, reference = Options(inner=box), weakref.ref(box)
"""


@pytest.mark.parametrize("text", ["len(Shape)", "options.inner.gain", "reference().gain"])
def test_indirect_routes(text):
    prompt = without_source(f"{CLASSES}read = lambda: {text}", weakref=weakref)
    assert_follows(prompt["read"], lambda: setattr(prompt["box"], "gain", 2))


def test_one_variable_of_the_environment(monkeypatch):
    read = without_source("read = lambda: int(os.environ.get('CUTE_TEST_STAGES', 1))", os=os)[
        "read"
    ]
    assert_ignores(read, lambda: monkeypatch.setenv("CUTE_TEST_OTHER", "1"))
    assert_follows(read, lambda: monkeypatch.setenv("CUTE_TEST_STAGES", "3"))


def test_the_settings_of_torch(monkeypatch):
    torch = pytest.importorskip("torch")
    text = "read = lambda: torch.is_grad_enabled() + 2 * torch.backends.cudnn.deterministic"
    with torch.enable_grad():
        assert_follows(
            without_source(text, torch=torch)["read"],
            lambda: torch.set_grad_enabled(False),
            lambda: monkeypatch.setattr(torch.backends.cudnn, "deterministic", True),
        )


def test_output_and_seeded_generators_are_allowed():
    text = "read = lambda: print(1, file=sys.stderr) or np.random.RandomState(seed).rand()"
    assert_ignores(without_source(text, sys=sys, np=np, seed=1)["read"])
