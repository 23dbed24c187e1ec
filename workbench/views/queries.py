"""Answers to what the browser asks when something is selected: too much to send ahead for every node."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError
from workbench.graph.graph import Graph
from workbench.graph.node import GRADIENT_DOMAIN, Node
from workbench.graph.schemas import input_name
from workbench.text import count, number, printable, shape_text
from workbench.trace.plan import Plan
from workbench.views import statistics
from workbench.views.labels import shape_label
from workbench.views.narration import gradient_formula
from workbench.views.numbering import Json
from workbench.views.numbers import numbers
from workbench.views.playback import wordings
from workbench.views.scene import Scene, as_text
from workbench.views.subjects.compared import ComparisonSubject
from workbench.views.subjects.gains import MendingSubject
from workbench.views.subjects.subject import Subject
from workbench.views.timetable import live_bytes, schedule

_MOST_LISTED = 24
_LONGEST_ATTRIBUTE = 200


def inspect(subject: Subject, name: str, step: int) -> Json:
    """All about a node, or about an input or weight, except its values."""
    plan = subject.plan
    node = plan.full_graph.by_name.get(name)
    if node is None:
        tensor = plan.full_graph.tensor(name)
        role = plan.graph.source_title(tensor).partition(" ")[0] if tensor in plan.graph.sources else "tensor"
        notes = ["Generated from a fixed seed, since no inputs were given."] * (tensor in subject.recording.generated)
        return {"title": role, "name": name, "why": notes, "tensors": [_listed(plan, role, tensor)]}
    outputs = [("output", output) for output in node.outputs if output]
    inputs = [(input_name(node, index), tensor) for index, tensor in enumerate(node.reads[:_MOST_LISTED]) if tensor]
    is_gradient = node.domain == GRADIENT_DOMAIN
    gradients = [node] if is_gradient else subject.gradient_nodes.get(name)
    return {
        "title": node.op,
        "name": node.name,
        "source": node.source,
        "attributes": [[key, _attribute(value)] for key, value in node.attributes.items() if not is_gradient],
        "tensors": [_listed(plan, *entry) for entry in (*outputs[:_MOST_LISTED], *inputs)],
        "formula": gradient_formula(plan, gradients[0]) if gradients else "",
        "why": subject.why(node, step),
        "kernels": _kernels(subject, node, step),
    }


def tensor(
    subject: Subject,
    name: str,
    step: int,
    gradient: bool,
    iteration: int | None,
    at: Sequence[int] | None,
) -> Json:
    """One slice of a value or gradient. `at` indexes every axis; its last two place the window of values."""
    trace = subject.trace(step)
    iterations = trace.iterations(name)
    if not iterations:
        return {"absent": "It has no value before the run." if step < 0 else "It has no value at this step."}
    iteration = iterations - 1 if iteration is None or iteration >= iterations else iteration
    counts = {"iterations": iterations, "iteration": iteration}
    try:
        array = trace.grad(name, iteration) if gradient else trace.value(name, iteration)
    except WorkbenchError as error:
        reason = str(error).partition(". ")[0].rstrip(".")
        return counts | {"absent": f"{reason.replace('was never computed', 'is not computed at this step')}."}
    if isinstance(array, list):
        return counts | {"absent": f"It is a sequence of {count(len(array), 'item')}."}
    if not isinstance(array, np.ndarray):
        return counts | {"absent": "It is no tensor."}
    return {"axes": trace.dims.names.of(trace.plan.primal(name)) or (), **counts, **statistics.look_at(array, at)}


def measures(subject: Subject, kind: str) -> Json:
    """For each node, the "bytes" that it wrote or the largest "magnitude" among them; None where it wrote nothing."""
    trace = subject.trace(subject.last)

    def measure(node: Node) -> float | str | None:
        values = (trace.value(name, at) for name in node.outputs if name for at in range(trace.iterations(name)))
        arrays = [value for value in values if statistics.is_numeric(value)]
        if kind == "bytes":
            return sum(array.nbytes for array in arrays) if arrays else None
        return statistics.portable(float(np.max(list(map(statistics.magnitude, arrays))))) if arrays else None

    return {"values": list(map(measure, subject.plan.graph.nodes))}


def words(subject: Subject, start: int, last: int) -> Json:
    """The sentences and logs that the scene of a long run leaves out."""
    return {"words": wordings(subject.recording, start, min(last, subject.last))}


def body(subject: Subject) -> Json:
    return {"scene": as_text(Scene(subject).content)}


QUERIES: dict[str, Callable[..., Json]] = {
    query.__name__: query
    for query in (
        inspect,
        tensor,
        schedule,
        live_bytes,
        measures,
        words,
        numbers,
        body,
        Subject.steps,
        ComparisonSubject.difference,
        MendingSubject.trial,
    )
}


def _kernels(subject: Subject, node: Node, step: int) -> list[Json]:
    return [candidate._asdict() for candidate in subject.trace(step).kernels(node.name)]


def _listed(plan: Plan, role: str, name: str) -> Json:
    info = plan.info(name)
    shape = shape_label(info.shape, plan.dims.names.of(plan.primal(name)))
    has_gradient = bool(plan.backward and ((name, 0) in plan.backward.gradients or name in plan.streams))
    return {"role": role, "name": name, "type": f"{shape} {info.dtype or ''}".strip(), "gradient": has_gradient}


def _attribute(value: Any) -> str:
    if isinstance(value, np.ndarray):
        text = str(value.tolist()) if value.size <= 8 else f"{shape_text(value.shape)} {value.dtype}"
    elif isinstance(value, tuple):
        text = f"[{', '.join(map(_attribute, value[:_LONGEST_ATTRIBUTE]))}]"
    elif isinstance(value, Graph):
        text = f"a graph of {count(len(value.nodes), 'node')}"
    else:
        text = number(value) if isinstance(value, float) else str(value)
    return printable(text if len(text) <= _LONGEST_ATTRIBUTE else text[:_LONGEST_ATTRIBUTE] + "…")
