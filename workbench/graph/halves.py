"""Between float16 and float32, with the very bits that `astype` gives.

NumPy converts one element at a time, with branches. This is twice as fast, and up to twenty times for small numbers.
"""

import numpy as np

from workbench.graph.dtypes import Array, DType

_WORTH_IT = 16_384  # Elements.
_CHUNK = 2**18  # So that every pass over them finds them in the processor's cache.
_EVERY_HALF = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
_DROPPED = 13  # The bits of a float32's fraction that a float16 lacks.
_OVERFLOWING = 65_520  # Half way from the largest float16 to the next power of two.


def cast(array: Array, dtype: DType | type) -> Array:
    """As `array.astype(dtype, copy=False)`."""
    if array.size < _WORTH_IT or {array.dtype, np.dtype(dtype)} != {np.dtype(np.float16), np.dtype(np.float32)}:
        return array.astype(dtype, copy=False)
    result, convert = np.empty_like(array, dtype), _widen if dtype == np.float32 else _narrow
    axes = np.argsort(result.strides)[::-1]  # The result keeps the layout, on which a float sum depends.
    source, target = (each.transpose(axes).ravel() for each in (array, result))
    for start in range(0, array.size, _CHUNK):
        convert(source[start : start + _CHUNK], target[start : start + _CHUNK])
    return result


def _widen(halves: Array, floats: Array) -> None:
    _EVERY_HALF.take(halves.view(np.uint16), out=floats, mode="wrap")


def _narrow(floats: Array, halves: Array) -> None:
    sizes, bits = np.abs(floats), halves.view(np.uint16)
    if not sizes.max() < _OVERFLOWING:
        halves[:] = floats
        return
    # Adding a power of two that is 2**13 times as large rounds off 13 bits, and leaves the others at the low end.
    powers = (sizes.view(np.uint32) & 0x7F800000).view(np.float32)
    powers *= 2**_DROPPED
    sizes += powers.clip(0.5, np.inf, out=powers)  # Below 2**-14, the steps of a float16 get no finer.
    sums, exponents = sizes.view(np.uint32), powers.view(np.uint32)
    exponents -= np.float32(0.5).view(np.uint32)
    exponents >>= _DROPPED
    bits[:] = np.add(sums, exponents, out=sums)
    bits |= np.multiply(np.signbit(floats), 0x8000, dtype=np.uint16)
