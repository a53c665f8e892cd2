"""`run` and `sandbox start` at a terminal, with a policy that came from elsewhere and a proxy of their own."""

import shutil
from types import SimpleNamespace

import pytest

from tests.lab.needs import need_programs
from tests.lab.process import clean_environment, policy_text, rule
from tests.lab.waiting import eventually
from tests.system.sandboxes.conftest import Place, users_folder
from tests.system.sandboxes.test_terminal import SHELL, Terminal

pytestmark = pytest.mark.xdist_group("process")
FETCH = "curl -s --noproxy '' -o /dev/null -w 'status %{{http_code}}' http://127.0.0.1:{}/"


def allowing(*origins):
    return policy_text([rule("127.0.0.1", origin.port, resolves_to=[]) for origin in origins])


@pytest.fixture
def clone(cleanup, monkeypatch):
    """A user in a subfolder of a project that they have never used."""
    need_programs("bwrap", "setpriv", "curl")
    folder, home = users_folder(), users_folder()
    for each in (folder, home):
        cleanup.callback(shutil.rmtree, each)
    ground = SimpleNamespace(policy=folder / "egress.yaml", state=None, environment={})
    place = Place(ground, users_folder(folder))
    place.environment = clean_environment(HOME=home, XDG_STATE_HOME=home, EGRESSGATE_BACKEND="process")
    place.policy.touch()
    shutil.chown(place.policy, folder.stat().st_uid)
    monkeypatch.chdir(place.folder)
    return place


@pytest.fixture
def terminal(clone, cleanup):
    def open_(*words):
        cleanup.callback((opened := Terminal(clone, *words)).close)
        return opened

    return open_


def test_run_asks_once_and_holds_a_widening_back_until_it_is_accepted(clone, terminal, web):
    first, pulled, asked_for = web(), web(), web()
    clone.policy.write_text(allowing(first))
    declined = terminal("run", "--", "sh", "-c", FETCH.format(first.port))
    declined.expect(rf"(?s)reaches the private address 127.0.0.1 on port {first.port}.*Accept this policy\?")
    declined.type("\r", "nothing was started")
    assert (declined.ended(), first.requests) == (125, [])

    shell = terminal("run", "-t", *SHELL)
    shell.expect("Accept this policy")
    shell.type("y\r", "ready> ")

    def await_passing(origin):
        loop = f"for i in $(seq 200); do {FETCH.format(origin.port)} | grep 200 && break; sleep 0.1; done"
        shell.type(f"{loop}\r", "status 200", "ready> ")

    clone.ok("allow", f"127.0.0.1:{asked_for.port}")
    await_passing(asked_for)
    clone.policy.write_text(allowing(first, pulled))
    shell.expect("widens access, so none of it is in force")
    eventually(lambda: "NOT RELOADED" in (clone.policy.parent / ".egressgate/own-proxy/log").read_text())
    shell.type(f"{FETCH.format(pulled.port)}\r", "status 403", "ready> ")
    assert pulled.requests == []
    assert f"NEW since you accepted it: rule 127.0.0.1:{pulled.port}" in clone.ok("trust")
    await_passing(pulled)
    shell.process.terminate()
    shell.process.wait(60)

    again = terminal("run", "--", "echo", "started")
    again.expect("started|Accept")
    assert again.ended() == 0


def test_a_lasting_sandbox_keeps_to_what_was_accepted_and_no_terminal_means_no_question(clone, terminal, web, cleanup):
    first, pulled = web(), web()
    clone.policy.write_text(allowing(first))
    assert clone.ok("run", "--", "sh", "-c", FETCH.format(first.port)) == "status 200"
    starting = terminal("sandbox", "start", "--name", "accepting")
    starting.expect("Accept this policy")
    starting.type("y\r", "accepting")
    cleanup.callback(clone.ok, "sandbox", "stop", "accepting")
    assert starting.ended() == 0
    clone.policy.write_text(allowing(first, pulled))
    eventually(lambda: "NOT RELOADED" in (clone.policy.parent / ".egressgate/own-proxy/log").read_text())
    assert clone.ok("sandbox", "exec", "accepting", "--", "sh", "-c", FETCH.format(pulled.port)) == "status 403"
    assert pulled.requests == []
