"""Giving every tensor of an aligned run its row, or its reason for having none."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from workbench.autodiff.operators import SEED
from workbench.compare import tolerance as rules
from workbench.compare.alignment import Alignment
from workbench.compare.comparison import Row, RowKind, RowStatus, Skipped
from workbench.compare.difference import as_tensor, beyond, measure, why_not_comparable
from workbench.compare.isolation import Isolation, facts
from workbench.compare.tolerance import Gauge, Pair
from workbench.graph.dtypes import Array, DType, float_limits, is_float
from workbench.graph.iterations import Address
from workbench.graph.node import GRADIENT_DOMAIN, Node
from workbench.runners.runner import Step, at_top

ROUNDING = "its operands' rounding accounts for the error"
ATTEMPTS = 4
_NARROW_ATTEMPTS = 12  # Few digits put many elements near the tolerance, so rarer roundings must be drawn too.
_HOPELESS = 1000  # An error this many times the noise will not be covered by another attempt.
_MOST_TIES = 0.02


@dataclass(frozen=True, eq=False)
class Measurement:
    """addresses, arrays: of each row. drawn: the tensors that follow from other random numbers than the reference's.

    left_open: those that follow from another choice where ONNX allows several.
    """

    rows: tuple[Row, ...]
    skipped: tuple[Skipped, ...]
    addresses: Mapping[Row, Address]
    arrays: Mapping[Row, Callable[[], tuple[Array, Array]]]
    drawn: frozenset[Address]
    left_open: frozenset[Address]

    @cached_property
    def first(self) -> Row | None:
        return next((row for row in self.rows if row.status == "differs"), None)

    @cached_property
    def by_address(self) -> Mapping[Address, Row]:
        return {address: row for row, address in self.addresses.items()}

    def with_row(self, old: Row, new: Row) -> "Measurement":
        arrays = {new if row is old else row: each for row, each in self.arrays.items()}
        addresses = {new if row is old else row: each for row, each in self.addresses.items()}
        return replace(self, rows=tuple(arrays), addresses=addresses, arrays=arrays)


def measure_all(alignment: Alignment, iteration: int = 0, loss: str | None = None) -> Measurement:
    return _Measuring(alignment, iteration, loss).result()


def is_rounding(
    isolation: Isolation, address: Address, expected: Array, grain: DType | None, passes: Callable[[Array], bool]
) -> bool:
    """Whether a result `passes` but for what rounding makes of its operands, as when large terms cancel."""
    actual, step = isolation.result(address), isolation.subject.maker[address]
    if getattr(actual, "shape", None) != expected.shape:
        return False
    if grain is None:  # A value half way between two steps may go to either.
        steps = np.abs(actual.astype(np.float64) - expected) if rules.quantises(step.op) else np.array(np.inf)
        return bool(steps.max() <= 1 and steps.mean() <= _MOST_TIES)
    if rules.is_quantised(grain):
        return False
    slack = np.zeros(actual.shape)
    floor = (
        4 * rules.epsilon(np.dtype(np.float32) if rules.is_narrow(grain) else grain) * facts(step).rounds_against_one
    )
    if not step.reads:  # A converter moves a tiny constant to zero, or to the nearest number above.
        floor = 2 * float(float_limits(grain).smallest_subnormal)
    elif step.op in ("DFT", "STFT"):  # Its sines are rounded too, which spreads over all frequencies.
        floor = 16 * rules.epsilon(grain) * float(np.abs(actual).max(initial=0, where=np.isfinite(actual)))
    for attempt in range(_NARROW_ATTEMPTS if rules.is_narrow(grain) else ATTEMPTS):
        if (noise := isolation.noise(address, grain, attempt)) is None:
            return False
        left = beyond(actual, expected, slack := np.maximum(slack, noise + floor))
        if passes(left):
            return True
        if actual.size > _HOPELESS and measure(left, expected).max_absolute > _HOPELESS * slack.max():
            break
    return False


def arrays_of(gauge: Gauge, address: Address, pair: Pair) -> tuple[Any, Any]:
    """Each side's own value. For an output, the reference's is the one that a user would get."""
    ours, theirs = gauge.comparable(address, gauge.subject.value(address), pair)
    for label, delivered in gauge.reference.delivered.items():
        if gauge.subject.outputs.get(label) == address:
            return ours, as_tensor(delivered)
    return ours, theirs


class _Measuring:
    def __init__(self, alignment: Alignment, iteration: int, loss: str | None) -> None:
        self._gauge, self._pairs, self._isolation = alignment.gauge, alignment.pairs, alignment.isolation
        self._subject, self._reference = self._gauge.subject, self._gauge.reference
        self._plan, self._iteration, self._loss = self._gauge.trace.plan, iteration, loss
        self._outputs = set(self._subject.outputs.values())
        self._addresses: dict[Row, Address] = {}
        self._skipped: list[Skipped] = []
        self._drawn, self._left_open = set[Address](), set[Address]()
        self._unsettled = set[Address]()  # They may follow from either, and the reference does not give them.
        self._differs = False

    def result(self) -> Measurement:
        for address in self._subject.inputs.values():
            self._add_input(address)
        for step in self._subject.steps:
            for address in step.writes:
                for spreading in (self._drawn, self._left_open):
                    if spreading and not spreading.isdisjoint(step.reads):
                        spreading.add(address)
                self._add(step, address)
        rows = self._addresses
        arrays = {row: partial(arrays_of, self._gauge, at, self._pairs[at]) for row, at in rows.items()}
        skipped = (*self._skipped, *self._never_computed(), *self._unused())
        return Measurement(tuple(rows), skipped, rows, arrays, frozenset(self._drawn), frozenset(self._left_open))

    def _add_input(self, address: Address) -> None:
        pair = self._pairs.get(address)
        if pair is None or why_not_comparable(*(arrays := arrays_of(self._gauge, address, pair))):
            return
        if (row := self._row(None, address, pair, arrays, False)).status == "differs":
            self._addresses[replace(row, note="the two sides were not given the same inputs")] = address

    def _add(self, step: Step, address: Address) -> None:
        reference, pair, name = self._reference, self._pairs.get(address), step.node.name if step.node else ""
        is_unsettled = (step.draws and reference.may_have_drawn) or not self._unsettled.isdisjoint(step.reads)
        if pair is None:
            reason = reference.reasons.get(name, reference.absent)
        elif not (reason := why_not_comparable(*(arrays := arrays_of(self._gauge, address, pair)))):
            row = self._row(step, address, pair, arrays, is_unsettled)
            reason = "" if step.scope else reference.unchecked.get(name, "")
            if row.status == "differs" and is_unsettled:
                reason = "it depends on random numbers"
                self._drawn.add(address)
            if not reason:
                self._addresses[row] = address
                self._differs |= row.status == "differs"
                reason = row.note if row.status == "overwritten" else ""
        if is_unsettled and address not in self._isolation.pinned:
            self._unsettled.add(address)
        if reason and not step.scope and not address.scope and self._is_listed(address):
            self._skipped.append(Skipped(**self._place(step.node, address), reason=reason))

    def _row(
        self, step: Step | None, address: Address, pair: Pair, arrays: tuple[Array, Array], is_unsettled: bool
    ) -> Row:
        gauge, grain, is_output = self._gauge, pair.grain, address in self._outputs
        error = partial(gauge.error, grain=grain, is_output=is_output)
        is_own = not (self._isolation.has_changed(address) or is_output)
        alone, expected = arrays if is_own else gauge.comparable(address, self._isolation.result(address), pair)
        isolated = None if why_not_comparable(alone, expected) else pair.error or error(alone, expected)
        accumulated = isolated if isolated and is_own else error(*arrays)
        status: RowStatus = "agrees" if gauge.within(accumulated, grain) else "inherited"
        note = ""

        def passes(array: Array) -> bool:
            return gauge.within(error(array, expected), grain)

        if isolated is None:
            note = "it cannot be run on the reference's operands"
            status = "differs" if status == "inherited" and not (self._differs or self._drawn) else status
        elif pair.overwritten_by and (later := pair.overwritten_by.node):
            later = self._plan.graph.by_name.get(later.origin or "", later)
            status, note = "differs" if is_output else "overwritten", f"it was overwritten in place by {later.title}"
        elif gauge.within(isolated, grain):
            if rules.is_quantised(grain) and isolated.sqnr < 40:
                note = rules.bias(alone, expected, gauge.allowed(grain))
                status = "differs" if note else status
        elif step and _is_left_open(self._isolation, step, address, alone, expected):
            status, note = "agrees", "ONNX leaves open the values in which it differs"
            self._left_open.add(address)
        elif step and not is_unsettled and is_rounding(self._isolation, address, expected, grain, passes):
            status, note = status if self._isolation.has_changed(address) else "agrees", ROUNDING
        elif pair.is_sure or status != "agrees":
            status = "differs"
        may_be_padded = is_output and not note and gauge.padding is not None
        if may_be_padded and accumulated != measure(*arrays, narrowed=rules.is_narrow(grain)):
            note = "padded positions are left out"
        return Row(
            **self._place(step.node if step else None, address),
            status=status,
            accumulated=accumulated,
            isolated=isolated,
            tolerance=gauge.allowed(grain),
            counterpart=self._reference.label(pair.address),
            matched_by=pair.matched_by,
            note=note,
        )

    def _place(self, node: Node | None, address: Address) -> dict[str, Any]:
        plan, (scope, tensor, turn) = self._plan, address
        kind: RowKind = "input" if node is None else "loss" if tensor == self._loss else "output"
        if node and plan.backward and not scope and tensor in plan.backward.primals:
            tensor, turn = plan.backward.primals[tensor]
            kind = "weight gradient" if tensor in plan.graph.weights else "input gradient"
            if node.op == "Sum" and node.domain != GRADIENT_DOMAIN:  # The readers made its parts.
                parts = [plan.full_graph.writer[name] for name in node.inputs]
                node = next((part for part in parts if not part.is_own(SEED)), node)
        name = node and (node.origin if "gradient" in kind else node.name)
        place = Address(_as_traced(scope), tensor, turn)
        return {"node": name, "address": place, "kind": kind, "iteration": self._iteration}

    def _is_listed(self, address: Address) -> bool:
        """The parts of a gradient are ours alone, so no reference is expected to have them."""
        backward = self._plan.backward
        primal = backward and backward.primals.get(address.name)
        return not (backward and primal) or backward.gradients[primal] == address.name

    def _never_computed(self) -> Iterator[Skipped]:
        for name, node in self._plan.full_graph.writer.items():
            if at_top(name) not in self._subject.tensors and self._is_listed(at_top(name)):
                yield Skipped(**self._place(node, at_top(name)), reason="the subject never computed it")

    def _unused(self) -> Iterator[Skipped]:
        reference, graph = self._reference, self._plan.full_graph
        taken = {pair.address for pair in self._pairs.values()}
        unused = partial(Skipped, node=None, iteration=self._iteration)
        for label, address in reference.outputs.items():
            if label not in self._subject.outputs and address not in taken:
                yield unused(address=at_top(label), reason="only the reference has it")
        for address in reference.tensors if reference.naming == "dump" else ():
            if address.name in graph.weights:
                yield unused(address=address, reason="it is a weight, which is checked through the nodes that read it")
            elif address not in taken and address.name not in graph.writer and address.name not in graph.sources:
                yield unused(address=address, reason="the graph has no tensor of that name")


def _as_traced(scope: Address | None) -> Address | None:
    """To a trace, either branch of an If is its run 0."""
    return scope and Address(_as_traced(scope.scope), scope.name, max(scope.iteration, 0))


@np.errstate(all="ignore")
def _is_left_open(isolation: Isolation, step: Step, address: Address, ours: Array, theirs: Array) -> bool:
    """Whether the two differ only where ONNX does not say what the result is."""
    node, subject = step.node, isolation.subject
    is_read = address in subject.readers or address in subject.outputs.values()
    if node is None or ours.shape != theirs.shape or ours.dtype.kind == "O":
        return False
    if node.op in ("Dropout", "BatchNormalization") and step.writes[0] != address and not is_read:  # For training.
        return True
    operands = [*map(isolation.operand, step.reads)]
    is_open: Any = False
    if node.op == "TopK" and not node.attributes.get("sorted", 1):
        axis = node.attributes.get("axis", -1)
        ours, theirs, is_open = np.sort(ours, axis), np.sort(theirs, axis), False
    elif node.op in ("Cast", "CastLike") and ours.dtype.kind in "iu" and is_float(operands[0].dtype):
        bounds, given = np.iinfo(ours.dtype), operands[0].astype(np.float64)
        is_open = ~((bounds.min - 1 < given) & (given < bounds.max + 1))
    elif node.op.startswith("MaxPool") and node.origin and min(ours.itemsize, theirs.itemsize) < 4:
        # Rounding makes ties, and either element may get the gradient. Each channel still gets the same in all.
        spatial = tuple(range(2, ours.ndim))
        ours, theirs = (each.astype(float).sum(spatial).astype(ours.dtype) for each in (ours, theirs))
    elif node.op in ("Div", "Mod") and ours.dtype.kind in "iu":
        is_open = operands[1] == 0
    elif node.op.startswith("Scatter") and node.attributes.get("reduction", "none") == "none" and step.rerun:
        # Which of several updates of one element stays is open: it is any for which their order matters.
        axes = tuple(range(operands[1].ndim - 1)) if node.op == "ScatterND" else node.attributes.get("axis", 0)
        backwards = step.rerun([operands[0], *(np.flip(each, axes) for each in operands[1:])])
        is_open = backwards is not None and backwards[0] != ours
    else:
        return False
    return measure(np.where(is_open, theirs, ours), theirs).relative <= rules.relative_tolerance(rules.grain_of(ours))
