import importlib.metadata
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from cute_py.cli import main
from cute_py.emit import cache

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


def report(capsys):
    assert main(["info"]) == 0
    return dict(re.findall(r"(?m)^(\S+) +(.*(?:\n .*)*)", capsys.readouterr().out))


def test_gpus_and_the_cache(capsys, fake_driver, monkeypatch, tmp_path):
    monkeypatch.setenv("CUTE_PY_CACHE_DIR", str(tmp_path / "cache"))
    cache.store(cache.make_key("a"), [bytes(2**19)])
    lines = report(capsys)
    assert lines["Cache"] == f"{tmp_path / 'cache'}: 1 entry, 0.5 of 512 MiB"
    assert re.fullmatch(r"cuda:0, .*H100.*sm_90a.*\n +cuda:1, .*", lines["GPU"])
    assert lines["Driver"].startswith("supports CUDA 1")


def test_a_cache_that_is_not_made_yet_or_not_trusted(capsys, monkeypatch, tmp_path):
    folder = tmp_path / "cache"
    monkeypatch.setenv("CUTE_PY_CACHE_DIR", str(folder))
    assert "0 entries" in report(capsys)["Cache"]
    folder.mkdir()
    folder.chmod(0o777)
    assert re.match("off: another user.*chmod 700", report(capsys)["Cache"])


def test_a_driver_that_is_too_old_for_nvrtc(capsys, fake_driver, nvrtc, monkeypatch):
    fake_driver.version = 12040
    monkeypatch.setattr(nvrtc, "nvrtc_version", lambda: (13, 0))
    assert re.match(r"(?s)too old.*CUDA 12\.4.*uninstall.*cu12", report(capsys)["Driver"])


def test_what_is_missing_comes_with_an_extra_that_has_it(capsys, monkeypatch):
    def version(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "version", version)
    lines = report(capsys)
    for name in ("hypothesis", "resvg-py", "ipywidgets"):
        extra = re.search(r"pip install 'cute-py\[(\w+)\]'", lines[name])[1]
        assert PROJECT["optional-dependencies"][extra][0].startswith(name)
    required = [name for name, line in lines.items() if line.startswith("missing: for cute-py,")]
    assert required == [re.match(r"\w+", each)[0] for each in PROJECT["dependencies"]]


@pytest.mark.parametrize(("broken", "line"), [("cuda", "cute-py[cu13]"), ("numpy", "unknown: ")])
def test_a_broken_installation_still_gets_a_report_without_torch(broken, line):
    script = f"import sys; sys.modules[{broken!r}] = None; from cute_py.cli import main\n"
    script += "sys.exit(main(['info']) or 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert line in done.stdout and "ipywidgets" in done.stdout


def test_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out in (
        f"cute-py {v}\n" for v in (PROJECT["version"], "(not installed)")
    )


@pytest.mark.parametrize(
    ("script", "typed"), [("/bin/cute-py", "cute-py"), ("/x/__main__.py", "python3 -m cute_py")]
)
@pytest.mark.parametrize("words", [[], ["nothing"], ["show"]])
def test_usage_names_the_command_as_it_was_typed(capsys, monkeypatch, script, typed, words):
    assert PROJECT["scripts"] == {"cute-py": "cute_py.cli:main"}
    monkeypatch.setattr(sys, "argv", [script, *words])
    monkeypatch.setattr(sys, "orig_argv", ["/usr/bin/python3", "-m", "cute_py", *words])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert capsys.readouterr().err.startswith(f"usage: {typed} ")
