"""Warnings about buffers: writes that overlap, and reads of what was never written."""

from collections.abc import Iterator, Sequence

from workbench.dims.shapes import Shapes
from workbench.findings import Finding
from workbench.graph.graph import Graph
from workbench.graph.node import Node
from workbench.graph.regions import ASSEMBLE, VIEW, WHOLE, Canvas
from workbench.ops.core import registry
from workbench.text import printable, quoted


def buffer_warnings(shapes: Shapes) -> Iterator[Finding]:
    """At most one of each kind for a buffer."""
    buffers: dict[str, list[Node]] = {}
    for node in shapes.graph.nodes:
        if node.is_own(ASSEMBLE) and "buffer" in node.attributes:
            buffers.setdefault(node.attributes["buffer"], []).append(node)
    for name, states in buffers.items():
        is_cut = "resumes" in states[0].attributes  # What was written before the cut is not known.
        if not is_cut and not any(state in shapes.faults for state in states):
            first_of_each: dict[str, Finding] = {}
            for problem, finding in _problems(shapes, name, states):
                first_of_each.setdefault(problem, finding)
            yield from first_of_each.values()


def _problems(shapes: Shapes, name: str, states: Sequence[Node]) -> Iterator[tuple[str, Finding]]:
    reads = {state: [read for read in _reads(shapes.graph, state) if read[1] not in shapes.faults] for state in states}
    regions = [region for state in states for region in (*state.attributes["regions"], *(r for r, _ in reads[state]))]
    canvas = Canvas(states[0].attributes["shape"], regions)
    writes: list[str] = []
    for state in states:
        tensor = state.outputs[0]
        for part, region in list(zip(state.inputs, state.attributes["regions"], strict=True))[
            "resumes" in state.attributes :
        ]:
            writes.append(f"{quoted(part)} to [{printable(region)}]")
            if (earlier := canvas.paint(region, len(writes) - 1)) is not None:
                message = (
                    f"Two writes to the buffer {quoted(name)} overlap: {writes[earlier]}, and then {writes[-1]}. The "
                    f"later one wins, and the earlier gets no gradient there. Write each element once.{state.made_at}"
                )
                yield "overlap", Finding("graph", "warning", message, state.name, tensor)
        for region, reader in reads[state]:
            if not canvas.is_painted(region):
                what = f"{'all' if region == WHOLE else f'[{printable(region)}]'} of the buffer {quoted(name)}"
                message = (
                    f"{reader.title + ' reads' if reader else 'An output is'} {what}, but some of that was never "
                    f"written, and so is 0. Write it first, or read less.{(reader or state).made_at}"
                )
                yield "unwritten", Finding("graph", "warning", message, (reader or state).name, tensor)


def _reads(graph: Graph, state: Node) -> Iterator[tuple[str, Node | None]]:
    """Each region that is read from one state of a buffer, with its reader; None stands for an output."""
    for reader in graph.readers.get(state.outputs[0], ()):
        is_next_state = reader.is_own(ASSEMBLE) and reader.attributes.get("buffer") == state.attributes["buffer"]
        if not is_next_state and reader.reads.index(state.outputs[0]) not in registry.find(reader).shape_only:
            yield reader.attributes["region"] if reader.is_own(VIEW) else WHOLE, reader
    if state.outputs[0] in graph.output_tensors:
        yield WHOLE, None
