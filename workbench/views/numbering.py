"""The browser knows nodes, inputs of nodes (ports) and tensors by number."""

from typing import Any, TypeAlias

from workbench.findings import Finding
from workbench.graph.graph import Graph

Json: TypeAlias = dict[str, Any]


class Numbering:
    def __init__(self, program: Graph) -> None:
        self.nodes = {node.name: index for index, node in enumerate(program.nodes)}
        names = dict.fromkeys((*program.sources, *program.writer, *program.readers, *program.output_tensors))
        self.tensors = {name: index for index, name in enumerate(names)}
        ports = ((node.name, index) for node in program.nodes for index, name in enumerate(node.reads) if name)
        self.ports = {port: index for index, port in enumerate(ports)}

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
            "path": [self.tensors[name] for name in finding.path if name in self.tensors],
            "waiting": [self.nodes[name] for name in finding.waiting if name in self.nodes],
        }
