"""Messages as the tab gives them. Their advice is written for a notebook, and a tab has a form and no Python."""

import re
from typing import Any

_MESSAGES = {"message", "details", "text", "log", "why", "absent", "error"}  # Their keys in what the page is sent.
_NAME = r'"(?:[^"\\]|\\.)*"'
_IN_THE_FORM = {
    r"Feed them, or give their sizes with dims=\.": "Choose an inputs file, or give their sizes in the form.",
    rf"Feed (?:it|{_NAME})(?:{_NAME}|\.\.\.|[^.\"])*\.": "Choose an inputs file.",
    rf"Pass inputs=\{{{_NAME}: \.\.\.\}}, or leave the inputs out": "Add it to the inputs file, or empty that field",
    r"so pass a dict from names to arrays": "so choose a file that has them by name",
    r"(?:Pass|Add) backward=True\.": "Tick Backward.",
    r"Use resume\(\)\.": "Press Continue.",
    r"pass them as inputs": "choose them as the inputs file",
    r"it is a saved trace, so open it with wb\.open_trace": "it is a saved trace, so end its name in .wbtrace",
    r"an ONNX model, so open it with wb\.load": "an ONNX model, so end its name in .onnx",
    r"Add one with wb\.register\(": "A notebook can add one, with wb.register(",
}
_SENTENCE = re.compile(rf"(?:{_NAME}|\.\.\.|\.(?!\s|$)|[^.\n])+\.?")
_PYTHON = re.compile(r"\bwb\.\w|\btrace\.\w|%reset|\b(?:backward|dims|inputs|limits|tolerance|wrt)=")
_ANY_ADVICE = re.compile("|".join([*_IN_THE_FORM, _PYTHON.pattern]))
_LAST_CLAUSE = re.compile(r".*(?=, (?:or|so|with) |: )")


def without_python(message: str) -> str:
    """What the form can do is said in its words. Other advice that needs Python is left out."""
    if not _ANY_ADVICE.search(message):
        return message
    for advice, instead in _IN_THE_FORM.items():
        message = re.sub(advice, instead, message)
    return _SENTENCE.sub(lambda match: _cut(match.group()), message)


def _cut(sentence: str) -> str:
    masked = re.sub(_NAME, lambda name: "_" * len(name.group()), sentence)  # A name may look like anything.
    if not (code := _PYTHON.search(masked)):
        return sentence
    kept = _LAST_CLAUSE.match(masked, 0, code.start())
    return f"{sentence[: kept.end()]}." if kept else ""


def reworded(content: Any, is_message: bool = False) -> Any:
    """A scene or an answer, with each of its messages `without_python`."""
    if isinstance(content, dict):
        return {key: reworded(value, key in _MESSAGES) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return [reworded(item, is_message) for item in content]
    return without_python(content) if is_message and isinstance(content, str) else content
