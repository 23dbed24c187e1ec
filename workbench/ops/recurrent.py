"""RNN, GRU and LSTM: a cell run along the sequence in one or both directions, and back through time."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from workbench.graph.dtypes import Array
from workbench.ops.cells import FUNCTIONS, Cell, GruCell, LstmCell, State, activations
from workbench.ops.core.adjoints import by_kernel
from workbench.ops.core.call import Call, Info, Mismatch, filled_up
from workbench.ops.core.layouts import Layout, check_choice, laid_out
from workbench.ops.core.registry import define
from workbench.ops.matrix import matmul
from workbench.text import count


class _Layer:
    """A node's operands, with time on the first axis and zeros for what is left out."""

    def __init__(self, kind: type[Cell], *operands: Any, **attributes: Any) -> None:
        x, self.w, r, bias, self.lengths, *initial, peepholes = filled_up(operands, 8)
        self.batch_first = attributes.get("layout", 0)
        self.x = self.swapped(x)
        directions, rows, size = r.shape
        if self.lengths is not None and ((self.lengths < 0) | (self.lengths > len(self.x))).any():
            raise ValueError(f"a sequence length lies outside 0 to {len(self.x)}")
        self.bias = (np.zeros((directions, 2 * rows), x.dtype) if bias is None else bias).reshape(directions, 2, rows)
        zeros = np.zeros((directions, self.x.shape[1], size), x.dtype)
        self.initial = [zeros if state is None else self.swapped(state) for state in initial[: kind.states]]
        self.reverse = attributes.get("direction") == "reverse"
        functions = list(activations(attributes.get("activations") or kind.usual * directions, attributes))
        each = len(kind.usual)
        peep = [None] * directions if peepholes is None else peepholes.reshape(directions, 3, size)
        self.cells = [
            kind(r[way], self.bias[way, 1], peep[way], functions[way * each :][:each], attributes)
            for way in range(directions)
        ]

    def swapped(self, x: Array) -> Array:
        return x.swapaxes(0, 1) if self.batch_first else x

    def within(self, time: int, inside: Array, outside: Any) -> Any:
        """Chooses, for each sequence, by whether it reaches this step."""
        return inside if self.lengths is None else np.where(time < self.lengths[:, None], inside, outside)

    def steps(self, way: int) -> Iterator[tuple[int, State, Any]]:
        inputs = matmul(self.x, self.w[way].T) + self.bias[way, 0]
        state: State = [initial[way] for initial in self.initial]
        for time in range(len(inputs))[:: -1 if way or self.reverse else 1]:
            new, back = self.cells[way].step(inputs[time], state)
            state = [self.within(time, *pair) for pair in zip(new, state, strict=True)]
            yield time, state, back


def _run(kind: type[Cell], *operands: Any, **attributes: Any) -> list[Array]:
    layer = _Layer(kind, *operands, **attributes)
    y = np.empty((len(layer.x), *layer.initial[0].shape), layer.x.dtype)
    finals = [initial.copy() for initial in layer.initial]
    for way in range(len(layer.cells)):
        state: State = ()
        for time, state, _ in layer.steps(way):
            y[time, way] = layer.within(time, state[0], 0)
        for final, last in zip(finals, state, strict=False):
            final[way] = last
    return [y.transpose(2, 0, 1, 3) if layer.batch_first else y, *map(layer.swapped, finals)]


def _through_time(kind: type[Cell], dys: Sequence[Any], *operands: Any, **attributes: Any) -> list[Any]:
    layer = _Layer(kind, *operands, **attributes)
    x, dy = layer.x, dys[0].transpose(1, 2, 0, 3) if layer.batch_first and dys[0] is not None else dys[0]
    d_states = [np.zeros_like(layer.initial[0]) if d is None else layer.swapped(d).copy() for d in dys[1:3]]
    dx, per_direction = np.zeros_like(x), []
    for way, cell in enumerate(layer.cells):
        d_inputs = np.empty((*x.shape[:2], len(cell.r)), x.dtype)
        d_state = [d[way] for d in d_states[: kind.states]]
        for time, _, back in reversed(list(layer.steps(way))):
            arriving = d_state if dy is None else [d_state[0] + dy[time, way], *d_state[1:]]
            d_inputs[time], earlier = back([layer.within(time, d, 0) for d in arriving])
            d_state = [layer.within(time, *pair) for pair in zip(earlier, d_state, strict=True)]
        for target, first in zip(d_states, d_state, strict=False):
            target[way] = first
        dx += matmul(d_inputs, layer.w[way])
        d_r, d_bias = cell.weight_gradients()
        d_w, d_biases = np.tensordot(d_inputs, x, ((0, 1), (0, 1))), np.concatenate((d_inputs.sum((0, 1)), d_bias))
        per_direction.append((d_w, d_r, d_biases, cell.d_peepholes.ravel()))
    *d_weights, d_peepholes = map(np.stack, zip(*per_direction, strict=True))
    return [layer.swapped(dx), *d_weights, *map(layer.swapped, d_states), d_peepholes]


def _layout(kind: type[Cell], call: Call) -> Layout:
    check_choice(call, "direction", "forward", "reverse", "bidirectional")
    ways = 2 if call.argument("direction") == "bidirectional" else 1
    names = call.argument("activations") or kind.usual * ways
    if len(names) < len(kind.usual) * ways or not all(name.lower() in FUNCTIONS for name in names):
        raise Mismatch(f"it needs {count(len(kind.usual) * ways, 'activation')} that ONNX names, not {list(names)}")
    size = call.argument("hidden_size") or call.sizes(2)[-1]
    rows, batch_first = kind.gates * size, call.argument("layout")
    x = ("batch", "sequence", "features") if batch_first else ("sequence", "batch", "features")
    y = ("batch", "sequence", ways, size) if batch_first else ("sequence", ways, "batch", size)
    state = ("batch", ways, size) if batch_first else (ways, "batch", size)
    weights = (ways, rows, "features"), (ways, rows, size), (ways, 2 * rows)
    return Layout(dict(enumerate((x, *weights, ("batch",), state, state, (ways, 3 * size)))), [y, state, state])


def _info(kind: type[Cell], call: Call) -> list[Info]:
    layout = _layout(kind, call)
    sizes: dict[Any, Any] = dict(zip(layout.inputs[0], call.shape(), strict=True))
    return [Info(tuple(sizes.get(label, label) for label in labels), call.dtype()) for labels in layout.outputs]


for _op, _kind in (("RNN", Cell), ("GRU", GruCell), ("LSTM", LstmCell)):
    define(
        _op,
        "layer",
        partial(_run, _kind),
        infer=partial(_info, _kind),
        gradient=by_kernel(_op, partial(_through_time, _kind), 0, 1, 2, 3, 5, 6, 7),
        weighted=True,
        **laid_out(partial(_layout, _kind)),
    )
