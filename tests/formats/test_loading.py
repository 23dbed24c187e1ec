"""Models as people really have them."""

import importlib.util
import os
import pickle
import re
import sys
import tracemalloc
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

import workbench as wb
from tests.support.control import CASES, LOCAL, NESTED, parsed
from tests.support.examples import from_text, only_finding
from workbench.formats.onnx.save import to_model
from workbench.graph import nesting


def model_of(nodes, weights=(), inputs=("x",), shape=(2,), opsets=(("", 17),), **options):
    def declared(names):
        return [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name in names]

    initializers = [numpy_helper.from_array(np.float32(array), name) for name, array in dict(weights).items()]
    graph = helper.make_graph(nodes, "g", declared(inputs), declared(["y"]), initializers)
    imports = [helper.make_opsetid(*opset) for opset in opsets]
    return helper.make_model(graph, opset_imports=imports, **{"ir_version": 8, **options})


def test_nodes_in_any_order_and_with_any_names_run():
    names = ["", "", "twice", "twice", "twice_1", "层", '"</script><b>$x', "Neg_1"]
    tensors = ["x", *(f"张量 '{index}'" for index in range(7)), "y"]
    nodes = [helper.make_node("Neg", tensors[i : i + 1], [tensors[i + 1]], name) for i, name in enumerate(names)]
    graph = wb.load(model_of(nodes[::-1]))
    trace = wb.run(graph, [1, 2])
    assert (trace.ok, trace.value("y").tolist()) == (True, [1, 2])
    assert len({node.name for node in graph.nodes} - {""}) == 8
    assert set(names) - {""} <= {node.name for node in graph.nodes}
    assert trace.order() == [node.name for node in reversed(graph.nodes)]


def refusers(model):
    found = set()
    for name, accept in {
        "onnxruntime": lambda: onnxruntime.InferenceSession(model.SerializeToString()),
        "onnx.checker": lambda: onnx.checker.check_model(model),
    }.items():
        try:
            accept()
        except Exception:
            found.add(name)
    return found


@pytest.mark.parametrize("where", ["graph", "branch", "function"])
@pytest.mark.parametrize(
    ("names", "step", "faulty"),
    [(["", ""], 1, False), (["if", "b"], 1, False), (["a", "a"], 1, True), (["a", "b"], -1, True)],
)
def test_a_warning_says_who_refuses_the_file(names, step, faulty, where):
    last, options = "y" if where == "graph" else "inner", {}
    nodes = [helper.make_node("Neg", ["x"], ["t"], names[0]), helper.make_node("Abs", ["t"], [last], names[1])][::step]
    if where == "function":
        function = helper.make_function("local", "F", ["x"], [last], nodes, [helper.make_opsetid("", 17)])
        options = {"functions": [function], "opsets": [("", 17), ("local", 1)]}
        nodes = [helper.make_node("F", ["x"], ["y"], domain="local")]
    if where == "branch":
        body = helper.make_graph(nodes, "body", [], [helper.make_tensor_value_info(last, onnx.TensorProto.FLOAT, [2])])
        yes = helper.make_node("Constant", [], ["yes"], value=numpy_helper.from_array(np.array(True)))
        nodes = [yes, helper.make_node("If", ["yes"], ["y"], "if", then_branch=body, else_branch=body)]
    trace = wb.run(wb.load(model := model_of(nodes, **options)), [1, -2])
    assert (trace.ok, trace.value("y").tolist()) == (True, [1, 2])
    named = {who for finding in trace.findings for who in re.findall(r"onnxruntime|onnx.checker", finding.message)}
    assert named == refusers(model)
    assert bool(named) == faulty
    assert where == "function" or not refusers(to_model(trace.graph))


def test_an_opset_that_onnx_does_not_know_is_a_warning():
    newest, nodes = onnx.defs.onnx_opset_version(), [helper.make_node("Neg", ["x"], ["y"])]
    assert not wb.run(wb.load(model_of(nodes, opsets=[("", newest), ("vendor", 999)]))).findings
    trace = wb.run(wb.load(model_of(nodes, opsets=[("", newest + 1)])))
    assert trace.ok
    assert f"opset {newest + 1}, and the installed onnx knows them only up to {newest}" in only_finding(trace).message


def test_a_description_in_another_encoding_does_no_harm():
    node = helper.make_node("Neg", ["x"], ["y"], doc_string="caf_.py(3): forward")
    graph = wb.load(model_of([node]).SerializeToString().replace(b"caf_", "café".encode("latin-1")))
    assert graph.nodes[0].source == "caf\ufffd.py:3"


def test_weights_that_are_listed_as_inputs_are_weights_and_may_be_overridden():
    nodes = [helper.make_node("Mul", ["x", "w"], ["y"])]
    graph = wb.load(model_of(nodes, {"w": [2, 3]}, ["x", "w"], opsets=[("", 8)], ir_version=3))
    assert (graph.inputs, graph.parameters) == (("x",), ("w",))
    assert wb.run(graph, [1, 1]).value("y").tolist() == [2, 3]
    assert wb.run(graph, {"x": [1, 1], "w": [5, 6]}).value("y").tolist() == [5, 6]


def test_an_empty_name_is_no_edge():
    nodes = [
        helper.make_node("Clip", ["x", "", "top"], ["clipped"], "clip"),
        helper.make_node("Dropout", ["clipped"], ["y", ""], "drop"),
    ]
    trace = wb.run(wb.load(model_of(nodes, {"top": 1})), [-3, 3], backward=True)
    assert (trace.findings, trace.value("y").tolist()) == ([], [-3, 1])
    assert [counter.tensor for counter in trace.counters("clip")] == ["x", "top"]


def test_a_stale_output_shape_is_a_warning():
    trace = wb.run(from_text("y = Relu(x)", "(float[2] x) => (float[7] y)"))
    assert (trace.ok, only_finding(trace).severity, trace.value("y").shape) == (True, "warning", (2,))


def fused_matmul():
    node = helper.make_node("TransposeMatMul", ["x", "x"], ["y"], "fused", domain="com.microsoft", alpha=2.0, transB=1)
    return wb.load(model_of([node], shape=(2, 2), opsets=[("", 17), ("com.microsoft", 1)]))


def test_a_vendor_operator_runs_through_onnxruntime():
    trace = wb.run(fused_matmul(), [[1, 2], [3, 4]])
    assert trace.value("y").tolist() == [[10, 22], [22, 50]]
    assert [candidate.kernel for candidate in trace.kernels("fused") if candidate.matches] == ["onnxruntime"]


def test_without_onnxruntime_it_is_unsupported(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert importlib.util.find_spec("onnxruntime") is None
    finding = only_finding(wb.run(fused_matmul()))
    assert (finding.kind, finding.node) == ("unsupported", "fused")
    assert "pip install onnxruntime" in finding.message


WEIGHT = np.arange(2048, dtype=np.float32)


@pytest.fixture
def external(tmp_path):
    (folder := tmp_path / "model").mkdir()
    nodes = [helper.make_node("Relu", ["x"], ["r"], "relu"), helper.make_node("Add", ["r", "w"], ["y"], "add")]
    onnx.save(
        model_of(nodes, {"w": WEIGHT}, shape=(2048,)), folder / "m.onnx", save_as_external_data=True, location="w.bin"
    )
    return folder / "m.onnx"


@pytest.mark.parametrize("content", [bytes(WEIGHT.nbytes), b"", None], ids=["written over", "cut", "deleted"])
def test_nothing_changes_with_the_files_that_it_came_from(external, content):
    np.save(inputs := external.with_name("x.npy"), WEIGHT)
    np.savez(dump := external.with_name("dump.npz"), y=2 * WEIGHT)
    graph = wb.load(external)
    trace, debugger, held = wb.run(graph, inputs), wb.debug(graph, inputs), graph.weights["w"]
    comparison = wb.compare(trace, dump)
    trace.save(saved := external.with_name("run.wbtrace"))
    opened = wb.open_trace(saved)
    for file in list(external.parent.iterdir()):
        file.unlink() if content is None else file.write_bytes(content)
    debugger.resume()
    np.testing.assert_array_equal(held, WEIGHT)
    np.testing.assert_array_equal(comparison.arrays("y")[1], 2 * WEIGHT)
    for each in trace, debugger.trace, opened, wb.run(graph, WEIGHT), wb.run(opened.graph, WEIGHT):
        np.testing.assert_array_equal([each.value(name) for name in "xwy"], [WEIGHT, WEIGHT, 2 * WEIGHT])


def test_the_weights_may_have_a_name_in_latin_1(external):
    external.with_name("w.bin").rename(external.with_name(os.fsdecode(b"\xe9.bin")))
    external.write_bytes(external.read_bytes().replace(b"w.bin", b"\xe9.bin"))
    np.testing.assert_array_equal(wb.load(external).weights["w"], WEIGHT)


def stored_at(external, offsets, length):
    """The model with weights that take `length` bytes of w.bin from each offset."""
    model = onnx.load(external, load_external_data=False)
    del model.graph.initializer[:]
    for at, offset in enumerate(offsets):
        weight = model.graph.initializer.add(name=f"w{at}", dims=[length // 4], data_type=1, data_location=1)
        for key, value in {"location": "w.bin", "offset": offset, "length": length}.items():
            weight.external_data.add(key=key, value=str(value))
    external.write_bytes(model.SerializeToString())
    return external


def test_loading_takes_about_the_size_of_the_weights(external):
    external.with_name("w.bin").write_bytes(bytes(2**23 + 1))
    stored_at(external, [1, 1, 2**22 + 1], 2**22)  # Tied, and not aligned.
    tracemalloc.start()
    wb.load(external)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.1 * 2**23


def test_a_small_file_cannot_stand_for_many_weights(external):
    with pytest.raises(wb.WorkbenchError, match="over 4 times"):
        wb.load(stored_at(external, range(100), 4096))


@pytest.mark.parametrize(
    ("content", "words"),
    [(None, "No such file"), (b"", "cut short"), (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS")],
)
def test_a_model_without_its_weights_opens_and_a_run_names_the_file(external, content, words):
    weights = external.with_name("w.bin")
    weights.unlink() if content is None else weights.write_bytes(content)
    graph = wb.load(external)
    assert wb.infer_dims(graph).shape("y") == (2048,)
    assert wb.show(graph).selection == "add"
    trace = wb.run(graph)
    assert only_finding(wb.infer_dims(graph)).message.startswith(f'"{weights}"')
    assert only_finding(trace).message.startswith(f'"{weights}"')
    assert words in only_finding(trace).message
    assert trace.order() == ["relu"]
    assert wb.run(graph, {"x": WEIGHT, "w": WEIGHT}).ok
    with pytest.raises(wb.WorkbenchError, match="was not loaded"):
        wb.save(graph, external.with_name("copy.onnx"))


@pytest.mark.parametrize("location", ["../w.bin", "..\\w.bin", "{outside}", "link.bin"])
def test_weights_outside_the_folder_are_refused(external, tmp_path, location):
    outside = external.with_name("w.bin").rename(tmp_path / "w.bin")
    external.with_name("link.bin").symlink_to(outside)
    model = onnx.load(external, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location.format(outside=outside)
    external.write_bytes(model.SerializeToString())
    with pytest.raises(wb.WorkbenchError, match="outside the model's folder"):
        wb.load(external)


def test_a_download_cache_may_link_both_files_into_one_folder(external, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in "m.onnx", "w.bin":
        (snapshot / name).symlink_to(external.with_name(name))
    assert wb.run(wb.load(snapshot / "m.onnx")).ok


def test_weights_are_found_beside_a_model_that_is_linked_to(external, tmp_path):
    (link := tmp_path / "latest.onnx").symlink_to(external)
    np.testing.assert_array_equal(wb.load(link).weights["w"], WEIGHT)


def test_weights_are_found_in_a_folder_that_windows_wrote(external):
    (folder := external.with_name("a")).mkdir()
    external.with_name("w.bin").rename(folder / "bin")
    external.write_bytes(external.read_bytes().replace(b"w.bin", rb"a\bin"))
    np.testing.assert_array_equal(wb.load(external).weights["w"], WEIGHT)


ANNEXED = ".git/annex/objects/{0}/Zz/SHA256E-s1--{0}/SHA256E-s1--{0}"


@pytest.mark.parametrize(
    ("model", "weights", "opens"),
    [
        ("blobs/aa/" + "a" * 64, "blobs/bb/" + "b" * 64, True),
        ("repo/blobs/" + "a" * 40, "blobs/bb/" + "b" * 64, True),
        ("blobs/aa/" + "a" * 64, "repo/blobs/" + "b" * 64, True),
        ("repo/" + ANNEXED.format("aa"), "repo/" + ANNEXED.format("bb"), True),
        ("repo/snapshots/1/real.onnx", "repo/" + ANNEXED.format("bb"), True),
        ("blobs/aa/" + "a" * 64, "token", False),
        ("blobs/aa/" + "a" * 64, "blobs/bb/secret", False),
        ("blobs/aa/" + "a" * 64, "other/blobs/" + "b" * 64, False),
        ("repo/" + ANNEXED.format("aa"), "repo/.git/config", False),
        ("repo/" + ANNEXED.format("aa"), "other/" + ANNEXED.format("bb"), False),
    ],
    ids=range(10),
)
def test_links_may_lead_into_the_store_of_a_cache_and_nowhere_else(external, tmp_path, model, weights, opens):
    (snapshot := tmp_path / "repo/snapshots/1").mkdir(parents=True)
    for name, stored in {"m.onnx": tmp_path / model, "w.bin": tmp_path / weights}.items():
        stored.parent.mkdir(parents=True, exist_ok=True)
        (snapshot / name).symlink_to(os.path.relpath(external.with_name(name).rename(stored), snapshot))
    if opens:
        np.testing.assert_array_equal(wb.load(snapshot / "m.onnx").weights["w"], WEIGHT)
        (tmp_path / weights).unlink()
        assert "Fetch the file that it links to" in only_finding(wb.run(wb.load(snapshot / "m.onnx"))).message
    else:
        with pytest.raises(wb.WorkbenchError, match="outside the model's folder"):
            wb.load(snapshot / "m.onnx")


def test_large_weights_are_read_beside_the_message(tmp_path):
    weights = {"w": np.random.default_rng(0).random((3, 2**19)), "small": [1], "v": np.arange(2**19)}
    model = model_of([helper.make_node("Sum", ["x", *weights], ["y"])], weights, shape=(1,))
    (tmp_path / "m.onnx").write_bytes(content := model.SerializeToString())
    for graph in wb.load(tmp_path / "m.onnx"), wb.load(content):
        for name, array in weights.items():
            np.testing.assert_array_equal(graph.weights[name], np.float32(array), strict=True)
    with pytest.raises(wb.WorkbenchError, match="cut short"):
        wb.load(content[: len(content) // 2])


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


def test_a_file_that_is_no_model_is_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "zip", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(Trap()))
    kinds = {
        "PyTorch checkpoint": (tmp_path / "zip").read_bytes(),
        "Python pickle": pickle.dumps(Trap()),
        "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n",
        "web page": b"\xef\xbb\xbf\r\n<!DOCTYPE html><html>",
        "safetensors": b'\x10\0\0\0\0\0\0\0{"__metadata__":',
        "TensorFlow Lite": b"\x1c\0\0\0TFL3\0\0",
        "TensorFlow model": b"\n2\n\x01x\x12\x0bPlaceholder*",
        "empty": b"",
    }
    for words, content in kinds.items():
        (tmp_path / "m.onnx").write_bytes(content)
        for read in wb.load, lambda path: wb.run(from_text("y = Relu(x)"), path):
            with pytest.raises(wb.WorkbenchError, match=words):
                read(tmp_path / "m.onnx")


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("name", ["m.json", "m.txtpb", "m.onnxtxt"])
def test_a_model_written_as_text_is_named_with_a_remedy_that_works(name, tmp_path):
    onnx.save(model_of([helper.make_node("Neg", ["x"], ["y"])]), tmp_path / name)
    with pytest.raises(wb.WorkbenchError, match=r"wb\.load\(onnx\.load"):
        wb.load(tmp_path / name)
    assert wb.run(wb.load(onnx.load(tmp_path / name))).ok


def test_a_folder_of_models_lists_them(external):
    with pytest.raises(wb.WorkbenchError, match=r'Name a file in it: "m\.onnx"'):
        wb.load(external.parent)


def test_every_path_may_have_a_tilde_and_spaces(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    np.save(tmp_path / "my é.npy", [1, -2])
    wb.save(from_text("y = Neg(x)"), "~/my é.onnx")
    wb.run(wb.load("~/my é.onnx"), "~/my é.npy").save("~/my é.wbtrace")
    assert wb.open_trace("~/my é.wbtrace").value("y").tolist() == [-1, 2]


def test_a_path_that_is_no_file_is_named(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, words in {
        "none": "No such file",
        ".": "a folder",
        "pipe": "a device",
        "a\0": "no path",
        "n" * 300: "long",
    }.items():
        with pytest.raises(wb.WorkbenchError, match=words):
            wb.load(tmp_path / name)


def test_a_model_that_is_cut_anywhere_is_never_taken_for_whole():
    content = parsed(NESTED).SerializeToString()
    for end in range(1, len(content)):
        try:
            graph = wb.load(content[:end])
        except wb.WorkbenchError:
            continue
        assert not wb.run(graph, CASES["nested"][1]).ok  # Cut between two fields, it only lacks its function.


@settings(max_examples=80)
@given(st.sampled_from(["nested", "scan", "functions", "counted"]), st.integers(0, 10**6), st.integers(0, 255))
def test_a_damaged_model_gives_findings_or_one_error(name, position, byte):
    content = bytearray(parsed(CASES[name][0]).SerializeToString())
    content[position % len(content)] = byte
    try:
        trace = wb.run(wb.load(content), backward=True, limits=wb.Limits(firings=20))
    except wb.WorkbenchError:
        return
    assert not trace.ok or len(trace.outputs) == len(trace.graph.outputs)


def calls(depth, width):
    """Each function calls the next one `width` times."""

    def body(level):
        op = f"local.F{level + 1}" if level + 1 < depth else "Neg"
        return " ".join(f"t{i + 1} = {op}(t{i})" for i in range(width))

    functions = " ".join(f"{LOCAL} F{level} (t0) => (t{width}) {{ {body(level)} }}" for level in range(depth))
    return parsed(f"g (float x) => (float y) {{ y = local.F0(x) }} {functions}")


def test_functions_may_nest_up_to_the_limit():
    assert wb.run(wb.load(calls(24, 1)), 2, backward=True).grad("x") == -1
    with pytest.raises(wb.WorkbenchError, match="more than 24 deep"):
        wb.load(calls(25, 1))


@pytest.mark.parametrize("depth", [25, 40])
def test_branches_nested_past_the_limit_are_refused(depth):
    model = model_of([], inputs=["x", "c"])
    graph = model.graph
    for _ in range(depth):
        graph = graph.node.add(op_type="If", input=["c"], output=["y"]).attribute.add(name="then_branch", type=5).g
        graph.output.add(name="y")
    for source in model, model.SerializeToString():
        with pytest.raises(wb.WorkbenchError, match="more than 24 deep"):
            wb.load(source)


def test_a_small_file_that_stands_for_too_many_nodes_is_refused():
    with pytest.raises(wb.WorkbenchError, match="past the limit of 1,000,000"):
        wb.load(calls(20, 10))


def test_too_many_nodes_are_refused_however_the_graph_was_made(monkeypatch):
    monkeypatch.setattr(nesting, "MOST_NODES", 1)
    b = wb.Builder()
    graph = b.build(b.Neg(b.Neg(b.input("x", (2,)))))
    for use in wb.run, wb.infer_dims, lambda _: from_text("a = Neg(x)  y = Neg(a)"):
        with pytest.raises(wb.WorkbenchError, match="at least 2 nodes"):
            use(graph)


def test_a_function_that_calls_itself_is_refused():
    with pytest.raises(wb.WorkbenchError, match="calls itself"):
        wb.load(parsed(f"g (float x) => (float y) {{ y = local.F(x) }} {LOCAL} F (a) => (b) {{ b = local.F(a) }}"))


def test_a_path_stands_for_its_graph(tmp_path):
    b = wb.Builder()
    wb.save(b.build(y=b.input("x", ()) * b.parameter("w", np.float32(3))), path := tmp_path / "m.onnx")
    fed = {"x": 2}
    assert wb.run(str(path), fed).outputs["y"] == 6
    assert wb.debug(path, fed).next_node and wb.infer_dims(path).shape("y") == ()
    assert wb.run(wb.differentiate(path).graph, fed).value("d(w)") == 2
    assert wb.check_gradients(path).ok and wb.place(path, ["numpy"]).ok and wb.plan_memory(path).arena_bytes
    assert wb.train(path, fed, 1, wb.SGD(lr=0.5), progress=False).graph.weights["w"] == 2
    assert wb.run(wb.with_precision(path), fed).outputs["y"].dtype == np.float16
    wb.save_golden(path, tmp_path / "golden.npz", fed, 1)
    assert wb.compare(path, tmp_path / "golden.npz").ok
    assert wb.place(path, wb.CostTable.measure(path, backends="numpy")).ok
    assert repr(wb.show(str(path))) == repr(wb.show(wb.load(path)))
    assert "Mul" in wb.to_graphviz(path).source
    wb.save(path, tmp_path / "copy.onnx")
    with pytest.raises(wb.WorkbenchError, match="would be lost"):
        wb.save(path, path)
    with pytest.raises(wb.WorkbenchError, match="Cannot read"):
        wb.run(tmp_path / "missing.onnx")
