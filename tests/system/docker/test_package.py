"""The stack, from a copy that was installed from a git URL. The package's tests show that a wheel is the same."""

import httpx

from egressgate.netpolicy.docker.image import IMAGE
from tests.lab.image import BASE
from tests.lab.process import ROOT, policy_text
from tests.lab.stack import OUTSIDE
from tests.system.package.installing import Installation, commit_tracked_files, succeed

AGENT = f"""
curl -s http://{OUTSIDE}/; echo
curl -s -o /dev/null -w '%{{http_code}}\\n' http://refused.example/
# Docker's own seccomp profile allows this call, and the shipped one does not.
python -c 'import ctypes; print(ctypes.CDLL(None).ptrace(0, 0, 0, 0))'
"""


def test_an_installed_copy_runs_the_stack_and_a_sandbox(stack, project, tmp_path, cleanup):
    repository = commit_tracked_files(tmp_path / "repository")
    installed = Installation(tmp_path / "installed", f"git+{repository.as_uri()}", tmp_path / "cache")
    succeed(installed.command, "--help", cwd=tmp_path)  # Leaves bytecode, which the project's user may not write.

    def egressgate(*words):
        result = project.run(installed.command, *words)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    egressgate("init")
    (project.folder / "egress.yaml").write_text(policy_text([{"host": OUTSIDE, "port": 80}]))
    # The shared stack's image keeps its name, or the next `up` there would replace its containers.
    cleanup.callback(stack.engine.client.images.get(IMAGE).tag, IMAGE)
    egressgate("up", "--network", "installed", "--admin", "127.0.0.1:9231")
    cleanup.callback(egressgate, "down")

    assert egressgate("run", "--", "bash", "-c", AGENT).splitlines() == ["hello", "403", "-1"]

    page, _, token = egressgate("console").strip().partition("#token=")
    with httpx.Client(base_url=page, trust_env=False, verify=False) as browser:
        assert browser.get("/").content == (ROOT / "proxy/admin/console/static/index.html").read_bytes()
        assert browser.get("/api/v1/whoami", headers={"Authorization": f"Bearer {token}"}).status_code == 200


def test_the_image_builds_by_hand_from_a_checkout(stack, project):
    """This is quick, because the stack's build has already made the layer with the dependencies."""
    checkout = commit_tracked_files(project.folder / "checkout")

    def docker(*words):
        result = project.run("docker", *words, root=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    docker("build", "-f", checkout / "compose/Dockerfile", "--build-arg", f"BASE={BASE}", "-t", "by-hand", checkout)
    code = (
        "import egressgate.netpolicy.firewall.guard, egressgate.proxy.server.server as server; print(server.__file__)"
    )
    found = docker("run", "--rm", "--network=none", "--entrypoint=python", "by-hand", "-c", code)
    assert found == "/opt/egressgate/egressgate/proxy/server/server.py\n"
