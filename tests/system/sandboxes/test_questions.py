"""A person allows what a sandbox needs: when its run ends, or from a second terminal while it waits."""

import re
import shlex
import shutil
import subprocess
import time

import pytest

from tests.lab.namespaces import Namespace
from tests.lab.origins import CA, Web, server_context
from tests.lab.process import policy_text
from tests.system.sandboxes.test_terminal import Terminal

RUN = ("run", "--backend", "process")
QUESTION = r"\[r\]ead-only, \[a\]lways, \[N\]o: "


@pytest.fixture(autouse=True)
def _own_policy(user):
    shutil.chown(user.folder / "egress.yaml", user.folder.stat().st_uid)


@pytest.fixture
def terminal(user, cleanup, monkeypatch):
    monkeypatch.chdir(user.folder)
    user.ok("trust", "--yes")

    def open_(*words):
        cleanup.callback((opened := Terminal(user, *words)).close)
        return opened

    return open_


def verdict(user, url, method="GET"):
    return user.egressgate("explain", url, "--method", method).returncode == 0


def test_a_script_gets_a_summary_and_a_command_that_works(user, web):
    origin = web()
    fetch = ("--", "curl", "-s", "--noproxy", "", f"http://127.0.0.1:{origin.port}/")
    *_, refused, advice = user.egressgate(*RUN, *fetch).stderr.splitlines()
    assert (refused, origin.connections) == (f"egressgate: refused 127.0.0.1:{origin.port} (default_deny)", 0)
    assert advice == f"  To allow it: egressgate allow 127.0.0.1:{origin.port}"
    user.ok(*shlex.split(advice)[4:])
    again = user.egressgate(*RUN, *fetch)
    assert (again.stdout, again.stderr.splitlines()[-1]) == ("hello", "egressgate: reached 127.0.0.1.")


def test_the_command_for_a_bare_rule_of_localhost_works(user, web):
    origin = web()
    (user.folder / "egress.yaml").write_text(policy_text([f"localhost:{origin.port}"]))
    fetch = ("--", "curl", "-s", f"http://localhost:{origin.port}/")
    refused, *_, advice = user.egressgate(*RUN, *fetch).stderr.partition("egressgate: refused ")[2].splitlines()
    assert (refused.startswith(f"localhost:{origin.port} (private_address)"), origin.connections) == (True, 0)
    user.ok(*shlex.split(advice)[4:])
    assert user.egressgate(*RUN, *fetch).stdout == "hello"


def test_exec_names_the_hosts_of_its_command_and_stop_those_of_all(user, web, cleanup):
    targets = {host: f"{host}:{web(host=host).port}" for host in ("127.0.0.1", "127.0.0.2")}
    (user.folder / "egress.yaml").write_text(policy_text(list(targets.values())))
    user.ok("sandbox", "start", "--backend", "process", "--name", "dev")
    cleanup.callback(user.egressgate, "sandbox", "stop", "dev")
    for host, target in targets.items():
        fetched = user.egressgate("sandbox", "exec", "dev", "--", "curl", "-s", "--noproxy", "", f"http://{target}/")
        assert (fetched.stdout, fetched.stderr) == ("hello", f"egressgate: reached {host}.\n")
    assert user.egressgate("sandbox", "exec", "dev", "--", "true").stderr == ""
    assert re.search(r"reached 127.0.0.1\D+127.0.0.2", user.egressgate("sandbox", "stop", "dev").stderr)


def test_a_quiet_refusal_fails_nothing_and_another_policy_is_named(user):
    (user.folder / "my rules.yaml").write_text(policy_text([], [{"host": "stats.test", "quiet": True}]))
    words = (*RUN, "--policy", "my rules.yaml", "--fail-on-refusal", "--", "sh", "-c")
    quiet = user.egressgate(*words, "curl -s https://stats.test; true")
    assert (quiet.returncode, "refused" in quiet.stderr, "reached" in quiet.stderr) == (0, False, False)
    loud = user.egressgate(*words, "curl -s https://cdn.test; true")
    assert loud.stderr.endswith(f"egressgate allow cdn.test:443 --policy '{user.folder}/my rules.yaml'\n")
    assert loud.returncode == 1


def test_a_run_offers_the_first_hosts_of_a_flood(user, terminal):
    run = terminal(*RUN, "-t", "--", "sh", "-c", "curl -s 'https://host[1-30].test'; exit 7")
    run.expect(r"host20\.test:443 \(default_deny\)\r\n.*\r\negressgate: and 10 more refusals")
    for number, answer in enumerate(["r", "always", "", "n", "n"], 1):
        run.expect(rf"Allow host{number}\.test:443 from now on\? {QUESTION}")
        run.type(f"{answer}\r")
    assert run.process.wait(10) == 7  # There is no sixth question.
    asked = [("host1", "GET"), ("host1", "POST"), ("host2", "POST"), ("host3", "GET")]
    assert [verdict(user, f"https://{host}.test/x", method) for host, method in asked] == [True, False, True, False]


def test_what_is_typed_before_the_offer_is_no_answer(user, terminal):
    before = (user.folder / "egress.yaml").read_text()
    run = terminal(*RUN, "-t", "--", "sh", "-c", "curl -s https://cdn.test; printf '\\033[8m\\033(0'; exit 7")
    run.expect(r"\x1b\[8m.*\x1b\(B\x1b\[0m.*refused cdn\.test")  # It cannot hide or garble the question either.
    for _ in range(30):  # As late replies of the terminal would come.
        run.type("a\r")
        time.sleep(0.02)
    run.expect(QUESTION)
    run.type("\x03")
    assert (run.ended(), (user.folder / "egress.yaml").read_text()) == (7, before)


def test_a_host_that_was_allowed_meanwhile_is_not_offered(user, terminal):
    run = terminal(*RUN, "-t", "--", "sh", "-c", "curl -s https://cdn.test; echo done; read line")
    run.expect("done")
    user.ok("allow", "cdn.test")
    run.type("\r", r"refused cdn\.test")
    assert run.process.wait(10) == 0


def test_nothing_is_offered_while_the_sandbox_lives(user, terminal, cleanup):
    name = user.ok("sandbox", "start", "--backend", "process").strip()
    cleanup.callback(user.ok, "sandbox", "stop", name)
    run = terminal("sandbox", "exec", "-t", name, "--", "curl", "-s", "https://cdn.test")
    run.expect("To allow it: egressgate allow cdn.test:443")
    assert run.process.wait(10) == 56


@pytest.fixture
def origin(user, cleanup):
    """An origin for several names, at an address that needs no `resolves_to`, in a namespace with no way out."""
    names, namespace = [f"{name}.test" for name in ("once", "hour", "reads", "always", "never")], Namespace()
    cleanup.callback(namespace.close)
    namespace.sh("ip address add 198.18.0.1/32 dev lo")
    (user.folder / "hosts").write_text(f"198.18.0.1 {' '.join(names)}\n")
    CA.cert_pem.write_to_path(user.folder / "origins.pem")
    (user.folder / "egress.yaml").write_text(policy_text(default="ask"))
    user.environment |= {
        "EGRESSGATE_HOSTS_FILE": str(user.folder / "hosts"),
        "EGRESSGATE_ORIGIN_CA": str(user.folder / "origins.pem"),
        "EGRESSGATE_FAKE_IP_RANGE": "198.18.0.0/15",
    }
    with namespace.entered():
        cleanup.callback((web := Web(host="198.18.0.1", port=443, tls=server_context(*names))).close)
        yield web


def test_watch_answers_for_a_run_that_starts_its_own_proxy(origin, terminal):
    watch = terminal("approvals", "watch")
    watch.expect("No proxy answers")
    shell = terminal(*RUN, "-t", "-e", "PS1=ready> ", "--", "bash", "--norc", "--noprofile")
    shell.expect("ready> ")

    def fetch(words, answer, status):
        shell.type(f"curl -s -o /dev/null -w 'got %{{http_connect}} %{{http_code}}' https://{words}\r")
        if answer:
            watch.expect(rf"asks for .*{words}:443(?s:.*)\[n\]o: ")
            watch.type(f"{answer}\r")
        shell.expect(f"got {status}(?s:.*)ready> ")

    shell.type("curl -s https://once.test\r", "\a")
    watch.expect(r"\[o\]nce, \[h\]our, \[r\]ead-only, \[a\]lways, \[n\]o: ")
    assert origin.connections == 0
    watch.type("o\r", "once.test:443 once")
    shell.expect("hello.*ready> ")
    fetch("once.test", "n", "403 000")
    for name, answer in [("hour", "h"), ("reads", "r"), ("always", "a")]:
        fetch(f"{name}.test", answer, "200 200")
        fetch(f"{name}.test", None, "200 200")
    fetch("reads.test -d x", None, "200 403")
    assert [each.method for each in origin.requests] == ["GET"] * 7
    shell.type("exit 0\r", r"refused reads\.test:443 \(request_not_allowed\): POST /\r", "reached once.test, hour.test")
    assert shell.ended() == 0
    watch.expect("No proxy answers")
    watch.type("\x03")
    assert watch.ended() == 0


def test_watch_asks_nothing_without_a_terminal_of_its_own(user, terminal):
    piped = user.egressgate("approvals", "watch", input="a\n")
    assert (piped.returncode, "asks at a terminal" in piped.stderr) == (2, True)

    watch = terminal("approvals", "watch")
    watch.expect("No proxy answers")
    job = user.command(*RUN, "--network", "none", "--", "cat")
    with subprocess.Popen(job, env=user.environment, stdin=subprocess.PIPE, stdout=watch.slave):
        watch.expect("A sandbox is using this terminal")
    assert watch.ended() == 2


def test_a_run_without_a_terminal_of_its_own_says_what_waits(user, terminal):
    (user.folder / "egress.yaml").write_text(policy_text(default="ask"))
    run = terminal(*RUN, "--yes", "--", "curl", "-s", "--max-time", "2", "https://cdn.test")
    run.expect(r"\aegressgate: waiting for approval: cdn\.test:443\. Run `egressgate approvals watch`")
    run.expect("To allow it: egressgate allow cdn.test:443")
    assert run.ended() == 28
