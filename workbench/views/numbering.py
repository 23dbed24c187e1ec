"""The browser knows nodes, inputs of nodes (ports) and tensors by number."""

from collections.abc import Hashable
from typing import Any, TypeAlias

from workbench.findings import Finding
from workbench.graph.node import GRADIENT_DOMAIN
from workbench.trace.plan import Plan

Json: TypeAlias = dict[str, Any]


class Numbering:
    def __init__(self, plan: Plan) -> None:
        program = plan.full_graph
        self.nodes = {node.name: index for index, node in enumerate(program.nodes)}
        names = dict.fromkeys((*program.sources, *program.writer, *program.readers, *program.output_tensors))
        self.tensors = {name: index for index, name in enumerate(names)}
        ports = ((node.name, index) for node in program.nodes for index, name in enumerate(node.reads) if name)
        self.ports = {port: index for index, port in enumerate(ports)}
        self.parts_on_edge = _parts_on_edge(plan)

    def __contains__(self, name: object) -> bool:
        return name in self.nodes or name in self.tensors

    def finding(self, step: int, finding: Finding) -> Json:
        return {
            "step": step,
            "kind": finding.kind,
            "severity": finding.severity,
            "message": finding.message,
            "details": finding.details,
            "phase": finding.phase,
            "node": self.nodes.get(finding.node or "", -1),
            "tensor": self.tensors.get(finding.tensor or "", -1),
            "element": finding.element,
            "iteration": finding.iteration,
            "inside": finding.inside,
            "path": [self.tensors[name] for name in finding.path if name in self.tensors],
            "waiting": [self.nodes[name] for name in finding.waiting if name in self.nodes],
        }


def _parts_on_edge(plan: Plan) -> dict[str, list[str]]:
    """A node that reads one value twice, or in every iteration, has one edge for it and hands back several parts.

    For each such part, all of them.
    """
    edges: dict[Hashable, list[str]] = {}
    for node in plan.passes.get("backward", ()):
        if plan.backward and node.domain == GRADIENT_DOMAIN:
            for part in node.outputs:
                edges.setdefault((node.origin, plan.backward.primals[part]), []).append(part)
    return {part: parts for parts in edges.values() if len(parts) > 1 for part in parts}
