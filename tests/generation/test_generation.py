import gc
import tracemalloc
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from matplotlib import pyplot as plt
from onnxruntime.quantization import quantize_dynamic

import workbench as wb
from tests.support.decoders import LAYERS, PLANTED, POSITIONS, PROMPT, SIZE, WORDS, fused, merged, plain
from tests.support.faults import with_node
from workbench.generation.divergence import kl_divergence
from workbench.views.plots.divergence import with_verdict


def blamed(result):
    return {result.comparison.culprit, *result.comparison.suspects}


def logits_in_onnxruntime(tmp_path, graph, tokens):
    wb.save(graph, tmp_path / "whole.onnx")
    fed = {"input_ids": np.int64([tokens]), "attention_mask": np.ones((1, len(tokens)), np.int64)}
    return onnxruntime.InferenceSession(tmp_path / "whole.onnx").run(["logits"], fed)[0][0].astype(float)


HEALTHY = {
    "plain, uncached": lambda: (plain(), "uncached"),
    "fused, uncached": lambda: (fused(), "uncached"),
    "fused, plain": lambda: (fused(), plain()),
    "fused, onnxruntime": lambda: (fused(), "onnxruntime"),
    "a reference with no cache": lambda: (fused(), plain(cached=False)),
    "a subject with no cache": lambda: (plain(cached=False), fused()),
    "a pair of graphs": lambda: ((plain(cached=False), plain()), fused()),
    "a pair, uncached": lambda: ((plain(cached=False), plain()), "uncached"),
    "only the last logits": lambda: (plain(last_only=True), fused()),
    "a cache that is kept otherwise": lambda: (plain(keys_stored_as=-2.0), fused()),
    "float16": lambda: (fused(dtype=np.float16), plain()),
    "float16, uncached": lambda: (plain(dtype=np.float16), "uncached"),
    "float16, only the last logits": lambda: (plain(dtype=np.float16, last_only=True), plain(cached=False)),
}


@pytest.mark.parametrize("case", HEALTHY)
def test_healthy_models_agree(case):
    result = wb.compare_generation(*HEALTHY[case](), PROMPT, 12)
    assert (result.ok, result.step, result.comparison) == (True, None, None), result
    assert result.divergence.shape == (12,) and result.divergence.max() < (1e-5 if "float16" in case else 1e-11)
    assert "ok for 12 steps" in repr(result)


def test_both_sides_are_fed_the_greedy_tokens_of_the_reference(tmp_path):
    result = wb.compare_generation(plain("positions"), fused(), PROMPT, 8)
    right = logits_in_onnxruntime(tmp_path, plain(cached=False), result.tokens)
    assert result.tokens.tolist() == PROMPT + right[4:-1].argmax(-1).tolist()
    assert len(result.divergence) == 8 and 0 < result.agreement.sum() < 8


def test_the_divergence_is_that_of_the_subject_from_the_reference(tmp_path):
    later = np.arange(20)
    result = wb.compare_generation(plain("rotary table"), fused(), PROMPT, 21, continuation=later)
    assert result.tokens.tolist() == [*PROMPT, *later]
    graphs = plain(cached=False), plain("rotary table", cached=False)
    p, q = (np.exp(logits_in_onnxruntime(tmp_path, graph, result.tokens)[4:]) for graph in graphs)
    p, q = p / p.sum(-1, keepdims=True), q / q.sum(-1, keepdims=True)
    np.testing.assert_allclose(result.divergence, (p * np.log(p / q)).sum(-1), 1e-3, 1e-9)
    assert result.agreement.tolist() == (p.argmax(-1) == q.argmax(-1)).tolist()
    assert kl_divergence(np.array([0, -np.inf]), np.array([5, -np.inf])) == 0


REFERENCES = {"plain": plain, "fused": fused, "no cache": lambda: plain(cached=False), "uncached": lambda: "uncached"}
FAULTS = [
    (make, fault, reference)
    for make, fault in PLANTED
    for reference in REFERENCES
    if reference != "uncached" or fault == "positions"  # Both runs would share any other.
]


@pytest.mark.parametrize(("make", "fault", "reference"), FAULTS)
def test_a_planted_fault_gets_its_step_and_its_node(make, fault, reference):
    step, node, most_suspects = PLANTED[make, fault]
    result = wb.compare_generation(make(fault), REFERENCES[reference](), PROMPT, step + 3)
    assert (result.status, result.step, result.comparison.status) == ("differs", step, "differs"), result
    assert result.comparison.culprit == node and len(result.comparison.suspects) <= most_suspects, result
    assert not blamed(result) & {"embed", "norm0", "o0", "add0", "norm1", "o1", "lm_head"}, result
    assert f"not ok at step {step}" in repr(result)


@pytest.mark.parametrize("make", [plain, fused])
def test_a_wrong_cache_gets_the_step_that_wrote_it(make):
    result = wb.compare_generation(make("cache of keys"), plain(), PROMPT, 3)
    assert (result.step, result.comparison.culprit) == (0, "spoil"), result


def test_a_table_that_goes_wrong_within_the_prompt_is_found():
    result = wb.compare_generation(plain("rotary table"), fused(), range(30), 1)
    assert blamed(result) == {"pick_cos1", "pick_sin1"} and "position 20" in repr(result), result


def test_positions_and_masks_are_not_blamed_for_another_fault():
    result = wb.compare_generation(with_weight(plain(), "wq1", 0.3), fused(), range(30), 2)
    assert "q1" in blamed(result) and "mends" not in repr(result), result


@pytest.mark.parametrize("make", [plain, fused])
def test_the_cache_is_not_blamed_for_a_mask_that_both_runs_share(make):
    result = wb.compare_generation(make("mask"), "uncached", PROMPT, 3)
    assert (result.step, result.comparison.culprit) == (1, None) and "not causal" in repr(result), result


def test_without_a_second_model_positions_are_narrowed_down_to_their_own_node():
    assert wb.compare_generation(plain("positions"), "uncached", PROMPT, 2).comparison.culprit == "positions"


def test_a_dynamic_scale_is_not_blamed_for_a_wrong_cache(tmp_path):
    wb.save(plain("cache of keys"), tmp_path / "float.onnx")
    quantize_dynamic(tmp_path / "float.onnx", tmp_path / "int8.onnx", op_types_to_quantize=["MatMul"])
    result = wb.compare_generation(tmp_path / "int8.onnx", "uncached", PROMPT, 3)
    assert (result.step, result.comparison.culprit) == (1, None) and "Another reference" in repr(result), result


def test_a_node_that_reads_an_unchecked_cache_is_not_called_the_culprit():
    graph, swap = plain(), {"present.1.key": "present.1.value", "present.1.value": "present.1.key"}
    swapped = replace(graph, aliases={name: graph.tensor(swap.get(name, name)) for name in graph.outputs})
    verdict = repr(wb.compare_generation(swapped, "uncached", PROMPT, 3))
    assert "or in the cache that it reads" in verdict and "culprit" not in verdict


def test_the_node_that_makes_a_nan_is_named():
    result = wb.compare_generation(with_node(plain(), "softmax1", op="Sqrt"), fused(), PROMPT, 2)
    assert 'Sqrt "softmax1" made NaN' in repr(result)


def test_a_mask_that_ignores_the_cache_is_not_matched_with_a_count():
    graph = plain()
    queries = graph.writer[graph.node("hide").inputs[1]]
    faulty = with_node(graph, queries.name, inputs=(graph.node("count").outputs[0], *queries.inputs[1:]))
    result = wb.compare_generation(faulty, plain(cached=False, last_only=True), PROMPT, 3)
    assert result.step == 1 and {"count", "hide"} <= blamed(result), result


def test_without_a_second_model_a_wrong_cache_is_found():
    result = wb.compare_generation(plain("cache of keys"), "uncached", PROMPT, 3)
    assert result.step == 1 and blamed(result) == {"spoil", "keys1"} and "present.1.key" in repr(result), result


@pytest.mark.parametrize(
    ("fault", "step", "node"), [("rotary table", 16, "attention1"), ("positions", 1, "positions"), ("mask", 0, "hide")]
)
def test_a_fault_shows_through_the_rounding_of_float16(fault, step, node):
    result = wb.compare_generation(fused(fault, np.float16), plain(), PROMPT, 18)
    assert (result.step, result.comparison.culprit) == (step, node), result


def test_a_cache_that_is_kept_otherwise_is_not_blamed_for_another_fault():
    result = wb.compare_generation(plain("rotary table", keys_stored_as=-2.0), fused(), PROMPT, 18)
    assert result.step == 16 and "pick_cos1" in blamed(result), result


@pytest.mark.parametrize("reference", ["uncached", "onnxruntime", fused()], ids=["uncached", "onnxruntime", "fused"])
def test_a_merged_decoder_is_found_in_its_folder(tmp_path, reference):
    assert wb.compare_generation(merged(tmp_path), reference, PROMPT, 4).ok
    if reference != "onnxruntime":
        result = wb.compare_generation(merged(tmp_path, "positions"), reference, PROMPT, 4)
        assert (result.step, result.comparison.culprit) == (1, "later/positions"), result


def test_a_session_is_a_reference_with_a_model_of_its_own(tmp_path):
    wb.save(fused(), tmp_path / "fused.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "fused.onnx")
    assert wb.compare_generation(plain(), session, PROMPT, 4).ok
    result = wb.compare_generation(plain("positions"), session, PROMPT, 4)
    assert (result.step, result.comparison.culprit) == (1, "positions"), result


def test_a_batch_is_generated_row_by_row():
    rows = [PROMPT, PROMPT[::-1]]
    result = wb.compare_generation(fused(), plain(), {"input_ids": rows, "attention_mask": np.ones((2, 5))}, 4)
    assert result.ok
    assert result.tokens.tolist() == [wb.compare_generation(fused(), plain(), row, 4).tokens.tolist() for row in rows]


def stream(keeps=1, fixed=False, batch="N"):
    b, random = wb.Builder("stream"), np.random.default_rng(0)
    x, h = b.input("audio", (4 if fixed else "time", batch, 3)), b.input("h_in", (1, batch, 5))
    w, r = (b.parameter(name, random.standard_normal((1, 15, size), np.float32)) for name, size in (("w", 3), ("r", 5)))
    y, last = b.GRU(x, w, r, None, None, b.Mul(h, keeps, name="carry"), hidden_size=5, outputs=2, name="gru")
    return b.build(speech=b.Sigmoid(y), h_out=last)


CHUNKS = np.random.default_rng(0).standard_normal((6, 4, 2, 3), np.float32)


@pytest.mark.parametrize("state", [{"h_in": "h_out"}, {"h_out": "h_in"}])
@pytest.mark.parametrize("reference", ["uncached", stream()], ids=["uncached", "a model"])
def test_a_streaming_rnn_is_wired_by_the_names_that_are_given(state, reference):
    healthy = wb.compare_generation(stream(), reference, CHUNKS, 6, state=state)
    assert healthy.ok and healthy.errors.shape == (6,) and np.isnan(healthy.divergence).all()
    result = wb.compare_generation(stream(keeps=0.5), reference, CHUNKS, 6, state=state)
    assert result.step == 1 and "carry" in blamed(result), result


def test_a_function_is_a_reference_with_its_own_state():
    def ours(inputs):
        return wb.run(stream(), inputs).outputs

    options = {"state": {"h_in": "h_out"}, "inputs": {"h_in": np.ones((1, 2, 5))}}
    assert wb.compare_generation(stream(fixed=True), ours, CHUNKS, 6, **options).ok
    assert wb.compare_generation(stream(keeps=0.5), ours, CHUNKS, 6, **options).step == 0


def test_a_node_that_drops_the_state_is_suspected_though_it_gives_zeros_on_both_sides():
    result = wb.compare_generation(stream(keeps=0), "uncached", CHUNKS, 3, state={"h_in": "h_out"})
    assert result.step == 1 and "carry" in blamed(result), result


def test_chunks_may_differ_in_length_and_come_from_a_generator():
    chunks, options = [CHUNKS[0], CHUNKS[1], CHUNKS[2][:1]], {"state": {"h_in": "h_out"}}
    result = wb.compare_generation(stream(), "uncached", iter(chunks), 3, **options)
    assert result.ok and [len(chunk) for chunk in result.tokens] == [4, 4, 1]
    assert wb.compare_generation(stream(keeps=0.5), "uncached", chunks, 3, **options).step == 1
    for subject, given, words in [
        (stream(), [CHUNKS[0], CHUNKS[1][:, :1]], "only in time"),
        (stream(), CHUNKS[:, 0], "needs 2×3"),
        (stream(fixed=True, batch=2), CHUNKS, "cannot run on the whole sequence"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=words):
            wb.compare_generation(subject, "uncached", given, 2, **options)


@pytest.mark.parametrize(("start", "is_right"), [(-2, True), (-3, False)])
def test_a_stream_may_give_fewer_frames_than_it_takes(start, is_right):
    b, random = wb.Builder("strided"), np.random.default_rng(0)
    frames = b.Concat(b.input("tail", (1, 2, 2)), b.input("x", (1, 2, "time")), axis=2)
    y = b.Conv(frames, random.standard_normal((3, 2, 3), np.float32), strides=[2])
    graph = b.build(y=y, kept=b.Gather(frames, np.int64([start, -1]), axis=2))
    result = wb.compare_generation(graph, "uncached", random.standard_normal((4, 1, 2, 6)), 4, state={"tail": "kept"})
    assert result.ok == is_right, result


def with_outputs(wrong=False, **outputs):
    """A decoder that sums its embeddings. `outputs` are name → what it holds. All but the logits can be wrong."""
    b, random = wb.Builder("sums"), np.random.default_rng(0)
    past, table = b.input("past", ("batch", "before", 4)), random.standard_normal((WORDS, 4), np.float32)
    present = b.Concat(past, b.Gather(table, b.input("input_ids", ("batch", "new"), "int64")), axis=1)
    sums = b.Slice(b.CumSum(present, np.int64(1)), b.Shape(past, start=1, end=2), np.int64([99]), np.int64([1]))
    logits = b.MatMul(b.Sin(sums), random.standard_normal((4, WORDS), np.float32))
    hidden = b.Mul(sums, np.float32([1 + wrong, 1, 1, 1]), name="scale")
    kinds = {
        "logits": lambda: logits,
        "hidden": lambda: hidden,
        "pooled": lambda: b.Gather(hidden, np.int64(-1), axis=1),
        "channels first": lambda: b.Transpose(hidden, perm=[0, 2, 1]),
        "NaN": lambda: b.Log(hidden),
        "ids": lambda: b.ArgMax(logits, axis=-1, keepdims=0),
        "last id": lambda: b.ArgMax(b.Gather(logits, np.int64(-1), axis=1), axis=-1, keepdims=0),
    }
    return b.build(**{name: kinds[kind]() for name, kind in outputs.items()}, present=present)


@pytest.mark.parametrize("kind", ["hidden", "pooled", "channels first"])
def test_an_output_beside_the_logits_is_compared_in_full(kind):
    healthy = with_outputs(scores="logits", more=kind)
    for reference in ("uncached", with_outputs(more=kind, scores="logits"), with_outputs(a="logits", b=kind)):
        assert wb.compare_generation(healthy, reference, PROMPT, 4).ok
    for name in ("more", "renamed"):
        result = wb.compare_generation(with_outputs(True, scores="logits", **{name: kind}), healthy, PROMPT, 4)
        assert (result.step, result.comparison.culprit) == (0, "scale"), result


def test_an_output_that_nothing_vouches_for_is_not_ok():
    for kind, reference in [("hidden", with_outputs(logits="logits")), ("NaN", "uncached")]:
        result = wb.compare_generation(with_outputs(logits="logits", more=kind), reference, PROMPT, 4)
        assert result.status == "inconclusive", result


@pytest.mark.parametrize("kind", ["ids", "last id"])
def test_a_decoder_that_chooses_its_tokens_is_fed_them(kind):
    result = wb.compare_generation(with_outputs(next=kind), "uncached", PROMPT, 6)
    greedy = wb.compare_generation(with_outputs(logits="logits"), "uncached", PROMPT, 6).tokens
    assert result.ok and result.tokens.tolist() == greedy.tolist() and greedy[len(PROMPT) :].any(), result
    assert np.isnan(result.divergence).all() and "<img" in with_verdict(result)["text/html"]
    with pytest.raises(wb.WorkbenchError, match="both give logits"):
        wb.compare_generation(with_outputs(next=kind), with_outputs(logits="logits"), PROMPT, 2)


def summing(gain):
    b = wb.Builder("sum")
    total = b.Mul(b.input("total", (1, 8)), gain, name="gain") + b.input("x", (1, 8))
    return b.build(y=b.Identity(total), new=total)


def test_errors_that_only_add_up_are_no_agreement():
    result = wb.compare_generation(summing(1.00002), summing(1), np.ones((300, 1, 8)), 300, state={"total": "new"})
    # The error grows by 0.00001 a step, 0.001 is allowed, and a step is looked into whenever it has doubled.
    assert result.status == "differs" and 100 <= result.step <= 200, result


def with_weight(graph, name, value):
    return replace(graph, weights={**graph.weights, name: np.full_like(graph.weights[name], value)})


@pytest.mark.parametrize(
    ("subject", "reference", "prompt", "steps", "why"),
    [
        (plain(), "uncached", PROMPT, 1, "the same run"),
        (fused(), plain(), [1] * (POSITIONS - 1), 4, "At step 2 the reference has a fault"),
        (fused(), plain(), [WORDS], 4, "At step 0 the reference has a fault"),
        (with_weight(plain(), "head", np.nan), "uncached", PROMPT, 4, "NaN"),
        (with_weight(plain(), "head", 0), "uncached", PROMPT, 4, "all equal"),
        (plain(), lambda inputs: 1 / 0, PROMPT, 4, "ZeroDivisionError"),
        (plain(), lambda inputs: {"logits": np.ones((1, 5, WORDS))}, PROMPT, 4, "does not give"),
    ],
)
def test_too_little_evidence_is_inconclusive(subject, reference, prompt, steps, why):
    result = wb.compare_generation(subject, reference, prompt, steps)
    assert (result.status, result.ok, result.step) == ("inconclusive", False, None) and why in repr(result)
    assert "<img" in with_verdict(result)["text/html"]


def test_a_subject_that_stops_differs_at_that_step():
    graph = fused()
    short = replace(
        graph,
        weights={**graph.weights, **{name: graph.weights[name][:7] for name in ("cos1", "sin1")}},
        declared={name: each for name, each in graph.declared.items() if name not in graph.weights},
    )
    result = wb.compare_generation(short, plain(), PROMPT, 6)
    assert (result.step, len(result.divergence)) == (3, 3) and "attention1" in blamed(result), result


def test_nan_in_the_subject_differs():
    result = wb.compare_generation(with_weight(plain(), "wo1", np.nan), fused(), PROMPT, 3)
    assert (result.step, result.agreement.tolist()) == (0, [0, 0, 0]) and "o1" in blamed(result), result
    assert "<img" in with_verdict(result)["text/html"]


@pytest.mark.parametrize(
    ("arguments", "keywords", "text"),
    [
        ((plain(), "uncached", "Hello", 2), {}, "not text"),
        ((plain(), "uncached", [], 2), {}, "one or more token ids"),
        ((plain(), "uncached", [1.5], 2), {}, "token ids"),
        ((plain(), "uncached", [-1], 2), {}, "none negative"),
        ((plain(), "uncached", {"input_ids": [[1, 0]], "attention_mask": [[1, 0]]}, 2), {}, "padded"),
        ((plain(), "uncached", PROMPT, 0), {}, "1 or more"),
        ((plain(), "uncached", PROMPT, 2), {"tolerance": -1}, "tolerance"),
        ((plain(), "uncached", PROMPT, 2), {"inputs": {"attention_mask": [[1] * 5]}}, "changes from step to step"),
        ((plain(), "uncached", PROMPT, 2), {"inputs": {"input_ids": [PROMPT]}}, "changes from step to step"),
        ((plain(), "uncahced", PROMPT, 2), {}, '"uncached"'),
        ((plain(), 7, PROMPT, 2), {}, "not int"),
        ((None, plain(), PROMPT, 2), {}, "The subject is"),
        ((plain(cached=False), "uncached", PROMPT, 2), {}, "reads no cache"),
        ((replace(plain(), outputs=("logits",)), fused(), PROMPT, 2), {}, "is known to feed"),
        ((stream(), stream(), CHUNKS, 2), {}, "state={input: output}"),
        ((stream(), stream(), CHUNKS, 2), {"state": {"h_in": "h_ot"}}, '"h_out"'),
        ((stream(), stream(), CHUNKS, 7), {"state": {"h_in": "h_out"}}, "a chunk for each of the 7 steps"),
        ((stream(fixed=True), "uncached", CHUNKS, 2), {"state": {"h_in": "h_out"}}, "this generation needs"),
    ],
)
def test_bad_arguments_are_explained(arguments, keywords, text):
    with pytest.raises(wb.WorkbenchError) as error:
        wb.compare_generation(*arguments, **keywords)
    assert text in str(error.value)


def test_no_cache_but_the_last_few_is_kept():
    def peak(steps):
        b = wb.Builder()
        total = b.input("total", (1, 50_000)) + b.input("x", (1, 1))
        graph = b.build(y=b.ReduceSum(total), new=total)
        gc.collect()
        tracemalloc.start()
        assert wb.compare_generation(graph, graph, np.ones((steps, 1, 1)), steps, state={"total": "new"}).ok
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(100) < 1.1 * peak(5)


def test_the_cache_starts_empty_with_the_size_that_its_reader_needs():
    trace = wb.compare_generation(fused("mask"), plain(), PROMPT, 1).comparison.trace
    assert [array.shape for name, array in trace.inputs.items() if "past" in name] == [(1, 2, 0, SIZE)] * 2 * LAYERS


def test_the_plot_and_the_verdict_of_a_notebook():
    result = wb.compare_generation(replace(plain("positions"), name="<b>"), fused(), PROMPT, 8)
    ax = wb.plot.generation(result)
    lines = {line.get_label(): line for line in ax.lines}
    np.testing.assert_array_equal(ax.lines[0].get_ydata()[1:], result.divergence[1:])
    assert list(lines["differs from step 1"].get_xdata()) == [1, 1]
    assert lines["another top-1"].get_xdata().tolist() == np.flatnonzero(result.agreement == 0).tolist()
    plt.close(ax.figure)
    assert "&lt;b&gt;" in with_verdict(result)["text/html"] and not plt.get_fignums()
