"""RNN, GRU and LSTM: a cell for one step, run along the sequence in one or both directions, and back through time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from workbench.graph.dtypes import Array
from workbench.ops.core.adjoints import by_kernel
from workbench.ops.core.call import Call, Info, Mismatch, filled_up
from workbench.ops.core.layouts import Layout, check_choice, laid_out
from workbench.ops.core.registry import define
from workbench.ops.matrix import matmul
from workbench.ops.special import sigmoid, softplus
from workbench.text import count

State: TypeAlias = Sequence[Any]
Step: TypeAlias = tuple[State, Callable[[State], tuple[Array, State]]]

# Name → the function of (x, alpha, beta), its slope from (x, y, alpha, beta), and the defaults of those that it takes.
FUNCTIONS: dict[str, tuple[Callable[..., Any], Callable[..., Any], tuple[float, ...]]] = {
    "sigmoid": (sigmoid, lambda x, y: y * (1 - y), ()),
    "tanh": (np.tanh, lambda x, y: 1 - y * y, ()),
    "relu": (lambda x: np.maximum(x, 0), lambda x, y: x > 0, ()),
    "softsign": (lambda x: x / (1 + abs(x)), lambda x, y: (1 + abs(x)) ** -2, ()),
    "softplus": (softplus, lambda x, y: sigmoid(x), ()),
    "leakyrelu": (lambda x, a: np.where(x > 0, x, a * x), lambda x, y, a: np.where(x > 0, 1, a), (0.01,)),
    "thresholdedrelu": (lambda x, a: np.where(x > a, x, 0), lambda x, y, a: x > a, (1.0,)),
    "elu": (lambda x, a: np.where(x > 0, x, a * np.expm1(x)), lambda x, y, a: np.where(x > 0, 1, y + a), (1.0,)),
    "affine": (lambda x, a, b: a * x + b, lambda x, y, a, b: a, (1.0, 0.0)),
    "scaledtanh": (lambda x, a, b: a * np.tanh(b * x), lambda x, y, a, b: a * b / np.cosh(b * x) ** 2, (1.0, 1.0)),
    "hardsigmoid": (lambda x, a, b: np.clip(a * x + b, 0, 1), lambda x, y, a, b: a * ((y > 0) & (y < 1)), (0.2, 0.5)),
}


class Activation(NamedTuple):
    name: str
    parameters: tuple[float, ...]
    clip: float | None

    def __call__(self, x: Array) -> tuple[Array, Callable[[Array], Array]]:
        """The value, and the function that takes its gradient to that of x."""
        function, slope, _ = FUNCTIONS[self.name]
        clipped = x if self.clip is None else np.clip(x, -self.clip, self.clip)
        y = function(clipped, *self.parameters)

        def back(dy: Array) -> Any:
            dx = (dy * slope(clipped, y, *self.parameters)).astype(x.dtype, copy=False)
            return dx if self.clip is None else np.where(clipped == x, dx, 0)

        return y, back


def activations(names: Sequence[str], attributes: Mapping[str, Any]) -> Iterator[Activation]:
    """Each function takes the next alpha and beta, if it has a use for them."""
    supplies = [iter(attributes.get(name, ())) for name in ("activation_alpha", "activation_beta")]
    for name in map(str.lower, names):
        parameters = tuple(next(supply, usual) for supply, usual in zip(supplies, FUNCTIONS[name][2], strict=False))
        yield Activation(name, parameters, attributes.get("clip"))


class Cell:
    """The recurrent weights of one direction, and their gradients."""

    gates = 1
    states = 1
    usual: tuple[str, ...] = ("Tanh",)

    def __init__(
        self, r: Array, bias: Array, peepholes: Any, functions: Sequence[Activation], attributes: Mapping[str, Any]
    ) -> None:
        self.r, self.bias, self.peepholes = r, bias, peepholes
        self.functions, self.attributes = functions, attributes
        self.d_peepholes = np.zeros((3, r.shape[1]), r.dtype)
        self._products: dict[int, list[tuple[Array, Array]]] = {}

    def project(self, h: Array, first: int = 0, gates: int = 0) -> tuple[Array, Callable[[Array], Array]]:
        """The state's share of some gates, by default all."""
        size = self.r.shape[1]
        rows = slice(first * size, (first + (gates or self.gates)) * size)

        def back(dy: Array) -> Any:
            self._products.setdefault(rows.start, []).append((dy, h))
            return dy @ self.r[rows]

        return h @ self.r[rows].T + self.bias[rows], back

    def weight_gradients(self) -> tuple[Array, Array]:
        """Of r and of its bias, each as one product over all steps."""
        d_r, d_bias = np.zeros_like(self.r), np.zeros_like(self.bias)
        for start, pairs in self._products.items():
            dy, h = map(np.concatenate, zip(*pairs, strict=True))
            rows = slice(start, start + dy.shape[1])
            d_r[rows], d_bias[rows] = dy.T @ h, dy.sum(0)
        return d_r, d_bias

    def step(self, x: Array, state: State) -> Step:
        recurrent, unproject = self.project(state[0])
        h, h_back = self.functions[0](x + recurrent)

        def back(d_state: State) -> tuple[Array, State]:
            dx = h_back(d_state[0])
            return dx, [unproject(dx)]

        return [h], back


class GruCell(Cell):
    gates = 3
    usual = ("Sigmoid", "Tanh")

    def step(self, x: Array, state: State) -> Step:
        (h,), size, reset_last = state, self.r.shape[1], self.attributes.get("linear_before_reset")
        recurrent, unproject = self.project(h, 0, 2)
        both, both_back = self.functions[0](x[:, : 2 * size] + recurrent)
        update, reset = both[:, :size], both[:, size:]
        memory, memory_back = self.project(h if reset_last else reset * h, 2, 1)
        new, new_back = self.functions[1](x[:, 2 * size :] + (reset * memory if reset_last else memory))

        def back(d_state: State) -> tuple[Array, State]:
            (dh,) = d_state
            d_new = new_back(dh * (1 - update))
            if reset_last:
                d_reset, through = d_new * memory, memory_back(d_new * reset)
            else:
                d_gated = memory_back(d_new)
                d_reset, through = d_gated * h, d_gated * reset
            d_both = both_back(np.hstack((dh * (h - new), d_reset)))
            return np.hstack((d_both, d_new)), [dh * update + through + unproject(d_both)]

        return [(1 - update) * new + update * h], back


class LstmCell(Cell):
    gates = 4
    states = 2
    usual = ("Sigmoid", "Tanh", "Tanh")

    def step(self, x: Array, state: State) -> Step:
        (h, c), (gate, squash, emit) = state, self.functions
        coupled, peep = self.attributes.get("input_forget"), self.peepholes
        recurrent, unproject = self.project(h)
        to_i, to_o, to_f, to_new = (x + recurrent).reshape(len(x), 4, self.r.shape[1]).swapaxes(0, 1)
        i, i_back = gate(to_i if peep is None else to_i + peep[0] * c)
        f, f_back = (1 - i, np.zeros_like) if coupled else gate(to_f if peep is None else to_f + peep[2] * c)
        new, new_back = squash(to_new)
        c_next = f * c + i * new
        o, o_back = gate(to_o if peep is None else to_o + peep[1] * c_next)
        shown, shown_back = emit._replace(clip=None)(c_next)  # Only the gates are clipped, as in onnxruntime.

        def back(d_state: State) -> tuple[Array, State]:
            dh, dc = d_state
            d_o = o_back(dh * shown)
            dc = dc + shown_back(dh * o) + (0 if peep is None else d_o * peep[1])
            d_i, d_f = i_back(dc * (new - c if coupled else new)), f_back(dc * c)
            d_gates, d_previous = np.hstack((d_i, d_o, d_f, new_back(dc * i))), dc * f
            if peep is not None:
                d_previous += d_i * peep[0] + d_f * peep[2]
                self.d_peepholes += np.sum([d_i * c, d_o * c_next, d_f * c], 1)
            return d_gates, [unproject(d_gates), d_previous]

        return [o * shown, c_next], back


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
        mixes=lambda call: range(call.rank()),
        **laid_out(partial(_layout, _kind)),
    )
