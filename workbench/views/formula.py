"""A node as equations in the graph's own names. Those of a gradient are read off the small graph that computes it."""

import re
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from workbench.autodiff.operators import SEED
from workbench.dims.inference import Inference
from workbench.graph.dtypes import Array
from workbench.graph.graph import Graph, derived
from workbench.graph.iterations import Value
from workbench.graph.learning import is_exported
from workbench.graph.node import GRADIENT_DOMAIN, Node
from workbench.graph.regions import ASSEMBLE
from workbench.ops.core.call import Call, Info, Mismatch
from workbench.text import printable, quoted
from workbench.trace.plan import Plan
from workbench.trace.recording import Recording
from workbench.views.labels import is_tiny, short_name
from workbench.views.spellings import spelled
from workbench.views.statistics import is_numeric
from workbench.views.terms import Term, called, literal

_LARGEST_TERM = 40
_MOST_RESULTS = 4
_PLAIN_NAME = re.compile(r"(?!(NaN|Inf)$)[^\W\d][\w.]*")


class Names:
    """How the equations of one node write its tensors. They are cut short only where they stay distinct."""

    def __init__(self, plan: Plan, tensors: Iterable[str]) -> None:
        self._plan = plan
        primals = {plan.primal(name) for name in tensors}
        self._shorten = short_name if len(set(map(short_name, primals))) == len(primals) else printable

    def of(self, value: Value) -> str:
        """x, h[2] in a loop, d(x), or for a part of a gradient "d(x) from square"."""
        backward = self._plan.backward
        if backward is None or value[0] not in backward.primals:
            return self._forward(value)
        primal = backward.primals[value[0]]
        if backward.gradients[primal] == value[0]:
            return f"d({self._forward(primal)})"
        return f"d({self._forward(self._whole_of(value[0]))}) from {self.giver(value[0])}{self._place(value[0])}"

    def _whole_of(self, part: str) -> Value:
        """The value to whose gradient it belongs. A part that a slice hands on is filed under that slice."""
        plan = self._plan
        assert plan.backward is not None
        node, primal = plan.full_graph.writer[part], plan.backward.primals[part]
        if node.domain == GRADIENT_DOMAIN and node.inputs == (plan.backward.gradients[primal],):
            sliced = plan.graph.by_name[str(node.origin)].inputs[0]
            return sliced, primal[1] if sliced in plan.streams else 0
        return primal

    def giver(self, part: str) -> str:
        """The node that hands back a part, with its iteration."""
        node = self._plan.full_graph.writer[part]
        if node.domain != GRADIENT_DOMAIN:
            return "the seed" if node.op == SEED else "the zero fill"
        mark = re.search(r"\.grad(\[\d+\])[^.]*$", node.name)
        return self._spelled(str(node.origin)) + (mark[1] if mark else "")

    def _place(self, part: str) -> str:
        """x · x hands back two parts."""
        node, backward = self._plan.full_graph.writer[part], self._plan.backward
        assert backward is not None
        alike = [name for name in node.outputs if backward.primals[name] == backward.primals[part]]
        return f" (use {alike.index(part) + 1} of {len(alike)})" if len(alike) > 1 else ""

    def _forward(self, value: Value) -> str:
        graph, (name, iteration) = self._plan.graph, value
        mark = f"[{iteration}]" if name in self._plan.streams else ""
        return self._spelled(_labels(graph).get(name, name)) + mark

    def _spelled(self, name: str) -> str:
        """In quotes, if it could be taken for arithmetic."""
        short = self._shorten(name)
        return short if _PLAIN_NAME.fullmatch(short) else quoted(short)


@derived
def _labels(graph: Graph) -> dict[str, str]:
    """An output is called by its label, if its tensor has only the name that the Builder made up."""
    return {
        tensor: label
        for label, tensor in graph.aliases.items()
        if (node := graph.writer.get(tensor)) and re.fullmatch(rf"{re.escape(node.op)}(_\d+)?", tensor)
    }


def constant(plan: Plan, name: str, recording: Recording | None) -> Array | None:
    """The value of a tiny constant, which an equation has in place of its name. The run's counts, if there is one."""
    graph, info = plan.graph, plan.info(name)
    if name in graph.weights:
        is_constant = name in graph.constants or (info.shape == () and is_exported(graph))
    else:
        is_constant = name in graph.writer and graph.writer[name].op == "Constant"
    if not is_constant or not is_tiny(info.shape):
        return None
    value = recording.load((name, 0)) if recording and (name, 0) in recording.values else info.value
    return value if is_numeric(value) else None


def gradient_formula(plan: Plan, node: Node, recording: Recording | None = None) -> str:
    """d(x) = …, for a gradient node whose rule is short enough to read."""
    if node.domain != GRADIENT_DOMAIN or len(node.outputs) > _MOST_RESULTS:
        return ""
    names = Names(plan, (*filter(None, node.inputs), *node.outputs))
    operands = [name and names.of((name, node.picks.get(at, 0))) for at, name in enumerate(node.inputs)]
    results = zip(node.outputs, rule_terms(plan, node, recording), strict=True)
    return "; ".join(f"{names.of((name, 0))} = {term.written(operands)}" for name, term in results if term)


def rule_terms(plan: Plan, node: Node, recording: Recording | None) -> Sequence[Term | None]:
    """For each result of a gradient node, its term in the node's inputs. None for one too long to help."""
    if node.body is None:
        return [None] * len(node.outputs)
    constants = [constant(plan, name, recording) for name in node.inputs]
    key = tuple(None if value is None else value.tobytes() for value in constants)
    known = _known_terms(node.body)
    if key not in known:
        known[key] = _terms(node.body, constants, _inference(plan.graph))
    return known[key]


@derived
def _known_terms(_: Graph) -> dict[Hashable, Sequence[Term | None]]:
    """By the constants among its inputs. Alike nodes share one body, so a large graph has few."""
    return {}


@derived
def _inference(_: Graph) -> Inference:
    return Inference(built_in=True)


def _terms(body: Graph, constants: Sequence[Array | None], infer: Inference) -> list[Term | None]:
    """Inference gives the shapes, and works out all that depends on constants alone."""
    infos = {name: Info.of(array) for name, array in body.weights.items()}
    terms = {name: _literal(info) for name, info in infos.items()}
    for slot, (name, value) in enumerate(zip(body.inputs, constants, strict=True)):
        declared: Any = body.declared.get(name, Info(()))  # A slice's body has no node, and declares nothing.
        infos[name] = Info(declared.shape, declared.dtype, value)
        terms[name] = _literal(infos[name]) or Term(declared.shape, slot=slot)
    for node in body.nodes:
        try:
            call = infer(node, [infos[name] if name else None for name in node.inputs])
        except Mismatch:
            return [None] * len(body.outputs)
        infos |= zip(node.outputs, call.outputs, strict=True)
        terms |= dict.fromkeys(node.outputs)
        is_inner_assembly = node.is_own(ASSEMBLE) and node.outputs[0] in body.readers  # Its shape would not show.
        if len(node.outputs) == 1 and call.concrete and not is_inner_assembly:
            term = _literal(call.outputs[0]) or _term(call, [terms.get(name) for name in node.inputs])
            terms[node.outputs[0]] = term if term and term.size <= _LARGEST_TERM else None
    return [terms[name] for name in body.outputs]


def _literal(info: Info) -> Term | None:
    return literal(info.value) if is_numeric(info.value) and is_tiny(info.shape) else None


def _term(call: Call, parts: Sequence[Any]) -> Term | None:
    """An ONNX operator that is no arithmetic is written as a call, with dots for its attributes."""
    node, shape = call.node, call.output_shape()
    if node.op in ("Mul", "Div", "Pow"):
        for index in (1, 0) if node.op == "Mul" else (1,):
            one, other = parts[index], parts[1 - index]
            if one and other and one.literal is not None and (one.literal == 1).all() and other.shape == shape:
                return other  # type: ignore[no-any-return]
    if term := spelled(call, parts):
        return term
    given = [parts[index] for index in call.given]
    if node.domain or not given or None in given:
        return None
    return called(node.op, None, shape, given, *["…"] * bool(node.attributes))  # type: ignore[arg-type]
