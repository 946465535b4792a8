"""The Python in the README and in each page of the manual runs."""

import inspect
import re
import runpy
from pathlib import Path

import pytest

from tests.test_public_surface import public_objects

ROOT = Path(__file__).parent.parent
CALL = re.compile(r"`(?:cute\.)?([\w.]+)\(([^`(]*)\)`")
CODE = {
    page.relative_to(ROOT).as_posix(): blocks
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("page", CODE)
def test_page_runs(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(CODE[page]), "utf-8")
    assert "cute" in runpy.run_path(str(script))


def test_a_signature_marks_the_arguments_that_are_keywords_only():
    functions = {name.removeprefix("cute_py."): x for name, x in public_objects().items()}
    for page in ROOT.glob("docs/**/*.md"):
        for name, written in CALL.findall(page.read_text("utf-8")):
            if callable(function := functions.get(name)):
                positional = written.partition("*")[0].replace('"', "'").split(", ")
                parameters = inspect.signature(function).parameters.values()
                keywords = [p for p in parameters if p.kind is p.KEYWORD_ONLY]
                shown = {f"{p.name}={p.default!r}" for p in keywords}
                assert shown.isdisjoint(positional), f"{page.name}: {name}({written})"
