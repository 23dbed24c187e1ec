"""The gradient of a node as a formula, read off the small graph that computes it."""

from workbench.graph.graph import Graph, derived
from workbench.graph.node import Node
from workbench.graph.regions import ASSEMBLE, VIEW
from workbench.text import number

_LONGEST = 90
_SUM, _PRODUCT, _POWER, _ATOM = range(4)
_INFIX = {
    "Add": ("+", _SUM),
    "Sub": ("−", _SUM),
    "Mul": ("·", _PRODUCT),
    "Div": ("/", _PRODUCT),
    "MatMul": ("@", _PRODUCT),
}
_BOOKKEEPING = (ASSEMBLE, VIEW, "ConstantOfShape")  # Their meaning lies in attributes, which a formula leaves out.
_Term = tuple[str, int]


@derived
def formulas(body: Graph) -> list[str | None]:
    """One per output, in x (or a, b, c), y and dy. None for one too long to help."""
    terms: dict[str, _Term | None] = {name: (name.removesuffix("16"), _ATOM) for name in body.inputs}
    for name, array in body.weights.items():
        terms[name] = (number(array.item()), _ATOM) if array.ndim == 0 and array.dtype.kind in "fi" else None
    for node in body.nodes:
        text, binding = _term(node, [term for name in node.inputs if (term := terms.get(name))])
        terms |= dict.fromkeys(node.outputs, (text[: _LONGEST + 1], binding))
    return [term[0] if (term := terms[name]) and len(term[0]) <= _LONGEST else None for name in body.outputs]


def _term(node: Node, operands: list[_Term]) -> _Term:
    def at(index: int, least: int) -> str:
        text, binding = operands[index]
        return text if binding >= least else f"({text})"

    if node.op in _BOOKKEEPING:
        return "…" * (_LONGEST + 1), _ATOM
    if node.op in _INFIX and len(operands) == 2:
        symbol, binding = _INFIX[node.op]
        return f"{at(0, binding)} {symbol} {at(1, binding + 1)}", binding
    if node.op == "WherePositive" and len(operands) == 2:
        return f"{at(0, _PRODUCT)} · [{at(1, _SUM)} > 0]", _PRODUCT
    if node.op == "Pow" and len(operands) == 2:
        return f"{at(0, _ATOM)}^{at(1, _ATOM)}", _POWER
    if len(operands) == 1:
        if node.op == "Cast":
            return operands[0]
        if node.op == "Neg":
            return f"−{at(0, _PRODUCT)}", _PRODUCT
        if node.op == "Transpose" and _swaps_the_last_two(node):
            return f"{at(0, _ATOM)}ᵀ", _ATOM
    name = "sum" if node.op == "ReduceSum" else node.op[0].lower() + node.op[1:]
    return f"{name}({', '.join(text for text, _ in operands)})", _ATOM


def _swaps_the_last_two(node: Node) -> bool:
    rank = len(perm := node.attributes.get("perm", ()))
    return rank > 1 and tuple(perm) == (*range(rank - 2), rank - 1, rank - 2)
