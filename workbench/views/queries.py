"""Answers to what the browser asks when something is selected: too much to send ahead for every node."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError
from workbench.graph.node import GRADIENT_DOMAIN, Node
from workbench.graph.schemas import input_name
from workbench.text import count, number, printable, shape_text
from workbench.views import statistics
from workbench.views.labels import shape_label
from workbench.views.narration import gradient_formula
from workbench.views.subject import Subject

Json = dict[str, Any]

_MOST_LISTED = 24
_LONGEST_ATTRIBUTE = 200


def inspect(subject: Subject, name: str, step: int) -> Json:
    """All about a node, or about an input or weight, except its values."""
    plan = subject.plan
    node = plan.program.by_name.get(name)
    if node is None:
        tensor = plan.program.tensor(name)
        role = plan.graph.source_title(tensor).partition(" ")[0] if tensor in plan.graph.sources else "tensor"
        note = (
            "Generated from a fixed seed, since no inputs were given." if tensor in subject.recording.generated else ""
        )
        return {"title": role, "name": name, "why": [note] if note else [], "tensors": [_listed(subject, role, tensor)]}
    outputs = [("output", output) for output in node.outputs if output]
    inputs = [(input_name(node, index), tensor) for index, tensor in enumerate(node.reads) if tensor]
    gradients = [node] if node.domain == GRADIENT_DOMAIN else _gradient_nodes(subject, node)
    answer: Json = {
        "title": node.op,
        "name": node.name,
        "source": node.source,
        "attributes": []
        if node.domain == GRADIENT_DOMAIN
        else [[key, _attribute(value)] for key, value in node.attributes.items()],
        "tensors": [_listed(subject, *entry) for entry in (*outputs[:_MOST_LISTED], *inputs[:_MOST_LISTED])],
        "formula": gradient_formula(plan, gradients[0]) if gradients else "",
        "why": [],
    }
    if step >= 0:
        trace = subject.trace(step)
        answer["why"] = [trace.why(node.name)]
        if gradients and gradients[0] is not node and trace.why(node.name).state == "done":
            reasons = (trace.why(other.name) for other in gradients[:_MOST_LISTED])
            answer["why"].append(next((why for why in reasons if why.state != "done"), trace.why(gradients[-1].name)))
        answer["kernels"] = [candidate._asdict() for candidate in trace.kernels(node.name)]
    return answer


def tensor(
    subject: Subject, name: str, step: int, gradient: bool, iteration: int | None, at: Sequence[int] | None
) -> Json:
    """One slice of a value or gradient. `at` indexes every axis; its last two place the window of values."""
    trace = subject.trace(step)
    iterations = trace.iterations(name)
    if not iterations and step < 0:
        return {"absent": "It has no value before the run."}
    iteration = None if iteration is None or iteration >= iterations else iteration
    try:
        array = trace.grad(name, iteration) if gradient else trace.value(name, iteration)
    except WorkbenchError as error:
        return {
            "absent": str(error)
            .partition(". ")[0]
            .rstrip(".")
            .replace("was never computed", "is not computed at this step")
            + "."
        }
    if not isinstance(array, np.ndarray):
        return {
            "absent": f"It is a sequence of {count(len(array), 'item')}."
            if isinstance(array, list)
            else "It is no tensor."
        }
    answer: Json = {
        "shape": array.shape,
        "axes": subject.plan.dims._names.of(subject.plan.primal(name)) or [],
        "dtype": str(array.dtype),
        "iterations": iterations,
        "iteration": iterations - 1 if iteration is None else iteration,
    }
    if array.size:
        at = statistics.first_nonfinite(array) if at is None else at
        matrix, index = statistics.plane(array, at[:-2])
        row, column = [0, 0, *at][-2:]
        answer |= {"index": index, "values": statistics.value_window(matrix, row, column)}
        if statistics.is_numeric(array):
            answer |= {"statistics": statistics.statistics(array), "heat": statistics.heat_map(matrix)}
    return answer


def schedule(subject: Subject, phase: str) -> Json:
    slots = subject.trace(subject.last).schedule(phase) if subject.last >= 0 else []
    return {"slots": [[slot.step, slot.early, slot.late] for slot in slots]}


QUERIES: dict[str, Callable[..., Json]] = {"inspect": inspect, "tensor": tensor, "schedule": schedule}


def _gradient_nodes(subject: Subject, node: Node) -> list[Node]:
    nodes = subject.plan.passes.get("backward", ())
    return [other for other in nodes if other.origin == node.name and other.domain == GRADIENT_DOMAIN]


def _listed(subject: Subject, role: str, name: str) -> Json:
    plan = subject.plan
    info = plan.info(name)
    shape = shape_label(info.shape, plan.dims._names.of(plan.primal(name)), brief=False)
    has_gradient = bool(plan.backward and (name, 0) in plan.backward.gradients)
    has_gradient |= bool(plan.backward and name in plan.streams)
    return {"role": role, "name": name, "type": f"{shape} {info.dtype or ''}".strip(), "gradient": has_gradient}


def _attribute(value: Any) -> str:
    if isinstance(value, np.ndarray):
        text = str(value.tolist()) if value.size <= 8 else f"{shape_text(value.shape)} {value.dtype}"
    elif isinstance(value, tuple):
        text = f"[{', '.join(map(_attribute, value[:_LONGEST_ATTRIBUTE]))}]"
    elif hasattr(value, "node"):
        text = f"a graph of {count(len(value.node), 'node')}"
    else:
        text = number(value) if isinstance(value, float) else str(value)
    return printable(text if len(text) <= _LONGEST_ATTRIBUTE else text[:_LONGEST_ATTRIBUTE] + "…")
