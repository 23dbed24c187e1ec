import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from tests.support.control import APPENDING, CASES, appending, parsed
from tests.support.examples import only_finding
from workbench.graph.values import SharedSequence


def test_it_behaves_as_a_list_whichever_earlier_sequence_is_changed():
    random, known = np.random.default_rng(0), [(SharedSequence(), [])]
    for _ in range(600):
        sequence, items = known[-1 if random.random() < 0.95 else random.integers(len(known))]
        item, at = np.array(random.choice([1.0, 2.0, 3.0, np.inf])), int(random.integers(len(items) or 1))
        match random.choice(["append", "append", "append", "drop", "replace", "add"]) if items else "append":
            case "append":
                sequence, items = sequence.appended(item), [*items, item]
            case "drop":
                sequence, items = sequence.without_last(), items[:-1]
            case "replace":
                sequence, items = sequence.replaced(at, item), [*items[:at], item, *items[at + 1 :]]
            case "add":
                sequence += SharedSequence.of(items).zeros.replaced(at, item)
                items = [*items[:at], items[at] + item, *items[at + 1 :]]
        known.append((sequence, [*map(np.array, items)]))
    for sequence, items in known:
        assert sequence.load() == items == [sequence.at(at) for at in range(len(sequence))]
        assert (sequence.nonfinite or (0, 0)) == (0, np.isinf(items).sum())


def test_the_file_grows_as_the_loop_does(tmp_path):
    def size(iterations):
        inputs = {"xs": np.ones((iterations, 2)), "w": np.ones(2)}
        wb.run(wb.load(appending(iterations)), inputs, backward=True).save(tmp_path / "loop.wbtrace")
        with zipfile.ZipFile(tmp_path / "loop.wbtrace") as archive:
            return sum(part.file_size for part in archive.infolist())

    assert size(200) < 4.3 * size(50)


@pytest.mark.parametrize("version", [1, 2])
def test_a_saved_loop_has_its_sequences_as_lists(version, tmp_path):
    text, inputs = CASES["appending"]
    trace, path = wb.run(wb.load(parsed(text)), inputs, backward=True), tmp_path / "loop.wbtrace"
    trace.save(path)
    opened = wb.open_trace(path if version == 2 else Path(__file__).parents[1] / "trace/version-1-sequences.wbtrace")
    for iteration in range(3):
        ours, theirs = (each.inside("h", iteration) for each in (trace, opened))
        assert type(theirs.value("after")) is type(ours.value("after")) is type(ours.inputs["before"]) is list
        np.testing.assert_allclose(theirs.value("after"), trace.outputs["y"][: iteration + 1])
        np.testing.assert_allclose(theirs.grad("rows"), ours.grad("rows"))
    opened.save(tmp_path / "again.wbtrace")
    np.testing.assert_allclose(wb.open_trace(tmp_path / "again.wbtrace").grad("rows"), trace.grad("xs"))


def test_a_nan_that_is_appended_is_blamed_on_its_iteration_and_marks_the_later_ones():
    text = APPENDING.replace("new = Sin(product)", "new = Sin(product) log = Log(row)").replace(
        "before, new)", "before, log)"
    )
    trace = wb.run(wb.load(parsed(text)), {"xs": [[1, 1], [1, -1], [1, 1]], "w": [1, 1]})
    assert only_finding(trace).message.startswith('In iteration 1 of Loop "h": Log "log" made NaN at [1]')
    assert trace.inside("h", 0).ok
    assert '"before" holds NaN in one of its items' in only_finding(trace.inside("h", 2)).message


def test_pieces_that_do_not_fit_are_damage(tmp_path):
    text, inputs = CASES["appending"]
    wb.run(wb.load(parsed(text)), inputs).save(tmp_path / "good.wbtrace")
    doubling = json.dumps({"count": 61, "pieces": [[1], *([at, at] for at in range(60))]})
    with zipfile.ZipFile(tmp_path / "good.wbtrace") as good, zipfile.ZipFile(tmp_path / "bad.wbtrace", "w") as bad:
        for name in good.namelist():
            bad.writestr(name, doubling if name == "sequences.json" else good.read(name))
    with pytest.raises(wb.WorkbenchError, match=r"damaged in its part sequences\.json"):
        wb.open_trace(tmp_path / "bad.wbtrace")
