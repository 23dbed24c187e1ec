"""The update phase of a training against a golden file's.

An update is far smaller than its weight, so it is the change of each weight that has to be within tolerance.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.compare import tolerance as rules
from workbench.compare.difference import measure
from workbench.compare.excuses import rounding_noise
from workbench.compare.judging import Judge
from workbench.compare.rows import Row, Skipped, Status
from workbench.diagnosis.nonfinite.origins import maker
from workbench.graph.dtypes import Array
from workbench.graph.graph import Graph
from workbench.graph.learning import running_statistics
from workbench.text import quoted
from workbench.training.optimizers import Adam, Descent, Optimizer
from workbench.training.steps import TrainingStep


class Updates:
    """Holds a second optimiser, which is given the file's gradients."""

    def __init__(self, graph: Graph, optimizer: Optimizer, tolerance: float | None) -> None:
        self._graph, self._optimizer, self._tolerance = graph, optimizer, tolerance
        self._statistics = running_statistics(graph)
        self._descents: dict[str, Descent] = {}
        self._doubts: dict[str, Array] = {}  # For each element, how much of its step may be rounding.
        self._known = set(graph.weights)  # The weights for which the file's value before this step is known.

    def check(
        self, judge: Judge, step: TrainingStep, theirs: Mapping[str, Array], iteration: int
    ) -> tuple[list[Row], list[Skipped]]:
        rows, skipped = [], []
        for name in dict.fromkeys([*step.weights, *theirs]) if step.ok else ():
            readers = self._graph.readers.get(name)
            place: dict[str, Any] = {"node": readers[0].name if readers else None, "tensor": name}
            place |= {"kind": "updated weight", "iteration": iteration}
            before = judge.isolation.value((name, 0))
            alone, is_exact = self._updated(judge, step, name, before)
            if name not in theirs:
                self._known.discard(name)
                skipped.append(Skipped(**place, reason="the golden file does not hold it"))
                continue
            own = step.weights.get(name, self._graph.weights[name])
            # Without the file's own gradient and earlier weight, the rounding of the whole run is in the update.
            row = self._row(place, own, alone, theirs[name], before if is_exact and name in self._known else None)
            if row.status == "differs" and not is_exact and self._is_amplified_noise(judge, row, alone):
                row = replace(row, status="inherited", note="Adam magnifies the rounding of a gradient near zero")
            if name not in step.weights and row.status == "differs":
                row = replace(row, note=f"the graph does not train {quoted(name)}")
            rows.append(row)
            self._known.add(name)
        return rows, skipped

    def _updated(self, judge: Judge, step: TrainingStep, name: str, before: Array) -> tuple[Array | None, bool]:
        """The weight after our update from the file's values, and whether the file had all that this needs."""
        backward = judge.trace.plan.backward
        if name in step.gradients and backward:
            value = backward.gradients[name, 0], 0
            gradient = judge.isolation.value(value) if judge.trace.iterations(value[0]) else None
            wide = np.asarray(step.gradients[name] if gradient is None else gradient, np.float64)
            with np.errstate(all="ignore"):
                updated = np.asarray(before - self._descents.setdefault(name, self._optimizer._descent())(wide))
            return None if gradient is None else updated, value in judge.reference.counterparts
        if name in self._statistics and name in step.weights:
            return (judge.isolation.value((new, 0)) if (new := self._statistics[name]) else None), False
        return before, True

    def _is_amplified_noise(self, judge: Judge, row: Row, alone: Array | None) -> bool:
        """Adam moves a weight by about `lr` however small its gradient is, even if that is nothing but rounding."""
        backward, optimizer = judge.trace.plan.backward, self._optimizer
        if not (isinstance(optimizer, Adam) and backward and (name := backward.gradients.get((row.tensor, 0)))):
            return False
        value, expected = (name, 0), row._arrays()[1]
        firing, grain = maker(judge.trace.recording, value), rules.grain_of(expected)
        if alone is None or firing is None or grain is None:
            return False
        if (noise := rounding_noise(judge.isolation, firing, value, grain)) is None:
            return False
        with np.errstate(all="ignore"):
            doubt = np.nan_to_num(noise / (np.abs(judge.isolation.value(value)) + optimizer.eps))
        # Its running means carry the doubt of earlier steps.
        self._doubts[row.tensor] = doubt = np.maximum(np.minimum(doubt, 2), self._doubts.get(row.tensor, 0))
        return measure(alone, expected, slack=optimizer.lr * doubt).relative <= row.tolerance

    def _row(
        self, place: dict[str, Any], own: Array, alone: Array | None, expected: Array, before: Array | None
    ) -> Row:
        grain = rules.grain_of(own)
        tolerance = rules.relative_tolerance(grain) if self._tolerance is None else self._tolerance
        accumulated, isolated = measure(own, expected), None if alone is None else measure(alone, expected)
        status: Status = "agrees" if accumulated.relative <= tolerance else "inherited"
        note = ""
        if alone is not None and isolated:
            error = isolated.relative
            if before is not None and grain is not None:
                start, end = before.astype(np.float64), expected.astype(np.float64)
                slack = 2 * rules.epsilon(grain) * np.maximum(np.abs(start), np.abs(end))
                with np.errstate(all="ignore"):
                    change = measure(np.asarray(alone - start), np.asarray(end - start), slack=np.nan_to_num(slack))
                error = change.relative
                if error > tolerance:
                    note = f"the change of the weight has a relative error of {error:.2g}"
            status = "differs" if error > tolerance else status
        return Row(
            **place,
            status=status,
            accumulated=accumulated,
            isolated=isolated,
            tolerance=tolerance,
            counterpart=f"weight/{place['tensor']}",
            note=note,
            _arrays=lambda: (own, expected),
        )
