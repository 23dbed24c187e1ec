"""Answers that do not come from our kernels or gradient rules."""

import numpy as np
import onnx
import onnxruntime

import workbench as wb
from workbench.graph.dtypes import to_onnx
from workbench.graph.protos import node_proto


def onnxruntime_tensors(model, inputs):
    """Every tensor of a model (a path or a ModelProto), with onnxruntime's optimisations off."""
    session = onnxruntime_session(model)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs), strict=True))


def onnxruntime_session(model):
    """On one thread, with optimisations off and every tensor an output."""
    return unoptimised_session(with_every_tensor_an_output(model))


def with_every_tensor_an_output(model):
    """The bytes of such a model."""
    model = onnx.ModelProto.FromString(model.SerializeToString()) if hasattr(model, "graph") else onnx.load(model)
    names = [name for node in model.graph.node for name in node.output if name]
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return model.SerializeToString()


def unoptimised_session(source):
    """Of bytes or a path, on one thread."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def as_onnx(graph):
    """A Builder's graph of standard operators, for onnxruntime to run."""
    inputs = [
        onnx.helper.make_tensor_value_info(name, to_onnx(graph.declared[name].dtype), graph.declared[name].shape)
        for name in graph.inputs
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in graph.output_tensors]
    weights = [onnx.numpy_helper.from_array(array, name) for name, array in graph.weights.items()]
    body = onnx.helper.make_graph([node_proto(node) for node in graph.nodes], graph.name, inputs, outputs, weights)
    opset = onnx.helper.make_opsetid("", max(node.opset for node in graph.nodes))
    return onnx.helper.make_model(body, opset_imports=[opset], ir_version=10)


def finite_differences(graph, inputs, name, seeds=None, step=1e-6):
    """The gradient of Σ seed · output with respect to an input or weight, by central differences."""

    def total(value):
        trace = wb.run(graph, {**inputs, name: value})
        weights = seeds or dict.fromkeys(graph.outputs, 1)
        return sum(np.sum(trace.value(output) * seed) for output, seed in weights.items())

    centre = np.array(inputs[name] if name in inputs else graph.weights[name], np.float64)
    gradient = np.zeros_like(centre)
    for index in np.ndindex(centre.shape):
        nudge = np.zeros_like(centre)
        nudge[index] = step
        gradient[index] = (total(centre + nudge) - total(centre - nudge)) / (2 * step)
    return gradient


def relative_error(actual, expected):
    """The largest difference, as a fraction of the largest expected magnitude."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.abs(actual - expected).max(initial=0) / (np.abs(expected).max(initial=0) or 1)
