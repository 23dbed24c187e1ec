"""Why a node has or has not fired, at any step, read from the change table."""

import math
from typing import Any

from workbench.events import Counter
from workbench.findings import Finding, Phase
from workbench.graph.checks import describe_cycle, why_absent
from workbench.graph.node import Node
from workbench.graph.order import reachable
from workbench.scheduler.foresight import spans
from workbench.scheduler.state import can_ask
from workbench.text import listing, names, quoted, times
from workbench.trace.changes import change_table
from workbench.trace.recording import Recording

_MOST_LINKS_SHOWN = 6


class Why(str):
    """An answer in words, with its facts as attributes.

    state: "done", "ready", "waiting", "stalled" or "failed".
    step: the step of the node's latest firing, or None.
    behind: the ready nodes that go before it.
    input: the Counter of the input that it waits for, or None.
    chain: the nodes that it waits for, each waiting for the next.
    priors: what must happen first: the deepest of all the nodes that it waits for, and tensors that nothing writes.
    """

    state: str
    step: int | None = None
    behind: tuple[str, ...] = ()
    input: Counter | None = None
    chain: tuple[str, ...] = ()
    priors: tuple[str, ...] = ()

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def why(recording: Recording, node: Node, step: int, findings: list[Finding]) -> Why:
    return _Inquiry(recording, step, findings).answer(node)


def ready_queue(recording: Recording, step: int) -> list[str]:
    """In the run's order, behind the node that is known to have been chosen."""
    return sorted(_by_the_order(recording, step), key=lambda name: name != recording.choices.get(step))


def _by_the_order(recording: Recording, step: int) -> list[str]:
    table, order = change_table(recording), recording.order
    phase: Phase = "forward" if table.at("backward", "progress", step) == "pending" else "backward"
    ready = [node.name for node in recording.plan.passes[phase] if table.at(node.name, "state", step) == "ready"]
    tick_began = _start_of_the_tick(recording, step)

    def turn(name: str) -> tuple[bool, float]:
        if order.listed:
            return False, min(order.places.get(name, ())[table.at(name, "fired", step) :], default=math.inf)
        since = table.changes(name, "state", step)[-1].step
        return since > tick_began, order.rank(name, since)

    return sorted(ready, key=turn)


def _start_of_the_tick(recording: Recording, step: int) -> int:
    """The step at which the workers last took new nodes. One that became ready since then waits for the next tick."""
    if recording.order.workers == 1:
        return step
    latest = recording.firings[step]
    phase = latest and recording.plan.phase_of(latest.node)
    fired = [f for f in recording.firings[: step + 1] if f and recording.plan.phase_of(f.node) == phase]
    busy = spans(fired, recording.order)[-1][0] + 1 if fired else 0
    return step if busy == recording.order.workers else step - busy


class _Inquiry:
    def __init__(self, recording: Recording, step: int, findings: list[Finding]) -> None:
        self._recording = recording
        self._plan = recording.plan
        self._table = change_table(recording)
        self._step = step
        self._findings = findings

    def answer(self, node: Node) -> Why:
        state = self._state(node)
        steps = [change.step for change in self._table.changes(node.name, "fired", self._step)]
        facts: dict[str, Any] = {"state": "waiting" if state == "blocked" else state, "step": max(steps, default=None)}
        past = f"fired {times(len(steps))}, at steps {listing(map(str, steps))}" if len(steps) > 1 else ""
        past = f"fired at step {steps[0]}" if len(steps) == 1 else past
        subject = f"{node.title} {past}. It" if past else node.title
        if state == "done":
            text = f"{node.title} {past or 'never fires: its loop has no iterations'}."
        elif state == "stalled" and (self._recording.order.listed or self._leaves_values_unread(node)):
            text = self._message(node)
        elif state == "failed":
            text = f"{subject} failed. {self._message(node)}"
        elif state == "ready":
            ahead = facts["behind"] = self._ready_before(node)
            text = f"{subject} is ready, {self._outlook(node, ahead)}"
        elif starved := self._starved(node):
            chain = self._chain(node)
            facts |= {
                "input": starved[0],
                "chain": tuple(link.name for link in chain[1:]),
                "priors": self._priors(node),
            }
            text = f"{subject} {self._waits(chain)}"
        elif state == "stalled":
            text = self._message(node)
        else:
            text = f"{node.title} waits for the {self._plan.phase_of(node)} pass to start."
        edits = (edit for edit in self._recording.edits if edit.step <= self._step)
        if edited := dict.fromkeys(edit.tensor for edit in edits if edit.tensor in node.outputs):
            text += f" Its output {names(edited)} was set by hand."
        answer = Why(text)
        vars(answer).update(facts)
        return answer

    def _state(self, node: Node) -> str:
        state: str = self._table.at(node.name, "state", self._step)
        return state

    def _message(self, node: Node) -> str:
        phase = self._plan.phase_of(node)
        about = (
            finding.message
            for finding in self._findings
            if finding.severity == "error"
            and finding.node in (node.name, node.origin)
            and (finding.phase == "backward") == (phase == "backward")
        )
        return next(about, "")

    def _leaves_values_unread(self, node: Node) -> bool:
        counters = self._table.counters(node, self._step)
        return any(each.satisfied and self._table.at((node.name, each.input), "stuck", self._step) for each in counters)

    def _ready_before(self, node: Node) -> tuple[str, ...]:
        queue = ready_queue(self._recording, self._step)
        return tuple(queue[: queue.index(node.name)]) if node.name in queue else ()

    def _outlook(self, node: Node, ahead: tuple[str, ...]) -> str:
        order = self._recording.order
        if self._table.at(self._plan.phase_of(node), "progress", self._step) == "stalled":
            return "but the given order broke off before it."
        if ahead:
            return f"behind {names(ahead)}."
        is_its_turn = order.policy == "function" or _by_the_order(self._recording, self._step)[:1] == [node.name]
        return f"and fires next, as {order.reason}." if is_its_turn and order.policy != "file" else "and fires next."

    def _starved(self, node: Node) -> list[Counter]:
        if self._state(node) in ("ready", "done", "failed"):
            return []
        fed, streams = self._recording.sources, self._plan.streams
        return [
            counter
            for counter in self._table.counters(node, self._step)
            if not counter.satisfied
            and not can_ask(node, counter.tensor in fed, counter.tensor in streams, counter.produced_tokens)
        ]

    def _chain(self, node: Node) -> list[Node]:
        """The node, the writer of its first starved input, and so on. In a cycle the last one is a repeat."""
        chain, seen = [node], set()
        while node not in seen and (starved := self._starved(node)):
            seen.add(node)
            if (writer := self._plan.full_graph.writer.get(starved[0].tensor)) is None:
                break
            chain.append(node := writer)
        return chain

    def _priors(self, node: Node) -> tuple[str, ...]:
        writer = self._plan.full_graph.writer

        def awaited(stop: Node | str) -> list[Node | str]:
            starved = self._starved(stop) if isinstance(stop, Node) else []
            return [writer.get(counter.tensor, counter.tensor) for counter in starved]

        def is_deepest(stop: Node | str) -> bool:
            return not any(isinstance(further, Node) and self._state(further) != "done" for further in awaited(stop))

        ancestors = reachable(awaited(node), awaited)
        return tuple(stop.name if isinstance(stop, Node) else stop for stop in ancestors if is_deepest(stop))

    def _waits(self, chain: list[Node]) -> str:
        first, last = self._starved(chain[0])[0], chain[-1]
        text = f"waits for input {first.input}, {quoted(first.tensor)}: {first}."
        if last in chain[:-1]:
            return f"{text} {describe_cycle(chain[chain.index(last) + 1 :][::-1])}"
        if len(chain) == 1:
            return f"{text} That tensor never comes, because {why_absent(self._plan.graph, first.tensor)}"
        links = [quoted(link.name) for link in chain[1:]]
        if len(links) > _MOST_LINKS_SHOWN:
            links[3:-2] = [f"{len(links) - 5:,} more nodes"]
        return f"{text} That comes from {', which waits for '.join(links)}, {self._ending(last)}"

    def _ending(self, node: Node) -> str:
        if starved := self._starved(node):
            tensor = starved[0].tensor
            return f"which waits for {quoted(tensor)} in vain, because {why_absent(self._plan.graph, tensor)}"
        state = self._state(node)
        if state == "failed":
            return f"which failed. {self._message(node)}"
        if state in ("done", "stalled"):
            fired = self._table.at(node.name, "fired", self._step)
            return f"which fired {times(fired)} and has nothing more to give."
        return (
            "which is ready." if state == "ready" else f"which waits for the {self._plan.phase_of(node)} pass to start."
        )
