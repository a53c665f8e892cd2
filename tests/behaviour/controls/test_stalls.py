"""No helper process, reader or file holds up traffic or a deny. Whatever is dropped for that is counted and logged."""

import json
import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import yaml

from egressgate.proxy.policy.load import loader, sections
from egressgate.proxy.policy.load.files import ON_DISK
from tests.lab import wire
from tests.lab.origins import server_context
from tests.lab.process import policy_text, rule
from tests.lab.waiting import eventually

pytestmark = pytest.mark.slow

HANGING = 40
"""This is more than the number of threads in any pool of the standard library."""


def denies(proxy, host):
    return proxy.connect(f"{host}:443").json["reason"] == "explicit_deny"


@contextmanager
def rewriting(path, text, pause):
    """Write the file again and again, each time with another comment."""
    done = threading.Event()

    def rewrite():
        for count in range(100_000):
            path.write_text(f"{text}\n# {count}\n")
            if done.wait(pause):
                return

    with ThreadPoolExecutor(1) as pool:
        pool.submit(rewrite)
        try:
            yield
        finally:
            done.set()


def test_hung_secrets_delay_neither_a_deny_nor_another_secret_and_leave_no_process(prepare, web, cleanup):
    origin = web(tls=server_context("*.lab.test"))
    names = [*(f"hung{n}" for n in range(HANGING)), "pipe", "fine"]
    allow = [rule(f"{name}.lab.test", origin.port, credential={"secret": name}) for name in names]
    proxy = prepare(allow)
    os.mkfifo(proxy.folder / "pipe")
    secrets = {name: {"command": ["sh", "-c", "sleep 300 & echo $! >> pids; wait"]} for name in names}
    secrets |= {"pipe": {"file": str(proxy.folder / "pipe")}, "fine": {"command": ["echo", "plain words"]}}
    proxy.settings["secrets"] = proxy.folder / "secrets.yaml"
    proxy.settings["secrets"].write_text(yaml.safe_dump({"secrets": secrets}))
    (pids := proxy.folder / "pids").touch()
    proxy.start()

    def send(name):
        sock = cleanup.enter_context(proxy.tls(f"{name}.lab.test", origin.port, inspected=True))
        sock.sendall(wire.request("/", f"{name}.lab.test"))
        return sock

    for name in names[:-1]:
        send(name)
    eventually(lambda: len(pids.read_text().split()) == HANGING)
    assert proxy.reload(policy_text(allow, ["denied.test"]))["denies"] == 1
    assert wire.read_reply(send("fine")).body == b"hello"
    assert proxy.records(reason="secret_unavailable") == []
    assert proxy.stop() == 0

    def is_running(pid):
        return subprocess.run(["ps", "-o", "stat=", pid], capture_output=True).stdout[:1] not in (b"", b"Z")

    eventually(lambda: not any(map(is_running, pids.read_text().split())))


def test_a_deny_lands_though_an_include_changes_during_every_load(prepare):
    slow = """
import time, egressgate.proxy.policy.policy
real = egressgate.proxy.policy.policy.Policy._digest
egressgate.proxy.policy.policy.Policy._digest = lambda self: time.sleep(1) or real(self)
"""
    proxy = prepare(text=policy_text(include=["small.yaml"]), prelude=slow)
    (small := proxy.folder / "small.yaml").write_text("allow: [small.test]")
    proxy.start()
    with rewriting(small, "allow: [small.test]", 0.6):
        proxy.policy.write_text(policy_text(deny=["denied.test"], include=["small.yaml"]))
        eventually(lambda: denies(proxy, "denied.test"))


def test_a_file_that_never_rests_holds_up_no_other_and_is_named(prepare):
    proxy = prepare(text=policy_text(include=["restless.yaml"]))
    (restless := proxy.folder / "restless.yaml").write_text("deny_explicit: [old.test]")
    proxy.start()
    with rewriting(restless, "deny_explicit: [old.test, new.test]", 0.01):
        proxy.policy.write_text(policy_text(deny=["denied.test"], include=["restless.yaml"]))
        eventually(lambda: denies(proxy, "denied.test"))
        assert denies(proxy, "old.test")
        eventually(lambda: "restless.yaml keeps changing" in proxy.output and proxy.metric("egress_policy_stale"))
    eventually(lambda: denies(proxy, "new.test") and not proxy.metric("egress_policy_stale"))


def test_only_the_files_that_changed_are_parsed_again(tmp_path, monkeypatch):
    (main := tmp_path / "egress.yaml").write_text(policy_text(["big.test"], include=["small.yaml"]))
    (small := tmp_path / "small.yaml").write_text("allow: [one.test]")
    again = loader.PolicyLoader(main, loader.MAX_SIZE, loader.MAX_VALUES)
    again.load(ON_DISK, str)
    small.write_text("deny_explicit: [two.test]")
    expected, parsed, real = loader.load_policy(main).digest, [], sections.parse_document
    monkeypatch.setattr(sections, "parse_document", lambda text, counter: parsed.append(text) or real(text, counter))
    assert (again.load(ON_DISK, str).digest, parsed) == (expected, [small.read_text()])


@pytest.mark.also("mitmdump")
def test_a_reader_of_the_output_that_stalls_loses_lines_and_holds_up_nothing(prepare, allow, outcome):
    proxy = prepare(
        allow,
        audit_stdout=True,
        prelude="import egressgate.proxy.common.output; egressgate.proxy.common.output._BACKLOG = 5",
    )
    command = ["sh", "-c", 'exec "$@" 1<>pipe 2>&1', "sh", *proxy.command()]
    proxy.command = lambda: command
    os.mkfifo(proxy.folder / "pipe")
    proxy.start()
    pipe = os.open(proxy.folder / "pipe", os.O_RDWR | os.O_NONBLOCK)
    for size in (4096, 1):
        with pytest.raises(BlockingIOError):  # noqa: PT012
            while True:
                os.write(pipe, b"x" * size)
    for count in range(2, 12):
        proxy.process.send_signal(signal.SIGHUP)
        eventually(lambda: len(proxy.records("policy")) == count)  # noqa: B023
        assert outcome(proxy) == "allowed"
    assert proxy.metric("egress_drops_total", kind="log_line") > 0
    assert proxy.metric("egress_drops_total", kind="audit_stdout") > 0
    assert proxy.metric("egress_audit_stdout_drops_total") > 0
    assert proxy.stop() == 0
    os.close(pipe)


class Hook:
    """A webhook that gives these answers in turn, and then 200."""

    def __init__(self, tcp, *statuses):
        self.statuses, self.taken, self.awake = list(statuses), [], threading.Event()
        self.url = f"http://127.0.0.1:{tcp(self.receive).port}/"

    def receive(self, sock):
        head = wire.read_head(sock)
        body = json.loads(wire.read_exactly(sock, int(head.partition(b"Length: ")[2].split()[0])))
        self.awake.wait(60)
        if (status := self.statuses.pop(0) if self.statuses else 200) == 200:
            self.taken.append(body["approval"]["host"])
        sock.sendall(b"HTTP/1.1 %d Status\r\n\r\n" % status)


def ask_for(proxy, hosts):
    for host in hosts:
        with proxy.dial() as sock:
            sock.sendall(wire.request(f"{host}:443", None, "CONNECT"))
            eventually(lambda: f'"{host}"' in proxy.log.read_text())  # noqa: B023


def test_a_webhook_that_pauses_and_fails_gets_every_announcement(start, tcp):
    hook, hosts = Hook(tcp, 503), [f"h{n}.test" for n in range(150)]
    proxy = start(text=policy_text(default="ask"), approval_webhook=hook.url, max_approvals=1000)
    ask_for(proxy, hosts)
    hook.awake.set()
    eventually(lambda: hook.taken == hosts)
    assert proxy.metric("egress_drops_total", kind="webhook") == 0


def test_what_a_webhook_refuses_or_has_no_room_for_is_counted_and_logged(start, tcp):
    hook, small = (
        Hook(tcp, 404),
        "import egressgate.proxy.audit.export.webhook; egressgate.proxy.audit.export.webhook._BACKLOG = 2",
    )
    proxy = start(text=policy_text(default="ask"), approval_webhook=hook.url, prelude=small)
    ask_for(proxy, [f"h{n}.test" for n in range(5)])
    hook.awake.set()
    eventually(lambda: hook.taken == ["h1.test", "h2.test"])
    assert proxy.metric("egress_drops_total", kind="webhook") == 3
    eventually(lambda: "announcements, which the webhook did not take" in proxy.output)


def test_queries_of_the_log_have_a_bound_of_their_own(start, allow, outcome):
    stuck = """
import time, egressgate.proxy.audit.index.searcher, egressgate.proxy.common.workers
egressgate.proxy.audit.index.searcher.scan = lambda *args: time.sleep(600)
egressgate.proxy.audit.index.searcher.Workers = lambda name, **size: egressgate.proxy.common.workers.Workers(name)
"""
    proxy = start(allow, prelude=stuck)
    with ThreadPoolExecutor(2) as pool:
        queries = [pool.submit(proxy.call, "records", method="GET") for _ in range(2)]
        (refused,) = eventually(lambda: [query.result() for query in queries if query.done()])
        assert (refused.status_code, proxy.metric("egress_drops_total", kind="admin_query")) == (503, 1)
        assert [proxy.call(route, method="GET").status_code for route in ("rules", "governing")] == [200, 200]
        proxy.reload(policy_text(allow, ["open.test"]))
        assert (outcome(proxy), proxy.stop()) == ("explicit_deny", 0)
