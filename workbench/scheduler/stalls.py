"""Why a pass ended with work left.

A starved input is a *root* when waiting cannot cure it: nothing writes its tensor, or the writer has finished. A node
that waits for a node that waits is only a consequence. If waiting nodes remain that no root accounts for, they wait for
each other, which is a cycle. And if nothing waits, a loop may still have left values unread.
"""

from collections.abc import Iterator, Mapping, Sequence

from workbench.events import Counter
from workbench.findings import Finding, Phase
from workbench.graph.checks import cycle_tensors, describe_cycle, unloaded_weight, why_absent
from workbench.graph.graph import Graph
from workbench.graph.node import Node
from workbench.graph.order import cycle_above, reachable
from workbench.limits import Limits
from workbench.scheduler.machine import Scheduler
from workbench.scheduler.rules import planned_firings
from workbench.scheduler.state import Channel, Port, Status, Task
from workbench.text import count, names, quoted, times


class Stall:
    """roots: each root node with its stuck input. waiting: the nodes behind them. findings: one per root."""

    def __init__(
        self, scheduler: Scheduler, graph: Graph, nodes: Sequence[Node], phase: Phase, follows_a_stall: bool
    ) -> None:
        """For the pass over `nodes`, once the scheduler has no next firing."""
        tasks, channels = [scheduler.tasks[node] for node in nodes], scheduler.channels
        self.roots: list[tuple[str, Counter]] = []
        self.findings: list[Finding] = []
        self._graph = graph
        self._phase = phase
        self._waiting = [task for task in tasks if task.status is Status.WAITING]
        failed = [task for task in tasks if task.status is Status.FAILED]
        self._explained: set[Task] = set()
        if not follows_a_stall:  # Else the backward pass only waits for what the forward pass left undone.
            self._behind(failed)
            self._find_starved_roots()
            self._find_cycles()
            if not self._waiting and not failed:
                self._find_unread_values(tasks)
            if phase == "forward":
                self._find_missing_outputs(channels)
        at_roots = {name for name, _ in self.roots}
        self.waiting = tuple(task.node.name for task in self._waiting if task.node.name not in at_roots)
        self.work_is_left = bool(self._waiting or failed or self.findings)

    def _find_starved_roots(self) -> None:
        victims: dict[Channel | str, tuple[Port, list[Task]]] = {}
        for task in self._waiting:
            for port in task.ports:
                writer = port.channel.writer
                if port.starved and (writer is None or port.channel.closed):
                    root = _first_to_run_dry(port)
                    # One missing file is one cause, however many weights it holds.
                    key = self._graph.unreadable.get(root.channel.tensor, root.channel)
                    victims.setdefault(key, (root, []))[1].append(task)
        for root, tasks in victims.values():
            channel, node = root.channel, root.task.node
            if channel.tensor in self._graph.unreadable:
                self._report(root, unloaded_weight(self._graph, channel.tensor, node), tasks)
                continue
            cause = _why_dry(root, tasks[0]) if channel.writer else why_absent(self._graph, channel.tensor)
            again = " again" if root.task.firings else ""
            self._report(root, f"{node.title} cannot fire{again}: {_position(root)}, because {cause}", tasks)

    def _find_cycles(self) -> None:
        def awaited(task: Task) -> Task:
            writers = (port.channel.writer for port in task.ports if port.starved)
            return next(writer for writer in writers if writer is not None)

        for task in self._waiting:
            if task not in self._explained:
                cycle = cycle_above(task, awaited, lambda member: member.position)
                root = next(port for port in cycle[0].ports if port.starved and port.channel.writer is cycle[-1])
                nodes = [member.node for member in cycle]
                message = f"{nodes[0].title} cannot fire: {_position(root)}. {describe_cycle(nodes)}"
                self._report(root, message, cycle, cycle_tensors(nodes))

    def _find_unread_values(self, tasks: Sequence[Task]) -> None:
        reported: set[Task] = set()
        for task in tasks:
            for port in task.ports:
                channel = port.channel
                unread = len(channel.totals) - port.consumed_tokens
                if unread <= 0 or not channel.is_stream or port.input in task.node.picks:
                    continue
                limit = _limiting_task(task)
                if limit not in reported:
                    reported.add(limit)
                    counter = port.counter
                    message = (
                        f"{task.node.title} is done and leaves {count(unread, 'value')} of {quoted(channel.tensor)} "
                        f"unconsumed: input {port.input} has C {counter.consumed}:{counter.consumed_tokens} of "
                        f"P {counter.produced}:{counter.produced_tokens}, at R {counter.required}:"
                        f"{counter.required_tokens} a firing. {_why_unread(port, limit)}"
                    )
                    self._report(port, message, [])

    def _find_missing_outputs(self, channels: Mapping[str, Channel]) -> None:
        reported = {finding.tensor for finding in self.findings}
        for name in self._graph.output_tensors:
            channel = channels[name]
            if (
                not channel.totals
                and not channel.fed
                and name not in reported
                and (channel.closed or not channel.writer)
            ):
                cause = "its loop has no iterations." if channel.writer else why_absent(self._graph, name)
                message = f"The output {quoted(name)} has no value, because {cause}"
                self.findings.append(Finding("stall", "error", message, None, name, self._phase))

    def _behind(self, tasks: Sequence[Task]) -> list[Task]:
        def readers(task: Task) -> Iterator[Task]:
            ports = (port for channel in task.outputs if channel for port in channel.waiting)
            return (port.task for port in ports if port.task.status is Status.WAITING)

        return reachable(tasks, readers, self._explained)

    def _report(self, root: Port, message: str, victims: Sequence[Task], path: tuple[str, ...] = ()) -> None:
        node, tensor = root.task.node, root.channel.tensor
        waiting = tuple(task.node.name for task in self._behind(victims) if task is not root.task)
        if waiting:
            message += f" Waiting behind it: {names(waiting)}."
        self.roots.append((node.name, root.counter))
        self.findings.append(
            Finding(
                "stall", "error", message + node.made_at, node.name, tensor, self._phase, path or (tensor,), waiting
            )
        )


def past_the_limit(node: Node, firings: int, limits: Limits) -> Finding:
    message = (
        f"{node.title} would fire {firings:,} times, past the limit of {limits.firings:,} firings for one node. "
        f"Shorten the loop, or pass limits=wb.Limits(firings=...).{node.made_at}"
    )
    return Finding("stall", "error", message, node.name, phase="forward")


def _position(port: Port) -> str:
    return f"input {port.input}, {quoted(port.channel.tensor)}, has {port.counter}"


def _first_to_run_dry(port: Port) -> Port:
    """An ordinary node in a loop stops only because a stream of its own ran dry, so look further up."""
    while (writer := port.channel.writer) and writer.repeats:
        port = next(earlier for earlier in writer.ports if earlier.drained)
    return port


def _limiting_task(task: Task) -> Task:
    """The Pop, Memorize or Stack whose length decided how often a finished node fired."""
    if not task.repeats:
        return task
    return _first_to_run_dry(next(port for port in task.ports if port.drained)).channel.writer or task


def _length(task: Task) -> str:
    """What makes a loop node as long as it is."""
    node = task.node
    if task.role == "Pop":
        return f"{node.title} has {count(planned_firings(task) or 0, 'row')} to give"
    key = "steps" if task.role == "Memorize" else "count"
    return f"{node.title} has {key}={node.attributes[key]}"


def _why_dry(root: Port, victim: Task) -> str:
    channel = root.channel
    writer, given = channel.writer, len(channel.totals)
    assert writer is not None
    if not channel.is_stream:
        return f"{writer.node.title} is outside any loop and fires once. Stack a tensor of a loop, or set count=1."
    cause = f"{_length(writer)}, so that tensor is emitted {times(given)}"
    longer = f"give {quoted(writer.node.name)} more {'rows' if writer.role == 'Pop' else 'steps'}"
    if victim.role not in ("Stack", "Memorize"):
        return f"{cause}. To go on, {longer}."
    key = "count" if victim.role == "Stack" else "steps"
    return f"{cause}, but {_length(victim)}. Set its {key} to {given}, or {longer}."


def _why_unread(port: Port, limit: Task) -> str:
    task, given = port.task, len(port.channel.totals)
    if task.role == "Stack":
        return f"It has count={task.firings}. Set count={given}, or make the loop shorter."
    if task.role == "Memorize" and port.input == 1:
        return f"It has steps={task.firings - 1}. Compute the update from its feedback, and give the loop one length."
    if task.role is not None:
        return "It takes one tensor there. Make a loop within a loop in one Builder, which nests them."
    return f"It stopped because {_length(limit)}. Give the parts of the loop the same length."
