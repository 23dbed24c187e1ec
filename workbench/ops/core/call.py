"""A node together with what is known about its operands. Every rule of an operator is given one."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from workbench.graph.dtypes import Array, DType
from workbench.graph.graph import Dim, Shape
from workbench.graph.node import Node
from workbench.graph.schemas import schema_of
from workbench.ops.core.legacy import modern_attributes

T = TypeVar("T")


class Info(NamedTuple):
    """What is known about a tensor. `value` is kept only for the small ones that shapes are computed from.

    While a dynamic axis is unbound, `value` may be an object array that holds the axis's name in place of its size.
    """

    shape: Shape | None = None
    dtype: DType | None = None
    value: Array | None = None

    @property
    def elements(self) -> int | None:
        return element_count(self.shape)

    @property
    def concrete(self) -> bool:
        return self.dtype is not None and self.elements is not None

    @staticmethod
    def of(value: Any) -> "Info":
        """The Info of an actual value. Nothing is said about sequences and optionals."""
        if not isinstance(value, np.ndarray):
            return UNKNOWN
        return Info(value.shape, value.dtype, value if worth_folding(value.size, value.dtype) else None)


UNKNOWN = Info()


def worth_folding(elements: int, dtype: DType) -> bool:
    """Shapes, axes, split sizes and scales are this small. Weights mostly are not."""
    return dtype.kind in "iubf" and elements <= (16 if dtype.kind == "f" else 256)


def element_count(shape: Sequence[Dim] | None) -> int | None:
    if shape is None:
        return None
    elements = 1
    for size in shape:
        if type(size) is not int:
            return None
        elements *= size
    return elements


def differ(first: Dim, second: Dim) -> bool:
    """Whether two sizes are known to differ."""
    return isinstance(first, int) and isinstance(second, int) and first != second


class Unknown(Exception):
    """A rule asked for a shape or a value that is not known before the run."""


class Suspect(NamedTuple):
    """A number that takes part in a mismatch: the size of some axes of an input, its elements, or its dtype."""

    label: str  # How the message refers to it: "The 256".
    input: int  # The outputs are counted on from the last input.
    axes: tuple[int, ...] | None = None
    elements: tuple[int, ...] | None = None


class Mismatch(Exception):
    """The operands do not fit the operator. The text gives the numbers; the suspects are traced to their origin."""

    def __init__(self, text: str, *suspects: Suspect, remedy: str = "", outputs: Sequence[Info] = ()) -> None:
        super().__init__(text)
        self.suspects = suspects
        self.remedy = remedy
        self.outputs = outputs  # Given when an output is among the suspects.


class Call:
    __slots__ = ("attributes", "inputs", "node", "outputs")

    def __init__(self, node: Node, inputs: Sequence[Info | None], outputs: Sequence[Info] = ()) -> None:
        self.node = node
        self.inputs = inputs  # None for an input that is left out.
        self.outputs = outputs
        self.attributes: Mapping[str, Any] = modern_attributes(node)

    @property
    def concrete(self) -> bool:
        """Whether the sizes and dtypes of all operands are known."""
        outputs = (info for name, info in zip(self.node.outputs, self.outputs, strict=False) if name)
        return all(info is None or info.concrete for info in (*self.inputs, *outputs))

    def signature(self) -> Hashable | None:
        """Equal for calls that any rule would treat alike. None if an attribute is a tensor or a graph."""
        node = self.node
        key = (
            node.op,
            node.domain,
            node.opset,
            tuple(node.attributes.items()),
            tuple([info and (info.shape, info.dtype, _content(info.value)) for info in self.inputs]),
            tuple(map(bool, node.outputs)),
            node.op == "Dropout" and self.has(2) and node.name,  # Its gradient draws the mask that its name seeds.
        )
        try:
            hash(key[3])
        except TypeError:
            return None
        return key

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    @property
    def given(self) -> list[int]:
        return [index for index, info in enumerate(self.inputs) if info is not None]

    def info(self, index: int) -> Info:
        return (self.inputs[index] if index < len(self.inputs) else None) or UNKNOWN

    def shape(self, index: int = 0) -> Shape:
        return _known(self.info(index).shape)

    def sizes(self, index: int = 0) -> tuple[int, ...]:
        """The shape, when every size is a number."""
        _known(self.info(index).elements)
        return self.info(index).shape  # type: ignore[return-value]

    def rank(self, index: int = 0) -> int:
        return len(self.shape(index))

    def dtype(self, index: int = 0) -> DType:
        return _known(self.info(index).dtype)

    def output_shape(self, index: int = 0) -> Shape:
        return _known(self.outputs[index].shape)

    def argument(self, name: str, default: Any = None, *, symbolic: bool = False) -> Any:
        """An attribute, or the value of the input of that name: ONNX has moved many from the one to the other."""
        if name in self.attributes:
            return self.attributes[name]
        schema = schema_of(self.node)
        position = schema.position(name) if schema else None
        if position is None or not self.has(position):
            return default
        value = _known(self.info(position).value)
        return _known(value if symbolic or value.dtype != object else None)

    def integers(self, name: str) -> tuple[int, ...] | None:
        value = self.argument(name)
        return None if value is None else integers(value)

    def axis(self, default: int, rank: int | None = None) -> int:
        """The `axis` attribute, counted from the front."""
        return self.axes((self.attributes.get("axis", default),), rank)[0]

    def axes(self, axes: Sequence[int], rank: int | None = None) -> tuple[int, ...]:
        rank = self.rank() if rank is None else rank
        for axis in axes:
            if not -rank <= axis < rank:
                raise Mismatch(f"there is no axis {axis} among {rank}")
        return tuple(axis % rank for axis in axes)

    def suspect(self, index: int, *axes: int) -> Suspect:
        """The product of some axes of an input, as a suspect."""
        shape = self.shape(index)
        size = element_count([shape[axis] for axis in axes])
        return Suspect(f"The {'size' if size is None else size}", index, tuple(axis % len(shape) for axis in axes))

    def whole(self, index: int) -> Suspect:
        """All axes of an input, as a suspect."""
        return Suspect("That shape", index, tuple(range(self.rank(index))))


def integers(value: Any) -> tuple[int, ...]:
    """An attribute or an input, as Python integers."""
    return value if isinstance(value, tuple) else tuple(np.asarray(value).ravel().tolist())


def filled_up(operands: Sequence[Any], length: int) -> list[Any]:
    """With None for each optional operand that is left out at the end."""
    return [*operands, *[None] * (length - len(operands))]


def _content(value: Array | None) -> Hashable:
    if value is None:
        return None
    return tuple(value.flat) if value.dtype == object else value.tobytes()


def _known(value: T | None) -> T:
    if value is None:
        raise Unknown
    return value
