"""Cuts a low-precision model and its float original at the same places, so that each part can come from either.

In the low model a value may have several *forms*, which conversions lead to: quantised, dequantised, in half
precision. Where one form is known to stand for a tensor of the original, both models can be cut.
"""

from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from workbench.graph.dtypes import FLOAT32, HALF_PRECISION, DType, from_onnx, is_float
from workbench.graph.graph import Graph
from workbench.graph.nesting import all_nodes, bodies_of
from workbench.graph.node import Node
from workbench.graph.order import reachable, topological
from workbench.limits import DEFAULT_LIMITS
from workbench.ops.core import registry
from workbench.precision.scoring import sqnr
from workbench.runtime.job import Job
from workbench.runtime.run import run_for_outputs

_MOST_CANDIDATES = 24  # How far the original is searched for a tensor that no name points to.
_ALIKE = 6.0  # In dB. Unrelated tensors of one size have about -3.
_UNCHANGED = 20.0


class Scale(NamedTuple):
    """How the integers of a quantised tensor stand for floats, and the tensors that say so."""

    names: tuple[str, ...]
    step: float
    zero: float
    dtype: DType


@dataclass(eq=False)
class Cut:
    """A value that both models have."""

    original: str
    root: str  # The form that is computed first.
    forms: list[str]
    scale: Scale | None
    part: "Part"
    carrier: str = ""  # The form that the low part hands on, and that its readers convert as they need.
    readers: "list[Part]" = field(default_factory=list)


@dataclass(eq=False)
class Part:
    """The nodes between cuts, on both sides, with the constants that they need.

    A "layer" loses precision. A "follower", such as a Reshape, only hands on what was rounded before or will be after,
    so it goes with its neighbours. A "plain" part is in float on both sides.
    """

    original: list[Node] = field(default_factory=list)
    low: list[Node] = field(default_factory=list)
    reads: list[Cut] = field(default_factory=list)
    writes: list[Cut] = field(default_factory=list)
    kind: Literal["layer", "follower", "plain"] = "plain"
    converted: list[Cut] = field(default_factory=list)  # Those that it reads in another form than the original does.
    nodes: tuple[Node, ...] = ()  # Those of the original that a quantiser must be told to leave, the main one first.

    @property
    def name(self) -> str:
        return self.nodes[0].name


class Side:
    """A model, with the value of each tensor on one set of inputs."""

    def __init__(self, graph: Graph, values: Mapping[str, Any]) -> None:
        self.graph, self.values = graph, {**graph.weights, **values}
        self.position = {node: at for at, node in enumerate(topological(graph))}
        self.varying = set(graph.inputs)
        for node in self.position:
            if not self.varying.isdisjoint(node.reads):
                self.varying.update(filter(None, node.outputs))
        self.dtypes = {name: value.dtype for name, value in self.values.items() if isinstance(value, np.ndarray)}

    def behind(self, tensors: Iterable[str], stop: Container[str]) -> list[Node]:
        """The nodes that compute these tensors from those in `stop`, in order."""
        writer = self.graph.writer

        def parents(node: Node) -> list[Node]:
            return [writer[name] for name in node.reads if name in writer and name not in stop]

        return sorted(reachable((writer[t] for t in tensors if t in writer), parents), key=self.position.__getitem__)

    def used_outputs(self, node: Node) -> list[str]:
        return [name for name in node.outputs if name in self.graph.readers or name in self.graph.output_tensors]

    def narrow_types(self, nodes: Iterable[Node]) -> set[DType]:
        """The types of under 32 bits that these nodes work with."""
        dtypes = {self.dtypes.get(name) for node in nodes for name in (*node.reads, *node.outputs)}
        for inner in all_nodes(node for node in nodes if bodies_of(node)):
            dtypes.update(array.dtype for body in bodies_of(inner) for array in body.weights.values())
            if inner.op == "Cast":
                dtypes.add(from_onnx(inner.attributes["to"]))
        return {dtype for dtype in dtypes if dtype is not None and dtype.itemsize < 4 and dtype.kind != "b"}


class Layers:
    """`parts` has writers before readers. `inputs` and `outputs` map the low model's tensors to the original's."""

    def __init__(self, low: Side, original: Side, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> None:
        self.low, self.original = low, original
        self.parts: list[Part] = []
        self.of_form: dict[str, Cut] = {}
        self.of_original: dict[str, Cut] = {}
        self._named = outputs
        self._inside: set[str] = set()  # Tensors of the original that lie within a part, so that none can be a cut.
        self._scales = self._find_scales()
        for name, theirs in inputs.items():
            self._add({name: theirs}, Part())
        for node in low.position:
            roots = low.used_outputs(node)
            if roots and low.varying.issuperset(roots) and not self.converts(node):
                self._try_to_cut(node, roots)
        for part in self.parts:
            part.kind = self._kind(part)
            for cut in part.writes:
                cut.carrier = self._quantised_form(cut) if part.kind != "plain" else cut.root
        self.carriers = {cut.carrier: cut for cut in self.of_original.values()}

    def converts(self, node: Node) -> bool:
        """Whether it only gives a value another form, and the original has no such node."""
        if node.op not in ("Cast", "QuantizeLinear", "DequantizeLinear"):
            return False
        theirs = self.original.graph.writer.get(node.outputs[0])
        if theirs and theirs.op == node.op:
            return False
        return node.op != "Cast" or all(is_float(self.low.dtypes.get(name)) for name in (*node.inputs, *node.outputs))

    def _forms(self, root: str) -> list[str]:
        def converted(name: str) -> list[str]:
            readers = self.low.graph.readers.get(name, ())
            return [node.outputs[0] for node in readers if self.converts(node) and node.inputs[0] == name]

        return reachable([root], converted)

    def _find_scales(self) -> dict[str, Scale]:
        """Every operator that takes a quantised tensor takes its scale next, and then its zero point."""
        low, scales = self.low, dict[str, Scale]()
        for node in reversed(low.position):
            for at, name in enumerate(node.inputs):
                if name not in low.dtypes or low.dtypes[name].itemsize > 2 or low.dtypes[name] in HALF_PRECISION:
                    continue
                names = tuple(filter(None, node.inputs[at + 1 : at + 3]))
                numbers = [low.values[each] for each in names if each in low.dtypes and each not in low.varying]
                if numbers and len(numbers) == len(names) and all(np.size(each) == 1 for each in numbers):
                    step, zero, *_ = (*(float(np.ravel(each)[0]) for each in numbers), 0.0)
                    if is_float(low.dtypes.get(names[0])):
                        scales[name] = Scale(names, step, zero, low.dtypes[name])
                if name not in scales and at == 0 and _hands_on(node) and node.outputs[0] in scales:
                    scales[name] = scales[node.outputs[0]]
        return scales

    def _try_to_cut(self, node: Node, roots: list[str]) -> None:
        low = self.low.behind(roots, self.of_form)
        reads = [self.of_form[name] for each in low for name in each.reads if name in self.of_form]
        found = {root: theirs for root in roots if (theirs := self._counterpart(node, root, reads))}
        writers = [self.original.graph.writer[name] for name in found.values()]
        # A node with several outputs comes from one model or the other, whole.
        written = {name for writer in writers for name in self.original.used_outputs(writer)}
        if len(set(found.values())) == len(roots) and written == set(found.values()):
            self._add(found, Part(self.original.behind(found.values(), self.of_original), low))

    def _add(self, counterparts: Mapping[str, str], part: Part) -> None:
        read = dict.fromkeys(name for node in part.original for name in node.reads)
        part.reads = [self.of_original[name] for name in read if name in self.of_original]
        for cut in part.reads:
            cut.readers.append(part)
        for root, theirs in counterparts.items():
            forms = self._forms(root)
            scale = next((self._scales[form] for form in forms if form in self._scales), None)
            part.writes.append(cut := Cut(theirs, root, forms, scale, part))
            self.of_original[theirs] = cut
            self.of_form |= dict.fromkeys(forms, cut)
        self._inside.update(name for node in part.original for name in node.outputs)
        own = [node for node in part.original if not self.original.varying.isdisjoint(node.outputs)]
        told = [node for node in own if node.op not in ("Relu", "Clip") or any(n.op == node.op for n in part.low)]
        part.nodes = tuple(sorted(told or own, key=lambda node: not registry.find(node).weighted))
        self.parts.append(part)

    def _counterpart(self, node: Node, root: str, reads: list[Cut]) -> str | None:
        """The tensor of the original that a value stands for: by its name, or else by its place and its numbers."""
        if root not in self.low.dtypes:
            return None
        forms, original = self._forms(root), self.original
        hints = (self._named.get(form, form.removesuffix("_quantized")) for form in forms)
        if not (named := next((name for name in hints if self._fits(root, name)), None)):
            return self._most_alike(node, forms, reads)
        is_rescaled = self._has_other_weights(node, original.graph.writer[named])  # As SmoothQuant leaves a layer.
        if is_rescaled and sqnr(self._floats(forms), original.values[named]) < _UNCHANGED:
            return None
        return self._past_a_dropped_activation(named, forms)

    def _most_alike(self, node: Node, forms: list[str], reads: list[Cut]) -> str | None:
        graph, known = self.original.graph, {cut.original for cut in reads}
        nearby = [name for name in self._ahead_of(reads) if self._fits(forms[0], name)]
        alike = [
            name
            for name in nearby
            if graph.writer[name].op == node.op.removeprefix("QLinear")
            and self.original.varying.intersection(graph.writer[name].reads) == known
        ]
        candidates = [self._past_a_dropped_activation(name, forms) for name in alike or nearby]
        if len(alike) == 1 or not candidates:
            return next(iter(candidates), None)
        # On the low model's operands, so that the errors of earlier layers do not blur the likeness.
        nodes = self.original.behind(candidates, self.of_original)
        cuts = [self.of_original[name] for each in nodes for name in each.reads if name in self.of_original]
        fed = {cut.original: self._floats(cut.forms) for cut in cuts}
        job = Job.of(graph.subgraph(each.name for each in nodes), fed, False, None, None, DEFAULT_LIMITS)
        theirs = run_for_outputs(job, candidates)[0]
        likeness = {name: sqnr(self._floats(forms), theirs.get(name)) for name in candidates}
        best = max(likeness, key=likeness.__getitem__)
        return best if likeness[best] > _ALIKE and not self._lacks_a_bias(forms[0], best) else None

    def _lacks_a_bias(self, root: str, name: str) -> bool:
        """A product is much like itself with the bias added. It shows in the low model's next node having that bias."""

        def constants(side: Side, nodes: Iterable[Node]) -> set[bytes]:
            read = (each for node in nodes for each in node.inputs if each not in side.varying)
            return {side.values[each].tobytes() for each in read if side.dtypes.get(each) == FLOAT32}

        ours = constants(self.low, self.low.graph.readers.get(root, ()))
        return not ours.isdisjoint(constants(self.original, self.original.behind([name], self.of_original)))

    def _fits(self, root: str, name: str) -> bool:
        original = self.original
        if name in self._inside or name not in original.graph.writer or name not in original.varying:
            return False
        if name not in original.dtypes or original.values[name].shape != self.low.values[root].shape:
            return False
        ours, theirs = self.low.dtypes[root], original.dtypes[name]
        return ours == theirs or (is_float(theirs) and (ours in (FLOAT32, *HALF_PRECISION) or root in self._scales))

    def _ahead_of(self, reads: list[Cut]) -> Iterator[str]:
        """What the original computes from these cuts alone, nearest first. Tensors with a namesake are spoken for."""
        graph, known = self.original.graph, dict.fromkeys(cut.original for cut in reads)
        for name in (queue := list(known)):
            for node in graph.readers.get(name, ()):
                if all(read in known or read not in self.original.varying for read in node.reads):
                    new = [out for out in node.outputs if out and out not in known and out not in self.of_original]
                    known |= dict.fromkeys(new)
                    queue += new if len(queue) < _MOST_CANDIDATES else []
                    yield from (out for out in new if out not in self.low.graph.writer)

    def _floats(self, forms: list[str]) -> Any:
        """The numbers that a value stands for."""
        form = next((form for form in forms if form in self._scales), forms[0])
        scale, stored = self._scales.get(form), self.low.values[form]
        return (stored.astype(np.float32) - scale.zero) * scale.step if scale else stored

    def _has_other_weights(self, ours: Node, theirs: Node) -> bool:
        pairs = zip(ours.inputs, theirs.inputs, strict=False) if ours.op == theirs.op else ()
        weights = ((self.low.graph.weights.get(a), self.original.graph.weights.get(b)) for a, b in pairs)
        return any(
            a is not None and b is not None and a.dtype == b.dtype == FLOAT32 and a.ndim and not np.array_equal(a, b)
            for a, b in weights
        )

    def _past_a_dropped_activation(self, name: str, forms: list[str]) -> str:
        """A quantiser drops a Relu or a Clip, and lets the ends of the integers' range do its work."""
        readers = self.original.graph.readers.get(name, [])
        if len(readers) != 1 or readers[0].op not in ("Relu", "Clip") or name in self.original.graph.output_tensors:
            return name
        ours = (node.op for form in forms for node in self.low.graph.readers.get(form, ()))
        is_dropped = any(form in self._scales for form in forms) and readers[0].op not in ours
        return readers[0].outputs[0] if is_dropped else name

    def _quantised_form(self, cut: Cut) -> str:
        """If a result is quantised at once, a runtime makes one integer kernel of both nodes, and gives that form."""
        readers = self.low.graph.readers.get(cut.root, [])
        is_quantised = len(readers) == 1 and readers[0].op == "QuantizeLinear" and readers[0].outputs[0] in cut.forms
        return readers[0].outputs[0] if is_quantised and cut.root not in self.low.graph.output_tensors else cut.root

    def _kind(self, part: Part) -> Literal["layer", "follower", "plain"]:
        low, original = self.low, self.original
        read = dict.fromkeys(name for node in part.low for name in node.reads if name in self.of_form)
        for name in read:
            cut = self.of_form[name]
            if name != cut.root or low.dtypes[name] != original.dtypes.get(cut.original):
                part.converted.append(cut)
        if not part.nodes or all(registry.find(node).shape_only == (0,) for node in part.nodes):
            return "plain"
        floats = [cut for cut in part.reads if is_float(original.dtypes.get(cut.original))]
        is_quantised = [self._quantised_form(cut) != cut.root for cut in part.writes]
        loses = (
            low.narrow_types(part.low) - original.narrow_types(part.original)
            # Reading a dequantised tensor says little: the layer before may have wanted it quantised.
            or any(cut.part.kind == "plain" or registry.find(part.nodes[0]).weighted for cut in part.converted)
            or (part.converted and len(part.converted) >= len(floats) and all(is_quantised))
            or any(form in low.graph.output_tensors for cut in part.writes for form in cut.forms[1:])
        )
        if not loses:
            # A quantiser may correct a bias for the error of the layer before. Without that error it would be wrong.
            if self._has_other_weights(part.low[-1], part.original[-1]):
                part.converted = floats
            return "plain"
        follows = len(floats) == 1 and all(_hands_on(n) and n.inputs[0] in original.varying for n in part.nodes)
        return "follower" if follows and floats[0].part.kind != "plain" else "layer"


def _hands_on(node: Node) -> bool:
    """Whether each element of its result is one of its first operand's, or zero."""
    facts = registry.find(node)
    return facts.moves == "first" or facts.rectifies or node.op in ("MaxPool", "Cast")
