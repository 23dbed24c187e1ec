"""`workbench lab`, and the build of the extension that it relies on."""

import hashlib
import json
import sys
import urllib.request
from pathlib import Path

import pytest

import workbench as wb
from tests.support.examples import diamond
from tests.support.jupyterlab import REPOSITORY, isolated_environment, serving
from workbench.views.jupyter.lab import server_arguments

EXTENSION = REPOSITORY / "extensions/jupyterlab"


@pytest.fixture
def home(tmp_path):
    for name in ("home/models/a b#.onnx", "home/.cache/hub/m.onnx", "home/.hidden.onnx", "elsewhere/run.wbtrace"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "home/link.onnx").symlink_to(tmp_path / "home/.cache/hub/m.onnx")
    return tmp_path / "home"


@pytest.mark.parametrize(
    ("arguments", "root", "address", "options"),
    [
        ([], "home", "/workbench-notebooks/01-tour.ipynb", []),
        (["--port", "9000"], "home", "/workbench-notebooks/01-tour.ipynb", ["--port", "9000"]),
        (["models/a b#.onnx", "--port=9000"], "home", "/models/a%20b%23.onnx", ["--port=9000"]),
        (["--port", "9000", "link.onnx"], "home", "/link.onnx", ["--port", "9000"]),
        ([".cache/hub/m.onnx"], "home/.cache/hub", "/m.onnx", []),
        (["../elsewhere/run.wbtrace"], "elsewhere", "/run.wbtrace", []),
        (["../elsewhere"], "elsewhere", "", []),
        (["."], "home", "", []),
    ],
)
def test_what_jupyterlab_serves_and_opens(home, arguments, root, address, options):
    expected = [f"--ServerApp.root_dir={home.parent / root}", f"--LabApp.default_url=/lab/tree{address}", *options]
    assert server_arguments(arguments, home) == expected
    assert (home / "workbench-notebooks/01-tour.ipynb").is_file()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--no-browser", "absent.onnx"], 'no file "absent.onnx"'),
        (["x" * 300], "no file"),
        (["link.onnx", "models/a b#.onnx"], "one file"),
        ([".hidden.onnx"], "hidden"),
    ],
)
def test_a_file_that_would_not_open_is_refused(home, arguments, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        server_arguments(arguments, home)


def test_only_the_tour_needs_room_for_the_notebooks(home):
    (home / "workbench-notebooks").touch()
    assert "--LabApp.default_url=/lab/tree/link.onnx" in server_arguments(["link.onnx"], home)
    with pytest.raises(wb.WorkbenchError, match="Cannot copy the notebooks"):
        server_arguments([], home)


def test_the_printed_address_leads_to_the_model(tmp_path):
    (tmp_path / ".cache").mkdir()
    wb.save(diamond(), tmp_path / ".cache/my model.onnx")
    command = [Path(sys.executable).with_name("workbench"), "lab", ".cache/my model.onnx"]
    with serving(command, tmp_path, isolated_environment(tmp_path)) as (address, token):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{address}/api/contents/my%20model.onnx?content=0&token={token}") as response:
            assert json.load(response)["name"] == "my model.onnx"
    assert f"{address}/lab/tree/my%20model.onnx?token=" in (tmp_path / ".server.log").read_text()


def test_the_committed_extension_is_built_from_its_sources():
    sources = [EXTENSION / name for name in ("build.mjs", "package.json", "tsconfig.json")]
    content = b"".join(path.read_bytes() for path in (*sources, *sorted((EXTENSION / "src").iterdir())))
    built_from = (EXTENSION / "labextension/sources.sha256").read_text().strip()
    assert built_from == hashlib.sha256(content).hexdigest(), "Run `make extension`."


def test_installing_puts_the_extension_the_viewer_and_the_template_where_jupyter_looks():
    shared = Path(sys.prefix, "share/jupyter")
    for name in ("package.json", "viewer/viewer.js", "viewer/viewer.css"):
        assert (shared / "labextensions/nn-workbench-jupyterlab" / name).is_file()
    assert "workbench" in (shared / "nbconvert/templates/lab/display_priority.j2").read_text()
