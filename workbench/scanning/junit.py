"""A scan as a JUnit report, which CI services show: one test case for each sample."""

from collections.abc import Iterable
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

from workbench.formats.files import Kind, head_of, replacing
from workbench.scanning.tally import Scan
from workbench.text import printable

JUNIT = Kind("--junit", "a JUnit report", lambda path: b"<testsuite" in head_of(path, 200))


def write_junit(scan: Scan, path: Path) -> None:
    """What is no pass and no failure is an error, as a test that is skipped would leave the build green."""
    model, failures, total = _text(scan.graph.name), len(scan.failing), len(scan.errors)
    errors = len(scan.inconclusive) + len(scan.unreadable)
    unfinished = scan.stopped or ("" if total else "There were no samples.")

    def case(name: str, tag: str = "", kind: str = "", message: str = "") -> Element:
        element = Element("testcase", classname=model, name=_text(name))
        if tag:
            SubElement(element, tag, type=_text(kind), message=_text(message)).text = _text(message)
        return element

    def cases() -> Iterable[Element]:
        for position in range(total):
            outcome, name = scan._outcomes.get(position), scan.name(position)
            if outcome is None:
                yield case(name)
            elif outcome.status == "fails":
                yield case(name, "failure", outcome.node or "not located", outcome.message)
            else:
                yield case(name, "error", outcome.status, outcome.message)
        if unfinished:
            yield case("the whole scan", "error", "unfinished", unfinished)

    numbers = {"tests": total + bool(unfinished), "failures": failures, "errors": errors + bool(unfinished)}
    root = Element("testsuites")
    SubElement(root, "testsuite", {key: str(each) for key, each in numbers.items()}, name=model).extend(cases())
    with replacing(path) as file:
        file.write(tostring(root, "utf-8", xml_declaration=True))


def _text(text: str) -> str:
    """XML has no way to write control characters, or these two."""
    return printable(text).replace("\ufffe", r"\ufffe").replace("\uffff", r"\uffff")
