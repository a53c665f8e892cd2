"""One proxy for each state folder, and what was acknowledged stays in it."""

import os
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.lab.needs import need_programs, need_root
from tests.lab.process import egressgate
from tests.lab.waiting import eventually


def close_things(proxy):
    """Revoke one agent and halt another. Return their logins, and that of a third."""
    logins = [proxy.login(agent) for agent in ("revoked", "halted", "kept")]
    assert proxy.call("tokens/revoke", agent="revoked").status_code == 200
    assert proxy.call("halts", agent="halted").status_code == 200
    return logins


AS_CLOSED = ["bad_token", "halted", "allowed"]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_the_stores_one_file_holds_all_that_was_acknowledged(start, allow, outcome, tmp_path, how):
    proxy = start(allow)
    logins = close_things(proxy)
    proxy.stop(how)
    proxy.state.rename(old := tmp_path / "old")
    proxy.state.mkdir()
    for name in ("store.sqlite", "ca.key", "admin-token", "audit.jsonl"):
        shutil.copy(old / name, proxy.state)
    proxy.start()
    assert [outcome(proxy, login) for login in logins] == AS_CLOSED


def test_a_backup_of_a_busy_proxy_restores(start, allow, outcome, tmp_path):
    proxy, backup, done = start(allow, audit_max_size="16KiB", audit_keep=1000), tmp_path / "backup", threading.Event()
    logins, token, ca = close_things(proxy), proxy.token, proxy.ca.read_text()

    def work():
        for _ in range(2000):
            if not done.is_set():
                assert outcome(proxy, proxy.login("busy")) == "allowed"

    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(work)
        eventually(lambda: list(proxy.state.glob("audit.jsonl.*")))
        result = proxy.cli("backup", backup)
        done.set()
        working.result()
    assert (result.returncode, backup.stat().st_mode & 0o077) == (0, 0), result.stderr
    proxy.stop(signal.SIGKILL)
    shutil.rmtree(proxy.state)
    backup.rename(proxy.state)
    proxy.start()
    assert [outcome(proxy, login) for login in logins] == AS_CLOSED
    assert (proxy.token, proxy.ca.read_text(), len(proxy.records("halt"))) == (token, ca, 1)
    assert egressgate("audit", "verify", proxy.log).returncode == 0


def test_backup_overwrites_nothing_and_names_what_it_lacks(start, redis, tmp_path):
    proxy = start(store=redis.url, audit_log=tmp_path / "elsewhere.jsonl")
    said = proxy.cli("backup", tmp_path / "backup").stdout
    assert ("in Redis" in said, "elsewhere.jsonl" in said) == (True, True)
    for target, fix in (("backup", "already there"), (proxy.state / "x", "outside"), ("no/such", "Nothing was saved")):
        result = proxy.cli("backup", tmp_path / target)
        assert (result.returncode, fix in result.stderr) == (2, True), result.stderr
    assert "--state-dir" in egressgate("backup", "other", cwd=tmp_path).stderr
    (proxy.state / "store.sqlite").write_text("not a database, but long enough to be read as one" * 10)
    assert "Cannot copy the store" in proxy.cli("backup", tmp_path / "damaged").stderr
    assert not list(tmp_path.glob("*damaged*"))


@pytest.mark.also("mitmdump", "redis")
def test_a_second_proxy_is_refused_before_it_touches_a_file(start, prepare, allow, outcome, tmp_path):
    def files():
        paths = (first.state, *first.state.rglob("*"))
        return {path: (path.stat().st_ino, path.stat().st_ctime_ns) for path in paths}

    first = start(allow)
    (link := tmp_path / "link").symlink_to(first.state)
    before, second = files(), prepare(allow, state_dir=link, audit_log=tmp_path / "own.jsonl").launch()
    assert (second.process.wait(60), "Another proxy is using" in second.output, files()) == (2, True, before)
    assert (first.cli("halt").returncode, outcome(first)) == (0, "halted")


def swap_the_folder(state, copy):
    state.rename(state.with_name("old"))
    copy.rename(state)


def delete_and_copy_back(state, copy):
    shutil.rmtree(state)
    subprocess.run(["cp", "-a", copy, state], check=True)


def overwrite_the_file(state, copy):
    shutil.copy2(copy / "store.sqlite", state)


def delete_the_file(state, copy):
    (state / "store.sqlite").unlink()


@pytest.mark.parametrize("replace", [swap_the_folder, delete_and_copy_back, overwrite_the_file, delete_the_file])
def test_nothing_is_lost_when_the_folder_is_replaced_by_an_older_copy(
    start, prepare, allow, outcome, tmp_path, replace
):
    proxy = start(allow)
    early = proxy.login("early")
    shutil.copytree(proxy.state, copy := tmp_path / "copy")
    proxy.call("tokens/revoke", agent="early")
    replace(proxy.state, copy)
    logins = close_things(proxy)
    assert prepare(state_dir=proxy.state, audit_log=tmp_path / "own.jsonl").launch().process.wait(60) == 2
    eventually(lambda: "written again from memory" in proxy.output)
    proxy.stop(signal.SIGKILL)
    proxy.start()
    assert [outcome(proxy, login) for login in (early, *logins)] == ["bad_token", *AS_CLOSED]


def test_nothing_is_acknowledged_while_the_folder_is_gone(start, allow, outcome, tmp_path):
    proxy = start(allow)
    token = proxy.token
    proxy.state.rename(away := tmp_path / "away")
    assert "would not yet survive a restart" in proxy.call("halts", token).json()["error"]
    assert (outcome(proxy), proxy.call("halts/lift", token).status_code) == ("halted", 503)
    away.rename(proxy.state)
    eventually(lambda: proxy.metric("egress_store_ok"))
    proxy.stop(signal.SIGKILL)
    assert outcome(proxy.start()) == "halted"


def test_a_proxy_whose_replaced_folder_another_has_taken_stops(start, prepare, tmp_path):
    first, second = start(), start()
    first.process.send_signal(signal.SIGSTOP)
    swap_the_folder(first.state, second.state)
    first.process.send_signal(signal.SIGCONT)
    first.process.wait(60)
    assert "another proxy has taken it" in first.output


@pytest.mark.parametrize("replace", [swap_the_folder, delete_and_copy_back])
def test_a_mounted_folder_that_is_replaced_on_the_host_acknowledges_nothing(prepare, allow, outcome, tmp_path, replace):
    """In a container the mount follows the old folder, while a restart would get the new one."""
    need_root()
    need_programs("unshare", "mount")
    proxy = prepare(allow, prelude="# A process of its own, and not a fork.", state_dir=tmp_path / "volume/state")
    proxy.state.mkdir()
    (tmp_path / "volume").mkdir()
    script = 'mount -t tmpfs none "$0"; mkdir "$0/state"; mount --bind "$1" "$0/state"; shift; exec "$@"'
    command = ["unshare", "--mount", "sh", "-ec", script, tmp_path / "volume", proxy.state, *proxy.command()]
    proxy.command = lambda: list(map(os.fspath, command))
    close_things(proxy.start())
    shutil.copytree(proxy.state, copy := tmp_path / "copy")
    replace(proxy.state, copy)
    result = proxy.cli("halt")
    assert (result.returncode, "moved or replaced on the host" in result.stderr, outcome(proxy)) == (2, True, "halted")
