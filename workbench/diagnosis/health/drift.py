"""Vanishing and exploding gradients: a norm that keeps falling or rising from one layer to the one before.

A single jump is no evidence. A mean over a million elements, or a division by 255, scales a gradient and harms nothing.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from workbench.diagnosis.health.flow import Flow, Stop, is_pointwise_activation
from workbench.findings import Finding
from workbench.graph.node import GRADIENT_DOMAIN
from workbench.ops.core import registry
from workbench.text import count, number

# All in powers of ten.
_ALARMING = 4.0
_MOST_FOR_ONE_LAYER = 1.5
_SATURATED = 6.0  # One activation that takes this much is enough.


class _Step(NamedTuple):
    """From the gradient that arrives at one layer to the one that arrives at the layer before it."""

    start: Stop
    end: Stop
    change: float


def drifts(flow: Flow) -> Iterator[Finding]:
    steps = list(_steps(flow))
    for sign in (-1, 1):
        if run := _worst_run(flow, steps, sign):
            yield _finding(flow, run, sign)


def _steps(flow: Flow) -> Iterator[_Step]:
    above: dict[Stop | None, Stop | None] = {None: None}  # A backward node → the last layer that its gradient passed.
    for layer in flow.layers:
        passed, node = [], flow.before(layer)
        while node is not None and node not in above:
            passed.append(node)
            node = flow.before(node)
        above |= dict.fromkeys(passed, start := above[node])
        above[layer] = layer
        # A drop to exactly 0 is no drift. It is reported as parameters with no gradient.
        if start is not None and (change := _change(flow, start, layer)) > -math.inf:
            yield _Step(start, layer, change)


def _change(flow: Flow, start: Stop, end: Stop) -> float:
    """NaN if the gradient was already 0 or not finite at the start."""
    first, last = flow.norm(flow.arriving(start)), flow.norm(flow.arriving(end))
    if not 0 < first < math.inf:
        return math.nan
    return math.log10(last) - math.log10(first) if last else -math.inf


def _worst_run(flow: Flow, steps: Sequence[_Step], sign: int) -> list[_Step]:
    """The stretch of consecutive steps that goes furthest in one direction, if that is alarming."""
    totals: dict[Stop, float] = {}
    last_steps: dict[Stop, _Step] = {}
    for step in steps:
        amount = sign * step.change
        if not (sign < 0 and amount > _SATURATED and _saturates(flow, step)):
            amount = max(-_MOST_FOR_ONE_LAYER, min(amount, _MOST_FOR_ONE_LAYER))
        if (total := totals.get(step.start, 0) + amount) > 0:
            totals[step.end], last_steps[step.end] = total, step
    end = max(totals, key=totals.__getitem__, default=None)
    if end is None or totals[end] < _ALARMING:
        return []
    run = [last_steps[end]]
    while run[-1].start in last_steps:
        run.append(last_steps[run[-1].start])
    # The largest step may be a mere change of scale, so most of the way must have been gone without it.
    largest = max(min(sign * step.change, _MOST_FOR_ONE_LAYER) for step in run)
    is_alarming = totals[end] - largest >= _ALARMING - 1 and sign * _change(flow, run[-1].start, end) >= _ALARMING
    return run[::-1] if is_alarming else []


def _saturates(flow: Flow, step: _Step) -> bool:
    stop, change = _steepest(flow, step, -1)
    return change < -_SATURATED and is_pointwise_activation(stop.origin)


def _steepest(flow: Flow, step: _Step, sign: int) -> tuple[Stop, float]:
    """The node that does the most within a step, and how much."""
    path = [step.end]
    while path[-1] != step.start and (node := flow.before(path[-1])):
        path.append(node)
    changes = [(at, _change(flow, at, later)) for later, at in pairwise(path) if at.node.domain == GRADIENT_DOMAIN]
    known = (entry for entry in changes if not math.isnan(entry[1]))
    return max(known, key=lambda entry: sign * entry[1], default=(step.start, step.change))


def _without_a_false_start(flow: Flow, run: Sequence[_Step], sign: int) -> Sequence[_Step]:
    """A stretch may start with chance, or with a single change of scale such as the mean before a classifier."""
    sizes = [min(sign * step.change, _MOST_FOR_ONE_LAYER) for step in run]
    enough = sum(sizes) / len(sizes) / 2
    run = run[next(at for at, size in enumerate(sizes) if size >= enough) :]
    first, *later = (_steepest(flow, step, sign)[0].origin for step in run)
    recurs = (
        registry.find(first).weighted or is_pointwise_activation(first) or any(node.op == first.op for node in later)
    )
    return run[1:] if later and not recurs else run


def _finding(flow: Flow, run: Sequence[_Step], sign: int) -> Finding:
    run = _without_a_false_start(flow, run, sign)
    stop, change = _steepest(flow, run[0], sign)
    culprit = stop.origin
    ends = run[0].start, run[-1].end
    first, last = (f"{number(flow.norm(flow.arriving(at)))} at {flow.title(at.run, at.origin)}" for at in ends)
    if sign > 0:
        remedy = "Scale the weights down (He or Xavier initialisation), or add normalisation."
    elif registry.find(culprit).saturating or (is_pointwise_activation(culprit) and change < -1):
        remedy = "Use Relu with He initialisation, keep its inputs near 0, or add residual connections."
    else:
        remedy = "Scale the weights up (He or Xavier initialisation), or add normalisation or residual connections."
    kind, moves = ("Exploding", "rises") if sign > 0 else ("Vanishing", "falls")
    message = (
        f"{kind} gradient: its norm {moves} from {first} to {last}, "
        f"{count(len(run), 'layer')} earlier. It begins at {flow.title(stop.run, culprit)}, which multiplies it by "
        f"{number(10 ** min(change, 308))}. {remedy}"
    )
    layers = [flow.outermost(at.run, at.origin) for at in (run[0].start, *(step.end for step in run))]
    path = tuple(dict.fromkeys(layer.outputs[0] for layer in layers if layer.outputs[0]))
    return flow.warning(message, stop.run, culprit, path=path)
