"""The index of the system's folders spares a start most of its work, and still notices what changes."""

import os
import time

import pytest

from egressgate.netpolicy.docker.users import User
from egressgate.netpolicy.sandbox.backends.process import private_files
from egressgate.netpolicy.sandbox.backends.process.private_files import MAX_HIDDEN
from egressgate.proxy.common.errors import SetupError


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(private_files, "_ALWAYS_LISTED", 3)
    monkeypatch.setattr(private_files, "_SETTLED", 10**7)
    (root := tmp_path / "opt").joinpath("app/lib/deep").mkdir(parents=True)
    for name in ("app/config", *(f"app/lib/deep/{number}" for number in range(10))):
        (root / name).touch()
    time.sleep(0.05)
    return root


def look(root):
    """Return the suspects, and the names that were examined to find them."""
    examined = []
    return private_files.suspects([root], lambda path: bool(examined.append(path))), examined


def test_a_second_start_examines_only_the_top_and_finds_the_same(root):
    (private := root / "app/lib/deep/3").chmod(0o600)
    (first, everything), (second, some) = look(root), look(root)
    assert (first, second, len(everything), len(some)) == ([private], [private], 14, 4)


def test_a_new_file_a_closed_folder_and_a_change_near_the_top_are_seen_at_once(root):
    assert look(root)[0] == []
    (root / "app/config").chmod(0o640)
    (new := root / os.fsdecode(b"app/lib/deep/\xff")).touch(0o600)
    assert look(root)[0] == look(root)[0] == [root / "app/config", new]
    (root / "app/lib/deep").chmod(0o750)
    assert look(root)[0] == [root / "app/config", root / "app/lib/deep"]


@pytest.mark.parametrize("fault", ["old", "damaged", "no place"])
def test_an_index_that_cannot_be_used_is_done_without(root, tmp_path, monkeypatch, fault):
    look(root)
    (private := root / "app/lib/deep/3").chmod(0o600)
    if fault == "old":
        monkeypatch.setattr(private_files, "_MAX_AGE", 0)
    elif fault == "damaged":
        os.truncate(tmp_path / "state/egressgate/system-index", 40)
    else:
        monkeypatch.setenv("XDG_STATE_HOME", str(private))
    assert look(root)[0] == [private]


def test_more_private_files_than_can_be_hidden_are_refused(root):
    for number in range(MAX_HIDDEN + 1):
        (root / str(number)).touch(0o600)
    with pytest.raises(SetupError, match=f"{root} has too many private files"):
        private_files.private_files([root], User(os.getuid(), os.getgid()), [])
