"""Inputs made up from a fixed seed, such that a healthy model raises no alarm on them. ROLES says what each gets."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from workbench.diagnosis.nonfinite.report import could_not_generate
from workbench.dims.dims import declaration
from workbench.dims.shapes import RAISE_THE_LIMIT, Shapes, too_large
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.graph.dtypes import Array, DType, is_float, read_only
from workbench.graph.graph import Dim, Graph
from workbench.graph.node import Node
from workbench.graph.order import reachable, sources_of
from workbench.graph.schemas import input_name
from workbench.limits import Limits
from workbench.ops.core import registry
from workbench.ops.core.call import Mismatch, Unknown
from workbench.runtime.inputs.sizing import Sizing, fitting_sizes, is_batch
from workbench.text import quoted

_SEED = 0
_FLOAT_RANGE = (0.1, 0.9)  # Inside the domain of Log, Sqrt, Div and Asin.
_SHIFTS = (0, 1, -1, 2, -2, 10, -10)
_AT_A_TIME = 1 << 16  # NumPy draws 8 bytes for an element of any dtype, so a large input is filled in parts.


class Role(NamedTuple):
    """One meaning that an input can have. `values` is given positions in the flattened input."""

    fits: Callable[["_Input"], object]
    values: Callable[["_Input", Array], Any]


# The first role that fits counts.
ROLES = {
    "text": Role(lambda x: x.dtype.kind == "O", lambda x, at: "text"),
    # A padding mask marks what to leave out, and any other what to keep.
    "mask": Role(lambda x: "mask" in x.label, lambda x, at: x.is_token(at) != ("padding" in x.label)),
    "scales": Role(lambda x: x.read_as("scales"), lambda x, at: 1),
    "numbers": Role(lambda x: is_float(x.dtype), lambda x, at: x.floats(at)),
    "flags": Role(lambda x: x.dtype.kind not in "iu", lambda x, at: 1),
    "target shape": Role(lambda x: x.read_as("shape", "sizes"), lambda x, at: x.target_shape()[at]),
    "slice starts": Role(lambda x: x.read_as("starts"), lambda x, at: 0),
    "last key": Role(lambda x: x.label == "seqlens_k", lambda x, at: x.keys - 1),
    "keys": Role(lambda x: x.label in ("total_sequence_length", "total_seq_len"), lambda x, at: x.keys),
    "positions": Role(
        lambda x: "position" in x.label and x.shape,
        lambda x, at: (x.sizing.past + at % x.shape[-1]) % (x.index_bound or np.iinfo(np.int64).max),
    ),
    "indices": Role(lambda x: x.index_bound, lambda x, at: x.integers(at, 0, x.index_bound)),
    "pixels": Role(lambda x: x.dtype.itemsize == 1, lambda x, at: x.integers(at, 1, 256)),  # One may be a divisor.
    "sample rate": Role(lambda x: x.label in ("sr", "sample_rate", "sampling_rate"), lambda x, at: 16_000),
    "lengths": Role(lambda x: x.label.endswith("lengths") and x.sizing.tokens, lambda x, at: x.sizing.tokens),
    "counts": Role(lambda x: True, lambda x, at: 1),
}


def generated_inputs(graph: Graph, wanted: Sequence[str], dims: Mapping[str, Any], limits: Limits) -> dict[str, Any]:
    values = filled(sizes_for(graph, wanted, dims, limits))
    return {name: values.get(name) for name in wanted}


def sizes_for(graph: Graph, wanted: Sequence[str], dims: Mapping[str, Any], limits: Limits) -> Sizing:
    """An optional input is left empty, and so gets no size."""
    containers = {name: declaration(graph, name).container for name in wanted}
    tensors = [name for name, kind in containers.items() if kind is None or not kind.HasField("optional_type")]
    sizing = fitting_sizes(graph, tensors, dims, limits)
    for name, info in sizing.infos.items():
        if text := too_large(info, limits):
            raise WorkbenchError(f"The input {quoted(name)} would be {text}. {RAISE_THE_LIMIT}")
    return sizing


def filled(sizing: Sizing, *, signed: Collection[str] = (), padded: bool = False) -> dict[str, Array]:
    """The floats of the `signed` inputs have both signs. With `padded`, a mask hides the end of its last sequence."""
    random, arrays = np.random.default_rng(_SEED), {}
    for name, info in sizing.infos.items():
        x = _Input(name, info.shape, info.dtype, sizing, random, name in signed, padded)  # type: ignore[arg-type]
        role = next(role for role in ROLES.values() if role.fits(x))
        flat = np.empty(x.size, x.dtype)
        for start in range(0, x.size, _AT_A_TIME):
            flat[start : start + _AT_A_TIME] = role.values(x, np.arange(start, min(start + _AT_A_TIME, x.size)))
        arrays[name] = read_only(flat).reshape(x.shape)
    return arrays


def doubted(finding: Finding, graph: Graph, generated: Collection[str]) -> Finding:
    """For a node that failed during a run: if made-up sizes or integers reach it, they may be all that is wrong."""
    node = graph.by_name.get(finding.node or "")
    if node is None or not generated or finding.kind not in ("shape", "kernel"):
        return finding

    def is_a_guess(name: str) -> bool:
        declared = declaration(graph, name)
        axes = (size or (name, at) for at, size in enumerate(declared.shape or ()) if not isinstance(size, int))
        return not is_float(declared.dtype) or not all(map(is_batch, axes))

    upstream = sources_of(graph, node.reads)
    guesses = [name for name in generated if name in upstream and is_a_guess(name)]
    doubt = could_not_generate(f"{node.title} runs", guesses)
    return replace(finding, message=f"{doubt} {finding.message}") if guesses else finding


@dataclass
class _Input:
    """What the roles ask about an input."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    sizing: Sizing
    random: np.random.Generator
    signed: bool
    padded: bool

    @property
    def label(self) -> str:
        return self.name.lower()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def keys(self) -> int:
        """How many tokens an attention sees: those in its cache, and those of its first operand."""
        lengths = (shape[1] for node, _, _ in self._uses if len(shape := self._first_shape(node)) == 3)
        return self.sizing.past + next(lengths, self.sizing.tokens or 1)

    def is_token(self, at: Array) -> Array:
        """False for the last third of the last sequence, if there is padding."""
        length = self.shape[-1] if self.shape else 1
        if not self.padded or length < 2:
            return np.ones(at.shape, bool)
        last_sample = self.size - self.size // self.shape[0] if len(self.shape) > 1 else 0
        return np.asarray((at < last_sample) | (at % length < length - max(1, length // 3)))

    def floats(self, at: Array) -> Array:
        values = self.random.uniform(*_FLOAT_RANGE, at.size) + self._shift_into_domain
        if self.signed:  # The first is negative and the second positive, so that the smallest input has both.
            values[np.where(at < 2, at == 0, self.random.random(at.size) < 0.5)] *= -1
        return values

    def integers(self, at: Array, least: int, bound: int | None) -> Array:
        return self.random.integers(least, min(bound or 1, np.iinfo(self.dtype).max + 1), at.size)

    def read_as(self, *formal_names: str) -> Node | None:
        """The first node that reads it as an input of one of these names in ONNX's documentation."""
        for node, tensor, _ in self._uses:
            if any(name == tensor and input_name(node, at) in formal_names for at, name in enumerate(node.inputs)):
                return node
        return None

    def target_shape(self) -> Array:
        """The shape of the tensor that it reshapes, with the last axes merged or ones in front to suit its length."""
        node = self.read_as("shape", "sizes")
        shape = self._first_shape(node) if node else ()
        kept = max(self.size - 1, 0)
        merged = (*shape[:kept], math.prod(shape[kept:])) if len(shape) > self.size else shape
        return np.array((1,) * (self.size - len(merged)) + merged)

    @cached_property
    def index_bound(self) -> int | None:
        """The length of the shortest axis that its values index, less what is added to them on the way."""
        bounds = (
            max(1, size - added)
            for node, tensor, added in self._uses
            for size in _indexed_sizes(self.sizing.shapes, node, tensor)
            if isinstance(size, int)
        )
        return min(bounds, default=None)

    @cached_property
    def _shift_into_domain(self) -> int:
        """The least shift of the usual range after which the operators that read only this input are defined."""
        errors = [
            error for node, _, _ in self._uses if len(node.inputs) == 1 and (error := registry.find(node).domain_error)
        ]
        fitting = (by for by in _SHIFTS if not any(error(end + by) for error in errors for end in _FLOAT_RANGE))
        return next(fitting, 0)

    @cached_property
    def _uses(self) -> list[tuple[Node, str, int]]:
        """Each node that reads its values, the tensor that brings them, and what was added to them on the way."""
        readers, offsets = self.sizing.graph.readers, {self.name: 0}

        def same_values(tensor: str) -> Iterator[str]:
            for node in readers.get(tensor, ()):
                if (added := _added(self.sizing.shapes, node, tensor)) is not None:
                    for output in filter(None, node.outputs):
                        offsets.setdefault(output, offsets[tensor] + added)
                        yield output

        tensors = reachable([self.name], same_values)
        return [(node, tensor, offsets[tensor]) for tensor in tensors for node in readers.get(tensor, ())]

    def _first_shape(self, node: Node) -> tuple[int, ...]:
        """Of a node's first operand, or () if only a run can tell."""
        info = self.sizing.shapes.info(node.reads[0])
        return info.shape if info.elements is not None else ()  # type: ignore[return-value]


def _added(shapes: Shapes, node: Node, tensor: str) -> int | None:
    """The most that a node adds to the values of a tensor as it hands them on. None if it makes other values."""
    operator = registry.find(node)
    if operator.symbol == "+" and len(node.inputs) == 2:
        other = shapes.info(node.inputs[node.inputs[0] == tensor]).value
        return int(other.max(initial=0)) if other is not None and other.dtype.kind in "iu" else None
    moves = "first" if operator.hands_on else operator.moves
    return 0 if moves and tensor in node.inputs[: None if moves == "all" else 1] else None


def _indexed_sizes(shapes: Shapes, node: Node, tensor: str) -> Sequence[Dim]:
    """The axes that a node indexes with a tensor."""
    with suppress(Unknown, Mismatch, LookupError, TypeError, ValueError):  # The run says what is wrong with the node.
        if rule := registry.find(node).indices:
            position, sizes = rule(shapes.calls[node])
            return sizes if node.inputs[position] == tensor else ()
    return ()
