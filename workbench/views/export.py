"""`wb.export_html`: the viewer and what it shows, in one file."""

import html
import os
from numbers import Real
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.formats.files import Kind, head_of, replacing, writable
from workbench.runtime.debugger import Debugger
from workbench.text import printable
from workbench.tuning import few_collections
from workbench.views.answers import answers
from workbench.views.scene import Scene, as_text, packed
from workbench.views.subjects import subject_of

STATIC = Path(__file__).parent / "static"

# Apart from the escaped title and summary, all that comes from the model is in base64 or in JSON with no "<",
# so it cannot become markup.
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>{title} · Workbench</title>
<style>{style}</style>
<body class="wb-page">
<noscript><pre>{summary}</pre></noscript>
<script type="module">
const {{ renderPage }} = await import("data:text/javascript;base64,{module}");
await renderPage(document.body, "{scene}", "{answers}", [{pieces}]);
</script>
</body>
</html>
"""
_NO_NETWORK = "default-src 'none'; script-src 'unsafe-inline' data:; style-src 'unsafe-inline'"

PAGE = Kind("export_html", "an exported viewer", lambda path: " · Workbench</title>".encode() in head_of(path, 2**16))


def export_html(obj: object, path: str | os.PathLike[str], *, value_bytes: int = 8 * 2**20) -> None:
    """Write the viewer for anything that `wb.show` takes as one HTML file, which plays with no kernel and no network.

    value_bytes: how much of the file the values of tensors may take. Every tensor has its statistics and histogram.
        Small tensors are kept whole. As many others as fit have a heat map and the values around their extremes.
    """
    target = writable(path, PAGE)
    if not (isinstance(value_bytes, Real) and value_bytes >= 0):
        raise WorkbenchError(f"value_bytes must be a number, 0 or more, not {value_bytes!r}.")
    subject = subject_of(obj.trace if isinstance(obj, Debugger) else obj)
    with replacing(target) as file, few_collections():
        answered, pieces = answers(subject, value_bytes)
        page = _PAGE.format(
            policy=_NO_NETWORK,
            title=html.escape(printable(subject.plan.graph.name)),
            summary=html.escape(subject.summary),
            style=(STATIC / "viewer.css").read_text(encoding="utf-8"),
            module=as_text((STATIC / "viewer.js").read_bytes()),
            scene=as_text(Scene(subject, whole=True).content),
            answers=as_text(packed(answered | {"opening": subject.opening()})),
            pieces=",".join(pieces).replace("<", r"\u003c"),
        )
        file.write(page.encode(errors="replace"))
