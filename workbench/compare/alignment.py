"""Which tensor of the reference stands for each of the subject's. Values are the evidence, and names are hints.

The subject is walked in order, and each tensor that gets a counterpart is pinned to it. Past a fault nothing has a
twin. So the reference's tensors are tried in place of ours until one makes the next steps agree, and the walk restarts.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from workbench.compare import tolerance as rules
from workbench.compare.difference import Difference, Layout, layouts, measure, why_not_comparable
from workbench.compare.isolation import Isolation, cleared, facts, narrowed, region
from workbench.compare.parts import way_from_a_concat
from workbench.compare.tolerance import Gauge, Match, Pair
from workbench.compare.twins import Twins
from workbench.graph.dtypes import Array, DType
from workbench.graph.iterations import Address
from workbench.graph.node import EMPTY, GRADIENT_DOMAIN
from workbench.graph.order import reachable
from workbench.runners.dumps import same_elements
from workbench.runners.runner import Run, Step

_RELATED = 10.0  # In dB. Quantised tensors this alike are counterparts, though they may be out of tolerance.
_ROUNDING_ONLY = 105.0  # In dB. A fault that has faded to within tolerance is still far above float32's rounding.
_MOST_RESTARTS = 6
_SMALL_REGION = 6
_MOST_TRIED = 24  # Of our tensors in a restart, and of the steps after each.
_MOST_OFFERED = 10  # Of the reference's, for each of ours.


@dataclass(frozen=True, eq=False)
class Alignment:
    """pairs: by the subject's addresses. isolation: the subject's steps on the counterparts of their operands."""

    gauge: Gauge
    pairs: Mapping[Address, Pair]
    isolation: Isolation

    def isolated(self, address: Address) -> tuple[Any, Any]:
        """A tensor as it comes of the reference's operands, and its counterpart."""
        return self.gauge.comparable(address, self.isolation.result(address), self.pairs[address])


def align(gauge: Gauge, weights: Mapping[Address, Array] = EMPTY) -> Alignment:
    """`weights` are the reference's, if it has trained them."""
    twins, found = Twins(gauge), dict[Address, Pair]()
    walk, looked_into = _Walk(gauge, twins, weights, found), set[Address | None]()
    if walk.has_our_quantised_weights:
        gauge = gauge.against(replace(gauge.reference, weights=gauge.subject.weights))
        walk = _Walk(gauge, twins, weights, found)
    is_coarse = rules.is_narrow(gauge.coarsest) and gauge.reference.naming != "same"
    while (walk.is_troubled or is_coarse) and len(looked_into) < _MOST_RESTARTS:
        if not (ends := [end for end in walk.wide_differences() if end not in looked_into][:1]):
            break
        if restart := _Restart(walk, ends[0]).found():
            found[restart[0]] = restart[1]
            walk = _Walk(gauge, twins, weights, found)
        looked_into.add(restart[0] if restart else ends[0])
    return Alignment(gauge, walk.pairs, walk.isolation)


class _Walk:
    """One pass over the subject. `given` are the pairs that restarts have found."""

    def __init__(self, gauge: Gauge, twins: Twins, weights: Mapping[Address, Array], given: Mapping[Address, Pair]):
        self.gauge, self.twins, self.subject, self.reference = gauge, twins, gauge.subject, gauge.reference
        self.isolation, self.pairs = Isolation(gauge), dict[Address, Pair]()
        self._given, self._anchors = given, dict[Address, tuple[Address, ...]]()
        ours, theirs = self.subject, self.reference
        # What is the same on both sides brings no grain with it.
        shared = ours.weights & theirs.weights
        self._exact, self.taken = {*shared, *ours.inputs.values()}, {*shared, *theirs.inputs.values()}
        self._outputs = {ours.outputs[label]: at for label, at in theirs.outputs.items() if label in ours.outputs}
        self._primals = {gradient: primal for primal, gradient in ours.gradients.items()}
        for address, array in weights.items():
            self.isolation.pin(address, array)
        for name, address in ours.inputs.items():
            if theirs.inputs.get(name) in theirs.tensors:
                self._take(address, self._named(address, theirs.inputs[name]))
        for step in ours.steps:
            self.isolation.run(step)
            anchors = dict.fromkeys(anchor for read in step.reads for anchor in self._anchors.get(read, ()))
            for address in step.writes:
                self._anchors[address] = tuple(anchors)[-8:]
                self._take(address, self._counterpart(step, address))

    @cached_property
    def is_troubled(self) -> bool:
        """Whether an output is not within tolerance. If all are, a namesake with other values is a coincidence."""
        ends = ((address, self._outputs.get(address)) for address in self.subject.outputs.values())
        return self.reference.naming != "same" and not all(self._agrees_as_it_is(*end) for end in ends)

    def wide_differences(self) -> Iterator[Address | None]:
        """The tensors that differ and that several steps answer for. None stands for where the subject stopped."""
        for address, pair in self.pairs.items():
            is_different = pair.error and not self.is_twin(pair) and address not in self._primals
            if is_different and len(self.subject.varying(self.region_of(address))) > 1:
                yield address
        if any(address not in self.subject.tensors for address in self.subject.outputs.values()):
            yield None

    def region_of(self, address: Address) -> list[Step]:
        return region(self.subject, address, self.pairs, self.cleared)

    def is_twin(self, pair: Pair) -> bool:
        if pair.is_flawed or not self._is_within(pair):
            return False
        is_strict = self.is_troubled and self.gauge.tolerance is None and not rules.is_narrow(pair.grain)
        return not is_strict or pair.sqnr >= _ROUNDING_ONLY

    def pair(self, address: Address, value: Any, other: Address, how: Match, layout: Layout | None = None) -> Pair:
        ours, theirs = self.gauge.comparable(address, value, Pair(other, how, layout))
        grain = self._grain(address, other, ours, theirs)
        pair = Pair(other, how, layout, grain, self._error(address, ours, theirs, grain))
        return (
            pair._replace(is_flawed=True)
            if self._is_within(pair) and self._is_flawed(address, ours, theirs, grain)
            else pair
        )

    def _is_flawed(self, address: Address, ours: Any, theirs: Any, grain: DType | None) -> bool:
        is_in_parts = address in self._joined and not rules.is_quantised(grain)
        return is_in_parts and bool(self.gauge.flaw(address, ours, theirs, grain))

    @cached_property
    def _joined(self) -> set[Address]:
        """The outputs that are a Concat's result rearranged, and the tensors between. A small part may be wrong."""
        ways = (way_from_a_concat(self.subject, address) for address in self.subject.outputs.values())
        return {step.writes[0] for way in ways if all(step.moves for step in way) for step in way}

    def twin(self, step: Step, address: Address, value: Any, anchors: Iterable[Address]) -> Pair | None:
        """The best pair by values alone. It may be merely related."""
        if not isinstance(value, np.ndarray):
            return None
        floats = self.gauge.ours.as_floats(address, value)
        taken = () if facts(step).hands_on else self.taken  # A conversion stands for what it converts.
        pairs: list[Pair] = []
        for other, layout in self.twins.best(floats, anchors, taken, in_order=step.moves)[:3]:
            pairs.append(self.pair(address, value, other, "values", layout))
            if self.is_twin(pairs[0]) and pairs[0].sqnr > 60:
                break
        pairs = [pair for pair in pairs if self.is_twin(pair)] or pairs
        return next((pair for pair in pairs if pair.sqnr >= max(each.sqnr for each in pairs) - 3), None)

    @cached_property
    def cleared(self) -> set[Address]:
        return cleared(self.subject, [at for at, pair in self.pairs.items() if self.is_twin(pair)], self.pairs)

    @cached_property
    def _names_are_sure(self) -> bool:
        """They are if the reference is the same graph, but for one node at most."""
        ours, theirs = self.subject, self.reference
        has_stopped = any(address not in ours.tensors for address in ours.outputs.values())
        steps = [step for step in theirs.steps if not has_stopped or ours.tensors.keys() >= {*step.writes}]
        if theirs.naming != "own" or [step.writes for step in ours.steps] != [step.writes for step in steps]:
            return theirs.naming != "own"
        sides = (ours, ours.steps), (theirs, steps)
        wirings = ([(s.op, [r for r in s.reads if r not in run.stored]) for s in taken] for run, taken in sides)
        return len({step.node for step, one, other in zip(ours.steps, *wirings, strict=True) if one != other}) <= 1

    def _counterpart(self, step: Step, address: Address) -> Pair | None:
        reference, value = self.reference, self.isolation.result(address)
        if given := self._given.get(address):
            return self.pair(address, value, given.address, given.matched_by, given.layout)
        if self._outputs.get(address) in reference.tensors:
            return self._named(address, self._outputs[address])
        if rules.is_quantised(reference.precision) and address in self.gauge.ours.unscaled:
            return None
        if self._names_are_sure and address in reference.tensors:
            return self._named(address, address)
        is_output = address in self.subject.outputs.values()
        if reference.naming == "dump" and self._has_strangers:
            twin = self.twin(step, address, value, ())
            is_fit = twin and self.is_twin(twin) and twin.address not in self.subject.tensors
            return twin if twin and is_fit and not (is_output and twin.is_transposed) else None
        if self._names_are_sure or is_output:  # An output that equals a tensor in their middle may lack a step.
            return None
        if address in self._primals:
            return self._gradient(address, value)
        return self._by_evidence(step, address, value)

    def _by_evidence(self, step: Step, address: Address, value: Any) -> Pair | None:
        named = self.pair(address, value, address, "name") if address in self.reference.tensors else None
        if named and self._is_within(named) and named.sqnr > 40:
            return named
        anchors = self._anchors[address]
        twin = self.twin(step, address, value, anchors)
        if twin and not self.is_twin(twin):
            is_related = rules.is_quantised(twin.grain) and twin.sqnr > _RELATED and twin.address not in self.taken
            twin = twin if is_related and twin.address in self.twins.near(anchors) else None
        if named and twin and twin.address in self.taken and self.is_troubled and self._has_its_operands(step, address):
            twin = named  # Our step does nothing, and its namesake does something.
        elif named and not (twin and twin.sqnr > named.sqnr + 6):
            is_narrow = rules.is_narrow(named.grain or self.gauge.coarsest)
            is_related = self.is_twin(named) or (is_narrow and named.sqnr > _RELATED)
            is_alike = getattr(self.reference.maker.get(address), "op", "") == step.op
            if is_related or ((self.is_troubled or is_narrow) and is_alike and self._has_its_operands(step, address)):
                twin = named
        return None if twin is None or self._fits_later(address, value, twin) else twin

    def _has_its_operands(self, step: Step, address: Address) -> bool:
        """Whether its namesake is made of the counterparts of our operands."""
        reference, theirs = self.reference, self.reference.maker.get(address)
        if theirs is None:
            return False
        operands = set(theirs.reads)
        for _ in range(2):  # Past a Cast, or a pair that quantises and dequantises.
            made = (reference.maker[each] for each in operands if each in reference.maker and each not in self.taken)
            operands |= {read for each in made for read in each.reads[:1]}
        varying = [read for read in step.reads if read not in self.subject.stored]
        if not varying:  # Exporters number their constants, so only its readers tell that it is the same one.
            here, there = ({each.writes for each in run.readers.get(address, ())} for run in (self.subject, reference))
            is_alike = self.subject.shape(address) == reference.shape(address) and not here.isdisjoint(there)
            return is_alike and rules.is_narrow(self.gauge.coarsest)
        return all(read in self.pairs and self.pairs[read].address in operands for read in varying)

    def _fits_later(self, address: Address, value: Any, pair: Pair) -> bool:
        """Whether the reference has folded our next steps into this one, as it may a BatchNormalization or a Relu."""
        if pair.sqnr > 60 or value is None or len(self.subject.readers.get(address, ())) != 1:
            return False
        for step, later, result in itertools.islice(self.isolation.trial(address, value), 3):
            if facts(step).weighted or np.shape(result) != np.shape(value):
                break
            if self.pair(later, result, pair.address, "values", pair.layout).sqnr > max(pair.sqnr + 6, _RELATED):
                return True
            # Or it is merely like theirs, and our bias makes a twin of it: we have folded in what they do next.
            adds_a_bias = step.op == "Add" and not self.subject.stored.isdisjoint(step.reads)
            twin = adds_a_bias and not self.is_twin(pair) and self.twin(step, later, result, [pair.address])
            if twin and self.is_twin(twin) and twin.address in self.twins.near([pair.address]):
                return True
        return False

    def _named(self, address: Address, other: Address) -> Pair:
        if self.reference.naming == "dump":
            return self._dumped(address, other)
        how: Match = "name" if other.name == address.name else "structure"
        if self.reference.naming == "same":  # Measured later, once.
            ours, theirs = self.gauge.comparable(address, self.subject.value(address), Pair(other))
            return Pair(other, how, None, self._grain(address, other, ours, theirs), is_sure=True)
        return self.pair(address, self.isolation.result(address), other, how)._replace(is_sure=self._names_are_sure)

    def _take(self, address: Address, pair: Pair | None) -> None:
        if pair is None:
            return
        self.pairs[address], own = pair, self.subject.value(address)
        ours, theirs = self.gauge.comparable(address, own, pair)
        if pair.overwritten_by or why_not_comparable(ours, theirs) or not isinstance(own, np.ndarray):
            return
        self.taken.add(pair.address)
        self._anchors[address] = () if address in self.subject.stored else (pair.address,)
        if ours is own:
            self._exact.add(address)
        self.isolation.pin(address, theirs if ours is own else self.gauge.ours.scales[address].as_integers(theirs))

    def _grain(self, address: Address, other: Address, ours: Any, theirs: Any) -> DType | None:
        if rules.grain_of(ours) is None:
            return None
        gauge = self.gauge
        own = rules.QUANTISED if address in gauge.ours.scales else gauge.ours.since(address, self._exact)
        is_scaled = other in gauge.theirs.scales
        their = rules.QUANTISED if is_scaled else gauge.theirs.since(other, self.taken)
        return rules.coarsest([own, their, rules.grain_of(ours), rules.grain_of(theirs)])

    def _error(self, address: Address, ours: Any, theirs: Any, grain: DType | None) -> Difference | None:
        if why_not_comparable(ours, theirs):
            return None
        return self.gauge.error(ours, theirs, grain, is_output=address in self._outputs)

    def _agrees_as_it_is(self, address: Address, other: Address | None, layout: Layout | None = None) -> bool:
        if other is None or address not in self.subject.tensors or other not in self.reference.tensors:
            return False
        ours, theirs = self.gauge.comparable(address, self.subject.value(address), Pair(other, layout=layout))
        grain = self.gauge.coarsest if rules.grain_of(ours) else None
        error = self._error(address, ours, theirs, grain)
        return (
            error is not None and self.gauge.within(error, grain) and not self._is_flawed(address, ours, theirs, grain)
        )

    # Gradients follow the tensors that they belong to.

    def _gradient(self, address: Address, value: Any) -> Pair | None:
        primal = self._primals[address]
        paired = self._weight_pairs.get(primal) or self.pairs.get(primal)
        if paired and primal in self.subject.maker and not self.subject.maker[primal].moves:
            paired = self._before_reshapes(paired)
        if paired is None or (other := self.reference.gradients.get(paired.address)) not in self.reference.tensors:
            return None
        pair = self.pair(address, value, other, paired.matched_by, paired.layout)
        if self.is_twin(pair):
            return pair
        if primal not in self.subject.maker:
            # A stranger with a weight's values may stand for more or less: others that were merged, or what is folded.
            is_stranger = primal in self._weight_pairs and paired.address != primal
            return (
                None if is_stranger and _uses(self.subject, primal) != _uses(self.reference, paired.address) else pair
            )
        # Of several tensors with equal values, each has the gradient of its own readers only.
        makers = self.subject.maker[primal], self.reference.maker.get(paired.address)
        is_original = all(step and not step.moves for step in makers) and self._claims[paired.address] == 1
        return pair if is_original and self._gradients_differ else None

    def _before_reshapes(self, pair: Pair) -> Pair:
        """The tensor that the reference computed, of which the counterpart may be a view. It has the whole gradient."""
        theirs, address = self.reference, pair.address
        while (step := theirs.maker.get(address)) and step.moves and step.reads and step.reads[0] in theirs.gradients:
            if not same_elements(theirs.value(step.reads[0]), theirs.value(address)):
                break
            address = step.reads[0]
        if address == pair.address:
            return pair
        shape = theirs.shape(pair.address) or ()
        return Pair(address, pair.matched_by, pair.layout or Layout(shape, None, shape))

    @cached_property
    def _claims(self) -> Counter[Address]:
        maker = self.subject.maker
        computed = (pair for at, pair in self.pairs.items() if at in maker and not maker[at].moves)
        return Counter(self._before_reshapes(pair).address for pair in computed)

    @cached_property
    def _gradients_differ(self) -> bool:
        ours, theirs = self.subject, self.reference
        sources = self._weight_pairs | {at: pair for at, pair in self.pairs.items() if at not in ours.maker}
        return not all(
            self._agrees_as_it_is(ours.gradients[at], theirs.gradients[pair.address], pair.layout)
            for at, pair in sources.items()
            if at in ours.gradients and pair.address in theirs.gradients
        )

    @cached_property
    def _weight_pairs(self) -> dict[Address, Pair]:
        """One to one, as an exporter may merge equal weights, or write a shared one twice."""
        equals: dict[Address, list[Pair]] = {}
        for address in self.subject.weights & self.subject.gradients.keys():
            value = self.subject.value(address)
            found = dict(reversed(self.twins.best(value, self.reference.weights, (), in_order=False)))
            pairs = (self.pair(address, value, at, "values", found[at]) for at in found if at in self.reference.weights)
            equals[address] = [pair for pair in pairs if self.is_twin(pair)]
        claims = Counter(pair.address for pairs in equals.values() for pair in pairs)
        return {
            address: pair._replace(matched_by="name") if pair.address == address else pair
            for address, pairs in equals.items()
            for pair in pairs
            if claims[pair.address] == len(pairs) and (len(pairs) == 1 or pair.address == address)
        }

    # A dump's names are sure, but its memory may be laid out otherwise, or have been written over.

    @property
    def has_our_quantised_weights(self) -> bool:
        """A dump does not say. But if one layer agrees far better than quantising allows, all of them must."""
        loose = (at for at, pair in self.pairs.items() if rules.is_quantised(pair.grain) and pair.sqnr > _ROUNDING_ONLY)
        return self.reference.naming == "dump" and any(self.twins.is_telling(self.subject.value(at)) for at in loose)

    @cached_property
    def _has_strangers(self) -> bool:
        return any(address not in self.subject.tensors for address in self.reference.tensors)

    def _dumped(self, address: Address, other: Address) -> Pair:
        value, step = self.isolation.result(address), self.subject.maker.get(address)
        held, shape = self.reference.shape(other), self.subject.shape(address)
        options = [] if held is None or shape is None else layouts(held, shape)
        is_plain = options and (np.ndim(self.reference.value(other)) == 1 or _squeezed(held) == _squeezed(shape))
        pair = self.pair(address, value, other, "name", options[0] if is_plain and held != shape else None)
        # Where an output or a step that rearranges has another layout than the dump, that is the very fault.
        came_transposed = step and any(self.pairs[read].is_transposed for read in step.reads if read in self.pairs)
        may_be_transposed = address not in self._outputs and (came_transposed or not (step and step.moves))
        if may_be_transposed and not self._is_within(pair):
            likely = (each for each in options if not is_plain or each.is_channels_last or came_transposed)
            others = (self.pair(address, value, other, "name", layout) for layout in likely)
            best = max(others, key=lambda each: each.sqnr, default=pair)
            pair = best if best.sqnr > max(pair.sqnr, 0) + 6 else pair
        if options and pair.error and not self._is_within(pair):
            pair = pair._replace(overwritten_by=self._overwriter(address, pair))
        return pair._replace(is_sure=True)

    def _is_within(self, pair: Pair) -> bool:
        return pair.error is not None and self.gauge.within(pair.error, pair.grain)

    def _overwriter(self, address: Address, pair: Pair) -> Step | None:
        """The later step whose result the reference holds under this tensor's name, if there is one."""
        ours, theirs, tolerance = self.subject, self.reference, self.gauge.allowed(pair.grain)
        held, own = np.ravel(theirs.value(pair.address)), np.ravel(ours.value(address))

        def holds_the_same(each: Address) -> bool:
            return each in theirs.tensors and same_elements(theirs.value(each), held)

        def followers(each: Address) -> list[Address]:
            results = (step.writes[0] for step in ours.readers.get(each, ()))
            same_size = (at for at in results if math.prod(ours.shape(at) or ()) == held.size)
            return [at for at in same_size if at not in theirs.tensors or holds_the_same(at)]

        for later in reachable(followers(address), followers):
            step, result = ours.maker[later], np.ravel(ours.value(later))
            does_nothing = step.moves or step.op == "Cast" or measure(result, own).relative <= tolerance
            if not does_nothing and (later in theirs.tensors or measure(result, held).relative <= tolerance):
                return step
        # To PyTorch, an overwritten tensor and the result are one object, which has the result's gradient.
        primal = self.pairs.get(self._primals.get(address, address))
        writer = primal.overwritten_by if primal else None
        gradient = ours.gradients.get(writer.writes[0]) if writer else None
        return writer if gradient and holds_the_same(gradient) else None


class _Restart:
    """Looks between the last twins and a tensor that differs for an earlier pair, past which the two agree again."""

    def __init__(self, walk: _Walk, end: Address | None) -> None:
        self._walk, self._end, ours, theirs = walk, end, walk.subject, walk.reference
        twins = [pair.address for pair in walk.pairs.values() if walk.is_twin(pair)]
        settled, last = cleared(theirs, twins, walk.taken) | walk.taken, end and walk.pairs[end].address
        written = (at for step in ours.varying(walk.region_of(end) if end else ours.steps) for at in step.writes)
        self._open = [at for at in written if at not in walk.pairs and at not in walk.cleared]
        steps = region(theirs, last, settled) if last else ()
        theirs_open = [at for step in steps for at in step.writes] or theirs.tensors
        self._offered = [at for at in theirs_open if (at == last or at not in settled) and at not in theirs.stored]

    def found(self) -> tuple[Address, Pair] | None:
        walk = self._walk
        # Quantised twins are loose, and a trial may succeed by chance. A tensor that is much like ours goes first.
        alike = self._by_our_results(least=_RELATED / 2) if rules.is_quantised(walk.gauge.coarsest) else ()
        found = next(itertools.chain(alike, self._by_our_results()), None)
        if found is None or len(walk.subject.varying(walk.region_of(found[0]))) > _SMALL_REGION:
            found = next(self._by_our_operands(), found)
        return found or next(self._by_weights(), None)

    def _by_our_results(self, least: float | None = None) -> Iterator[tuple[Address, Pair]]:
        offers = ((address, [*self._offers(address)]) for address in self._open)
        for address, pairs in itertools.islice((each for each in offers if each[1]), _MOST_TRIED):
            following = next((pair.address for pair in pairs if pair.address not in self._walk.taken), None)
            for pair in (pair for pair in pairs if least is None or self._as_it_was(address, pair).sqnr > least):
                if outcome := self._trial(address, pair, is_next=pair.address == following):
                    yield outcome[0], pair

    def _by_our_operands(self) -> Iterator[tuple[Address, Pair]]:
        """For a step that we leave out before several readers, of which no single one can set things right."""
        walk = self._walk
        reads = (read for at in self._open[:_MOST_TRIED] for read in walk.subject.maker[at].reads)
        for operand in dict.fromkeys(read for read in reads if read in walk.pairs and read not in walk.subject.stored):
            for pair in itertools.islice(self._offers(operand), 3):
                if (outcome := self._trial(operand, pair, is_next=False)) and outcome[1] in self._open:
                    yield outcome[1], outcome[2]._replace(matched_by="structure")

    def _by_weights(self) -> Iterator[tuple[Address, Pair]]:
        """No tensor of another size can be tried. But the steps that read one weight are counterparts."""
        walk = self._walk
        for address in self._open:
            weights = (read for read in walk.subject.maker[address].reads if read in walk.subject.stored)
            for other in filter(None, map(self._result_from_twin_of, weights)):
                if np.size(walk.reference.value(other)) != np.size(walk.subject.value(address)):
                    yield address, Pair(other, "structure")

    def _offers(self, address: Address) -> Iterator[Pair]:
        """What we had before, in case we add a step; its namesake; and the reference's tensors in their order."""
        walk, shape = self._walk, self._walk.subject.shape(address)
        reads = (read for step in walk.region_of(address) for read in step.reads)
        before = [walk.pairs[read].address for read in reads if read in walk.pairs]
        seen: list[Array] = []
        for others, most in ((before, 2), (sorted(self._offered, key=lambda at: at != address), _MOST_OFFERED - 2)):
            for other, theirs in ((at, walk.reference.shape(at)) for at in others):
                options = [] if shape is None or theirs is None else layouts(theirs, shape)
                if options and most and not any(same_elements(walk.twins.value(other), each) for each in seen):
                    seen.append(walk.twins.value(other))
                    most -= 1
                    how: Match = "name" if other == address else "structure"
                    yield from (Pair(other, how, layout) for layout in options[: 1 if theirs == shape else 2])

    def _trial(self, address: Address, pair: Pair, *, is_next: bool) -> tuple[Address, Address, Pair] | None:
        """If the offered tensor leads to a new twin: the last of ours that would hold it unchanged, and that twin."""
        walk, own = self._walk, self._walk.subject.value(address)
        ours, theirs = walk.gauge.comparable(address, own, pair)
        if why_not_comparable(ours, theirs) or (rules.grain_of(ours) is None) != (rules.grain_of(theirs) is None):
            return None
        value = narrowed(theirs, own.dtype) if ours is own else walk.gauge.ours.scales[address].as_integers(theirs)
        if value is None or walk.is_twin(self._as_it_was(address, pair)):
            return None
        last = furthest = address
        ahead, tried, tested = set(self._offered) - {pair.address}, {address}, set[Address]()
        for step, later, result in itertools.islice(walk.isolation.trial(address, value), _MOST_TRIED):
            # Any tensor leads to a twin through steps that the reference also takes elsewhere, such as an activation.
            # So unless it is the reference's very next, it must first meet a weight or another tensor, or the end.
            sizes = (math.prod(walk.subject.shape(read) or ()) for read in step.reads if read not in tried)
            is_a_test = not step.moves and (is_next or max(sizes, default=0) > 1)
            if is_a_test or later == self._end or not tested.isdisjoint(step.reads):
                tested.add(later)
            tried.add(later)
            if isinstance(result, np.ndarray) and np.array_equal(result, value):
                last = later if later in self._open and step.reads[0] == last else last
            elif later in tested and (twin := walk.twin(step, later, result, [pair.address])) and twin.address in ahead:
                before = self._as_it_was(later, twin)
                is_related = rules.is_quantised(twin.grain) and twin.sqnr > max(before.sqnr + 6, _RELATED)
                if (walk.is_twin(twin) or is_related) and not walk.is_twin(before):
                    return last if twin.grain else furthest, later, twin  # An ArgMax, for one, forgives much.
            if later in self._open and np.shape(result) == value.shape:
                furthest = later
        return None

    def _as_it_was(self, address: Address, pair: Pair) -> Pair:
        return self._walk.pair(address, self._walk.isolation.result(address), pair.address, "values", pair.layout)

    def _result_from_twin_of(self, weight: Address) -> Address | None:
        """The first result that the reference computes with a weight of these values."""
        walk, theirs, value = self._walk, self._walk.reference, self._walk.subject.value(weight)
        if not (isinstance(value, np.ndarray) and value.size >= 8):
            return None
        pairs = (
            walk.pair(weight, value, at, "values", lay) for at, lay in walk.twins.best(value, (), (), in_order=False)
        )
        readers = (step for pair in pairs if walk.is_twin(pair) for step in theirs.readers.get(pair.address, ()))
        return next((step.writes[0] for step in readers if step.writes[0] in self._offered), None)


def _uses(run: Run, weight: Address) -> tuple[int, bool]:
    """How many steps compute with a weight, and whether one of them makes another weight of it."""

    def views(address: Address) -> list[Address]:
        return [at for step in run.readers.get(address, ()) if step.moves for at in step.writes if at in run.stored]

    readers = {step for at in reachable([weight], views) for step in run.readers.get(at, ())}
    computing = [step for step in readers if not (step.moves or (step.node and step.node.domain == GRADIENT_DOMAIN))]
    return len(computing), len(run.varying(computing)) < len(computing)


def _squeezed(shape: tuple[int, ...] | None) -> list[int]:
    return [size for size in shape or () if size != 1]
