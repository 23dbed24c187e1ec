"""One plain sentence per step: what it did, and why."""

from collections.abc import Iterable, Sequence

from workbench import events
from workbench.autodiff.operators import SEED, ZERO_FILL
from workbench.events import Event, Fired
from workbench.graph.node import GRADIENT_DOMAIN, Node
from workbench.graph.regions import ASSEMBLE, SUM_SLICES
from workbench.text import axes_text, count, listing, quoted, shape_text
from workbench.trace.plan import Plan
from workbench.views.labels import short_name

_MOST_NAMED = 3


def narrate(plan: Plan, log: Sequence[Event], *, is_body: bool = False, is_given: bool = False) -> str:
    """`is_given`: the order is that of another runtime."""
    if not log or log[0].phase == "dims":
        return _wave(log)
    sentences = []
    for event in log:
        if isinstance(event, Fired):
            node = plan.full_graph.by_name[event.node]
            if is_body and node.op == SEED:
                sentences.append(f"The gradient of {_name(node.inputs[0])} comes in from what follows this body.")
            else:
                sentences.append(_forward(node, event) if event.phase == "forward" else _backward(plan, node))
        elif isinstance(event, events.Failed):
            sentences.append(f"It was the turn of {_title(plan.full_graph.by_name[event.node])}, and it could not run.")
        elif isinstance(event, events.NonFinite):
            sentences.append(f"{_name(event.tensor)} holds {'NaN' if event.nans else 'Inf'}.")
        elif isinstance(event, events.Edited):
            sentences.append(f"{_name(event.tensor)} holds the value that you set.")
        elif isinstance(event, events.Started) and event.phase == "forward":
            sentences.append("Nothing has fired yet. A node is ready when every input has C + R ≤ P.")
        elif isinstance(event, events.Finished):
            sentences.append("This run of the body is over." if is_body else f"The {event.phase} pass is finished.")
        elif isinstance(event, events.Stalled) and is_given:
            sentences.append(f"The {event.phase} pass stalls: the given order can be followed no further.")
        elif isinstance(event, events.Stalled):
            sentences.append(f"The {event.phase} pass stalls: no node is ready, and work is left.")
    return " ".join(filter(None, [*sentences, now_ready(log)]))


def now_ready(log: Sequence[Event]) -> str:
    """The end of a step's sentence, which gives the next step away."""
    if not (ready := [event.node for event in log if isinstance(event, events.Ready)]):
        return ""
    begins = any(isinstance(event, events.Started) and event.phase == "backward" for event in log)
    return (
        f"{'For the backward pass,' if begins else 'Now'} {_names(ready)} {'is' if len(ready) == 1 else 'are'} ready."
    )


def _name(name: str) -> str:
    return quoted(short_name(name, 40))


def _names(names: Iterable[str]) -> str:
    return listing(map(_name, dict.fromkeys(names)), _MOST_NAMED)


def _title(node: Node) -> str:
    return f"{short_name(node.op)} {_name(node.name)}"


def _wave(log: Sequence[Event]) -> str:
    shapes = [event for event in log if isinstance(event, events.DimsInferred)]
    named = [event for event in log if isinstance(event, events.AxesNamed)]
    if shapes:
        facts = listing((f"{_name(event.tensor)} is {shape_text(event.shape)}" for event in shapes), _MOST_NAMED)
        return f"{'Shapes travel down' if shapes[-1].node else 'Shapes start at the inputs and weights'}: {facts}."
    if named:
        facts = listing((f"{_name(event.tensor)} is {axes_text(event.axes)}" for event in named), _MOST_NAMED)
        return f"Axis names travel {named[0].direction}: {facts}."
    return "The shapes are worked out."


def _forward(node: Node, event: Fired) -> str:
    needed = [counter for counter in event.counters if counter.required_tokens or counter.required]
    turn = f" (iteration {event.iteration})" if event.iteration or not event.last else ""
    if len(needed) == 1:
        (counter,) = needed
        cause = (
            f"{_name(counter.tensor)} had arrived: C {counter.consumed} + R {counter.required} ≤ P {counter.produced}"
        )
    else:
        cause = f"{_names(counter.tensor for counter in needed)} had arrived" if needed else "it needs no input"
    return f"{_title(node)} fired{turn}, because {cause}."


def _is_a_part(plan: Plan, gradient: str) -> bool:
    return plan.backward is not None and plan.backward.gradients[plan.backward.primals[gradient]] != gradient


def _backward(plan: Plan, node: Node) -> str:
    primals = _names(plan.primal(name) for name in node.outputs)
    if node.domain == GRADIENT_DOMAIN:
        origin = plan.graph.by_name[str(node.origin)]
        if plan.primal(node.outputs[0]) not in origin.reads:
            return f"{_title(origin)} hands its gradient on unchanged, for its slice of {_name(origin.inputs[0])}."
        return f"{_title(origin)} passes the gradient back to {primals}."
    if node.op == SEED:
        start = "the seed that you gave" if node.attributes else "ones"
        return f"The gradient starts at {primals}, as {start}."
    if node.op == ZERO_FILL and _is_a_part(plan, node.outputs[0]):
        return f"The slices that were read do not cover {primals}, so its gradient starts as zeros."
    if node.op == ASSEMBLE:
        return f"The slices read from {primals} do not overlap, so their gradients are laid side by side, with no sum."
    if node.op == SUM_SLICES:
        return f"The reads of {primals} overlap, so its gradient is the sum of their parts, each in its own place."
    if node.op == ZERO_FILL:
        return f"No gradient reaches {primals}, so its gradient is filled with zeros."
    return f"{primals} was used in {count(len(node.inputs), 'place')}, so its gradient is the sum of their parts."
