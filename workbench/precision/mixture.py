"""The low model with some layers taken from the original: as pieces to try, and as a graph to save."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np

from workbench.graph.dtypes import FLOAT32, Array, DType, is_packed, to_onnx
from workbench.graph.graph import Declaration, Graph
from workbench.graph.names import Namespace
from workbench.graph.nesting import with_bodies
from workbench.graph.node import EMPTY, Node
from workbench.precision.layers import Cut, Layers, Part

GUARD = "_stays_in_float"
_ORIGINAL = "float32::"  # The two models share many names. Until a mixture is written, the original's have this first.


def of_original(name: str) -> str:
    return name and _ORIGINAL + name


@dataclass(frozen=True, eq=False)
class Piece:
    """Nodes that run together. With no nodes, it gives another name to what it reads."""

    nodes: tuple[Node, ...]
    reads: tuple[str, ...]
    writes: tuple[str, ...]


class Mixture:
    def __init__(self, cuts: Layers) -> None:
        self.low, self.original, self.parts = cuts.low.graph, cuts.original.graph, cuts.parts
        self.layers = [part for part in self.parts if part.kind == "layer"]
        self.narrow_types = {dtype for part in self.layers for dtype in cuts.low.narrow_types(part.low)}
        self.weights = {**self.low.weights, **{of_original(name): w for name, w in self.original.weights.items()}}
        self._dtypes = cuts.low.dtypes | {of_original(name): dtype for name, dtype in cuts.original.dtypes.items()}
        marks = {name: of_original(name) for node in self.original.nodes for name in (*node.reads, *node.outputs)}
        marked = {node: replace(renamed(node, marks), name=of_original(node.name)) for node in self.original.nodes}
        self._in_float, self._in_low = dict[Part, list[Piece]](), dict[Part, list[Piece]]()
        for part in self.parts:
            lowered = [self._lowered(cut, cuts) for cut in part.writes]
            raised = [self._raised(cut, cuts) for cut in part.writes]
            carriers = [cut.carrier for cut in part.writes]
            floats = [of_original(cut.original) for cut in part.writes]
            self._in_float[part] = [self._piece(map(marked.__getitem__, part.original), floats), *lowered]
            self._in_low[part] = [self._piece(cuts.low.behind(carriers, cuts.carriers), carriers), *raised]
            if not part.low:  # An input.
                self._in_low[part] = raised
        self._endings = {
            name: self._piece(cuts.low.behind([name], cuts.carriers), [name])
            for name in self.low.output_tensors
            if name not in cuts.carriers and name in self.low.writer
        }
        # An output keeps its type. If that is the original's, a kept layer gives it directly.
        self._float_outputs = {
            name: cut
            for name in self.low.output_tensors
            if (cut := cuts.of_form.get(name)) and self._dtypes.get(name) == cuts.original.dtypes.get(cut.original)
        }

    def in_float(self, kept: Collection[Part]) -> set[Part]:
        """The kept layers, and the parts between them that would otherwise be rounded for nothing."""
        offered, wanted = set(kept), set(kept)
        ends = {cut.part for cut in self._float_outputs.values()}
        for part in self.parts:
            if part.kind == "follower" and any(cut.part in offered for cut in part.converted):
                offered.add(part)
        for part in reversed(self.parts):
            if part.kind == "follower" and part in offered:
                readers = [reader for cut in part.writes for reader in cut.readers]
                if part in ends or any(reader in wanted or self._takes_floats(reader) for reader in readers):
                    wanted.add(part)
        plain = (part for part in self.parts if part.kind == "plain")
        return wanted | {part for part in plain if any(cut.part in wanted for cut in part.converted)}

    def _takes_floats(self, part: Part) -> bool:
        return part.kind == "plain" and any(self._dtypes.get(cut.root) == FLOAT32 for cut in part.writes)

    def pieces(self, kept: Collection[Part], also: Iterable[str] = ()) -> tuple[list[Piece], dict[str, str]]:
        """What to run, in order, and the tensor of each output. Conversions that nothing reads are left out."""
        floats = self.in_float(kept)
        direct = {name: of_original(cut.original) for name, cut in self._float_outputs.items() if cut.part in floats}
        tensors = zip(self.low.outputs, self.low.output_tensors, strict=True)
        outputs = {label: direct.get(name, name) for label, name in tensors}
        offered = [piece for part in self.parts for piece in (self._in_float if part in floats else self._in_low)[part]]
        offered += [piece for name, piece in self._endings.items() if name not in direct]
        needed, chosen = {*outputs.values(), *also}, []
        for piece in reversed(offered):
            if not needed.isdisjoint(piece.writes):
                needed.update(piece.reads)
                chosen.append(piece)
        return chosen[::-1], outputs

    def file_bytes(self, kept: Collection[Part]) -> int:
        """About the size of the file, without writing it."""
        return self._bytes_of(self.pieces(kept)[0])

    def added_bytes(self, layer: Part) -> int:
        return self._bytes_of(self._in_float[layer][:1]) - self._bytes_of(self._in_low[layer][:1])

    def _bytes_of(self, pieces: Iterable[Piece]) -> int:
        nodes = {node for piece in pieces for node in piece.nodes}
        held = Graph(nodes=tuple(nodes), weights=self._weights_of(nodes))
        arrays = [array for graph in with_bodies(held) for array in graph.weights.values()]
        arrays += [value for node in nodes for value in node.attributes.values() if isinstance(value, np.ndarray)]
        words = [*held.weights, *(word for node in nodes for word in (node.name, node.op, *node.reads, *node.outputs))]
        text = sum(len(word.removeprefix(_ORIGINAL)) + 4 for word in words)
        return text + sum(array.nbytes // 2 if is_packed(array.dtype) else array.nbytes for array in arrays)

    def graph_of(self, piece: Piece, operands: Sequence[Any]) -> Graph:
        declared = {
            name: Declaration((None,) * value.ndim, value.dtype)
            if isinstance(value, np.ndarray)
            else self.low.declared.get(name, Declaration())
            for name, value in zip(piece.reads, operands, strict=True)
        }
        declared |= {name: Declaration(None, self._dtypes[name]) for name in piece.writes if name in self._dtypes}
        return Graph(
            nodes=piece.nodes,
            inputs=piece.reads,
            outputs=piece.writes,
            weights=self._weights_of(piece.nodes),
            declared=declared,
            opsets=self._opsets,
            functions=self._functions,
        )

    def graph(self, kept: Collection[Part]) -> Graph:
        """With the low model's inputs and outputs. Each node and tensor has its own model's name if that is free."""
        pieces, outputs = self.pieces(kept)
        same: dict[str, str] = {}
        for piece in pieces:
            if not piece.nodes:
                same[piece.writes[0]] = same.get(piece.reads[0], piece.reads[0])
        nodes = [*self._guarded(dict.fromkeys(node for piece in pieces for node in piece.nodes))]
        weights = self._weights_of(nodes) | {t: self.weights[t] for t in outputs.values() if t in self.weights}
        names, taken = {name: name for name in ("", *self.low.inputs)}, Namespace([*self.low.inputs, *outputs])
        for label, tensor in outputs.items():
            names.setdefault(same.get(tensor, tensor), label)
        for tensor in sorted([*weights, *(name for node in nodes for name in node.outputs)], key=_originals_first):
            if tensor not in names:
                names[tensor] = taken.fresh(tensor.removeprefix(_ORIGINAL))
        names |= {name: names[source] for name, source in same.items()}
        titles = Namespace()
        title = {n: titles.fresh(n.name.removeprefix(_ORIGINAL)) for n in sorted(nodes, key=_originals_first)}
        constants = self.low.constants | set(map(of_original, self.original.constants))
        return replace(
            self.low,
            name=f"{self.low.name}, mended" if kept else self.low.name,
            nodes=tuple(replace(renamed(node, names), name=title[node]) for node in nodes),
            weights=MappingProxyType({names[name]: array for name, array in weights.items()}),
            constants=frozenset(names[name] for name in weights if name in constants),
            declared={
                name: self.low.declared[name] for name in (*self.low.inputs, *outputs) if name in self.low.declared
            },
            aliases={label: names[tensor] for label, tensor in outputs.items() if names[tensor] != label},
            opsets=self._opsets,
            functions=self._functions,
            listed_weights=frozenset(),
            files=(*self.low.files, *self.original.files),
        )

    def _guarded(self, nodes: Collection[Node]) -> Iterator[Node]:
        """As it loads a model, onnxruntime quantises the weights of a float layer that lies between quantised ones.

        A Sum of one operand in front of the layer changes no value, and keeps it from that.
        """
        graph = Graph(nodes=tuple(nodes))
        for node in nodes:
            if node.name.startswith(_ORIGINAL) and node.op in ("Conv", "ConvTranspose", "Gemm"):
                before, after = graph.writer.get(node.inputs[0]), graph.readers.get(node.outputs[0], [])
                while len(after) == 1 and after[0].op in ("Relu", "Clip"):
                    after = graph.readers.get(after[0].outputs[0], [])
                if before and [each.op for each in (before, *after)] == ["DequantizeLinear", "QuantizeLinear"]:
                    name = node.name + GUARD
                    yield Node(name, "Sum", node.inputs[:1], (name,), opset=node.opset, metadata=node.metadata)
                    node = replace(node, inputs=(name, *node.inputs[1:]))
            yield node

    @cached_property
    def _opsets(self) -> Mapping[str, int]:
        both = (self.low.opsets, self.original.opsets)
        return {domain: max(each.get(domain, 1) for each in both) for opsets in both for domain in opsets}

    @cached_property
    def _functions(self) -> tuple[Any, ...]:
        both = (*self.original.functions, *self.low.functions)
        return tuple({(each.domain, each.name, each.overload): each for each in both}.values())

    def _weights_of(self, nodes: Iterable[Node]) -> dict[str, Array]:
        return {name: self.weights[name] for node in nodes for name in node.reads if name in self.weights}

    def _piece(self, nodes: Iterable[Node], writes: Iterable[str]) -> Piece:
        nodes = tuple(nodes)
        known = {"", *(name for node in nodes for name in node.outputs)}
        reads = (name for node in nodes for name in node.reads if name not in known and name not in self.weights)
        return Piece(nodes, tuple(dict.fromkeys(reads)), tuple(writes))

    def _lowered(self, cut: Cut, cuts: Layers) -> Piece:
        """From a kept layer's result to the form that low layers read, with the low model's own scale."""
        source, nodes = of_original(cut.original), list[Node]()
        if cut.carrier != cut.root:
            quantise = self.low.writer[cut.carrier]
        elif cut.scale and cut.scale.dtype == self._dtypes.get(cut.root) != self._dtypes.get(source):
            quantise = self._node("QuantizeLinear", cut, (cut.root, *cut.scale.names), cut.carrier)
        else:
            return self._converted(cut, [], source, cut.carrier)
        nodes += cuts.low.behind(quantise.inputs[1:], cuts.carriers)
        if (dtype := self._dtypes[quantise.inputs[1]]) != self._dtypes[source]:
            nodes.append(self._cast(cut, source, source := f"{source} as {dtype}", dtype))
        return self._piece([*nodes, replace(quantise, inputs=(source, *quantise.inputs[1:]))], [cut.carrier])

    def _raised(self, cut: Cut, cuts: Layers) -> Piece:
        """From a low layer's result to what a kept layer reads."""
        target, form, nodes = of_original(cut.original), cut.carrier, list[Node]()
        writers = (cuts.low.graph.writer.get(cut.root), self.original.writer.get(cut.original))
        # Where an activation was dropped, the value is right only once it has been quantised.
        is_unfinished = cut.scale and all(writers) and len({node.op for node in writers if node}) > 1
        if self._dtypes.get(form) != self._dtypes.get(target) or is_unfinished:
            later = cut.forms[cut.forms.index(form) + 1 :]
            if found := next((name for name in later if self._dtypes[name] == self._dtypes[target]), None):
                return self._converted(cut, cuts.low.behind([found], cuts.carriers), found, target)
            if cut.scale and cut.scale.dtype == self._dtypes[form]:
                dtype = self._dtypes[cut.scale.names[0]]
                result = target if dtype == self._dtypes[target] else f"{target} dequantised"
                self._dtypes[result] = dtype
                nodes += cuts.low.behind(cut.scale.names, cuts.carriers)
                nodes.append(self._node("DequantizeLinear", cut, (form, *cut.scale.names), form := result))
        return self._converted(cut, nodes, form, target)

    def _converted(self, cut: Cut, nodes: list[Node], source: str, target: str) -> Piece:
        if self._dtypes.get(source) != self._dtypes.get(target):
            nodes = [*nodes, self._cast(cut, source, target, self._dtypes[target])]
        elif nodes and source != target:
            nodes = [*nodes[:-1], replace(nodes[-1], outputs=(target,))]
        return self._piece(nodes, [target]) if nodes else Piece((), (source,), (target,))

    def _cast(self, cut: Cut, source: str, target: str, dtype: DType) -> Node:
        return replace(self._node("Cast", cut, (source,), target), attributes={"to": to_onnx(dtype)})

    def _node(self, op: str, cut: Cut, inputs: tuple[str, ...], output: str) -> Node:
        metadata = cut.part.nodes[0].metadata if cut.part.nodes else EMPTY  # It draws the node in the same group.
        name = f"{cut.original}_{op}_{'up' if output.startswith(_ORIGINAL) else 'down'}"
        return Node(name, op, inputs, (output,), opset=self._opsets.get("", 13), metadata=metadata)


def _originals_first(item: str | Node) -> bool:
    return not (item if isinstance(item, str) else item.name).startswith(_ORIGINAL)


def renamed(node: Node, names: Mapping[str, str]) -> Node:
    """With other names for its tensors, also where a branch or a loop's body reads them."""

    def within(value: Any) -> Any:
        if not isinstance(value, Graph):
            return value
        inner = {name: name for each in value.nodes for name in (*each.reads, *each.outputs)}
        inner |= {name: name for name in (*value.inputs, *value.outputs)}
        inner |= {name: names[name] for name in value.captured}
        return replace(
            value,
            nodes=tuple(renamed(each, inner) for each in value.nodes),
            inputs=tuple(map(inner.__getitem__, value.inputs)),
            outputs=tuple(map(inner.__getitem__, value.outputs)),
            captured=tuple(map(inner.__getitem__, value.captured)),
            aliases={label: inner.get(name, name) for label, name in value.aliases.items()},
            declared={inner.get(name, name): declared for name, declared in value.declared.items()},
        )

    return replace(
        node,
        inputs=tuple(map(names.__getitem__, node.inputs)),
        outputs=tuple(map(names.__getitem__, node.outputs)),
        captures=tuple(map(names.__getitem__, node.captures)),
        attributes={key: within(value) for key, value in node.attributes.items()} if node.captures else node.attributes,
    )
