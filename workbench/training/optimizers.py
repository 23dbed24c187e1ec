"""SGD and Adam. An optimiser holds only its settings, so one can serve several trainings."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from workbench.errors import WorkbenchError
from workbench.graph.dtypes import Array

Descent: TypeAlias = Callable[[Array], Array]
"""For one weight: takes each step's gradient, and gives what to subtract from the weight."""


@dataclass(frozen=True)
class SGD:
    """Gradient descent with momentum, as in PyTorch: v = momentum · v + gradient; weight −= lr · v."""

    lr: float = 0.01
    momentum: float = 0.0

    def __post_init__(self) -> None:
        _require("lr", self.lr)
        _require("momentum", self.momentum, below=1)

    def _descent(self) -> Descent:
        velocity: Any = 0.0

        def step(gradient: Array) -> Array:
            nonlocal velocity
            velocity = float(self.momentum) * velocity + gradient if self.momentum else gradient
            return np.asarray(float(self.lr) * velocity)

        return step


@dataclass(frozen=True)
class Adam:
    """Adam, as in PyTorch: each element moves by about `lr`, along the running mean of its gradient.

    betas: how slowly the running means of the gradient and of its square change.
    eps: added to the root of the latter before dividing by it.
    """

    lr: float = 0.001
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def __post_init__(self) -> None:
        _require("lr", self.lr)
        _require("eps", self.eps)
        if not self.eps:
            raise WorkbenchError("eps must be more than 0, or a gradient of 0 would make its weight NaN.")
        if not (isinstance(self.betas, tuple | list) and len(self.betas) == 2):
            raise WorkbenchError(f"betas must be two numbers, not {self.betas!r}.")
        for beta in self.betas:
            _require("Each of betas", beta, below=1)

    def _descent(self) -> Descent:
        first, second = map(float, self.betas)
        mean: Any = 0.0
        root: Any = 0.0  # Of the mean square, which itself would overflow long before the gradient does.
        steps = 0

        def step(gradient: Array) -> Array:
            nonlocal mean, root, steps
            steps += 1
            mean = first * mean + (1 - first) * gradient
            root = np.hypot(math.sqrt(second) * root, math.sqrt(1 - second) * gradient)
            spread = root / math.sqrt(1 - second**steps) + float(self.eps)
            return np.asarray(float(self.lr) / (1 - first**steps) * (mean / spread))

        return step


Optimizer: TypeAlias = SGD | Adam


def _require(name: str, value: object, below: float = math.inf) -> None:
    if not (isinstance(value, Real) and 0 <= float(value) < below):
        bound = "" if below == math.inf else f" and below {below}"
        raise WorkbenchError(f"{name} must be a number, 0 or more{bound}, not {value!r}.")


PLAIN_SGD = SGD()
