"""Reads the viewer's equations as a student would, with no code of the package: each side is worked out in NumPy."""

import ast
import math
import operator
import re
from functools import reduce

import numpy as np

_NAME = r'(?:"[^"]*"|[\w.]+)(?:\[\d+\])?'
_GIVER = rf" from (?:the seed|the zero fill|[\d,]+ earlier parts|{_NAME})"
_SIGNS = {"−": "-", "·": "*", "^": "**", "ᵀ": ".T", "≤": "<=", "≥": ">=", " at [": " % at["}
_OPERATORS = {
    ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.divide, ast.Pow: np.power,
    ast.MatMult: np.matmul, ast.Eq: operator.eq, ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}  # fmt: skip
_FUNCTIONS = {
    "broadcast": np.broadcast_to,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softmax": lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True),
    "softplus": lambda x: np.logaddexp(0, x),
    "AND": np.logical_and,
    "OR": np.logical_or,
    "NOT": np.logical_not,
    "max": lambda *x, axis=None: reduce(np.maximum, x) if len(x) > 1 else np.max(x[0], axis),
    "min": lambda *x, axis=None: reduce(np.minimum, x) if len(x) > 1 else np.min(x[0], axis),
}


class NoArithmetic(Exception):
    """The side calls an ONNX operator, or names the parts of a large sum."""


def worked_out(side, trace=None, shape=None):
    """`trace` gives the names their values, and `shape` is that of the tensor in which a part is placed."""
    if re.search(r"\) (at \[[^]]*\] )?from ", side) and "d(" in side:
        raise NoArithmetic
    text = re.sub(_GIVER, "", side)
    text = re.sub(r", (\d+(?:×\d+)*|scalar)\)", lambda m: f", {m[1].replace('×', '|')})", text)
    text = re.sub(r"\b(and|or|not)\(", lambda match: match[0].upper(), text)
    for sign, python in _SIGNS.items():
        text = text.replace(sign, python)
    if "…" in re.sub(r'"[^"]*"', "", text):
        raise NoArithmetic

    def plain(node):
        return eval(compile(ast.Expression(node), "", "eval"), {"at": np.s_})

    def named(node):
        if isinstance(node, ast.Subscript):
            return named(node.value)[0], plain(node.slice)
        return node.value if isinstance(node, ast.Constant) else ast.unparse(node), None

    def sizes(node):
        return [int(size) for size in re.findall(r"\d+", ast.unparse(node))]

    def value(node):
        match node:
            case ast.Constant(value=int() | float()):
                return np.float64(node.value)
            case ast.Name(id="NaN" | "Inf"):
                return np.float64(node.id)
            case ast.List():
                return np.array([value(item) for item in node.elts])
            case ast.UnaryOp(op=ast.USub()):
                return -value(node.operand)
            case ast.BinOp(op=ast.Mod()):
                whole = np.zeros(shape)
                whole[plain(node.right)] = value(node.left)
                return whole
            case ast.BinOp():
                return _OPERATORS[type(node.op)](value(node.left), value(node.right))
            case ast.Compare(ops=[op], comparators=[right]):
                return np.asarray(_OPERATORS[type(op)](value(node.left), value(right)), float)
            case ast.Attribute(attr="T"):
                return np.swapaxes(value(node.value), -1, -2)
            case ast.Call(func=ast.Name(id="d")):
                return np.asarray(trace.grad(*named(node.args[0])), float)
            case ast.Call(func=ast.Name(id="reshape" | "broadcast" as name)):
                return _FUNCTIONS.get(name, np.reshape)(value(node.args[0]), sizes(node.args[1]))
            case ast.Call(func=ast.Name(id=name)):
                if name not in _FUNCTIONS and not name.islower():
                    raise NoArithmetic
                keywords = {keyword.arg: plain(keyword.value) for keyword in node.keywords}
                return np.asarray(
                    (_FUNCTIONS.get(name) or getattr(np, name))(*map(value, node.args), **keywords), float
                )
            case ast.Subscript() if not is_stream(node.value):
                return value(node.value)[eval(f"np.s_[{ast.unparse(node).rpartition('[')[2]}")]
        return np.asarray(trace.value(*named(node)), float)

    def is_stream(node):
        return isinstance(node, ast.Name | ast.Attribute | ast.Constant) and any(
            name in trace.plan.streams for name in (named(node)[0], trace.graph.aliases.get(named(node)[0]))
        )

    with np.errstate(all="ignore"):
        return np.asarray(value(ast.parse(text, mode="eval").body))
