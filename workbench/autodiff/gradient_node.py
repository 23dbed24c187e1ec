"""The operator of the nodes that each stand for one gradient rule: its kernel, and its own gradient."""

from typing import Any

from workbench.autodiff.driver import backward_pass
from workbench.autodiff.expansion import expand
from workbench.autodiff.flattening import flattened
from workbench.autodiff.operators import Deferred
from workbench.autodiff.request import Request
from workbench.dims.inference import Inference
from workbench.dims.shapes import Shapes
from workbench.graph.dtypes import is_float
from workbench.graph.emitter import DEFAULT_OPSET, Tensor
from workbench.graph.node import GRADIENT_DOMAIN
from workbench.graph.rewriting import Rewriter, inline
from workbench.limits import DEFAULT_LIMITS
from workbench.ops.core import registry
from workbench.ops.core.backward import Backward, NoGradient
from workbench.ops.core.call import Call, Info
from workbench.ops.core.definition import Kernel, Operator
from workbench.ops.core.registry import runs_inside


def _second_derivative(g: Backward) -> Any:
    """For a rule that waits for the run. Once the shapes are known, it is a graph like any other."""
    first: Deferred = g.call.attributes["rule"]
    if runs_inside(first.forward):
        raise NoGradient("the gradient through a branch, loop body or function has no derivative of its own")
    infos: list[Any] = list(g.call.inputs)
    dys, inputs, outputs = first.split(infos)
    arriving = [dy is not None and is_float(y.dtype) for dy, y in zip(dys, outputs, strict=True)]
    wanted = [want and is_float(x.dtype) for want, x in zip(first.wanted, inputs, strict=True)]
    rule = expand(Call(first.forward, inputs, outputs), arriving, wanted, Inference(built_in=True))
    operands = dict(zip(rule.body.inputs, rule.operands, strict=True))
    given = {name: infos[at] for name, at in operands.items()}
    bound = {name: g.inputs[at].name for name, at in operands.items()}

    # A seed is an array, and ours are tensors. So each result is multiplied by its own, and seeded with ones.
    weighted, seeds = Rewriter(rule.body, DEFAULT_OPSET), []
    for node in rule.body.nodes:
        weighted.keep(node)
    results = dict(zip(rule.results, rule.body.outputs, strict=True))
    for index, dy in zip((index for index, want in enumerate(first.wanted) if want), g.dys, strict=True):
        if dy is not None and index in results:
            name = weighted._names.fresh("seed")
            given[name], bound[name] = inputs[index]._replace(value=None), dy.name
            seeds.append((weighted.tensor(results[index]) * weighted.tensor(name)).name)
    graph = weighted.graph(inputs=tuple(given))
    shapes = Shapes(graph, {**given, **{name: Info.of(array) for name, array in graph.weights.items()}}, DEFAULT_LIMITS)
    wrt = tuple(name for name in operands if is_float(given[name].dtype))
    backward = backward_pass(shapes, Request(dict.fromkeys(seeds), wrt), DEFAULT_LIMITS)
    renamed = inline(g, flattened(shapes, backward, DEFAULT_LIMITS), bound, "rule")
    gradients = {operands[name]: Tensor(g, renamed[backward.gradients[name, 0]], given[name].dtype) for name in wrt}
    return [gradients.get(at) for at in range(len(infos))]


_BY_RULE = Kernel(
    "gradient rule",
    lambda call, values: call.attributes["rule"].run(values),
    lambda call: None,
    "it runs the rule of the forward operator with the built-in kernels",
)
registry.built_in[GRADIENT_DOMAIN, registry.ANY_OP] = Operator(
    family="gradient", kernels=(_BY_RULE,), gradient=_second_derivative, foldable=False
)
