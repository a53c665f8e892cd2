"""The limits on a folder that is copied, and on how long copies and records are kept."""

import os
import time

import pytest

from egressgate import Changes
from egressgate.netpolicy.docker.users import User
from egressgate.netpolicy.sandbox.workspace import mirror, storage, upkeep
from egressgate.netpolicy.sandbox.workspace.mounts import WORKSPACE, Guest, SharedFolder, ShareMode
from egressgate.netpolicy.sandbox.workspace.screen import Protection
from egressgate.netpolicy.sandbox.workspace.sharing import shared
from egressgate.proxy.common.errors import SetupError
from tests.lab.sharing import inside, put, sharing


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


def refusal(folder, *hidden):
    with (
        pytest.raises(SetupError, match=r"too large.*--hide PATH.*:direct") as refused,
        sharing(folder, *hidden, mode="rw"),
    ):
        pass
    return str(refused.value)


def test_too_many_files_are_refused_before_any_is_copied_and_the_biggest_parts_are_named(folder, monkeypatch):
    monkeypatch.setattr(mirror, "MAX_ENTRIES", 100)
    for part, count in {"a": 60, "big": 90, "c": 60, "huge": 1000, "hidden": 500, "large": 70, "z": 5}.items():
        for number in range(count):
            put(folder / part / str(number // 10) / str(number))
    message = refusal(folder, "hidden")
    assert "over 100 files. Its biggest parts are huge (over " in message
    assert "big (100 files), large (78 files)." in refusal(folder, "hidden", "a", "c")
    assert not [*storage.home("copies").glob("*/files/*")]
    with sharing(folder, "a", "big", "c", "huge", "hidden", mode="rw") as given:
        assert inside(given, "large/0/0").exists()


def test_a_folder_that_has_grown_too_large_is_refused(folder, monkeypatch):
    monkeypatch.setattr(mirror, "MAX_BYTES", 10_000)
    put(folder / "data/first", "x" * 6000)
    for _ in range(3):  # What is replaced no longer counts.
        put(folder / "data/first", "y" * 6000)
        with sharing(folder, mode="rw"):
            pass
    put(folder / "second", "x" * 5000)
    assert "biggest parts are data (" in refusal(folder)


def test_a_slow_start_shows_progress(folder, monkeypatch):
    monkeypatch.setattr(mirror, "PROGRESS_EVERY", 0)
    for number in range(100):
        put(folder / str(number))
    lines = []
    guest = Guest(id="one", name="one", user=User(os.getuid(), os.getgid()), progress=lines.append)
    with shared([SharedFolder(folder, WORKSPACE, ShareMode.RW)], guest, Protection):
        assert lines[-1] == f"copying {folder}: 64 of 100 files"


def change(folder, name, mode, text="its"):
    put(folder / name, "x" * 100_000)
    with sharing(folder, mode=mode, name=name) as given:
        put(inside(given, name), text)


def names_after(folder, days, monkeypatch):
    later = time.time() + days * storage.DAY
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: later)
        upkeep.prune()
    return [changes.name for changes in Changes.list(folder)]


def test_copies_and_records_expire_but_what_waits_does_not(folder, monkeypatch):
    change(folder, "waits", "review")
    change(folder, "applied", "rw")
    assert (names_after(folder, 6, monkeypatch), len(storage.copies_of(folder))) == (["applied", "waits"], 1)
    assert (names_after(folder, 29, monkeypatch), storage.copies_of(folder)) == (["applied", "waits"], [])
    assert names_after(folder, 3000, monkeypatch) == ["waits"]
    Changes.find("waits", folder).apply()
    assert (folder / "waits").read_text() == "its"


def test_a_draft_that_a_kill_left_behind_goes_after_a_day(folder, monkeypatch):
    put(draft := storage.home("drafts") / "left/index")
    names_after(folder, 0.5, monkeypatch)
    assert draft.exists()
    names_after(folder, 2, monkeypatch)
    assert list(storage.home("drafts").iterdir()) == []


def test_the_oldest_records_go_when_there_are_too_many_bytes(folder, monkeypatch):
    change(folder, "waits", "review")
    for name in ("old", "newer", "newest"):
        change(folder, name, "rw")
    monkeypatch.setattr(storage, "RECORDS_TAKE", 300_000)
    assert names_after(folder, 1, monkeypatch) == ["newest", "newer", "waits"]
    monkeypatch.setattr(storage, "RECORDS_TAKE", 1)
    assert names_after(folder, 2, monkeypatch) == ["newest", "waits"]


def test_nothing_expires_while_its_sandbox_runs(folder, monkeypatch):
    with sharing(folder, mode="rw", name="running") as given:
        put(inside(given, "new"))
        given.step()
        assert names_after(folder, 3000, monkeypatch) == ["running"]
        assert inside(given, "new").exists()
