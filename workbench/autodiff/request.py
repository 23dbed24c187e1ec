"""What is differentiated, and with respect to what: the `backward` and `wrt` arguments, checked."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from workbench.dims.shapes import Shapes, contradicts
from workbench.errors import WorkbenchError
from workbench.graph.dtypes import Array, converted, is_float
from workbench.graph.emitter import Tensor
from workbench.text import quoted, shape_text


class Request(NamedTuple):
    seeds: Mapping[str, Array | None]  # None stands for ones.
    wrt: tuple[str, ...]


def parse_request(shapes: Shapes, backward: Any, wrt: Any, argument: str = "backward") -> Request | None:
    """None if no backward pass is wanted. `argument` is what the user knows `backward` as."""
    if backward is False or backward is None:
        if wrt is not None:
            raise WorkbenchError(
                "wrt chooses gradients, and there are none without a backward pass. Add backward=True."
            )
        return None
    seeds = _seeds(shapes, backward, argument)
    return Request(seeds, _default_wrt(shapes) if wrt is None else _floats(shapes, wrt, "wrt"))


def may_be_float(shapes: Shapes, tensor: str) -> bool:
    """A dtype that only the run can tell counts as float. Leaving it out could make a gradient silently too small."""
    dtype = shapes.info(tensor).dtype
    return dtype is None or is_float(dtype)


def _seeds(shapes: Shapes, backward: Any, argument: str) -> dict[str, Array | None]:
    graph = shapes.graph
    if backward is True:
        outputs = [name for name in graph.output_tensors if may_be_float(shapes, name)]
        if not outputs:
            raise WorkbenchError(f'No output of this graph is a float. Name a float tensor: {argument}="name".')
        return dict.fromkeys(outputs)
    tensors = _floats(shapes, backward, argument)
    if not isinstance(backward, Mapping):
        return dict.fromkeys(tensors)
    if len(tensors) < len(backward):
        raise WorkbenchError(f"{argument} gives two seeds for one tensor, under different names. Give their sum.")
    return {name: _seed(shapes, name, value) for name, value in zip(tensors, backward.values(), strict=True)}


def _seed(shapes: Shapes, tensor: str, value: Any) -> Array:
    info = shapes.info(tensor)
    seed = converted(value, info.dtype, f"The seed of {quoted(tensor)}")
    if seed.ndim and contradicts(seed.shape, info.shape):
        raise WorkbenchError(
            f"The seed of {quoted(tensor)} is {shape_text(seed.shape)}, but the tensor is {shape_text(info.shape)}."
        )
    return seed


def _floats(shapes: Shapes, given: Any, argument: str) -> tuple[str, ...]:
    listed: list[Any] = (
        [given] if isinstance(given, str | Tensor) else list(given) if isinstance(given, Iterable) else []
    )
    if not listed or not all(isinstance(name, str | Tensor) for name in listed):
        raise WorkbenchError(
            f"{argument} takes the names of one or more tensors, not {type(given).__name__} {given!r}."
        )
    tensors = tuple(dict.fromkeys(map(shapes.graph.tensor, listed)))
    for name in tensors:
        if not may_be_float(shapes, name):
            raise WorkbenchError(f"{quoted(name)} is {shapes.info(name).dtype}, and only floats have gradients.")
    return tensors


def _default_wrt(shapes: Shapes) -> tuple[str, ...]:
    """The float inputs and parameters. A graph that has neither starts at its constants."""
    graph = shapes.graph
    dangling = [name for name in graph.readers if name not in graph.writer and name not in graph.sources]
    variables = [*(name for name in graph.sources if name not in graph.constants), *dangling]
    constants = [*graph.weights, *(name for name, node in graph.writer.items() if not node.reads)]
    for candidates in (variables, constants):
        if floats := tuple(name for name in candidates if may_be_float(shapes, name)):
            return floats
    raise WorkbenchError('This graph has no float input, parameter or constant. Name a float tensor: wrt="name".')
