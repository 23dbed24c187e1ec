"""Building a graph in Python."""

import inspect
import linecache
import operator
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

from workbench.errors import WorkbenchError, is_whole
from workbench.graph import dtypes
from workbench.graph.buffer import Buffer, as_it_is_now
from workbench.graph.dtypes import Array
from workbench.graph.emitter import DEFAULT_OPSET, Emitter, Tensor
from workbench.graph.graph import Declaration, Dim, Graph, parsed_shape
from workbench.graph.inner_loops import with_inner_loops
from workbench.graph.names import Namespace
from workbench.graph.node import OWN_DOMAIN
from workbench.text import count, quoted


class LoopState:
    """What a loop carries from one iteration to the next.

    value: the initial value and then every update, so `steps + 1` tensors.
    feedback: the same without the last one. The loop's body reads this.
    """

    def __init__(self, builder: "Builder", position: int, value: Tensor, feedback: Tensor) -> None:
        self._builder = builder
        self._position = position
        self.value = value
        self.feedback = feedback

    def update(self, tensor: Tensor) -> None:
        """Close the loop: `tensor` becomes the next value."""
        tensor, nodes = as_it_is_now(self._builder._own(tensor)), self._builder._nodes
        node = nodes[self._position]
        if len(node.inputs) > 1:
            raise WorkbenchError(f"{node.title} already has an update, {quoted(node.inputs[1])}.")
        nodes[self._position] = replace(node, inputs=(*node.inputs, tensor.name))


class Builder(Emitter):
    """Builds a graph from Python expressions.

        b = wb.Builder()
        x = b.input("x", (2, 3), axes=("N", "C"))
        w = b.parameter("w", np.ones((3, 4), "float32"))
        graph = b.build(b.Relu(x @ w + 1, name="relu"))

    Every ONNX operator is a method, with its attributes as keywords. Arrays and numbers become constants. Shapes that
    do not fit are not refused here: `wb.infer_dims` and `wb.run` report them, with the line that made the node.
    """

    def __init__(self, name: str = "graph", *, opset: int = DEFAULT_OPSET) -> None:
        super().__init__(_at_least(1, "opset", opset))
        self._name = _text(name, "The name of a graph")
        self._inputs: list[str] = []
        self._parameters: dict[str, Array] = {}
        self._declared: dict[str, Declaration] = {}
        self._buffers: list[Buffer] = []
        self._depths: dict[str, int] = {}

    def input(
        self, name: str, shape: Sequence[Dim], dtype: Any = "float32", axes: Sequence[str | None] | None = None
    ) -> Tensor:
        """Declare an input. In `shape`, a string or None stands for a dynamic axis. `axes` names the axes."""
        tensor = self._declare(
            name, parsed_shape(_text(name, "The name of an input"), shape), dtypes.parse(dtype), axes
        )
        self._inputs.append(name)
        return tensor

    def parameter(self, name: str, array: Any, axes: Sequence[str | None] | None = None) -> Tensor:
        """Add a weight that gets a gradient. The array is copied and keeps its dtype."""
        value = dtypes.converted(array, None, f"Parameter {quoted(_text(name, 'The name of a parameter'))}")
        tensor = self._declare(name, value.shape, value.dtype, axes)
        self._parameters[name] = value
        return tensor

    def buffer(self, name: str, shape: Sequence[int], dtype: Any = None) -> Buffer:
        """A tensor that is written in slices, as in `c[0:2] = y`. A read sees the writes that come before it.

        Where writes overlap the last one wins, and what was never written is 0; both get a warning. The dtype is that
        of the first tensor written, unless it is given.
        """
        sizes = parsed_shape(_text(name, "The name of a buffer"), shape)
        fixed = [size for size in sizes if isinstance(size, int)]
        if len(fixed) < len(sizes):
            raise WorkbenchError(f"The buffer {quoted(name)} needs fixed sizes. Join along a dynamic axis with Concat.")
        dtype = None if dtype is None else dtypes.parse(dtype)
        self._buffers.append(Buffer(self, self._claim(name, "buffer"), fixed, dtype))
        return self._buffers[-1]

    def pop(self, tensor: Any, name: str | None = None, *, depth: int | None = None) -> Tensor:
        """Start a loop over the first axis: emits one slice of `tensor` per firing.

        Popping a tensor of a loop starts a loop inside that one. `depth` says which loop goes through a tensor from
        further out: 1 for the outermost, 2 for one inside that, and so on.
        """
        result: Tensor = self._start_loop("Pop", tensor, depth, name=name)
        return result

    def memorize(self, init: Any, steps: int, name: str | None = None, *, depth: int | None = None) -> LoopState:
        """A loop's state, which starts as `init` and is updated `steps` times. Close the loop with `.update`.

        It belongs to the loop of its update, or to one inside that of `init`. `depth` is as for `pop`.
        """
        steps = _at_least(0, "steps", steps)
        value, feedback = self._start_loop("Memorize", init, depth, name=name, outputs=["", ""], steps=steps)
        node = self._nodes[-1]
        value.name, feedback.name = (self._names.fresh(f"{node.name}.{part}") for part in ("value", "feedback"))
        self._nodes[-1] = replace(node, outputs=(value.name, feedback.name))
        return LoopState(self, len(self._nodes) - 1, value, feedback)

    def stack(self, tensor: Tensor, count: int, name: str | None = None) -> Tensor:
        """End a loop: collects `count` firings of `tensor` along a new first axis."""
        result: Tensor = self.op("Stack", tensor, name=name, domain=OWN_DOMAIN, count=_at_least(1, "count", count))
        return result

    def build(self, /, *outputs: Tensor, **named: Tensor) -> Graph:
        """The graph with these outputs; a keyword gives one a name. The Builder can be used further."""
        if not outputs and not named:
            raise WorkbenchError("A graph needs an output: pass one or more tensors to build().")
        for tensor in (*(buffer for buffer in self._buffers if buffer._pending), *outputs):
            self._own(tensor)
        aliases = {label: tensor.name for label, tensor in named.items() if self._own(tensor).name != label}
        for label in aliases:
            if label in self._names.taken:
                raise WorkbenchError(f"The output cannot be called {quoted(label)}: something else has that name.")
        for node in self._nodes:
            if node.is_own("Memorize") and len(node.inputs) < 2:
                raise WorkbenchError(f"{node.title} is never updated. Call its update(tensor) to close the loop.")
        graph = Graph(
            name=self._name,
            nodes=tuple(self._nodes),
            inputs=tuple(self._inputs),
            outputs=tuple(dict.fromkeys([*(tensor.name for tensor in outputs), *named])),
            weights=MappingProxyType(self._parameters | self._constants),
            constants=frozenset(self._constants),
            declared=dict(self._declared),
            aliases=aliases,
            opsets={"": self._opset},
        )
        return with_inner_loops(graph, self._depths, Namespace([*self._names.taken, *named]))

    def _start_loop(self, op: str, tensor: Any, depth: int | None, **keywords: Any) -> Any:
        depth = None if depth is None else _at_least(1, "depth", depth)
        result = self.op(op, tensor, domain=OWN_DOMAIN, **keywords)
        if depth:
            self._depths[self._nodes[-1].name] = depth
        return result

    def _declare(
        self, name: str, shape: tuple[Dim, ...], dtype: dtypes.DType, axes: Sequence[str | None] | None
    ) -> Tensor:
        if axes is not None and not (isinstance(axes, Sequence) and all(isinstance(a, str | None) for a in axes)):
            raise WorkbenchError(f'The axes of {quoted(name)} must be names, as in ("N", "C"), not {axes!r}.')
        if axes is not None and len(axes) != len(shape):
            raise WorkbenchError(
                f"{quoted(name)} has {count(len(shape), 'dimension')}, but {count(len(axes), 'axis name')}."
            )
        name = self._claim(name, "input")
        self._declared[name] = Declaration(shape, dtype, None if axes is None else tuple(axes))
        return Tensor(self, name, dtype)

    def _source(self) -> str | None:
        frame = inspect.currentframe()
        while frame and frame.f_globals.get("__name__", "").startswith("workbench."):
            frame = frame.f_back
        if frame is None:
            return None
        file, line = frame.f_code.co_filename, frame.f_lineno
        code = linecache.getline(file, line).strip()
        place = f"line {line} of a cell" if "ipykernel_" in file else f"{Path(file).name}:{line}"
        return f"{place}: {code}" if code else place


def _at_least(least: int, name: str, value: int) -> int:
    if not is_whole(value) or value < least:
        raise WorkbenchError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return operator.index(value)


def _text(name: str, what: str) -> str:
    if not isinstance(name, str):
        raise WorkbenchError(f"{what} comes first and must be a string, not {type(name).__name__}.")
    return name
