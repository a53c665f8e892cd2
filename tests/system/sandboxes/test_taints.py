"""A taint follows a sandbox's home and the folders that receive its changes."""

import json
import os
import secrets
import signal
import subprocess

import pytest

from egressgate import EgressError
from tests.lab.process import policy_text, rule
from tests.lab.waiting import eventually

FETCH = 'curl -s -o /dev/null -w "%{{http_code}}" http://{}:{}/'


class Project:
    """`open.test` stands for any rule that tolerates nothing. Each run starts its own proxy."""

    def __init__(self, user, origin):
        self.user, self.origin = user, origin
        self.read, self.fetch = (FETCH.format(host, origin.port) for host in ("wiki.test", "open.test"))
        allow = [rule("wiki.test", origin.port, taint="private"), rule("open.test", origin.port)]
        (user.folder / "egress.yaml").write_text(policy_text(allow))
        (user.folder / "hosts").write_text("127.0.0.1 wiki.test open.test\n")
        user.environment |= {"EGRESSGATE_BACKEND": "process", "EGRESSGATE_HOSTS_FILE": str(user.folder / "hosts")}
        user.run("mkdir", "-p", "work/inner", "other")

    def run(self, script, *flags):
        return self.user.ok("run", *flags, "--", "sh", "-c", script)

    def is_tainted(self, *flags):
        seen = len(self.origin.requests)
        status = self.run(self.fetch, *flags)
        assert (status, len(self.origin.requests) - seen) in (("403", 0), ("200", 1))
        return status == "403"

    def start(self, cleanup, name, *flags):
        self.user.ok("sandbox", "start", "--name", name, "--agent", name, *flags)
        cleanup.callback(self.user.egressgate, "sandbox", "stop", name)
        return lambda script: self.user.ok("sandbox", "exec", name, "--", "sh", "-c", script)


@pytest.fixture
def project(user, web):
    return Project(user, web())


def test_a_folder_that_received_changes_taints_until_a_person_clears_it(project):
    project.run(f"{project.read} > page", "--agent=reader", "--workspace=work:rw")
    assert project.is_tainted("--workspace=work/inner")
    assert project.is_tainted("--workspace=work", "--state-dir=another")
    assert not project.is_tainted("--workspace=other")
    project.run("cp page /output/", "--workspace=work", "--output=other", "--network=none")
    assert project.is_tainted("--workspace=other")
    listed = json.loads(project.user.ok("taint", "list", "--json"))
    assert [each["folder"].split("/")[-2] for each in listed["folders"]] == ["work", "other"]
    project.user.ok("taint", "clear", "--agent=reader")
    project.user.ok("taint", "clear", "--folder=other")
    assert not project.is_tainted("--workspace=work", "--mount=other:/data", "--agent=reader")
    assert (project.user.state / "audit.jsonl").read_text().count("folder_cleared") == 2


def test_a_home_taints_until_it_is_removed(project):
    project.run("true", "--home=dev", "--taint=private")
    assert project.is_tainted("--home=dev")
    project.user.ok("homes", "remove", "dev")
    assert not project.is_tainted("--home=dev")


def test_changes_that_wait_taint_only_once_they_are_applied(project, cleanup):
    project.user.run("git", "init", "work")
    project.run(f"{project.read} > .git/hidden", "--workspace=work:rw")
    project.run(f"{project.read} > page", "--workspace=work:review")
    assert project.run(f"cat .git/hidden page; {project.fetch}", "--workspace=work:rw") == "200"
    running = project.start(cleanup, "running", "--workspace=work")
    project.user.ok("changes", "apply", "--folder=work")
    assert (running(project.fetch), project.is_tainted("--workspace=work")) == ("403", True)


def test_a_taint_passes_at_once_among_running_sandboxes(project, cleanup):
    reader = project.start(cleanup, "reader", "--workspace=work:rw")
    neighbour = project.start(cleanup, "neighbour", "--workspace=work", "--mount=other:/out:direct")
    third, stranger = project.start(cleanup, "third", "--workspace=other"), project.start(cleanup, "stranger")
    refused = project.user.egressgate("run", "--workspace=work", "--state-dir=another", "--", "echo", "ran")
    assert (refused.stdout, "another proxy" in refused.stderr) == ("", True)
    assert (third(project.fetch), reader(project.read)) == ("200", "200")
    assert [each(project.fetch) for each in (neighbour, third, stranger)] == ["403", "403", "200"]
    assert project.is_tainted("--workspace=work")


def test_a_sandbox_with_no_network_is_told_of_a_taint_that_came_while_it_ran(project, cleanup):
    project.start(cleanup, "offline", "--workspace=work:rw", "--network=none")
    project.run(f"{project.read} > page", "--workspace=work:rw")
    assert "has the taint `private`" in project.user.egressgate("sandbox", "stop", "offline").stderr


def test_a_killed_run_still_leaves_its_taint(project):
    user, script = project.user, f"{project.read} > page; echo; sleep 60"
    command = user.command("run", "--home=dev", "--", "sh", "-c", script)
    with subprocess.Popen(command, cwd=user.folder, env=user.environment, stdout=subprocess.PIPE) as run:
        run.stdout.readline()
        os.kill(run.pid, signal.SIGKILL)
    eventually(lambda: not (user.state / "proxy.json").exists())
    assert project.is_tainted("--home=dev", "--state-dir=another")


def test_a_sandbox_is_kept_to_its_own_hosts_and_its_declared_taint(place):
    fetch = ["python3", "-c", f"import urllib.request as r; r.urlopen('{place.origin}/')"]
    agent = f"job-{secrets.token_hex(4)}"
    assert place.sandbox(only_hosts=["origin"]).run(fetch).exit_code == 0
    for more, reason in (({"only_hosts": "other.test"}, "out_of_scope"), ({"taints": "private"}, "tainted")):
        assert [each.reason for each in place.sandbox(agent=agent, **more).run(fetch).refused] == [reason]
    place.ok("taint", "clear", "--agent", agent)
    with pytest.raises(EgressError, match="only_hosts is empty"):
        place.sandbox(only_hosts=[]).run(fetch)
