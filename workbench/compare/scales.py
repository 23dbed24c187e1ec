"""Tensors that stay 8-bit integers from node to node, as in onnxruntime's QOperator format, read as floats."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from workbench.compare import tolerance as rules
from workbench.compare.folding import CLAMPS, is_normalised, only_reader
from workbench.compare.likeness import sqnr
from workbench.graph.dtypes import Array, is_float
from workbench.graph.order import reachable
from workbench.ops.core import registry
from workbench.trace.trace import Trace

_SUFFIX = "_quantized"


class Scale(NamedTuple):
    step: Array
    zero: Array

    @np.errstate(all="ignore")
    def as_floats(self, integers: Array) -> Array:
        return np.asarray((integers.astype(np.float32) - self.zero) * self.step)

    @np.errstate(all="ignore")
    def as_integers(self, floats: Array) -> Array:
        bounds = np.iinfo(self.zero.dtype)
        steps = np.nan_to_num(np.rint(floats / self.step) + self.zero)
        return np.asarray(np.clip(steps, bounds.min, bounds.max), self.zero.dtype)


def stand_ins(quantised: Trace, exact: Trace) -> Iterator[tuple[str, str, Scale]]:
    """Each integer tensor that is named after a float tensor of the other run, with its counterpart and its scale."""
    for name, node in quantised.graph.writer.items():
        stem = name.removesuffix(_SUFFIX)
        if stem == name or stem not in exact.graph.writer or "QuantizeLinear" in node.op:
            continue
        if quantised.iterations(name) != 1 or exact.iterations(stem) != 1 or not (scale := _scale_of(quantised, name)):
            continue
        if quantised.value(name).dtype == scale.zero.dtype and is_float(getattr(exact.value(stem), "dtype", None)):
            twin = _counterpart(scale.as_floats(quantised.value(name)), scale, exact, stem)
            # One that is only dequantised, under that very name, would be counted twice.
            if any(reader.outputs[:1] != (twin,) for reader in quantised.graph.readers.get(name, ())):
                yield name, twin, scale


def _counterpart(floats: Array, scale: Scale, exact: Trace, stem: str) -> str:
    """The quantised node may include a BatchNormalization. If its range starts at 0, that does the work of a Relu."""
    if is_normalised(exact.graph, stem) and (reader := only_reader(exact.graph, stem)):
        options = [name for name in (stem, reader.outputs[0]) if exact.iterations(name)]
        bounds = scale.as_floats(scale.as_integers(np.array([-np.inf, np.inf], np.float32)))
        stem = max(options, key=lambda name: sqnr(floats, np.clip(exact.value(name), *bounds)))
    reader = only_reader(exact.graph, stem)
    if reader and scale.zero == np.iinfo(scale.zero.dtype).min and exact.iterations(reader.outputs[0]):
        is_activation = reader.op in CLAMPS or (len(reader.reads) == 1 and (exact.value(stem) < -scale.step).any())
        if is_activation and np.shape(exact.value(reader.outputs[0])) == floats.shape:
            return reader.outputs[0]
    return stem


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
