"""What a training leaves behind."""

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import ClassVar

import numpy as np

from workbench.findings import Finding, no_errors
from workbench.graph.dtypes import Array
from workbench.graph.graph import Graph
from workbench.text import count, listing, number, quoted
from workbench.trace.norms import norm
from workbench.trace.trace import Trace
from workbench.training.steps import TrainingStep


class History:
    """The result of `wb.train`. Steps count from 0, and each is recorded as it was before its update.

    traces: step → Trace, for the steps in `keep` and for the first that went non-finite or failed.
    findings: those of the last step.
    History.unfinished: the latest training that an interrupt or an exception ended, or None.
    """

    unfinished: ClassVar["History | None"] = None

    def __init__(self, graph: Graph) -> None:
        self.traces: dict[int, Trace] = {}
        self.findings: list[Finding] = []
        self._untrained = graph
        self._weights: Mapping[str, Array] = {}
        self._losses: list[float] = []
        self._norms: dict[str, list[float]] = {}
        self._was_interrupted = False

    @property
    def ok(self) -> bool:
        """False if training stopped at an error. `findings` and the last of `traces` then say why."""
        return no_errors(self.findings)

    @property
    def graph(self) -> Graph:
        """The graph with the weights of the last update that succeeded. `wb.run`, `wb.save` and `wb.train` take it."""
        return replace(self._untrained, weights=MappingProxyType({**self._untrained.weights, **self._weights}))

    @property
    def losses(self) -> Array:
        """One per step."""
        return np.array(self._losses)

    @property
    def gradient_norms(self) -> dict[str, Array]:
        """Each weight that was trained → the L2 norm of its gradient at every step; NaN where none was computed."""
        return {name: np.array(norms[: len(self._losses)]) for name, norms in self._norms.items()}

    def _add(self, step: TrainingStep) -> None:
        for name in step.trained:
            self._norms.setdefault(name, []).append(norm(step.gradients[name]) if name in step.gradients else np.nan)
        self._weights, self.findings = step.weights, step.findings
        self._losses.append(step.loss)

    def __repr__(self) -> str:
        steps = len(self._losses)
        verdict = "interrupted" if self._was_interrupted else "ok" if self.ok else f"stopped at step {steps - 1}"
        lines = [f"Training of {quoted(self._untrained.name)}: {verdict}"]
        if steps:
            lines.append(
                f"  loss: {number(self._losses[0])} → {number(self._losses[-1])} in {count(steps, 'step')}, "
                f"training {listing(map(quoted, self._norms))}"
            )
        if self.traces:
            lines.append(f"  traces: step{'s' if len(self.traces) > 1 else ''} {listing(map(str, self.traces), 12)}")
        return "\n".join([*lines, *map(str, self.findings[:10])])
