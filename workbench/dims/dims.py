"""`wb.infer_dims`, and the result that a run starts from."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from workbench.dims.axes import AxisNames, pattern_of
from workbench.dims.buffers import buffer_warnings
from workbench.dims.conflicts import conflicts
from workbench.dims.shapes import Precedents, Shapes, contradicts
from workbench.dims.waves import dims_events, without_stand_ins
from workbench.display import Displayable
from workbench.errors import WorkbenchError, is_whole
from workbench.events import Event
from workbench.findings import Finding, no_errors, root_cause_first
from workbench.formats.onnx.load import GraphOrPath, as_graph
from workbench.graph.checks import loose_ends
from workbench.graph.dtypes import DType
from workbench.graph.graph import Declaration, Dim, Graph, Shape, derived, parsed_shape
from workbench.graph.nesting import checked_extent
from workbench.limits import DEFAULT_LIMITS, Limits
from workbench.ops.core.call import Info
from workbench.text import count, names, quoted, shape_text, suggestion


class Dims(Displayable):
    """The shape, dtype and axis names of every tensor.

    graph: the graph that they belong to.
    events: the waves in which they were worked out.
    """

    def __init__(
        self, graph: Graph, given: Mapping[str, Info], limits: Limits, precedents: Precedents, *, for_run: bool
    ) -> None:
        self.graph = graph
        self.shapes = Shapes(graph, _sources(graph, given) | dict(given), limits, precedents)
        self.names, clashes = _named_axes(self.shapes, precedents)
        faults = list(self.shapes.faults.values())
        misfits = _misfits(graph, given, fatal=for_run and not faults)
        # An input of another size explains a different output, and a run reports loose ends as stalls.
        self._findings = root_cause_first([
            *graph.findings,
            *(() if for_run else loose_ends(graph)),
            *faults,
            *(() if for_run else self.shapes.inner_faults),
            *(() if graph.nested else list(misfits) or self.shapes.stale_outputs()),
            *clashes,
            *buffer_warnings(self.shapes),
        ])  # fmt: skip

    @property
    def findings(self) -> list[Finding]:
        """Mismatches and axis conflicts, root cause first."""
        return list(self._findings)

    @property
    def ok(self) -> bool:
        """Whether there is no finding of severity "error"."""
        return no_errors(self._findings)

    @cached_property
    def events(self) -> Sequence[Event]:
        return tuple(dims_events(self.shapes, self.names, self._findings))

    def shape(self, tensor: str) -> Shape | None:
        """Each size is a number or the name of an unbound axis. None, for a size or the whole, waits for a run."""
        return without_stand_ins(self.shapes.info(self.graph.tensor(tensor)).shape)

    def dtype(self, tensor: str) -> DType | None:
        """The NumPy dtype, or None if only a run can tell."""
        return self.shapes.info(self.graph.tensor(tensor)).dtype

    def axes(self, tensor: str) -> tuple[str | None, ...] | None:
        """One name per axis, None for an axis that has none."""
        return self.names.of(self.graph.tensor(tensor))

    def __repr__(self) -> str:
        known = sum(self.shapes.info(name).concrete for name in self.graph.writer)
        head = f"Dims of {quoted(self.graph.name)}: {known:,} of {count(len(self.graph.writer), 'tensor')} known"
        return "\n".join([head, *map(str, self._findings)])


def infer_dims(
    graph: GraphOrPath, shapes: Mapping[str, Sequence[Dim] | int] | None = None, *, limits: Limits = DEFAULT_LIMITS
) -> Dims:
    """Work out every tensor's shape, dtype and axis names, without running the model.

    shapes: input name → its shape, or name of a dynamic axis → its size. What is left out keeps its declared shape.
    """
    graph = as_graph(graph, "infer_dims")
    checked_extent(graph)
    if not isinstance(shapes, Mapping | None):
        raise WorkbenchError(f"shapes maps input names to shapes, as in {{'x': (1, 3)}}. It is not {shapes!r}.")
    sizes = {name: size for name, size in (shapes or {}).items() if is_whole(size)}
    bound = axis_sizes(graph, sizes)
    given = {name: declared_info(graph, name, bound) for name in graph.inputs if bound}
    for name, shape in (shapes or {}).items():
        if name not in sizes:
            given[source_name(graph, name)] = declared_info(graph, name, {})._replace(shape=parsed_shape(name, shape))
    return Dims(graph, given, limits, Precedents(), for_run=False)


def _named_axes(shapes: Shapes, precedents: Precedents) -> tuple[AxisNames, list[Finding]]:
    """Spreading the names takes longer than the shapes do, and for other sizes it mostly comes out the same."""
    graph = shapes.graph
    earlier: tuple[AxisNames, list[Finding]] | None = precedents.named_axes
    if earlier and earlier[0].pattern == pattern_of(shapes):
        return earlier
    found = AxisNames(shapes, {**graph.declared, **{name: declaration(graph, name) for name in graph.cuts}})
    precedents.named_axes = named = found, list(conflicts(found))
    return named


def source_name(graph: Graph, name: object) -> str:
    """The name of something that can be fed: an input, a weight, or a tensor that is read and never written."""
    name = getattr(name, "name", name)
    if isinstance(name, str) and (name in graph.sources or (name in graph.readers and name not in graph.writer)):
        return name
    known = f"Its inputs are {names(graph.inputs, most=30)}." if graph.inputs else "It has no inputs."
    raise WorkbenchError(f"The model has no input {quoted(str(name))}. {known}{suggestion(name, graph.sources)}")


def axis_sizes(graph: Graph, sizes: Mapping[str, object]) -> dict[str, int]:
    """Sizes for dynamic axes, checked against the names that the inputs declare."""
    known = dict.fromkeys(size for name in graph.inputs for size in declaration(graph, name).shape or ())
    dynamic = [size for size in known if isinstance(size, str)]
    for name, size in sizes.items():
        if name not in dynamic:
            have = f"Its dynamic axes are {names(dynamic, most=30)}." if dynamic else "It has no named dynamic axes."
            raise WorkbenchError(f"The model has no dynamic axis {quoted(str(name))}. {have}")
        if not is_whole(size) or operator.index(size) < 0:
            raise WorkbenchError(f"The size of {quoted(name)} must be a whole number, 0 or more, not {size!r}.")
    return {name: operator.index(size) for name, size in sizes.items()}  # type: ignore[arg-type]


def declaration(graph: Graph, name: str) -> Declaration:
    """What is known about a source before anything is fed. A cut edge is as it was in the whole graph."""
    if name in graph.cuts:
        whole = _dims_of_the_whole(graph.cuts[name])
        return Declaration(whole.shape(name), whole.dtype(name), whole.axes(name))
    if name in graph.weights:
        weight = graph.weights[name]
        return replace(graph.declared.get(name, Declaration()), shape=weight.shape, dtype=weight.dtype)
    return graph.declared.get(name, Declaration())


_dims_of_the_whole = derived(infer_dims)


def declared_info(graph: Graph, name: str, bound: Mapping[str, int]) -> Info:
    declared = declaration(graph, name)
    shape = declared.shape and tuple(
        bound.get(size, size) if isinstance(size, str) else size for size in declared.shape
    )
    return Info(shape, declared.dtype)


def _sources(graph: Graph, given: Mapping[str, Info]) -> dict[str, Info]:
    bound = {
        axis: size
        for name, info in given.items()
        if name in graph.declared and name in graph.inputs and not contradicts(graph.declared[name].shape, info.shape)
        for axis, size in zip(graph.declared[name].shape or (), info.shape or (), strict=False)
        if isinstance(axis, str) and isinstance(size, int)
    }
    return {
        name: Info.of(graph.weights[name]) if name in graph.weights else declared_info(graph, name, bound)
        for name in graph.sources
    }


def _misfits(graph: Graph, given: Mapping[str, Info], *, fatal: bool) -> Iterator[Finding]:
    """What was fed is run even if it is not what was declared: seeing where it breaks is the point."""
    for name, info in given.items():
        if name in graph.sources and name not in graph.cuts:
            declared = declaration(graph, name).shape
            if contradicts(declared, info.shape):
                message = (
                    f"The {graph.source_title(name)} is declared as {shape_text(declared)}, but was given "
                    f"{shape_text(info.shape)}. Feed the declared shape, or make the axis dynamic."
                )
                yield Finding("shape", "error" if fatal else "warning", message, tensor=name, path=(name,))
