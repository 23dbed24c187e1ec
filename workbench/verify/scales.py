"""Tensors that stay 8-bit integers from node to node, as in onnxruntime's QOperator format, read as floats."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from workbench.graph.dtypes import Array, is_float
from workbench.graph.order import reachable
from workbench.ops import registry
from workbench.trace.trace import Trace
from workbench.verify import tolerance as rules
from workbench.verify.sides import clamped

_SUFFIX = "_quantized"


class Scale(NamedTuple):
    step: Array
    zero: Array

    def as_floats(self, integers: Array) -> Array:
        return np.asarray((integers.astype(np.float32) - self.zero) * self.step)

    def as_integers(self, floats: Array) -> Array:
        bounds = np.iinfo(self.zero.dtype)
        steps = np.nan_to_num(np.rint(floats / self.step) + self.zero)
        return np.asarray(np.clip(steps, bounds.min, bounds.max), self.zero.dtype)


def stand_ins(quantised: Trace, exact: Trace) -> Iterator[tuple[str, str, Scale]]:
    """Each integer tensor that is named after a float tensor of the other run, with that name and its scale."""
    for name, node in quantised.graph.writer.items():
        stem = name.removesuffix(_SUFFIX)
        if stem == name or stem not in exact.graph.writer or "QuantizeLinear" in node.op:
            continue
        floats = (node.outputs[0] for node in quantised.graph.readers.get(name, ()) if node.op == "DequantizeLinear")
        if not any(clamped(quantised.graph, each) for each in floats):
            stem = clamped(exact.graph, stem) or stem  # The range does the work of that Relu.
        if all(node.outputs[:1] == (stem,) for node in quantised.graph.readers.get(name, ())):
            continue  # It is dequantised at once, under the name itself.
        if quantised.iterations(name) == exact.iterations(stem) == 1 and (scale := _scale_of(quantised, name)):
            ours, theirs = quantised.value(name), exact.value(stem)
            if ours.dtype == scale.zero.dtype and is_float(getattr(theirs, "dtype", None)):
                yield name, stem, scale


def _scale_of(trace: Trace, tensor: str) -> Scale | None:
    """An operator that reads such a tensor takes its scale and its zero point as the next two inputs."""
    graph = trace.graph

    def unscaled(name: str) -> list[str]:
        readers = graph.readers.get(name, ())
        return [node.outputs[0] for node in readers if node.op == "MaxPool" or registry.find(node).moves == "first"]

    for name in reachable([tensor], unscaled):
        for node in filter(rules.reads_quantised, graph.readers.get(name, ())):
            step, zero = (graph.weights.get(each) for each in (*node.reads, "", "")[node.reads.index(name) + 1 :][:2])
            if step is not None and zero is not None and step.size == zero.size == 1 and is_float(step.dtype):
                return Scale(step.reshape(()), zero.reshape(())) if zero.dtype.name in ("int8", "uint8") else None
    return None
