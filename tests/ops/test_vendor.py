"""onnxruntime's own operators against onnxruntime, on seeded draws of their attributes and optional inputs."""

import zlib
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx
import pytest

import workbench as wb
from tests.ops.test_gradients import assert_matches_finite_differences
from tests.support.oracles import relative_error, unoptimised_session
from workbench.graph.dtypes import is_float, to_onnx
from workbench.ops.core import registry

DRAWS = 40


class Form(NamedTuple):
    inputs: list
    attributes: dict
    outputs: tuple = (True,)  # Which are asked for.
    stored: tuple = ()  # The inputs that are weights.


class Dice:
    def __init__(self, op, seed, dtype):
        self.random, self.dtype = np.random.default_rng([zlib.crc32(op.encode()), seed]), dtype

    def normal(self, *shape):
        return self.random.standard_normal(shape).astype(self.dtype)

    def whole(self, low, high, *shape, dtype=np.int32):
        return self.random.integers(low, high + 1, shape).astype(dtype)

    def one_of(self, *options):
        return options[self.random.integers(len(options))]

    def maybe(self, value):
        return self.one_of(value, None)

    def tables(self, pairs):
        angles = self.random.uniform(0, 6, (24, pairs))
        return np.cos(angles).astype(self.dtype), np.sin(angles).astype(self.dtype)

    def mask(self, batch, queries, keys, *more):
        ends, flags = self.whole(1, keys, batch), self.whole(0, 1, batch, queries, keys)
        flags[..., 0] = 1
        return self.one_of(None, ends, flags[:, 0], flags, *more)


def activation(bias=lambda d, x: None, **attributes):
    def draw(d):
        x = 2 * d.normal(*d.one_of((8,), (3, 8), (2, 3, 8)))
        return Form([x, bias(d, d.normal(8))], {name: d.maybe(value) for name, value in attributes.items()})

    return draw


def simplified_norm(d):
    axis = d.one_of(None, 1, -2, 2)
    inputs = [d.normal(2, 3, 8), d.normal(*(2, 3, 8)[axis or -1 :])]
    return Form(inputs, {"axis": axis, "epsilon": d.maybe(0.3)}, d.one_of((True,), (True, True)))


def skip_norm(optional):
    def draw(d):
        x, skip = d.one_of(((2, 3, 8),) * 2, ((2, 3, 8), (1, 3, 8)), ((2, 3, 8), (3, 8)), ((5, 8),) * 2)
        inputs = [d.normal(*x), d.normal(*skip), d.normal(8), *(d.maybe(d.normal(8)) for _ in range(optional))]
        return Form(inputs, {"epsilon": d.maybe(0.3)}, d.one_of((True,), (True, False, False, True)))

    return draw


def embed(d):
    segment_ids, segments = d.one_of((None, None), (d.whole(0, 1, 2, 5), d.normal(2, 8)))
    mask, positions = np.int32(np.arange(5) < d.whole(1, 5, 2, 1)), d.whole(0, 6, d.one_of(1, 2), 5)
    tables = [d.normal(11, 8), d.normal(7, 8), segments, d.normal(8), d.normal(8)]
    inputs = [d.whole(0, 10, 2, 5), segment_ids, *tables, d.maybe(mask), d.maybe(positions)]
    return Form(inputs, {"epsilon": d.maybe(0.3), "mask_index_type": d.maybe(1)}, (True,) * d.one_of(2, 3))


def fused_matmul(d):
    plain = [((3, 4), (4, 5)), ((2, 3, 4), (4, 5)), ((3, 4), (2, 4, 5)), ((4,), (4, 5)), ((2, 3, 4), (4,))]
    shapes = d.one_of(*plain, *[((2, 3, 4), (2, 4, 5)), ((6, 2, 3, 4), (6, 2, 4, 5))] * 3)
    inputs, attributes = [], {"alpha": d.maybe(0.5)}
    for side, x in zip("AB", (d.normal(*shape) for shape in shapes), strict=True):
        turned, batch_turned = (
            d.one_of(0, side == "B" or len(shapes[1]) > 1),
            d.one_of(0, 1) * (len(shapes[0]) == len(shapes[1]) > 2),
        )
        x = x.mT if turned and x.ndim > 1 else x
        inputs.append(np.ascontiguousarray(np.moveaxis(x, -2, 0) if batch_turned else x))
        attributes |= {f"trans{side}": int(turned), f"transBatch{side}": batch_turned}
    return Form(inputs, attributes)


def matmul_nbits(d):
    K, N, block, level = d.one_of(64, 40, 96), d.one_of(5, 16), d.one_of(16, 32, 64), d.one_of(0, 1, 4)
    bits, blocks = d.one_of(4, 8, 4 if level == 4 else 2), -(-K // block)
    packed = d.whole(0, 255, N, -(-blocks * bits // 8), dtype=np.uint8)
    zeros = d.one_of(None, packed, packed if level == 4 or bits != 4 else d.normal(N, blocks) + 8)
    b, scales = d.whole(0, 255, N, blocks, block * bits // 8, dtype=np.uint8), d.normal(N, blocks) / 2**bits
    inputs = [
        d.normal(*d.one_of((1,), (2, 3)), K),
        b,
        d.one_of(scales, scales.ravel()),
        zeros,
        None,
        d.maybe(d.normal(N)),
    ]
    return Form(inputs, {"K": K, "N": N, "block_size": block, "bits": bits, "accuracy_level": level}, stored=(1, 2, 3))


def gather_blocks(d):
    dtype, shape, block = (
        d.one_of(np.uint8, ml_dtypes.int4, ml_dtypes.uint4),
        [20, *d.one_of((), (3,)), 48],
        d.one_of(16, 32),
    )
    is_packed = dtype is np.uint8
    bits = d.one_of(2, 4, 8) if is_packed else 4
    along, blocked = (0, -1) if is_packed else (d.one_of(0, -1), d.one_of(0, -1))
    low, high, per_byte = ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max, 8 // bits if is_packed else 1
    scales = [*shape]
    scales[blocked] = -(-shape[blocked] // block)
    data, zeros = (d.whole(low, high, *each[:-1], -(-each[-1] // per_byte), dtype=dtype) for each in (shape, scales))
    inputs = [data, d.whole(-24, 24, 2, 3, dtype=d.one_of(np.int32, np.int64)), d.normal(*scales), d.maybe(zeros)]
    return Form(
        inputs, {"bits": bits, "block_size": block, "gather_axis": along, "quantize_axis": blocked}, stored=(0, 2, 3)
    )


def rotary(d):
    rotated = d.one_of(0, 4, 8)
    positions = d.whole(0, 20, *d.one_of((1,), (2, 3)), dtype=np.int64)
    inputs = [d.normal(*d.one_of((2, 3, 16), (2, 2, 3, 8))), positions, *d.tables((rotated or 8) // 2)]
    return Form(
        inputs, {"interleaved": d.maybe(1), "rotary_embedding_dim": rotated, "num_heads": 2 if rotated else d.maybe(2)}
    )


def attention_options(d):
    return {"num_heads": 2, "scale": d.maybe(0.7), "unidirectional": d.maybe(1), "mask_filter_value": d.maybe(-2.0)}


def multi_head(d):
    queries, past, size, in_heads = d.one_of(1, 3), d.one_of(None, 0, 2), d.one_of(4, 6), d.one_of(0, 0, 1)
    past, new = None if in_heads else past, d.one_of(queries, 5)
    size = size if past is None and not in_heads else 4
    k, v = (d.normal(2, 2, new, each) if in_heads else d.normal(2, new, 2 * each) for each in (4, size))
    keys, cache = new + (past or 0), [] if past is None else [d.normal(2, 2, past, 4), d.normal(2, 2, past, size)]
    scores = d.maybe(d.normal(d.one_of(1, 2), d.one_of(1, 2), queries, keys))
    inputs = [d.normal(2, queries, 8), k, v, d.maybe(d.normal(16 + 2 * size)), d.mask(2, queries, keys), scores, *cache]
    options = attention_options(d) | ({} if queries in (1, new) else {"unidirectional": 0})
    return Form(inputs, options, (True,) * (1 if in_heads else 3 if cache else d.one_of(1, 3)))


def attention(d):
    queries, past = d.one_of(1, 3), d.one_of(None, 0, 2)
    widths, keys = d.one_of(None, (8, 8, 8), (8, 8, 8 if past is not None else 12)), queries + (past or 0)
    width, cache = sum(widths or (24,)), None if past is None else d.normal(2, 2, 2, past, 4)
    mask = d.mask(2, queries, keys, np.int32([keys, keys, 0, min(1, keys - queries)]))
    scores = None if past is not None else d.maybe(d.normal(d.one_of(1, 2), d.one_of(1, 2), queries, keys))
    inputs = [d.normal(2, queries, 6), d.normal(6, width) / 2, d.normal(width), mask, cache, scores]
    return Form(inputs, attention_options(d) | {"qkv_hidden_sizes": widths}, (True,) * (1 if past is None else 2))


def grouped(d):
    # A prompt, which may be padded; one token, on caches of unequal lengths; and several tokens on a cache.
    batch, new, past = d.one_of((2, 4, 0), (2, 1, 5), (1, 3, 4))
    lengths = np.int32([past + new, past + new - d.one_of(0, 1, 2)][:batch])
    size, room = d.one_of(16, 32), d.one_of(past, 12)
    qkv = [d.normal(batch, new, heads * size) for heads in (4, 2, 2)]
    qkv = d.one_of(qkv, [np.concatenate(qkv, -1), None, None])
    cache = [d.normal(batch, 2, room, size) for _ in "kv"] if past or d.one_of(0, 1) else [None, None]
    tables = d.one_of((None, None), d.tables(8))
    positions = None if tables[0] is None else d.maybe(d.whole(0, 20, batch, new, dtype=np.int64))
    scores = d.maybe(d.normal(d.one_of(1, batch), d.one_of(1, 4), new, past + new))
    inputs = [*qkv, *cache, lengths - 1, np.int32(past + new), *tables, positions, scores, d.maybe(d.normal(4))]
    options = {"scale": 0.3, "softcap": 2.0, "local_window_size": 2, "rotary_interleaved": 1, "smooth_softmax": 1}
    if not past and len(set(lengths)) > 1:  # onnxruntime's own kernels differ on the window of a padded query.
        del options["local_window_size"]
    attributes = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": int(tables[0] is not None)}
    return Form(inputs, attributes | {name: d.maybe(value) for name, value in options.items()}, (True,) * 3)


FORMS = {
    "Gelu": activation(),
    "BiasGelu": activation(lambda d, bias: bias),
    "FastGelu": activation(Dice.maybe),
    "QuickGelu": activation(alpha=0.8),
    "SimplifiedLayerNormalization": simplified_norm,
    "SkipLayerNormalization": skip_norm(2),
    "SkipSimplifiedLayerNormalization": skip_norm(1),
    "EmbedLayerNormalization": embed,
    "FusedMatMul": fused_matmul,
    "MatMulNBits": matmul_nbits,
    "GatherBlockQuantized": gather_blocks,
    "RotaryEmbedding": rotary,
    "MultiHeadAttention": multi_head,
    "Attention": attention,
    "GroupQueryAttention": grouped,
}


def model_of(op, form):
    arrays = {f"x{at}": np.asarray(x) for at, x in enumerate(form.inputs) if x is not None}
    reads = [f"x{at}" * (f"x{at}" in arrays) for at in range(int([*arrays][-1][1:]) + 1)]
    writes = [f"y{at}" * asked for at, asked in enumerate(form.outputs)]
    attributes = {name: value for name, value in form.attributes.items() if value is not None}
    node = onnx.helper.make_node(
        op, reads, writes, "node", None, "" if op[:4] == "Simp" else "com.microsoft", **attributes
    )
    stored = [onnx.numpy_helper.from_array(arrays.pop(f"x{at}"), f"x{at}") for at in form.stored if f"x{at}" in arrays]
    inputs = [onnx.helper.make_tensor_value_info(name, to_onnx(x.dtype), x.shape) for name, x in arrays.items()]
    graph = onnx.helper.make_graph([node], op, inputs, [onnx.ValueInfoProto(name=y) for y in writes if y], stored)
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10), arrays


def with_floats_as(form, dtype):
    return form._replace(inputs=[x.astype(dtype) if x is not None and is_float(x.dtype) else x for x in form.inputs])


def chosen_kernel(trace):
    return next(choice.kernel for choice in trace.kernels("node") if choice.matches)


def test_every_vendor_operator_has_forms():
    assert {op for domain, op in registry.built_in if domain == "com.microsoft"} == FORMS.keys() - {
        "SimplifiedLayerNormalization"
    }


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float16, 2e-3)], ids=["float32", "float16"])
@pytest.mark.parametrize("op", FORMS)
def test_a_kernel_and_its_shapes_match_onnxruntime(op, dtype, tolerance):
    """onnxruntime has few half-precision kernels for the CPU, so it gets the same numbers as float32."""
    for seed in range(DRAWS if dtype is np.float32 else DRAWS // 5):
        form = FORMS[op](Dice(op, seed, dtype))
        (model, inputs), (wide, wide_inputs) = model_of(op, form), model_of(op, with_floats_as(form, np.float32))
        label = f"draw {seed}: {onnx.printer.to_text(model.graph.node[0])}, {[np.shape(x) for x in form.inputs]}"
        expected = unoptimised_session(wide.SerializeToString()).run(None, wide_inputs)
        trace = wb.run(graph := wb.load(model), inputs)
        assert (trace.findings, chosen_kernel(trace)) == ([], "numpy"), label
        for (name, ours), theirs in zip(trace.outputs.items(), expected, strict=True):
            assert relative_error(ours, theirs) <= tolerance, f"{name} of {label}"
            assert ours.dtype == (
                dtype if is_float(theirs.dtype) and (op[:4], name) != ("Simp", "y1") else theirs.dtype
            )
            foreseen = wb.infer_dims(graph).shape(name)
            assert foreseen == ours.shape or (op == "GroupQueryAttention" and foreseen[2] is None), label


@pytest.mark.parametrize("op", FORMS)
def test_a_rule_matches_finite_differences(op):
    for seed in range(DRAWS // 4):
        form = FORMS[op](Dice(op, seed, np.float64))
        form.attributes.pop("accuracy_level", None)  # It rounds.
        form = form._replace(stored=(0, 3) * (op == "GatherBlockQuantized"))
        model, inputs = model_of(op, form._replace(outputs=(True,)) if op[:4] == "Simp" else form)
        assert_matches_finite_differences(wb.load(model), inputs, f"draw {seed}")


def changed(op, inputs=(), outputs=None, **attributes):
    form = FORMS[op](d := Dice(op, 0, np.float32))
    operands = dict(enumerate(form.inputs)) | {at: make(d) for at, make in dict(inputs).items()}
    form = Form(
        [*map(operands.get, range(max(operands) + 1))],
        form.attributes | attributes,
        outputs or form.outputs,
        form.stored,
    )
    return model_of(op, form)


@pytest.mark.parametrize(
    ("model_and_inputs", "reason"),
    [
        (changed("GroupQueryAttention", causal=0, local_window_size=None), "causal=0"),
        (changed("GroupQueryAttention", outputs=(True,) * 4, qk_output=1), "the output output_qk"),
        (changed("GroupQueryAttention", {14: lambda d: d.normal(16)}), "the input q_norm_weight"),
        (changed("GroupQueryAttention", {20: lambda d: d.normal(1)}), "the input 20"),
        (changed("GroupQueryAttention", from_the_future=1), "from_the_future"),
        (changed("GroupQueryAttention", num_heads=None), "num_heads"),
        (changed("MultiHeadAttention", {0: lambda d: d.normal(2, 3, 2, 3, 4)}), "packed"),
        (changed("Attention", do_rotary=1), "do_rotary=1"),
        (changed("RotaryEmbedding", is_packed_batching=1), "is_packed_batching=1"),
        (changed("SkipLayerNormalization", outputs=(True, True)), "the output mean"),
        (changed("MatMulNBits", bits=3), "bits"),
        (changed("FastGelu", from_the_future=1), "from_the_future"),
    ],
)
def test_a_form_that_is_not_implemented_is_refused_by_name(model_and_inputs, reason):
    model, inputs = model_and_inputs
    ours = wb.run(wb.load(model), inputs).kernels("node")[0]
    assert (ours.kernel, ours.matches) == ("numpy", False) and reason in ours.reason


def test_onnxruntime_takes_over_a_refused_form_which_then_has_no_gradient():
    model, inputs = changed("GroupQueryAttention", causal=0, local_window_size=None)
    trace = wb.run(wb.load(model), inputs, backward="y0")
    assert chosen_kernel(trace) == "onnxruntime"
    np.testing.assert_array_equal(
        trace.value("y0"), unoptimised_session(model.SerializeToString()).run(None, inputs)[0]
    )
    assert [(finding.kind, "causal=0" in finding.message) for finding in trace.findings] == [("unsupported", True)]


@pytest.mark.parametrize(
    ("model_and_inputs", "text"),
    [
        (changed("GroupQueryAttention", {6: lambda d: np.int32(0), 5: lambda d: d.whole(90, 90, 1)}), "seqlens_k"),
        (changed("GroupQueryAttention", kv_num_heads=3), "cannot share"),
        (changed("RotaryEmbedding", {1: lambda d: np.int64([23])}), "has 24 positions"),
        (changed("EmbedLayerNormalization", {0: lambda d: d.whole(-1, -1, 2, 5)}), "-1"),
        (changed("MatMulNBits", {2: lambda d: d.normal(7)}), "its scales is 7"),
        (changed("BiasGelu", {1: lambda d: d.normal(1)}), "must be 8"),
    ],
)
def test_operands_that_do_not_fit_are_a_finding(model_and_inputs, text):
    model, inputs = model_and_inputs
    (finding,) = wb.run(wb.load(model), inputs).findings
    assert finding.node == "node" and text in finding.message
