"""One tiny Llama with random weights, as each exporter would write it, and the faults that can be planted in it."""

import numpy as np
import onnx

import workbench as wb

WORDS, WIDTH, HEADS, KEY_HEADS, SIZE, LAYERS, POSITIONS = 50, 32, 4, 2, 16, 2, 64
PROMPT = [3, 14, 15, 9, 26]


class _Llama:
    def __init__(self, name, fault, dtype):
        self.b, self.fault, self.dtype, self.presents = wb.Builder(name), fault, dtype, {}
        self.random = np.random.default_rng(0)
        self.ids = self.b.input("input_ids", ("batch_size", "sequence_length"), "int64")
        self.mask = self.b.input("attention_mask", ("batch_size", "total_sequence_length"), "int64")

    def weight(self, name, rows, columns, scale=None):
        array = self.random.standard_normal((rows, columns)) * (scale or rows**-0.5)
        return self.b.parameter(name, array.astype(self.dtype))

    def tables(self, layer):
        angles = np.arange(POSITIONS)[:, None] * 100 ** -np.linspace(0, 1, SIZE // 2, endpoint=False)
        angles[20:] *= 0.5 if (self.fault, layer) == ("rotary table", 1) else 1
        return [self.b.constant(f(angles).astype(self.dtype), name=f"{f.__name__}{layer}") for f in (np.cos, np.sin)]

    def past(self, layer, size=SIZE):
        shape = ("batch_size", KEY_HEADS, "past_sequence_length", size)
        return [self.b.input(f"past_key_values.{layer}.{kind}", shape, self.dtype) for kind in ("key", "value")]

    def built(self, attend, last_only=False):
        b, ones = self.b, np.ones(WIDTH, self.dtype)
        x = b.Gather(self.weight("embedding", WORDS, WIDTH, 1), self.ids, name="embed")
        for at in range(LAYERS):
            h = b.RMSNormalization(x, ones, name=f"norm{at}")
            widths = zip("qkv", (HEADS, KEY_HEADS, KEY_HEADS), strict=True)
            qkv = [b.MatMul(h, self.weight(f"w{n}{at}", WIDTH, heads * SIZE), name=f"{n}{at}") for n, heads in widths]
            y, keys, values = attend(at, *qkv)
            if (self.fault, at) == ("cache of keys", 1):
                keys = b.Neg(keys, name="spoil")
            self.presents |= {f"present.{at}.key": keys, f"present.{at}.value": values}
            x = b.Add(x, b.MatMul(y, self.weight(f"wo{at}", HEADS * SIZE, WIDTH), name=f"o{at}"), name=f"add{at}")
        logits = b.MatMul(x[:, -1:] if last_only else x, self.weight("head", WIDTH, WORDS), name="lm_head")
        return b.build(logits=logits, **self.presents)


def plain(fault=None, dtype=np.float32, *, cached=True, last_only=False, keys_stored_as=1.0):
    """In small standard operators, with the mask and the positions worked out inside."""
    model = _Llama("plain", fault, dtype)
    b, pasts = model.b, [model.past(layer) for layer in range(LAYERS)] if cached else None
    new, total = (b.Squeeze(b.Shape(each, start=1, end=2)) for each in (model.ids, model.mask))
    places = b.Add(b.Range(0, new, 1, name="count"), total - new, name="places")
    positions = b.Range(0, new, 1, name="positions") if fault == "positions" else places
    is_short = fault == "mask"
    hidden = b.op(
        "GreaterOrEqual" if is_short else "Greater", b.Range(0, total, 1), b.Unsqueeze(places, [1]), name="hide"
    )
    bias = b.Where(hidden, np.array(-1e4, dtype), np.array(0, dtype), name="bias")

    def attend(at, *qkv):
        q, k, v = (b.Transpose(b.Reshape(x, np.int64([0, 0, -1, SIZE])), perm=[0, 2, 1, 3]) for x in qkv)
        cos, sin = (b.Gather(table, positions, name=f"pick_{table.name}") for table in model.tables(at))
        halves = (b.Split(x, axis=3, num_outputs=2) for x in (q, k))
        q, k = (b.Concat(one * cos - two * sin, one * sin + two * cos, axis=3) for one, two in halves)
        if cached:
            old = pasts[at][0] if keys_stored_as == 1 else pasts[at][0] / keys_stored_as
            k, v = b.Concat(old, k, axis=2, name=f"keys{at}"), b.Concat(pasts[at][1], v, axis=2, name=f"values{at}")
        shared = [b.Gather(x, np.arange(HEADS) * KEY_HEADS // HEADS, axis=1) for x in (k, v)]
        weights = b.Softmax(q @ b.Transpose(shared[0], perm=[0, 1, 3, 2]) * SIZE**-0.5 + bias, name=f"softmax{at}")
        y = b.Reshape(b.Transpose(weights @ shared[1], perm=[0, 2, 1, 3]), np.int64([0, 0, -1]))
        return y, k if keys_stored_as == 1 else k * keys_stored_as, v

    return model.built(attend, last_only)


def fused(fault=None, dtype=np.float32):
    """As onnxruntime-genai writes it. Its cache does not even declare the size of a head."""
    model = _Llama("fused", fault, dtype)
    b = model.b
    last = b.Cast(b.Sub(b.ReduceSum(model.mask, [1], keepdims=0), 1, name="last"), to="int32")
    total = b.Cast(b.Squeeze(b.Shape(model.mask, start=1, end=2)), to="int32")
    count = b.Unsqueeze(b.Range(0, b.Squeeze(b.Shape(model.ids, start=1, end=2)), 1, name="positions"), [0])
    if fault == "mask":
        last = b.Max(b.Sub(last, 1, name="hide"), 0)

    def attend(at, *qkv):
        operands = (
            *qkv,
            *model.past(at, "kv_cache_dim"),
            last,
            total,
            *model.tables(at),
            *[count] * (fault == "positions"),
        )
        options = {"num_heads": HEADS, "kv_num_heads": KEY_HEADS, "do_rotary": 1}
        return b.op(
            "GroupQueryAttention", *operands, domain="com.microsoft", outputs=3, name=f"attention{at}", **options
        )

    return model.built(attend)


# The step at which a fault shows, its node, and how many others may be suspected.
PLANTED = {
    (plain, "rotary table"): (16, "pick_cos1", 1),
    (fused, "rotary table"): (16, "attention1", 0),
    (plain, "positions"): (1, "positions", 2),
    (fused, "positions"): (1, "positions", 1),
    (plain, "mask"): (0, "hide", 5),
    (fused, "mask"): (0, "hide", 1),
}


def merged(folder, fault=None):
    """As Optimum merges the graph for the prompt and the one for later steps, under one If."""
    branches = []
    for name, graph in (("later", plain(fault)), ("first", plain(cached=False))):
        wb.save(graph, folder / f"{name}.onnx")
        branches.append(onnx.load(folder / f"{name}.onnx"))
    model = onnx.ModelProto.FromString(branches[0].SerializeToString())
    bodies = []
    for name, branch in zip(("later/", "first/"), branches, strict=True):
        body = onnx.compose.add_prefix_graph(branch.graph, name, rename_inputs=False)
        del body.input[:]
        bodies.append(body)
    outputs = [output.name for output in model.graph.output]
    for part in ("node", "initializer", "value_info"):
        model.graph.ClearField(part)
    model.graph.input.append(onnx.helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1]))
    choice = onnx.helper.make_node(
        "If", ["use_cache_branch"], outputs, "if", then_branch=bodies[0], else_branch=bodies[1]
    )
    model.graph.node.append(choice)
    onnx.save(model, folder / "decoder_model_merged.onnx")
    return folder
