"""What becomes of the records when the log's disk is full or hangs, or the machine may lose power."""

import resource
import signal

from egressgate.proxy.audit.files import rotated_files
from tests.lab import wire
from tests.lab.origins import echo
from tests.lab.process import egressgate, raw
from tests.lab.waiting import eventually

UNLIMITED = resource.RLIM_INFINITY
DISK = """
import errno, os, pathlib, sys, threading, time

def behave(name):
    real = getattr(os, name)
    def call(descriptor, *arguments):
        path = os.readlink(f"/proc/self/fd/{descriptor}")
        if "/logs" not in path:
            return real(descriptor, *arguments)
        while pathlib.Path(f"{name}-hangs").exists():
            time.sleep(0.01)
        if pathlib.Path(f"{name}-fails").exists():
            raise OSError(errno.EIO, "Input/output error")
        size, result = os.fstat(descriptor).st_size, real(descriptor, *arguments)
        with open(f"{name}-calls", "a") as calls:
            print(os.path.basename(path), size, threading.current_thread() is threading.main_thread(), file=calls)
        return result
    setattr(os, name, call)

if "-m" not in sys.orig_argv:
    from egressgate.proxy.audit import disk, journal
    behave("write"), behave("fsync")
"""


def limit_files(proxy, size):
    resource.prlimit(proxy.process.pid, resource.RLIMIT_FSIZE, (size, UNLIMITED))


def fill_disk(proxy):
    for _ in range(10):  # So that the log outgrows the process's other files, which the limit binds too.
        proxy.connect("earlier.test:1")
    limit_files(proxy, proxy.log.stat().st_size + 100)


def on_watched_disk(prepare, *rules, more="", **settings):
    proxy = prepare(rules, prelude=DISK + more, audit_log="logs/audit.jsonl", **settings)
    proxy.log = proxy.folder / "logs/audit.jsonl"
    return proxy.start()


def is_ready(proxy):
    return proxy.admin("/readyz").status_code == 200


def test_what_happens_while_the_disk_is_full_is_written_on_recovery(prepare, tcp):
    origin = tcp(echo)
    proxy = on_watched_disk(prepare, raw("a.test", origin))
    tunnels = [proxy.tunnel("a.test", origin.port) for _ in range(100)]
    (fault := proxy.folder / "write-fails").touch()
    assert proxy.call("tokens", agent="late", principal="someone@corp.example").status_code == 503
    for sock in tunnels:
        with sock:
            assert wire.echoes(sock)
    eventually(lambda: proxy.metric("egress_closes_total") == 100)
    assert proxy.connect(f"a.test:{origin.port}").outcome == (403, "audit_failed")
    assert proxy.connect("denied.test:443").status == 403
    proxy.call("halts", agent="rogue")
    assert (proxy.records("close"), is_ready(proxy)) == ([], False)

    fault.unlink()
    eventually(lambda: is_ready(proxy))
    proxy.connect("later.test:443")
    gap, closes = proxy.record(reason="audit_failed"), proxy.records("close", bytes_up=1)
    assert (len({close["id"] for close in closes}), gap["lost"], proxy.records("token")) == (100, {"decision": 1}, [])
    in_order = [gap, *closes, proxy.record(host="denied.test"), proxy.record("halt"), proxy.record(host="later.test")]
    assert in_order == sorted(in_order, key=lambda record: (record["time"], record["seq"]))
    assert closes[0]["time"] < in_order[-2]["time"]  # Each has the time at which it happened.
    assert (len(proxy.records(verdict="allow")), origin.connections) == (100, 100)
    assert egressgate("audit", "verify", proxy.log).returncode == 0


def test_the_records_that_wait_are_bounded_and_refusals_leave_room_for_others(start, tcp):
    origin = tcp(echo)
    few = "from egressgate.proxy.audit import journal; journal._MOST_HELD, journal._MOST_REFUSALS_HELD = 8, 5"
    proxy = start([raw("a.test", origin)], prelude=few)
    tunnels = [proxy.tunnel("a.test", origin.port) for _ in range(4)]
    fill_disk(proxy)
    for _ in range(20):
        proxy.connect("denied.test:443")
    for sock in tunnels:
        sock.close()
    eventually(lambda: proxy.metric("egress_closes_total") == 4)
    limit_files(proxy, UNLIMITED)
    proxy.stop(signal.SIGTERM)
    assert (len(proxy.records(host="denied.test")), len(proxy.records("close"))) == (5, 3)
    assert proxy.record(reason="audit_failed")["lost"] == {"decision": 15, "close": 1}


def test_every_file_and_the_folder_are_synced_off_the_loop(prepare, tcp):
    origin = tcp(echo)
    proxy = on_watched_disk(prepare, raw("a.test", origin), audit_max_size="2KiB", audit_keep=1000)
    calls = proxy.folder / "fsync-calls"

    def all_are_synced():
        files = {f"{path.name} {path.stat().st_size} False" for path in proxy.log.parent.glob("audit.jsonl*")}
        return files <= set(calls.read_text().splitlines())

    eventually(lambda: calls.exists() and all_are_synced())
    (hang := proxy.folder / "fsync-hangs").touch()
    for _ in range(10):
        with proxy.tunnel("a.test", origin.port) as sock:
            assert wire.echoes(sock)
    earlier = calls.read_text().count("logs ")
    hang.unlink()
    eventually(lambda: all_are_synced() and calls.read_text().count("logs ") > earlier)
    with proxy.tunnel("a.test", origin.port):
        proxy.stop()
    assert all_are_synced()
    assert (len(rotated_files(proxy.log)) > 2, "True" in calls.read_text()) == (True, False)


def test_a_disk_that_cannot_sync_is_a_log_that_cannot_be_written(prepare, tcp):
    origin = tcp(echo)
    proxy = on_watched_disk(prepare, raw("a.test", origin))
    (fault := proxy.folder / "fsync-fails").touch()
    eventually(lambda: proxy.connect(f"a.test:{origin.port}").status == 403)
    fault.unlink()
    eventually(lambda: proxy.connect(f"a.test:{origin.port}").status == 200)


def test_a_disk_that_hangs_stops_new_traffic_and_nothing_else(prepare, tcp):
    origin = tcp(echo)
    proxy = on_watched_disk(prepare, raw("a.test", origin), more="    disk.HUNG_AFTER = 2")
    with proxy.tunnel("a.test", origin.port, proxy.login("rogue")) as sock:
        (hang := proxy.folder / "write-hangs").touch()
        assert proxy.connect(f"a.test:{origin.port}").outcome == (403, "audit_failed")
        assert (wire.echoes(sock), is_ready(proxy), origin.connections) == (True, False, 1)
        assert proxy.call("halts", agent="rogue").is_success
        assert wire.read_to_end(sock) == b""
    hang.unlink()
    eventually(lambda: is_ready(proxy))
    assert proxy.record("close")["reason"] == "halted"
    assert len(proxy.records(verdict="allow")) == 1  # The write that came too late was taken back.
    assert egressgate("audit", "verify", proxy.log).returncode == 0
