"""Keeping a copy in step among races, kills, full disks, and a sandbox that does all it can to be awkward."""

import itertools
import os
import stat
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from egressgate import Changes
from egressgate.netpolicy.sandbox.workspace import passes, scanner, storage, sync, trade
from egressgate.netpolicy.sandbox.workspace.sync import Sync
from tests.lab import needs, troubles
from tests.lab.sharing import attempt, inside, put, sharing
from tests.lab.troubles import Killed, Worker, contents
from tests.lab.waiting import eventually

pytestmark = pytest.mark.slow

NOBODY = 65534
LAYOUTS = ["one disk", "two disks", "one disk, plain renames", "two disks, plain renames"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    put(tmp_path / "project/file", "first")
    return tmp_path / "project"


@pytest.fixture
def by_hand(monkeypatch):
    """Leaves every pass to the test."""
    monkeypatch.setattr(Sync, "keep_in_step", lambda _: None)


@pytest.fixture
def small_state(tmp_path, folder, cleanup):
    needs.need_root()
    return cleanup.enter_context(troubles.small_disk(tmp_path / "state"))


@pytest.fixture(params=LAYOUTS)
def layout(request, monkeypatch):
    if "two" in request.param:
        request.getfixturevalue("small_state")
    if "plain" in request.param:
        troubles.without_exchange(monkeypatch)


def kept(folder, state):
    entries = [each for changes in Changes.list(folder) for each in changes.entries()]
    return sorted(Path(each.kept).read_text() for each in entries if each.state == state and each.kept)


def waiting(folder):
    return {each.path: each.why for each in Changes.find(folder=folder).entries() if each.state == "waiting"}


def save_as_editors_do(path, text):
    put(path.with_name("draft"), text)
    path.with_name("draft").rename(path)


@pytest.mark.parametrize("save", [put, save_as_editors_do])
def test_a_save_just_before_a_trade_wins(folder, layout, by_hand, monkeypatch, save):
    saves, exchange = ["yours"], trade._exchange

    def after_a_save(*arguments):
        if saves:
            save(folder / "file", saves.pop())
        exchange(*arguments)

    monkeypatch.setattr(trade, "_exchange", after_a_save)
    with sharing(folder, mode="rw") as given:
        put(inside(given, "file"), "the sandbox's")
        given.step()
        given.step()
        assert inside(given, "file").read_text() == "yours"
    assert contents(folder) == {"file": (b"yours", 0o644)}
    assert kept(folder, "waiting") == ["the sandbox's"]


def test_a_file_is_on_disk_before_it_replaces_the_users(folder, layout, by_hand, monkeypatch):
    synced = {}
    monkeypatch.setattr(os, "fsync", lambda file: synced.update({os.fstat(file.fileno()).st_ino: contents(folder)}))
    with sharing(folder, mode="rw") as given:
        put(inside(given, "file"), "the sandbox's")
        given.step()
    assert (folder / "file").read_text() == "the sandbox's"
    assert synced[(folder / "file").stat().st_ino]["file"] == (b"first", 0o644)


def test_a_kill_at_any_point_of_a_trade_loses_neither_version(tmp_path, layout, folder):
    for calls in itertools.count():
        put((each := tmp_path / str(calls)) / "file", "yours")
        worker = Worker()
        put(worker.call(troubles.start, each, "rw") / "file", "the sandbox's")
        with suppress(Killed):
            worker.call(troubles.step, kill_at=("trade.py", calls))
            worker.kill()
            break
        assert {found[0] for found in contents(each).values()} <= {b"yours", b"the sandbox's"}
        changes = Changes.find(folder=each)
        changes.apply()
        assert contents(each) == {"file": (b"the sandbox's", 0o644)}, calls
        assert not changes.undo()
        assert contents(each) == {"file": (b"yours", 0o644)}, calls
        storage.remove(storage.home("changes"))
    assert calls > 4


def test_after_a_kill_only_the_sandboxs_own_changes_wait(folder):
    worker = Worker()
    copy = worker.call(troubles.start, folder, "rw")
    for path in (copy / ".mcp.json", copy / "passing", folder / "yours"):
        put(path, "early")
    worker.call(troubles.step)
    (copy / "passing").unlink()
    put(copy / "late")
    worker.kill()
    put(folder / "yours", "changed since")
    assert waiting(folder).keys() == {".mcp.json", "late", "passing"}
    assert not storage.copies_of(folder)


def test_every_version_that_lost_a_conflict_waits(folder, by_hand):
    with sharing(folder, mode="rw") as given:
        for number in "12":
            put(folder / "file", f"yours {number}")
            put(inside(given, "file"), f"its {number}")
            given.step()
    assert kept(folder, "waiting") == ["its 1", "its 2"]


def test_a_held_file_that_the_user_has_taken_by_hand_stops_waiting(folder, by_hand):
    with sharing(folder, mode="rw") as given:
        for top in (inside(given), folder):
            put(top / ".mcp.json", "its")
            given.step()
    assert not Changes.list(folder)


def test_a_change_that_met_a_full_disk_comes_out_by_itself_once_there_is_room(tmp_path, folder, cleanup):
    needs.need_root()
    disk = cleanup.enter_context(troubles.small_disk(tmp_path / "disk"))
    put(disk / "project/file", "first")
    with sharing(disk / "project", mode="rw") as given:
        with troubles.filled(disk):
            put(inside(given, "file"), "second")
            eventually(lambda: Changes.list(disk / "project"))
            assert contents(disk / "project") == {"file": (b"first", 0o644)}
            assert waiting(disk / "project") == {"file": "could not be written: No space left on device"}
        eventually(lambda: (disk / "project/file").read_text() == "second")


def test_a_pass_that_had_no_room_for_its_record_is_made_again_unasked(folder, small_state):
    with sharing(folder, mode="rw") as given:
        with troubles.filled(small_state):
            inside(given, "file").unlink()
            put(inside(given, "new"))
            eventually(lambda: given.warnings)
        eventually(lambda: contents(folder).keys() == {"new"})


def test_a_last_pass_that_fails_says_so_and_is_made_up_for(folder, small_state, by_hand, cleanup):
    with sharing(folder, mode="rw") as given:
        for number in range(30):
            put(inside(given, f"new{number}"), "x" * 100_000)
        cleanup.enter_context(full := troubles.filled(small_state, room=100_000))
    assert "are still only in" in given.warnings[-1]
    full.__exit__(None, None, None)
    assert len(waiting(folder)) == 30


@pytest.mark.parametrize("error", [ValueError("odd"), RecursionError(), MemoryError()])
def test_the_thread_survives_and_reports_any_exception(folder, monkeypatch, error):
    errors, run = [error], passes.Pass.run

    def failing_once(*arguments):
        if errors:
            raise errors.pop()
        run(*arguments)

    monkeypatch.setattr(passes.Pass, "run", failing_once)
    with sharing(folder, mode="rw") as given:
        put(inside(given, "new"))
        eventually(lambda: given.warnings)
        put(inside(given, "newer"))
        eventually((folder / "new").exists)
    assert given.warnings == [f"{folder} could not be kept in step: {str(error) or type(error).__name__}."]


def test_changes_are_found_once_the_watches_have_run_out(folder, monkeypatch):
    with sharing(folder, mode="rw") as given:
        monkeypatch.setattr(scanner._libc, "inotify_add_watch", lambda *_: -1)
        put(inside(given, "new/its"))
        eventually((folder / "new/its").exists)
        put(folder / "new/yours")
        eventually(inside(given, "new/yours").exists)


def test_a_change_that_overflowed_the_queue_is_found(folder, by_hand):
    with sharing(folder, mode="rw") as given:
        noisy = [inside(given, "one"), inside(given, "other")]
        for number in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text()) + 2):
            noisy[number % 2].touch()
        put(folder / "file", "unreported")
        given.step()
        assert inside(given, "file").read_text() == "unreported"


@contextmanager
def meanwhile(work):
    done = threading.Event()

    def repeat():
        for number in range(1_000_000):
            work(number)
            if done.wait(0.0005):
                return

    (thread := threading.Thread(target=repeat)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize("writer", ["user", "sandbox"])
def test_a_busy_log_loses_no_line_and_holds_nothing_up(folder, writer):
    with sharing(folder, mode="rw") as given:
        logs = {"user": folder / "log", "sandbox": inside(given, "log")}
        with logs[writer].open("ab", buffering=0) as log, meanwhile(lambda number: log.write(b"%d\n" % number)):
            for number in range(10):
                put(inside(given, "file"), str(number))
                given.step()
                assert (folder / "file").read_text() == str(number)
        given.step()
        lines = logs["user"].read_text().split()
        assert lines == logs["sandbox"].read_text().split() == [*map(str, range(len(lines)))]
    assert not waiting(folder)
    assert kept(folder, "applied") == ["first"]


def test_a_folder_that_is_swapped_for_a_link_leads_nowhere(tmp_path, folder, by_hand):
    put(tmp_path / "outside/file", "private")
    with sharing(folder, mode="rw") as given:
        put(inside(given, "d/file"), "its")
        inside(given, "link").symlink_to(tmp_path / "outside")
        names = [os.fsencode(inside(given, name)) for name in ("d", "link")]
        with meanwhile(lambda _: trade._libc.renameat2(-100, names[0], -100, names[1], 2)):
            for number in range(30):
                given.step()
                put(folder / f"d/yours{number}")
    assert contents(tmp_path / "outside") == {"file": (b"private", 0o644)}
    for place in (folder, storage.home("changes")):
        assert (b"private", 0o644) not in contents(place).values()


def test_a_write_through_another_name_comes_out(folder, by_hand):
    with sharing(folder, mode="rw") as given:
        inside(given, "twin").hardlink_to(inside(given, "file"))
        put(inside(given, "twin"), "second")
        given.step()
        assert (folder / "file").read_text() == "second"
        given.step()
        put(inside(given, "twin"), "third")
        inside(given, "twin").unlink()
    assert contents(folder) == {"file": (b"third", 0o644)}


@pytest.fixture
def own_folder(monkeypatch):
    """A folder, for a test that runs with no more rights than its owner."""
    is_root = os.geteuid() == 0
    os.seteuid(NOBODY if is_root else os.geteuid())
    try:
        with tempfile.TemporaryDirectory() as top:
            for name in ("XDG_STATE_HOME", "HOME"):
                monkeypatch.setenv(name, f"{top}/home")
            put(Path(top, "project/file"), "first")
            yield Path(top, "project")
    finally:
        os.seteuid(os.getuid())


def test_what_a_sandbox_has_locked_comes_out_at_its_end(own_folder, by_hand):
    with sharing(own_folder, mode="rw") as given:
        put(inside(given, "d/e/locked"), "its")
        for path in ("d/e/locked", "d/e", "d", ""):
            inside(given, path).chmod(0)
        given.step()
    assert (own_folder / "d/e/locked").read_text() == "its"
    assert (own_folder / "file").read_text() == "first"
    with sharing(own_folder, mode="rw") as given:
        assert contents(inside(given)) == contents(own_folder)


def test_what_the_user_cannot_read_is_left_out_until_they_can(own_folder, by_hand):
    put(own_folder / "d/inner")
    with sharing(own_folder, mode="rw") as given:
        for modes, expected in (((0, 0), {"d"}), ((0o644, 0o755), {"d", "d/inner", "file"})):
            for name, mode in zip(("file", "d"), modes, strict=True):
                (own_folder / name).chmod(mode)
            given.step()
            assert contents(inside(given)).keys() == expected
        put(own_folder / "d/inner", "later")
        given.step()
        assert inside(given, "d/inner").read_text() == "later"
    assert not Changes.list(own_folder)


def test_pipes_and_set_id_bits_stay_inside_and_do_not_reach_the_next_sandbox(folder):
    with sharing(folder, mode="rw") as given:
        inside(given, "file").unlink()
        for name in ("pipe", "file"):
            os.mkfifo(inside(given, name))
        put(inside(given, "program"))
        inside(given, "program").chmod(0o6777)
    assert sorted(os.listdir(folder)) == ["program"]  # noqa: PTH208
    assert stat.S_IMODE((folder / "program").stat().st_mode) == 0o775
    with sharing(folder, mode="rw") as given:
        assert [each.name for each in inside(given).iterdir()] == ["program"]
        assert contents(inside(given)) == contents(folder)


def test_a_pipe_of_the_users_is_not_replaced(folder):
    os.mkfifo(folder / "pipe")
    with sharing(folder, mode="rw") as given:
        put(inside(given, "pipe"))
    assert (folder / "pipe").is_fifo()


def test_a_sparse_terabyte_takes_no_room_and_no_time(folder):
    with sharing(folder, mode="rw") as given, inside(given, "huge").open("wb") as huge:
        huge.seek(2**39)
        huge.write(b"middle")
        huge.truncate(2**40)
    with sharing(folder, mode="rw"), (folder / "huge").open("rb") as huge:
        assert os.pread(huge.fileno(), 7, 2**39) == b"middle\0"
        assert (huge.seek(0, os.SEEK_END), os.fstat(huge.fileno()).st_blocks < 1000) == (2**40, True)
    assert not Changes.find(folder=folder).undo()
    assert not (folder / "huge").exists()


@pytest.mark.parametrize("name", ["d", "n" * 255], ids=["short names", "long names"])
def test_a_very_deep_tree_is_reported_and_harms_nothing(folder, by_hand, name):
    with sharing(folder, mode="rw") as given:
        place = os.open(inside(given), os.O_RDONLY)
        for _ in range(3000):
            os.mkdir(name, dir_fd=place)
            place, above = os.open(name, os.O_RDONLY, dir_fd=place), place
            os.close(above)
        os.close(place)
        put(inside(given, "file"), "second")
    assert ["does not come out" in each for each in given.warnings] == [True]
    assert (folder / "file").read_text() == "second"
    assert not Changes.find(folder=folder).undo()
    with sharing(folder, mode="rw") as given:
        assert contents(inside(given)) == contents(folder) == {"file": (b"first", 0o644)}


def test_too_many_changes_are_reported_and_kept(folder, by_hand, monkeypatch):
    monkeypatch.setattr(sync, "MAX_CHANGES", 10)
    with sharing(folder, mode="rw") as given:
        for number in range(11):
            put(inside(given, str(number)))
    assert "more than 10 files have changed" in given.warnings[0]
    assert f"still only in {inside(given)}" in given.warnings[1]
    assert inside(given, "10").exists()


def test_names_that_are_not_text_pass_both_ways(folder):
    odd = os.fsdecode(b"\xff\xfe\n\x1b[2J")
    with sharing(folder, mode="rw") as given:
        put(inside(given, f"{odd}/its{odd}"))
        put(folder / f"yours{odd}")
        given.step()
        assert contents(inside(given)) == contents(folder)
    Changes.find(folder=folder).undo()
    assert contents(folder).keys() == {"file", f"yours{odd}"}


def test_changes_wait_while_the_folder_is_moved(folder, by_hand):
    with sharing(folder, mode="rw") as given:
        moved = folder.rename(folder.with_name("moved"))
        put(inside(given, "file"), "second")
        given.step()
        assert (moved / "file").read_text() == "first"
        assert "has been moved" in given.warnings[0]
        moved.rename(folder)
        given.step()
        assert (folder / "file").read_text() == "second"


def test_changes_to_a_deleted_folder_can_be_applied_to_its_successor(folder, by_hand):
    with sharing(folder, mode="rw") as given:
        storage.remove(folder)
        put(inside(given, "new"), "its")
    assert "moved or deleted" in given.warnings[0]
    assert not folder.exists()
    folder.mkdir()
    Changes.find(folder=folder).apply()
    assert contents(folder) == {"new": (b"its", 0o644)}


def test_root_gives_what_comes_out_to_the_owner_and_undoes_exactly(layout, folder):
    needs.need_root()
    os.chown(folder, NOBODY, NOBODY)
    os.chown(folder / "file", NOBODY, 12345)
    (folder / "file").chmod(0o2757)
    with sharing(folder, mode="rw") as given:
        put(inside(given, "d/new"))
        inside(given, "d/link").symlink_to("new")
        put(inside(given, "file"), "second")
    assert {each.lstat().st_uid for each in folder.rglob("*")} == {NOBODY}
    Changes.find(folder=folder).undo()
    assert contents(folder) == {"file": (b"first", 0o2757)}
    assert (folder / "file").stat().st_gid == 12345


def test_a_state_folder_that_appears_meanwhile_is_not_brought_in(folder, by_hand):
    (folder / "state").mkdir()
    with sharing(folder, mode="rw") as given:
        for name in ("admin-token", "ca.key"):
            put(folder / "state" / name)
            given.step()
        assert not [*inside(given, "state").iterdir()]


def test_a_git_folder_that_was_not_reviewed_does_not_reach_the_next_sandbox(folder):
    with sharing(folder, mode="review") as given:
        put(inside(given, ".git/hooks/pre-commit"))
    with sharing(folder, mode="rw") as given:
        assert not inside(given, ".git").exists()


def test_what_has_gone_from_a_resting_copy_is_put_back_and_not_taken_for_deleted(folder):
    put(folder / "d/e/cleaned")
    with sharing(folder, mode="rw") as given:
        pass
    inside(given, "d/e/cleaned").unlink()
    with sharing(folder, mode="rw") as given:
        put(inside(given, "new"))
        assert inside(given, "d/e/cleaned").exists()
    assert (folder / "d/e/cleaned").exists()


def test_a_copy_from_before_a_restart_is_read_whole(tmp_path, folder, monkeypatch):
    with sharing(folder, mode="rw") as given:
        pass
    os.truncate(inside(given, "file"), 0)
    put(tmp_path / "another boot")
    monkeypatch.setattr(storage, "_BOOT_ID", tmp_path / "another boot")
    with sharing(folder, mode="rw") as given:
        assert inside(given, "file").read_text() == "first"


def test_a_credential_that_a_sandbox_wrote_is_left_out_of_the_next(folder):
    put(folder / ".env.test")
    names = [".env.test", ".env"]
    assert attempt(folder, mode="rw", harmless=[".env.test"], of=names) == "free free"
    assert attempt(folder, mode="rw", of=names) == "hidden hidden"
