"""keep_in_float on small models with planted faults, quantised and judged by onnxruntime."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx import helper, numpy_helper
from onnxruntime.transformers.onnx_model import OnnxModel

import workbench as wb
from tests.support import examples, quantisers
from workbench.cli import main
from workbench.formats.onnx.save import to_model

WIDTH = 32


def model_of(nodes, weights, inputs, outputs, opset=17):
    """Each node is (name, operator, inputs, attributes), and writes the tensor "name.out"."""

    def infos(shapes):
        kind = {"attention_mask": onnx.TensorProto.INT64}
        return [helper.make_tensor_value_info(n, kind.get(n, onnx.TensorProto.FLOAT), s) for n, s in shapes.items()]

    protos = [helper.make_node(op, reads, [f"{name}.out"], name, **dict(*rest)) for name, op, reads, *rest in nodes]
    arrays = {
        name: np.asarray(w, np.float32 if np.asarray(w).dtype.kind == "f" else None) for name, w in weights.items()
    }
    stored = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    graph = helper.make_graph(protos, "small", infos(inputs), infos(outputs), stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def mlp(faulty=(2,), depth=6, opset=17):
    """A faulty layer has one huge column of weights, whose result the next layer all but ignores."""
    random, nodes, weights, x = np.random.default_rng(0), [], {}, "x"
    for at in range(depth):
        w = np.linalg.qr(random.standard_normal((WIDTH, WIDTH)))[0] * 1.3
        w[:, 5] *= 60 if at in faulty else 1
        w[5] /= 60 if at - 1 in faulty else 1
        weights |= {f"w{at}": w, f"b{at}": random.standard_normal(WIDTH) * 0.1}
        nodes += [(f"fc{at}", "MatMul", [x, f"w{at}"]), (f"add{at}", "Add", [f"fc{at}.out", f"b{at}"])]
        nodes.append((f"relu{at}", "Relu", [f"add{at}.out"]))
        x = f"relu{at}.out"
    nodes.pop()
    return model_of(nodes, weights, {"x": ["n", WIDTH]}, {f"add{depth - 1}.out": ["n", WIDTH]}, opset)


def convnet():
    random = np.random.default_rng(1)
    weights = {f"w{at}": random.standard_normal((8, 8, 3, 3)) / 6 for at in range(4)}
    weights |= {f"b{at}": random.standard_normal(8) / 10 for at in range(4)}
    weights |= {"head.w": random.standard_normal((10, 128)) / 10, "head.b": np.zeros(10), "flat.shape": [-1, 128]}
    weights["w1"][3] *= 80
    weights["w2"][:, 3] /= 80

    def conv(at, x):
        return f"conv{at}", "Conv", [x, f"w{at}", f"b{at}"], {"pads": [1] * 4}

    nodes = [
        *(conv(0, "x"), ("relu0", "Relu", ["conv0.out"]), conv(1, "relu0.out"), ("relu1", "Relu", ["conv1.out"])),
        ("pool", "MaxPool", ["relu1.out"], {"kernel_shape": [3, 3], "pads": [1] * 4}),
        *(conv(2, "pool.out"), ("join", "Add", ["conv2.out", "relu0.out"]), ("relu2", "Relu", ["join.out"])),
        *(conv(3, "relu2.out"), ("flat", "Reshape", ["conv3.out", "flat.shape"])),
        ("head", "Gemm", ["flat.out", "head.w", "head.b"], {"transB": 1}),
    ]
    return model_of(nodes, weights, {"x": ["n", 8, 4, 4]}, {"head.out": ["n", 10]})


def sets_for(model, seed=0, count=2):
    shape = [size.dim_value or 32 for size in model.graph.input[0].type.tensor_type.shape.dim]
    random = np.random.default_rng(seed)
    return [{"x": random.standard_normal(shape, np.float32)} for _ in range(count)]


def score(graph, model, sets):
    return quantisers.sqnr(to_model(graph), quantisers.outputs(model, sets), sets)


def kinds(result):
    return {reason.kind for layer in result.ranking for reason in layer.reasons}


def needless_pairs(graph):
    """Conversions down whose result is only converted back, for nodes that the search kept."""
    down = [n for n in graph.nodes if n.op == "Cast" and n.attributes["to"] == onnx.TensorProto.FLOAT16]
    return [n for n in down if (readers := graph.readers.get(n.outputs[0])) and all(r.op == "Cast" for r in readers)]


CASES = [
    (mlp, quantisers.dynamic, 28),
    (mlp, quantisers.qdq, 24),
    (mlp, quantisers.qoperator, 24),
    (mlp, quantisers.four_bits, 18),
    (mlp, quantisers.float16, 66),
    (convnet, quantisers.dynamic, 28),
    (convnet, quantisers.qdq, 25),
    (convnet, quantisers.qoperator, 25),
    (convnet, quantisers.float16, 68),
]


@pytest.mark.parametrize(("make", "quantise", "target"), CASES)
def test_the_written_model_reaches_the_target_on_onnxruntime(make, quantise, target, tmp_path):
    model = make()
    low = quantise(model, sets := sets_for(model))
    result = wb.keep_in_float(low, model, sets, target=target)
    wb.save(result.graph, path := tmp_path / "mended.onnx")
    onnx.checker.check_model(path, full_check=True)
    expected = quantisers.outputs(model, sets)
    before, after = (quantisers.sqnr(each, expected, sets) for each in (low, onnx.load(path)))
    assert result.ok
    assert result.before < target <= result.after <= after + 1e-6
    assert not needless_pairs(result.graph)
    if quantise is not quantisers.float16:
        assert (result.before, result.after) == pytest.approx((before, after))
        again = quantise(model, sets, result.nodes)
        assert quantisers.sqnr(again, expected, sets, disabled_optimizers=["WeightBiasQuantization"]) > target - 1
    for layer in result.layers:
        assert result.trial(other.node for other in result.layers if other is not layer).score < target


@pytest.mark.parametrize(("make", "quantise"), [case[:2] for case in CASES])
@pytest.mark.parametrize("named", [True, False])
def test_keeping_everything_gives_the_original_back(make, quantise, named):
    model = make()
    low = quantise(model, sets := sets_for(model))
    layers = len(wb.keep_in_float(low, model, sets, target=0).ranking)
    if not named:
        fresh = {"": "", "x": "x"}
        for at, node in enumerate(low.graph.node):
            node.name = f"node {at}"
            for listed in (node.input, node.output):
                listed[:] = [fresh.setdefault(name, f"t{len(fresh)}") for name in listed]
        for each in (*low.graph.initializer, *low.graph.output):
            each.name = fresh.get(each.name, each.name)
        del low.graph.value_info[:]
    result = wb.keep_in_float(low, model, sets, target=110)
    assert len(result.ranking) == layers
    assert score(result.graph, model, sets) > 110
    assert sorted(node.op for node in result.graph.nodes) == sorted(node.op_type for node in model.graph.node)
    assert result.spread


def test_gains_are_what_the_quantiser_gives_without_that_layer():
    model = mlp()
    sets = sets_for(model)
    expected = quantisers.outputs(model, sets)
    result = wb.keep_in_float(quantisers.dynamic(model), model, sets, target=28)
    gains = [quantisers.sqnr(quantisers.dynamic(model, exclude=[each.node]), expected, sets) for each in result.ranking]
    assert [each.gain + result.before for each in result.ranking] == pytest.approx(gains, abs=0.1)
    assert gains == sorted(gains, reverse=True)
    assert sorted(result.nodes) == ["fc2", "fc3"]
    assert not result.spread
    assert 'channel 5 of "relu2.out"' in repr(result)
    assert [each.node for each in result.ranking if each.reasons and each.node not in result.nodes] == []


@pytest.mark.parametrize("quantise", [quantisers.qdq, quantisers.qoperator])
def test_onnxruntime_does_not_quantise_a_kept_layer_again(quantise):
    model = convnet()
    result = wb.keep_in_float(quantise(model, sets := sets_for(model)), model, sets, target=9)
    ours, theirs = wb.run(result.graph, sets[0]).outputs["head.out"], quantisers.outputs(to_model(result.graph), sets)
    assert (result.ok, result.nodes) == (True, ["conv1"])
    assert np.mean(ours == theirs[0][0]) > 0.9
    assert "WeightBiasQuantization" in repr(result)


def test_a_loss_that_is_spread_out_is_called_so():
    model = mlp(faulty=(), depth=10)
    low, sets = quantisers.dynamic(model), sets_for(model)
    healthy = wb.keep_in_float(low, model, sets)
    assert (healthy.ok, healthy.nodes, healthy.before, kinds(healthy)) == (True, [], healthy.after, set())
    result = wb.keep_in_float(low, model, sets, target=healthy.before + 6)
    assert "spread out" in repr(result)
    assert [result.curve[0].layers, result.curve[-1].layers] == [0, 10]
    assert [point.size for point in result.curve] == sorted(point.size for point in result.curve)


def test_clipping_by_calibration():
    model = mlp(faulty=(), depth=2)
    sets = sets_for(model)
    low = quantisers.qdq(model, [{"x": each["x"] / 4} for each in sets])
    assert "clipped" in kinds(wb.keep_in_float(low, model, sets))
    assert "clipped" not in kinds(wb.keep_in_float(quantisers.qdq(model, sets), model, sets))


def test_boxes_and_scores_that_share_a_scale():
    random = np.random.default_rng(0)
    weights = {"a": random.standard_normal((WIDTH, 4)) / 6, "b": random.standard_normal((WIDTH, 3)) / 6, "side": 640.0}
    nodes = [
        *((name, "MatMul", ["x", name[-1]]) for name in ("fc.a", "fc.b")),
        *(("unit", "Sigmoid", ["fc.a.out"]), ("scores", "Sigmoid", ["fc.b.out"])),
        *(("boxes", "Mul", ["unit.out", "side"]), ("join", "Concat", ["boxes.out", "scores.out"], {"axis": 1})),
    ]
    model = model_of(nodes, weights, {"x": ["n", WIDTH]}, {"join.out": ["n", 7]})
    low = quantisers.qdq(model, sets := sets_for(model))
    assert "lost at 4, 5 and 6 along axis 1" in repr(wb.keep_in_float(low, model, sets))

    def scores(ours, theirs):
        return -np.abs(ours["join.out"] - theirs["join.out"])[:, 4:].max()

    result = wb.keep_in_float(low, model, sets, metric=scores, target=-0.05)
    assert (result.ok, result.nodes, result.layers[0].reasons[0].kind) == (True, ["join"], "shared scale")


def rms_norm(size):
    random = np.random.default_rng(0)
    weights = {"w0": random.standard_normal((WIDTH, WIDTH)) * size, "w1": random.standard_normal((WIDTH, WIDTH))}
    nodes = [
        *(("fc0", "MatMul", ["x", "w0"]), ("square", "Mul", ["fc0.out", "fc0.out"])),
        *(("turn", "Transpose", ["square.out"]), ("mean", "ReduceMean", ["turn.out"], {"axes": [0]})),
        *(("back", "Transpose", ["mean.out"]), ("root", "Sqrt", ["back.out"])),
        *(("norm", "Div", ["fc0.out", "root.out"]), ("fc1", "MatMul", ["norm.out", "w1"])),
    ]
    return model_of(nodes, weights, {"x": ["n", WIDTH]}, {"fc1.out": ["n", WIDTH]})


@pytest.mark.parametrize(("size", "kind"), [(100, "overflow"), (1e-5, "underflow")])
@pytest.mark.parametrize("converter", ["ours", "theirs", "theirs, to the ends"])
def test_a_fault_that_no_single_layer_mends(size, kind, converter):
    model = rms_norm(size)
    low = "float16" if converter == "ours" else quantisers.float16(model, keep_io_types=converter == "theirs")
    result = wb.keep_in_float(low, model, sets := sets_for(model), target=35)
    assert result.ok
    assert result.before < 20
    assert sorted(result.nodes) == ["back", "mean", "root", "square", "turn"]
    assert kind in kinds(result)
    assert not needless_pairs(result.graph)
    rounded = wb.run(result.graph, sets[0]).outputs["fc1.out"]
    assert rounded.dtype == (np.float16 if "ends" in converter else np.float32)
    np.testing.assert_allclose(rounded, quantisers.outputs(model, sets)[0][0], atol=0.4)
    if converter == "ours":
        assert wb.compare(wb.with_precision(wb.load(model), keep=result.nodes), wb.load(model), sets[0]).trace.ok


def test_a_long_sum_is_pointed_out_though_the_score_is_good():
    model = rms_norm(8)
    result = wb.keep_in_float("float16", model, sets_for(model))
    assert (result.ok, result.nodes, kinds(result) - {"near overflow"}) == (True, [], {"long sum"})
    assert 'adds in float16, keep "mean" too' in repr(result)


def test_bfloat16_says_that_onnxruntime_did_not_check_it():
    model = mlp()
    result = wb.keep_in_float("bfloat16", model, sets := sets_for(model, count=1), target=46)
    ours, theirs = wb.run(result.graph, sets[0]).outputs["add5.out"], quantisers.outputs(model, sets)[0][0]
    assert result.before < 46 <= result.after
    assert result.after == pytest.approx(20 * np.log10(np.linalg.norm(theirs) / np.linalg.norm(ours - theirs)), abs=0.5)
    assert "onnxruntime could not check the file" in repr(result)


def test_padded_positions_do_not_count():
    weights = {"w": np.random.default_rng(0).standard_normal((WIDTH, WIDTH))}
    inputs = {"x": [2, 8, WIDTH], "attention_mask": [2, 8]}
    model = model_of([("fc", "MatMul", ["x", "w"])], weights, inputs, {"fc.out": [2, 8, WIDTH]})
    sets = [sets_for(model)[0] | {"attention_mask": (np.arange(8) < [[8], [5]]).astype(np.int64)}]
    low = quantisers.qdq(model, sets)
    sets[0]["x"][1, 5:] *= 50
    result = wb.keep_in_float(low, model, sets)
    assert (result.nodes, result.before) == (
        [],
        pytest.approx(quantisers.sqnr(low, quantisers.outputs(model, sets), sets)),
    )
    assert "without padded positions" in repr(result)


@pytest.mark.parametrize("name", ["mask", "pad_mask", "padding_mask"])
@pytest.mark.parametrize("token", [0, 1])
@pytest.mark.parametrize("longest", [6, 8])
def test_real_tokens_are_never_taken_for_padding(name, token, longest):
    weights = {"w": np.random.default_rng(0).standard_normal((WIDTH, WIDTH))}
    model = model_of(
        [("fc", "MatMul", ["x", "w"])], weights, {"x": [2, 8, WIDTH], name: [2, 8]}, {"fc.out": [2, 8, WIDTH]}
    )
    real = np.arange(8) < [[longest], [5]]
    sets = [sets_for(model)[0] | {name: (real == token).astype(np.float32)}]
    low = quantisers.qdq(model, sets)
    sets[0]["x"][real] *= 50
    result = wb.keep_in_float(low, model, sets)
    assert result.nodes == ["fc"]
    assert ("without padded positions" in repr(result)) == (longest == 8)


def test_as_many_classes_as_tokens_are_all_scored():
    weights = {"w": np.random.default_rng(0).standard_normal((WIDTH, 8))}
    inputs = {"x": ["n", WIDTH], "attention_mask": ["n", "tokens"]}
    model = model_of([("fc", "MatMul", ["x", "w"])], weights, inputs, {"fc.out": ["n", 8]})
    sets = [sets_for(model)[0] | {"attention_mask": np.tile(np.arange(8) < 5, (32, 1)).astype(np.int64)}]
    ours, theirs = (quantisers.outputs(each, sets)[0][0] for each in (quantisers.dynamic(model), model))
    expected = 20 * np.log10(np.linalg.norm(theirs) / np.linalg.norm(ours - theirs))
    assert wb.keep_in_float(quantisers.dynamic(model), model, sets).before == pytest.approx(expected)


def test_a_wrong_label_is_wrong_however_near_its_number():
    random, weights = np.random.default_rng(0), np.zeros((WIDTH, 1000))
    weights[:, -2:] = random.standard_normal((WIDTH, 1)) + random.standard_normal((WIDTH, 2)) / 300
    nodes = [("fc", "MatMul", ["x", "w"]), ("size", "Abs", ["fc.out"]), ("label", "ArgMax", ["size.out"], {"axis": 1})]
    model = model_of(nodes, {"w": weights}, {"x": ["n", WIDTH]}, {"label.out": ["n", 1]})
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.INT64
    low, sets = quantisers.dynamic(model), sets_for(model, count=1)
    wrong = np.mean(quantisers.outputs(low, sets)[0][0] != quantisers.outputs(model, sets)[0][0])
    result = wb.keep_in_float(low, model, sets)
    assert (result.before, result.nodes) == (pytest.approx(-10 * np.log10(wrong)), ["fc"])


def test_a_metric_cannot_pass_an_overflow():
    def agreement(ours, theirs):
        return ours["square.out"].argmax() == theirs["square.out"].argmax()

    model = model_of([("square", "Mul", ["x", "x"])], {}, {"x": [3]}, {"square.out": [3]})
    result = wb.keep_in_float("float16", model, {"x": [300, 1, 2]}, metric=agreement, target=1)
    assert (result.before, result.after, result.nodes) == (-np.inf, 1, ["square"])


@pytest.mark.parametrize("masked", [-1e4, np.finfo(np.float32).min])
def test_a_mask_that_takes_the_range_is_not_called_clipping(masked):
    nodes = [("masked", "Add", ["x", "mask"]), ("softmax", "Softmax", ["masked.out"])]
    model = model_of(nodes, {}, {"x": ["n", WIDTH], "mask": ["n", WIDTH]}, {"softmax.out": ["n", WIDTH]})
    plain = sets_for(model)[0] | {"mask": np.zeros((32, WIDTH), np.float32)}
    padded = plain | {"mask": plain["mask"] + np.float32(masked) * (np.arange(WIDTH) > 20)}
    assert kinds(wb.keep_in_float(quantisers.qdq(model, [plain, padded]), model, plain)) == {"wide range"}


@pytest.mark.parametrize("quantise", [quantisers.dynamic, quantisers.qdq, quantisers.qoperator])
def test_an_outlier_in_a_weight_is_named_only_if_it_has_one_scale(quantise):
    def is_named(**options):
        ranking = wb.keep_in_float(quantise(model, sets, **options), model, sets, target=0).ranking
        return any('channel 3 of "w1"' in reason.text for layer in ranking for reason in layer.reasons)

    sets = sets_for(model := convnet())
    assert is_named()
    assert quantise is quantisers.dynamic or not is_named(per_channel=True)


def test_saturation_is_pointed_out_on_a_cpu_that_has_it():
    model = model_of([("fc", "MatMul", ["x", "w"])], {"w": np.ones((WIDTH, 8))}, {"x": ["n", WIDTH]}, {"fc.out": None})
    sets = [{"x": np.random.default_rng(0).uniform(0.8, 1, (4, WIDTH)).astype(np.float32)}]
    result = wb.keep_in_float(quantisers.dynamic(model), model, sets)
    assert ("reduce_range" in repr(result)) == (result.before < 20)
    assert wb.keep_in_float(quantisers.dynamic(model, reduce_range=True), model, sets).before > 20


def test_the_advice_for_the_float16_converter_works():
    model = rms_norm(100)
    result = wb.keep_in_float(quantisers.float16(model), model, sets := sets_for(model), target=35)
    assert "remove_cascaded_cast_nodes" in repr(result)
    again = OnnxModel(quantisers.float16(model, exclude=result.nodes))
    assert wb.keep_in_float(again.model, model, sets, target=35).before < 20
    again.remove_cascaded_cast_nodes()
    assert wb.keep_in_float(again.model, model, sets, target=35).before > 35


def test_a_quantised_reference_is_pointed_out():
    sets = sets_for(model := mlp())
    assert "is quantised too" in repr(wb.keep_in_float(quantisers.qdq(model, sets), quantisers.dynamic(model), sets))


def test_a_metric_in_steps_and_held_out_inputs():
    def agreement(ours, theirs, inputs):
        assert list(inputs) == ["x"]
        return np.mean(ours["head.out"].argmax(1) == theirs["head.out"].argmax(1))

    model = convnet()
    low, sets = quantisers.qdq(model, sets := sets_for(model)), sets
    harder = [{"x": each["x"] * 30} for each in sets_for(model, 1)]
    result = wb.keep_in_float(low, model, quantisers.Reader(sets), metric=agreement, target=0.9, held_out=harder)
    pairs = zip(quantisers.outputs(to_model(result.graph), sets), quantisers.outputs(model, sets), strict=True)
    assert result.after == np.mean([ours[0].argmax(1) == theirs[0].argmax(1) for ours, theirs in pairs]) >= 0.9
    assert result.held_out < 0.9
    assert not result.ok
    assert "not on the held-out ones" in repr(result)


@pytest.mark.parametrize("calls", [4, 12, 25, 40])
def test_an_interrupt_gives_the_best_so_far(calls):
    model, countdown = mlp(), iter(range(calls, -1000, -1))

    def closeness(ours, theirs):
        if next(countdown) == 0:
            raise KeyboardInterrupt
        return -np.abs(ours["add5.out"] - theirs["add5.out"]).mean()

    sets = sets_for(model, count=1)
    result = wb.keep_in_float(quantisers.dynamic(model), model, sets, metric=closeness, target=-0.005)
    ours, theirs = (quantisers.outputs(each, sets)[0][0] for each in (to_model(result.graph), model))
    assert result.interrupted
    assert result.before <= result.after == pytest.approx(-np.abs(ours - theirs).mean())
    assert "interrupted" in repr(result)


def test_a_branch_is_kept_whole():
    model = mlp(faulty=(0,), depth=3)
    nodes = list(model.graph.node)
    result = helper.make_tensor_value_info
    then = helper.make_graph(nodes[3:4], "then", [], [result("fc1.out", 1, None)])
    otherwise = helper.make_graph(
        [helper.make_node("Neg", ["relu0.out"], ["neg"])], "else", [], [result("neg", 1, None)]
    )
    nodes[3] = helper.make_node("If", ["yes"], ["chosen"], "choice", then_branch=then, else_branch=otherwise)
    nodes[4].input[0] = "chosen"
    model.graph.initializer.append(numpy_helper.from_array(np.array(True), "yes"))
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    sets = sets_for(model)
    for low, target in ((quantisers.dynamic(model, extra_options={"EnableSubgraph": True}), 30), ("float16", 100)):
        mended = wb.keep_in_float(low, model, sets, target=target)
        onnx.checker.check_model(to_model(mended.graph), full_check=True)
        assert "choice" in mended.nodes
        assert score(mended.graph, model, sets) >= target


def test_a_reference_of_an_older_opset():
    model = mlp(opset=11)
    model.graph.node.append(helper.make_node("Softmax", ["add5.out"], ["y"], "softmax"))
    model.graph.output[0].name = "y"
    low = quantisers.qdq(onnx.version_converter.convert_version(model, 21), sets := sets_for(model))
    result = wb.keep_in_float(low, model, sets, target=100)
    assert score(result.graph, model, sets) >= 100


def test_a_graph_from_the_builder_is_written_with_its_types():
    graph = examples.cnn()
    result = wb.keep_in_float("float16", graph, wb.run(graph).inputs, target=70)
    onnx.checker.check_model(to_model(result.graph), full_check=True)
    assert result.ok


def test_a_corrected_bias_goes_with_its_layer():
    model = mlp()
    low = wb.load(quantisers.dynamic(model))
    low = replace(low, weights={**low.weights, "b2": low.weights["b2"] + np.float32(0.01)})
    assert score(wb.keep_in_float(low, model, sets_for(model), target=110).graph, model, sets_for(model)) > 110


def test_another_model_is_not_called_mended():
    model, other = mlp(), mlp()
    other.graph.node[2].op_type = "LeakyRelu"
    other = wb.load(other)
    result = wb.keep_in_float(quantisers.dynamic(model), other, sets_for(model), target=60)
    assert not result.ok
    assert result.after == pytest.approx(score(result.graph, to_model(other), sets_for(model)))
    assert "differ in more than precision" in repr(result)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"low": mlp()}, "No layer of .* has less precision"),
        ({"low": mlp(), "reference": quantisers.dynamic(mlp())}, "first, and its float original second"),
        ({"low": np.float16}, 'or "float16" or "bfloat16"'),
        ({"low": "float16", "reference": examples.running_sum()}, "no operator for Memorize"),
        ({"data": None}, "takes real inputs"),
        ({"data": []}, "takes real inputs"),
        ({"data": [{}]}, 'inputs are "x", and data has none'),
        ({"data": {"x": np.ones((2, 3))}}, "does not run on data"),
        ({"data": {"x": np.full((2, WIDTH), np.nan)}}, "float model itself gives NaN"),
        ({"target": "high"}, "target takes a number"),
        ({"metric": lambda ours, theirs: 1}, "give target too"),
        ({"metric": lambda ours, theirs: ours, "target": 1}, "must return one number"),
    ],
)
def test_bad_calls(changes, message):
    arguments = {"low": quantisers.dynamic(mlp()), "reference": mlp(), "data": sets_for(mlp())}
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.keep_in_float(**arguments | changes)


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = mlp()
    onnx.save(model, "float.onnx")
    onnx.save(quantisers.dynamic(model), "int8.onnx")
    sets = sets_for(model)
    for at, inputs in enumerate(sets):
        np.savez(f"{at}.npz", **inputs)
    call = ["keep-in-float", "int8.onnx", "float.onnx", "--inputs", "0.npz", "--inputs", "1.npz", "--target", "28"]
    done = CliRunner().invoke(main, [*call, "--save", "mended.onnx", "--json"])
    report = json.loads(done.stdout)
    assert (done.exit_code, sorted(report["nodes"])) == (0, ["fc2", "fc3"])
    assert score(wb.load("mended.onnx"), model, sets) == pytest.approx(report["after"])
    for source in ("int8.onnx", "float.onnx"):
        assert "would be lost" in CliRunner().invoke(main, [*call, "--save", source]).stderr
