"""`wb.train`: gradient descent that keeps the numbers of every step and the traces of a few."""

import math
import signal
import threading
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from workbench.display import in_notebook, live_plot
from workbench.errors import WorkbenchError, WorkbenchWarning, is_whole, one_or_several
from workbench.formats.onnx.load import GraphOrPath, as_graph
from workbench.limits import DEFAULT_LIMITS, Limits
from workbench.text import number
from workbench.training.batches import batches, step_count
from workbench.training.history import History
from workbench.training.optimizers import PLAIN_SGD, Optimizer
from workbench.training.steps import TrainingStep, training_steps

_LAST = -1


def train(
    graph: GraphOrPath,
    data: Any = None,
    steps: int | None = None,
    optimizer: Optimizer = PLAIN_SGD,
    *,
    loss: Any = None,
    wrt: Any = None,
    keep: Iterable[int] | int = (),
    progress: bool = True,
    limits: Limits = DEFAULT_LIMITS,
) -> History:
    """Minimise a loss. The graph is left as it is; the result's `.graph` has the trained weights.

        history = wb.train(graph, {"x": x, "labels": labels}, 200, wb.Adam(lr=0.01), keep=[0, -1])

    data: inputs as `wb.run` takes them, used at every step; a list, loader or generator of batches; or a function from
        the step to a batch. A batch may also be a tuple of arrays, in the order of the graph's inputs.
    steps: by default one pass over the batches, or else 100. A list or loader is gone through as often as it takes.
    optimizer: a `wb.SGD` or a `wb.Adam`.
    loss: the name of the tensor to minimise; by default the only output that is a single float.
    wrt: the weights to train; by default every parameter.
    keep: the steps whose whole trace to keep, counted from 0; -1 is the last.
    progress: whether to show a progress bar and, in a notebook, a live plot.

    Training stops at the first step that is not ok, such as one whose loss is NaN, and keeps that step's trace.
    An interrupt, or an exception after the first step as from a bad batch, carries the history so far as `.history`.
    That is also `wb.History.unfinished`, until another training ends early.
    """
    graph = as_graph(graph, "train")
    total = step_count(graph, data, steps)
    kept = _steps_to_keep(keep, total)
    history = History(graph)
    taken = training_steps(graph, batches(graph, data, total), optimizer, loss, wrt, limits)
    try:
        with _Interrupts() as interrupts:
            _follow(_record(taken, history, kept, interrupts), history, total, progress)
    except (Exception, KeyboardInterrupt) as error:  # Neither Ctrl-C nor one bad batch may cost hours of training.
        history._was_interrupted, steps_taken = True, len(history.losses)
        vars(error)["history"] = history
        if steps_taken:
            History.unfinished = history
            error.add_note(
                f"It came at step {steps_taken:,}. The training so far is wb.History.unfinished, and this exception's "
                ".history."
            )
        raise
    done = len(history.losses)
    if not done:
        raise WorkbenchError("data holds no batch. A generator can be gone through only once.")
    if not history.ok and not in_notebook():
        warnings.warn(f"Training stopped at step {done - 1}: {history.findings[0]}", WorkbenchWarning, stacklevel=2)
    elif history.ok and total is not None and done < total:
        warnings.warn(f"The data ran out after {done:,} of {total:,} steps.", WorkbenchWarning, stacklevel=2)
    return history


class _Interrupts:
    """Ctrl-C ends a step at once. Between steps it waits, so that the history is whole and the plot is drawn.

    It is also remembered, because Python swallows one that comes during a finaliser, of which matplotlib has many.
    """

    def __enter__(self) -> "_Interrupts":
        self._came = self._is_in_a_step = False
        self._listens = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        if self._listens:
            signal.signal(signal.SIGINT, self._notice)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._listens:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if not isinstance(error, KeyboardInterrupt):
            self._raise_if_one_came()

    def take(self, steps: Iterator[TrainingStep]) -> TrainingStep | None:
        self._is_in_a_step = True
        try:
            self._raise_if_one_came()
            step = next(steps, None)
            self._raise_if_one_came()
        finally:
            self._is_in_a_step = False
        return step

    def _notice(self, *_: object) -> None:
        is_second, self._came = self._came, True
        if self._is_in_a_step or is_second:
            raise KeyboardInterrupt

    def _raise_if_one_came(self) -> None:
        if self._came:
            raise KeyboardInterrupt


def _record(
    steps: Iterator[TrainingStep], history: History, kept: set[int], interrupts: _Interrupts
) -> Iterator[float]:
    """Takes the steps, and yields the loss of each. A trace that is not kept is let go before the next one is made."""
    index, was_finite, latest = 0, True, None
    while step := interrupts.take(steps):
        is_finite = math.isfinite(step.loss) and all(finding.kind != "nonfinite" for finding in step.findings)
        history._add(step)
        if latest is not None:
            del history.traces[latest]
        wanted = index in kept or not step.ok or (was_finite and not is_finite)
        latest = index if _LAST in kept and not wanted else None
        if wanted or latest is not None:
            history.traces[index] = step.trace
        index, was_finite, loss = index + 1, was_finite and is_finite, step.loss
        del step
        yield loss


def _follow(losses: Iterator[float], history: History, total: int | None, progress: bool) -> None:
    from tqdm.auto import tqdm  # It would load the widgets with `import workbench`.

    hidden = True if not progress else False if in_notebook() else None  # None hides it unless this is a terminal.
    plot = live_plot(history) if progress and in_notebook() else None
    try:
        with tqdm(total=total, desc="Training", unit="step", disable=hidden) as bar:
            for loss in losses:
                bar.set_postfix_str(f"loss {number(loss)}", refresh=False)
                bar.update()
                if plot:
                    plot.update()
    finally:
        if plot:
            plot.finish()


def _steps_to_keep(keep: Any, total: int | None) -> set[int]:
    kept = set()
    for step in () if keep is None else one_or_several(keep):
        if not is_whole(step) or step < _LAST or (total and step >= total):
            last = f" to {total - 1:,}" if total else ""
            raise WorkbenchError(f"keep takes steps from 0{last}, and -1 for the last one. It holds {step!r}.")
        kept.add(int(step))
    return kept
