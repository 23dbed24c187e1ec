"""A scan as a JUnit report, which CI services show: one test case for each sample."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

from workbench.formats.files import Kind, head_of, replacing
from workbench.scanning.tally import Scan
from workbench.text import printable

JUNIT = Kind("--junit", "a JUnit report", lambda path: b"<testsuite" in head_of(path, 200))


def write_junit(scan: Scan, path: Path) -> None:
    """What is no pass and no failure is an error, as a test that is skipped would leave the build green."""
    model, total = scan.graph.name, len(scan.errors)
    unfinished = scan.stopped or ("" if total else "There were no samples.")

    def cases() -> Iterable[Element]:
        for position in range(total):
            outcome, name = scan._outcomes.get(position), scan.name(position)
            if outcome is None:
                yield _case(model, name)
            elif outcome.status == "fails":
                yield _case(model, name, "failure", outcome.node or "not located", outcome.message)
            else:
                yield _case(model, name, "error", outcome.status, outcome.message)
        if unfinished:
            yield _unfinished(model, unfinished)

    _write(model, list(cases()), path)


def write_unfinished(model: str, reason: str, path: Path) -> None:
    """For a scan that has no result, so that CI does not read an earlier one's."""
    _write(model, [_unfinished(model, reason)], path)


def _unfinished(model: str, reason: str) -> Element:
    return _case(model, "the whole scan", "error", "unfinished", reason)


def _case(model: str, name: str, tag: str = "", kind: str = "", message: str = "") -> Element:
    element = Element("testcase", classname=_text(model), name=_text(name))
    if tag:
        SubElement(element, tag, type=_text(kind), message=_text(message)).text = _text(message)
    return element


def _write(model: str, cases: list[Element], path: Path) -> None:
    tags = Counter(problem.tag for case in cases for problem in case)
    numbers = {"tests": len(cases), "failures": tags["failure"], "errors": tags["error"]}
    root = Element("testsuites")
    SubElement(root, "testsuite", {key: str(each) for key, each in numbers.items()}, name=_text(model)).extend(cases)
    with replacing(path) as file:
        file.write(tostring(root, "utf-8", xml_declaration=True))


def _text(text: str) -> str:
    """XML has no way to write control characters, or these two."""
    return printable(text).replace("\ufffe", r"\ufffe").replace("\uffff", r"\uffff")
