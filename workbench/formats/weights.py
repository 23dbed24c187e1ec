"""ONNX tensors as read-only arrays, from the model itself or from the files beside it."""

import math
from pathlib import Path

import numpy as np
import onnx

from workbench.errors import WorkbenchError
from workbench.graph.dtypes import Array, read_only
from workbench.text import quoted


class MissingWeights(Exception):
    """A tensor's external file is not there. The rest of the model can still be drawn."""


def read_tensor(tensor: onnx.TensorProto, folder: Path | None) -> Array:
    try:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor = _with_external_data(tensor, folder)
        return read_only(onnx.numpy_helper.to_array(tensor))
    except (ValueError, TypeError, KeyError) as error:
        raise WorkbenchError(f"The tensor {quoted(tensor.name)} is damaged: {error}.") from error


def read_sparse(sparse: onnx.SparseTensorProto, folder: Path | None) -> Array:
    values, indices = read_tensor(sparse.values, folder), read_tensor(sparse.indices, folder)
    dense = np.zeros(math.prod(sparse.dims), values.dtype)
    dense[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), tuple(sparse.dims))] = values
    return read_only(dense.reshape(sparse.dims))


def _with_external_data(tensor: onnx.TensorProto, folder: Path | None) -> onnx.TensorProto:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    # Judged by the text of the path: a download cache makes the file itself a link to somewhere else.
    if Path(location).is_absolute() or ".." in Path(location).parts:
        raise WorkbenchError(
            f"The weights of {quoted(tensor.name)} are outside the model's folder: {quoted(location)}."
        )
    if folder is None:
        raise MissingWeights(f"it is stored in {quoted(location)}. Load the model by its path, so that this is found.")
    try:
        with (folder / location).open("rb") as file:
            file.seek(int(entries.get("offset", 0)))
            content = file.read(int(entries.get("length", -1)))
    except OSError as error:
        raise MissingWeights(f"{quoted(str(folder / location))}: {error.strerror}. Put it beside the model.") from error
    return onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=content)
