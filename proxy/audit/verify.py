"""Checking a log's chain, and naming the first record that was edited, is missing or is out of order."""

from collections.abc import Iterator
from enum import StrEnum, auto
from pathlib import Path
from typing import BinaryIO

from msgspec import Struct

from egressgate.proxy.audit.chain import GENESIS, VERSION, Link, parse_link, parse_record
from egressgate.proxy.audit.files import first_seq_in_name, open_all, read_lines
from egressgate.proxy.common.errors import SetupError


class Damage(StrEnum):
    EDITED = auto()
    MISSING = auto()
    REORDERED = auto()
    FOREIGN = auto()


class Fault(Struct, frozen=True):
    kind: Damage
    seq: int
    file: str
    line: int
    message: str


class ChainReport(Struct):
    records: int = 0
    files: int = 0
    first_seq: int | None = None
    last_seq: int | None = None
    last_seal: str | None = None
    """The last record's seal. If it is kept elsewhere, a later check can show that the log's end was not cut off."""
    unfinished: bool = False
    """Whether the last line is incomplete, as it is after a crash or in the middle of a write."""
    left_out: int = 0
    """How many records are missing between the first and the last, where gaps are allowed."""
    fault: Fault | None = None


class _Line(Struct, frozen=True):
    file: str
    number: int
    text: bytes
    last_file: bool

    @property
    def unfinished(self) -> bool:
        """Return whether this line could be the start of one record and no more."""
        at_end = self.last_file and not self.text.endswith(b"\n")
        return at_end and self.text.count(b'"seq":') <= 1 and parse_record(self.text) is None

    def fault(self, kind: Damage, seq: int, message: str) -> Fault:
        return Fault(kind, seq, self.file, self.number, message)


def verify_log(
    log: Path, key: bytes | None = None, *, partial: bool = False, gaps: bool = False, instance: str | None = None
) -> ChainReport:
    """Check `log` and its rotated files.

    With `partial`, the records may start anywhere in the chain. With `gaps`, any of them may be left out, so only
    their own seals and the links between neighbours are checked. With `instance`, others' records are passed over.
    """
    with open_all(log) as files:
        report = ChainReport(files=len(files))
        lines = _lines(files)
        if instance:
            lines = (line for line in lines if (parse_record(line.text) or {}).get("instance", instance) == instance)
        expected_first = None if partial or gaps else first_seq_in_name(log) or 1
        report.fault = _first_fault(lines, key, report, expected_first, gaps)
        if instance and not (report.records or report.fault):
            raise SetupError(f"{log} has no record of the instance {instance}. Check the name.")
        return report


def _lines(files: list[BinaryIO]) -> Iterator[_Line]:
    for file in files:
        for number, text in enumerate(read_lines(file), start=1):
            if text.strip():
                yield _Line(file.name, number, text, file is files[-1])


def _first_fault(
    lines: Iterator[_Line], key: bytes | None, report: ChainReport, expected_first: int | None, gaps: bool
) -> Fault | None:
    first: _Line | None = None
    for line in lines:
        link = parse_link(line.text)
        if line.unfinished and next(lines, None) is None:
            report.unfinished = True
            break
        if fault := _check_seal(line, link, key, report):
            return fault
        assert link
        if first is None:
            first, report.first_seq = line, link.seq
        if gaps and report.last_seq is not None and link.seq > report.last_seq + 1:
            report.left_out += link.seq - report.last_seq - 1
        elif fault := _check_order(line, link, report, lines):
            return fault
        if expected_first is not None:
            expected_first = max(expected_first, link.record.get("kept_from", 0))
        report.records, report.last_seq, report.last_seal = report.records + 1, link.seq, link.seal
    if first and expected_first is not None and report.first_seq is not None and report.first_seq > expected_first:
        what = f"{_span(expected_first, report.first_seq - 1)} missing, and the log does not say that retention took"
        return first.fault(Damage.MISSING, expected_first, f"{what} them (if you archived them, add --partial)")
    return None


def _check_seal(line: _Line, link: Link | None, key: bytes | None, report: ChainReport) -> Fault | None:
    expected = (report.last_seq or 0) + 1
    if link is None:
        if record := parse_record(line.text):
            return line.fault(Damage.EDITED, record["seq"], f"record {record['seq']} was edited: it has no seal")
        return line.fault(Damage.FOREIGN, expected, f"this line, where record {expected} should be, is not a record")
    if link.keyed and key is None and not report.records:
        raise SetupError(f"{line.file} is sealed with a key. Give it with --audit-key-file.")
    if not link.holds(key):
        seq = expected if report.records else link.seq
        if key is not None and not link.keyed:
            return line.fault(Damage.EDITED, seq, f"record {seq} was not sealed with a key")
        doubt = ", or this is not the log's key" if key is not None and not report.records else ""
        return line.fault(Damage.EDITED, seq, f"record {seq} was edited{doubt}")
    if link.record.get("v") != VERSION:
        raise SetupError(f"{line.file} was written by a newer egressgate. Upgrade to check it.")
    return None


def _check_order(line: _Line, link: Link, report: ChainReport, later: Iterator[_Line]) -> Fault | None:
    if report.last_seq is None:
        if link.seq == 1 and link.record.get("prev") != GENESIS:
            return line.fault(Damage.EDITED, 1, "record 1 does not start a chain")
        return None
    expected = report.last_seq + 1
    if link.seq < expected:
        return line.fault(Damage.REORDERED, link.seq, f"record {link.seq} is out of order: it follows {expected - 1}")
    if link.seq > expected:
        if any((record := parse_record(other.text)) and record["seq"] == expected for other in later):
            return line.fault(
                Damage.REORDERED, expected, f"record {expected} is out of order: {link.seq} is in its place"
            )
        return line.fault(Damage.MISSING, expected, f"{_span(expected, link.seq - 1)} missing")
    if link.record.get("prev") != report.last_seal:
        return line.fault(
            Damage.EDITED, expected - 1, f"record {expected - 1} was replaced: record {expected} follows another"
        )
    return None


def _span(first: int, last: int) -> str:
    return f"record {first} is" if first == last else f"records {first} to {last} are"
