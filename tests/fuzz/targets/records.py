"""The audit log, as its writer and its readers find it."""

from contextlib import closing

from egressgate.proxy.audit.attempts import Entries
from egressgate.proxy.audit.chain import GENESIS, parse_link, parse_record, seal
from egressgate.proxy.audit.filter import RecordFilter
from egressgate.proxy.audit.log import AuditLog
from egressgate.proxy.audit.verify import verify_log
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.policy.policy import Policy
from egressgate.review.learn import learn
from tests.fuzz.target import on_disk, taken, target
from tests.fuzz.targets.policies import load_draft

WORDS = r'null [] {} -1 1e999 \ud800 \n \u2028 "kept_from": "count": "cause": "path": ,"hash":" * ::1'
REFUSAL = {"event": "decision", "verdict": "deny", "reason": "default_deny", "host": "a.example.org", "port": 443}
QUERY = {"event": "dns", "verdict": "deny", "reason": "direct_dns", "cause": "default_deny", "host": "b.example.org"}
CALL = REFUSAL | {"verdict": "would_deny", "agent": "ci", "method": "GET", "path": "/x", "address": "192.0.2.1"}


def _chained(*records):
    lines, prev = [], GENESIS
    for seq, fields in enumerate(records, start=1):
        line, prev = seal({"v": 1, "seq": seq, "time": "2027-03-31T18:00:00.000Z", **fields, "prev": prev}, None)
        lines.append(line)
    return lines


LINES = _chained(REFUSAL, QUERY, CALL)


@target(*LINES, words=WORDS)
def audit_line(data):
    if (link := parse_link(data)) and link.holds(None):
        assert link.record in map(parse_record, LINES), "an edited record holds"
    if not (record := parse_record(data)):
        return False
    fields = {name: value for name, value in record.items() if name not in ("hash", "hmac")}
    for key, other in ((None, b"key"), (b"key", None)):
        line, digest = seal(fields, key)
        link = parse_link(line)
        assert (line.count(b"\n"), link.seal, link.seq) == (1, digest, record["seq"])
        assert link.holds(key)
        assert not link.holds(other)
    return True


@target(b"".join(LINES), b"".join(LINES)[:-40], words=WORDS)
def audit_log(data):
    """A log that verifies holds only what was written, and still verifies after a restart has added to it."""
    with on_disk(data, "audit.jsonl") as path:
        before = taken(verify_log, path, refusal=SetupError)
        if not (log := taken(AuditLog, path, instance="a", max_size=2**20, keep=1, refusal=SetupError)):
            return False
        with closing(log):
            log.append("policy", {})
        if not before or before.fault:
            return False
        assert before.last_seal in (None, *(parse_link(line).seal for line in LINES))
        after = verify_log(path)
    assert (after.fault, after.unfinished) == (None, False)
    assert after.records >= before.records
    return True


@target(b"".join(LINES), words=WORDS)
def traffic(data):
    """Whatever the log holds, the rules that are learned from it load."""
    with on_disk(data, "audit.jsonl") as path:
        if (entries := taken(list, log := Entries([path]), refusal=SetupError)) is None:
            return False
        assert len(entries) + log.skipped == sum(bool(line.strip()) for line in data.split(b"\n"))
        return load_draft(learn(Entries([path]).attempts(RecordFilter()), Policy((), ()), 0)).allows
