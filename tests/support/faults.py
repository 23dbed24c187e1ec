"""Copies of a graph with one thing changed."""

from dataclasses import replace

import numpy as np


def with_node(graph, name, *, attributes=None, **changes):
    """`attributes` are added to the node's own, unless the operator changes too."""
    node = graph.node(name)
    kept = {} if "op" in changes else node.attributes
    changed = replace(node, attributes={**kept, **(attributes or {})}, **changes)
    return replace(graph, nodes=tuple(changed if each is node else each for each in graph.nodes))


def with_weight(graph, name, change):
    weight = graph.weights[name]
    return replace(graph, weights={**graph.weights, name: change(weight).astype(weight.dtype)})


_OTHER_OPERATORS = {
    "Add": ["Sub", "Mul"],
    "Sub": ["Add"],
    "Mul": ["Div", "Add"],
    "Div": ["Mul"],
    "Pow": ["Mul"],
    "Sqrt": ["Identity", "Exp"],
    "Erf": ["Tanh"],
    "Relu": ["LeakyRelu", "Identity", "Elu"],
    "Softmax": ["LogSoftmax"],
    "Shape": ["Size"],
    "Unsqueeze": ["Identity"],
}


def faults_at(graph, node, random):
    """Every way that we have to spoil a node, as (what, graph), in a random order. Some may change nothing."""
    faults = [("operator", with_node(graph, node.name, op=op)) for op in _OTHER_OPERATORS.get(node.op, ())]
    faults += [("attribute", with_node(graph, node.name, attributes=changed)) for changed in _other_attributes(node)]
    if node.op in ("Concat", "Div", "Sub"):
        faults.append(("operands", with_node(graph, node.name, inputs=node.inputs[::-1])))
    for name in (name for name in node.inputs if name in graph.weights and graph.weights[name].dtype.kind == "f"):
        weight = graph.weights[name]
        one = weight.copy()
        one.flat[random.integers(one.size)] += np.abs(weight).max()
        for changed in (one, weight * np.float32(1.01), np.roll(weight, 1)):
            # Under a new name, since another node may read the same weight.
            inputs = tuple("spoiled" if each == name else each for each in node.inputs)
            spoiled = replace(graph, weights={**graph.weights, "spoiled": np.asarray(changed)})
            faults.append(("weight", with_node(spoiled, node.name, inputs=inputs)))
    return [faults[at] for at in random.permutation(len(faults))]


def _other_attributes(node):
    old = node.attributes
    match node.op:
        case "Constant":
            return [{"value": np.asarray(old["value"] * 2 + 1)}]
        case "Conv" | "MaxPool":
            top, left, bottom, right = old["pads"]
            return [{"pads": (top + bottom, left + right, 0, 0)}, {"strides": (3, 3)}]
        case "Gemm":
            return [{"alpha": 1.01}, {"beta": 0.0}]
        case "ReduceMean":
            return [{"keepdims": 0}, *([{"axes": (1,)}] if "axes" in old else [])]
        case "Softmax":
            return [{"axis": 2}]
        case "Transpose":
            return [{"perm": old["perm"][::-1]}]
    return []
