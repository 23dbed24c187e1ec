"""Shape blame: following a wrong number back to the input axis or the constant that it came from."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from workbench.dims.validity import Malformed
from workbench.findings import Finding
from workbench.graph.graph import Declaration, Graph
from workbench.graph.node import Node
from workbench.graph.order import reachable
from workbench.ops.core import registry
from workbench.ops.core.call import Call, Info, Mismatch, Suspect, Unknown
from workbench.ops.core.links import Link, Relation
from workbench.text import listing, names, printable, quoted, shape_text

_MOST_VALUES_SHOWN = 8


class Clue(NamedTuple):
    """One number about a tensor: the size of an axis, the value of an element, or its dtype."""

    tensor: str
    about: Literal["axis", "element", "dtype"]
    position: int = 0


def explain(graph: Graph, calls: Mapping[Node, Call], call: Call, mismatch: Mismatch) -> Finding:
    """The finding for a mismatch, with a sentence on where each of its numbers came from."""
    node = call.node
    trail = _Trail(graph, calls, Call(node, call.inputs, mismatch.outputs))
    sentences = [f"{node.title}: {mismatch}."]
    path: list[str] = []
    for suspect in mismatch.suspects:
        if clues := trail.clues(suspect):
            sentence, tensors = trail.follow(clues)
            sentences.append(f"{suspect.label} {sentence}.")
            path += tensors
    message = " ".join([*sentences, mismatch.remedy]).rstrip() + node.made_at
    kind: Literal["graph", "shape"] = "graph" if isinstance(mismatch, Malformed) else "shape"
    return Finding(kind, "error", message, node.name, path[0] if path else None, path=tuple(dict.fromkeys(path)))


def origins(graph: Graph, calls: Mapping[Node, Call], call: Call, mismatch: Mismatch) -> list[Clue]:
    """Where the trails of a mismatch's numbers end."""
    trail = _Trail(graph, calls, Call(call.node, call.inputs, mismatch.outputs))
    return trail.walk([clue for suspect in mismatch.suspects for clue in trail.clues(suspect)])[0]


def baked_sizes(graph: Graph, calls: Mapping[Node, Call], info: Callable[[str], Info]) -> Iterator[Finding]:
    """For an axis that an input and an output share by name, and whose size a constant has replaced on the way.

    Declarations are often stale, so a size that differs is not enough: a node must be seen to break the axis up.
    """

    def named_axes(label: str, tensor: str) -> Iterator[tuple[str, int, Clue]]:
        declared, shape = graph.declared.get(label, Declaration()).shape or (), info(tensor).shape or ()
        for at, (name, size) in enumerate(zip(declared, shape, strict=True) if len(declared) == len(shape) else ()):
            if isinstance(name, str) and isinstance(size, int) and size:
                yield name, size, Clue(tensor, "axis", at)

    fed = {name: (size, clue) for tensor in reversed(graph.inputs) for name, size, clue in named_axes(tensor, tensor)}
    blamed: set[Node] = set()
    for label, tensor in zip(graph.outputs, graph.output_tensors, strict=True):
        for name, size, clue in named_axes(label, tensor):
            wanted, source = fed.get(name, (size, clue))
            if size == wanted or (last := calls.get(graph.writer.get(tensor))) is None:  # type: ignore[arg-type]
                continue
            trail = _Trail(graph, calls, last)
            node = trail.fixed_at(clue, size)
            if node and node not in blamed and trail.is_broken_up(source, wanted, calls[node]):
                blamed.add(node)
                sentence, path = trail.follow([clue])
                message = (
                    f"{node.title} fixes the axis {quoted(name)} at {size:,}: it is {wanted:,} on the input "
                    f"{quoted(source.tensor)}, but {size:,} on the output {quoted(label)}. The {size:,} {sentence}. "
                    f"Let the shape follow the input: in PyTorch, use x.size() without int().{node.made_at}"
                )
                yield Finding("shape", "error", message, node.name, node.outputs[0], path=tuple(path))


def axis_links(call: Call) -> list[Link]:
    """What the operator's axis rule says, or nothing if it has none or too little is known."""
    rule = registry.find(call.node).axes
    try:
        return list(rule(call)) if rule else []
    except (Unknown, Mismatch):
        return []


class _Trail:
    def __init__(self, graph: Graph, calls: Mapping[Node, Call], faulty: Call) -> None:
        self._graph = graph
        self._calls = calls
        self._faulty = faulty
        self._infos = dict(zip(faulty.node.reads, faulty.inputs, strict=True))

    def clues(self, suspect: Suspect) -> list[Clue]:
        tensor = (*self._faulty.node.reads, *self._faulty.node.outputs)[suspect.input]
        if suspect.axes is None and suspect.elements is None:
            return [Clue(tensor, "dtype")]
        axes = [Clue(tensor, "axis", axis) for axis in suspect.axes or ()]
        return axes + [Clue(tensor, "element", element) for element in suspect.elements or ()]

    def walk(self, clues: Sequence[Clue]) -> tuple[list[Clue], dict[Clue, list[Clue]]]:
        """The clues that have no cause, and what follows from each clue on the way there."""
        effects: dict[Clue, list[Clue]] = {}
        origins: list[Clue] = []

        def causes(clue: Clue) -> list[Clue]:
            found = list(self._causes(clue))
            for cause in found:
                effects.setdefault(cause, []).append(clue)
            origins.extend([] if found else [clue])
            return found

        visited = reachable(clues, causes)
        return origins or visited[-1:], effects

    def follow(self, clues: Sequence[Clue]) -> tuple[str, list[str]]:
        """Where the clues lead, as the end of a sentence, and the tensors on the way from there."""
        origins, effects = self.walk(clues)
        # What the user fed is what they can change, so the sizes of weights are left out when an input plays a part.
        if any(clue.tensor in self._graph.inputs for clue in origins):
            origins = [clue for clue in origins if clue.tensor in self._graph.inputs or clue.about == "element"]
        way = reachable(origins, lambda clue: effects.get(clue, ()))
        tensors = list(dict.fromkeys(clue.tensor for clue in way))
        by_tensor: dict[str, list[Clue]] = {}
        for clue in sorted(origins, key=lambda clue: clue.position):
            by_tensor.setdefault(clue.tensor, []).append(clue)
        writers = (self._graph.writer[name] for name in tensors if name not in by_tensor)
        passed = list(dict.fromkeys(node.name for node in writers if node is not self._faulty.node))
        sources = listing((self._describe(group) for group in by_tensor.values()), most=4)
        return f"comes from {sources}" + (f" through {names(passed)}" if passed else ""), tensors

    def fixed_at(self, clue: Clue, size: int) -> Node | None:
        """The node that takes the size of an axis from a constant, if one does."""
        (origin, *others), effects = self.walk([clue])
        value = (self._infos.get(origin.tensor) or Info()).value
        if others or origin.about != "element" or value is None or value.flat[origin.position] != size:
            return None
        way = reachable([origin], lambda cause: effects.get(cause, ()))
        return self._graph.writer[next(step.tensor for step in way if step.about == "axis")]

    def is_broken_up(self, source: Clue, size: int, call: Call) -> bool:
        """Whether an input's axis arrives in a node's first operand, and does not leave as an axis of its own."""
        before, after = call.info(0).shape or (), call.outputs[0].shape or ()
        whole = {link.inputs[0] for link in axis_links(call) if link.relation is Relation.SAME and link.inputs}
        return not (size == 1 and 1 in after) and any(
            source in self.walk([Clue(call.node.reads[0], "axis", at)])[0]
            for at, length in enumerate(before)
            if isinstance(length, int) and length % size == 0 and not (length == size and (0, at) in whole)
        )

    def _causes(self, clue: Clue) -> Iterator[Clue]:
        node = self._graph.writer.get(clue.tensor)
        call = self._faulty if node is self._faulty.node else self._calls.get(node) if node else None
        if call is None or not call.outputs:
            return
        output = call.node.outputs.index(clue.tensor)
        # What the faulty node was given comes first: in a run, it has the sizes that depend on data.
        for name, info in (*zip(call.node.reads, call.inputs, strict=True), (clue.tensor, call.outputs[output])):
            self._infos.setdefault(name, info)
        if clue.about == "axis":
            yield from _axis_causes(call, output, clue.position)
        elif clue.about == "element":
            yield from _element_causes(call, output, clue.position)
        elif "to" not in call.attributes:  # A node that names a dtype is where it comes from.
            alike = [index for index in call.given if call.info(index).dtype == call.outputs[output].dtype]
            yield from (Clue(call.node.reads[index], "dtype") for index in alike[:1])

    def _describe(self, clues: Sequence[Clue]) -> str:
        graph, (tensor, about, _) = self._graph, clues[0]
        info, writer = self._infos.get(tensor) or Info(), graph.writer.get(tensor)
        title = writer.title if writer else graph.source_title(tensor)
        if about == "axis":
            return f"{title} ({', '.join(self._axis(clue, info) for clue in clues)})"
        if about == "dtype" or tensor in graph.inputs or info.value is None:
            return title
        values = info.value.tolist() if info.value.size <= _MOST_VALUES_SHOWN else shape_text(info.shape)
        return f"the value {values} that is baked into {title if writer else f'constant {quoted(tensor)}'}"

    def _axis(self, clue: Clue, info: Info) -> str:
        shape, declared = info.shape or (), self._graph.declared.get(clue.tensor)
        sizes = [size for size in shape[clue.position : clue.position + 1] if isinstance(size, int)]
        if not sizes:
            return f"axis {clue.position}, whose size is not known before the run"
        size = shape_text(sizes)
        for labels in (declared.axes, declared.shape) if declared else ():
            if labels and len(labels) == len(shape) and isinstance(label := labels[clue.position], str):
                return f"{printable(label)}={size}"
        return f"axis {clue.position} is {size}"


def _axis_causes(call: Call, output: int, axis: int) -> Iterator[Clue]:
    reads = call.node.reads
    links = [
        link for link in axis_links(call) if (output, axis) in link.outputs and link.relation is not Relation.NAMED
    ]
    given = [link for link in links if link.relation is Relation.GIVEN]
    for link in given or links:
        slots = link.inputs[:1] if link.relation is Relation.SAME else link.inputs
        is_element = link.relation in (Relation.GIVEN, Relation.LEFT_OVER)
        yield from (Clue(reads[index], "element" if is_element else "axis", position) for index, position in slots)


def _element_causes(call: Call, output: int, element: int) -> Iterator[Clue]:
    reads, operator = call.node.reads, registry.find_built_in(call.node)
    try:
        if call.node.op == "Shape":
            yield Clue(reads[0], "axis", range(call.rank())[call.argument("start", 0) :][element])
        elif call.node.op == "Size":
            yield from (Clue(reads[0], "axis", axis) for axis in range(call.rank()))
        elif operator.moves and call.outputs[output].value is not None:
            yield _moved_from(call, output, element)
        elif call.outputs[output].value is not None:
            for index in call.given:
                size = call.info(index).elements or 0
                elements = [element] if size == call.outputs[output].elements else range(size)
                yield from (Clue(reads[index], "element", position) for position in elements)
    except Unknown:
        return


def _moved_from(call: Call, output: int, element: int) -> Clue:
    """Runs the kernel on labels in place of numbers, and sees which label arrives."""
    operator = registry.find_built_in(call.node)
    values = [info and info.value for info in call.inputs]
    labels: list[Clue] = []
    for index in call.given if operator.moves == "all" else [0]:
        size = int(np.prod(call.sizes(index)))
        values[index] = np.arange(len(labels), len(labels) + size).reshape(call.sizes(index))
        labels += [Clue(call.node.reads[index], "element", position) for position in range(size)]
    return labels[int(operator.kernels[0].run(call, values)[output].flat[element])]
