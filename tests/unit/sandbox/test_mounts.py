"""What may be mounted. Docker is not needed to refuse."""

import os
import socket
from pathlib import Path

import pytest

from egressgate.netpolicy.docker.users import User
from egressgate.netpolicy.sandbox.workspace.mounts import WORKSPACE, SharedFolder
from egressgate.netpolicy.sandbox.workspace.protection import Protection
from egressgate.netpolicy.sandbox.workspace.sharing import shared
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.governing import FileKind, trace

ME = User(os.getuid(), os.getgid())


def sharing(folder, *hidden, writable=False, controls=(), harmless=(), more=(), stop=pytest.fail):
    (protection := Protection()).add(map(trace, controls))
    return shared([SharedFolder(Path(folder), WORKSPACE, writable, hidden, harmless), *more], ME, protection, stop)


def mount(*arguments, **options):
    with sharing(*arguments, **options) as given:
        return given.mounts


def access(mounts, path):
    """Say what a sandbox with these mounts may do with a path: "hidden", "frozen", "pinned" or "free"."""
    path = Path(WORKSPACE, path)
    innermost = [each for each in mounts if path.is_relative_to(each.target)][-1]
    if innermost.source in (None, Path(os.devnull)):
        return "hidden"
    return "frozen" if not innermost.writable else "pinned" if Path(innermost.target) == path else "free"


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


def test_a_file_may_be_declared_harmless_but_not_a_socket_or_a_secret_of_the_proxys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    put(tmp_path / ".env.test")
    put(tmp_path / ".envrc")
    mounts = mount(tmp_path, writable=True, harmless=[".env.test", ".envrc"])
    assert (access(mounts, ".env.test"), access(mounts, ".envrc")) == ("free", "frozen")
    (protection := Protection()).add([trace(tmp_path / ".env.test", FileKind.SECRET)])
    assert protection.private_paths == {tmp_path / ".env.test"}
    folder = SharedFolder(tmp_path, WORKSPACE, False, harmless=[".env.test", ".envrc"])
    with pytest.raises(SetupError, match="a secret of the proxy's"), shared([folder], ME, protection, pytest.fail):
        pass
    with socket.socket(socket.AF_UNIX) as sock:
        sock.bind("socket")
        with pytest.raises(SetupError, match="a socket"):
            mount(tmp_path, harmless=[".env.test", ".envrc", "socket"])
    with pytest.raises(SetupError, match=r"--harmless \.\./x: there is no such path"):
        mount(tmp_path, harmless=["../x"])


def test_a_restriction_holds_in_every_mount_that_reaches_the_path(tmp_path):
    put(policy := tmp_path / "app/egress.yaml")
    put(tmp_path / "app/src/code")
    put(tmp_path / ".vscode/tasks.json")
    mounts = mount(tmp_path, controls=[policy], more=[SharedFolder(tmp_path / "app", "/app", True)])
    assert (access(mounts, "/app/egress.yaml"), access(mounts, "/app/src")) == ("frozen", "free")
    with pytest.raises(SetupError, match=r"the host runs what .*\.vscode says"):
        mount(tmp_path, more=[SharedFolder(tmp_path / ".vscode", "/settings", True)])


def test_a_mount_inside_another_needs_its_mount_point_and_replaces_what_is_there(tmp_path):
    put(policy := tmp_path / "work/app/egress.yaml")
    put(tmp_path / "work/app/src/code")
    put(tmp_path / "data/file")
    with pytest.raises(SetupError, match=r"first make .*/work/new a folder"):
        mount(tmp_path / "work", writable=True, more=[SharedFolder(tmp_path / "data", "/workspace/new", False)])
    over = SharedFolder(tmp_path / "data", "/workspace/app", False)
    mounts = mount(tmp_path / "work", writable=True, controls=[policy], more=[over])
    assert [each.source for each in mounts if each.target.startswith("/workspace/app")] == [tmp_path / "data"]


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
    mounts = mount(tmp_path, writable=True, controls=[policy])
    assert [access(mounts, name) for name in ("egress.yaml", "state", "other")] == ["frozen", "hidden", "free"]
    with pytest.raises(SetupError, match="no such path"):
        mount(tmp_path, "../elsewhere")
