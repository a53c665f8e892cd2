"""What may be shared, and what is left out of it. No sandbox is needed to refuse."""

import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from egressgate.netpolicy.sandbox.workspace.mounts import SharedFolder, ShareMode
from egressgate.netpolicy.sandbox.workspace.screen import Protection
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.governing import FileKind, trace
from tests.lab.sharing import access, attempt, inside, put, sharing

COPIED = ("ro", "rw", "review")


def protecting(path, kind=FileKind.FILE):
    (protection := Protection()).add([trace(path, kind)])
    return lambda: protection


def refusal(*arguments, **options):
    with pytest.raises(SetupError) as refused:
        attempt(*arguments, **options)
    return str(refused.value)


def git(folder, *words):
    subprocess.run(["git", "-c", "user.name=A", "-c", "user.email=a@a.example", *words], cwd=folder, check=True)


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
        assert what in refusal(path)


def test_credentials_are_left_out_and_named(tmp_path):
    names = [".env", ".netrc", "app/.env.production", "deep/er/id_ed25519", ".docker/config.json", ".ssh/config"]
    for name in names:
        put(tmp_path / name)
    put(tmp_path / ".npmrc", "//registry.example/:_authToken=abc")
    for mode in COPIED:
        with sharing(tmp_path, mode=mode) as given:
            assert {access(given, tmp_path, name) for name in (*names, ".npmrc")} == {"hidden"}
            assert given.warnings == [
                "left out: .docker/config.json (a credential), .env (a credential), .netrc (a credential), "
                ".npmrc (a credential), .ssh (a credential) and 2 more. "
                "To let in one that holds no secret, add --harmless PATH."
            ]
    assert ".env (a credential)" in refusal(tmp_path, mode="direct")


@pytest.mark.parametrize(
    ("key", "value"),
    [("remote.origin.url", "https://user:hunter2@git.example/repo"), ("http.extraheader", "AUTHORIZATION: hunter2")],
)
def test_a_token_in_gits_configuration_stays_outside(tmp_path, key, value):
    git(tmp_path, "init", "-q")
    git(tmp_path, "config", key, value)
    for mode in COPIED:
        with sharing(tmp_path, mode=mode) as given:
            assert "hunter2" not in inside(given, ".git/config").read_text()
    assert ".git/config (a credential)" in refusal(tmp_path, mode="direct")


def test_what_only_looks_like_a_credential_is_let_through(tmp_path):
    fixtures = ("node_modules/a/test/.env", "node_modules/a/id_rsa", "lib/site-packages/b/.netrc")
    for name in (".env.example", ".env.local.example", "id_rsa.pub", ".env/bin/python", "src/ssh/client.py", *fixtures):
        put(tmp_path / name)
    put(tmp_path / ".npmrc", "//registry.example/:_authToken=${TOKEN}")
    put(tmp_path / ".git/config", "url = ssh://git@git.example/repo")
    (tmp_path / ".ssh").symlink_to(Path.home() / ".ssh")
    with sharing(tmp_path) as given:
        assert ([each.source for each in given.mounts], given.warnings) == ([tmp_path], [])


def test_a_file_may_be_declared_harmless_but_not_a_socket_or_a_secret_of_the_proxys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = [".env.test", ".envrc", "socket"]
    put(tmp_path / ".env.test")
    put(tmp_path / ".envrc")
    with socket.socket(socket.AF_UNIX) as sock:
        sock.bind("socket")
    assert attempt(tmp_path, mode="rw", harmless=names, of=names) == "free held hidden"
    learn = protecting(tmp_path / ".env.test", FileKind.SECRET)
    assert attempt(tmp_path, harmless=names, of=names, learn=learn) == "hidden read-only hidden"
    assert "socket (a socket" in refusal(tmp_path, mode="direct", harmless=names)


def test_a_restriction_holds_in_every_mount_that_reaches_the_path(tmp_path):
    put(policy := tmp_path / "app/main.yaml")
    put(tmp_path / ".vscode/deep/tasks.json")
    with sharing(
        tmp_path, learn=protecting(policy), more=[SharedFolder(tmp_path / "app", "/app", ShareMode.RW)]
    ) as given:
        put(inside(given, "/app/main.yaml"), "mine")
        put(inside(given, "/app/code"), "mine")
    assert (policy.read_text(), (tmp_path / "app/code").read_text()) == ("", "mine")
    for mode in (ShareMode.RW, ShareMode.DIRECT):
        said = refusal(tmp_path, more=[SharedFolder(tmp_path / ".vscode/deep", "/settings", mode)])
        assert f"the host runs what {tmp_path}/.vscode says" in said
        (tmp_path / ".git/hooks").mkdir(parents=True, exist_ok=True)
        assert f"the host runs what {tmp_path}/.git says" in refusal(tmp_path / ".git/hooks", mode=mode)
    put(tmp_path / ".claude/worktrees/one/code")
    assert attempt(tmp_path / ".claude/worktrees/one", mode="rw") == "free"


def test_the_proxys_own_files_are_hidden_and_never_changed(tmp_path):
    put(tmp_path / "state/admin-token")
    put(policy := tmp_path / "main.yaml")
    names = ["main.yaml", "state/admin-token", "other"]
    assert attempt(tmp_path, of=names) == "read-only hidden read-only"
    assert "state folder" in refusal(tmp_path / "state")
    assert attempt(tmp_path, mode="rw", learn=protecting(policy), of=names) == "held hidden free"


@pytest.mark.parametrize("name", [".egressgate/admin-token", ".ssh/key", "private/file"])
def test_a_reader_never_gets_a_folder_that_the_user_replaces(tmp_path, name):
    put(tmp_path / name, "old")
    with sharing(tmp_path, *["private"] if name == "private/file" else []) as given:
        shutil.rmtree((tmp_path / name).parent)
        put(tmp_path / name, "new")
        put(tmp_path / "code", "new")
        given.step()
        assert (inside(given, "code").read_text(), inside(given, name).exists()) == ("new", False)


def test_a_reader_never_gets_a_state_folder_that_is_made_later(tmp_path):
    with sharing(tmp_path, learn=protecting(tmp_path / "state", FileKind.STATE)) as given:
        put(tmp_path / "state/ca.key")
        given.step()
        assert access(given, tmp_path, "state/ca.key") == "hidden"


@pytest.mark.parametrize("mode", ["ro", "direct"])
def test_a_folder_that_cannot_be_read_does_not_keep_large_data_from_being_used_in_place(tmp_path, mode):
    (locked := tmp_path / "lost+found").mkdir(mode=0)
    if os.geteuid() == 0:
        os.chown(locked, 1, 1)
    with sharing(tmp_path, mode=mode) as given:
        assert [each.source for each in given.mounts] == [tmp_path, None]
    locked.rmdir()


def test_the_copies_of_other_folders_are_left_out(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    put(tmp_path / "egressgate/workspaces/other")
    assert attempt(tmp_path, of=["egressgate/workspaces/other"]) == "hidden"


def test_direct_is_refused_for_a_governing_file_even_if_that_is_hidden_or_missing(tmp_path):
    put(policy := tmp_path / "conf/main.yaml")
    put(tmp_path / "keys/key")
    (tmp_path / "state").mkdir()
    for hidden, learn in (
        ((), protecting(policy)),
        ((), protecting(tmp_path / "missing.yaml")),
        (("conf",), protecting(policy)),
        (("conf/main.yaml",), protecting(policy)),
        (("keys",), protecting(tmp_path / "keys/key", FileKind.SECRET)),
        (("state",), protecting(tmp_path / "state", FileKind.STATE)),
    ):
        assert "its own limits. Use :rw in place of :direct" in refusal(tmp_path, *hidden, mode="direct", learn=learn)
    put(tmp_path / "state/admin-token")
    assert f"could change {tmp_path}/state" in refusal(tmp_path, mode="direct")


def test_direct_is_refused_for_a_git_link_and_for_a_folder_that_cannot_be_written(tmp_path):
    (tmp_path / ".git").symlink_to("elsewhere")
    assert ".git (a link that no mount can protect)" in refusal(tmp_path, mode="direct")
    (tmp_path / "locked").mkdir(mode=0o555)
    assert f"chown -R {os.getuid()}:" in refusal(tmp_path / "locked", mode="direct")


def test_direct_has_every_git_folder_read_only_and_is_refused_if_an_outer_one_has_a_token(tmp_path):
    main, tree = tmp_path / "main", tmp_path / "tree"
    git(tmp_path, "init", "-q", main)
    git(main, "commit", "-q", "--allow-empty", "-m", "First")
    git(main, "worktree", "add", "-q", tree)
    git(tree, "init", "-q", "deep/inner")
    names = [".git", "deep/inner/.git/config", main / ".git/config", "deep/inner/code", ".vscode/tasks.json"]
    assert attempt(tree, mode="direct", of=names) == "read-only read-only read-only free free"
    git(main, "config", "http.extraheader", "AUTHORIZATION: hunter2")
    assert f"{main}/.git/config (a credential)" in refusal(tree, mode="direct")


@pytest.mark.parametrize("mode", [*COPIED, "direct"])
def test_the_start_says_that_git_tracks_what_is_hidden(tmp_path, mode):
    put(tmp_path / "inner/private/plan")
    put(tmp_path / "inner/private/untracked")
    git(tmp_path / "inner", "init", "-q")
    git(tmp_path / "inner", "add", "private/plan")
    with sharing(tmp_path, "inner/private", mode=mode) as given:
        tracked, *others = given.warnings
    assert tracked == "git tracks inner/private/plan, so the sandbox can still read that from the history."
    assert ["stays hidden only until you replace it" in each for each in others] == [True] * (mode == "direct")
