"""What the host does in a home that a sandbox controls."""

import os
from pathlib import PurePath

import pytest

from egressgate.netpolicy.docker.users import User
from egressgate.netpolicy.sandbox.homes import Home
from egressgate.proxy.common.errors import SetupError
from tests.lab.needs import need_root


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    home = Home("dev")
    home.write(".tool/settings", b"first")
    return home


@pytest.fixture
def outside(tmp_path):
    (folder := tmp_path / "outside").mkdir()
    (folder / "settings").write_text("the user's")
    return folder


@pytest.mark.parametrize("name", ["", ".", "..", "../dev", "a/b", "/dev", ".hidden", "-x", "dev\n", "x" * 129])
def test_a_name_is_never_a_path(name):
    with pytest.raises(SetupError, match="cannot name a home"):
        Home(name)


@pytest.mark.parametrize("path", ["", "/etc/x", "../x", "a/../../x", "a/"])
def test_a_path_stays_inside(home, path):
    with pytest.raises(SetupError, match="not a path inside"):
        home.write(path, b"")


def test_a_link_in_place_of_a_file_is_replaced_and_never_followed(home, outside):
    home.link(".tool/settings", PurePath(outside / "settings"))
    assert home.read(".tool/settings") == b""
    home.write(".tool/settings", b"second")
    assert (home.read(".tool/settings"), (outside / "settings").read_text()) == (b"second", "the user's")
    assert [path.name for path in (home.folder / ".tool").iterdir()] == ["settings"]


def test_a_link_in_place_of_a_folder_is_never_followed(home, outside):
    (home.folder / "linked").symlink_to(outside)
    assert home.read("linked/settings") == b""
    with pytest.raises(SetupError, match="cannot write linked/settings"):
        home.write("linked/settings", b"ours")
    home.remove()
    assert [(path.name, path.read_text()) for path in outside.iterdir()] == [("settings", "the user's")]


def test_root_gives_a_home_to_its_first_user_and_to_no_other(home, outside):
    need_root()
    (home.folder / "linked").symlink_to(outside)
    with home.used_by(User(4321, 4321)):
        home.write(".later/file", b"")
    owners = {os.lstat(home.folder / path).st_uid for path in ("", ".tool/settings", ".later", ".later/file")}
    assert (owners, outside.stat().st_uid, (outside / "settings").stat().st_uid) == ({4321}, 0, 0)
    with pytest.raises(SetupError, match="belongs to user 4321"), home.used_by(User(1234, 1234)):
        pass
