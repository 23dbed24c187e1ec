"""Operators whose operands are described by a label per axis. The labels give both the check and the axis rule."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from workbench.graph.schemas import input_name
from workbench.ops.core.call import Call, Mismatch, differ
from workbench.ops.core.links import Link, Slot
from workbench.text import shape_text

Labels: TypeAlias = Sequence[str | int | None]
"""Per axis: a word that axes of one size share, the size that it must have, or None for any size."""


class Layout(NamedTuple):
    inputs: Mapping[int, Labels]
    outputs: Sequence[Labels] = ()
    stretches: bool = False  # An axis of size 1 may stand in for any size.


def laid_out(describe: Callable[[Call], Layout]) -> dict[str, Any]:
    """The `check` and `axes` of an operator."""
    return {
        "check": lambda call: check_layout(call, describe(call)),
        "axes": lambda call: layout_links(call, describe(call)),
    }


def check_layout(call: Call, layout: Layout) -> None:
    def operand(index: int) -> str:
        return f"{input_name(call.node, index)} is {shape_text(call.shape(index))}"

    for index, labels in layout.inputs.items():
        if (shape := call.info(index).shape) is None:
            continue
        text = f"its {operand(index)}, and must be {shape_text(labels)}"
        if len(shape) != len(labels):
            raise Mismatch(text, call.whole(index))
        for axis, label in enumerate(labels):
            if isinstance(label, int) and differ(label, shape[axis]):
                raise Mismatch(text, call.suspect(index, axis))
    for label, slots in _slots(call, layout).items():
        sized = [(index, axis, size) for index, axis in slots if isinstance(size := call.shape(index)[axis], int)]
        for index, axis, size in sized[1:]:
            if size != sized[0][2]:
                raise Mismatch(
                    f"its {operand(sized[0][0])} and its {operand(index)}: for {label}, {sized[0][2]} meets {size}",
                    call.suspect(*sized[0][:2]),
                    call.suspect(index, axis),
                    remedy="These two sizes must be equal.",
                )


def layout_links(call: Call, layout: Layout) -> Iterator[Link]:
    for label, slots in _slots(call, layout).items():
        targets = [(index, labels.index(label)) for index, labels in enumerate(layout.outputs) if label in labels]
        if written := tuple(slot for slot in targets if slot[0] < len(call.outputs)):
            yield Link(tuple(slots), written)


def _slots(call: Call, layout: Layout) -> dict[str, list[Slot]]:
    found: dict[str, list[Slot]] = {}
    for index, labels in layout.inputs.items():
        for axis, (label, size) in enumerate(zip(labels, call.info(index).shape or (), strict=False)):
            if isinstance(label, str) and not (layout.stretches and size == 1):
                found.setdefault(label, []).append((index, axis))
    return found


def numbered(count: int, stem: str = "axis", start: int = 0) -> list[str]:
    return [f"{stem} {axis}" for axis in range(start, start + count)]


def check_choice(call: Call, attribute: str, *choices: str | int) -> None:
    """A mode that is mistyped must not run as the default."""
    value = call.attributes.get(attribute, choices[0])
    if value not in choices:
        raise Mismatch(f"its {attribute} is {value!r}, and must be one of {', '.join(map(repr, choices))}")
