"""Which tensor of another graph stands for each of the subject's.

By name first, then through conversions, then by structure. A tensor that none of these settles stays unmatched.
"""

from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any

import numpy as np

from workbench.compare.folding import aligned, clamped, is_normalised
from workbench.compare.likeness import changed_attributes, close, sqnr
from workbench.compare.namesakes import NUMBERED, names_have_shifted, without_coincidences
from workbench.compare.rows import Match
from workbench.compare.sides import Side
from workbench.graph.node import Node
from workbench.trace.trace import Trace

Pairs = dict[str, tuple[str, Match]]

_COMMUTATIVE = frozenset({"Add", "Mul", "Max", "Min", "Sum", "And", "Or", "Xor", "Equal"})


def match_tensors(subject: Trace, reference: Trace, inputs: dict[str, str]) -> Pairs:
    """The subject's tensor → the reference's, and how it was found. `inputs` are paired already."""
    ours, theirs = Side(subject), Side(reference)
    shared = [name for name in ours.graph.writer if name in theirs.graph.writer or name in theirs.graph.sources]
    if [(node.op, node.outputs) for node in ours.nodes] != [(node.op, node.outputs) for node in theirs.nodes]:
        # Exporters number what has no name. One node more shifts the numbers, and equal names then mean nothing.
        shared = without_coincidences(ours, theirs, shared)
        pairs = _Matching(ours, theirs, inputs, [name for name in shared if not NUMBERED.search(name)]).pairs
        if names_have_shifted(ours, theirs, pairs, set(shared)):
            return pairs
    return _Matching(ours, theirs, inputs, shared).pairs


class _Matching:
    def __init__(self, ours: Side, theirs: Side, inputs: dict[str, str], shared: Sequence[str]) -> None:
        self._ours, self._theirs = ours, theirs
        self._close = cache(lambda name, other: close(ours.value(name), theirs.value(other)))  # Each sweep asks again.
        self._alike = cache(self._are_alike)
        self.pairs: Pairs = {}
        self._links: dict[str, str] = {}  # Our root → one of their tensors.
        self._taken: set[str] = set()  # Their roots.
        for name, other in inputs.items():
            self._pair(name, other, "name" if name == other else "structure")
        self._pair_outputs()
        for name in shared:
            self._pair(name, name, "name")
        self._open = list(ours.nodes)  # Those of which a result or an operand is still unmatched.
        self._twins: dict[Hashable, list[Node]] = {}
        for node in theirs.nodes:
            self._twins.setdefault(_key(node, theirs.varying(node)), []).append(node)
        self._spread(any_weights=False)
        results = (name for name in ours.graph.output_tensors if name in self.pairs)
        if not all(self._close(name, self.pairs[name][0]) for name in results):
            self._spread(any_weights=True)
        for name in ours.graph.writer:
            if linked := self._links.get(ours.root(name)):
                self._pair(name, linked, "conversion")

    def _spread(self, *, any_weights: bool) -> None:
        known = None
        while known != len(self.pairs):
            known = len(self.pairs)
            self._open = [node for node in self._open if not self._is_done(node)]
            for node in self._open:
                self._downwards(node, any_weights)
            for node in reversed(self._open):
                self._upwards(node)

    def _is_done(self, node: Node) -> bool:
        return all(name in self.pairs for name in node.outputs if name) and None not in self._linked(node)

    def _pair(self, name: str, other: str, how: Match) -> None:
        ours, theirs = self._ours, self._theirs
        if name not in self.pairs and name in ours.graph.writer:
            name, other = aligned(ours.graph, theirs.graph, name, other, self._sqnr)
        if name in self.pairs:
            return
        if name == ours.root(name) or ours.root(name) not in self._links:
            restored = ours.restored(name)
            dropped = restored and not clamped(ours.graph, restored) and clamped(theirs.graph, other)
            self._links[ours.root(name)] = dropped or other
        self._taken.add(theirs.root(other))
        # A quantiser drops a Relu whose work the range does, and gives its name to the tensor before it.
        we_clamp, they_clamp = ours.is_clamped(name), theirs.is_clamped(other)
        if they_clamp and not we_clamp and ours.restored(name):
            return
        restored = theirs.restored(other) if we_clamp and not they_clamp else None
        self.pairs[name] = (restored, "conversion") if restored else (other, how)

    def _sqnr(self, name: str, other: str) -> float:
        return sqnr(self._ours.value(name), self._theirs.value(other))

    def _pair_outputs(self) -> None:
        mine, others = (
            dict(zip(s.graph.outputs, s.graph.output_tensors, strict=True)) for s in (self._ours, self._theirs)
        )
        if len(mine) == len(others) == 1:
            ((label, name),), ((other_label, other),) = mine.items(), others.items()
            # A graph that was cut short ends in a tensor that the other has in its middle.
            renamed = other not in self._ours.graph.writer and name not in self._theirs.graph.writer
            if label == other_label or renamed or (NUMBERED.search(name) and NUMBERED.search(other)):
                self._pair(name, other, "name" if label == other_label else "structure")
            return
        for label, name in mine.items():
            if label in others:
                self._pair(name, others[label], "name")

    def _linked(self, node: Node) -> list[str | None]:
        """Their roots of the node's operands: "" for one that is stored, and None for one that is not matched."""
        linked = [name and self._links.get(name) for name in self._ours.varying(node)]
        return [name and self._theirs.root(name) for name in linked]

    def _downwards(self, node: Node, any_weights: bool) -> None:
        """The same operation on matched operands gives a matched result."""
        ours, linked = self._ours, self._linked(node)
        if not any(linked) or None in linked or all(map(self._is_settled, filter(None, node.outputs))):
            return
        for twin in self._twins.get(_key(node, linked), ()):
            if not self._taken.isdisjoint(twin.outputs):
                continue
            found = list(zip(node.outputs, twin.outputs, strict=False))
            if not self._alike_when_folded(node, twin):
                if not (self._alike(node, twin) or (any_weights and self._alike_but_for_weights(node, twin))):
                    continue
                found += zip(self._stored(ours, node), self._stored(self._theirs, twin), strict=True)
            for name, other in found:
                if name in ours.graph.writer and other:
                    self._pair(name, other, "structure")
            return

    def _is_settled(self, name: str) -> bool:
        """A link through a later conversion settles nothing, as that conversion may be the node that was changed."""
        root = self._ours.root(name)
        return name in self.pairs or (root != name and root in self._links)

    def _upwards(self, node: Node) -> None:
        """The same operation with a matched result has matched operands. This finds the end of a node that changed."""
        ours, theirs = self._ours, self._theirs
        result = node.outputs[0] if node.outputs and ours.maker(node.outputs[0]) is node else ""
        twin = theirs.maker(self._links.get(result, ""))
        if twin is None or None not in self._linked(node) or not self._alike(node, twin):
            return
        mine, others = ours.varying(node), theirs.varying(twin)
        orders = [others, others[::-1]] if node.op in _COMMUTATIVE and len(others) == 2 else [others]
        scores = [sum(map(self._fit, mine, order)) for order in orders]
        if max(scores) < 0 or scores.count(max(scores)) > 1:
            return
        for name, other in zip(mine, orders[scores.index(max(scores))], strict=True):
            if name and name not in self._links and self._plausible(name, other, result):
                self._pair(name, other, "structure")
        for name, other in zip(self._stored(ours, node), self._stored(theirs, twin), strict=True):
            if name in ours.graph.writer:
                self._pair(name, other, "structure")

    def _fit(self, name: str, other: str) -> float:
        if not (name and other):
            return 0 if name == other else -np.inf
        if name in self._links or other in self._taken:
            return 3 if self._theirs.root(self._links.get(name, "")) == other else -np.inf
        node, twin = self._ours.maker(name), self._theirs.maker(other)
        return 0 if node is None or twin is None or node.op != twin.op else 1 + self._alike(node, twin)

    def _plausible(self, name: str, other: str, result: str) -> bool:
        """Operands that differ are the same tensor only if the difference shows in the result."""
        ours, theirs = self._ours, self._theirs
        node, twin = ours.maker(name), theirs.maker(other)
        if node is None or twin is None or np.shape(ours.value(name)) != np.shape(theirs.value(other)):
            return False
        if self._close(name, other):
            return True
        related = node.op == twin.op or self._linked(node) == theirs.varying(twin)
        return related and not self._close(result, self._links[result])

    def _are_alike(self, node: Node, twin: Node) -> bool:
        """Whether they are the same operator, with the same attributes and stored operands."""
        ours, theirs = self._ours, self._theirs
        mine, others = self._stored(ours, node), self._stored(theirs, twin)
        return (
            (node.op, len(node.reads), len(mine)) == (twin.op, len(twin.reads), len(others))
            and not any(map(self._differ_at_a_glance, mine, others))
            and set(changed_attributes(node, twin)) <= {"allowzero"}  # Exporters set it or not, with no zero in sight.
            and all(self._close(name, other) for name, other in zip(mine, others, strict=True))
        )

    def _alike_when_folded(self, node: Node, twin: Node) -> bool:
        """Whether one of them has taken the other's BatchNormalization into its weights."""
        ours, theirs, name, other = self._ours, self._theirs, node.outputs[0], twin.outputs[0]
        if is_normalised(ours.graph, name) == is_normalised(theirs.graph, other) or changed_attributes(node, twin):
            return False
        pair = aligned(ours.graph, theirs.graph, name, other, self._sqnr)
        return pair != (name, other) and (self._has_no_rival(twin) or self._close(*pair))

    def _alike_but_for_weights(self, node: Node, twin: Node) -> bool:
        """For graphs whose outputs differ. With equal readers, neither has folded its next node into its weights."""
        is_alike = self._ours.outline(node) == self._theirs.outline(twin) and not changed_attributes(node, twin)
        return is_alike and self._has_no_rival(twin)

    def _has_no_rival(self, twin: Node) -> bool:
        rivals = (each for each in self._twins[_key(twin, self._theirs.varying(twin))] if each is not twin)
        return not any(self._taken.isdisjoint(each.outputs) for each in rivals)

    def _differ_at_a_glance(self, name: str, other: str) -> bool:
        """Each of a hundred experts is tried against all of the other side's, so most must be refused quickly."""
        (ours, our_leeway), (theirs, their_leeway) = self._ours.glance(name), self._theirs.glance(other)
        return abs(ours - theirs) > 2 * (our_leeway + their_leeway)  # Twice, as the two peaks may differ a little.

    @staticmethod
    def _stored(side: Side, node: Node) -> list[str]:
        return [name for name in node.reads if name and name in side.stored]


def _key(node: Node, operands: Sequence[Any]) -> Hashable:
    if node.op in _COMMUTATIVE:
        return node.op, tuple(sorted(operands))
    return node.op, tuple((position, name) for position, name in enumerate(operands) if name)  # A bias is optional.
