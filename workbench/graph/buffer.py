"""A tensor that is written in slices, lowered to single assignment as it is used."""

from collections.abc import Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError
from workbench.graph import dtypes
from workbench.graph.dtypes import DType
from workbench.graph.emitter import Emitter, Tensor
from workbench.graph.node import OWN_DOMAIN, Node
from workbench.graph.regions import ASSEMBLE, WHOLE, region_shape, region_text
from workbench.text import quoted


class Buffer(Tensor):
    """A tensor that is written in slices: `c[0:2] = y`. It is read like any other, and holds the writes made so far.

    Each read that follows a write adds one Assemble node. The latest has the buffer's name, and the earlier states are
    numbered.
    """

    def __init__(self, emitter: Emitter, name: str, shape: Sequence[int], dtype: DType | None) -> None:
        super().__init__(emitter, name, dtype)
        self._shape = tuple(shape)
        self._declared = dtype
        self._pending: list[tuple[str, Any]] = []
        self._written_at = emitter._source()
        self._state: int | None = None  # The position of the latest Assemble node.

    def __setitem__(self, key: Any, value: Any) -> None:
        region = region_text(key)
        try:
            region_shape(region, self._shape)
        except IndexError as error:
            raise WorkbenchError(f"Cannot write to {quoted(self.name)}: {error}.") from error
        if isinstance(value, Tensor):
            value = as_it_is_now(self.emitter._own(value))
            self.dtype = value.dtype if self.dtype is None else self.dtype
        else:  # A later write may still decide the dtype, so nothing is rounded before then.
            dtype = np.dtype(np.float64) if self.dtype is None else self.dtype
            value = dtypes.converted(value, dtype, f"What is written to {quoted(self.name)}")
        self._pending.append((region, value))
        self._written_at = self.emitter._source()

    def _prepare_to_be_read(self) -> None:
        if self._state is not None and not self._pending:
            return
        emitter = self.emitter
        self.dtype = dtypes.FLOAT32 if self.dtype is None else self.dtype
        reads = [(v if isinstance(v, Tensor) else emitter.constant(v, self.dtype)).name for _, v in self._pending]
        regions = tuple(region for region, _ in self._pending)
        attributes: dict[str, Any] = {"buffer": self.name, "shape": self._shape, "regions": regions}
        if self._declared is not None or not reads:
            attributes["dtype"] = dtypes.to_onnx(self.dtype)
        if self._state is not None:
            reads.insert(0, self._retire(self._state))
            attributes |= {"regions": (WHOLE, *regions), "resumes": 1}
        self._state, self._pending = len(emitter._nodes), []
        fixed = MappingProxyType(attributes)
        emitter._nodes.append(
            Node(self.name, ASSEMBLE, tuple(reads), (self.name,), fixed, OWN_DOMAIN, 1, self._written_at)
        )

    def _retire(self, state: int) -> str:
        """Frees the buffer's name for its next state, and returns the new name of the present one."""
        nodes, name = self.emitter._nodes, self.emitter._names.numbered(self.name)
        nodes[state] = replace(nodes[state], name=name, outputs=(name,))
        for position, node in enumerate(nodes[state + 1 :], state + 1):
            if self.name in node.inputs:
                nodes[position] = replace(node, inputs=tuple(name if x == self.name else x for x in node.inputs))
        return name


def as_it_is_now(tensor: Tensor) -> Tensor:
    """For a reader that comes later: a buffer's name may have passed to another state by then."""
    result: Tensor = tensor.emitter.op("Identity", tensor) if isinstance(tensor, Buffer) else tensor
    return result
