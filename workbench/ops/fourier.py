"""Fourier transforms. ONNX keeps the real and the imaginary part on a last axis."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from workbench.graph.dtypes import Array
from workbench.ops.core import links
from workbench.ops.core.adjoints import by_kernel
from workbench.ops.core.backward import Backward
from workbench.ops.core.call import Call, Info, Mismatch, Unknown, differ
from workbench.ops.core.links import Link, link
from workbench.ops.core.registry import define
from workbench.ops.indexing import ungather
from workbench.text import shape_text


def _joined(x: Array) -> Any:
    return x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1]


def _parts(z: Array, count: int = 2) -> Array:
    return np.stack((z.real, z.imag)[:count], -1)


def _check_parts(call: Call, allowed: Sequence[int]) -> None:
    if call.rank() < 2 or all(differ(call.shape()[-1], count) for count in allowed):
        sizes = " or ".join(f"{count} ({'real' if count == 1 else 'complex'})" for count in allowed)
        raise Mismatch(f"{shape_text(call.shape())} needs a last axis of {sizes}", call.whole(0))


def _transform(x: Array, dft_length: Any = None, axis: Any = None, inverse: int = 0, onesided: int = 0) -> Array:
    length, axis = None if dft_length is None else dft_length.item(), -2 if axis is None else np.asarray(axis).item()
    function = (np.fft.irfft if inverse else np.fft.rfft) if onesided else np.fft.ifft if inverse else np.fft.fft
    return _parts(function(_joined(x), length, axis % x.ndim), 1 if onesided and inverse else 2).astype(x.dtype)


def _transform_info(call: Call) -> list[Info]:
    inverse, onesided = call.argument("inverse"), call.argument("onesided")
    _check_parts(call, ((2,) if inverse else (1,)) if onesided else (1, 2))
    shape = [*call.shape()[:-1], 1 if onesided and inverse else 2]
    axis = _signal_axis(call)
    size = shape[axis]
    if call.has(1):
        size = None if call.info(1).value is None else call.argument("dft_length", symbolic=True).item()
    elif onesided and inverse:
        size = 2 * (size - 1) if isinstance(size, int) else None
    if isinstance(size, int) and size < 1:
        raise Mismatch(f"it cannot transform {size} samples", call.suspect(0, axis))
    if onesided and not inverse:
        size = size // 2 + 1 if isinstance(size, int) else None
    shape[axis] = size
    return [Info(tuple(shape), call.dtype())]


def _signal_axis(call: Call) -> int:
    (axis,) = call.axes([np.asarray(call.argument("axis", -2)).item()])
    if axis == call.rank() - 1:
        raise Mismatch(f"axis {axis} of {shape_text(call.shape())} holds the real and imaginary parts, not the signal")
    return axis


def _transform_gradient(g: Backward) -> Any:
    """The transpose of a transform is the one in the other direction, scaled."""
    axis, shape, result = _signal_axis(g.call), g.call.sizes(), g.call.output_shape()
    inverse, onesided = g.call.argument("inverse", 0), g.call.argument("onesided", 0)
    length: Any = g.call.argument("dft_length")
    length = (result[axis] if inverse else shape[axis]) if length is None else length.item()

    def resized(tensor: Any, have: Any, want: int, along: int = axis) -> Any:
        return tensor if have == want else g.Pad(tensor, [0, want - have], None, [along])

    full = g.DFT(resized(g.dy, result[axis], length), None, axis, inverse=1 - inverse)
    scale = np.full(length, 1 / length if inverse else length)
    if onesided and inverse:  # Each bin but the first and the middle one stands for its mirror image too.
        bins = np.arange(length)
        scale *= np.where(2 * bins > length, 0, np.where((bins == 0) | (2 * bins == length), 1, 2))
    scaled = full * scale.astype(g.call.dtype()).reshape(-1, *[1] * (len(shape) - 1 - axis))
    return resized(resized(scaled, length, shape[axis]), 2, shape[-1], len(shape) - 1)


def _transform_axes(call: Call) -> Iterator[Link]:
    kept = [axis for axis in range(call.rank() - 1) if axis != _signal_axis(call)]
    return links.surviving(kept, kept)


define("DFT", "layer", _transform, infer=_transform_info, axes=_transform_axes, gradient=_transform_gradient)


def _framed(signal: Array, step: Array, window: Array | None, length: Array | None) -> tuple[Array, Array]:
    """The positions of the samples of each frame, and those samples."""
    size = length.item() if length is not None else signal.shape[1] if window is None else len(window)
    places = np.arange(0, signal.shape[1] - size + 1, step.item())[:, None] + np.arange(size)
    # PyTorch's exporter leaves out the last axis of a real signal, and onnxruntime accepts that.
    return places, (signal if signal.ndim == 2 else _joined(signal))[:, places]


def _short_time(signal: Array, step: Array, window: Any = None, length: Any = None, onesided: int = 1) -> Array:
    frames = _framed(signal, step, window, length)[1]
    return _parts((np.fft.rfft if onesided else np.fft.fft)(frames if window is None else frames * window))


def _short_time_gradient(
    dys: Any, signal: Array, step: Array, window: Any = None, length: Any = None, onesided: int = 1
) -> list[Any]:
    places, frames = _framed(signal, step, window, length)
    d_windowed = np.fft.ifft(_joined(dys[0]), places.shape[1], norm="forward")
    d_signal = ungather(d_windowed if window is None else d_windowed * window, places, 1, signal.shape[:2])
    d_window = (d_windowed * frames.conj()).real.sum((0, 1))
    return [d_signal.real if signal.ndim == 2 else _parts(d_signal, signal.shape[2]), d_window]


def _short_time_info(call: Call) -> list[Info]:
    shape, onesided = call.shape(), call.argument("onesided", 1)
    if len(shape) not in (2, 3):
        raise Mismatch(f"its signal is {shape_text(shape)}, and must be batch×samples×parts", call.whole(0))
    if len(shape) == 3:
        _check_parts(call, (1,) if onesided else (1, 2))
    step, size = _number(call, "frame_step"), _number(call, "frame_length")
    if call.has(2) and (call.rank(2) != 1 or differ(size, call.shape(2)[0])):
        raise Mismatch(f"its window is {shape_text(call.shape(2))}, and must be as long as a frame", call.whole(2))
    if not call.has(3):
        size = call.shape(2)[0] if call.has(2) else shape[1]
    if any(isinstance(number, int) and number < 1 for number in (step, size)):
        raise Mismatch(f"frames of {size} samples cannot follow each other every {step}")
    frames = None
    if isinstance(shape[1], int) and isinstance(size, int):
        if size > shape[1]:
            raise Mismatch(f"a frame of {size} samples does not fit {shape_text(shape)}", call.suspect(0, 1))
        frames = step and (shape[1] - size) // step + 1
    bins = (size // 2 + 1 if onesided else size) if isinstance(size, int) else None
    return [Info((shape[0], frames, bins, 2), call.dtype())]


def _number(call: Call, name: str) -> Any:
    try:
        return np.asarray(call.argument(name)).item()
    except Unknown:
        return None


define(
    "STFT",
    "layer",
    _short_time,
    infer=_short_time_info,
    axes=lambda call: [link(0, 0)],
    gradient=by_kernel("STFT", _short_time_gradient, 0, 2),
)
