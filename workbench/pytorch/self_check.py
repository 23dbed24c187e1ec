"""Whether a graph computes what its module does on the example inputs, and if not, where the two part."""

import ast
import linecache
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.graph.code_lines import source_line
from workbench.graph.dtypes import Array, is_float
from workbench.graph.graph import Graph
from workbench.graph.nesting import bodies_of
from workbench.graph.node import Node
from workbench.graph.order import reachable
from workbench.ops.core import registry
from workbench.ops.core.definition import zero_gradient
from workbench.ops.randomness import may_draw
from workbench.pytorch.example import Example, as_array, tensors_in
from workbench.pytorch.exporting import CALL
from workbench.pytorch.shadowing import Shadow, Twins, gaps, own_code, size_of, tolerance
from workbench.runtime.run import run
from workbench.text import listing, number, printable, quoted, shape_text
from workbench.trace.trace import Trace

_SHAKEN_RUNS = 3
_MARGIN = 8  # A difference counts if it is this many times what shaking the module does.


class _Key(NamedTuple):
    """What is compared: an output, or the gradient of an input or a parameter."""

    tensor: str
    is_gradient: bool


class _Result(NamedTuple):
    array: Array
    tolerance: float


class _CannotCheck(Exception):
    pass


def self_check(graph: Graph, example: Example) -> tuple[Finding, ...]:
    """An error for a difference, a warning for what could not be compared, and nothing if all agrees."""
    try:
        with np.errstate(all="ignore"):
            check = _Check(graph, example)
            if difference := check.difference():
                return (difference,)
        what, reason = "gradients were", check.why_no_gradients
    except (_CannotCheck, WorkbenchError) as error:
        what, reason = "outputs and gradients were", str(error)
    message = f"The graph's {what} not checked against the PyTorch module's: {reason}"
    return (Finding("graph", "warning", message),) if reason else ()


class _Check:
    def __init__(self, graph: Graph, example: Example) -> None:
        self._graph, self._example = _showing_masks(graph), example
        self._seeds: dict[str, Array] = {}
        self.why_no_gradients = ""

    def difference(self) -> Finding | None:
        """Each stage runs only if a difference is left, so a healthy graph mostly costs one run of each side."""
        theirs = self._run_module()
        self._trace = self._run_graph(theirs)
        if not self._differing(theirs):
            return None
        values, gradients = Twins(self._tensors(backward=False)), Twins(self._tensors(backward=True))
        rankings = [self._trace.value(node.outputs[1]) for node in self._graph.nodes if node.op == "TopK"]
        in_step = partial(Shadow, values, gradients, self._draws(), rankings)
        theirs = self._run_module(shadow := in_step())
        differing = self._differing(theirs)
        for seed in range(_SHAKEN_RUNS):
            if differing:
                shaken = self._run_module(in_step(shake=seed))
                differing = {k: gap for k, gap in differing.items() if not _explains(shaken.get(k), theirs[k], gap)}
        if not differing:
            return None
        if not shadow.drew_alike:
            raise _CannotCheck("they differ, but the two could not be given the same random numbers.")
        return self._finding(next(iter(differing)), theirs, shadow)

    def _run_module(self, shadow: Shadow | None = None) -> dict[_Key, _Result]:
        """Outputs first, then gradients."""
        graph, module = self._graph, self._example.module
        with self._example.borrowed(copy_parameters=True):
            sources = dict(module.named_parameters())
            given = self._example.arguments()
            sources |= {name: x.requires_grad_(x.is_floating_point()) for name, x in self._inputs(given).items()}
            args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, given)  # A leaf may not be changed in place.
            try:
                with shadow or nullcontext():
                    returned = module(*args, **kwargs)
            except Exception as error:  # It runs the user's code.
                raise _CannotCheck(f"the module raised {reason_of(error)}") from error
            outputs = self._outputs(returned)
            results = {_Key(name, False): _result(output) for name, output in outputs.items()}
            if any(np.isnan(result.array).any() for result in results.values()):
                self.why_no_gradients = "the module's output has a NaN on the example inputs."
            if self.why_no_gradients:
                return results
            if not self._seeds:  # Random, so that errors cannot cancel as they would in a plain sum.
                draw = np.random.default_rng(0).standard_normal
                floats = {name: output for name, output in outputs.items() if output.is_floating_point()}
                self._seeds = {name: as_array(torch.tensor(draw(y.shape)).to(y)) for name, y in floats.items()}
            wrt = {name: x for name, x in sources.items() if x.requires_grad and name in graph.sources}
            seeds = {outputs[name]: seed for name, seed in self._seeds.items() if outputs[name].requires_grad}
            gradients = [torch.zeros_like(x) for x in wrt.values()] if not seeds else []
            try:
                if wrt and seeds:
                    arriving = [torch.tensor(seed).to(output) for output, seed in seeds.items()]
                    if shadow:
                        shadow.turn_backward(arriving)
                    with shadow or nullcontext():
                        gradients = torch.autograd.grad([*seeds], [*wrt.values()], arriving, materialize_grads=True)
            except Exception as error:
                self.why_no_gradients = f"the module's backward pass raised {reason_of(error)}"
            return results | {_Key(name, True): _result(each) for name, each in zip(wrt, gradients, strict=False)}

    def _inputs(self, arguments: Any) -> dict[str, Any]:
        """By the graph's names. A Python number is an input only if it was declared dynamic."""
        tensors = tensors_in(arguments)
        if len(tensors) != len(self._graph.inputs):
            raise _CannotCheck("the graph has inputs that are no tensors in the example.")
        return dict(zip(self._graph.inputs, tensors, strict=True))

    def _outputs(self, returned: Any) -> dict[str, Any]:
        tensors = tensors_in(returned)
        if len(tensors) != len(self._graph.outputs):  # A size that is dynamic is an output too.
            leaves = pytree.tree_leaves(returned)
            tensors = [torch.as_tensor(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor | int | float)]
        if len(tensors) != len(self._graph.outputs):
            raise _CannotCheck("what the module returns could not be paired with the graph's outputs.")
        return dict(zip(self._graph.outputs, tensors, strict=True))

    def _run_graph(self, theirs: Mapping[_Key, _Result]) -> Trace:
        inputs = {name: as_array(x) for name, x in self._inputs(self._example.arguments()).items()}
        wrt = [key.tensor for key in theirs if key.is_gradient]
        if wrt and self._seeds:
            try:
                return run(self._graph, inputs, self._seeds, wrt)
            except WorkbenchError:  # A seed does not fit its output, and comparing the outputs will say so.
                self.why_no_gradients = "the graph's outputs are not of the module's shapes and dtypes."
        return run(self._graph, inputs)

    def _ours(self, key: _Key) -> Array | None:
        try:
            return np.asarray((self._trace.grad if key.is_gradient else self._trace.value)(key.tensor))
        except WorkbenchError:
            return None

    def _differing(self, theirs: Mapping[_Key, _Result]) -> dict[_Key, float]:
        """The largest gap of each tensor that has one beyond its tolerance."""
        differing = {}
        for key, (expected, share) in theirs.items():
            ours = self._ours(key)
            if ours is None and not key.is_gradient:
                raise _CannotCheck(f"the graph does not run on the example inputs. {self._trace.findings[0].message}")
            if ours is None:
                if self._seeds and not self.why_no_gradients:
                    self.why_no_gradients = f"the graph gives none for {quoted(key.tensor)}."
            elif (gap := float(self._gaps(key, ours, expected).max(initial=0))) > share * size_of(expected):
                differing[key] = gap
        return differing

    def _gaps(self, key: _Key, ours: Array, expected: Array) -> Array:
        if ours.shape != expected.shape:
            return np.array(np.inf)
        gap = gaps(ours, expected)
        if np.isfinite(gap.max(initial=0)):
            return gap
        if not np.isfinite(ours).all() and not np.isfinite(expected).all():  # How far a NaN spreads is not defined.
            return np.where(np.isfinite(ours) & np.isfinite(expected), gap, 0)
        if key.is_gradient and key.tensor in self._graph.inputs:  # As for the target of a loss, which nobody trains.
            return np.where(np.isinf(expected), 0, gap)
        return gap

    def _tensors(self, *, backward: bool) -> dict[str, Array]:
        nodes = self._backward_nodes() if backward else self._graph.nodes
        names = (name for node in nodes for name in node.outputs if name and self._trace.iterations(name))
        return {name: value for name in names if isinstance(value := self._trace.value(name), np.ndarray)}

    def _backward_nodes(self) -> tuple[Node, ...]:
        return self._trace.plan.backward.nodes if self._trace.plan.backward else ()

    def _draws(self) -> list[Array]:
        """What PyTorch draws for each random call: a Dropout's mask, and otherwise the result of the whole call."""
        last = {node.metadata.get(CALL): node for node in self._graph.nodes}
        names = [
            node.outputs[1] if node.op == "Dropout" else last[node.metadata.get(CALL)].outputs[0]
            for node in self._graph.nodes
            if may_draw(node) and not bodies_of(node)
            if node.op != "Dropout" or all(self._trace.value(name) for name in node.inputs[1:])  # A ratio, in training.
        ]
        return [np.asarray(self._trace.value(name)) for name in names if self._trace.iterations(name)]

    def _finding(self, key: _Key, theirs: Mapping[_Key, _Result], shadow: Shadow) -> Finding:
        ours, expected = self._ours(key), theirs[key].array
        assert ours is not None
        if ours.shape != expected.shape:
            what = f"has the shape {shape_text(ours.shape)}, where PyTorch gives {shape_text(expected.shape)}"
        else:
            at = np.unravel_index(self._gaps(key, ours, expected).argmax(), ours.shape)
            place = f" at {list(map(int, at))}" if at else ""
            what = f"is {number(float(ours[at]))}{place}, where PyTorch gives {number(float(expected[at]))}"
        subject = f"the gradient of {quoted(key.tensor)}" if key.is_gradient else f"the output {quoted(key.tensor)}"
        message = f"The graph is not what the PyTorch module computes: on the example inputs, {subject} {what}."
        suspects = (self._backward_suspects if key.is_gradient else self._forward_suspects)(key.tensor, shadow)
        if lines := own_code(shadow.strays[True]) if key.is_gradient else ():  # It has no node that could be blamed.
            code = listing((printable(source_line(*at, linecache.getline(*at).strip())) for at in lines), 2)
            if len(suspects) == 1:
                message += f" The two agree from the outputs back to the result of {self._title(suspects[0])}."
            message += f" An export has no hooks and no custom backward, and PyTorch's backward pass ran {code}"
            return Finding("graph", "error", message)
        if len(suspects) != 1:
            places = listing((f"{self._title(node)} ({printable(node.source or '')})" for node in suspects), 3)
            message += " Where the two part could not be narrowed down" + (f" beyond {places}." if places else ".")
            return Finding("graph", "error", message)
        (node,) = suspects
        message += f" The two first part at {'the gradient of ' * key.is_gradient}{self._title(node)}.{node.made_at}"
        return Finding("graph", "error", message, node.name)

    def _forward_suspects(self, output: str, shadow: Shadow) -> list[Node]:
        """The first call since the last twins at whose line PyTorch, too, made a result that has none."""
        graph = self._graph

        def unexplained(names: Any) -> list[Node]:
            return [graph.writer[name] for name in names if name in graph.writer and name not in shadow.twinned]

        region = set(reachable(unexplained([graph.tensor(output)]), lambda node: unexplained(node.reads)))
        for node in {node.metadata.get(CALL): node for node in graph.nodes if node in region}.values():
            sizes = {np.size(self._trace.value(name)) for name in node.outputs if name}
            if any(stray.size in sizes and stray.is_from(node.source) for stray in shadow.strays[False]):
                return [node]
        return []

    def _backward_suspects(self, source: str, shadow: Shadow) -> list[Node]:
        """The calls, one a line, that turn a gradient with a twin into one without, on the way back to the source."""
        graph, backward = self._graph, self._trace.plan.backward
        assert backward is not None
        gradient = {tensor: name for (tensor, _), name in backward.gradients.items()}
        right = {  # Zeros have a twin by chance.
            (node.origin, backward.primals[name][0])
            for node in backward.nodes
            for name in node.outputs
            if name in shadow.twinned and np.any(self._trace.value(name))
        }
        suspects: dict[str | None, Node] = {}
        blockers: dict[str | None, Node] = {}  # They may block in PyTorch too, so any other suspect goes first.

        def is_right(tensor: str) -> bool:
            """Our whole gradient may be the twin of what one reader gives in PyTorch, if the others give us none."""
            lacks_a_part = gradient.get(tensor) in shadow.added_to and len(graph.readers.get(tensor, ())) > 1
            return gradient.get(tensor) in shadow.twinned and not lacks_a_part

        def onwards(reached: tuple[str, Node | None]) -> Iterator[tuple[str, Node | None]]:
            """With each tensor goes the first node on the way to it that lets no gradient through, as Round does."""
            tensor, blocker = reached
            for node in graph.readers.get(tensor, ()):
                if (node.name, tensor) in right or node.op in ("Shape", "Size"):
                    continue
                blocks = registry.find(node).gradient is zero_gradient
                for name in filter(None, node.outputs):
                    if is_right(name):
                        (blockers if blocker else suspects)[(blocker or node).source] = blocker or node
                    elif is_float(getattr(self._trace.value(name), "dtype", None)):  # No gradient passes a mask.
                        yield name, blocker or (node if blocks else None)

        start: tuple[str, Node | None] = source, None
        reachable([start], onwards)
        return list((suspects or blockers).values())

    def _title(self, node: Node) -> str:
        scopes = ast.literal_eval(node.metadata.get("pkg.torch.onnx.name_scopes", "[]"))[:-1]
        path = scopes[-1] if scopes else ""
        module = dict(self._example.module.named_modules()).get(path, self._example.module)
        return f"{node.title} in {type(module).__name__}" + (f" {quoted(path)}" if path else "")


def _showing_masks(graph: Graph) -> Graph:
    nodes = (
        replace(node, outputs=(*node.outputs, f"{node.outputs[0]}.mask")[:2]) if node.op == "Dropout" else node
        for node in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes))


def _result(tensor: Any) -> _Result:
    return _Result(as_array(tensor), tolerance(tensor.dtype))


def _explains(shaken: _Result | None, calm: _Result, gap: float) -> bool:
    """Whether rounding errors alone move a tensor about as far as the gap."""
    if shaken is None or shaken.array.shape != calm.array.shape:
        return False
    return bool(gap <= _MARGIN * gaps(shaken.array, calm.array).max(initial=0))


def reason_of(error: BaseException) -> str:
    """One line of what may be pages."""
    while error.__cause__ is not None:
        error = error.__cause__
    first, _, rest = str(error).strip().partition("\n")
    more = " " + " ".join(rest.split())[:300] if first.rstrip().endswith(":") else ""
    return printable(f"{type(error).__name__}: {first}{more}")
