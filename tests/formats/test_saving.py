import copy
import pickle

import ml_dtypes
import numpy as np
import onnx
import pytest

import workbench as wb
from tests.support import examples
from tests.support.control import NESTED, parsed
from tests.support.oracles import onnxruntime_tensors
from workbench.formats.onnx import save as onnx_out


def saved(graph, tmp_path):
    wb.save(graph, tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    return wb.load(tmp_path / "m.onnx")


@pytest.mark.parametrize("make", [examples.mlp, examples.cnn, examples.diamond])
def test_a_built_graph_comes_back_and_runs_in_onnxruntime(make, tmp_path):
    graph = make()
    again = saved(graph, tmp_path)
    assert [(repr(n), n.source) for n in again.nodes] == [(repr(n), n.source) for n in graph.nodes]
    assert (again.inputs, again.outputs, again.parameters) == (graph.inputs, graph.outputs, graph.parameters)
    assert wb.infer_dims(again).axes(graph.inputs[0]) == wb.infer_dims(graph).axes(graph.inputs[0])
    trace = wb.run(graph)
    for name, expected in onnxruntime_tensors(tmp_path / "m.onnx", trace.inputs).items():
        np.testing.assert_allclose(trace.value(name), expected, rtol=1e-4, atol=1e-6)


def test_a_second_round_trip_changes_no_byte(tmp_path):
    model = parsed(NESTED)
    model.doc_string, model.producer_name = "about", "someone"
    onnx.helper.set_model_props(model, {"labels": "cat, dog"})
    again = saved(wb.load(model), tmp_path)
    first = (tmp_path / "m.onnx").read_bytes()
    wb.save(again, tmp_path / "again.onnx")
    assert (tmp_path / "again.onnx").read_bytes() == first
    written = onnx.load(tmp_path / "m.onnx")
    assert (written.doc_string, written.metadata_props, written.functions) == (
        "about",
        model.metadata_props,
        model.functions,
    )


def test_a_named_output_keeps_both_names(tmp_path):
    b = wb.Builder()
    again = saved(b.build(answer=b.Relu(b.input("x", ("batch", 2)), name="relu")), tmp_path)
    assert (again.outputs, [node.name for node in again.nodes]) == (("answer",), ["relu"])
    assert wb.infer_dims(again).shape("answer") == ("batch", 2)


def test_a_cut_edge_becomes_a_typed_input(tmp_path):
    again = saved(examples.without_its_source(), tmp_path)
    assert wb.run(again).inputs["source"].shape == (2, 1, 5, 5)


def test_past_the_size_of_a_message_weights_go_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_out, "_MOST_INLINE_BYTES", 1000)
    b, values = wb.Builder(), np.arange(3000).reshape(2, -1).T % 7
    dtypes = {"a": np.float32, "b": ml_dtypes.bfloat16, "c": ml_dtypes.int4, "d": np.int8}
    graph = b.build(*(b.Cast(b.parameter(name, values.astype(dtype)), to="float32") for name, dtype in dtypes.items()))
    again = saved(graph, tmp_path)
    assert (tmp_path / "m.onnx").stat().st_size < 2000 < (tmp_path / "m.onnx.data").stat().st_size
    wb.save(graph, tmp_path / "m.onnx")  # Over its own two files.
    for weight in onnx.load(tmp_path / "m.onnx").graph.initializer:
        assert onnx.numpy_helper.to_array(weight).tolist() == again.weights[weight.name].tolist() == values.tolist()


def test_a_wrong_call_leaves_nothing_behind(tmp_path):
    for arguments, words in [
        ((tmp_path / "m.onnx", examples.mlp()), "takes a path"),
        ((wb.Builder(), tmp_path / "m.onnx"), "takes a graph"),
        ((examples.mlp(), None), "takes a path"),
        ((examples.mlp(), tmp_path), "a folder"),
        ((examples.mlp(), f"{tmp_path}/new/"), "a folder"),
        ((examples.mlp(), tmp_path / "m.json"), "another ending"),
        ((examples.mlp(), "file:///m.onnx"), "is an address"),
        ((examples.mlp(), tmp_path / "no" / "m.onnx"), "Cannot write"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=words):
            wb.save(*arguments)
    assert list(tmp_path.iterdir()) == []


def test_a_link_and_the_permissions_of_a_file_are_kept(tmp_path):
    (tmp_path / "private").touch(0o600)
    (tmp_path / "m.onnx").symlink_to("private")
    saved(examples.mlp(), tmp_path)
    assert (tmp_path / "m.onnx").is_symlink()
    assert (tmp_path / "private").stat().st_mode & 0o777 == 0o600


def test_a_slip_does_not_replace_a_model(tmp_path, monkeypatch):
    graph, path = saved(examples.mlp(), tmp_path), tmp_path / "m.onnx"
    before = path.read_bytes()
    with pytest.raises(wb.WorkbenchError, match="another ending"):
        wb.run(graph).save(path)
    monkeypatch.setattr("os.access", lambda *_: False)  # The tests may run as root, who can write any file.
    with pytest.raises(wb.WorkbenchError, match="read-only"):
        wb.save(examples.cnn(), path)
    assert path.read_bytes() == before


def test_an_identity_that_is_marked_as_detaching_stays_one(tmp_path):
    model = onnx_out.to_model(examples.from_text("fixed = Identity(x)  y = Mul(fixed, x)"))
    model.graph.node[0].metadata_props.add(key="workbench.v1.detach", value="1")
    graph = wb.load(model)
    for each in graph, saved(graph, tmp_path):
        assert wb.run(each, [2, 3], backward=True).grad("x").tolist() == [2, 3]
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)


def test_graphs_and_traces_are_copied_as_they_are_and_a_trace_is_never_pickled():
    for item in (graph := examples.mlp()), wb.run(graph):
        assert copy.deepcopy([item])[0] is copy.copy(item) is item
    with pytest.raises(wb.WorkbenchError, match="Write it with"):
        pickle.dumps(item)


def with_inner_types(batch):
    """ONNX's inference cannot tell the shape of "flat"."""
    return onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 18]>
        g (float[N, 4] x, int64[2] to) => (float[?, ?] y)
        <float[{batch}, 4] a, float[{batch}, 4] flat, float[1] gone> {{
            [a] a = Relu(x)  [flat] flat = Reshape(a, to)  [size] size = Shape(flat)  [y] y = Expand(flat, size) }}""")


def test_the_types_of_inner_tensors_are_kept_while_they_are_true(tmp_path):
    def entries(graph):
        saved(graph, tmp_path)
        return list(onnx.load(tmp_path / "m.onnx").graph.value_info)

    graph = wb.load(model := with_inner_types("N"))
    assert entries(graph) == model.graph.value_info[:2]
    assert entries(wb.with_precision(graph, "float16")) == entries(graph.subgraph(["a"])) == []
    assert entries(wb.load(with_inner_types(1))) == []  # Its batch was made dynamic by hand.
    fed = {"x": np.ones((3, 4), "float32"), "to": np.array([3, 4])}
    assert onnxruntime_tensors(tmp_path / "m.onnx", fed)["size"].tolist() == [3, 4]
