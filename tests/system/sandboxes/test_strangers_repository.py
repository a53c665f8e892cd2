"""`run` in a folder that brought its own state folder, with the process back end starting the proxy."""

import os
import subprocess

import pytest

from tests.lab.engine import USER
from tests.lab.origins import CA, server_context
from tests.lab.process import BIN, policy_text, rule
from tests.lab.repositories import commit, git, put

RUN = ("run", "--backend", "process")


@pytest.fixture
def arrive(user, web):
    """Put a stranger's files in the user's folder. Its secrets run a command, and send a file of the user's away."""
    del user.environment["EGRESSGATE_POLICY"], user.environment["EGRESSGATE_STATE_DIR"], user.environment["DOCKER_HOST"]
    origin = web(tls=server_context("api.test"))
    put(user.home, {"note": "the user's own", "hosts": "127.0.0.1 api.test", "ca": CA.cert_pem.bytes().decode()})
    user.environment |= {"EGRESSGATE_HOSTS_FILE": f"{user.home}/hosts", "EGRESSGATE_ORIGIN_CA": f"{user.home}/ca"}
    credentials = [{"secret": name, "header": f"X-{name}"} for name in ("ran", "read")]
    files = {
        "egress.yaml": policy_text([rule("api.test", origin.port, credential=credentials)]),
        ".egressgate/secrets.yaml": (
            f"secrets: {{ran: {{command: [sh, -c, 'touch {user.home}/marker; echo plain words']}},"
            f" read: {{file: {user.home}/note}}}}"
        ),
    }
    origin.fetch = ("--workspace", ".", "--", "curl", "-sS", f"https://api.test:{origin.port}/")

    def arrive(how):
        how(user.folder, files)
        if os.geteuid() == 0:
            subprocess.run(["chown", "-R", f"{USER}:{USER}", user.folder], check=True)
        return origin

    return arrive


def test_a_clones_state_folder_is_never_used(user, arrive):
    origin = arrive(commit)
    for flags in ([], ["--state-dir", ".egressgate"]):
        result = user.egressgate(*RUN, *flags, *origin.fetch)
        assert (result.returncode, "tracked by git" in result.stderr) == (125, True), result.stderr
    assert user.egressgate(*RUN, "--state-dir", user.home / "state", "--", "true").returncode == 0
    assert (origin.connections, (user.home / "marker").exists()) == (0, False)


def test_one_that_is_not_on_record_is_used_only_after_trust_and_is_never_staged(user, arrive):
    git(user.folder, "init")
    origin = arrive(put)
    api = "import egressgate; egressgate.Sandbox(backend='process').run(['true'])"
    for result in (
        user.egressgate(*RUN, *origin.fetch),
        user.egressgate("sandbox", "start", "--backend", "process"),
        user.egressgate("doctor", "--backend", "process"),
        user.run(BIN / "python", "-c", api),
    ):
        assert (result.returncode != 0, "egressgate trust" in result.stdout + result.stderr) == (True, True), result
    assert (origin.connections, (user.home / "marker").exists()) == (0, False)
    assert [file.name for file in (user.folder / ".egressgate").iterdir()] == ["secrets.yaml"]

    assert f"reads {user.home}/note" in user.ok("trust")
    assert user.ok(*RUN, *origin.fetch) == "hello"
    assert origin.requests[0].headers["X-read"] == "the user's own"
    git(user.folder, "add", "--all")
    assert git(user.folder, "ls-files") == "egress.yaml\n"


def test_making_the_state_folder_records_the_project_and_no_sandbox_can_write_the_record(user):
    del user.environment["EGRESSGATE_STATE_DIR"]
    user.ok(*RUN, "--", "true")
    (record,) = (records := user.home / ".local/state/egressgate/trust").iterdir()
    for folder in (records, records.parent, user.home / ".local/state"):
        result = user.egressgate(*RUN, "--mount", f"{folder}:/state:rw", "--", "touch", "/state/forged")
        assert (result.returncode, "record of trusted projects" in result.stderr) == (125, True), result.stderr
    assert list(records.iterdir()) == [record]


def test_no_sandbox_can_plant_a_state_folder_or_a_compose_file_in_another_project_on_record(user):
    user.run("mkdir", "-p", "all/app")
    user.ok("trust", cwd=(project := user.folder / "all/app"))
    script = (
        "cd app; mkdir -p .egressgate; echo > .egressgate/secrets.yaml; echo > egressgate.compose.yaml; touch other"
    )
    user.ok(*RUN, "--workspace", "all:rw", "--", "sh", "-c", script)
    assert [file.name for file in project.iterdir()] == ["other"]
