"""`wb.save_reproduction`: the blamed node alone, with the values that it was given."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError
from workbench.formats.files import user_path
from workbench.formats.onnx_out import save
from workbench.graph.loops import Value
from workbench.graph.node import EMPTY, Node
from workbench.text import quoted
from workbench.trace.gradients import computed_gradient
from workbench.trace.trace import Trace
from workbench.verify.comparison import Comparison
from workbench.verify.npz import write_npz
from workbench.verify.standalone import standalone


def save_reproduction(source: Trace | Comparison, path: str | os.PathLike[str], node: str | None = None) -> list[Path]:
    """Write the blamed node as a small ONNX model, and its real inputs beside it, for a bug report.

    source: a trace, for the node of its first finding; or a comparison, for its culprit and suspects.
    path: "bug" or "bug.onnx" gives bug.onnx and bug.npz, which `wb.run(wb.load("bug.onnx"), "bug.npz")` runs. A
        comparison adds the reference's values as bug.expected.npz. A fault in a gradient adds bug.seeds.npz, which
        holds the gradients of the node's outputs.
    node: another node to write instead.

    Returns the paths. The files hold the node's weights and data, so look before you share them.
    """
    if not isinstance(source, Trace | Comparison):
        raise WorkbenchError(f"save_reproduction takes a trace or a comparison, not {type(source).__name__}.")
    trace, target = source if isinstance(source, Trace) else source.trace, user_path(path, "save_reproduction")
    first = source.first if isinstance(source, Comparison) and node is None else None
    finding = next((finding for finding in trace.findings if finding.node), None) if node is None else None
    if (name := first.node if first else finding.node if finding else node) is None:
        raise WorkbenchError('No node is blamed here. Name one with node="...".')
    if first and first.phase == "update":
        raise WorkbenchError(
            f"The first difference is in the update of {quoted(first.tensor)}, which no node computes."
        )
    suspects = source.suspects if first and isinstance(source, Comparison) else ()
    nodes = [trace.graph.node(each) for each in (*suspects, name)]
    turn = first.turn if first else _first_spoiled_turn(trace, nodes[-1])
    given = source._operands if first and isinstance(source, Comparison) else EMPTY
    values = _operands(trace, nodes, given, turn)
    part = standalone(trace, nodes, values)
    outputs = tuple(name for name in nodes[-1].outputs if name)
    is_backward = any(each and each.phase == "backward" for each in (first, finding))
    files = {".npz": {name: values[name] for name in part.inputs}}
    if is_backward:
        outputs = part.output_tensors
        files[".seeds.npz"] = _seeds(trace, outputs, given, turn)
    if isinstance(source, Comparison) and not is_backward:
        rows = [row for row in source.rows if row.phase == "forward" and row.tensor in outputs]
        when = (first.iteration, first.turn) if first else (source.rows[-1].iteration if source.rows else 0, turn)
        files[".expected.npz"] = {
            row.tensor: source.arrays(row)[1] for row in rows if (row.iteration, row.turn) == when
        }
    stem = target.name.removesuffix(".onnx")
    paths = [target.parent / f"{stem}{suffix}" for suffix in (".onnx", *files)]
    save(replace(part, name=name, outputs=outputs, aliases=EMPTY), paths[0])
    for file, arrays in zip(paths[1:], files.values(), strict=True):
        write_npz(file, arrays.items())
    return paths


def _first_spoiled_turn(trace: Trace, node: Node) -> int:
    """In a loop, the turn that went wrong: the first with a NaN or Inf, or else the one that never ended."""
    turns = [turn for name, turn in trace._recording.nonfinite if name in node.outputs]
    return min(turns, default=max((trace.iterations(name) for name in node.outputs if name), default=0))


def _operands(trace: Trace, nodes: Sequence[Node], given: Mapping[str, Any], turn: int) -> dict[str, Any]:
    written, values = {name for node in nodes for name in node.outputs}, {}
    for name in (name for node in nodes for name in node.reads if name and name not in written):
        turns = trace.iterations(name)
        values[name] = given[name] if name in given else trace.value(name, min(turn, turns - 1) if turns else None)
    return values


def _seeds(trace: Trace, outputs: Sequence[str], given: Mapping[str, Any], turn: int) -> dict[str, Any]:
    names: Mapping[Value, str] = trace._plan.backward.gradients if trace._plan.backward else EMPTY
    seeds = {name: given.get(names.get((name, turn), ""), computed_gradient(trace, name, turn)) for name in outputs}
    return {name: seed for name, seed in seeds.items() if seed is not None}
