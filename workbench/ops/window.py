"""The geometry of a window that slides over the spatial axes, shared by convolution and pooling."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from operator import mul
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from workbench.graph.dtypes import Array
from workbench.graph.emitter import Tensor
from workbench.graph.graph import Dim
from workbench.ops.core.backward import Spelling
from workbench.ops.core.call import Call, Mismatch
from workbench.ops.core.layouts import check_choice
from workbench.text import count, shape_text


class Window:
    """Where a window lies on an input with these spatial sizes, given the node's attributes."""

    def __init__(self, sizes: Sequence[int], kernel: Sequence[int], attributes: Mapping[str, Any]) -> None:
        rank = len(sizes)
        self.sizes, self.kernel = tuple(sizes), tuple(kernel)
        self.strides: Sequence[int] = attributes.get("strides") or (1,) * rank
        self.dilations: Sequence[int] = attributes.get("dilations") or (1,) * rank
        self.spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, self.dilations, strict=True)]
        self.pads = [self._padding(axis, attributes) for axis in range(rank)]
        self.output = tuple(self._positions(axis, bool(attributes.get("ceil_mode"))) for axis in range(rank))

    def _padding(self, axis: int, attributes: Mapping[str, Any]) -> tuple[int, int]:
        mode, pads = attributes.get("auto_pad", "NOTSET"), attributes.get("pads")
        if mode.startswith("SAME"):
            size, stride = self.sizes[axis], self.strides[axis]
            needed = max(0, (-(-size // stride) - 1) * stride + self.spans[axis] - size)
            before = needed // 2 if mode == "SAME_UPPER" else needed - needed // 2
            return before, needed - before
        return (pads[axis], pads[axis + len(self.sizes)]) if pads and mode != "VALID" else (0, 0)

    def _positions(self, axis: int, ceil_mode: bool) -> int:
        size, stride, (before, after) = self.sizes[axis], self.strides[axis], self.pads[axis]
        room = size + before + after - self.spans[axis]
        if not ceil_mode:
            return room // stride + 1
        positions = -(-room // stride) + 1
        return positions - ((positions - 1) * stride >= size + before)  # A window may not start in the padding.

    @property
    def is_pointwise(self) -> bool:
        """Whether each position sees just the element that it lies on."""
        return max(*self.kernel, *self.strides) == 1 and self.output == self.sizes

    def _padded_shape(self, leading: Sequence[int]) -> tuple[int, ...]:
        # In ceil mode the last window hangs over the stated padding.
        reach = [(n - 1) * stride + span for n, stride, span in zip(self.output, self.strides, self.spans, strict=True)]
        padded = [size + sum(pads) for size, pads in zip(self.sizes, self.pads, strict=True)]
        return (*leading, *map(max, reach, padded))

    def interior(self, padded: Array) -> Array:
        """The part of a padded array that is the input."""
        return _trailing(padded, [slice(b, b + size) for (b, _), size in zip(self.pads, self.sizes, strict=True)])

    def blank(self, leading: Sequence[int], dtype: Any, fill: Any = 0) -> Array:
        return np.full(self._padded_shape(leading), fill, dtype)

    def pad(self, x: Array, fill: Any = 0) -> Array:
        leading = x.shape[: x.ndim - len(self.sizes)]
        if self._padded_shape(leading) == x.shape:
            return x
        padded = self.blank(leading, x.dtype, fill)
        self.interior(padded)[...] = x
        return padded

    def taps(self, padded: Array) -> Iterator[Array]:
        """For each element of the window, a view of what it sees at every position."""
        for offsets in itertools.product(*map(range, self.kernel)):
            steps = zip(offsets, self.dilations, self.strides, self.output, strict=True)
            yield _trailing(padded, [slice(o * d, o * d + (n - 1) * s + 1, s) for o, d, s, n in steps])

    def patches(self, padded: Array, rows: slice) -> Array:
        """What the window sees at some rows of the positions: N, C, the window's axes, the positions' axes."""
        if self.is_pointwise:
            return padded[:, :, rows]
        rank, stride = len(self.sizes), self.strides[0]
        seen = padded[:, :, rows.start * stride : (rows.stop - 1) * stride + self.spans[0]]
        step, others = seen.strides[2], seen.strides[3:]
        # First the window slides along all other axes: N, C, its other axes, the rows, the positions' other axes.
        slid = as_strided(
            seen,
            (*seen.shape[:2], *self.kernel[1:], seen.shape[2], *self.output[1:]),
            (*seen.strides[:2], *map(mul, others, self.dilations[1:]), step, *map(mul, others, self.strides[1:])),
        )
        if rank > 1 and self.kernel[0] > stride and self.dilations[0] == 1:
            slid = slid.copy()  # Several rows of positions share these short runs. Copied, they join into long ones.
        within, (step, *across) = slid.strides[2 : rank + 1], slid.strides[rank + 1 :]
        shape = (*slid.shape[:2], *self.kernel, rows.stop - rows.start, *self.output[1:])
        return as_strided(slid, shape, (*slid.strides[:2], step * self.dilations[0], *within, step * stride, *across))


def spell_spread(g: Spelling, dy: Tensor, w: Tensor, window: Window, group: int) -> Any:
    """The unpadded transposed convolution, with the padding then cut off and what no window reached added."""
    reach = [(n - 1) * step + span for n, step, span in zip(window.output, window.strides, window.spans, strict=True)]
    before = [-pad for pad, _ in window.pads]
    after = [size - start - end for size, start, end in zip(window.sizes, before, reach, strict=True)]
    full = g.ConvTranspose(dy, w, strides=window.strides, dilations=window.dilations, group=group)
    return g.Pad(full, pads=[0, 0, *before, 0, 0, *after])


def check_geometry(call: Call, kernel: Sequence[int]) -> None:
    check_choice(call, "auto_pad", "NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID", "")
    if min(kernel, default=0) < 1:
        raise Mismatch(f"its window {list(kernel)} is empty")
    shape, rank = call.shape(), len(kernel)
    if len(shape) != rank + 2:
        text = f"a {shape_text(kernel)} window needs {rank + 2} axes (N, C and {rank} more), not {shape_text(shape)}"
        raise Mismatch(text, call.whole(0), remedy="Is the batch or the channel axis missing?")
    for name, length, least in (("strides", rank, 1), ("dilations", rank, 1), ("pads", 2 * rank, 0)):
        given = call.attributes.get(name)
        if given and (len(given) != length or min(given) < least):
            raise Mismatch(f"{name} must be {count(length, 'number')} of {least} or more, not {list(given)}")


def output_sizes(call: Call, kernel: Sequence[int]) -> list[Dim]:
    """The spatial sizes of the result, after checking that the window fits the first input."""
    check_geometry(call, kernel)
    shape = call.shape()
    known = [isinstance(size, int) for size in shape[2:]]
    window = Window([size if isinstance(size, int) else 1 for size in shape[2:]], kernel, call.attributes)
    for axis, positions in enumerate(window.output):
        if known[axis] and positions < 1:
            raise Mismatch(
                f"its window spans {shape_text(window.spans)}, and does not fit {shape_text(shape)} "
                f"on axis {axis + 2}, even with a padding of {sum(window.pads[axis])}",
                call.suspect(0, axis + 2),
                remedy="Feed a larger input, or pad more.",
            )
    return [positions if is_known else None for positions, is_known in zip(window.output, known, strict=True)]


def _trailing(array: Array, slices: Sequence[slice]) -> Array:
    return array[(slice(None),) * (array.ndim - len(slices)) + tuple(slices)]
