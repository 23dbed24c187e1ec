"""Writing the nodes of a backward pass, as the driver's walk asks for them.

A single part of a gradient is the gradient, and several get a Sum node. A node that only reads a region hands its
gradient on unchanged, as a part for that region. Such parts are summed only if they overlap, and start from a zero
fill only if they leave a gap. Padding each to the whole tensor would give the same numbers, with many more nodes.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

from workbench.autodiff.expansion import Expansion, expand
from workbench.autodiff.operators import SEED, SUM_SEQUENCES, ZERO_FILL, Deferred, may_be_a_sequence
from workbench.autodiff.request import Request
from workbench.autodiff.unrolling import Instance, Unrolled
from workbench.dims.inference import Inference
from workbench.dims.shapes import Shapes
from workbench.graph.dtypes import Array
from workbench.graph.emitter import DEFAULT_OPSET
from workbench.graph.graph import Graph
from workbench.graph.iterations import Value
from workbench.graph.node import EMPTY, GRADIENT_DOMAIN, OWN_DOMAIN, Node
from workbench.graph.regions import ASSEMBLE, SUM_SLICES, VIEW, WHOLE, Canvas, region_text
from workbench.graph.rewriting import names_in
from workbench.ops.core import registry
from workbench.ops.core.backward import NoGradient
from workbench.ops.core.call import UNKNOWN, Call, Mismatch, Unknown
from workbench.ops.indexing import python_slices
from workbench.ops.randomness import may_draw, with_seed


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


_HANDED_ON = Expansion(Graph(inputs=("dy",), outputs=("dy",)), operands=(0,), results=(0,), steps=())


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


class Emitter:
    def __init__(self, shapes: Shapes, unrolled: Unrolled, on_path: Set[Value], wrt: Iterable[Value]) -> None:
        self._shapes = shapes
        self._unrolled = unrolled
        self._on_path = on_path
        self._wrt = set(wrt)
        self._names = names_in(shapes.graph)
        self._infer = Inference(built_in=True)
        self._expansions: dict[Hashable, Expansion | None] = {}
        self._drafts: list[_Draft] = []
        self._parts: dict[Value, list[_Part]] = {}
        self._gradients: dict[Value, str] = {}
        self._primals: dict[str, Value] = {}

    def finished(self, request: Request) -> BackwardPass:
        nodes = tuple(map(self._node, self._drafts))
        return BackwardPass(nodes, self._gradients, self._primals, tuple(request.seeds), request.wrt)

    def seed(self, value: Value, seed: Array | None) -> None:
        attributes = {} if seed is None else {"value": seed}
        self._contribute(self._helper(value, "seed", SEED, OWN_DOMAIN, [value], attributes), [value])

    def sum_of_parts(self, value: Value) -> None:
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
        canvas = Canvas(shape, [part.region for part in parts])
        overlaps = any([canvas.paint(part.region) is not None for part in parts])  # noqa: C419 (All are painted.)
        if not canvas.is_painted():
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

    def gradient_of(self, instance: Instance) -> None:
        """Writes the node that turns the gradients of an instance's outputs into parts for its inputs."""
        dys = [self._gradients.get(value) if value else None for value in instance.writes]
        if not any(dys):
            return
        node = instance.node
        wanted = tuple(value in self._on_path for value in instance.reads)
        operands = [*dys, *instance.reads, *instance.writes]
        rule: Expansion | Deferred
        region = _region_read(self._shapes.calls[node]) if node in self._shapes.calls else None
        if expansion := _HANDED_ON if region else self._expansion(instance, tuple(map(bool, dys)), wanted):
            rule, body, results = expansion, expansion.body, expansion.results
            operands = [operands[position] for position in expansion.operands]
        else:
            rule, body = Deferred(node, wanted, instance.obstacle), None
            results = tuple(index for index, is_wanted in enumerate(wanted) if is_wanted)
        if results:
            mark = "" if instance.iteration is None else f"[{instance.iteration}]"
            name = self._names.fresh(f"{node.name}.grad{mark}")
            # The gradient of a random node draws the same numbers again, and those differ by iteration.
            attributes = {"rule": rule, **({"iteration": instance.iteration} if mark and may_draw(node) else {})}
            self._drafts.append(_Draft(name, f"{node.op}Grad", GRADIENT_DOMAIN, node, operands, attributes, body))
            inputs = [value for index in results if (value := instance.reads[index])]
            self._contribute(self._drafts[-1], inputs, region or WHOLE, instance.writes[0] if region else None)

    def _expansion(self, instance: Instance, arriving: tuple[bool, ...], wanted: tuple[bool, ...]) -> Expansion | None:
        """None if the rule has to wait for the run. So does a missing rule: its node then fails, and says why."""
        info = self._shapes.info
        inputs = [info(value[0]) if value else None for value in instance.reads]
        node = with_seed(instance.node, instance.iteration)
        call = Call(node, inputs, [info(value[0]) if value else UNKNOWN for value in instance.writes])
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


def _region_read(call: Call) -> str | None:
    """The region of its first input that a node gives out, if that is all it does and is known before the run."""
    node = call.node
    is_slice = (node.domain, node.op) == ("", "Slice")
    if (
        not (is_slice or node.is_own(VIEW))
        or not call.concrete
        or registry.find(node) is not registry.find_built_in(node)
    ):
        return None
    if not is_slice:
        return str(node.attributes["region"])
    try:
        return region_text(python_slices(call.sizes(), *map(call.integers, ("starts", "ends", "axes", "steps"))))
    except Unknown:
        return None
