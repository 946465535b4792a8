"""The widget and an explanation in a real JupyterLab, in headless Chromium.

Set CUTE_PY_SCREENSHOTS to a folder to keep pictures of them.
"""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

CELLS = [
    'import cute_py as cute\ncute.viz.explore("(16,64):(64,1)", dtype="f16", access="ldmatrix")',
    'cute.explain("composition", "(6,2):(8,2)", "(4,3):(3,1)")',
]
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
PATIENCE = 90  # seconds


@pytest.fixture(params=["Light", "Dark"])
def theme(request):
    return request.param


@pytest.fixture
def notebook_url(tmp_path, theme):
    """Start a JupyterLab that keeps all its state in `tmp_path`, and asks no other host."""
    pytest.importorskip("jupyterlab")
    pytest.importorskip("ipywidgets")
    nbformat = pytest.importorskip("nbformat")
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, tmp_path / "widget.ipynb")
    folders = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
    folders += ["JUPYTERLAB_SETTINGS_DIR", "JUPYTERLAB_WORKSPACES_DIR"]
    environment = {name: str(tmp_path / name) for name in folders}
    settings = tmp_path / "JUPYTERLAB_SETTINGS_DIR/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True)
    for name, values in {
        "themes": {"theme": f"JupyterLab {theme}"},
        "notification": {"fetchNews": "false", "checkForUpdates": False},
    }.items():
        (settings / f"{name}.jupyterlab-settings").write_text(json.dumps(values))
    token = environment["JUPYTER_TOKEN"] = secrets.token_hex()
    environment["PYTHONPATH"] = str(Path(__file__).parents[2])
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--ip=127.0.0.1", "--port=0"),
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
        *["--allow-root"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
    ]
    log = tmp_path / "server.log"
    with log.open("w") as file:
        server = subprocess.Popen(
            command, cwd=tmp_path, env=os.environ | environment, stdout=file, stderr=file
        )
    try:
        deadline = time.monotonic() + PATIENCE
        while "is running at" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        (address,) = (tmp_path / "JUPYTER_RUNTIME_DIR").glob("jpserver-*.json")
        port = json.loads(address.read_text())["port"]
        yield f"http://127.0.0.1:{port}/lab/tree/widget.ipynb?token={token}"
    finally:
        server.terminate()
        try:
            server.wait(20)
        finally:
            server.kill()


@pytest.fixture
def page():
    chromium = shutil.which("chromium") or pytest.skip("needs chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        page = browser.new_page(viewport={"width": 1300, "height": 2200})
        page.set_default_timeout(PATIENCE * 1000)
        yield page
        browser.close()


def test_in_jupyterlab(page, notebook_url, theme):
    def keep(name, cell):
        if folder := os.environ.get("CUTE_PY_SCREENSHOTS"):
            cell.screenshot(path=Path(folder, f"{name}_{theme.lower()}.png"))

    page.goto(notebook_url)
    page.get_by_text("| Idle").wait_for()
    for index in range(len(CELLS)):
        page.locator(".jp-Cell .cm-content").nth(index).press("Shift+Enter")
    widget, steps = (page.locator(".jp-Cell-outputArea").nth(index) for index in range(2))
    status = widget.get_by_role("status")
    alert = widget.get_by_role("alert")
    status.get_by_text("8-way bank conflicts").wait_for()
    keep("conflicts", widget)

    widget.get_by_role("slider").first.press("ArrowRight")
    status.get_by_text("4-way bank conflicts").wait_for()
    widget.get_by_role("button", name="Find a swizzle").click()
    status.get_by_text("no bank conflicts").wait_for()
    assert "Sw<3,3,3> o 0 o (16,64):(64,1)" in widget.locator("svg.cute-py").text_content()

    widget.get_by_label("dtype").select_option("float32")
    widget.get_by_label("access").select_option("columns")
    widget.get_by_label("layout").fill("(8,16):(16,1)")
    widget.get_by_label("tiler").fill("(4,8)")
    status.get_by_text("((4,8),(2,2)):((16,1),(64,8))").wait_for()
    picture = widget.locator("svg.cute-py").text_content()
    widget.get_by_label("layout").fill("(8,<b>16</b>)")
    alert.get_by_text("(8,<b>16</b>)").wait_for()
    assert widget.locator("svg.cute-py").text_content() == picture
    keep("mistake", widget)

    steps.get_by_text("Result: ((2,2),3):((24,2),8)").wait_for()
    steps.locator("svg.cute-py").nth(2).wait_for()
    keep("steps", steps)
