"""`wb.save_reproduction`: the blamed node alone, with the values that it was given."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from workbench.compare.comparison import Comparison
from workbench.errors import WorkbenchError
from workbench.formats.archives import directory_of
from workbench.formats.files import Kind, head_of, user_path, writable
from workbench.formats.onnx.save import save
from workbench.formats.tensors import require_array, write_npz
from workbench.graph.from_protos import detached
from workbench.graph.iterations import Value
from workbench.graph.node import EMPTY, Node
from workbench.runners.own_engine import standalone
from workbench.text import quoted
from workbench.trace.norms import computed_gradient
from workbench.trace.trace import Trace

_MARK = b"Written by wb.save_reproduction."
"""The model's description and the comment of each .npz. It tells them from the user's own model and inputs."""
_REPRODUCTION = Kind(
    "save_reproduction",
    "an earlier reproduction",
    lambda path: _MARK in head_of(path) or directory_of(path)[1] == _MARK,
    (),
)


def save_reproduction(source: Trace | Comparison, path: str | os.PathLike[str], node: str | None = None) -> list[Path]:
    """Write the blamed node as a small ONNX model, and its real inputs beside it, for a bug report.

    source: a trace, for the node of its first finding; or a comparison, for its culprit and suspects.
    path: "bug" or "bug.onnx" gives bug.onnx and bug.npz, which `wb.run(wb.load("bug.onnx"), "bug.npz")` runs. A
        comparison adds the reference's values as bug.expected.npz. A fault in a gradient adds bug.seeds.npz, which
        holds the gradients of the node's outputs.
    node: another node to write instead.

    Returns the paths. It replaces only the files of an earlier reproduction, and not those that `source` came from.
    The files hold the node's weights and data, so look before you share them.
    """
    if not isinstance(source, Trace | Comparison):
        raise WorkbenchError(f"save_reproduction takes a trace or a comparison, not {type(source).__name__}.")
    trace, target = source if isinstance(source, Trace) else source.trace, user_path(path, "save_reproduction")
    if os.path.isdir(target):  # noqa: PTH112 (Path.is_dir can raise.)
        raise WorkbenchError(f'{quoted(str(target))} is a folder. Name the files in it too, as in "folder/bug".')
    blamed = _blamed(source, trace, node)
    nodes = [trace.graph.node(name) for name in blamed.nodes]
    values = _operands(trace, nodes, blamed.given, blamed.turn)
    part = standalone(trace, nodes, values)
    outputs = part.output_tensors if blamed.is_backward else tuple(filter(None, nodes[-1].outputs))
    files = {".npz": {name: values[name] for name in part.inputs}}
    if blamed.is_backward:
        files[".seeds.npz"] = _seeds(trace, outputs, blamed.given, blamed.turn)
    elif isinstance(source, Comparison) and (expected := _expected(source, outputs, blamed.turn)):
        files[".expected.npz"] = expected
    for arrays in files.values():  # Before any file is written.
        for name, array in arrays.items():
            require_array(name, array)
    stem = target.name.removesuffix(".onnx")
    paths = [writable(target.parent / f"{stem}{end}", _REPRODUCTION, source.files) for end in (".onnx", *files)]
    header = detached(part.header) if part.header else onnx.ModelProto(producer_name="workbench")
    header.doc_string = _MARK.decode()
    save(replace(part, name=nodes[-1].name, outputs=outputs, aliases=EMPTY, header=header), paths[0])
    for file, arrays in zip(paths[1:], files.values(), strict=True):
        write_npz(file, arrays.items(), _MARK)
    for end in {".seeds.npz", ".expected.npz"} - files.keys():  # An earlier one's would pass for part of this one.
        with suppress(WorkbenchError):
            writable(target.parent / f"{stem}{end}", _REPRODUCTION, source.files).unlink(missing_ok=True)
    return paths


class _Blamed(NamedTuple):
    """`nodes` end with the culprit. `given` are operands that stand in for the trace's."""

    nodes: tuple[str, ...]
    turn: int
    is_backward: bool = False
    given: Mapping[str, Any] = EMPTY


def _blamed(source: Trace | Comparison, trace: Trace, node: str | None) -> _Blamed:
    if node is not None:
        return _Blamed((node,), max(_turns(trace, node) - 1, 0))
    if isinstance(source, Comparison) and (first := source.first):
        if first.node is None or first.phase == "update":
            what = f"the update of {quoted(first.tensor)}" if first.node else first.title
            raise WorkbenchError(f"The first difference is in {what}, which no node computes.")
        return _Blamed(
            source._outermost, 0 if first.inside else first.turn, first.phase == "backward", source._operands
        )
    if isinstance(source, Comparison) and source._outermost and trace.ok:  # The other runtime fails on them.
        return _Blamed(source._outermost, 0)
    notes_on_file = [each for each in trace.graph.findings if each.severity != "error"]
    finding = next((each for each in trace.findings if each not in notes_on_file), None)
    if finding is None or finding.node is None:
        cause = f" {finding.message}" if finding else ""
        raise WorkbenchError(f'No node is blamed here.{cause} Name one with node="...".')
    backward, tensor = trace.plan.backward, finding.tensor or ""
    turns = _turns(trace, finding.node)  # In a loop, that of a node that failed is the one that never ended.
    if backward and tensor in backward.primals:
        turn = min(backward.primals[tensor][1], turns - 1)
    else:
        spoiled = (turn for name, turn in trace.recording.nonfinite if name == tensor)
        turn = min(spoiled, default=turns - (finding.phase == "backward" or finding.severity != "error"))
    return _Blamed((finding.node,), max(turn, 0), finding.phase == "backward")


def _turns(trace: Trace, node: str) -> int:
    return max((trace.iterations(name) for name in trace.graph.node(node).outputs if name), default=0)


def _expected(comparison: Comparison, outputs: Sequence[str], turn: int) -> dict[str, Any]:
    iteration = next((row.iteration for row in (comparison.first, *comparison.rows[-1:]) if row), 0)
    return {
        row.tensor: comparison.arrays(row)[1]
        for row in comparison.rows
        if row.tensor in outputs
        and (row.phase, row.iteration, row.turn, row.inside) == ("forward", iteration, turn, ())
    }


def _operands(trace: Trace, nodes: Sequence[Node], given: Mapping[str, Any], turn: int) -> dict[str, Any]:
    written, values = {name for node in nodes for name in node.outputs}, {}
    for name in (name for node in nodes for name in node.reads if name and name not in written):
        turns = trace.iterations(name)
        values[name] = given[name] if name in given else trace.value(name, min(turn, turns - 1) if turns else None)
    return values


def _seeds(trace: Trace, outputs: Sequence[str], given: Mapping[str, Any], turn: int) -> dict[str, Any]:
    names: Mapping[Value, str] = trace.plan.backward.gradients if trace.plan.backward else EMPTY
    seeds = {name: given.get(names.get((name, turn), ""), computed_gradient(trace, name, turn)) for name in outputs}
    return {name: seed for name, seed in seeds.items() if seed is not None}
