"""A node that is damaged in any one way gives findings or a clear error, never a traceback."""

import numpy as np
import onnx
import pytest

import workbench as wb
from tests.ops import layer_recipes, recipes  # noqa: F401  They fill RECIPES.
from tests.ops.cases import EFFORT, RECIPES, draws, one_node, versions
from tests.support.examples import only_finding
from workbench.graph.schemas import find_schema

ODD = {
    "INT": [0, -7, 99],
    "INTS": [[0], [-9, 99], []],
    "FLOAT": [np.nan, -1.0],
    "STRING": ["odd"],
    "STRINGS": [["odd"]],
}


def damages(case, schema):
    def cut(field, *names):
        def damage(node):
            getattr(node, field)[:] = names

        return f"{field}={names}", damage

    def setting(name, value, kind=None):
        def damage(node):
            kept = [attribute for attribute in node.attribute if attribute.name != name]
            node.ClearField("attribute")
            node.attribute.extend([*kept, onnx.helper.make_attribute(name, value, attr_type=kind)])

        return f"{name}={value}", damage

    node = case.model.graph.node[0]
    yield from (cut("output"), cut("output", ""), cut("output", "", "y0"), cut("output", *node.output, "a", "b", "c"))
    yield from (cut("input"), cut("input", *node.input[:-1], ""), cut("input", *node.input[::-1]))
    yield "no attributes", lambda node: node.ClearField("attribute")
    for name, formal in sorted(schema.onnx.attributes.items()):
        yield from (setting(name, value, int(formal.type)) for value in ODD.get(formal.type.name, ()))
        yield from (setting(name, value) for value in (3, 0.5, "odd", [1, 2]))


@pytest.mark.parametrize("op", RECIPES)
def test_no_damage_raises(op):
    case = next(draws(op, opset := versions(op)[-1]))
    every = [*damages(case, find_schema(op, opset))]
    for at in np.random.default_rng(len(op)).permutation(len(every))[: 3 * EFFORT]:
        (label, damage), model = every[at], onnx.ModelProto.FromString(case.model.SerializeToString())
        damage(model.graph.node[0])
        try:
            graph = wb.load(model)
            wb.infer_dims(graph)
            wb.run(graph, case.inputs, backward=True)
        except wb.WorkbenchError:
            continue
        except Exception as error:
            raise AssertionError(label) from error


def test_a_node_with_no_output_and_a_dtype_that_does_not_exist_are_findings():
    x = np.ones((1, 1, 2), np.float32)
    conv, norm = one_node("Conv", 22, x, x), one_node("LayerNormalization", 17, x, x[0, 0], stash_type=0, outputs=3)
    conv.model.graph.node[0].ClearField("output")
    assert any("1 output" in finding.message for finding in wb.run(wb.load(conv.model), conv.inputs).findings)
    assert "stash_type" in only_finding(wb.run(wb.load(norm.model), norm.inputs)).message
