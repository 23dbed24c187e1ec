"""Element types, and converting values between them without changing them."""

from functools import cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import onnx
from numpy.typing import NDArray

from workbench.errors import WorkbenchError
from workbench.text import names

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

FLOAT32: DType = np.dtype(np.float32)
INT64: DType = np.dtype(np.int64)
HALF_PRECISION: frozenset[DType] = frozenset({np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)})

SURELY_MASKED = -1e9
"""No half-precision number stands for this, so converters put another mask in its place."""


@cache
def is_float(dtype: DType | None) -> bool:
    """True for NumPy's floats, and for bfloat16 and the 8-bit floats, which NumPy does not count as such."""
    return dtype is not None and "float" in dtype.name


@cache
def is_ordinary(dtype: DType) -> bool:
    """Whether NumPy's arithmetic serves it: booleans, whole bytes of integer, and floats of 16 bits or more."""
    return dtype in HALF_PRECISION or (dtype.kind in "fiub" and dtype.type.__module__ == "numpy")


def float_limits(dtype: DType) -> Any:
    """As np.finfo, also for the floats that NumPy lacks."""
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def is_packed(dtype: DType) -> bool:
    """Whether a file holds several of its elements in one byte."""
    return dtype.name.startswith(("int4", "uint4", "int2", "uint2", "float4", "float6"))


def from_onnx(element_type: int) -> DType:
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element_type))


def to_onnx(dtype: DType) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(dtype))


def parse(dtype: Any) -> DType:
    """The dtype that a user named, if ONNX has it."""
    try:
        return from_onnx(to_onnx(np.dtype(dtype).newbyteorder("=")))
    except (TypeError, ValueError, KeyError) as error:
        raise WorkbenchError(f"{dtype!r} is not a dtype that a graph can hold.") from error


def read_only(array: Array) -> Array:
    array.flags.writeable = False
    return array


def converted(value: Any, dtype: DType | None, what: str) -> Array:
    """A read-only copy of an array-like in `dtype`. Floats may round; any other change of a value is an error.

    With no dtype, an array keeps its own and Python floats become float32.
    """
    if hasattr(value, "detach"):  # A PyTorch tensor refuses NumPy while it tracks gradients.
        value = value.detach().cpu()
        if narrow := getattr(ml_dtypes, str(value.dtype).removeprefix("torch."), None):  # NumPy has no bfloat16.
            value = value.float().numpy().astype(narrow)
    try:
        given = _as_array(value)
        require_plain(given.dtype)
        if dtype is None:
            dtype = FLOAT32 if given.dtype.kind == "f" and not hasattr(value, "dtype") else parse(given.dtype)
        if (given.dtype.kind in "OUSc") != (dtype.kind in "Oc") or given.dtype.kind in "Mm":
            raise TypeError(f"it holds {'text or Python objects' if given.dtype.kind in 'OUS' else given.dtype}")
        with np.errstate(all="ignore"):
            array = given.astype(dtype, order="C")
        if dtype.kind == "O":  # TensorFlow and h5py hold text as bytes, which would equal no string of the model.
            np.frompyfunc(lambda item: item.decode() if isinstance(item, bytes) else item, 1, 1)(array, out=array)
    except (TypeError, ValueError) as error:
        raise WorkbenchError(
            f"{what} cannot be read as an array of {dtype or 'numbers'}: {str(error).rstrip('.')}."
        ) from error
    if given.dtype != dtype and dtype.kind not in "Oc":
        changed = np.isfinite(given) & ~np.isfinite(array) if is_float(dtype) else array != given
        if changed.any():
            raise WorkbenchError(f"{what} must be {dtype}, which cannot hold its value {given[changed].flat[0]}.")
    return read_only(array)


def require_plain(dtype: DType) -> None:
    if dtype.names:
        raise ValueError(f"it is a structured array, with the fields {names(dtype.names)}. Take each by its name")
    if dtype.type is np.void:
        raise ValueError("it holds bytes of no dtype, which is how np.save writes bfloat16. Save that as float32")


def _as_array(value: Any) -> Array:
    if isinstance(value, onnx.TensorProto) and value.data_location != value.EXTERNAL:
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, np.ndarray) and type(value) is not np.ndarray and np.ma.is_masked(value):
        raise ValueError("some of its elements are masked. Choose their value with its filled()")
    return np.asarray(value)


def rounded(array: Array, dtype: DType) -> Array:
    """In another dtype, where a mask stays a finite mask."""
    with np.errstate(all="ignore"):
        result = (array if dtype.kind == "c" else array.real).astype(dtype)
        if is_float(dtype) and is_float(array.dtype):
            result[np.isinf(result) & np.isfinite(array) & (array <= SURELY_MASKED)] = float_limits(dtype).min
    return result
