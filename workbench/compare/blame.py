"""From the rows of a run to a Comparison: which of the three verdicts it is, and which nodes hold the fault."""

import itertools
import math
import re
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from workbench.compare import causes, quantisation
from workbench.compare.alignment import Alignment
from workbench.compare.comparison import Comparison, Row, Status
from workbench.compare.difference import why_not_comparable
from workbench.compare.end_to_end import Charge, EndToEnd
from workbench.compare.isolation import cleared, facts, region
from workbench.compare.measuring import Measurement
from workbench.compare.tolerance import Gauge, coarsest, grain_of, is_quantised
from workbench.graph.iterations import Address
from workbench.graph.node import GRADIENT_DOMAIN, Node
from workbench.graph.order import reachable
from workbench.ops.core import registry
from workbench.runners.own_engine import why_unfinished
from workbench.runners.runner import Step, at_top
from workbench.text import listing, names, quoted, suggestion

_WIDE = 24  # Nodes. A larger region narrows nothing down, unless it is a small part of the graph.
_BY_PRODUCTS = "hidden_state|attentions|past_key_values|cache|pooler_output"  # Exports of transformers leave these out.


def conclude(
    alignment: Alignment,
    measured: Measurement,
    *,
    needs_outputs: bool = True,
    may_drift: bool = False,
    is_probe: bool = False,
) -> Comparison:
    """A golden file need not hold the outputs, and after a step of training they `may_drift` apart.

    A run `is_probe` if its inputs were made up to look for a fault in outputs that agree on others. What the model
    makes of rounding on those is no fault, however large.
    """
    trace, reference = alignment.gauge.trace, alignment.gauge.reference
    ends = EndToEnd(alignment, measured, is_probe)
    stop, first = why_unfinished(trace), measured.first
    if first:
        charge = ends.hidden_overflow(measured.addresses.get(first))
    elif reference.failure and not stop:
        charge = Charge(steps=ends.where_the_plain_run_fails())
    else:
        charge = None if may_drift else ends.charge()
    charge = charge or Charge()
    measured = charge.applied_to(measured)
    faults = [*filter(None, [stop and f"The subject {stop}", reference.failure, charge.problem])]
    faults += _wrong_uncomputed_outputs(alignment.gauge) if needs_outputs and not stop else ()
    doubts = reference.doubts or ([*_doubts(alignment, measured)] if needs_outputs and not faults else [])
    is_unfed = any(name not in trace.inputs and name in trace.graph.readers for name in trace.graph.inputs)
    differs = measured.first or (faults and not (stop and (doubts or trace.paused or is_unfed)))
    status: Status = "differs" if differs else "inconclusive" if doubts or faults else "agrees"
    comparison = Comparison(
        trace=trace,
        reference=reference.title,
        status=status,
        rows=measured.rows,
        skipped=measured.skipped,
        problems=(*faults, *(reference.doubts if differs else doubts)),
        notes=(*ends.notes, *reference.notes, *_remarks(alignment, measured)),
        files=(*trace.files, *(reference.trace.files if reference.trace else ())),
        _arrays=measured.arrays,
    )
    if not (measured.first or faults):
        return comparison
    if quantisation.has_lost_precision(alignment.gauge) and not (stop or reference.failure):
        comparison = replace(comparison, notes=(*comparison.notes, quantisation.POINTER))
        differing = [(at, row) for row, at in measured.addresses.items() if row.status == "differs"]
        noisy = {row for at, row in differing if _is_noise(alignment, measured, at, row, charge)}
        if len(noisy) == len(differing) and (noisy or is_quantised(alignment.gauge.coarsest)):
            return replace(comparison, _blame="the errors look like quantisation's, so no node is the culprit")
        for row in noisy:  # So that the real fault comes first.
            measured = measured.with_row(row, replace(row, status="inherited", note="quantisation accounts for it"))
        comparison = replace(comparison, rows=measured.rows, _arrays=measured.arrays)
    return _Locating(alignment, measured).added_to(comparison, charge)


def _is_noise(alignment: Alignment, measured: Measurement, address: Address, row: Row, charge: Charge) -> bool:
    """An error that a later node only magnifies is noise too. One that an attribute or a factor explains is not."""
    if charge.address == address:
        return bool(charge.gist) and is_quantised(alignment.gauge.coarsest)
    if not quantisation.is_noise(alignment, address, row):
        return False
    steps = region(alignment.gauge.subject, address, alignment.pairs)
    return not causes.Evidence(alignment, steps, address, [], row).shows_a_change


class _Locating:
    """The region of the first row that differs, or else of the node at which the subject stopped."""

    def __init__(self, alignment: Alignment, measured: Measurement) -> None:
        self._alignment, self._measured, self._pairs = alignment, measured, alignment.pairs
        self._subject, self._reference = alignment.gauge.subject, alignment.gauge.reference
        self._graph = alignment.gauge.trace.graph
        self._address = measured.addresses.get(measured.first) if measured.first else None
        # A gradient that agrees says little of the forward tensors that its rule reads.
        is_forward = measured.first is not None and measured.first.phase == "forward"
        rows = [(row, at) for row, at in measured.addresses.items() if row.phase == "forward" or not is_forward]
        idle = _idle(alignment)
        self._pinned = alignment.isolation.pinned - idle
        agreeing = (at for row, at in rows if row.isolated and row.status in ("agrees", "inherited"))
        self._agreeing = [at for at in agreeing if at not in idle]
        self._cleared = cleared(self._subject, self._agreeing, self._pairs)
        theirs = self._reference.maker.get(self._pairs[self._address].address) if self._address else None
        self._their_operands = theirs.reads if theirs else ()
        self._their_shapes = set(map(self._reference.shape, self._reference.tensors))

    def added_to(self, comparison: Comparison, charge: Charge) -> Comparison:
        first, steps = self._measured.first, charge.steps or self._region()
        evidence = causes.Evidence(self._alignment, steps, self._address, self._agreeing, first)
        nodes = [*dict.fromkeys(filter(None, map(self._answering, steps)))]
        if first and not (charge.steps or first.inside) and (own := self._graph.by_name.get(first.node or "")):
            nodes = [*(node for node in nodes if node is not own), own]
        module, source = evidence.module_and_source(nodes)
        sentences, listed = [*evidence.sentences(self._measured)], [*dict.fromkeys(node.name for node in nodes)]
        nodes = [*dict.fromkeys([*filter(None, map(self._answering, evidence.before_the_gap)), *nodes])]
        if not charge.gist and self._is_unlocated(steps):
            sentences.append(causes.what_to_supply(self._reference, nodes))
            culprit, blame = None, "but the fault could not be located"
            module, source = (module, source) if evidence.is_stand_in else (None, None)
            blame = blame if module is None else f"the fault is in {causes.module_title(module)}"
        else:
            culprit = nodes[-1].name if nodes else None
            gist = "the inputs differ" if first and first.kind == "input" else charge.gist
            blame = evidence.headline(nodes, module, gist)
        outermost = [*dict.fromkeys(filter(None, map(self._outermost, steps)))]
        operands = {read for step in steps for read in step.reads if read in self._subject.tensors and not read.scope}
        values = {read.name: self._alignment.isolation.operand(read) for read in operands}
        return replace(
            comparison,
            culprit=culprit,
            suspects=tuple(dict.fromkeys(node.name for node in nodes if node.name != culprit)),
            module=module,
            source=source,
            _blame=blame,
            _causes=tuple(sentences),
            _outermost=tuple(outermost if first and first.inside else listed),
            _operands={name: value for name, value in values.items() if value is not None},
        )

    def _region(self) -> list[Step]:
        subject, pinned = self._subject, self._pinned
        last = subject.maker.get(self._address) if self._address else None if self._measured.first else self._failed()

        def parents(step: Step, cleared: Container[Address]) -> list[Step]:
            is_reordered = step.moves or facts(step).elementwise
            if step is not last and not pinned.isdisjoint(step.writes[:1]) and not is_reordered:
                return []
            reads = step.reads[:1] if self._has_a_known_shape(step) else step.reads
            return [subject.maker[read] for read in reads if read in subject.maker and self._is_suspect(read, cleared)]

        steps = reachable([last] if last else [], partial(parents, cleared=self._cleared))
        if last and self._address and self._needs_compared_operands(last, steps):
            inexact = {at for at in self._cleared if at not in subject.stored and self._is_float(at)}
            steps = reachable([last], partial(parents, cleared=self._cleared - inexact))
        return sorted(steps, key=lambda step: subject.order.get(step, math.inf))

    def _needs_compared_operands(self, last: Step, steps: Iterable[Step]) -> bool:
        """A float that a later tensor clears may yet be a little off. That flips a decision, and convicts no node."""
        is_alone = len(self._subject.varying(steps)) == 1
        return is_alone or facts(last).stepwise or not any(map(self._is_float, last.writes))

    def _is_float(self, address: Address) -> bool:
        return address in self._subject.tensors and grain_of(self._subject.value(address)) is not None

    def _is_suspect(self, address: Address, cleared: Container[Address]) -> bool:
        subject, pair = self._subject, self._pairs.get(address)
        may_reorder = subject.maker[address].moves and self._reference.naming == "own"
        if pair is None and address in subject.stored:
            theirs = (self._reference.value(at) for at in self._their_operands if at in self._reference.tensors)
            return address not in cleared and not any(np.array_equal(subject.value(address), t) for t in theirs)
        if pair is None or address not in self._pinned:
            return address not in cleared or may_reorder
        # A twin shows that the elements are right, and not that they are in the order that the next step needs.
        is_doubtful = pair.address not in self._their_operands or self._has_only_handed_on(address)
        return pair.matched_by == "values" and is_doubtful and (may_reorder or pair.is_transposed)

    def _has_only_handed_on(self, address: Address) -> bool:
        """Whether it shares its operand's twin, before a wrong rearrangement. It may be the one that should reorder."""
        maker, pairs = self._subject.maker, self._pairs
        twins = [pairs[read].address for read in maker[address].reads[:1] if read in pairs]
        return twins == [pairs[address].address] and bool(self._address and maker[self._address].moves)

    def _has_a_known_shape(self, step: Step) -> bool:
        """Whether it reshapes to a shape that the reference has too, which clears the nodes that compute that shape."""
        if not (step.moves and step.reads and step.writes and self._reference.steps):
            return False
        before, after = self._subject.shape(step.reads[0]) or (), self._subject.shape(step.writes[0]) or ()
        return math.prod(before) == math.prod(after) and after in self._their_shapes

    def _failed(self) -> Step | None:
        """The node at which the subject stopped, as a step that gave nothing."""
        errors = (each for each in self._alignment.gauge.trace.findings if each.severity == "error")
        node = self._graph.by_name.get(next((each.node for each in errors if each.kind != "nonfinite"), "") or "")
        if node is None:
            return None
        reads = tuple(map(at_top, filter(None, node.reads)))
        return Step(node.op, reads, (), bool(registry.find(node).moves), node=node)

    def _answering(self, step: Step) -> Node | None:
        """Sums and seeds are ours. A fault in a gradient is that of the forward node whose rule made it."""
        node = step.node
        if node is None or step.scope or self._graph.by_name.get(node.name) is node:
            return node
        return self._graph.by_name.get(node.origin or "") if node.domain == GRADIENT_DOMAIN else None

    def _outermost(self, step: Step) -> str | None:
        scope, node = step.scope, self._answering(step)
        while scope and scope.scope:
            scope = scope.scope
        return scope.name if scope else node.name if node else None

    def _is_unlocated(self, steps: Sequence[Step]) -> bool:
        subject = self._subject
        if self._address is None or self._address not in subject.outputs.values():
            return False
        size, whole = (len(subject.varying(each)) for each in (steps, region(subject, self._address)))
        least = _WIDE // 2 if self._reference.steps and self._reference.naming == "own" else 1  # Their steps tell more.
        return size == whole > least or size > max(_WIDE, whole / 2) or causes.is_stand_in(subject)


def _idle(alignment: Alignment) -> set[Address]:
    """The tensors that have a twin only because another operand changed nothing, as a factor of 1 or a mask of zeros.

    The twin is that of what they came from, so it does not show that the other operand is right.
    """
    subject, reference, pairs = alignment.gauge.subject, alignment.gauge.reference, alignment.pairs

    @cache
    def original(address: Address) -> Address:
        """Of the reference's tensor, before it was rearranged or cut. A concatenation makes a new one."""
        while (step := reference.maker.get(address)) and step.moves and step.reads and facts(step).moves != "all":
            address = step.reads[0]
        return address

    idle = set[Address]()
    # For each tensor: the originals of the nearest twins before it, and whether it has met another tensor since.
    behind: dict[Address, dict[Address, bool]] = {}
    for step in subject.varying(subject.steps):
        varying = [read for read in dict.fromkeys(step.reads) if read not in subject.stored]
        meets = not step.moves and (len(varying) > 1 or (facts(step).broadcasts and len({*step.reads}) > 1))
        before = dict[Address, bool]()
        for twin, has_met in (item for read in varying for item in behind.get(read, {}).items()):
            before[twin] = before.get(twin, False) or has_met or meets
        for address in step.writes:
            pair = pairs.get(address)
            if pair and pair.matched_by == "values" and before.get(original(pair.address)):
                idle.add(address)
            is_twin = pair and pair.grain and address not in idle
            behind[address] = {original(pair.address): False} if pair and is_twin else dict([*before.items()][-8:])
    return idle


def _wrong_uncomputed_outputs(gauge: Gauge) -> Iterator[str]:
    """An output that is a weight or an input has no node, and so no row. Constant folding leaves such outputs."""
    for label, address in gauge.subject.outputs.items():
        ours, theirs = gauge.subject.output(label), gauge.reference.output(label)
        if address not in gauge.subject.maker and not why_not_comparable(ours, theirs):
            theirs = theirs.reshape(ours.shape) if theirs.shape == (ours.size,) else theirs
            grain = coarsest([grain_of(ours), gauge.theirs.coarsest]) if grain_of(ours) else None
            if gauge.flaw(address, ours, theirs, grain):
                what = "a stored value" if address in gauge.subject.weights else "an input"
                yield f"The output {quoted(label)} only hands on {what}, and the reference gives another."


def _doubts(alignment: Alignment, measured: Measurement) -> Iterator[str]:
    """What keeps agreement from being certain, each with what to supply."""
    subject, reference, rows = alignment.gauge.subject, alignment.gauge.reference, measured.by_address
    if all(row.status == "overwritten" for row in measured.rows):
        yield "Nothing was compared, so nothing is known."
    if drawn := [label for label, address in subject.outputs.items() if address in measured.drawn]:
        yield (
            f"No node differs, but {names(drawn)} comes of other random numbers on each side. "
            "Compare the model in inference mode, or feed it the numbers."
        )
    computed = {label: at for label, at in subject.outputs.items() if at in subject.maker and label not in drawn}
    missed = {label: address.name for label, address in computed.items() if address not in rows}
    if missed and (spare := [label for label in reference.outputs if label not in subject.outputs]):
        yield f"The outputs {names(missed)} and the reference's {names(spare)} could not be matched. Name them alike."
    elif missed:
        reasons = sorted({each.reason for each in measured.skipped if each.tensor in missed.values()})
        advice = "Add it under that name" if reference.naming == "dump" else "Give a reference that computes it itself"
        yield f"The output {names(missed)} was not compared, as {listing(reasons)}. {advice}."
    elif lacking := _lacking(alignment):
        yield (
            f"The reference also gives {names(lacking)}, which the subject lacks. "
            "If that is meant, give a reference that returns only the subject's outputs."
        )
    uncomputed = (label for label, at in subject.outputs.items() if at in subject.weights)
    if absent := [label for label in uncomputed if reference.output(label) is None]:
        yield f"The output {names(absent)} was not compared. Give a reference that has it."
    outputs = [subject.value(address) for address in computed.values() if address in rows]
    if reference.naming != "same" and outputs and not any(getattr(each, "size", 1) for each in outputs):
        yield "Every output is empty, which would hide any difference. Give inputs on which the model finds something."
    if reference.naming != "same" and any(grain_of(each) and each.size and np.isnan(each).all() for each in outputs):
        yield "An output is all NaN on both sides, which would hide any difference. Give inputs on which it is finite."


def _lacking(alignment: Alignment) -> list[str]:
    """What a module or a function returns, and is neither an output of ours, nor an inner tensor, nor a by-product."""
    reference, taken = alignment.gauge.reference, {pair.address for pair in alignment.pairs.values()}
    unmatched = (label for label in reference.further if label in reference.outputs or at_top(label) not in taken)
    return [label for label in unmatched if not re.search(_BY_PRODUCTS, label)]


def _remarks(alignment: Alignment, measured: Measurement) -> Iterator[str]:
    """What helps to read the result."""
    subject, reference, trace = alignment.gauge.subject, alignment.gauge.reference, alignment.gauge.trace
    first: Row | None = measured.first
    outputs = {measured.by_address[at].status for at in subject.outputs.values() if at in measured.by_address}
    if first and first.kind == "output" and not first.note and outputs == {"agrees"}:
        yield "The outputs agree all the same: the error is absorbed, or the two sides mean different tensors."
    if first and first.phase == "update" and first.tensor in trace.graph.parameters:
        yield "Nothing before the update differs, so check the optimiser and its settings."
    unknown = (each.tensor for each in measured.skipped if each.reason.startswith("the graph has no"))
    for name in itertools.islice(unknown, 3):
        if hint := suggestion(name, trace.graph.writer):
            yield f"The graph has no tensor {quoted(name)}.{hint}"
    producers = {getattr(each.graph.header, "producer_name", "") for each in (trace, reference.trace or trace)}
    if not first and producers == {"pytorch"} and reference.trace and reference.naming == "own":
        yield "Both are PyTorch's exports, and would share a fault of its exporter. The module itself would show that."
    if trace.edited:
        yield f"In the subject, {names(trace.edited)} was set by hand."
    if reference.naming == "dump":
        yield from causes.rearranged(reference, alignment.pairs.values())
    told = {*subject.outputs, *(() if first else _lacking(alignment))}
    if spare := [label for label in reference.outputs if label not in told]:
        yield f"The reference also gives {names(spare)}, which the subject does not compute."
