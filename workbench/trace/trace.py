"""The Trace: a run as far as one step."""

import operator
import os
from bisect import bisect_right
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NoReturn

from workbench.dims.dims import Dims
from workbench.display import Displayable
from workbench.errors import WorkbenchError, is_whole
from workbench.events import Candidate, Counter, Event
from workbench.findings import Finding, no_errors
from workbench.graph.checks import why_absent
from workbench.graph.dtypes import is_float
from workbench.graph.graph import Graph
from workbench.graph.iterations import Address
from workbench.graph.nesting import bodies_of
from workbench.scheduler.foresight import Slot, early_and_late, spans
from workbench.scheduler.state import Firing
from workbench.text import count, names, quoted, times
from workbench.trace.changes import change_table
from workbench.trace.file.writing import write_trace
from workbench.trace.recording import Recording
from workbench.trace.summary import summary
from workbench.trace.why import Why, ready_queue, why


class Trace(Displayable):
    """The events and tensors of a run. It never changes, and its arrays are read-only.

    graph: the graph that ran. dims: its inferred shapes and axis names.
    step: how many firings it holds.
    generated: the names of the inputs that were generated because none were given.
    """

    def __init__(self, recording: Recording, step: int) -> None:
        self.recording = recording
        self.plan = recording.plan
        self.graph: Graph = recording.plan.graph
        self.dims: Dims = recording.plan.dims
        self.step = step
        self.generated = recording.generated
        self.files = (*self.graph.files, *recording.files)  # The files and folders that it came from.

    @property
    def findings(self) -> list[Finding]:
        """What is wrong or suspicious, root cause first."""
        return self.recording.findings(self.step)

    @property
    def ok(self) -> bool:
        """Whether there is no finding of severity "error"."""
        return no_errors(self.findings)

    @property
    def paused(self) -> bool:
        """Whether a debugger stopped here with nodes still ready to fire."""
        return self.step != self.recording.end

    @property
    def edited(self) -> tuple[str, ...]:
        """The tensors that hold a value from a debugger's `set_value`."""
        return tuple(dict.fromkeys(edit.tensor for edit in self.recording.edits if edit.step <= self.step))

    @property
    def inputs(self) -> dict[str, Any]:
        """Name → array, for the inputs that were fed or generated."""
        return {name: self.recording.sources[name] for name in self.graph.inputs if name in self.recording.sources}

    @property
    def outputs(self) -> Mapping[str, Any]:
        """Name → array, for the outputs that were computed. Asking for another one raises with the reason."""
        labelled = zip(self.graph.outputs, self.graph.output_tensors, strict=True)
        return _Outputs({label: self.value(name) for label, name in labelled if self.iterations(name)}, self)

    @cached_property
    def events(self) -> tuple[Event, ...]:
        """Every decision of the engine, in order. `str(event)` is one log line."""
        return (*self.dims.events, *(event for step in range(self.step + 1) for event in self.recording.events(step)))

    def iterations(self, name: str) -> int:
        """How many values a tensor has had: 0 if it was never computed, and more than 1 only in a loop."""
        return bisect_right(self.recording.written_at(self.plan.full_graph.tensor(name)), self.step)

    def value(self, name: str, iteration: int | None = None) -> Any:
        """The array of a tensor. In a loop it is the latest, unless `iteration` picks another."""
        tensor = self.plan.full_graph.tensor(name)
        if not self.iterations(tensor):
            raise WorkbenchError(f"{quoted(tensor)} was never computed{self._why_no_value(tensor)}")
        return self.recording.load((tensor, self._iteration(tensor, iteration)))

    def grad(self, name: str, iteration: int | None = None) -> Any:
        """The gradient of a tensor. In a loop it is that of the latest value, unless `iteration` picks another."""
        tensor, backward = self.graph.tensor(name), self.plan.backward
        if backward is None:
            raise WorkbenchError(f"{quoted(tensor)} has no gradient: there was no backward pass. Pass backward=True.")
        if not self.iterations(tensor):
            raise WorkbenchError(f"{quoted(tensor)} has no gradient: it was never computed{self._why_no_value(tensor)}")
        gradient = backward.gradients.get((tensor, self._iteration(tensor, iteration)))
        if gradient is None:
            dtype = getattr(self.value(tensor), "dtype", None)
            reason = f"it is {dtype}, and only floats have one."
            if is_float(dtype) and self.graph.nested and tensor in self.graph.weights:
                reason = "a weight that is stored in a branch or loop body counts as a constant."
            elif is_float(dtype) or dtype is None:
                reason = f"it is on no path from wrt to {names(backward.seeds)}. Add it to wrt, if it should be."
                reason = "a cycle lies between it and the seed." if tensor in backward.wrt else reason
            raise WorkbenchError(f"{quoted(tensor)} has no gradient: {reason}")
        if not self.iterations(gradient):
            raise WorkbenchError(f"The gradient of {quoted(tensor)} was never computed{self._why_no_value(gradient)}")
        return self.recording.load((gradient, 0))

    def inside(self, node: str, iteration: int = -1) -> "Trace":
        """The trace of the graph inside an If, a Loop, a Scan or a call of a local function.

        In a loop it is that of the latest iteration, unless `iteration` picks another. It has the body's own values,
        findings and, after a backward pass, gradients.
        """
        found = self.plan.full_graph.node(node)
        runs = self.recording.runs_inside(found, self.step)
        if not runs:
            why_not = f" {self.why(found.name)}" if bodies_of(found) else " It has no graph inside."
            raise WorkbenchError(f"Nothing ran inside {found.title}.{why_not}")
        if not (is_whole(iteration) and -len(runs) <= iteration < len(runs)):
            raise WorkbenchError(f"{found.title} ran {times(len(runs))}, so it has no iteration {iteration!r}.")
        siblings, index = runs[iteration]
        run = siblings[index]
        return Trace(run, run.head)

    def at(self, address: Address) -> Any:
        """The value of a tensor at any depth."""
        trace = self
        for run in address.trail[:-1]:
            trace = trace.inside(run.name, run.iteration)
        return trace.value(address.name, address.iteration)

    def iterations_inside(self, node: str) -> int:
        """How often the graph inside a node ran: 1 for an If or a function, and 0 for a node that has none."""
        return len(self.recording.runs_inside(self.plan.full_graph.node(node), self.step))

    def order(self, phase: str = "forward") -> list[str]:
        """The names of the nodes of the "forward" or "backward" pass, in the order in which they fired."""
        return [firing.node.name for _, firing in self._fired(phase)]

    def counters(self, node: str, step: int | None = None) -> list[Counter]:
        """C, R and P of each input of a node after `step` firings; by default, at the end of this trace."""
        return change_table(self.recording).counters(self.plan.full_graph.node(node), self._checked(step))

    def why(self, node: str, step: int | None = None) -> Why:
        """Why a node has or has not fired after `step` firings; by default, at the end of this trace."""
        return why(self.recording, self.plan.full_graph.node(node), self._checked(step), self.findings)

    def kernels(self, node: str) -> tuple[Candidate, ...]:
        """The kernels that were considered for a node, each with its reason. The first that matches ran."""
        found, recording = self.plan.full_graph.node(node), self.recording
        steps = (
            step for step in range(self.step, 0, -1) if (firing := recording.firings[step]) and firing.node is found
        )
        return next((chosen for step in steps if (chosen := recording.candidates[step]) is not None), ())

    def schedule(self, phase: str = "forward") -> list[Slot]:
        """Every firing of a pass, with its early and late step, its slack, its measured time and its worker."""
        fired = self._fired(phase)
        firings, seconds = [firing for _, firing in fired], self.recording.seconds
        columns = zip(fired, *early_and_late(firings), spans(firings, self.recording.order), strict=True)
        return [
            Slot(firing.node.name, firing.iteration, early, late, step, seconds[step] or 0.0, *span)
            for (step, firing), early, late, span in columns
        ]

    def ready(self, step: int | None = None) -> list[str]:
        """The ready queue after `step` firings, in the order of the run; by default, at the end of this trace."""
        return ready_queue(self.recording, self._checked(step))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it all, weights included, to one file that `wb.open_trace` opens. Name the file *.wbtrace.

        If that fails, a file that was there stays as it was.
        """
        write_trace(self.recording, self.step, path)

    def __deepcopy__(self, memo: object) -> "Trace":
        return self  # It never changes.

    def __copy__(self) -> "Trace":
        return self

    def __reduce__(self) -> NoReturn:
        raise WorkbenchError("A trace is not pickled. Write it with trace.save, and open that with wb.open_trace.")

    def __repr__(self) -> str:
        return summary(self)

    def _fired(self, phase: str) -> list[tuple[int, Firing]]:
        if phase not in ("forward", "backward"):
            raise WorkbenchError(f'The phase is "forward" or "backward", not {phase!r}.')
        seconds, steps = self.recording.seconds, enumerate(self.recording.firings[: self.step + 1])
        return [(at, f) for at, f in steps if f and seconds[at] is not None and self.plan.phase_of(f.node) == phase]

    def _checked(self, step: int | None) -> int:
        if step is not None and not (is_whole(step) and 0 <= step <= self.step):
            raise WorkbenchError(f"This trace has the steps 0 to {self.step}, and no step {step!r}.")
        return self.step if step is None else operator.index(step)

    def _iteration(self, tensor: str, iteration: int | None) -> int:
        have = self.iterations(tensor)
        if iteration is not None and not (is_whole(iteration) and -have <= iteration < have):
            raise WorkbenchError(f"{quoted(tensor)} has {count(have, 'value')}, so no iteration {iteration!r}.")
        return have - 1 if iteration is None else operator.index(iteration) % have

    def _why_no_value(self, tensor: str) -> str:
        writer = self.plan.full_graph.writer.get(tensor)
        return f". {self.why(writer.name)}" if writer else f", because {why_absent(self.graph, tensor)}"


class _Outputs(dict[str, Any]):
    def __init__(self, computed: Mapping[str, Any], trace: Trace) -> None:
        super().__init__(computed)
        self._labels = trace.graph.outputs
        self._value: Callable[[str], Any] = trace.value

    def __missing__(self, name: str) -> Any:
        if name in self._labels:
            return self._value(name)
        raise _NoSuchOutput(f"The graph has no output {quoted(str(name))}. Its outputs are {names(self._labels)}.")

    def __reduce__(self) -> Any:
        return dict, (dict(self),)  # A copy is of the arrays, and not of the whole trace.


class _NoSuchOutput(WorkbenchError, KeyError):
    __str__ = WorkbenchError.__str__
