"""`Tensor.split` as slices. The exporter would make a sequence, behind which no shape is known before the run."""

import importlib
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any


def split_translations(aten: Any) -> dict[Any, Callable[..., Any]]:
    """For the exporter's `custom_translation_table`. A size is a number, or a tensor if it is dynamic."""
    op = importlib.import_module("onnxscript").opset18

    def vector(size: Any) -> Any:
        return [size] if isinstance(size, int) else op.Reshape(size, [1])

    def plus(start: Any, size: Any) -> Any:
        return start + size if isinstance(start, int) and isinstance(size, int) else op.Add(vector(start), vector(size))

    def with_sizes(self: Any, split_sizes: Sequence[Any], dim: int = 0) -> Any:
        bounds = map(vector, accumulate(split_sizes, plus, initial=0))
        return [op.Slice(self, start, end, [dim]) for start, end in pairwise(bounds)]

    def evenly(self: Any, split_size: Any, dim: int = 0) -> Any:
        if not isinstance(split_size, int) or not isinstance(whole := self.shape[dim], int) or not whole:
            return op.SplitToSequence(self, split_size, axis=dim)  # How many parts there are is not known.
        return with_sizes(self, [split_size] * -(-whole // split_size), dim)

    return {aten.split_with_sizes.default: with_sizes, aten.split.Tensor: evenly}
