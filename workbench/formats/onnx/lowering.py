"""Fitting a graph to a file, which has only ONNX's operators, and one opset for all of its nodes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from workbench.graph.emitter import DEFAULT_OPSET, Tensor
from workbench.graph.graph import Graph
from workbench.graph.node import Node
from workbench.graph.schemas import find_schema, schema_of
from workbench.ops.core import registry
from workbench.ops.core.backward import Spelling
from workbench.ops.core.call import filled_up
from workbench.ops.core.legacy import modern_attributes

Speller = Callable[..., Any]
_SUCCESSORS = {"Upsample": "Resize", "Scatter": "ScatterElements"}


def lowered(graph: Graph) -> Graph:
    """The same tensors under the same names. A node that has no spelling is left as it is."""
    graph = _respelled(graph, _as_onnx_operators)  # This can call for a newer opset.
    return _respelled(graph, _in_newer_opset)


def _respelled(graph: Graph, find: Callable[[Node, int], Speller | None]) -> Graph:
    opset = max([graph.opsets.get("", DEFAULT_OPSET), *(node.opset for node in graph.nodes if not node.domain)])
    spellings = {node: spelling for node in graph.nodes if (spelling := find(node, opset))}
    if not spellings:
        return graph
    g = Spelling(graph, opset)
    for node in graph.nodes:
        if node in spellings:
            g.substitute(node, partial(spellings[node], g))
        else:
            g.keep(node)
    return g.graph()


def _as_onnx_operators(node: Node, _: int) -> Speller | None:
    spelling = registry.find_built_in(node).spelling
    return spelling and partial(spelling, **node.attributes)


def means_the_same(node: Node, opset: int) -> bool:
    """Whether the node, as it is written, is valid in another opset and computes the same there."""
    old, new = schema_of(node), find_schema(node.op, opset, node.domain)
    if old is None or new is None or old.onnx.since_version == new.onnx.since_version:
        return (old is None) == (new is None)
    before, after = modern_attributes(node), modern_attributes(replace(node, opset=opset))
    required = {name for name, formal in new.onnx.attributes.items() if formal.required}
    return (
        not new.onnx.deprecated
        and not _operands_changed(node, opset)
        and required <= node.attributes.keys() <= new.onnx.attributes.keys()
        and before.keys() == after.keys()
        and all(before[name] is after[name] or before[name] == after[name] for name in before)
    )


def _operands_changed(node: Node, opset: int) -> bool:
    """Whether its inputs or outputs mean something else in the newer opset, whatever its attributes say."""
    change = {"Tile": 6, "Scan": 9}.get(node.op, 0)
    if any(node.outputs[1:]):  # The dtype of a mask, and which statistics are given.
        change = {"Dropout": 10, "BatchNormalization": 14}.get(node.op, change)
    if node.op == "Split" and "split" not in node.attributes:  # Its sizes were floats, and could be left out.
        change = 2 if any(node.inputs[1:]) else 18
    return node.opset < change <= opset


def _in_newer_opset(node: Node, opset: int) -> Speller | None:
    """A Builder gives a newer operator a newer opset, and the gradients of an old model are written in a new one."""
    if node.domain or node.opset >= opset or means_the_same(node, opset):
        return None
    op, attributes = _SUCCESSORS.get(node.op, node.op), dict(modern_attributes(node))
    if attributes.pop("trailing", 0):
        return lambda g, x: g.Reshape(g.op(op, g.Flatten(x, **attributes), axis=1), g.Shape(x))
    if op == "Split" and "split" not in attributes and not any(node.inputs[1:]):
        return lambda g, x, _=None: g.Split(x, num_outputs=len(node.outputs), **attributes)
    if attributes.pop("per_group", 0):
        return lambda g, x, *parameters: g.op(op, x, *(_per_channel(g, x, p) for p in parameters), **attributes)
    if op == "Attention":
        return partial(_with_whole_mask, outputs=len(node.outputs), **node.attributes)
    if op == "Resize":
        return _resize(node, opset, attributes)
    if op == "TopK":
        attributes["K"] = [attributes.pop("k", 0)]
    schema = find_schema(op, opset)
    if schema is None or _operands_changed(node, opset):
        return None
    if not all(name in schema.onnx.attributes or schema.position(name) is not None for name in attributes):
        return None
    return partial(_written_anew, op=op, outputs=len(node.outputs), attributes=attributes)


def _written_anew(g: Spelling, *inputs: Any, op: str, outputs: int, attributes: dict[str, Any]) -> Any:
    """Attributes that have become inputs go there. A number that must have the dtype of the first input is cast."""
    schema = find_schema(op, g._opset)
    assert schema is not None
    given = dict(attributes)
    for name, value in attributes.items():
        if (position := schema.position(name)) and schema.inputs[position].type_name == schema.inputs[0].type_name:
            given[name] = g.CastLike(g.constant(value), inputs[0])
    return g.op(op, *inputs, outputs=outputs, **given)


def _per_channel(g: Spelling, x: Tensor, parameter: Tensor) -> Any:
    repeats = g.Shape(x, start=1, end=2) / g.Shape(parameter)
    return g.reshape(g.Expand(g.Unsqueeze(parameter, axes=[1]), repeats), [-1])


def _with_whole_mask(g: Spelling, *inputs: Any, **keywords: Any) -> Any:
    """A mask of one column was broadcast over the keys, and would now be padded."""
    q, k, v, mask, past_key, past_value = filled_up(inputs, 6)
    if mask is not None:
        keys = [g.Shape(x, start=-2, end=-1) for x in (k, past_key) if x is not None]
        mask = g.Expand(mask, sum(keys[1:], keys[0]))
    return g.Attention(q, k, v, mask, past_key, past_value, **keywords)


def _resize(node: Node, opset: int, attributes: dict[str, Any]) -> Speller | None:
    """Nearest neighbours were found by rounding down to enlarge and up to shrink. Now one rule serves all axes."""
    if opset < 13 or (node.op == "Resize" and attributes.get("mode", "nearest") == "nearest"):
        return None
    scales = np.float32(attributes.pop("scales", ()))
    return lambda g, x, given=scales: g.Resize(x, None, given, **attributes | {"nearest_mode": "floor"})
