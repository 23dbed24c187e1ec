"""Pictures for slides, and DOT source."""

import re
from itertools import combinations
from xml.etree import ElementTree

import graphviz
import matplotlib as mpl
import numpy as np
import pygraphviz
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.patches import FancyBboxPatch
from PIL import Image

import workbench as wb
from tests.support import examples
from tests.support.examples import AWKWARD_NAMES
from workbench.views.picture import picture
from workbench.views.stills.painting import figure_of
from workbench.views.stills.slides import Slides
from workbench.views.stills.story import Story
from workbench.views.subjects import subject_of

ENDINGS = ["svg", "png", "pdf", "gif"]


def fork():
    b = wb.Builder("fork")
    x, w = b.input("x", ()), b.parameter("w", np.float32(5))
    return wb.run(b.build(b.Add(b.Pow(x, 2, name="square"), b.Mul(x, w, name="times"), name="v")), 3, backward=True)


def named(names):
    b = wb.Builder(names[0])
    h = b.input("x", ())
    for name in names:
        h = b.Neg(h, name=name)
    return wb.run(b.build(h))


def texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


@pytest.fixture
def words(tmp_path):
    def of(obj, step=None):
        wb.export_picture(obj, tmp_path / "step.svg", step)
        return texts((tmp_path / "step.svg").read_text("utf-8"))

    return of


def test_a_picture_has_the_state_at_its_step_and_nothing_later(words):
    trace = fork()
    start = words(trace, 0)
    assert {"Step 0 of 8 · forward", "Pow ▶", "Add", "3", "w = 5", "C 0 + R 1 ≤ P 1", "C 0 + R 1 > P 0"} <= set(start)
    assert "9" not in start
    assert {"Pow ✓", "9", "square = x^2 = 3^2 = 9", "consumed 1 of 1"} <= set(words(trace, 1))
    assert 'Pow "square" fired, because' in " ".join(words(trace, 1))
    assert not any(text.startswith(("grad", "part")) for text in words(trace, 3))
    assert {"part 5", "part 6", "grad 3"} <= set(words(trace, 7))
    assert [words(trace).count(text) for text in ("part 6", "part 5", "grad 11")] == [1, 1, 1]
    assert "grad 11" not in words(trace, 7)


def test_by_default_it_shows_the_finding_or_where_a_debugger_stands(words):
    assert "C 0 + R 50 > P 0" in (stalled := words(wb.run(examples.without_its_source())))
    assert 'Relu "relu0" cannot fire' in " ".join(stalled)
    debugger = wb.debug(examples.diamond())
    debugger.step()
    assert "Step 1 of 1 · forward" in words(debugger)


def test_an_edge_of_a_loop_has_the_value_and_the_gradient_of_one_iteration(words):
    b = wb.Builder()
    row = b.pop(b.input("x", (3,)), name="row")
    trace = wb.run(b.build(b.stack(b.Pow(row, 2, name="square"), count=3)), [2, 5, 7], backward=True)
    step = trace.schedule("backward")[trace.order("backward").index("square.grad[1]")].step
    seen = words(trace, step)
    assert seen[seen.index("iter. 1: 5") + 1] == "grad 10"


def test_whatever_the_viewer_shows_has_a_picture(words, tmp_path):
    graph = examples.diamond()
    wb.save(graph, tmp_path / "model.onnx")
    placement = wb.place(graph, [wb.Backend("cpu")])
    shown = [graph, wb.infer_dims(graph), wb.compare(graph, graph), wb.plan_memory(graph), placement]
    for obj in [*shown, tmp_path / "model.onnx"]:
        assert any("add" in text for text in words(obj))
        assert "add" in wb.to_graphviz(obj).source
    with pytest.raises(wb.WorkbenchError, match="pass its trace"):
        words(placement, 1)


RUNS = {
    "fork": fork,
    "rnn": lambda: wb.run(examples.rnn(2), backward=True),
    "cnn": lambda: wb.run(examples.cnn(), backward=True),
    "sum": lambda: wb.run(examples.running_sum(), backward=True),
    "stall": lambda: wb.run(examples.without_its_source()),
    "deep": lambda: wb.run(examples.residual_blocks(150, scoped=True), backward=True),
    "names": lambda: wb.run(examples.awkwardly_named(), backward=True),
    "wide letters": lambda: named(["W" * 60, "層" * 8]),
}


@pytest.mark.parametrize("name", RUNS)
def test_all_text_can_be_read_and_covers_nothing(name):
    """By the extents of the letters as Matplotlib draws them."""
    story = Story(RUNS[name](), "test")
    slides = Slides(story)
    for step in story.steps[:: max(1, len(story.steps) // 5)]:
        figure = figure_of(slides.marks(step, story.node_at(step)), 1280, 720)
        renderer = FigureCanvasAgg(figure).get_renderer()
        labels = [text.get_window_extent(renderer).padded(-1) for text in figure.texts]
        boxes = [patch.get_window_extent() for patch in figure.artists if isinstance(patch, FancyBboxPatch)]
        assert min(text.get_fontsize() for text in figure.texts) >= 12
        assert all(figure.bbox.contains(*each.min) and figure.bbox.contains(*each.max) for each in (*labels, *boxes))
        assert not any(one.overlaps(other) for group in (labels, boxes) for one, other in combinations(group, 2))
        for label in labels:
            assert all(box.contains(*label.min) and box.contains(*label.max) for box in boxes if box.overlaps(label))


def test_the_boxes_stay_in_place_from_slide_to_slide(tmp_path):
    places = set()
    for step in range((trace := fork()).step + 1):
        wb.export_picture(trace, tmp_path / "step.svg", step)
        places.add(tuple(re.findall(r'<rect x="[^f]*', (tmp_path / "step.svg").read_text("utf-8"))))
    assert [len(boxes) for boxes in places] == [5]


def test_of_a_large_graph_it_has_the_node_that_fired(words):
    trace = wb.run(examples.residual_blocks(400))
    seen = words(trace, 333)
    assert any(text.endswith(trace.order()[332]) for text in seen[: seen.index("Step 333 of 400 · forward")])
    assert re.search(r"The picture has \d+ of 400 boxes.", " ".join(seen))


def test_the_formats_need_no_graphviz_program_and_ignore_the_users_style(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with mpl.rc_context({"savefig.bbox": "tight", "text.usetex": True, "figure.facecolor": "black"}):
        for ending in ENDINGS:
            wb.export_picture(fork(), tmp_path / f"run.{ending}")
        assert mpl.rcParams["text.usetex"]
    wb.to_graphviz(fork()).save(tmp_path / "run.dot")
    with Image.open(tmp_path / "run.png") as still, Image.open(tmp_path / "run.gif") as film:
        assert (still.size, film.size, film.n_frames) == ((1280, 720), (1280, 720), 9)
        film.seek(8)
        assert np.abs(np.float32(film.convert("RGB")) - np.float32(still)).mean() < 2
        assert still.getpixel((0, 0)) == (255, 255, 255)
    assert b"/MediaBox [ 0 0 1280 720 ]" in (tmp_path / "run.pdf").read_bytes()


@pytest.mark.parametrize("ending", ENDINGS)
def test_it_replaces_only_its_own_pictures(ending, tmp_path):
    trace, target = named([r"$\frac$", "a_b^"]), tmp_path / f"run.{ending}"  # Neither is valid mathtext.
    wb.export_picture(trace, target)
    wb.export_picture(trace, target)
    if ending == "svg":
        target.write_text('<svg xmlns="http://www.w3.org/2000/svg"/>')
    else:
        Image.new("P", (4, 4)).save(target)
    before = target.read_bytes()
    with pytest.raises(wb.WorkbenchError, match="replaces only a picture that it wrote"):
        wb.export_picture(trace, target)
    assert target.read_bytes() == before


def test_what_it_refuses(tmp_path):
    b = wb.Builder()
    h = b.input("x", ())
    for _ in range(10_001):
        h = -h
    refused = [
        (fork(), "run.jpg", None, "writes .svg, .png, .pdf or .gif"),
        (fork(), "run.gif", 1, "Leave out step"),
        (fork(), "run.png", 9, "to 8, and no step 9"),
        (fork(), "run.png", "1", "no step '1'"),
        (fork(), "missing/run.png", None, "a folder that exists"),
        (3, "run.png", None, "not int"),
        (wb.run(examples.residual_blocks(204)), "run.gif", None, "up to 200 steps, and this has 204"),
        (b.build(h), "run.svg", None, "up to 10,000 nodes, and this graph has 10,001"),
    ]
    for obj, name, step, message in refused:
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.export_picture(obj, tmp_path / name, step)
    assert list(tmp_path.iterdir()) == []


def rendered(dot):
    return texts(pygraphviz.AGraph(string=dot.source).draw(format="svg", prog="dot"))


def test_a_digraph_has_the_graphs_names_and_can_be_restyled():
    dot = wb.to_graphviz(fork(), 7)
    assert isinstance(dot, graphviz.Digraph)
    dot.node("square", color="purple")
    parsed = pygraphviz.AGraph(string=dot.source)
    assert set(parsed.edges()) == {("x", "square"), ("x", "times"), ("square", "v"), ("times", "v"), ("v", "v_1")}
    assert parsed.get_node("square").attr["color"] == "purple"
    assert {"Step 7 of 8 · backward", "part 6", "w = 5", "consumed 1 of 1"} <= {text.strip() for text in rendered(dot)}


def test_the_picture_in_a_notebook_has_no_value_and_draws_only_what_it_shows():
    view = wb.show(fork())
    assert not {"9", "w = 5", "grad 11"} & set(texts(view._repr_mimebundle_()[0]["image/svg+xml"]))
    subject = subject_of(examples.residual_blocks(3000))
    level, late = subject.levels["plain"], subject.plan.graph.nodes[2900].name
    assert late in texts(picture(subject, level.drawing(), -1, late))
    assert sum(inner.laid_out is not None for inner in level.inner) == 1 < len(level.inner)


def test_modules_are_clusters():
    graph = examples.residual_blocks(60, scoped=True)
    parsed = pygraphviz.AGraph(string=wb.to_graphviz(graph).source)
    assert {node.name for node in graph.nodes} <= set(parsed.nodes())
    assert any({"/stage0/block1/fc", "/stage0/block1/relu"} <= set(each.nodes()) for each in parsed.subgraphs())


def test_names_stay_text(words):
    names = [*AWKWARD_NAMES[::2], AWKWARD_NAMES[3], "<b>x</b>", "a:b", "a_b", r"\N \l", '\\"', "%3", "node", "end\\"]
    dot = wb.to_graphviz(named(names))
    assert set(names) <= set(rendered(dot))
    parsed = pygraphviz.AGraph(string=dot.source)
    assert (len(parsed.nodes()), len(parsed.edges())) == (len(names) + 2, len(names) + 1)
    for name in names:
        assert name in words(named([name]))
