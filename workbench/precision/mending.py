"""The result of `wb.keep_in_float`."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from workbench.display import Displayable
from workbench.errors import one_or_several
from workbench.graph.graph import Graph
from workbench.precision.reasons import Reason
from workbench.text import byte_size, count, quoted

_MOST_LISTED = 12
_FEW = 3  # So many layers are a small set in any model. Past that, a third of them is.


class Point(NamedTuple):
    """How many layers are kept, the score with them, and the bytes of the file."""

    layers: int
    score: float
    size: int


@dataclass(frozen=True, slots=True)
class RankedLayer:
    """A layer that the low model computes with less precision.

    node, op: its main node in the float model. nodes: all of its nodes there.
    gain: what the score rises by when this layer alone is restored. If the low model's output is all wrong, no
        single layer may gain anything, and it is then measured with the other kept layers restored.
    kept: whether the mended model has it in float. size: the bytes that keeping it adds.
    reasons: why it suffers, each with a `.kind` and a `.text`. Empty if it has only ordinary rounding.
    """

    node: str
    op: str
    nodes: tuple[str, ...]
    gain: float
    kept: bool
    size: int
    reasons: tuple[Reason, ...]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Mending(Displayable):
    """Which layers to keep in float, and the model that does. Printing it gives the verdict in a few lines.

    ok: whether the target was reached. before, after: the score without and with the kept layers.
    held_out: the score of the mended model on the held-out inputs, or None.
    nodes: the nodes to keep, by their names in the float model, for `nodes_to_exclude` or a converter's block list.
    layers: the kept layers. ranking: every layer, the highest gain first.
    curve: points of `.layers`, `.score` and `.size`, from none kept to all.
    graph: the mended model, for `wb.save`. reference: the float model.
    spread: whether no small set of layers reaches the target. interrupted: whether the search was cut short.
    notes: sentences on how the scores were taken, and on what they do not show.
    """

    graph: Graph
    reference: Graph
    name: str
    target: float
    unit: str
    before: float
    after: float
    held_out: float | None
    nodes: list[str]
    layers: list[RankedLayer]
    ranking: list[RankedLayer]
    curve: list[Point]
    interrupted: bool
    notes: tuple[str, ...]
    _trial: Callable[[Iterable[str]], Point] = field(repr=False)

    @property
    def ok(self) -> bool:
        """Whether the mended model reaches the target, on the held-out inputs too if there are any."""
        return min(self.after, math.inf if self.held_out is None else self.held_out) >= self.target

    @property
    def spread(self) -> bool:
        """Whether it takes more than a third of the layers."""
        return not self.interrupted and len(self.layers) > max(_FEW, self.curve[-1].layers / 3)

    def trial(self, nodes: Iterable[str]) -> Point:
        """The score and the size of the model that keeps the layers of these nodes, and no others."""
        return self._trial(one_or_several(nodes))

    def to_dict(self) -> dict[str, Any]:
        """Everything but the graphs, ready for JSON. Numbers that JSON lacks are "Infinity" and "-Infinity"."""
        keys = ("ok", "target", "before", "after", "held_out", "spread", "interrupted", "nodes", "notes")
        return {
            "verdict": repr(self),
            **{key: _plain(getattr(self, key)) for key in keys},
            "ranking": [
                {key: _plain(getattr(layer, key)) for key in ("node", "op", "nodes", "gain", "kept", "size")}
                | {"reasons": [reason._asdict() for reason in layer.reasons]}
                for layer in self.ranking
            ],
            "curve": [{key: _plain(value) for key, value in point._asdict().items()} for point in self.curve],
        }

    def __repr__(self) -> str:
        return "\n  ".join([f"{quoted(self.name)}: {self._headline()}", *self._lines(), *self.notes])

    def _headline(self) -> str:
        target, total = self._text(self.target), count(self.curve[-1].layers, "layer")
        if self.ok and not self.layers:
            return f"ok, it reaches {target} as it is, with {self._text(self.before)}"
        if self.ok:
            return f"ok, it reaches {target} with {len(self.layers):,} of {total} in float"
        if self.after >= self.target:
            return f"not ok, it reaches {target} on the search's inputs, but not on the held-out ones"
        return f"not ok, it {'had not reached' if self.interrupted else 'cannot reach'} {target}"

    def _lines(self) -> Iterator[str]:
        if self.layers:
            sizes = [byte_size(point.size) for point in self.curve if point.layers in (0, len(self.layers))]
            scores = f"{self._text(self.before)} to {self._text(self.after)}"
            yield f"The score goes from {scores}, and the file from {' to '.join(sizes)}."
        if self.held_out is not None:
            yield f"On the held-out inputs it is {self._text(self.held_out)}."
        if self.after >= self.target and not self.ok:
            yield "The choice fits the search's inputs better than others. Give it more of them, or a higher target."
        if self.interrupted:
            yield "The search was interrupted. This is the best that it had found, and fewer layers may do."
        if self.spread:
            yield "The loss is spread out: no small set of layers holds it. Try finer scales, or more bits."
        if self.spread or not (self.ok or self.interrupted):
            points = dict.fromkeys([*self.curve[:: math.ceil(len(self.curve) / 6)], self.curve[-1]])
            yield f"By layers kept: {', '.join(f'{self._text(p.score)} with {p.layers:,}' for p in points)}."
        for layer in self.layers[:_MOST_LISTED]:
            why = "; ".join(reason.text for reason in layer.reasons[:2])
            gain = "" if math.isnan(layer.gain) else f" ({self._text(layer.gain, '+')})"
            yield f"Keep {layer.op} {quoted(layer.node)}{gain}{f': {why}' if why else ''}."
        if len(self.layers) > _MOST_LISTED:
            yield f"Keep {len(self.layers) - _MOST_LISTED:,} more, which are in .layers."

    def _text(self, score: float, sign: str = "") -> str:
        return score_text(score, self.unit, sign)


def score_text(score: float, unit: str, sign: str = "") -> str:
    return (f"{score:{sign}z.1f} {unit}" if unit else f"{score:{sign}.6g}").replace("inf", "Inf")


def _plain(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value
