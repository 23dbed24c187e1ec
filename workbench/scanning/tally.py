"""The result of `wb.scan`: eight bytes for a sample that passes, and a sentence for one that does not."""

import heapq
import math
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from workbench.compare.comparison import Comparison
from workbench.display import in_notebook, scan_view
from workbench.errors import WorkbenchError, is_whole
from workbench.graph.dtypes import Array
from workbench.scanning.examiner import Examiner, Outcome, Status
from workbench.scanning.samples import STORED, Sample, Samples
from workbench.text import count, listing, names, printable, quoted
from workbench.trace.trace import Trace

_MOST_SHOWN = 5


class Scan:
    """How a model did on many samples, each known by its position from 0. Printing it gives the causes.

    graph: the model. reference: a few words that name the reference, or None.
    stopped: why it ended before the samples did, or None. interrupted: whether that was an interrupt.
    """

    def __init__(self, examiner: Examiner, samples: Samples, reference: str | None) -> None:
        self.graph, self.reference = examiner.graph, reference
        self.stopped: str | None = None
        self.interrupted = False
        self._examiner, self._samples = examiner, samples
        self._errors = array("d")
        self._outcomes: dict[int, Outcome] = {}  # Of those that did not pass.
        self._failures = 0
        self._unused: dict[str, None] = {}
        self._kept = _Kept()

    def _add(self, sample: Sample | None, outcome: Outcome) -> None:
        position = len(self._errors)
        if outcome.status != "passes":
            self._outcomes[position] = outcome
        self._errors.append(outcome.error)  # After the outcome, so that an interrupt cannot make a sample pass.
        self._failures += outcome.status == "fails"
        if outcome.unused and len(self._unused) < 100:
            self._unused |= dict.fromkeys(outcome.unused)
        if sample and self._samples.may_change and not sample.problem:
            self._kept.offer(position, sample, outcome)

    def _with(self, status: Status) -> dict[int, Outcome]:
        return {at: each for at, each in self._outcomes.items() if each.status == status and at < len(self._errors)}

    @property
    def status(self) -> str:
        """It is "fails" if a sample does, "passes" if there are samples and all do, and else "inconclusive"."""
        if self.failing:
            return "fails"
        return "passes" if self._errors and not (self._outcomes or self.stopped) else "inconclusive"

    @property
    def ok(self) -> bool:
        """Whether there were samples, and every one was read and passed."""
        return self.status == "passes"

    @property
    def count(self) -> int:
        """How many samples ran. An unreadable one has a position, and is not counted."""
        return len(self._errors) - len(self.unreadable)

    @property
    def failing(self) -> list[int]:
        """The positions of the samples that fail, in order."""
        return list(self._with("fails"))

    @property
    def causes(self) -> dict[str | None, list[int]]:
        """Node → the positions that fail there, the commonest first. None stands for a fault that was not located."""
        causes: dict[str | None, list[int]] = {}
        for position, outcome in self._with("fails").items():
            causes.setdefault(outcome.node, []).append(position)
        return dict(sorted(causes.items(), key=lambda cause: -len(cause[1])))

    @property
    def inconclusive(self) -> dict[int, str]:
        """Position → why too little is known about a sample that ran."""
        return {position: outcome.message for position, outcome in self._with("inconclusive").items()}

    @property
    def unreadable(self) -> dict[int, str]:
        """Position → why the sample could not be read."""
        return {position: outcome.message for position, outcome in self._with("unreadable").items()}

    @property
    def errors(self) -> Array:
        """By position: the relative error of the worst output; Inf for a fault in the run; NaN if it is not known."""
        return np.array(self._errors)

    @property
    def notes(self) -> list[str]:
        """Sentences that help to read the result."""
        notes, outputs = list(self._samples.notes), [name for name in self._unused if name in self.graph.outputs]
        if outputs:
            notes.append(f'The samples hold {names(outputs)}. To compare with that, the reference is "{STORED}".')
        if others := [name for name in self._unused if name not in outputs]:
            notes.append(f"The model has no input for {names(others)} of the samples, so that was left out.")
        return notes

    def name(self, position: int) -> str:
        """The file of a sample, or else words such as "sample 12"."""
        outcome = self._outcomes.get(position := self._checked(position))
        return (outcome and outcome.name) or self._samples.name(position) or f"sample {position}"

    def worst(self, count: int = 10) -> list[int]:
        """The positions with the largest errors, largest first. Those that fail come before those that pass."""
        if not is_whole(count) or count < 0:
            raise WorkbenchError(f"worst takes how many positions to give, not {count!r}.")
        errors = self.errors
        order = np.lexsort((-errors, ~np.isin(np.arange(errors.size), self.failing)))
        return order[~np.isnan(errors[order])][:count].tolist()  # type: ignore[no-any-return]

    def explain(self, position: int) -> Trace | Comparison:
        """Runs one sample again, and gives its Trace, or its Comparison if there is a reference."""
        position = self._checked(position)
        if position in self._outcomes and self._outcomes[position].status == "unreadable":
            sample: Sample | None = Sample(problem=self._outcomes[position].message)
        else:
            sample = self._kept.get(position) or self._read_again(position)
        if sample is None:
            raise WorkbenchError(
                f"Sample {position} was not kept. Of a generator or a loader, a scan keeps only the first samples, "
                "the worst and those that fail, as far as there is room. Of a list or a folder it can explain any."
            )
        if sample.problem:
            raise WorkbenchError(f"Sample {position} is unreadable. {sample.problem}")
        return self._examiner.explain(sample)

    def _read_again(self, position: int) -> Sample | None:
        if self._samples.is_read_once:
            return None
        sample, then = self._samples.again(position), self._outcomes.get(position)
        if then and then.status == "fails" and self._samples.may_change and not sample.problem:
            now = self._examiner(sample)
            if (now.status, now.node) != (then.status, then.node):
                raise WorkbenchError(
                    f"Sample {position} was not kept, and no longer fails as it did. If the samples are made at "
                    f"random, give each a seed of its own. The scan found: {then.message}"
                )
        return sample

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON. An infinite error is "Infinity"."""

        def entry(position: int) -> dict[str, Any]:
            error, outcome = self._errors[position], self._outcomes.get(position)
            size = None if math.isnan(error) else error if math.isfinite(error) else "Infinity"
            message = {"message": outcome.message} if outcome else {}
            return {"position": position, "name": self.name(position), "error": size, **message}

        keys = ("ok", "status", "reference", "count", "failing", "stopped", "notes")
        return {
            "verdict": repr(self),
            "model": self.graph.name,
            **{key: getattr(self, key) for key in keys},
            "causes": [{"node": node, "samples": [*map(entry, each)]} for node, each in self.causes.items()],
            "inconclusive": [*map(entry, self.inconclusive)],
            "unreadable": [*map(entry, self.unreadable)],
            "worst": [*map(entry, self.worst())],
        }

    def _checked(self, position: Any) -> int:
        if not is_whole(position) or not 0 <= position < len(self._errors):
            raise WorkbenchError(
                f"The scan has {count(len(self._errors), 'sample')}, from 0, and none at {position!r}."
            )
        return int(position)

    def _title(self, position: int, noun: str = "sample") -> str:
        name = self.name(position)
        return f"{noun} {position}{'' if name == f'sample {position}' else f' ({printable(name)})'}"

    def _headline(self) -> str:
        failing, ran = len(self.failing), count(self.count, "sample")
        if failing:
            words = f"not ok, {failing:,} of {ran} failed, from {count(len(self.causes), 'cause')}"
        elif self.ok:
            words = f"ok on {ran}"
        else:
            passed, total = self.count - len(self.inconclusive), len(self._errors)
            words = f"inconclusive, {passed:,} of {count(total, 'sample')} passed" if total else "no sample ran"
        return f"{quoted(self.graph.name)}{f' against {self.reference}' if self.reference else ''}: {words}"

    def _place(self, node: str | None) -> str:
        if node is None:
            return "at no known node"
        if node in self.graph.by_name:
            return f"at {self.graph.by_name[node].title}"
        if node in self.graph.sources:
            return f"at the {self.graph.source_title(node)}"
        return f"at {quoted(node)}"

    def _groups(self) -> Iterator[tuple[str, Sequence[int]]]:
        """The samples that did not pass, under words such as "at Log "log"" and "unreadable"."""
        yield from ((self._place(node), positions) for node, positions in self.causes.items())
        others: Mapping[str, Any] = {"inconclusive": self.inconclusive, "unreadable": self.unreadable}
        yield from ((word, [*positions]) for word, positions in others.items() if positions)

    def _remarks(self) -> list[str]:
        lines = [f"{self.stopped} It has no outcome for later samples."] * bool(self.stopped)
        errors = self.errors
        if self.reference and (finite := errors[np.isfinite(errors)]).size:
            worst = self._title(int(np.flatnonzero(errors == finite.max())[0]))
            lines.append(
                f"Relative error of the outputs: median {np.median(finite):.2g}, up to {finite.max():.2g} in {worst}."
            )
        return lines + self.notes

    def __repr__(self) -> str:
        lines, groups, causes = list[str](), [*self._groups()], len(self.causes)
        for at, (words, positions) in enumerate(groups):
            if _MOST_SHOWN <= at < causes:
                lines += [f"And {count(causes - at, 'more cause')}, in .causes."] * (at == _MOST_SHOWN)
                continue
            lines.append(f"{len(positions):,} {words}: {listing(map(str, positions))}")
            for position in positions[: _MOST_SHOWN if words == "unreadable" else 1]:
                lines.append(f"  {self._title(position, 'Sample')}: {self._outcomes[position].message}")
        return "\n".join([self._headline(), *(f"  {line}" for line in (*lines, *self._remarks()))])

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return scan_view(self)._repr_mimebundle_(**options) if in_notebook() else None


class _Kept:
    """Of samples that may not be the same again, those that a user is likely to ask for, in bounded memory."""

    _FIRST_BYTES, _FAILING_BYTES, _WORST_BYTES = 2**20, 256 * 2**20, 64 * 2**20
    _OF_EACH_CAUSE, _LEAST_WORST, _MOST_WORST = 3, 10, 100

    def __init__(self) -> None:
        self._samples: dict[int, Sample] = {}
        self._bytes, self._seen = 0, Counter[str | None]()
        self._worst: list[tuple[bool, float, int, Sample]] = []  # A heap, with the least bad on top.
        self._worst_bytes = 0

    def offer(self, position: int, sample: Sample, outcome: Outcome) -> None:
        size, passes = sample.nbytes, outcome.status == "passes"
        self._seen[outcome.node] += not passes
        is_an_example = not passes and self._seen[outcome.node] <= self._OF_EACH_CAUSE
        if is_an_example or self._bytes + size <= (self._FIRST_BYTES if passes else self._FAILING_BYTES):
            self._samples[position], self._bytes = sample, self._bytes + size
        if not math.isnan(outcome.error):
            heapq.heappush(self._worst, (outcome.status == "fails", outcome.error, -position, sample))
            self._worst_bytes += size
        while len(self._worst) > (self._LEAST_WORST if self._worst_bytes > self._WORST_BYTES else self._MOST_WORST):
            self._worst_bytes -= heapq.heappop(self._worst)[-1].nbytes

    def get(self, position: int) -> Sample | None:
        return self._samples.get(position) or next((each[-1] for each in self._worst if each[2] == -position), None)
