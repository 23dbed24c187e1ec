"""Scores for a set of kept layers: quickly, piece by piece, for the search; and from the file, for the result."""

import operator
import tempfile
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workbench.errors import WorkbenchError
from workbench.formats.onnx.save import save, to_model
from workbench.graph.dtypes import HALF_PRECISION, is_ordinary
from workbench.graph.graph import Graph
from workbench.limits import DEFAULT_LIMITS
from workbench.ops.core.ort import Refused, open_session, refusing
from workbench.precision.layers import Part
from workbench.precision.mixture import Mixture, Piece
from workbench.precision.scoring import WORST, Sample, Score, Scorer, Tensors
from workbench.runtime.job import Job
from workbench.runtime.run import run_for_outputs

_MOST_BYTES_REMEMBERED = 2**30
_SMALL = 16  # Elements. A shape that comes out as before saves running what reads it.

_Memory = dict[Piece, tuple[list[Any], Sequence[Any]]]


def on_our_engine(graph: Graph, fed: Tensors, also: Sequence[str] = ()) -> dict[str, Any]:
    values, findings = run_for_outputs(Job.of(graph, fed, False, None, None, DEFAULT_LIMITS), also)
    if not values.keys() >= set(graph.outputs):
        raise Refused(next((each.message for each in findings if each.severity == "error"), "an output is missing"))
    return values


def on_onnxruntime(graph: Graph, feeds: Iterable[Tensors]) -> tuple[list[Tensors], int]:
    """The outputs of a session with default options on the saved graph, and the bytes of its files."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            save(graph, path := Path(folder, "model.onnx"))
        except WorkbenchError as error:
            raise Refused(str(error)) from error
        session = open_session(path, optimised=True)
        with refusing():
            results: list[Tensors] = [
                dict(zip(graph.outputs, session.run(graph.outputs, dict(fed)), strict=True)) for fed in feeds
            ]
        del session
        return results, sum(file.stat().st_size for file in Path(folder).iterdir())


class Trials:
    """Each piece is prepared once, and runs only if its operands differ from those of the run that is remembered.

    So a trial starts at the layer that changed. Half-precision results are rounded between pieces, as on a GPU.
    """

    def __init__(self, mixture: Mixture, scorer: Scorer) -> None:
        self.mixture, self.scorer = mixture, scorer
        self._runners: dict[Piece, Callable[[list[Any]], Sequence[Any]]] = {}
        self._memories: list[_Memory] = [{} for _ in scorer.samples]

    def score(self, kept: Collection[Part], *, remember: bool = False) -> Score:
        """With `remember`, later trials start from this one."""
        pieces, outputs = self.mixture.pieces(kept)

        def results() -> Iterable[Tensors | None]:
            room = _MOST_BYTES_REMEMBERED if remember else 0
            for at, sample in enumerate(self.scorer.samples):
                try:
                    values, memory = self._run(pieces, sample.fed, self._memories[at])
                except Refused:  # A NaN can become an index, for one.
                    yield None
                    return
                room -= sum(getattr(value, "nbytes", 0) for value in values.values()) if remember else 0
                if remember:
                    self._memories[at] = memory if room > 0 or at == 0 else {}
                yield {label: values[tensor] for label, tensor in outputs.items()}

        return self.scorer(results())

    def worst_sample(self) -> Sample:
        """The one on which the low model loses most."""
        pieces, outputs = self.mixture.pieces([])

        def score(sample: Sample) -> Score:
            try:
                values = self._run(pieces, sample.fed, {})[0]
            except Refused:
                return WORST
            return Scorer([sample], None)([{label: values[tensor] for label, tensor in outputs.items()}])

        return min(self.scorer.samples, key=score)

    def _run(self, pieces: list[Piece], fed: Tensors, before: _Memory) -> tuple[dict[str, Any], _Memory]:
        values, memory = {**self.mixture.weights, **fed}, _Memory()
        for piece in pieces:
            operands = [values[name] for name in piece.reads]
            earlier, results = before.get(piece, (None, ()))
            if not piece.nodes:
                results = operands
            elif earlier is None or not all(map(operator.is_, operands, earlier)):
                if piece not in self._runners:
                    self._runners[piece] = self._runner(piece, operands)
                new = self._runners[piece](operands)
                results = results if results and all(map(_is_same_shape_tensor, new, results)) else new
            memory[piece] = operands, results
            values.update(zip(piece.writes, results, strict=True))
        return values, memory

    def _runner(self, piece: Piece, operands: list[Any]) -> Callable[[list[Any]], Sequence[Any]]:
        """On onnxruntime if that takes the piece and NumPy has its types. Else on our engine."""
        graph = self.mixture.graph_of(piece, operands)

        def ours(operands: list[Any]) -> list[Any]:
            values = on_our_engine(graph, dict(zip(piece.reads, operands, strict=True)))
            return [values[name] for name in piece.writes]

        def theirs(operands: list[Any]) -> Any:
            with refusing():
                return session.run(None, dict(zip(piece.reads, operands, strict=True)))

        dtypes = [each.dtype for each in graph.declared.values() if each.dtype is not None]
        if any(dtype.name == "bfloat16" or not is_ordinary(dtype) for dtype in dtypes):
            return ours
        try:
            session = open_session(to_model(graph).SerializeToString(), optimised=True, small=True)
        except (Refused, WorkbenchError):
            return ours
        return theirs


def _is_same_shape_tensor(new: Any, old: Any) -> bool:
    return isinstance(new, np.ndarray) and new.size <= _SMALL and new.dtype.kind == "i" and np.array_equal(new, old)


class Verdict(NamedTuple):
    """`score` is the lower of what onnxruntime gives on the file, and what rounding each half-precision result does."""

    score: Score
    on_the_file: Score | None
    refusal: str  # Why onnxruntime gave nothing.
    size: int
    outputs: Tensors | None  # For the first sample.


def judge(mixture: Mixture, scorer: Scorer, kept: Collection[Part], trials: Trials | None = None) -> Verdict:
    """On a CPU, onnxruntime runs float16 nodes in float32 with no rounding between them, which hides overflows."""
    trials = trials or Trials(mixture, scorer)
    try:
        results, size = on_onnxruntime(mixture.graph(kept), (sample.fed for sample in scorer.samples))
    except Refused as refusal:
        return Verdict(trials.score(kept), None, str(refusal), mixture.file_bytes(kept), None)
    score = scorer(results)
    lowest = min(score, trials.score(kept)) if mixture.narrow_types & HALF_PRECISION else score
    return Verdict(lowest, score, "", size, results[0])
