"""Another run as the reference: a trace, or a graph that is run on the same inputs."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from workbench.compare import tolerance as rules
from workbench.compare.difference import measure, why_not_comparable
from workbench.compare.likeness import changed_attributes
from workbench.compare.matching import Pairs, match_tensors
from workbench.compare.reference import Counterpart, Reference, unfinished
from workbench.compare.rows import Match, Skipped
from workbench.compare.scales import stand_ins
from workbench.diagnosis.nonfinite.elements import index_text
from workbench.errors import WorkbenchError
from workbench.graph.graph import Graph
from workbench.graph.loops import Value
from workbench.limits import Limits
from workbench.runtime.job import Job
from workbench.runtime.run import run_job
from workbench.text import names, number, printable, quoted
from workbench.trace.trace import Trace


def paired_inputs(graph: Graph, other: Graph) -> dict[str, str]:
    """The graph's input → the other's. If just one is left on each side, it has been renamed."""
    pairs = {name: name for name in graph.inputs if name in other.inputs}
    sides = (graph, other), (other, graph)
    left = [[name for name in one.inputs if name not in pairs and name not in two.writer] for one, two in sides]
    return pairs | ({left[0][0]: left[1][0]} if len(left[0]) == len(left[1]) == 1 else {})


def inputs_for(graph: Graph, model: Trace) -> dict[str, Any]:
    """The inputs of a run, under the names that another graph has for them."""
    pairs, given, fed = paired_inputs(graph, model.graph), model.inputs, dict[str, Any]()
    for name in graph.inputs:
        if name in pairs:
            fed |= {name: given[pairs[name]]} if pairs[name] in given else {}
        elif name in model.graph.writer:  # The graph is a part of the other.
            fed[name] = model.value(name)
        else:
            raise WorkbenchError(
                f"The two graphs have different inputs: {names(graph.inputs)} against "
                f"{names(model.graph.inputs) or 'none'}. Run each with wb.run, and compare the traces."
            )
    return fed


def run_like(graph: Graph, model: Trace, inputs: Any, limits: Limits) -> Trace:
    """Runs a graph with the backward pass that `model` had, if it had one."""
    seeds, wrt = {}, []
    if backward := model.plan.backward:
        labels = dict(zip(model.graph.output_tensors, model.graph.outputs, strict=True))
        if len(labels) == len(graph.outputs) == 1:
            labels = dict(zip(labels, graph.outputs, strict=True))
        seeds = {labels.get(name, name): seed for name, seed in backward.seed_values().items()}
        renamed = {other: name for name, other in paired_inputs(graph, model.graph).items()}
        wanted = (renamed.get(name, name) for name in backward.wrt)
        wrt = [name for name in wanted if name in graph.sources or name in graph.writer]
    return run_job(Job.of(graph, inputs, seeds or False, wrt or None, None, limits))


def of_trace(subject: Trace, other: Trace) -> Reference:
    pairs = match_tensors(subject, other, paired_inputs(subject.graph, other.graph))
    values: dict[Value, tuple[Value, Match]] = {}
    for name, (twin, how) in pairs.items():
        turns = min(subject.iterations(name), other.iterations(twin))
        values |= {(name, turn): ((twin, turn), how) for turn in range(turns)}
    values |= _gradients(subject, other, pairs)
    weights = [(name, 0) for name in subject.graph.weights if name in other.graph.weights]
    grains = rules.grains(other, {*(twin for twin, _ in values.values()), *weights})
    title = quoted(other.graph.name)
    reference = Reference(title, "the reference has no tensor that stands for it", trace=other)
    reference.shared_weights = frozenset(weights)
    reference.counterparts = {
        value: Counterpart(twin[0], partial(other.recording.load, twin), how, grains.get(twin))
        for value, (twin, how) in values.items()
    }
    _add_stand_ins(reference, subject, other)
    reference.problems = unfinished(other, "reference")
    if other.plan.backward and not subject.plan.backward:
        reference.notes.append("The reference has gradients, and the subject has none to compare. Run it backward.")
    twins = {twin for twin, _ in pairs.values()}
    unmatched = [name for name in subject.graph.output_tensors if name not in pairs]
    others = [name for name in other.graph.output_tensors if name not in twins]
    reference.more_outputs = others
    reference.unused += [Skipped(node=None, tensor=name, reason="only the reference has it") for name in others]
    if unmatched and others:
        reference.problems.append(
            f"The outputs {names(unmatched)} and the reference's {names(others)} could not be matched. Name them alike."
        )
    for name, (twin, _) in pairs.items():
        ours, theirs = subject.iterations(name), other.iterations(twin)
        if ours and theirs and ours != theirs and not reference.problems:
            reference.problems.append(
                f"{quoted(name)} has {ours:,} values in its loop, and the reference's {theirs:,}."
            )
    return reference


def _add_stand_ins(reference: Reference, subject: Trace, other: Trace) -> None:
    counterparts = reference.counterparts
    for name, twin, scale in stand_ins(subject, other):
        if (name, 0) not in counterparts:
            counterparts[name, 0] = Counterpart(twin, partial(other.value, twin), "conversion", rules.QUANTISED)
            reference.scales[name, 0] = scale
    for twin, name, scale in stand_ins(other, subject):
        load = partial(lambda twin, scale: scale.as_floats(other.value(twin)), twin, scale)
        counterparts.setdefault((name, 0), Counterpart(twin, load, "conversion", rules.QUANTISED))


def _gradients(subject: Trace, other: Trace, pairs: Pairs) -> Iterator[tuple[Value, tuple[Value, Match]]]:
    ours, theirs = subject.plan.backward, other.plan.backward
    if ours is None or theirs is None:
        return
    for gradient, (name, turn) in ours.primals.items():
        same: tuple[str, Match] = name if name in subject.graph.weights else "", "name"
        twin, how = pairs.get(name, same)
        if ours.gradients[name, turn] != gradient:  # One reader's part of a sum.
            found = gradient if theirs.primals.get(gradient) == (twin, turn) else None
        else:
            found = theirs.gradients.get((twin, turn))
        if found and how != "conversion" and other.iterations(found):
            yield (gradient, 0), ((found, 0), how)


def what_changed(subject: Trace, other: Trace, node_name: str, counterpart: str, matched: set[str]) -> Iterator[str]:
    """Sentences on how the culprit is written differently in the other graph, whose `matched` tensors were compared."""
    node = subject.graph.by_name[node_name]
    twin = other.graph.writer.get(counterpart) or other.graph.by_name.get(node_name)
    if twin and twin.op != node.op:
        yield f"In the reference, {quoted(counterpart)} comes from {twin.title}."
    if twin is None or twin.op != node.op:
        return
    for before in dict.fromkeys(other.graph.writer.get(name) for name in twin.inputs if name not in matched):
        if before and not matched.isdisjoint(before.inputs):
            yield f"In the reference it comes after {before.title}, which has no counterpart here."
    for key in changed_attributes(node, twin):
        ours, theirs = (_attribute_text(each.attributes.get(key, "left out")) for each in (node, twin))
        if key != "value":
            yield f"Its attribute {printable(key)} is {ours[:80]}, and the reference's is {theirs[:80]}."
    for name, other_name in zip(node.inputs, twin.inputs, strict=False):
        if name in subject.graph.weights and other_name in other.graph.weights:
            weight, expected = subject.value(name), other.value(other_name)
            if why_not_comparable(weight, expected):
                continue
            error = measure(weight, expected)
            if error.relative > rules.relative_tolerance(rules.coarsest(map(rules.grain_of, (weight, expected)))):
                where = " in its shape" if error.index is None else f" at {index_text(error.index)}" * bool(error.index)
                both = f": {number(error.value)} against {number(error.expected)}" if type(error.value) is float else ""
                yield f"Its {subject.graph.source_title(name)} differs from the reference's{where}{both}."


def _attribute_text(value: Any) -> str:
    """ONNX stores a float in 32 bits, so further digits are noise."""
    return f"{value:.7g}" if isinstance(value, float) else printable(repr(value)).strip("'")
