"""The quick screen never clears a sample that `wb.run` fails, and does clear those of ordinary models."""

import numpy as np
import onnx
import onnxruntime
import pytest

import workbench as wb
from tests.support import examples, models
from workbench.formats.onnx.save import to_model
from workbench.scanning import examiner, screen
from workbench.scanning.ranges import RULES, Range, Unbounded, range_of

SHAPE = (1, 2, 4, 4)
FLOAT, LOWEST = onnx.TensorProto.FLOAT, np.finfo(np.float32).min
NUMBERS = np.array([LOWEST, -1e19, -9e5, -90, -1, -1e-30, 0, 1e-30, 0.5, 1, 3, 90, 9e5, 1e19, -LOWEST], np.float32)


def layers(b, c, opset=23):
    """Operator → how to apply it to x and y. `c` gives a constant of a shape."""
    pooled, shift = {"kernel_shape": [3, 3], "pads": [1] * 4}, [0, 0, 0, 1, 0, 0, 0, -1]
    one = "Neg Abs Sqrt Log Exp Relu Reciprocal LeakyRelu Gelu HardSwish Sigmoid HardSigmoid Softmax Tanh Erf Sin Cos"
    one += " GlobalMaxPool GlobalAveragePool ArgMax ArgMin IsNaN"
    two = "Add Sum Sub Mul Div Max Min PRelu MatMul Equal Less LessOrEqual Greater GreaterOrEqual"
    reducing = ("ReduceMax", "ReduceMin", "ReduceSum", "ReduceL2", "ReduceMean")
    return {
        **{op: lambda x, y, op=op: getattr(b, op)(x) for op in one.split()},
        **{op: getattr(b, op) for op in two.split()},
        **{op: lambda x, y, op=op: getattr(b, op)(x, [3]) for op in reducing},
        **{op: lambda x, y, op=op: getattr(b, op)(b.Less(x, y), b.Less(y, x)) for op in ("And", "Or", "Xor")},
        **{op: lambda x, y, op=op: getattr(b, op)(x, **pooled) for op in ("MaxPool", "AveragePool")},
        **{op: lambda x, y, op=op: getattr(b, op)(x, c(2, 2, 3, 3), pads=[1] * 4) for op in ("Conv", "ConvTranspose")},
        "Not": lambda x, y: b.Not(b.Less(x, y)),
        "Pow": lambda x, y: b.Add(b.Pow(x, np.float32(2)), b.Pow(y, np.float32(3))),
        "Clip": lambda x, y: b.Clip(x, c(), c()) if opset > 10 else b.Clip(x, min=float(c()), max=float(c())),
        "Where": lambda x, y: b.Where(b.Less(x, y), x, c()),
        "Cast": lambda x, y: b.Cast(b.Cast(b.Tanh(x), to=onnx.TensorProto.INT64), to=FLOAT),
        "Pad": lambda x, y: b.Pad(x, shift, c()) if opset > 10 else b.Pad(x, pads=shift, value=float(c())),
        "Resize": lambda x, y: b.Resize(x, scales=np.float32([1, 1, 2, 2]), mode="linear"),
        "CumSum": lambda x, y: b.CumSum(x, 3),
        "Gemm": lambda x, y: b.Gemm(b.Reshape(x, [16, 2]), c(16, 2), c(), transA=1, alpha=3.0),
        "LayerNormalization": lambda x, y: b.LayerNormalization(x, c(4), c(4)),
        "RMSNormalization": lambda x, y: b.RMSNormalization(x, c(4)),
        "InstanceNormalization": lambda x, y: b.InstanceNormalization(x, c(2), c(2)),
        "GroupNormalization": lambda x, y: b.GroupNormalization(x, c(2), c(2), num_groups=1),
        "BatchNormalization": lambda x, y: b.BatchNormalization(x, c(2), c(2), c(2), np.abs(c(2))),
    }


def drawn(random, shape, pool=NUMBERS):
    """Of one to three values, so that sums pile up and differences vanish."""
    return np.asarray(random.choice(random.choice(pool, random.integers(1, 4)), shape))


@pytest.mark.parametrize(("op", "opset"), [*((op, 23) for op in sorted(RULES)), ("Pad", 10), ("Clip", 10)])
def test_a_result_lies_in_its_range(op, opset):
    random, checked = np.random.default_rng(0), 0
    for _ in range(60):
        b = wb.Builder(op, opset=opset)
        result = layers(b, lambda *shape: drawn(random, shape), opset)[op](b.input("x", SHAPE), b.input("y", SHAPE))
        trace = wb.run(b.build(result), {name: drawn(random, SHAPE) for name in "xy"})
        ranges = {name: Range.of(trace.value(name)) for name in trace.graph.sources}
        try:
            for node in trace.graph.nodes:
                operands = [ranges[name] if name else None for name in node.inputs]
                ranges[node.outputs[0]] = range_of(trace.plan.shapes.calls[node], operands)
                assert ranges[node.outputs[0]].holds(trace.value(node.outputs[0])), (node.op, operands)
        except Unbounded:
            continue
        checked += 1
    assert checked >= 5


@pytest.fixture
def on_our_engine(monkeypatch):
    """A list that gets an entry for each sample that the screen does not clear."""
    jobs, run = [], examiner.run_for_outputs
    monkeypatch.setattr(examiner, "run_for_outputs", lambda job: jobs.append(job) or run(job))
    return jobs


def scanned(graph, samples, healthy=None):
    """The failing positions among `samples`, after enough of the healthy one for the screen to start."""
    first = [samples[0] if healthy is None else healthy] * screen.PASSES_BEFORE_A_PROOF
    result = wb.scan(graph, [*first, *samples], workers=1)
    assert not result.inconclusive
    return [at - len(first) for at in result.failing if at >= len(first)]


def test_random_graphs_fail_exactly_where_their_runs_do(on_our_engine):
    random, failures, total = np.random.default_rng(0), 0, 0
    ops = "Conv Conv Conv MatMul Relu Mul Add Sub Div Pow Exp Log Sqrt Softmax Tanh MaxPool Clip Where"
    for _ in range(60):
        b = wb.Builder("random")
        apply, tensors = layers(b, lambda *shape: drawn(random, shape, NUMBERS[2:-2])), [b.input("x", SHAPE)]
        for op in random.choice(ops.split(), 6):
            tensors.append(apply[op](tensors[-1], tensors[random.integers(len(tensors))]))
        graph = b.build(tensors[-1])
        samples = [{"x": drawn(random, SHAPE, NUMBERS[2:-2])} for _ in range(12)]
        expected = [at for at, each in enumerate(samples) if not wb.run(graph, each).ok]
        assert scanned(graph, samples, {"x": np.full(SHAPE, 1.01)}) == expected
        failures, total = failures + len(expected), total + len(samples) + screen.PASSES_BEFORE_A_PROOF
    assert failures > 50 and total - len(on_our_engine) > 100


def deep(end):
    """It overflows, unless x[0] is about 0. That shuts a gate, so that small errors do not grow."""
    b = wb.Builder("deep")
    x = b.input("x", (1, 2))
    gate = b.Min(b.Abs(x), np.float32(1))
    for _ in range(8):
        x = b.Relu(b.MatMul(x, np.float32([[1e6, 0], [0, 1]]))) * gate
    return b.build(end(b, b.Sub(x, x)))


def test_a_nan_that_onnxruntime_drops_still_fails(on_our_engine):
    graph = deep(lambda b, x: b.MaxPool(b.Reshape(x, [1, 1, 2]), kernel_shape=[2]))
    samples = [{"x": np.float32([[first, 2]])} for first in (0, 1, 0, 1e-3, 0)]
    (theirs,) = onnxruntime.InferenceSession(to_model(graph).SerializeToString()).run(None, samples[1])
    assert np.isfinite(theirs).all() and not wb.run(graph, samples[1]).ok
    assert scanned(graph, samples) == [1]
    assert len(on_our_engine) == screen.PASSES_BEFORE_A_PROOF + 2


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("start", "zero", "tiny"),
    [
        (lambda b, x: b.Sigmoid(x), -200, -20),
        (lambda b, x: 1 - b.Tanh(x), 200, 9),
        (lambda b, x: b.Slice(b.Softmax(b.Pad(x, [0, 0, 0, 1])), [0], [1], [1]), -200, -95),
    ],
)
def test_a_model_explodes_from_what_onnxruntime_rounds_to_zero(start, zero, tiny, sign):
    b = wb.Builder("explodes")
    x = start(b, b.input("x", (1, 1))) * sign
    for _ in range(15):
        x = b.Relu(b.MatMul(x, np.float32([[1e6]])) * sign) * sign
    graph, samples = b.build(x - x), [{"x": [[zero]]}, {"x": [[tiny]]}]
    assert [wb.run(graph, each).ok for each in samples] == [True, False]
    assert scanned(graph, samples) == [1]


ONE = np.float32([1])


@pytest.mark.parametrize(
    "spoil",
    [
        lambda b, x: b.BatchNormalization(x, ONE, ONE, ONE, ONE * -1e-5),
        lambda b, x: b.Gemm(x, ONE[None], ONE, alpha=np.nan),
        lambda b, x: b.HardSigmoid(x - 1, alpha=np.inf),
        lambda b, x: b.Sqrt(b.Pad(b.Abs(x), pads=[0, 1, 0, -1], value=-1.0)),
    ],
)
def test_a_nan_that_only_some_samples_let_through(spoil):
    b = wb.Builder("gated", opset=10)
    x = b.input("x", (1, 1))
    graph = b.build(b.Where(b.Less(x, 0.5), x, spoil(b, x)))
    assert scanned(graph, [{"x": [[0]]}, {"x": [[1]]}]) == [1]


@pytest.mark.parametrize("computed", [False, True])
def test_an_index_out_of_range_fails_though_only_a_shape_is_taken(computed, on_our_engine):
    b = wb.Builder("index")
    ids = b.input("ids", (2,), np.int64)
    graph = b.build(b.Shape(b.Gather(np.ones((10, 3), np.float32), b.Add(ids, [0, 0]) if computed else ids)))
    assert scanned(graph, [{"ids": [2, last]} for last in (3, 9, 10, -10, -11)]) == [2, 4]
    assert len(on_our_engine) == screen.PASSES_BEFORE_A_PROOF + 2


def test_a_shape_that_depends_on_values_is_never_cleared():
    b = wb.Builder("shape")
    graph = b.build(b.Reshape(np.ones(6, np.float32), b.input("shape", (2,), np.int64)))
    assert scanned(graph, [{"shape": each} for each in ([2, 3], [3, 2], [4, 2])]) == [2]


def test_half_precision_and_registered_kernels_stay_on_our_engine():
    b = wb.Builder("square")
    x = b.input("x", (1,))
    graph, samples = b.build(b.Sqrt(b.Mul(x, x))), [{"x": [value]} for value in (2, 300)]
    assert (scanned(graph, samples), scanned(wb.with_precision(graph, "float16"), samples)) == ([], [1])
    wb.register("Sqrt", kernel=lambda x: np.sqrt(9 - x))
    assert scanned(graph, samples) == [1]


def test_a_weight_that_a_sample_replaces_and_a_nan_in_a_table_are_seen():
    b = wb.Builder("table")
    graph = b.build(b.Gather(b.parameter("table", np.ones(5, np.float32)), b.input("id", (1,), np.int64)))
    spoiled = np.float32([1, 1, 1, np.nan, 1])
    assert scanned(graph, [{"id": [2]}, {"id": [3], "table": spoiled}]) == [1]
    b = wb.Builder("spoiled")
    graph = b.build(b.Gather(spoiled, b.input("id", (1,), np.int64)))
    assert scanned(graph, [{"id": [2]}, {"id": [3]}]) == [1]


def test_without_onnxruntime_our_engine_screens(monkeypatch):
    monkeypatch.setattr("workbench.ops.core.ort.has_onnxruntime", lambda: False)
    assert scanned(deep(lambda b, x: x), [{"x": [[first, 2]]} for first in (0, 1, 0)]) == [1]


def test_an_ordinary_model_is_cleared(on_our_engine):
    graph = examples.cnn()
    assert scanned(graph, [wb.run(graph).inputs] * 5) == []
    assert len(on_our_engine) == screen.PASSES_BEFORE_A_PROOF


@pytest.mark.models
def test_minilm_is_cleared_at_each_length_and_a_wrong_id_is_not(on_our_engine):
    samples = [models.minilm_inputs(2, tokens, padding=3) for tokens in (8, 12) for _ in range(6)]
    samples[-1]["input_ids"][0, 0] = 30522
    assert wb.scan(models.minilm_path(), samples, workers=1).failing == [11]
    assert len(on_our_engine) == 2 * screen.PASSES_BEFORE_A_PROOF + 1
