"""How much each kind of node requires, what it writes, and when it is done.

An ordinary node takes one value from every input and writes one to every output. The loop nodes differ:

- Pop takes one row of its input per firing. The input's one token goes with the first row.
- Memorize fires steps + 1 times, first on its initial value and then on each update. The last firing writes `value`
  and no `feedback`, which is what ends the loop.
- Stack takes one value per firing and writes only on its last.
"""

from workbench.graph.iterations import Value, own_firings
from workbench.scheduler.state import Channel, Firing, Port, Task


def planned_firings(task: Task) -> int | None:
    """None for a node that follows its inputs, and for a Pop whose rows are not known yet."""
    return own_firings(task.node, task.ports[0].channel.shape) if task.role else None


def requirement(port: Port) -> tuple[int, int]:
    """R for the next firing, in elements and tokens. Until a value is there, its inferred size stands in."""
    task, channel = port.task, port.channel
    totals = channel.totals
    if task.role == "Pop":
        return channel.size // (planned_firings(task) or 1), int(task.firings == 0)
    if task.role == "Memorize" and port.input != min(task.firings, 1):
        return 0, 0
    # A gradient node that reads iteration i needs everything up to it to have been produced.
    token = task.node.picks.get(port.input, port.consumed_tokens)
    if token < len(totals):
        return totals[token] - port.consumed, token + 1 - port.consumed_tokens
    tokens = token + 1 - port.consumed_tokens
    return channel.size * tokens, tokens


def next_firing(task: Task) -> Firing:
    node, iteration = task.node, task.firings
    reads: list[Value | None] = [None] * len(node.reads)
    for port in task.ports:
        if port.required_tokens or task.role == "Pop":
            token = port.consumed_tokens + port.required_tokens - 1
            reads[port.input] = port.channel.tensor, token if port.channel.is_stream else 0
    writes: list[Value | None] = []
    for output in task.outputs:
        writes.append((output.tensor, iteration if output.is_stream else 0) if output else None)
    if task.role is not None:
        last = iteration + 1 == planned_firings(task)
        if task.role == "Memorize" and last:
            writes[1] = None
        elif task.role == "Stack" and not last:
            writes[0] = None
        elif task.role == "Stack":
            channel = task.ports[0].channel
            reads = [(channel.tensor, token if channel.is_stream else 0) for token in range(iteration + 1)]
    return Firing(node, iteration, tuple(reads), tuple(writes))


def is_done(task: Task) -> bool:
    if task.role is not None:
        return task.firings == planned_firings(task)
    return task.has_read_its_whole_stream if task.repeats else task.firings > 0


def outputs_ended_early(task: Task) -> list[Channel | None]:
    """Those that get no more values though the node will fire again: the feedback, before a Memorize's last firing."""
    return task.outputs[1:] if task.role == "Memorize" and task.firings == task.node.attributes["steps"] else []
