"""Which weights a model learns by gradient descent."""

from workbench.graph.dtypes import is_float
from workbench.graph.graph import Graph


def is_exported(graph: Graph) -> bool:
    """Whether it comes from a file that another tool wrote."""
    return graph.header is not None and graph.header.producer_name != "workbench"


def learned_weights(graph: Graph) -> tuple[str, ...]:
    """The float parameters, without running statistics and, in an exporter's file, without scalars.

    A file does not say which weights were trained, and exporters store the 0.5 of a formula as they store a matrix.
    """
    statistics = {name for node in graph.nodes if node.op == "BatchNormalization" for name in node.inputs[3:]}
    return tuple(
        name
        for name in graph.parameters
        if is_float(graph.weights[name].dtype)
        and name not in statistics
        and (graph.weights[name].ndim or not is_exported(graph))
    )


def running_statistics(graph: Graph) -> dict[str, str]:
    """Weight → the tensor that holds its next value, for every BatchNormalization in training mode."""
    return {
        weight: updated
        for node in graph.nodes
        if node.op == "BatchNormalization" and (node.attributes.get("training_mode") or node.opset < 14)
        for weight, updated in zip(node.inputs[3:], node.outputs[1:], strict=False)
        if updated and weight in graph.weights
    }
