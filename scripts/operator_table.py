"""Writes the table of docs/operators.md from the registry: `python -m scripts.operator_table`."""

import re
from collections import defaultdict
from pathlib import Path

from workbench.autodiff import sequences
from workbench.graph.node import OWN_DOMAIN
from workbench.ops.core import registry
from workbench.ops.core.definition import Operator, zero_gradient

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"
_TABLE = re.compile(r"(?<=<!-- table -->\n).*(?=<!-- end of table -->)", re.DOTALL)
_GRADIENTS = ("any order", "first order", "by sequence", "zero", "none")


def _gradient(op: str, operator: Operator) -> str:
    if operator.gradient is None:
        return "by sequence" if op in sequences.RULES else "none"
    if operator.gradient is zero_gradient:
        return "zero"
    helper = registry.built_in.get((OWN_DOMAIN, f"{op}Gradient"))
    return "first order" if helper and helper.gradient is None else "any order"


def table() -> str:
    operators = {op: operator for (domain, op), operator in registry.built_in.items() if not domain}
    rows = defaultdict(list)
    for op, operator in sorted(operators.items()):
        rows[operator.family, _GRADIENTS.index(_gradient(op, operator))].append(op)
    lines = [f"| {family} | {_GRADIENTS[kind]} | {', '.join(ops)} |" for (family, kind), ops in sorted(rows.items())]
    header = [
        f"{len(operators)} operators have a NumPy kernel.",
        "",
        "| Family | Gradient | Operators |",
        "|---|---|---|",
    ]
    return "\n".join([*header, *lines, ""])


def refreshed(page: str) -> str:
    return _TABLE.sub(lambda _: table(), page)


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text("utf-8")), "utf-8")
