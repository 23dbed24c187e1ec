"""Which weights a model learns by gradient descent, and which follow the batches."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TypeAlias

import onnx

from workbench.graph.dtypes import from_onnx, is_float
from workbench.graph.from_protos import detached
from workbench.graph.graph import Graph
from workbench.graph.names import Namespace
from workbench.graph.nesting import bodies_of, check_limits
from workbench.graph.node import Node
from workbench.graph.protos import ROLE
from workbench.graph.wiring import CONTROL_OPS, Miswired, wirings

_Part: TypeAlias = onnx.GraphProto | onnx.FunctionProto


def is_exported(graph: Graph) -> bool:
    """Whether it comes from a file that another tool wrote."""
    return graph.header is not None and graph.header.producer_name != "workbench"


def learned_weights(graph: Graph) -> tuple[str, ...]:
    """The float parameters, without running statistics and, in an exporter's file, without scalars.

    A file does not say which weights were trained, and exporters store the 0.5 of a formula as they store a matrix.
    """
    statistics = {weight for weight, _ in _statistics(graph, {name: name for name in graph.weights})}
    return tuple(
        name
        for name in graph.parameters
        if is_float(graph.weights[name].dtype)
        and name not in statistics
        and (graph.weights[name].ndim or not is_exported(graph))
    )


def running_statistics(graph: Graph) -> dict[str, str | None]:
    """The weights that a BatchNormalization in training mode updates, each with the tensor that holds its next value.

    That is None if it lies in a body, or if several nodes update the weight.
    """
    found: dict[str, str | None] = {}
    for weight, node in _statistics(graph, {name: name for name in graph.weights}):
        if updates := updated_statistics(node):
            is_plain = weight not in found and graph.by_name.get(node.name) is node
            found[weight] = updates.get(weight) if is_plain else None
    return found


def updated_statistics(node: Node) -> dict[str, str]:
    """For a BatchNormalization in training mode: the statistics that it reads → the outputs with their next values."""
    if node.op != "BatchNormalization" or not (node.attributes.get("training_mode") or node.opset < 14):
        return {}
    return {old: new for old, new in zip(node.inputs[3:], node.outputs[1:], strict=False) if new}


def weights_inside(node: Node, weights: Mapping[str, str]) -> dict[str, str]:
    """`weights` maps tensors around a node to the weights that they stand for. Gives the same for its bodies."""
    found: dict[str, str] = {}
    if bodies_of(node) and (node.calls_function or node.op in CONTROL_OPS):
        with suppress(Miswired):  # A run reports it.
            for wiring in wirings(node):
                operands = {name: node.reads[position] for name, position in {**wiring.fixed, **wiring.states}.items()}
                found |= {name: weights[operand] for name, operand in operands.items() if operand in weights}
    return found


def _statistics(graph: Graph, weights: Mapping[str, str]) -> Iterator[tuple[str, Node]]:
    for node in graph.nodes:
        if node.op == "BatchNormalization":
            yield from ((weights[name], node) for name in node.inputs[3:] if name in weights)
        elif inside := weights_inside(node, weights):
            for body in bodies_of(node):
                yield from _statistics(body, inside)


def with_outer_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """The same model, with the parameters that its branches and loop bodies store moved to the outermost graph.

    A body reads them from there, and a function is passed them. So they get gradients, and are trained, fed and saved,
    as any other weight is.
    """
    if not any(_parameters(body) for part in _parts(model) for body in _all_bodies(part)):
        return model
    copy: onnx.ModelProto = detached(model)
    copy.graph.initializer.extend(_Lifter(copy).lift(copy.graph, 0).values())
    return copy


class _Lifter:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._passed: dict[tuple[str, str, str], dict[str, onnx.TensorProto]] = {}
        self._mentions = Counter(name for part in _parts(model) for name in _mentions(part))
        self._names = Namespace(self._mentions)

    def lift(self, part: _Part, depth: int) -> dict[str, onnx.TensorProto]:
        """Takes the parameters out of all that lies below its nodes."""
        check_limits(0, depth)
        lifted: dict[str, onnx.TensorProto] = {}
        for node in part.node:
            for body in _bodies(node):
                lifted |= self._take_from(body) | self.lift(body, depth + 1)
            if (function := self._functions.get(key := (node.domain, node.op_type, node.overload))) is not None:
                if key not in self._passed:
                    self._passed[key] = {}  # In case it calls itself, which is refused later.
                    self._passed[key] = self.lift(function, depth + 1)
                    function.input.extend(self._passed[key])
                if passed := self._passed[key]:
                    node.input.extend([""] * (len(function.input) - len(passed) - len(node.input)) + [*passed])
                    lifted |= passed
        return lifted

    def _take_from(self, body: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
        """A weight keeps its name, unless that is also used outside the body."""
        taken = {tensor.name: detached(tensor) for tensor in _parameters(body)}
        own = Counter(_mentions(body))
        for name, tensor in taken.items():
            if own[name] != self._mentions[name]:
                tensor.name = self._names.fresh(f"{body.name}/{name}")
        for field in (body.initializer, body.input):
            for index in reversed(range(len(field))):
                if field[index].name in taken:
                    del field[index]
        _read_instead(body, {name: tensor.name for name, tensor in taken.items()})
        for output in body.output:
            if output.name in taken:  # A body may not give an outer tensor as its output.
                source, output.name = taken[output.name].name, self._names.numbered(output.name)
                body.node.add(op_type="Identity", name=output.name, input=[source], output=[output.name])
        return {tensor.name: tensor for tensor in taken.values()}


def _parts(model: onnx.ModelProto) -> list[_Part]:
    return [model.graph, *model.functions]


def _bodies(node: onnx.NodeProto) -> Sequence[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _all_bodies(part: _Part) -> Iterator[onnx.GraphProto]:
    for node in part.node:
        for body in _bodies(node) if node.op_type in CONTROL_OPS else ():
            yield from (body, *_all_bodies(body))


def _parameters(body: onnx.GraphProto) -> list[onnx.TensorProto]:
    """As `usual_constants` decides it, unless the file gives a role."""
    exponents = {name for node in body.node if node.op_type == "Pow" for name in node.input[1:]}

    def is_parameter(tensor: onnx.TensorProto) -> bool:
        role = next((entry.value for entry in tensor.metadata_props if entry.key == ROLE), None)
        is_exponent = tensor.name in exponents and set(tensor.dims) <= {1}
        return role == "parameter" if role else is_float(from_onnx(tensor.data_type)) and not is_exponent

    return list(filter(is_parameter, body.initializer))


def _defined(part: _Part) -> Collection[str]:
    if isinstance(part, onnx.FunctionProto):
        given = [*part.input]
    else:
        given = [info.name for info in part.input] + [tensor.name for tensor in part.initializer]
    return [*given, *(name for node in part.node for name in node.output)]


def _mentions(part: _Part) -> Iterator[str]:
    yield from _defined(part)
    for node in part.node:
        yield from node.input
        for body in _bodies(node):
            yield from _mentions(body)


def _read_instead(body: onnx.GraphProto, renamed: Mapping[str, str]) -> None:
    for node in body.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
        for inner in _bodies(node):
            visible = {name: renamed[name] for name in renamed.keys() - _defined(inner)}
            _read_instead(inner, visible)
            for output in inner.output:
                output.name = visible.get(output.name, output.name)
