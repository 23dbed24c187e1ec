import re
from contextlib import suppress
from queue import Empty

import nbformat
import pytest
from nbclient import NotebookClient

import workbench as wb
from tests.support.jupyterlab import REPOSITORY, isolated_environment
from tests.support.solutions import ATTEMPTS

NOTEBOOKS = sorted((REPOSITORY / "notebooks").glob("*.ipynb"))


def poll_for_replies(client):
    """nbclient sends an Output widget's state on the socket that it waits on, which can make it miss the reply."""
    channel = client.kc.shell_channel
    wait = channel.get_msg

    async def get_msg(timeout=None):
        for _ in range(int(timeout or 600) - 1):
            with suppress(Empty):
                return await wait(timeout=1)
        return await wait(timeout=1)

    channel.get_msg = get_msg


def add_attempts(notebook, exercises):
    """After each exercise's check, the same cells again with each wrong answer, and then with the solution.

    Returns each check's cell with what was tried and what it must say.
    """
    cells, verdicts, exercises = [], [], list(exercises)
    for cell in notebook.cells:
        cells.append(cell)
        if cell.cell_type == "code" and re.search("# (Change th|Reorder these)", cell.source):
            start = len(cells) - 1
        if cell.cell_type == "code" and "Not yet" in cell.source:
            given, solution, *mistakes = exercises.pop(0)
            sources = [each.source for each in cells[start:] if each.cell_type == "code"]
            assert sources[0].count(given) == 1
            verdicts.append((cell, given, "Not yet"))
            for attempt in (*mistakes, solution):
                cells += map(nbformat.v4.new_code_cell, [sources[0].replace(given, attempt), *sources[1:]])
                verdicts.append((cells[-1], attempt, "Correct" if attempt == solution else "Not yet"))
    assert verdicts and not exercises
    notebook.cells = cells
    return verdicts


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_has_no_outputs_and_uses_only_public_names(path):
    cells = code_cells(nbformat.read(path, 4))
    assert not any(cell.outputs or cell.execution_count for cell in cells)
    code = "\n".join(cell.source for cell in cells)
    assert set(re.findall(r"\bwb\.(\w+)", code)) <= set(wb.__all__)
    assert re.findall(r"\._[a-z]\w*|from workbench|import workbench\.", code) == []


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, id=path.stem, marks=[pytest.mark.models] * bool(re.search("minilm|pytorch", path.name)))
        for path in NOTEBOOKS
    ],
)
def test_it_runs_and_each_exercise_passes_only_when_it_is_solved(path, tmp_path):
    notebook = nbformat.read(path, 4)
    verdicts = add_attempts(notebook, ATTEMPTS[path.stem[:2]])
    client = NotebookClient(notebook, timeout=600, on_notebook_start=lambda notebook: poll_for_replies(client))
    client.execute(cwd=tmp_path, env=isolated_environment(tmp_path))
    # A callback of ipywidgets shows its error in an Output widget, and the cell succeeds.
    widgets = notebook.metadata.widgets["application/vnd.jupyter.widget-state+json"].state.values()
    outputs = [output for cell in code_cells(notebook) for output in cell.outputs]
    outputs += [output for widget in widgets for output in widget.state.get("outputs", [])]
    assert [output for output in outputs if output["output_type"] == "error"] == []
    assert not any("Traceback" in output.get("text", "") and output["name"] == "stderr" for output in outputs)
    for check, attempt, verdict in verdicts:
        printed = "".join(output.get("text", "") for output in check.outputs)
        assert re.findall("Correct|Not yet", printed) == [verdict], f"{attempt}: {printed}"
