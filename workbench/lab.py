"""Putting the bundled notebooks where a user can edit them."""

import os
import shutil
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.text import quoted

_FOLDER = "workbench-notebooks"
_TOUR = "01-tour.ipynb"


def copy_notebooks(folder: Path) -> Path:
    """Adds those that `folder` does not have yet, so that no edit is ever lost. Returns the path of the tour."""
    package = Path(__file__).parent
    # A wheel has them inside the package, and a checkout beside it.
    bundled = next(place for place in (package / "notebooks", package.parent / "notebooks") if place.is_dir())
    target = folder / _FOLDER
    try:
        target.mkdir(exist_ok=True)
        for notebook in sorted(bundled.glob("*.ipynb")):
            if not os.path.lexists(copy := target / notebook.name):
                shutil.copyfile(notebook, copy)
    except OSError as error:
        raise WorkbenchError(f"Cannot copy the notebooks to {quoted(str(target))}: {error.strerror}.") from error
    return target / _TOUR
