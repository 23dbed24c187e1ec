"""Saying how two sides differ, and in which module, once it is known where."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import onnx

from workbench.compare import tolerance as rules
from workbench.compare.alignment import Alignment
from workbench.compare.comparison import Row
from workbench.compare.difference import (
    factors,
    is_function_of,
    is_reordered,
    layouts,
    measure,
    relation,
    why_not_comparable,
)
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


class _Gap(NamedTuple):
    """The reference's `steps` that we leave out, and our tensor that they would have come after."""

    steps: Sequence[Step] = ()
    after: Address | None = None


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
        self._taken = {pair.address for pair in self._pairs.values()}
        self.is_stand_in = is_stand_in(self._subject)

    def headline(self, nodes: Sequence[Node], module: str | None, gist: str) -> str:
        """What follows "not ok". It calls a node the culprit only if no other shares the blame."""
        if not nodes:
            return gist
        last = short_title(nodes[-1])
        if gist:
            return f"{gist} at {last}"
        if self._goes_on:
            return f"the reference ends before {short_title(nodes[0])}"
        if module is not None and self._reference.trace is None and self._reference.steps:
            folded = {step.callers[-1].module for step in self._folded if step.callers} - {module}
            return f"the fault is in {module_title(module)}" + f", or in {names(folded)} folded into it" * bool(folded)
        if self._lacking_after:
            return f"a step is missing after {last}"
        if self._gap.steps and (len(self._subject.varying(self._steps)) < 2 or _computing(self._gap.steps)):
            return f"a step is missing before {last}"
        if self._steps and not self._steps[-1].writes:
            return f"the subject stops at {last}"
        if len(nodes) > 1:
            return f"the fault is in one of {len(nodes)} nodes, up to {last}"
        if self._twin and self._transposed_operands(self._steps):
            return f"the axes are in another order before {last}"
        return f"the culprit is {last}"

    @property
    def before_the_gap(self) -> list[Step]:
        """A missing step lies between two of ours, which share the blame. So does an earlier change of layout."""
        step = self._gap.after and self._subject.maker.get(self._gap.after)
        return [*filter(None, [step]), *(step for step in self._where_axes_part[0] if step.moves)]

    def module_and_source(self, nodes: Sequence[Node]) -> tuple[str | None, str | None]:
        """The innermost module that holds all the steps at fault. Without a live one, by what the exporter wrote."""
        is_theirs = not (self._reference.trace or self._goes_on)
        steps = [step for step in self._at_fault if step not in self._folded] if is_theirs else []
        if callers := [step.callers for step in steps if step.callers]:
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
        if row and address:
            is_alone = row.isolated and not row.note
            ours, theirs = self._alignment.isolated(address) if is_alone else measured.arrays[row]()
            if self._are_ties(address, ours, theirs):
                yield "Both sides pick equal values. ONNX takes the first of those, and PyTorch any."
            elif how := relation(ours, theirs, max(row.tolerance, 1e-4)):
                yield f"It equals the reference's once that is {how}."
        if not self._has_two_regions:
            return
        if not self._reference.may_have_drawn and (drawing := next((s for s in self._steps if s.draws), None)):
            yield f"{_title(drawing)} draws random numbers, and the reference draws none. Is this a model for training?"
        elif self._lacking_after:
            yield f"It equals what the reference has before {listing(map(_title, self._lacking_after), 3)}."
        elif lacking := _computing(self._gap.steps) or [step for step in self._gap.steps if step.node]:
            yield f"In the reference it comes after {listing(map(_title, lacking), 3)}, which has no counterpart."
        elif self._gap.steps:
            yield "The reference gives it an operand with the same elements in another order."
        elif row:
            yield from self._changed_nodes(row)
            yield from self._changed_weights()

    def _are_ties(self, address: Address, ours: Any, theirs: Any) -> bool:
        """Whether a TopK's indices differ only among equal values."""
        step = self._subject.maker.get(address)
        if not (step and step.node and step.op == "TopK" and address != step.writes[0]):
            return False
        values, axis = self._alignment.isolation.operand(step.reads[0]), step.node.attributes.get("axis", -1)
        if values is None or (ours.shape, "i") != (theirs.shape, theirs.dtype.kind):
            return False
        picked = partial(np.take_along_axis, values, axis=axis)
        return bool(np.isin(theirs, range(values.shape[axis])).all()) and np.array_equal(picked(ours), picked(theirs))

    @property
    def _has_two_regions(self) -> bool:
        """Whether a forward step of ours is wrong or has failed, and the reference has steps of its own."""
        row = self._row
        return self._reference.naming == "own" and (row is None or (row.phase == "forward" and row.kind != "input"))

    @cached_property
    def _goes_on(self) -> bool:
        """Whether we had a live module's output already, and add steps to it."""
        reference = self._reference
        if not (self._address and self._has_two_regions and reference.steps) or reference.trace or self.is_stand_in:
            return False
        end = self._pairs[self._address].address
        reads = {read for step in self._steps for read in step.reads if read in self._agreeing}
        return end in reference.outputs.values() and any(self._pairs[read].address == end for read in reads)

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
        agreeing = [pairs[at].address for at in self._agreeing if pairs[at].address != pair.address]
        settled = taken | cleared(self._reference, agreeing, {*taken, pair.address})
        earlier = {pairs[at].address for at in itertools.takewhile(self._address.__ne__, pairs)}
        is_added = pair.address in earlier and pair.matched_by == "structure"
        steps = region(self._reference, pair.address, settled)
        return [] if is_added and _computing([*self._subject.varying(self._steps), *steps[-1:]]) else steps

    @cached_property
    def _at_fault(self) -> Sequence[Step]:
        reference, row = self._reference, self._row
        if row and row.phase == "backward":
            rules_of = (step.node.origin for step in self._steps if step.node and step.node.domain == GRADIENT_DOMAIN)
            nodes = filter(None, (self._gauge.trace.graph.by_name.get(name or "") for name in (row.node, *rules_of)))
            pairs = filter(None, (self._pairs.get(at_top(node.outputs[0])) for node in nodes))
            return [reference.maker[pair.address] for pair in pairs if pair.address in reference.maker]
        steps = reference.varying(self._lacking_after or self._gap.steps or self._theirs)
        computing = _computing(steps)
        if self.is_stand_in:
            return computing[:1]
        if len(computing) > 1 and self._address:
            computing = self._unfused(computing, *self._alignment.isolated(self._address))
        return computing or steps or self._theirs or self._neighbours()

    @property
    def _folded(self) -> Sequence[Step]:
        """The batch normalisations at fault that we hold in the weights of the layer before them."""
        rest = self._at_fault[1:]
        return rest if all(map(_is_batch_norm, rest)) and not (self._gap.steps or self._lacking_after) else ()

    def _unfused(self, steps: list[Step], ours: Any, theirs: Any) -> list[Step]:
        """Of several steps that we take as one, those that can hold the fault."""
        reference, last = self._reference, steps[-1]
        operand = reference.value(last.reads[0]) if last.reads else None
        stale = {name for _, name, _, _ in self._differing_weights()}
        if stale and not any(map(_is_batch_norm, steps)):  # That would be folded into our weights.
            return [step for step in steps if stale & {at.name for at in _weights_of(reference, [step])}] or steps
        if _weights_of(reference, steps) and not _weights_of(reference, [last]) and is_function_of(theirs, operand):
            return [last] if is_function_of(ours, operand) else steps[:-1]  # An activation.
        if factors(theirs, operand) is None:
            return steps
        # A step that only rescales can do no other harm. And it alone has a factor for each channel.
        found = factors(ours, theirs)
        return steps[:-1] if found is None else [last] if np.ptp(found) > 1e-4 else steps

    def _neighbours(self) -> list[Step]:
        """Where we compute what the reference does not, or have stopped: its steps on both sides of the last twin."""
        reads = (read for step in reversed(self._steps) for read in step.reads if read not in self._subject.stored)
        floats = (read for read in reads if read in self._pairs and self._pairs[read].grain)
        if (last := self._address or next(floats, None)) is None:
            return []
        twin = self._pairs[last].address
        after, before = self._reference.readers.get(twin, [])[:1], self._reference.maker.get(twin)
        return [*after, *filter(None, [before])] if self._address else after

    @property
    def _is_slight(self) -> bool:
        """Whether the whole tensor is within tolerance as it is, so that a trial proves nothing by being so too."""
        return bool(self._row and self._row.isolated and self._row.isolated.relative <= self._row.tolerance)

    @property
    def _better(self) -> float:
        """The SQNR past which the error is gone."""
        return max(100, self._row.isolated.sqnr + 6 if self._row and self._row.isolated else 0)

    @cached_property
    def _lacking_after(self) -> list[Step]:
        """The reference's last steps, if our result is already there before them."""
        steps = self._reference.varying(self._theirs) if self._has_two_regions else []
        ours: Any = self._address and self._alignment.isolation.result(self._address)
        for at in range(max(len(steps) - _MOST_LACKING, 0), len(steps) - 1):
            theirs = self._reference.value(steps[at].writes[0])
            if not why_not_comparable(ours, theirs) and measure(ours, theirs).sqnr > self._better and ours.size > 1:
                return _computing(steps[at + 1 :])
        return []

    @cached_property
    def _gap(self) -> _Gap:
        gaps = itertools.chain(self._gaps_by_wiring(), self._gaps_by_trial(), self._gaps_by_layout())
        return next((gap for gap in gaps if gap.steps), _Gap()) if self._has_two_regions else _Gap()

    @cached_property
    def _twin(self) -> Step | None:
        """The reference's step for our last, if it is the very same node. Then only their operands can differ."""
        ours = self._steps[-1] if self._steps and self._has_two_regions else None
        if ours is None or ours.node is None or not ours.node.outputs:
            return None
        result = self._pairs[self._address].address if self._address else at_top(ours.node.outputs[0])
        theirs = self._reference.maker.get(result)
        if not (theirs and theirs.node and (ours.op, len(ours.reads)) == (theirs.op, len(theirs.reads))):
            return None
        return None if any(_changed_attributes(ours.node, theirs.node)) or any(self._differing_weights()) else theirs

    def _gaps_by_wiring(self) -> Iterator[_Gap]:
        """Where the twin of our last step reads what the reference has made of our operand."""
        for read, other in zip(self._steps[-1].reads, self._twin.reads, strict=True) if self._twin else ():
            steps = (
                region(self._reference, other, self._taken) if read in self._pairs and other not in self._taken else []
            )
            if any(self._pairs[read].address in step.reads for step in steps):
                yield _Gap(self._reference.varying(steps) or steps, read)

    def _gaps_by_trial(self) -> Iterator[_Gap]:
        """Where our steps agree if they start from a later tensor of the reference."""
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
                if self._gauge.within(error, pair.grain) and (not self._is_slight or error.sqnr > self._better):
                    yield _Gap([step for step in region(reference, other) if step in self._theirs], operand)

    def _gaps_by_layout(self) -> Iterator[_Gap]:
        """Where the reference transposes and we do not."""
        ours, theirs = self._where_axes_part
        reads = (read for step in ours for read in step.reads)
        yield _Gap([*itertools.takewhile(lambda step: step.moves, theirs)], next(reads, None))

    @cached_property
    def _where_axes_part(self) -> tuple[list[Step], list[Step]]:
        """Our steps and theirs, if only the order is wrong. Later ones that mind no layout kept that from showing."""
        subject, reference, pairs = self._subject, self._reference, self._pairs
        last = [self._address] if self._address and self._has_two_regions else []
        chain = reachable(last, lambda at: self._transposed_operands(region(subject, at, pairs)))
        if len(chain) < 2 or not is_reordered(*self._alignment.isolated(chain[0])):
            return [], []
        theirs = region(reference, pairs[chain[-1]].address, self._taken)
        return subject.varying(region(subject, chain[-1], pairs)), reference.varying(theirs)

    def _transposed_operands(self, steps: Sequence[Step]) -> list[Address]:
        reads = (read for step in steps for read in step.reads if read not in self._subject.stored)
        return [read for read in reads if read in self._pairs and self._pairs[read].is_transposed]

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


def short_title(node: Node) -> str:
    module = module_of(node)
    return f"{printable(node.op)} in {quoted(module)}" if module and len(node.name) > _LONG_NAME else node.title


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


def _is_batch_norm(step: Step) -> bool:
    return "batch_norm" in step.op


def _computing(steps: Iterable[Step]) -> list[Step]:
    return [step for step in steps if not step.moves]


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
