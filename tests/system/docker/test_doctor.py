"""The checks that `doctor` prints, and by which `up` refuses before it builds anything."""

import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler
from socketserver import UnixStreamServer

import pytest

from egressgate.netpolicy.docker.compose import Compose
from egressgate.netpolicy.findings import CheckFailed
from egressgate.netpolicy.firewall.firewall import LOAD_MODULE
from tests.lab.engine import USER
from tests.lab.process import policy_text

CHECKS = ["engine", "compose", "kernel", "firewall", "policy", "state", "network", "mounts", "settings", "files"]
PLACE = ("--network", "examined", "--admin", "127.0.0.1:9205")


@pytest.fixture
def project(project):
    (project.folder / "egress.yaml").write_text(policy_text())
    return project


def problems(project, **options):
    """Return each check that warns or fails, as one line."""
    result = project.egressgate("doctor", "--json", *PLACE, **options)
    report = json.loads(result.stdout)
    # This user has a capability, with which bubblewrap does not start. The process back end has tests of its own.
    found = [each for each in report["checks"] if each["status"] in ("warn", "fail") and each["check"] != "process"]
    assert result.returncode == (not report["ok"]) == any(check["status"] == "fail" for check in found)
    return "\n".join("{status} {check}: {detail} [{fix}]".format(**check) for check in found)


def refusal(project, **options):
    result = project.egressgate("up", *PLACE, **options)
    assert (result.returncode, "Building" in result.stdout, project.log.parent.exists()) == (2, False, False)
    return result.stderr


@pytest.fixture
def mock_engine(engine, project, cleanup):
    """Point the project at an empty fake engine, which gives this description of itself."""

    def start(**facts):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                about = self.path.endswith(("/info", "/version"))
                answer = {"ApiVersion": "1.47", "Version": "27.5.1", **facts} if about else []
                self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps(answer).encode())

            def do_POST(self):
                self.rfile.read(int(self.headers["Content-Length"]))
                self.wfile.write(b'HTTP/1.0 404 Not Found\r\n\r\n{"message": "No such image"}')

        path = engine.folder / f"{project.folder.name}.sock"
        server = cleanup.enter_context(UnixStreamServer(str(path), Handler))
        path.chmod(0o666)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        cleanup.callback(server.shutdown)
        project.environment["DOCKER_HOST"] = f"unix://{path}"

    return start


def test_a_fit_machine_passes_and_nothing_changes(stack, project, engine, upstream_dns):
    rules, containers = engine.host.sh("iptables-save -t mangle | grep '^-A'"), engine.client.containers.list(all=True)
    for root in (False, True):
        *rows, verdict = project.ok("doctor", *PLACE, root=root).splitlines()
        assert [row.split()[:2] for row in rows[:-1]] == [["OK", name] for name in (*CHECKS, "stack")]
    assert f"Docker {engine.client.version()['Version']} " in rows[0]
    assert verdict == "Ready for `egressgate up`."
    assert "the proxy is healthy" in stack.ok("doctor")

    assert engine.client.containers.list(all=True) == containers
    assert [path.name for path in project.folder.iterdir()] == ["egress.yaml"]
    assert (engine.host.sh("iptables-save -t mangle | grep '^-A'"), upstream_dns.questions) == (rules, [])


def test_without_br_netfilter_it_gives_the_command_that_loads_it_for_good(project, engine):
    with engine.without("/proc/sys/net"):
        assert problems(project).startswith("fail kernel: The kernel module br_netfilter is not loaded")
        assert refusal(project).endswith(f"Run: {LOAD_MODULE}\n")
        assert f"Run: {LOAD_MODULE}\n" in project.egressgate("doctor", *PLACE).stdout


def test_a_folder_that_the_engine_does_not_share_is_named(project, engine):
    with engine.without(project.folder):
        assert f"The Docker engine cannot see {project.folder}/egress.yaml" in refusal(project)


def test_every_problem_is_told_at_once(project):
    (project.folder / "egress.yaml").write_text(policy_text(["a.test"], tests=[{"deny": "a.test"}]))
    shutil.chown(project.folder, 0, 0)
    with socket.create_server(("127.0.0.1", 9205)):
        said = refusal(project)
    for words in ("egress.yaml:", "may not make the state folder", "The admin port 127.0.0.1:9205 is taken"):
        assert words in said


@pytest.mark.parametrize(
    ("facts", "words"),
    [
        ({"BuildahVersion": "1.39.3"}, "is Podman"),
        ({"SecurityOptions": ["name=seccomp,profile=builtin", "name=userns"]}, "userns-remap"),
        ({"ApiVersion": "1.40", "Version": "19.03.15"}, "Docker 19.03.15 is too old"),
    ],
    ids=["Podman", "remapped users", "old"],
)
def test_an_engine_that_cannot_run_the_stack_is_named(project, mock_engine, facts, words):
    mock_engine(**facts)
    assert words in refusal(project)


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("exit 1", "not installed"),
        ("echo docker-compose version 1.25.0, build unknown", "1.25.0 is too old"),
        ("echo podman version 4.3.1; echo podman-compose version 1.0.3", "is podman-compose"),
    ],
)
def test_a_compose_that_cannot_start_the_stack_is_named(tmp_path, monkeypatch, script, words):
    (tmp_path / "docker-compose").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "docker-compose").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(CheckFailed, match=words):
        Compose.find()


@pytest.mark.parametrize(
    ("setting", "script", "expected"),
    [
        ("ORIGIN_CA=/state/a.pem,/policy/b.pem", "touch a.pem", ["fail files", "there is no FOLDER/b.pem"]),
        ("AUDIT_KEY_FILE=/state/key", "mkdir key", ["fail files", "key is a folder"]),
        ("STORE_CA=/state/a.pem", "ln -s /policy/egress.yaml a.pem", []),
        ("STORE_CA=/state/a.pem", "ln -s $PWD/../egress.yaml a.pem", ["fail files", "sees FOLDER as /policy"]),
        ("ORIGIN_CA=~/ca.pem", "", ["fail files", "~/ca.pem, but the proxy would find no such file"]),
        ("WEBHOOK_KEY_FILE=/state/a", "", ["fail files", "KEY_FILE names /state/a, but there is no"]),
        ("AUDIT_LOG=/var/log/egress.jsonl", "", ["fail settings", "Put that under /state"]),
        ("AUDIT_LOG=/policy/egress.jsonl", "", ["fail settings", "Put that under /state"]),
        ("MAX_HEAD=big", "", ["fail settings", "proxy.env: Bad value for --max-head"]),
        ("LISTEN=overridden", "", []),
        ("", "echo 'secrets: {a: {}}' > secrets.yaml", ["fail files", "secrets.yaml:1: a secret comes from"]),
        ("", "echo 'secrets: {a: {env: KEY}}' > secrets.yaml", ["warn files", "comes from KEY"]),
        ("", "echo 'secrets: {a: {file: key}}' > secrets.yaml", ["warn files", "no FOLDER/.egressgate/key"]),
        ("", "ln -s /etc/passwd secrets.yaml", ["fail files", "cannot see"]),
        ("", "echo 0123456789abcdef > admin-token; chmod 644 admin-token", ["fail state", "[chmod 600 .egressgate/"]),
    ],
)
def test_a_file_that_the_proxy_could_not_use_is_named(stack, project, setting, script, expected):
    project.use_compose_plugin()
    project.run("sh", "-ec", f"mkdir .egressgate; cd .egressgate; {script}")
    (project.folder / ".egressgate/proxy.env").write_text(f"EGRESSGATE_{setting}\r\n" if setting else "")
    found = problems(project).replace(str(project.folder), "FOLDER")
    assert [words for words in expected if words in found] == expected, found
    assert bool(found) == bool(expected), found


def test_settings_that_were_saved_as_utf_16_are_named_and_not_quoted(project):
    project.run("mkdir", ".egressgate")
    (project.folder / ".egressgate/proxy.env").write_text("KEY=value\n", "utf-16")
    assert problems(project).endswith("proxy.env is not UTF-8 text. Save it as UTF-8. [None]")


def test_secrets_that_were_written_with_sudo_get_the_command_that_hands_them_over(stack, project):
    project.run("mkdir", ".egressgate")
    (secrets := project.folder / ".egressgate/secrets.yaml").write_text("secrets: {}")
    secrets.chmod(0o600)
    assert problems(project).endswith(f"[sudo chown {USER}:{USER} {secrets}]")
    assert problems(project, root=True) == ""  # Root's `up` does that itself.


def test_a_teammates_compose_file_gets_the_variable_that_names_ones_own_user(project):
    project.ok("init", "--compose", *PLACE)
    shutil.rmtree(project.folder / ".egressgate")
    file = project.folder / "egressgate.compose.yaml"
    file.write_text(file.read_text().replace(f"{USER}:{USER}", "1234:1234"))
    assert problems(project).endswith(f"[export EGRESSGATE_USER={USER}:{USER}]")
    assert problems(project, EGRESSGATE_USER=f"{USER}:{USER}") == ""
