"""Clears a sample at onnxruntime's speed, where that cannot pass one that `wb.run` fails.

Finite outputs from onnxruntime prove little: its kernels drop a NaN that ours hand on. So it is not asked whether there
was one. Ranges are followed through the graph, to show that no node can make a NaN or an Inf, or take an index that is
out of range. They grow with each layer, so every few layers a tensor is *watched*: it is assumed to be moderate, and
onnxruntime computes it for each sample, to check that. All that depends on shapes alone is settled by our engine.

One step is no proof: that our value is moderate if onnxruntime's is. It may have 0 where we have 1e-9, and a model that
explodes makes Inf of that. So a model must first show that it does not.
"""

import os
from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError
from workbench.findings import no_errors
from workbench.formats.onnx.save import to_model
from workbench.graph.dtypes import FLOAT32
from workbench.graph.graph import Declaration, Graph
from workbench.graph.names import Namespace
from workbench.graph.nesting import bodies_of
from workbench.graph.node import Node
from workbench.graph.order import needed_for, topological
from workbench.ops.core import registry
from workbench.ops.core.call import Call, integers
from workbench.ops.core.ort import Refused, open_session, refusing
from workbench.runtime.job import Job
from workbench.runtime.program import program_of
from workbench.runtime.run import run_for_outputs
from workbench.scanning.ranges import Range, Unbounded, range_of

PASSES_BEFORE_A_PROOF = 3  # A proof takes about as long as a run, so it is only for shapes that keep coming.
_MOST_KINDS = 4096
_MODERATE = Range(-1e6, 1e6)
_MODERATE_BY_FAR = Range(-1e5, 1e5)  # What onnxruntime must show, since it rounds in another way.
_NOT_EXPLODED = Range(-1e12, 1e12)
_WATCHED_FROM = (1e18, 1e12, _MODERATE.high)  # Tried in turn. Each watched tensor can keep two nodes from fusing.
_INPUT_RANGES = (Range(0, 1), _MODERATE, Range(float(np.finfo(np.float32).min), 0))  # A mask is the first or the last.
_ROUND_ALIKE = {"Add", "Sub", "Mul", "Neg", "Abs", "Where", "Cast", "Min", "Max", "Clip", "Relu"}
_ON_INTEGERS = _ROUND_ALIKE | {"ReduceMax", "ReduceMin", "ReduceSum", "CumSum", "ArgMax", "ArgMin"}
_EXACT_INTEGERS = 2**24  # Ranges are worked out in float32.

Conditions = Mapping[str, Range]
"""Tensor → the range that it must lie in, for the sample to pass."""


class Screen:
    """Samples are of one kind if their inputs have the same shapes, and lie in the same one of a few ranges."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._passes = Counter[Hashable]()
        self._conditions: dict[Hashable, Conditions | None] = {}
        self._watched: list[str] | None = None
        self._session: Any = None
        self._weight_ranges: dict[str, Range] = {}
        self._is_off = bool(program_of(graph).registered) or any(
            node.domain or bodies_of(node) or registry.find(node).may_draw(node) for node in graph.nodes
        )

    def clears(self, inputs: Mapping[str, Any]) -> bool:
        conditions = self._conditions.get(self._kind(inputs))
        if conditions is None:
            return False
        values = dict(inputs)
        if self._watched:
            try:
                with refusing():
                    values.update(zip(self._watched, self._session.run(self._watched, values), strict=True))
            except Refused:
                return False
        return all(allowed.holds(values[name]) for name, allowed in conditions.items())

    def passed(self, job: Job) -> None:
        """Our engine has run this one to the end, and its outputs were finite."""
        if (kind := self._kind(job.fed)) is None or kind in self._conditions or len(self._passes) > _MOST_KINDS:
            return
        self._passes[kind] += 1
        if self._passes[kind] == PASSES_BEFORE_A_PROOF:
            self._conditions[kind] = self._proved(job)

    def _kind(self, inputs: Mapping[str, Any]) -> Hashable | None:
        if self._is_off or inputs.keys() != set(self._graph.inputs):
            return None
        if not all(isinstance(value, np.ndarray) and value.dtype.kind in "fib" for value in inputs.values()):
            return None
        return tuple((name, value.shape, value.dtype, _input_range(value)) for name, value in inputs.items())

    def _proved(self, job: Job) -> Conditions | None:
        proof = _Proof(job, self._weight_ranges)
        for size in _WATCHED_FROM if self._watched is None else (np.inf,):
            with suppress(Unbounded):
                conditions = proof.conditions(size, self._watched or ())
                computed = [name for name in conditions if name not in job.fed]
                if self._watched is None:
                    self._is_off = _explodes(job, [name for name in computed if conditions[name] == _MODERATE_BY_FAR])
                    if self._is_off:
                        return None
                    self._open(computed, job)
                return conditions if set(computed) <= set(self._watched or ()) else None
        return None

    def _open(self, watched: list[str], job: Job) -> None:
        """In this process, as a hop to another would cost more than the run of a small model."""
        graph, threads = self._graph, os.environ.get("OMP_NUM_THREADS", "")  # A worker's pool sets it.
        needed = needed_for(graph, watched)
        declared = {name: graph.declared[name] for name in graph.inputs if name in graph.declared}
        declared |= {name: Declaration(None, job.plan().info(name).dtype) for name in watched}
        nodes = tuple(node for node in graph.nodes if node in needed)
        try:
            if watched:
                model = to_model(replace(graph, nodes=nodes, outputs=tuple(watched), aliases={}, declared=declared))
                options = {"intra_op_num_threads": int(threads) if threads.isdecimal() else 0}
                with refusing():  # Protobuf refuses a model of over 2 GB.
                    self._session = open_session(model.SerializeToString(), optimised=True, options=options)
            self._watched = watched
        except (Refused, WorkbenchError):
            self._is_off = True


def _explodes(job: Job, watched: list[str]) -> bool:
    """Whether a moderate error in these tensors, as layers read them, grows huge in the later ones or in an output."""
    if not watched:
        return False
    graph, random = job.graph, np.random.default_rng(0)
    names = Namespace([*graph.sources, *graph.writer, *graph.by_name])
    shaken, errors, nodes = {name: names.fresh("shaken") for name in watched}, {}, list[Node]()
    for name, result in shaken.items():
        error, shape = names.fresh("error"), integers(job.plan().info(name).shape)
        errors[error] = np.asarray(_MODERATE_BY_FAR.high * random.uniform(-1, 1, shape), FLOAT32)
        nodes.append(Node(result, "Add", (name, error), (result,), opset=graph.writer[name].opset))
    for node in graph.nodes:
        inputs = tuple(shaken.get(name, name) for name in node.inputs)
        nodes.append(replace(node, inputs=inputs) if registry.find(node).weighted else node)
    probe = replace(graph, nodes=tuple(nodes), inputs=(*graph.inputs, *errors))
    for sign in (1, -1):  # A Relu may stop one of them.
        fed = {**job.fed, **{name: np.asarray(sign * error) for name, error in errors.items()}}
        results, findings = run_for_outputs(replace(job, graph=probe, fed=fed), watched)
        floats = (each for each in results.values() if getattr(each, "dtype", None) == FLOAT32 and each.size)
        if not (no_errors(findings) and all(_NOT_EXPLODED.holds(each) for each in floats)):
            return True
    return False


def _input_range(value: Any) -> Range | None:
    if not value.size:
        return None
    low, high = value.min(), value.max()
    return next((each for each in _INPUT_RANGES if each.low <= low and high <= each.high), None)


class _Proof:
    """For the samples of this job's kind. A *steady* tensor is the same for all of them, so its values are known."""

    def __init__(self, job: Job, weight_ranges: dict[str, Range]) -> None:
        self._job, self._weight_ranges, graph = job, weight_ranges, job.graph
        self._varying, self._nodes = set(job.fed), list[Node]()
        self._rounded = set[str]()  # Tensors in which onnxruntime may differ from our engine.
        for node in topological(graph):
            facts = registry.find(node)
            read = [name for at, name in enumerate(node.inputs) if name and at not in facts.shape_only]
            if not self._varying.isdisjoint(read):
                self._varying.update(filter(None, node.outputs))
                self._nodes.append(node)
            has_floats = any(job.plan().info(name).dtype == FLOAT32 for name in read)
            is_exact = not has_floats or facts.moves or node.op in _ROUND_ALIKE or self._decides(node)
            if not is_exact or not self._rounded.isdisjoint(read):
                self._rounded.update(node.outputs)
        steady = {name for node in self._nodes for name in node.inputs if name in graph.writer} - self._varying
        self._steady = run_for_outputs(job, list(steady))[0]

    def conditions(self, watched_from: float, watched: Collection[str]) -> Conditions:
        """Raises Unbounded if there are none under which the run is sure to be ok."""
        ranges = {name: _input_range(value) for name, value in self._job.fed.items()}
        if None in ranges.values():
            raise Unbounded
        conditions = dict[str, Range]()
        for node in self._nodes:
            call, facts = self._checked(node), registry.find(node)
            for name in node.inputs if facts.weighted else ():
                if (known := ranges.get(name)) and (known.size > watched_from or name in watched):
                    conditions[name], ranges[name] = _MODERATE_BY_FAR, _MODERATE
            if node.op == "Gather" and (index := node.inputs[1]) in self._varying:
                size = min(call.sizes()[call.axis(0)], conditions.get(index, Range(-np.inf, 0)).size)
                conditions[index] = Range(-size, size - 1)
            operands = [ranges.get(name) or self._range_of_steady(name) if name else None for name in node.inputs]
            result = range_of(call, operands)
            dtype = call.outputs[0].dtype
            if dtype is not None and dtype.kind == "i" and result.size > _EXACT_INTEGERS:
                raise Unbounded
            ranges |= dict.fromkeys(node.outputs, result)
        return conditions

    def _decides(self, node: Node) -> bool:
        return self._job.plan().info(node.outputs[0]).dtype != FLOAT32

    def _checked(self, node: Node) -> Call:
        """Its call, if only numbers change from sample to sample, and rounding cannot lead the two runtimes apart."""
        call, facts = self._job.plan().shapes.calls.get(node), registry.find(node)
        if call is None or not call.concrete:
            raise Unbounded
        infos = [call.info(at) for at, name in enumerate(node.inputs) if name in self._varying] + [call.outputs[0]]
        dtypes = {str(info.dtype) for info in infos}
        takes_several = facts.elementwise or facts.weighted or facts.moves == "all" or node.op == "Gather"
        is_final = not any(name in self._job.graph.readers for name in node.outputs)
        if (
            not all(info.elements for info in infos)
            or not dtypes <= {"float32", "int64", "int32", "bool"}
            or not (takes_several or self._varying.isdisjoint(node.inputs[1:]))
            or (call.outputs[0].dtype.kind == "i" and not (facts.moves or node.op in _ON_INTEGERS))  # type: ignore[union-attr]
            or (self._decides(node) and node.outputs[0] in self._rounded and not is_final)
        ):
            raise Unbounded
        return call

    def _range_of_steady(self, name: str) -> Range:
        weights = self._job.graph.weights
        if name not in weights:
            return _range_of_values(self._steady[name])
        if name not in self._weight_ranges:
            self._weight_ranges[name] = _range_of_values(weights[name])
        return self._weight_ranges[name]


def _range_of_values(value: Any) -> Range:
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "fiub":
        raise Unbounded
    return Range.of(value) if value.size else Range(0, 0)
