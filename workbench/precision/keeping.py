"""`wb.keep_in_float`: the few layers of a quantised or half-precision model that must stay in float."""

import math
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import onnx
from tqdm.auto import tqdm

from workbench.dims.dims import declaration
from workbench.errors import WorkbenchError
from workbench.formats.onnx.load import load
from workbench.formats.onnx.lowering import means_the_same
from workbench.formats.onnx.save import to_model
from workbench.graph.dtypes import FLOAT32, to_onnx
from workbench.graph.graph import Graph
from workbench.graph.nesting import all_nodes
from workbench.graph.node import Node
from workbench.graph.rewriting import names_in
from workbench.ops.core.ort import Refused
from workbench.precision import notes
from workbench.precision.halving import with_precision
from workbench.precision.layers import Layers, Part, Side
from workbench.precision.mending import Mending, Point, RankedLayer
from workbench.precision.mixture import Mixture, renamed
from workbench.precision.reasons import Reason, reasons
from workbench.precision.scoring import Sample, Scorer, Tensors, real_positions, require_finite
from workbench.precision.search import Search
from workbench.precision.trials import Trials, judge, on_onnxruntime, on_our_engine
from workbench.runtime.inputs.given import fed_inputs
from workbench.text import names, quoted

_TARGETS = {"float16": 40.0, "bfloat16": 26.0}  # An error of 1% and of 5%, as in a comparison.
_TARGET_IF_QUANTISED = 20.0
_SECONDS_BEFORE_A_BAR = 1

_Reasons = Mapping[Part, tuple[Reason, ...]]


def keep_in_float(
    low: Any,
    reference: Any,
    data: Any,
    *,
    target: float | None = None,
    metric: Callable[..., float] | None = None,
    held_out: Any = None,
) -> Mending:
    """Find the fewest layers that must stay in float for a model to reach a target, and mend it.

        result = wb.keep_in_float("model_int8.onnx", "model.onnx", inputs, target=20)
        wb.save(result.graph, "mended.onnx")

    low: a quantised or half-precision model, or "float16" or "bfloat16" to have the reference converted.
    reference: the float model that it was made from. Either model is a graph, a path or an `onnx.ModelProto`.
    data: one set of real inputs, as `wb.run` takes them, or a list or an iterator of such sets.
    target: the least SQNR of the worst output in dB, leaving out padded positions. By default it is 20 for a
        quantised model, 40 for float16 and 26 for bfloat16. With a metric, it is the least value of that.
    metric: `metric(outputs, reference_outputs)` gives a number, higher for better, from two dicts of arrays. It is
        averaged over the sets. If it has a third parameter named `inputs`, it gets those too.
    held_out: more sets, which the search does not see. The mended model must reach the target on them as well.

    An interrupt ends the search, and gives the best that it has found.
    """
    _check_goal(target, metric)
    original = _as_graph(reference, "reference")
    sets = _sets_of(data, original, "data")
    is_a_type = isinstance(low, str) and low in _TARGETS
    lowered = converted(original, low, sets[0]) if is_a_type else _as_graph(low, "low")
    pair = Pair(lowered, original)
    scorer = Scorer(pair.samples(sets, "data"), metric)
    unseen = (
        None if held_out is None else Scorer(pair.samples(_sets_of(held_out, original, "held_out"), "held_out"), metric)
    )
    cuts = pair.cut(scorer.samples[0])
    mixture = Mixture(cuts)
    if not mixture.layers:
        raise WorkbenchError(
            f"No layer of {quoted(lowered.name)} has less precision than in {quoted(original.name)}. "
            "Give the quantised or half-precision model first, and its float original second."
        )
    if target is None:
        targets = (_TARGETS.get(dtype.name, _TARGET_IF_QUANTISED) for dtype in mixture.narrow_types)
        target = min(targets, default=_TARGET_IF_QUANTISED)
    trials = Trials(mixture, scorer)
    if (worst := trials.worst_sample()) is not scorer.samples[0]:
        cuts.original.values.update(
            worst.given, **_ran(cuts.original.graph, worst.given, "data", cuts.original.graph.writer)
        )
    why = {layer: tuple(reasons(layer, cuts)) for layer in mixture.layers}
    exact = notes.without_saturation(cuts.low)
    del cuts  # It holds every tensor of both models.
    return _searched(trials, unseen, float(target), why, original, exact)


def _searched(
    trials: Trials, unseen: Scorer | None, target: float, why: _Reasons, original: Graph, exact: Tensors
) -> Mending:
    mixture, scorer, layers = trials.mixture, trials.scorer, trials.mixture.layers
    verdict = cache(lambda kept: judge(mixture, scorer, kept, trials))
    before, interrupted = verdict(frozenset()), False
    with _progress() as progress:
        search = Search(layers, target, trials.score, lambda kept: verdict(frozenset(kept)).score, progress)
        try:
            search.run()
        except KeyboardInterrupt:
            interrupted = True
    kept = search.best
    after, bare = verdict(frozenset(kept)), mixture.file_bytes([])
    points = {len(some): (score, before.size - bare + mixture.file_bytes(some)) for some, score in search.curve}
    points.setdefault(len(layers), (trials.score(layers), before.size - bare + mixture.file_bytes(layers)))
    points |= {0: (before.score, before.size), len(kept): (after.score, after.size)}

    def ranked(layer: Part) -> RankedLayer:
        gain = search.gains[layer].value if layer in search.gains else math.nan
        nodes, size = tuple(node.name for node in layer.nodes), mixture.added_bytes(layer)
        return RankedLayer(layer.name, layer.nodes[0].op, nodes, gain, layer in kept, size, why[layer])

    def trial(nodes: Iterable[str]) -> Point:
        named = {original.node(name).name for name in nodes}
        chosen = [layer for layer in layers if any(node.name in named for node in layer.nodes)]
        found = judge(mixture, scorer, chosen)
        return Point(len(chosen), found.score.value, found.size)

    graph, floats, unit = mixture.graph(kept), mixture.in_float(kept), "" if scorer.metric else "dB"
    followers = [part for part in mixture.parts if part.kind == "follower" and part in floats]
    return Mending(
        graph=graph,
        reference=original,
        name=mixture.low.name,
        target=target,
        unit=unit,
        before=before.score.value,
        after=after.score.value,
        held_out=judge(mixture, unseen, kept).score.value if unseen else None,
        nodes=[node.name for part in (*kept, *followers) for node in part.nodes if node.name in original.by_name],
        layers=list(map(ranked, kept)),
        ranking=list(map(ranked, search.ranking)),
        curve=[Point(size, points[size][0].value, points[size][1]) for size in sorted(points)],
        interrupted=interrupted,
        notes=(
            *(notes.out_of_reach(mixture) if points[len(layers)][0].value < target > after.score.value else ()),
            *notes.quantised_reference(original),
            *notes.saturation(scorer.samples[0], before, exact),
            *notes.unseen_faults(scorer, after, {layer: why[layer] for layer in layers if layer not in kept}),
            *notes.lowered_again(mixture, kept, graph),
            *notes.how_scored(scorer, before, after, unit),
        ),
        _trial=trial,
    )


class Pair:
    """Inputs and outputs go by name. A converter that renames them keeps their order."""

    def __init__(self, low: Graph, original: Graph) -> None:
        self._low, self._original = low, original
        self._inputs = _paired(low.inputs, original.inputs, "inputs")
        self._outputs = _paired(low.outputs, original.outputs, "outputs")

    def samples(self, sets: list[Any], argument: str) -> list[Sample]:
        given = [fed_inputs(self._original, each) for each in sets]
        places = [f"set {at} of {argument}" if len(sets) > 1 else argument for at in range(len(sets))]
        for inputs, place in zip(given, places, strict=True):
            if inputs.keys() != set(self._original.inputs):
                raise WorkbenchError(
                    f"The model's inputs are {names(self._original.inputs)}, and {place} has {names(inputs) or 'none'}."
                )
        try:
            results = on_onnxruntime(self._original, given)[0]
        except Refused:  # Our engine has other operators, and says better what is wrong with an input.
            results = [_ran(self._original, inputs, place) for inputs, place in zip(given, places, strict=True)]
        samples = []
        for inputs, outputs, place in zip(given, results, places, strict=True):
            fed = fed_inputs(self._low, {ours: inputs[theirs] for ours, theirs in self._inputs.items()})
            expected, counted = (
                {ours: each[theirs] for ours, theirs in self._outputs.items() if theirs in each}
                for each in (outputs, real_positions(self._original, inputs, outputs))
            )
            samples.append(Sample(fed, inputs, expected, counted))
            require_finite(samples[-1], place)
        return samples

    def cut(self, sample: Sample) -> Layers:
        low, original = self._low, _in_opset(self._original, self._low.opsets.get("", 1))
        sides = (
            Side(graph, {**fed, **_ran(graph, fed, "data", graph.writer)})
            for graph, fed in ((low, sample.fed), (original, sample.given))
        )
        outputs = {low.tensor(ours): original.tensor(theirs) for ours, theirs in self._outputs.items()}
        return Layers(next(sides), next(sides), self._inputs, outputs)


def _paired(ours: tuple[str, ...], theirs: tuple[str, ...], what: str) -> dict[str, str]:
    own, spare = ([name for name in one if name not in other] for one, other in ((ours, theirs), (theirs, ours)))
    if own and len(own) != len(spare):
        raise WorkbenchError(
            f"The low model's {what} are {names(ours)}, and the reference's are {names(theirs) or 'none'}. "
            "Give the float model that it was made from."
        )
    return {name: name for name in ours} | dict(zip(own, spare, strict=False))


def _ran(graph: Graph, fed: Tensors, place: str, also: Iterable[str] = ()) -> dict[str, Any]:
    try:
        return on_our_engine(graph, fed, list(also))
    except Refused as refusal:
        raise WorkbenchError(f"{quoted(graph.name)} does not run on {place}: {refusal}") from None


def _in_opset(graph: Graph, opset: int) -> Graph:
    """A file has one opset, and a quantiser may have raised it."""
    if all(node.domain or node.opset >= opset or means_the_same(node, opset) for node in all_nodes(graph.nodes)):
        return graph
    try:
        return replace(load(onnx.version_converter.convert_version(to_model(graph), opset)), files=graph.files)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise WorkbenchError(
            f"The low model has opset {opset}, and ONNX cannot convert the reference to it. Export it with that opset."
        ) from error


def converted(original: Graph, dtype: str, inputs: Any) -> Graph:
    """In half precision, but with the original's output types, so that it can take the original's place."""
    low = with_precision(original, dtype, inputs=inputs)
    taken, opset = (
        names_in(low),
        max(low.opsets.get("", 1), *(node.opset for node in low.nodes if not node.domain), 13 * (dtype == "bfloat16")),
    )
    results = _ran(original, fed_inputs(original, inputs), "data")
    halves = _ran(low, fed_inputs(low, inputs), "data")
    narrowed = {
        tensor: taken.fresh(f"{tensor} as {dtype}")
        for label, tensor in zip(low.outputs, low.output_tensors, strict=True)
        if getattr(results[label], "dtype", None) == FLOAT32 != halves[label].dtype and tensor in low.writer
    }
    everything = {name: name for node in low.nodes for name in (*node.reads, *node.outputs)} | narrowed
    casts = (
        Node(taken.fresh(f"{name} as float32"), "Cast", (half,), (name,), {"to": to_onnx(FLOAT32)}, "", opset)
        for name, half in narrowed.items()
    )
    declared = {
        name: replace(low.declared[name], dtype=FLOAT32)
        for name in (*narrowed, *(label for label, tensor in low.aliases.items() if tensor in narrowed))
        if name in low.declared
    }
    nodes = (*(renamed(node, everything) for node in low.nodes), *casts)
    return replace(low, nodes=nodes, declared={**low.declared, **declared}, opsets={**low.opsets, "": opset})


def _as_graph(model: Any, argument: str) -> Graph:
    if not isinstance(model, Graph | str | os.PathLike | bytes | onnx.ModelProto):
        also = ', or "float16" or "bfloat16"' * (argument == "low")
        raise WorkbenchError(f"{argument} takes a graph or the path of a model{also}, not {type(model).__name__}.")
    graph = model if isinstance(model, Graph) else load(model)
    if loop := next((node for node in graph.nodes if node.is_own("Memorize")), None):
        raise WorkbenchError(f"ONNX has no operator for {loop.title}, so no mended model could be written.")
    return graph


def _check_goal(target: Any, metric: Any) -> None:
    if metric is not None and not callable(metric):
        raise WorkbenchError(f"metric takes a function of the outputs and the reference's outputs, not {metric!r}.")
    if target is None and metric is not None:
        raise WorkbenchError("With a metric, give target too: the least value of it that is good enough.")
    if target is not None and (isinstance(target, bool) or not isinstance(target, numbers.Real) or math.isnan(target)):
        raise WorkbenchError(f"target takes a number, not {target!r}.")


def _sets_of(data: Any, graph: Graph, argument: str) -> list[Any]:
    """A list is several sets, unless it is one array for each input, or the rows of the only input."""
    if isinstance(data, Mapping | str | os.PathLike) or hasattr(data, "shape"):
        return [data]
    items = list(chain(data)) if isinstance(data, Iterable) else []  # A CalibrationDataReader raises in its len().
    if not items:
        raise WorkbenchError(f"{argument} takes real inputs: a dict from names to arrays, or a list of such dicts.")
    if isinstance(items[0], Mapping | str | os.PathLike):
        return items
    if len(graph.inputs) != 1:
        return items if isinstance(items[0], tuple) else [items]
    shape = declaration(graph, graph.inputs[0]).shape
    is_rows = shape is not None and not isinstance(items[0], tuple) and np.ndim(items[0]) == len(shape) - 1
    return [items] if is_rows else items


@contextmanager
def _progress() -> Iterator[Callable[[str, int, int], None]]:
    layout = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}]"  # The stages differ in speed, so no rate is shown.
    with tqdm(total=1, bar_format=layout, delay=_SECONDS_BEFORE_A_BAR, leave=False, disable=None, miniters=0) as bar:

        def show(stage: str, done: int, total: int) -> None:
            bar.set_description(stage, refresh=False)
            bar.total, bar.n, bar.last_print_n = total, done, done
            if widget := getattr(bar, "container", None):  # In a notebook, the bar has a total of its own.
                widget.children[1].max = total
            bar.update(0)

        yield show
