"""Another run as the reference: a trace, or a graph that is run on the same inputs."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from workbench.autodiff.operators import SEED
from workbench.diagnosis.reasons import index_text
from workbench.errors import WorkbenchError
from workbench.graph.graph import Graph
from workbench.graph.loops import Value
from workbench.limits import Limits
from workbench.runtime.job import Job
from workbench.runtime.run import run_job
from workbench.text import names, number, printable, quoted
from workbench.trace.trace import Trace
from workbench.verify import tolerance as rules
from workbench.verify.difference import measure
from workbench.verify.excuses import why_not_comparable
from workbench.verify.matching import Pairs, changed_attributes, match_tensors
from workbench.verify.reference import Counterpart, Reference, unfinished
from workbench.verify.rows import Match


def paired_inputs(graph: Graph, other: Graph) -> dict[str, str]:
    """The graph's input → the other's. If just one is left on each side, it has been renamed."""
    pairs = {name: name for name in graph.inputs if name in other.inputs}
    left = [[name for name in each.inputs if name not in pairs] for each in (graph, other)]
    return pairs | ({left[0][0]: left[1][0]} if len(left[0]) == len(left[1]) == 1 else {})


def run_like(graph: Graph, model: Trace, inputs: Mapping[str, Any], limits: Limits) -> Trace:
    """Runs a graph as `model` was run, backward too. `inputs` go by the names of the model's graph."""
    pairs = paired_inputs(graph, model.graph)
    fed = {name: inputs[other] for name, other in pairs.items() if other in inputs}
    for name in graph.inputs:
        if name not in pairs and name in graph.cuts and name in model.graph.writer:
            fed[name] = model.value(name)
        elif name not in pairs:
            raise WorkbenchError(
                f"The two graphs have different inputs: {names(graph.inputs)} against "
                f"{names(model.graph.inputs) or 'none'}. Run each with wb.run, and compare the traces."
            )
    seeds: Any = False
    if model._plan.backward is not None:
        given = {firing.reads[0]: firing.writes[0] for firing in rules.firings(model) if firing.node.is_own(SEED)}
        labels = dict(zip(model.graph.output_tensors, model.graph.outputs, strict=True))
        seeds = {
            labels.get(read[0], read[0]): model._recording.load(seed) for read, seed in given.items() if read and seed
        }
        if len(seeds) == len(graph.outputs) == 1 and not seeds.keys() & graph.writer.keys():
            seeds = dict(zip(graph.outputs, seeds.values(), strict=True))
    renamed = {other: name for name, other in pairs.items()}
    wanted = [renamed.get(name, name) for name in model._plan.backward.wrt] if model._plan.backward else []
    wrt = [name for name in wanted if name in graph.sources or name in graph.writer] if seeds else []
    return run_job(Job.of(graph, fed, seeds or False, wrt or None, None, limits))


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
        value: Counterpart(twin[0], partial(other._recording.load, twin), how, grains.get(twin))
        for value, (twin, how) in values.items()
    }
    reference.problems = unfinished(other, "reference")
    twins = {twin for twin, _ in pairs.values()}
    unmatched = [name for name in subject.graph.output_tensors if name not in pairs]
    if unmatched and (others := [name for name in other.graph.output_tensors if name not in twins]):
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


def _gradients(subject: Trace, other: Trace, pairs: Pairs) -> Iterator[tuple[Value, tuple[Value, Match]]]:
    ours, theirs = subject._plan.backward, other._plan.backward
    if ours is None or theirs is None:
        return
    for gradient, (name, turn) in ours.primals.items():
        twin, how = (name, "name") if name in subject.graph.weights else pairs.get(name, ("", "name"))
        if ours.gradients[name, turn] != gradient:  # One reader's part of a sum.
            found = gradient if theirs.primals.get(gradient) == (twin, turn) else None
        else:
            found = theirs.gradients.get((twin, turn))
        if found and how != "conversion" and other.iterations(found):
            yield (gradient, 0), ((found, 0), how)


def what_changed(subject: Trace, other: Trace, node_name: str, counterpart: str) -> Iterator[str]:
    """Sentences on how the culprit is written differently in the other graph."""
    node = subject.graph.by_name[node_name]
    twin = other.graph.writer.get(counterpart) or other.graph.by_name.get(node_name)
    if twin and twin.op != node.op:
        yield f"In the reference, {quoted(counterpart)} comes from {twin.title}."
    if twin is None or twin.op != node.op:
        return
    for key in changed_attributes(node, twin):
        ours, theirs = (printable(repr(each.attributes.get(key, "left out"))).strip("'") for each in (node, twin))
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
