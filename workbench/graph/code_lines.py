"""The line of the user's code that made a node, from what PyTorch's exporters leave in a file."""

import re
from collections.abc import Mapping

_STACK_TRACE = "pkg.torch.onnx.stack_trace"
_FRAME = re.compile(r' *File "(.*)", line (\d+)')
_OLD_FRAME = re.compile(r"(.+\.py|<[^>]+>)\((\d+)\): \S+$")
_PYTORCH = re.compile(r"[/\\]torch[/\\](nn|_\w+|fx|export|onnx|jit|utils|autograd|amp|ao|functional\.py)\b|^torch/")
_CELL = re.compile(r"ipykernel_|<ipython-input")


def source_line(file: str, line: int | str, code: str) -> str:
    place = f"line {line} of a cell" if _CELL.search(file) else f"{file.replace(chr(92), '/').split('/')[-1]}:{line}"
    return f"{place}: {code}" if code else place


def exported_frames(metadata: Mapping[str, str], doc: str) -> list[tuple[str, str, str]]:
    """The stack trace of a node as (file, line number, code), innermost first."""
    frames = []
    lines = metadata.get(_STACK_TRACE, "").splitlines()
    for line, following in zip(lines, [*lines[1:], ""], strict=False):
        if frame := _FRAME.match(line):
            frames.append((frame[1], frame[2], "" if _FRAME.match(following) else following.strip()))
    frames.reverse()
    # The TorchScript exporter writes the innermost frame first, into the node's description.
    return frames + [(frame[1], frame[2], "") for line in doc.splitlines() if (frame := _OLD_FRAME.match(line[:1000]))]


def exported_source(metadata: Mapping[str, str], doc: str) -> str | None:
    """The innermost frame outside PyTorch itself: `self.fc(x)` says more than `F.linear(input, self.weight)`."""
    frames = exported_frames(metadata, doc)
    chosen = next((frame for frame in frames if not _PYTORCH.search(frame[0])), frames[0] if frames else None)
    return source_line(*chosen) if chosen else None
