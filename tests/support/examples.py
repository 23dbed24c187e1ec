"""Small graphs that several test files use."""

import numpy as np
import onnx

import workbench as wb

ONE_TO_FIFTY = np.arange(1, 51, dtype=np.float32).reshape(2, 1, 5, 5)
LOOP_INPUTS = {"x": [[1, 2], [3, 4], [5, 6]], "z": [0, 0]}


def relu_sqrt_relu():
    b = wb.Builder()
    source = b.Constant(value=ONE_TO_FIFTY, name="source")
    return b.build(b.Relu(b.Sqrt(b.Relu(source, name="relu0"), name="sqrt0"), name="relu1"))


def without_its_source():
    return relu_sqrt_relu().subgraph(["relu0", "sqrt0", "relu1"])


def diamond():
    """x → a → b → c → add, and a → d → add."""
    b = wb.Builder()
    a = b.Relu(b.input("x", (2,)), name="a")
    c = b.Neg(b.Exp(a, name="b"), name="c")
    return b.build(b.Add(c, b.Tanh(a, name="d"), name="add"))


def running_sum(steps=3, count=4, rows=3):
    b = wb.Builder()
    x, z = b.input("x", (rows, 2)), b.input("z", (2,))
    state = b.memorize(z, steps=steps, name="state")
    state.update(b.Add(b.pop(x, name="pop"), state.feedback, name="add"))
    return b.build(b.stack(state.value, count=count, name="stack"))


def rnn(steps=4, dtype="float64"):
    random = np.random.default_rng(0)
    b = wb.Builder()
    x = b.input("x", (steps, 1, 2), dtype, axes=("T", "N", "F"))
    w, u = (b.parameter(name, random.normal(size=(rows, 3)).astype(dtype)) for name, rows in (("w", 2), ("u", 3)))
    state = b.memorize(np.zeros((1, 3), dtype), steps=steps, name="state")
    h = b.Tanh(b.pop(x, name="pop") @ w + state.feedback @ (u * 0.5), name="h")
    state.update(h)
    return b.build(b.stack(h, count=steps, name="states"))


def mlp(dtype="float32"):
    random = np.random.default_rng(0)
    b = wb.Builder("mlp")
    h = b.input("x", (4, 6), dtype, axes=("N", "F"))
    for layer, (rows, columns) in enumerate([(6, 8), (8, 8), (8, 3)], start=1):
        w = b.parameter(f"w{layer}", (random.normal(size=(rows, columns)) / rows**0.5).astype(dtype))
        h = b.Gemm(h, w, b.parameter(f"b{layer}", np.full(columns, 0.1, dtype)), name=f"fc{layer}")
        h = b.Relu(h, name=f"relu{layer}") if layer < 3 else b.LogSoftmax(h, name="scores")
    return b.build(b.Neg(b.ReduceMean(h * np.eye(3, dtype=dtype)[[0, 2, 1, 0]], keepdims=0), name="loss"))


def cnn(dtype="float32"):
    random = np.random.default_rng(0)

    def weight(name, *shape):
        return b.parameter(name, random.uniform(-0.5, 0.5, shape).astype(dtype))

    b = wb.Builder("cnn")
    x = b.input("x", (2, 2, 6, 6), dtype)
    h = b.Conv(x, weight("w1", 3, 2, 3, 3), weight("b1", 3), pads=[1] * 4, name="conv1")
    h = b.BatchNormalization(h, weight("scale", 3), weight("shift", 3), [0.1] * 3, [1.5] * 3, name="norm")
    h = b.MaxPool(b.Relu(h), kernel_shape=[2, 2], strides=[2, 2], name="pool")
    h = b.GlobalAveragePool(b.Conv(h, weight("w2", 4, 3, 2, 2), name="conv2"))
    return b.build(b.Tanh(b.Flatten(h) @ weight("w3", 4, 2), name="y"))


def from_text(body, signature="(float[2] x) => (float[2] y)", opset=17):
    """A graph that the Builder would refuse to write, in ONNX's text format."""
    return wb.load(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> g {signature} {{ {body} }}'))


def only_finding(result):
    assert len(result.findings) == 1, result.findings
    return result.findings[0]


def conv_then_fc():
    """It works at 16×16."""
    b = wb.Builder()
    x, filters = b.input("x", (1, 3, "H", "W")), b.parameter("filters", np.ones((4, 3, 3, 3), np.float32))
    flat = b.Flatten(b.Conv(x, filters, strides=[2, 2], name="conv"), name="flat")
    w = b.parameter("w", np.ones((196, 10), np.float32))
    return b.build(b.Relu(b.MatMul(flat, w, name="fc")), b.Neg(x, name="aside"))


def residual_blocks(nodes, scoped=False):
    """Four nodes a block. With scopes, ten blocks make a stage."""
    b = wb.Builder("residual")
    h = b.input("x", (2, 8), axes=("N", "C"))
    for block in range(nodes // 4):
        scope = f"/stage{block // 10}/block{block % 10}/" if scoped else f"{block}."
        w = b.parameter(f"w{block}", np.eye(8, dtype=np.float32) / 8)
        inner = b.Relu(b.MatMul(h, w, name=f"{scope}fc"), name=f"{scope}relu")
        h = b.Tanh(b.Add(h, inner, name=f"{scope}add"), name=f"{scope}tanh")
    return b.build(h)


AWKWARD_NAMES = ['say "hi" \\', "</script><img src=x onerror=document.title='run'>", "$x_1$ ${a} {0}", "层 слой &amp;"]


def awkwardly_named():
    b = wb.Builder(AWKWARD_NAMES[1])
    h = b.input("<b>x</b>", (2,), axes=("<i>",))
    for name in AWKWARD_NAMES:
        h = b.Tanh(h, name=name)
    return b.build(h)


def power(times=3):
    """x to the power of times + 1, by a Loop named "repeat"."""
    return from_text(
        f"""n = Constant<value_int={times}>()
        [repeat] y = Loop(n, "", x) <body = step (int64 i, bool go, float[2] old) => (bool go, float[2] new) {{
            [times] new = Mul(old, x) }}>""",
        "(float[2] x) => (float[2] y)",
    )


def decoder(times=3, flip="flipped = Neg(twice)"):
    """A Loop "decode" that doubles its state, and holds an If "gate" that negates it once its sum is past 10."""
    return from_text(
        """[decode] last = Loop(n, "", x) <body = step (int64 i, bool go, float[2] old) => (bool go, float[2] new) {
            [double] twice = Add(old, old)
            [total] sum = ReduceSum<keepdims=0>(twice)
            [large] flips = Greater(sum, ten)
            [gate] new = If(flips) <
                then_branch = yes () => (float[2] flipped) { [flip] FLIP },
                else_branch = no () => (float[2] kept) { [keep] kept = Identity(twice) }> }>
        [square] y = Mul(last, last)""".replace("FLIP", flip),
        f"(float[2] x) => (float[2] y) <int64 n = {{{times}}}, float ten = {{10}}>",
    )


def branches(count=3):
    """Each is wide and then narrow. They are written level by level, which takes the most memory."""
    b = wb.Builder()
    x, up = b.input("x", (1, 16)), b.parameter("up", np.ones((16, 256), "float32"))
    wide = [b.MatMul(x, up, name=f"wide{at}") for at in range(count)]
    return b.build(b.Sum(*(b.ReduceSum(each, name=f"narrow{at}") for at, each in enumerate(wide)), name="sum"))
