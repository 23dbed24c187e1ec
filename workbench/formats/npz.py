"""Writing arrays to a .npz that any NumPy can read."""

import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError
from workbench.formats.files import replacing
from workbench.graph.dtypes import is_float
from workbench.text import quoted


def require_array(name: str, value: Any) -> None:
    if not isinstance(value, np.ndarray):
        raise WorkbenchError(f"{quoted(name)} is a sequence, a map or an optional, which a .npz cannot hold.")


def write_npz(path: Path, arrays: Iterable[tuple[str, Any]]) -> None:
    """Unlike np.savez, it takes any name, and the arrays one at a time. Types that NumPy lacks are widened, exactly."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays:
            require_array(name, array)
            if array.dtype == object:
                array = array.astype(str)
            elif array.dtype.type.__module__ != "numpy":
                array = array.astype(np.float32 if is_float(array.dtype) else np.int8)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array, allow_pickle=False)
