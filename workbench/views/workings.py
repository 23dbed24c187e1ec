"""The arithmetic of each step, as a student would write it down: in names, in numbers, and then the result.

The last number of a line is always the recorded one. Arithmetic is worked out before it is shown, and if it gives
something else, as it may in half precision or with a kernel of the user's, the line has both.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from workbench.autodiff.operators import SEED, ZERO_FILL
from workbench.graph.dtypes import Array
from workbench.graph.iterations import Value, loop_role
from workbench.graph.node import GRADIENT_DOMAIN, Node
from workbench.graph.regions import WHOLE, region_key
from workbench.ops.core.call import Call, Info
from workbench.scheduler.state import Firing
from workbench.text import count
from workbench.trace.recording import Recording
from workbench.views.formula import Names, constant, rule_terms
from workbench.views.labels import is_tiny
from workbench.views.spellings import added, indexed, spelled
from workbench.views.statistics import is_numeric
from workbench.views.terms import PRODUCT, Term, as_template, compound, fewest_digits, literal, numbers_text, placed

_MOST_LINES = 6
_MOST_PARTS_NAMED = 4
_MOST_OPERANDS = 12
_LONGEST_ARITHMETIC = 200
_DIGITS_OF_A_DISAGREEMENT = 7


class _Part(NamedTuple):
    step: int
    tensor: str
    region: str


class Workings:
    def __init__(self, recording: Recording) -> None:
        self._recording, self._plan = recording, recording.plan
        self._edited = {(edit.tensor, edit.iteration) for edit in recording.edits}
        self._arrivals: dict[Node, list[_Part]] = {}
        self._totals: dict[Node, list[Any]] = {}

    def lines(self, step: int) -> list[str]:
        firing = self._recording.firings[step] if step > 0 else None
        if firing is None or self._recording.seconds[step] is None or not any(firing.writes):
            return []
        node = firing.node
        names = Names(self._plan, (value[0] for value in (*firing.reads, *firing.writes) if value))
        if self._plan.phase_of(node) == "forward":
            lines = self._results(firing, names, [self._forward_term(firing)] * len(firing.writes))
        elif node.domain == GRADIENT_DOMAIN:
            lines = self._gradient(firing, names)
        elif node.op in (SEED, ZERO_FILL) or firing.writes[0] in self._edited:
            lines = self._results(firing, names, [None])
        else:
            lines = [self._sum(node, names, len(node.inputs), is_final=True)]
        lines = list(filter(None, [*lines, *self._sums_so_far(node, step, names)]))
        if len(lines) > _MOST_LINES:
            lines[_MOST_LINES - 1 :] = [f"… and {count(len(lines) - _MOST_LINES + 1, 'more line')}"]
        return lines

    def _forward_term(self, firing: Firing) -> Term | None:
        node, values = firing.node, self._recording.values
        shapes: list[Any] = [getattr(values.get(at), "shape", None) for at in (*firing.reads, *firing.writes) if at]
        if None in shapes or len(firing.reads) > _MOST_OPERANDS:
            return None
        parts = [value and self._operand(slot, value) for slot, value in enumerate(firing.reads)]
        if loop_role(node) == "Memorize":
            return next(filter(None, parts))
        if loop_role(node) == "Pop" and parts[0]:
            return indexed(parts[0], str(firing.iteration), shapes[-1])
        inputs, outputs = ([at and self._info(at) for at in side] for side in (firing.reads, firing.writes))
        return spelled(Call(node, inputs, [outputs[0]]), parts) if len(outputs) == 1 and outputs[0] else None

    def _operand(self, slot: int, value: Value) -> Term:
        fixed = constant(self._plan, value[0], self._recording)
        return Term(self._recording.kept(value).shape, slot=slot) if fixed is None else literal(fixed)

    def _info(self, value: Value) -> Info:
        kept = self._recording.kept(value)
        return Info(kept.shape, getattr(kept, "dtype", self._plan.info(value[0]).dtype), self._tiny(value))

    def _gradient(self, firing: Firing, names: Names) -> list[str]:
        node = firing.node
        own = self._plan.graph.by_name[str(node.origin)].outputs
        edited = [value for value in firing.reads if value and value in self._edited and value[0] in own]
        if edited and node.body:
            note = f"The rule uses what the node itself gave for {names.of(edited[0])}, wherever that is finite."
            return [*self._results(firing, names, [None] * len(node.outputs)), note]
        return self._results(firing, names, rule_terms(self._plan, node, self._recording))

    def _results(self, firing: Firing, names: Names, terms: Sequence[Term | None]) -> list[str]:
        lines = []
        reads = firing.reads if any(terms) else ()
        operands, arrays = [at and names.of(at) for at in reads], [at and self._tiny(at) for at in reads]
        for value, term in zip(firing.writes, terms, strict=True):
            if value is None:
                continue
            result = self._tiny(value)
            if value in self._edited:
                lines.append(f"{names.of(value)}, set by hand{'' if result is None else f' = {numbers_text(result)}'}")
            else:
                sides = [term.written(operands)] if term else []
                lines.append(_equation(names.of(value), [*sides, *_in_numbers(term, arrays, result)]))
        return lines

    def _tiny(self, value: Value) -> Array | None:
        if is_tiny(getattr(self._recording.values.get(value), "shape", None)):
            array = self._recording.load(value)
            return array if is_numeric(array) else None
        return None

    # The parts of a sum.

    @cached_property
    def _joiners(self) -> dict[str, Node]:
        """For each part of a gradient, the node that adds it to the others."""
        nodes = (node for node in self._plan.passes.get("backward", ()) if node.domain != GRADIENT_DOMAIN)
        return {part: node for node in nodes if node.op not in (SEED, ZERO_FILL) for part in node.inputs}

    def _sums_so_far(self, node: Node, step: int, names: Names) -> Iterator[str]:
        parts = [name for name in node.outputs[:_MOST_LINES] if name in self._joiners]
        for joiner in dict.fromkeys(self._joiners[name] for name in parts):
            if len(joiner.inputs) > 1 and is_tiny(self._shape_of(joiner)):
                yield self._sum(joiner, names, sum(part.step <= step for part in self._parts(joiner)), is_final=False)

    def _shape_of(self, joiner: Node) -> Any:
        assert self._plan.backward is not None
        return getattr(self._recording.values.get(self._plan.backward.primals[joiner.outputs[0]]), "shape", None)

    def _parts(self, joiner: Node) -> list[_Part]:
        """Those that have come by the end of the recording, in the order of their arrival."""
        if joiner not in self._arrivals:
            regions = joiner.attributes.get("regions", [WHOLE] * len(joiner.inputs))
            steps = map(self._recording.written_at, joiner.inputs)
            parts = [_Part(at[0], *rest) for at, *rest in zip(steps, joiner.inputs, regions, strict=True) if at]
            self._arrivals[joiner] = sorted(parts, key=lambda part: part.step)
        return self._arrivals[joiner]

    def _sum(self, joiner: Node, names: Names, arrived: int, *, is_final: bool) -> str:
        """Of many parts, the earlier ones are written as one."""
        shape, parts = self._shape_of(joiner), self._parts(joiner)[:arrived]
        label = names.of((joiner.outputs[0], 0))
        if shape is None:
            return ""
        first = 0 if arrived <= _MOST_PARTS_NAMED else arrived - _MOST_PARTS_NAMED + 1
        terms = [self._from(Term(shape, slot=0), count(first, "earlier part"))] if first else []
        for slot, part in enumerate(parts[first:], start=1):
            operand = Term(self._recording.kept((part.tensor, 0)).shape, slot=slot)
            terms.append(self._from(placed(operand, part.region, shape), names.giver(part.tensor)))
        if not is_tiny(shape):
            return _equation(label, [added(terms).written([label, *[label] * len(terms)])])
        totals = self._running_totals(joiner, shape)
        arrays = [totals[first], *(self._tiny((part.tensor, 0)) for part in parts[first:])]
        if is_final:
            return _equation(label, _in_numbers(added(terms), arrays, self._tiny((joiner.outputs[0], 0))))
        sides = _in_numbers(added(terms), arrays, totals[arrived])
        label = f"{label} so far ({arrived:,} of {len(joiner.inputs):,} parts)"
        # The sum of all parts is a step of its own, which a student may be asked to predict.
        has_no_total = arrived == len(joiner.inputs) or (arrived == 1 and parts[0].region == WHOLE)
        return _equation(label, sides[:1] if has_no_total else sides)

    def _running_totals(self, joiner: Node, shape: Any) -> list[Any]:
        if joiner not in self._totals:
            totals = self._totals[joiner] = [np.zeros(shape)]
            for part in self._parts(joiner):
                total = np.array(totals[-1])
                with np.errstate(all="ignore"):
                    total[region_key(part.region)] += self._recording.load((part.tensor, 0)).astype(np.float64)
                totals.append(total)
        return self._totals[joiner]

    @staticmethod
    def _from(term: Term, giver: str) -> Term:
        return compound(term.shape, f"{{}} from {as_template(giver)}", [term], np.asarray, PRODUCT, [PRODUCT])


def _in_numbers(term: Term | None, operands: Sequence[Any], result: Array | None) -> list[str]:
    """The sides of an equation that are numbers: the arithmetic, if it can be shown, and the result."""
    if result is None:
        return []
    recorded = numbers_text(result)
    exact = term and term.worked_out(operands, _DIGITS_OF_A_DISAGREEMENT)
    if term is None or exact is None:
        return [recorded]
    if (digits := fewest_digits(term, operands, result)) is None:
        digits = _DIGITS_OF_A_DISAGREEMENT
        recorded = f"{numbers_text(exact)}, but in {result.dtype} the run has {recorded}"
    arithmetic = term.written(operands, digits)
    return [arithmetic, recorded] if len(arithmetic) <= _LONGEST_ARITHMETIC else [recorded]


def _equation(label: str, sides: Sequence[str]) -> str:
    return " = ".join([label, *dict.fromkeys(sides)]) if sides else ""
