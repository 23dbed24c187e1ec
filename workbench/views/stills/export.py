"""`wb.export_picture`: one step for a slide, or the whole run as a film."""

import os
from pathlib import Path

from PIL.PngImagePlugin import PngInfo

from workbench.errors import WorkbenchError
from workbench.formats.files import Kind, replacing, writable
from workbench.text import quoted
from workbench.views.stills.marks import MAKER, as_svg
from workbench.views.stills.painting import FONT, as_image, write_pdf
from workbench.views.stills.slides import HEIGHT, MOST_STEPS_IN_ONE_LAYOUT, WIDTH, Slides
from workbench.views.stills.story import Story

_ENDINGS = (".svg", ".png", ".pdf", ".gif")
_MILLISECONDS_A_STEP, _MILLISECONDS_AT_THE_END = 2000, 5000
_SIGNED_WITHIN = 2**13  # Bytes of one end of the file.


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(_SIGNED_WITHIN)
        file.seek(max(0, path.stat().st_size - 8 * _SIGNED_WITHIN))
        signatures = (f"<desc>{MAKER}<", f"Software\0{MAKER}", f"{chr(len(MAKER))}{MAKER}\0")
        is_our_pdf = head.startswith(b"%PDF") and f"/Creator ({MAKER})".encode() in file.read()
    return is_our_pdf or any(signature.encode() in head for signature in signatures)


PICTURE = Kind("export_picture", "a picture that it wrote", _is_ours)


def export_picture(obj: object, path: str | os.PathLike[str], step: int | None = None) -> None:
    """Write a slide of 1280×720 for anything that `wb.show` takes: .svg, .png or .pdf of one step, or .gif of the run.

    step: the state after so many firings. By default it is the one that the viewer opens on.

    It has the counters, tiny values and gradients, and the step's sentence and arithmetic. Of a graph too large to
    read it has the nodes around the step. The graph may have 10,000 nodes, and the run of a .gif 200 steps.
    """
    target = writable(path, PICTURE)
    if (ending := target.suffix.lower()) not in _ENDINGS:
        raise WorkbenchError(f"export_picture writes .svg, .png, .pdf or .gif, and {quoted(target.name)} is none.")
    story = Story(obj, "export_picture")
    if ending == ".gif":
        _write_film(story, target, step)
        return
    chosen = story.chosen(step)
    marks = Slides(story).marks(*chosen)
    with replacing(target) as file:
        if ending == ".svg":
            file.write(as_svg(marks, WIDTH, HEIGHT, f"{FONT}, Verdana, sans-serif").encode())
        elif ending == ".pdf":
            write_pdf(marks, WIDTH, HEIGHT, file)
        else:
            (notes := PngInfo()).add_text("Software", MAKER)
            as_image(marks, WIDTH, HEIGHT).save(file, "PNG", pnginfo=notes)


def _write_film(story: Story, target: Path, step: object) -> None:
    if step is not None:
        raise WorkbenchError("A .gif has the whole run. Leave out step, or write .svg, .png or .pdf.")
    if len(story.steps) - 1 > MOST_STEPS_IN_ONE_LAYOUT:
        raise WorkbenchError(
            f"A .gif has up to {MOST_STEPS_IN_ONE_LAYOUT} steps, and this has {len(story.steps) - 1:,}. "
            "Write single steps, or use wb.export_html."
        )
    slides = Slides(story)
    frames = (as_image(slides.marks(at, story.node_at(at)), WIDTH, HEIGHT).quantize(method=2) for at in story.steps)
    durations = [*[_MILLISECONDS_A_STEP] * (len(story.steps) - 1), _MILLISECONDS_AT_THE_END]
    with replacing(target) as file:
        next(frames).save(file, "GIF", save_all=True, append_images=frames, duration=durations, loop=0, comment=MAKER)
