"""Scans in this process: the outcomes, with `wb.run` and `wb.compare` of each sample as the oracle, and the sources."""

import json
import tracemalloc
from xml.etree import ElementTree

import numpy as np
import onnx
import onnxruntime
import pytest
from click.testing import CliRunner

import workbench as wb
from tests.support import control, examples
from tests.support.faults import faults_at
from tests.support.scanning import clipped, mixed, sample, through, two_faults
from workbench.cli import main
from workbench.scanning import examiner, tally
from workbench.scanning.samples import sample_paths


def scan(*arguments, **options):
    return wb.scan(*arguments, workers=1, **options)


def test_failures_are_grouped_by_node_and_only_they_are_traced(monkeypatch):
    traced, run_job = [], examiner.run_job
    monkeypatch.setattr(examiner, "run_job", lambda job: traced.append(job) or run_job(job))
    samples, causes = mixed()
    result = scan(two_faults(), samples)
    assert (result.ok, result.status, result.count, result.causes) == (False, "fails", 60, causes)
    assert result.failing == sorted(causes["log"] + causes["exp"]) == result.worst(len(traced))
    assert result.explain(5).findings[0].node == "exp" and result.explain(0).ok
    assert "13 of 60 samples failed, from 2 causes" in repr(result) and '9 at Log "log"' in repr(result)


def awkward_graphs():
    for op in ("Log", "Sqrt", "Exp", "Reciprocal", "Identity", "Softmax"):
        for end in ("Identity", "ArgMax", "Sigmoid", "Relu", "SequenceConstruct"):
            b = wb.Builder(f"{op} {end}")
            yield b.build(getattr(b, end)(getattr(b, op)(b.input("x", ("batch", 2)))))
    b = wb.Builder("gather")
    yield b.build(b.Gather(np.ones(3, np.float32), b.Cast(b.input("x", ("batch", 2)), to=onnx.TensorProto.INT64)))


def test_a_sample_fails_exactly_if_its_run_does():
    samples = [*map(sample, (1, 0, -1, 200, np.nan, np.inf, -np.inf)), {"x": np.ones((1, 3))}, {"x": np.ones(2)}]
    for graph in awkward_graphs():
        expected = [at for at, each in enumerate(samples) if not wb.run(graph, each).ok]
        result = scan(graph, samples)
        assert (result.failing, result.count, result.inconclusive) == (expected, len(samples), {}), graph.name


def spoiled(inputs):
    """The inputs, and then with one element of one of them out of the ordinary."""
    yield inputs
    for name in (name for name, array in inputs.items() if array.dtype.kind == "f" and array.size):
        for value in (np.nan, np.inf, -np.inf, 1e30):
            (changed := np.array(inputs[name])).put(0, value)
            yield {**inputs, name: changed}


@pytest.mark.parametrize("case", [*(name for name in control.CASES if name != "while"), "rnn", "running_sum"])
def test_so_it_is_with_bodies_and_loops(case):
    graph = wb.load(control.parsed(control.CASES[case][0])) if case in control.CASES else getattr(examples, case)()
    samples = [*spoiled(control.CASES[case][1] if case in control.CASES else wb.run(graph).inputs)]
    expected = [at for at, each in enumerate(samples) if not wb.run(graph, each).ok]
    assert scan(graph, samples).failing == scan(graph, samples, graph).failing == expected


@pytest.mark.parametrize("healthy", [examples.mlp(), examples.cnn()], ids=["mlp", "cnn"])
def test_planted_faults_get_the_verdict_and_the_culprit_of_compare(healthy):
    random, given = np.random.default_rng(0), wb.run(healthy).inputs
    samples = [{name: (each * size).astype(each.dtype) for name, each in given.items()} for size in (1, 0, -1e-3)]
    nodes = [node for node in healthy.nodes if "pads" in node.attributes or node.op not in ("Conv", "MaxPool")]
    for _, graph in (fault for node in nodes for fault in faults_at(healthy, node, random)):
        comparisons = dict(enumerate(wb.compare(graph, healthy, each) for each in samples))
        result = scan(graph, samples, healthy)
        assert result.failing == [at for at, each in comparisons.items() if not (each.ok and each.trace.ok)]
        blamed = {at: node for node, positions in result.causes.items() for at in positions}
        assert all(blamed[at] == each.culprit for at, each in comparisons.items() if each.status == "differs")


def test_a_fault_in_an_input_goes_by_its_name():
    result = scan(two_faults(), [sample(np.nan), {"x": np.ones((1, 3))}])
    assert result.causes == {"x": [0, 1]} and 'at the input "x"' in repr(result)


def function_with_inner(inputs):
    clip = np.minimum(inputs["x"], np.float32(5))
    return {"clip": clip, "y": clip.argmax(1, keepdims=True)}


@pytest.mark.parametrize(
    "end, reference",
    [
        ("Sqrt", clipped(5)),
        ("Sqrt", lambda inputs: np.sqrt(np.minimum(inputs["x"], 5))),
        ("Sqrt", wb.with_precision(clipped(5), "float16")),
        ("ArgMax", clipped(5, "ArgMax")),
        ("ArgMax", function_with_inner),
    ],
)
def test_a_sample_fails_exactly_if_its_comparison_does_also_where_the_outputs_agree(end, reference):
    graph, samples = clipped(6, end), [*map(sample, (2, 5, 5.0002, 5.0009, 5.003, 5.5, 9, 3))]
    comparisons = [wb.compare(graph, reference, each) for each in samples]
    result = scan(graph, samples, reference)
    assert result.failing == [at for at, each in enumerate(comparisons) if not each.ok] and 6 in result.failing
    assert all(comparisons[at].culprit == node for node, positions in result.causes.items() for at in positions)
    assert result.errors.tolist() == [each.rows[-1].accumulated.relative for each in comparisons]
    assert result.explain(6).culprit == comparisons[6].culprit


def test_samples_that_agree_are_not_diagnosed_and_are_ranked_by_error(monkeypatch):
    monkeypatch.setattr(examiner, "compare_runs", None)
    result = scan(clipped(6), [*map(sample, (2, 5.0001, 5.0003, 5.0002))], clipped(5))
    assert result.ok and result.worst(3) == [2, 3, 1]
    assert scan(clipped(6), [sample(5.1)], clipped(5), tolerance=0.1).ok


def test_small_scores_are_not_lost_beside_large_boxes():
    b = wb.Builder("boxes")
    x = b.input("x", (40,))
    graph = b.build(b.Concat(b.Mul(x, np.float32(1e3)), b.Mul(b.Slice(x, [0], [4]), np.float32(0.5)), axis=0))
    reference, inputs = lambda each: np.concatenate([each["x"] * 1e3, each["x"][:4] * 0.51]), {"x": np.ones(40)}
    assert not wb.compare(graph, reference, inputs).ok and scan(graph, [inputs], reference).failing == [0]


@pytest.mark.parametrize("as_session", [False, True])
def test_a_wrong_kernel_is_found_against_onnxruntime(as_session, tmp_path):
    wb.save(clipped(50), path := tmp_path / "model.onnx")
    wb.register("Sqrt", kernel=lambda x: np.sqrt(np.minimum(x, 9)))
    reference = onnxruntime.InferenceSession(path) if as_session else "onnxruntime"
    assert scan(path, map(sample, (1, 16, 4, 25)), reference).causes == {"y": [1, 3]}


def test_a_nan_on_both_sides_still_fails():
    assert scan(two_faults(), [sample(1), sample(-1)], two_faults()).causes == {"log": [1]}


def test_what_was_not_compared_is_not_ok():
    b = wb.Builder("random")
    random = b.build(b.RandomNormalLike(b.input("x", ("batch", 2))))
    for graph, reference in [
        (two_faults(), lambda inputs: 1 / 0),
        (two_faults(), lambda inputs: None),
        (two_faults(), lambda inputs: {}),
        (two_faults(), "stored"),
        (random, lambda inputs: inputs["x"]),
    ]:
        result = scan(graph, [sample(1)], reference)
        assert (result.ok, result.status, result.failing, [*result.inconclusive]) == (False, "inconclusive", [], [0])
    assert not scan(two_faults(), []).ok and "no sample ran" in repr(scan(two_faults(), iter([])))


def test_an_unreadable_sample_is_named_and_the_scan_goes_on(tmp_path):
    (tmp_path / "more").mkdir()
    for name, value in {"2": 1, "10": -1, "more/1": 200, ".hidden": -1}.items():
        np.savez(tmp_path / f"{name}.npz", **sample(value), label=3)
    (tmp_path / "3.npz").write_bytes((tmp_path / "2.npz").read_bytes()[:50])
    np.savez(tmp_path / "4.npz", image=np.ones(2))
    (tmp_path / "README.txt").write_text("Not a sample.")
    (tmp_path / "more" / "circle").symlink_to(tmp_path)
    result = scan(two_faults(), tmp_path)
    assert (result.count, result.causes, [*result.unreadable]) == (3, {"log": [3], "exp": [4]}, [1, 2])
    assert result.name(3) == str(tmp_path / "10.npz") and not result.explain(3).ok
    assert all(words in repr(result) for words in ("3.npz", "4.npz", 'lacks the input "x"', '"label"'))
    with pytest.raises(wb.WorkbenchError, match=r"3\.npz"):
        result.explain(1)
    assert scan(two_faults(), [sample(1), None, "text", object()]).status == "inconclusive"


def test_data_sets_are_compared_with_their_stored_outputs(tmp_path):
    for at, (value, result) in enumerate([(4, 2), (9, 2), (1, 1)]):
        (folder := tmp_path / f"test_data_set_{at}").mkdir()
        for role, each in (("input", value), ("output", result)):
            onnx.save_tensor(onnx.numpy_helper.from_array(sample(each)["x"]), folder / f"{role}_0.pb")
    alone, compared = scan(clipped(50), tmp_path), scan(clipped(50), tmp_path, "stored")
    assert alone.ok and alone.count == 3 and '"stored"' in repr(alone)
    assert compared.failing == [1] and not compared.inconclusive and compared.explain(1).status == "differs"


@pytest.mark.parametrize("folder", ["data", "test_data_set_0"])
def test_a_data_set_hides_no_sample_that_lies_in_it(tmp_path, folder):
    (folder := tmp_path / folder).joinpath("more").mkdir(parents=True)
    for role in ("input", "output"):
        onnx.save_tensor(onnx.numpy_helper.from_array(sample(1)["x"]), folder / f"{role}_0.pb")
    np.savez(folder / "a.npz", **sample(-1))
    np.savez(folder / "more" / "b.npz", **sample(200))
    for given in (tmp_path, folder):
        result = scan(two_faults(), given)
        assert (result.count, result.causes, result.unreadable) == (3, {"log": [1], "exp": [2]}, {})
    assert sample_paths(folder, tmp_path, folder / "a.npz") == sample_paths(folder)


def test_labels_are_left_out_beside_named_inputs_and_beside_a_wrong_shape():
    result = scan(two_faults(), [(sample(1), 0), [sample(-1), "cat"], (np.ones((2, 2, 2)), 0)])
    assert (result.causes, result.unreadable) == ({"log": [1], "x": [2]}, {}) and '"item 1"' in repr(result)


class Augmented:
    """Its second sample is bad only the first time, as by a random crop."""

    def __init__(self):
        self.values = [iter([1, 1]), iter([-1, 1])]

    def __len__(self):
        return 2

    def __getitem__(self, at):
        return sample(next(self.values[at]))


def test_a_sample_that_is_made_at_random_is_not_explained_by_another(monkeypatch):
    assert scan(two_faults(), Augmented()).explain(1).findings[0].node == "log"
    monkeypatch.setattr(tally._Kept, "offer", lambda *_: None)
    with pytest.raises(wb.WorkbenchError, match="no longer fails"):
        scan(two_faults(), Augmented()).explain(1)


def test_a_column_with_labels_of_its_own_goes_by_position():
    class Series:
        dtype, rows = object, ((7, sample(1)), (0, sample(-1)))

        def keys(self):
            return dict(self.rows).keys()

        def __len__(self):
            return 2

        def __getitem__(self, label):
            return dict(self.rows)[label]

        def __iter__(self):
            return (row for _, row in self.rows)

    result = scan(two_faults(), Series())
    assert (result.count, result.failing) == (2, [1])


def test_any_row_of_an_array_can_be_explained():
    rows = np.arange(1, 151, dtype=np.float32).reshape(-1, 1, 1) * np.ones((10_000, 2), np.float32)
    assert scan(clipped(500), rows).explain(140).inputs["x"].max() == 141


def test_a_generator_may_use_its_memory_again_and_may_raise():
    def samples():
        buffer = np.ones((1, 2), np.float32)
        for value in (1, -1, 2):
            buffer[0, 1] = value
            yield buffer, 7
        raise OSError("the disk is gone")

    result = scan(two_faults(), samples())
    assert (result.count, result.failing) == (3, [1]) and result.explain(1).inputs["x"][0, 1] == -1
    assert "the disk is gone" in result.unreadable[3] and "may have been more" in repr(result)


def test_samples_are_streamed_and_the_telling_ones_are_kept(monkeypatch):
    monkeypatch.setattr(tally._Kept, "_FAILING_BYTES", 2**20)
    monkeypatch.setattr(tally._Kept, "_WORST_BYTES", 2**20)
    samples = ({"x": np.full((50_000, 2), 200 if at == 290 else -1 if at % 9 else 1, np.float32)} for at in range(300))
    tracemalloc.start()
    result = scan(two_faults(), samples)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6  # Of 120 MB.
    assert result.explain(290).findings[0].node == "exp" and not result.explain(result.worst()[-1]).ok
    with pytest.raises(wb.WorkbenchError, match="was not kept"):
        result.explain(279)


def test_an_interrupt_returns_what_is_done_which_is_not_ok():
    def kernel(x):
        if x.max() == 3:
            raise KeyboardInterrupt
        return x

    wb.register("Own", kernel=kernel)
    result = scan(through("Own"), map(sample, (1, 2, 3, 4)))
    assert (result.count, result.ok, result.interrupted) == (2, False, True) and "interrupted" in repr(result)


@pytest.mark.parametrize(
    "arguments, options, words",
    [
        ((sample(1),), {}, "list of dicts"),
        ((3,), {}, "not int"),
        (("no such folder",), {}, "no file or folder"),
        (([], {"y": np.ones(2)}), {}, '"stored"'),
        (([], "onnxrutime"), {}, "onnxruntime"),
        (([],), {"client": "an address"}, "Client"),
        (([],), {"workers": 0}, "workers"),
        (([],), {"tolerance": 0.1}, "reference"),
    ],
)
def test_a_wrong_call_says_what_is_wrong(arguments, options, words):
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.scan(two_faults(), *arguments, **options)


def test_the_command_gives_json_junit_and_the_statuses_of_compare(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    wb.save(two_faults(), "model.onnx")
    np.savez("good.npz", **sample(1))
    np.savez("<bad>\x01.npz", **sample(-1))

    def command(*arguments):
        return CliRunner().invoke(main, ["scan", "model.onnx", *arguments])

    assert command("good.npz").exit_code == command("good.npz", "--reference", "model.onnx").exit_code == 0
    assert command("good.npz", "--reference", "stored").exit_code == 3
    result = command(".", "--json", "--junit", "report.xml")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["failing"], report["causes"][0]["node"]) == (1, [0], "log")
    (tmp_path / "torn.npz").write_bytes(b"PK")
    assert command(".", "--junit", "report.xml").exit_code == 2
    suite = ElementTree.parse("report.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "errors")] == ["3", "1", "1"]
    cases = {case.get("name"): [each.tag for each in case] for case in suite}
    assert cases == {r"<bad>\x01.npz": ["failure"], "good.npz": [], "torn.npz": ["error"]}
    assert command(".", "--junit", "good.npz").exit_code == 2 and np.load("good.npz")["x"].shape == (1, 2)


@pytest.mark.parametrize(
    "call",
    [
        "lost.onnx good.npz",
        "model.onnx lost.npz",
        "model.onnx good.npz --reference lost.onnx",
        "model.onnx good.npz --workers 0",
        "model.onnx good.npz --no-such-option",
        "model.onnx",
    ],
)
@pytest.mark.parametrize("option", ["--junit report.xml", "--junit=report.xml"])
def test_an_unusable_call_leaves_no_earlier_pass(call, option, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    wb.save(two_faults(), "model.onnx")
    np.savez("good.npz", **sample(1))
    for arguments, status, errors in (("model.onnx good.npz", 0, "0"), (call, 2, "1")):
        result = CliRunner().invoke(main, f"scan {arguments} {option} --json")
        assert (result.exit_code, ElementTree.parse("report.xml").find("testsuite").get("errors")) == (status, errors)
    assert not result.stdout


@pytest.mark.models
def test_a_loader_with_labels_against_a_module():
    import torch

    class Clipped(torch.nn.Module):
        def forward(self, rows):
            return rows.clamp(max=5).sqrt()

    rows = torch.tensor([[1.0, 9 if at == 13 else 2] for at in range(20)])
    data = torch.utils.data.TensorDataset(rows, torch.zeros(20))
    loader = torch.utils.data.DataLoader(data, batch_size=2, shuffle=True)
    assert scan(clipped(6), loader).ok and scan(clipped(5), loader, Clipped()).count == 10
    for workers in (1, 2):
        result = wb.scan(clipped(6), loader, Clipped(), workers=workers)
        assert [*result.causes] == ["clip"] and not result.inconclusive
        assert [result.explain(at).trace.inputs["x"].max() for at in result.failing] == [9]


@pytest.mark.models
def test_what_a_module_takes_for_its_arguments():
    import torch

    class Scaled(torch.nn.Module):
        def forward(self, x, scale=1):
            return x.sqrt() * scale

    class Keyed(torch.nn.Module):
        def forward(self, batch):
            return batch["x"].sqrt()

    x, label = torch.ones(1, 2), torch.tensor([3])
    assert scan(clipped(5), [({"x": x}, label)], Scaled()).ok and scan(clipped(5), [({"x": x},)], Keyed()).ok
    assert 'Only the reference was given "scale"' in repr(scan(clipped(5), [(x, label)], Scaled()))


def test_a_nan_is_located_though_the_reference_gives_only_outputs():
    b = wb.Builder("log")
    graph = b.build(y=b.Log(b.input("x", (1,)), name="log") * 2 + 1)
    result = wb.scan(graph, [{"x": [x], "y": [1.0]} for x in (1, -1, 2)], "stored", workers=1)
    assert result.causes == {"log": [1], None: [2]}
    assert "The fault could not be located" in repr(result)
