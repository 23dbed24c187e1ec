"""The family of operators that work element by element on operands that broadcast."""

from collections.abc import Callable, Iterator
from typing import Any

from workbench.graph.dtypes import Array
from workbench.graph.graph import Shape
from workbench.ops.core import links
from workbench.ops.core.backward import Backward
from workbench.ops.core.call import Call, Info, Mismatch, differ
from workbench.ops.core.definition import Family, GradientRule
from workbench.ops.core.links import Link
from workbench.ops.core.registry import define
from workbench.text import shape_text


def pointwise(
    op: str,
    function: Callable[..., Any],
    gradient: GradientRule | None = None,
    family: Family = "arithmetic",
    **parts: Any,
) -> None:
    usual: dict[str, Any] = {"check": check_broadcast, "axes": links.broadcast, "broadcasts": True}
    define(op, family, function, gradient=gradient, elementwise=True, in_place=True, **usual | parts)


def binary(op: str, function: Callable[..., Any], gradient: GradientRule | None = None, **parts: Any) -> None:
    """A pointwise operator from before opset 7, when the second operand's axes could begin at an axis `align`."""
    check = parts.pop("check", check_broadcast)

    def kernel(a: Array, b: Array, align: int | None = None) -> Any:
        return function(a, b if align is None else b.reshape(lined_up(b.shape, a.ndim, align)))

    def axes(call: Call) -> Iterator[Link]:
        for link in links.broadcast(_as_if_lined_up(call)):
            yield link._replace(inputs=tuple((index, axis) for index, axis in link.inputs if axis < call.rank(index)))

    def rule(g: Backward) -> Any:
        assert gradient is not None
        if "align" not in g.call.attributes:
            return gradient(g)
        b, shape, rank = g.inputs[1], _as_if_lined_up(g.call).shape(1), g.call.rank()
        g.inputs[1] = g.reshape(b, shape)
        da, db = gradient(g)
        g.inputs[1] = b
        return da, g.sum(db, range(rank - len(shape) + g.call.rank(1), rank), keepdims=0)

    pointwise(op, kernel, gradient and rule, check=lambda call: check(_as_if_lined_up(call)), axes=axes, **parts)


def lined_up(shape: Any, rank: int, align: int) -> Any:
    """The shape with ones behind it, so that it begins at the axis `align` when it is broadcast."""
    return (*shape, *[1] * (rank - (align + rank if align < 0 else align) - len(shape)))


def _as_if_lined_up(call: Call) -> Call:
    if "align" not in call.attributes:
        return call
    shape = lined_up(call.shape(1), call.rank(), call.attributes["align"])
    return Call(call.node, [call.info(0), Info(shape, call.info(1).dtype)], call.outputs)


def like_first(call: Call) -> list[Info]:
    """The shape rule of an operator whose output has the shape and dtype of its first input."""
    return [Info(call.info(0).shape, call.info(0).dtype)]


def check_broadcast(call: Call) -> None:
    check_aligned(call, {index: shape for index in call.given if (shape := call.info(index).shape) is not None})


def check_aligned(call: Call, shapes: dict[int, Shape]) -> None:
    """`shapes` are the leading parts of some inputs' shapes, to be aligned from the right."""
    settled: dict[int, int] = {}  # Axis from the right → the input that gave its size.
    for index, shape in shapes.items():
        for back, size in enumerate(reversed(shape), start=1):
            if size == 1 or not isinstance(size, int):
                continue
            other = settled.setdefault(back, index)
            if differ(shapes[other][-back], size):
                raise Mismatch(
                    f"{shape_text(call.shape(other))} and {shape_text(call.shape(index))} do not broadcast: "
                    f"aligned from the right, {shapes[other][-back]} meets {size}",
                    call.suspect(other, len(shapes[other]) - back),
                    call.suspect(index, len(shape) - back),
                    remedy="Make the two equal, or one of them 1.",
                )


def check_stretches(call: Call, index: int, target: Shape, what: str) -> None:
    """An input must broadcast to `target`, without making it larger."""
    shape = call.shape(index)
    text = f"{what} is {shape_text(shape)}, which does not broadcast to {shape_text(target)}"
    if len(shape) > len(target):
        raise Mismatch(text, call.whole(index))
    for back in range(1, len(shape) + 1):
        if shape[-back] != 1 and differ(shape[-back], target[-back]):
            raise Mismatch(text, call.suspect(index, -back))
