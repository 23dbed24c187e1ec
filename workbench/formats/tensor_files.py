"""Reading input tensors from files. Nothing is ever unpickled."""

import os
import zipfile
from pathlib import Path

import numpy as np

from workbench.errors import WorkbenchError
from workbench.formats.signatures import what_it_is
from workbench.graph.dtypes import Array
from workbench.text import quoted


def read_tensors(source: str | os.PathLike[str]) -> dict[str, Array] | Array:
    """The named arrays of a .npz, or the one array of a .npy."""
    path = Path(source).expanduser()
    try:
        with path.open("rb") as file:
            head = file.read(512)
            if not head.startswith((b"PK", b"\x93NUMPY")) or b"data.pkl" in head:
                raise WorkbenchError(f"{quoted(str(path))} is no .npz or .npy file: {what_it_is(head)}.")
            file.seek(0)
            content = np.load(file, allow_pickle=False)
            return content if isinstance(content, np.ndarray) else dict(content)
    except OSError as error:
        raise WorkbenchError(f"Cannot read {quoted(str(path))}: {error.strerror or error}.") from error
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise WorkbenchError(f"Cannot read the tensors in {quoted(str(path))}: {error}.") from error
