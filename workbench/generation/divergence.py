"""The result of `wb.compare_generation`: how far apart the two sides are at each step, and where that begins."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.compare.comparison import Comparison, Status
from workbench.compare.verdict import explanation, headline
from workbench.display import generation_plot, in_notebook
from workbench.graph.dtypes import Array
from workbench.text import count, number


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GenerationComparison:
    """Printing it gives the verdict. A notebook also shows `wb.plot.generation` of it.

    status: "agrees", "differs", or "inconclusive" where there is too little evidence. ok: whether it agrees.
    step: the first that differs, or None. Step 0 is the prompt.
    comparison: that step's Comparison, with its culprit and its trace, or None.
    tokens: what both sides were fed: the prompt, and one token for each later step.
    divergence: at each step, the KL divergence of the subject's next token from the reference's, in nats.
    agreement: at each step, 1 if their likeliest tokens are the same, and else 0. For a batch it is the share of the
        rows, and the divergence is the largest. Both are NaN for a model that takes floats or gives token ids.
    errors: at each step, the relative error of the logits. All three end early if a side stops.
    problems: sentences on what else keeps it from being ok. notes: sentences that help to read the result.
    subject, reference: a few words that name each.
    """

    subject: str
    reference: str
    status: Status
    step: int | None
    comparison: Comparison | None
    tokens: Array
    divergence: Array
    agreement: Array
    errors: Array
    problems: tuple[str, ...]
    notes: tuple[str, ...]

    @property
    def ok(self) -> bool:
        """Whether all the steps were taken, and none differs."""
        return self.status == "agrees"

    def __repr__(self) -> str:
        steps, outcome, lines = count(len(self.errors), "step"), "inconclusive", [*self.problems]
        if self.comparison:
            outcome = headline(self.comparison).replace("not ok", f"not ok at step {self.step}", 1)
            spoiled = [f"In the subject: {each}" for each in self.comparison.trace.findings if each.kind == "nonfinite"]
            lines = [*explanation(self.comparison), *spoiled[:1], *lines]
        if not np.isnan(self.divergence).all():
            same = int((self.agreement == 1).sum())
            largest = f"The largest KL divergence is {number(np.nanmax(self.divergence))}"
            lines.append(f"{largest}, and the likeliest token is the same in {same} of {steps}.")
        elif self.errors.size:
            lines.append(f"The largest relative error in {steps} is {number(self.errors.max())}.")
        head = f"{self.subject} against {self.reference}: {f'ok for {steps}' if self.ok else outcome}"
        return "\n  ".join([head, *lines, *self.notes])

    def _repr_mimebundle_(self, **_: Any) -> Any:
        return generation_plot(self) if in_notebook() else None


@np.errstate(all="ignore")
def kl_divergence(expected: Array, actual: Array) -> Array:
    """Between the distributions that two sets of logits give along their last axis."""
    shifted = (each - each.max(-1, keepdims=True) for each in (expected, actual))
    log_p, log_q = (each - np.log(np.exp(each).sum(-1, keepdims=True)) for each in shifted)
    return np.asarray(np.maximum(np.where(log_p == -np.inf, 0, np.exp(log_p) * (log_p - log_q)).sum(-1), 0))
