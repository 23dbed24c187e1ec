"""`wb.compare_generation`: both sides take each step on the same tokens, and only one that stands out is traced."""

import copy
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from numbers import Real
from operator import ne
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workbench.compare.compare import compare_runs
from workbench.compare.comparison import Comparison, Status
from workbench.compare.difference import Difference, measure
from workbench.compare.tolerance import LEAST_SQNR, grain_of, relative_tolerance
from workbench.errors import WorkbenchError, is_whole
from workbench.generation.conventions import ENCODED, Ports, is_chosen, is_cross, likeliest, needs_encoder
from workbench.generation.decoders import (
    Cache,
    Decoder,
    GraphDecoder,
    TransformersDecoder,
    encoded,
    graphs_of,
    is_transformers,
)
from workbench.generation.divergence import GenerationComparison, kl_divergence
from workbench.generation.repairs import Edits, narrowed
from workbench.generation.uncached import as_one_step, has_same_steps, newest_result
from workbench.graph.dtypes import FLOAT32, Array, converted
from workbench.graph.graph import Graph
from workbench.graph.nesting import all_nodes
from workbench.graph.node import Node
from workbench.graph.order import needed_for
from workbench.limits import DEFAULT_LIMITS, Limits
from workbench.ops.core.ort import Refused
from workbench.runners.own_engine import run_of
from workbench.runners.runtimes import RUNTIMES, graph_of_session, is_session
from workbench.runtime.job import Job
from workbench.runtime.run import run_for_outputs, run_job
from workbench.text import count, names, quoted, shape_text, suggestion

_STANDS_OUT = 2  # Times the largest error that a full comparison has put down to rounding.
_JUMP = 4  # An error this many times another has a cause of its own.
_MENDED = 20  # A change that divides the error by this has met the fault.
_ALIKE = 10.0  # In dB. Two caches that are further apart are not one tensor with two roundings.
_DRIFT = 10  # Times the tolerance of one node, for what all steps may add up to.
_COUNTING_TYPES = (np.int64, np.int32, np.bool_)


def compare_generation(
    subject: Any,
    reference: Any,
    prompt: Any,
    steps: int,
    *,
    inputs: Mapping[str, Any] | None = None,
    state: Mapping[str, str] | None = None,
    continuation: Any = None,
    tolerance: float | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> GenerationComparison:
    """Generate with two models side by side, and find the first step at which they differ, and its node.

    subject: a decoder as a graph or a path; a pair of them, for the prompt and for later steps; or an export's folder.
    reference: another such model; a `transformers` module; "uncached", for the subject itself on the whole sequence;
        "onnxruntime", "openvino" or your own session; or a function or module with the subject's inputs and outputs.
    prompt: token ids, or a batch of equally long rows of them. For a model that takes floats, one chunk for each step.
    steps: how many. Step 0 is the prompt, and each later one feeds both sides the reference's likeliest token.
    inputs: values for other inputs, such as "encoder_hidden_states" or the encoder's own, or the first of a state.
    state: input → the output that feeds it in the next step, where they are not named "past..." and "present...".
    continuation: the tokens to feed after the prompt, in place of the likeliest.
    tolerance: as in `wb.compare`.

    A difference does not raise: see `.status`, `.step` and `.comparison`, or print the result.
    """
    if not is_whole(steps) or steps < 1:
        raise WorkbenchError(f"steps is a whole number, 1 or more, not {steps!r}.")
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= float(tolerance) < math.inf):
        raise WorkbenchError(f"tolerance must be a finite number, 0 or more, not {tolerance!r}.")
    ours, theirs, notes = _decoders(subject, reference, inputs, state, limits)
    with closing(theirs):
        chunks, is_flat = _chunks(ours.first, prompt, continuation, int(steps))
        result = _Lockstep(ours, theirs, tolerance, limits, notes).run(chunks, int(steps))
    return replace(result, tokens=result.tokens[0]) if is_flat else result


class _Moment(NamedTuple):
    """All that it takes to run a step again."""

    chunks: tuple[Array, ...]
    ours: Cache
    theirs: Cache

    @property
    def step(self) -> int:
        return len(self.chunks) - 1

    def alike(self) -> dict[str, Array]:
        """The reference's slots, where they hold what ours do."""
        ours, theirs = self.ours.arrays, self.theirs.arrays
        return {
            slot: theirs[slot] for slot in ours if slot in theirs and measure(ours[slot], theirs[slot]).sqnr > _ALIKE
        }


class _Lockstep:
    """The results decide. The caches only help to say where, since two models may rightly keep theirs differently."""

    def __init__(
        self, ours: GraphDecoder, theirs: Decoder, tolerance: float | None, limits: Limits, notes: list[str]
    ) -> None:
        self._ours, self._theirs, self._tolerance, self._limits, self._notes = ours, theirs, tolerance, limits, notes
        self._takes_floats = ours.first.takes_floats
        self._is_own_reference = isinstance(theirs, GraphDecoder) and theirs.first is ours.first and theirs.whole
        self._bar = min(relative_tolerance(FLOAT32), math.inf if tolerance is None else tolerance)
        self._highest: dict[str, float] = {}  # The largest error of each slot so far.
        self._jump: tuple[_Moment, list[str]] | None = None  # The latest step at which some of those jumped.
        self._found: tuple[int, Comparison] | None = None
        self._doubts: list[str] = []

    def run(self, given: Sequence[Array], steps: int) -> GenerationComparison:
        at, rows = _Moment((given[0],), Cache(), Cache()), list[tuple[float, float, float]]()
        while True:
            try:
                expected, theirs = self._theirs.advance(at.theirs, at.chunks)
            except Refused as refused:
                self._doubts.append(f"At step {at.step} the reference {_clause(refused)}.")
                break
            actual, ours = self._advanced(at.ours, at.chunks)
            error, logits = self._error(actual, expected, at), next(iter(expected.values()))
            if self._found is None and error.relative > self._bar:
                self._look_into(at, error, expected)
            if not actual:
                break
            rows.append((error.relative, *self._distributions(next(iter(actual.values())), logits)))
            if any(_hides_differences(expected[name]) for name in self._pairs(actual, expected).values()):
                self._doubts.append(f"At step {at.step} the reference gives NaN or Inf, which hides any difference.")
                break
            if len(rows) == steps:
                self._weigh(expected, actual, steps)
                break
            if self._found is None:
                self._watch(at, ours, theirs)
            chunk = given[len(rows)] if len(rows) < len(given) else likeliest(logits)
            at = _Moment((*at.chunks, chunk), ours, theirs)
        step, comparison = self._found or (None, None)
        status: Status = "differs" if comparison else "inconclusive" if self._doubts or len(rows) < steps else "agrees"
        errors, divergence, agreement = np.array(rows).reshape(-1, 3).T
        return GenerationComparison(
            subject=quoted(self._ours.later.graph.name),
            reference=self._theirs.title,
            status=status,
            step=step,
            comparison=comparison,
            tokens=_stacked(at.chunks) if self._takes_floats else np.concatenate(at.chunks, 1),
            errors=errors,
            divergence=divergence,
            agreement=agreement,
            problems=tuple(self._doubts),
            notes=tuple(self._notes),
        )

    def _advanced(self, cache: Cache, chunks: Sequence[Array]) -> tuple[dict[str, Array], Cache]:
        """A subject that stops gives no results. Its trace will say why."""
        try:
            return self._ours.advance(cache, chunks)
        except Refused:
            return {}, cache

    def _pairs(self, actual: Iterable[str], expected: Iterable[str]) -> dict[str, str]:
        """Our result → theirs: the first ones, the others by name, and then in order if as many are left."""
        (first, *others), (their_first, *their_others) = actual, expected
        pairs = {first: their_first} | {name: name for name in others if name in their_others}
        ours, theirs = ([name for name in side if pairs.get(name) != name] for side in (others, their_others))
        return pairs | dict(zip(ours, theirs, strict=True)) if len(ours) == len(theirs) else pairs

    def _error(self, actual: Mapping[str, Array], expected: Mapping[str, Array], at: _Moment) -> Difference:
        if not actual:
            return Difference(math.inf, math.inf, 0.0, -math.inf)
        errors = []
        for number, (name, other) in enumerate(self._pairs(actual, expected).items()):
            ours, theirs = actual[name], expected[other]
            if number == 0 and not self._takes_floats:
                if is_chosen(ours) != is_chosen(theirs):
                    raise WorkbenchError("One side gives token ids, and the other logits. Let both give logits.")
                # Some models give the logits of only the last position.
                kept = 1 if 1 in (ours.shape[1], theirs.shape[1]) else at.chunks[-1].shape[1]
                ours, theirs = ours[:, -kept:], theirs[:, -kept:]
            elif self._theirs.whole and (cut := newest_result(theirs, ours.shape, *self._lengths(at))) is not None:
                theirs = cut
            elif self._ours.whole and (cut := newest_result(ours, theirs.shape, *self._lengths(at))) is not None:
                ours = cut
            errors.append(measure(ours, theirs))
        return max(errors, key=lambda error: error.relative)

    def _lengths(self, at: _Moment) -> tuple[int, int]:
        """Of the newest chunk, and of all."""
        sizes = [chunk.shape[self._ours.first.time_axis if self._takes_floats else 1] for chunk in at.chunks]
        return sizes[-1], sum(sizes)

    def _distributions(self, ours: Array, theirs: Array) -> tuple[float, float]:
        """For the next token: the largest divergence in the batch, and the share of it with the same likeliest."""
        if self._takes_floats or is_chosen(ours) or ours[:, -1].shape != theirs[:, -1].shape:
            return math.nan, math.nan
        ours, theirs = ours[:, -1].astype(float), theirs[:, -1].astype(float)
        is_same = (ours.argmax(-1) == theirs.argmax(-1)) & ~np.isnan(ours).any(-1)
        return float(kl_divergence(theirs, ours).max()), float(is_same.mean())

    def _watch(self, at: _Moment, ours: Cache, theirs: Cache) -> None:
        shared = [
            slot for slot in ours.arrays if slot in theirs.arrays and ours.arrays[slot] is not at.ours.arrays.get(slot)
        ]
        errors = {slot: measure(ours.arrays[slot], theirs.arrays[slot]).relative for slot in shared}
        if jumped := [slot for slot in shared if errors[slot] > max(self._bar, _JUMP * self._highest.get(slot, 0))]:
            self._jump = at, jumped
        self._highest |= {slot: max(error, self._highest.get(slot, 0)) for slot, error in errors.items()}

    def _look_into(self, at: _Moment, error: Difference, expected: Mapping[str, Array]) -> None:
        if self._jump:
            earlier, slots = self._jump
            mended = Cache({**at.ours.arrays, **{slot: at.theirs.arrays[slot] for slot in slots}})
            is_cause = _JUMP * self._error(self._advanced(mended, at.chunks)[0], expected, at).relative < error.relative
            if is_cause and (comparison := self._compared(earlier, slots, expected)).status == "differs":
                self._found = earlier.step, comparison
                self._notes.append(
                    f"Step {earlier.step} writes a wrong cache, which shows in the results of step {at.step}."
                )
                return
        comparison = self._compared(at, (), expected)
        # In a deep model the values may not lead back to the fault. Slots that were alike so far mark each layer.
        if comparison.status == "differs" and comparison.culprit is None:
            written = self._ours.ports(at.chunks).writes
            marks = [slot for slot in at.alike() if slot in written and not is_cross(slot)]
            marked = self._compared(at, marks, expected) if marks else comparison
            comparison = marked if marked.culprit else comparison
        allowed = min(_DRIFT * max((row.tolerance for row in comparison.rows), default=0), 10 ** (-LEAST_SQNR / 20))
        if comparison.ok and 10 ** (-error.sqnr / 20) > (allowed if self._tolerance is None else self._tolerance):
            problem = (
                "No node differs when this step starts from the reference's cache. But the errors of earlier steps "
                f"add up: on its own cache, the subject's results have an SQNR of {error.sqnr:.1f} dB."
            )
            comparison = replace(comparison, status="differs", problems=(problem,))
        if comparison.status != "differs":
            self._bar = _STANDS_OUT * error.relative
            self._doubts += [f"At step {at.step}: {problem}" for problem in comparison.problems if not comparison.ok]
        elif self._is_own_reference and (_blames_a_moving_scale(comparison) or self._looks_ahead(at, error, expected)):
            cause = "Without a cache, too, later input changes the results for earlier input."
            advice = "A wrong mask does that, and so does dynamic quantisation. Another reference can tell where."
            blank: dict[str, Any] = {"culprit": None, "suspects": (), "source": None, "_blame": "it is not causal"}
            self._found = at.step, replace(comparison, **blank, _causes=(cause,), notes=(advice,))
        else:
            self._found = at.step, self._narrowed(comparison, at, expected)

    def _looks_ahead(self, at: _Moment, error: Difference, expected: Mapping[str, Array]) -> bool:
        """Then no cache can be right, so the nodes that keep it are not to blame."""
        now = next(iter(expected.values()))
        if self._takes_floats or not at.step or now.shape[1] != self._lengths(at)[1]:
            return False
        before = next(iter(self._theirs.advance(Cache(), at.chunks[:-1])[0].values()))
        return measure(before, now[:, : before.shape[1]]).relative > max(_JUMP * self._bar, error.relative / _JUMP)

    def _narrowed(self, comparison: Comparison, at: _Moment, expected: Mapping[str, Array]) -> Comparison:
        if self._takes_floats or comparison.culprit is None or not comparison.trace.ok:
            return comparison
        ports, fed = self._ours.ports(at.chunks), self._ours.feed({**at.ours.arrays, **at.alike()}, at.chunks)
        job = Job.of(ports.graph, fed, False, None, None, self._limits)

        def error(edits: Edits) -> float:
            outputs = run_for_outputs(job.edited(edits))[0]
            if not outputs.keys() >= set(ports.results):
                return math.inf
            return self._error(ports.results_in(outputs), expected, at).relative

        (new, total), mended = self._lengths(at), error({}) / _MENDED
        carriers = [ports.sequence, *ports.reads.values(), *ports.given]
        return narrowed(
            comparison, run_of(comparison.trace), carriers, total - new, total, lambda edits: error(edits) < mended
        )

    def _compared(self, at: _Moment, slots: Sequence[str], expected: Iterable[str]) -> Comparison:
        """One step in full, with these slots among its outputs. It starts from their cache, to inherit no error."""
        ports, lent = self._ours.ports(at.chunks), at.alike()
        fed, graph = self._ours.feed({**at.ours.arrays, **lent}, at.chunks), ports.graph
        (first, _), *others = self._pairs(ports.results, expected).items()
        outputs = {"": first, **{other: name for name, other in others}, **{slot: ports.writes[slot] for slot in slots}}
        is_mirror = isinstance(self._theirs, GraphDecoder) and self._theirs.engine is not None
        graph = graph if is_mirror else replace(graph, outputs=tuple(dict.fromkeys(outputs.values())))
        trace = run_job(Job.of(graph, fed, False, None, None, self._limits))
        run = self._theirs.record(at.theirs, at.chunks, trace, outputs)
        step = run_of(trace)
        if not has_same_steps(run, step):  # Sizes, positions and masks are small numbers, and equal by chance.
            counts = (at for at in run.maker if getattr(run.tensors.get(at), "dtype", None) in _COUNTING_TYPES)
            run.tensors |= {at: None for at in counts if at not in run.outputs.values()}
        if self._theirs.whole and not self._ours.whole:
            run = as_one_step(run, step, [ports.sequence, *ports.reads.values()], *self._lengths(at))
        whole, own = run.output(first), trace.outputs.get(first)
        if not self._takes_floats and np.ndim(whole) == 3 and own is not None and whole[:, -1].size == own.size:
            run.tensors[run.outputs[first]] = whole[:, -1].reshape(own.shape)  # The subject gives only the last.
            run.delivered = {label: array for label, array in run.delivered.items() if label != first}
        if not is_mirror:
            given = [address for address in run.inputs.values() if address in run.tensors]
            equals = ((name, address) for name in fed for address in given if run.shape(address) == fed[name].shape)
            run.inputs = {name: address for name, address in equals if np.array_equal(fed[name], run.value(address))}
        comparison = compare_runs(trace, run, fed, self._tolerance)
        # Without a cache, the same nodes write the reference's, so that it vouches for nothing.
        unchecked = [slot for slot in at.ours.arrays if slot not in lent or self._is_own_reference]
        return _with_writers(comparison, ports, self._ours.ports(at.chunks[:-1]), unchecked)

    def _weigh(self, expected: Mapping[str, Array], actual: Mapping[str, Array], steps: int) -> None:
        """What the last step shows about how much the agreement is worth."""
        logits = next(iter(expected.values()))
        if steps == 1 and self._is_own_reference:
            self._doubts.append("On the prompt both sides are the same run. Take 2 steps or more.")
        elif steps == 1 and not (self._ours.whole or self._found):
            self._notes.append("One step reads no cache. Take more to check it.")
        if logits.size > 1 and (logits == logits.flat[0]).all() and not (self._takes_floats or is_chosen(logits)):
            self._doubts.append("The logits are all equal, which would hide any difference.")
        if not any(result.size for result in expected.values()):
            self._doubts.append("The results are empty, which would hide any difference.")
        if unchecked := [name for name in actual if name not in self._pairs(actual, expected)]:
            # A transformers module is asked for nothing but its logits.
            told = self._notes if isinstance(self._theirs, TransformersDecoder) else self._doubts
            told.append(f"The reference does not give {names(unchecked)}, so that was not compared.")


def _hides_differences(result: Array) -> bool:
    """A few infinite logits only rule their tokens out."""
    return bool(grain_of(result) and result.size and (np.isnan(result).any() or not np.isfinite(result).any()))


def _blames_a_moving_scale(comparison: Comparison) -> bool:
    """It is taken from all the tokens at hand, so it rightly differs without a cache, and hides any later fault."""
    nodes = all_nodes(comparison.trace.graph.nodes)
    return any(node.name == comparison.culprit and node.op.startswith("DynamicQuantize") for node in nodes)


def _stacked(chunks: Sequence[Array]) -> Array:
    is_ragged = len({chunk.shape for chunk in chunks}) > 1
    return np.fromiter(chunks, object) if is_ragged else np.stack(chunks)


def _with_writers(comparison: Comparison, reading: Ports, writing: Ports, slots: Sequence[str]) -> Comparison:
    """A node that reads one of these slots may pass on a fault.

    So those that serve only to write the slot are suspects, and so are those that work on it alone on its way there.
    """
    blamed = {comparison.culprit, *comparison.suspects}
    read = {name for node in all_nodes(reading.graph.nodes) if node.name in blamed for name in node.inputs}
    on_the_way = []
    for node in reversed(_of_the_cache_alone(reading, slots)):
        if node.name not in blamed and not read.isdisjoint(node.outputs):
            on_the_way.append(node.name)
            read.update(node.inputs)
    slots = [slot for slot in slots if reading.reads.get(slot) in read and slot in writing.writes]
    if not slots or comparison.culprit is None:
        return comparison
    graph, written = writing.graph, [writing.writes[slot] for slot in slots]
    for_cache, for_results = (needed_for(graph, [*map(graph.tensor, ends)]) for ends in (written, writing.results))
    writers = [node.name for node in graph.nodes if node in for_cache and node not in for_results] + on_the_way
    note = f"It reads the cache, so the fault may also be in how the step before wrote {names(written)}."
    return replace(
        comparison,
        suspects=tuple(dict.fromkeys([*writers, *comparison.suspects])),
        notes=(*comparison.notes, note),
        _blame=f"{comparison._blame.replace('the culprit is', 'the fault is in', 1)}, or in the cache that it reads",
    )


def _of_the_cache_alone(ports: Ports, slots: Sequence[str]) -> list[Node]:
    """The nodes that take values from these slots, and nothing from the newest chunk."""
    old, new = {ports.reads[slot] for slot in slots if slot in ports.reads}, {ports.sequence}
    nodes = []
    for node in (node for node in ports.graph.nodes if node.op not in ("Shape", "Size")):
        if not new.isdisjoint(node.inputs):
            new.update(filter(None, node.outputs))
        elif not old.isdisjoint(node.inputs):
            old.update(filter(None, node.outputs))
            nodes.append(node)
    return nodes


def _clause(refused: Refused) -> str:
    text = str(refused)
    return text if text.startswith(("raised", "has ", "does ", "gives ")) else f"cannot run: {text}"


def _decoders(
    subject: Any, reference: Any, inputs: Any, state: Any, limits: Limits
) -> tuple[GraphDecoder, Decoder, list[str]]:
    """Both sides, and notes on them."""
    if (graphs := graphs_of(subject)) is None:
        raise WorkbenchError(
            "The subject is a graph, the path of a model or its folder, or a pair of models, "
            f"not {type(subject).__name__}. A module or a session can be the reference."
        )
    if not isinstance(inputs, Mapping | None) or not isinstance(state, Mapping | None):
        raise WorkbenchError("inputs maps names to arrays, and state maps inputs to the outputs that feed them.")
    given = {name: converted(value, None, f"The input {quoted(str(name))}") for name, value in (inputs or {}).items()}
    notes = []
    if is_transformers(reference) and reference.dtype.itemsize < 4:  # Its own rounding would pass for a fault.
        notes.append(f"The module's weights are {str(reference.dtype).removeprefix('torch.')}. A copy ran in float32.")
        reference = copy.deepcopy(reference).float()
    if any(name not in given for name in needs_encoder(graphs[0])):
        given, encoder = encoded(graphs[0], reference, given, limits)
        notes.append(f"Both decoders were given the output of {encoder}. Check the encoder itself with wb.compare.")
    word = _word(reference)
    others = None if word else graphs_of(graph_of_session(reference) if is_session(reference) else reference)
    pairs = _state([*graphs, *(others or ())], given, state or {})
    ports = [Ports(graph, pairs, given, limits) for graph in graphs]
    ours, is_engine = GraphDecoder(ports, limits), word or is_session(reference) or callable(reference)
    if word == "uncached":
        if ours.whole:
            raise WorkbenchError(f"{ours.title} reads no cache that is known. Name it with state={{input: output}}.")
        if all(isinstance(size, int) for size in ports[0].shape):
            raise WorkbenchError(
                f"{quoted(ports[0].sequence)} is always {shape_text(ports[0].shape)}, so the model cannot run on the "
                "whole sequence. Make its time axis dynamic, or give another reference."
            )
        return ours, GraphDecoder(ports, limits, uncached=True), notes
    if is_transformers(reference):
        if ports[0].takes_floats or (reference.config.is_encoder_decoder and ENCODED not in given):
            raise WorkbenchError("A transformers module is given token ids, and an encoder's output if it has one.")
        return ours, TransformersDecoder(reference, given, limits), notes
    if others is None and not is_engine:
        kinds = 'a model, a transformers module, "uncached", a runtime, a session or a function'
        raise WorkbenchError(f"The reference is {kinds}, not {type(reference).__name__}.")
    own = [Ports(graph, pairs, given, limits) for graph in others] if others else ports
    first, *rest = ports[0].results
    for each in own if others else ():  # The first results are paired, so a name must not lie elsewhere.
        each.results.sort(key=lambda name: (name != first, name in rest))
    return ours, GraphDecoder(own, limits, reference if is_engine else None), notes


def _word(reference: Any) -> str:
    """Nothing if the reference is a path, or no text."""
    words = ("uncached", *RUNTIMES)
    if isinstance(reference, str) and reference not in words and reference.isalpha() and not Path(reference).exists():
        raise WorkbenchError(f"There is no file {quoted(reference)}. The references to name are {names(words)}.")
    return reference if isinstance(reference, str) and reference in words else ""


def _state(graphs: Sequence[Graph], given: Mapping[str, Array], state: Mapping[str, str]) -> dict[str, str]:
    """Input → output, whichever way round they were given. It also checks the names in `given`."""
    inputs, outputs = (
        {name: None for graph in graphs for name in getattr(graph, role)} for role in ("inputs", "outputs")
    )
    pairs = dict((one, other) if one in inputs else (other, one) for one, other in state.items())
    wanted = [
        ("input", name, inputs) for name in (*pairs, *(name for name in given if not str(name).startswith("encoder_")))
    ]
    for role, name, known in (*wanted, *(("output", name, outputs) for name in pairs.values())):
        if name not in known:
            raise WorkbenchError(f"The model has no {role} {quoted(str(name))}.{suggestion(name, known)}")
    return pairs


def _chunks(ports: Ports, prompt: Any, continuation: Any, steps: int) -> tuple[list[Array], bool]:
    """Those that are known beforehand, and whether the prompt is one flat row of tokens."""
    if isinstance(prompt, Mapping) and "input_ids" in prompt:  # What a tokenizer returns.
        if not np.all(converted(prompt.get("attention_mask", 1), None, "The prompt's mask")):
            raise WorkbenchError("The prompt is padded. Pass one sequence at a time, or rows of one length.")
        prompt = prompt["input_ids"]
    if isinstance(prompt, str):
        raise WorkbenchError("The prompt is token ids, not text. Pass tokenizer(text).input_ids.")
    if ports.takes_floats:
        return _float_chunks(ports, prompt, continuation, steps), False
    array = converted(prompt, None, "The prompt")
    rows = _token_rows(array, "The prompt")
    if continuation is None:
        return [rows], array.ndim == 1
    later = _token_rows(converted(continuation, None, "The continuation"), "The continuation")
    if len(later) != len(rows):
        raise WorkbenchError(f"The prompt is {shape_text(rows.shape)}, and the continuation {shape_text(later.shape)}.")
    return [rows, *later.T[:, :, None]], array.ndim == 1


def _float_chunks(ports: Ports, prompt: Any, continuation: Any, steps: int) -> list[Array]:
    """They may differ in length, as the last of a recording does."""
    given = (
        prompt if isinstance(prompt, list | tuple | Iterator) else np.atleast_1d(converted(prompt, None, "The prompt"))
    )
    chunks = [converted(chunk, None, "A chunk").copy() for chunk in itertools.islice(given, steps)]
    if continuation is not None or len(chunks) < steps or not all(chunk.ndim for chunk in chunks):
        raise WorkbenchError(
            f"{quoted(ports.sequence)} takes floats, so the prompt is a chunk for each of the {steps} steps, "
            f"with no continuation. It has {count(sum(chunk.ndim > 0 for chunk in chunks), 'chunk')}."
        )
    for chunk in chunks:
        ports.check_size(ports.sequence, chunk)
        if any(differs for at, differs in enumerate(map(ne, chunk.shape, chunks[0].shape)) if at != ports.time_axis):
            shapes = f"{shape_text(chunks[0].shape)} and {shape_text(chunk.shape)}"
            raise WorkbenchError(f"Chunks may differ only in time, which is axis {ports.time_axis}. Two are {shapes}.")
    return chunks


def _token_rows(array: Array, what: str) -> Array:
    if not array.size or array.dtype.kind not in "iu" or array.ndim not in (1, 2) or array.min() < 0:
        found = f"{shape_text(array.shape)} {array.dtype}"
        raise WorkbenchError(f"{what} is one or more token ids, none negative, or rows of them. It is {found}.")
    return np.atleast_2d(array).astype(np.int64)
