"""Which versions of a policy count as accepted, what the user is shown, and what a proxy then loads."""

import json
import os
import resource
import time
from functools import partial
from pathlib import Path

import pytest
from typer.testing import CliRunner

from egressgate import EgressError
from egressgate.cli import app
from egressgate.cli.acceptance import require_accepted, summary
from egressgate.proxy.policy.destination import Destination
from egressgate.proxy.policy.request_rules import HttpRequest
from egressgate.proxy.server.acceptance import Acceptance
from egressgate.proxy.server.policy_reader import PolicyReader
from egressgate.proxy.server.settings import Settings
from egressgate.proxy.server.watched_files import WatchedFiles
from tests.lab.process import policy_text, rule
from tests.lab.repositories import put
from tests.lab.waiting import eventually

TEAM = {"name": "ml", "agents": ["ml-*"], "file": "ml.yaml"}
FILES = {
    "egress.yaml": policy_text(["a.test", "b.test"], ["bad.test"], include=["more.yaml"], teams=[TEAM]),
    "more.yaml": "allow: [c.test]",
    "ml.yaml": "allow: [d.test]",
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    return folder


def cli(*words):
    return CliRunner().invoke(app, words, catch_exceptions=False).stdout


def is_accepted():
    return Acceptance(Settings.read({})).review().is_accepted


@pytest.fixture
def accepted(project):
    put(project, FILES)
    assert not is_accepted()
    cli("trust")


@pytest.mark.parametrize(
    ("name", "old", "new", "stays"),
    [
        ("egress.yaml", "egress:", "# A comment.\negress:", True),
        ("egress.yaml", "  - b.test\n", "", True),
        ("more.yaml", "allow: [c.test]", "deny_explicit: [a.test]", True),
        ("egress.yaml", "b.test", "e.test", False),
        ("egress.yaml", "bad.test", "other.test", False),
        ("egress.yaml", "default: deny", "mode: report", False),
        ("egress.yaml", "default: deny", "default: ask", False),
        ("egress.yaml", "name: ml", "name: ml\n    secrets: [api]", False),
        ("more.yaml", "c.test", "c.test, e.test", False),
        ("more.yaml", "c.test", "{host: c.test, credential: {secret: api}}", False),
        ("more.yaml", "c.test", "{host: c.test, resolves_to: 10.0.0.1}", False),
        ("more.yaml", "c.test", "{host: c.test, listen: 5432}", False),
        ("ml.yaml", "d.test", "d.test, e.test", False),
    ],
)
def test_only_a_change_that_opens_nothing_stays_accepted(accepted, name, old, new, stays):
    assert old in FILES[name]
    Path(name).write_text(FILES[name].replace(old, new))
    assert is_accepted() == stays


def test_a_widening_that_keeps_the_digest_is_noticed(project, caplog):
    model = {"host": "a.test", "model": {"api": "anthropic", "models": ["*"]}}
    listed = model | {"requests": ["POST /v1/messages", "POST /v1/messages/count_tokens"]}
    put(project, {"ml.yaml": policy_text(tests=[{"deny": "https://a.test/v1/models"}])})
    put(project, {"egress.yaml": json.dumps({"egress": {"allow": [listed], "teams": [TEAM]}})})
    cli("trust")
    reader, files = PolicyReader(Settings()), WatchedFiles(2**20)
    before = files.load(reader.load, at_once=True)

    put(project, {"egress.yaml": json.dumps({"egress": {"allow": [model], "teams": [TEAM]}})})
    assert (Settings().load_policy().digest, is_accepted()) == (before.digest, False)
    eventually(files.poll)
    reloaded = partial(files.load, reader.load, at_once=False)
    assert reloaded().governing(Destination("a.test", 443))[0].lists(HttpRequest("GET", "/v1/models"))
    eventually(lambda: reloaded() and "expects deny of https://a.test/v1/models" in caplog.text, 5)


def test_what_was_taken_away_does_not_come_back_unseen(accepted):
    Path("more.yaml").write_text("allow: []")
    assert is_accepted()
    Path("more.yaml").write_text(FILES["more.yaml"])
    assert not is_accepted()


def test_a_copy_of_an_accepted_policy_elsewhere_is_not_accepted(accepted, tmp_path, monkeypatch):
    monkeypatch.chdir(put(tmp_path / "clone", FILES))
    assert not is_accepted()


def test_revoking_takes_the_acceptance_back(accepted):
    cli("trust", "--revoke")
    assert not is_accepted()


def test_init_and_allow_need_no_second_look():
    cli("init")
    for words in (["a.test"], ["b.test", "--read-only"], ["--preset", "github-pr", "acme/app"]):
        cli("allow", *words)
        assert is_accepted()


def test_allow_extends_a_teams_file_and_accepts_nothing_else(project):
    put(project, FILES)
    cli("allow", "e.test")
    assert not is_accepted()
    cli("trust")
    cli("allow", "f.test", "--team", "ml")
    assert is_accepted()
    Path("more.yaml").write_text("allow: [pulled.test]")
    assert "other changes that you have not accepted" in cli("allow", "g.test")
    assert not is_accepted()


def test_the_summary_leaves_out_nothing_that_opens_the_policy(project):
    rules = [
        *(f"host{number}.test" for number in range(50)),
        {"host": "api.test", "credential": {"secret": "api"}, "requests": ["GET /x"]},
        {"host": "db.test:5432", "resolves_to": ["10.1.0.0/16", "host-gateway"], "listen": 5432},
        "192.168.0.0/24",
    ]
    team = TEAM | {"secrets": ["hub"]}
    text = policy_text(rules, [{"host": "hush.test", "quiet": True}], mode="report", teams=[team])
    put(project, FILES | {"egress.yaml": text})
    assert set(summary(Acceptance(Settings()).review())) >= {
        "reads ml.yaml",
        "allows host49.test",
        "allows d.test",
        "allows api.test (read-only)",
        "sends the secret api to api.test",
        "reaches the private address 10.1.0.0/16, as db.test on port 5432",
        "reaches the private address 192.168.0.0/24",
        "reaches this machine, as db.test on port 5432",
        "listens on port 5432, for db.test on port 5432",
        "lets EVERY unlisted name through (mode: report)",
        "lets team ml use the secret hub",
        "refuses without telling you: hush.test",
    }


def test_with_no_terminal_nothing_is_accepted_and_the_change_is_named(accepted, capsys):
    Path("more.yaml").write_text("allow: [pulled.test]")
    with pytest.raises(EgressError, match="run `egressgate trust` or add --yes"):
        require_accepted(Settings(), yes=False, watch=False)
    assert "NEW since you accepted it: rule pulled.test:443: newly reachable" in capsys.readouterr().err
    assert not is_accepted()


def test_a_file_that_changes_while_the_question_is_open_is_not_loaded(project, monkeypatch):
    def answer(*_, **__):
        Path("more.yaml").write_text("allow: [unseen.test]")
        return True

    put(project, FILES)
    monkeypatch.setattr("os.isatty", lambda _: True)
    monkeypatch.setattr("typer.confirm", answer)
    require_accepted(settings := Settings(), yes=False, watch=False)
    with pytest.raises(EgressError, match="waits for you to accept it"):
        WatchedFiles(settings.max_policy_size).load(PolicyReader(settings).load, at_once=True)


def test_a_proxy_loads_what_narrows_at_once_and_what_widens_when_it_is_accepted(start, web):
    origin = web()
    a, b, c, d = (rule(f"{name}.test", origin.port) for name in "abcd")
    proxy = start([a, b])
    acceptance = Acceptance(Settings(policy=proxy.policy, state_dir=Path(proxy.settings["state_dir"])))
    acceptance.accept(acceptance.review().files)
    lock = acceptance.require()

    def status(name):
        return proxy.get(f"{name}.test", origin.port).status

    proxy.policy.write_text(policy_text([a]))
    eventually(lambda: status("b") == 403)
    proxy.policy.write_text(policy_text([a, c]))
    eventually(lambda: "waits for you to accept it" in proxy.output)
    seen = len(origin.requests)
    assert (status("c"), len(origin.requests), status("a")) == (403, seen, 200)
    limits = resource.prlimit(proxy.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(proxy.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    time.sleep(1.5)  # With no descriptor, it cannot ask whether a sandbox still needs the policy to be accepted.
    resource.prlimit(proxy.process.pid, resource.RLIMIT_NOFILE, limits)
    assert status("c") == 403
    acceptance.accept(acceptance.review().files)
    eventually(lambda: status("c") == 200)

    proxy.policy.write_text(policy_text([a, c, d]))
    eventually(lambda: proxy.output.count("waits for you to accept it") == 2)
    os.close(lock)  # With no sandbox that asks for more, a proxy needs no record.
    eventually(lambda: status("d") == 200)
