import base64
import hashlib
import json
import re
import subprocess
import sys
import zlib
from xml.etree import ElementTree

import pytest

import workbench as wb
from tests.support.examples import AWKWARD_NAMES, awkwardly_named, diamond, residual_blocks, without_its_source
from tests.support.jupyterlab import REPOSITORY
from workbench.views.jupyter.saved import MIME_TYPE


def still(obj):
    """What a page without widgets shows: the text, and the words in the picture."""
    data, _ = wb.show(obj)._repr_mimebundle_()
    return data["text/plain"], list(ElementTree.fromstring(data["image/svg+xml"]).itertext())


def test_the_committed_viewer_was_built_from_these_sources():
    folder = REPOSITORY / "extensions/viewer/src"
    sources = sorted((path for path in folder.rglob("*") if path.suffix in (".ts", ".css")), key=str)
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    for name in ("viewer.js", "viewer.css"):
        assert digest in (REPOSITORY / "workbench/views/static" / name).read_text("utf-8"), "Run `make viewer`."


def test_importing_the_package_loads_neither_widgets_nor_plots():
    code = "import sys, workbench; print(*{'anywidget', 'matplotlib', 'pygraphviz', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_a_static_page_gets_a_picture_and_the_summary():
    trace = wb.run(without_its_source())
    text, words = still(trace)
    assert text == repr(trace)
    assert {"Relu ‖", "relu0", "sqrt0", "2×1×5×5"} <= set(words)


def test_names_stay_text_in_the_picture():
    _, words = still(wb.run(awkwardly_named()))
    assert {AWKWARD_NAMES[0], *AWKWARD_NAMES[2:], "<b>x</b>"} <= set(words)


def test_the_picture_of_a_large_graph_is_small_and_says_what_it_leaves_out():
    data, _ = wb.show(residual_blocks(1000))._repr_mimebundle_()
    assert len(data["image/svg+xml"]) < 20_000
    assert "The picture leaves out" in data["image/svg+xml"]


def test_the_cursor_stays_within_the_run():
    view = wb.show(wb.run(diamond()))
    assert view.cursor == 5
    view.cursor = 2
    assert view.cursor == 2
    view.cursor = 99
    assert view.cursor == 5


def test_the_cursor_and_a_debugger_move_each_other():
    debugger = wb.debug(diamond())
    view, other = wb.show(debugger), wb.show(debugger)
    view.cursor = 3
    assert (debugger.trace.order(), other.cursor) == (["a", "b", "c"], 3)
    debugger.step_back()
    assert (view.cursor, other.cursor) == (2, 2)
    other.close()
    debugger.resume()
    assert view.cursor == 5


def test_a_wrong_call_says_what_is_expected():
    with pytest.raises(wb.WorkbenchError, match="a graph, dims, a trace"):
        wb.show(wb.Builder())
    with pytest.raises(wb.WorkbenchError, match="Cannot read"):
        wb.show("missing.onnx")
    with pytest.raises(wb.WorkbenchError, match='no node "ad"'):
        wb.show(diamond()).selection = "ad"


def test_an_output_holds_no_tensor_and_no_code():
    data, _ = wb.show(wb.run(diamond(), [0.731, 0.862], backward=True))._repr_mimebundle_()
    (run,) = data[MIME_TYPE]["runs"]
    scene = zlib.decompress(base64.b64decode(run["scene"])).decode()
    assert not re.search(r"\b0\.(731|862)(?!\d*e-)", scene + json.dumps(data))
    assert len(json.dumps(data)) < 15_000
    assert set(data) == {MIME_TYPE, "application/vnd.jupyter.widget-view+json", "image/svg+xml", "text/plain"}


def test_a_debugger_is_saved_with_the_steps_that_it_has_taken():
    view = wb.show(debugger := wb.debug(diamond()))
    debugger.seek(3)
    (run,) = view._repr_mimebundle_()[0][MIME_TYPE]["runs"]
    scene = json.loads(zlib.decompress(base64.b64decode(run["scene"])))
    assert run["cursor"] == scene["first"] + len(scene["run"]["steps"]) - 1 == 3
