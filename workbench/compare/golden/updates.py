"""The update phase of a training against a golden file's.

An update is far smaller than its weight, so it is the change of each weight that has to be within tolerance.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from workbench.compare import tolerance as rules
from workbench.compare.alignment import Alignment
from workbench.compare.comparison import Row, RowStatus, Skipped
from workbench.compare.difference import beyond, measure
from workbench.compare.measuring import Measurement
from workbench.graph.dtypes import Array
from workbench.graph.graph import Graph
from workbench.graph.learning import running_statistics
from workbench.runners.runner import at_top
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

    def added_to(
        self,
        measured: Measurement,
        alignment: Alignment,
        step: TrainingStep,
        theirs: Mapping[str, Array],
        iteration: int,
    ) -> Measurement:
        arrays, skipped = dict(measured.arrays), list(measured.skipped)
        for name in dict.fromkeys([*step.weights, *theirs]) if step.ok else ():
            readers = self._graph.readers.get(name)
            place: dict[str, Any] = {"node": readers[0].name if readers else None, "address": at_top(name)}
            place |= {"kind": "updated weight", "iteration": iteration}
            before = alignment.isolation.operand(at_top(name))
            alone, is_exact = self._updated(alignment, step, name, before)
            if name not in theirs:
                self._known.discard(name)
                skipped.append(Skipped(**place, reason="the golden file does not hold it"))
                continue
            own, expected = step.weights.get(name, self._graph.weights[name]), theirs[name]
            # Without the file's own gradient and earlier weight, the rounding of the whole run is in the update.
            row = self._row(place, own, alone, expected, before if is_exact and name in self._known else None)
            self._known.add(name)
            if row.status == "differs" and not is_exact and alone is not None:
                if self._is_unbiased(alignment, row, before, alone, expected):
                    row = replace(row, status="agrees", note="the file has the unbiased variance, as PyTorch keeps it")
                elif self._is_amplified_noise(alignment, row, alone, expected):
                    row = replace(row, status="inherited", note="Adam magnifies the rounding of a gradient near zero")
                    if self._doubts[name].min() >= 1:
                        skipped.append(Skipped(**place, reason="its gradient is all rounding, which Adam magnifies"))
            if name not in step.weights and row.status == "differs":
                row = replace(row, note=f"the graph does not train {quoted(name)}")
            arrays[row] = partial(tuple, (own, expected))  # type: ignore[assignment]
        return replace(measured, rows=tuple(arrays), arrays=arrays, skipped=tuple(skipped))

    def _updated(self, alignment: Alignment, step: TrainingStep, name: str, before: Array) -> tuple[Array | None, bool]:
        """The weight after our update from the file's values, and whether the file had all that this needs."""
        subject, isolation = alignment.gauge.subject, alignment.isolation
        if name in step.gradients:
            address = subject.gradients[at_top(name)]
            gradient = isolation.operand(address) if address in subject.tensors else None
            wide = np.asarray(step.gradients[name] if gradient is None else gradient, np.float64)
            with np.errstate(all="ignore"):
                updated = np.asarray(before - self._descents.setdefault(name, self._optimizer._descent())(wide))
            return None if gradient is None else updated, address in alignment.pairs
        if name in self._statistics and name in step.weights:
            return (isolation.operand(at_top(new)) if (new := self._statistics[name]) else None), False
        return before, True

    def _is_unbiased(self, alignment: Alignment, row: Row, before: Array, alone: Array, expected: Array) -> bool:
        """ONNX moves a running variance towards the biased variance of the batch, and PyTorch towards the other."""
        node = self._graph.writer.get(self._statistics.get(row.tensor) or "")
        if node is None or node.inputs[4] != row.tensor:
            return False
        samples = alignment.gauge.subject.value(at_top(node.inputs[0])).size / alone.size
        from_the_batch = alone - node.attributes.get("momentum", 0.9) * before
        return samples > 1 and measure(alone + from_the_batch / (samples - 1), expected).relative <= row.tolerance

    def _is_amplified_noise(self, alignment: Alignment, row: Row, alone: Array, expected: Array) -> bool:
        """Adam moves a weight by about `lr` however small its gradient is, even if that is nothing but rounding."""
        optimizer, grain = self._optimizer, rules.grain_of(expected)
        address = alignment.gauge.subject.gradients.get(at_top(row.tensor))
        if (
            not (isinstance(optimizer, Adam) and address and grain)
            or (noise := alignment.isolation.noise(address, grain)) is None
        ):
            return False
        with np.errstate(all="ignore"):
            doubt = np.nan_to_num(noise / (np.abs(alignment.isolation.operand(address)) + optimizer.eps))
        # Its running means carry the doubt of earlier steps.
        self._doubts[row.tensor] = doubt = np.maximum(np.minimum(doubt, 2), self._doubts.get(row.tensor, 0))
        return measure(beyond(alone, expected, optimizer.lr * doubt), expected).relative <= row.tolerance

    def _row(
        self, place: dict[str, Any], own: Array, alone: Array | None, expected: Array, before: Array | None
    ) -> Row:
        grain = rules.grain_of(own)
        tolerance = rules.relative_tolerance(grain) if self._tolerance is None else self._tolerance
        accumulated, isolated = measure(own, expected), None if alone is None else measure(alone, expected)
        status: RowStatus = "agrees" if accumulated.relative <= tolerance else "inherited"
        note = ""
        if alone is not None and isolated:
            error = isolated.relative
            if before is not None and grain is not None:
                start, end = before.astype(np.float64), expected.astype(np.float64)
                slack = 2 * rules.epsilon(grain) * np.maximum(np.abs(start), np.abs(end))
                with np.errstate(all="ignore"):
                    moved = np.asarray(end - start)
                    change = measure(beyond(np.asarray(alone - start), moved, np.nan_to_num(slack)), moved)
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
            counterpart=f"weight/{place['address'].name}",
            note=note,
        )
