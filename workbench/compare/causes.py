"""Saying how two sides differ, and in which module, once it is known where."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import onnx

from workbench.compare import tolerance as rules
from workbench.compare.alignment import Alignment
from workbench.compare.comparison import Row
from workbench.compare.difference import is_function_of, is_rescaled, layouts, measure, relation, why_not_comparable
from workbench.compare.isolation import cleared, narrowed, region
from workbench.compare.measuring import Measurement
from workbench.compare.tolerance import Pair
from workbench.diagnosis.nonfinite.elements import index_text
from workbench.graph.iterations import Address
from workbench.graph.node import GRADIENT_DOMAIN, Node
from workbench.graph.order import reachable
from workbench.graph.schemas import schema_of
from workbench.runners.runner import Run, Step, at_top
from workbench.text import count, listing, names, number, printable, quoted, shape_text

_ON_EVERY_AXIS = {"dilations": 1, "strides": 1, "pads": 0, "output_padding": 0}
"""Defaults that ONNX gives in words only."""

_LONG_NAME = 30
_MOST_LACKING = 12


class Evidence:
    """The two regions that should have given the same: our `steps` up to `address`, and the reference's."""

    def __init__(
        self,
        alignment: Alignment,
        steps: Sequence[Step],
        address: Address | None,
        agreeing: Sequence[Address],
        row: Row | None,
    ) -> None:
        self._alignment, self._gauge, self._pairs = alignment, alignment.gauge, alignment.pairs
        self._subject, self._reference = alignment.gauge.subject, alignment.gauge.reference
        self._steps, self._address, self._agreeing, self._row = steps, address, agreeing, row
        self.is_stand_in = is_stand_in(self._subject)

    def module_and_source(self, nodes: Sequence[Node]) -> tuple[str | None, str | None]:
        """The innermost module that holds all the steps at fault. Without a live one, by what the exporter wrote."""
        if self._reference.trace is None and (callers := [step.callers for step in self._at_fault() if step.callers]):
            return callers[0][len(_shared_start([each.module for each in chain] for chain in callers)) - 1]
        nodes = [node for node in nodes if node.reads] or nodes
        modules, sources = [*map(module_of, nodes)], {node.source for node in nodes}
        paths = [module.split(".") for module in modules if module is not None]
        module = ".".join(_shared_start(paths)) if paths and len(paths) == len(nodes) else None
        return module, nodes[0].source if len(sources) == 1 or (module and len(set(modules)) == 1) else None

    @property
    def shows_a_change(self) -> bool:
        """Whether the two regions do something else, and not only the same with less precision."""
        if self._address and relation(*self._alignment.isolated(self._address), 0.1):
            return True
        pairs = itertools.product(_computing_nodes(self._steps), _computing_nodes(self._theirs))
        return any(
            any(_changed_attributes(*pair)) for pair in pairs if pair[0].op.removeprefix("QLinear") == pair[1].op
        )

    def sentences(self, measured: Measurement) -> Iterator[str]:
        row, address = self._row, self._address
        if row is None or address is None:
            return
        ours, theirs = self._alignment.isolated(address) if row.isolated and not row.note else measured.arrays[row]()
        if how := relation(ours, theirs, max(row.tolerance, 1e-4)):
            yield f"It equals the reference's once that is {how}."
        if row.phase != "forward" or row.kind == "input" or self._reference.naming != "own":
            return
        if not self._reference.may_have_drawn and (drawing := next((s for s in self._steps if s.draws), None)):
            yield f"{_title(drawing)} draws random numbers, and the reference draws none. Is this a model for training?"
        elif self._lacking_after:
            yield f"It equals what the reference has before {listing(map(_title, self._lacking_after), 3)}."
        elif computing := [step for step in self._lacking if not step.moves]:
            yield f"In the reference it comes after {listing(map(_title, computing), 3)}, which has no counterpart."
        elif self._lacking:
            yield "The reference gives it an operand with the same elements in another order."
        else:
            yield from self._changed_nodes(row)
            yield from self._changed_weights()

    @cached_property
    def _theirs(self) -> list[Step]:
        """The reference's steps that nothing has cleared. There are none if we add a step to a tensor that agrees."""
        pairs = self._pairs
        if self._address is None:
            return []
        if self.is_stand_in:  # Nothing was run again, so an error that has faded must not clear the step that made it.
            exact = [pair.address for pair in pairs.values() if pair.sqnr > 110]
            return region(self._reference, pairs[self._address].address, cleared(self._reference, exact, ()))
        taken, pair = {pair.address for at, pair in pairs.items() if at != self._address}, pairs[self._address]
        settled = taken | cleared(self._reference, [pairs[at].address for at in self._agreeing], {*taken, pair.address})
        earlier = {pairs[at].address for at in itertools.takewhile(self._address.__ne__, pairs)}
        is_added = pair.address in earlier and pair.matched_by == "structure"
        return [] if is_added else region(self._reference, pair.address, settled)

    def _at_fault(self) -> Sequence[Step]:
        reference, row = self._reference, self._row
        if row and row.phase == "backward":
            rules_of = (step.node.origin for step in self._steps if step.node and step.node.domain == GRADIENT_DOMAIN)
            nodes = filter(None, (self._gauge.trace.graph.by_name.get(name or "") for name in (row.node, *rules_of)))
            pairs = filter(None, (self._pairs.get(at_top(node.outputs[0])) for node in nodes))
            return [reference.maker[pair.address] for pair in pairs if pair.address in reference.maker]
        steps = reference.varying(self._lacking_after or self._lacking or self._theirs)
        computing = [step for step in steps if not step.moves]
        if self.is_stand_in:
            return computing[:1]
        if len(computing) > 1 and self._address:
            computing = self._unfused(computing, *self._alignment.isolated(self._address))
        return computing or steps or self._theirs or self._neighbours()

    def _unfused(self, steps: list[Step], ours: Any, theirs: Any) -> list[Step]:
        """Of several steps that we take as one, those that can hold the fault."""
        reference, last = self._reference, steps[-1]
        weighted = [step for step in steps if _weights_of(reference, [step])]
        operand = reference.value(last.reads[0]) if last.reads else None
        stale = {name for _, name, _, _ in self._differing_weights()}
        if stale and not any("batch_norm" in step.op for step in steps):  # That would be folded into our weights.
            return [step for step in steps if stale & {at.name for at in _weights_of(reference, [step])}] or steps
        if len(weighted) == 1 and last not in weighted and is_function_of(theirs, operand):  # An activation.
            return [last] if is_function_of(ours, operand) else steps[:-1]
        # A BatchNormalization only rescales, so it can hold no fault that does more than that.
        return steps[:-1] if is_rescaled(theirs, operand) and not is_rescaled(ours, theirs) else steps

    def _neighbours(self) -> list[Step]:
        """Where we compute what the reference does not, or have stopped: its steps on both sides of the last twin."""
        reads = (read for step in reversed(self._steps) for read in step.reads if read not in self._subject.stored)
        floats = (read for read in reads if read in self._pairs and self._pairs[read].grain)
        if (last := self._address or next(floats, None)) is None:
            return []
        twin = self._pairs[last].address
        after, before = self._reference.readers.get(twin, [])[:1], self._reference.maker.get(twin)
        return [*after, *filter(None, [before])] if self._address else after

    @cached_property
    def _lacking_after(self) -> list[Step]:
        """The reference's last steps, if our result is already there before them."""
        steps = self._reference.varying(self._theirs)
        ours: Any = self._address and self._alignment.isolation.result(self._address)
        for at in range(max(len(steps) - _MOST_LACKING, 0), len(steps) - 1):
            theirs = self._reference.value(steps[at].writes[0])
            if not why_not_comparable(ours, theirs) and measure(ours, theirs).sqnr > 100 and ours.size > 1:
                return [step for step in steps[at + 1 :] if not step.moves]
        return []

    @cached_property
    def _lacking(self) -> list[Step]:
        """The reference's steps that we leave out: ours agree if they start from what those give."""
        reference, isolation, address = self._reference, self._alignment.isolation, self._address
        reads = (read for step in self._steps for read in step.reads if read not in self._subject.stored)
        operands = [read for read in dict.fromkeys(reads) if read in isolation.pinned]
        inner = [at for step in reference.varying(self._theirs[:-1])[:_MOST_LACKING] for at in step.writes]
        for other, operand in itertools.product(inner, operands[:_MOST_LACKING]) if address else ():
            own, value = self._subject.value(operand), reference.value(other)
            if why_not_comparable(own, value) or own.size != value.size or own.dtype.kind != value.dtype.kind:
                continue
            trial = isolation.trial(operand, narrowed(value.reshape(own.shape), own.dtype), within=self._steps)
            for at, result, pair in ((at, result, self._pairs[at]) for _, at, result in trial if at == address):
                error = self._gauge.error(*self._gauge.comparable(at, result, pair), pair.grain)
                if self._gauge.within(error, pair.grain):
                    return [step for step in region(reference, other) if step in self._theirs]
        return []

    def _changed_nodes(self, row: Row) -> Iterator[str]:
        ours, theirs = _computing_nodes(self._steps), _computing_nodes(self._theirs)
        if len(ours) == len(theirs) == 1 and ours[0].op != theirs[0].op:
            yield f"In the reference, {quoted(row.counterpart)} comes from {theirs[0].title}."
        is_alike = [node.op for node in ours] == [node.op for node in theirs]
        for node, twin in zip(ours, theirs, strict=True) if is_alike else ():
            for key in _changed_attributes(node, twin):
                own, other = (_attribute_text(each.attributes.get(key, "left out"))[:80] for each in (node, twin))
                whose = "Its attribute" if len(ours) == 1 else f"In {node.title}, the attribute"
                yield f"{whose} {printable(key)} is {own}, and the reference's is {other}."

    def _changed_weights(self) -> Iterator[str]:
        if sum(bool(_weights_of(self._reference, [step])) for step in self._reference.varying(self._theirs)) > 1:
            return  # Our weights may rightly have all of theirs folded in.
        for name, other, weight, expected in self._differing_weights():
            error, whose = measure(weight, expected), "" if other == name else f" {quoted(other)}"
            where = f" at {index_text(error.index)}" if error.index else ""
            both = f"{number(error.value)} against {number(error.expected)}"
            how = f" They are equal once that is {found}." if (found := relation(weight, expected, 1e-4)) else ""
            yield f"Its weight {quoted(name)} differs from the reference's{whose}{where}: {both}.{how}"

    def _differing_weights(self) -> Iterator[tuple[str, str, Any, Any]]:
        """Each of ours that equals none of theirs of its size, with its namesake or the nearest: names and arrays."""
        theirs = {at.name: self._reference.value(at) for at in _weights_of(self._reference, self._theirs)}
        for address in _weights_of(self._subject, self._steps):
            weight = self._subject.value(address)
            fitted = [(name, lay(each)) for name, each in theirs.items() for lay in layouts(each.shape, weight.shape)]
            if fitted:
                name, expected = max(fitted, key=lambda each: measure(weight, each[1]).sqnr)
                grain = rules.coarsest(map(rules.grain_of, (weight, expected)))
                if measure(weight, expected).relative > rules.relative_tolerance(grain):
                    name, expected = next((each for each in fitted if each[0] == address.name), (name, expected))
                    yield address.name, name, weight, expected


def is_stand_in(subject: Run) -> bool:
    """Whether the graph only hands on the tensors of a side that has none."""
    return all(step.moves for step in subject.steps) and not subject.varying(subject.steps)


def headline(nodes: Sequence[Node], module: str | None, gist: str) -> str:
    """What follows "not ok". It calls a node the culprit only if no other shares the blame."""
    if not nodes:
        return gist
    last, own = nodes[-1], module_of(nodes[-1])
    title = f"{printable(last.op)} in {quoted(own)}" if own and len(last.name) > _LONG_NAME else last.title
    if gist:
        return f"{gist} at {title}"
    if module is not None:
        return f"the fault is in {module_title(module)}"
    return f"the culprit is {title}" if len(nodes) == 1 else f"the fault is in one of {len(nodes)} nodes, up to {title}"


def module_title(module: str) -> str:
    return f"the module {quoted(module)}" if module else "the outermost module"


def module_of(node: Node) -> str | None:
    """As `named_modules()` calls it, from what either of PyTorch's exporters writes."""
    if listed := re.findall(r"'([^']*)'", node.metadata.get("pkg.torch.onnx.name_scopes", "")):
        return str(listed[-2]) if len(listed) > 1 else None
    if not node.name.startswith("/"):
        return None
    scopes = node.name.split("/")[1:-1]  # An item of a Sequential repeats its parent: /layer1/layer1.0/conv1/Conv.
    return ".".join(each for each, inner in itertools.pairwise([*scopes, ""]) if not inner.startswith(f"{each}."))


def what_to_supply(reference: Run, nodes: Sequence[Node]) -> str:
    tensors = [node.outputs[0] for node in nodes[:-1] if node.reads and node.outputs]
    spread = dict.fromkeys(tensors[len(tensors) * quarter // 4] for quarter in (1, 2, 3) if tensors)
    if reference.steps or not spread:
        return "The two sides share too few tensors on the way to tell more. Compare smaller parts of them."
    return f"Any of {count(len(nodes), 'node')} may hold the fault. Dump more tensors, such as {names(spread)}."


def rearranged(reference: Run, pairs: Iterable[Pair]) -> Iterator[str]:
    """Sentences on the arrays of a dump that were made to fit."""
    fitted: dict[str, list[str]] = {}
    for address, layout in ((pair.address, pair.layout) for pair in pairs):
        if layout and (layout.axes or layout.before != layout.after):
            shapes = f"from {shape_text(reference.shape(address))} to {shape_text(layout.after)}"
            shapes = "from channels last" if reference.shape(address) == layout.after else shapes
            verb = "Transposed" if layout.axes else "Reshaped"
            fitted.setdefault(verb, []).append(f"{quoted(reference.label(address))} {shapes}")
    for verb, examples in fitted.items():
        yield f"{verb} {count(len(examples), 'tensor')} of the reference to fit, such as {examples[0]}."


def _shared_start(paths: Iterable[Sequence[str]]) -> list[str]:
    return [parts[0] for parts in itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))]


def _title(step: Step) -> str:
    return (
        step.node.title
        if step.node
        else f"{step.op} in {module_title(step.callers[-1].module if step.callers else '')}"
    )


def _computing_nodes(steps: Sequence[Step]) -> list[Node]:
    chosen = [step for step in steps if step.reads and not step.moves] or steps[-1:]
    return [step.node for step in chosen if step.node]


def _weights_of(run: Run, steps: Sequence[Step]) -> list[Address]:
    """Those of floats that the steps read, also through a transposition."""

    def source(address: Address) -> Sequence[Address]:
        return run.maker[address].reads[:1] if address in run.maker and run.maker[address].moves else ()

    stored = [read for step in steps for read in step.reads if read in run.stored]
    return [at for at in reachable(stored, source) if at in run.weights and rules.grain_of(run.value(at))]


def _changed_attributes(node: Node, twin: Node) -> Iterator[str]:
    """One that is left out equals its default. Graphs and tensors among the attributes are not looked into."""
    for key in dict.fromkeys([*node.attributes, *twin.attributes]):
        ours, theirs = (each.attributes.get(key, _default(each, key)) for each in (node, twin))
        if key in _ON_EVERY_AXIS:
            ours, theirs = (set(each or ()) - {_ON_EVERY_AXIS[key]} and each for each in (ours, theirs))
        is_implied = key == "value" or (key == "kernel_shape" and None in (ours, theirs))
        if not (is_implied or hasattr(ours, "nodes") or _attribute_text(ours) == _attribute_text(theirs)):
            yield key


def _default(node: Node, key: str) -> Any:
    """Where a later opset has added an attribute, 0 keeps the old way."""
    schema = schema_of(node)
    if not (schema and key in schema.onnx.attributes):
        return 0
    default = schema.onnx.attributes[key].default_value
    given = onnx.helper.get_attribute_value(default) if default.type else None
    return given.decode() if isinstance(given, bytes) else given


def _attribute_text(value: Any) -> str:
    """ONNX stores a float in 32 bits, so further digits are noise."""
    return f"{value:.7g}" if isinstance(value, float) else printable(repr(value)).strip("'")
