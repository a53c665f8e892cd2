import hashlib
import json
import os
import threading
import time
from contextlib import closing

import pytest

from egressgate.proxy.audit.chain import seal
from egressgate.proxy.audit.files import rotated_files
from egressgate.proxy.audit.log import AuditLog
from egressgate.proxy.audit.verify import verify_log
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.output import LineWriter

KEY = b"sixteen byte key"


def fault(log, key=None, **options):
    found = verify_log(log, key, **options).fault
    return found and (found.kind, found.seq)


def edit_lines(log, edit):
    log.write_bytes(b"".join(edit(log.read_bytes().splitlines(True))))


def resealed(line, **changes):
    record = json.loads(line) | changes
    record.pop("hash", None), record.pop("hmac", None)
    return seal(record, None)


def test_the_chain_is_as_documented(log, write):
    write(3)
    previous = "0" * 64
    for seq, line in enumerate(log.read_bytes().splitlines(), start=1):
        record = json.loads(line)
        assert (record["v"], record["seq"], record["prev"]) == (1, seq, previous)
        assert record["hash"] == (previous := hashlib.sha256(line.rpartition(b',"hash":')[0]).hexdigest())
    assert verify_log(log).last_seal == previous


@pytest.mark.parametrize("key", [None, KEY])
@pytest.mark.parametrize("at", [0, 4, 9])
def test_an_edit_names_the_edited_record(log, write, key, at):
    write(10, key=key)
    edit_lines(log, lambda lines: [*lines[:at], lines[at].replace(b"deny", b"allow"), *lines[at + 1 :]])
    assert fault(log, key) == ("edited", at + 1)
    assert verify_log(log, key).fault.line == at + 1


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda lines: lines[:4] + lines[6:], ("missing", 5)),
        (lambda lines: [line.replace(b"\n", b"\r") for line in lines], ("foreign", 1)),
        (lambda lines: lines[2:], ("missing", 1)),
        (lambda lines: [*lines[:4], lines[5], lines[4], *lines[6:]], ("reordered", 5)),
        (lambda lines: [lines[1], lines[0], *lines[2:]], ("reordered", 1)),
        (lambda lines: lines[:5] + lines[4:], ("reordered", 5)),
        (lambda lines: [*lines[:4], b"not json\n", *lines[4:]], ("foreign", 5)),
        (lambda lines: [*lines[:4], lines[4][:40], *lines[5:]], ("foreign", 5)),
        (lambda lines: [*lines[:4], lines[4].replace(b'"seq":5', b'"seq":50'), *lines[5:]], ("edited", 5)),
        (lambda lines: [*lines[:4], json.dumps(json.loads(lines[4])).encode() + b"\n", *lines[5:]], ("edited", 5)),
        (lambda lines: [*lines[:4], resealed(lines[4], verdict="allow")[0], *lines[5:]], ("edited", 5)),
        (lambda lines: [*lines[:9], json.dumps(json.loads(lines[9])).encode()], ("edited", 10)),
        (lambda lines: [b"\xef\xbb\xbf", *(line.replace(b"\n", b"\r\n") for line in lines), b"\r\n"], None),
    ],
)
def test_the_first_damage_is_named(log, write, edit, expected):
    write(10)
    edit_lines(log, edit)
    assert fault(log) == expected


def test_only_a_key_stops_a_rewrite_of_the_whole_chain(log, write):
    write(5, key=KEY)
    assert (fault(log, KEY), fault(log, b"another key, not ours")) == (None, ("edited", 1))
    with pytest.raises(SetupError, match="--audit-key-file"):
        verify_log(log)

    def rewrite(lines, previous="0" * 64):
        for line in lines:
            line, previous = resealed(line, verdict="allow", prev=previous)
            yield line

    edit_lines(log, rewrite)
    assert (fault(log), fault(log, KEY)) == (None, ("edited", 1))
    with pytest.raises(SetupError, match="written without a key"):
        write(1, key=KEY)


def test_rotation_and_retention_keep_the_chain_whole(log, write):
    for _ in range(5):
        write(30, max_size=1000, keep=3)
    report = verify_log(log)
    assert (report.fault, report.files, report.last_seq) == (None, 4, 150)
    assert all(path.stat().st_size < 1400 for path in rotated_files(log))
    assert fault(rotated_files(log)[1]) is None


@pytest.mark.parametrize("which", [0, 1])
def test_a_stolen_file_is_not_taken_for_retention(log, write, which):
    write(60, max_size=1000, keep=3)
    stolen = rotated_files(log)[which]
    stolen.unlink()
    assert fault(log) == ("missing", int(stolen.suffix[1:]))
    assert (fault(log, partial=True) is None) == (which == 0)


@pytest.mark.parametrize("before", [0, 3])
@pytest.mark.parametrize("torn", [b'{"v', b'{"v":1,"host":"\xc3', b"\0\0\0"])
def test_a_torn_line_moves_into_the_next_record(log, write, before, torn):
    write(before)
    with log.open("ab") as file:
        file.write(torn)
    assert (fault(log), verify_log(log).unfinished) == (None, True)
    write(2)
    records = [json.loads(line) for line in log.read_bytes().splitlines()]
    assert [record.get("torn") for record in records[before:]] == [torn.decode(errors="backslashreplace"), None]
    assert (fault(log), verify_log(log).records) == (None, before + 2)


def test_a_log_goes_on_after_a_loss_of_power_left_megabytes_of_zeros(log, write):
    write(3)
    with log.open("ab") as file:
        file.write(b'{"v":1,"instance"' + bytes(3 * 2**20))
    write(2)
    assert (fault(log), verify_log(log).records) == (None, 5)


def test_a_value_that_no_line_can_hold_costs_no_record(log):
    values = ["\udc80", 10**5000, "x" * 2**21, "plain"]
    with closing(AuditLog(log, instance="test", max_size=2**30, keep=1)) as writer:
        writer.extend(("close", {"host": "a.test", "odd": value}) for value in values)
    records = [json.loads(line) for line in log.read_bytes().splitlines()]
    assert [record["odd"] for record in records] == ["\\udc80", None, "x" * 2**13 + "...", "plain"]
    assert (fault(log), {record["host"] for record in records}) == (None, {"a.test"})


def test_a_crash_in_mid_rotation_continues_from_the_older_file(log, write):
    write(3)
    log.rename(f"{log}.000000000001")
    write(1)
    assert (fault(log), verify_log(log).records) == (None, 4)


def test_an_edited_last_record_does_not_stop_a_start_and_stays_visible(log, write):
    write(3)
    edit_lines(log, lambda lines: [*lines[:2], lines[2].replace(b"deny", b"allow")])
    write(1)
    assert fault(log) == ("edited", 3)


@pytest.mark.parametrize("content", [b"someone's notes\n", b"no line end", b'{"seq":1,"event":"x"}\n'])
def test_a_file_that_is_not_a_log_is_left_alone(log, write, content):
    log.write_bytes(content)
    with pytest.raises(SetupError, match="does not end like an audit log"):
        write(1)
    assert log.read_bytes() == content


def test_a_log_has_one_writer_and_follows_its_path(log, write):
    with closing(AuditLog(log, instance="first", max_size=2**30, keep=1)) as writer:
        with pytest.raises(SetupError, match="Another egressgate"):
            write(1)
        writer.append("policy", {})
        log.rename(log.with_name("taken away"))
        writer.follow_path()
        writer.append("policy", {})
    assert fault(log) == ("missing", 1)


def test_a_log_verifies_while_it_is_written_and_rotated(log):
    writer = AuditLog(log, instance="busy", max_size=3000, keep=5)
    writer.append("policy", {})
    thread = threading.Thread(target=lambda: [(writer.append("policy", {}), time.sleep(0.0003)) for _ in range(3000)])
    thread.start()
    faults = set()
    while thread.is_alive():
        faults.add(fault(log))
    writer.close()
    assert faults == {None}


def test_a_collector_that_stops_reading_loses_lines_and_blocks_nothing():
    out, into = os.pipe()
    dropped = []
    mirror = LineWriter(into, lambda: dropped.append(1))
    for _ in range(30_000):
        mirror.write(b"x" * 99 + b"\n")
    assert len(dropped) > 5000
    os.close(out)
    mirror.close()
    os.close(into)
