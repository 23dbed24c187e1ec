"""One step of an RNN, a GRU and an LSTM.

A step takes the input's share of the gates and the state. It gives the new state, and a function that takes that
state's gradient to the gradients of the step's two arguments, adding up those of the cell's weights on the way.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from workbench.graph.dtypes import Array
from workbench.ops.special import sigmoid, softplus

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
