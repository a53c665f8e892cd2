"""compose/devcontainer, started with the calls that the specification's tools make for a Compose configuration."""

import json
import shutil
import subprocess

from tests.lab.engine import USER
from tests.lab.image import BASE
from tests.lab.process import BIN, ROOT, policy_text
from tests.lab.stack import OUTSIDE

PROBE = f"""
import os, socket, urllib.error, urllib.request

def attempt(name, action):
    try:
        print(name, action())
    except OSError as error:
        print(name, getattr(error, "code", "fails"))

attempt("allowed", lambda: urllib.request.urlopen("http://{OUTSIDE}/").read().decode())
attempt("refused", lambda: urllib.request.urlopen("http://unlisted.example/"))
attempt("direct", lambda: socket.create_connection(("{OUTSIDE}", 80), 1))
attempt("work", lambda: open("work.txt", "w").write("done"))
attempt("state", lambda: os.listdir(".devcontainer/.egressgate"))
for path in (".devcontainer/egress.yaml", ".devcontainer/start-proxy.sh", ".devcontainer/new", ".git/hooks/pre-commit"):
    attempt("write", lambda: open(path, "a"))
for path in (".devcontainer", ".git"):
    attempt("move", lambda: os.rename(path, "moved"))
"""


def test_the_container_reaches_only_the_proxy_and_cannot_change_what_governs_it(stack, project, outside, cleanup):
    folder = shutil.copytree(ROOT / "compose/devcontainer", project.folder / ".devcontainer")
    config = json.loads((folder / "devcontainer.json").read_text())
    (folder / ".env").write_text(f"EGRESSGATE_NETWORK=dev\nCOMPOSE_PROJECT_NAME=dev\nDEV_IMAGE={BASE}")
    (folder / "egress.yaml").write_text(policy_text([{"host": OUTSIDE, "port": 80}]))
    subprocess.run(["chown", "-R", f"{USER}:{USER}", folder], check=True)
    project.use_compose_plugin()
    project.environment["PATH"] = f"{BIN}:{project.environment['PATH']}"

    def ok(*words):
        result = project.run(*words)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    ok("git", "init")
    ok("env", "-C", folder, "egressgate", "init", "--compose", "--network", "dev", "--admin", "127.0.0.1:9241")
    cleanup.callback(ok, "env", "-C", folder, "egressgate", "down")
    ok(*config["initializeCommand"])

    # For `overrideCommand`, the tools add a file like this one.
    assert config["overrideCommand"]
    override = {"services": {config["service"]: {"entrypoint": ["/bin/sh", "-c", "sleep 300"], "command": []}}}
    (project.folder / "override.json").write_text(json.dumps(override))
    compose = ["docker", "compose", "--project-name", "project_devcontainer"]
    compose += ["-f", folder / config["dockerComposeFile"], "-f", "override.json"]
    cleanup.callback(ok, *compose, "down", "--timeout", "0")
    ok(*compose, "up", "-d")

    container, before = ok(*compose, "ps", "--quiet", config["service"]).strip(), len(outside.requests)
    assert ok("docker", "exec", "-w", config["workspaceFolder"], container, "python", "-c", PROBE).splitlines() == [
        *("allowed hello", "refused 403", "direct fails", "work 4", "state fails"),
        *["write fails"] * 4,
        *["move fails"] * 2,
    ]
    assert len(outside.requests) == before + 1
    assert (project.folder / "work.txt").stat().st_uid == USER
    assert (folder / ".egressgate/admin-token").exists()
