"""Writes the table of docs/operators.md from the registry: `python -m scripts.operator_table`."""

import re
from collections import defaultdict
from pathlib import Path

from workbench.graph.node import OWN_DOMAIN
from workbench.graph.schemas import first_opsets
from workbench.ops import sequences
from workbench.ops.core import registry
from workbench.ops.core.definition import Operator, zero_gradient
from workbench.ops.vendor.forms import MICROSOFT

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"
_TABLE = re.compile(r"(?<=<!-- table -->\n).*(?=<!-- end of table -->)", re.DOTALL)
_GRADIENTS = ("any order", "first order", "by sequence", "zero", "none")


def _is_vendors(domain: str, op: str) -> bool:
    return domain == MICROSOFT or (not domain and op not in first_opsets())


def _gradient(domain: str, op: str, operator: Operator) -> str:
    if operator.gradient is None:
        return "by sequence" if op in sequences.SEQUENCE_GRADIENTS else "none"
    if operator.gradient is zero_gradient:
        return "zero"
    helper = registry.built_in.get((OWN_DOMAIN, f"{'Vendor' * bool(domain)}{op}Gradient"))
    return "first order" if helper and helper.gradient is None else "any order"


def table() -> str:
    operators = {key: operator for key, operator in registry.built_in.items() if key[0] in ("", MICROSOFT)}
    rows = defaultdict(list)
    for (domain, op), operator in sorted(operators.items(), key=lambda item: item[0][1]):
        family = "vendor" if _is_vendors(domain, op) else operator.family
        rows[family, _GRADIENTS.index(_gradient(domain, op, operator))].append(op)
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
