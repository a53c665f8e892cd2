"""A running proxy's lists of advisories: what holds while they load, change and break, and who may change them."""

import json
import os
import signal
import ssl
from functools import partial
from pathlib import Path

import httpx
import pytest

from egressgate.netpolicy.docker.compose_files import COMPOSE_FILE, Stack
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.docker.plan import plan_files
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.server.acceptance import Acceptance
from egressgate.proxy.server.settings import Settings
from tests.behaviour.controls.test_governing import LIMITS, flags, verdict
from tests.lab.advisories import record, zipped
from tests.lab.process import policy_text
from tests.lab.registries import Npm
from tests.lab.sharing import put
from tests.lab.waiting import eventually

EVIL, OTHER = record("evil", "1.0.0"), record("other", id="MAL-2027-2")


def naming(*lists):
    return {"host": "a.test", "packages": {"ecosystem": "npm", "index": "https://a.test/", "advisories": list(lists)}}


@pytest.fixture
def npm(registry, dns):
    npm = registry(Npm)
    dns.answers[npm.name] = ["127.0.0.1"]
    npm.evil, npm.other = npm.add("evil", "1.0.0"), npm.add("other", "1.0.0")
    return npm


def get(proxy, file):
    trust = ssl.create_default_context(cafile=proxy.ca)
    return httpx.get(file.url, proxy=proxy.url, verify=trust, trust_env=False, timeout=30)


def refused(proxy, npm):
    """Ask for both packages, and return the names of those that the registry did not serve."""
    npm.forget()
    answers = {file: get(proxy, file) for file in (npm.evil, npm.other)}
    assert npm.downloads == [file for file, answer in answers.items() if answer.is_success]
    return [file.name for file, answer in answers.items() if not answer.is_success]


def read_again(proxy, change):
    """Make a change, and return whether the list was then `loaded` or `rejected`."""
    before = len(proxy.records("advisories"))
    change()
    return eventually(lambda: proxy.records("advisories")[before:], 30)[0]["action"]


def problem(proxy):
    return proxy.admin("/api/v1/policy", proxy.token).json()["advisories_error"]


def reader_of(proxy):
    def find():
        children = " ".join(each.read_text() for each in Path(f"/proc/{proxy.process.pid}/task").glob("*/children"))
        return [int(pid) for pid in children.split() if b"advisories" in Path(f"/proc/{pid}/cmdline").read_bytes()]

    return eventually(find)[0]


@pytest.mark.also("mitmdump")
def test_the_last_whole_list_holds_until_there_is_another(prepare, npm):
    proxy = prepare([npm.rule(advisories=["all.zip"])])
    (path := proxy.folder / "all.zip").write_bytes(zipped([EVIL]))
    assert refused(proxy.start(), npm) == ["evil"]  # The first request waits for the list.
    assert "MAL-2027-1" in proxy.record(reason="package_malicious")["detail"]

    assert read_again(proxy, lambda: path.write_bytes(zipped([OTHER])[:-30])) == "rejected"
    assert "all.zip is a damaged archive, or is only partly written" in problem(proxy)
    assert (refused(proxy, npm), proxy.metric("egress_advisories_stale")) == (["evil"], 1)

    assert read_again(proxy, lambda: path.write_bytes(zipped([OTHER]))) == "loaded"
    assert (refused(proxy, npm), problem(proxy), proxy.metric("egress_advisories_stale")) == (["other"], None, 0)


def test_a_list_only_grows_while_a_sandbox_runs_under_an_accepted_policy(prepare, npm):
    proxy = prepare([npm.rule(advisories=["list.json"])])
    put(path := proxy.folder / "list.json", json.dumps(EVIL))
    assert refused(proxy.start(), npm) == ["evil"]
    acceptance = Acceptance(Settings(policy=proxy.policy, state_dir=Path(proxy.settings["state_dir"])))
    acceptance.accept(acceptance.review().files)
    lock = acceptance.require()
    for records in ([OTHER], []):
        assert read_again(proxy, partial(path.write_text, json.dumps(records))) == "loaded"
        assert refused(proxy, npm) == ["evil", "other"]
    assert read_again(proxy, lambda: os.close(lock)) == "loaded"
    assert refused(proxy, npm) == []


def test_a_list_that_has_never_loaded_lets_nothing_pass(prepare, npm):
    proxy = prepare([npm.rule(advisories=["list.json"])])
    proxy.launch()
    assert proxy.process.wait(60) != 0
    assert "list.json does not exist" in proxy.output

    put(proxy.folder / "list.json", json.dumps([EVIL])[:-1])
    assert refused(proxy.start(), npm) == ["evil", "other"]
    assert "list.json is not JSON, or is only partly written" in get(proxy, npm.other).text

    proxy.reload(policy_text([npm.rule(advisories=["folder"])]))
    assert "folder does not exist" in get(proxy, npm.other).text
    assert read_again(proxy, lambda: put(proxy.folder / "folder/a/evil.json", json.dumps(EVIL))) == "loaded"
    assert (refused(proxy, npm), problem(proxy)) == (["evil"], None)


def test_a_reader_that_hangs_or_dies_delays_no_reload_and_loses_no_list(prepare, npm):
    proxy = prepare([npm.rule(advisories=["list.json"])])
    put(proxy.folder / "list.json", json.dumps(EVIL))
    assert refused(proxy.start(), npm) == ["evil"]
    os.kill(reader := reader_of(proxy), signal.SIGSTOP)
    try:
        proxy.reload(policy_text([npm.rule(advisories=["list.json"], deny=["other"])]))
        assert refused(proxy, npm) == ["evil", "other"]
    finally:
        os.kill(reader, signal.SIGKILL)
    eventually(lambda: [each["action"] for each in proxy.records("advisories")] == ["loaded", "rejected", "loaded"], 30)
    assert read_again(proxy, lambda: proxy.process.send_signal(signal.SIGHUP)) == "loaded"
    assert refused(proxy, npm) == ["evil", "other"]


def test_a_sandbox_cannot_change_a_list(prepare, tmp_path, monkeypatch):
    project = tmp_path / "project"
    for name in ("one.json", "lists/deep/a.json", "target.json"):
        put(project / name, "[]")
    (project / "lists/link.json").symlink_to("../target.json")
    put(project / "egress.yaml", policy_text([naming("one.json", "lists")]))
    proxy = prepare(policy=project / "egress.yaml").start()
    eventually(lambda: len(proxy.records("advisories", action="loaded")) == 2, 30)
    paths = ["one.json", "lists/deep/a.json", "lists/new.json", "target.json", "other.json"]

    put(tmp_path / "elsewhere/file")
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert verdict(project, of=paths, **flags(proxy)) == "held held held held free"
    assert LIMITS in verdict(project / "lists/deep", **flags(proxy))

    proxy.stop()
    monkeypatch.chdir(project)
    assert verdict(project, of=paths[:3]) == "held held held"


def test_up_mounts_no_further_folder_for_a_list(tmp_path, monkeypatch):
    stack = Stack("egressgate", "eg-egressgate", "10.213.0.0/22", "10.213.4.0/22", "127.0.0.1:9128")
    put(policy := tmp_path / "project/egress.yaml", policy_text([naming("lists/all.zip")]))
    monkeypatch.chdir(policy.parent)
    assert COMPOSE_FILE in plan_files(Deployment.find(), stack, portable=True)
    put(policy, policy_text([naming("../home")]))
    with pytest.raises(SetupError, match="would not see the list of advisories"):
        plan_files(Deployment.find(), stack, portable=True)
