"""What a kernel keeps, and how it stops. The collector is off, so nothing here waits for it."""

import time

import pytest

from tests.support import kernel as kernels
from tests.support.jupyterlab import PRELUDE

WATCH = """
import gc, weakref
gc.disable()
runs = []

def watched(obj):
    runs.append(weakref.ref(getattr(obj, "recording", obj)))
    return obj

def alive():
    return [index for index, run in enumerate(runs) if run()]
"""


@pytest.fixture(scope="module")
def started():
    with kernels.kernel() as kernel:
        yield kernel


@pytest.fixture
def kernel(started):
    started.run("%reset -f")
    started.run(PRELUDE + WATCH)
    return started


@pytest.mark.parametrize("metadata", [{}, {"cellId": "a"}], ids=["nbclient", "a page that is closed"])
@pytest.mark.parametrize(
    "shown", ["watched(wb.run(diamond()))", "wb.show(watched(wb.run(diamond())))", "watched(wb.debug(diamond()))"]
)
def test_a_cell_that_runs_again_lets_go_of_what_it_showed(kernel, shown, metadata):
    for _ in range(3):
        kernel.run(f"display({shown})", **metadata)
    assert kernel.run("print(alive())") == "[2]"


def test_other_cells_keep_their_runs_until_they_are_deleted(kernel):
    for number in range(12):
        kernel.run("display(watched(wb.run(diamond())))", cellId=f"cell {number}")
    assert kernel.run("print(alive())", deletedCells=["cell 0", "cell 5"]) == "[1, 2, 3, 4, 6, 7, 8, 9, 10, 11]"


def test_without_cell_ids_only_the_latest_cells_keep_their_runs(kernel):
    for number in range(12):
        kernel.run(f"display(watched(wb.run(diamond())))  # {number}")
    assert kernel.run("print(alive())") == str([*range(4, 12)])


def test_a_viewer_in_a_variable_works_until_the_variable_goes(kernel):
    kernel.run("view = wb.show(watched(wb.run(diamond()))); display(view)", cellId="held")
    assert kernel.run("view.cursor = 99; print(view.cursor, alive())", cellId="held") == "5 [0]"
    assert kernel.run("del view; print(alive())") == "[]"


def test_a_debugger_does_not_keep_its_viewers(kernel):
    assert kernel.run("debugger = wb.debug(diamond()); watched(wb.show(debugger)); print(alive())") == "[]"
    assert kernel.run("debugger.resume(); print(debugger.next_node)") == "None"


def test_stop_ends_a_training_and_the_cells_after_it(kernel):
    kernel.run("from tests.support.training import regression")
    training, later = kernel.send("history = wb.train(*regression(), 10**6)"), kernel.send("went_on = True")
    outputs = kernel.outputs(training)
    next(output for output in outputs if "image/png" in output.get("data", ()))
    kernel.manager.interrupt_kernel()
    (error,) = [output for output in outputs if "ename" in output]
    assert error["ename"] == "KeyboardInterrupt" and "wb.History.unfinished" in error["traceback"][-1]
    list(kernel.outputs(later))
    time.sleep(0.2)  # The kernel turns requests down for a moment after an error.
    assert kernel.run("print('went_on' in dir(), len(wb.History.unfinished.losses) > 0)") == "False True"
