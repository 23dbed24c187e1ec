"""A module with its example inputs, which can be run without a lasting effect on either."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree


class Example:
    def __init__(self, module: Any, args: Any, kwargs: Mapping[str, Any] | None) -> None:
        floats = next((p.dtype for p in module.parameters() if p.is_floating_point()), torch.get_default_dtype())

        def as_tensor(array: Any) -> Any:
            return torch.tensor(array, dtype=floats if array.dtype == np.float64 else None)

        self.module = module
        given = tuple(args) if isinstance(args, tuple) else (args,), dict(kwargs or {})
        self._arguments = pytree.tree_map_only(np.ndarray, as_tensor, given)

    def arguments(self) -> Any:
        """Copies of (args, kwargs). A tensor that is passed twice becomes two, or the exporter would see one input."""
        return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), self._arguments)

    @contextmanager
    def borrowed(self, *, copy_parameters: bool) -> Iterator[None]:
        """Meanwhile the module holds copies of its attributes. Then it gets its own back, as do the random generators.

        The module itself is not copied: many refuse that, and hooks would go on referring to the original.
        """
        copies: dict[int, Any] = {}

        def stand_in(value: Any) -> Any:
            made: Any
            if id(value) in copies:
                return copies[id(value)]
            if isinstance(value, torch.nn.Parameter):
                made = _trainable_copy(value) if copy_parameters else value
            elif isinstance(value, torch.Tensor):
                made = value.detach().clone()
            elif isinstance(value, dict | list | set):
                made = copies[id(value)] = copy(value)  # Noted first, since it may contain itself.
                items = value.items() if isinstance(value, dict) else enumerate(value)
                for key, item in items:
                    if not isinstance(value, set) and (other := stand_in(item)) is not item:
                        made[key] = other
            else:
                return value
            copies[id(value)] = made
            return made

        attributes = [(vars(part), dict(vars(part))) for part in self.module.modules()]
        pythons, numpys = random.getstate(), np.random.get_state()  # noqa: NPY002
        try:
            with torch.random.fork_rng(), torch.inference_mode(False), torch.enable_grad():
                for current, own in attributes:
                    current.update({name: stand_in(value) for name, value in own.items()})
                yield
        finally:
            for current, own in attributes:
                current.clear()
                current.update(own)
            random.setstate(pythons)
            np.random.set_state(numpys)  # noqa: NPY002


def _trainable_copy(parameter: Any) -> Any:
    """In a graph, a frozen parameter gets a gradient too."""
    made = torch.nn.Parameter(parameter.detach().clone(), parameter.is_floating_point())
    vars(made).update(vars(parameter))
    for hook in (parameter._backward_hooks or {}).values():
        made.register_hook(hook)
    return made


def tensors_in(nested: Any) -> list[Any]:
    return [leaf for leaf in pytree.tree_leaves(nested) if isinstance(leaf, torch.Tensor)]


def as_array(tensor: Any) -> Any:
    """A complex tensor gets a last axis of two, as in the graph. NumPy has no bfloat16 of its own."""
    tensor = tensor.detach().to_dense().cpu().resolve_conj().resolve_neg()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return (tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor).numpy()
