"""Answers to what the browser asks when something is selected: too much to send ahead for every node."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError
from workbench.graph.dtypes import DType
from workbench.graph.graph import Graph
from workbench.graph.iterations import differentiated_iteration, loop_role
from workbench.graph.node import GRADIENT_DOMAIN, Node
from workbench.graph.schemas import input_name
from workbench.ops.core import registry
from workbench.text import count, number, printable, shape_text
from workbench.trace.trace import Trace
from workbench.views import looks, statistics
from workbench.views.formula import gradient_formula
from workbench.views.labels import shape_label
from workbench.views.numbering import Json
from workbench.views.numbers import numbers
from workbench.views.operands import source, ties
from workbench.views.paging import inside, page
from workbench.views.playback import wordings
from workbench.views.scene import Scene, as_text
from workbench.views.subjects.compared import ComparisonSubject
from workbench.views.subjects.gains import MendingSubject
from workbench.views.subjects.subject import Subject
from workbench.views.timetable import live_bytes, schedule

_MOST_LISTED = 24
_LONGEST_ATTRIBUTE = 200


def inspect(subject: Subject, name: str, step: int, iteration: int | None = None) -> Json:
    """All about a node, or about an input or weight, except its values."""
    plan, recording = subject.plan, subject.recording
    node = plan.full_graph.by_name.get(name)
    if node is None:
        tensor = plan.full_graph.tensor(name)
        role = plan.graph.source_title(tensor).partition(" ")[0] if tensor in plan.graph.sources else "tensor"
        notes = ["Generated from a fixed seed, since no inputs were given."] * (tensor in recording.generated)
        return {"title": role, "name": name, "why": notes, "tensors": [_listed(subject, role, tensor)]}
    written = recording.written_at(next(filter(None, node.outputs), ""))
    fired = written[reached - 1] if (reached := bisect_right(written, step)) else 0
    tied = ties(recording, firing) if (firing := recording.firings[fired]) else {}
    outputs = [_listed(subject, "output", output) for output in node.outputs[:_MOST_LISTED] if output]
    inputs = [
        _listed(subject, input_name(node, index), tensor) | {"ties": tied.get(index, ())}
        for index, tensor in enumerate(node.reads[:_MOST_LISTED])
        if tensor
    ]
    is_gradient = node.domain == GRADIENT_DOMAIN
    gradients = [node] if is_gradient else subject.gradient_nodes.get(name)
    gradients = [each for each in gradients or () if differentiated_iteration(each) == iteration] or gradients
    kernels = recording.candidates[fired] or subject.trace(step).kernels(node.name)
    return {
        "title": node.op,
        "name": node.name,
        "source": node.source,
        "attributes": [[key, _attribute(value)] for key, value in node.attributes.items() if not is_gradient],
        "tensors": outputs + inputs,
        "moves": bool(registry.find(node).moves or loop_role(node)),
        "formula": gradient_formula(plan, gradients[0], recording) if gradients else "",
        "why": subject.why(node, step),
        "kernels": kernels,
    }


def tensor(
    subject: Subject,
    name: str,
    step: int,
    gradient: bool,
    iteration: int | None,
    at: Sequence[int] | None,
) -> Json:
    """A value or gradient, around the element `at`. With no `iteration`, it is the one that was computed last."""
    trace = subject.trace(step)
    iterations = trace.iterations(name)
    if not iterations:
        return {"absent": "It has no value before the run." if step < 0 else "It has no value at this step."}
    if iteration is None or name not in subject.plan.streams:
        iteration = _latest_gradient(trace, name) if gradient else iterations - 1
    counts = {"iterations": iterations, "iteration": iteration}
    if iteration >= iterations:
        return counts | {"absent": f"It has no value for iteration {iteration} at this step."}
    try:
        array = trace.grad(name, iteration) if gradient else trace.value(name, iteration)
    except WorkbenchError as error:
        reason = str(error).partition(". ")[0].rstrip(".")
        return counts | {"absent": f"{reason.replace('was never computed', 'is not computed at this step')}."}
    if isinstance(array, list):
        return counts | {"absent": f"It is a sequence of {count(len(array), 'item')}."}
    if not isinstance(array, np.ndarray):
        return counts | {"absent": "It is no tensor."}
    seen = counts | {"axes": trace.dims.names.of(trace.plan.primal(name)) or (), "shape": array.shape}
    if array.size:
        index = looks.element(array, at)
        seen |= looks.look_at(array, index) | {"next": looks.next_nonfinite(array, index)}
    return seen | ({"statistics": statistics.statistics(array)} if array.size and statistics.is_numeric(array) else {})


def _latest_gradient(trace: Trace, name: str) -> int:
    """The backward pass takes the iterations from last to first."""
    gradients, iterations = trace.plan.backward.gradients if trace.plan.backward else {}, trace.iterations(name)
    known = (at for at in range(iterations) if (name, at) in gradients and trace.iterations(gradients[name, at]))
    return next(known, iterations - 1)


def measures(subject: Subject, kind: str) -> Json:
    """For each node, the "bytes" that it wrote or the largest "magnitude" among them; None where it wrote nothing."""
    recording, last = subject.recording, subject.trace(subject.last).step

    def measure(node: Node) -> float | str | None:
        written = ((name, at) for name in node.outputs for at in range(bisect_right(recording.written_at(name), last)))
        arrays = list(filter(statistics.is_numeric, map(recording.load, written)))
        if kind == "bytes":
            return sum(array.nbytes for array in arrays) if arrays else None
        sizes = sorted(map(statistics.magnitude, arrays), key=lambda size: (math.isnan(size), size))
        return statistics.portable(sizes[-1]) if sizes else None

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
        source,
        schedule,
        live_bytes,
        measures,
        words,
        numbers,
        body,
        page,
        inside,
        Subject.steps,
        ComparisonSubject.difference,
        MendingSubject.trial,
    )
}


def _listed(subject: Subject, role: str, name: str) -> Json:
    """Its shape is that of its first value, if it has had one."""
    plan = subject.plan
    info = plan.info(name)
    shape = getattr(subject.recording.values.get((name, 0)), "shape", None)
    label = shape_label(info.shape, plan.dims.names.of(plan.primal(name)))
    has_gradient = bool(plan.backward and ((name, 0) in plan.backward.gradients or name in plan.streams))
    described = f"{label} {_dtype_name(info.dtype)}".strip()
    return {"role": role, "name": name, "type": described, "shape": shape, "gradient": has_gradient}


@cache
def _dtype_name(dtype: DType | None) -> str:
    """NumPy takes long to spell it."""
    return str(dtype or "")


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
