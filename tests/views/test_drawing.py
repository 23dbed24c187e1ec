import base64
import json
import zlib
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.support.examples import awkwardly_named, from_text, mlp, residual_blocks, rnn, without_its_source
from tests.support.oracles import as_onnx
from workbench.views import paging
from workbench.views.drawing import draw, layout
from workbench.views.scene import Scene
from workbench.views.subjects import subject_of


def drawn(obj, variant="plain"):
    return draw.drawings(subject_of(obj).plan)[variant]


def levels(drawing):
    return [drawing, *(box.inside for box in drawing.all_boxes() if box.inside)]


def outline(drawing):
    """Group → what is in it, and a node's name alone."""
    return [
        {box.name: outline(box.inside)} if box.inside else box.name
        for box in drawing.boxes
        if box.kind in ("node", "group")
    ]


def assert_is_legible(drawing):
    for level in levels(drawing):
        for a, b in combinations(level.boxes, 2):
            assert abs(a.x - b.x) >= (a.width + b.width) / 2 - 1 or abs(a.y - b.y) >= (a.height + b.height) / 2 - 1
        for box in level.boxes:
            assert box.width / 2 <= box.x <= level.width - box.width / 2
            assert box.height / 2 <= box.y <= level.height - box.height / 2
        for edge in level.edges:
            assert len(edge.points) % 3 == 1
            for (x, y), box in ((edge.points[0], edge.source), (edge.points[-1], edge.target)):
                assert abs(x - box.x) <= box.width / 2 + 2
                assert abs(y - box.y) <= box.height / 2 + 2


@st.composite
def scoped_graphs(pick):
    """The scopes are at random, so data leaves a module and comes back to it."""
    b = wb.Builder()
    tensors = [b.input("x", (2,))]
    for index in range(pick(st.integers(1, 45))):
        scope = "".join(f"/{part}" for part in pick(st.lists(st.sampled_from("abc"), max_size=2)))
        operands = [tensors[-min(pick(st.sampled_from([1, 1, 2, 5, 40])), len(tensors))] for _ in range(2)]
        tensors.append(b.Add(*operands, name=f"{scope}/n{index}"))
    return b.build(tensors[-1])


@settings(max_examples=40)
@given(scoped_graphs())
def test_every_node_and_input_is_drawn_once_and_data_flows_down(graph):
    drawing = drawn(graph)
    assert_is_legible(drawing)
    assert sorted(node.name for box in drawing.all_boxes() for node in box.members) == sorted(graph.by_name)
    edges = [edge for level in levels(drawing) for edge in level.edges]
    arriving = [(node.name, index) for edge in edges if edge.target.kind == "node" for node, index in edge.ports]
    assert sorted(arriving) == sorted((node.name, index) for node in graph.nodes for index in range(2))
    assert all(edge.source.y < edge.target.y for edge in edges)


@pytest.mark.parametrize(
    "make",
    [
        lambda: drawn(residual_blocks(700)),
        lambda: drawn(diamonds(40)),
        lambda: drawn(rnn()),
        lambda: drawn(without_its_source()),
        lambda: drawn(from_text("a = Add(x, y) y = Neg(a)")),
        lambda: drawn(wb.run(mlp(), backward=True), "backward"),
    ],
    ids=["in sections", "straightened", "a loop", "a cut edge", "a cycle", "with its backward pass"],
)
def test_boxes_do_not_overlap_and_edges_end_at_them(make):
    assert_is_legible(make())


def diamonds(blocks):
    b = wb.Builder()
    x = b.input("x", (2, 8))
    for _ in range(blocks):
        x = x + b.Tanh(x) * b.Sigmoid(x)
    return b.build(x)


@pytest.mark.parametrize("blocks", [70, 1250])
def test_like_blocks_go_straight_down(blocks):
    drawing = drawn(diamonds(blocks))
    assert max(level.width for level in levels(drawing)) < 900


@pytest.mark.parametrize("graph", [residual_blocks(4000), diamonds(100)], ids=["nested", "flat"])
def test_sections_hold_every_node_and_input_once(graph):
    drawing = drawn(graph)
    assert {box.kind for box in drawing.boxes} == {"input", "section", "output"}
    assert max(len(level.boxes) for level in levels(drawing)) < 70
    assert [box.name for box in drawing.all_boxes() if box.kind == "node"] == [node.name for node in graph.nodes]
    edges = [edge for level in levels(drawing) for edge in level.edges]
    arriving = [(node.name, index) for edge in edges if edge.target.kind == "node" for node, index in edge.ports]
    read = [(node.name, at) for node in graph.nodes for at, name in enumerate(node.reads) if name not in graph.weights]
    assert sorted(arriving) == sorted(read)


def test_a_large_run_is_sent_with_one_place_laid_out_and_no_step(monkeypatch):
    laid_out, lay_out = [], draw.lay_out
    monkeypatch.setattr(draw, "lay_out", lambda drawing: laid_out.extend(drawing.boxes) or lay_out(drawing))
    subject = subject_of(wb.run(residual_blocks(6000)))
    scene = Scene(subject)
    assert not scene.is_whole
    assert len(laid_out) < 200
    assert "1499.tanh" in [box.name for box in laid_out]
    assert subject.recording.changes is None
    paged = []
    while (start := subject.first + len(paged)) <= subject.last:
        paged += json.loads(zlib.decompress(base64.b64decode(paging.page(subject, start)["steps"])))["steps"]
    assert paged == json.loads(json.dumps(subject.steps(subject.first, worded=False)["steps"]))


def test_a_slice_says_its_range():
    b = wb.Builder()
    assert "x[1:3]" in [box.title for box in drawn(b.build(b.Relu(b.input("x", (4,))[1:3]))).boxes]


def test_weights_fold_into_their_reader():
    boxes = {box.name: box for box in drawn(mlp()).boxes}
    assert boxes["fc1"].lines == ["fc1", "w1 6×8", "b1 8"]
    assert "w1" not in boxes


def test_shape_arithmetic_folds_away_until_asked_for():
    body = "s = Shape(x) n = Gather(s, first) to = Concat <axis = 0> (n, rest) y = Reshape(x, to)"
    graph = from_text(body, "(float[2, 3, 4] x) => (float[2, 12] y) <int64[1] first = {0}, int64[1] rest = {-1}>")

    def titles(variant):
        return [box.title for box in drawn(graph, variant).boxes if box.kind == "node"]

    assert titles("plain") == ["Reshape"]
    assert titles("shapes") == ["Shape", "Gather", "Concat", "Reshape"]


def test_groups_follow_the_names_of_modules():
    first_stage, second_stage = outline(drawn(residual_blocks(48, scoped=True)))
    assert [next(iter(block)) for block in first_stage["stage0"]] == [f"block{index}" for index in range(10)]
    assert second_stage["stage1"][1] == {"block1": [f"/stage1/block1/{op}" for op in ("fc", "relu", "add", "tanh")]}


def test_groups_follow_pytorch_s_metadata():
    model = as_onnx(residual_blocks(24))
    for index, node in enumerate(model.graph.node):
        scopes = ["", "layers", f"layers.{index // 12}", node.name]
        classes = ["Net", "torch.nn.Sequential", "my.Block", "aten.op"]
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr(scopes))
        node.metadata_props.add(key="pkg.torch.onnx.class_hierarchy", value=repr(classes))
    groups = [(box.name, box.lines) for box in drawn(wb.load(model)).boxes if box.inside]
    assert groups == [("0", ["Block · 12 nodes"]), ("1", ["Block · 12 nodes"])]


def test_graphviz_sees_no_name_and_no_large_graph(monkeypatch):
    sources, dot = [], layout._dot
    monkeypatch.setattr(layout, "_dot", lambda source: sources.append(source) or dot(source))
    drawn(awkwardly_named())
    assert sources[0].isascii()
    assert not any(word in sources[0] for word in ("say", "script", "$", "<b>", "<i>"))
    b = wb.Builder()
    x = b.input("x", (1,))
    drawn(b.build(b.Sum(*(b.Relu(x) * np.float32(2) for _ in range(400)))))
    assert max(source.count("[width=") for source in sources) <= 300
