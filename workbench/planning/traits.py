"""What the planners need to know about operators. One that is not listed gets a block of its own, which is safe."""

from workbench.graph.nesting import bodies_of
from workbench.graph.node import OWN_DOMAIN, Node
from workbench.graph.order import reachable
from workbench.ops.core import registry


def _standard(ops: str) -> frozenset[tuple[str, str]]:
    return frozenset(("", op) for op in ops.split())


_BROADCASTING = _standard(
    "Add Sub Mul Div Pow Mod Sum Mean Max Min PRelu Where And Or Xor Equal Greater GreaterOrEqual Less LessOrEqual "
    "BitShift BitwiseAnd BitwiseOr BitwiseXor"
)
_ELEMENTWISE = (
    _BROADCASTING
    | _standard(
        "Abs Neg Sign Floor Ceil Round Reciprocal Sqrt Exp Log Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh "
        "Acosh Atanh Relu LeakyRelu ThresholdedRelu Elu Selu Celu Gelu Sigmoid HardSigmoid HardSwish Swish Mish "
        "Softplus Softsign Shrink Clip Cast CastLike Identity Not BitwiseNot IsNaN IsInf"
    )
    | {(OWN_DOMAIN, "WherePositive")}
)
_HANDING_ON = _standard("Dropout Cast CastLike") | {(OWN_DOMAIN, "Pop"), (OWN_DOMAIN, "Memorize")}


def with_parts(node: Node) -> list[Node]:
    """The node, and those of its body, branches or function, at any depth."""

    def parts(outer: Node) -> list[Node]:
        return [part for body in ([outer.body] if outer.body else bodies_of(outer)) for part in body.nodes]

    return reachable([node], parts)


def has_user_kernel(node: Node) -> bool:
    """Whether `wb.register` gave it a kernel. Nothing can then be assumed from the operator's name."""
    return node.origin is None and registry.find(node).kernels != registry.find_built_in(node).kernels


def can_broadcast(node: Node) -> bool:
    return (node.domain, node.op) in _BROADCASTING


def is_constant(node: Node) -> bool:
    return (node.domain, node.op) == ("", "Constant") and not has_user_kernel(node)


def hides_tensors(node: Node) -> bool:
    """Whether it runs branches, a loop body or a function of the file, whose tensors are in no trace."""
    return bool(bodies_of(node))


def is_elementwise(node: Node) -> bool:
    """Whether each element of its one result needs only the matching element of each operand."""
    parts = (node,) if node.body is None else node.body.nodes
    by_name = all((part.domain, part.op) in _ELEMENTWISE for part in parts)
    return by_name and len(node.outputs) == 1 and not any(map(has_user_kernel, (node, *parts)))


def may_give_view(node: Node) -> bool:
    """Whether a result can be an operand seen through other strides. Only a trial tells whether it is."""
    if node.body is None:
        return _hands_on(node) and not has_user_kernel(node)
    handed_on = set(node.body.inputs)
    for part in node.body.nodes:
        if _hands_on(part) and part.inputs[0] in handed_on:
            handed_on.update(part.outputs)
    return not handed_on.isdisjoint(node.body.outputs)


def _hands_on(node: Node) -> bool:
    return registry.find_built_in(node).moves == "first" or (node.domain, node.op) in _HANDING_ON
