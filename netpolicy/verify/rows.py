"""One row of the result of `verify`, and the whole result as JUnit XML."""

from enum import StrEnum, auto
from xml.etree import ElementTree

from msgspec import Struct

from egressgate.proxy.common.text import escape_controls


class Outcome(StrEnum):
    PASS = auto()
    FAIL = auto()
    INCONCLUSIVE = auto()
    UNENFORCED = auto()
    """This machine cannot enforce the limit, and the back end says so whenever it starts a sandbox."""


class Row(Struct, frozen=True):
    name: str
    outcome: Outcome
    detail: str


def row(name: str, claim: str, *, failure: str | None, doubt: str | None = None) -> Row:
    """Return a row that fails if there is a failure, is inconclusive if there is a doubt, and otherwise passes."""
    if failure:
        return Row(name, Outcome.FAIL, failure)
    return Row(name, Outcome.INCONCLUSIVE, doubt) if doubt else Row(name, Outcome.PASS, claim)


def as_junit(rows: list[Row]) -> bytes:
    """Return the rows as JUnit XML. An inconclusive row is an error, not a skip, so that no CI shows it as green."""
    tags = {Outcome.FAIL: "failure", Outcome.INCONCLUSIVE: "error"}
    counts = {f"{tag}s": str(sum(row.outcome is outcome for row in rows)) for outcome, tag in tags.items()}
    if skipped := sum(row.outcome is Outcome.UNENFORCED for row in rows):
        tags[Outcome.UNENFORCED], counts["skipped"] = "skipped", str(skipped)
    suite = ElementTree.Element("testsuite", {"name": "egressgate verify", "tests": str(len(rows)), **counts})
    for row in rows:
        case = ElementTree.SubElement(suite, "testcase", classname="containment", name=escape_controls(row.name))
        if row.outcome in tags:
            ElementTree.SubElement(case, tags[row.outcome], message=escape_controls(row.detail))
    document: bytes = ElementTree.tostring(suite, "utf-8", xml_declaration=True)
    return document
