"""Small models with an If, a Loop, a Scan or a local function, in ONNX's text format."""

import numpy as np
import onnx.parser


def parsed(text, opset=18):
    """A model from its graph and functions. A node is named after its first output."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]>\n{text}')
    bodies = [model.graph, *model.functions]
    for body in bodies:
        for node in body.node:
            node.name = node.name or node.output[0]
            bodies += [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    return model


LOCAL = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'

# The node that writes `w2` comes last in the file, and only a branch reads it.
BRANCH = """
g (double[3] x, double[3] w, bool c) => (double[3] y) {
    y = If(c) <
        then_branch = yes () => (double[3] a) { product = Mul(x, w2)  a = Tanh(product) },
        else_branch = no () => (double[3] b) { b = Exp(x) }>
    w2 = Mul(w, w)
}"""

COUNTED = """
g (double[2] h0, double[2, 2] w, int64 n) => (double[2] h, double[?, 2] all) {
    h, all = Loop(n, "", h0) <body = step (int64 i, bool go, double[2] old) => (bool on, double[2] new, double[2] row) {
        on = Identity(go)
        mixed = MatMul(old, w)
        new = Tanh(mixed)
        count = Cast<to = 11>(i)
        row = Mul(new, count)
    }>
}"""

WHILE = """
g (double x, double rate) => (double y) <double limit = {10}, bool yes = {1}> {
    y = Loop("", yes, x) <body = step (int64 i, bool go, double old) => (bool on, double new) {
        new = Mul(old, rate)
        on = Less(new, limit)
    }>
}"""

GROWING = """
g (double[1] x) => (double[?] y) <int64 n = {3}> {
    y = Loop(n, "", x) <body = step (int64 i, bool go, double[1] old) => (bool go, double[?] new) {
        sine = Sin(old)
        new = Concat<axis = 0>(old, sine)
    }>
}"""

SWAPPING = """
g (double[2] a, double[2] b, double[2] w) => (double[2] p) <int64 n = {3}> {
    p, q = Loop(n, "", a, b) <body = step (int64 i, bool go, double[2] u, double[2] v)
        => (bool on, double[2] v2, double[2] u2) {
        on = Identity(go)
        v2 = Sin(v)
        u2 = Mul(u, w)
    }>
}"""

SCAN = """
g (double[2] s0, double[2, 3] xs, double[3, 2] ys, double[2] w) => (double[2] s, double[2, 3] zs) {
    s, zs = Scan(s0, xs, ys) <num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [1, 0],
        scan_output_axes = [1], scan_output_directions = [1],
        body = step (double[2] old, double[2] x, double[2] y) => (double[2] new, double[2] z) {
            scaled = Mul(old, w)
            sum = Add(scaled, x)
            new = Sin(sum)
            z = Mul(new, y)
        }>
}"""

FUNCTIONS = f"""
g (double[3] x, double[3] w) => (double[3] y) {{
    first = local.Block<slope = 0.25>(x, w)
    y = local.Block(first, first)
}}
{LOCAL} Block <slope: float = 0.5> (a, b) => (out) {{
    product = local.Product(a, b)
    negative = Neg(product)
    k = Constant<value_float: float = @slope>()
    wide = Cast<to = 11>(k)
    out = Mul(negative, wide)
}}
{LOCAL} Product (a, b) => (out) {{ sine = Sin(a)  out = Mul(sine, b) }}
"""

# The innermost branch reads `w` from two levels up, and calls a function.
NESTED = f"""
g (double[2] x, double[2] w) => (double[2] y) <int64 n = {{4}}, int64 two = {{2}}> {{
    y = Loop(n, "", x) <body = step (int64 i, bool go, double[2] old) => (bool on, double[2] new) {{
        on = Identity(go)
        early = Less(i, two)
        new = If(early) <
            then_branch = yes () => (double[2] a) {{ a = local.Product(old, w) }},
            else_branch = no () => (double[2] b) {{ b = Add(old, x) }}>
    }}>
}}
{LOCAL} Product (a, b) => (out) {{ sine = Sin(a)  out = Mul(sine, b) }}
"""

# A scripted loop as PyTorch exports it: the rows are appended to a list, which is stacked at the end.
APPENDING = """
g (double[3, 2] xs, double[2] w) => (double[3, 2] y) <int64 n = {3}> {
    none = SequenceEmpty<dtype = 11>()
    rows = SplitToSequence<keepdims = 0>(xs)
    h, all = Loop(n, "", w, none) <body = step (int64 i, bool go, double[2] old, seq(double[2]) before)
        => (bool on, double[2] new, seq(double[2]) after) {
        on = Identity(go)
        row = SequenceAt(rows, i)
        product = Mul(old, row)
        new = Sin(product)
        after = SequenceInsert(before, new)
    }>
    y = ConcatFromSequence<axis = 0, new_axis = 1>(all)
}"""

SEQUENCES = """
g (double[2, 5] x, double[2, 1] v) => (double[2, ?] y, double[2, ?] z, double[2, 2, 1] u)
    <int64 two = {2}, int64 zero = {0}, int64 last = {-1}> {
    parts = SplitToSequence<axis = -1>(x, two)
    more = SequenceInsert(parts, v, last)
    fewer = SequenceErase(more, zero)
    same = Identity(fewer)
    joined = ConcatFromSequence<axis = 1>(same)
    y = Sin(joined)
    first = SequenceAt(parts, zero)
    end = SequenceAt(more, last)
    z = Mul(first, end)
    three = SequenceConstruct(end, v, v)
    pair = SequenceErase(three)
    u = ConcatFromSequence<axis = -2, new_axis = 1>(pair)
}"""


def _random(*shape):
    return np.random.default_rng(sum(shape)).uniform(-1, 1, shape)


CASES = {
    "then": (BRANCH, {"x": _random(3), "w": _random(3) + 1, "c": np.array(True)}),
    "else": (BRANCH, {"x": _random(3), "w": _random(3) + 1, "c": np.array(False)}),
    "counted": (COUNTED, {"h0": _random(2), "w": _random(2, 2), "n": np.array(4)}),
    "no iterations": (COUNTED, {"h0": _random(2), "w": _random(2, 2), "n": np.array(0)}),
    "while": (WHILE, {"x": np.array(1.0), "rate": np.array(1.7)}),
    "growing": (GROWING, {"x": _random(1)}),
    "swapping": (SWAPPING, {"a": _random(2), "b": _random(2) + 1, "w": _random(2) - 1}),
    "scan": (SCAN, {"s0": _random(2), "xs": _random(2, 3), "ys": _random(3, 2), "w": _random(2) + 1}),
    "functions": (FUNCTIONS, {"x": _random(3), "w": _random(3) + 1}),
    "appending": (APPENDING, {"xs": _random(3, 2), "w": _random(2) + 1}),
    "sequences": (SEQUENCES, {"x": _random(2, 5), "v": _random(2, 1)}),
    "nested": (NESTED, {"x": _random(2), "w": _random(2) + 2}),
}


def appending(iterations):
    return parsed(APPENDING.replace("[3, 2]", f"[{iterations}, 2]").replace("{3}", f"{{{iterations}}}"))
