"""`workbench lab`: putting the bundled notebooks where a user can edit them, and telling JupyterLab what to open."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from workbench.errors import WorkbenchError
from workbench.formats.files import replacing
from workbench.text import quoted

_FOLDER = "workbench-notebooks"
_TOUR = "01-tour.ipynb"
_DOCUMENTS = (".ipynb", ".onnx", ".wbtrace")


def server_arguments(arguments: Sequence[str], folder: Path) -> list[str]:
    """JupyterLab's command line, for that of `workbench lab` in `folder`, which gets the notebooks."""
    # Further on, a word with no such ending is the value of an option, as in --port 9000.
    given = [
        word
        for at, word in enumerate(arguments)
        if not word.startswith("-") and (at == 0 or word.lower().endswith(_DOCUMENTS))
    ]
    if len(given) > 1:
        raise WorkbenchError("Name one file. Others open with a double-click in JupyterLab.")
    if given:
        file = Path(os.path.normpath(folder / given[0]))  # Not resolved, so that a link keeps its own name.
        if not os.path.exists(file):  # noqa: PTH110 (Path.exists can raise.)
            raise WorkbenchError(f"There is no file {quoted(given[0])}.")
        with suppress(WorkbenchError):  # A model opens from a read-only folder too.
            copy_notebooks(folder)
    else:
        file = copy_notebooks(folder)
    root = folder if _can_serve(folder, file) else file if file.is_dir() else file.parent
    if not _can_serve(root, file):
        raise WorkbenchError(f"JupyterLab does not open hidden files. Give {quoted(file.name)} a name without the dot.")
    # Given as an address, the file is also in the one that is printed, which is all that a remote user has.
    address = "/".join(["/lab/tree", *(quote(os.fsencode(part)) for part in file.relative_to(root).parts)])
    options = (word for word in arguments if word not in given)
    return [f"--ServerApp.root_dir={root}", f"--LabApp.default_url={address}", *options]


def _can_serve(root: Path, file: Path) -> bool:
    """Nothing hidden is served, and downloaded models are often under ~/.cache."""
    return file.is_relative_to(root) and not any(part.startswith(".") for part in file.relative_to(root).parts)


def copy_notebooks(folder: Path) -> Path:
    """Adds those that `folder` does not have yet, so that no edit is ever lost. Returns the path of the tour."""
    package = Path(__file__).parents[2]
    # A wheel has them inside the package, and a checkout beside it.
    bundled = next(place for place in (package / "notebooks", package.parent / "notebooks") if place.is_dir())
    target = folder / _FOLDER
    try:
        target.mkdir(exist_ok=True)
        for notebook in sorted(bundled.glob("*.ipynb")):
            if not os.path.lexists(copy := target / notebook.name):
                with replacing(copy) as file:
                    file.write(notebook.read_bytes())
    except OSError as error:
        raise WorkbenchError(f"Cannot copy the notebooks to {quoted(str(target))}: {error.strerror}.") from error
    return target / _TOUR
