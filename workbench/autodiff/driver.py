"""The reverse driver: it walks a graph from the seeds back to `wrt` and writes the backward pass as nodes.

Every reader of a value contributes one *part* of that value's gradient. When the last reader has been visited, the
parts are settled: a single one is the gradient, several get a Sum node, and a `wrt` with none gets a zero fill. Only
then may the value's writer be visited, so the walk is a topological sort of the reversed graph.

The part from a reader of a slice covers only that region. Such parts are summed only if they overlap, and start from a
zero fill only if they leave a gap.
"""

import heapq
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

from workbench.autodiff.activity import Activity
from workbench.autodiff.expansion import Expansion, expand
from workbench.autodiff.operators import SEED, ZERO_FILL, Deferred
from workbench.autodiff.request import Request
from workbench.autodiff.sequences import SUM_SEQUENCES, may_be_a_sequence
from workbench.autodiff.slices import HANDED_ON, region_read, tiling
from workbench.autodiff.unrolling import Instance, Unrolled
from workbench.dims.inference import Inference
from workbench.dims.shapes import Shapes
from workbench.graph.emitter import DEFAULT_OPSET
from workbench.graph.graph import Graph
from workbench.graph.loops import Value
from workbench.graph.node import EMPTY, GRADIENT_DOMAIN, OWN_DOMAIN, Node
from workbench.graph.regions import ASSEMBLE, SUM_SLICES, WHOLE
from workbench.graph.rewriting import names_in
from workbench.limits import Limits
from workbench.ops.core.backward import NoGradient
from workbench.ops.core.call import UNKNOWN, Call, Mismatch, Unknown


class BackwardPass(NamedTuple):
    """nodes: writers before readers. gradients: value → the tensor that holds its gradient.

    primals: every tensor that the nodes write → the value whose gradient, or part of it, it is.
    """

    nodes: tuple[Node, ...] = ()
    gradients: Mapping[Value, str] = EMPTY
    primals: Mapping[str, Value] = EMPTY
    seeds: tuple[str, ...] = ()
    wrt: tuple[str, ...] = ()

    def seed_values(self) -> dict[str, Any]:
        """Tensor → its seed, as the `backward` argument of a run takes them."""
        return {node.inputs[0]: node.attributes.get("value", 1) for node in self.nodes if node.is_own(SEED)}


def backward_pass(shapes: Shapes, request: Request, limits: Limits) -> BackwardPass:
    return _Driver(shapes, request, limits).result()


@dataclass(slots=True, eq=False)
class _Draft:
    """A backward node whose outputs are named later, when it is known whether they are parts or whole gradients."""

    name: str
    op: str
    domain: str
    origin: Node | None
    reads: Sequence[Value | str | None]  # A string names a gradient.
    attributes: Mapping[str, Any] = field(default_factory=dict)
    body: Graph | None = None
    outputs: list[str] = field(default_factory=list)


class _Part(NamedTuple):
    """One output of a draft, as a contribution to a region of a gradient."""

    draft: _Draft
    output: int
    region: str = WHOLE
    of_slice: Value | None = None  # The slice whose gradient it is, and whose shape it has.


class _Driver:
    def __init__(self, shapes: Shapes, request: Request, limits: Limits) -> None:
        graph = shapes.graph
        self._shapes = shapes
        self._request = request
        self._unrolled = Unrolled(shapes, limits)
        self._seeds = {self._unrolled.last(name): seed for name, seed in request.seeds.items()}
        self._wrt = dict.fromkeys(value for name in request.wrt for value in self._unrolled.every(name))
        self._active = Activity(shapes, self._unrolled.instances, self._wrt, self._seeds)
        self._names = names_in(graph)
        self._infer = Inference(built_in=True)
        self._expansions: dict[Hashable, Expansion | None] = {}
        self._drafts: list[_Draft] = []
        self._parts: dict[Value, list[_Part]] = {}
        self._gradients: dict[Value, str] = {}
        self._primals: dict[str, Value] = {}

    def result(self) -> BackwardPass:
        self._walk_back()
        nodes = tuple(map(self._node, self._drafts))
        return BackwardPass(nodes, self._gradients, self._primals, tuple(self._request.seeds), self._request.wrt)

    def _walk_back(self) -> None:
        instances, active = self._active.instances, self._active.values
        writer = {
            value: index for index, instance in enumerate(instances) for value in instance.writes if value in active
        }
        unvisited_readers = Counter(value for instance in instances for value in instance.reads if value in active)
        unsettled_outputs = Counter(writer.values())
        due: list[int] = []  # Negated positions, so the last instance of the file comes first.

        def settle(value: Value) -> None:
            self._settle(value)
            if (index := writer.get(value)) is not None:
                unsettled_outputs[index] -= 1
                if not unsettled_outputs[index]:
                    heapq.heappush(due, -index)

        for value, seed in self._seeds.items():
            attributes = {} if seed is None else {"value": seed}
            self._contribute(self._helper(value, "seed", SEED, OWN_DOMAIN, [value], attributes), [value])
            if not unvisited_readers[value]:
                settle(value)
        while due:  # What lies before a cycle is never reached, and so gets no gradient rather than a partial one.
            instance = instances[-heapq.heappop(due)]
            self._visit(instance)
            for read in instance.reads:
                if read is not None and read in active:
                    unvisited_readers[read] -= 1
                    if not unvisited_readers[read]:
                        settle(read)
        for value in self._wrt:
            if value not in active and value not in self._seeds:
                self._settle(value)

    def _settle(self, value: Value) -> None:
        parts = self._parts.pop(value, [])
        if not parts and value not in self._wrt:
            return
        whole = self._gradients[value] = self._names.fresh(f"d({self._label(value)})")
        self._primals[whole] = value
        if any(part.of_slice for part in parts):
            self._join_slices(value, parts).outputs.append(whole)
        elif len(parts) == 1:
            parts[0].draft.outputs[parts[0].output] = whole
        elif parts:
            op, domain = (SUM_SEQUENCES, OWN_DOMAIN) if may_be_a_sequence(self._shapes, value[0]) else ("Sum", "")
            self._helper(value, "sum", op, domain, [self._name(value, part) for part in parts]).outputs.append(whole)
        else:
            self._zero_fill(value).outputs.append(whole)

    def _join_slices(self, value: Value, parts: Sequence[_Part]) -> _Draft:
        shape: Any = self._shapes.info(value[0]).shape
        overlaps, has_gaps = tiling(shape, [part.region for part in parts])
        if has_gaps:
            zeros = self._zero_fill(value)
            zeros.outputs.append("")
            parts = [_Part(zeros, 0), *parts]
        role, op = ("sum", SUM_SLICES) if overlaps else ("assemble", ASSEMBLE)
        attributes = {"shape": shape, "regions": tuple(part.region for part in parts)}
        return self._helper(value, role, op, OWN_DOMAIN, [self._name(value, part) for part in parts], attributes)

    def _zero_fill(self, value: Value) -> _Draft:
        return self._helper(value, "zeros", ZERO_FILL, OWN_DOMAIN, [value])

    def _name(self, value: Value, part: _Part) -> str:
        """Names a part that is not the whole gradient."""
        draft = part.draft
        reader = draft.origin.name if draft.origin and draft.domain == GRADIENT_DOMAIN else draft.name
        name = draft.outputs[part.output] = self._names.fresh(f"{self._gradients[value]} from {reader}")
        self._primals[name] = part.of_slice or value
        return name

    def _visit(self, instance: Instance) -> None:
        """Writes the node that turns the gradients of an instance's outputs into parts for its inputs."""
        dys = [self._gradients.get(value) if value else None for value in instance.writes]
        if not any(dys):
            return
        node = instance.node
        wanted = tuple(value in self._active.values for value in instance.reads)
        operands = [*dys, *instance.reads, *instance.writes]
        rule: Expansion | Deferred
        region = region_read(self._shapes.calls[node]) if node in self._shapes.calls else None
        if expansion := HANDED_ON if region else self._expansion(instance, tuple(map(bool, dys)), wanted):
            rule, body, results = expansion, expansion.body, expansion.results
            operands = [operands[position] for position in expansion.operands]
        else:
            rule, body = Deferred(node, wanted, instance.obstacle), None
            results = tuple(index for index, is_wanted in enumerate(wanted) if is_wanted)
        if results:
            mark = "" if instance.iteration is None else f"[{instance.iteration}]"
            name = self._names.fresh(f"{node.name}.grad{mark}")
            self._drafts.append(_Draft(name, f"{node.op}Grad", GRADIENT_DOMAIN, node, operands, {"rule": rule}, body))
            inputs = [value for index in results if (value := instance.reads[index])]
            self._contribute(self._drafts[-1], inputs, region or WHOLE, instance.writes[0] if region else None)

    def _expansion(self, instance: Instance, arriving: tuple[bool, ...], wanted: tuple[bool, ...]) -> Expansion | None:
        """None if the rule has to wait for the run. So does a missing rule: its node then fails, and says why."""
        info = self._shapes.info
        inputs = [info(value[0]) if value else None for value in instance.reads]
        call = Call(instance.node, inputs, [info(value[0]) if value else UNKNOWN for value in instance.writes])
        known = all(info(value[0]).concrete for value in (*instance.reads, *instance.writes) if value)
        if not known or instance.obstacle or instance.node in self._shapes.faults:
            return None
        key = (call.signature() or instance.node, tuple(output[:2] for output in call.outputs), arriving, wanted)
        if key not in self._expansions:
            try:
                self._expansions[key] = expand(call, arriving, wanted, self._infer)
            except (NoGradient, Unknown, Mismatch):
                self._expansions[key] = None
        return self._expansions[key]

    def _contribute(
        self, draft: _Draft, values: Sequence[Value], region: str = WHOLE, of_slice: Value | None = None
    ) -> None:
        for value in values:
            self._parts.setdefault(value, []).append(_Part(draft, len(draft.outputs), region, of_slice))
            draft.outputs.append("")

    def _helper(
        self,
        value: Value,
        role: str,
        op: str,
        domain: str,
        reads: Sequence[Value | str],
        attributes: Mapping[str, Any] = EMPTY,
    ) -> _Draft:
        name = self._names.fresh(f"{self._label(value)}.{role}")
        self._drafts.append(_Draft(name, op, domain, self._shapes.graph.writer.get(value[0]), reads, attributes))
        return self._drafts[-1]

    def _label(self, value: Value) -> str:
        return f"{value[0]}[{value[1]}]" if value[0] in self._unrolled.lengths else value[0]

    def _node(self, draft: _Draft) -> Node:
        streams = self._unrolled.lengths
        return Node(
            draft.name,
            draft.op,
            tuple(read[0] if isinstance(read, tuple) else read or "" for read in draft.reads),
            tuple(draft.outputs),
            MappingProxyType(draft.attributes),
            draft.domain,
            1 if draft.domain else DEFAULT_OPSET,
            source=draft.origin.source if draft.origin else None,
            origin=draft.origin.name if draft.origin else None,
            picks={
                at: read[1] for at, read in enumerate(draft.reads) if isinstance(read, tuple) and read[0] in streams
            },
            body=draft.body,
        )
