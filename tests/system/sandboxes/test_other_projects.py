"""Another project's proxy neither keeps a sandbox from starting, nor is sent this project's admin token."""

import fcntl
import os
import socket
from contextlib import closing
from pathlib import Path

import pytest

from tests.lab.process import policy_text
from tests.system.sandboxes.conftest import Place


@pytest.fixture
def stranger(place):
    """The admin port of another project's proxy. Whoever connects to it stays in its queue."""
    with closing(socket.create_server(("127.0.0.1", 0))) as listener:
        listener.setblocking(False)
        yield listener


@pytest.fixture
def project(place, stranger):
    """A project whose own proxy once listened where the stranger does now."""
    project = Place(place, place.folder)
    project.environment |= {"EGRESSGATE_POLICY": "egress.yaml", "EGRESSGATE_STATE_DIR": "state"}
    Path("egress.yaml").write_text(policy_text())
    address = f"127.0.0.1:{stranger.getsockname()[1]}"
    note = f'{{"listen": "{address}", "admin": "{address}", "audit_log": null}}'
    script = 'umask 077; mkdir state work; cat >state/proxy.json; echo "$0" >state/admin-token'
    project.run("sh", "-c", script, os.urandom(16).hex(), input=note)
    return project


def test_a_sandbox_starts_and_no_token_is_sent(place, project, stranger):
    project.ok("run", "--network", "none", "--workspace", "work:rw", "touch", "made")
    assert Path("work/made").exists()
    networked = project.egressgate("run", "--workspace", "work:rw", "true")
    if not place.has_stack:
        assert networked.returncode == 0, networked.stderr
    else:
        assert (networked.returncode, "No proxy answers for this folder" in networked.stderr) == (125, True)
    with pytest.raises(BlockingIOError):
        stranger.accept()


def test_a_proxy_that_holds_this_state_folder_and_cannot_be_asked_still_refuses(project, stranger, cleanup):
    stranger.close()
    fcntl.flock(lock := os.open("state", os.O_RDONLY), fcntl.LOCK_EX)
    cleanup.callback(os.close, lock)
    result = project.egressgate("run", "--network", "none", "--workspace", "work:rw", "true")
    assert (result.returncode, "not known which files govern" in result.stderr) == (125, True), result.stderr
