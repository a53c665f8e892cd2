"""`restore` puts a backup back, and opens nothing that was closed after it."""

import shutil
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import yaml

from tests.lab import wire
from tests.lab.issuers import Platform
from tests.lab.process import egressgate, raw

# The process dies just before its Nth change to the state folder.
DIES = """
import os, sys
left = [int(os.environ["STEPS"])]
def hook(event, arguments):
    if event in ("os.rename", "os.remove") and ".restoring" not in str(arguments[event == "os.rename"]):
        if os.path.isabs(arguments[0]) and (left.append(left.pop() - 1) or left[0] < 0):
            os._exit(9)
sys.addaudithook(hook)
"""


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def backup(tmp_path):
    return tmp_path / "backup"


@pytest.fixture
def story(prepare, allow, origin, outcome, backup, cleanup):
    """A stopped proxy, of which a backup was made before access was closed in every way."""
    platform = cleanup.enter_context(closing(Platform()))
    proxy = prepare([*allow, raw("once.test", origin, limits={"requests": "1/day"})], approval_timeout="10m")
    proxy.settings["issuers"] = proxy.folder / "issuers.yaml"
    proxy.settings["issuers"].write_text(yaml.safe_dump({"issuers": [platform.entry()]}))
    proxy.start()

    def trade():
        url, headers = f"{proxy.url}/.well-known/egressgate/token", {"Authorization": f"Bearer {platform.token()}"}
        return httpx.post(url, headers=headers, trust_env=False, verify=False, timeout=30)

    def add_admin(name):
        return proxy.call("admins", name=name, scopes=["read"]).json()["token"]

    logins = {agent: proxy.login(agent) for agent in ("kept", "revoked", "released", "halted", "lifted")}
    logins["ci-74"] = wire.basic("ci-74", trade().json()["token"])
    add_admin("kept")
    proxy.call("admins/kept", method="DELETE")
    admins = {name: add_admin(name) for name in ("kept", "removed")}
    with proxy.dial() as sock:
        sock.sendall(wire.request(f"held.test:{origin.port}", None, "CONNECT", logins["kept"]))
        (entry,) = proxy.waiting()
    proxy.waiting(0)
    proxy.call(f"approvals/{entry['id']}/approve")
    (proxy.state / "proxy.env").write_text("# As in the backup.\n")
    assert proxy.cli("backup", backup).returncode == 0

    assert [outcome(proxy, logins["kept"], host=host) for host in ("held.test", "once.test")] == ["allowed"] * 2
    for agent in ("revoked", "released", "ci-74"):
        proxy.call("tokens/revoke", agent=agent, release=agent == "released")
    for route, agent in (("halts", "halted"), ("halts", "lifted"), ("halts/lift", "lifted")):
        proxy.call(route, agent=agent)
    proxy.call("halts", host="halted.test")
    proxy.call("admins/removed", method="DELETE")
    logins["later"], admins["later"] = proxy.login("later"), add_admin("later")
    (proxy.state / "proxy.env").write_text("# Changed.\n")
    proxy.stop()

    def check_closed():
        proxy.start()
        closed = {agent: result for agent, login in logins.items() if (result := outcome(proxy, login)) != "allowed"}
        assert closed == {"halted": "halted"} | dict.fromkeys(("revoked", "released", "ci-74", "later"), "bad_token")
        assert (outcome(proxy, logins["kept"], host="halted.test"), trade().is_success) == ("halted", False)
        assert [name for name, token in admins.items() if proxy.call("whoami", token, "GET").is_success] == ["kept"]
        with ThreadPoolExecutor(1) as pool:  # The approval was for once, and has been used.
            pool.submit(outcome, proxy, logins["kept"], host="held.test")
            proxy.call(f"approvals/{proxy.waiting()[0]['id']}/deny")

    return SimpleNamespace(proxy=proxy, logins=logins, check_closed=check_closed)


def test_what_was_closed_later_stays_closed_and_nothing_is_lost(story, backup, outcome):
    proxy = story.proxy
    (proxy.state / "admin-token").write_text("a-token-that-replaced-a-leaked-one\n")
    (proxy.state / "ca.key").write_text("damaged")
    before, saved = contents(proxy.state), contents(backup)

    result = proxy.cli("restore", backup)

    assert "1 barred agent, 1 ended approval, 2 halts, 1 removed admin token, 3 revoked tokens." in result.stdout
    assert (
        "Put back: ca.key, proxy.env.\nKept, because they were replaced after the backup: admin-token" in result.stdout
    )
    (replaced,) = (proxy.state / "replaced").iterdir()
    assert (contents(proxy.state) | contents(replaced)).items() >= before.items()
    assert (contents(backup), (proxy.state / "proxy.env").read_text()) == (saved, "# As in the backup.\n")
    story.check_closed()
    assert outcome(proxy, story.logins["kept"], host="once.test") == "request_limit"
    assert proxy.call("whoami", (backup / "admin-token").read_text().strip(), "GET").status_code == 401
    assert (len(proxy.records("halt")), egressgate("audit", "verify", proxy.log).returncode) == (4, 0)


def without_its_log(proxy):
    proxy.log.unlink()


def with_a_damaged_store(proxy):
    (proxy.state / "store.sqlite").write_text("not a database, but long enough to be read as one" * 10)


def with_a_new_store(proxy):
    (proxy.state / "store.sqlite").unlink()
    proxy.start().stop()


@pytest.mark.parametrize("mishap", [without_its_log, with_a_damaged_store, with_a_new_store])
def test_either_the_store_or_the_log_is_enough(story, backup, mishap):
    mishap(story.proxy)
    result = story.proxy.cli("restore", backup)
    assert (result.returncode, "Check:" in result.stdout) == (0, mishap is not without_its_log), result.stderr
    story.check_closed()
    assert egressgate("audit", "verify", story.proxy.log).returncode == 0


def test_an_interruption_at_any_step_opens_nothing_and_the_next_run_completes_it(story, backup, tmp_path):
    proxy = story.proxy
    (tmp_path / "sitecustomize.py").write_text(DIES)
    proxy.log.write_text("".join(proxy.log.read_text().splitlines(True)[:2]))  # So that the log is replaced too.
    short_log = proxy.log.read_bytes()
    for steps in range(20):
        result = egressgate("restore", backup, "--state-dir", proxy.state, PYTHONPATH=tmp_path, STEPS=steps)
        with closing(sqlite3.connect(proxy.state / "store.sqlite")) as store:
            assert store.execute("SELECT key FROM entries WHERE kind = 'halt'").fetchall() == [("halted",)]
        if result.returncode != 9:
            break
    assert (result.returncode, steps > 2) == (0, True), result.stderr
    assert short_log in contents(proxy.state / "replaced").values()
    story.check_closed()


@pytest.mark.parametrize("started_afresh", [False, True])
def test_a_folder_that_was_lost_comes_back_whole(start, allow, outcome, backup, started_afresh):
    proxy = start(allow)
    login, token, ca = proxy.login("kept"), proxy.token, proxy.ca.read_text()
    proxy.cli("backup", backup)
    proxy.stop(signal.SIGKILL)
    shutil.rmtree(proxy.state)
    if started_afresh:
        proxy.start().call("halts", agent="other")
        proxy.stop()
    assert "Check:" in proxy.cli("restore", backup).stdout
    assert (outcome(proxy.start(), login), proxy.token, proxy.ca.read_text()) == ("allowed", token, ca)
    assert (len(proxy.records("token")), proxy.metric("egress_halts")) == (1, started_afresh)
    assert proxy.state.stat().st_mode & 0o077 == 0


def test_it_refuses_a_folder_in_use_and_what_is_no_backup_and_changes_nothing(start, backup, tmp_path):
    def refusal(folder):
        before, result = contents(proxy.state).get(Path("store.sqlite")), proxy.cli("restore", folder)
        assert (result.returncode, contents(proxy.state).get(Path("store.sqlite"))) == (2, before)
        assert not {"replaced", ".restoring"} & {path.name for path in proxy.state.iterdir()}
        return result.stderr

    proxy = start()
    proxy.cli("backup", backup)
    proxy.call("halts")
    assert "Stop it first" in refusal(backup)
    proxy.stop()
    assert ("not a backup" in refusal(tmp_path / "none"), "overlap" in refusal(proxy.state)) == (True, True)
    with closing(sqlite3.connect(proxy.state / "store.sqlite")) as other:
        other.execute("BEGIN EXCLUSIVE")
        assert "locked" in proxy.cli("restore", backup).stderr
    (backup / "store.sqlite").write_text("not a database, but long enough to be read as one" * 10)
    assert "not a database" in refusal(backup)
