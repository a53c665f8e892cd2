"""What may be mounted. Docker is not needed to refuse."""

import socket
from pathlib import Path

import pytest

from egressgate.netpolicy.docker.users import unprivileged_user
from egressgate.netpolicy.sandbox.workspace.mounts import WORKSPACE, SharedFolder, mounts_for
from egressgate.netpolicy.sandbox.workspace.protection import Protection
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.governing import trace


def mount(folder, *hidden, writable=False, controls=()):
    (protection := Protection()).add(map(trace, controls))
    return mounts_for(SharedFolder(Path(folder), WORKSPACE, writable, hidden), unprivileged_user(), protection)


def put(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.mark.parametrize(
    ("folder", "what"),
    [
        *((place, "Docker socket") for place in ("/", "/var/run", "/var/run/docker.sock")),
        *((place, "home folder") for place in (Path.home(), "/home", "/home/anyone", "/Users/anyone")),
        *((place, "part of the system") for place in ("/etc", "/etc/ssl", "/proc/1", "/var/lib")),
        *(
            (Path.home() / place, "credentials")
            for place in (".ssh", ".aws/sso", ".config/gcloud", ".egressgate-kit-0f/client")
        ),
    ],
    ids=str,
)
def test_some_places_are_never_mounted_even_through_a_link(tmp_path, monkeypatch, folder, what):
    monkeypatch.setenv("DOCKER_HOST", "unix:///var/run/docker.sock")
    (tmp_path / "link").symlink_to(folder)
    for path in (folder, tmp_path / "link"):
        with pytest.raises(SetupError, match=what):
            mount(path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(
            (name, "")
            for name in (".env", "app/.env.production", "deep/er/id_ed25519", ".netrc", ".docker/config.json")
        ),
        (".npmrc", "//registry.example/:_authToken=abc"),
        (".git/config", "url = https://user:token@git.example/repo"),
        (".git/config", "extraheader = AUTHORIZATION: basic abc"),
    ],
)
def test_a_credential_in_the_folder_is_refused_until_it_is_hidden(tmp_path, name, text):
    put(tmp_path / name, text)
    with pytest.raises(SetupError, match=f"{name} .*--hide"):
        mount(tmp_path)
    assert mount(tmp_path, name)[1].target == f"/workspace/{name}"


def test_what_only_looks_like_a_credential_is_let_through(tmp_path):
    for name in (".env.example", "id_rsa.pub", ".env/bin/python", "src/ssh/client.py"):
        put(tmp_path / name)
    put(tmp_path / ".npmrc", "//registry.example/:_authToken=${TOKEN}")
    put(tmp_path / ".git/config", "url = ssh://git@git.example/repo")
    (tmp_path / ".ssh").symlink_to(Path.home() / ".ssh")
    assert len(mount(tmp_path)) == 1


def test_a_socket_is_refused_under_any_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as sock:
        sock.bind("notes.txt")
        with pytest.raises(SetupError, match="a socket"):
            mount(tmp_path)


def test_the_proxys_own_files_are_hidden_and_never_writable(tmp_path):
    put(tmp_path / "state/admin-token")
    put(policy := tmp_path / "egress.yaml")
    assert [(m.target, m.source) for m in mount(tmp_path)] == [
        ("/workspace", tmp_path),
        ("/workspace/state", None),
    ]
    with pytest.raises(SetupError, match="state folder"):
        mount(tmp_path / "state")
    with pytest.raises(SetupError, match="its own limits"):
        mount(tmp_path, writable=True, controls=[policy])
    with pytest.raises(SetupError, match="no such path"):
        mount(tmp_path, "../elsewhere")
