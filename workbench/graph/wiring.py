"""How the operands of an If, a Loop, a Scan or a call of a local function meet those of the graph inside it.

All four are one pattern. The body runs some number of times. Some of its inputs are the same on every run, some are
states that one run hands to the next, and some are rows of an operand. Its outputs are the next states, and rows of the
node's results. A branch and a function run once, so their "next states" are simply their results.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from workbench.findings import Finding
from workbench.graph.graph import Graph
from workbench.graph.iterations import INNER_LOOP
from workbench.graph.node import Node
from workbench.text import count, quoted

CONTROL_OPS = frozenset({"If", "Loop", "Scan"})


class Miswired(Exception):
    """The node and its body do not fit each other."""


class Rows(NamedTuple):
    """A tensor of the body that is one row of the node's operand at `position`."""

    tensor: str
    position: int
    axis: int = 0
    backwards: bool = False


@dataclass(frozen=True, slots=True)
class Wiring:
    """Positions count through `node.reads`, except those of `stacked`, which count through `node.outputs`."""

    body: Graph
    fixed: Mapping[str, int]  # Input of the body → the operand that it is on every run.
    results: Sequence[str]  # The tensors of the last run that become the node's first outputs.
    states: Mapping[str, int] = field(default_factory=dict)  # Input of the body → its first value. `results` follow.
    sliced: Sequence[Rows] = ()
    stacked: Sequence[Rows] = ()
    counter: str = ""  # A Loop's iteration number,
    condition: tuple[str, str] = ("", "")  # and its condition, as the body reads and writes it.

    @property
    def operands(self) -> dict[str, int]:
        """Input of the body → the operand that it is, starts as, or is a row of."""
        return {**self.fixed, **self.states, **{rows.tensor: rows.position for rows in self.sliced}}

    @property
    def outputs(self) -> list[str]:
        """For each output of the node, the tensor of the body that it is, or is a stack of."""
        return [*self.results, *(rows.tensor for rows in self.stacked)]


def wirings(node: Node) -> list[Wiring]:
    """One, or for an If that of its then branch and that of its else branch. Raises Miswired."""
    if node.calls_function:
        found = [_function(node)]
    elif node.op == "If":
        found = [_branch(node, "then_branch"), _branch(node, "else_branch")]
    else:
        found = [_loop(node) if node.op == "Loop" else _scan(node)]
    for wiring in found:
        if (given := len(wiring.outputs)) < len(node.outputs):
            raise Miswired(f"it has {count(len(node.outputs), 'output')}, and {quoted(wiring.body.name)} gives {given}")
    return found


def is_batched_scan(node: Node) -> bool:
    """The Scan of opset 8 takes the lengths of its sequences first, and has a batch axis before all others."""
    return node.op == "Scan" and node.opset < 9 and not node.calls_function


def place_inside(node: Node, body: Graph, iteration: int | None) -> str:
    """How a message says which run of a body it is about. None stands for all of them."""
    if node.is_own(INNER_LOOP):
        return f"the inner loop {quoted(node.name)}" + ("" if iteration is None else f" (outer iteration {iteration})")
    if node.calls_function:
        return f"the function {node.title}"
    if node.op == "If":
        return f"the {'then' if body is node.attributes['then_branch'] else 'else'} branch of {node.title}"
    return f"the body of {node.title}" if iteration is None else f"iteration {iteration} of {node.title}"


def seen_from_outside(finding: Finding, node: Node, body: Graph, iteration: int | None) -> Finding:
    """Its message names the inner node. Its fields are names in the outer graph, so `node` is the one around it."""
    place = place_inside(node, body, iteration)
    onward = finding.inside or (((finding.node, finding.iteration),) if finding.node else ())
    inside = ((node.name, iteration or 0), *onward) if onward else ()
    deeper = finding.message.startswith(("In iteration ", "In the "))
    message = f"In {place}, i{finding.message[1:]}" if deeper else f"In {place}: {finding.message}"
    return Finding(finding.kind, finding.severity, message, node.name, details=finding.details, inside=inside)


def _function(node: Node) -> Wiring:
    assert node.body is not None
    given = [position for position, name in enumerate(node.reads) if name]
    if len(given) != len(node.body.inputs):
        raise Miswired(f"it has {count(len(node.inputs), 'input')}, which is more than its function takes")
    return Wiring(node.body, dict(zip(node.body.inputs, given, strict=True)), node.body.output_tensors)


def _branch(node: Node, attribute: str) -> Wiring:
    wiring, formals = _body(node, attribute)
    if len(node.inputs) != 1:
        raise Miswired(f"it takes 1 input, the condition, and has {len(node.inputs)}")
    if formals:
        raise Miswired(f"a branch takes no inputs, and its {attribute} declares {len(formals)}")
    return wiring


def _loop(node: Node) -> Wiring:
    wiring, formals = _body(node, "body")
    states, outputs = _given(node, 2), wiring.results
    if len(formals) != 2 + len(states) or len(outputs) < 1 + len(states):
        raise Miswired(
            f"it carries {count(len(states), 'value')}, so its body must have {2 + len(states)} inputs and at least "
            f"{count(1 + len(states), 'output')}, not {len(formals)} and {len(outputs)}"
        )
    return replace(
        wiring,
        states=dict(zip(formals[2:], states, strict=True)),
        results=outputs[1 : 1 + len(states)],
        stacked=[Rows(name, position) for position, name in enumerate(outputs[1:]) if position >= len(states)],
        counter=formals[0],
        condition=(formals[1], outputs[0]),
    )


def _scan(node: Node) -> Wiring:
    wiring, formals = _body(node, "body")
    operands, outputs = _given(node, int(is_batched_scan(node))), wiring.results
    scanned = node.attributes.get("num_scan_inputs")
    if not isinstance(scanned, int) or not 0 < scanned <= len(operands):
        raise Miswired(f"its num_scan_inputs must be between 1 and {len(operands)}, not {scanned}")
    states = len(operands) - scanned
    if len(formals) != len(operands) or len(outputs) < states:
        raise Miswired(
            f"its body must have {count(len(operands), 'input')} and at least {count(states, 'output')}, "
            f"not {len(formals)} and {len(outputs)}"
        )
    directions = "directions" if is_batched_scan(node) else "scan_input_directions"
    return replace(
        wiring,
        states=dict(zip(formals[:states], operands, strict=False)),
        results=outputs[:states],
        sliced=_rows(node, formals[states:], operands[states:], "scan_input_axes", directions),
        stacked=_rows(
            node, outputs[states:], range(states, len(outputs)), "scan_output_axes", "scan_output_directions"
        ),
    )


def _body(node: Node, attribute: str) -> tuple[Wiring, Sequence[str]]:
    """The wiring of what a body captures, and its other inputs."""
    body = node.attributes.get(attribute)
    if not isinstance(body, Graph):
        raise Miswired(f"it needs a graph as its attribute {quoted(attribute)}")
    positions = {name: position for position, name in enumerate(node.captures, len(node.inputs))}
    if missing := [name for name in body.captured if name not in positions]:
        raise Miswired(f"its {attribute} reads {quoted(missing[0])} of another graph")
    fixed = {name: positions[name] for name in body.captured}
    return Wiring(body, fixed, body.output_tensors), [name for name in body.inputs if name not in fixed]


def _given(node: Node, first: int) -> range:
    if "" in node.inputs[first:]:
        raise Miswired(f"its input {node.inputs.index('', first)} is left out, and is not optional")
    return range(first, len(node.inputs))


def _rows(node: Node, tensors: Sequence[str], positions: Sequence[int], axes: str, directions: str) -> list[Rows]:
    settings = [node.attributes.get(name) or (0,) * len(tensors) for name in (axes, directions)]
    for name, setting in zip((axes, directions), settings, strict=True):
        if not isinstance(setting, tuple) or [type(item) for item in setting] != [int] * len(tensors):
            raise Miswired(f"its {name} must hold {count(len(tensors), 'integer')}")
    return [Rows(*entry) for entry in zip(tensors, positions, *settings, strict=True)]
