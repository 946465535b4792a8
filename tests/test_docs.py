"""The manual's code runs and prints what is shown, its links hold, and it names the whole API."""

import dataclasses
import inspect
import re
import runpy
import typing
from pathlib import Path

import pytest

import cute_py as cute
from tests.test_public_surface import public_objects

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
MANUAL = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
LINKING = [*MANUAL, ROOT / "CHANGELOG.md"]
LINKING += [ROOT / folder / "README.md" for folder in ("examples", "notebooks")]
LINKING += sorted(ROOT.glob("notebooks/*.ipynb"))

CALL = re.compile(r"`(?:cute\.)?([\w.]+)\(([^`(]*)\)`")
LINK = re.compile(r"\]\((?!https?:)([^)#\s]*)(?:#([^)\s]+))?\)")
PATH = re.compile(r"`((?:cute_py|tests|examples|benchmarks)/[\w./]*)`")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def names_in(*pages):
    """Return the words that stand between backticks."""
    text = "".join(page.read_text("utf-8") for page in pages)
    return set(re.findall(r"\w+", " ".join(re.findall(r"`+([^`]+)`+", text))))


def links(page):
    """Return the file and the anchor of each relative link."""
    text = re.sub(r"`[^`]*`", "", prose(page))
    found = LINK.findall(text)
    return [((page.parent / (path or page.name)).resolve(), anchor) for path, anchor in found]


def anchors(page):
    """Return the names that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in MANUAL if blocks(page, "python")], ids=name_of)
def test_page_runs(page, tmp_path, capsys):
    script = tmp_path / "example.py"
    script.write_text("\n".join(blocks(page, "python")), "utf-8")
    assert "cute" in runpy.run_path(str(script))
    if page.parent.name == "guide":
        assert capsys.readouterr().out == "".join(blocks(page, "text"))


@pytest.mark.parametrize("page", LINKING, ids=name_of)
def test_links_and_paths_exist(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target)
    assert not [path for path in PATH.findall(prose(page)) if not (ROOT / path).exists()]


def test_the_pages_that_the_source_names_exist():
    for module in ROOT.glob("cute_py/**/*.py"):
        for path in re.findall(r"docs/[\w/-]+\.md", module.read_text("utf-8")):
            assert (ROOT / path).exists(), name_of(module)


def test_the_contents_list_every_page():
    contents = DOCS / "README.md"
    listed = {target for target, _ in links(contents)}
    assert {page.resolve() for page in DOCS.rglob("*.md") if page != contents} <= listed


def test_the_reference_names_everything_public():
    named = names_in(*DOCS.glob("reference/**/*.md"))
    assert not [name for name in public_objects() if name.rpartition(".")[2] not in named]


def test_the_tables_have_every_feature_and_effect():
    features = set(typing.get_args(cute.hardware.Feature))
    effects = {field.name for field in dataclasses.fields(cute.atoms.Effects)}
    assert features <= names_in(DOCS / "reference/runtime/targets.md")
    assert effects <= names_in(DOCS / "reference/language/custom-instructions.md")


def test_the_architecture_has_each_package_with_its_folders():
    text = prose(DOCS / "internals/architecture.md")
    described = {}
    for packages, job in re.findall(r"^\| (`.*?) \| (.*) \|$", text, re.MULTILINE):
        for package in re.findall(r"\w+", packages):
            described[package] = set(re.findall(r"`(\w+)/`", job))
    found = {
        door.parent.name: {inner.parent.name for inner in door.parent.glob("*/__init__.py")}
        for door in ROOT.glob("cute_py/*/__init__.py")
    }
    assert described == found


def test_a_signature_marks_the_arguments_that_are_keywords_only():
    functions = {name.removeprefix("cute_py."): x for name, x in public_objects().items()}
    for page in MANUAL:
        for name, written in CALL.findall(page.read_text("utf-8")):
            if callable(function := functions.get(name)):
                positional = written.partition("*")[0].replace('"', "'").split(", ")
                parameters = inspect.signature(function).parameters.values()
                keywords = [p for p in parameters if p.kind is p.KEYWORD_ONLY]
                shown = {f"{p.name}={p.default!r}" for p in keywords}
                assert shown.isdisjoint(positional), f"{page.name}: {name}({written})"
