"""Gradients through an If, a Loop, a Scan or a local function.

Which branch is taken, and how often a loop goes round, is known only once it has run. So its gradient is not written
out ahead. Each run of the body gets a backward pass of its own, the last run first:

- the gradient of a state seeds the run before, and after the first run it is that of the initial value;
- the gradient of a row goes to its place in the scanned operand;
- the gradients of what every run reads, such as a captured weight, are summed.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from workbench.autodiff.operators import added, zeros_like
from workbench.graph.dtypes import Array, is_float
from workbench.graph.node import Node
from workbench.graph.order import reachable
from workbench.graph.values import SharedSequence
from workbench.graph.wiring import Rows, Wiring, is_batched_scan
from workbench.ops.core import registry
from workbench.ops.core.backward import NoGradient
from workbench.ops.core.definition import zero_gradient

_Pause = TypeVar("_Pause")


def gradients_through(
    node: Node,
    wiring: Wiring,
    iterations: int,
    inputs: Sequence[Any],
    dys: Sequence[Array | None],
    wanted: Sequence[bool],
    differentiate: Callable[[int, Mapping[str, Array], tuple[str, ...]], Generator[_Pause, None, Mapping[str, Array]]],
) -> Generator[_Pause, None, list[Any]]:
    """One gradient for each wanted operand. `dys` has None for an output at which no gradient arrives.

    `differentiate` takes an iteration, seeds for the body's outputs and some of its inputs, and gives the gradients
    that reach those. It may pause on the way, and so does this.
    """
    if is_batched_scan(node):
        raise NoGradient("there is no gradient rule for the Scan of opset 8")
    operand = wiring.operands
    varying = _varying(wiring, [name for name, position in operand.items() if wanted[position]])
    wrt = tuple(name for name, position in operand.items() if name in varying and _has_gradient(inputs[position]))
    totals = {position: _zeros(inputs[position]) for position, is_wanted in enumerate(wanted) if is_wanted}
    dys = [*dys, *[None] * (len(wiring.outputs) - len(dys))]
    carried = dys[: len(wiring.results)]
    for iteration in reversed(range(iterations)):
        arriving = list(zip(wiring.results, carried, strict=True))
        arriving += [(r.tensor, _row(dy, r, iteration)) for r in wiring.stacked if (dy := dys[r.position]) is not None]
        seeds: dict[str, Array] = {}
        for name, dy in arriving:
            if dy is not None and _has_gradient(dy):
                seeds[name] = added(seeds[name], dy) if name in seeds else dy
        found = (yield from differentiate(iteration, seeds, wrt)) if seeds and wrt else {}
        for name, position in wiring.fixed.items():
            if name in found and position in totals:
                totals[position] = added(totals[position], found[name])
        for rows in wiring.sliced:
            if rows.tensor in found and rows.position in totals:
                _row(totals[rows.position], rows, iteration)[...] += found[rows.tensor]
        carried = [found.get(name) for name in wiring.states]
    for position, dy in zip(wiring.states.values(), carried, strict=False):
        if dy is not None and position in totals:
            totals[position] = added(totals[position], dy)
    return [
        total if isinstance(total, SharedSequence) else total.astype(inputs[position].dtype, copy=False)
        for position, total in totals.items()
    ]


def _has_gradient(value: Any) -> bool:
    """A sequence counts whatever it holds, as a loop often starts with an empty one."""
    if not isinstance(value, np.ndarray | SharedSequence):
        raise NoGradient("gradients do not pass through optionals or maps")
    return isinstance(value, SharedSequence) or is_float(value.dtype)


def _varying(wiring: Wiring, starts: Sequence[str]) -> set[str]:
    """The tensors of the body that depend on these, in the same iteration or an earlier one."""
    next_states: dict[str, list[str]] = {}
    for state, result in zip(wiring.states, wiring.results, strict=False):
        next_states.setdefault(result, []).append(state)

    def following(tensor: str) -> list[str]:
        readers = [r for r in wiring.body.readers.get(tensor, ()) if registry.find(r).gradient is not zero_gradient]
        return [*(name for reader in readers for name in reader.outputs if name), *next_states.get(tensor, ())]

    return set(reachable(starts, following))


def _zeros(like: Any) -> Any:
    """Half precision is summed in float32, as a long loop would lose its small terms."""
    if not isinstance(like, np.ndarray):
        return zeros_like(like)
    return np.zeros(like.shape, np.float32 if is_float(like.dtype) and like.itemsize < 4 else like.dtype)


def _row(whole: Array, rows: Rows, iteration: int) -> Array:
    return np.moveaxis(whole, rows.axis, 0)[-1 - iteration if rows.backwards else iteration, ...]
