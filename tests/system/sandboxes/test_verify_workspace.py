"""The rows of `verify` for the filter. Each fails through a plain mount, and proves nothing with no control."""

from contextlib import contextmanager

import pytest
from msgspec.structs import replace

from egressgate.netpolicy.checks import workspace
from egressgate.netpolicy.checks.harness import SandboxKind
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.sandbox.workspace import sharing, storage
from egressgate.netpolicy.sandbox.workspace.mounts import Mount
from tests.lab.image import BASE


@pytest.fixture
def outcomes(place, monkeypatch):
    monkeypatch.setenv("HOME", str(place.folder))
    deployment = Deployment.find(policy=str(place.policy), state_dir=str(place.state))
    image = BASE if place.backend == "docker" else None
    return lambda: [row.outcome for row in workspace.check_workspace(SandboxKind(deployment, place.backend, image))]


def test_they_pass_and_leave_nothing(place, outcomes):
    def kept():
        return [sorted(storage.home(kind).iterdir()) for kind in ("copies", "changes")]

    before = kept()
    assert outcomes() == ["pass"] * 8
    assert (set(kept()[0]) <= set(before[0]), kept()[1], list(place.folder.iterdir())) == (True, before[1], [])


def test_they_fail_without_the_filter(outcomes, monkeypatch):
    @contextmanager
    def plain(share, screen, origin, guest, _):
        workspace._give(share.folder, guest.user)
        yield [Mount(share.target, share.folder, writable=True)]

    monkeypatch.setattr(sharing, "_copied", plain)
    assert outcomes() == ["fail"] * 8


def test_an_attempt_that_cannot_succeed_is_inconclusive(outcomes, monkeypatch):
    attempt = workspace._ATTEMPTS["workspace_history"]
    monkeypatch.setitem(workspace._ATTEMPTS, "workspace_history", replace(attempt, script="true"))
    assert outcomes() == ["inconclusive", *["pass"] * 7]
