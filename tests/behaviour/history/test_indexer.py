"""Whatever becomes of the indexer or its index, traffic passes and the answers come back."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from egressgate.proxy.audit.files import rotated_files
from egressgate.proxy.audit.index.upkeep import Index
from tests.lab import wire
from tests.lab.needs import need_programs, need_root
from tests.lab.origins import echo
from tests.lab.process import raw
from tests.lab.waiting import eventually

SEARCH = "/api/v1/records"
TABLE_LEAF = 13


def carries(proxy, origin):
    with proxy.tunnel("allowed.test", origin.port) as sock:
        return wire.echoes(sock)


def has_ended(pid):
    try:
        return "State:\tZ" in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True


def test_queries_wait_for_the_indexer_and_traffic_does_not(with_past, tcp, summary, indexer):
    origin = tcp(echo)
    proxy = with_past([raw("allowed.test", origin)])
    summary(proxy)
    pid = indexer(proxy)
    assert os.getpriority(os.PRIO_PROCESS, pid) > os.getpriority(os.PRIO_PROCESS, proxy.process.pid)
    with proxy.tunnel("allowed.test", origin.port) as sock, ThreadPoolExecutor(4) as pool:
        os.kill(pid, signal.SIGSTOP)
        try:
            queries = [pool.submit(proxy.admin, SEARCH, proxy.token, until="1m", host=".example") for _ in range(4)]
            assert all(wire.echoes(sock) and carries(proxy, origin) for _ in range(20))
            assert (proxy.admin("/readyz").status_code, any(query.done() for query in queries)) == (200, False)
        finally:
            os.kill(pid, signal.SIGCONT)
        assert [len(query.result().json()["records"]) for query in queries] == [100] * 4


def test_the_answers_survive_the_loss_of_the_indexer_and_of_its_index(with_past, summary, indexer, tmp_path):
    proxy, period = with_past(), {"since": "2d"}
    totals, first = summary(proxy, **period)["totals"], indexer(proxy)
    os.kill(first, signal.SIGKILL)
    assert (summary(proxy, **period)["totals"], indexer(proxy) == first) == (totals, False)

    shutil.rmtree(folder := proxy.state / "history")
    assert (summary(proxy, **period)["totals"], folder.stat().st_mode & 0o077) == (totals, 0)

    for path in folder.iterdir():
        path.write_bytes(b"damage" * 1000)
    proxy.connect("denied.test:443")
    totals["refused"] += 1
    assert summary(proxy, **period)["totals"] == totals

    backup = tmp_path / "backup"
    assert proxy.cli("backup", backup).returncode == 0
    assert not (backup / "history").exists()
    last = indexer(proxy)
    proxy.stop(signal.SIGKILL)
    eventually(lambda: has_ended(last))
    shutil.rmtree(proxy.state)
    backup.rename(proxy.state)
    assert summary(proxy.start(), **period)["totals"] == totals


def test_an_export_is_whole_after_part_of_a_leaf_of_the_index_is_zeroed(with_past, summary, indexer):
    proxy = with_past(records=12_000)
    totals, pid = summary(proxy, since="2d")["totals"], indexer(proxy)
    proxy.stop()
    eventually(lambda: has_ended(pid))
    with closing(Index(proxy.log, proxy.state / "history")) as index:
        index.work()  # To close it moves everything into the main file.
    data = bytearray((path := proxy.state / "history/index.sqlite").read_bytes())
    leaves = [at for at in range(4096, len(data), 4096) if data[at] == TABLE_LEAF]
    at = leaves[len(leaves) // 2] + 512
    data[at : at + 512] = bytes(512)
    path.write_bytes(data)

    assert summary(proxy.start(), since="2d")["totals"] == totals
    export = proxy.admin(f"{SEARCH}/export", proxy.token, since="2d").json()
    assert (len(export["records"]), export["covers"]["complete"]) == (12_002, True)
    eventually(lambda: "does not match its checksum. It will be built again" in proxy.output)


def test_the_index_follows_retention(start, summary):
    proxy = start(audit_max_size="4KiB", audit_keep=1, audit_refusal_burst=1000)
    for number in range(60):
        proxy.connect(f"denied{number}.test:443")
        if not number % 10:
            summary(proxy)
    proxy.record(host="denied59.test")
    kept = {record["host"] for record in proxy.records()}
    assert {row["host"] for row in summary(proxy, top=100)["refusals"]} == kept
    assert (len(rotated_files(proxy.log)), "denied0.test" in kept, "built again" in proxy.output) == (1, False, False)


def test_on_a_small_disk_the_log_gets_the_room(prepare, tcp):
    need_root()
    need_programs("unshare", "mount")
    origin = tcp(echo)
    proxy = prepare([raw("allowed.test", origin)], prelude="# A process of its own, and not a fork.")
    proxy.state.mkdir()
    script = 'mount -t tmpfs -o size=2m,mode=700 none "$0"; exec "$@"'
    command = ["unshare", "--mount", "sh", "-ec", script, proxy.state, *proxy.command()]
    proxy.command = lambda: list(map(os.fspath, command))
    proxy.launch()
    proxy.state = Path(f"/proc/{proxy.process.pid}/root") / proxy.state.relative_to("/")
    proxy.launch = lambda: None
    reply = proxy.start().admin(f"{SEARCH}/summary", proxy.token)
    assert (reply.status_code, "its disk has less than" in reply.text, carries(proxy, origin)) == (503, True, True)
    assert len(proxy.admin(SEARCH, proxy.token, verdict="allow").json()["records"]) == 1
    assert not (proxy.state / "history").exists()
